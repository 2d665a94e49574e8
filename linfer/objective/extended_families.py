"""Families with a shape parameter that is either fixed or estimated by maximum likelihood."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import special

from ..errors import LinferError, check_number, format_list
from ..runtime import Array
from .families import INITIAL_MEAN_WEIGHT, INTEGER_TOLERANCE, Family, FamilyValues, Poisson, count_events, y_log_ratio
from .links import LINKS, Link, LogFailure

MIN_ACCURATE_EXCESS = -0.999  # below this, log1p(excess) loses accuracy
MIN_LOOKUP_SIZE = 200  # a lookup table is only built for longer arrays
MIN_STIRLING_SHAPE = 3e3  # from here, the next term of the series is below the rounding error of betaln
MAX_SUMMED_COUNT = 10_000  # up to this count, or the number of rows, polygamma differences are summed directly
SATURATED_GRID_STEP = 0.01  # the deviance is stationary in the interpolated mean, so its error is about 1e-10
SATURATED_GRID_MARGIN = 8.0  # a shape parameter of exp(-8) gives expected log odds beyond -745


class ShapeDerivatives(NamedTuple):
    """Each row's log density, with derivatives in ``m`` auxiliary parameters: the shape, then any log dispersion."""

    log_density: Array  # (n,)
    score: Array  # (m, n)
    information: Array  # minus the second derivatives, (m, m, n)
    cross_information: Array  # minus the mixed derivatives with the mean, (m, n)


class ExtendedFamily(Family):
    """Family with one shape parameter, which is optimised on an unconstrained scale."""

    shape_name: ClassVar[str]
    search_bounds: ClassVar[tuple[float, float]]  # on the unconstrained scale
    initial_value: ClassVar[float] = 0.0
    has_limiting_family: ClassVar[bool] = False  # whether the upper search bound stands for a valid infinite shape

    def __init__(self, shape: float | None, link: Link | str | None) -> None:
        if shape is None and link == "canonical" and self.shape_name != "precision":
            raise LinferError(
                f"The canonical link depends on {self.shape_name}: fix its value, or choose another link."
            )
        setattr(self, self.shape_name, None if shape is None else float(shape))
        self.estimated = shape is None
        super().__init__(link)

    @property
    def shape(self) -> Any:
        """Value of the shape parameter, or None before it is estimated."""
        return getattr(self, self.shape_name)

    @property
    def estimated_shapes(self) -> int:
        return int(self.estimated)

    def with_unconstrained_shape(self, unconstrained_shape: float) -> Self:
        """Return a copy whose shape parameter is set from its value on the unconstrained scale."""
        family = copy.copy(self)
        setattr(family, self.shape_name, self._to_constrained_shape(unconstrained_shape))
        return family

    @property
    def unconstrained_shape(self) -> float:
        """The shape parameter on the scale on which it is optimised."""
        return float(np.log(self.shape))

    def _to_constrained_shape(self, unconstrained_shape: float) -> float:
        return float(np.exp(unconstrained_shape))

    @abstractmethod
    def compute_shape_derivatives(self, y: Array, mu: Array, weight: Any, scale: float) -> ShapeDerivatives:
        """Return `log_density` with its derivatives in the unconstrained shape and any log dispersion."""

    def compute_expected_shape_information(self, mu: Array) -> tuple[Array, Array]:
        """Return the Fisher information between mean and shape, and that of the shape, if `has_correlated_shape`."""
        raise NotImplementedError

    def check_shape_estimate(self, unconstrained_shape: float) -> None:
        """Raise `LinferError` if the estimate has diverged to a limit at which the family is undefined."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape_name}={self.shape!r}, link={self.link.name!r})"


def evaluate_on_counts(function: Callable[[Array], Array], y: Array) -> Array:
    """Return ``function(y)``, using a lookup table if ``y`` holds many small integers."""
    integers = y.astype(np.intp)
    if y.size > MIN_LOOKUP_SIZE and y.max() < y.size and (integers == y).all():
        return function(np.arange(integers.max() + 1.0))[integers]
    return function(y)


def trigamma(x: Any) -> Array:
    """Return the second derivative of ``log Gamma(x)``, by recurrence and Stirling's series."""
    recurrence_sum = sum(1 / (x + k) ** 2 for k in range(8))
    t = 1 / (x + 8)
    s = t * t
    return recurrence_sum + t * (1 + t / 2 + s * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * 5 / 66)))))


