"""Predictions of a `Distribution`, with standard errors by the delta method."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ...data.rows import Chunk
from ...errors import LinferError, RankWarning, check_choice, format_count, warn
from ...objective.distributions.base import Distribution
from ...objective.links import Link
from ...runtime import Array, ignore_float_errors
from ..distributions import compute_critical_value
from ..fit import Fit
from ..prediction import Prediction, format_inestimable_reason


def get_distribution(fit: Fit) -> Distribution:
    assert isinstance(fit.estimate.loss, Distribution)
    return fit.estimate.loss


def resolve_output(fit: Fit, which: str) -> str:
    """Validate ``which``, and return its name for `Distribution.compute_outputs`."""
    check_choice("which", which, ("response", "link", *get_distribution(fit).output_names, "mean", "linear"))
    return {"mean": "response", "linear": "link"}.get(which, which)


@ignore_float_errors
def compute_output_bounds(link: Link, values: Array, errors: Array, critical_value: Any) -> tuple[Array, Array]:
    """Return the bounds of intervals that are symmetric on the scale ``link``."""
    eta = link(values)
    half_width = critical_value * errors / np.abs(link.slope(eta, values))
    bounds = [link.inverse(link.clip_to_monotone_range(eta + sign * half_width, eta)) for sign in (-1, 1)]
    return np.minimum(*bounds), np.maximum(*bounds)


class DistributionPrediction(Prediction):
    """Predictions with standard errors and intervals. An ordinal or Dirichlet model has a column for each output."""

    def __init__(
        self, fit: Fit, new: Any, which: str, row_options: Mapping[str, Any], for_observations: bool = True
    ) -> None:
        if row_options.get("weights") is not None:
            raise LinferError("weights= does not apply to this model. Remove it.")
        super().__init__(fit, new, "response", row_options, for_observations)
        self._which, self._loss = resolve_output(fit, which), get_distribution(fit)
        has_columns = self._which == "response" or (self._which == "link" and fit.spec.response.is_joint)
        self._labels = fit.output_labels if has_columns else []

    def _map_rows(self, function: Callable[[Chunk], Array], width: int = 0) -> Array:
        return self._rows.map_concatenate(function, width) if self._rows.size else np.empty((len(self._labels) or 1, 0))

    def _label(self, values: Array) -> Any:
        values = self._expand_to_all_rows(values)
        if not self._labels:
            return pd.Series(values[0], self._index, copy=True)
        name = None if self._fit.spec.response.is_joint else self._fit.spec.response.names[0]
        return pd.DataFrame(values.T, self._index, pd.Index(self._labels, name=name, tupleize_cols=False), copy=True)

    @cached_property
    def _mean(self) -> Array:
        fit, null_vector = self._fit, self._fit.estimate.null_space_vector
        values = self._map_rows(lambda chunk: self._loss.compute_outputs(chunk, fit.compute_eta(chunk), self._which))
        if null_vector is not None and self._model_frame is not None and self._rows.size:
            is_inestimable = (np.abs(self._rows.map_concatenate(lambda chunk: chunk.X.matvec(null_vector))) > 1).any(
                axis=0
            )
            if count := int(is_inestimable.sum()):
                warn(
                    f"The prediction is NaN for {format_count(count, 'row')}: {format_inestimable_reason(fit)}",
                    RankWarning,
                )
            values[:, is_inestimable] = np.nan
        return values

    @cached_property
    def _errors(self) -> Array:
        fit, covariance = self._fit, self._fit.covariance

        def compute_errors(chunk: Chunk) -> Array:
            jacobian = self._loss.compute_output_jacobian(chunk, fit.compute_eta(chunk), self._which)
            left, variances = chunk.X.matvec(covariance.left_factor), 0.0
            for (
                grouping
            ) in fit.group_effects:  # each grouping's conditional error, and its change with the coefficients
                group, levels = fit.random_estimates.groups[grouping.name], grouping.read(chunk.columns, chunk.size)
                left[:, grouping.predictor] += levels.matvec(group.mode_root)
            for predictor in {grouping.predictor for grouping in fit.group_effects}:
                groupings = [grouping for grouping in fit.group_effects if grouping.predictor == predictor]
                variances += jacobian[predictor] ** 2 * fit.random_estimates.compute_conditional_variances(
                    groupings, chunk
                )
            right = left if covariance.right_factor is None else chunk.X.matvec(covariance.right_factor)
            projections = (np.einsum("rki,kci->rci", root, jacobian) for root in (left, right))
            return np.sqrt(variances + np.einsum("rci,rci->ci", *projections))

        return np.where(np.isnan(self._mean), np.nan, self._map_rows(compute_errors, 4 * len(fit.params)))

    @property
    def predicted_mean(self) -> Any:
        """Predicted values of the output that ``which`` selects."""
        return self._label(self._mean)

    @property
    def se_mean(self) -> Any:
        """Standard errors of `predicted_mean`."""
        return self._label(self._errors)

    def conf_int(self, alpha: float = 0.05, obs: bool = False) -> pd.DataFrame:
        """Return confidence intervals for the predictions."""
        if obs:
            raise LinferError("obs=True is not available for this model. Use predict_probabilities or simulate.")
        frame = self.summary_frame(alpha)[["mean_ci_lower", "mean_ci_upper"]]
        return frame if self._labels else frame.set_axis([0, 1], axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``."""
        link, critical_value = self._loss.get_output_link(self._which), compute_critical_value(alpha, self._fit.df_test)
        lower, upper = compute_output_bounds(link, self._mean, self._errors, critical_value)
        parts = {"mean": self._mean, "mean_se": self._errors, "mean_ci_lower": lower, "mean_ci_upper": upper}
        return pd.concat({name: self._label(values) for name, values in parts.items()}, axis=1)
