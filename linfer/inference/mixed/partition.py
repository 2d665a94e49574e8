"""The division of a mixed model's variance, from which its intraclass correlation and R² follow."""

from __future__ import annotations

import numpy as np

from ...data.rows import Chunk
from ...objective.families import Binomial
from ...runtime import Array
from ..fit import Fit

LATENT_VARIANCES = {
    "logit": np.pi**2 / 3,
    "probit": 1.0,
    "cloglog": np.pi**2 / 6,
}  # of the threshold model of each link


def compute_variance_partition(fit: Fit) -> tuple[float, float, float]:
    """Return the variances on the link scale of the fixed effects, the random effects and the residual.

    They are those of Nakagawa, Johnson and Schielzeth (2017), averaged over the rows.
    """
    details, groupings, coef, family = fit.random_estimates, fit.group_effects, fit.estimate.coef, fit.family
    population, rows = fit.with_rows(None, None).select_groupings(), fit.finite_rows

    def sum_means(chunk: Chunk) -> Array:
        values = [
            chunk.X.matvec(coef),
            population.compute_eta(chunk),
            details.compute_prior_variances(groupings, chunk),
        ]
        return chunk.frequency_weighted_sum(np.array([*values, np.ones(chunk.size) / chunk.precision]))

    fixed_mean, mean_eta, random_variance, inverse_weight = rows.map_reduce(sum_means) / rows.nobs
    fixed_squares = rows.map_reduce(
        lambda chunk: chunk.frequency_weighted_sum((chunk.X.matvec(coef) - fixed_mean) ** 2)
    )
    if isinstance(family, Binomial) and family.link.name in LATENT_VARIANCES:
        residual_variance = fit.scale * LATENT_VARIANCES[family.link.name]
    else:
        eta = np.array([mean_eta + (random_variance / 2 if family.link.name == "log" else 0)])
        mu = family.link.inverse(eta)
        residual_variance = float(
            (fit.scale * inverse_weight * family.variance(mu) / family.link.slope(eta, mu) ** 2)[0]
        )
        residual_variance = float(np.log1p(residual_variance)) if family.link.name == "log" else residual_variance
    return float(fixed_squares / max(rows.nobs - 1, 1)), float(random_variance), residual_variance


def compute_variance_fractions(fit: Fit) -> tuple[float, float, float]:
    """Return the intraclass correlation, and the marginal and conditional R²."""
    fixed, random, residual = fit.get_statistic("variance_partition")
    fixed = fixed if fit.df_model else 0.0  # an intercept leaves only rounding error
    total = fixed + random + residual
    return random / (random + residual), fixed / total, (fixed + random) / total