def _compute_log_coefficient(theta: float, counts: Array) -> Array:
    """Return ``log(Gamma(theta + counts) / (Gamma(theta) counts!))``, by Stirling's series for a large theta."""
    is_large = (theta >= MIN_STIRLING_SHAPE) & (counts <= theta)
    exact = 0.0 if is_large.all() else -special.betaln(theta, counts + 1) - np.log(theta + counts)
    if not is_large.any():
        return np.asarray(exact)
    log_ratio = (theta + counts - 0.5) * np.log1p(counts / theta) + counts * (np.log(theta) - 1)
    return np.where(is_large, log_ratio - counts / (12 * theta * (theta + counts)) - special.gammaln(counts + 1), exact)


def _sum_reciprocal_powers(y: Array, theta: float) -> tuple[Array, Array]:
    """Return the sums of ``1 / (theta + k)`` and of its square over ``k < y``: differences of polygamma functions."""
    integers = y.astype(np.intp)
    if np.ndim(theta) or y.max() > max(y.size, MAX_SUMMED_COUNT) or (integers != y).any():
        is_large, difference = theta >= MIN_STIRLING_SHAPE, y / (theta * (theta + y))  # 1 / theta - 1 / (theta + y)
        total = 1 / theta + 1 / (theta + y)
        first_series = np.log1p(y / theta) + difference * (1 / 2 + total / 12)
        second_series = difference * (1 + total / 2 + total**2 / 8)
        first, second = special.digamma(y + theta) - special.digamma(theta), trigamma(theta) - trigamma(y + theta)
        return np.where(is_large, first_series, first), np.where(is_large, second_series, second)
    terms = np.append(0.0, 1 / (theta + np.arange(integers.max())))  # these sums do not cancel at a large theta
    return np.cumsum(terms)[integers], np.cumsum(terms**2)[integers]


