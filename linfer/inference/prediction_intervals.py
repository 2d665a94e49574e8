"""Prediction intervals: quantiles of the response distribution, integrated over the uncertainty in ``eta``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from ..objective.families import Binomial, Family, Gaussian
from ..runtime import Array
from .distributions import compute_critical_value

# Quadrature rules (nodes, unnormalised weights) for a standard normal variable
_GAUSS_HERMITE_RULE = np.polynomial.hermite_e.hermegauss(5)
_UNIFORM_GRID_RULE = np.linspace(-4.5, 4.5, 73), np.exp(-0.5 * np.linspace(-4.5, 4.5, 73) ** 2)
GAUSS_HERMITE_MAX_VARIANCE_RATIO = 0.3  # Var(estimated mean) / Var(y) below which five nodes suffice
GAUSS_HERMITE_MAX_ETA_SE = 0.5  # additional limit for integer responses

GRID_SHAPE = (96, 6)  # lookup table of quantiles over eta and the square root of its standard error
GRID_MIN_ROWS = 2000  # with fewer rows, solve each row directly
GRID_PADDING = 1e-12  # keeps the grid spacing positive for constant input
SPLINE_MAX_ETA_RANGE = 20  # over a wider range the grid is too coarse to interpolate

BOUNDARY_MARGIN = 1e-300  # keeps a value strictly above its lower bound
UPPER_BOUNDARY_MARGIN = 1e-16  # keeps a probability strictly below 1
MAX_MEAN = 1e300  # keeps the mean finite
CDF_TOLERANCE = 1e-7  # relative to p (1 - p), for the quantile at probability p
MAX_ROOT_ITERATIONS = 200
MAX_BRACKET_DOUBLINGS = 60


def compute_observation_bounds(
    family: Family, eta: Array, eta_se: Array, weight: Any, scale: float, alpha: float, df: float
) -> tuple[Array, Array]:
    """Compute central ``1 - alpha`` prediction intervals for new observations.

    Parameters
    ----------
    family : Family
    eta, eta_se : ndarray of shape (n,)
        The linear predictor and its standard error.
    weight : float or ndarray of shape (n,)
        Precision weights or numbers of trials of the new observations.
    scale : float
        The dispersion.
    alpha : float
    df : float
        Degrees of freedom of the critical value.

    Returns
    -------
    lower, upper : ndarray of shape (n,)
        For counts the bounds are integers, and the coverage is at least ``1 - alpha``.
    """
    critical_value = compute_critical_value(alpha, df)
    if isinstance(family, Gaussian):
        mu = family.link.inverse(eta)
        half_width = critical_value * np.sqrt((eta_se * family.link.slope(eta, mu)) ** 2 + scale / weight)
        return mu - half_width, mu + half_width
    mu = family.link.inverse(eta)
    is_valid = (
        np.isfinite(eta_se + scale) & (mu >= family.bounds[0]) & (mu <= family.bounds[1]) & (mu < np.inf) & (weight > 0)
    )
    rows = slice(None) if is_valid.all() else is_valid
    predictive, bounds = _PredictiveDistribution(family, scale), np.where(np.isinf(eta), mu, np.nan) * np.ones((2, 1))
    if is_valid.any():
        for bound, probability in zip(bounds, special.ndtr([-critical_value, critical_value]), strict=True):
            bound[rows] = predictive.compute_quantiles(
                probability, eta[rows], eta_se[rows], weight[rows] if np.ndim(weight) else weight
            )
    return bounds[0], bounds[1]


class _PredictiveDistribution:
    """The predictive distribution of a new observation. Proportions and rates are converted to event counts."""

    def __init__(self, family: Family, scale: float) -> None:
        self.family, self.scale = family, scale
        self.is_integer = family.discrete and (family.has_likelihood or not isinstance(family, Binomial))
        self.is_rate = self.is_integer and family.is_rate

    def compute_quantiles(self, probability: float, eta: Array, eta_se: Array, weight: Any) -> Array:
        """Return the quantile at ``probability`` for each row, shape (n,).

        With at least `GRID_MIN_ROWS` rows and a scalar ``weight``, quantiles are first tabulated on a grid. They are
        then interpolated or, where that is not possible, bracketed by the corners of each row's grid cell.
        """
        divisor = weight if self.is_rate else 1.0
        if len(eta) < GRID_MIN_ROWS or np.ndim(weight):
            return self._solve_quantiles(probability, eta, eta_se, np.broadcast_to(weight, eta.shape)) / divisor
        coordinates = (eta, np.sqrt(eta_se))
        grids = [
            np.linspace(values.min(), values.max() + GRID_PADDING, size)
            for values, size in zip(coordinates, GRID_SHAPE, strict=True)
        ]
        grid_eta, grid_se = [values.ravel() for values in np.meshgrid(grids[0], grids[1] ** 2, indexing="ij")]
        table = self._solve_quantiles(probability, grid_eta, grid_se, np.full(len(grid_eta), weight)).reshape(
            GRID_SHAPE
        )
        positions = [(values - grid[0]) / (grid[1] - grid[0]) for values, grid in zip(coordinates, grids, strict=True)]
        if not self.family.edges and np.isfinite(np.log(table)).all() and np.ptp(eta) < SPLINE_MAX_ETA_RANGE:
            from scipy.interpolate import RectBivariateSpline

            return np.exp(RectBivariateSpline(*map(np.arange, GRID_SHAPE), np.log(table)).ev(*positions))
        corners = np.array([table[:-1, :-1], table[1:, :-1], table[:-1, 1:], table[1:, 1:]])
        i, j = (
            np.minimum(position.astype(np.intp), size - 2) for position, size in zip(positions, GRID_SHAPE, strict=True)
        )
        cell = i * (GRID_SHAPE[1] - 1) + j
        lower, quantiles = corners.min(axis=0).take(cell), corners.max(axis=0).take(cell)
        unresolved = np.flatnonzero(lower != quantiles)
        bracket = (lower[unresolved] - self.is_integer, quantiles[unresolved]) if np.isfinite(table).all() else None
        quantiles[unresolved] = self._solve_quantiles(
            probability, eta[unresolved], eta_se[unresolved], np.full(len(unresolved), weight), bracket
        )
        return quantiles / divisor

    def _compute_cdf(self, y: Array, eta: Array, eta_se: Array, weight: Array) -> Array:
        """Return the family's CDF at ``y`` (n,), averaged over ``N(eta, eta_se²)`` by quadrature."""
        family, link = self.family, self.family.link
        mu = link.inverse(eta)
        variance_ratio = (eta_se * link.slope(eta, mu)) ** 2 * weight / (self.scale * family.variance(mu))
        y, cdf = y / weight if self.is_rate else y, np.empty(len(y))
        is_narrow = (variance_ratio < GAUSS_HERMITE_MAX_VARIANCE_RATIO) & (
            eta_se < GAUSS_HERMITE_MAX_ETA_SE if self.is_integer else True
        )
        for rows, (nodes, node_weights) in ((is_narrow, _GAUSS_HERMITE_RULE), (~is_narrow, _UNIFORM_GRID_RULE)):
            if rows.any():
                node_eta = link.clip_to_monotone_range(eta[rows] + nodes[:, None] * eta_se[rows], eta[rows])
                max_mean = min(family.bounds[1] - UPPER_BOUNDARY_MARGIN, MAX_MEAN)
                means = np.clip(link.inverse(node_eta), family.bounds[0] + BOUNDARY_MARGIN, max_mean)
                flat_y, flat_mu, flat_weight = [
                    np.broadcast_to(values, means.shape).ravel() for values in (y[rows], means, weight[rows])
                ]
                cdf[rows] = (
                    node_weights
                    @ family.cdf(flat_y, flat_mu, flat_weight, self.scale).reshape(means.shape)
                    / node_weights.sum()
                )
        return cdf

    def _solve_quantiles(
        self, probability: float, eta: Array, eta_se: Array, weight: Array, bracket: tuple[Array, Array] | None = None
    ) -> Array:
        """Return the smallest ``y`` with ``CDF(y) >= probability`` for each row.

        Integer responses use bisection. Continuous responses use false position, with a bisection every third step.
        """

        def compute_cdf_excess(y: Array, rows: Any) -> Array:
            return self._compute_cdf(y, eta[rows], eta_se[rows], weight[rows]) - probability

        low, high = bracket or self._find_bracket(compute_cdf_excess, eta, weight)
        rows = np.flatnonzero(high - low > self.is_integer)
        low_excess, high_excess = (np.full(len(eta), sign) for sign in (-1.0, 1.0))
        if not self.is_integer:
            low_excess[rows], high_excess[rows] = (
                compute_cdf_excess(low[rows], rows),
                compute_cdf_excess(high[rows], rows),
            )
            high = np.where(low_excess >= 0, low, high)
            rows = rows[(low_excess[rows] < 0) & (high_excess[rows] > 0)]
        for iteration in range(MAX_ROOT_ITERATIONS):
            rows = rows[np.isfinite(high[rows])]
            if not len(rows):
                break
            fraction = (
                0.5
                if self.is_integer or iteration % 3 == 2
                else low_excess[rows] / (low_excess[rows] - high_excess[rows])
            )
            trial = low[rows] + fraction * (high[rows] - low[rows])
            trial = np.floor(trial) if self.is_integer else trial
            excess = compute_cdf_excess(trial, rows)
            is_upper = (excess >= 0) if self.is_integer else (excess > -CDF_TOLERANCE * probability * (1 - probability))
            high[rows[is_upper]], high_excess[rows[is_upper]] = trial[is_upper], excess[is_upper]
            low[rows[~is_upper]], low_excess[rows[~is_upper]] = trial[~is_upper], excess[~is_upper]
            rows = rows[
                high[rows] - low[rows] > 1
                if self.is_integer
                else high_excess[rows] > CDF_TOLERANCE * probability * (1 - probability)
            ]
        return high

    def _find_bracket(self, compute_cdf_excess: Any, eta: Array, weight: Array) -> tuple[Array, Array]:
        """Return values below and above each quantile. The upper value is infinite if the mean's interval is."""
        low = np.full(len(eta), -1.0 if self.is_integer else 0.0 if self.family.edges else BOUNDARY_MARGIN)
        if self.family.bounds[1] == 1:
            return low, np.ceil(weight) if self.is_rate else np.ones(len(eta))
        high, rows = self.family.link.inverse(eta), np.arange(len(eta))
        high = np.ceil(high * weight if self.is_rate else high) if self.is_integer else high.copy()
        for _ in range(MAX_BRACKET_DOUBLINGS):
            rows = rows[compute_cdf_excess(high[rows], rows) < 0]
            if not len(rows):
                break
            low[rows], high[rows] = high[rows], 2 * high[rows] + self.is_integer
        high[rows] = np.inf
        return low, high
