"""Significance tests for smooth terms, and degrees of freedom corrected for smoothing parameter selection."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy import special

from ..data.rows import Chunk
from ..errors import LinferError
from ..linalg.gram import BlockGram, Covariance
from ..linalg.level_gram import LevelCovariance
from ..objective.losses import HessianType
from ..runtime import Array
from ..solvers.criteria import RestrictedLikelihood
from ..solvers.estimate import LikelihoodDetails
from ..solvers.problem import SolverState
from .distributions import compute_chi2_or_f_pvalue
from .fit import Fit
from .records import RobustCovariance
from .statistics import saved_statistic

MAX_CORRECTED_DF_COLUMNS = 2000  # cost limit: larger models use the upper bound on the corrected df
MAX_SMOOTH_TEST_COLUMNS = 1500  # cost limit: Wood's test needs dense eigendecompositions
PROBE_COUNT = 1000  # their error moves a test statistic by 0.03 standard deviations
EIGENVALUE_TOLERANCE = 1e-12  # relative to the largest: smaller eigenvalues are treated as zero
MIN_PVALUE = 1e-300  # smaller p-values are too close to underflow to invert
MIN_NULL_MEAN = 1e-11  # a smaller null expectation means that the term is penalised to zero
CONCURVITY_INFLATION = 1000  # variance inflation factor above which a linear component is reported
RELATIVE_JITTER = 1e-12  # keeps a singular Gram matrix invertible
ABSOLUTE_JITTER = 1e-300  # the same for a zero column
EXCLUSION_RIDGE = 1e6  # relative to the diagonal: in effect removes a column


def compute_reference_df(fit: Fit, state: SolverState) -> Array:
    """Return each column's part (p,) of the reference degrees of freedom ``tr(2 F - F²)``, for ``F = I - V S``."""
    ridge = state.penalty.ridge
    if ridge is None or not state.step_solver.has_objective:
        return fit.estimate.edf
    return ~fit.estimate.aliased - state.basis.scatter(ridge * state.cov_unscaled.multiply_squares(ridge[None])[0])


def _get_selection_criterion(state: SolverState) -> RestrictedLikelihood | None:
    """Return the criterion, if a likelihood selected some smoothing parameter."""
    smoothing = state.step_solver.smoothing
    if smoothing is None or not smoothing.free.any() or not state.step_solver.has_objective:
        return None
    return criterion if isinstance(criterion := smoothing.build_criterion(), RestrictedLikelihood) else None


def _compute_selection_covariance(fit: Fit, state: SolverState, criterion: RestrictedLikelihood) -> Array:
    assert state.step_solver.smoothing is not None
    is_free = state.step_solver.smoothing.free
    return criterion.compute_selection_covariance(state.approximation, fit.estimate.sp, is_free, fit.scale)


def compute_corrected_df(fit: Fit, state: SolverState) -> float:
    """Return the degrees of freedom for AIC (Wood, Pya and Säfken 2016), capped at the reference df."""
    if (criterion := _get_selection_criterion(state)) is None:
        return fit.rank
    max_df = max(float(compute_reference_df(fit, state).sum()), fit.rank)
    if len(state.coef) > MAX_CORRECTED_DF_COLUMNS:
        return max_df
    selection_df = np.vdot(_compute_selection_covariance(fit, state, criterion), state.approximation.gram.to_array())
    return min(fit.rank + float(selection_df), max_df)


def add_selection_uncertainty(fit: Fit) -> Fit:
    """Return ``fit`` with a covariance that allows for the estimation of the smoothing parameters."""
    state = fit.require_training_data("unconditional=True").solver_state
    if state is None or (criterion := _get_selection_criterion(state)) is None:
        raise LinferError(
            "unconditional=True requires a likelihood model in which REML or ML selected a smoothness. Omit it."
        )
    if len(state.coef) > MAX_CORRECTED_DF_COLUMNS:
        raise LinferError(
            f"unconditional=True takes at most {MAX_CORRECTED_DF_COLUMNS:,} columns. Lower k, or omit it."
        )
    matrix = _compute_selection_covariance(fit, state, criterion)
    scales = np.sqrt(state.cov_unscaled.variances)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    root = scales[:, None] * eigenvectors * np.sqrt(fit.scale * np.maximum(eigenvalues, 0))
    covariance = fit.covariance.add_outer_product(state.basis.to_model_coordinates(root))
    df = np.inf if fit.spec.groupings and fit.robust is None else fit.df_test  # a mixed model then keeps its own
    return replace(fit, robust=RobustCovariance("unconditional", covariance, df))


