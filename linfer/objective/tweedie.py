"""The Tweedie family, whose density is a series (Dunn and Smyth 2005)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from ..errors import LinferError, check_number, format_list
from ..runtime import Array
from .extended_families import ExtendedFamily, ShapeDerivatives, evaluate_on_counts, trigamma
from .families import log_gamma
from .links import Link, Power

DENSITY_POINTS_PER_STD = 2  # minimum grid density of the strided Tweedie series, per standard deviation
CDF_POINTS_PER_STD = 50
SERIES_HALF_WIDTH_STDS = 8  # the series is summed over this many standard deviations on each side of its mode
SERIES_EXTRA_TERMS = 6  # further terms on each side, for a series with a small standard deviation
POWER_BOUND_MARGIN = 0.1  # an unconstrained power this close to a search bound has diverged


class Tweedie(ExtendedFamily):
    """Non-negative continuous responses with exact zeros: ``V(mu) = mu ** power``. The default link is the logarithm.

    A Tweedie variable is compound Poisson-gamma: the sum of a Poisson number of gamma variables.

    Parameters
    ----------
    power : float, optional
        Strictly between 1 and 2. By default it is estimated, together with the dispersion.
    link : Link or str, optional
    """

    shape_name = "power"
    search_bounds = (-4.6, 4.6)
    default_link = "log"
    bounds = (0.0, np.inf)
    edges = (0.0,)
    has_scale = True
    invalid_response_hint = "Choose a family that allows negative values, such as Gaussian."
    power: float

    def __init__(self, power: float | None = None, link: Link | str | None = None) -> None:
        if power is not None:
            try:
                check_number("power", power, 1, 2)
            except LinferError as error:
                family_names = format_list(["Gaussian", "QuasiPoisson", "Gamma", "InverseGaussian"])
                raise LinferError(f"{error} The powers 0, 1, 2 and 3 are the families {family_names}.") from None
        super().__init__(power, link)

    @property
    def canonical(self) -> Link:  # type: ignore[override]
        return Power(1 - (self.power or 1.5))

    @property
    def unconstrained_shape(self) -> float:
        return float(special.logit(self.power - 1))

    def _to_constrained_shape(self, unconstrained_shape: float) -> float:
        return 1 + float(special.expit(unconstrained_shape))

    def check_shape_estimate(self, unconstrained_shape: float) -> None:
        if abs(unconstrained_shape) > self.search_bounds[1] - POWER_BOUND_MARGIN:
            limit, alternative = (1, "QuasiPoisson or NegativeBinomial") if unconstrained_shape < 0 else (2, "Gamma")
            distribution = "counts" if unconstrained_shape < 0 else "a gamma variable"
            raise LinferError(
                f"The Tweedie power converges to its bound {limit}, so the response resembles {distribution}. "
                f"Use {alternative}, or fix the power with Tweedie(power=...)."
            )

    def variance(self, mu: Array) -> Array:
        return np.exp(self.power * np.log(mu))

    def variance_slope(self, mu: Array) -> Array:
        return self.power * self.variance(mu) / mu

    def deviance(self, y: Array, mu: Array) -> Array:
        p = self.power
        mu_power = np.exp((1 - p) * np.log(mu))
        return 2 * (y ** (2 - p) / ((1 - p) * (2 - p)) - y * mu_power / (1 - p) + mu * mu_power / (2 - p))

    def _compute_poisson_gamma_parameters(self, mu: Array, scale: Array | float) -> tuple[Array, float, Array]:
        """Return the Poisson rate, the gamma shape and the gamma scale of the compound Poisson-gamma form."""
        p = self.power
        return mu ** (2 - p) / (scale * (2 - p)), (2 - p) / (p - 1), scale * (p - 1) * mu ** (p - 1)

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        scales, is_positive = np.broadcast_to(scale / weight, y.shape), y > 0
        log_densities = -np.add(*self._compute_exponent_terms(y, mu, scales))
        log_densities[is_positive] += _DensitySeries(y[is_positive], scales[is_positive], self.power).log_normaliser
        return log_densities

    def _compute_exponent_terms(self, y: Array, mu: Array, scales: Array) -> tuple[Array, Array]:
        """Return the two terms whose sum is minus the part of the log density that depends on ``mu``."""
        p = self.power
        factor = mu ** (1 - p) / scales
        return mu * factor / (2 - p), y * factor / (p - 1)

    def compute_shape_derivatives(self, y: Array, mu: Array, weight: Any, scale: float) -> ShapeDerivatives:
        p = self.power
        scales = np.broadcast_to(scale / weight, y.shape)
        is_positive = y > 0
        log_mu, (rate_term, ratio_term) = np.log(mu), self._compute_exponent_terms(y, mu, scales)
        rate_slope, ratio_slope = 1 / (2 - p) - log_mu, -1 / (p - 1) - log_mu  # of their logarithms, in the power
        exponent, exponent_slope = rate_term + ratio_term, rate_term * rate_slope + ratio_term * ratio_slope
        exponent_curvature = rate_term * (rate_slope**2 + (2 - p) ** -2) + ratio_term * (ratio_slope**2 + (p - 1) ** -2)
        log_densities, score = -exponent, np.array([-exponent_slope, exponent])
        information = np.array([[exponent_curvature, -exponent_slope], [-exponent_slope, exponent]])

        series = _DensitySeries(y[is_positive], scales[is_positive], p)
        log_normaliser, series_gradient, series_hessian = series.compute_derivatives()
        log_densities[is_positive] += log_normaliser
        score[:, is_positive] += series_gradient
        information[..., is_positive] -= series_hessian

        # Convert from the power to its unconstrained value, logit(power - 1).
        jacobian = np.array([[(p - 1) * (2 - p)], [1.0]])
        score *= jacobian
        information *= jacobian * jacobian[:, None]
        information[0, 0] -= score[0] * (3 - 2 * p)
        mean_score = (y - mu) / (scales * self.variance(mu))
        return ShapeDerivatives(log_densities, score, information, jacobian * [log_mu * mean_score, mean_score])

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        rate, shape, gamma_scale = self._compute_poisson_gamma_parameters(mu, scale / weight)
        return rng.gamma(rng.poisson(rate) * shape, gamma_scale)

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        rate, shape, gamma_scale = self._compute_poisson_gamma_parameters(mu, scale / weight)
        ratio = np.maximum(y, 0) / gamma_scale

        def compute_term(count: Array, indices: Array | slice) -> Array:
            poisson_probability = np.exp(count * np.log(rate[indices]) - rate[indices] - log_gamma(count + 1))
            return poisson_probability * special.gammainc(count * shape, ratio[indices])

        series_sum = _sum_series(compute_term, rate, rate, points_per_std=CDF_POINTS_PER_STD)
        return np.where(y < 0, 0.0, np.minimum(np.exp(-rate) + series_sum, 1))


class _DensitySeries:
    """The factor of the density of positive ``y`` that does not depend on the mean: ``sum(W[j]) / y`` over ``j >= 1``.

    ``log W[j] = j * slope - log j! - log Gamma(j * shape)``, where ``shape`` is that of the gamma summands.
    """

    def __init__(self, y: Array, scales: Array, power: float) -> None:
        self._log_y = np.log(y)
        self._power = power
        self._shape = (2 - power) / (power - 1)
        self._log_ratio = self._log_y - np.log(scales * (power - 1))
        self._slope = self._shape * self._log_ratio - np.log(scales * (2 - power))
        self._mode = y ** (2 - power) / (scales * (2 - power))
        self._max_log_term = self._compute_log_term(np.maximum(np.rint(self._mode), 1), slice(None))

    def _compute_log_term(self, count: Array, indices: Array | slice) -> Array:
        log_denominator = evaluate_on_counts(lambda j: special.gammaln(j + 1) + special.gammaln(j * self._shape), count)
        return count * self._slope[indices] - log_denominator

    def _sum_terms(self, compute_factors: Callable[[Array, Array | slice], Array | float]) -> Array:
        """Return the sum of ``compute_factors(j, indices) * W[j]``, relative to the largest ``W[j]``."""

        def compute_term(count: Array, indices: Array | slice) -> Array:
            relative_term = np.exp(self._compute_log_term(count, indices) - self._max_log_term[indices])
            return relative_term * compute_factors(count, indices)

        return _sum_series(compute_term, self._mode, self._mode / (1 + self._shape))

    @property
    def log_normaliser(self) -> Array:
        return self._max_log_term + np.log(self._sum_terms(lambda count, indices: 1.0)) - self._log_y

    def compute_derivatives(self) -> tuple[Array, Array, Array]:
        """Return `log_normaliser`, and its gradient (2, n) and Hessian (2, 2, n) in the power and log dispersion.

        They are moments of the derivatives of ``log W[j]``, under weights proportional to ``W[j]``.
        """
        excess = self._power - 1
        complement = 2 - self._power
        shape = self._shape
        shape_first, shape_second = -(excess**-2), 2 * excess**-3  # derivatives in the power
        slope_first = shape_first * self._log_ratio - shape / excess + 1 / complement
        slope_second = shape_second * self._log_ratio - 2 * shape_first / excess + shape / excess**2 + complement**-2

        def compute_factors(count: Array, indices: Array | slice) -> Array:
            digamma = evaluate_on_counts(lambda j: special.digamma(j * shape), count)
            curvature = evaluate_on_counts(lambda j: j * shape_first**2 * trigamma(j * shape), count)
            first = count * (slope_first[indices] - shape_first * digamma)
            second = count * (slope_second[indices] - shape_second * digamma - curvature)
            return np.array([np.ones(len(count)), count, count**2, first, count * first, first**2 + second])

        sums = self._sum_terms(compute_factors)
        mean_count, mean_square, mean_first, mean_product, mean_second = sums[1:] / sums[0]
        mixed = -shape_first * mean_count - (1 + shape) * (mean_product - mean_count * mean_first)
        hessian = [[mean_second - mean_first**2, mixed], [mixed, (1 + shape) ** 2 * (mean_square - mean_count**2)]]
        log_normaliser = self._max_log_term + np.log(sums[0]) - self._log_y
        return log_normaliser, np.array([mean_first, -(1 + shape) * mean_count]), np.array(hessian)


def _sum_series(
    compute_term: Callable[[Array, Array], Array],
    mode: Array,
    variance: Array,
    points_per_std: int = DENSITY_POINTS_PER_STD,
) -> Array:
    """Sum ``compute_term(count, indices)`` over ``count >= 1`` for each row.

    The terms must be bell-shaped in ``count``, with the given ``mode`` and ``variance``, both of shape (n,). A wide,
    smooth bell is summed with a stride that leaves ``points_per_std`` points per standard deviation, which is as
    accurate as the full sum.
    """
    std = np.sqrt(variance)
    stride = np.maximum(np.floor(std / points_per_std), 1)
    half_width = np.ceil((SERIES_HALF_WIDTH_STDS * std + SERIES_EXTRA_TERMS) / stride)
    centre = np.maximum(np.rint(mode), 1)
    total = compute_term(centre, np.arange(len(mode)))
    steps_below = int(np.minimum(half_width, centre / stride).max(initial=0))
    steps_above = int(half_width.max(initial=0))
    for k in (*range(-steps_below, 0), *range(1, steps_above + 1)):
        count = centre + k * stride
        indices = np.flatnonzero((count >= 1) & (abs(k) <= half_width))
        total[..., indices] += compute_term(count[indices], indices)
    return total * stride
