"""Nonlinear least squares by the IRLS loop, in which each approximation linearises the mean function."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..data.rows import Chunk, Dataset
from ..errors import LinferError, format_list
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..linalg.nonlinear_design import JacobianMatrix, NonlinearDesign
from ..objective.families import Gaussian
from ..objective.losses import HessianType, Likelihood
from ..objective.robust import MEstimatorLoss
from ..progress import report_deviance
from ..runtime import Array
from .irls import Control, IterationState, RowObjective, Solution, SolverStatus, solve_irls
from .preconditioning import compute_centred_basis
from .problem import Problem, SolverOutput, SolverState
from .robust import compute_huber_covariance, compute_mad_scale, iterate_m_estimator
from .steps.damping import LevenbergMarquardt, ProjectedGaussNewton, compute_minimum_norm_step, compute_scaled_spectrum
from .steps.newton import StepSolver

SQUARED_PARAMETER_NOISE = 1e-29  # squared relative rounding error of the parameters, with a margin
MIN_PILOT_ROWS_IN_MEMORY = 40_000  # above this, in-memory data is first fitted on a subsample
MIN_PILOT_ROWS_PER_PARAMETER = 2000  # a further condition for that pilot fit
MIN_PILOT_ROWS_PARTITIONED = 2000  # the threshold for partitioned data
SUBSAMPLE_DIVISOR = 64  # the pilot fit uses one row in this many
SUBSAMPLE_SIZE_CAP = 65_536  # upper limit of that proportional size
SUBSAMPLE_ROWS_PER_PARAMETER = 200  # lower limit of the subsample size
PILOT_TOLERANCE = 1e-3  # the pilot fit is only a start
STAGNATION_WINDOW = 15  # iterations over which the deviance must decrease
STAGNATION_TOLERANCE = 1e-13  # the smallest relative decrease over that window
MAX_FIRST_ATTEMPT_ITERATIONS = 200  # before other scalings are tried
DEVIANCE_TIE_TOLERANCE = 1e-9  # solutions this close in relative deviance are equally good
PROFILE_OFFSET = 1e-4  # in standard errors; distance of the comparison points from a suspected kink
PROFILE_MAXITER = 30  # for each fit with one parameter fixed
PROFILE_TOLERANCE = 1e-10  # those fits must resolve very small differences in deviance
MIN_RELATIVE_EFFECT = 1e-6  # of a parameter on the fit, relative to the residual norm
MIN_SCALED_EIGENVALUE = 1e-13  # a scaled Hessian with a smaller eigenvalue is singular
EIGENVALUE_FLOOR = 1e-15  # keeps the first factor finite
REFINEMENT_THRESHOLD = 1e-7  # a smaller scaled eigenvalue triggers the second pass
REFINED_EIGENVALUE_FLOOR = 1e-30  # keeps the refined factor finite
MAX_INFLATION_AUTODIFF = 1e10  # of a standard error by collinearity, with exact derivatives
MAX_INFLATION_FINITE_DIFFERENCES = 1e8  # the same limit with numerical derivatives
REPORTED_INFLATION_RATIO = 1e-4  # the error names parameters within this ratio of the largest inflation


@dataclass(eq=False)
class NonlinearObjective(RowObjective):
    """The loss of a nonlinear mean function.

    With ``use_exact_hessian``, the observed Hessian includes the function's second derivatives. The parameters in
    ``linear_mask``, if any, are solved for at every evaluation (variable projection).
    """

    use_exact_hessian: bool = False
    linear_mask: Array | None = None
    is_quadratic = reuse_hessian = has_bounded_domain = False
    max_relative_decrease = np.inf

    @property
    def design(self) -> NonlinearDesign:
        assert isinstance(self.rows.design, NonlinearDesign)
        return self.rows.design

    def get_decrement_noise_floor(self, approximation: QuadraticApproximation) -> float:
        return SQUARED_PARAMETER_NOISE * float(approximation.coef**2 @ approximation.gram.diagonal())

    def get_deviance_noise_floor(self, approximation: QuadraticApproximation) -> float:
        return self.get_decrement_noise_floor(approximation)

    def evaluate(self, coef: Array, hessian: HessianType | BlockGram) -> QuadraticApproximation:
        approximation = self._linearize(coef.clip(self.design.lower_bounds, self.design.upper_bounds), hessian)
        if self.linear_mask is None or not np.isfinite(approximation.deviance):
            return approximation
        projected_coef = approximation.coef + compute_minimum_norm_step(approximation, self.linear_mask)
        return self._linearize(projected_coef.clip(self.design.lower_bounds, self.design.upper_bounds), hessian)

    def _linearize(self, coef: Array, hessian: HessianType | BlockGram) -> QuadraticApproximation:
        hessian_type = hessian if isinstance(hessian, HessianType) else HessianType.CLIPPED_OBSERVED

        def compute_chunk_sums(chunk: Chunk) -> tuple[float, Array, Array]:
            jacobian = chunk.X
            assert isinstance(jacobian, JacobianMatrix)
            jacobian.columns  # noqa: B018  (also computes the function value)
            value, score, weight, _ = self.loss.compute_derivatives(chunk, chunk.compute_eta(coef), hessian_type)
            weighted_score, weights = chunk.apply_weights(score), chunk.compute_working_weights(weight)
            gram = (
                np.dot(jacobian.dense, jacobian.dense.T)
                if weights is None
                else jacobian.compute_gram_blocks(weights)[0]
            )
            deviance, total_score = chunk.weighted_sum(value), jacobian.rmatvec(weighted_score)
            if self.use_exact_hessian and hessian_type is HessianType.OBSERVED:
                gram = gram - jacobian.compute_weighted_hessian(weighted_score)
            return deviance, total_score, gram

        deviance, score, gram = self.rows.with_design(self.design.with_params(coef)).map_reduce(compute_chunk_sums)
        report_deviance(deviance, self.rows.is_in_memory)
        return QuadraticApproximation(
            coef, deviance if np.isfinite(deviance + gram.sum()) else np.inf, score, BlockGram(gram)
        )


def solve_nonlinear_least_squares(problem: Problem) -> SolverOutput:
    """Solve least squares from the design's initial parameters, then the robust loss, if any, from that solution.

    On large data, a fit to a subsample provides the start.
    """
    rows, loss, control = problem.rows, problem.loss, problem.control
    objective = NonlinearObjective(rows, Likelihood(Gaussian()), problem.method == "newton")
    design, is_damped = objective.design, problem.method == "lm"
    start = design.params
    in_memory_threshold = max(MIN_PILOT_ROWS_IN_MEMORY, MIN_PILOT_ROWS_PER_PARAMETER * design.size)
    if rows.size > (in_memory_threshold if rows.is_in_memory else MIN_PILOT_ROWS_PARTITIONED):
        proportional_size = min(rows.size // SUBSAMPLE_DIVISOR, SUBSAMPLE_SIZE_CAP)
        subsample_size = max(proportional_size, SUBSAMPLE_ROWS_PER_PARAMETER * design.size)
        subsample_objective = replace(objective, rows=rows.draw_subsample(subsample_size))
        subsample_solution = _minimise_with_restarts(
            subsample_objective, start, replace(control, tol=PILOT_TOLERANCE), is_damped
        )
        start = subsample_solution.coef if _is_identified(subsample_solution, design) else start
    solution = _minimise_with_restarts(objective, start, control, is_damped)
    if isinstance(loss, MEstimatorLoss):
        robust_objective = replace(objective, loss=loss, use_exact_hessian=False)
        solution, loss = iterate_m_estimator(
            robust_objective,
            ProjectedGaussNewton(design),
            solution.coef,
            control,
            None if loss.fixed_scale else compute_mad_scale,
        )
    coef = solution.coef.clip(design.lower_bounds, design.upper_bounds)
    rows = rows.with_design(design.with_params(coef))
    approximation = (
        solution.approximation
        if loss.is_quadratic and not objective.use_exact_hessian
        else replace(objective, rows=rows).evaluate(coef, HessianType.CLIPPED_OBSERVED)
    )
    cov_unscaled = _compute_covariance(
        rows, approximation, solution.converged and bool((design.lower_bounds < design.upper_bounds).all())
    )
    state = SolverState(rows, compute_centred_basis(rows), approximation, StepSolver(), coef, cov_unscaled)
    if isinstance(loss, MEstimatorLoss):
        estimate, state = compute_huber_covariance(state, solution, loss, False)
    else:
        estimate = state.to_estimate(loss, solution.deviance, 0 * coef, solution.history, solution.converged)
    return estimate, state


def _minimise_with_restarts(objective: NonlinearObjective, start: Array, control: Control, is_damped: bool) -> Solution:
    """Minimise from ``start``. If damped steps stall or end unidentified, retry with other parameter scalings."""
    design = objective.design

    def run_solver(objective: NonlinearObjective, step_solver: ProjectedGaussNewton, maxiter: int) -> Solution:
        approximation = objective.evaluate(start, HessianType.OBSERVED)
        if not np.isfinite(approximation.deviance):
            return Solution(start, np.inf, approximation, step_solver, [np.inf], SolverStatus.STALLED)
        history: list[float] = []

        def check_stagnation(iteration_state: IterationState) -> SolverStatus | None:
            history.append(iteration_state.approximation.deviance)
            if (
                len(history) > STAGNATION_WINDOW
                and not iteration_state.is_last
                and history[-STAGNATION_WINDOW] - history[-1] <= STAGNATION_TOLERANCE * history[-1]
            ):
                return SolverStatus.STALLED
            return None

        solution = solve_irls(
            objective, step_solver, approximation, replace(control, maxiter=maxiter), check_stagnation
        )
        return (
            solution
            if solution.converged or solution.history[-1:] == history[maxiter - 1 :]
            else _check_nonsmooth_minimum(objective, solution)
        )

    if not is_damped:
        return run_solver(objective, ProjectedGaussNewton(design), control.maxiter)
    solutions = [run_solver(objective, LevenbergMarquardt(design), min(control.maxiter, MAX_FIRST_ATTEMPT_ITERATIONS))]
    linear_mask = np.array(design.function.linear) & np.isinf(design.lower_bounds) & np.isinf(design.upper_bounds)
    fallbacks = [(objective, LevenbergMarquardt(design, True)), (objective, LevenbergMarquardt(design))]
    if 0 < linear_mask.sum() < design.size:
        fallbacks.insert(
            0, (replace(objective, linear_mask=linear_mask), LevenbergMarquardt(design, True, linear_mask))
        )
    for fallback_objective, step_solver in fallbacks:
        latest, min_deviance = solutions[-1], min(solution.deviance for solution in solutions)
        if _is_identified(latest, design) and latest.deviance <= min_deviance * (1 + DEVIANCE_TIE_TOLERANCE):
            return latest
        solutions.append(run_solver(fallback_objective, step_solver, control.maxiter))
    return min(solutions, key=lambda solution: solution.deviance * (1 - DEVIANCE_TIE_TOLERANCE * solution.converged))


def _check_nonsmooth_minimum(objective: NonlinearObjective, stalled_solution: Solution) -> Solution:
    """Return the minimum if it is non-differentiable in one parameter, as in segmented regression.

    Each nonlinear parameter is fixed in turn at its value and on either side. If none is at a local minimum of its
    profile, return ``stalled_solution``.
    """
    design, coef = objective.design, stalled_solution.coef

    def solve_with_fixed_parameter(j: int, value: float) -> Solution:
        start, lower_bounds, upper_bounds = (
            np.where(np.arange(design.size) == j, value, values)
            for values in (coef, design.lower_bounds, design.upper_bounds)
        )
        constrained_design = replace(design, lower_bounds=lower_bounds, upper_bounds=upper_bounds)
        constrained_objective = NonlinearObjective(objective.rows.with_design(constrained_design), objective.loss)
        return solve_irls(
            constrained_objective,
            ProjectedGaussNewton(constrained_design),
            constrained_objective.evaluate(start, HessianType.CLIPPED_OBSERVED),
            Control(PROFILE_MAXITER, PROFILE_TOLERANCE),
        )

    standard_errors = np.sqrt(
        stalled_solution.deviance / (objective.rows.nobs * np.abs(stalled_solution.approximation.gram.diagonal()))
    )
    for j in np.flatnonzero(~np.array(design.function.linear) & np.isfinite(standard_errors)).tolist():
        best = solve_with_fixed_parameter(j, coef[j])
        below = solve_with_fixed_parameter(j, coef[j] - PROFILE_OFFSET * standard_errors[j])
        above = solve_with_fixed_parameter(j, coef[j] + PROFILE_OFFSET * standard_errors[j])
        if best.converged and best.deviance < min(below.deviance, above.deviance):
            return replace(best, history=stalled_solution.history + best.history)
    return stalled_solution


def _is_identified(solution: Solution, design: NonlinearDesign) -> bool:
    """Return whether ``solution`` converged to a point where every free parameter is locally identified."""
    approximation = solution.approximation
    column_norms = np.sqrt(np.abs(approximation.gram.diagonal()))
    free_mask = ProjectedGaussNewton(design).find_free_parameters(approximation)
    if not solution.converged:
        return False
    is_negligible = column_norms * np.abs(approximation.coef) < MIN_RELATIVE_EFFECT * np.sqrt(approximation.deviance)
    if is_negligible[free_mask & (approximation.coef != 0)].any():
        return False
    return bool(
        column_norms[free_mask].all()
        and compute_scaled_spectrum(approximation, free_mask, column_norms)[0].min(initial=1) > MIN_SCALED_EIGENVALUE
    )


def _compute_covariance(rows: Dataset, approximation: QuadraticApproximation, check_identification: bool) -> Covariance:
    """Return the inverse of ``J'WJ``. If that is ill-conditioned, a second pass recovers the lost precision.

    With ``check_identification``, raise `LinferError` if the data do not identify some parameter.
    """
    design, column_norms = rows.design, np.sqrt(approximation.gram.diagonal())
    assert isinstance(design, NonlinearDesign)
    if not np.isfinite(approximation.deviance):
        return Covariance(np.full((design.size, 1), np.nan))
    column_norms = np.where(column_norms > 0, column_norms, 1.0)
    eigenvalues, left_factor, _ = compute_scaled_spectrum(approximation, np.ones(design.size, bool), column_norms)
    left_factor = left_factor / np.sqrt(np.maximum(eigenvalues, EIGENVALUE_FLOOR))
    if eigenvalues[0] < REFINEMENT_THRESHOLD:
        eigenvalues, eigenvectors = np.linalg.eigh(
            rows.map_reduce(
                lambda chunk: np.dot(chunk.apply_weights(whitened := chunk.X.matvec(left_factor)), whitened.T)
            )
        )
        left_factor = left_factor @ eigenvectors / np.sqrt(np.maximum(eigenvalues, REFINED_EIGENVALUE_FLOOR))
    inflation = np.linalg.norm(left_factor, axis=1) * column_norms
    max_inflation = MAX_INFLATION_AUTODIFF if design.has_autodiff else MAX_INFLATION_FINITE_DIFFERENCES
    if check_identification and inflation.max() > max_inflation:
        is_unidentified = inflation > REPORTED_INFLATION_RATIO * inflation.max()
        parameter_values = ", ".join(
            f"{name} = {value:.4g}" for name, value in zip(design.function.parameters, approximation.coef, strict=True)
        )
        unidentified_names = np.array(design.function.parameters)[is_unidentified].tolist()
        raise LinferError(
            f"The data cannot identify {format_list(unidentified_names)}: at {parameter_values}, "
            + ("a change in one can be compensated by the others" if is_unidentified.sum() > 1 else "it has no effect")
            + ". Remove a parameter from the model, or give a better start."
        )
    return Covariance(left_factor)
