"""IRLS for a family's likelihood in one basis, including optima on the boundary and shape parameters."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..data.rows import Chunk, Dataset, Y
from ..errors import LinferError
from ..linalg.gram import BlockGram, QuadraticApproximation
from ..objective.extended_families import ExtendedFamily
from ..objective.losses import HessianType, Likelihood
from ..runtime import Array
from .estimate import LikelihoodDetails
from .firth import LogisticFirthObjective
from .irls import ACCEPTABLE_DECREASE, Control, IterationState, RowObjective, Solution, SolverStatus, solve_irls
from .nuisance import build_shape_nuisance
from .preconditioning import (
    IllConditionedError,
    Reparameterization,
    compute_centred_basis,
    compute_rank_revealing_basis,
)
from .problem import Problem, SolverOutput, SolverState
from .separation import find_separating_direction
from .shape import JointApproximation, JointObjective, is_near_limit, maximise_over_shape, with_means
from .start import initialize_irls
from .steps.newton import StepSolver

SHAPE_RESTART_THRESHOLD = 0.02  # on the unconstrained scale: a 2% change of theta or the precision
SEPARATION_CHECK_INTERVAL = 4  # iterations between checks while convergence is slow
BARRIER_TOLERANCE_FACTOR = 1e-3  # converts the root of the barrier weight to a tolerance
MAX_BARRIER_ROOT = 1e-3  # caps that root, so that early barrier problems are also solved accurately
ACCEPTABLE_BARRIER = 1e-7  # non-convergence is tolerated at barrier weights this small
INNER_TOLERANCE_FACTOR = 1e-3  # of the squared shape change; IRLS can be inexact while the shape changes
SHAPE_TOLERANCE_MULTIPLE = 100  # of tol: the change at which the shape has converged
MIN_SHAPE_TOLERANCE = 1e-7  # lower limit of that tolerance
BARRIER_WEIGHTS = 10.0 ** -np.arange(1, 11)  # one barrier problem is solved for each


class LikelihoodSolver:
    """Runs IRLS in one basis, repeatedly if a shape parameter or a boundary optimum requires it.

    ``loss`` holds the current value of any shape parameter.
    """

    def __init__(self, problem: Problem, basis: Reparameterization) -> None:
        assert isinstance(problem.loss, Likelihood)
        self.problem = problem
        self.basis = basis
        self.loss = problem.loss
        self.rows = problem.rows.with_design(basis.design)
        self.history: list[float] = []
        self.on_boundary = False
        self.marginal_criterion: float | None = None
        self.dispersion: float | None = None  # if it is not Pearson's
        self.separating_direction: Array | None = None
        self._iterations_until_check = 0  # until the next separation check

    def update_shape(self, solution: Solution, auxiliary: Array) -> Array:
        """Maximise over the shape at the means of ``solution``, and return the auxiliary parameters."""
        family = self.loss.family
        assert isinstance(family, ExtendedFamily)
        if family.has_scale and len(auxiliary) == 1:
            auxiliary = np.append(auxiliary, np.log(solution.deviance / self.rows.nobs + np.finfo(float).tiny))
        auxiliary = maximise_over_shape(with_means(self.rows, family, solution.coef), family, auxiliary)
        family.check_shape_estimate(auxiliary[0])
        self.loss = Likelihood(family.with_unconstrained_shape(auxiliary[0]))
        return auxiliary

    def initialize(
        self, step_solver: StepSolver, loss: Likelihood | None = None
    ) -> tuple[QuadraticApproximation, StepSolver]:
        """Return the initial approximation and step solver. Without ``loss``, any shape has its initial value."""
        family = self.loss.family
        if loss is None and isinstance(family, ExtendedFamily) and family.estimated:
            self.loss = Likelihood(family.with_unconstrained_shape(family.initial_value))
        self._initial_step_solver = step_solver
        approximation, step_solver = initialize_irls(
            RowObjective(self.rows, self.loss),
            self._initial_step_solver,
            self._is_well_conditioned,
            self._validate_gram,
        )
        if self.problem.method == "firth":
            approximation = self._build_objective(self.rows).evaluate(approximation.coef, HessianType.CLIPPED_OBSERVED)
        return approximation, step_solver

    def build_output(self, solution: Solution) -> SolverOutput:
        """Return the estimate at ``solution``, with a covariance from the expected information."""
        loss, is_firth = self.loss, self.problem.method == "firth"
        approximation, deviance = solution.approximation, solution.deviance
        if not loss.has_canonical_link or is_firth or self.on_boundary:
            approximation = RowObjective(self.rows, loss).evaluate(solution.coef, HessianType.EXPECTED)
            deviance = approximation.deviance
        cov_unscaled, shrinkage = solution.step_solver.compute_covariance(approximation.gram, solution.coef)
        state = SolverState(self.rows, self.basis, approximation, solution.step_solver, solution.coef, cov_unscaled)
        state.marginal_criterion = self.marginal_criterion
        estimate = state.to_estimate(loss, deviance, shrinkage, self.history, solution.converged)
        estimate.dispersion = self.dispersion
        if is_firth:
            estimate.penalty += solution.deviance - deviance
        shape_direction = None
        if loss.family.has_correlated_shape:
            state.nuisance, direction = build_shape_nuisance(state.rows, loss, state.coef, cov_unscaled)
            shape_direction = self.basis.to_model_coordinates(direction)
        estimate.details = LikelihoodDetails(self.on_boundary, shape_direction)
        return estimate, state

    def _is_well_conditioned(self, gram: BlockGram) -> bool:
        return self.basis.is_well_conditioned(self.basis.identify_columns(gram, self.problem.penalised), self.rows.size)

    def _validate_gram(self, gram: BlockGram) -> None:
        if not np.isfinite(gram.diagonal().sum()):
            raise LinferError("The squares of some values overflow. Rescale the largest columns or weights.")
        if not self._is_well_conditioned(gram):
            raise IllConditionedError

    def run_irls(
        self, approximation: QuadraticApproximation, step_solver: StepSolver, control: Control | None = None
    ) -> Solution:
        """Run IRLS, checking for separation, and switch to the barrier method if it reaches a finite boundary."""
        loss = self.loss
        finite_boundaries = [boundary for boundary, eta in loss.attainable_bounds.items() if np.isfinite(eta)]

        def check_iteration(iteration_state: IterationState) -> SolverStatus | None:
            if status := self._check_separation(iteration_state):
                return status
            if finite_boundaries and (
                iteration_state.hit_boundary
                or (iteration_state.is_last and iteration_state.approximation.near_boundary)
            ):
                return SolverStatus.BOUNDARY
            is_stalled = iteration_state.hit_boundary and iteration_state.is_last and iteration_state.slow_convergence
            tolerance = ACCEPTABLE_DECREASE * abs(iteration_state.approximation.deviance)
            if is_stalled and iteration_state.step.predicted_decrease > tolerance:
                raise LinferError(
                    f"The likelihood of {loss.family!r} increases until some linear predictor leaves the range of "
                    "the link, so the model has no interior optimum. Choose a link without that limit, such as 'log'."
                )
            return None

        objective = self._build_objective(self.rows)
        solution = solve_irls(objective, step_solver, approximation, control or self.problem.control, check_iteration)
        if solution.status is SolverStatus.BOUNDARY:
            return self._solve_with_log_barrier(approximation.coef, step_solver, finite_boundaries)
        self.history += solution.history
        return solution

    def _build_objective(self, rows: Dataset) -> RowObjective:
        loss = self.loss
        if self.problem.method != "firth":
            return RowObjective(rows, loss)
        if self.problem.omitted is None:
            return LogisticFirthObjective(rows, loss, self.basis.design)
        full_rows = self.problem.rows  # a constrained fit keeps the penalty of the whole model
        return LogisticFirthObjective(
            rows,
            loss,
            compute_rank_revealing_basis(full_rows, compute_centred_basis(full_rows), self.problem.penalised).design,
        )

    def _check_separation(self, iteration_state: IterationState) -> SolverStatus | None:
        """Search for a separating direction if convergence is slow or ends near the boundary."""
        self._iterations_until_check -= 1
        is_suspected = (iteration_state.slow_convergence and self._iterations_until_check <= 0) or (
            iteration_state.is_last and iteration_state.approximation.near_boundary
        )
        if (
            not is_suspected
            or self.problem.method == "firth"
            or not np.isinf(list(self.loss.attainable_bounds.values())).any()
        ):
            return None
        self._iterations_until_check = SEPARATION_CHECK_INTERVAL
        problem, basis = self.problem, self.basis
        coef = basis.to_model_coordinates(iteration_state.approximation.coef[: basis.design.size])  # without shapes
        step = basis.to_model_coordinates(iteration_state.step.change[: basis.design.size])
        excluded = basis.omitted | basis.null_space.aliased | problem.penalised
        self.separating_direction = find_separating_direction(
            problem.rows, self.loss, coef, step, excluded, problem.precision
        )
        return None if self.separating_direction is None else SolverStatus.SEPARATED

    def _solve_with_log_barrier(self, coef: Array, step_solver: StepSolver, finite_boundaries: list[float]) -> Solution:
        """Approach an optimum on the boundary from the interior, with a decreasing barrier weight.

        Shifting a response inwards from an attainable boundary by ``t`` adds a logarithmic barrier of weight ``t``.
        """
        response_scale = min(self.rows.map_reduce(lambda chunk: chunk.y.sum()) / self.rows.size or 1.0, 1.0)

        def shift_response(chunk: Chunk, shift: float) -> Array:
            inward_shift = np.where(chunk.y == 0, shift, -shift)
            return np.where(np.isin(chunk.y, finite_boundaries), chunk.y + inward_shift, chunk.y)

        for barrier in BARRIER_WEIGHTS:
            shifted_response = self.rows.compute_column(partial(shift_response, shift=barrier * response_scale))
            objective = self._build_objective(self.rows.with_columns({Y: shifted_response}))
            control = replace(self.problem.control, tol=min(barrier**0.5, MAX_BARRIER_ROOT) * BARRIER_TOLERANCE_FACTOR)
            approximation = objective.evaluate(coef, HessianType.OBSERVED)
            solution = solve_irls(
                objective,
                step_solver,
                approximation,
                control,
                self._check_separation,
            )
            coef, step_solver = solution.approximation.coef, solution.step_solver
            self.history += solution.history
            if solution.status is SolverStatus.SEPARATED or (not solution.converged and barrier > ACCEPTABLE_BARRIER):
                return solution
        self.on_boundary = solution.approximation.near_boundary
        return replace(solution, coef=coef, status=SolverStatus.CONVERGED)

    def estimate_shape(self, approximation: QuadraticApproximation, step_solver: StepSolver) -> Solution:
        """Maximise the likelihood over the coefficients and the family's shape parameter.

        The shape is first fitted at fixed means, and Newton's method in all parameters continues from there. Where
        that does not apply (a bounded link, a shape at its limit, GCV or kernel smooths), the two fits alternate.
        """
        family, control = self.loss.family, self.problem.control
        assert isinstance(family, ExtendedFamily)
        auxiliary, shape_change = np.array([family.initial_value]), 1.0
        is_joint = self.problem.smoothing is None and self.loss.has_unbounded_domain
        for _ in range(control.maxiter):
            inner_control = replace(control, tol=max(control.tol, INNER_TOLERANCE_FACTOR * shape_change**2))
            solution = self.run_irls(approximation, step_solver, inner_control)
            is_stable = shape_change <= max(SHAPE_TOLERANCE_MULTIPLE * control.tol, MIN_SHAPE_TOLERANCE)
            if is_stable or not solution.converged:
                return solution
            previous_shape, auxiliary = auxiliary[0], self.update_shape(solution, auxiliary)
            shape_change = min(abs(auxiliary[0] - previous_shape), 1.0)
            if is_joint and not is_near_limit(family, auxiliary[0]):
                if joint_solution := self._run_joint_newton(family, np.append(solution.coef, auxiliary)):
                    return joint_solution
                is_joint = False
            # A shape that overstates the noise drives `sp` to where the criterion is flat, and the search cannot
            # recover from there. It therefore restarts until the shape has stabilised.
            step_solver = self._initial_step_solver if shape_change > SHAPE_RESTART_THRESHOLD else solution.step_solver
            approximation = RowObjective(self.rows, self.loss).evaluate(solution.coef, HessianType.CLIPPED_OBSERVED)
        return replace(solution, status=SolverStatus.ITERATION_LIMIT)

    def _run_joint_newton(self, family: ExtendedFamily, start: Array) -> Solution | None:
        """Return the solution from ``start`` (coefficients, then auxiliary parameters), or None if none is interior."""
        objective, size = JointObjective(self.rows, self.loss), self.rows.design.size

        def check_iteration(iteration_state: IterationState) -> SolverStatus | None:
            approximation = iteration_state.approximation
            assert isinstance(approximation, JointApproximation)
            self.history.append(approximation.family_deviance)
            if is_near_limit(family, approximation.coef[size]) or iteration_state.hit_boundary:
                return SolverStatus.BOUNDARY
            return self._check_separation(iteration_state)

        approximation = objective.evaluate(start, HessianType.OBSERVED)
        solution = solve_irls(objective, StepSolver(), approximation, self.problem.control, check_iteration)
        if solution.status not in (SolverStatus.CONVERGED, SolverStatus.SEPARATED):
            return None
        family.check_shape_estimate(solution.coef[size])
        self.loss = Likelihood(family.with_unconstrained_shape(solution.coef[size]))
        return replace(solution, coef=solution.coef[:size])
