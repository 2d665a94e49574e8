"""Safeguarded Newton's method with box constraints, for a few smoothing, shape or dispersion parameters."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..runtime import Array

ValueGradientHessian = tuple[float, Array, Array]  # value, gradient, Hessian

MAX_ITERATIONS = 100  # Newton steps
MIN_FREE_CURVATURE = 1e3  # multiple of gtol above which an interior parameter is free despite a small gradient
MIN_EIGENVALUE = 1e-2  # multiple of gtol; bounds the step in flat directions
MAX_STEP = 4  # largest Newton step in any parameter, before the extension on a tail
STEP_TOLERANCE = 1e-4  # a shorter step is taken without evaluation, and is the last
TAIL_STEP_TOLERANCE = 0.03  # a step this close to 1 indicates an exponential tail
MAX_TAIL_GRADIENT = 0.05  # a larger gradient rules out a tail
TAIL_STEP_FACTOR = 4  # extends a step on a tail
MAX_BACKTRACKS = 12  # trials in one line search
VALUE_TOLERANCE = 1e-14  # a smaller relative increase is rounding error
BACKTRACK_DIVISOR = 2.5  # shortens a rejected step


def minimise_in_box(
    compute_derivatives: Callable[[Array], ValueGradientHessian],
    start: Array,
    lower_bounds: Array,
    upper_bounds: Array,
    gtol: float = 1e-7,
) -> Array:
    """Return the minimiser, within bounds, of a function that may flatten towards those bounds.

    ``compute_derivatives`` returns the value, the gradient (k,) and the Hessian (k, k) at a point. The iteration stops
    when the projected gradient is at most ``gtol``, the step is negligible, or the line search fails.
    """
    point = np.clip(start, lower_bounds, upper_bounds)
    value, gradient, hessian = compute_derivatives(point)
    for _ in range(MAX_ITERATIONS):
        is_free = (np.abs(gradient) > gtol) & np.where(gradient > 0, point > lower_bounds, point < upper_bounds)
        if not is_free.any() or not np.isfinite(hessian).all():
            break
        is_free |= (hessian.diagonal() > MIN_FREE_CURVATURE * gtol) & (point > lower_bounds) & (point < upper_bounds)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian[is_free][:, is_free])
        step = np.zeros(len(point))
        step[is_free] = -eigenvectors @ (
            gradient[is_free] @ eigenvectors / np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE * gtol)
        )
        step *= min(1.0, MAX_STEP / np.abs(step).max())
        if np.abs(step).max() < STEP_TOLERANCE and eigenvalues[0] > 0:
            return np.clip(point + step, lower_bounds, upper_bounds)
        # On an exponential tail the Newton step is 1 regardless of the distance to the bound, so extend it.
        is_on_tail = (np.abs(np.abs(step) - 1) < TAIL_STEP_TOLERANCE) & (np.abs(gradient) < MAX_TAIL_GRADIENT)
        extended_step = np.where(is_on_tail, TAIL_STEP_FACTOR * step, step)
        if gradient @ extended_step < 0:  # with correlated parameters, it may not be a descent direction
            step = extended_step
        for _ in range(MAX_BACKTRACKS):
            trial = np.clip(point + step, lower_bounds, upper_bounds)
            trial_derivatives = compute_derivatives(trial)
            if trial_derivatives[0] <= value + VALUE_TOLERANCE * abs(value):
                break
            step /= BACKTRACK_DIVISOR
        else:
            break
        point, (value, gradient, hessian) = trial, trial_derivatives
    return point


def compute_finite_differences(
    function: Callable[[Array], float], step: float = 1e-3
) -> Callable[[Array], ValueGradientHessian]:
    """Return a callable that gives the value, gradient and Hessian of ``function`` by finite differences.

    The differences are central, except for the mixed second derivatives, which are forward.
    """

    def compute_derivatives(point: Array) -> ValueGradientHessian:
        offsets = step * np.eye(len(point))
        value = function(point)
        forward, backward = (np.array([function(point + sign * offset) for offset in offsets]) for sign in (1, -1))
        hessian = np.diag(forward - 2 * value + backward)
        for i, j in zip(*np.triu_indices(len(point), 1), strict=True):
            hessian[i, j] = hessian[j, i] = function(point + offsets[i] + offsets[j]) - forward[i] - forward[j] + value
        return value, (forward - backward) / (2 * step), hessian / step**2

    return compute_derivatives
