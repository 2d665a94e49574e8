"""Robust losses: functions ``rho(u)`` of the scaled residual that grow more slowly than ``u² / 2``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from ..errors import LinferError, check_number
from ..runtime import Array
from .losses import Derivatives, HessianType, IdentityResponse, Loss, Observations

PSI_STEP = 1e-5  # relative central difference step for psi
PSI_DERIVATIVE_STEP = 1e-4  # larger, because psi may itself be a finite difference
MIN_ABS_RESIDUAL = 1e-4  # avoids 0 / 0 in psi(u) / u
OUTLIER_RESIDUAL = 1e6  # scaled residual at which psi is tested for redescending
REDESCENDING_TOLERANCE = 1e-3  # a smaller |psi| there counts as zero
TARGET_EFFICIENCY = 0.95  # the conventional efficiency under normal errors
MAX_BARRON_CONSTANT = 3.0  # upper end of the bisection bracket for Barron's c
BISECTION_ITERATIONS = 14  # determines c to about 2e-4


class RobustLoss(ABC):
    """Loss of the scaled residual ``u``. A subclass must define `rho`, and may define `psi` for speed.

    Examples
    --------
    >>> class LogCosh(RobustLoss):
    ...     def rho(self, u):
    ...         return np.logaddexp(u, -u) - np.log(2)
    """

    @abstractmethod
    def rho(self, u: Array) -> Array:
        """Return the loss, which must be even, zero at 0, and approximately ``u² / 2`` near 0."""

    def psi(self, u: Array) -> Array:
        """Return the derivative of `rho`."""
        step = PSI_STEP * (1 + np.abs(u))
        return (self.rho(u + step) - self.rho(u - step)) / (2 * step)

    def weight(self, u: Array) -> Array:
        """Return the IRLS weight ``psi(u) / u``."""
        abs_u = np.maximum(np.abs(u), MIN_ABS_RESIDUAL)
        return self.psi(abs_u) / abs_u

    def psi_derivative(self, u: Array) -> Array:
        """Return the derivative of `psi`."""
        step = PSI_DERIVATIVE_STEP * (1 + np.abs(u))
        return (self.psi(u + step) - self.psi(u - step)) / (2 * step)

    def efficiency(self) -> float:
        """Return the asymptotic efficiency under normal errors, ``E[u psi]² / E[psi²]``."""
        u = np.linspace(0.0005, 9, 9000)
        density, psi = np.exp(-u * u / 2), self.psi(u)
        return float((density @ (u * psi)) ** 2 / (density @ psi**2 * density.sum()))

    @property
    def redescends(self) -> bool:
        """Whether `psi` tends to zero for large residuals, so that gross outliers have no influence."""
        return bool(abs(self.psi(np.array([OUTLIER_RESIDUAL]))[0]) < REDESCENDING_TOLERANCE)

    def __repr__(self) -> str:
        parameters = (f"{key}={value:.4g}" for key, value in vars(self).items() if isinstance(value, int | float))
        return f"{type(self).__name__}({', '.join(parameters)})"


class _WeightDefinedLoss(RobustLoss):
    """Loss with one tuning constant ``c``, whose `psi` is derived from a closed-form `weight`."""

    default: float

    def __init__(self, c: float | None = None) -> None:
        if c is not None:
            check_number("The loss's tuning constant c", c, 0)
        self.c = float(self.default if c is None else c)

    def psi(self, u: Array) -> Array:
        return u * self.weight(u)


class Huber(_WeightDefinedLoss):
    """``u² / 2`` up to ``|u| = c``, and linear beyond. The default, 1.345, gives 95% efficiency."""

    default = 1.345

    def rho(self, u: Array) -> Array:
        clipped = self.psi(u)
        return clipped * (u - 0.5 * clipped)

    def psi(self, u: Array) -> Array:
        return u.clip(-self.c, self.c)

    def weight(self, u: Array) -> Array:
        return self.c / np.maximum(np.abs(u), self.c)

    def psi_derivative(self, u: Array) -> Array:
        return (np.abs(u) <= self.c).astype(float)


class Tukey(_WeightDefinedLoss):
    """Biweight: ``c² / 6 (1 - (1 - (u / c)²)³)``, constant beyond ``c``. The default, 4.685, is 95% efficient."""

    default = 4.685

    def _compute_clipped_square(self, u: Array) -> Array:
        return np.minimum(np.square(u / self.c), 1)

    def rho(self, u: Array) -> Array:
        square = self._compute_clipped_square(u)
        return self.c**2 / 6 * square * (3 + square * (square - 3))

    def weight(self, u: Array) -> Array:
        return np.square(1 - self._compute_clipped_square(u))

    def psi_derivative(self, u: Array) -> Array:
        square = self._compute_clipped_square(u)
        return (1 - square) * (1 - 5 * square)


class Andrews(_WeightDefinedLoss):
    """Sine wave: ``c² (1 - cos(u / c))``, constant beyond ``c pi``. The default, 1.339, gives 95% efficiency."""

    default = 1.339

    def rho(self, u: Array) -> Array:
        return 2 * (self.c * np.sin(np.minimum(np.abs(u) / self.c, np.pi) / 2)) ** 2

    def weight(self, u: Array) -> Array:
        return np.sinc(u / (self.c * np.pi)) * (np.abs(u) < self.c * np.pi)

    def psi_derivative(self, u: Array) -> Array:
        return np.cos(u / self.c) * (np.abs(u) < self.c * np.pi)


class Hampel(RobustLoss):
    """``psi`` is linear up to ``a``, constant up to ``b`` and decreases to zero at ``c``.

    The defaults give 95% efficiency.
    """

    def __init__(self, a: float = 1.353, b: float = 3.157, c: float = 7.216) -> None:
        for name, value in (("a", a), ("b", b), ("c", c)):
            check_number(name, value, 0)
        if not a <= b < c:
            raise LinferError(f"Hampel's constants must satisfy a <= b < c; got a={a:g}, b={b:g}, c={c:g}.")
        self.a, self.b, self.c = float(a), float(b), float(c)

    def rho(self, u: Array) -> Array:
        abs_u = np.minimum(np.abs(u), self.c)
        clipped = np.minimum(abs_u, self.a)
        return clipped * (abs_u - clipped / 2) - self.a * np.maximum(abs_u - self.b, 0) ** 2 / (2 * (self.c - self.b))

    def psi(self, u: Array) -> Array:
        return u.clip(-self.a, self.a) * ((self.c - np.abs(u)) / (self.c - self.b)).clip(0, 1)

    def psi_derivative(self, u: Array) -> Array:
        abs_u = np.abs(u)
        return (abs_u <= self.a) - self.a / (self.c - self.b) * ((abs_u > self.b) & (abs_u <= self.c))


class Cauchy(_WeightDefinedLoss):
    """``c² / 2 log(1 + (u / c)²)``. The default, 2.385, gives 95% efficiency."""

    default = 2.385

    def rho(self, u: Array) -> Array:
        return self.c**2 / 2 * np.log1p(np.square(u / self.c))

    def weight(self, u: Array) -> Array:
        return 1 / (1 + np.square(u / self.c))

    def psi_derivative(self, u: Array) -> Array:
        weight = self.weight(u)
        return weight * (2 * weight - 1)


class Meshalkin(RobustLoss):
    """``b (1 - exp(-u² / (2 b)))``, also known as Welsch's loss. The default, 4.454, gives 95% efficiency."""

    def __init__(self, b: float = 4.454) -> None:
        check_number("b", b, 0)
        self.b = float(b)

    def rho(self, u: Array) -> Array:
        return -self.b * np.expm1(-u * u / (2 * self.b))

    def psi(self, u: Array) -> Array:
        return u * self.weight(u)

    def weight(self, u: Array) -> Array:
        return np.exp(-u * u / (2 * self.b))

    def psi_derivative(self, u: Array) -> Array:
        return self.weight(u) * (1 - u * u / self.b)


