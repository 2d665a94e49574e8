"""Families: the conditional distribution of the response given its mean."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import special

from ..errors import FractionalResponseError, LinferError, format_list
from ..runtime import Array
from .links import LINKS, Link, Log, as_link

MIN_LOG_LINK_MEAN = 1e-150  # keeps a mean that underflows inside the bounds
INTEGER_TOLERANCE = 1e-7  # maximum distance of a count from an integer
RATE_TOLERANCE = 1e-3  # rates and proportions may be rounded to three decimals
MAX_TOLERANCE_WEIGHT = 100  # caps the rounding allowance of count_events at 0.1 events
MIN_LOOKUP_SIZE = 1000  # a lookup table is only built for longer arrays
MIN_BETA_SHAPE = 1e-300  # betainc requires positive shape parameters
MIN_QUASI_POISSON_SCALE = 1 + 1e-6  # a negative binomial requires variance > mean
MIN_QUASI_BINOMIAL_PRECISION = 1e-3  # a beta distribution requires a positive precision
MIN_VALUES_PER_LOOKUP_ENTRY = 4  # a larger lookup table saves no time
INITIAL_MEAN_WEIGHT = 0.1  # of the overall mean in each initial mean, which keeps it inside the bounds


class FamilyValues(NamedTuple):
    """Per-row quantities of a family at a given linear predictor."""

    mu: Array
    residual: Array  # the score for mu is residual / variance
    variance: Array
    deviance: Array


class Family(ABC):
    """Distribution of a response with mean ``mu`` and variance ``scale * variance(mu) / weight``.

    Parameters
    ----------
    link : Link or str, optional
        identity, log, logit, probit, cloglog, cauchit, inverse, inverse_squared, sqrt or canonical.
        The default is the same as in R.
    """

    canonical: Link
    default_link: ClassVar[str] = "canonical"
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of the mean
    edges: tuple[float, ...] = ()  # the bounds that a response can equal
    has_scale: ClassVar[bool] = False  # whether the dispersion is estimated
    has_likelihood: ClassVar[bool] = True
    discrete: ClassVar[bool] = False
    is_rate: ClassVar[bool] = False  # whether the distribution applies to the count y * weight
    invalid_response_hint: ClassVar[str] = "Choose another family."  # appended to errors about the response

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if len(args) > 1 and hasattr(args[1], "shape"):
            raise TypeError(f"{cls.__name__} is a family. For a model on arrays use GLM(y, X, {cls.__name__}()).")
        return super().__new__(cls)

    def __init__(self, link: Link | str | None = None) -> None:
        self.link = as_link(self.default_link if link is None else link, self.canonical)

    @abstractmethod
    def variance(self, mu: Array) -> Array:
        """Return the variance function ``V(mu)``."""

    @abstractmethod
    def variance_slope(self, mu: Array) -> Array | float:
        """Return the derivative ``V'(mu)``."""

    @abstractmethod
    def deviance(self, y: Array, mu: Array) -> Array:
        """Return the unit deviance, ``2 * integral from mu to y of (y - t) / V(t) dt``."""

    @abstractmethod
    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        """Return the log-likelihood of each observation, with R's convention for weights."""

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        """Return a random response for each mean. ``weight`` has the meaning that it has in `cdf`."""
        raise LinferError(f"The {self.name} family cannot be simulated. Define its draw method.")

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        """Return the cumulative distribution function at ``y``."""
        raise LinferError(f"The {self.name} family has no distribution function. Define its cdf.")

    def compute_likelihood_scale(self, deviance: float, weight: float, nobs: float) -> float:
        """Return the dispersion at which R evaluates the likelihood."""
        return deviance / weight if self.has_scale else 1.0

    def evaluate(self, y: Array, eta: Array) -> FamilyValues:
        """Return the mean, residual, variance and unit deviance at ``eta``."""
        mu = self.link.inverse(eta)
        if type(self.link) is Log and self.bounds[0] == 0:
            np.maximum(mu, MIN_LOG_LINK_MEAN, out=mu)
        return FamilyValues(mu, y - mu, self.variance(mu), self.deviance(y, mu))

    def compute_initial_mean(self, y: Array, mean: float) -> Array:
        """Return initial means for IRLS: the response, shifted into the interior of ``bounds``."""
        if self.discrete and self.bounds[0] == 0:  # small counts are noisy estimates of their means
            return np.maximum(0.5 * (y + min(mean, 2.0)), y - 1)
        return y if self.bounds[0] < 0 else y + INITIAL_MEAN_WEIGHT * mean

    def validate_response(self, y: Array, weights: Array | None, name: str) -> None:
        """Raise `LinferError` if the response ``y``, named ``name``, is outside the support of the family."""
        low, high = self.bounds
        y_min, y_max = y.min(), y.max()
        is_closed = bool(self.edges)
        is_within_bounds = low <= y_min and y_max <= high if is_closed else low < y_min and y_max < high
        if not is_within_bounds:
            invalid_mask = (y < low) | (y > high) if is_closed else (y <= low) | (y >= high)
            allowed = f"{'at least' if is_closed else 'above'} {low:g}"
            allowed += f" and {'at most' if is_closed else 'below'} {high:g}" if np.isfinite(high) else ""
            invalid_values = format_list(np.unique(y[invalid_mask]), 3)
            raise LinferError(
                f"A {self.name} response must be {allowed}, but {name!r} has {invalid_values}. "
                + self.invalid_response_hint
            )
        if self.discrete and self.has_likelihood and not (y == np.rint(y)).all() and not _is_count(y, weights).all():
            robust_hint = " Or pass cluster= or cov_type='HC1'." * (type(self) in QUASI_FAMILIES)
            raise FractionalResponseError(
                f"A {self.name} response must count events, but {name!r} has "
                f"{format_list(np.unique(y[~_is_count(y, weights)]), 3)}. {self.invalid_response_hint}{robust_hint}"
            )

    @property
    def name(self) -> str:
        """Name shown in summaries."""
        return type(self).__name__

    @property
    def estimated_shapes(self) -> int:
        """Number of estimated parameters other than the coefficients and the dispersion."""
        return 0

    @property
    def has_correlated_shape(self) -> bool:
        """Whether an estimated shape is not orthogonal to the mean, so that inference must allow for estimating it."""
        return False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(link={self.link.name!r})"


