"""Model-level diagnostics: collinearity, overdispersion, heteroskedasticity and pseudo-R²."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from ..data.rows import FREQUENCY, OFFSET, WEIGHTS, Chunk, Y
from ..errors import LinferError, check_choice
from ..objective.distributions.base import Distribution
from ..objective.families import Binomial, Gaussian, Poisson
from ..objective.losses import Likelihood
from ..runtime import ignore_float_errors
from ..solvers.dispatch import solve_problem
from ..solvers.problem import Problem
from ..solvers.shape import MEAN_COLUMN
from .fit import Fit
from .goodness import compute_rsquared, get_log_likelihood, get_null_log_likelihood, get_pearson_chi2
from .requirements import require_no_instruments, require_no_kernel_smooths, require_valid_inference
from .residuals import compute_residuals
from .wald import Test

MAX_LOG_GVIF = 700  # keeps exp() from overflowing


@ignore_float_errors
def compute_variance_inflation(fit: Fit) -> pd.DataFrame:
    """Return Fox and Monette's generalised variance inflation factor of each term.

    ``GVIF = det(R_term) det(R_rest) / det(R)``, where ``R`` is the correlation matrix of the estimates without the
    intercept. ``se_ratio`` is ``GVIF ** (1 / (2 df))``.
    """
    require_valid_inference(fit, "Variance inflation")
    require_no_kernel_smooths(fit, "Variance inflation", "Use check_smooths().")
    if not (fit.has_intercept or fit.spec.absorbed) or not fit.finite_mask.all():
        raise LinferError("Variance inflation needs an intercept, and no aliased or separated column.")
    slope_indices = np.flatnonzero(np.arange(len(fit.params)) != fit.spec.design.intercept)
    covariance = fit.estimate.cov_unscaled.select(slope_indices)
    blocks = {
        term.name: np.searchsorted(slope_indices, np.arange(term.start, term.stop))
        for term in fit.spec.terms
        if term.factors
    }
    level_indices = np.flatnonzero(np.zeros(0) if covariance.diagonal is None else covariance.diagonal)
    factor_name = next((name for name, block in blocks.items() if np.array_equal(block, level_indices)), None)
    other_indices = np.delete(np.arange(len(slope_indices)), level_indices if factor_name else [])
    scales = np.sqrt(covariance.variances[other_indices])
    correlation = conditional = covariance.select(other_indices).to_array() / np.outer(scales, scales)
    if factor_name and covariance.diagonal is not None:  # condition on the large factor, by Woodbury's identity
        level_root = covariance.left_factor[level_indices] / np.sqrt(covariance.diagonal[level_indices, None])
        root = covariance.left_factor[other_indices] / scales[:, None]
        conditional = root @ np.linalg.solve(np.eye(root.shape[1]) + level_root.T @ level_root, root.T)
    precision, table_rows = np.linalg.inv(conditional), {}
    for name, indices in blocks.items():
        # A term and its complement have the same factor.
        block = np.ix_(*[np.searchsorted(other_indices, other_indices if name == factor_name else indices)] * 2)
        log_factor = np.linalg.slogdet(correlation[block])[1] + np.linalg.slogdet(precision[block])[1]
        table_rows[name] = (
            np.exp(min(log_factor, MAX_LOG_GVIF)),
            len(indices),
            np.exp(log_factor / (2 * len(indices))),
        )
    return pd.DataFrame(list(table_rows.values()), list(table_rows), ["gvif", "df", "se_ratio"])


@ignore_float_errors
def test_overdispersion(fit: Fit) -> Test:
    """Return Pearson's test for a binomial fit, or Cameron and Trivedi's one-sided test for a Poisson fit."""
    require_valid_inference(fit, "This test")
    rows = fit.finite_rows
    if isinstance(fit.family, Binomial):
        if rows.weight_sum <= rows.nobs or not rows.map_reduce(lambda chunk: np.dot(chunk.y, 1 - chunk.y)):
            raise LinferError("A response of zeros and ones cannot show overdispersion. The test needs trials.")
        return Test.from_statistic(
            "Pearson's test of overdispersion", get_pearson_chi2(fit), fit.df_resid_unseparated, np.inf
        )
    if not isinstance(fit.family, Poisson):
        raise LinferError(f"The test of overdispersion is for Poisson and binomial fits, not {fit.family.name}.")

    def sum_moments(chunk: Chunk) -> tuple[float, float]:
        y, mu = chunk.y * chunk.precision, chunk.columns[MEAN_COLUMN] * chunk.precision
        excess = ((y - mu) ** 2 - y) / mu
        return chunk.frequency_weighted_sum(excess), chunk.frequency_weighted_sum(excess**2)

    n = rows.nobs
    mean, mean_square = np.array(rows.map_reduce(sum_moments)) / n
    mean_leverage = 1 - fit.df_resid / n if fit.spec.groupings or fit.spec.absorbed else 0.0
    z = float((mean + mean_leverage) * np.sqrt((n - 1) / (mean_square - mean**2)))
    return Test("Cameron and Trivedi's test of overdispersion", z, np.nan, np.inf, float(special.ndtr(-z)))


@ignore_float_errors
def test_heteroskedasticity(fit: Fit) -> Test:
    """Return the studentised Breusch-Pagan test: ``n R²`` of the squared Pearson residuals on the design."""
    require_valid_inference(fit, "This test")
    require_no_instruments(fit, "The test of heteroskedasticity")
    fit = fit.kind.build_average_fit(fit, keeps_effects=True) if fit.spec.absorbed else fit
    if not isinstance(fit.family, Gaussian) or not fit.has_intercept or fit.df_model < 1:
        raise LinferError("The test of heteroskedasticity is for Gaussian fits with an intercept and a term.")
    fit.require_in_memory_data("The test of heteroskedasticity")
    rows = fit.rows
    squared_residuals = rows.map_concatenate(lambda chunk: compute_residuals(fit, chunk, "pearson") ** 2)
    columns = {key: values for key, values in rows.columns.items() if key not in (OFFSET, WEIGHTS)}
    frequency = rows.columns.get(FREQUENCY)
    columns |= {Y: squared_residuals} | ({} if frequency is None else {WEIGHTS: frequency})
    auxiliary_fit, _ = solve_problem(Problem(type(rows)(rows.design, columns, rows.size), Likelihood(Gaussian())))
    variance = np.average(
        (squared_residuals - np.average(squared_residuals, weights=frequency)) ** 2, weights=frequency
    )
    return Test.from_statistic(
        "Breusch-Pagan test", fit.nobs - auxiliary_fit.deviance / variance, round(auxiliary_fit.edf.sum()) - 1, np.inf
    )


@ignore_float_errors
def compute_pseudo_rsquared(fit: Fit, kind: str) -> float:
    """Return the pseudo-R² of ``kind``: "mcfadden" ("mcf"), "cox_snell" ("cs"), "nagelkerke" or "deviance"."""
    kind = {"mcf": "mcfadden", "cs": "cox_snell"}.get(kind, kind)
    check_choice("kind", kind, ("mcfadden", "cox_snell", "nagelkerke", "deviance"))
    loss = fit.estimate.loss
    is_discrete, remedy = (
        (loss.is_discrete, "cox_snell") if isinstance(loss, Distribution) else (fit.family.discrete, "deviance")
    )
    if kind == "deviance" and (is_discrete or not fit.spec.parts):
        return compute_rsquared(fit)
    if not fit.family.has_likelihood or (kind != "cox_snell" and not is_discrete):
        raise LinferError(f"The {kind} measure needs the likelihood of a discrete response. Use kind={remedy!r}.")
    if kind == "mcfadden":
        return 1 - get_log_likelihood(fit) / get_null_log_likelihood(fit) if get_null_log_likelihood(fit) else np.nan
    cox_snell = -np.expm1(2 * (get_null_log_likelihood(fit) - get_log_likelihood(fit)) / fit.nobs)
    return float(
        cox_snell if kind == "cox_snell" else cox_snell / -np.expm1(2 * get_null_log_likelihood(fit) / fit.nobs)
    )
