"""Softmax regression by IRLS, with a linear predictor for each class except the first.

Separation is detected as in a logistic regression on pairs: each row's class against each of the other classes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..data.collected import concatenate_parts
from ..data.rows import Chunk, Dataset, Y, take_rows
from ..linalg.blocks import Block, Numbers
from ..linalg.design import Design
from ..linalg.gram import BlockGram
from ..linalg.matrix import Matrix
from ..objective.classification import EXCLUDED_CLASSES, Softmax
from ..objective.families import Binomial
from ..objective.losses import HessianType, Likelihood
from ..objective.penalties import NO_PENALTY
from ..runtime import Array, check_memory
from .estimate import Estimate, Separation
from .firth import SoftmaxFirthObjective
from .irls import IterationState, RowObjective, SolverStatus, solve_irls
from .marginal.smooths import WORKING_CONTROL, select_smoothness
from .multi_predictor import StackedBasis, build_solver_output, build_stacked_basis, initialize_predictors
from .problem import Problem, SolverOutput, SolverState
from .separation import find_separating_direction
from .steps.constrained import AugmentedNewton
from .steps.newton import StepSolver

SEPARATION_CHECK_INTERVAL = 4  # minimum iterations between checks under slow convergence
MIN_SEPARATING_STEP = 0.01  # a final step that changes a linear predictor by more suggests separation
NULL_EIGENVALUE_TOLERANCE = 1e-10  # a direction with less relative information is undetermined
UNBOUNDED_TOLERANCE = 1e-7  # minimum null vector entry of an unbounded coefficient, relative to its standard error
NULL_VECTOR_SCALE = 1e6  # large, so that non-estimable predictions stand out from rounding error
ROUNDING_TOLERANCE = 1e-13  # relative error of a linear predictor after centring is reversed
TINY = 1e-300  # keeps standard errors positive


def find_excluded_classes(X: Matrix, loss: Softmax, directions: Array) -> Array:
    """Return a (classes, rows) mask of the classes with probability 0 in the limit along ``directions``.

    ``directions`` has one direction per column, and their limits are taken in order.
    """
    is_excluded = np.zeros((loss.classes, 1), bool)
    for direction in directions.T:
        scores = np.where(is_excluded, -np.inf, loss.prepend_reference_class(X.matvec(direction)))
        is_excluded = scores < scores.max(axis=0) - 1
    return is_excluded


def fit_softmax(problem: Problem) -> SolverOutput:
    """Fit a softmax regression, refitting in the limit along each separating direction that is found."""
    loss, basis = problem.loss, build_stacked_basis(problem)
    assert isinstance(loss, Softmax)
    rows, directions = problem.rows, np.zeros((problem.rows.design.size, 0))
    while True:
        output = _fit_or_find_separation(basis, replace(problem, rows=rows), loss, directions)
        if isinstance(output, tuple):
            return output
        directions = np.column_stack([directions, output])
        excluded_classes = problem.rows.compute_column(lambda chunk: find_excluded_classes(chunk.X, loss, directions))  # noqa: B023
        rows = problem.rows.with_columns({EXCLUDED_CLASSES: excluded_classes})


def fit_firth_softmax(problem: Problem) -> SolverOutput:
    """Fit a softmax regression by Firth's method. A constrained fit keeps the penalty of the whole model."""
    basis = build_stacked_basis(problem)
    full_basis = basis if problem.omitted is None else build_stacked_basis(replace(problem, omitted=None))
    unpenalised = RowObjective(problem.rows.with_design(basis.design), problem.loss)
    objective = SoftmaxFirthObjective(unpenalised.rows, problem.loss, full_basis.design)
    starts = (basis.compute_initial_coef(problem), np.zeros(basis.design.size))[: 1 + ("start" in problem.options)]
    start = min((objective.evaluate(coef, HessianType.OBSERVED) for coef in starts), key=lambda point: point.deviance)
    solution = solve_irls(objective, StepSolver(), start, problem.control)
    final = unpenalised.evaluate(solution.coef, HessianType.OBSERVED)
    estimate, state = build_solver_output(
        unpenalised, basis, replace(solution, approximation=final, deviance=final.deviance)
    )
    estimate.penalty += solution.deviance - final.deviance
    return estimate, state


