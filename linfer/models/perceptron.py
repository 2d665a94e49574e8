"""Rosenblatt's perceptron."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.rows import Chunk
from ..errors import LinferError, check_choice, format_count
from ..formula.arrays import ArrayInput
from ..formula.response import ResponseOptions
from ..inference.fit import Fit
from ..inference.model_kind import Description, ModelKind
from ..io.schema import register_class
from ..objective.classification import PerceptronLoss
from ..results.classification import PerceptronResults
from ..runtime import Array
from ..solvers.estimate import PerceptronDetails
from ..solvers.irls import Control
from ..solvers.perceptron import train_perceptron
from ..solvers.problem import Solver
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_descent_options, collect_row_options
from .fitting import finalize_results
from .preparation import ModelData

register_class("Mistakes", PerceptronLoss)


class PerceptronKind(ModelKind, name="perceptron"):
    """A separating hyperplane. The deviance is the summed weight of the misclassified rows."""

    is_classifier, inference_alternative = True, "logit"

    def select_solver(self, method: str) -> Solver:
        return train_perceptron

    def score_rows(self, fit: Fit, chunk: Chunk, eta: Array) -> tuple[Array, Array]:
        errors = chunk.y - (eta > 0)
        return errors, np.abs(errors)

    def label_held_out_loss(self, fit: Fit, deviance: float) -> dict[str, float]:
        return {}

    def create_results(self, fit: Fit) -> PerceptronResults:
        return PerceptronResults(fit)

    def describe(self, fit: Fit) -> Description:
        estimate = fit.estimate
        update_count = estimate.get_details(PerceptronDetails).update_count
        updates = f"{update_count:,} in {format_count(len(estimate.history), 'sweep')}"
        return Description("Perceptron", [], [("Updates", updates), ("Mistakes", f"{estimate.deviance:,.10g}")])

    def explain_nonconvergence(self, fit: Fit) -> str:
        estimate = fit.estimate
        cause = (
            f"No separating hyperplane was found in {format_count(len(estimate.history), 'epoch')}. Raise maxiter"
            if estimate.get_details(PerceptronDetails).may_be_separable
            else "The classes are not linearly separable"
        )
        return (
            f"{cause}; for overlapping classes use logit. "
            f"The error's .results holds the best coefficients found, with {estimate.deviance:,.10g} misclassified."
        )


class PerceptronModel(Model):
    """A linear classifier for two classes, trained by the perceptron rule."""

    _kind = PerceptronKind()
    _constructor_name = "perceptron"
    _response_options = ResponseOptions(max_levels=2, allow_pairs=True)
    _supported_cov_types = ("nonrobust",)
    _supports_smooths = "none"
    _supports_penalties = _supports_partitions = False
    _default_control = Control(5000)

    def _validate_data(self, model_data: ModelData) -> ModelData:
        rows, response = model_data.rows, model_data.spec.response
        if response.is_paired or rows.map_reduce(lambda chunk: np.count_nonzero(chunk.y * (1 - chunk.y))):
            raise LinferError(
                f"The perceptron requires two classes, but {response.names[0]!r} has values other than 0 and 1. For "
                f"other class labels use C({response.names[0]})."
            )
        if len(set(rows.compute_range(lambda chunk: chunk.y))) < 2:
            raise LinferError(
                f"The response {response.names[0]!r} has a single class in the fitted rows. Two classes are required."
            )
        return model_data

    @validate_keywords
    def fit(
        self,
        method: str | None = None,
        *,
        penalty: Any = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        start_params: Any = None,
        maxiter: int | None = None,
        tol: float | None = None,
        seed: int | None = None,
    ) -> PerceptronResults:
        """Add each misclassified row to the coefficients, or subtract it, until no row is misclassified.

        Parameters
        ----------
        method : {"sgd"}, optional
            The only available method.
        penalty, cov_type, cov_kwds, tol : None
            Not supported.
        start_params : sequence, dict or Series, optional
            Initial coefficients.
        maxiter : int, default 5000
            Maximum number of epochs (passes over the rows).
        seed : int, default 0
            Random seed of the row order.

        Returns
        -------
        PerceptronResults

        Raises
        ------
        ConvergenceError
            If the classes are not linearly separable, or no separating hyperplane was found. The exception's
            ``results`` attribute holds the best coefficients found.
        """
        check_choice("method", method, (None, "sgd"))
        if tol is not None:
            raise LinferError("The perceptron does not support tol=: it stops when no row is misclassified.")
        model_data, fit_options = self._validate_fit_options(
            PerceptronLoss(), "perceptron", penalty, cov_type, cov_kwds, start_params, maxiter, tol
        )
        return finalize_results(
            replace(fit_options, options=collect_descent_options("sgd", seed=seed)).fit_responses(
                model_data, None, start_params
            )
        )


@validate_keywords
def perceptron(
    formula: str,
    data: Any = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> PerceptronModel:
    """Create a perceptron model (Rosenblatt), which finds a hyperplane that separates two classes if one exists.

    See `glm` for the parameters. ``exposure`` is not supported.
    """
    return PerceptronModel(bind_formula(formula, data, options := collect_row_options(locals())), options)


@validate_keywords
def Perceptron(
    y: Any,
    X: Any,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> PerceptronModel:
    """Create a `perceptron` model from arrays. See `GLM` for the parameters."""
    return PerceptronModel(ArrayInput(y, X), collect_row_options(locals()))
