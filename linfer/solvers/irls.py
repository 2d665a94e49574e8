"""Penalised iteratively reweighted least squares (IRLS): Newton's method with a backtracking line search."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

import numpy as np

from ..data.rows import Chunk, Dataset
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, QuadraticApproximation
from ..objective.losses import HessianType, Loss
from ..progress import report_deviance
from ..runtime import Array
from .steps.newton import Step, StepSolver

NEGLIGIBLE_CHI_SQUARE = 1e-10  # where the dispersion is known: a step of 1e-5 standard errors
ACCEPTABLE_DECREASE = 1e-9  # relative to the objective: still converged, if no further iteration is possible
SQUARED_ROUNDING_ERROR = 1e-28  # of the fitted values, with a margin; bounds the decrease in an exact fit
FACTOR_STEP_MULTIPLE = 100  # of tol: a rare level hardly affects the objective, so its own step must be small too
STAGNATION_RATE, STAGNATION_DECREASE = 0.9, 1e-11  # decreases this small that no longer shrink are rounding error
LINEAR_RATE = 0.5  # ratio of successive decreases at which more iterations would gain little
SLOW_RATE, MIN_SLOW_ITERATIONS = 0.2, 6  # under separation the decrease falls by only 1/e in each iteration
MAX_BOUNDARY_HITS = 3  # truncated steps that indicate an optimum on the boundary
MAX_REUSE_RATE = 0.03  # an old Hessian must gain over 1.5 digits in each iteration
MIN_REUSE_COLUMNS = 100  # from this many columns, a Hessian is expensive enough to reuse
MIN_REUSE_ROWS = 20_000  # the same threshold in rows, for a design that is not materialised
MAX_NONCANONICAL_DECREASE = 0.25  # relative to the objective; non-canonical links have flat regions
DECREMENT_NOISE = 1e-20  # rounding error of a predicted decrease, relative to the smallest Hessian diagonal
DEVIANCE_NOISE = 1e-12  # rounding error of the deviance, relative to the largest Hessian diagonal
BOUNDARY_TOLERANCE = 1e-6  # a smaller distance counts as near the boundary
SAFEGUARD_RIDGES = (0.0, 1e-13, 1e-10, 1e-6, 1.0)  # relative to the Hessian diagonal; tried in turn
MAX_BACKTRACKS = 60  # trials in one line search
RELATIVE_OBJECTIVE_NOISE = 1e-6  # a smaller relative increase may be rounding error
MAX_CURVATURE_RATIO = 1.5  # observed over predicted curvature, for accepting such an increase
LARGE_INCREASE_RATIO = 100  # increase over predicted decrease at which a step is cut to a tenth, not halved


@dataclass(frozen=True)
class Control:
    """The stopping rule: converge when a step changes the fit by less than ``tol`` relative to the residuals.

    That last step is still applied, so ``tol`` bounds only the relative error of the standard errors. On large
    data, each two further digits of those would cost one more pass.
    """

    maxiter: int = 100
    tol: float = 1e-8
    require_final_hessian: bool = True  # whether the last pass must compute the Hessian, for standard errors


class Objective(Protocol):
    """The interface of an objective function that `solve_irls` minimises."""

    @property
    def is_quadratic(self) -> bool:
        """Whether the Hessian is constant."""

    @property
    def reuse_hessian(self) -> bool:
        """Whether the Hessian costs so much more than the score that a previous one is worth reusing."""

    @property
    def has_bounded_domain(self) -> bool:
        """Whether finite coefficients can lie outside the domain of the objective."""

    @property
    def max_relative_decrease(self) -> float:
        """Upper bound on ``step.predicted_decrease / abs(objective)``.

        Longer steps are scaled down before the line search, to avoid regions where the gradient vanishes.
        """

    def get_max_factor_step(self, change: Array) -> float:
        """Return the largest absolute entry of ``change`` among factor levels, which may each affect few rows."""

    def get_decrement_noise_floor(self, approximation: QuadraticApproximation) -> float:
        """Return the predicted decrease that is attributable to rounding error, even in an exact fit."""

    def get_deviance_noise_floor(self, approximation: QuadraticApproximation) -> float:
        """Return the change in deviance that is attributable to rounding error, even in an exact fit."""

    def evaluate(self, coef: Array, hessian: HessianType | BlockGram) -> QuadraticApproximation:
        """Return the quadratic approximation at ``coef``; its deviance is infinite outside the domain.

        ``hessian`` is the type of Hessian to compute, or an existing one to reuse.
        """


@dataclass(eq=False)
class RowObjective:
    """A loss summed over rows."""

    rows: Dataset
    loss: Loss

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

    @property
    def reuse_hessian(self) -> bool:
        rows = self.rows  # reading partitions dominates the cost, so there the number of passes matters most
        return rows.is_in_memory and (
            rows.design.size >= MIN_REUSE_COLUMNS or (not rows.design.materialize and rows.size >= MIN_REUSE_ROWS)
        )

    @property
    def has_bounded_domain(self) -> bool:
        return not self.loss.has_unbounded_domain

    @property
    def max_relative_decrease(self) -> float:
        return np.inf if self.loss.has_canonical_link else MAX_NONCANONICAL_DECREASE

    def get_max_factor_step(self, change: Array) -> float:
        factor_indices = [indices for block, indices in self.rows.design.layout.cells if block.width == 1]
        return max((float(np.abs(change[indices]).max()) for indices in factor_indices), default=0.0)

    def get_decrement_noise_floor(self, approximation: QuadraticApproximation) -> float:
        known_scale_floor = (
            0.0 if self.loss.family.has_scale else NEGLIGIBLE_CHI_SQUARE * self.rows.weight_sum / self.rows.nobs
        )
        return DECREMENT_NOISE * float(approximation.gram.diagonal().min(initial=np.inf)) + known_scale_floor

    def get_deviance_noise_floor(self, approximation: QuadraticApproximation) -> float:
        return DEVIANCE_NOISE * float(approximation.gram.diagonal().max(initial=0))

    def evaluate(self, coef: Array, hessian: HessianType | BlockGram) -> QuadraticApproximation:
        hessian_type = hessian if isinstance(hessian, HessianType) else None

        def compute_chunk_sums(chunk: Chunk) -> tuple[float, Array, list[Array], bool]:
            value, score, weight, boundary_distance = self.loss.compute_derivatives(
                chunk, chunk.compute_eta(coef), hessian_type
            )
            deviance = float(np.add.reduce(chunk.apply_weights(value), None)) if boundary_distance > 0 else np.inf
            gram_blocks = (
                [] if hessian_type is None else chunk.X.compute_gram_blocks(chunk.compute_working_weights(weight))
            )
            return (
                deviance,
                chunk.X.rmatvec(chunk.apply_weights(score)),
                gram_blocks,
                boundary_distance < BOUNDARY_TOLERANCE,
            )

        deviance, score, gram_blocks, is_near_boundary = self.rows.map_reduce(compute_chunk_sums)
        gram = hessian if isinstance(hessian, BlockGram) else self.rows.design.compute_gram(gram_blocks)
        report_deviance(deviance, self.rows.is_in_memory)
        deviance = deviance if math.isfinite(deviance + np.vdot(score, 0 * score)) else np.inf
        return QuadraticApproximation(
            coef, deviance, score, gram, hessian_type is not None or self.is_quadratic, bool(is_near_boundary)
        )

    def linearize_at_eta(
        self, compute_eta: Callable[[Chunk], Array], coef: Array, include_score: bool = True
    ) -> QuadraticApproximation:
        """Return the weighted least squares problem around ``coef``, linearised at the predictor ``compute_eta``.

        That predictor need not lie in the column space. With ``include_score`` the solution is a Fisher scoring step
        from it; otherwise it is the weighted projection of the predictor.
        """

        def compute_chunk_sums(chunk: Chunk) -> tuple[float, Array, list[Array]]:
            eta = compute_eta(chunk)
            _, score, weight, _ = self.loss.compute_derivatives(chunk, eta, HessianType.EXPECTED)
            working_residual = (
                eta
                - chunk.compute_eta(coef)
                + (include_score * score if weight is None else include_score * score / weight)
            )
            weights = chunk.compute_working_weights(weight)
            weighted_residual = working_residual if weights is None else working_residual * weights
            return (
                float(np.vdot(weighted_residual, working_residual)),
                chunk.X.rmatvec(weighted_residual),
                chunk.X.compute_gram_blocks(weights),
            )

        residual_squares, score, gram_blocks = self.rows.map_reduce(compute_chunk_sums)
        return QuadraticApproximation(coef, residual_squares, score, self.rows.design.compute_gram(gram_blocks))


class IterationState(NamedTuple):
    """The argument of the `solve_irls` callback."""

    approximation: QuadraticApproximation
    step: Step
    slow_convergence: bool  # convergence has been linear, not quadratic, for several iterations
    hit_boundary: bool  # the domain boundary has truncated several steps
    is_last: bool


class SolverStatus(Enum):
    """Why the IRLS loop stopped."""

    CONVERGED = "the predicted decrease is negligible"
    ITERATION_LIMIT = "maxiter was reached"
    STALLED = "no step decreases the objective"
    BOUNDARY = "the optimum appears to lie on the boundary of the domain"
    SEPARATED = "infinite coefficients fit some rows perfectly"


@dataclass(eq=False)
class Solution:
    """The result of `solve_irls`. ``approximation`` is from the last pass, a negligible step before ``coef``."""

    coef: Array
    deviance: float
    approximation: QuadraticApproximation
    step_solver: StepSolver
    history: list[float]  # the deviance at each iteration
    status: SolverStatus

    @property
    def converged(self) -> bool:
        return self.status is SolverStatus.CONVERGED


def solve_irls(
    objective: Objective,
    step_solver: StepSolver,
    approximation: QuadraticApproximation,
    control: Control,
    callback: Callable[[IterationState], SolverStatus | None] = lambda iteration_state: None,
) -> Solution:
    """Minimise deviance plus penalty by Newton's method with a backtracking line search.

    Parameters
    ----------
    objective
        Evaluates the quadratic approximation at given coefficients.
    step_solver
        Holds the penalty, updates it, and solves for each step.
    approximation
        The quadratic approximation at the start.
    control
        The stopping rule.
    callback
        Called whenever the Hessian is current. It stops the loop by returning a status.
    """
    hessian_type = HessianType.CLIPPED_OBSERVED if step_solver.is_adaptive else HessianType.OBSERVED
    monitor, history, status = _ConvergenceMonitor(objective, control), [], SolverStatus.ITERATION_LIMIT
    for _ in range(control.maxiter):
        step_solver, approximation, step = _solve_step(objective, step_solver, approximation)
        history.append(approximation.deviance)
        monitor.update(step_solver, approximation, step)

        if approximation.hessian_is_current or not control.require_final_hessian:
            is_converged = monitor.check_convergence(step_solver, approximation, step)
            if requested_status := callback(monitor.describe_progress(approximation, step, is_converged)):
                status = requested_status
                break
            if is_converged:
                may_leave_domain = approximation.near_boundary and objective.has_bounded_domain
                return _build_converged_solution(
                    approximation, None if may_leave_domain else step, step_solver, history
                )

        hessian = approximation.gram if monitor.can_reuse_hessian(step_solver, approximation, step) else hessian_type
        trial, hit_boundary = _backtracking_line_search(objective, step_solver, approximation, step, hessian)
        monitor.boundary_hits += hit_boundary
        if trial is None and approximation.hessian_is_current:
            final_state = IterationState(approximation, step, True, monitor.boundary_hits > 0, True)
            status = callback(final_state) or monitor.classify_stall(approximation, step)
            break
        approximation = trial or objective.evaluate(approximation.coef, hessian_type)
    return Solution(approximation.coef, approximation.deviance, approximation, step_solver, history, status)


def stop_at_boundary(state: IterationState) -> SolverStatus | None:
    """The callback of `solve_irls` for a caller that can use only an interior optimum."""
    return SolverStatus.BOUNDARY if state.hit_boundary else None


def _solve_step(
    objective: Objective, step_solver: StepSolver, approximation: QuadraticApproximation
) -> tuple[StepSolver, QuadraticApproximation, Step]:
    """Update the smoothing parameters and solve for the Newton step, with a safe Hessian if the given one fails."""
    try:
        step_solver = step_solver.update(approximation)
        return step_solver, approximation, step_solver.compute_step(approximation)
    except NotPositiveDefiniteError:
        return step_solver, *_solve_safeguarded_step(objective, step_solver, approximation)


class _ConvergenceMonitor:
    """Tracks the predicted decreases, to decide when to stop and when to reuse the Hessian."""

    def __init__(self, objective: Objective, control: Control) -> None:
        self._objective, self._control = objective, control
        self._decreases, self.boundary_hits = [np.inf], 0

    def update(self, step_solver: StepSolver, approximation: QuadraticApproximation, step: Step) -> None:
        """Record a new iteration."""
        self._iteration = len(self._decreases)
        self._magnitude = abs(approximation.deviance) + step_solver.penalty.evaluate(approximation.coef)
        fitted_squares = float(np.vdot(approximation.coef.T * approximation.gram.diagonal(), approximation.coef.T))
        self._tolerance = self._control.tol**2 * self._magnitude + SQUARED_ROUNDING_ERROR * fitted_squares
        self._rate = step.predicted_decrease / self._decreases[-1] if self._decreases[-1] else 0.0
        self._decreases.append(step.predicted_decrease)

    def check_convergence(self, step_solver: StepSolver, approximation: QuadraticApproximation, step: Step) -> bool:
        """Return whether the step is negligible, has stopped shrinking at rounding level, or is exact."""
        objective, control = self._objective, self._control
        if step.predicted_decrease <= self._tolerance and (
            not objective.reuse_hessian
            or objective.get_max_factor_step(step.change) <= FACTOR_STEP_MULTIPLE * control.tol
        ):
            return True
        if (
            self._rate > STAGNATION_RATE
            and step.predicted_decrease
            <= STAGNATION_DECREASE * self._magnitude + objective.get_decrement_noise_floor(approximation)
        ):
            return True
        is_last = self._iteration == control.maxiter > 1
        if is_last and self._rate > LINEAR_RATE and step.predicted_decrease <= ACCEPTABLE_DECREASE * self._magnitude:
            return True
        return objective.is_quadratic and step_solver.is_step_exact(approximation, step)

    def describe_progress(
        self, approximation: QuadraticApproximation, step: Step, is_converged: bool
    ) -> IterationState:
        """Return the callback's argument."""
        decreases = self._decreases
        is_slow = len(decreases) > MIN_SLOW_ITERATIONS and all(
            decreases[-k] > SLOW_RATE * decreases[-k - 1] for k in (1, 2, 3)
        )
        is_last = is_converged or self._iteration == self._control.maxiter
        return IterationState(approximation, step, is_slow, self.boundary_hits >= MAX_BOUNDARY_HITS, is_last)

    def can_reuse_hessian(self, step_solver: StepSolver, approximation: QuadraticApproximation, step: Step) -> bool:
        """Return whether the next iteration can keep this Hessian. The last one never does."""
        objective, rate = self._objective, self._rate
        if objective.is_quadratic:
            return True
        if not objective.reuse_hessian or step_solver.is_adaptive or self._iteration >= self._control.maxiter - 1:
            return False
        if approximation.hessian_is_current or self._iteration == 1:
            # Predict the rate at which this Hessian would converge.
            rate = max(
                step.predicted_decrease / self._magnitude if self._magnitude else 1.0,
                objective.get_max_factor_step(step.change) ** 2 / 4,
            )
        return rate < MAX_REUSE_RATE and (
            step.predicted_decrease * rate > self._tolerance or not self._control.require_final_hessian
        )

    def classify_stall(self, approximation: QuadraticApproximation, step: Step) -> SolverStatus:
        """Return the status after a failed line search."""
        is_negligible = (
            step.predicted_decrease
            <= ACCEPTABLE_DECREASE * self._magnitude + self._objective.get_decrement_noise_floor(approximation)
        )
        return SolverStatus.CONVERGED if is_negligible else SolverStatus.STALLED


