"""Residuals, leverage and influence measures, computed in chunks without an n-by-n or n-by-p intermediate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from ..data.frames import Frame
from ..data.rows import Chunk
from ..linalg.gram import Covariance
from ..objective.losses import HessianType
from ..runtime import Array, check_memory
from ..solvers.steps.backfitting import Backfitting
from ..statsmodels_hints import AttributeHintMixin
from .absorbed.equations import get_absorbed_state
from .absorbed.prediction import build_variance_function
from .fit import Fit
from .mixed.prediction import compute_eta_variances
from .requirements import require_no_instruments, require_no_kernel_smooths, require_valid_inference

ZERO_RESIDUAL_THRESHOLD = 1e-140  # smaller residuals are set to zero, since their squares are close to underflow
LEVERAGE_TOLERANCE = 1e-10  # a leverage this close to 1 is treated as 1


def compute_residuals(fit: Fit, chunk: Chunk, kind: str, eta: Array | None = None) -> Array:
    """Return the residuals of ``chunk``, shape (n,), for a single observation in each row.

    ``kind`` is ``"response"``, ``"working"``, ``"pearson"`` or ``"deviance"``. ``eta`` defaults to the fitted linear
    predictor.
    """
    family, eta = fit.family, fit.compute_eta(chunk) if eta is None else eta
    mu = family.link.inverse(eta)
    residual = chunk.y - mu
    if kind == "response" or (kind == "working" and fit.estimate.loss.is_quadratic):
        return residual
    if kind == "working":
        return residual / family.link.slope(eta, mu)
    if fit.estimate.loss.is_quadratic:
        return residual * np.sqrt(chunk.precision)
    if kind == "pearson":
        squared_residual = residual**2 / family.variance(mu)
    else:  # use the sign of the score, which for Beta can differ from that of y - mu
        _, residual, _, squared_residual = family.evaluate(chunk.y, eta)
    return np.where(
        np.abs(residual) < ZERO_RESIDUAL_THRESHOLD,
        0,
        np.copysign(np.sqrt(np.abs(squared_residual) * chunk.precision), residual),
    )


def _build_variance_function(fit: Fit, operator: Covariance) -> Callable[[Chunk], Array]:
    """Return the function for the diagonal of ``X operator X'``, or its counterpart with random or absorbed effects."""
    if fit.spec.absorbed:
        compute_variances = build_variance_function(replace(fit, robust=None), "Influence")
    elif fit.spec.groupings:
        compute_variances = partial(compute_eta_variances, fit)
    else:
        return lambda chunk: chunk.X.compute_variances(operator)
    return lambda chunk: compute_variances(chunk) / fit.scale


def compute_leverage(fit: Fit, unscaled_variances: Array, chunk: Chunk, eta: Array) -> Array:
    """Return the diagonal (n,) of the hat matrix, for a single observation in each row."""
    hat = unscaled_variances * chunk.precision
    weight = (
        None
        if fit.estimate.loss.is_quadratic
        else fit.estimate.loss.compute_derivatives(chunk, eta, HessianType.EXPECTED).weight
    )
    return hat if weight is None else np.where(np.isfinite(eta), hat * weight, 0.0)


