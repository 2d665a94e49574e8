"""Losses: the value, score and working weight of each row, given its response and linear predictor.

A loss stores no data and never accesses the design matrix. Only `Likelihood` combines a family with its link.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..runtime import Array
from .extended_families import Beta, ExtendedFamily
from .families import Binomial, Family, Gaussian, Poisson
from .links import Identity, Log

WEIGHT_SLOPE_STEP = 1e-5  # near the cube root of the machine precision, as a central difference needs
MIN_INFORMATION_RATIO = 0.1  # lower bound on observed / expected information; keeps the working weights positive
DOMAIN_TEST_ETAS = (-50.0, -1.0, 1.0, 50.0)  # linear predictors at which the range of the inverse link is checked


class HessianType(Enum):
    """Second derivative to use as the working weight."""

    OBSERVED = "the observed information, which gives Newton's method but can be negative"
    CLIPPED_OBSERVED = "the observed information, kept above a share of the expected"
    EXPECTED = "the Fisher information"


class Derivatives(NamedTuple):
    """Per-row loss and derivatives, before prior weights are applied.

    ``score`` is -1/2 times the first derivative of ``value`` with respect to ``eta``, and ``weight`` is 1/2 times the
    second. ``weight=None`` means unit weights.
    """

    value: Array
    score: Array
    weight: Array | None
    boundary_distance: float = 1.0  # minimum over rows of the distance to the domain boundary; positive inside


class Observations(Protocol):
    """Row data that a loss reads."""

    y: Array
    columns: Any

    @property
    def precision(self) -> Any: ...


class Loss(ABC):
    """Per-row loss. Its sum over the rows is the *deviance*.

    ``family`` determines how the linear predictor maps to a prediction, and whether tests are t or z.
    """

    family: Family

    @abstractmethod
    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        """Return the loss and its derivatives at ``eta``. If ``hessian_type`` is None, the weights may be omitted."""

    @property
    def name(self) -> str:
        """Label that identifies the loss in tables."""
        return f"{self.family.name} ({self.family.link.name})"

    def compute_score_outer_products(self, score: Array) -> Array:
        """Return the outer product of each row's score with itself, in the layout of `Derivatives.weight`."""
        return score**2

    @cached_property
    def is_quadratic(self) -> bool:
        return False

    @cached_property
    def has_canonical_link(self) -> bool:
        return False

    @cached_property
    def has_unbounded_domain(self) -> bool:
        return True

    @cached_property
    def attainable_bounds(self) -> dict[float, float]:
        return {}

    @property
    def null_fit_is_mean(self) -> bool:
        return False

    @property
    def estimates_nuisance(self) -> bool:
        """Whether the fit estimates a nuisance parameter of the loss: a shape or a scale."""
        return bool(self.family.estimated_shapes)

    def with_initial_nuisance(self) -> Self:
        return self

    def with_fixed_nuisance(self) -> Self:
        return self


class IdentityResponse(Gaussian):
    """Placeholder family for a loss that predicts on the response scale and assumes no distribution."""

    has_likelihood = False


