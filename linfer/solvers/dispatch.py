"""The entry points that pass a problem to its solver."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from ..runtime import serial_blas
from .estimate import Estimate
from .likelihood import maximise_likelihood
from .problem import Problem, SolverOutput, SolverState

MIN_THREADED_BLAS_COLUMNS = 1000  # with fewer dense columns, BLAS is limited to one thread
MIN_SERIAL_BLAS_WORK = 1e5  # rows * columns**2; smaller problems skip the cost of setting the thread limit


def solve_problem(problem: Problem) -> SolverOutput:
    """Run the problem's solver, with floating-point warnings suppressed."""
    rows = problem.rows
    level_block = rows.design.layout.level_block
    dense_size = rows.design.dense_size - (0 if level_block is None else level_block.size)
    is_serial = dense_size < MIN_THREADED_BLAS_COLUMNS and rows.size * dense_size**2 > MIN_SERIAL_BLAS_WORK
    solver = maximise_likelihood if problem.select_solver is None else problem.select_solver(problem.method)
    with serial_blas if is_serial else nullcontext(), np.errstate(all="ignore"):
        return solver(problem)


def solve_each_response(
    problem: Problem, response_count: int
) -> Iterator[tuple[Problem, Estimate, SolverState | None]]:
    """Solve least squares for several responses in shared passes, and yield each problem, estimate and state."""
    rows = problem.rows
    problems = [replace(problem, rows=rows.select_response(k)) for k in range(response_count)]
    joint_estimate, state = solve_problem(problem)
    assert state is not None
    residual_squares = state.rows.map_reduce(
        lambda chunk: chunk.weighted_sum((chunk.y - chunk.compute_eta(state.coef)) ** 2)
    )
    for k, response_problem in enumerate(problems):
        response_state = replace(
            state, rows=response_problem.rows.with_design(state.rows.design), coef=state.coef[:, k].copy()
        )
        yield (
            response_problem,
            replace(joint_estimate, coef=joint_estimate.coef[:, k].copy(), deviance=float(residual_squares[k])),
            response_state,
        )
