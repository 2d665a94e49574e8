"""A GLM family with predictors for its dispersion or shape, and for excess zeros."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from ...errors import LinferError, format_list
from ...runtime import Array
from ..extended_families import Beta, ExtendedFamily, trigamma
from ..families import Binomial, Family, Gamma, Gaussian, Poisson
from ..links import LINKS, Link
from ..losses import Observations
from ..tweedie import Tweedie
from .base import MAIN_PART, Average, Distribution, LogDensity, Parameter, Start, UnitScale

MAX_LOG_SHAPE = 30.0  # a negative binomial is Poisson to rounding error from here
INFLATION_STARTS = (0.15, 0.8)  # shares of the observed zeros that start as structural
MIN_START_PROBABILITY = 1e-3
INITIAL_POWER = 1.5


@dataclass(eq=False)
class FamilyDistribution(Distribution):
    """The predictors are the mean of ``base``, any zero part, any estimated shape, and any dispersion.

    ``zeros`` is None, ``"inflation"`` or ``"hurdle"``. With ``models_dispersion`` the last predictor has a formula.
    """

    base: Family
    zeros: str | None = None
    models_dispersion: bool = False

    @cached_property
    def parameters(self) -> list[Parameter]:  # type: ignore[override]
        base = self.base
        names = [base.shape_name] if isinstance(base, ExtendedFamily) and base.estimated else []
        names += ["scale"] * base.has_scale
        is_hurdle, shape_family = self.zeros == "hurdle", UnitScale("log", "ratio")
        return [
            Parameter(MAIN_PART, None, (Poisson if base.discrete else UnitScale)(base.link), True, is_hurdle),
            *[Parameter("zero", "zero", Binomial())] * bool(self.zeros),
            *(
                Parameter(name, name, shape_family, self.models_dispersion and name == names[-1], is_hurdle)
                for name in names
            ),
        ]

    @property
    def is_truncated(self) -> bool:
        return self.zeros == "hurdle" and self.base.discrete

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.base.discrete

    @property
    def name(self) -> str:
        prefix = {None: "", "inflation": "Zero-inflated ", "hurdle": "Hurdle "}[self.zeros]
        return f"{prefix}{self.base.name} ({self.base.link.name})"

    @property
    def output_names(self) -> list[str]:
        labels = [str(parameter.label) for parameter in self.parameters[1:] if parameter.label != "power"]
        return ["count" if self.base.discrete else "amount"] * bool(self.zeros) + labels

    def unpack(self, eta: Array) -> tuple[Any, Array, Any]:
        """Return the family with each row's shape, the means of that family (n,), and the dispersions."""
        family = self.base
        if isinstance(family, Tweedie) and family.estimated:
            family = family.with_unconstrained_shape(eta[-2, 0])
        elif isinstance(family, ExtendedFamily) and family.estimated:
            family, shapes = copy.copy(family), np.minimum(eta[-1], MAX_LOG_SHAPE)
            setattr(family, family.shape_name, np.exp(shapes if self.models_dispersion else shapes[0]))
        return family, family.link.inverse(eta[0]), np.exp(eta[-1]) if family.has_scale else 1.0

    def compute_log_density(self, rows: Observations, eta: Array, needs_information: bool) -> LogDensity:
        (family, mu, scale), y = self.unpack(eta), rows.y
        if self.zeros is None:
            return _differentiate_family(family, y, eta[0], mu, scale)
        is_zero = y == 0
        value, score, information = _differentiate_family(
            family, y if self.zeros == "inflation" else y + is_zero, eta[0], mu, scale
        )
        log_complement = -_add_logarithms(0.0, eta[1])
        log_probability, value = eta[1] + log_complement, value + log_complement
        if self.zeros == "inflation":
            total = np.where(is_zero, _add_logarithms(log_probability, value), value)
            return _add_zero_part(total, score, information, np.exp(value - total), np.exp(log_probability))
        if family.discrete:
            zero = _differentiate_family(family, np.zeros(len(y)), eta[0], mu, scale)
            odds = 1 / np.expm1(-zero.value)
            value, score = value - np.log(-np.expm1(zero.value)), score + odds * zero.score
            information = information + odds * (zero.information - (1 + odds) * zero.score * zero.score[:, None])
        score, information = np.where(is_zero, 0, score), np.where(is_zero, 0, information)
        return _add_zero_part(
            np.where(is_zero, log_probability, value), score, information, 1.0 - is_zero, np.exp(log_probability)
        )

    def list_starts(self, average: Average) -> list[Start]:
        base = self.base
        mean, zero_share = average(lambda chunk: np.array([chunk.y, chunk.y == 0]))
        zero_share = float(np.clip(zero_share, MIN_START_PROBABILITY, 1 - MIN_START_PROBABILITY))

        def build_start(zero_probability: float) -> Array:
            mu = np.array([mean / (1 - zero_probability)])
            eta = [base.link(mu)[0], *[special.logit(zero_probability)] * bool(self.zeros)]
            variance = average(lambda chunk: (chunk.y - mu) ** 2 * ((chunk.y != 0) | (not self.zeros)))
            if isinstance(base, Beta):
                return np.append(eta, np.log(np.maximum(mu * (1 - mu) / variance - 1, 1)))
            eta += [0.0] * base.estimated_shapes
            unit_variance = mu**INITIAL_POWER if base.estimated_shapes else base.variance(mu)
            return np.append(eta, np.log(variance / unit_variance)[: base.has_scale])

        if self.zeros != "inflation":
            return [Start(build_start(zero_share * bool(self.zeros)))]
        starts = [Start(build_start(fraction * zero_share)) for fraction in INFLATION_STARTS]
        return [*starts, Start(build_start(zero_share), replace(self, zeros="hurdle"))]

    def get_difference_scales(self, eta: Array) -> Array:
        scales = np.ones(eta.shape)
        if self.base.link.name == "identity" and isinstance(self.base, Gaussian):
            scales[0] = np.exp(eta[-1] / 2)
        elif self.base.link.name in ("identity", "inverse", "inverse_squared", "sqrt"):
            scales[0] = np.abs(eta[0])
        return scales

    def _split_at_zero(self, eta: Array) -> tuple[Any, Any]:
        """Return ``a`` and ``b`` such that the CDF is ``a + b F`` from zero on, for the family's own ``F``."""
        if self.zeros is None:
            return 0.0, 1.0
        (family, mu, scale), complement = self.unpack(eta), special.expit(-eta[1])
        if self.is_truncated:
            complement = complement / -np.expm1(family.log_density(np.zeros(len(mu)), mu, 1.0, scale))
        return 1 - complement, complement

    def compute_mean(self, rows: Observations, eta: Array) -> Array:
        return (self._split_at_zero(eta)[1] * self.base.link.inverse(eta[0]))[None]

    def get_mean_link(self) -> Link:
        return LINKS["log"] if self.zeros else self.base.link

    def compute_cdf(self, rows: Observations, eta: Array, values: Array) -> Array:
        (family, mu, scale), (constant, slope) = self.unpack(eta), self._split_at_zero(eta)
        return constant * (values >= 0) + slope * family.cdf(values, mu, 1.0, scale)

    def compute_left_limit(self, rows: Observations, eta: Array, values: Array) -> Array:
        has_atom = (values == 0) & bool(self.zeros or self.base.edges)
        return np.where(has_atom, 0.0, super().compute_left_limit(rows, eta, values))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Array) -> Array:
        family, mu, scale = self.unpack(eta)
        if self.is_truncated:
            return _invert_count_cdf(lambda values: self.compute_cdf(rows, eta, values), rng.random(len(mu)))
        values = family.draw(rng, mu, 1.0, scale)
        return values if self.zeros is None else values * (rng.random(len(mu)) >= special.expit(eta[1]))

    def validate_response(self, rows: Observations, name: str) -> None:
        is_amount = self.zeros and not self.base.discrete
        if self.base.discrete and (is_fraction := rows.y != np.rint(rows.y)).any():
            raise LinferError(
                f"A {self.name} response must count events, but {name!r} has "
                f"{format_list(np.unique(rows.y[is_fraction]), 3)}. For a rate, model the count with exposure=; for "
                "amounts, use Gamma with hurdle=."
            )
        self.base.validate_response(rows.y + (rows.y == 0) if is_amount else rows.y, None, name)