def _fit_or_find_separation(
    basis: StackedBasis, problem: Problem, loss: Softmax, directions: Array
) -> SolverOutput | Array:
    """Return the fit in the limit along ``directions``, or a further separating direction."""
    rows = problem.rows.with_design(basis.design)
    iterations_until_check = 0
    direction = None
    objective, is_penalised = RowObjective(rows, loss), basis.gather(problem.penalised) > 0
    smoothing = problem.smoothing and problem.smoothing.reparameterize(basis)
    if directions.size:
        approximation = objective.evaluate(np.zeros(rows.design.size), HessianType.OBSERVED)
        full_gram = rows.compute_gram(partial(_compute_uniform_weights, loss))
        prior = is_penalised * (full_gram.diagonal() + 1)  # the penalty determines those columns
        null_vectors = _find_undetermined_directions(
            approximation.gram.add_diagonal(prior), full_gram.add_diagonal(prior)
        )
        null_products = full_gram.matvec(null_vectors)
        step_solver: StepSolver = AugmentedNewton(
            smoothing=smoothing, extra_information=null_products @ null_products.T
        )
    else:
        approximation, step_solver = initialize_predictors(objective, basis, problem), StepSolver(smoothing=smoothing)

    if smoothing is not None:  # the penalty to keep if a singular Hessian prevents the selection
        initial_penalty = replace(smoothing, targets=[]).select_penalty(approximation, NO_PENALTY, optimise=False)
        step_solver = replace(step_solver, penalty=initial_penalty)

    def check_separation(iteration: IterationState) -> SolverStatus | None:
        nonlocal iterations_until_check, direction
        if not basis.design.has_one_design:  # a profile, which is of a fit without separation
            return None
        iterations_until_check -= 1
        ends_on_boundary = (
            iteration.is_last
            and iteration.approximation.near_boundary
            and _has_large_eta_change(rows, iteration.step.change)
        )
        if (iteration.slow_convergence and iterations_until_check <= 0) or ends_on_boundary:
            iterations_until_check = SEPARATION_CHECK_INTERVAL
            direction = find_separated_classes(
                problem.rows, basis, iteration.approximation.coef, iteration.step.change, is_penalised
            )
            if direction is not None and _excludes_more_classes(
                problem.rows, loss, np.column_stack([directions, direction])
            ):
                return SolverStatus.SEPARATED
        return None

    is_marginal = smoothing is not None and smoothing.free.any() and not directions.size
    control = WORKING_CONTROL if is_marginal else problem.control
    solution = solve_irls(objective, step_solver, approximation, control, check_separation)
    if smoothing is not None and is_marginal and solution.status is not SolverStatus.SEPARATED:
        optimum = select_smoothness(rows, smoothing, loss, solution, problem.control)
        step_solver = step_solver.fix_smoothness(optimum.sp) if optimum else solution.step_solver
        approximation = (optimum.evaluation.mode if optimum else solution).approximation
        solution = solve_irls(objective, step_solver, approximation, problem.control, check_separation)
        solution = optimum.complete(solution, smoothing) if optimum else solution
    if solution.status is SolverStatus.SEPARATED and direction is not None:
        return direction
    result, state = build_solver_output(objective, basis, solution)
    if directions.size:
        result = _build_separated_estimate(result, state, null_vectors, directions)
    return result, state


def _excludes_more_classes(rows: Dataset, loss: Softmax, directions: Array) -> bool:
    """Return whether the last direction excludes a further class in some row; this makes `fit_softmax` terminate."""
    return bool(
        rows.map_reduce(
            lambda chunk: (
                find_excluded_classes(chunk.X, loss, directions).sum()
                - find_excluded_classes(chunk.X, loss, directions[:, :-1]).sum()
            )
        )
    )


def _compute_uniform_weights(loss: Softmax, chunk: Chunk) -> Array:
    """Return the working weights (class pairs, rows) for equal class probabilities."""
    pairs = np.tril_indices(loss.classes - 1)
    return chunk.apply_weights(
        np.outer(((pairs[0] == pairs[1]) - 1 / loss.classes) / loss.classes, np.ones(chunk.size))
    )


def _has_large_eta_change(rows: Dataset, step: Array) -> bool:
    """Return whether ``step`` changes a linear predictor substantially, which at convergence implies separation."""
    return rows.compute_range(lambda chunk: np.abs(chunk.X.matvec(step)))[1] > MIN_SEPARATING_STEP


def _find_undetermined_directions(remaining_gram: BlockGram, full_gram: BlockGram) -> Array:
    """Return the directions (p, k) in which separation leaves no information, orthonormal under ``full_gram``."""
    factor = full_gram.inverse.left_factor
    eigenvalues, eigenvectors = np.linalg.eigh(factor.T @ remaining_gram.dense_block @ factor)
    return factor @ eigenvectors[:, eigenvalues < NULL_EIGENVALUE_TOLERANCE]


