"""IRLS for a loss on several linear predictors: their coordinates, starting values and covariance."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from ..data.rows import Dataset
from ..linalg.design import Design
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import Covariance, QuadraticApproximation
from ..linalg.stacked import StackedDesign, map_shared
from ..objective.losses import HessianType
from ..objective.penalties import Penalty
from ..runtime import Array
from .estimate import Estimate
from .irls import Control, RowObjective, Solution, SolverStatus, solve_irls
from .preconditioning import NullSpace, Reparameterization, compute_centred_basis, compute_rank_revealing_basis
from .problem import Problem, SolverOutput, SolverState
from .steps.newton import StepSolver

MIN_RANK_CHECK_ROWS, RANK_CHECK_ROWS_PER_COLUMN = 20_000, 200  # size of the subsample that is checked for full rank
MAX_START_DEVIANCE = 10  # per unit weight; a given start with a larger deviance is discarded
MIN_ROWS_TO_SUBSAMPLE = 20_000  # fewer in-memory rows are started at zero
SUBSAMPLE_DIVISOR, SUBSAMPLE_ROWS_PER_COLUMN, MAX_SUBSAMPLE_ROWS = 16, 100, 65_536  # size of the starting subsample
SUBSAMPLE_MAXITER = 12  # the subsample's fit is only a starting value
MAX_DEVIANCE_RATIO, DEVIANCE_SLACK = 1.5, 0.01  # allowed excess of the full deviance over the subsample's, rescaled
MIN_SUBSAMPLE_RATIO = 4  # rows per subsample row; in memory, a larger subsample saves no time
SUBSAMPLE_TOLERANCE = 0.1  # relative to the sampling error of the subsample, sqrt(columns / rows)


class StackedBasis(Reparameterization):
    """A reparameterisation of each linear predictor."""

    def __init__(self, predictors: list[Reparameterization]) -> None:
        self.predictors = predictors
        self.is_rank_revealing = any(basis.is_rank_revealing for basis in predictors)
        self.model: StackedDesign = StackedDesign([basis.model for basis in predictors])
        self.design: StackedDesign = StackedDesign([basis.design for basis in predictors])
        self.omitted = np.concatenate([basis.omitted for basis in predictors])
        self.untransformed_mask = np.concatenate([basis.untransformed_mask for basis in predictors])
        null_spaces = [basis.null_space for basis in predictors]
        self.null_space = NullSpace(
            aliased=np.concatenate([space.aliased for space in null_spaces]),
            empty=np.concatenate([space.empty for space in null_spaces]),
            vectors=block_diag(*(space.vectors for space in null_spaces)),
            tolerance=np.concatenate([space.tolerance for space in null_spaces]),
        )

    def to_model_coordinates(self, coef: Array) -> Array:
        parts = zip(self.predictors, self.design.split(coef), strict=True)
        return np.concatenate([basis.to_model_coordinates(part) for basis, part in parts])

    def scatter(self, values: Array) -> Array:
        parts = zip(self.predictors, self.design.split(values), strict=True)
        return np.concatenate([basis.scatter(part) for basis, part in parts])

    def gather(self, values: Array) -> Array:
        parts = zip(self.predictors, self.model.split(values.T), strict=True)
        return np.concatenate([basis.gather(part.T) for basis, part in parts], axis=-1)

    def compute_initial_coef(self, problem: Problem) -> Array:
        """Return the least squares equivalent of ``problem.options["start"]`` in this basis, or zeros without one."""
        if "start" not in problem.options:
            return np.zeros(self.design.size)
        inverses = map_shared(
            lambda basis: np.linalg.pinv(basis.to_model_coordinates(np.eye(basis.design.size))), self.predictors
        )
        parts = zip(inverses, self.model.split(problem.options["start"]), strict=True)
        return np.concatenate([inverse @ part for inverse, part in parts])


def build_stacked_basis(problem: Problem, predictor_rows: list[Dataset] | None = None) -> StackedBasis:
    """Return a basis that is well conditioned in each of ``predictor_rows``, which default to the problem's rows.

    ``problem.terms`` and ``problem.precision`` describe the first predictor.
    """
    stacked = problem.rows.design
    assert isinstance(stacked, StackedDesign)

    def build_basis(item: tuple[Design, Array, Array, Dataset]) -> Reparameterization:
        design, omitted, penalised, rows = item
        rows = rows.with_design(design)
        precision, terms = (problem.precision, problem.terms) if design is stacked.predictors[0] else (None, ())
        basis = compute_centred_basis(rows, omitted, precision)
        # If a subsample has full rank, so do all the rows.
        subsample_size = max(MIN_RANK_CHECK_ROWS, RANK_CHECK_ROWS_PER_COLUMN * design.size)
        subsample = rows.draw_subsample(subsample_size).with_design(basis.design)
        if basis.is_well_conditioned(basis.identify_columns(subsample.compute_gram(), penalised), subsample.size):
            return basis
        return compute_rank_revealing_basis(rows, basis, penalised, precision, terms)

    omitted_masks = stacked.split(np.zeros(stacked.size, bool) if problem.omitted is None else problem.omitted)
    predictor_rows = predictor_rows or [problem.rows] * len(omitted_masks)
    items = list(zip(stacked.predictors, omitted_masks, stacked.split(problem.penalised), predictor_rows, strict=True))
    return StackedBasis(map_shared(build_basis, items, lambda item: (id(item[0]), item[1].tobytes())))


def minimise_stacked_loss(problem: Problem) -> SolverOutput:
    """Minimise a smooth loss that is finite at zero coefficients and has a finite minimiser."""
    basis = build_stacked_basis(problem)
    objective = RowObjective(problem.rows.with_design(basis.design), problem.loss)
    solution = solve_irls(objective, StepSolver(), initialize_predictors(objective, basis, problem), problem.control)
    return build_solver_output(objective, basis, solution)


def build_solver_output(
    objective: RowObjective, basis: StackedBasis, solution: Solution
) -> tuple[Estimate, SolverState]:
    """Return the estimate, with the inverse of the observed information as its covariance."""
    try:
        cov_unscaled = solution.step_solver.compute_information(solution.approximation.gram).inverse
    except NotPositiveDefiniteError:
        cov_unscaled, solution.status = Covariance(np.full((len(solution.coef), 1), np.nan)), SolverStatus.STALLED
    state = SolverState(
        objective.rows, basis, solution.approximation, solution.step_solver, solution.coef, cov_unscaled
    )
    ridge = solution.step_solver.penalty.ridge
    shrinkage = np.zeros(len(solution.coef)) if ridge is None else ridge * cov_unscaled.variances
    estimate = state.to_estimate(objective.loss, solution.deviance, shrinkage, solution.history, solution.converged)
    return estimate, state


def initialize_predictors(objective: RowObjective, basis: StackedBasis, problem: Problem) -> QuadraticApproximation:
    """Return the approximation at the problem's start, or at an automatic one if that is absent or poor."""
    if "start" in problem.options:
        approximation = objective.evaluate(basis.compute_initial_coef(problem), HessianType.OBSERVED)
        if approximation.deviance < MAX_START_DEVIANCE * objective.rows.weight_sum:
            return approximation
    return _initialize_automatically(objective)


