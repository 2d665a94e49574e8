"""Tests and intervals from Firth's penalised likelihood (Heinze and Schemper 2002), as R's logistf gives them.

All results derive from the signed root ``r_j(b) = sign(estimate - b) sqrt(2 (l_max - l_max given b_j = b))``.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from ..errors import ConvergenceError
from ..objective.losses import HessianType
from ..progress import iterate_with_progress
from ..runtime import Array, serial_blas
from ..solvers.firth import build_firth_objective
from ..solvers.irls import Control, IterationState, SolverStatus, solve_irls
from ..solvers.steps.constrained import EqualityConstrainedNewton
from .fit import Fit
from .root_finding import find_crossing

CONTROL = Control(maxiter=5000, tol=1e-5)  # convergence is only linear where the criterion is not convex
MAX_KURTOSIS = 2e-3  # below this fourth cumulant, the cubic expansion gives r to about four digits
MAX_EXPANDED_DISTANCE = 10.0  # in standard errors; the cubic term is held constant beyond
MAX_TRUSTED_INCREASE = 10.0  # of the criterion at a start; above it, a second start is tried
ROOT_TOLERANCE = 0.01  # of r at a bound that was found next to a failed fit
STALL_ITERATIONS, STALL_DECREASE = 50, 1e-12  # a fit that gains less in so many iterations follows rounding error


def _build_stall_check() -> Callable[[IterationState], SolverStatus | None]:
    """Return a callback for `solve_irls` that stops a fit whose criterion no longer decreases."""
    history = deque[float](maxlen=STALL_ITERATIONS)

    def check_stall(state: IterationState) -> SolverStatus | None:
        history.append(state.approximation.deviance)
        is_stalled = len(history) == STALL_ITERATIONS and history[0] - history[-1] < STALL_DECREASE
        return SolverStatus.STALLED if is_stalled and not state.is_last else None

    return check_stall


class FirthProfile:
    """The profile of a Firth fit's penalised likelihood.

    With many informative rows the profile is a cubic to high accuracy, and one pass gives it for all coefficients.
    Otherwise each value is a constrained fit.
    """

    def __init__(self, fit: Fit) -> None:
        state, loss = fit.require_training_data("A penalised likelihood interval").solver_state, fit.estimate.loss
        assert state is not None
        self._fit, self._state = fit, state
        self._objective = build_firth_objective(state.rows, loss, state.rows.design)
        # Row j maps the solver's coefficients to model coefficient j.
        self._contrasts = state.basis.to_model_coordinates(np.eye(len(state.coef)))
        self._standard_errors = np.sqrt(np.where(fit.finite_mask, fit.estimate.cov_unscaled.variances, np.nan))
        directions = state.cov_unscaled.matvec(self._contrasts.T) / np.where(
            fit.finite_mask, self._standard_errors, 1.0
        )

        self._skewness, kurtosis = state.rows.map_reduce(
            lambda chunk: self._objective.sum_cumulants(
                chunk, chunk.compute_eta(state.coef), chunk.X.matvec(directions)
            ),
            3 * len(self._standard_errors),
        )
        self._is_cubic = kurtosis < MAX_KURTOSIS

    def compute_statistics(self) -> Array:
        """Return ``r_j(0)`` for each coefficient, (p,): the z statistic of the penalised likelihood ratio test."""
        statistics = self._fit.params / self._standard_errors
        statistics *= 1 - self._skewness * statistics.clip(-MAX_EXPANDED_DISTANCE, MAX_EXPANDED_DISTANCE) / 6
        for j in iterate_with_progress(np.flatnonzero(self._fit.finite_mask & ~self._is_cubic).tolist(), "Profile"):
            statistics[j] = np.copysign(np.sqrt(self.compute_ratio(np.array([j]))), self._fit.params[j])
        return statistics

    def compute_ratio(self, indices: Array) -> float:
        """Return the likelihood ratio statistic that the coefficients at ``indices`` are all zero."""
        return self._minimize(indices, np.zeros(len(indices)), self._state.coef)[0]

    def compute_bounds(self, cutoff: float) -> Array:
        """Return the values (p, 2) at which ``|r_j|`` equals ``cutoff``."""
        distances = np.array([-cutoff, cutoff]) - self._skewness[:, None] * cutoff**2 / 6
        bounds = self._fit.params[:, None] + self._standard_errors[:, None] * distances
        for j in iterate_with_progress(np.flatnonzero(self._fit.finite_mask & ~self._is_cubic).tolist(), "Profile"):
            bounds[j] = [self._find_bound(j, sign * cutoff * self._standard_errors[j], cutoff) for sign in (-1, 1)]
        return bounds

    def _find_bound(self, j: int, step: float, cutoff: float) -> float:
        """Return the value of coefficient ``j`` at which ``|r_j| = cutoff``, searching in the direction of ``step``."""
        start, errors = self._state.coef, list[ConvergenceError]()

        def compute_root(value: float) -> float:
            nonlocal start
            try:
                ratio, coef = self._minimize(np.array([j]), np.array([value]), start)
            except ConvergenceError as error:  # far beyond the bound, the information is numerically singular
                errors.append(error)
                return np.inf
            start = coef if ratio < 2 * cutoff**2 else start
            return float(np.sqrt(ratio))

        bound = find_crossing(compute_root, cutoff, self._fit.params[j], 0.0, step)
        if errors and not abs(compute_root(bound) - cutoff) < ROOT_TOLERANCE:
            raise errors[0]
        return bound

    def _minimize(self, indices: Array, values: Array, start: Array) -> tuple[float, Array]:
        """Return the criterion's increase with the coefficients at ``indices`` fixed, and the solver's coefficients.

        The search starts from the quadratic approximation's solution or, if that is worse, from a shrunken one.
        """
        contrasts = self._contrasts[indices]
        normals = self._state.cov_unscaled.matvec(contrasts.T)
        with serial_blas:
            approximations = []
            for origin in (start, 0 * start):
                feasible = origin + normals @ np.linalg.solve(contrasts @ normals, values - contrasts @ origin)
                approximations.append(self._objective.evaluate(feasible, HessianType.OBSERVED))
                if approximations[0].deviance < self._fit.estimate.criterion + MAX_TRUSTED_INCREASE:
                    break
            approximation = min(approximations, key=lambda candidate: candidate.deviance)
            if not np.isfinite(approximation.deviance):
                return np.inf, start
            step_solver = EqualityConstrainedNewton(contrasts=contrasts)
            solution = solve_irls(self._objective, step_solver, approximation, CONTROL, _build_stall_check())
        if not solution.converged:
            names = [self._fit.names[j] for j in indices]
            raise ConvergenceError(
                f"The profile of {names} did not converge. Use conf_int(method='wald') and t_test()."
            )
        return max(solution.deviance - self._fit.estimate.criterion, 0.0), solution.coef
