"""scikit-learn estimators that wrap formula models, for pipelines, cross-validation and grid search."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from .data.frames import is_partitioned
from .data.text import quote_name
from .errors import LinferError, check_choice, make_missing_extra_error
from .models import glm, multinomial, nonlinear, perceptron, quantile, robust, support_vector

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise make_missing_extra_error("linfer.sklearn", "scikit-learn", "sklearn") from error


class _FormulaEstimator(BaseEstimator):
    _model_functions: tuple[Any, ...]
    _column_labels: pd.Index

    def __init__(
        self,
        formula: str = ".",
        model: str | None = None,
        *,
        family: Any = None,
        loss: Any = None,
        q: float | None = None,
        penalty: Any = None,
        method: str | None = None,
        options: Mapping[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula, self.model, self.family, self.loss, self.q = formula, model, family, loss, q
        self.penalty, self.method, self.options, self.variables = penalty, method, options, variables

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = tags.estimator_type == "regressor"  # a row with a missing value has no class
        return tags

    def _read_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return ``X`` as a frame. A frame is read by name; an array's columns are ``x0``, ``x1``, ..."""
        if is_partitioned(X):
            raise LinferError("scikit-learn requires X in memory. For a Dask frame call the linfer model directly.")
        if hasattr(X, "columns"):
            frame = X if isinstance(X, pd.DataFrame) else X.to_pandas()
            if reset:
                validate_data(self, frame, skip_check_array=True)
        else:
            finite_policy = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
            X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=None, ensure_all_finite=finite_policy)
            if X.dtype == object and not all(map(pd.api.types.is_scalar, X.flat)):
                raise TypeError("Each value of the X argument must be a string or a number.")
            frame = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X).add_prefix("x").infer_objects()
            frame = frame if reset else frame.set_axis(self._column_labels, axis=1)
        if reset:
            self._column_labels = frame.columns
        return frame

    def _fit_model(self, frame: pd.DataFrame, y: Any, weights: Any, default_model: str) -> None:
        """Build the formula model of ``y`` on ``frame``, fit it, and store the results in ``results_``."""
        model_name = self.model or default_model
        models = {model.__name__: model for model in self._model_functions}
        check_choice("model", model_name, models)
        left_side, _, right_side = self.formula.rpartition("~")
        if not re.fullmatch(r"\s*(\w*|`.*`)\s*", left_side):
            raise LinferError(
                f"The formula's left side {left_side.strip()!r} cannot transform y, which is used unchanged. Use "
                "TransformedTargetRegressor."
            )
        response = left_side.strip().strip("`") or "target"
        if not left_side.strip() and response in frame:
            raise LinferError("X has a column 'target'. Give y another name in the formula, as in 'y ~ .'.")
        model_options = {
            "family": self.family,
            "loss": None if model_name == "quantreg" else self.loss,
            "weights": None if weights is None else np.asarray(weights),
        }
        fit_options = {
            "q": self.q,
            "loss": self.loss if model_name == "quantreg" else None,
            "penalty": self.penalty,
            "method": self.method,
        }
        model_options, fit_options = (
            {key: value for key, value in options.items() if value is not None}
            for options in (model_options, fit_options)
        )
        call_arguments = [
            models[model_name],
            f"{quote_name(response)} ~ {right_side}",
            frame.assign(**{response: y}),
            {**(self.options or {}), **model_options},
        ]
        # A formula resolves names in its caller's scope. eval makes that scope `variables`, not scikit-learn's.
        model = eval("_[0](_[1], _[2], **_[3])", {**(self.variables or {}), "_": call_arguments})
        self.results_ = model.fit(**fit_options)

    def _predict_rows(self, X: Any, which: str = "response") -> Any:
        check_is_fitted(self, "results_")
        return self.results_.predict(self._read_features(X, reset=False), which)


def _read_target(y: Any, row_count: int) -> Any:
    """Return ``y`` as a 1-D array, after checking that it has ``row_count`` values."""
    y = column_or_1d(y, warn=True)
    if len(y) != row_count:
        raise LinferError(f"y has {len(y)} values for {row_count} rows.")
    return y


