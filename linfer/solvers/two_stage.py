"""Two-stage least squares, with or without absorbed effects."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..data.rows import OFFSET, Chunk, Dataset, Y
from ..errors import LinferError, format_count, format_list
from ..linalg.absorbed.design import AbsorbedDesign
from ..linalg.blocks import Block, Numbers
from ..runtime import Array
from .absorbed.fitting import solve_absorbed
from .absorbed.within import AbsorbedDetails
from .estimate import Estimate
from .likelihood import maximise_likelihood
from .problem import Instruments, Problem, Solver, SolverOutput

RESIDUAL_KEY = "~first-stage residual {}"  # column, by the index of the endogenous column
FITTED_KEY = "~first-stage fit {}"
EXACT_FIT_RATIO = 1e-20  # of a column's sum of squares; a smaller first-stage deviance is rounding error


@dataclass(eq=False)
class FirstStage:
    """The regression of the endogenous ``column`` on all the instruments."""

    column: int
    problem: Problem
    output: SolverOutput


def solve_least_squares(problem: Problem) -> SolverOutput:
    """Return the fit that treats every column as exogenous."""
    return solve_absorbed(problem) if problem.absorbed else maximise_likelihood(problem)


def solve_two_stages(problem: Problem) -> SolverOutput:
    """Return the estimate, and a state whose rows have the fitted design and the residuals ``y - X b``."""
    instruments, rows = problem.instruments, problem.rows
    assert instruments is not None
    stages = [_fit_first_stage(problem, instruments, j) for j in np.flatnonzero(instruments.endogenous).tolist()]
    _check_identification(instruments, stages)
    for stage in stages:
        columns = {RESIDUAL_KEY: _compute_residuals, FITTED_KEY: _compute_fitted_values}
        stage_rows, estimate = stage.problem.rows, stage.output[0]
        absorbed = AbsorbedDesign(problem.absorbed)
        rows = rows.with_columns(
            {
                key.format(stage.column): stage_rows.compute_column(partial(function, absorbed, estimate))
                for key, function in columns.items()
            }
        )
    rows = _substitute_fitted_columns(rows, instruments.endogenous)
    estimate, state = solve_least_squares(replace(problem, rows=rows))
    assert state is not None
    slopes, coef = {RESIDUAL_KEY.format(stage.column): estimate.coef[stage.column] for stage in stages}, state.coef

    def compute_offset(chunk: Chunk) -> Array:
        return sum(slope * chunk.columns[key] for key, slope in slopes.items()) + chunk.columns.get(OFFSET, 0.0)

    state.rows = state.rows.with_columns({OFFSET: state.rows.compute_column(compute_offset)})
    deviance = float(state.rows.map_reduce(lambda chunk: chunk.weighted_sum((chunk.y - chunk.compute_eta(coef)) ** 2)))
    state.first_stages, state.second_stage_rows = stages, rows
    return replace(estimate, deviance=deviance, history=[deviance]), state


def build_auxiliary_problem(problem: Problem, rows: Dataset, response: object) -> Problem:
    """Return the least squares problem of the column ``response`` on the design of ``rows``, without their offset."""
    columns = {Y: response} | ({OFFSET: rows.make_constant_column(0.0)} if OFFSET in rows.columns else {})
    return replace(
        problem,
        rows=rows.with_columns(columns),
        omitted=None,
        precision=None,
        terms=(),
        instruments=None,
        select_solver=select_least_squares,
    )


def select_least_squares(method: str) -> Solver:
    return solve_least_squares


def _fit_first_stage(problem: Problem, instruments: Instruments, column: int) -> FirstStage:
    rows, selector = problem.rows, 1.0 * (np.arange(problem.rows.design.size) == column)
    response = rows.compute_column(lambda chunk: chunk.X.matvec(selector))
    stage = build_auxiliary_problem(problem, rows.with_design(instruments.design.select_storage(rows.size)), response)
    return FirstStage(column, stage, solve_least_squares(stage))


def _check_identification(instruments: Instruments, stages: list[FirstStage]) -> None:
    """Raise if there are too few instruments, or if they determine an endogenous column exactly."""
    for name, stage in zip(instruments.endogenous_names, stages, strict=True):
        squares = stage.problem.rows.map_reduce(lambda chunk: chunk.weighted_sum(chunk.y**2))
        if stage.output[0].deviance <= EXACT_FIT_RATIO * squares:
            raise LinferError(
                f"The instruments, other regressors and absorbed effects determine {name!r} exactly, so it cannot be "
                "instrumented. Remove the term that repeats it."
            )
    count = round(stages[0].output[0].edf[instruments.excluded].sum())
    if count < len(stages):
        cause = (
            ""
            if count == instruments.excluded.sum()
            else ", apart from those that are constant or collinear with other terms"
        )
        raise LinferError(
            f"The model is not identified: it has {format_count(count, 'instrument')} for "
            f"{format_list(instruments.endogenous_names)}{cause}. Add instruments, at least one for each."
        )


def _compute_fitted_values(absorbed: AbsorbedDesign, estimate: Estimate, chunk: Chunk) -> Array:
    fitted = chunk.X.matvec(estimate.coef)
    if isinstance(estimate.details, AbsorbedDetails):
        return fitted + absorbed.matvec(chunk.columns, chunk.size, estimate.details.effects)
    return fitted


def _compute_residuals(absorbed: AbsorbedDesign, estimate: Estimate, chunk: Chunk) -> Array:
    return chunk.y - _compute_fitted_values(absorbed, estimate, chunk)


def _substitute_fitted_columns(rows: Dataset, endogenous: Array) -> Dataset:
    """Return ``rows`` with the first stages' fitted values in place of the ``endogenous`` columns."""
    design, blocks = rows.design, []
    for block, block_slice in zip(design.blocks, design.block_slices, strict=True):
        if not endogenous[block_slice].any():
            blocks.append(block)
            continue
        for j in range(block_slice.start, block_slice.stop):
            is_selected = np.arange(block_slice.start, block_slice.stop) == j
            blocks.append(Block((Numbers(FITTED_KEY.format(j)),)) if endogenous[j] else block.select(is_selected))
    return rows.with_design(replace(design, blocks=tuple(blocks)))
