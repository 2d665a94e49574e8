"""Multinomial logistic (softmax) regression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..data.rows import Chunk, Dataset
from ..errors import LinferError, check_choice, format_list
from ..formula.arrays import ArrayInput
from ..formula.response import ResponseOptions
from ..inference.coefficients import PROFILE_STATISTICS
from ..inference.covariance.choice import HETEROSKEDASTICITY_ROBUST_TYPES
from ..inference.fit import Fit
from ..inference.goodness import get_null_deviance
from ..inference.model_kind import Description, ModelKind
from ..inference.predictors import LinearPredictor, stack_predictors
from ..io.schema import register_class
from ..linalg.stacked import StackedDesign
from ..objective.classification import Softmax
from ..objective.regularisers import Regulariser
from ..report.descriptions import describe_criteria, describe_deviance
from ..results.classification import SoftmaxResults
from ..results.factory import PenalisedSoftmaxResults
from ..results.penalised import PathResults
from ..runtime import Array, check_memory
from ..solvers.gradient import GRADIENT_METHODS, solve_gradient_descent
from ..solvers.problem import Solver
from ..solvers.softmax import find_excluded_classes, fit_firth_softmax, fit_softmax
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_descent_options, collect_row_options
from .fitting import finalize_results
from .preparation import ModelData

MAX_UNCHECKED_CLASSES = 20  # a response with more classes is checked for being continuous
MAX_MEMORY_CHECK_COLUMNS = 500  # cap on the columns counted, so that this check rejects many classes, not wide designs
MAX_CLASSES = 2**31  # effectively unlimited

register_class("Softmax", Softmax, "classes")


class MultinomialKind(ModelKind, name="multinomial"):
    """Models with one linear predictor per non-reference class. The saturated log-likelihood is zero."""

    has_likelihood = is_classifier = True
    saved_statistics: ClassVar = PROFILE_STATISTICS

    def select_solver(self, method: str) -> Solver:
        if method == "firth":
            return fit_firth_softmax
        return solve_gradient_descent if method in GRADIENT_METHODS else fit_softmax

    def list_predictors(self, fit: Fit) -> list[LinearPredictor]:
        labels = self.list_outputs(fit)[1:]
        return stack_predictors(labels, [fit.spec] * len(labels))

    def list_outputs(self, fit: Fit) -> list[Any]:
        return fit.spec.response.levels or []

    def compute_outputs(self, fit: Fit, chunk: Chunk) -> Array:
        """Return the probability of each class."""
        loss, separation = fit.estimate.loss, fit.estimate.separation
        assert isinstance(loss, Softmax)
        excluded_mask = None if separation is None else find_excluded_classes(chunk.X, loss, separation.directions)
        return loss.compute_probabilities(chunk.compute_eta(fit.estimate.coef), excluded_mask)

    def compute_output_jacobian(self, outputs: Array, index: int) -> Array:
        return outputs[index] * ((np.arange(1, len(outputs)) == index)[:, None] - outputs[1:])

    def check_response(self, fit: Fit, rows: Dataset) -> None:
        """Accept the response: reading it has already checked its labels."""

    def describe_separation(self, fit: Fit) -> tuple[str, str]:
        return "have probability zero for at least one class", "method='firth'"

    def compute_log_likelihood(self, fit: Fit) -> float:
        return -fit.estimate.deviance / 2

    def compute_null_deviance(self, fit: Fit) -> float:
        class_count = len(fit.output_labels)
        class_weights = fit.rows.map_reduce(lambda chunk: np.bincount(chunk.y.astype(int), chunk.weights, class_count))
        probabilities = (
            class_weights / class_weights.sum() if fit.has_intercept else np.full(class_count, 1 / class_count)
        )
        return float(-2 * class_weights @ np.log(probabilities))

    def compute_null_log_likelihood(self, fit: Fit) -> float:
        return float(-get_null_deviance(fit) / 2)

    def score_rows(self, fit: Fit, chunk: Chunk, eta: Array) -> tuple[Array, Array]:
        probabilities = fit.kind.compute_outputs(fit, chunk)
        observed_probabilities = probabilities[chunk.y.astype(int), np.arange(chunk.size)]
        return chunk.y - probabilities.argmax(axis=0), -2 * np.log(observed_probabilities)

    def create_results(self, fit: Fit) -> SoftmaxResults:
        return (SoftmaxResults if fit.penalty_info is None else PenalisedSoftmaxResults)(fit)

    def describe(self, fit: Fit) -> Description:
        classes = f"{format_list(fit.output_labels[1:], 12)} against {format_list(fit.output_labels[:1])}"
        title = "Firth's softmax regression" if fit.method == "firth" else "Softmax regression"
        return Description(title, [("Classes", classes)], [describe_deviance(fit), *describe_criteria(fit)])


class SoftmaxModel(Model):
    """A multinomial logistic model, with one coefficient vector for each class except the first (the reference)."""

    _kind = MultinomialKind()
    _constructor_name = "mnlogit"
    _response_options = ResponseOptions(max_levels=MAX_CLASSES)
    _supported_row_options = ("weights", "freq_weights")
    _supported_cov_types = ("nonrobust", *HETEROSKEDASTICITY_ROBUST_TYPES)
    _supports_smooths = "splines"

    def _validate_data(self, model_data: ModelData) -> ModelData:
        """Validate the classes, and return the data with one linear predictor per non-reference class."""
        classes, name = model_data.spec.response.levels or [], model_data.spec.response.names[0]
        if len(classes) < 2:
            raise LinferError(
                f"The response {name!r} has the single class {format_list(classes)} in the fitted rows. "
                "At least two classes are required."
            )
        if len(classes) > MAX_UNCHECKED_CLASSES and (
            2 * len(classes) > model_data.rows.nobs or any(isinstance(label, float) and label % 1 for label in classes)
        ):
            raise LinferError(
                f"The response {name!r} has {len(classes):,} distinct values, such as {format_list(classes, 3)}. For "
                "a continuous response use ols; otherwise merge the rare classes."
            )
        check_memory(
            4 * (len(classes) * min(len(model_data.spec.names), MAX_MEMORY_CHECK_COLUMNS)) ** 2,
            f"A model of {len(classes):,} classes",
            "Merge the rare classes.",
        )
        return replace(
            model_data, rows=model_data.rows.with_design(StackedDesign([model_data.rows.design] * (len(classes) - 1)))
        )

    def _check_no_smooths(self, option: str) -> None:
        if self._model_data.spec.smooths:
            raise LinferError(
                f"In mnlogit, {option} does not support smooths. Omit it, or use a basis such as bs(x, df=5)."
            )

    @property
    def _loss(self) -> Softmax:
        return Softmax(len(self._model_data.spec.response.levels or ()))

    @validate_keywords
    def fit(
        self,
        method: str | None = None,
        *,
        penalty: Any = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        start_params: Any = None,
        maxiter: int | None = None,
        tol: float | None = None,
        step: float | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> SoftmaxResults:
        """Maximise the likelihood of ``P(y = k) = exp(x b_k) / sum_j exp(x b_j)``, with ``b_0 = 0``.

        Parameters
        ----------
        method : {"newton", "firth", "gd", "sgd"}, default "newton"
            ``"firth"`` penalises by Jeffreys' prior, so that estimates are always finite. ``"gd"`` and ``"sgd"`` are
            gradient descent and stochastic gradient descent.
        penalty : Lasso, Ridge, ElasticNet, GroupLasso, MCP or SCAD, optional
            As in glmnet, the penalty is symmetric in the classes, so the fit does not depend on the reference class.
            `GroupLasso` removes a term from all classes together.
        cov_type : {"nonrobust", "HC0", "HC1", "cluster", "HAC", "bootstrap"}, default "nonrobust"
            Covariance estimator.
        start_params : frame or array of shape (p, classes - 1), optional
            Initial coefficients, in the shape of ``params``.
        cov_kwds, cluster, maxiter, tol, step, batch_size, seed : optional
            See the ``fit`` method of `glm`.

        Returns
        -------
        SoftmaxResults
        """
        method = "newton" if method is None else str(method).lower()
        check_choice("method", method, ("newton", "firth", "gd", "sgd"))
        if method != "newton" or penalty is not None:
            self._check_no_smooths("penalty=" if method == "newton" else f"method={method!r}")
        options = collect_descent_options(method, step=step, batch_size=batch_size, seed=seed)
        model_data, fit_options = self._validate_fit_options(
            self._loss,
            "irls" if method == "newton" else method,
            penalty,
            cov_type,
            cov_kwds,
            start_params,
            maxiter,
            tol,
            cluster,
        )
        # Dropping rows with missing cluster labels can remove a class.
        loss = Softmax(len(model_data.spec.response.levels or ()))
        return finalize_results(
            replace(fit_options, loss=loss, options=options).fit_responses(model_data, penalty, start_params)
        )

    def fit_path(self, penalty: Regulariser, alphas: Any = None) -> PathResults:
        """Fit the regularisation path of ``penalty`` over ``alphas``. See the ``fit_path`` method of `glm`."""
        self._check_no_smooths("fit_path")
        return self._fit_path(self._loss, "irls", penalty, alphas)


@validate_keywords
def mnlogit(
    formula: str,
    data: Any = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> SoftmaxModel:
    """Create a multinomial logistic (softmax) regression model. The response's first class is the reference.

    See `glm` for the parameters. ``weights`` multiply each row's log-likelihood. ``offset`` and ``exposure`` are not
    supported.

    Examples
    --------
    >>> mnlogit("island ~ body_mass", datasets.load("penguins")).fit().params
    """
    return SoftmaxModel(bind_formula(formula, data, options := collect_row_options(locals())), options)


@validate_keywords
def MNLogit(
    y: Any,
    X: Any,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> SoftmaxModel:
    """Create an `mnlogit` model from arrays. See `GLM` for the parameters."""
    return SoftmaxModel(ArrayInput(y, X), collect_row_options(locals()))
