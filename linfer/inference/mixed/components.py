"""Variance components as standard deviations and correlations, with profile likelihood intervals."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...objective.families import Gaussian
from ...progress import iterate_with_progress
from ...runtime import Array, ignore_float_errors, serial_blas
from ...solvers.estimate import Estimate
from ...solvers.marginal.optimiser import make_positive_definite
from ...solvers.mixed.estimate import MixedDetails
from ...solvers.mixed.fitting import MixedState
from ...solvers.mixed.likelihood import LikelihoodEvaluation
from ...solvers.mixed.profile import Profile
from ..distributions import compute_critical_value
from ..fit import Fit
from ..root_finding import find_crossing
from .satterthwaite import get_mixed_state

DEFAULT_ALPHA = 0.05  # the level of the intervals that a saved model holds
MAX_WALD_ERROR = 0.03  # of a log deviation or Fisher's z; below it, a Wald interval matches the profile
VARIANCE_STRENGTH, CORRELATION_STRENGTH = 1e4, 1e2  # of the constraint's penalty, relative to the curvature
MIN_CORRELATION_ERROR, MAX_CORRELATION_ERROR = 0.01, 0.5  # bound the step of the search for a limit
CORRELATION_TOLERANCE = 1e-6  # a correlation this close to 1 in magnitude is on the boundary
BOUNDARY_TEST_DISTANCE = 8  # in standard errors; a more distant boundary cannot be in the interval
ROOT_TOLERANCE = 1e-3  # of the signed root at a limit; the last difference is interpolated


class Component(NamedTuple):
    """A standard deviation, if ``effects`` has one index, or a correlation. The residual's has no ``effects``."""

    group: str
    label: str
    effects: tuple[int, ...]


def list_components(fit: Fit) -> list[Component]:
    """Return each grouping's standard deviations and correlations, and then the residual's standard deviation."""
    components = []
    for grouping in fit.spec.groupings:
        names = grouping.effect_names
        components += [Component(grouping.name, f"sd({name})", (a,)) for a, name in enumerate(names)]
        for _, start, stop in grouping.blocks:
            for a, b in itertools.combinations(range(start, stop), 2):
                components.append(Component(grouping.name, f"cor({names[a]}, {names[b]})", (a, b)))
    return components + (
        [Component("Residual", "sd", ())] if isinstance(fit.family, Gaussian) and fit.family.has_scale else []
    )


def build_component_index(components: list[Component]) -> pd.MultiIndex:
    return pd.MultiIndex.from_tuples([component[:2] for component in components], names=["group", "component"])


@ignore_float_errors
def compute_component(estimate: Estimate, component: Component) -> float:
    """Return the estimate of ``component``. A correlation with an effect of zero variance is NaN."""
    if not component.effects:
        return float(np.sqrt(estimate.dispersion or 0.0))
    covariance = estimate.get_details(MixedDetails).groups[component.group].covariance
    deviations = np.sqrt(np.maximum(covariance.diagonal()[list(component.effects)], 0))
    if len(deviations) == 1:
        return float(deviations[0])
    correlation = covariance[component.effects] / deviations.prod()
    return float(np.sign(correlation) if abs(correlation) > 1 - 100 * np.finfo(float).eps else correlation)


