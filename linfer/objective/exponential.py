"""User-defined exponential families, specified by a log-partition function and a base measure."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from ..errors import LinferError
from ..runtime import Array
from .families import INITIAL_MEAN_WEIGHT, Family, FamilyValues
from .links import Link

COMPLEX_STEP = 1e-30j  # small enough for the complex-step derivative to have no truncation error
INVERSE_COMPLEX_STEP = 1e30
MIN_THETA = -700  # exp(theta) underflows not far below this
FINITE_DIFFERENCE_STEP = 1e-3  # for the second and third cumulants; scaled down near natural_bounds
BISECTION_HALF_WIDTH = 9.0  # of the initial bracket, on the arcsinh scale
BISECTION_ITERATIONS = 56  # shrinks the bracket to about machine precision
INFINITY_SENTINEL = 1e300  # marks an infinite theta after clipping
LIMIT_THETA = 40  # replaces an infinite theta; exp(-40) is below machine precision


class ExponentialFamily(Family):
    """Family with density ``exp(y theta - A(theta) + log h(y))``.

    A subclass defines `log_partition` and `log_base_measure`, and sets ``bounds`` (of the mean), ``edges`` (the
    bounds that the response can equal) and ``discrete``. The mean ``A'``, the variance ``A''`` and the deviance are
    derived from these. ``natural_bounds`` is the open domain of ``theta``, by default the real line.
    """

    natural_bounds: tuple[float, float] = (-np.inf, np.inf)

    @abstractmethod
    def log_partition(self, theta: Array) -> Array:
        """Return ``A(theta)``. It must accept complex input, for complex-step differentiation."""

    @abstractmethod
    def log_base_measure(self, y: Array) -> Array:
        """Return ``log h(y)``."""

    @property
    def canonical(self) -> Link:  # type: ignore[override]
        return NaturalParameter(self)

    def compute_cumulant(self, theta: Array, order: int) -> Array:
        """Return the derivative of ``A`` of ``order`` 1, 2 or 3, or NaN outside ``natural_bounds``.

        Order 1 uses a complex step. Each higher order is a five-point central difference of the order below.
        """
        low, high = self.natural_bounds
        if order == 1:
            value = self.log_partition(np.clip(theta, MIN_THETA if low < MIN_THETA else low, high) + COMPLEX_STEP)
            if not np.iscomplexobj(value):
                raise LinferError(
                    f"{self.name}.log_partition must accept complex numbers. Write it with np.exp and np.log."
                )
            return np.where((theta >= low) & (theta <= high), value.imag * INVERSE_COMPLEX_STEP, np.nan)
        step = FINITE_DIFFERENCE_STEP * np.minimum(1, np.minimum(theta - low, high - theta))
        inner_difference, outer_difference = (
            self.compute_cumulant(theta + k * step, order - 1) - self.compute_cumulant(theta - k * step, order - 1)
            for k in (1, 2)
        )
        return (8 * inner_difference - outer_difference) / (12 * step)

    def solve_natural_parameter(self, mu: Array) -> Array:
        """Solve ``A'(theta) = mu`` by bisection, on a scale that maps ``natural_bounds`` to the real line.

        A mean on ``bounds`` gives the corresponding natural bound, and a mean outside them gives NaN.
        """
        low, high = self.natural_bounds
        unique_mu, inverse_indices = np.unique(mu, return_inverse=True)

        def map_to_domain(t: Array) -> Array:
            if np.isinf(low) == np.isinf(high):
                return t if np.isinf(low) else low + (high - low) / (1 + np.exp(-t))
            return high - np.exp(-t) if np.isinf(low) else low + np.exp(t)

        position, half_width = np.zeros(len(unique_mu)), BISECTION_HALF_WIDTH
        for _ in range(BISECTION_ITERATIONS):
            is_below_target = self.compute_cumulant(map_to_domain(np.sinh(position)), 1) < unique_mu
            position -= np.where(is_below_target, -half_width, half_width) / 2
            half_width /= 2
        boundary_cases = [
            unique_mu < self.bounds[0],
            unique_mu > self.bounds[1],
            unique_mu == self.bounds[0],
            unique_mu == self.bounds[1],
        ]
        unique_theta = np.select(boundary_cases, [np.nan, np.nan, low, high], map_to_domain(np.sinh(position)))
        return unique_theta[inverse_indices].reshape(np.shape(mu))

    def _kernel(self, y: Array, theta: Array) -> Array:
        """Return the log-likelihood kernel ``y theta - A(theta)``."""
        sentinels = (-INFINITY_SENTINEL, INFINITY_SENTINEL)
        theta = np.clip(theta, *np.where(np.isinf(self.natural_bounds), sentinels, self.natural_bounds))
        # Approximate the limit for a mean on its bound.
        theta = np.where(np.abs(theta) == INFINITY_SENTINEL, np.sign(theta) * LIMIT_THETA, theta)
        return y * theta - self.log_partition(theta)

    def variance(self, mu: Array) -> Array:
        return self.compute_cumulant(self.solve_natural_parameter(mu), 2)

    def variance_slope(self, mu: Array) -> Array:
        theta = self.solve_natural_parameter(mu)
        return self.compute_cumulant(theta, 3) / self.compute_cumulant(theta, 2)

    def deviance(self, y: Array, mu: Array) -> Array:
        return 2 * (
            self._kernel(y, self.solve_natural_parameter(y)) - self._kernel(y, self.solve_natural_parameter(mu))
        )

    def log_density(self, y: Array, mu: Array, weight: Any, scale: float) -> Array:
        return weight * (self._kernel(y, self.solve_natural_parameter(mu)) + self.log_base_measure(y))

    def evaluate(self, y: Array, eta: Array) -> FamilyValues:
        mu = self.link.inverse(eta)
        theta = eta if isinstance(self.link, NaturalParameter) else self.solve_natural_parameter(mu)
        return FamilyValues(
            mu,
            y - mu,
            self.compute_cumulant(theta, 2),
            2 * (self._kernel(y, self.solve_natural_parameter(y)) - self._kernel(y, theta)),
        )

    def compute_initial_mean(self, y: Array, mean: float) -> Array:
        return (1 - INITIAL_MEAN_WEIGHT) * y + INITIAL_MEAN_WEIGHT * mean


class NaturalParameter(Link):
    """Canonical link of an `ExponentialFamily`: ``eta = theta``."""

    name = "canonical"

    def __init__(self, family: ExponentialFamily) -> None:
        self.family = object.__new__(type(family))  # copy without the link, to avoid a reference cycle
        vars(self.family).update({key: value for key, value in vars(family).items() if key != "link"})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NaturalParameter) and type(other.family) is type(self.family)

    __hash__ = Link.__hash__

    def __call__(self, mu: Array) -> Array:
        return self.family.solve_natural_parameter(mu)

    def inverse(self, eta: Array) -> Array:
        return np.where(np.isinf(eta), np.where(eta < 0, *self.family.bounds), self.family.compute_cumulant(eta, 1))

    def slope(self, eta: Array, mu: Array) -> Array:
        return self.family.compute_cumulant(eta, 2)

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return self.family.compute_cumulant(eta, 3)
