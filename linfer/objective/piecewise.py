"""Convex piecewise-linear losses of the residual: quantile, epsilon-insensitive and user-defined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..errors import LinferError, check_number, format_list
from ..runtime import Array
from .losses import Derivatives, HessianType, IdentityResponse, Loss, Observations

MIN_LOG_KERNEL = -27  # keeps a factor level identified if all its residuals are far from the breakpoints
BREAKPOINT_TOLERANCE = 1e-7  # relative to the bandwidth; covers the rounding error of a residual on a breakpoint
MIN_CURVATURE_FACTOR = 0.02  # limits the step of a factor level with no residual near a breakpoint


class PiecewiseLinear:
    """Convex piecewise-linear loss of the residual ``r = y - fitted``, equal to zero at ``r = 0``.

    Parameters
    ----------
    breaks : sequence of float
        Residuals at which the slope changes, in strictly increasing order.
    slopes : sequence of float
        The ``len(breaks) + 1`` slopes from left to right: non-decreasing, the first negative and the last positive.

    Examples
    --------
    The check loss of the quantile 0.9:

    >>> PiecewiseLinear([0], [-0.1, 0.9])
    """

    def __init__(self, breaks: Sequence[float], slopes: Sequence[float]) -> None:
        try:
            breakpoints, slope_values = np.array(breaks, float, ndmin=1), np.array(slopes, float, ndmin=1)
        except (TypeError, ValueError):
            breakpoints = slope_values = np.array([np.nan])
        if (
            breakpoints.ndim > 1
            or slope_values.shape != (len(breakpoints) + 1,)
            or not np.isfinite([*breakpoints, *slope_values]).all()
        ):
            raise LinferError("breaks and slopes must be finite numbers, with one more slope than breaks.")
        if (np.diff(breakpoints) <= 0).any():
            raise LinferError(f"breaks must be strictly increasing; got {format_list(breakpoints)}.")
        if (np.diff(slope_values) < 0).any():
            raise LinferError(
                f"slopes must be non-decreasing from left to right for a convex loss; got {format_list(slope_values)}."
            )
        if not slope_values[0] < 0 < slope_values[-1]:
            raise LinferError(
                f"The slopes {format_list(slope_values)} give the loss no well-defined minimum. "
                "The first must be negative and the last positive."
            )
        has_slope_change = np.diff(slope_values) > 0
        self.breaks, self.slopes = breakpoints[has_slope_change], slope_values[np.append(True, has_slope_change)]

    @staticmethod
    def quantile(q: float) -> PiecewiseLinear:
        """Return the check loss ``r (q - [r < 0])``."""
        check_number("q", q, 0, 1)
        return PiecewiseLinear([0], [q - 1, q])

    @property
    def jumps(self) -> Array:
        """Increase of the slope at each breakpoint."""
        return np.diff(self.slopes)

    @property
    def level(self) -> float:
        """Quantile level implied by the first and last slopes."""
        return float(self.slopes[-1] / (self.slopes[-1] - self.slopes[0]))

    def slope(self, r: Array) -> Array:
        """Return the left derivative at ``r``."""
        return sum((jump * (r > knot) for knot, jump in zip(self.breaks, self.jumps, strict=True)), self.slopes[0])

    def __call__(self, r: Array) -> Array:
        """Return the loss of each residual."""
        edges = [-np.inf, *self.breaks, np.inf]
        segments = zip(self.slopes, edges, edges[1:], strict=False)
        return reduce(
            np.add, (slope * (np.clip(r, low, high) - min(max(0, low), high)) for slope, low, high in segments)
        )

    def __repr__(self) -> str:
        return f"PiecewiseLinear({self.breaks.tolist()}, {self.slopes.tolist()})"


@dataclass(eq=False)
class PiecewiseLinearLoss(Loss):
    """Twice a piecewise-linear loss. The weight is the expected curvature, from a normal kernel at each breakpoint.

    ``q`` is set for quantile regression, and ``epsilon`` for support vector regression.
    """

    cost: PiecewiseLinear
    q: float | None = None
    epsilon: float | None = None
    bandwidth: float = 1.0
    family = IdentityResponse()

    @property
    def name(self) -> str:
        return repr(self.cost) if self.q is None else f"Quantile {self.q:g}"

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        r, weight = rows.y - eta, None
        if hessian_type is not None:
            width = self.bandwidth / rows.precision
            hinges = zip(self.cost.breaks, self.cost.jumps, strict=True)
            kernels = (
                jump * np.exp(np.maximum(-0.5 * ((r - knot) / width) ** 2, MIN_LOG_KERNEL)) for knot, jump in hinges
            )
            weight = reduce(np.add, kernels)
            weight /= width * np.sqrt(2 * np.pi)
        # A residual on a breakpoint takes the left slope, regardless of the sign of its rounding error.
        score = self.cost.slope(r - BREAKPOINT_TOLERANCE * self.bandwidth / rows.precision)
        return Derivatives(2 * self.cost(r), score, weight)


@dataclass(eq=False)
class SmoothedPiecewiseLinearLoss(Loss):
    """Piecewise-linear loss with each kink smoothed into a hyperbola of ``width``, so that Newton's method applies."""

    cost: PiecewiseLinear
    width: float
    family = IdentityResponse()

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        r, mean_slope = rows.y - eta, (self.cost.slopes[0] + self.cost.slopes[-1]) / 2
        value = 2 * mean_slope * r
        score = mean_slope
        weight = 0.0
        for knot, jump in zip(self.cost.breaks, self.cost.jumps, strict=True):
            distance = r - knot
            smoothed_abs = np.sqrt(distance * distance + self.width**2)
            score_factor = (jump / 2) / smoothed_abs
            value, score = value + jump * smoothed_abs, score + distance * score_factor
            if hessian_type is not None:
                min_curvature = MIN_CURVATURE_FACTOR * min(self.cost.level, 1 - self.cost.level)
                weight = weight + score_factor * np.maximum(np.square(self.width / smoothed_abs), min_curvature)
        return Derivatives(value, score, weight if hessian_type else None)  # type: ignore[arg-type]
