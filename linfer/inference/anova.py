"""Analysis of variance: tests of model terms and comparisons of nested models."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from ..data.model_frame import ModelFrame
from ..data.rows import OFFSET, WEIGHTS, Chunk, Dataset, Y
from ..errors import LinferError, RankWarning, check_choice, format_list, warn
from ..formula.smooth_terms import SmoothTerm
from ..formula.spec import Term
from ..linalg.gram import Covariance
from ..objective.families import Gaussian
from ..objective.losses import HessianType, Likelihood
from ..runtime import Array, ignore_float_errors
from ..solvers.dispatch import solve_problem
from ..solvers.estimate import Estimate
from ..solvers.nuisance import sum_shape_information
from ..solvers.problem import Problem
from ..solvers.two_stage import select_least_squares
from .covariance.choice import compute_robust_covariance
from .fit import Fit
from .goodness import compute_likelihood_criterion, get_log_likelihood
from .records import TrainingData
from .requirements import require_likelihood, require_valid_inference
from .smooths import get_reference_df
from .wald import Test, build_wald_test, compute_quadratic_form, test_smooth

TEST_ALIASES = {"f": "f", "lr": "lr", "lrt": "lr", "chisq": "lr", "wald": "wald", "score": "score", "rao": "score"}
NESTING_VARIANCE_TOLERANCE = 1e-14  # residual sum of squares of a projection, relative to the centred sum of squares
NESTING_NORM_TOLERANCE = 1e-24  # the same, relative to the uncentred sum of squares; covers a constant vector
ZERO_COEF_TOLERANCE = 1e-9  # relative to the smallest unscaled standard error; a smaller coefficient is rounding error
DIVISION_GUARD = 1e-300  # avoids division by zero for an all-zero column


def _select_test(test: str | None, fit: Fit, requires_wald: bool = False) -> tuple[str, float]:
    """Validate ``test``; return its kind ("wald", "lr" or "score") and denominator degrees of freedom."""
    require_valid_inference(fit, "An analysis of variance")
    if not fit.kind.has_likelihood:
        if str(test).lower() not in ("none", "wald", "f"):
            require_likelihood(fit, f"The {test} test", "Use test='wald'.")
        return "wald", fit.df_test
    if test is None:
        use_wald = requires_wald or fit.robust is not None
        return "wald" if use_wald else "lr", fit.df_test
    check_choice("test", str(test).lower(), TEST_ALIASES)
    kind = TEST_ALIASES[test.lower()]
    if kind == "f" and not fit.family.has_scale:
        raise LinferError(
            "An F test needs a dispersion that scales the deviance, and this model has none. Use test='lr'."
        )
    if kind == "f" and (fit.robust is not None or requires_wald):
        return "wald", fit.df_test
    if kind != "wald":
        require_likelihood(fit, f"The {test} test", "Use test='wald'.")
        if kind == "score" and (fit.spec.absorbed or fit.spec.parts):
            raise LinferError("The score test is not available for this model. Use test='lr' or 'wald'.")
        if requires_wald:
            raise LinferError(
                f"The terms of a model with smooths support only Wald tests. For test={test!r}, compare two fits."
            )
    return "lr" if kind == "f" else kind, np.inf if kind == "lr" else fit.df_test


@ignore_float_errors
def build_term_table(fit: Fit, typ: int, test: str | None) -> pd.DataFrame:
    """Return the ANOVA table of ``fit``, with one test per term.

    Parameters
    ----------
    typ
        Each term is adjusted for the preceding terms (1), the terms that do not contain it (2), or all others (3).
    test
        A key of `TEST_ALIASES`, or None for the default test of ``fit``.
    """
    if fit.kind.is_nonlinear:
        raise LinferError("A nonlinear model has no terms to drop. Compare two fits, or use t_test.")
    kind, df_denom = _select_test(test, fit, bool(fit.spec.smooths))
    if typ == 1 and fit.spec.smooths:
        raise LinferError("typ=1 is not available: smooths are not fitted in sequence. Use typ=2, or compare two fits.")
    terms = [term for term in fit.spec.all_terms if term.factors]
    terms = sort_terms([replace(term, order=order) for order, term in enumerate(terms)] if fit.spec.parts else terms)
    if typ == 3:
        fit = refit_with_sum_contrasts(fit)
    has_closed_form = kind == "wald" or (fit.estimate.loss.is_quadratic and not fit.estimate.aliased.any())
    submodels, table_rows = _SubmodelCache(fit), dict[str, tuple[Test, float]]()
    for i, term in enumerate(terms):
        omitted_mask = build_omitted_mask(fit, terms, i, typ)
        if term.name in fit.spec.smooths:
            table_rows |= {
                label: (test_smooth(fit, label), np.nan)
                for label, other, _ in fit.smooth_components
                if other.name == term.name
            }
            continue
        term_mask = build_column_mask(fit, [term])
        if has_closed_form:
            statistic, df = compute_wald_statistic(fit, term_mask, omitted_mask)
        else:
            statistic, df = submodels.compare_submodels(omitted_mask | term_mask, omitted_mask, kind)
        tested_columns = np.flatnonzero(term_mask & ~fit.estimate.aliased)
        table_rows[term.name] = (
            build_wald_test(fit, term.name, statistic, df, df_denom, tested_columns),
            statistic * fit.scale,
        )
    table = pd.DataFrame(
        [(result.df_num, reduction, result.statistic, result.pvalue) for result, reduction in table_rows.values()],
        list(table_rows),
        ["df", "sum_sq" if fit.estimate.loss.is_quadratic else "deviance", "statistic", "pvalue"],
        dtype=float,
    )
    if untested_terms := table.index[table["pvalue"].isna()].tolist():
        warn(
            f"There is no test of {format_list(untested_terms)}: aliased, separated, or too many columns for the "
            "covariance.",
            RankWarning,
        )
    if (
        fit.robust is not None
        or fit.spec.smooths
        or fit.spec.first_stage
        or not (kind == "lr" or fit.estimate.loss.is_quadratic)
    ):
        return table.drop(columns=table.columns[1])
    if fit.estimate.loss.is_quadratic:
        table.loc["Residual"] = [fit.df_resid, fit.estimate.deviance, np.nan, np.nan]
    return table


def sort_terms(terms: list[Term]) -> list[Term]:
    """Sort ``terms`` in formula order, except that an interaction follows all the terms that it contains."""
    interactions = [term for term in terms if len(term.factors) > 1]
    interaction_orders = {
        term.name: max(other.order for other in terms if set(other.factors) <= set(term.factors))
        for term in interactions
    }
    return sorted(terms, key=lambda term: (interaction_orders.get(term.name, term.order), len(term.factors)))


def build_omitted_mask(fit: Fit, terms: list[Term], index: int, typ: int) -> Array:
    """Return a mask (p,) of the coefficients that the test of ``terms[index]`` of type ``typ`` leaves out."""
    containing_terms = [other for other in terms if set(other.factors) > set(terms[index].factors)]
    return build_column_mask(fit, {1: terms[index + 1 :], 2: containing_terms, 3: []}[typ])


def build_column_mask(fit: Fit, terms: list[Term]) -> Array:
    """Return a mask (p,) of the coefficients of ``terms``."""
    mask = np.zeros(len(fit.params), bool)
    for term in terms:
        mask[fit.get_term_columns(term)] = True
    return mask


def compute_wald_statistic(fit: Fit, tested_mask: Array, omitted_mask: Array) -> tuple[float, float]:
    """Return the Wald statistic and degrees of freedom of the ``tested_mask`` coefficients.

    The ``omitted_mask`` coefficients are constrained to zero. Aliased columns are ignored.
    """
    tested_mask, omitted_mask = tested_mask & ~fit.estimate.aliased, omitted_mask & ~fit.estimate.aliased
    if not tested_mask.any() or not np.isfinite(fit.bse[tested_mask | omitted_mask]).all():
        return np.nan, tested_mask.sum()

    def compute_joint_statistic(mask: Array) -> float:
        if not mask.any():
            return 0.0
        value, rank, _ = compute_quadratic_form(fit.covariance.select(mask), fit.estimate.coef[mask])
        return value if rank == mask.sum() or fit.robust is None else np.nan

    return compute_joint_statistic(tested_mask | omitted_mask) - compute_joint_statistic(
        omitted_mask
    ), tested_mask.sum()


class _SubmodelCache:
    """Refits of a model with some columns omitted, each computed once."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._fits_by_mask = {np.zeros(len(fit.params), bool).tobytes(): fit}
        self._rows: Dataset | None = None

    def fit_submodel(self, omitted_mask: Array) -> Fit:
        """Return the fit without the ``omitted_mask`` columns, warm-started if all the estimates are finite."""
        fit, key = self.fit, omitted_mask.tobytes()
        if key not in self._fits_by_mask:
            problem = fit.require_training_data("This test").problem
            self._rows = (
                self._rows or (problem.with_initial_coef(fit.estimate.coef) if fit.finite_mask.all() else problem).rows
            )
            self._fits_by_mask[key] = fit.refit_restricted(rows=self._rows, omitted=omitted_mask)
        return self._fits_by_mask[key]

    def compare_submodels(self, reduced_omitted: Array, full_omitted: Array, kind: str) -> tuple[float, float]:
        """Return the score or likelihood-ratio statistic between two submodels, and its degrees of freedom."""
        reduced, full = self.fit_submodel(reduced_omitted), self.fit_submodel(full_omitted)
        if kind == "score":
            statistic = _compute_score_statistic(reduced, full)
        else:
            statistic = compute_likelihood_criterion(reduced) - compute_likelihood_criterion(full)
        return statistic / self.fit.scale, full.rank - reduced.rank


