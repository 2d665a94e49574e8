"""Maximum likelihood: the choice of a basis and of a method, and the limit under separation."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..data.rows import Y
from ..errors import LinferError
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import Covariance
from ..objective.families import Gaussian
from ..objective.losses import Likelihood
from ..runtime import Array
from .additive import fit_additive_model
from .estimate import Estimate, Separation
from .irls import Control
from .likelihood_solver import LikelihoodSolver
from .preconditioning import (
    IllConditionedError,
    Reparameterization,
    compute_centred_basis,
    compute_rank_revealing_basis,
)
from .problem import Problem, SolverOutput, SolverState
from .start import INITIAL_ETA
from .steps.selection import create_step_solver


def maximise_likelihood(problem: Problem) -> SolverOutput:
    """Return the (penalised) maximum likelihood estimate and the solver's state.

    The fit runs in the centred basis, and again in a rank-revealing one if that is ill-conditioned.
    """
    basis = compute_centred_basis(problem.rows, problem.omitted, problem.precision)
    while True:
        solver = LikelihoodSolver(problem, basis)
        try:
            step_solver = create_step_solver(problem.smoothing, basis)
            if (solution := fit_additive_model(solver, step_solver)) is None:
                start = solver.initialize(step_solver)
                solution = solver.estimate_shape(*start) if problem.loss.estimates_nuisance else solver.run_irls(*start)
            if solver.separating_direction is not None:
                return _estimate_separated(problem, basis, solver.separating_direction)
            return solver.build_output(solution)
        except (IllConditionedError, NotPositiveDefiniteError):
            if basis.is_rank_revealing:
                raise LinferError(
                    "The information matrix is singular at the fit: the rows that determine some coefficient have "
                    "negligible weight relative to a few others. Check for extreme weights or outliers, or choose a "
                    "link that suits the data."
                ) from None
        basis = compute_rank_revealing_basis(problem.rows, basis, problem.penalised, problem.precision, problem.terms)


def compute_least_squares_start(problem: Problem) -> tuple[Estimate, SolverState]:
    """Fit the response, or `INITIAL_ETA` if given, by least squares, for another loss's basis, penalty and start."""
    rows = problem.rows
    target_rows = (
        rows.with_columns({Y: rows.compute_column(lambda chunk: chunk.columns[INITIAL_ETA])})
        if INITIAL_ETA in rows.columns
        else rows
    )
    least_squares_problem = replace(
        problem, rows=target_rows, loss=Likelihood(Gaussian()), method="irls", control=Control(), select_solver=None
    )
    estimate, state = maximise_likelihood(least_squares_problem)
    assert state is not None
    return estimate, state if target_rows is rows else replace(state, rows=rows.with_design(state.rows.design))


def _estimate_separated(problem: Problem, basis: Reparameterization, direction: Array) -> SolverOutput:
    """Return the limit of the fit along ``direction``, which is the fit of the rows that are not separated."""
    rows, aliased = problem.rows, basis.null_space.aliased
    remaining_rows = rows.filter(lambda chunk: np.abs(chunk.X.matvec(direction)) <= 1)
    is_excluded = basis.omitted | aliased
    if remaining_rows.size:
        remaining, state = maximise_likelihood(replace(problem, rows=remaining_rows, omitted=is_excluded))
        is_unbounded = remaining.aliased.copy()
        if remaining.null_space_vector is not None:
            is_unbounded |= remaining.null_space_vector != 0
        observation_count, lost_rank = rows.nobs - remaining_rows.nobs, int(remaining.aliased.sum())
    else:
        zeros, no_covariance = np.zeros(rows.design.size), Covariance(np.zeros((rows.design.size, 0)))
        loss = problem.loss.with_initial_nuisance()
        remaining, state = Estimate(zeros, no_covariance, loss, 0.0, zeros, aliased, [0.0], converged=True), None
        is_unbounded = ~is_excluded & ~problem.penalised
        observation_count, lost_rank = rows.nobs, int(is_unbounded.sum())
    separation = Separation(direction[:, None], is_unbounded, observation_count, lost_rank)
    if (later := remaining.separation) is not None:
        separation = Separation(
            np.column_stack([direction, later.directions]),
            is_unbounded | later.unbounded,
            observation_count + later.observation_count,
            lost_rank + later.lost_rank,
        )
    null_space_vector = remaining.null_space_vector
    if aliased.any():
        null_space_vector = basis.null_space.draw_null_vector() + (
            0 if null_space_vector is None else null_space_vector
        )
    edf = np.where(is_unbounded, 1.0, remaining.edf)
    estimate = replace(remaining, aliased=aliased, edf=edf, null_space_vector=null_space_vector, separation=separation)
    return estimate, state