def _add_logarithms(left: Any, right: Array) -> Array:
    """Return ``numpy.logaddexp``, which itself is several times slower."""
    return np.maximum(left, right) + np.log1p(np.exp(-np.abs(left - right)))


def _differentiate_family(family: Family, y: Array, eta: Array, mu: Array, scale: Any) -> LogDensity:
    """Return the derivatives in the linear predictor, any estimated shape, and any log dispersion."""
    if isinstance(family, Beta):
        a, b = family.precision * mu, family.precision * (1 - mu)
        mean_score = family.precision * (special.logit(y) - special.digamma(a) + special.digamma(b))
        mean_information = family.precision**2 * (trigamma(a) + trigamma(b))
    else:
        inverse_variance = 1 / family.variance(mu)
        mean_score = (y - mu) * inverse_variance / scale
        mean_information = (1 / scale + mean_score * family.variance_slope(mu)) * inverse_variance
    if isinstance(family, ExtendedFamily) and (family.estimated or family.has_scale):
        value, scores, informations, crosses = family.compute_shape_derivatives(y, mu, 1.0, scale)
        kept = slice(0 if family.estimated else 1, None)
        scores, informations, crosses = scores[kept], informations[kept, kept], crosses[kept]
    else:
        value = family.log_density(y, mu, 1.0, scale)
        scores, informations = _differentiate_in_scale(family, y, mu, scale)
        crosses = mean_score[None][: len(scores)]
    slope, information = family.link.slope(eta, mu), np.empty((1 + len(scores), 1 + len(scores), len(y)))
    information[0, 0] = mean_information * slope**2 - mean_score * family.link.inverse_second_derivative(eta, mu)
    information[0, 1:] = information[1:, 0] = crosses * slope
    information[1:, 1:] = informations
    return LogDensity(value, np.vstack([mean_score * slope, scores]), information)