class FormulaRegressor(RegressorMixin, _FormulaEstimator):
    """A formula model of a numeric response. After ``fit``, ``results_`` holds linfer's results.

    Parameters
    ----------
    formula : str
        The right side, such as ``"age + s(dist)"``, in the columns of ``X``; ``"."`` selects all columns.
    model : {"glm", "ols", "poisson", "quantreg", "rlm", "svr", "nls"}, default "glm"
    family, loss, q, penalty, method : optional
        Passed to the model or to its ``fit``.
    options : dict, optional
        The model's other options, such as ``exposure``, ``start`` or ``C``.
    variables : dict, optional
        User-defined functions and constants that the formula references.
    """

    _model_functions = (glm.glm, glm.ols, glm.poisson, quantile.quantreg, robust.rlm, support_vector.svr, nonlinear.nls)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. ``sample_weight`` becomes its ``weights``."""
        frame = self._read_features(X, reset=True)
        self._fit_model(frame, _read_target(y, len(frame)), sample_weight, "glm")
        return self

    def predict(self, X: Any) -> Any:
        """Predict on the response scale. A row with a missing value gives NaN."""
        return self._predict_rows(X).to_numpy(copy=True)


class FormulaClassifier(ClassifierMixin, _FormulaEstimator):
    """A formula model of a categorical response. The parameters are those of `FormulaRegressor`.

    ``model`` is ``"logit"``, ``"probit"``, ``"glm"``, ``"mnlogit"`` or ``"perceptron"``; by default the logit for two
    classes and softmax for more.
    """

    _model_functions = (glm.logit, glm.probit, glm.glm, multinomial.mnlogit, perceptron.perceptron)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. ``sample_weight`` becomes its ``weights``."""
        frame = self._read_features(X, reset=True)
        y = _read_target(y, len(frame))
        if pd.isna(y).any():
            raise LinferError("y has missing values, which are not a valid class. Drop those rows.")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight)
        if weights.shape == y.shape and len(set(codes[weights != 0])) == 1:
            raise LinferError("y has only one class in the rows of positive weight. A classifier needs at least two.")
        if self.model == "glm" and self.family is None:
            raise LinferError("model='glm' needs a family here, such as Binomial('cloglog').")
        default_model = "mnlogit" if len(self.classes_) > 2 else "glm" if self.family else "logit"
        self._fit_model(frame, pd.Categorical.from_codes(codes, self._class_labels), sample_weight, default_model)
        return self

    @property
    def _class_labels(self) -> list[str]:
        return [str(label) for label in self.classes_]

    def decision_function(self, X: Any) -> Any:
        """Return decision scores that are consistent with `predict`.

        For two classes, the score is the linear predictor minus its value at probability 0.5. For more classes, the
        scores are the log probabilities.
        """
        check_is_fitted(self, "results_")
        if len(self.classes_) == 2:
            threshold = self.results_.family.link(np.array(0.5)) if hasattr(self.results_, "family") else 0.0
            return self._predict_rows(X, "link").to_numpy().ravel() - threshold
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict_proba(self, X: Any) -> Any:
        """Return class probabilities in the order of ``classes_``. A class with no fitted rows gets 0."""
        if self.model == "perceptron":
            raise LinferError("The perceptron gives no probabilities. Use decision_function, or the logit.")
        probabilities = self._predict_rows(X)
        if probabilities.ndim == 1:
            return np.column_stack([1 - probabilities, probabilities])
        return probabilities.reindex(columns=self._class_labels, fill_value=0.0).to_numpy(copy=True)

    def predict(self, X: Any) -> Any:
        """Predict the most probable class."""
        scores = np.outer(self.decision_function(X), [-1, 1]) if self.model == "perceptron" else self.predict_proba(X)
        if np.isnan(scores).any():
            raise LinferError(
                "Some rows of X have missing values, so no class can be predicted. Impute or drop them first."
            )
        return self.classes_[scores.argmax(axis=1)]
