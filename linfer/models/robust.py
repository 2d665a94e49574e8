"""Robust regression: M- and MM-estimation."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..errors import LinferError, check_choice, format_count
from ..formula.arrays import ArrayInput
from ..inference.covariance.choice import HETEROSKEDASTICITY_ROBUST_TYPES
from ..inference.covariance.sandwich import compute_lmrob_covariance
from ..inference.fit import Fit
from ..inference.model_kind import Description, ModelKind
from ..inference.records import CovarianceChoice
from ..inference.robust import compute_robust_weights, count_downweighted, get_robust_loss, get_robust_scale
from ..objective.losses import Loss
from ..objective.regularisers import Regulariser
from ..objective.robust import Andrews, Barron, Cauchy, Hampel, Huber, Meshalkin, MEstimatorLoss, RobustLoss, Tukey
from ..report.descriptions import format_df
from ..report.tables import format_number
from ..results.core import CoreResults
from ..results.factory import PenalisedRobustResults
from ..results.losses import RobustResults
from ..results.penalised import PathResults
from ..runtime import Array
from ..solvers.irls import Control
from ..solvers.problem import Solver
from ..solvers.robust import solve_robust
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_row_options
from .fitting import finalize_results
from .preparation import Source

LOSSES = {
    loss_class.__name__.lower(): loss_class for loss_class in (Huber, Tukey, Andrews, Hampel, Cauchy, Meshalkin, Barron)
}
PSI_RTOL, PSI_ATOL = 1e-3, 1e-6  # allow for the error of differentiating rho numerically
PSI_TEST_RESIDUALS = (-2.1, -0.3, 0.3, 2.1)  # symmetric about 0; psi is validated at these standardised residuals


class RobustKind(ModelKind, name="robust"):
    """Models with a robust loss of the scaled residual. The deviance is ``2 scale² sum(rho)``."""

    saved_statistics: ClassVar = {"downweighted": count_downweighted}
    covariance_estimators: ClassVar = {"lmrob": compute_lmrob_covariance}

    def select_solver(self, method: str) -> Solver:
        return solve_robust

    def check_regulariser(self, regulariser: Regulariser, allow_discontinuous: bool = True) -> None:
        super().check_regulariser(regulariser, allow_discontinuous)

    def compute_bic_deviances(self, deviances: Array, loss: Loss, nobs: float) -> Array:
        assert isinstance(loss, MEstimatorLoss)
        return deviances / loss.scale**2

    def compute_objective(self, fit: Fit) -> float:
        return self.label_held_out_loss(fit, fit.estimate.deviance)["objective"]

    def label_held_out_loss(self, fit: Fit, deviance: float) -> dict[str, float]:
        return {"objective": deviance / (2 * get_robust_loss(fit).scale ** 2)}

    def compute_row_weights(self, fit: Fit) -> Array:
        return fit.rows.map_concatenate(partial(compute_robust_weights, fit))

    def create_results(self, fit: Fit) -> CoreResults:
        return (RobustResults if fit.penalty_info is None else PenalisedRobustResults)(fit)

    def describe(self, fit: Fit) -> Description:
        is_mm = fit.method == "mm"
        scale_method = "an S-estimate" if is_mm else "the median absolute residual / 0.6745"
        reduced_count, discarded_count = fit.get_statistic("downweighted")
        header_items = [("Loss", f"{get_robust_loss(fit).rho_function!r}, {'MM' if is_mm else 'M'}-estimation")]
        footer_items = [
            ("Scale", f"{format_number(get_robust_scale(fit))} ({scale_method}) on {format_df(fit.df_resid)} df"),
            (
                "Row weights",
                f"under 0.5 in {format_count(reduced_count, 'observation')}, and under 0.1 in {discarded_count:,.0f}",
            ),
        ]
        return Description("Robust regression", header_items, footer_items)

    def list_measures(self, fit: Fit) -> dict[str, float]:
        return {"Scale": get_robust_scale(fit)}

    def list_warnings(self, fit: Fit) -> list[str]:
        if fit.estimate.dispersion == 0 and any(fit.get_statistic("downweighted")):
            return [
                "Over half the rows are fitted exactly, so the robust scale and the standard errors are zero, and "
                "the other rows are treated as outliers."
            ]
        return []


def as_robust_loss(loss: Any) -> RobustLoss:
    """Return ``loss`` (an instance, a class or a name) as a `RobustLoss` instance.

    At a few test points, ``psi`` must match the derivative of ``rho``, be odd, and be non-negative for ``u > 0``.
    """
    if isinstance(loss, str):
        check_choice("loss", loss.lower(), LOSSES)
        loss = LOSSES[loss.lower()]
    loss = loss() if isinstance(loss, type) and issubclass(loss, RobustLoss) else loss
    if not isinstance(loss, RobustLoss):
        raise LinferError(
            f"loss must be a RobustLoss instance or subclass, such as linfer.Huber() or linfer.Tukey(), not {loss!r}."
        )
    u = np.array(PSI_TEST_RESIDUALS)
    psi = loss.psi(u)
    if not (
        np.allclose(psi, RobustLoss.psi(loss, u), PSI_RTOL, PSI_ATOL)
        and np.allclose(psi, -psi[::-1])
        and psi.max() > 0 <= psi[2:].min()
    ):
        raise LinferError(f"In {loss!r}, rho must be even and increase away from zero, and psi must be its derivative.")
    return loss


class RobustModel(Model):
    """A linear model fitted by M- or MM-estimation under a robust loss."""

    _kind = RobustKind()
    _constructor_name = "rlm"
    _supported_cov_types = ("nonrobust", "lmrob", *HETEROSKEDASTICITY_ROBUST_TYPES)
    _supports_smooths = "splines"
    _default_control = Control(500)

    def __init__(self, source: Source, loss: Any, options: Mapping[str, Any]) -> None:
        self.loss = None if loss is None else as_robust_loss(loss)
        super().__init__(source, options)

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
    ) -> RobustResults:
        """Minimise ``sum(rho(r * sqrt(weight) / scale))``, where ``r`` is the residual.

        Parameters
        ----------
        method : {"m", "mm"}, default "m"
            ``"m"`` starts from least squares, and re-estimates the scale from the median absolute residual in each
            iteration. ``"mm"`` takes its initial coefficients and scale from an S-estimate, so it is also robust to
            outliers in the predictors. It requires a redescending loss.
        penalty : optional
            Any regulariser of `glm` except `PrincipalComponents`. The scale is that of the unpenalised fit.
        cov_type : {"nonrobust", "lmrob", "HC0", "HC1", "cluster", "HAC", "bootstrap"}, optional
            Covariance estimator. The default for ``"m"`` is ``"nonrobust"``, as in ``MASS::rlm``. The default for
            ``"mm"`` is ``"lmrob"``, the sandwich estimator of ``robustbase::lmrob``.
        maxiter : int, default 500
            Maximum number of iterations.
        cov_kwds, cluster, start_params, tol : optional
            See the ``fit`` method of `glm`.

        Returns
        -------
        RobustResults
        """
        loss, method = self._resolve_loss_and_method(method)
        if method == "m" and str(cov_type).lower() == "lmrob":
            raise LinferError("cov_type='lmrob' requires method='mm'. For an M-estimate use cov_type='HC1'.")
        if method == "mm" and cov_type is None and penalty is None:
            cov_type = "lmrob"
        model_data, fit_options = self._validate_fit_options(
            loss, method, penalty, cov_type, cov_kwds, start_params, maxiter, tol, cluster
        )
        if method == "mm" and penalty is not None:
            fit_options.covariance = CovarianceChoice("lmrob")  # for debiased()
        return finalize_results(fit_options.fit_responses(model_data, penalty, start_params))

    def fit_path(self, penalty: Regulariser, alphas: Any = None, *, method: str | None = None) -> PathResults:
        """Fit the regularisation path of ``penalty`` over ``alphas``. See the ``fit_path`` method of `glm`."""
        return self._fit_path(*self._resolve_loss_and_method(method), penalty, alphas)

    def _resolve_loss_and_method(self, method: str | None) -> tuple[MEstimatorLoss, str]:
        """Validate ``method``, and return the loss and method with their defaults applied."""
        method = "m" if method is None else str(method).lower()
        check_choice("method", method, ("m", "mm"))
        loss = self.loss or (Tukey() if method == "mm" else Huber())
        if method == "mm" and not loss.redescends:
            raise LinferError(
                f"method='mm' requires a redescending loss; got loss={loss!r}. Use loss=Tukey() or loss=None."
            )
        return MEstimatorLoss(loss), method


@validate_keywords
def rlm(
    formula: str,
    data: Any = None,
    loss: RobustLoss | str | None = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> RobustModel:
    """Create a robust regression model, which downweights rows with large residuals.

    Parameters
    ----------
    loss : Huber, Tukey, Andrews, Hampel, Cauchy, Meshalkin, Barron, another RobustLoss or str, optional
        The default is ``Huber()``, or ``Tukey()`` for ``fit(method="mm")``.

    See `glm` for the other parameters. ``exposure`` is not supported.

    Examples
    --------
    >>> rlm("stackloss ~ .", datasets.load("stackloss")).fit(method="mm").weights
    """
    return RobustModel(bind_formula(formula, data, options := collect_row_options(locals())), loss, options)


@validate_keywords
def RLM(
    y: Any,
    X: Any,
    loss: RobustLoss | str | None = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> RobustModel:
    """Create an `rlm` model from arrays. See `rlm` for ``loss`` and `GLM` for the other parameters."""
    return RobustModel(ArrayInput(y, X), loss, collect_row_options(locals()))