class Barron(_WeightDefinedLoss):
    """``c² d / alpha ((1 + (u / c)² / d) ** (alpha / 2) - 1)`` with ``d = 2 - alpha``.

    Parameters
    ----------
    alpha : float
        At most 2. The limits are least squares at 2, `Cauchy` at 0, and `Meshalkin` at minus infinity.
    c : float, optional
        Tuning constant. The default gives 95% efficiency, or more above ``alpha = 1.5``, where even a small ``c`` does.
    """

    default = 0.25

    def __init__(self, alpha: float = 1.0, c: float | None = None) -> None:
        if alpha not in (2, -np.inf):
            check_number("alpha", alpha, -np.inf, 2)
        self.alpha = float(alpha)
        super().__init__(c)
        low, high = self.c, MAX_BARRON_CONSTANT
        if c is None and self.efficiency() < TARGET_EFFICIENCY:
            for _ in range(BISECTION_ITERATIONS):
                self.c = (low + high) / 2
                low, high = (self.c, high) if self.efficiency() < TARGET_EFFICIENCY else (low, self.c)

    def _compute_negative_log_weight(self, u: Array) -> Array:
        """Return ``-log(weight) = d / 2 log(1 + (u / c)² / d)``, or its limit if ``d`` is zero or infinite."""
        square, d = np.square(u / self.c), 2 - self.alpha
        if d == np.inf:
            return square / 2
        return d / 2 * np.log1p(square / d) if d else 0 * square

    def rho(self, u: Array) -> Array:
        if self.alpha == 2:
            return u * u / 2
        power = -1.0 if self.alpha == -np.inf else self.alpha / (2 - self.alpha)
        negative_log_weight = self._compute_negative_log_weight(u)
        return self.c**2 * (np.expm1(power * negative_log_weight) / power if power else negative_log_weight)

    def weight(self, u: Array) -> Array:
        return np.exp(-self._compute_negative_log_weight(u))

    def psi_derivative(self, u: Array) -> Array:
        square, d = np.square(u / self.c), 2 - self.alpha
        return self.weight(u) * (1 - square / (1 + square / d) if d else 1)


