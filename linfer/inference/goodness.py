"""Measures of fit: the log-likelihood, the null model, information criteria and R²."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..data.rows import OFFSET, Chunk, Dataset
from ..errors import LinferError
from ..runtime import Array
from ..solvers.shape import MEAN_COLUMN
from .fit import Fit
from .smooths import get_corrected_df
from .statistics import saved_statistic

NULL_MODEL_OPTIONS: dict[str, Any] = {
    "smoothing": None,
    "omitted": None,
    "precision": None,
    "terms": (),
    "groupings": (),
    "absorbed": (),
    "instruments": None,
    "method": "irls",
}
NEGLIGIBLE_RESIDUAL = 1e-140  # a smaller residual adds nothing to Pearson's statistic, which avoids 0 / 0


@saved_statistic("pearson_chi2")
def get_pearson_chi2(fit: Fit) -> float:
    if fit.estimate.loss.is_quadratic:
        return fit.estimate.deviance
    if not fit.kind.has_response_distribution:
        return np.nan

    def sum_squared_residuals(chunk: Chunk) -> float:
        mu = chunk.columns[MEAN_COLUMN]
        residuals = chunk.y - mu
        is_negligible = np.abs(residuals) < NEGLIGIBLE_RESIDUAL
        return chunk.weighted_sum(np.where(is_negligible, 0, residuals**2 / fit.family.variance(mu)))

    return float(fit.finite_rows.map_reduce(sum_squared_residuals))


@saved_statistic("llf")
def get_log_likelihood(fit: Fit) -> float:
    return fit.kind.compute_log_likelihood(fit)


def fit_null_model(fit: Fit) -> tuple[Dataset, float]:
    """Return the rows, with fitted means, and the deviance of the null model: the offset and any intercept."""
    rows, link = fit.rows, fit.family.link
    if fit.kind.is_nonlinear or (
        fit.has_intercept and OFFSET not in rows.columns and fit.estimate.loss.null_fit_is_mean
    ):
        mean = rows.map_reduce(lambda chunk: chunk.weighted_sum(chunk.y)) / rows.weight_sum
        rows = rows.with_columns({MEAN_COLUMN: rows.make_constant_column(mean)})
        deviance = rows.map_reduce(
            lambda chunk: chunk.weighted_sum(fit.family.deviance(chunk.y, chunk.columns[MEAN_COLUMN]))
        )
        return rows, float(deviance)
    rows = rows.with_design(rows.design.select(np.arange(rows.design.size) == rows.design.intercept))
    if not fit.has_intercept:

        def sum_offset_deviance(chunk: Chunk) -> float:
            eta = chunk.compute_eta(np.zeros(0))
            return chunk.weighted_sum(fit.estimate.loss.compute_derivatives(chunk, eta, None).value)

        means = rows.compute_column(lambda chunk: link.inverse(chunk.compute_eta(np.zeros(0))))
        rows = rows.with_columns({MEAN_COLUMN: means})
        return rows, float(rows.map_reduce(sum_offset_deviance))
    try:
        null_fit = fit.select_groupings().refit(rows=rows, **NULL_MODEL_OPTIONS)
    except LinferError:  # an intercept cannot always compensate for the offset
        return rows.with_columns({MEAN_COLUMN: rows.make_constant_column(np.nan)}), np.nan
    means = rows.compute_column(lambda chunk: link.inverse(null_fit.compute_eta(chunk)))
    return rows.with_columns({MEAN_COLUMN: means}), null_fit.estimate.deviance


@saved_statistic("null_deviance")
def get_null_deviance(fit: Fit) -> float:
    return fit.kind.compute_null_deviance(fit)


@saved_statistic("llnull")
def get_null_log_likelihood(fit: Fit) -> float:
    return fit.kind.compute_null_log_likelihood(fit)


@saved_statistic("centered_tss")
def get_total_sum_of_squares(fit: Fit) -> float:
    if fit.spec.parts:
        return np.nan

    def subtract_offset(chunk: Chunk) -> Array:
        return chunk.y if chunk.offset is None else chunk.y - chunk.offset

    mean = fit.rows.map_reduce(lambda chunk: chunk.weighted_sum(subtract_offset(chunk))) / fit.rows.weight_sum
    return float(fit.rows.map_reduce(lambda chunk: chunk.weighted_sum((subtract_offset(chunk) - mean) ** 2)))


def count_parameters(fit: Fit) -> float:
    """Return the parameter count of AIC and BIC: the coefficients, and any estimated dispersion or shape."""
    return (
        fit.kind.count_parameters(fit)
        or get_corrected_df(fit) + fit.absorbed_rank + fit.family.has_scale + fit.family.estimated_shapes
    )


def compute_aic(fit: Fit) -> float:
    return 2 * count_parameters(fit) - 2 * get_log_likelihood(fit)


def compute_bic(fit: Fit) -> float:
    return float(np.log(fit.nobs) * count_parameters(fit) - 2 * get_log_likelihood(fit))


def compute_rsquared(fit: Fit) -> float:
    """Return the fraction of the null deviance that the model explains."""
    return 1 - fit.estimate.deviance / get_null_deviance(fit) if get_null_deviance(fit) > 0 else np.nan


def compute_within_rsquared(fit: Fit) -> float:
    """Return the fraction that the terms explain of the deviance of the absorbed effects alone."""
    within_squares = fit.absorbed_estimates.within_squares
    return 1 - fit.estimate.deviance / within_squares if within_squares > 0 else np.nan


def compute_adjusted_rsquared(fit: Fit) -> float:
    return 1 - (1 - compute_rsquared(fit)) * (fit.nobs - (fit.has_intercept or bool(fit.spec.absorbed))) / (
        fit.df_resid or np.nan
    )


def compute_likelihood_criterion(fit: Fit) -> float:
    """Return ``-2`` times the penalised log-likelihood, up to a constant that `refit_restricted` leaves unchanged."""
    if fit.spec.groupings:
        return -2 * get_log_likelihood(fit)
    return (
        fit.estimate.penalty - 2 * get_log_likelihood(fit)
        if fit.family.has_correlated_shape
        else fit.estimate.criterion
    )
