"""Backfitting: smooth each term's partial residuals in turn until convergence.

A smoother with columns ``B`` depends on the partial residuals ``r`` only through ``B'W r``. These sums follow from the
quadratic approximation, so a cycle needs no pass over the data. The enclosing IRLS loop is local scoring.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ...linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ...objective.penalties import SmoothingPenalty
from ...runtime import Array
from ...smooths.kernel import KernelSmoother
from ..estimate import SmoothingEstimate
from ..smoothing import Smoothing
from .newton import Step, StepSolver

MAX_BACKFIT_CYCLES = 2000  # per local scoring iteration
GCV_GAMMA = 1.4  # multiplies the degrees of freedom in GCV, which otherwise often undersmooths
TINY = 1e-300  # keeps divisors positive
CONSTRAINT_RIDGE = 1e12  # relative to the Gram diagonal; large enough to fix a coefficient
LAST_BANDWIDTH_ROUND = 8  # bandwidths are fixed after this round, so that local scoring can converge
MAX_BANDWIDTH_RANGE = 2000  # largest ratio between the ends of the bandwidth grid
BANDWIDTH_GRID_RATIO = 1.15  # between successive candidate bandwidths
MIN_RELATIVE_BANDWIDTH = 1.5  # the smallest candidate, in units of the minimum node spacing
MAX_LOG_BANDWIDTH_STEP = 0.6  # limits the search to the neighbourhood of the current bandwidth
MIN_DF_RESID = 1e-8  # keeps the GCV denominator positive
CYCLE_REDUCTION_TOLERANCE = 1e-8  # of a cycle's squared change, relative to the first cycle's
CYCLE_CHANGE_TOLERANCE = 1e-11  # of a cycle's change, relative to the root of the deviance
EIGENVALUE_TOLERANCE = 1e-13  # relative to the largest eigenvalue; smaller ones are rounding error


@dataclass(eq=False, kw_only=True)
class Backfitting(StepSolver):
    """Steps by backfitting. Unpenalised spline columns join the linear terms, which are updated first.

    Attributes
    ----------
    terms, kernels, callback
        See `BackfitOptions`.
    to_model_coordinates
        Maps working coefficients to the model's, for ``callback``.
    cycles
        The working model's deviance and the relative change, for each completed cycle.
    """

    smoothing: Smoothing
    terms: list[Array]
    kernels: list[KernelSmoother]
    callback: Callable[[int, Array, float, float], None] | None
    to_model_coordinates: Callable[[Array], Array]
    cycles: list[tuple[float, float]] = field(default_factory=list)
    update_count: int = 0

    accepts_any_start = False

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the callback, which is only used during the fit."""
        return vars(self) | {"callback": None, "smoothing": replace(self.smoothing, backfit=None)}

    @property
    def has_objective(self) -> bool:
        return not self.kernels  # a kernel smooth has no objective function

    @property
    def _kernel_mask(self) -> Array:
        no_columns = np.zeros(self.smoothing.penalty_diagonals.shape[1], bool)
        return np.any([no_columns, *(kernel.columns for kernel in self.kernels)], axis=0)

    @property
    def _ridge(self) -> Array:
        assert self.penalty.ridge is not None
        return self.penalty.ridge

    def get_smoothing_estimate(self) -> SmoothingEstimate:
        assert isinstance(self.penalty, SmoothingPenalty)
        bandwidths = [float(kernel.bandwidth or 0) for kernel in self.kernels]
        return SmoothingEstimate(self.penalty.sp, bandwidths, self.cycles)

    def update(self, approximation: QuadraticApproximation, optimise: bool = True) -> Self:
        """Update ``sp`` with the kernel smooths fixed, then each bandwidth with the other terms fixed."""
        if not self.kernels:
            return super().update(approximation, optimise)
        kernel_mask = self._kernel_mask
        fixing_ridge = kernel_mask * CONSTRAINT_RIDGE * (approximation.gram.diagonal()[kernel_mask].max() + TINY)
        spline_approximation = replace(
            approximation, coef=approximation.coef * ~kernel_mask, gram=approximation.gram.add_diagonal(fixing_ridge)
        )
        updated = super().update(spline_approximation, optimise)
        if self.update_count <= LAST_BANDWIDTH_ROUND and any(kernel.is_cross_validated for kernel in self.kernels):
            updated = replace(updated, kernels=updated._select_bandwidths(approximation))
        return replace(updated, update_count=self.update_count + 1)

    def _select_bandwidths(self, approximation: QuadraticApproximation) -> list[KernelSmoother]:
        """Return the kernels with bandwidths selected by GCV of the partial residuals, over one or three cycles."""
        gram, kernels = approximation.gram.to_array(), list(self.kernels)
        state, smoothers = _BackfitState(approximation, gram), self._build_smoothers(gram, with_kernels=False)
        non_kernel_df, kernel_df = (~self._kernel_mask).sum(), np.zeros(len(kernels))
        for _ in range(3 if self.update_count == 0 and len(smoothers) + len(kernels) > 2 else 1):
            for columns, smoother in smoothers:
                state.update(columns, smoother)
            for i, kernel in enumerate(kernels):
                columns = np.flatnonzero(kernel.columns)
                term_gram, coef = gram[np.ix_(columns, columns)], state.coef[columns]
                residual_sums, node_weights = state.score[columns] + term_gram @ coef, term_gram.sum(axis=1)
                spacing, span = np.diff(kernel.nodes).min(), np.ptp(kernel.nodes)
                grid_size = np.log(min(span / spacing, MAX_BANDWIDTH_RANGE)) / np.log(BANDWIDTH_GRID_RATIO)
                candidates = MIN_RELATIVE_BANDWIDTH * spacing * BANDWIDTH_GRID_RATIO ** np.arange(grid_size)
                if kernel.bandwidth is not None:
                    candidates = (
                        candidates[np.abs(np.log(candidates / kernel.bandwidth)) < MAX_LOG_BANDWIDTH_STEP]
                        if kernel.is_cross_validated
                        else np.array([kernel.bandwidth])
                    )
                criteria = []
                for bandwidth in candidates:
                    smoother = kernel.build_matrix(node_weights, bandwidth)
                    change, df = smoother @ residual_sums - coef, GCV_GAMMA * np.vdot(smoother, term_gram)
                    deviance = max(state.deviance - change @ (2 * state.score[columns] - term_gram @ change), TINY)
                    df_resid = max(
                        self.smoothing.nobs - non_kernel_df - kernel_df.sum() + kernel_df[i] - df, MIN_DF_RESID
                    )
                    criteria.append(
                        (deviance / df_resid**2 if self.smoothing.has_scale else deviance + 2 * df, -bandwidth, df)
                    )
                _, negative_bandwidth, kernel_df[i] = min(criteria)
                kernels[i] = kernel._replace(bandwidth=-float(negative_bandwidth))
                state.update(columns, kernels[i].build_matrix(node_weights))
        return kernels

    def _build_smoothers(self, gram: Array, with_kernels: bool = True) -> list[tuple[Array, Array]]:
        """Return each term's column indices and the matrix that maps ``B'W r`` to its coefficients."""
        penalised = self._ridge > 0
        masks = [~penalised & ~self._kernel_mask, *(term & penalised for term in self.terms)]
        smoothers = []
        for columns in (np.flatnonzero(mask) for mask in masks if mask.any()):
            information = BlockGram(gram[np.ix_(columns, columns)]).add_diagonal(self._ridge[columns])
            smoothers.append((columns, information.inverse.to_array()))
        for kernel in self.kernels if with_kernels else ():
            columns = np.flatnonzero(kernel.columns)
            smoothers.append((columns, kernel.build_matrix(gram[np.ix_(columns, columns)].sum(axis=1))))
        return smoothers

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        """Run backfitting cycles to convergence, and return the total change of the coefficients."""
        gram = approximation.gram.to_array()
        state, smoothers, first_squared_change = _BackfitState(approximation, gram), self._build_smoothers(gram), None
        for _ in range(MAX_BACKFIT_CYCLES):
            squared_change = sum(state.update(columns, smoother) for columns, smoother in smoothers)
            relative_change = float(np.sqrt(max(squared_change, 0) / max(abs(state.deviance), TINY)))
            self.cycles.append((state.deviance, relative_change))
            if self.callback is not None:
                self.callback(len(self.cycles), self.to_model_coordinates(state.coef), state.deviance, relative_change)
            first_squared_change = squared_change if first_squared_change is None else first_squared_change
            if (
                squared_change <= CYCLE_REDUCTION_TOLERANCE * first_squared_change
                or relative_change < CYCLE_CHANGE_TOLERANCE
            ):
                break
        total_change = state.coef - approximation.coef
        return Step(total_change, float(total_change @ gram @ total_change + self._ridge @ total_change**2))

    def is_step_exact(self, approximation: QuadraticApproximation, step: Step) -> bool:
        return False

    def compute_covariance(self, gram: BlockGram, coef: Array) -> tuple[Covariance, Array]:
        """Return the unscaled covariance and the degrees of freedom that each column loses.

        With kernel smooths the coefficients are ``L X'Wz``, for ``L`` from `build_operator`, and their covariance is
        ``L (X'WX + diag(ridge)) L'``. The ridge term is the splines' prior: without kernels ``L`` is the inverse of the
        middle factor, and the product is the usual posterior covariance.
        """
        if not self.kernels:
            return super().compute_covariance(gram, coef)
        matrix, operator = gram.to_array(), self.build_operator(gram)
        scale = np.sqrt(matrix.diagonal() + self._ridge + TINY)
        eigenvalues, eigenvectors = np.linalg.eigh((matrix + np.diag(self._ridge)) / np.outer(scale, scale))
        is_positive = eigenvalues > EIGENVALUE_TOLERANCE * eigenvalues[-1]
        left_factor = operator @ (scale[:, None] * eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive]))
        return Covariance(left_factor), 1 - np.einsum("ij,ij->i", operator, matrix)

    def build_operator(self, gram: BlockGram) -> Array:
        """Return the (p, p) matrix that maps ``X'Wz`` to the coefficients at the backfitting fixed point."""
        matrix = gram.to_array()
        smoothers, off_diagonal_blocks = np.zeros_like(matrix), matrix.copy()
        for columns, smoother in self._build_smoothers(matrix):
            smoothers[np.ix_(columns, columns)], off_diagonal_blocks[np.ix_(columns, columns)] = smoother, 0
        return np.linalg.solve(np.eye(len(matrix)) + smoothers @ off_diagonal_blocks, smoothers)


class _BackfitState:
    """The coefficients, score and deviance of a quadratic approximation, updated term by term."""

    def __init__(self, approximation: QuadraticApproximation, gram: Array) -> None:
        self.gram, self.deviance = gram, approximation.deviance
        self.coef, self.score = approximation.coef.copy(), approximation.score.copy()
        self._gram_rows: dict[bytes, Array] = {}

    def update(self, columns: Array, smoother: Array) -> float:
        """Smooth one term's partial residuals, and return the weighted sum of squares of the change in its fit."""
        if (key := columns.tobytes()) not in self._gram_rows:
            self._gram_rows[key] = self.gram[columns]
        gram_rows, term_coef = self._gram_rows[key], np.zeros(len(self.coef))
        term_coef[columns] = self.coef[columns]
        change = smoother @ (self.score[columns] + gram_rows @ term_coef) - self.coef[columns]
        score_decrease = change @ gram_rows
        squared_change = float(score_decrease[columns] @ change)
        self.deviance += squared_change - 2 * float(self.score[columns] @ change)
        self.coef[columns] += change
        self.score -= score_decrease
        return squared_change
