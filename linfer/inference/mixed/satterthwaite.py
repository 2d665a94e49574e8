"""Denominator degrees of freedom for mixed models (Satterthwaite 1946; Fai and Cornelius 1996).

A contrast with the variance ``v`` has ``2 v² / Var(v)`` degrees of freedom, with ``Var(v)`` by the delta method.

Maximum likelihood underestimates ``v`` by a fraction ``d``, about the share of the groups that the fixed effects use
up. A generalised model has no REML fit, so its degrees of freedom are those at which the usual t test has the 5%
critical value of the corrected one, which has the variance ``v / (1 - d)`` and ``1 - d`` times the degrees of freedom.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from ...runtime import Array, ignore_float_errors
from ...solvers.marginal.cones import decompose_covariance
from ...solvers.marginal.optimiser import make_positive_definite
from ...solvers.mixed.fitting import MixedState
from ..fit import Fit

MAX_BIAS_FRACTION = 0.9  # keeps the corrected variance finite
CALIBRATED_TAIL = 0.025  # the one-sided level at which the equivalent degrees of freedom are exact
MAX_CALIBRATED_DF = 1e6  # beyond this, t and z quantiles differ by rounding error
MIN_DF = 0.5
RANK_TOLERANCE = 1e-10  # relative; smaller eigenvalues belong to redundant contrasts


@dataclass(frozen=True, eq=False)
class VarianceUncertainty:
    """The sampling error of the coefficients' covariance, in the model's coordinates.

    Attributes
    ----------
    root
        The root (p, k) of the working covariance. The other attributes are relative to it.
    perturbations
        Its change (components, k, k) for each independent unit of error in the variance components.
    bias
        The increase (k, k) that REML would give it, or None if no correction applies.
    """

    root: Array
    perturbations: Array
    bias: Array | None

    def compute_df(self, loadings: Array) -> Array:
        """Return the degrees of freedom (m,) of the contrasts whose products with ``root`` are ``loadings`` (m, k)."""
        variances = np.einsum("ik,ik->i", loadings, loadings)

        def compute_relative_change(matrix: Array) -> Array:
            return np.einsum("ik,ik->i", loadings @ matrix, loadings) / variances

        squares = sum((compute_relative_change(matrix) ** 2 for matrix in self.perturbations), 0 * variances)
        df = np.where(variances > 0, 2 / squares, np.inf)
        if self.bias is None:
            return df
        retained = 1 - np.nan_to_num(compute_relative_change(self.bias)).clip(0, MAX_BIAS_FRACTION)
        corrected_df = (df * retained).clip(MIN_DF, MAX_CALIBRATED_DF)
        critical_values = special.stdtrit(corrected_df, CALIBRATED_TAIL) / np.sqrt(retained)
        equivalent_df = np.interp(-critical_values, *_tabulate_critical_values()) ** -1
        return np.where(df < MAX_CALIBRATED_DF, equivalent_df, np.inf)


@cache
def _tabulate_critical_values() -> tuple[Array, Array]:
    """Return ascending critical values of t, and the reciprocals of their degrees of freedom."""
    inverse_df = np.linspace(MAX_CALIBRATED_DF**-0.5, MIN_DF**-0.5, 500) ** 2
    return -special.stdtrit(1 / inverse_df, CALIBRATED_TAIL), inverse_df


def get_mixed_state(fit: Fit, operation: str) -> MixedState:
    """Return the solver's state, or raise an error that names ``operation`` if the fit has no training data."""
    state = fit.require_training_data(operation).solver_state
    assert isinstance(state, MixedState)
    return state


def compute_variance_uncertainty(fit: Fit) -> VarianceUncertainty:
    """Differentiate the coefficients' covariance in the variance components, and scale by their standard errors."""
    state = get_mixed_state(fit, "Degrees of freedom")
    optimum, likelihood = state.optimum, state.optimum.likelihood
    layout, mode, scale = likelihood.layout, optimum.mode, fit.scale
    root, pattern = mode.factor.schur.inverse_root, likelihood.pattern
    regressions = pattern.split(
        pattern.multiply_effects(mode.roots.inverse_transposed, np.dot(root.T, mode.factor.regression.T))
    )
    derivatives = np.concatenate(
        [
            np.einsum("cab,iajb->cij", basis, np.tensordot(regression, regression, (2, 2))) / scale
            for basis, regression in zip(layout.bases, regressions, strict=True)
        ]
    )
    indices = np.r_[layout.covariances, layout.scale]
    if layout.has_scale:  # the covariance is homogeneous of degree one in all the variances
        remainder = np.eye(len(root)) - np.tensordot(optimum.point[layout.covariances], derivatives, 1)
        derivatives = np.concatenate([derivatives, remainder[None] / scale])
    covariance, bias = _compute_component_covariance(state, fit.estimate.loss.is_quadratic, indices), None
    if not fit.estimate.loss.is_quadratic:
        # REML adds the log determinant of the unpenalised coefficients' information. This is one Newton step on it.
        penalised_root = optimum.inverse.coef_root @ mode.factor.schur.upper.T
        traces = np.einsum("cij,ij->c", derivatives, np.eye(len(root)) - penalised_root.T @ penalised_root)
        bias = np.tensordot(covariance @ traces / 2, derivatives, 1)
    scales = np.sqrt(covariance.diagonal()) + np.finfo(float).tiny
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales / scales[:, None])
    errors = scales[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    return VarianceUncertainty(state.basis.to_model_coordinates(root), np.tensordot(errors.T, derivatives, 1), bias)


def _compute_component_covariance(state: MixedState, is_linear: bool, indices: Array) -> Array:
    """Return the sampling covariance of the parameters at ``indices``.

    lmerTest treats an estimate on the boundary as certain. That holds the level only for a single variance of a linear
    model, so other singular fits use the expected information in all directions. So does a generalised model without
    correlations: the error that this omits scales the estimates and their standard errors alike.
    """
    optimum = state.optimum
    if not (is_linear or optimum.feasible_set.cones) or any(
        not decompose_covariance(optimum.point[block.parameters], block.size)[0].all()
        for block in optimum.likelihood.layout.blocks
        if block.size > 1 or not is_linear
    ):
        return 2 * np.linalg.inv(make_positive_definite(optimum.expected_information[np.ix_(indices, indices)]))
    return state.get_parameter_covariance()[np.ix_(indices, indices)]


def get_variance_uncertainty(fit: Fit) -> VarianceUncertainty:
    return fit.get_statistic("variance_uncertainty")


@ignore_float_errors
def compute_contrast_df(fit: Fit, contrasts: Array | None) -> Array:
    """Return the degrees of freedom (m,) of ``contrasts`` (m, p), or of each coefficient."""
    uncertainty = get_variance_uncertainty(fit)
    return uncertainty.compute_df(
        uncertainty.root if contrasts is None else np.nan_to_num(contrasts) @ uncertainty.root
    )


@ignore_float_errors
def compute_joint_df(fit: Fit, contrasts: Array) -> float:
    """Return the degrees of freedom of the F test of ``contrasts`` (m, p), matching its mean to that of m squared t."""
    uncertainty = get_variance_uncertainty(fit)
    _, singular_values, loadings = np.linalg.svd(np.nan_to_num(contrasts) @ uncertainty.root, full_matrices=False)
    df = uncertainty.compute_df(loadings[singular_values > RANK_TOLERANCE * singular_values.max(initial=0)])
    if not len(df) or df.min() <= 2:  # the mean does not exist
        return float(df.min(initial=np.inf))
    return float(2 + 1 / np.mean(1 / (df - 2)))
