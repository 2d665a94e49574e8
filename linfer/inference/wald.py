"""Individual and joint Wald tests of functions of the coefficients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError, RankWarning, format_list, warn
from ..formula.hypotheses import Hypotheses, parse_hypotheses
from ..formula.spec import Term
from ..linalg.gram import Covariance
from ..runtime import Array, ignore_float_errors
from .coefficients import uses_profile
from .distributions import compute_chi2_or_f_pvalue, compute_critical_value, compute_two_sided_pvalue
from .fit import Fit
from .goodness import get_null_deviance
from .prediction import format_inestimable_reason
from .requirements import require_valid_inference
from .smooths import get_smooth_tests

CANCELLATION_TOLERANCE = 1e-12  # a few thousand rounding errors, as repeated elimination accumulates
ESTIMABILITY_TOLERANCE = 1e-7  # relative size of a contrast's null-space component that counts as zero
CONSISTENCY_TOLERANCE = 1e-6  # relative size of the out-of-range component above which hypotheses are contradictory
RANK_TOLERANCE = 1e-12  # for the singular values or eigenvalues of a standardised covariance
VARIANCE_FLOOR = 1e-300  # prevents division by zero
MAX_ROBUST_TEST_COLUMNS = 1000  # cost limit for a joint test under a robust covariance


def _unwrap_scalar(values: Array) -> Any:
    """Return a float if ``values`` has one element, and otherwise a copy."""
    return float(values[0]) if len(values) == 1 else values.copy()


class Contrasts:
    """Estimates of functions of the coefficients, each with a t or z test.

    ``effect``, ``sd``, ``statistic`` and ``pvalue`` are floats for one hypothesis, and arrays for several.
    """

    def __init__(self, labels: Any, effect: Array, sd: Array, df: Any, null_values: Any = 0.0) -> None:
        self._labels, self._effect, self._sd, self._df = labels, effect, sd, df
        self.note: str | None = None  # what the estimates assume; it heads the printed table
        with np.errstate(all="ignore"):
            self._statistic = (effect - null_values) / sd

    @property
    def df_denom(self) -> Any:
        """Degrees of freedom of the tests: an array if they differ between hypotheses, as in a mixed model."""
        return _unwrap_scalar(self._df) if np.ndim(self._df) else self._df

    @property
    def effect(self) -> Any:
        """Estimated value of each function."""
        return _unwrap_scalar(self._effect)

    @property
    def sd(self) -> Any:
        """Standard error of `effect`."""
        return _unwrap_scalar(self._sd)

    @property
    def statistic(self) -> Any:
        """The t or z statistic, ``(effect - null value) / sd``."""
        return _unwrap_scalar(self._statistic)

    tvalue = statistic

    @property
    def pvalue(self) -> Any:
        """Two-sided p-value."""
        return _unwrap_scalar(self._compute_pvalues())

    def _compute_pvalues(self) -> Array:
        return compute_two_sided_pvalue(self._statistic, self._df)

    def _compute_critical_value(self, alpha: float) -> Any:
        return compute_critical_value(alpha, self._df)

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the lower and upper bounds at level ``1 - alpha``, shape (number of hypotheses, 2)."""
        return self._effect[:, None] + np.outer(self._sd * self._compute_critical_value(alpha), [-1, 1])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a table with one row per hypothesis and intervals at level ``1 - alpha``.

        The columns are ``effect``, ``se``, ``statistic``, ``pvalue``, ``ci_lower`` and ``ci_upper``. A
        mixed model adds ``df``.
        """
        columns = np.column_stack(
            [self._effect, self._sd, self._statistic, self._compute_pvalues(), self.conf_int(alpha)]
        )
        names = pd.Index(["effect", "se", "statistic", "pvalue", "ci_lower", "ci_upper"], name=self.note)
        frame = pd.DataFrame(columns, self._labels, names)
        return frame.assign(df=self._df) if np.ndim(self._df) else frame

    summary = summary_frame

    def __repr__(self) -> str:
        return self.summary_frame().to_string(float_format="{:.4g}".format, max_rows=60)

    def _repr_html_(self) -> str:
        return self.summary_frame().to_html(float_format="{:.4g}".format, max_rows=60)


@dataclass(frozen=True)
class Test:
    """The result of a hypothesis test.

    ``df_denom`` is infinite for a chi-square test, and ``df_num`` is NaN for a z test.
    """

    __test__ = False
    name: str
    statistic: float
    df_num: float
    df_denom: float
    pvalue: float

    @staticmethod
    def from_statistic(name: str, chi_square: float, df: float, df_denom: float) -> Test:
        """Build a chi-square test if ``df_denom`` is infinite, and otherwise an F test of ``chi_square / df``."""
        statistic = chi_square if df_denom == np.inf or not df else chi_square / df
        return Test(name, float(statistic), df, df_denom, float(compute_chi2_or_f_pvalue(chi_square, df, df_denom)))

    @property
    def fvalue(self) -> float:
        """The statistic as an F ratio."""
        return self.statistic / self.df_num if self.df_denom == np.inf else self.statistic

    @property
    def distribution(self) -> str:
        """The reference distribution, such as ``F(2, 40)``."""
        if np.isnan(self.df_num):
            return "z"
        return f"chi2({self.df_num:.6g})" if self.df_denom == np.inf else f"F({self.df_num:.6g}, {self.df_denom:.0f})"

    def __repr__(self) -> str:
        return f"{self.name}: {self.distribution} = {self.statistic:.4g}, p = {self.pvalue:.3g}"


@ignore_float_errors
def compute_standard_errors(fit: Fit, gradients: Array) -> Array:
    """Return the delta-method standard errors (m,) of functions with ``gradients`` (m, p)."""
    require_valid_inference(fit, "This test")
    return fit.compute_standard_errors(
        fit.covariance.transform(gradients).variances, lambda: fit.estimate.cov_unscaled.transform(gradients).variances
    )


def compute_estimable_mask(fit: Fit, contrasts: Array) -> Array:
    """Return a mask (m,) of the estimable ``contrasts`` (m, p): those invariant to the choice of aliased columns."""
    null_space_vector = fit.estimate.null_space_vector
    if null_space_vector is None:
        return np.ones(len(contrasts), bool)
    tolerance = ESTIMABILITY_TOLERANCE * np.abs(contrasts) @ np.abs(null_space_vector)
    return np.abs(contrasts @ null_space_vector) <= tolerance


def build_contrasts(
    fit: Fit, labels: Any, values: Array, gradients: Array, is_estimable: Array, null_values: Any = 0.0
) -> Any:
    """Return the arguments of `Contrasts`. Entries that are not estimable are NaN and trigger a `RankWarning`."""
    if not is_estimable.all():
        names = format_list(np.asarray(labels)[~is_estimable].tolist())
        warn(f"The result is NaN for {names}: {format_inestimable_reason(fit)}", RankWarning)
    effect, sd = (
        np.where(is_estimable & ~np.isnan(values), array, np.nan)
        for array in (values, compute_standard_errors(fit, gradients))
    )
    return labels, effect, sd, fit.kind.compute_contrast_df(fit, gradients), null_values


def parse_estimable_hypotheses(fit: Fit, hypotheses: Any) -> tuple[Hypotheses, Array]:
    """Parse ``hypotheses`` and return them with an estimability mask. Aliased columns are treated as omitted."""
    require_valid_inference(fit, "This test")
    parsed = parse_hypotheses(hypotheses, fit.names, fit.estimate.coef)
    is_estimable = ~parsed.gradients[:, ~fit.finite_mask].any(axis=1) | compute_estimable_mask(fit, parsed.gradients)
    if not np.isfinite(parsed.values + parsed.gradients.sum(axis=1))[is_estimable].all():
        raise LinferError(f"The hypothesis {hypotheses!r} is infinite or undefined at the estimates.")
    return parsed, is_estimable


def t_test(fit: Fit, hypotheses: Any) -> Contrasts:
    """Test each hypothesis separately."""
    (labels, values, gradients, null_values), is_estimable = parse_estimable_hypotheses(fit, hypotheses)
    return Contrasts(*build_contrasts(fit, labels, values, gradients, is_estimable, null_values))


@ignore_float_errors
def wald_test(fit: Fit, hypotheses: Any, use_f: bool | None) -> Test:
    """Test ``hypotheses`` jointly. Redundant restrictions do not add degrees of freedom."""
    (labels, values, gradients, null_values), is_estimable = parse_estimable_hypotheses(fit, hypotheses)
    df_denom = fit.kind.compute_joint_df(fit, lambda: gradients)
    df_denom = df_denom if use_f is None else np.inf if not use_f else min(df_denom, fit.df_resid)
    if not is_estimable.all():
        names = format_list(np.array(labels)[~is_estimable].tolist())
        warn(f"The test is NaN because of {names}: {format_inestimable_reason(fit)}", RankWarning)
        return Test.from_statistic("Wald test", np.nan, len(labels), df_denom)
    gradients, distance = _reduce_restrictions(fit, gradients, values, null_values, hypotheses)
    covariance = fit.covariance.transform(gradients)
    chi_square, rank, _ = compute_quadratic_form(covariance, distance)
    if rank == len(distance) and np.isfinite(compute_standard_errors(fit, gradients)).all():
        if use_f is False:
            return Test.from_statistic("Wald test", chi_square, rank, df_denom)
        return build_wald_test(fit, "Wald test", chi_square, rank, df_denom, gradients)
    model_covariance = fit.estimate.cov_unscaled.transform(gradients)
    _, model_rank, out_of_range_norm = compute_quadratic_form(model_covariance, distance)
    inverse_se = 1 / np.sqrt(model_covariance.variances + VARIANCE_FLOOR)
    if out_of_range_norm > CONSISTENCY_TOLERANCE * np.abs(distance) @ inverse_se or not model_rank:
        raise _make_contradiction_error(hypotheses)
    if fit.robust is not None and (rank < model_rank or not np.isfinite(compute_standard_errors(fit, gradients)).all()):
        raise LinferError(
            f"The covariance ({fit.robust.label}) is singular for these {model_rank} restrictions, "
            "so they cannot be tested jointly. Test fewer restrictions, or use more clusters."
        )
    return Test.from_statistic("Wald test", chi_square, model_rank, df_denom)


def _reduce_restrictions(
    fit: Fit, gradients: Array, values: Array, null_values: Array, hypotheses: Any
) -> tuple[Array, Array]:
    """Return equivalent independent restrictions (m, p), and their distances (m,) from the null hypothesis.

    ``a - b`` and ``b`` have a correlation of -1 to rounding error if ``b`` is in much larger units than ``a``.
    Gaussian elimination, pivoting on the coefficient with the largest standard error, separates them exactly.
    """
    is_used = gradients != 0
    if is_used.any(axis=1).all() and is_used.sum(axis=0).max() <= 1:  # no coefficient is in two restrictions
        return gradients, values - null_values
    used, coef = np.flatnonzero(is_used.any(axis=0)), fit.estimate.coef
    scales = np.sqrt(np.nan_to_num(fit.estimate.cov_unscaled.variances[used])) + np.finfo(float).tiny
    constants = _subtract_exactly(values, gradients @ coef, np.abs(gradients) @ np.abs(coef)) - null_values
    remaining, reduced = np.column_stack([gradients[:, used], constants]), []
    while (magnitudes := np.abs(remaining[:, :-1]) * scales).any():
        row, column = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        reduced.append(remaining[row].copy())
        affected = np.flatnonzero(remaining[:, column])
        update = np.outer(remaining[affected, column] / remaining[row, column], remaining[row])
        remaining[affected] = _subtract_exactly(remaining[affected], update, np.abs(update))
    if remaining[:, -1].any() or not reduced:
        raise _make_contradiction_error(hypotheses)
    restrictions = np.zeros((len(reduced), len(coef)))
    restrictions[:, used], constants = np.array(reduced)[:, :-1], np.array(reduced)[:, -1]
    return restrictions, restrictions @ coef + constants


def _subtract_exactly(left: Array, right: Array, magnitude: Array) -> Array:
    """Return ``left - right``, with zero where the difference is rounding error in terms of size ``magnitude``."""
    difference = left - right
    return np.where(np.abs(difference) <= CANCELLATION_TOLERANCE * magnitude, 0.0, difference)


def _make_contradiction_error(hypotheses: Any) -> LinferError:
    return LinferError(f"The hypotheses {hypotheses!r} contradict each other, or do not restrict the coefficients.")


@ignore_float_errors
def compute_quadratic_form(covariance: Covariance, v: Array) -> tuple[float, int, float]:
    """Compute ``v' V⁻ v`` for a generalised inverse of ``V = covariance``.

    Returns
    -------
    value : float
        The quadratic form; NaN if a variance is not finite.
    rank : int
        The numerical rank of ``V``.
    out_of_range_norm : float
        The norm of the component of the standardised ``v`` outside the range of the standardised ``V``.
    """
    variances, root, diagonal = covariance.variances, covariance.left_factor, covariance.diagonal
    if not np.isfinite(variances).all():
        return np.nan, len(v), 0.0
    if diagonal is not None and (diagonal > 0).all() and covariance.right_factor is None:  # Woodbury's identity
        scaled_root, v = root / np.sqrt(diagonal)[:, None], v / np.sqrt(diagonal)
        projection = v @ scaled_root
        capacitance = np.eye(len(projection)) + scaled_root.T @ scaled_root
        return float(v @ v - projection @ np.linalg.solve(capacitance, projection)), len(v), 0.0
    std = np.sqrt(np.where(variances > 0, variances, 1.0))
    if covariance.right_factor is None and (diagonal is None or not diagonal.any()):
        eigenvectors, spectrum, _ = np.linalg.svd(root / std[:, None], full_matrices=False)
        is_nonzero, spectrum = spectrum > RANK_TOLERANCE, spectrum**2
    else:
        spectrum, eigenvectors = np.linalg.eigh(covariance.to_array() / np.outer(std, std))
        is_nonzero = spectrum > RANK_TOLERANCE * len(v)
    projection = (v / std) @ eigenvectors[:, is_nonzero]
    value = float(projection**2 @ (1 / spectrum[is_nonzero])) if is_nonzero.any() else np.inf if v.any() else np.nan
    return value, int(is_nonzero.sum()), float(np.linalg.norm(v / std - eigenvectors[:, is_nonzero] @ projection))


def test_columns(fit: Fit, columns: Array, name: str = "Wald test") -> Test:
    """Test jointly that the coefficients at indices ``columns`` are zero. The statistic is NaN if untestable."""
    columns = columns[~fit.estimate.aliased[columns]]
    is_testable = (
        np.isfinite(fit.bse[columns]).all()
        and len(columns)
        and (fit.robust is None or len(columns) <= MAX_ROBUST_TEST_COLUMNS)
    )
    chi_square, rank = np.nan, 0
    if is_testable:
        chi_square, rank, _ = compute_quadratic_form(fit.covariance.select(columns), fit.estimate.coef[columns])
    chi_square = chi_square if rank == len(columns) or fit.robust is None else np.nan
    return build_wald_test(fit, name, chi_square, len(columns), compute_column_df(fit, columns), columns)


def build_wald_test(fit: Fit, name: str, chi_square: float, df: float, df_denom: float, contrasts: Array) -> Test:
    """Return the test of the Wald statistic ``chi_square`` of contrasts (m, p), or of coefficients by index (m,)."""
    if (moments := fit.cluster_moments) is None or np.isnan(chi_square):
        return Test.from_statistic(name, chi_square, df, df_denom)
    multiplier, df_denom = moments.compute_hotelling_test(contrasts)
    return Test.from_statistic(name, multiplier * chi_square, df, df_denom)


def compute_column_df(fit: Fit, columns: Array) -> float:
    """Return the denominator degrees of freedom of the joint test of the coefficients at indices ``columns``."""
    return fit.kind.compute_joint_df(fit, lambda: 1.0 * (columns[:, None] == np.arange(len(fit.params))))


def test_term(fit: Fit, term: Term) -> Test:
    """Test the hypothesis that all of a term's coefficients are zero."""
    if uses_profile(fit) and term.name in fit.get_statistic("profile_term_ratios"):
        return Test.from_statistic(
            term.name,
            fit.get_statistic("profile_term_ratios")[term.name],
            int(fit.finite_mask[fit.get_term_columns(term)].sum()),
            np.inf,
        )
    return test_columns(fit, fit.get_term_columns(term), term.name)


def test_overall(fit: Fit) -> Test:
    """Test a least squares fit against the intercept-only model."""
    require_valid_inference(fit, "The F test")
    if fit.robust is not None or fit.spec.groupings or fit.spec.absorbed or fit.spec.first_stage:
        return test_columns(fit, np.flatnonzero(np.arange(len(fit.names)) != fit.spec.design.intercept))
    with np.errstate(all="ignore"):
        chi_square = np.float64(get_null_deviance(fit) - fit.estimate.deviance) / fit.scale
    return Test.from_statistic("F test", chi_square if fit.df_model > 0 else np.nan, fit.df_model, fit.df_test)


def test_smooth(fit: Fit, label: str) -> Test:
    """Test the hypothesis that the smooth component ``label`` is zero."""
    chi_square, df = get_smooth_tests(fit)[label]
    _, _, columns = next(component for component in fit.smooth_components if component[0] == label)
    # The least penalised columns decide whether the smooth varies between or within any groups.
    leading_columns = columns.start + np.argsort(-fit.estimate.edf[columns])[: int(np.nan_to_num(df)) or 1]
    return build_wald_test(fit, label, chi_square, df, compute_column_df(fit, leading_columns), leading_columns)
