"""Automatic starting values for IRLS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..data.rows import OFFSET, Chunk, Dataset
from ..errors import LinferError
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, QuadraticApproximation
from ..objective.losses import HessianType, Likelihood
from ..objective.penalties import Penalty
from ..runtime import Array
from .irls import Control, RowObjective, solve_irls
from .steps.newton import StepSolver

INITIAL_ETA = "~guess"  # key of an optional column with the initial linear predictor
MEAN_SUBSAMPLE_ROWS = 2048  # enough to centre the response of a quadratic loss
ROWS_PER_DENSE_COLUMN, ROWS_PER_CELL_COLUMN = 40, 200  # subsample sizes; a factor level occurs in few of the rows
SUBSAMPLE_DIVISOR, MAX_SUBSAMPLE_ROWS = 16, 65_536  # the subsample size, unless the columns require more rows
MIN_ROWS_TO_SUBSAMPLE, MIN_SUBSAMPLE_RATIO = 50_000, 8  # in memory, a subsample saves time only beyond both
SUBSAMPLE_MAXITER = 12  # the subsample's fit is only a starting value
MAX_START_DEVIANCE = 1e3  # per unit weight; above it, constant starts are tried too
GRAM_REUSE_ROWS_PER_COLUMN = 500  # a larger subsample's Gram matrix can approximate that of all rows
GRAM_REUSE_MAX_SHRINKAGE = 0.02  # provided that the ridge shrinks every coefficient by less than this
MAX_DEVIANCE_RATIO = 1.5  # allowed ratio of the full deviance to the subsample's, rescaled
SUBSAMPLE_TOLERANCE = 0.1  # relative to the sampling error of the subsample, sqrt(columns / rows)


def initialize_irls(
    objective: RowObjective,
    step_solver: StepSolver,
    is_well_conditioned: Callable[[BlockGram], bool],
    validate_gram: Callable[[BlockGram], None],
) -> tuple[QuadraticApproximation, StepSolver]:
    """Return an approximation at a valid point near the optimum, and the step solver initialised for it.

    ``validate_gram`` is called on the first Gram matrix of all rows, unless that of a subsample passes
    ``is_well_conditioned`` and is used instead.
    """
    rows = objective.rows
    if objective.is_quadratic:
        approximation = objective.evaluate(
            _build_constant_coef(objective, _compute_mean_response(rows.draw_subsample(MEAN_SUBSAMPLE_ROWS))),
            HessianType.OBSERVED,
        )
        validate_gram(approximation.gram)
        return approximation, step_solver
    rows_per_column = ROWS_PER_CELL_COLUMN if rows.design.layout.cells else ROWS_PER_DENSE_COLUMN
    subsample_size = int(
        max(min(rows.size / SUBSAMPLE_DIVISOR, MAX_SUBSAMPLE_ROWS), rows_per_column * max(rows.design.size, 1))
    )
    is_large = rows.size >= max(MIN_ROWS_TO_SUBSAMPLE, MIN_SUBSAMPLE_RATIO * subsample_size)
    use_subsample = is_large or not (rows.is_in_memory or step_solver.is_adaptive)
    if use_subsample and INITIAL_ETA not in rows.columns and step_solver.accepts_any_start:
        subsample_start = _initialize_from_subsample(
            objective,
            rows.draw_subsample(subsample_size),
            is_well_conditioned if rows.is_in_memory and not step_solver.is_adaptive else None,
        )
        if subsample_start is not None:
            if subsample_start.hessian_is_current:
                validate_gram(subsample_start.gram)
            return subsample_start, step_solver
    return _initialize_from_response(objective, step_solver, validate_gram)


def _compute_mean_response(rows: Dataset) -> Array:
    return rows.map_reduce(lambda chunk: chunk.weighted_sum(chunk.y)) / rows.weight_sum


def _build_constant_coef(objective: RowObjective, eta: Array | float) -> Array:
    """Return coefficients that give the constant linear predictor ``eta``, or zeros if there is no intercept."""
    design = objective.rows.design
    coef = np.zeros((design.size, *np.shape(eta)))
    if design.intercept is not None:
        coef[design.intercept] = np.divide(eta, design.intercept_value)
    return coef


def compute_constant_start(rows: Dataset, loss: Likelihood) -> Array:
    """Return coefficients that approximately give the mean response at the mean offset."""
    mean_offset = (
        rows.map_reduce(lambda chunk: chunk.weighted_sum(chunk.columns[OFFSET])) / rows.weight_sum
        if OFFSET in rows.columns
        else 0.0
    )
    return _build_constant_coef(
        RowObjective(rows, loss), loss.compute_null_eta(float(_compute_mean_response(rows))) - mean_offset
    )


def _initialize_from_response(
    objective: RowObjective, step_solver: StepSolver, validate_gram: Callable[[BlockGram], None]
) -> tuple[QuadraticApproximation, StepSolver]:
    """Take a scoring step from means near the response or, if that is worse, from a constant linear predictor.

    An `INITIAL_ETA` column takes precedence. Raises `LinferError` if no start has a finite deviance.
    """
    rows, loss = objective.rows, objective.loss
    assert isinstance(loss, Likelihood)
    mean = float(_compute_mean_response(rows))
    null_eta = loss.compute_null_eta(mean)
    null_coef = _build_constant_coef(objective, null_eta)
    hessian_type = HessianType.CLIPPED_OBSERVED if step_solver.is_adaptive else HessianType.OBSERVED

    def take_scoring_step(
        compute_eta: Callable[[Chunk], Array], is_from_response: bool
    ) -> tuple[QuadraticApproximation, StepSolver] | None:
        linearization = objective.linearize_at_eta(compute_eta, null_coef, is_from_response)
        if not np.isfinite(linearization.deviance):
            return None
        validate_gram(linearization.gram)
        try:
            updated_solver = step_solver.update(linearization, optimise=is_from_response)
            approximation = objective.evaluate(
                null_coef + updated_solver.compute_step(linearization).change, hessian_type
            )
        except NotPositiveDefiniteError:
            return None
        return (approximation, updated_solver) if np.isfinite(approximation.deviance) else None

    def compute_constant_eta(chunk: Chunk, level: float) -> Array:
        return np.full(chunk.size, level) + (0 if chunk.offset is None else chunk.offset)

    if INITIAL_ETA in rows.columns and (
        response_start := take_scoring_step(lambda chunk: chunk.columns[INITIAL_ETA], False)
    ):
        return response_start
    response_start = take_scoring_step(lambda chunk: loss.compute_initial_eta(chunk.y, mean), True)
    if (
        response_start is not None
        and (loss.has_canonical_link or loss.family.discrete)
        and response_start[0].deviance < MAX_START_DEVIANCE * rows.weight_sum
    ):
        return response_start
    shifts = {0.0: None}
    if OFFSET in rows.columns:
        mean_offset = rows.map_reduce(lambda chunk: chunk.columns[OFFSET].sum()) / rows.size
        shifts = dict.fromkeys([mean_offset, *rows.compute_range(lambda chunk: chunk.columns[OFFSET])])
    candidates = [
        response_start,
        *(take_scoring_step(partial(compute_constant_eta, level=null_eta - shift), False) for shift in shifts),
    ]
    if not any(candidates):
        raise LinferError(
            f"No coefficients were found that keep every mean of {loss.family!r} in its range. "
            "Add an intercept, check the offset, choose another link, or give start_params."
        )
    return min(filter(None, candidates), key=lambda pair: pair[0].deviance)


def _initialize_from_subsample(
    objective: RowObjective, subsample: Dataset, is_well_conditioned: Callable[[BlockGram], bool] | None
) -> QuadraticApproximation | None:
    """Return the approximation of all rows at the fit to ``subsample``, or None if that fit is a poor start.

    A ridge equivalent to about one observation keeps the coefficients of levels absent from the subsample finite.
    """
    subsample_objective = replace(objective, rows=subsample)
    max_abs = subsample.map_reduce(lambda chunk: chunk.X.compute_column_max_abs(), merge=np.maximum)
    ridge = np.where(max_abs > 0, max_abs, 1.0) ** 2
    if subsample.design.intercept is not None:
        ridge[subsample.design.intercept] = 0.0
    mean, loss = float(_compute_mean_response(subsample)), objective.loss
    assert isinstance(loss, Likelihood)
    weight = loss.compute_derivatives_from_values(
        np.array([mean]), np.array([loss.compute_null_eta(mean)]), HessianType.EXPECTED
    ).weight
    ridge *= (1.0 if weight is None else weight[0]) * subsample.weight_sum / subsample.size
    prior = StepSolver(Penalty(ridge))
    try:
        approximation, _ = _initialize_from_response(subsample_objective, prior, lambda gram: None)
        solution = solve_irls(
            subsample_objective,
            prior,
            approximation,
            Control(SUBSAMPLE_MAXITER, SUBSAMPLE_TOLERANCE * np.sqrt(subsample.design.size / subsample.size)),
        )
    except (LinferError, NotPositiveDefiniteError):
        return None
    weight_ratio = objective.rows.weight_sum / subsample.weight_sum
    gram = solution.approximation.gram
    is_representative = (
        is_well_conditioned is not None
        and subsample.size > GRAM_REUSE_ROWS_PER_COLUMN * subsample.design.size
        and is_well_conditioned(gram)
    )
    is_representative = is_representative and (gram.inverse.variances * ridge).max() < GRAM_REUSE_MAX_SHRINKAGE
    approximation = objective.evaluate(
        solution.coef, gram.scale(weight_ratio) if is_representative else HessianType.CLIPPED_OBSERVED
    )
    return (
        approximation
        if solution.converged and approximation.deviance < MAX_DEVIANCE_RATIO * weight_ratio * solution.deviance
        else None
    )