def _differentiate_in_scale(family: Family, y: Array, mu: Array, scale: Any) -> tuple[Array, Array]:
    """Return the score (1, n) and information (1, 1, n) in the log dispersion; both are empty if there is none."""
    if not family.has_scale:
        return np.empty((0, len(y))), np.empty((0, 0, len(y)))
    half_deviance = family.deviance(y, mu) / (2 * scale)
    if not isinstance(family, Gamma):
        return (half_deviance - 0.5)[None], half_deviance[None, None]
    shape = 1 / scale
    score = half_deviance - shape * (np.log(shape) - special.digamma(shape))
    return score[None], (shape * (shape * trigamma(shape) - 1) + score)[None, None]


def _add_zero_part(value: Array, score: Array, information: Array, posterior: Array, probability: Array) -> LogDensity:
    """Insert the zero part as the second predictor. ``posterior`` is the chance that a row is from the family."""
    mixing, others = posterior * (1 - posterior), [0, *range(2, len(score) + 1)]
    total = np.empty((len(score) + 1, len(score) + 1, len(value)))
    total[np.ix_(others, others)] = posterior * information - mixing * score * score[:, None]
    total[1, others] = total[others, 1] = mixing * score
    total[1, 1] = probability * (1 - probability) - mixing
    return LogDensity(value, np.insert(posterior * score, 1, 1 - posterior - probability, axis=0), total)


def _invert_count_cdf(compute_cdf: Any, probabilities: Array) -> Array:
    """Return the smallest counts whose CDF reaches ``probabilities``, by doubling and bisection."""
    lower, upper = np.full(len(probabilities), -1.0), np.zeros(len(probabilities))
    while (is_short := (compute_cdf(upper) < probabilities) & np.isfinite(upper)).any():
        lower, upper = np.where(is_short, upper, lower), np.where(is_short, 2 * upper + 1, upper)
    while (np.isfinite(upper) & ((middle := np.floor((lower + upper) / 2)) > lower) & (middle < upper)).any():
        is_short = compute_cdf(middle) < probabilities
        lower, upper = np.where(is_short, middle, lower), np.where(is_short, upper, middle)
    return upper
