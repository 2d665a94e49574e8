"""Profile likelihood intervals, obtained by inverting the likelihood-ratio test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import LinferError
from ..linalg.nonlinear_design import NonlinearDesign
from ..linalg.stacked import format_offset_key
from ..progress import iterate_with_progress
from ..runtime import Array, ignore_float_errors
from ..solvers.dispatch import solve_problem
from ..solvers.irls import Control
from .coefficients import compute_default_bounds, uses_profile
from .distributions import compute_critical_value
from .fit import Fit
from .goodness import compute_likelihood_criterion
from .mixed.anova import refit_by_maximum_likelihood
from .requirements import require_likelihood, require_no_kernel_smooths
from .root_finding import find_crossing

PROFILED_COLUMN = "~profiled"  # the design column of the fixed coefficient, which moves into the offset
CROSSING_TOLERANCE = 0.01  # of the likelihood-ratio root at a bound
MAX_STEP_DOUBLINGS = 40  # in the search for a point inside the interval of an infinite estimate
NONLINEAR_MAX_ITERATIONS = 200  # for each restricted refit of a nonlinear model
NONLINEAR_TOLERANCE = 1e-6


@ignore_float_errors
def compute_profile_intervals(fit: Fit, alpha: float) -> Array:
    """Return the lower and upper profile bounds at level ``1 - alpha``, shape (p, 2).

    The dispersion, the smoothing parameters and any orthogonal shape parameter are fixed at their estimates. A mixed
    model is refitted by maximum likelihood, and all its other parameters are estimated again.
    """
    require_likelihood(fit, "A profile interval", "Use method='wald'.")
    require_no_kernel_smooths(fit, "A profile interval", "Use method='wald'.")
    fit = fit if fit.spec.parts else refit_by_maximum_likelihood(fit)
    cutoff = compute_critical_value(alpha, np.inf if fit.spec.groupings else fit.df_test)
    if uses_profile(fit):
        return compute_default_bounds(fit, alpha)
    if fit.kind.is_classifier and fit.has_stacked_design and fit.estimate.separation is not None:
        raise LinferError("A separated mnlogit fit has no profile intervals. Fit with method='firth', or use 'wald'.")
    if fit.kind.is_nonlinear:
        return np.array([_compute_nonlinear_bounds(fit, j, cutoff) for j in range(len(fit.params))])
    if (
        fit.estimate.loss.is_quadratic and not fit.spec.groupings
    ):  # the profile is exactly quadratic, so the Wald interval is exact
        return fit.params[:, None] + np.outer(fit.bse, [-cutoff, cutoff])
    bounds = np.full((len(fit.params), 2), np.nan)
    is_profiled = np.zeros(len(fit.params), bool)
    is_profiled[fit.reported_mask] = ~fit.estimate.aliased[fit.reported_mask]
    if fit.spec.groupings:  # the marginal likelihood has integrated the smooths' coefficients out
        is_penalised = fit.require_training_data("A profile interval").problem.penalised
        bounds[is_penalised], is_profiled = (
            compute_default_bounds(fit, alpha)[is_penalised],
            is_profiled & ~is_penalised,
        )
    for j in iterate_with_progress(np.flatnonzero(is_profiled).tolist(), "Profile"):
        compute_lr_root, unit_step = _build_profile_function(fit, j, cutoff)
        for side, sign in enumerate((-1, 1)):
            if fit.params[j] == sign * np.inf:
                bounds[j, side] = sign * np.inf
            elif fit.finite_mask[j]:
                bounds[j, side] = find_crossing(compute_lr_root, cutoff, fit.params[j], 0.0, sign * cutoff * fit.bse[j])
                if fit.spec.parts and np.isfinite(bounds[j, side]):  # a jump is where the refits fail on a plateau
                    is_crossing = abs(compute_lr_root(bounds[j, side]) - cutoff) < CROSSING_TOLERANCE
                    bounds[j, side] = bounds[j, side] if is_crossing else sign * np.inf
            else:  # the estimate is infinite: start from a finite point inside the interval
                candidates = -sign * unit_step * 2.0 ** np.arange(MAX_STEP_DOUBLINGS)
                inside = next((value for value in candidates if compute_lr_root(value) < cutoff), np.nan)
                bounds[j, side] = (
                    find_crossing(compute_lr_root, cutoff, inside, compute_lr_root(inside), sign * unit_step)
                    if inside == inside
                    else inside
                )
    return bounds


def _build_profile_function(fit: Fit, j: int, cutoff: float) -> tuple[Callable[[float], float], float]:
    """Build the likelihood profile of coefficient ``j``.

    Returns
    -------
    compute_lr_root : callable
        Maps a value of the coefficient to the square root of the likelihood-ratio statistic.
    unit_step : float
        The change in the coefficient for which the largest change in ``eta`` is 1.
    """
    problem = fit.require_training_data("A profile interval").problem
    is_profiled = np.arange(len(fit.params)) == j
    rows = problem.with_initial_coef(fit.estimate.coef).rows if fit.finite_mask.all() else problem.rows
    index = next(index for index, predictor in enumerate(fit.predictors) if j < predictor.columns.stop)
    offset_key = format_offset_key(index)
    column = rows.compute_column(lambda chunk: np.atleast_2d(chunk.X.matvec(1.0 * is_profiled))[index])
    rows = rows.with_columns({PROFILED_COLUMN: column})
    ridge = 0.0 if problem.smoothing is None else (fit.estimate.sp @ problem.smoothing.penalty_diagonals)[j]
    min_criterion = compute_likelihood_criterion(fit)
    path = _ProfilePath(fit, j) if fit.spec.parts and fit.estimate.separation is None else None

    def compute_lr_root(value: float) -> float:
        offset_rows = rows.with_columns(
            {
                offset_key: rows.compute_column(
                    lambda chunk: value * chunk.columns[PROFILED_COLUMN] + chunk.columns.get(offset_key, 0.0)
                )
            }
        )
        changes: dict[str, Any] = {"rows": offset_rows, "omitted": is_profiled | fit.estimate.aliased}
        if path is not None:
            changes["options"] = problem.options | {"start": path.extrapolate(value)}
        try:
            restricted = fit.refit_restricted(**changes)
        except LinferError:  # no coefficients give valid means
            return np.inf
        increase = compute_likelihood_criterion(restricted) - min_criterion
        root = float(np.sqrt(max(increase if fit.spec.groupings else (increase + ridge * value**2) / fit.scale, 0)))
        if path is not None and root < cutoff:
            path.points[value] = restricted.estimate.coef
        return root

    return compute_lr_root, 1 / rows.compute_range(lambda chunk: np.abs(chunk.columns[PROFILED_COLUMN]))[1]


class _ProfilePath:
    """The optima at the values of coefficient ``j`` so far, which keep a refit on the same branch of the likelihood."""

    def __init__(self, fit: Fit, j: int) -> None:
        self._is_profiled = np.arange(len(fit.params)) == j
        slopes, coef = np.nan_to_num(fit.estimate.cov_unscaled.matvec(1.0 * self._is_profiled)), fit.estimate.coef
        self.points = {coef[j]: coef, coef[j] + np.sqrt(slopes[j]) / 10: coef + slopes / np.sqrt(slopes[j]) / 10}

    def extrapolate(self, value: float) -> Array:
        """Return a start on the line through the two nearest optima. It is zero at ``j``, which an offset carries."""
        nearest, second = sorted(self.points, key=lambda point: abs(point - value))[:2]
        slopes = (self.points[second] - self.points[nearest]) / (second - nearest)
        return np.where(self._is_profiled, 0, self.points[nearest] + slopes * (value - nearest))


def _compute_nonlinear_bounds(fit: Fit, j: int, cutoff: float) -> list[float]:
    """Return the profile interval of parameter ``j`` of a nonlinear model, clipped to the parameter's bounds.

    Each refit fixes the parameter by setting its lower and upper bounds to the same value.
    """
    design, is_profiled, bounds = fit.rows.design, np.arange(len(fit.params)) == j, []
    assert isinstance(design, NonlinearDesign)
    warm_start = design.params
    if not fit.bse[j] > 0:
        return [fit.params[j] + fit.bse[j]] * 2

    def compute_lr_root(value: float) -> float:
        nonlocal warm_start
        value = np.clip(value, design.lower_bounds[j], design.upper_bounds[j])
        start, lower, upper = (
            np.where(is_profiled, value, values) for values in (warm_start, design.lower_bounds, design.upper_bounds)
        )
        problem = fit.require_training_data("A profile interval").problem
        rows = fit.rows.with_design(replace(design, params=start, lower_bounds=lower, upper_bounds=upper))
        control = Control(NONLINEAR_MAX_ITERATIONS, NONLINEAR_TOLERANCE)
        estimate, _ = solve_problem(replace(problem, rows=rows, control=control))
        lr_root = float(np.sqrt(max(estimate.deviance - fit.estimate.deviance, 0) / fit.scale))
        warm_start = estimate.coef if lr_root < cutoff else warm_start
        return lr_root

    for sign in (-1, 1):
        warm_start = design.params
        bound = find_crossing(compute_lr_root, cutoff, fit.params[j], 0.0, sign * cutoff * fit.bse[j])
        bounds.append(float(np.clip(bound, design.lower_bounds[j], design.upper_bounds[j])))
    return bounds
