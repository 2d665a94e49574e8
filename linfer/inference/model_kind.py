"""The interface between shared code and each kind of model.

Each model module defines one subclass. Its instance is stateless, and is held by every `Fit` of that model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ..data.rows import Chunk, Dataset
from ..errors import LinferError, format_count
from ..linalg.gram import Covariance
from ..objective.families import Binomial, Family
from ..objective.losses import Loss
from ..objective.regularisers import PrincipalComponents, Regulariser
from ..runtime import Array
from ..solvers.gradient import GRADIENT_METHODS
from ..solvers.path import PenaltySpec, RegularisationPath
from ..solvers.problem import Problem, Solver, SolverState
from .covariance.equations import EstimatingEquations
from .predictors import LinearPredictor
from .response import check_response

if TYPE_CHECKING:
    from .fit import Fit

SummaryItems = list[tuple[str, str]]  # (label, text)
MODEL_KINDS: dict[str, ModelKind] = {}  # by the name that saved files hold
EXACT_FIT_RATIO = 1e-14  # of the null deviance; a smaller deviance is rounding error


class Description(NamedTuple):
    """A summary's title, the items above and below its tables, and any tables after those of the coefficients."""

    title: str
    header_items: SummaryItems
    footer_items: SummaryItems
    extra_tables: Sequence[Any] = ()