class NegativeBinomial(ExtendedFamily):
    """Overdispersed counts: ``V(mu) = mu + mu² / theta``. The default link is the logarithm.

    Parameters
    ----------
    theta : float, optional
        Shape parameter. By default it is estimated and stored in ``fit.family.theta``. The estimate is infinite if
        the counts are not overdispersed, which gives the Poisson fit.
    link : Link or str, optional
    """

    shape_name = "theta"
    search_bounds = (-12.0, 16.0)
    default_link = "log"
    has_limiting_family = True
    bounds = (0.0, np.inf)
    edges = (0.0,)
    discrete = True
    is_rate = True
    invalid_response_hint = Poisson.invalid_response_hint
    theta: float

    def __init__(self, theta: float | None = None, link: Link | str | None = None) -> None:
        if theta is not None and theta != np.inf:
            check_number("theta", theta, 0)
        super().__init__(theta, link)

    @property
    def canonical(self) -> Link:  # type: ignore[override]
        return LINKS["log"] if self.theta == np.inf else LogFailure(self.theta)

    def _to_constrained_shape(self, unconstrained_shape: float) -> float:
        return np.inf if unconstrained_shape >= self.search_bounds[1] else float(np.exp(unconstrained_shape))

    def variance(self, mu: Array) -> Array:
        return mu * (1 + mu / self.theta)

    def variance_slope(self, mu: Array) -> Array:
        return 1 + mu * (2 / self.theta)

    def deviance(self, y: Array, mu: Array) -> Array:
        if np.all(self.theta == np.inf):
            return Poisson().deviance(y, mu)
        excess = (y - mu) / (mu + self.theta)
        log_ratio = np.log1p(excess)
        if excess.min(initial=0) < MIN_ACCURATE_EXCESS:  # 1 + excess cancels where the mean is far above y
            log_ratio = np.where(excess < -0.5, np.log((y + self.theta) / (mu + self.theta)), log_ratio)
        return 2 * (y_log_ratio(y, mu) - (y + self.theta) * log_ratio)

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        theta = self.theta
        if np.all(theta == np.inf):
            return Poisson().log_density(y, mu, weight, scale)
        compute_coefficient = partial(_compute_log_coefficient, theta)
        log_binomial_coef = compute_coefficient(y) if np.ndim(theta) else evaluate_on_counts(compute_coefficient, y)
        return weight * (log_binomial_coef - theta * np.log1p(mu / theta) + special.xlogy(y, mu / (mu + theta)))

    def compute_shape_derivatives(self, y: Array, mu: Array, weight: Any, scale: float) -> ShapeDerivatives:
        theta = self.theta
        first_sum, second_sum = _sum_reciprocal_powers(y, theta)
        inverse_total = 1 / (mu + theta)
        excess = (y - mu) * inverse_total
        score = theta * (first_sum - np.log1p(mu / theta) - excess)
        information = theta**2 * (second_sum - (mu / theta + excess) * inverse_total) - score
        cross_information = -theta * excess * inverse_total
        return ShapeDerivatives(
            self.log_density(y, mu, weight, scale),
            (weight * score)[None],
            (weight * information)[None, None],
            (weight * cross_information)[None],
        )

    def log_rate_density(self, y: Array, mu: Array, exposure: Any) -> Array:
        """Return the log-probability of the count ``exposure * y``, whose shape is ``exposure * theta``."""
        theta, events = self.theta, exposure * y
        if np.all(theta == np.inf):
            return Poisson().log_rate_density(y, mu, exposure)
        shape = exposure * theta
        log_coefficient = -special.betaln(shape, events + 1) - np.log(shape + events)
        return log_coefficient - shape * np.log1p(mu / theta) + special.xlogy(events, mu / (mu + theta))

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        rates = mu * weight if np.all(self.theta == np.inf) else rng.gamma(self.theta * weight, mu / self.theta)
        return rng.poisson(rates) / np.float64(weight)

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        if np.all(self.theta == np.inf):
            return Poisson().cdf(y, mu, weight, scale)
        events = count_events(y, weight)  # the sum of `weight` independent counts has the shape `weight * theta`
        probability = special.betainc(self.theta * weight, np.maximum(events, 0) + 1, self.theta / (self.theta + mu))
        return np.where(events < 0, 0.0, probability)

    def validate_response(self, y: Array, weights: Array | None, name: str) -> None:
        super().validate_response(y, weights, name)
        if self.estimated and weights is not None and (is_fraction := np.abs(y - np.rint(y)) > INTEGER_TOLERANCE).any():
            raise LinferError(
                f"Estimating theta requires counts, but {name!r} has rates such as {format_list(y[is_fraction][:3])}. "
                "Model the count, and pass the weights as exposure=."
            )


class Geometric(NegativeBinomial):
    """Number of failures before the first success: ``V(mu) = mu (1 + mu)``. The default link is the logarithm."""

    def __init__(self, link: Link | str | None = None) -> None:
        super().__init__(1.0, link)

    __repr__ = Family.__repr__


