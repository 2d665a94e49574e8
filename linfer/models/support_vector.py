"""Linear support vector regression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ..errors import check_choice, check_number, format_count
from ..formula.arrays import ArrayInput
from ..inference.covariance.quantile import get_piecewise_loss
from ..inference.fit import Fit
from ..inference.model_kind import Description, ModelKind
from ..inference.support_vectors import count_support_vectors
from ..objective.piecewise import PiecewiseLinear, PiecewiseLinearLoss
from ..report.tables import format_number
from ..results.losses import SupportVectorResults
from ..solvers.irls import Control
from ..solvers.piecewise import solve_piecewise_linear
from ..solvers.problem import Solver
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_row_options
from .fitting import finalize_results
from .preparation import Source


class SupportVectorKind(ModelKind, name="support_vector"):
    """The epsilon-insensitive loss with a ridge penalty of ``1 / C``, stored as the only smoothing parameter."""

    inference_alternative = "quantreg"
    saved_statistics: ClassVar = {"support_count": count_support_vectors}

    def select_solver(self, method: str) -> Solver:
        return solve_piecewise_linear

    def compute_objective(self, fit: Fit) -> float:
        return fit.estimate.criterion * _get_loss_weight(fit) / 2

    def create_results(self, fit: Fit) -> SupportVectorResults:
        return SupportVectorResults(fit)

    def describe(self, fit: Fit) -> Description:
        header_items = [("Loss", f"epsilon = {get_piecewise_loss(fit).epsilon:g}, C = {_get_loss_weight(fit):g}")]
        footer_items = [
            ("Objective", format_number(self.compute_objective(fit), 6)),
            ("Support", format_count(fit.get_statistic("support_count"), "row")),
        ]
        return Description("Support vector regression", header_items, footer_items)


def _get_loss_weight(fit: Fit) -> float:
    """Return ``C``, the reciprocal of the ridge strength."""
    return float(1 / fit.estimate.sp[0])


class SupportVectorModel(Model):
    """A linear model with the epsilon-insensitive loss and a ridge penalty."""

    _kind = SupportVectorKind()
    _constructor_name = "svr"
    _supported_cov_types = ("nonrobust",)
    _supports_smooths = "none"
    _supports_penalties = False
    _default_control = Control(maxiter=200, tol=1e-13)

    def __init__(self, source: Source, epsilon: float, C: float, options: Mapping[str, Any]) -> None:
        check_number("C", C, 0)
        if epsilon != 0:
            check_number("epsilon", epsilon, 0)
        cost = PiecewiseLinear([-epsilon, epsilon], [-1, 0, 1]) if epsilon else PiecewiseLinear([0], [-1, 1])
        self._loss, self._ridge = PiecewiseLinearLoss(cost, epsilon=float(epsilon)), 1 / C
        super().__init__(source, options)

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
    ) -> SupportVectorResults:
        """Minimise ``|b|² / 2 + C sum(weight * max(|r| - epsilon, 0))``, where ``r`` is the residual.

        Parameters
        ----------
        method : {"interior"}, optional
            The interior-point method, which is the only one available.
        penalty, cov_type, cov_kwds : None
            Not supported.
        start_params : optional
            See the ``fit`` method of `glm`.
        maxiter : int, default 200
            Maximum number of iterations.
        tol : float, default 1e-13
            Convergence tolerance.

        Returns
        -------
        SupportVectorResults
        """
        check_choice("method", method, (None, "interior"))
        model_data, fit_options = self._validate_fit_options(
            self._loss, "interior", penalty, cov_type, cov_kwds, start_params, maxiter, tol
        )
        return finalize_results(replace(fit_options, ridge=self._ridge).fit_responses(model_data, None, start_params))


@validate_keywords
def svr(
    formula: str,
    data: Any = None,
    *,
    epsilon: float = 0.1,
    C: float = 1.0,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> SupportVectorModel:
    """Create a linear support vector regression model, equivalent to scikit-learn's ``SVR(kernel="linear")``.

    Parameters
    ----------
    epsilon : float, default 0.1
        Residuals of at most this absolute value have zero loss.
    C : float, default 1.0
        Weight of the loss relative to the ridge penalty. Columns are not standardised, and the intercept is not
        penalised.

    See `glm` for the other parameters. ``exposure`` is not supported.
    """
    return SupportVectorModel(
        bind_formula(formula, data, options := collect_row_options(locals())), epsilon, C, options
    )


@validate_keywords
def SVR(
    y: Any,
    X: Any,
    *,
    epsilon: float = 0.1,
    C: float = 1.0,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> SupportVectorModel:
    """Create an `svr` model from arrays. See `svr` for ``epsilon`` and ``C``, and `GLM` for the other parameters."""
    return SupportVectorModel(ArrayInput(y, X), epsilon, C, collect_row_options(locals()))