def _is_count(y: Array, weights: Array | None) -> Array:
    """Return a mask of where ``y`` is a count, or a count divided by its weight and possibly rounded."""
    is_integer = np.abs(y - np.rint(y)) <= INTEGER_TOLERANCE
    if weights is None or is_integer.all():
        return is_integer
    return is_integer | (np.abs(y * weights - np.rint(y * weights)) <= RATE_TOLERANCE * np.maximum(weights, 1))


def count_events(rate: Array, weight: Any) -> Array:
    """Return ``floor(rate * weight)``, allowing for a ``rate`` that was rounded to three decimals."""
    return np.floor(rate * weight + RATE_TOLERANCE * np.minimum(weight, MAX_TOLERANCE_WEIGHT))


def y_log_ratio(y: Array, mu: Array) -> Array:
    """Return ``y log(y / mu)``, which is zero where ``y`` is zero and NaN where ``mu`` is negative."""
    return y * np.log((y + (y == 0)) / mu)


def log_gamma(x: Array) -> Array:
    """Return ``log Gamma(x)``, using a lookup table if ``x`` holds many small integers."""
    if x.size > MIN_LOOKUP_SIZE and 0 <= x.min() <= (x_max := x.max()) < x.size / MIN_VALUES_PER_LOOKUP_ENTRY:
        integers = x.astype(np.intp)
        if (integers == x).all():
            return special.gammaln(np.arange(x_max + 1))[integers]
    return special.gammaln(x)