def _compute_score_statistic(reduced: Fit, full: Fit) -> float:
    """Return Rao's statistic ``U' I⁻¹ U``, not yet divided by the dispersion.

    ``U`` and ``I`` are the score and expected information of ``full``, evaluated at the estimate of ``reduced``.
    """
    if reduced.estimate.separation is not None or full.method == "firth":
        raise LinferError("The score test needs a finite maximum likelihood fit of the smaller model. Use test='lr'.")
    design, loss = full.rows.design, reduced.estimate.loss
    state = full.require_training_data("The score test").solver_state
    design = (
        design.select(~full.estimate.aliased)
        if full.estimate.separation is not None or state is None
        else state.rows.design
    )
    rows = full.rows.with_design(design).with_columns({"~eta": reduced.rows.compute_column(reduced.compute_eta)})

    def sum_score_and_information(chunk: Chunk) -> tuple[Array, list[Array]]:
        _, score, weight, _ = loss.compute_derivatives(chunk, chunk.columns["~eta"], HessianType.EXPECTED)
        score_sum = chunk.X.rmatvec(chunk.apply_weights(score))
        return score_sum, chunk.X.compute_gram_blocks(chunk.compute_working_weights(weight))

    score, gram_blocks = rows.map_reduce(sum_score_and_information)
    inverse_information = design.compute_gram(gram_blocks).inverse
    statistic = float(score @ inverse_information.matvec(score))
    if loss.family.has_correlated_shape:
        cross_information, shape_information = sum_shape_information(
            rows, loss.family, lambda chunk: chunk.columns["~eta"]
        )
        regression = inverse_information.matvec(cross_information)
        statistic += float((score @ regression) ** 2 / (shape_information - cross_information @ regression))
    return statistic