def add_smoothing_bias(fit: Fit, names: Collection[str]) -> Fit:
    """Return ``fit`` with the estimated bias of the smooths ``names`` in its model-based covariance.

    The Bayesian covariance allows for a bias that is spread evenly. A curve that outgrows its first basis often has its
    roughness in one place, such as a peak, where the band then covers too little. The bias is ``V S`` times the true
    coefficients, for which the estimates stand in after one correction of their own bias.
    """
    state, smoothing = fit.require_training_data("A covariance").solver_state, fit.estimate.smoothing
    is_supported = isinstance(fit.estimate.details, LikelihoodDetails) and fit.estimate.separation is None
    if state is None or smoothing is None or not is_supported or smoothing.bandwidths or state.penalty.ridge is None:
        return fit
    ridge, indices = state.penalty.ridge, np.arange(len(fit.params))
    corrected = state.coef + state.cov_unscaled.matvec(ridge * state.coef)
    masks = [(indices >= c.start) & (indices < c.stop) for _, term, c in fit.smooth_components if term.name in names]
    biases = state.cov_unscaled.matvec((state.basis.gather(np.array(masks)) * ridge * corrected).T)
    smoothing = replace(smoothing, biases=state.basis.to_model_coordinates(biases))
    return replace(fit, estimate=replace(fit.estimate, smoothing=smoothing))


def compute_smooth_tests(fit: Fit, state: SolverState) -> dict[str, tuple[float, float]]:
    """Return ``(chi-square statistic, df)`` by label for the hypothesis that each smooth component is zero.

    A fully penalised term under the model-based covariance gets a variance component test, and other terms get Wood's
    (2013) test. Both values are NaN for a component that cannot be tested.
    """
    reference_df, ridge, tests = compute_reference_df(fit, state), state.basis.scatter(state.penalty.ridge), {}  # type: ignore[arg-type]
    gram = None
    for label, term, column_slice in fit.smooth_components:
        columns = np.arange(column_slice.start, column_slice.stop)[~fit.estimate.aliased[column_slice]]
        coef = fit.estimate.coef[columns]
        is_aliased_level = len(fit.spec.smooths[term.name].labels) > 1 and fit.estimate.aliased[column_slice].any()
        if is_aliased_level or not (
            len(columns) and fit.finite_mask[columns].all() and np.isfinite(fit.bse[columns]).all()
        ):
            tests[label] = (np.nan, np.nan)
        elif (
            fit.spec.smooths[term.name].penalty_diagonals.any(axis=0).all()
            and fit.robust is None
            and (ridge[columns] > 0).all()
            and state.step_solver.has_objective
        ):
            if len(columns) > MAX_SMOOTH_TEST_COLUMNS and isinstance(state.cov_unscaled, LevelCovariance):
                mask = state.basis.gather(np.isin(np.arange(len(ridge)), columns))
                moments = _estimate_null_moments(state.cov_unscaled, state.basis.gather(ridge) * mask)
            else:
                moments = _compute_null_moments(fit.estimate.cov_unscaled.select(columns), ridge[columns])
            tests[label] = _match_chi_square(ridge[columns] @ coef**2 / fit.scale, *moments)
        elif len(columns) > MAX_SMOOTH_TEST_COLUMNS:
            tests[label] = (np.nan, np.nan)
        else:
            gram = gram or _compute_information(fit)
            selector = np.zeros((gram.size, len(columns)))
            selector[columns, np.arange(len(columns))] = 1
            tests[label] = _compute_wood_statistic(
                gram.matvec(selector)[columns],
                fit.covariance.select(columns).to_array(),
                coef,
                reference_df[columns].sum(),
            )
    return tests


