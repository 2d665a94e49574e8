"""Profiles of the marginal likelihood in a function of its parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...runtime import Array
from ..marginal.optimiser import minimise_criterion
from .likelihood import LikelihoodEvaluation

PROFILE_TOLERANCE, PROFILE_MAXITER = 1e-7, 60  # stopping rule of one constrained fit

ScalarFunction = Callable[[Array], tuple[float, Array]]  # the value and gradient at a point


@dataclass(eq=False)
class _PenalisedEvaluation:
    """An `Evaluation` of the criterion plus ``strength * (function - target)²``."""

    base: LikelihoodEvaluation
    function: ScalarFunction
    target: float
    strength: float

    def __post_init__(self) -> None:
        base, (self.function_value, slope) = self.base, self.function(self.base.point)
        self.point, self.noise = base.point, base.noise
        self.relative_scales, self.feasible_set = base.relative_scales, base.feasible_set
        self.value = base.value + self.strength * (self.function_value - self.target) ** 2
        self.gradient = base.gradient + 2 * self.strength * (self.function_value - self.target) * slope
        self._curvature = 2 * self.strength * np.outer(slope, slope)
        self.expected_information = base.expected_information + self._curvature

    @property
    def average_information(self) -> Array:
        return self.base.average_information + self._curvature


class Profile:
    """The profile of the criterion in a ``function`` of its parameters.

    The minimum of the criterion plus a quadratic penalty on that function lies exactly on the profile, at a ``value``
    close to the penalty's target.
    """

    def __init__(self, optimum: LikelihoodEvaluation, function: ScalarFunction) -> None:
        self._optimum, self._function = optimum, function
        self.restart()

    def restart(self) -> None:
        self._current, self.value = self._optimum, self._function(self._optimum.point)[0]
        self._points = [(0.0, self.value)]

    def compute_root(self, target: float, strength: float) -> float:
        """Move towards ``target``, and return the square root of the criterion's increase."""

        def evaluate(point: Array, previous: _PenalisedEvaluation) -> _PenalisedEvaluation | None:
            base = self._optimum.likelihood.evaluate_profile(point, previous.base)
            evaluation = base and _PenalisedEvaluation(base, self._function, target, strength)
            return evaluation if evaluation and np.isfinite(evaluation.value) else None

        start = _PenalisedEvaluation(self._current, self._function, target, strength)
        result = minimise_criterion(evaluate, start, PROFILE_TOLERANCE, PROFILE_MAXITER)[0]
        self._current, self.value = result.base, result.function_value
        self._points.append((float(np.sqrt(max(result.base.value - self._optimum.value, 0))), self.value))
        return self._points[-1][0]

    def interpolate(self, root: float) -> float:
        """Return the function's value at which the profile has ``root``, from the last two points."""
        (first_root, first_value), (second_root, second_value) = self._points[-2:]
        if abs(second_root - root) > abs(second_root - first_root):
            return second_value
        return second_value + (root - second_root) * (second_value - first_value) / (second_root - first_root)


def compute_zero_variance_ratio(optimum: LikelihoodEvaluation, index: int) -> float:
    """Return the criterion's increase when the scalar variance at ``index`` in the parameters is fixed at zero."""

    def evaluate(point: Array, previous: LikelihoodEvaluation) -> LikelihoodEvaluation | None:
        if (evaluation := optimum.likelihood.improve(point, previous)) is not None:
            evaluation.feasible_set.upper[index] = 0.0
        return evaluation

    start = evaluate(np.where(np.arange(len(optimum.point)) == index, 0.0, optimum.point), optimum)
    if start is None:
        return np.nan
    return max(minimise_criterion(evaluate, start, PROFILE_TOLERANCE, PROFILE_MAXITER)[0].value - optimum.value, 0.0)
