"""Class probabilities of a softmax fit, with standard errors and intervals."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..data.rows import Chunk
from ..errors import LinferError, RankWarning, format_count, warn
from ..runtime import Array, ignore_float_errors
from .distributions import compute_critical_value
from .fit import Fit
from .prediction import Prediction, format_inestimable_reason


class ClassPrediction(Prediction):
    """Class probabilities or, on the link scale, log odds against the first class; see `summary_frame`."""

    def __init__(self, fit: Fit, new: Any, which: str, given: Mapping[str, Any], for_observations: bool = True) -> None:
        super().__init__(fit, new, which, given, for_observations)
        self._labels = pd.Index(
            fit.output_labels[self._is_link_scale :], name=fit.spec.response.names[0], tupleize_cols=False
        )

    def _build_class_frame(self, values: Array) -> pd.DataFrame:
        return pd.DataFrame(self._expand_to_all_rows(values).T, self._index, self._labels, copy=False)

    def _map_concatenate(self, function: Callable[[Chunk], Array], width: int = 0) -> Array:
        return self._rows.map_concatenate(function, width) if self._rows.size else np.empty((len(self._labels), 0))

    @cached_property
    def _mean(self) -> Array:
        """The probabilities (classes, rows) or log odds (classes - 1, rows); NaN where not estimable."""
        fit, null_vector = self._fit, self._fit.estimate.null_space_vector

        def predict_chunk(chunk: Chunk) -> Array:
            probabilities = fit.kind.compute_outputs(fit, chunk)
            if null_vector is not None and self._model_frame is not None:
                # A row is estimable only if the null vector shifts eta equally in all classes of nonzero probability.
                eta_shifts = np.where(
                    probabilities > 0, np.vstack([np.zeros(chunk.size), chunk.X.matvec(null_vector)]), np.nan
                )
                probabilities[:, np.fmax.reduce(eta_shifts) - np.fmin.reduce(eta_shifts) > 1] = np.nan
            if not self._is_link_scale:
                return probabilities
            return np.where(
                (probabilities[1:] > 0) & (probabilities[0] > 0) | (null_vector is None),
                chunk.compute_eta(fit.estimate.coef),
                np.log(probabilities[1:] / probabilities[0]),
            )

        predictions = self._map_concatenate(predict_chunk)
        if null_vector is not None and (inestimable_count := int(np.isnan(predictions).all(axis=0).sum())):
            warn(
                f"The prediction is NaN for {format_count(inestimable_count, 'row')}: {format_inestimable_reason(fit)}",
                RankWarning,
            )
        return predictions

    @cached_property
    def _standard_errors(self) -> Array:
        """The delta-method standard errors of `_mean`, with the same shape."""
        fit, predictor_count = self._fit, len(self._fit.output_labels) - 1
        covariance = fit.covariance
        factors = [covariance.left_factor] + ([] if covariance.right_factor is None else [covariance.right_factor])

        def compute_chunk_errors(chunk: Chunk) -> Array:
            X = chunk.design.predictors[0].build_matrix(chunk.columns, chunk.size)
            projections = [
                np.array([X.matvec(part) for part in np.split(factor, predictor_count)]) for factor in factors
            ]
            left, right = projections[0], projections[-1]
            eta_covariance = np.einsum("jri,kri->jki", left, right)  # (predictors, predictors, rows)
            if self._is_link_scale:
                return np.sqrt(np.einsum("jji->ji", eta_covariance))
            probabilities = fit.kind.compute_outputs(fit, chunk)
            jacobian = np.array(
                [fit.kind.compute_output_jacobian(probabilities, k) for k in range(predictor_count + 1)]
            )
            return np.sqrt(np.einsum("cji,jki,cki->ci", jacobian, eta_covariance, jacobian))

        return np.where(
            np.isfinite(self._mean), self._map_concatenate(compute_chunk_errors, factors[0].shape[1]), np.nan
        )

    @property
    def predicted_mean(self) -> pd.DataFrame:
        """The predictions, with one column per class."""
        return self._build_class_frame(self._mean.copy())

    @property
    def se_mean(self) -> pd.DataFrame:
        """The standard errors of the predictions, by the delta method."""
        return self._build_class_frame(self._standard_errors.copy())

    def conf_int(self, alpha: float = 0.05, obs: bool = False) -> pd.DataFrame:
        """Return the lower and upper bounds for each class. Those of a probability are mapped from its log odds."""
        if obs:
            raise LinferError(
                "obs=True is not available: a new observation is a class, so it has no interval. Use the probabilities."
            )
        return self.summary_frame(alpha)[["mean_ci_lower", "mean_ci_upper"]]

    @ignore_float_errors
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``, each with one column per class."""
        mean, half_width = self._mean, compute_critical_value(alpha, np.inf) * self._standard_errors
        if self._is_link_scale:
            low, high = mean - half_width, mean + half_width
        else:
            low, high = (
                special.expit(special.logit(mean) + sign * half_width / (mean * (1 - mean))) for sign in (-1, 1)
            )
        parts = {"mean": mean, "mean_se": self._standard_errors, "mean_ci_lower": low, "mean_ci_upper": high}
        return pd.concat({name: self._build_class_frame(values) for name, values in parts.items()}, axis=1)