def refit_with_sum_contrasts(fit: Fit) -> Fit:
    """Refit with sum-to-zero contrasts, so that the test of a term does not depend on the reference levels."""
    if any(part.build_balanced_design() for part in fit.spec.parts.values()):
        raise LinferError("Type 3 tests of interactions are not available with several formulas. Use typ=2.")
    design = None if fit.spec.parts else fit.spec.build_balanced_design()
    if design is None:
        return fit
    data = fit.require_training_data("A type 3 table")
    if fit.estimate.aliased.any():
        raise LinferError("Type 3 tests are not defined where columns are aliased, as with an empty cell. Use typ=2.")
    rows = data.problem.rows.with_design(design.select_storage(data.problem.rows.size))
    refitted = fit.refit_restricted(rows=fit.expand_predictors(rows))
    return replace(refitted, robust=compute_robust_covariance(refitted, data.covariance))


@ignore_float_errors
def build_model_table(fits: list[Fit], test: str | None) -> pd.DataFrame:
    """Sort ``fits`` by number of smooths and rank, and return a table that tests each against the previous one."""
    fits = sorted(fits, key=lambda fit: (sum(term.name in fit.spec.smooths for term in fit.spec.terms), -fit.df_resid))
    largest = fits[-1]
    kind, df_denom = _select_test(test, next((fit for fit in fits[::-1] if fit.robust is not None), largest))
    if kind == "wald" and any(fit.robust is not None for fit in fits) and any(fit.robust is None for fit in fits[1:]):
        raise LinferError("The Wald test uses the larger model's covariance. Fit that one with the same cov_type.")
    table_rows = [(fits[0].df_resid, fits[0].estimate.deviance, np.nan, np.nan, np.nan)]
    for reduced, full in pairwise(fits):
        check_comparable(reduced, full)
        if kind == "score":
            full.rows.require_random_access("The score test between two fits")
        is_nonlinear = full.kind.is_nonlinear or reduced.kind.is_nonlinear
        pair = (reduced, full) if is_nonlinear else restrict_to_common_rows(reduced, full)
        if (full.has_stacked_design and kind == "wald") or (is_nonlinear and kind != "lr"):
            raise LinferError(
                "These multinomial or nonlinear fits are compared by their deviances. Use wald_test on the larger one."
            )
        if not is_nonlinear:  # as in R, nonlinear models are assumed to be nested
            projection = check_nested(*(fit.select_predictor(0) for fit in pair))
            if full.df_resid == reduced.df_resid and not full.spec.smooths:
                raise make_same_model_error(reduced, full)
        if kind == "wald":
            statistic = _compute_nested_wald_statistic(*pair, projection)
        elif kind == "score":
            statistic = _compute_score_statistic(reduced, full) / largest.scale
        elif full.family.estimated_shapes:
            statistic = 2 * (get_log_likelihood(full) - get_log_likelihood(reduced))
        elif full.method == "firth":
            raise LinferError("These fits minimise different criteria. Use anova(big), or test='wald'.")
        else:
            statistic = (reduced.estimate.deviance - full.estimate.deviance) / largest.scale
        # A penalised smooth can shrink to the reduced model, so the test has at least one degree of freedom.
        df = max(get_reference_df(full) + full.absorbed_rank - get_reference_df(reduced) - reduced.absorbed_rank, 1)
        result = Test.from_statistic("", max(statistic, 0), df, df_denom)
        if full.cluster_moments is not None:
            added_columns = np.flatnonzero(~np.isin(full.names, reduced.names) & full.finite_mask)
            if len(added_columns) != df:
                raise LinferError("Under CR2 the smaller fit must only omit columns. Use wald_test on the larger one.")
            result = build_wald_test(full, "", result.statistic * df, df, df_denom, added_columns)
        table_rows.append((full.df_resid, full.estimate.deviance, result.df_num, result.statistic, result.pvalue))
    columns = ["df_resid", "ssr" if largest.estimate.loss.is_quadratic else "deviance", "df", "statistic", "pvalue"]
    return pd.DataFrame(table_rows, [fit.spec.title for fit in fits], columns, dtype=float)