def _compute_wood_statistic(gram: Array, covariance: Array, coef: Array, rank: float) -> tuple[float, float]:
    """Return Wood's (2013) statistic for a smooth, as a chi-square value and its degrees of freedom.

    It is the quadratic form of the smooth's fitted values in a fractional-rank pseudo-inverse of their covariance.

    Parameters
    ----------
    gram, covariance : ndarray of shape (k, k)
        The smooth's blocks of ``X'WX`` and of the coefficient covariance.
    coef : ndarray of shape (k,)
    rank : float
        The reference degrees of freedom.
    """
    column_norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(column_norms, column_norms))
    root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T * column_norms
    variances, directions = np.linalg.eigh(root @ covariance @ root.T)
    is_nonzero = variances > EIGENVALUE_TOLERANCE * variances[-1]
    if not is_nonzero.any():
        return np.nan, np.nan
    scores = ((root @ coef) @ directions[:, is_nonzero] / np.sqrt(variances[is_nonzero]))[::-1]
    rank = float(np.clip(rank, 1, len(scores)))
    integer_rank, fraction = int(rank), rank % 1
    statistic = scores[:integer_rank] @ scores[:integer_rank] + (
        fraction * scores[integer_rank] ** 2 if fraction else 0
    )
    cross_term = (
        np.sqrt(2 * fraction * (1 - fraction)) * scores[integer_rank - 1] * scores[integer_rank] if fraction else 0.0
    )
    # The sign of an eigenvector is arbitrary, so average the p-values of the two signs.
    pvalue = compute_chi2_or_f_pvalue(statistic + np.array([-cross_term, cross_term]), rank).mean()
    return float(special.chdtri(rank, pvalue)) if pvalue > MIN_PVALUE else float(statistic), rank


def _match_chi_square(penalty: float, trace: float, trace_of_square: float) -> tuple[float, float]:
    """Return ``penalty`` (``b'S b``) as a chi-square statistic with the same two null moments, and its df."""
    if not trace > MIN_NULL_MEAN:
        return 0.0, 1.0
    return float(penalty * trace / trace_of_square), float(trace**2 / trace_of_square)


def _estimate_null_moments(cov_unscaled: Covariance, ridge: Array) -> tuple[float, float]:
    """Estimate `_compute_null_moments` from seeded random probes. ``ridge`` (p,) is zero outside the term."""
    root = np.sqrt(ridge)[:, None]
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(ridge), PROBE_COUNT))
    first = root * cov_unscaled.matvec(root * probes)
    products = first - root * cov_unscaled.matvec(root * first)
    return float(np.vdot(probes, products)) / PROBE_COUNT, float(np.vdot(products, products)) / PROBE_COUNT


def _compute_null_moments(cov_unscaled: Covariance, ridge: Array) -> tuple[float, float]:
    """Return the traces of the null covariance of ``S½ b`` and of its square, for a term with no unpenalised part.

    With ``A = S½ V S½``, a diagonal plus a low-rank matrix, that covariance is ``A - A²``.
    """
    root = cov_unscaled.left_factor * np.sqrt(ridge)[:, None]
    diagonal = np.zeros(len(ridge)) if cov_unscaled.diagonal is None else cov_unscaled.diagonal * ridge
    left = np.hstack([root * (1 - diagonal)[:, None] - root @ (root.T @ root), -root])
    right, null_diagonal = np.hstack([root, root * diagonal[:, None]]), diagonal * (1 - diagonal)
    if len(ridge) <= left.shape[1]:
        null_covariance = left @ right.T + np.diag(null_diagonal)
        trace, trace_of_square = null_covariance.trace(), np.vdot(null_covariance, null_covariance)
    else:
        low_rank_diagonal, inner = np.einsum("ij,ij->i", left, right), right.T @ left
        trace, trace_of_square = (
            null_diagonal.sum() + low_rank_diagonal.sum(),
            null_diagonal @ (null_diagonal + 2 * low_rank_diagonal) + np.vdot(inner, inner.T),
        )
    return trace, trace_of_square


def describe_smoothing(fit: Fit) -> str:
    """Return the summary text that describes how the smooths were fitted."""
    smoothing = fit.require_training_data("This result").problem.smoothing
    if smoothing is None:
        return ""
    parts = [f"smoothness by {smoothing.criterion.upper()}" if smoothing.free.any() else "smoothness as given"] * bool(
        len(smoothing.fixed_sp)
    )
    state = fit.require_training_data("This result").solver_state
    is_exact = fit.estimate.loss.is_quadratic or fit.spec.groupings or (state and state.marginal_criterion is not None)
    if parts and smoothing.free.any() and smoothing.criterion != "gcv" and not is_exact and not fit.has_stacked_design:
        parts[0] += " of the working model" if fit.kind.has_likelihood else " of pseudo-observations"
    parts += [f"kernel bandwidth {', '.join(f'{bandwidth:.3g}' for bandwidth in fit.estimate.bandwidths)}"] * bool(
        fit.estimate.bandwidths
    )
    parts += [
        f"{name} {smooth.restriction}" for name, smooth in fit.spec.smooths.items() if smooth.constraints is not None
    ]
    if fit.estimate.smoothing is not None and fit.estimate.smoothing.cycles:
        parts.append(f"backfitted in {len(fit.estimate.smoothing.cycles)} cycles")
    return "; ".join(parts)


