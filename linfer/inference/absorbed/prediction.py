"""Predictions from a model with absorbed effects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...data.rows import Chunk, Dataset
from ...errors import LinferError, RankWarning, format_count, format_list, warn
from ...runtime import Array
from ..fit import Fit
from ..prediction import Prediction, format_inestimable_reason
from .equations import EffectVariances, get_absorbed_state


def build_variance_function(fit: Fit, operation: str) -> Callable[[Chunk], Array]:
    """Return the function that gives the variances (rows,) of the linear predictor, under the model."""
    state, covariance, scale = get_absorbed_state(fit, operation), fit.covariance, fit.scale
    effect_variances = EffectVariances(state.system)

    def compute_variances(chunk: Chunk) -> Array:
        within = replace(state.within_columns, source=chunk.design)(chunk.columns, chunk.size)
        return np.einsum("ji,ji->i", within, covariance.matvec(within)) + scale * effect_variances.compute(chunk)

    return compute_variances


def compute_estimable_eta(fit: Fit, rows: Dataset) -> Array:
    """Return the linear predictor (n,) of new ``rows``: NaN, with a warning, where the fit does not determine it."""
    design, eta = fit.absorbed_design, rows.map_concatenate(fit.compute_eta)

    def exclude_rows(mask: Array, reason: str) -> None:
        if count := int((mask & ~np.isnan(eta)).sum()):
            warn(f"The prediction is NaN for {format_count(count, 'row')}: {reason}", RankWarning)
            eta[mask] = np.nan

    for grouping in design.groupings:
        exclude_rows(
            rows.columns[grouping.key] == grouping.level_count,
            f"the level of {grouping.name!r} is not among the rows that the fit used, so it has no effect.",
        )
    if len(design.groupings) > 1 or design.groupings[0].design.size > 1:
        null_vectors = fit.get_statistic("effect_null_vectors")
        exclude_rows(
            np.abs(rows.map_concatenate(lambda chunk: design.matvec(chunk.columns, chunk.size, null_vectors))).max(
                axis=0
            )
            > 1,
            f"the rows of the fit do not determine the sum of these effects of "
            f"{format_list([grouping.name for grouping in design.groupings])}, as when no rows connect the levels.",
        )
    if (null_vector := fit.estimate.null_space_vector) is not None and (
        null_effects := fit.absorbed_estimates.null_effects
    ) is not None:
        margins = rows.map_concatenate(
            lambda chunk: chunk.X.matvec(null_vector) + design.matvec(chunk.columns, chunk.size, null_effects)
        )
        exclude_rows(np.abs(margins) > 1, format_inestimable_reason(fit))
    return eta


class AbsorbedPrediction(Prediction):
    """Predictions that include each row's effects. They are NaN where the fit does not determine their sum."""

    @cached_property
    def _eta(self) -> Array:
        fit, rows = self._fit, self._rows
        if self._model_frame is None or not rows.size:
            return super()._eta
        return compute_estimable_eta(fit, rows)

    def _compute_variances(self) -> Array:
        if self._fit.robust is not None:
            raise LinferError(
                f"The absorbed effects have no robust variance ({self._fit.robust.label}), so predictions have no "
                "standard errors. Use predict or get_margeff, or write the effects as C(g)."
            )
        compute_variances = build_variance_function(
            self._fit, "The standard error of a prediction with absorbed effects"
        )
        is_estimable, variances = ~np.isnan(self._eta), np.full(self._rows.size, np.nan)
        if is_estimable.any():
            variances[is_estimable] = self._rows.take(np.flatnonzero(is_estimable)).map_concatenate(compute_variances)
        return variances