class Beta(ExtendedFamily):
    """Proportions strictly between 0 and 1: ``V(mu) = mu (1 - mu) / (1 + precision)``.

    The default link is the logit.

    Parameters
    ----------
    precision : float, optional
        The sum of the two shape parameters. By default it is estimated.
    link : Link or str, optional
    """

    shape_name, search_bounds = "precision", (-8.0, 19.0)
    initial_value = 2.0
    canonical = LINKS["logit"]
    bounds = (0.0, 1.0)
    invalid_response_hint = "For fractions that can be 0 or 1 use QuasiBinomial."
    precision: float

    def __init__(self, precision: float | None = None, link: Link | str | None = None) -> None:
        if precision is not None:
            check_number("precision", precision, 0)
        super().__init__(precision, link)

    def check_shape_estimate(self, unconstrained_shape: float) -> None:
        if unconstrained_shape > self.search_bounds[1] - 1:
            raise LinferError(
                "The precision of the Beta family diverges to infinity: the model fits the response almost exactly. "
                "Use fewer terms, or fix it with Beta(precision=...)."
            )

    def variance(self, mu: Array) -> Array:
        return mu * (1 - mu) / (1 + self.precision)

    def variance_slope(self, mu: Array) -> float:
        return 0.0  # the solver's term in V'(mu) vanishes: the Hessian in mu does not depend on y

    def deviance(self, y: Array, mu: Array) -> Array:
        """Return twice the log-likelihood ratio against the saturated model, whose mean is not ``y`` itself."""
        return self._compute_deviance(y, mu, 1 - mu)

    def _compute_deviance(self, y: Array, mu: Array, mu_complement: Array) -> Array:
        log_odds, precision = special.logit(y), self.precision

        def compute_kernel(mean: Array, complement: Array) -> Array:
            shape = precision * mean
            return (shape - precision * y) * log_odds - special.gammaln(shape) - special.gammaln(precision * complement)

        saturated_logit = _find_saturated_logit(log_odds, precision)
        saturated_kernel = compute_kernel(special.expit(saturated_logit), special.expit(-saturated_logit))
        ratio = saturated_kernel - compute_kernel(mu, mu_complement)
        return 2 * np.maximum(ratio, 0)  # a negative value is rounding error

    @property
    def has_correlated_shape(self) -> bool:
        return self.estimated

    def compute_shape_derivatives(self, y: Array, mu: Array, weight: Any, scale: float) -> ShapeDerivatives:
        precision = self.precision
        success = np.log(y) - special.digamma(precision * mu)
        failure = np.log1p(-y) - special.digamma(precision * (1 - mu))
        score = precision * (special.digamma(precision) + mu * success + (1 - mu) * failure)
        cross_information, information = self.compute_expected_shape_information(mu)
        return ShapeDerivatives(
            self.log_density(y, mu, weight, scale),
            (weight * score)[None],
            (weight * (information - score))[None, None],
            (weight * (cross_information - precision * (success - failure)))[None],
        )

    def compute_expected_shape_information(self, mu: Array) -> tuple[Array, Array]:
        """Source: Ferrari and Cribari-Neto (2004), appendix A, converted to the log precision."""
        precision = self.precision
        success, failure = (mean * trigamma(precision * mean) for mean in (mu, 1 - mu))
        information = mu * success + (1 - mu) * failure - trigamma(precision)
        return precision**2 * (success - failure), precision**2 * information

    def evaluate(self, y: Array, eta: Array) -> FamilyValues:
        mu, mu_complement = self.link.inverse_and_complement(eta)
        a, b = self.precision * mu, self.precision * mu_complement
        variance = np.where(mu * mu_complement > 0, 1 / (self.precision**2 * (trigamma(a) + trigamma(b))), np.nan)
        score = self.precision * (special.logit(y) - special.digamma(a) + special.digamma(b))
        return FamilyValues(mu, score * variance, variance, self._compute_deviance(y, mu, mu_complement))

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        a, b = self.precision * mu, self.precision * (1 - mu)
        constant = special.gammaln(self.precision) - special.gammaln(a) - special.gammaln(b)
        return weight * (constant + (a - 1) * np.log(y) + (b - 1) * np.log1p(-y))

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        draws = rng.beta(self.precision * mu, self.precision * (1 - mu))
        return draws.clip(np.finfo(float).tiny, 1 - np.finfo(float).eps)

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return special.betainc(self.precision * mu, self.precision * (1 - mu), np.clip(y, 0, 1))

    def compute_initial_mean(self, y: Array, mean: float) -> Array:
        return (1 - INITIAL_MEAN_WEIGHT) * y + INITIAL_MEAN_WEIGHT * mean


def _find_saturated_logit(log_odds: Array, precision: float) -> Array:
    """Return ``logit(mu)`` where ``digamma(precision mu) - digamma(precision (1 - mu))`` equals ``log_odds``."""
    return np.interp(log_odds, *_tabulate_expected_log_odds(precision))


@lru_cache(maxsize=8)
def _tabulate_expected_log_odds(precision: float) -> tuple[Array, Array]:
    """Return ``E[logit(y)]`` and ``logit(mu)`` on a grid that covers the log odds of every float in (0, 1)."""
    limit = max(np.log(precision), 0) + SATURATED_GRID_MARGIN
    logits = np.arange(-limit, limit, SATURATED_GRID_STEP)
    shapes = precision * special.expit([logits, -logits])
    return special.digamma(shapes[0]) - special.digamma(shapes[1]), logits
