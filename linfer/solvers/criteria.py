"""Criteria that select smoothing parameters, computed from a quadratic approximation alone.

Smooths are parametrised so that every penalty is diagonal. With ``S = sum_k sp_k diag(penalty_diagonals[k])``,
``H`` the Gram matrix, ``D`` the minimum of deviance plus penalty and ``M`` the number of unpenalised columns,
REML minimises ::

    D + log|H + S| - log|S|+                  if the dispersion is known,
    (n - M) log D + log|H + S| - log|S|+      if it is estimated.

GCV minimises ``n log(deviance) - 2 n log(n - edf)``, or ``deviance + 2 edf`` if the dispersion is known.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import Covariance, QuadraticApproximation
from ..runtime import Array
from . import newton

TINY = 1e-300  # keeps divisors and arguments of logarithms positive
LOG_SP_PRIOR_PRECISION = 0.1  # a weak prior keeps the variance finite where the criterion is flat
MIN_CURVATURE = 1e-6  # in log sp; where the criterion is flatter, the fit does not depend on sp either
MIN_DF_RESID = 1e-8  # keeps GCV finite for an interpolating fit
ROUNDING_TOLERANCE = 1e-13  # relative rounding error of the deviance, which is all that an exact fit leaves


@dataclass(frozen=True, eq=False)
class SmoothnessCriterion(ABC):
    """A function of ``log sp`` to minimise, for ``penalty_diagonals`` of shape (penalties, columns)."""

    penalty_diagonals: Array
    has_scale: bool
    nobs: float

    @abstractmethod
    def evaluate(self, approximation: QuadraticApproximation, log_sp: Array) -> newton.ValueGradientHessian:
        """Return the criterion, with its exact gradient and Hessian in ``log_sp``."""


class RestrictedLikelihood(SmoothnessCriterion):
    """REML (Wood 2011), applied to the working model."""

    def evaluate(self, approximation: QuadraticApproximation, log_sp: Array) -> newton.ValueGradientHessian:
        """Return twice the negative restricted log-likelihood, with its exact gradient and Hessian in ``log_sp``."""
        solution = PenalisedSolution(approximation, np.exp(log_sp)[:, None] * self.penalty_diagonals)
        is_penalised = solution.ridge > 0
        penalty_fractions = solution.penalties[:, is_penalised] / solution.ridge[is_penalised]
        rank = penalty_fractions.sum(axis=1)
        value = solution.information.compute_log_determinant() - np.log(solution.ridge[is_penalised]).sum()
        gradient = solution.trace - rank
        hessian = np.diag(gradient) - solution.double_trace + penalty_fractions @ penalty_fractions.T
        deviance, deviance_gradient = solution.penalised_deviance, solution.penalty_gradients @ solution.coef
        deviance_hessian = np.diag(deviance_gradient) - 2 * solution.penalty_gradients @ solution.inverse.matvec(
            solution.penalty_gradients.T
        )
        if not self.has_scale:
            return value + deviance, gradient + deviance_gradient, hessian + deviance_hessian
        df_resid = max(self.nobs - (~is_penalised).sum(), 1)
        deviance_hessian = deviance_hessian / deviance - np.outer(
            deviance_gradient / deviance, deviance_gradient / deviance
        )
        return (
            value + df_resid * np.log(deviance),
            gradient + df_resid * deviance_gradient / deviance,
            hessian + df_resid * deviance_hessian,
        )

    def compute_selection_covariance(
        self, approximation: QuadraticApproximation, sp: Array, is_free: Array, scale: float
    ) -> Array:
        """Return what the uncertainty of ``log(sp[is_free])`` adds to the unscaled covariance (p, p), to second order.

        The source is Wood, Pya and Säfken (2016).
        """
        try:
            solution = PenalisedSolution(approximation, sp[:, None] * self.penalty_diagonals)
        except NotPositiveDefiniteError:  # separation leaves some coefficients without information
            return np.zeros((approximation.gram.size,) * 2)
        hessian, inverse = self.evaluate(approximation, np.log(sp))[2][is_free][:, is_free] / 2, solution.inverse
        if not (np.isfinite(hessian).all() and scale > 0):  # an exact fit has no uncertainty
            return np.zeros((len(solution.coef),) * 2)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        variances = np.divide(1, eigenvalues, np.zeros(len(eigenvalues)), where=eigenvalues > MIN_CURVATURE)
        coef_changes = inverse.matvec(solution.penalty_gradients[is_free].T @ eigenvectors * np.sqrt(variances))
        log_sp_root = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + LOG_SP_PRIOR_PRECISION)
        ridge_changes = solution.penalties[is_free].T @ log_sp_root
        covariance = inverse.matvec(np.eye(len(solution.coef)))
        root_term = inverse.matvec(inverse.matvec(covariance * (ridge_changes @ ridge_changes.T)).T) / 4
        return coef_changes @ coef_changes.T / scale + root_term


class GeneralisedCrossValidation(SmoothnessCriterion):
    """GCV (Craven and Wahba 1979), or Mallows' statistic if the dispersion is known."""

    def evaluate(self, approximation: QuadraticApproximation, log_sp: Array) -> newton.ValueGradientHessian:
        """Return the cross-validation criterion, with its exact gradient and Hessian in ``log_sp``."""
        solution = PenalisedSolution(approximation, np.exp(log_sp)[:, None] * self.penalty_diagonals)
        coef_derivatives = -solution.inverse.matvec(solution.penalty_gradients.T).T  # a row per ``log sp``
        shrinkage = solution.inverse.matvec(solution.penalty_gradients.sum(axis=0))
        deviance = max(
            solution.penalised_deviance - solution.penalty_gradients.sum(axis=0) @ solution.coef,
            solution.min_deviance,
        )
        deviance_gradient = 2 * solution.penalty_gradients @ shrinkage
        cross_terms = (solution.penalties * shrinkage) @ coef_derivatives.T
        deviance_hessian = (
            2 * coef_derivatives @ approximation.gram.matvec(coef_derivatives.T)
            + 2 * (cross_terms + cross_terms.T)
            + np.diag(deviance_gradient)
        )
        edf = len(solution.coef) - solution.trace.sum()
        edf_gradient = solution.double_trace.sum(axis=1) - solution.trace
        edf_hessian = np.diag(edf_gradient) + 2 * solution.double_trace - 2 * solution.compute_triple_trace()
        if not self.has_scale:
            return deviance + 2 * edf, deviance_gradient + 2 * edf_gradient, deviance_hessian + 2 * edf_hessian
        n, df_resid = self.nobs, max(self.nobs - edf, MIN_DF_RESID)
        hessian = deviance_hessian / deviance - np.outer(deviance_gradient / deviance, deviance_gradient / deviance)
        hessian += 2 * edf_hessian / df_resid + 2 * np.outer(edf_gradient, edf_gradient) / df_resid**2
        return (
            n * np.log(deviance / df_resid**2),
            n * (deviance_gradient / deviance + 2 * edf_gradient / df_resid),
            n * hessian,
        )