@dataclass(eq=False)
class Likelihood(Loss):
    """Deviance of a family as a function of the linear predictor."""

    family: Family

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        return self.compute_derivatives_from_values(rows.y, eta, hessian_type)

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether the weights are constant, so that one step reaches the minimum."""
        return type(self.family) is Gaussian and type(self.family.link) is Identity

    @cached_property
    def has_canonical_link(self) -> bool:
        """Whether the observed and the expected information are the same."""
        return self.is_quadratic or (
            isinstance(self.family, Binomial | Poisson) and self.family.link == self.family.canonical
        )

    @cached_property
    def has_unbounded_domain(self) -> bool:
        """Whether every linear predictor maps to a mean within the family's bounds."""
        with np.errstate(all="ignore"):
            mu = self.family.link.inverse(np.array(DOMAIN_TEST_ETAS))
        return bool(((mu >= self.family.bounds[0]) & (mu <= self.family.bounds[1])).all())

    @property
    def null_fit_is_mean(self) -> bool:
        """Whether the mean of the response is the optimal constant fit, as in every exponential family."""
        return not isinstance(self.family, Beta)

    def with_initial_nuisance(self) -> Likelihood:
        """Return the loss with an initial value for a shape parameter that has none yet."""
        family = self.family
        if isinstance(family, ExtendedFamily) and family.shape is None:
            return Likelihood(family.with_unconstrained_shape(family.initial_value))
        return self

    def with_fixed_nuisance(self) -> Likelihood:
        """Return the loss with its estimated shape parameter fixed at the current value."""
        if not self.family.estimated_shapes:
            return self
        family = copy.copy(self.family)
        family.estimated = False  # type: ignore[attr-defined]
        return Likelihood(family)

    def compute_derivatives_from_values(self, y: Array, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        """Evaluate `compute_derivatives` for an arbitrary response array ``y``."""
        if self.is_quadratic:
            residual = y - eta
            return Derivatives(residual * residual, residual, None)
        family = self.family
        mu, residual, variance, deviance = family.evaluate(y, eta)
        boundary_distance = float(variance.min())
        if self.has_canonical_link:
            return Derivatives(deviance, residual, variance, boundary_distance)
        dmu_deta = family.link.slope(eta, mu)
        score_factor = dmu_deta / variance
        score = residual * score_factor
        weight = expected_weight = None if hessian_type is None else dmu_deta * score_factor
        if expected_weight is not None and hessian_type is not HessianType.EXPECTED:
            weight = expected_weight + score * score_factor * family.variance_slope(mu)
            weight -= residual * (family.link.inverse_second_derivative(eta, mu) / variance)
            if hessian_type is HessianType.CLIPPED_OBSERVED:
                weight = np.maximum(weight, MIN_INFORMATION_RATIO * expected_weight)
        return Derivatives(deviance, score, weight, boundary_distance)

    def compute_weight_slopes(self, y: Array, eta: Array) -> tuple[Array, Array, Array, Array]:
        """Return each row's deviance, score, derivative in ``eta`` of the observed weight, and mean.

        Without a canonical link that derivative is a central difference, accurate to about nine digits.
        """
        if self.has_canonical_link:
            mu, residual, variance, deviance = self.family.evaluate(y, eta)
            return deviance, residual, variance * self.family.variance_slope(mu), mu
        step = WEIGHT_SLOPE_STEP * (1.0 if self.has_unbounded_domain else np.abs(eta) + np.finfo(float).tiny)
        forward, backward = (
            self.compute_derivatives_from_values(y, eta + h, HessianType.OBSERVED) for h in (step, -step)
        )
        assert forward.weight is not None and backward.weight is not None
        deviance, score, _, _ = self.compute_derivatives_from_values(y, eta, None)
        return deviance, score, (forward.weight - backward.weight) / (2 * step), self.family.link.inverse(eta)

    def compute_initial_eta(self, y: Array, mean: float) -> Array:
        """Return the per-row linear predictor at which IRLS starts."""
        link = self.family.link
        eta = link(self.family.compute_initial_mean(y, mean))
        return np.where(np.isfinite(eta), eta, self.compute_null_eta(mean))

    def compute_null_eta(self, mean: float) -> float:
        """Return a constant linear predictor that is inside the domain and close to the null fit."""
        for mu in (mean, 0.5):
            eta = float(self.family.link(np.array([mu]))[0])
            if np.isfinite(eta) and self.family.bounds[0] < mu < self.family.bounds[1]:
                return eta
        return 0.0

    @cached_property
    def attainable_bounds(self) -> dict[float, float]:
        """Map from each attainable bound of the response to the linear predictor, often infinite, with that mean."""
        bounds = np.array(
            (0.0,) if isinstance(self.family, Gaussian) and type(self.family.link) is Log else self.family.edges
        )
        with np.errstate(all="ignore"):
            return dict(zip(bounds.tolist(), self.family.link(bounds).tolist(), strict=True))

    def compute_separation_signs(self, y: Array) -> Array:
        """Return the sign of the infinite linear predictor that fits each row perfectly, or zero if there is none."""
        signs = np.zeros(y.shape)
        for bound, eta in self.attainable_bounds.items():
            if np.isinf(eta):
                signs += np.sign(eta) * (y == bound)
        return signs