def make_same_model_error(reduced: Fit, full: Fit) -> LinferError:
    return LinferError(
        f"{reduced.spec.title!r} and {full.spec.title!r} are the same model, so there is nothing to test."
    )


def _has_same_basis_types(reduced: SmoothTerm, full: SmoothTerm) -> bool:
    """Return whether two smooths of the same variables differ at most in basis dimension."""
    if full.constraints is not None and reduced.constraints is None:
        raise LinferError(
            f"{full.name} is monotone in the larger fit only, so the fits are not nested. Compare their AIC."
        )
    return [type(basis) for basis in reduced.bases] == [type(basis) for basis in full.bases]


def restrict_to_common_rows(reduced: Fit, full: Fit) -> tuple[Fit, Fit]:
    """Return both fits on the same in-memory rows: for a Dask frame, the representative rows of ``full``."""
    if (rows := full.rows).is_in_memory:
        return reduced, full
    reduced.scale, full.scale  # noqa: B018  (cached first, since they need all the rows)
    model_frame, full_rows = rows.get_representative_rows(full.require_training_data("").model_frame)
    try:
        _, reduced_rows = reduced.spec.read_new_data(
            rows.get_representative_table(),
            {role: f"~{role}" for role, name in reduced.spec.sources.items() if name is None},
        )
    except LinferError:
        raise LinferError(
            f"{reduced.spec.title!r} reads a column that {full.spec.title!r} does not, so they are not nested. "
            "Compare their AIC."
        ) from None
    reduced_rows = reduced_rows.with_columns(
        {key: full_rows.columns[key] for key in (Y, WEIGHTS) if key in full_rows.columns}
    )
    return reduced.with_rows(model_frame, reduced.expand_predictors(reduced_rows)), full.with_rows(
        model_frame, full_rows
    )