class Influence(AttributeHintMixin):
    """Leverage and case-deletion diagnostics, as defined by R's ``influence.measures``.

    For a GLM these are one-step approximations. If a row has leverage 1, the fit without that row does not exist, and
    the row's other measures are NaN.
    """

    def __init__(self, fit: Fit) -> None:
        require_valid_inference(fit, "Influence measures", "refit")
        require_no_instruments(fit, "Influence measures")
        self._fit, self._index = fit, fit.require_in_memory_data("Influence").model_frame.index
        self._operator, state = fit.estimate.cov_unscaled, fit.require_in_memory_data("").solver_state
        if state is not None and isinstance(state.step_solver, Backfitting) and state.step_solver.kernels:
            operator = state.step_solver.build_operator(state.approximation.gram)
            self._operator = state.basis.to_model_covariance(Covariance(operator, None, np.eye(len(operator))))
        self._compute_variances = _build_variance_function(fit, self._operator)

    def _compute_measures(self, chunk: Chunk) -> Array:
        """Return the columns of `summary_frame` for ``chunk``, shape (5, n)."""
        fit, eta = self._fit, self._fit.compute_eta(chunk)
        hat = compute_leverage(fit, self._compute_variances(chunk), chunk, eta)
        deviance_resid = compute_residuals(fit, chunk, "deviance", eta)
        pearson_resid = (
            deviance_resid if fit.estimate.loss.is_quadratic else compute_residuals(fit, chunk, "pearson", eta)
        )
        one_minus_hat = np.where(hat > 1 - LEVERAGE_TOLERANCE, np.nan, 1 - hat)
        leave_one_out_sigma = np.sqrt(
            np.maximum(fit.estimate.deviance - deviance_resid**2 / one_minus_hat, 0) / (fit.df_resid - 1)
        )
        studentised = np.copysign(np.sqrt(deviance_resid**2 + hat * pearson_resid**2 / one_minus_hat), deviance_resid)
        return np.array(
            [
                np.minimum(hat, 1),
                (pearson_resid / one_minus_hat) ** 2 * hat / (fit.scale * (fit.nobs - fit.df_resid)),
                deviance_resid / np.sqrt(fit.scale * one_minus_hat),
                studentised / leave_one_out_sigma if fit.family.has_scale else studentised,
                deviance_resid * np.sqrt(hat) / (leave_one_out_sigma * one_minus_hat),
            ]
        )

    @cached_property
    def _table(self) -> pd.DataFrame:
        fit = self._fit
        fit.scale  # noqa: B018  (cache it before the worker threads start)
        values = fit.rows.map_concatenate(self._compute_measures, fit.rows.design.get_variance_width(self._operator))
        return pd.DataFrame(
            values.T, self._index, ["hat_diag", "cooks_d", "standard_resid", "student_resid", "dffits"], copy=False
        )

    def summary_frame(self) -> pd.DataFrame:
        """Return ``hat_diag``, ``cooks_d``, ``standard_resid``, ``student_resid`` and ``dffits`` for each row."""
        return self._table.copy(deep=not Frame.copies_on_write)

    @property
    def hat_matrix_diag(self) -> pd.Series:
        """Leverage of each row: the diagonal of the hat matrix."""
        return self._table["hat_diag"].copy()

    @property
    def dfbetas(self) -> pd.DataFrame:
        """Decrease in each coefficient when a row is deleted, in standard errors. Allocates an (n, p) frame."""
        fit, cov_unscaled = self._fit, self._fit.estimate.cov_unscaled
        require_no_kernel_smooths(fit, "DFBETAS", "Use Cook's distance.")
        coef_count = len(fit.spec.names)
        check_memory(
            2 * coef_count * fit.rows.size, "DFBETAS of every row and coefficient", "Use Cook's distance instead."
        )
        errors = np.sqrt(np.where(fit.finite_mask, cov_unscaled.variances, np.nan))
        scaled_covariance = cov_unscaled.to_array() / errors

        def compute_dfbetas(chunk: Chunk) -> Array:
            hat, *_, dffits = self._compute_measures(chunk)
            link_sign = np.sign(fit.family.link.slope(eta := fit.compute_eta(chunk), fit.family.link.inverse(eta)))
            if fit.spec.groupings:
                projections = fit.random_estimates.project_rows(fit.group_effects, chunk, cov_unscaled.left_factor)
                directions = cov_unscaled.left_factor @ projections / errors[:, None]
            elif fit.spec.absorbed:
                directions = scaled_covariance.T @ get_absorbed_state(fit, "").within_columns(chunk.columns, chunk.size)
            else:
                directions = chunk.X.matvec(scaled_covariance)
            deviations = np.sqrt(self._compute_variances(chunk))
            return directions * np.where(hat > 0, link_sign * dffits / deviations, 0)

        return pd.DataFrame(
            fit.rows.map_concatenate(compute_dfbetas, coef_count).T, self._index, fit.spec.names, copy=False
        )

    def __repr__(self) -> str:
        return repr(self._table)