def find_concurve_smooths(fit: Fit, state: SolverState) -> list[str]:
    """Return the labels of univariate smooths whose linear part is nearly collinear with the other terms."""
    if not state.step_solver.has_objective or fit.has_stacked_design:
        return []
    is_linear = ~fit.require_training_data("").problem.penalised & ~fit.estimate.aliased
    inflation = state.basis.scatter(state.cov_unscaled.variances * state.approximation.gram.diagonal())
    inflation[~state.basis.untransformed_mask] = np.inf
    components = [
        (label, columns)
        for label, term, columns in fit.smooth_components
        if len(fit.spec.smooths[term.name].data_ranges) == 1
    ]
    if not any((inflation[columns] > CONCURVITY_INFLATION)[is_linear[columns]].any() for _, columns in components):
        return []
    # Near-zero working weights also inflate the variances, so confirm on the unweighted, unpenalised columns.
    gram = state.rows.compute_gram(lambda chunk: None)
    relative_ridge = RELATIVE_JITTER + EXCLUSION_RIDGE * state.basis.gather(~is_linear)
    gram = gram.add_diagonal(gram.diagonal() * relative_ridge + ABSOLUTE_JITTER)
    inflation = np.where(
        state.basis.untransformed_mask, state.basis.scatter(gram.inverse.variances * gram.diagonal()), np.inf
    )
    return [
        label for label, columns in components if (inflation[columns] > CONCURVITY_INFLATION)[is_linear[columns]].any()
    ]


def _compute_information(fit: Fit) -> BlockGram:
    """Return ``X'WX`` in model coordinates."""

    def compute_weights(chunk: Chunk) -> Array | None:
        eta = fit.compute_eta(chunk)
        weight = fit.estimate.loss.compute_derivatives(chunk, eta, HessianType.EXPECTED).weight
        is_finite = np.isfinite(np.atleast_2d(eta)).all(axis=0)
        return chunk.compute_working_weights(weight if weight is None else np.where(is_finite, weight, 0))

    state = fit.require_training_data("This result").solver_state
    can_reuse_gram = (
        state is not None
        and state.basis.untransformed_mask.all()
        and not any(smooth.bases[0].is_multivariate for smooth in fit.spec.smooths.values() if smooth.bases)
    )
    return state.approximation.gram if state and can_reuse_gram else fit.rows.compute_gram(compute_weights)


def _get_smooth_state(fit: Fit) -> SolverState | None:
    """Return the solver's state if the model has smooths, and otherwise None."""
    return fit.require_training_data("This result").solver_state if fit.spec.smooths else None


@saved_statistic("df_tested")
def get_reference_df(fit: Fit) -> float:
    """Return the degrees of freedom used in a test against another fit."""
    state = _get_smooth_state(fit)
    return float(compute_reference_df(fit, state).sum()) if state else fit.rank


@saved_statistic("df_corrected")
def get_corrected_df(fit: Fit) -> float:
    """Return the degrees of freedom used in AIC and BIC."""
    state = _get_smooth_state(fit)
    return compute_corrected_df(fit, state) if state else fit.rank


@saved_statistic("smooth_tests")
def get_smooth_tests(fit: Fit) -> dict[str, tuple[float, float]]:
    """Return the chi-square statistic and degrees of freedom of the test that each smooth component is zero."""
    untested = {label: (np.nan, np.nan) for label, _, _ in fit.smooth_components}
    state = _get_smooth_state(fit)
    return compute_smooth_tests(fit, state) if state else untested


@saved_statistic("smoothness")
def get_smoothing_description(fit: Fit) -> str:
    """Return a text description of how the smooths were fitted."""
    return describe_smoothing(fit)


@saved_statistic("confounded_smooths")
def get_concurve_smooths(fit: Fit) -> list[str]:
    """Return the smooths whose linear part is nearly determined by the other terms."""
    state = _get_smooth_state(fit)
    return find_concurve_smooths(fit, state) if state else []
