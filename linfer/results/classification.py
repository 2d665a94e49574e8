"""Results of the classification models: softmax regression and the perceptron."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..errors import check_choice
from ..inference.class_prediction import ClassPrediction
from ..inference.curves import BandOptions, compute_curves, compute_derivative
from ..inference.fit import Fit
from ..inference.prediction import is_link_scale
from ..report.canvas import escape_mathtext
from ..report.term_plots import plot_terms
from ..runtime import Array
from ..solvers.estimate import PerceptronDetails
from .core import CoreResults
from .lazy import map_by_partition
from .regression import LikelihoodResults


def _decode_classes(codes: Any, is_valid: Any, classes: list[Any]) -> pd.Categorical:
    """Convert class ``codes`` to labels, with a missing value where ``is_valid`` is false."""
    return pd.Categorical.from_codes(np.where(is_valid, codes, -1), pd.Index(classes, tupleize_cols=False))


class SoftmaxResults(LikelihoodResults):
    """Results of a softmax (multinomial logit) regression. Coefficients are log odds relative to the first class.

    In tests, intervals and the covariance matrix, a coefficient's name includes its class: ``"Gentoo:bill_length"``.
    """

    _prediction_class = ClassPrediction

    @property
    def classes(self) -> list[Any]:
        """Class labels, in order. The first is the reference class."""
        return list(self._fit.output_labels)

    @cached_property
    def _class_index(self) -> pd.Index:
        return pd.Index(self._fit.output_labels[1:], name=self._fit.spec.response.names[0], tupleize_cols=False)

    def _label_coefficients(self, values: Array) -> pd.DataFrame:
        frame = pd.DataFrame(
            values.reshape(len(self._class_index), -1).T, self._fit.spec.names, self._class_index, copy=True
        )
        return frame if isinstance(self._fit.reported_mask, slice) else frame[self._fit.reported_mask[: len(frame)]]

    @map_by_partition
    def predict_class(self, new: Any = None) -> pd.Series:
        """Return the most probable class for each row of ``new``, which defaults to the training data."""
        probabilities = self.predict(new)
        return pd.Series(
            _decode_classes(
                np.nan_to_num(probabilities).argmax(axis=1), probabilities.notna().all(axis=1), self.classes
            ),
            probabilities.index,
        )

    def _select_class(self, outcome: Any) -> Fit:
        """Return the fit of the log odds of ``outcome`` against the reference class."""
        labels = self._fit.output_labels[1:]
        check_choice("outcome", outcome, labels)
        return self._fit.select_predictor(labels.index(outcome))

    def predict_smooth(
        self, outcome: Any, term: str | None = None, at: Any = None, *, alpha: float = 0.05, simultaneous: bool = False
    ) -> pd.DataFrame:
        """Return a smooth of the log odds of the class ``outcome``; see `Results.predict_smooth`."""
        return compute_curves(self._select_class(outcome), term, at, BandOptions(alpha, simultaneous, False))

    def derivative(
        self, outcome: Any, term: str | None = None, at: Any = None, *, alpha: float = 0.05, simultaneous: bool = False
    ) -> pd.DataFrame:
        """Return the derivative of that smooth; see `Results.derivative`."""
        return compute_derivative(self._select_class(outcome), term, at, BandOptions(alpha, simultaneous, False))

    def plot_terms(
        self, outcome: Any, terms: Any = None, *, alpha: float = 0.05, simultaneous: bool = False, ax: Any = None
    ) -> Any:
        """Plot the terms of the log odds of the class ``outcome``; see `Results.plot_terms`."""
        self._fit.require_in_memory_data("This plot")
        fit = self._select_class(outcome)
        figure = plot_terms(fit, terms, "link", False, BandOptions(alpha, simultaneous, False), ax)
        figure.suptitle(escape_mathtext(f"{outcome} against {self.classes[0]}"))
        return figure

    def _compute_residuals(self, kind: str) -> pd.DataFrame:
        fit, classes = self._fit, np.arange(len(self._fit.output_labels))[:, None]
        return self._map_rows(lambda chunk: (chunk.y == classes) - fit.kind.compute_outputs(fit, chunk), self.classes)


class PerceptronResults(CoreResults):
    """Results of a perceptron. The separating hyperplane is not unique, so there are no standard errors or tests."""

    @property
    def n_updates(self) -> int:
        """Number of coefficient updates, one each time that a row was misclassified."""
        return self._fit.estimate.get_details(PerceptronDetails).update_count

    @property
    def mistakes(self) -> float:
        """Total weight of the misclassified rows. It is zero unless the results come from a `ConvergenceError`."""
        return self._fit.estimate.deviance

    @map_by_partition
    def predict(
        self, new: Any = None, which: str = "response", *, offset: Any = None, exposure: Any = None
    ) -> pd.Series:
        """Return each row's class or, with ``which="link"``, the margin ``X b``, which is positive for the event."""
        margins = super().predict(new, "link", offset=offset, exposure=exposure)
        if is_link_scale(which):
            return margins
        levels = self._fit.spec.response.levels
        if levels is None:
            return (margins > 0).astype(float).where(margins.notna())
        return pd.Series(_decode_classes(margins > 0, margins.notna(), levels), margins.index)

    def _compute_residuals(self, kind: str) -> pd.Series:
        return self._map_rows(lambda chunk: chunk.y - (self._fit.compute_eta(chunk) > 0))
