"""Automatic selection of the basis dimension ``k`` for smooths that do not specify it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from ..errors import LinferWarning, warn
from ..inference.basis_check import propose_larger_k, propose_smaller_k
from ..inference.basis_validation import (
    compute_held_out_deviances,
    has_grouped_rows,
    has_lower_held_out_deviance,
    is_interpolating,
    sum_within_cluster_squares,
)
from ..inference.fit import Fit
from ..inference.smooths import add_smoothing_bias
from .preparation import ModelData

MAX_UNEXPLAINED_RATIO = 0.5  # of the within-cluster sums of squares with the larger and the selected basis

Dimensions = dict[str, list[int]]  # by smooth: the dimension of each margin
Fitter = Callable[[Dimensions, Fit | None], tuple[ModelData, Fit]]  # the second argument is a warm start


def select_basis_dimensions(model_data: ModelData, fit: Fit, fit_with_dimensions: Fitter) -> tuple[ModelData, Fit]:
    """Select each smooth's basis dimension, starting from ``fit``, and return the final model data and fit.

    Bases grow while they limit the fit, and are then trimmed of unused columns. For grouped rows, growth that only
    fits group-level noise is undone by validation on held-out groups. ``fit_with_dimensions(dimensions, previous)``
    refits the model, with a warm start from ``previous`` unless that is None.
    """
    dimensions: Dimensions = {}
    visited_dimensions = {name: [smooth.k] for name, smooth in fit.spec.smooths.items()}
    is_growing = True
    while is_growing:
        changes, serial_names = propose_larger_k(fit)
        if not changes:
            changes, is_growing = propose_smaller_k(fit, dimensions), False
        if changes:
            dimensions = dimensions | changes
            model_data, fit = fit_with_dimensions(dimensions, fit)
        for name, k in changes.items():
            visited_dimensions[name].append(k)
    for name in list(dimensions):
        smooth = fit.spec.smooths[name]
        if fit.estimate.converged and not fit.estimate.bandwidths and has_grouped_rows(fit, smooth):
            smaller_dimensions = sorted((k for k in visited_dimensions[name] if prod(k) < prod(smooth.k)), key=prod)
            model_data, fit = _validate_growth(
                fit_with_dimensions, dimensions, name, smaller_dimensions, (model_data, fit)
            )
            dimensions = dimensions | {name: fit.spec.smooths[name].k}
    if serial_names and (smoothing := fit.estimate.smoothing) is not None:
        fit = replace(fit, estimate=replace(fit.estimate, smoothing=replace(smoothing, serial_names=serial_names)))
    grown_names = [name for name in dimensions if prod(fit.spec.smooths[name].k) > prod(visited_dimensions[name][0])]
    return model_data, add_smoothing_bias(fit, grown_names) if grown_names else fit


def _validate_growth(
    fit_with_dimensions: Fitter,
    dimensions: Dimensions,
    name: str,
    smaller_dimensions: list[list[int]],
    grown: tuple[ModelData, Fit],
) -> tuple[ModelData, Fit]:
    """Return the fit with the smallest basis for ``name`` that no larger one clearly improves on held-out groups."""
    best, best_deviances, loss = grown, None, None
    for k in [*smaller_dimensions, None] if smaller_dimensions else []:
        candidate = grown if k is None else fit_with_dimensions(dimensions | {name: k}, None)
        fit = candidate[1]
        if not fit.estimate.converged or (best_deviances is not None and is_interpolating(fit, fit.spec.smooths[name])):
            continue
        loss = loss or fit.estimate.loss  # one shape for all candidates, so that their deviances are comparable
        deviances = compute_held_out_deviances(fit, fit.spec.smooths[name], loss)
        if best_deviances is None or has_lower_held_out_deviance(deviances, best_deviances):
            best, best_deviances = candidate, deviances
    if best is not grown:
        _warn_of_pattern_within_clusters(name, best[1], grown[1])
    return best


def _warn_of_pattern_within_clusters(name: str, selected: Fit, grown: Fit) -> None:
    """Warn if the rejected basis explains variation inside the clusters, which holding them out cannot validate."""
    groups = selected.require_training_data("The basis dimension check").covariance.groups
    if selected.is_partitioned or selected.has_stacked_design or not groups:
        return
    if sum_within_cluster_squares(grown) < MAX_UNEXPLAINED_RATIO * sum_within_cluster_squares(selected):
        k = grown.spec.smooths[name].k
        warn(
            f"The residuals of {name} have a strong pattern within the declared clusters, but a larger basis does not "
            "predict held-out clusters better, so the pattern was treated as correlated noise. If it is signal, "
            f"set k={k[0] if len(k) == 1 else k} in that term.",
            LinferWarning,
        )