class ModelKind(ABC):
    """The solver, statistics, summary items and supported features of one kind of model.

    The defaults suit a loss without a likelihood. Subclass it with ``name=`` to register it for loading.

    Attributes
    ----------
    has_likelihood
        Whether the deviance is a likelihood ratio, as likelihood-ratio tests and posterior intervals require.
    has_response_distribution
        Whether the family describes the response, as prediction intervals and influence measures require.
    has_cluster_leverage
        Whether the fit is weighted least squares at convergence, as CR2 and the wild bootstrap require.
    is_classifier
        Whether predictions are scored by accuracy, and not by their residuals.
    is_nonlinear
        Whether the design is a Jacobian, and not a sum of terms.
    inference_alternative
        For a model that has no standard errors: the constructor to use instead.
    population_note
        What means, effects and plots assume about any random effects.
    saved_statistics
        Functions of a fit that need its rows, by the key under which a saved model holds their values.
    covariance_estimators
        Additional values of ``cov_type``, each with a function of the fit and the solver's state.
    """

    name: ClassVar[str]
    has_likelihood: ClassVar[bool] = False
    has_response_distribution: ClassVar[bool] = False
    has_cluster_leverage: ClassVar[bool] = False
    is_classifier: ClassVar[bool] = False
    is_nonlinear: ClassVar[bool] = False
    inference_alternative: ClassVar[str | None] = None
    population_note: ClassVar[str | None] = None
    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = {}
    covariance_estimators: ClassVar[Mapping[str, Callable[[Fit, SolverState], Any]]] = {}

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            MODEL_KINDS[name] = cls()

    # Fitting

    @abstractmethod
    def select_solver(self, method: str) -> Solver:
        """Return the function that minimises a problem's loss by ``method``."""

    def create_path(self, problem: Problem, penalty_spec: PenaltySpec) -> Any:
        """Return the solver of the penalised problem along a grid of ``alpha``."""
        self.check_regulariser(penalty_spec.regulariser)
        return RegularisationPath(problem, penalty_spec)

    def check_regulariser(self, regulariser: Regulariser, allow_discontinuous: bool = False) -> None:
        """Raise for a penalty, or a rule for ``alpha``, that needs the curvature of a family's likelihood."""
        if isinstance(regulariser, PrincipalComponents) or (
            regulariser.has_discontinuous_threshold and not allow_discontinuous
        ):
            raise LinferError(
                f"{type(regulariser).__name__} is not supported by this model. Use Lasso, Ridge, ElasticNet, "
                "GroupLasso, MCP or SCAD."
            )
        if regulariser.alpha in ("gcv", "evidence"):
            raise LinferError(f"alpha={regulariser.alpha!r} is for least squares and GLMs. Use 'cv'.")

    def compute_bic_deviances(self, deviances: Array, loss: Loss, nobs: float) -> Array:
        """Return ``-2`` times the log-likelihood, up to a constant, for the ``deviances`` along a path."""
        if not loss.family.has_scale:
            return deviances
        return nobs * np.log(np.maximum(deviances, EXACT_FIT_RATIO * deviances[0] + np.finfo(float).tiny) / nobs)

    # Statistics

    def list_predictors(self, fit: Fit) -> list[LinearPredictor]:
        """Return the linear predictors, in the order of their coefficients."""
        return [LinearPredictor(fit.spec)]

    def get_predictor_family(self, fit: Fit, index: int) -> Family:
        """Return the family whose link gives the meaning of the linear predictor at ``index``."""
        return fit.family

    def find_reported_columns(self, fit: Fit) -> Array:
        """Return a mask (p,) of the coefficients in ``params``, for a model with several formulas."""
        raise NotImplementedError

    def list_outputs(self, fit: Fit) -> list[Any]:
        """Return the labels of a prediction's columns, such as classes; none if a prediction is one number."""
        return []

    def compute_outputs(self, fit: Fit, chunk: Chunk) -> Array:
        """Return the predictions (outputs, rows) of a model that has `list_outputs`."""
        raise NotImplementedError

    def compute_output_jacobian(self, outputs: Array, index: int) -> Array:
        """Return the derivatives (predictors, rows) of ``outputs[index]`` in the linear predictors."""
        raise NotImplementedError

    def check_response(self, fit: Fit, rows: Dataset) -> None:
        """Raise if the response in ``rows`` has a value that the model cannot produce."""
        check_response(fit.family, rows, fit.spec.response.names[0])

    def compute_objective(self, fit: Fit) -> float:
        """Return the summed loss as the model's documentation defines it."""
        return fit.estimate.deviance

    def compute_log_likelihood(self, fit: Fit) -> float:
        """Return the log-likelihood, or NaN if there is none."""
        return np.nan

    def compute_null_deviance(self, fit: Fit) -> float:
        """Return the deviance of the intercept and offset alone, or NaN if it is not comparable."""
        return np.nan

    def compute_null_log_likelihood(self, fit: Fit) -> float:
        """Return the log-likelihood of the intercept and offset alone, or NaN if there is none."""
        return np.nan

    def compute_model_covariance(self, fit: Fit) -> Covariance:
        """Return the model-based covariance of the coefficients."""
        return fit.estimate.cov_unscaled.scale(fit.scale)

    def compute_contrast_df(self, fit: Fit, contrasts: Array | None) -> Any:
        """Return the degrees of freedom of the t test of each of ``contrasts`` (m, p), or of each coefficient if None.

        The result is one number if they are all equal.
        """
        moments = fit.cluster_moments
        return fit.df_test if moments is None else moments.compute_df(contrasts)

    def compute_joint_df(self, fit: Fit, build_contrasts: Callable[[], Array]) -> float:
        """Return the denominator degrees of freedom of the joint test of the contrasts (m, p)."""
        return fit.df_test

    def build_average_fit(self, fit: Fit, keeps_effects: bool = False) -> Fit:
        """Return the fit from which means and plots describe the population.

        With ``keeps_effects``, each row keeps its own fixed effects, as an average over the rows needs.
        """
        return fit.select_groupings()

    def count_parameters(self, fit: Fit) -> float | None:
        """Return the parameter count of AIC, or None for the coefficients and the family's parameters."""
        return None

    def build_refit_problem(self, fit: Fit, problem: Problem) -> Problem:
        """Return ``problem`` as a refit solves it: by default at the shape and smoothing parameters of ``fit``."""
        return problem.with_fixed_hyperparameters(fit.estimate)

    def build_estimating_equations(self, fit: Fit, state: SolverState) -> EstimatingEquations:
        """Return the equations from which sandwich covariances are computed."""
        return EstimatingEquations(fit, state)

    def score_rows(self, fit: Fit, chunk: Chunk, eta: Array) -> tuple[Array, Array]:
        """Return each row's prediction error and unit loss, both (rows,), at the linear predictor ``eta``."""
        errors = chunk.y - fit.family.link.inverse(eta)
        return errors, np.where(errors == 0, 0, fit.estimate.loss.compute_derivatives(chunk, eta, None).value)

    def label_held_out_loss(self, fit: Fit, deviance: float) -> dict[str, float]:
        """Return a held-out ``deviance`` under the name and in the units that ``evaluate`` reports, if any."""
        return {"deviance": deviance} if self.has_likelihood else {"objective": deviance / 2}

    def compute_row_weights(self, fit: Fit) -> Array | None:
        """Return the weights (n,) that the loss gave the rows, if it reweights them."""
        return None

    # Output

    @abstractmethod
    def create_results(self, fit: Fit) -> Any:
        """Return the public results object of ``fit``."""

    @abstractmethod
    def describe(self, fit: Fit) -> Description:
        """Return the summary's title and items."""

    def list_measures(self, fit: Fit) -> dict[str, float]:
        """Return the measures of fit that a table of several models shows, besides any information criteria."""
        if self.has_likelihood:
            return {"Deviance": fit.estimate.deviance}
        return {"Objective": self.compute_objective(fit)}

    def describe_separation(self, fit: Fit) -> tuple[str, str]:
        """Return what separation implies for a row, and the remedy, for the warning."""
        is_binomial = isinstance(fit.family, Binomial)
        return "can be fitted perfectly", "method='firth'" if is_binomial else "a penalty (for a logit, method='firth')"

    def describe_limit(self, fit: Fit) -> list[str] | None:
        """Return the warnings about infinite coefficients, or None for the one that `describe_separation` completes."""
        return None

    def list_warnings(self, fit: Fit) -> list[str]:
        """Return the kind-specific warnings about ``fit``. The summary repeats them."""
        return []

    def list_notes(self, fit: Fit) -> list[str]:
        """Return the kind-specific notes for the summary."""
        return []

    def explain_nonconvergence(self, fit: Fit) -> str:
        """Return the message of the `ConvergenceError` for ``fit``."""
        is_descent = fit.method in GRADIENT_METHODS
        remedy = (
            "leave out step= or method=" if is_descent else "look for outliers and a link or loss that suits the data"
        )
        return format_iteration_limit(fit, remedy)


def format_iteration_limit(fit: Fit, remedy: str) -> str:
    """Return the message for a fit that ran out of iterations; ``remedy`` is the alternative to raising the limit."""
    iterations = format_count(len(fit.estimate.history), "iteration")
    return (
        f"The fit did not converge in {iterations}. Raise maxiter, or {remedy}. "
        "The error's .results holds the last iterate."
    )