def build_component_table(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return each component's estimate and its interval at level ``1 - alpha``."""
    components = list_components(fit)
    bounds = fit.get_statistic("component_bounds") if alpha == DEFAULT_ALPHA else compute_component_bounds(fit, alpha)
    estimates = [compute_component(fit.estimate, component) for component in components]
    columns = ["estimate", "ci_lower", "ci_upper"]
    return pd.DataFrame(np.column_stack([estimates, bounds]), build_component_index(components), columns)


@ignore_float_errors
def compute_component_bounds(fit: Fit, alpha: float = DEFAULT_ALPHA) -> Array:
    """Return the limits (components, 2) at which the criterion's profile rises by the chi-square quantile."""
    state, cutoff = get_mixed_state(fit, f"An interval at alpha={alpha:g}"), compute_critical_value(alpha, np.inf)
    bounds: dict[Component, Any] = {}
    with serial_blas:
        for component in iterate_with_progress(list_components(fit), "Profile"):
            variances = [_build_variance_weights(state.optimum, component.group, a, a) for a in component.effects]
            if len(variances) < 2:
                weights = (
                    variances[0]
                    if variances
                    else np.eye(len(state.optimum.point))[state.optimum.likelihood.layout.scale.start]
                )
                bounds[component] = _find_deviation_limits(state, weights, cutoff)
                continue
            deviations = [c for c in bounds if c.group == component.group and set(c.effects) < set(component.effects)]
            if any(bounds[deviation][0] == 0 for deviation in deviations):  # a zero variance allows any correlation
                bounds[component] = [-1.0, 1.0]
            else:
                covariance = _build_variance_weights(state.optimum, component.group, *component.effects)
                bounds[component] = _find_correlation_limits(state, np.array([covariance, *variances]), cutoff)
    return np.array(list(bounds.values()), float)


def _build_variance_weights(optimum: LikelihoodEvaluation, group: str, a: int, b: int) -> Array:
    """Return the vector whose product with the parameters is the entry ``(a, b)`` of a grouping's covariance."""
    design, layout = optimum.likelihood.design, optimum.likelihood.layout
    index = [grouping.name for grouping in design.groupings].index(group)
    weights, transform = np.zeros(layout.size), design.transforms[index]
    weights[layout.grouping_slices[index]] = layout.bases[index] @ transform[b] @ transform[a]
    return weights


def _estimate_standard_error(optimum: LikelihoodEvaluation, gradient: Array) -> float:
    """Return the standard error from the expected information, which also exists on the boundary."""
    return float(
        np.sqrt(2 * gradient @ np.linalg.solve(make_positive_definite(optimum.expected_information), gradient))
    )


def _find_deviation_limits(state: MixedState, weights: Array, cutoff: float) -> list[float]:
    """Return the interval of the square root of ``weights @ point``."""
    optimum = state.optimum
    variance, error = max(float(weights @ optimum.point), 0.0), _estimate_standard_error(optimum, weights)
    if error < 2 * MAX_WALD_ERROR * variance:
        log_error = np.sqrt(weights @ state.get_parameter_covariance() @ weights) / (2 * variance)
        return list(np.sqrt(variance) * np.exp([-cutoff * log_error, cutoff * log_error]))
    # The profile is nearly quadratic in the logarithm of the variance plus an offset of its own sampling variance.
    offset, limits = error, []
    for sign in (-1, 1):
        profile = Profile(optimum, lambda point: (float(weights @ point), weights))

        def compute_root(log_target: float, profile: Profile = profile) -> float:
            target = max(np.exp(log_target) - offset, 0.0)
            return profile.compute_root(target, VARIANCE_STRENGTH / (error * max(target / (variance + offset), 1)) ** 2)

        is_near_zero = variance < BOUNDARY_TEST_DISTANCE * error and not weights[optimum.likelihood.layout.scale].any()
        if sign < 0 and is_near_zero and (variance == 0 or compute_root(-np.inf) < cutoff):
            limits.append(0.0)
            continue
        profile.restart()
        step = sign * np.log1p(cutoff * error / (variance + offset))
        crossing = find_crossing(compute_root, cutoff, np.log(variance + offset), 0.0, step, ROOT_TOLERANCE)
        limits.append(np.inf if crossing == np.inf else float(np.sqrt(max(profile.interpolate(cutoff), 0))))
    return limits


def _find_correlation_limits(state: MixedState, weights: Array, cutoff: float) -> list[float]:
    """Return the interval of the correlation whose covariance and two variances are ``weights @ point``."""

    def compute_correlation(point: Array) -> tuple[float, Array]:
        covariance, first, second = weights @ point
        correlation = covariance / np.sqrt(first * second)
        return correlation, [
            1 / np.sqrt(first * second),
            -correlation / (2 * first),
            -correlation / (2 * second),
        ] @ weights

    correlation, gradient = compute_correlation(state.optimum.point)
    error = _estimate_standard_error(state.optimum, gradient)
    if error < MAX_WALD_ERROR * (1 - correlation**2):
        z_error = np.sqrt(gradient @ state.get_parameter_covariance() @ gradient) / (1 - correlation**2)
        return list(np.tanh(np.arctanh(correlation) + np.array([-cutoff, cutoff]) * z_error))
    strength, limits = CORRELATION_STRENGTH / min(error, MAX_CORRELATION_ERROR) ** 2, []
    for sign in (-1.0, 1.0):
        profile = Profile(state.optimum, compute_correlation)

        def compute_root(target: float, profile: Profile = profile, sign: float = sign) -> float:
            root = profile.compute_root(target, strength)
            return cutoff if root < cutoff and sign * profile.value > 1 - CORRELATION_TOLERANCE else root

        step = sign * cutoff * np.clip(error, MIN_CORRELATION_ERROR, MAX_CORRELATION_ERROR) / 2
        crossing = find_crossing(compute_root, cutoff, correlation, 0.0, step, ROOT_TOLERANCE)
        is_bounded = np.isfinite(crossing) and sign * profile.value < 1 - CORRELATION_TOLERANCE
        limits.append(float(np.clip(profile.interpolate(cutoff), -1, 1)) if is_bounded else sign)
    return limits
