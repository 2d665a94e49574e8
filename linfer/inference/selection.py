"""Penalised estimates and post-selection inference: refitting and debiasing."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..data.rows import Chunk
from ..errors import ConvergenceError, LinferError
from ..linalg.gram import BlockGram, Covariance
from ..objective.losses import HessianType
from ..objective.regularisers import Lasso, PrincipalComponents, Ridge
from ..runtime import Array, check_memory, ignore_float_errors, parallel_map
from ..solvers.dispatch import solve_problem
from ..solvers.estimate import Estimate
from ..solvers.path import PenaltySpec, RegularisationPath
from ..solvers.preconditioning import compute_centred_basis
from ..solvers.problem import Problem
from .covariance.choice import compute_robust_covariance
from .fit import Fit
from .model_kind import ModelKind
from .records import PenaltyInfo
from .tuning import PathSolver, PathTuner

NODEWISE_STRENGTH = 0.15  # times sqrt(log(p) / n): small, since the bias is proportional to it
SCALED_LASSO_ROUNDS = 2  # the second rescales the penalty by the residual norm
NODEWISE_TOLERANCE = 1e-5  # per update, relative to the residual sum of squares; inexact directions remain valid
NODEWISE_MAX_ITERATIONS = 1000
COLLINEARITY_TOLERANCE = 1e-10  # residual sum of squares below which a unit-norm column is collinear
ALPHA_TOLERANCE = 1e-9  # relative: a grid value this close to alpha is not solved separately
CONVEX_PATH_STRIDE = 8  # a convex penalty needs the path only for warm starts
DEFAULT_FOLD_COUNT = 10
MIN_FOLD_COUNT = 3
MIN_ROWS_PER_COEF_QUADRATIC = 2  # above these ratios, debiasing uses the unpenalised fit; this one also for smooths
MIN_ROWS_PER_COEF = 10
ELIMINATION_FACTOR = 1.5  # backward elimination keeps the columns with |t| >= sqrt(ELIMINATION_FACTOR * log(p))
RULE_DESCRIPTIONS = {
    "given": "as given",
    "cv": "by {folds}-fold cross-validation",
    "cv1se": "by {folds}-fold cross-validation and the one-standard-error rule",
    "bic": "by BIC",
    "gcv": "by generalised cross-validation",
    "evidence": "by maximum marginal likelihood",
}
ELIMINATION_DIVISOR = 3  # each round drops the number of insignificant columns divided by this, rounded up


def build_penalised_estimate(
    kind: ModelKind, problem: Problem, penalty_spec: PenaltySpec, alpha: float | str, rule: str
) -> tuple[Estimate, PenaltyInfo]:
    """Solve the penalised problem at one penalty strength.

    The solver is warm-started along the path, so that a non-convex penalty gives the same local optimum as the path.

    Parameters
    ----------
    kind : ModelKind
    problem : Problem
    penalty_spec : PenaltySpec
    alpha : float or {"gcv", "evidence"}
        The strength, or the criterion that selects a ridge's strength. For principal components, their number.
    rule : str
        How ``alpha`` was selected, as text for the summary.
    """
    path: PathSolver = kind.create_path(problem, penalty_spec)
    regulariser = penalty_spec.regulariser
    is_component_count = isinstance(regulariser, PrincipalComponents)
    if isinstance(alpha, str):
        if not kind.has_response_distribution:
            raise LinferError(f"The rule {alpha!r} applies only to least squares and GLMs. Use 'cv'.")
        assert isinstance(path, RegularisationPath)
        alpha = path.compute_ridge_strength("reml" if alpha == "evidence" else "gcv")
    if is_component_count:
        assert isinstance(path, RegularisationPath)
        if alpha > path.component_count:
            raise LinferError(f"k={alpha:g}, but the columns have only {path.component_count} principal components.")
    elif (regulariser.is_sparse or not path.loss.is_quadratic) and (
        isinstance(path, RegularisationPath) or not regulariser.convex
    ):
        grid = path.build_alpha_grid()
        larger_alphas = grid[grid > alpha * (1 + ALPHA_TOLERANCE)]
        stride = CONVEX_PATH_STRIDE if regulariser.convex else 1
        for larger_alpha in larger_alphas[::stride].tolist():
            path.solve(larger_alpha)
    point = path.solve(alpha, problem.control)
    if point is None:
        raise ConvergenceError(
            f"The penalised fit did not converge at alpha={alpha:g}. A weak or non-convex penalty does not keep "
            "the estimates finite for separable classes. Use a stronger penalty, or increase maxiter."
        )
    has_posterior = isinstance(regulariser, Ridge) and alpha > 0 and kind.has_likelihood
    if has_posterior:
        assert isinstance(path, RegularisationPath)
        cov_unscaled = path.compute_posterior_covariance(alpha)
    else:
        cov_unscaled = Covariance(np.zeros((len(point.coef), 0)))
    is_selected = path.penalised_mask & (point.coef.reshape(len(point.coef), -1) != 0).any(axis=1)
    null_edf = path.null_estimate.edf
    df_per_selected_column = (point.df - null_edf.sum()) / max(is_selected.sum(), 1)
    edf = np.where(is_selected, null_edf + df_per_selected_column, null_edf)
    loss = path.null_estimate.loss if problem.loss.estimates_nuisance else problem.loss
    estimate = replace(
        path.null_estimate,
        coef=point.coef,
        cov_unscaled=cov_unscaled,
        loss=loss,
        deviance=point.deviance,
        edf=edf,
        history=point.history,
        penalty=0.0,
    )
    description = f"{regulariser!r}; {'k' if is_component_count else 'alpha'} = {alpha:.4g} {rule}"
    return estimate, PenaltyInfo(
        "posterior" if has_posterior else "penalised", description, float(alpha), path.penalised_mask
    )


def build_selected_estimate(
    kind: ModelKind, problem: Problem, penalty_spec: PenaltySpec
) -> tuple[Estimate, PenaltyInfo]:
    """Solve the penalised problem at the regulariser's ``alpha``, which is a number or a selection rule."""
    alpha, fold_count = penalty_spec.regulariser.alpha, min(DEFAULT_FOLD_COUNT, problem.rows.size)
    rule = RULE_DESCRIPTIONS[alpha if isinstance(alpha, str) else "given"].format(folds=fold_count)
    if alpha in ("cv", "cv1se", "bic"):
        if fold_count < MIN_FOLD_COUNT:
            raise LinferError(f"Selecting alpha requires more than {fold_count} rows. Pass alpha as a number.")
        tuning = PathTuner(kind, problem, penalty_spec)
        alpha = tuning.select_alpha(str(alpha), None if alpha == "bic" else tuning.assign_folds(fold_count, 0))
    return build_penalised_estimate(kind, problem, penalty_spec, alpha, rule)