def _build_converged_solution(
    approximation: QuadraticApproximation, step: Step | None, step_solver: StepSolver, history: list[float]
) -> Solution:
    """Apply the last, negligible ``step`` without a data pass. It is None where it could leave the domain."""
    if step is None:
        return Solution(
            approximation.coef, approximation.deviance, approximation, step_solver, history, SolverStatus.CONVERGED
        )
    coef = approximation.coef + step.change
    penalty_increase = step_solver.penalty.evaluate(coef) - step_solver.penalty.evaluate(approximation.coef)
    deviance = approximation.deviance - step.predicted_decrease - penalty_increase
    return Solution(
        coef,
        max(deviance, min(approximation.deviance, 0.0)),
        approximation,
        step_solver,
        history,
        SolverStatus.CONVERGED,
    )


def _solve_safeguarded_step(
    objective: Objective, step_solver: StepSolver, approximation: QuadraticApproximation
) -> tuple[QuadraticApproximation, Step]:
    """Return the approximation and step with the clipped Hessian, plus the smallest ridge that makes it invertible."""
    approximation = objective.evaluate(approximation.coef, HessianType.CLIPPED_OBSERVED)
    gram, diagonal = approximation.gram, approximation.gram.diagonal()
    for ridge in SAFEGUARD_RIDGES:
        approximation.gram = gram.add_diagonal(ridge * np.where(diagonal > 0, diagonal, 1.0))
        try:
            return approximation, step_solver.compute_step(approximation)
        except NotPositiveDefiniteError:
            continue
    raise NotPositiveDefiniteError


