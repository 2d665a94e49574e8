"""The log-likelihood of a fit whose family describes the response."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..data.rows import WEIGHTS, Chunk, Dataset
from ..objective.extended_families import NegativeBinomial
from ..objective.families import Poisson
from ..objective.tweedie import Tweedie
from ..solvers.shape import MEAN_COLUMN, maximise_over_scale, sum_log_density
from .fit import Fit
from .goodness import NULL_MODEL_OPTIONS, fit_null_model, get_log_likelihood


def compute_log_likelihood(fit: Fit, rows: Dataset, deviance: float) -> float:
    """Return the log-likelihood of ``rows``, which hold their means, at the dispersion that R uses for ``deviance``."""
    family = fit.family
    if not family.has_likelihood:
        return np.nan
    if isinstance(family, Poisson | NegativeBinomial) and _has_rates(rows):
        return float(rows.map_reduce(partial(_sum_log_rate_density, family)))
    scale = family.compute_likelihood_scale(deviance, fit.rows.weight_sum, fit.nobs)
    if scale <= 0:
        return np.inf
    return sum_log_density(
        rows, family, maximise_over_scale(rows, family, scale) if isinstance(family, Tweedie) else scale
    )


def convert_marginal_criterion(fit: Fit, criterion: float) -> float:
    """Return the marginal log-likelihood. Without a dispersion or shape, ``criterion`` lacks the saturated one."""
    if fit.family.has_scale or fit.family.estimated_shapes:
        return -criterion / 2
    return compute_log_likelihood(fit, fit.finite_rows, fit.estimate.deviance) - (criterion - fit.estimate.deviance) / 2


def compute_null_log_likelihood(fit: Fit) -> float:
    """Return the log-likelihood of the intercept and offset. A shape correlated with the mean is re-estimated."""
    if fit.family.has_correlated_shape and fit.has_intercept:
        return get_log_likelihood(fit.refit_restricted(rows=fit_null_model(fit)[0], **NULL_MODEL_OPTIONS))
    return compute_log_likelihood(fit, *fit_null_model(fit))


def _has_rates(rows: Dataset) -> bool:
    """Return whether the response has fractions, which a count family allows only as counts over their weights."""
    return WEIGHTS in rows.columns and bool(
        rows.map_reduce(lambda chunk: np.count_nonzero(chunk.y != np.rint(chunk.y)))
    )


def _sum_log_rate_density(family: Poisson | NegativeBinomial, chunk: Chunk) -> float:
    return chunk.frequency_weighted_sum(family.log_rate_density(chunk.y, chunk.columns[MEAN_COLUMN], chunk.precision))