def _compute_checksum(model_frame: ModelFrame, rows: Dataset) -> int:
    """Return an order-independent hash of the index, response and weights."""
    hashes = pd.util.hash_pandas_object(
        pd.DataFrame({key: rows.columns.get(key, 1.0) for key in (Y, WEIGHTS)}, model_frame.index)
    )
    return int(hashes.to_numpy().sum())


def _has_same_rows(first: TrainingData, second: TrainingData) -> bool:
    """Return whether two fits have the same index, response and weights."""
    if not first.problem.rows.is_in_memory:
        return (first.map_rows(_compute_checksum) - second.map_rows(_compute_checksum)) % 2**64 == 0
    first_columns, second_columns = first.problem.rows.columns, second.problem.rows.columns
    has_same_index = first.model_frame.index.equals(second.model_frame.index)
    return has_same_index and all(
        np.array_equal(first_columns.get(key, 1), second_columns.get(key, 1)) for key in (Y, WEIGHTS)
    )


def check_same_rows(reduced: Fit, full: Fit) -> None:
    """Raise unless both fits have the same rows, response and weights."""
    require_valid_inference(reduced, "An analysis of variance")
    titles = f"{reduced.spec.title!r} and {full.spec.title!r}"
    if reduced.is_partitioned != full.is_partitioned:
        raise LinferError(f"Of {titles}, one was fitted to a Dask frame and one in memory. Fit both in the same way.")
    if not _has_same_rows(
        reduced.require_training_data("Comparing fits"), full.require_training_data("Comparing fits")
    ):
        raise LinferError(
            f"{titles} were not fitted to the same rows, response and weights ({reduced.counts.used:,} and "
            f"{full.counts.used:,} rows). Drop the rows that either model drops first, such as those with "
            "missing values, and fit both again."
        )


def check_comparable(reduced: Fit, full: Fit) -> None:
    """Raise unless both fits have the same rows, family, link, loss and estimation method."""
    check_same_rows(reduced, full)
    titles = f"{reduced.spec.title!r} and {full.spec.title!r}"
    signatures = [
        (
            fit.estimate.loss.name,
            fit.family.link,
            fit.method in ("firth", "mm"),
            fit.family.estimated_shapes or getattr(fit.family, "shape", 0),
        )
        for fit in (reduced, full)
    ]
    if signatures[0] != signatures[1]:
        raise LinferError(
            f"{titles} differ in family, link, loss or method, so they are not nested. Compare their AIC."
        )
    if (reduced.kind.is_nonlinear or full.kind.is_nonlinear) and full.rank == reduced.rank:
        raise LinferError(f"{titles} have the same number of parameters, so they are not nested. Compare their AIC.")