def _refit_unpenalised(fit: Fit, omitted: Array | None, penalty_info: PenaltyInfo | None) -> Fit:
    """Refit without the penalty, excluding the columns in the mask ``omitted`` (p,)."""
    data = fit.require_training_data("Refitting")
    problem = replace(data.problem, omitted=omitted)
    estimate, state = solve_problem(problem)
    if not estimate.converged:
        raise ConvergenceError("The unpenalised fit did not converge.")
    fit = replace(
        fit,
        estimate=estimate,
        penalty_info=penalty_info,
        statistics={},
        data=replace(data, problem=problem, solver_state=state),
    )
    return replace(fit, robust=compute_robust_covariance(fit, data.covariance))


def refit_selected(fit: Fit) -> Fit:
    """Return the unpenalised fit without the penalised columns whose coefficients are zero."""
    assert fit.penalty_info is not None
    omitted = fit.penalty_info.penalised_mask & (fit.estimate.coef == 0)
    if fit.has_stacked_design:  # omit a column only if it is zero in every linear predictor
        omitted = np.tile(omitted.reshape(len(fit.predictors), -1).all(axis=0), len(fit.predictors))
    return _refit_unpenalised(fit, omitted, replace(fit.penalty_info, kind="refit", reported_mask=~omitted))


@ignore_float_errors
def debias_estimate(fit: Fit) -> Fit:
    """Return a fit with valid tests and intervals for every coefficient.

    With enough rows per coefficient and no separation, this is the unpenalised fit. Otherwise it is a one-step
    correction of a sparse initial estimate along nodewise-lasso directions.

    The direction for column ``j`` is its residual on the other columns. It is exactly orthogonal to the unpenalised
    columns, and approximately orthogonal to the rest. It does not depend on which columns were selected for the
    response, since among correlated columns a selected one is often a proxy for a true predictor.
    """
    assert fit.penalty_info is not None
    problem, is_penalised = fit.require_training_data("Debiasing").problem, fit.penalty_info.penalised_mask
    p = len(is_penalised)
    n = problem.rows.nobs
    loss = fit.estimate.loss.with_fixed_nuisance()
    min_rows_per_coef = MIN_ROWS_PER_COEF_QUADRATIC if loss.is_quadratic or fit.spec.smooths else MIN_ROWS_PER_COEF
    if min_rows_per_coef * p < n:
        unpenalised_fit = _refit_unpenalised(
            fit,
            None,
            replace(fit.penalty_info, kind="debiased", description="none: the rows suffice for the unpenalised fit"),
        )
        if unpenalised_fit.estimate.separation is None:
            return unpenalised_fit
    if not fit.kind.has_response_distribution:
        raise LinferError(
            "For this model debiased() is the unpenalised fit, which requires more than ten rows per coefficient "
            "and no separation."
        )
    fit.require_in_memory_data("debiased() with few rows per column")
    if fit.spec.smooths:
        raise LinferError("debiased() does not support smooths with this few rows per column. Use bs() terms.")
    check_memory(4 * p * (p + problem.rows.size), f"Debiasing {p:,} coefficients", "Use fewer columns.")
    initial_fit = _fit_initial_estimate(fit, replace(problem, loss=loss), is_penalised)
    basis = compute_centred_basis(problem.rows)
    rows = problem.rows.with_design(basis.design).with_columns(
        {"~eta": initial_fit.rows.map_concatenate(initial_fit.compute_eta)}
    )

    def compute_weighted_rows(chunk: Chunk) -> Array:
        """Return ``X' sqrt(W)`` with the scores divided by ``sqrt(W)`` as its last row, shape (p + 1, n)."""
        _, score, weight, _ = loss.compute_derivatives(chunk, chunk.columns["~eta"], HessianType.EXPECTED)
        sqrt_weight = np.sqrt(chunk.apply_weights(np.ones(chunk.size) if weight is None else weight))
        return np.vstack([chunk.X.to_array() * sqrt_weight, chunk.apply_weights(score) / sqrt_weight])

    weighted_rows = rows.map_concatenate(compute_weighted_rows, p)
    weighted_columns, weighted_scores = weighted_rows[:-1], weighted_rows[-1]
    column_norms = np.linalg.norm(weighted_columns, axis=1)
    is_identified = (column_norms > np.sqrt(n) * basis.noise) & ~fit.estimate.aliased
    columns = weighted_columns[is_identified] / column_norms[is_identified, None]
    directions = _compute_nodewise_directions(
        columns, ~is_penalised[is_identified], NODEWISE_STRENGTH * np.sqrt(np.log(p) / n)
    )
    covariance_root = np.zeros((p, rows.size))
    covariance_root[is_identified] = directions / column_norms[is_identified, None]
    is_identified[is_identified] = np.isfinite(directions).all(axis=1)
    covariance_root = basis.to_model_coordinates(np.where(is_identified[:, None], covariance_root, 0))
    estimate = replace(
        initial_fit.estimate,
        coef=initial_fit.estimate.coef + covariance_root @ weighted_scores,
        cov_unscaled=Covariance(covariance_root),
        aliased=~is_identified,
        null_space_vector=None,
    )
    penalty_info = replace(
        fit.penalty_info, kind="debiased", description="debiased by the nodewise lasso", supports_prediction=False
    )
    statistics = initial_fit.drop_training_data().statistics
    return replace(initial_fit, estimate=estimate, penalty_info=penalty_info, statistics=statistics, data=None)


