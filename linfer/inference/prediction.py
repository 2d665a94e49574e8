"""Predictions, standard errors and intervals for new data or the training data."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.model_frame import ModelFrame
from ..data.rows import WEIGHTS, Chunk, Dataset
from ..errors import LinferError, LinferWarning, RankWarning, check_choice, format_count, format_list, warn
from ..runtime import Array
from .distributions import compute_critical_value
from .fit import Fit
from .prediction_intervals import compute_observation_bounds
from .requirements import require_valid_inference

MEAN_BOUND_TOLERANCE = 1e-9  # rounding error allowed beyond the bounds of the family's mean


def is_link_scale(which: str) -> bool:
    """Validate ``which`` and return whether it selects the link scale."""
    check_choice("which", which, ("response", "link", "mean", "linear"))
    return which in ("link", "linear")


def compute_linear_predictor(fit: Fit, rows: Dataset) -> Array:
    """Return ``eta`` (n,) for ``rows``. Rows that are not estimable are NaN and trigger a `RankWarning`."""
    null_space_vector = fit.estimate.null_space_vector
    if null_space_vector is None:
        return rows.map_concatenate(fit.compute_eta)

    def compute_estimable_eta(chunk: Chunk) -> Array:
        eta = fit.compute_eta(chunk)
        return np.where(np.isfinite(eta) & (np.abs(chunk.X.matvec(null_space_vector)) > 1), np.nan, eta)

    eta = rows.map_concatenate(compute_estimable_eta)
    if inestimable_count := int(np.isnan(eta).sum()):
        warn(
            f"The prediction is NaN for {format_count(inestimable_count, 'row')}: {format_inestimable_reason(fit)}",
            RankWarning,
        )
    return eta


def format_inestimable_reason(fit: Fit) -> str:
    """Return the warning text that lists the aliased or infinite coefficients."""
    names = format_list(np.array(fit.names)[~fit.finite_mask].tolist())
    return f"it is not estimable, as it depends on {names}, which the training data cannot determine."


class Prediction:
    """Predictions with standard errors and intervals. `summary_frame` returns them in one table."""

    def __init__(
        self, fit: Fit, new: Any, which: str, row_options: Mapping[str, Any], for_observations: bool = True
    ) -> None:
        self._fit, self._is_link_scale, self._copy_predictions = fit, is_link_scale(which), for_observations
        if fit.penalty_info is not None and not fit.penalty_info.supports_prediction:
            fit.require_in_memory_data("Prediction")
        if for_observations:
            require_valid_inference(fit, "Standard errors and intervals of predictions", "posterior")
        if new is None:
            if passed_options := [option for option, value in row_options.items() if value is not None]:
                raise LinferError(f"{passed_options[0]}= applies only to new data. Pass new= as well.")
            data = fit.require_in_memory_data("Predicting without new data")
            self._model_frame: ModelFrame | None = None
            self._rows, self._index = data.problem.rows, data.model_frame.index
        else:
            self._model_frame, self._rows = fit.spec.read_new_data(
                new, row_options, optional=["weights"] * for_observations
            )
            self._rows, self._index = fit.expand_predictors(self._rows), self._model_frame.labels

    def _expand_to_all_rows(self, values: Array) -> Array:
        """Expand ``values`` from the complete rows to all the rows of the new data."""
        return values if self._model_frame is None else self._model_frame.expand_to_all_rows(values)

    @cached_property
    def _eta(self) -> Array:
        if not self._rows.size:
            return np.empty(0)
        return (
            self._rows.map_concatenate(self._fit.compute_eta)
            if self._model_frame is None
            else compute_linear_predictor(self._fit, self._rows)
        )

    @cached_property
    def _mean(self) -> Array:
        family = self._fit.family
        with np.errstate(all="ignore"):
            mu = family.link.inverse(self._eta)
        if self._model_frame is not None and not self._fit.estimate.loss.has_unbounded_domain:
            is_valid = (mu >= family.bounds[0] - MEAN_BOUND_TOLERANCE) & (mu <= family.bounds[1] + MEAN_BOUND_TOLERANCE)
            if invalid_count := int((~is_valid & ~np.isnan(self._eta)).sum()):
                warn(
                    f"The prediction for {format_count(invalid_count, 'row')} is not a valid mean for "
                    f"{family!r}: the link function does not support extrapolation this far beyond the training data.",
                    LinferWarning,
                )
        return mu

    @cached_property
    def _eta_se(self) -> Array:
        if not self._rows.size:
            return np.empty(0)
        variances = self._compute_variances()
        return np.sqrt(np.where(np.isfinite(self._eta) & (variances >= 0), variances, np.nan))

    def _compute_variances(self) -> Array:
        """Return the variance (rows,) of the linear predictor."""
        covariance = self._fit.covariance
        return self._rows.map_concatenate(
            lambda chunk: chunk.X.compute_variances(covariance), self._rows.design.get_variance_width(covariance)
        )

    def _get_mean_df(self) -> Any:
        """Return the degrees of freedom of the intervals for the mean: a number, or an array (rows,)."""
        return self._fit.df_test

    def _get_observation_uncertainty(self, alpha: float) -> tuple[Array, float]:
        """Return the standard deviation (rows,) of a new observation's linear predictor, and its degrees of freedom."""
        return self._eta_se, self._fit.df_test

    @property
    def predicted_mean(self) -> pd.Series:
        """Predicted values, on the scale selected by ``which``."""
        return pd.Series(
            self._expand_to_all_rows(self._eta if self._is_link_scale else self._mean),
            self._index,
            copy=self._copy_predictions,
        )

    @property
    def se_mean(self) -> pd.Series:
        """Standard errors of `predicted_mean`. On the response scale they use the delta method."""
        with np.errstate(all="ignore"):
            slope = 1.0 if self._is_link_scale else np.abs(self._fit.family.link.slope(self._eta, self._mean))
            return pd.Series(self._expand_to_all_rows(self._eta_se * slope), self._index, copy=False)

    def conf_int(self, alpha: float = 0.05, obs: bool = False) -> pd.DataFrame:
        """Return confidence or prediction intervals, with the bounds in columns 0 and 1.

        Parameters
        ----------
        alpha : float
            The intervals have level ``1 - alpha``.
        obs : bool
            If False, return confidence intervals for the mean, transformed from the link scale. If True, return
            prediction intervals for a new observation.
        """
        if obs and not self._has_distribution:
            raise LinferError(
                "obs=True requires a response distribution, and this loss assumes no distribution. "
                "Fit two quantiles to obtain a prediction interval."
            )
        with np.errstate(all="ignore"):
            bounds = self._compute_observation_bounds(alpha) if obs else self._compute_mean_bounds(alpha)
        return pd.DataFrame(self._expand_to_all_rows(np.array(bounds)).T, self._index, copy=False)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the predictions with their standard errors and intervals at level ``1 - alpha``.

        Returns
        -------
        DataFrame
            One row per input row, with columns ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``. Models
            with a response distribution add the prediction interval, ``obs_ci_lower`` and ``obs_ci_upper``.
        """
        names = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper", "obs_ci_lower", "obs_ci_upper"]
        with np.errstate(all="ignore"):
            mean_bounds = self._compute_mean_bounds(alpha)
            observation_bounds = self._compute_observation_bounds(alpha) if self._has_distribution else ()
            bounds = self._expand_to_all_rows(np.array([*mean_bounds, *observation_bounds]))
        columns = [self.predicted_mean.to_numpy(copy=True), self.se_mean.to_numpy(copy=True), *bounds]
        return pd.DataFrame(dict(zip(names, columns, strict=False)), self._index, copy=False)

    @property
    def _has_distribution(self) -> bool:
        return self._fit.kind.has_response_distribution

    def _compute_mean_bounds(self, alpha: float) -> tuple[Array, Array]:
        """Return the lower and upper confidence bounds for the mean."""
        eta, half_width = self._eta, compute_critical_value(alpha, self._get_mean_df()) * self._eta_se
        if self._is_link_scale:
            return eta - half_width, eta + half_width
        link = self._fit.family.link
        bounds = [
            link.inverse(link.clip_to_monotone_range(bound, eta)) for bound in (eta - half_width, eta + half_width)
        ]
        return np.minimum(*bounds), np.maximum(*bounds)

    def _compute_observation_bounds(self, alpha: float) -> tuple[Array, Array]:
        """Return the lower and upper prediction bounds for a new observation."""
        fit, rows = self._fit, self._rows
        weight = rows.map_concatenate(lambda chunk: chunk.precision) if WEIGHTS in rows.columns and rows.size else 1.0  # type: ignore[arg-type, return-value]
        eta_sd, df = self._get_observation_uncertainty(alpha)
        bounds = compute_observation_bounds(fit.family, self._eta, eta_sd, weight, fit.scale, alpha, df)
        if not self._is_link_scale:
            return bounds
        link_bounds = [fit.family.link(bound) for bound in bounds]
        return np.minimum(*link_bounds), np.maximum(*link_bounds)

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def _repr_html_(self) -> str:
        return self.summary_frame()._repr_html_()