CRITERIA: dict[str, type[SmoothnessCriterion]] = {
    "reml": RestrictedLikelihood,
    "ml": RestrictedLikelihood,  # the start of the exact search
    "gcv": GeneralisedCrossValidation,
}


class PenalisedSolution:
    """The minimum of a quadratic approximation under ``penalties``, with the traces that REML and GCV share.

    Row ``k`` of ``penalties`` is the diagonal of ``S_k``, including its ``sp``. ``V`` is ``inverse``, ``(H + S)^-1``.
    """

    def __init__(self, approximation: QuadraticApproximation, penalties: Array) -> None:
        self.penalties, self.ridge = penalties, penalties.sum(axis=0)
        self.information = approximation.gram.add_diagonal(self.ridge)
        self.inverse: Covariance = self.information.inverse
        score = approximation.score - self.ridge * approximation.coef
        change = self.inverse.matvec(score)
        self.coef = approximation.coef + change
        self.penalty_gradients = penalties * self.coef
        self.min_deviance = ROUNDING_TOLERANCE * abs(approximation.deviance) + TINY
        self.penalised_deviance = max(
            approximation.deviance + self.ridge @ approximation.coef**2 - change @ score, self.min_deviance
        )
        self.trace = penalties @ self.inverse.variances  # tr(V S_k)
        self.double_trace = self.inverse.multiply_squares(penalties) @ penalties.T  # tr(V S_j V S_k)

    def compute_triple_trace(self) -> Array:
        """Return the matrix of ``tr(V S_j V S_k V S)``."""
        inverse = self.inverse.to_array()
        return self.penalties @ (inverse * self.inverse.matvec(self.ridge[:, None] * inverse)) @ self.penalties.T
