"""Quantile regression, and regression under any other convex piecewise-linear cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..errors import LinferError, check_choice, check_number
from ..formula.arrays import ArrayInput
from ..inference.covariance.choice import HETEROSKEDASTICITY_ROBUST_TYPES
from ..inference.covariance.equations import EstimatingEquations
from ..inference.covariance.quantile import (
    QuantileEquations,
    compute_density_covariance,
    compute_iid_covariance,
    compute_kernel_covariance,
    get_piecewise_loss,
)
from ..inference.fit import Fit
from ..inference.goodness import compute_rsquared, fit_null_model, get_null_deviance
from ..inference.model_kind import Description, ModelKind
from ..objective.losses import Loss
from ..objective.piecewise import PiecewiseLinear, PiecewiseLinearLoss
from ..objective.regularisers import Regulariser
from ..report.tables import format_number
from ..results.factory import PenalisedQuantileResults
from ..results.losses import QuantileResults
from ..results.penalised import PathResults
from ..runtime import Array
from ..solvers.irls import Control
from ..solvers.path import PenaltySpec
from ..solvers.piecewise import solve_piecewise_linear
from ..solvers.piecewise_path import PiecewisePath
from ..solvers.problem import Problem, Solver, SolverState
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_row_options
from .fitting import finalize_results

MIN_TAIL_ROWS = 5  # beyond the quantile, for reliable standard errors


class QuantileKind(ModelKind, name="quantile"):
    """Models with a piecewise-linear cost. The loss is twice the cost."""

    covariance_estimators: ClassVar = {
        "density": compute_density_covariance,
        "kernel": compute_kernel_covariance,
        "iid": compute_iid_covariance,
    }

    def select_solver(self, method: str) -> Solver:
        return solve_piecewise_linear

    def create_path(self, problem: Problem, penalty_spec: PenaltySpec) -> PiecewisePath:
        self.check_regulariser(penalty_spec.regulariser)
        return PiecewisePath(problem, penalty_spec)

    def compute_bic_deviances(self, deviances: Array, loss: Loss, nobs: float) -> Array:
        return 2 * super().compute_bic_deviances(deviances, loss, nobs)  # the asymmetric Laplace likelihood

    def compute_objective(self, fit: Fit) -> float:
        return fit.estimate.deviance / 2

    def compute_null_deviance(self, fit: Fit) -> float:
        return fit_null_model(fit)[1]

    def build_estimating_equations(self, fit: Fit, state: SolverState) -> EstimatingEquations:
        has_one_break = len(get_piecewise_loss(fit).cost.breaks) == 1
        return (QuantileEquations if has_one_break else EstimatingEquations)(fit, state)

    def create_results(self, fit: Fit) -> QuantileResults:
        return (QuantileResults if fit.penalty_info is None else PenalisedQuantileResults)(fit)

    def describe(self, fit: Fit) -> Description:
        loss = get_piecewise_loss(fit)
        objective, null_objective = self.compute_objective(fit), get_null_deviance(fit) / 2
        footer_items = [
            ("Objective", f"{format_number(objective, 6)} (null {format_number(null_objective, 6)})"),
            ("Pseudo R-squared", format_number(compute_rsquared(fit))),
        ]
        if loss.q is None:
            return Description("Piecewise-linear regression", [("Loss", repr(loss.cost))], footer_items)
        return Description("Quantile regression", [("Quantile", f"{loss.q:g}")], footer_items)

    def list_notes(self, fit: Fit) -> list[str]:
        level = get_piecewise_loss(fit).cost.level
        if fit.has_tests and fit.nobs * min(level, 1 - level) < MIN_TAIL_ROWS:
            return ["Fewer than five rows lie beyond this quantile, so the standard errors are unreliable."]
        return []


class QuantileModel(Model):
    """A linear model that minimises the quantile (pinball) loss or another piecewise-linear cost."""

    _kind = QuantileKind()
    _constructor_name = "quantreg"
    _supported_cov_types = ("density", "kernel", "iid", *HETEROSKEDASTICITY_ROBUST_TYPES)
    _supports_smooths = "splines"
    _default_control = Control(maxiter=200, tol=1e-11)

    @validate_keywords
    def fit(
        self,
        q: Any = None,
        *,
        loss: PiecewiseLinear | None = None,
        method: str | None = None,
        penalty: Any = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        start_params: Any = None,
        maxiter: int | None = None,
        tol: float | None = None,
    ) -> QuantileResults:
        """Minimise ``sum(weight * r * (q - [r < 0]))`` exactly, where ``r`` is the residual.

        Parameters
        ----------
        q : float or list of float, default 0.5
            Quantile, strictly between 0 and 1. With a list, ``params`` has one column per quantile, and ``plot()``
            draws them.
        loss : PiecewiseLinear, optional
            Cost function of the residual, as an alternative to ``q``.
        method : {"interior"}, optional
            The interior-point method, which is the only one available.
        penalty : Lasso, Ridge, ElasticNet, GroupLasso, MCP or SCAD, optional
            Regulariser, added to the mean cost.
        cov_type : {"density", "kernel", "iid", "bootstrap", "HC0", "HC1", "cluster", "HAC"}, default "density"
            Covariance estimator. ``"density"`` keeps its nominal coverage in the tails and with ties. ``"kernel"`` and
            ``"iid"`` are ``"ker"`` and ``"iid"`` of R's quantreg.
        cov_kwds, cluster, start_params : optional
            See the ``fit`` method of `glm`.
        maxiter : int, default 200
            Maximum number of iterations.
        tol : float, default 1e-11
            Tolerance on the duality gap per row, relative to a typical residual.

        Returns
        -------
        QuantileResults
        """
        check_choice("method", method, (None, "interior"))
        model_data, fit_options = self._validate_fit_options(
            PiecewiseLinearLoss(PiecewiseLinear.quantile(0.5)),
            "interior",
            penalty,
            cov_type,
            cov_kwds,
            start_params,
            maxiter,
            tol,
            cluster,
        )
        fits = {
            quantile_loss.q: replace(fit_options, loss=quantile_loss).fit_responses(model_data, penalty, start_params)
            for quantile_loss in _build_losses(q, loss)
        }
        return finalize_results(fits if np.ndim(q) else fits.popitem()[1])

    def fit_path(
        self, penalty: Regulariser, alphas: Any = None, *, q: Any = None, loss: PiecewiseLinear | None = None
    ) -> PathResults:
        """Fit the regularisation path for one ``q`` or ``loss``. See the ``fit_path`` method of `glm`."""
        if np.ndim(q):
            raise LinferError(f"fit_path requires a single quantile; got q={q!r}. Fit a separate path for each.")
        return self._fit_path(_build_losses(q, loss)[0], "interior", penalty, alphas)


def _build_losses(q: Any, loss: Any) -> list[PiecewiseLinearLoss]:
    """Validate ``q`` and ``loss``, and return one loss per quantile, or the single user-defined loss."""
    if loss is not None:
        if q is not None or not isinstance(loss, PiecewiseLinear):
            raise LinferError("Pass either q= or loss=PiecewiseLinear(breaks, slopes). For a robust loss use rlm.")
        return [PiecewiseLinearLoss(loss)]
    levels = [0.5] if q is None else list(q) if np.ndim(q) == 1 and len(q) else [q]
    for level in levels:
        check_number("q", level if np.ndim(level) == 0 else str(level), 0, 1)
    levels = [float(f"{level:.14g}") for level in levels]  # round, so that 0.1 + 0.2 is labelled 0.3
    if len(set(levels)) < len(levels):
        raise LinferError(f"q={levels} contains a duplicate quantile. List each quantile once.")
    return [PiecewiseLinearLoss(PiecewiseLinear.quantile(level), level) for level in levels]


@validate_keywords
def quantreg(
    formula: str,
    data: Any = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> QuantileModel:
    """Create a quantile regression model. ``.fit(q=0.9)`` fits the 90th percentile, and ``.fit()`` the median.

    See `glm` for the parameters. As in R, ``weights`` multiply each row's cost. ``exposure`` is not supported.

    Examples
    --------
    >>> quantreg("foodexp ~ income", datasets.load("engel")).fit(q=[0.1, 0.5, 0.9]).params
    """
    return QuantileModel(bind_formula(formula, data, options := collect_row_options(locals())), options)


@validate_keywords
def QuantReg(
    y: Any,
    X: Any,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> QuantileModel:
    """Create a `quantreg` model from arrays. See `GLM` for the parameters."""
    return QuantileModel(ArrayInput(y, X), collect_row_options(locals()))