def _build_separated_estimate(result: Estimate, state: SolverState, null_vectors: Array, directions: Array) -> Estimate:
    """Return ``result`` with its separating directions, unbounded coefficients and number of separated rows."""
    null_vectors = state.basis.to_model_coordinates(null_vectors)
    standard_errors = np.sqrt(result.cov_unscaled.variances) + TINY
    is_unbounded = (
        np.abs(null_vectors).max(axis=1, initial=0) > UNBOUNDED_TOLERANCE * standard_errors
    ) & ~result.aliased
    random_null_vector = null_vectors @ np.random.default_rng(0).uniform(0.5, 1, null_vectors.shape[1])
    null_space_vector = (
        NULL_VECTOR_SCALE * np.sqrt(state.rows.weight_sum) * np.where(is_unbounded, random_null_vector, 0.0)
    )
    if result.null_space_vector is not None:
        null_space_vector += result.null_space_vector
    observation_count = state.rows.map_reduce(
        lambda chunk: chunk.frequency_weighted_sum(1.0 * chunk.columns[EXCLUDED_CLASSES].any(axis=0))
    )
    separation = Separation(np.where(is_unbounded[:, None], directions, 0.0), is_unbounded, float(observation_count))
    return replace(result, null_space_vector=null_space_vector, separation=separation)


def find_separated_classes(
    rows: Dataset, basis: StackedBasis, coef: Array, step: Array, is_penalised: Array | None = None
) -> Array | None:
    """Return a direction that excludes an unobserved class in some row and no observed class, or None.

    The direction is in model coordinates, and zero where ``is_penalised``. The other arrays are in those of ``basis``.
    """
    design, count = basis.predictors[0].design, len(basis.predictors)
    classes = np.arange(count + 1)[:, None]
    signs, cell_blocks = [Numbers(f"~sign {k}") for k in range(count)], [block for block, _ in design.layout.cells]
    # The dense columns come first. They use the preconditioned basis, where large means lose no precision.
    column_indices = [
        np.arange(design.size)[indices]
        for indices in (design.layout.dense_indices, *(block_slice for _, block_slice in design.layout.cells))
    ]
    order = (np.concatenate(column_indices) + design.size * np.arange(count)[:, None]).ravel()
    dense_count = len(column_indices[0])
    blocks = [Block((Numbers("~dense", dense_count),)), *cell_blocks] if dense_count else cell_blocks
    pair_design = Design(tuple(replace(block, inputs=(*block.inputs, sign)) for sign in signs for block in blocks))
    if design.sparse:
        pair_design = Design((Block((Numbers("~dense", len(order)),)),), sparse=True)

    def build_pairs(partition_rows: Dataset) -> Dataset:
        check_memory(
            partition_rows.size * count * (count + len(cell_blocks) + (0 if design.sparse else dense_count)),
            "Deciding separation",
            "Use a penalty.",
        )
        partition_rows = partition_rows.materialize()
        y, dense = partition_rows.columns[Y], design.build_matrix(partition_rows.columns, partition_rows.size).dense
        other_class, row = np.nonzero((y != classes) & ~partition_rows.columns.get(EXCLUDED_CLASSES, np.False_))
        dense, class_signs = take_rows(dense, row), 1.0 * (y[row] == classes[1:]) - (other_class == classes[1:])
        columns = {
            key: take_rows(partition_rows.columns[key], row)
            for key in Design(tuple(cell_blocks)).keys
            if key in partition_rows.columns
        }
        columns["~dense"] = (
            concatenate_parts([(dense * class_sign).T for class_sign in class_signs]).T.tocsc()
            if design.sparse
            else dense
        )
        columns |= {sign.key: class_sign for sign, class_sign in zip(signs, class_signs, strict=True)} | {
            Y: np.ones(len(row))
        }
        return Dataset(pair_design, columns, len(row))

    pair_direction = find_separating_direction(
        rows.transform_partitions(build_pairs, pair_design),
        Likelihood(Binomial()),
        coef[order],
        step[order],
        np.zeros(len(order), bool) if is_penalised is None else is_penalised[order],
        None,
    )
    if pair_direction is None:
        return None
    direction = pair_direction[np.argsort(order)]
    # Cancelling a large column mean leaves rounding error, which must stay below the margin of 1.
    rounding_error = ROUNDING_TOLERANCE * (
        np.abs(np.tile(basis.predictors[0].intercept_adjustment, count)) @ np.abs(basis.to_model_coordinates(direction))
    )
    return basis.to_model_coordinates(direction / max(rounding_error, 1.0))
