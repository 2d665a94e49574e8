"""Selection of smoothness for a loss that is not a likelihood, by REML on pseudo-observations.

To first order, a minimiser of ``sum(loss)`` is a least squares fit to ``fitted + score / curvature``, weighted by the
expected curvature (Cox 1983; Oh, Nychka and Lee 2007). Those pseudo-observations are bounded, so outliers do not affect
the smoothness, and their variance calibrates the loss against the penalty.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.rows import Chunk, Dataset
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import QuadraticApproximation
from ..objective.penalties import NO_PENALTY
from ..runtime import Array
from .likelihood import compute_least_squares_start
from .problem import Problem, Solver, SolverOutput, SolverState
from .smoothing import Smoothing

MAX_ROUNDS = 8  # a score that jumps can make the rounds cycle, within the sampling error of ``sp``
EDF_TOLERANCE = 0.05  # a smaller change of each smooth's degrees of freedom ends the rounds

MAX_CURVATURE_RATIO = 1.5  # between the curvatures at a fit and at the pilot fit

Linearizer = Callable[
    [Problem, SolverState, bool], QuadraticApproximation
]  # the flag marks a fit of the problem's loss


def solve_with_selected_smoothness(
    solve: Solver, linearize: Linearizer, problem: Problem, solve_pilot: Solver | None = None
) -> SolverOutput:
    """Alternate ``solve`` at fixed ``sp`` with REML on the pseudo-observations that ``linearize`` summarises.

    The start is least squares, or the fit of ``solve_pilot``, which then also bounds the curvature. Otherwise an
    estimated density would feed back: a rough fit raises it, which lowers ``sp``, and a stiff fit does the reverse.
    """
    smoothing = problem.smoothing
    if smoothing is None or not smoothing.free.any():
        return solve(problem)
    state, output, sp = (solve_pilot or compute_least_squares_start)(problem)[1], None, np.empty(0)
    for _ in range(MAX_ROUNDS):
        assert state is not None
        approximation, penalties = linearize(problem, state, output is not None), smoothing.reparameterize(state.basis)
        if output is None:  # the deviance is inversely proportional to the curvature
            bounds = approximation.deviance * MAX_CURVATURE_RATIO ** np.array([-1.0, 1.0])
        elif solve_pilot is not None:
            deviance = float(np.clip(approximation.deviance, *bounds))
            gram = approximation.gram.scale(approximation.deviance / deviance)
            approximation = replace(approximation, deviance=deviance, gram=gram)
        try:
            new_sp = penalties.select_penalty(approximation, NO_PENALTY).sp
            if output is not None and _measure_edf_change(approximation, penalties, sp, new_sp) < EDF_TOLERANCE:
                break
        except NotPositiveDefiniteError:  # the fit is exact, so it has no curvature
            if output is not None:
                break
            new_sp = np.ones(len(smoothing.fixed_sp))
        sp = new_sp
        fixed_sp = np.where(smoothing.free, sp, smoothing.fixed_sp)
        trial = solve(replace(problem, smoothing=replace(smoothing, fixed_sp=fixed_sp)))
        if output is not None and output[0].converged and not trial[0].converged:  # ties can stall an extreme sp
            break
        output, state = trial, trial[1]
    assert output is not None
    return output


def _measure_edf_change(approximation: QuadraticApproximation, smoothing: Smoothing, old: Array, new: Array) -> float:
    """Return the largest change, between two ``sp``, of the degrees of freedom that a penalty removes."""
    diagonals = smoothing.penalty_diagonals
    removed = [
        sp * (diagonals @ approximation.gram.add_diagonal(sp @ diagonals).inverse.variances) for sp in (old, new)
    ]
    return float(np.abs(np.subtract(*removed)).max())


def summarise_pseudo_data(
    rows: Dataset, coef: Array, compute_terms: Callable[[Chunk, Array], tuple[Array, Any]]
) -> QuadraticApproximation:
    """Return the least squares problem of the pseudo-observations, with one curvature for all the rows.

    ``compute_terms(chunk, eta)`` gives each row's score and curvature, before its weight.
    """

    def sum_chunk(chunk: Chunk) -> list[object]:
        scores, curvatures = compute_terms(chunk, chunk.compute_eta(coef))
        return [
            chunk.weighted_sum(scores**2 * chunk.precision),
            chunk.weighted_sum(curvatures),
            chunk.X.rmatvec(chunk.apply_weights(scores)),
            chunk.X.compute_gram_blocks(chunk.weights),
        ]

    squares, curvature_sum, score, gram_blocks = rows.map_reduce(sum_chunk)
    gram = rows.design.compute_gram(gram_blocks).scale(curvature_sum / rows.weight_sum)
    return QuadraticApproximation(coef, rows.nobs * squares / curvature_sum, score, gram)