class Gaussian(Family):
    """Normal errors: ``V(mu) = 1``. The default link is the identity."""

    canonical = LINKS["identity"]
    has_scale = True

    def variance(self, mu: Array) -> Array:
        return np.ones_like(mu)

    def variance_slope(self, mu: Array) -> float:
        return 0.0

    def deviance(self, y: Array, mu: Array) -> Array:
        return (y - mu) ** 2

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return -0.5 * (
            np.log(2 * np.pi * scale / weight) + (weight * (y - mu) ** 2 / scale if np.all(scale) else 0 * y)
        )

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        return rng.normal(mu, np.sqrt(scale / weight))

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return special.ndtr((y - mu) * np.sqrt(weight / scale))

    def compute_likelihood_scale(self, deviance: float, weight: float, nobs: float) -> float:
        return deviance / nobs


class Binomial(Family):
    """Binary outcomes, or proportions weighted by their number of trials: ``V(mu) = mu (1 - mu)``.

    The default link is the logit.
    """

    canonical = LINKS["logit"]
    bounds = (0.0, 1.0)
    edges = (0.0, 1.0)
    discrete = True
    is_rate = True
    invalid_response_hint = (
        "Code the outcome as 0 and 1, write cbind(successes, failures), give a proportion's trials as "
        "weights=, or use QuasiBinomial for fractions."
    )

    def variance(self, mu: Array) -> Array:
        return mu * (1 - mu)

    def variance_slope(self, mu: Array) -> Array:
        return 1 - 2 * mu

    def deviance(self, y: Array, mu: Array) -> Array:
        return 2 * (special.rel_entr(y, mu) + special.rel_entr(1 - y, 1 - mu))

    def evaluate(self, y: Array, eta: Array) -> FamilyValues:
        mu, mu_complement = self.link.inverse_and_complement(eta)
        failures = 1 - y
        if np.dot(y, failures) == 0:  # a binary response needs only one logarithm
            deviance = -2 * np.log(y * mu + failures * mu_complement)
        else:
            deviance = 2 * (y_log_ratio(y, mu) + y_log_ratio(failures, mu_complement))
        return FamilyValues(mu, y * mu_complement - failures * mu, mu * mu_complement, deviance)

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        events, failures = weight * y, weight * (1 - y)
        if np.dot(events, failures) == 0:  # a binary response needs only one logarithm
            return weight * np.log(np.abs((1 - y) - mu))
        density = special.xlogy(events, mu) + special.xlog1py(failures, -mu)
        return density + special.gammaln(weight + 1) - log_gamma(events + 1) - log_gamma(failures + 1)

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        trials = np.maximum(np.rint(weight), 1).astype(np.int64)
        return rng.binomial(trials, mu) / trials

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        events = count_events(y, weight)
        probability = special.betainc(np.maximum(weight - events, MIN_BETA_SHAPE), np.maximum(events, 0) + 1, 1 - mu)
        return np.where(events < 0, 0.0, np.where(events >= weight, 1.0, probability))

    def compute_initial_mean(self, y: Array, mean: float) -> Array:
        return (y + mean) / 2 if 0 < mean < 1 else (y + 0.5) / 2


class Poisson(Family):
    """Counts: ``V(mu) = mu``. The default link is the logarithm."""

    canonical = LINKS["log"]
    bounds = (0.0, np.inf)
    edges = (0.0,)
    discrete = True
    is_rate = True
    invalid_response_hint = (
        "For a rate, model the count with exposure=; for other non-negative numbers use QuasiPoisson."
    )

    def variance(self, mu: Array) -> Array:
        return mu

    def variance_slope(self, mu: Array) -> float:
        return 1.0

    def deviance(self, y: Array, mu: Array) -> Array:
        return 2 * (y_log_ratio(y, mu) - (y - mu))

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return weight * (y * np.log(mu + (y == 0)) - mu - log_gamma(y + 1))

    def log_rate_density(self, y: Array, mu: Array, exposure: Any) -> Array:
        """Return the log-probability of the count ``exposure * y``."""
        return self.log_density(exposure * y, exposure * mu, 1.0, 1.0)

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        return rng.poisson(mu * weight) / np.float64(weight)

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        events = count_events(y, weight)
        return np.where(events < 0, 0.0, special.gammaincc(np.maximum(events, 0) + 1, mu * weight))