def _backtracking_line_search(
    objective: Objective,
    step_solver: StepSolver,
    approximation: QuadraticApproximation,
    step: Step,
    hessian: HessianType | BlockGram,
) -> tuple[QuadraticApproximation | None, bool]:
    """Shorten ``step`` until it lowers the penalised deviance.

    Return the approximation at the accepted point, or None, and whether any trial point was outside the domain.
    """
    initial_value = approximation.deviance + step_solver.penalty.evaluate(approximation.coef)
    max_decrease, hit_boundary = objective.max_relative_decrease * abs(initial_value), False
    length = math.sqrt(max_decrease / step.predicted_decrease) if 0 < max_decrease < step.predicted_decrease else 1.0
    for _ in range(MAX_BACKTRACKS):
        change = step_solver.scale_step(approximation, step, length)
        trial = objective.evaluate(approximation.coef + change, hessian)
        increase = trial.deviance + step_solver.penalty.evaluate(trial.coef) - initial_value
        if increase <= 0 or ((objective.is_quadratic or not step_solver.has_objective) and np.isfinite(increase)):
            return trial, hit_boundary
        noise_floor = RELATIVE_OBJECTIVE_NOISE * abs(initial_value) + objective.get_deviance_noise_floor(approximation)
        if increase < noise_floor:  # possibly rounding error: test the directional derivative instead
            observed_curvature = length * np.vdot(approximation.score - trial.score, change)
            if observed_curvature < MAX_CURVATURE_RATIO * np.vdot(approximation.gram.matvec(change), change):
                return trial, hit_boundary
        hit_boundary |= not np.isfinite(increase)
        length *= (
            0.1 if np.isfinite(increase) and increase > LARGE_INCREASE_RATIO * length * step.predicted_decrease else 0.5
        )
    return None, hit_boundary
