"""Weighted least squares with absorbed effects, by the theorem of Frisch, Waugh and Lovell."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...data.rows import OFFSET, WEIGHTS, Chunk, Dataset
from ...linalg.absorbed.design import AbsorbedDesign, EffectRows, WithinColumns, accumulate_level_sums, add_effects
from ...linalg.absorbed.graph import LevelGraph
from ...linalg.absorbed.system import MIN_RESIDUAL_FRACTION, EffectSystem
from ...linalg.computed import ComputedDesign
from ...linalg.factorization import NotPositiveDefiniteError
from ...linalg.gram import BlockGram
from ...objective.families import Gaussian
from ...objective.losses import Likelihood
from ...runtime import Array, check_memory
from ..estimate import Details, Estimate
from ..irls import Control
from ..likelihood import maximise_likelihood
from ..preconditioning import ALIASING_TOLERANCE, ESTIMABILITY_TOLERANCE, MAX_INFLATION_SMALL
from ..problem import Problem, SolverState

MAX_REFINEMENTS = 4  # each gains eight digits in the sum of squares of a column that the effects nearly absorb
COLLINEAR_TOLERANCE = 1e-11  # of the projection, where the within columns are nearly collinear
WITHIN_PRECISION = 1e-8  # the relative error of a within column at that tolerance, with a margin
MAX_EXACT_RANK_SIZE = 2000  # columns outside the largest grouping, of which a dense factorisation finds the rank
MAX_EXACT_RANK_ROWS = 100_000  # with more rows, it is used only if those columns are many for the rows
ROWS_PER_NEGLIGIBLE_COLUMN = 1000  # so that the bound on the rank changes a standard error by under 0.05%
TABLE_COPY_COUNT = 6  # arrays of levels by columns that exist at once


@dataclass(frozen=True, eq=False)
class AbsorbedDetails(Details):
    """The estimates of the absorbed effects.

    Attributes
    ----------
    effects, rank
        One solution (m,), in the order of `AbsorbedDesign`, and the number of effects that are identified.
    within_squares
        For least squares, the deviance of the effects alone.
    column_means, mean_effect, weight_sum
        The means of the design's columns (p,) and of the effects under the working weights, and those weights' sum.
    null_effects
        The effects (m,) that complete ``Estimate.null_space_vector``, if there is one.
    """

    effects: Array
    rank: float
    within_squares: float
    column_means: Array
    mean_effect: float
    weight_sum: float
    null_effects: Array | None


@dataclass(eq=False, kw_only=True)
class AbsorbedState(SolverState):
    """A state whose rows have the within design, and the regression of the response on the effects in their offset."""

    system: EffectSystem
    within_columns: WithinColumns


class WithinFit(NamedTuple):
    """The result of one weighted least squares problem."""

    estimate: Estimate
    state: AbsorbedState

    @property
    def effects(self) -> Array:
        return self.estimate.get_details(AbsorbedDetails).effects


def build_level_graph(rows: Dataset, design: AbsorbedDesign) -> LevelGraph:
    """Collect the level codes and slope variables of all ``rows``."""

    def read_arrays(partition: Dataset) -> list[Array]:
        effects = design.read(partition.columns, partition.size)
        return [effect.codes if effect.values is None else effect.values for effect in effects]

    arrays, effects = iter(rows.collect(read_arrays)), []
    for intercepts, *slopes in design.slices:
        effects.append(EffectRows(intercepts, codes := next(arrays), None))
        effects += [EffectRows(levels, codes, next(arrays)) for levels in slopes]
    return LevelGraph(design, effects)


class WithinSolver:
    """Solves a sequence of least squares problems on one ``graph``. Each starts from the last one's projection."""

    def __init__(self, problem: Problem, graph: LevelGraph) -> None:
        self.problem, self.graph, size = problem, graph, problem.rows.design.size
        check_memory(
            TABLE_COPY_COUNT * graph.design.size * (size + 1),
            f"A model of {graph.design.size:,} absorbed effects and {size:,} columns",
            "Absorb the largest factor among the columns too.",
        )
        self.rank = _find_rank(graph)
        self._table = np.zeros((graph.design.size, size + 1))  # minus the regression of [X, y - offset] on D
        self._omitted = np.zeros(size, bool) if problem.omitted is None else problem.omitted
        self._is_absorbed = np.zeros(size, bool)
        self._column_norms: Array | None = None
        self._system: EffectSystem | None = None

    def solve(self, rows: Dataset, tolerance: float) -> WithinFit:
        """Return the fit of ``rows``, whose projection on the effects has the relative error ``tolerance``."""
        system = self._update_system(rows)
        estimate, state = self._solve_within(rows, system, tolerance)
        if state.basis.is_rank_revealing and tolerance > COLLINEAR_TOLERANCE:
            estimate, state = self._solve_within(rows, system, COLLINEAR_TOLERANCE)
        return WithinFit(estimate, state)

    def approximate(self, rows: Dataset, tolerance: float) -> tuple[Array, Array] | None:
        """Return the coefficients and effects from the projection's own sums, which saves a pass over the rows.

        None means that `solve` is needed, because there are smooths or the columns are nearly collinear.
        """
        if self.problem.smoothing is not None:
            return None
        gram = self._project(rows, self._update_system(rows), tolerance)[1]
        columns, coef = np.flatnonzero(~(self._omitted | self._is_absorbed)), np.zeros(len(self._omitted))
        information = BlockGram(gram[np.ix_(columns, columns)])
        try:
            if (information.inverse.variances * information.diagonal()).max(initial=0) > MAX_INFLATION_SMALL:
                return None
        except NotPositiveDefiniteError:
            return None
        coef[columns] = information.inverse.matvec(gram[columns, -1])
        return coef, self._table @ np.append(coef, -1)

    def _update_system(self, rows: Dataset) -> EffectSystem:
        weights = rows.collect(lambda part: [part.columns[WEIGHTS]])[0] if self._has_weights(rows) else None
        self._system = EffectSystem(self.graph, weights, self._system)
        return self._system

    def _has_weights(self, rows: Dataset) -> bool:
        return WEIGHTS in rows.columns or not self.problem.loss.is_quadratic

    def _solve_within(self, rows: Dataset, system: EffectSystem, tolerance: float) -> tuple[Estimate, AbsorbedState]:
        means, gram = self._project(rows, system, tolerance)
        problem, absorbed, response_effects = self.problem, self.graph.design, -self._table[:, -1]
        within_columns = WithinColumns(rows.design, absorbed, np.ascontiguousarray(self._table[:, :-1]))

        def compute_offset(chunk: Chunk) -> Array:
            return absorbed.matvec(chunk.columns, chunk.size, response_effects) + chunk.columns.get(OFFSET, 0.0)

        design = ComputedDesign.from_function(within_columns, rows.design.size, rows.design.materialize)
        smoothing = problem.smoothing and replace(problem.smoothing, nobs=problem.smoothing.nobs - self.rank)
        estimate, state = maximise_likelihood(
            Problem(
                rows.with_columns({OFFSET: rows.compute_column(compute_offset)}).with_design(design),
                Likelihood(Gaussian()),
                Control(),
                smoothing,
                self._omitted | self._is_absorbed,
                np.maximum(np.zeros(design.size) if problem.precision is None else problem.precision, WITHIN_PRECISION),
                terms=problem.terms,
            )
        )
        assert state is not None
        self._mark_absorbed_columns(estimate)
        table, null_vector = within_columns.table, estimate.null_space_vector
        estimate.details = AbsorbedDetails(
            response_effects + table @ estimate.coef,
            self.rank,
            float(gram[-1, -1]),
            means[:-1],
            float(means[-1] - means[:-1] @ estimate.coef),
            float(system.totals[self.graph.leading].sum()),
            None if null_vector is None else table @ null_vector,
        )
        return estimate, AbsorbedState(**vars(state), system=system, within_columns=within_columns)

    def _project(self, rows: Dataset, system: EffectSystem, tolerance: float) -> tuple[Array, Array]:
        """Refine the regression of ``[X, y - offset]`` on ``D``. Return their means and within Gram matrix."""
        for _ in range(MAX_REFINEMENTS):
            sums, gram, totals = self._sum_residuals(rows)
            squares = gram.diagonal()
            weight_sum = system.totals[self.graph.leading].sum()
            if self._column_norms is None:
                self._column_norms = np.sqrt(squares / weight_sum)
            is_skipped = np.append(self._is_absorbed | self._omitted, False)
            changes, within_squares = system.solve(sums * ~is_skipped, squares, tolerance)
            self._table -= changes
            precision = np.append(0 * self._omitted if self.problem.precision is None else self.problem.precision, 0)
            noise = np.maximum(precision, ALIASING_TOLERANCE) * self._column_norms
            is_negligible = within_squares <= noise**2 * weight_sum
            self._is_absorbed |= is_negligible[:-1] & ~self._omitted & ~self.problem.penalised
            if (is_skipped | is_negligible | (within_squares > MIN_RESIDUAL_FRACTION * squares)).all():
                break
        gram = gram - (sums.T @ changes + changes.T @ sums) / 2
        np.fill_diagonal(gram, within_squares)
        return totals / weight_sum, gram

    def _sum_residuals(self, rows: Dataset) -> list[Array]:
        """Return ``D'W r`` (m, k) and ``r'Wr`` (k, k) of the current residuals, and the columns' weighted sums."""
        absorbed, table, shape = (
            self.graph.design,
            None if self._column_norms is None else self._table,
            self._table.shape,
        )

        def add_chunk(sums: list[Any], chunk: Chunk) -> None:
            columns, effects = np.empty((shape[1], chunk.size)), absorbed.read(chunk.columns, chunk.size)
            columns[:-1], columns[-1] = chunk.X.to_array(), chunk.y if chunk.offset is None else chunk.y - chunk.offset
            weights = np.ones(chunk.size) if chunk.weights is None else chunk.weights
            sums[2] += columns @ weights
            if table is not None:
                add_effects(columns, effects, table)
            accumulate_level_sums(sums[0], effects, weights, columns)
            sums[1] += chunk.apply_weights(columns) @ columns.T

        return rows.accumulate(lambda: [np.zeros(shape), np.zeros((shape[1], shape[1])), np.zeros(shape[1])], add_chunk)

    def _mark_absorbed_columns(self, estimate: Estimate) -> None:
        """Report the columns that the effects absorb as aliased, and add them to the null vector."""
        if not self._is_absorbed.any():
            return
        assert self._column_norms is not None
        scales = ESTIMABILITY_TOLERANCE * np.where(self._column_norms[:-1] > 0, self._column_norms[:-1], 1.0)
        null_vector = self._is_absorbed * np.random.default_rng(0).uniform(0.5, 1, len(scales)) / scales
        estimate.aliased = estimate.aliased | self._is_absorbed
        estimate.null_space_vector = null_vector + (
            0 if estimate.null_space_vector is None else estimate.null_space_vector
        )


def _find_rank(graph: LevelGraph) -> int:
    """Return the rank of ``D``: exactly where that is cheap or matters, and otherwise from the components."""
    rest_size, row_count = len(graph.rest), graph.starts[-1]
    is_bound_exact = graph.values is None and len(graph.effects) <= 2
    is_negligible = row_count > MAX_EXACT_RANK_ROWS and rest_size * ROWS_PER_NEGLIGIBLE_COLUMN < row_count
    if is_bound_exact or is_negligible or rest_size > MAX_EXACT_RANK_SIZE:
        return graph.component_rank
    return EffectSystem(graph, None).compute_rank()
