"""The fit of an additive model: a rough start, the marginal likelihood's optimum, and the final fit there."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..objective.extended_families import ExtendedFamily
from ..objective.losses import HessianType
from .irls import RowObjective, Solution, SolverStatus
from .likelihood_solver import LikelihoodSolver
from .marginal.smooths import WORKING_CONTROL, select_smoothness
from .steps.newton import StepSolver

SHAPE_START_TOLERANCE = 1e-3  # of a fit that only supplies the means for a first shape


def fit_additive_model(solver: LikelihoodSolver, step_solver: StepSolver) -> Solution | None:
    """Select ``sp`` and any shape by the marginal likelihood, ignoring constraints, and fit with them fixed.

    None means that the working model's criterion should select them: because it is the same one or was asked for, or
    because Laplace's approximation does not hold, as on the boundary of the mean's range.
    """
    smoothing = step_solver.smoothing
    if smoothing is None or not _needs_marginal_likelihood(solver, step_solver):
        return None
    start = _fit_working_model(solver, StepSolver(smoothing=smoothing))
    if start.status is SolverStatus.SEPARATED:
        return start
    rows, control = solver.rows, solver.problem.control
    optimum = None if solver.on_boundary else select_smoothness(rows, smoothing, solver.loss, start, control)
    if optimum is None:
        solver.history, solver.on_boundary = [], False
        return None
    solver.loss, mode, fixed_solver = optimum.loss, optimum.evaluation.mode, step_solver.fix_smoothness(optimum.sp)
    solver.marginal_criterion = optimum.evaluation.value
    if optimum.loss.estimates_nuisance and optimum.loss.family.has_scale:  # Tweedie's, as in mgcv
        solver.dispersion = optimum.evaluation.likelihood.layout.get_scale(optimum.evaluation.point)
    objective, approximation = RowObjective(rows, optimum.loss), mode.approximation
    if smoothing.constraints is not None:  # a constrained step from any point is feasible
        coef = approximation.coef + fixed_solver.compute_step(approximation).change
        approximation = objective.evaluate(coef, HessianType.OBSERVED)
    elif optimum.loss.estimates_nuisance:
        approximation = objective.evaluate(mode.coef, HessianType.OBSERVED)
    if smoothing.backfit is not None or not np.isfinite(approximation.deviance):
        approximation, fixed_solver = solver.initialize(fixed_solver, optimum.loss)
    solution = solver.run_irls(approximation, fixed_solver)
    return optimum.complete(solution, smoothing)


def _needs_marginal_likelihood(solver: LikelihoodSolver, step_solver: StepSolver) -> bool:
    smoothing, diagonal_slice = step_solver.smoothing, solver.basis.design.layout.diagonal_slice
    if smoothing is None or smoothing.criterion == "gcv" or not step_solver.has_objective:
        return False
    if diagonal_slice is not None and smoothing.penalised[diagonal_slice].any():  # a large penalised factor
        return False
    if solver.loss.is_quadratic:
        return smoothing.criterion == "ml" and bool(smoothing.free.any())
    return bool(smoothing.free.any()) or solver.loss.estimates_nuisance


def _fit_working_model(solver: LikelihoodSolver, step_solver: StepSolver) -> Solution:
    """Return a rough fit with the working model's ``sp``, and set any shape of ``solver`` from its means."""
    start = solver.initialize(step_solver)
    family = solver.loss.family
    if not (isinstance(family, ExtendedFamily) and family.estimated):
        return solver.run_irls(*start, WORKING_CONTROL)
    solution = solver.run_irls(*start, replace(WORKING_CONTROL, tol=SHAPE_START_TOLERANCE))
    if solution.status is SolverStatus.SEPARATED:
        return solution
    # The initial shape can overstate the noise by orders of magnitude, so the smoothness is selected once more.
    auxiliary = solver.update_shape(solution, np.array([family.initial_value]))
    approximation = RowObjective(solver.rows, solver.loss).evaluate(solution.coef, HessianType.CLIPPED_OBSERVED)
    solution = solver.run_irls(approximation, step_solver, replace(WORKING_CONTROL, tol=SHAPE_START_TOLERANCE))
    if solution.status is not SolverStatus.SEPARATED:
        solver.update_shape(solution, auxiliary)
    return solution