@dataclass(eq=False)
class MEstimatorLoss(Loss):
    """``2 scale² / precision * rho(residual * sqrt(precision) / scale)``, approximately the squared residual near zero.

    Attributes
    ----------
    fixed_scale
        Whether ``scale`` is fixed rather than estimated.
    uses_newton_weights
        Whether the observed Hessian uses `RobustLoss.psi_derivative`. Otherwise it uses `RobustLoss.weight`, which
        always gives a descent step.
    """

    rho_function: RobustLoss
    scale: float = 1.0
    fixed_scale: bool = False
    uses_newton_weights: bool = False
    family = IdentityResponse()

    @property
    def name(self) -> str:
        return repr(self.rho_function)

    def standardise_residuals(self, rows: Observations, eta: Array) -> Array:
        """Return the scaled residuals ``u``, the argument of `RobustLoss.rho`."""
        return (rows.y - eta) * (np.sqrt(rows.precision) / self.scale)

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        residual_scale = self.scale / np.sqrt(rows.precision)
        u = (rows.y - eta) / residual_scale
        weight_function = (
            self.rho_function.psi_derivative
            if self.uses_newton_weights and hessian_type is HessianType.OBSERVED
            else self.rho_function.weight
        )
        return Derivatives(
            2 * residual_scale**2 * self.rho_function.rho(u),
            residual_scale * self.rho_function.psi(u),
            weight_function(u) if hessian_type else None,
        )

    @property
    def estimates_nuisance(self) -> bool:
        return not self.fixed_scale

    def with_fixed_nuisance(self) -> MEstimatorLoss:
        return replace(self, fixed_scale=True)