def _fit_initial_estimate(fit: Fit, problem: Problem, is_penalised: Array) -> Fit:
    """Return the sparse unpenalised fit from which debiasing starts.

    A cross-validated lasso selects the columns. Backward elimination then drops a third of the insignificant
    penalised columns per round, until none remains.
    """
    lasso, _ = build_selected_estimate(fit.kind, problem, PenaltySpec(Lasso("cv1se"), is_penalised.astype(float)))
    omitted = is_penalised & (lasso.coef == 0)
    fit = replace(fit, data=replace(fit.require_training_data(""), problem=problem))
    lasso_magnitudes = np.sqrt(np.abs(lasso.coef))
    while True:
        submodel = _refit_unpenalised(fit, omitted, None)
        # Without usable standard errors, rank the columns by their lasso coefficients, scaled to below 1.
        statistics = (
            np.abs(submodel.params / submodel.bse)
            if submodel.estimate.separation is None and submodel.df_resid_unseparated > 2
            else lasso_magnitudes / (1 + lasso_magnitudes.max())
        )
        candidates = np.flatnonzero(is_penalised & ~omitted)
        statistics = np.nan_to_num(statistics[candidates])
        threshold = np.sqrt(ELIMINATION_FACTOR * np.log(len(is_penalised)))
        insignificant_count = int((statistics < threshold).sum())
        dropped_count = math.ceil(insignificant_count / ELIMINATION_DIVISOR)
        dropped = candidates[np.argsort(statistics)][:dropped_count]
        if not len(dropped):
            return submodel
        omitted = omitted | np.isin(np.arange(len(omitted)), dropped)


