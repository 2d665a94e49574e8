"""Maximum likelihood for a `Distribution`, whose likelihood need not be concave or have a finite maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from ..data.rows import Chunk, Dataset
from ..errors import LinferError
from ..linalg.gram import BlockGram, QuadraticApproximation
from ..linalg.stacked import StackedDesign, get_pair_index, map_shared
from ..objective.distributions.base import Distribution
from ..objective.losses import HessianType
from ..objective.penalties import NO_PENALTY, Penalty
from ..runtime import Array
from .estimate import Estimate, Separation
from .irls import Control, IterationState, RowObjective, Solution, SolverStatus, solve_irls
from .marginal.optimiser import make_positive_definite
from .marginal.smooths import select_smoothness
from .multi_predictor import StackedBasis, build_stacked_basis
from .problem import Problem, SolverOutput, SolverState
from .smoothing import Smoothing
from .steps.newton import Step, StepSolver

MAX_STEP_LENGTH = 1.0  # root mean square over the rows, in units of a row's initial standard error
STEP_GROWTH = 0.25  # a step may also be this fraction of the distance from the start
LIMIT_DECREASE = 1e-8  # a slow search whose steps gain less has reached the limit at infinity
MIN_SIGNED_STEP = 0.05  # relative to the largest; a coefficient that moves less is undetermined, and not infinite
MAX_SURROGATE_ITERATIONS = 6
UNCONVERGED_MARGIN = 1e-3  # a search that has not converged must be this much better to be preferred
LIMIT_INFORMATION_RATIO = 1e-6  # to the initial information; a direction with less is unbounded
MIN_LOADING = 1e-4  # of a coefficient in such a direction, relative to the largest
LIMIT_DIRECTION_SCALE = 1e-200  # the coefficients are already at the limit, so no row's predictor is set to infinity
MIN_ROWS_TO_SUBSAMPLE, SUBSAMPLE_DIVISOR = 20_000, 16
SUBSAMPLE_ROWS_PER_COLUMN, MAX_SUBSAMPLE_ROWS = 100, 30_000
START_CONTROL = Control(40, 1e-3)  # of a fit that is only a start
WORKING_ROUNDS = 3  # of selecting the smoothness on the working model, as a start
WORKING_DEVIANCE = 10.0  # per observation; the criterion needs a positive deviance, and uses only its changes


@dataclass(eq=False)
class ModifiedNewton(StepSolver):
    """Newton's step with the magnitudes of the Hessian's eigenvalues, and a limited length under ``metric``.

    The limit is 1 near ``origin`` and grows with the distance from it, so that a limit at infinity is reached.
    """

    metric: Array | None = None
    origin: Array | None = None

    def compute_information(self, gram: BlockGram) -> BlockGram:
        return BlockGram(make_positive_definite(super().compute_information(gram).to_array()))

    def scale_step(self, approximation: QuadraticApproximation, step: Step, length: float) -> Array:
        if self.metric is None:
            return length * step.change
        size, distance = (np.sqrt(v @ self.metric @ v) for v in (step.change, approximation.coef - self.origin))
        return length * step.change / max(size / max(1.0, STEP_GROWTH * distance), 1.0)


class ThresholdBasis(StackedBasis):
    """The basis without the first predictor's intercept, which the thresholds' intercepts replace."""

    def __init__(self, basis: StackedBasis) -> None:
        first, *thresholds = basis.predictors
        is_intercept = np.arange(first.model.size) == first.model.intercept
        first = replace(
            first, untransformed_mask=first.untransformed_mask & ~is_intercept, omitted=first.omitted | is_intercept
        )
        super().__init__([first, *thresholds])

    def to_model_coordinates(self, coef: Array) -> Array:
        coef, intercepts = super().to_model_coordinates(coef), _list_intercepts(self.model)
        coef[intercepts] -= coef[intercepts[0]]
        return coef


def _build_basis(problem: Problem, loss: Distribution) -> StackedBasis:
    """Return the basis, in which a column is aliased if it is so in the rows that inform its predictor."""
    if not any(parameter.ignores_zeros for parameter in loss.parameters):
        return build_stacked_basis(problem)
    nonzero_rows = problem.rows.filter(lambda chunk: chunk.y != 0)
    return build_stacked_basis(
        problem, [nonzero_rows if parameter.ignores_zeros else problem.rows for parameter in loss.parameters]
    )


def _build_threshold_basis(problem: Problem) -> StackedBasis:
    """Return the basis of an ordinal model. A fixed threshold cannot absorb the centring of the first predictor."""
    design = problem.rows.design
    assert isinstance(design, StackedDesign)
    intercepts = _list_intercepts(design)
    if problem.omitted is None or not problem.omitted[intercepts[1:]].any():
        return ThresholdBasis(build_stacked_basis(problem))
    return build_stacked_basis(replace(problem, omitted=problem.omitted | (np.arange(design.size) == intercepts[0])))


def _list_intercepts(design: StackedDesign) -> list[int]:
    parts = zip(design.predictor_slices, design.predictors, strict=True)
    return [columns.start + part.intercept for columns, part in parts if part.intercept is not None]


def maximise_distribution(problem: Problem) -> SolverOutput:
    """Return the estimate, with the inverse of the observed information as its covariance."""
    loss = problem.loss
    assert isinstance(loss, Distribution)
    basis = _build_threshold_basis(problem) if loss.has_thresholds else _build_basis(problem, loss)
    search = _Search(problem.rows.with_design(basis.design), loss)
    smoothing, penalty = problem.smoothing and problem.smoothing.reparameterize(basis), NO_PENALTY
    if smoothing is not None:
        zeros = np.zeros(basis.design.size)
        initial = QuadraticApproximation(zeros, 1.0, zeros, BlockGram(search.initial_information))
        penalty = smoothing.select_penalty(initial, NO_PENALTY, optimise=False)
    solution = None
    if "start" in problem.options:
        start = np.linalg.lstsq(
            basis.to_model_coordinates(np.eye(basis.design.size)), problem.options["start"], rcond=None
        )[0]
        solution = search.run(start, penalty, problem.control)
    solution = solution or search.run_from_starts(penalty, problem.control)
    if smoothing is not None:
        solution = _select_smoothness(search, smoothing, solution, problem.control)
    return _build_output(search, basis, solution)


class _Search:
    """Runs Newton's method on ``rows``.

    Attributes
    ----------
    starts
        The coefficients of each of the distribution's starts, with its surrogate.
    initial_information
        Each predictor's ``X'X`` times its mean weight at the first start, as a block diagonal matrix.
    """

    def __init__(self, rows: Dataset, loss: Distribution) -> None:
        self.rows, self.loss, design = rows, loss, rows.design
        assert isinstance(design, StackedDesign)
        sample = rows.draw_subsample(MAX_SUBSAMPLE_ROWS)
        starts = loss.list_starts(
            lambda function: rows.map_reduce(lambda chunk: chunk.weighted_sum(function(chunk))) / rows.weight_sum
        )
        grams = map_shared(lambda part: rows.with_design(part).compute_gram().to_array(), design.predictors)
        zeros = np.zeros(design.size)
        mean_offsets = sample.map_reduce(lambda chunk: chunk.weighted_sum(chunk.compute_eta(zeros))) / sample.weight_sum
        constants = map_shared(lambda part: _fit_constant(rows.with_design(part)), design.predictors)
        self.starts = []
        for eta, surrogate in starts:
            levels = eta - mean_offsets
            if loss.has_thresholds:  # all move with a threshold that a profile has fixed, so that none cross
                anchor = next((k for k, part in enumerate(design.predictors) if k and part.intercept is None), 0)
                levels = np.append(0, levels[1:] - levels[anchor])
            self.starts.append(
                (np.concatenate([level * coef for level, coef in zip(levels, constants, strict=True)]), surrogate)
            )
        diagonal, coef = [get_pair_index(k, k) for k in range(len(grams))], self.starts[0][0]

        def sum_weights(chunk: Chunk) -> Array:
            weight = loss.compute_derivatives(chunk, chunk.compute_eta(coef), HessianType.CLIPPED_OBSERVED).weight
            assert weight is not None
            return chunk.weighted_sum(weight[diagonal])

        weights = sample.map_reduce(sum_weights) / sample.weight_sum
        weights = np.where(weights > 0, weights, 1.0)
        self.initial_information = linalg.block_diag(
            *(weight * gram for weight, gram in zip(weights, grams, strict=True))
        )

    def run(
        self,
        coef: Array,
        penalty: Penalty,
        control: Control,
        rows: Dataset | None = None,
        loss: Distribution | None = None,
    ) -> Solution | None:
        """Return the solution from ``coef``, or None if that is outside the domain."""
        objective = RowObjective(rows or self.rows, loss or self.loss)
        approximation = objective.evaluate(coef, HessianType.OBSERVED)
        if not np.isfinite(approximation.deviance + approximation.gram.diagonal().sum()):
            return None
        tolerance = LIMIT_DECREASE * self.rows.weight_sum / self.rows.nobs

        def stop_at_limit(state: IterationState) -> SolverStatus | None:
            return (
                SolverStatus.CONVERGED if state.slow_convergence and state.step.predicted_decrease < tolerance else None
            )

        metric = self.initial_information / (self.rows.weight_sum * MAX_STEP_LENGTH**2)
        step_solver = ModifiedNewton(penalty, metric=metric, origin=coef)
        return solve_irls(objective, step_solver, approximation, control, stop_at_limit)

    def run_from_starts(self, penalty: Penalty, control: Control) -> Solution:
        """Return the best solution from the starts. With many rows, they are compared on a subsample."""
        size = int(np.clip(self.rows.size / SUBSAMPLE_DIVISOR, SUBSAMPLE_ROWS_PER_COLUMN * self.rows.design.size, None))
        if self.rows.size >= max(MIN_ROWS_TO_SUBSAMPLE, 2 * size):
            rough = self._find_best(
                penalty, START_CONTROL, self.rows.draw_subsample(min(size, MAX_SUBSAMPLE_ROWS)).materialize()
            )
            if rough and rough.converged and not self.has_limit(rough):
                solution = self.run(rough.coef, penalty, control)
                if solution and solution.converged and not self.has_limit(solution):
                    return solution
        if (solution := self._find_best(penalty, control, self.rows)) is None:
            raise LinferError(
                "The likelihood cannot be evaluated at the start. Check that the response varies, and that each "
                "formula has an intercept and a plausible offset."
            )
        return solution

    def _find_best(self, penalty: Penalty, control: Control, rows: Dataset) -> Solution | None:
        solutions = []
        for coef, surrogate in self.starts:
            rough = surrogate and self.run(
                coef, penalty, replace(START_CONTROL, maxiter=MAX_SURROGATE_ITERATIONS), rows, surrogate
            )
            solutions.append(self.run(rough.coef if rough else coef, penalty, control, rows))
        return min(
            filter(None, solutions),
            key=lambda solution: (
                solution.deviance + penalty.evaluate(solution.coef) + UNCONVERGED_MARGIN * (not solution.converged)
            ),
            default=None,
        )

    def find_flat_directions(self, solution: Solution) -> Array:
        """Return the directions (p, k) in which the information has vanished."""
        information = solution.step_solver.penalty.compute_information(solution.approximation.gram).to_array()
        reference = solution.step_solver.compute_information(BlockGram(self.initial_information)).to_array()
        ratios, directions = linalg.eigh(information, reference)
        return directions[:, ratios < LIMIT_INFORMATION_RATIO]

    def has_limit(self, solution: Solution) -> bool:
        """Return whether the search ended while it was still moving, in a direction without information."""
        step = solution.step_solver.compute_step(solution.approximation)
        squared_length = step.change @ self.initial_information @ step.change
        return bool(step.predicted_decrease < LIMIT_INFORMATION_RATIO * squared_length) and bool(
            self.find_flat_directions(solution).size
        )


def _fit_constant(rows: Dataset) -> Array:
    """Return the coefficients whose linear predictor is closest to 1."""
    design = rows.design
    if design.intercept is not None:
        return (np.arange(design.size) == design.intercept) / design.intercept_value
    sums = rows.map_reduce(lambda chunk: chunk.X.rmatvec(chunk.apply_weights(np.ones(chunk.size))))
    return np.linalg.lstsq(rows.compute_gram().to_array(), sums, rcond=None)[0]


def _select_smoothness(search: _Search, smoothing: Smoothing, solution: Solution, control: Control) -> Solution:
    """Select ``sp`` on the working model, and from there by the marginal likelihood if that has a regular optimum."""
    for _ in range(WORKING_ROUNDS if np.isnan(smoothing.fixed_sp).any() else 0):
        gram = BlockGram(make_positive_definite(solution.approximation.gram.to_array()))
        approximation = replace(solution.approximation, gram=gram, deviance=WORKING_DEVIANCE * search.rows.weight_sum)
        penalty: Penalty = smoothing.select_penalty(approximation, solution.step_solver.penalty)
        solution = search.run(solution.coef, penalty, control) or solution
    is_regular = smoothing.free.any() and not search.has_limit(solution)
    if is_regular and (optimum := select_smoothness(search.rows, smoothing, search.loss, solution, control)):
        penalty = StepSolver(smoothing=smoothing).fix_smoothness(optimum.sp).penalty
        solution = search.run(optimum.evaluation.mode.coef, penalty, control) or solution
    return replace(solution, step_solver=replace(solution.step_solver, smoothing=smoothing))


def _build_output(search: _Search, basis: StackedBasis, solution: Solution) -> tuple[Estimate, SolverState]:
    step_solver, approximation = solution.step_solver, solution.approximation
    cov_unscaled, shrinkage = step_solver.compute_covariance(approximation.gram, solution.coef)
    state = SolverState(search.rows, basis, approximation, step_solver, solution.coef, cov_unscaled)
    estimate = state.to_estimate(search.loss, solution.deviance, shrinkage, solution.history, solution.converged)
    if solution.converged and search.has_limit(solution):
        estimate.separation = _describe_limit(search, basis, solution)
    return estimate, state


def _describe_limit(search: _Search, basis: StackedBasis, solution: Solution) -> Separation:
    """Return which coefficients are unbounded. Those that the last step moves are infinite."""
    scales = 1 / np.sqrt(
        basis.to_model_covariance(BlockGram(make_positive_definite(search.initial_information)).inverse).variances
    )
    scales = np.nan_to_num(scales, posinf=0)
    flat = basis.to_model_coordinates(search.find_flat_directions(solution)) * scales[:, None]
    loadings = np.linalg.norm(flat, axis=1)
    is_unbounded = loadings > MIN_LOADING * loadings.max()
    step = basis.to_model_coordinates(solution.step_solver.compute_step(solution.approximation).change) * scales
    direction = np.sign(step) * (np.abs(step) > MIN_SIGNED_STEP * np.abs(step).max()) * is_unbounded
    return Separation(LIMIT_DIRECTION_SCALE * direction[:, None], is_unbounded, 0.0)
