"""Predictions of a mixed model, for known groups, new groups or the population."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...data.frames import Frame
from ...data.rows import Chunk, Dataset
from ...errors import LinferError
from ...runtime import Array
from ..distributions import compute_critical_value
from ..fit import Fit
from ..prediction import Prediction
from ..scenarios import require_formula_spec
from .satterthwaite import get_variance_uncertainty


def _check_group_columns(fit: Fit, frame: Frame) -> None:
    """Raise if ``frame`` lacks a column that defines the groups of ``fit``."""
    for factor in (factor for grouping in fit.spec.groupings for factor in grouping.factors):
        if missing := [name for name in factor.expression.columns if name not in frame]:
            raise LinferError(
                f"The data has no column {missing[0]!r}, which gives the groups. Add it, or pass random_effects=False "
                "to predict for the population."
            )


class MixedPrediction(Prediction):
    """Predictions that include the random effects of the groupings ``included``, and set the others to zero.

    The mean of an unseen level has that level's variance. A new observation also has that of the omitted groupings.
    """

    def __init__(
        self,
        fit: Fit,
        included: Collection[str],
        new: Any,
        which: str,
        row_options: Mapping[str, Any],
        for_observations: bool,
    ) -> None:
        if new is not None:
            _check_group_columns(fit.select_groupings(included), Frame(new))
        super().__init__(fit.select_groupings(included), new, which, row_options, for_observations)
        self._omitted = [grouping for grouping in fit.spec.groupings if grouping.name not in included]
        self._omitted_rows = self._rows
        if new is not None and for_observations and any(grouping.effect_factors for grouping in self._omitted):
            self._omitted_rows = self._read_omitted_effects(fit, new)

    def _read_omitted_effects(self, fit: Fit, new: Any) -> Dataset:
        """Return the rows with the inputs of the omitted random slopes."""
        assert self._model_frame is not None
        frame, keep_mask, inputs = Frame(new), self._model_frame.keep_mask, {}
        spec = require_formula_spec(fit, "")
        for factor in (factor for grouping in self._omitted for factor in grouping.effect_factors):
            if factor.name not in self._rows.columns:
                columns = spec.coerce_types(frame.read_columns(list(factor.expression.columns)), [factor.expression])
                columns = {
                    name: column if keep_mask is None else column.take(keep_mask) for name, column in columns.items()
                }
                inputs[factor.name] = factor.evaluate(columns, self._rows.size)
        return self._rows.with_columns(inputs)

    def _compute_variances(self) -> Array:
        if not self._fit.spec.groupings:
            return super()._compute_variances()
        return self._rows.map_concatenate(partial(compute_eta_variances, self._fit), 2 * len(self._fit.params))

    @cached_property
    def _population_df(self) -> Array:
        uncertainty = get_variance_uncertainty(self._fit)
        return self._rows.map_concatenate(
            lambda chunk: uncertainty.compute_df(chunk.X.matvec(uncertainty.root).T), 2 * len(uncertainty.root)
        )

    @cached_property
    def _has_new_level(self) -> Array:
        """A mask (rows,) of the rows for which some random effect is unknown."""
        groupings = self._fit.group_effects
        return self._rows.map_concatenate(
            lambda chunk: np.any(
                [np.full(chunk.size, bool(self._omitted)), *(chunk.columns[g.key] == g.level_count for g in groupings)],
                axis=0,
            )
        )

    def _get_mean_df(self) -> Any:
        if self._fit.robust is not None or not self._rows.size or not self._has_new_level.any():
            return self._fit.df_test
        return np.where(self._has_new_level, self._population_df, self._fit.df_test)

    def _get_observation_uncertainty(self, alpha: float) -> tuple[Array, float]:
        if not self._rows.size:
            return self._eta_se, np.inf
        details, omitted = self._fit.random_estimates, [grouping.effects for grouping in self._omitted]
        variances = self._eta_se**2 + self._omitted_rows.map_concatenate(
            partial(details.compute_prior_variances, omitted)
        )
        # Widen only the groups' part, whose variance has fewer degrees of freedom than the residual's.
        df = self._fit.df_test
        return np.sqrt(variances) * compute_critical_value(alpha, self._get_mean_df()) / compute_critical_value(
            alpha, df
        ), df


def compute_eta_variances(fit: Fit, chunk: Chunk) -> Array:
    """Return the variance (rows,) of the linear predictor given the data, with the fit's random effects."""
    details, groupings = fit.random_estimates, fit.group_effects
    projections = details.project_rows(groupings, chunk, fit.estimate.cov_unscaled.left_factor)
    return fit.scale * np.einsum("ki,ki->i", projections, projections) + details.compute_conditional_variances(
        groupings, chunk
    )