def check_nested(reduced: Fit, full: Fit) -> Problem:
    """Raise unless ``reduced`` is nested in ``full``; return the least-squares problem on the design of ``full``.

    A random combination of the reduced design's columns, and the difference of the offsets, must both lie in the
    column space of the full design.
    """
    titles = f"{reduced.spec.title!r} and {full.spec.title!r}"
    columns = {key: values for key, values in full.rows.columns.items() if key not in (OFFSET, WEIGHTS)}
    projection = Problem(
        replace(full.rows, columns=columns), Likelihood(Gaussian()), absorbed=full.absorbed_design.groupings
    )
    shared_smooth_indices = {
        j
        for term in reduced.spec.smooth_terms
        if term.name in full.spec.smooths
        and _has_same_basis_types(reduced.spec.smooths[term.name], full.spec.smooths[term.name])
        for j in range(term.start, term.stop)
    }
    random_coef = np.random.default_rng(0).uniform(1, 2, len(reduced.params)) * ~reduced.estimate.aliased
    random_coef[list(shared_smooth_indices)] = 0  # a smooth of both models counts as nested at any basis dimension
    column_rms = np.sqrt(reduced.rows.compute_gram(lambda chunk: None).diagonal() / reduced.rows.size)
    variances = reduced.estimate.cov_unscaled.variances
    squared_scales = np.divide(1, variances, column_rms**2, where=reduced.finite_mask & (variances > 0))
    random_coef /= np.sqrt(squared_scales + DIVISION_GUARD)
    combination = reduced.rows.map_concatenate(lambda chunk: chunk.X.matvec(random_coef))
    if reduced.spec.absorbed:
        absorbed = reduced.absorbed_design
        effects = np.random.default_rng(0).uniform(1, 2, absorbed.size) * (combination.std() or 1.0)
        combination += reduced.rows.map_concatenate(lambda chunk: absorbed.matvec(chunk.columns, chunk.size, effects))
    offset_difference = (
        np.zeros(len(combination)) + reduced.rows.columns.get(OFFSET, 0.0) - full.rows.columns.get(OFFSET, 0.0)
    )
    for y in (combination, offset_difference):
        if y.any() and _project_response(projection, y).deviance > (
            NESTING_VARIANCE_TOLERANCE * np.var(y) * len(y) + NESTING_NORM_TOLERANCE * (y @ y)
        ):
            raise LinferError(
                f"{titles} are not nested: neither spans the other's columns and offset. Compare their AIC."
            )
    return projection


def _project_response(problem: Problem, y: Array) -> Estimate:
    """Return the least-squares estimate of ``y`` (n,) on the design of ``problem``."""
    return solve_problem(replace(problem, rows=problem.rows.with_columns({Y: y}), select_solver=select_least_squares))[
        0
    ]


def _compute_nested_wald_statistic(reduced: Fit, full: Fit, projection: Problem) -> float:
    """Return the Wald statistic of the linear restrictions that turn ``full`` into ``reduced``.

    ``projection`` comes from `check_nested`. The result is NaN if the restrictions have a singular covariance.
    """
    if not full.finite_mask[~full.estimate.aliased].all() or full.spec.smooths:
        raise LinferError("A Wald test between fits needs finite estimates and no smooths. Use anova(big).")
    if reduced.absorbed_rank != full.absorbed_rank:
        raise LinferError("A Wald test cannot test absorbed effects. Compare fits with the model-based covariance.")
    kept_mask, index_by_name = ~full.estimate.aliased, {name: j for j, name in enumerate(full.spec.names)}
    shared_indices = [
        index_by_name.get(name, -1)
        for name, is_finite in zip(reduced.spec.names, reduced.finite_mask, strict=True)
        if is_finite
    ]
    reduced_eta = reduced.rows.map_concatenate(reduced.compute_eta)
    null_coef = _project_response(projection, reduced_eta - full.rows.columns.get(OFFSET, 0.0)).coef
    scales = np.sqrt(full.estimate.cov_unscaled.variances[kept_mask])
    if -1 not in shared_indices:
        extra_coef = np.delete(null_coef, shared_indices)[np.delete(kept_mask, shared_indices)]
        if np.abs(extra_coef).max(initial=0) < ZERO_COEF_TOLERANCE * scales.min():  # the restrictions only drop columns
            extra_mask = ~np.isin(np.arange(len(kept_mask)), shared_indices)
            return compute_wald_statistic(full, extra_mask, np.zeros_like(kept_mask))[0]
    # The contrasts span the orthogonal complement of the reduced model in the coefficient space of the full model.
    unit_vectors = np.eye(len(reduced.params))[reduced.finite_mask]
    columns = [reduced.rows.map_concatenate(lambda chunk, e=e: chunk.X.matvec(e)) for e in unit_vectors]  # type: ignore[misc]
    column_coefs = [_project_response(projection, column).coef[kept_mask] / scales for column in columns]
    span = np.array(column_coefs).reshape(-1, kept_mask.sum())
    contrasts = np.zeros((kept_mask.sum() - len(span), len(kept_mask)))
    contrasts[:, kept_mask] = np.linalg.svd(span)[2][len(span) :] / scales
    covariance: Covariance = full.covariance.transform(contrasts)
    value, rank, _ = compute_quadratic_form(covariance, contrasts @ (full.estimate.coef - null_coef))
    return value if rank == len(contrasts) else np.nan