def _compute_nodewise_directions(columns: Array, is_free: Array, strength: float) -> Array:
    """Return the directions ``z_j / (z_j'x_j)``, shape (p, n), for unit-norm ``columns`` (p, n).

    ``z_j`` is the residual of a scaled lasso of ``x_j`` on the other columns. A row is NaN if ``x_j`` is collinear with
    the unpenalised (``is_free``) columns.
    """
    from ..linalg.coordinate_descent import run_coordinate_descent

    gram, p = columns @ columns.T, len(columns)
    group_starts = np.arange(p + 1)
    ones, zeros = np.ones(p), np.zeros(p)

    def compute_direction(j: int) -> Array:
        is_other_free = is_free & (np.arange(p) != j)
        cross_products = gram[j, is_other_free]
        residual_ss = 1 - cross_products @ BlockGram(gram[np.ix_(is_other_free, is_other_free)]).solve(cross_products)
        if residual_ss < COLLINEARITY_TOLERANCE:
            return np.full_like(columns[j], np.nan)
        coef, gradient = np.zeros((1, p)), gram[[j]]
        for _ in range(SCALED_LASSO_ROUNDS):
            l1 = np.where(is_free, 0, strength * np.sqrt(residual_ss))
            l1[j] = np.inf
            run_coordinate_descent(
                gram,
                gradient,
                coef,
                group_starts,
                ones,
                l1,
                zeros,
                NODEWISE_TOLERANCE * residual_ss,
                NODEWISE_MAX_ITERATIONS,
            )
            residual = columns[j] - coef[0, coef[0] != 0] @ columns[coef[0] != 0]
            residual_ss = residual @ residual
        return residual / (residual @ columns[j])

    return np.array(list(parallel_map(compute_direction, range(p))))


def extract_response(problem: Problem, estimate: Estimate, response_index: int) -> tuple[Problem, Estimate]:
    """Extract the problem and the estimate of one response from a multi-response fit."""
    rows = problem.rows.select_response(response_index)
    coef = estimate.coef[:, response_index].copy()
    deviance = float(rows.map_reduce(lambda chunk: chunk.weighted_sum((chunk.y - chunk.compute_eta(coef)) ** 2)))
    return replace(problem, rows=rows), replace(estimate, coef=coef, deviance=deviance)