def _initialize_automatically(objective: RowObjective) -> QuadraticApproximation:
    """Return the initial approximation: at zero or, with many rows, at a subsample's fit under a weak ridge."""
    rows, zeros = objective.rows, np.zeros(objective.rows.design.size)
    target_size = max(rows.size // SUBSAMPLE_DIVISOR, SUBSAMPLE_ROWS_PER_COLUMN * len(zeros))
    if rows.is_in_memory and (MIN_SUBSAMPLE_RATIO * target_size > rows.size or rows.size < MIN_ROWS_TO_SUBSAMPLE):
        return objective.evaluate(zeros, HessianType.OBSERVED)
    subsample_size = min(target_size, max(MAX_SUBSAMPLE_ROWS, SUBSAMPLE_ROWS_PER_COLUMN * len(zeros)))
    subsample_objective = replace(objective, rows=rows.draw_subsample(subsample_size).materialize())
    approximation = subsample_objective.evaluate(zeros, HessianType.OBSERVED)
    gram_diagonal = approximation.gram.diagonal()
    prior = Penalty(np.where(gram_diagonal == 0, 1.0, gram_diagonal / subsample_objective.rows.size))
    solution = solve_irls(
        subsample_objective,
        StepSolver(prior),
        approximation,
        Control(SUBSAMPLE_MAXITER, SUBSAMPLE_TOLERANCE * np.sqrt(len(zeros) / subsample_objective.rows.size)),
    )
    approximation = objective.evaluate(solution.coef, HessianType.OBSERVED)
    deviance_limit = MAX_DEVIANCE_RATIO * solution.deviance * rows.weight_sum / subsample_objective.rows.weight_sum
    is_unrepresentative = not approximation.deviance < deviance_limit + DEVIANCE_SLACK * rows.weight_sum
    return objective.evaluate(zeros, HessianType.OBSERVED) if is_unrepresentative else approximation