class Gamma(Family):
    """Positive responses with a constant coefficient of variation: ``V(mu) = mu²``. The default link is the inverse."""

    canonical = LINKS["inverse"]
    bounds, has_scale = (0.0, np.inf), True
    invalid_response_hint = "For a response that can be zero use Tweedie."

    def variance(self, mu: Array) -> Array:
        return mu**2

    def variance_slope(self, mu: Array) -> Array:
        return 2 * mu

    def deviance(self, y: Array, mu: Array) -> Array:
        ratio = y / mu
        return 2 * (ratio - 1 - np.log(ratio))

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        shape = 1 / np.float64(scale)
        ratio = shape * y / mu
        return weight * (shape * np.log(ratio) - ratio - np.log(y) - special.gammaln(shape))

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        return mu * scale / weight * rng.standard_gamma(weight / scale, len(mu))

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return special.gammainc(weight / scale, np.maximum(y, 0) * weight / (scale * mu))


class InverseGaussian(Family):
    """Positive, highly skewed responses: ``V(mu) = mu³``. The default link is ``1 / mu²``."""

    canonical = LINKS["inverse_squared"]
    bounds, has_scale = (0.0, np.inf), True
    invalid_response_hint = Gamma.invalid_response_hint

    def variance(self, mu: Array) -> Array:
        return mu * mu * mu

    def variance_slope(self, mu: Array) -> Array:
        return 3 * mu**2

    def deviance(self, y: Array, mu: Array) -> Array:
        return (y / mu - 1) ** 2 / y

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return -0.5 * weight * (np.log(2 * np.pi * scale) + 3 * np.log(y) + self.deviance(y, mu) / scale)

    def draw(self, rng: np.random.Generator, mu: Array, weight: Any, scale: float) -> Array:
        return rng.wald(mu, weight / scale)

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        root = np.sqrt(weight / (scale * y))
        second_term = np.exp(2 * weight / (scale * mu) + special.log_ndtr(-root * (y / mu + 1)))
        return special.ndtr(root * (y / mu - 1)) + second_term


class QuasiPoisson(Poisson):
    """Poisson mean and variance function with an estimated dispersion. It has no likelihood."""

    has_scale, has_likelihood = True, False
    invalid_response_hint = "Choose a family that allows negative values, such as Gaussian(link='log')."

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        """Return the negative binomial CDF with the same mean and variance; Poisson in effect if ``scale <= 1``."""
        dispersion, events = max(scale, MIN_QUASI_POISSON_SCALE), count_events(y, weight)
        return np.where(
            events < 0, 0.0, special.betainc(mu * weight / (dispersion - 1), np.maximum(events, 0) + 1, 1 / dispersion)
        )


class QuasiBinomial(Binomial):
    """Binomial mean and variance function with an estimated dispersion. It has no likelihood."""

    has_scale, has_likelihood = True, False
    invalid_response_hint = "Give proportions, or write cbind(successes, failures)."

    def cdf(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        """Return the CDF of the beta distribution with the same mean and variance."""
        precision = np.maximum(weight / scale - 1, MIN_QUASI_BINOMIAL_PRECISION)
        return special.betainc(precision * mu, precision * (1 - mu), np.clip(y, 0, 1))


QUASI_FAMILIES: dict[type[Family], type[Family]] = {Poisson: QuasiPoisson, Binomial: QuasiBinomial}
