"""The normal equations ``D'WD a = b`` of absorbed effects.

The largest grouping is eliminated exactly, and conjugate gradients solve its Schur complement, which is singular but
consistent. Where few rows connect the levels they converge slowly; a sparse factor, which is cheap just then, takes
over as the preconditioner.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from ...errors import LinferError
from ...runtime import Array, parallel_map
from .design import accumulate_level_sums, add_effects
from .graph import LevelGraph

MIN_RESIDUAL_FRACTION = 1e-8  # of a column's sum of squares; a smaller residual is lost in cancellation
MIN_ERROR_FRACTION = 1e-24  # of the same; below it, rounding error makes a singular system inconsistent
PROBE_COLUMNS, PROBE_ITERATIONS = 2, 4  # after which the rate of convergence is judged
MAX_DIAGONAL_ITERATIONS = 30  # forming and factorising the Schur complement costs about as much as these
MAX_ITERATIONS = 20_000
MAX_SCHUR_PRODUCTS = 3e8  # bounds the time and memory of forming the Schur complement
FACTOR_RIDGE = 1e-9  # relative to the diagonal; makes the preconditioner positive definite
RANK_TOLERANCE = 1e-10  # a smaller pivot of the scaled Schur complement is rounding error
MIN_PARALLEL_ROWS = 20_000

Preconditioner = Callable[[Array], Array]


class EffectSystem:
    """The equations on ``graph`` with the row ``weights`` (n,), or None for ones.

    ``previous`` is the system of the last iteration, which tells whether a factor is needed.
    """

    def __init__(self, graph: LevelGraph, weights: Array | None, previous: EffectSystem | None = None) -> None:
        self.graph = graph
        self._needs_factor: bool = previous is not None and previous._needs_factor
        self._row_weights = weights
        self._weights = None if weights is None else graph.sort_rows(weights)
        self.totals = graph.row_counts.astype(float)  # the diagonal of D'WD
        if weights is not None or graph.values is not None:
            self._sum_totals()
        inverse_totals = np.divide(1, self.totals, np.zeros(len(self.totals)), where=self.totals > 0)
        self.inverse_leading, self._inverse_rest = inverse_totals[graph.leading], inverse_totals[graph.rest]

    def _sum_totals(self) -> None:
        graph, weights = self.graph, np.ones(self.graph.starts[-1]) if self._weights is None else self._weights
        is_used, self.totals[graph.rest] = np.diff(graph.starts) > 0, 0
        self.totals[graph.leading][is_used] = np.add.reduceat(weights, graph.starts[:-1][is_used])
        for index, codes in enumerate(graph.codes):
            squares = weights if graph.values is None else weights * graph.values[index] ** 2
            self.totals[graph.rest] += np.bincount(codes, squares, len(graph.rest))

    def eliminate_leading(self, vector: Array, leading_rhs: Array | None = None) -> tuple[Array, Array]:
        """Return the leading effects at the other effects ``vector``, and the left side of the other equations."""
        from .kernels import multiply_schur_complement

        graph = self.graph
        return multiply_schur_complement(
            vector, leading_rhs, graph.starts, self.inverse_leading, graph.codes, graph.values, self._weights
        )

    def solve(self, sums: Array, squares: Array, tolerance: float) -> tuple[Array, Array]:
        """Regress k columns on ``D``, given their ``sums = D'Wv`` (m, k) and weighted sums of ``squares`` (k,).

        ``tolerance`` bounds the error of the fitted values relative to the residuals.

        Returns
        -------
        effects : (m, k) array
        residual_squares : (k,) array
            At least `MIN_RESIDUAL_FRACTION` of ``squares``. At that limit the residuals need another round.
        """
        graph, rhs = self.graph, self.graph.centre_sums(np.array(sums.T, order="C"))
        solvers = [_ColumnSolver(self, *pair, tolerance) for pair in zip(rhs, squares, strict=True)]
        map_function: Any = parallel_map if graph.starts[-1] >= MIN_PARALLEL_ROWS else map

        def iterate_all(columns: list[_ColumnSolver], precondition: Preconditioner, may_give_up: bool) -> bool:
            return all(list(map_function(lambda solver: solver.iterate(precondition, may_give_up), columns)))

        for columns in (solvers[-PROBE_COLUMNS:], solvers[:-PROBE_COLUMNS]):
            self._needs_factor = self._needs_factor or not iterate_all(columns, self._scale_by_diagonal, True)
        if self._needs_factor and not iterate_all(solvers, self._preconditioner, False):
            raise LinferError(
                f"The absorbed effects did not converge in {MAX_ITERATIONS:,} iterations. Check for extreme weights, "
                "or absorb fewer factors."
            )
        effects = graph.uncentre_effects(np.array([solver.effects for solver in solvers]).reshape(rhs.shape))
        return effects.T, np.array([solver.residual_squares for solver in solvers])

    def compute_quadratic_form(self, sums: Array) -> float:
        """Return ``b' (D'WD)⁻ b`` for the ``sums`` ``b`` (m, 1)."""
        magnitude = 2 * (sums[:, 0] ** 2 / np.where(self.totals > 0, self.totals, np.inf)).sum(keepdims=True)
        return float(np.vdot(sums, self.solve(sums, magnitude, MIN_RESIDUAL_FRACTION)[0]))

    def draw_null_vectors(self, count: int, tolerance: float) -> Array:
        """Return ``count`` random null vectors (count, m) of ``D``, whose products with a row's parts are about 1."""
        graph, size = self.graph, self.graph.design.size
        vectors = np.random.default_rng(0).standard_normal((count, size))
        if graph.values is not None:  # slopes are drawn in inverse proportion to their variables
            for slopes, intercepts, _ in graph.slope_centres:
                vectors[:, slopes] *= np.sqrt(self.totals[intercepts].sum() / (self.totals[slopes].sum() or 1.0))
        vectors = graph.uncentre_effects(vectors).T.copy()
        weights = np.ones(graph.starts[-1]) if self._row_weights is None else self._row_weights
        sums, values = np.zeros((size, count)), add_effects(np.zeros((count, len(weights))), graph.effects, vectors)
        accumulate_level_sums(sums, graph.effects, weights, values)
        return (vectors - self.solve(sums, values**2 @ weights, tolerance)[0]).T

    def _scale_by_diagonal(self, residual: Array) -> Array:
        return residual * self._inverse_rest

    @cached_property
    def _cross_products(self) -> Any:
        """The sparse matrix ``L'WR``, with the columns of ``R`` scaled to unit norm."""
        from scipy.sparse import csr_array

        from .kernels import merge_rows_by_level

        graph = self.graph
        values, indices, starts = merge_rows_by_level(
            graph.starts, graph.codes, graph.values, self._weights, len(graph.rest)
        )
        return csr_array(
            (values * np.sqrt(self._inverse_rest)[indices], indices, starts), (len(starts) - 1, len(graph.rest))
        )

    def _sum_rest_products(self) -> Any:
        """Return the scaled ``R'WR`` as a sparse matrix."""
        from scipy.sparse import csr_array, diags_array

        from .kernels import group_rows, merge_rows_by_level

        graph, size = self.graph, len(self.graph.rest)
        upper, scaling = csr_array((size, size)), diags_array(np.sqrt(self._inverse_rest))
        for left, right in itertools.combinations(range(len(graph.codes)), 2):
            products = np.ones(graph.starts[-1]) if self._weights is None else self._weights
            products = products if graph.values is None else products * graph.values[left] * graph.values[right]
            starts, order = group_rows(graph.codes[left], size)
            upper += csr_array(
                merge_rows_by_level(starts, (graph.codes[right][order],), None, products[order], size), (size, size)
            )
        return scaling @ (upper + upper.T + diags_array(self.totals[graph.rest])) @ scaling

    def _sum_eliminated_products(self) -> Any:
        """Return the scaled ``R'WL (L'WL)⁻¹ L'WR`` as a sparse matrix."""
        regression = self._cross_products.copy()
        regression.data *= np.repeat(self.inverse_leading, np.diff(regression.indptr))
        return self._cross_products.T.tocsr() @ regression

    def _build_schur_complement(self) -> Any:
        """Return the scaled Schur complement as a sparse matrix."""
        products, eliminated = parallel_map(
            lambda function: function(), [self._sum_rest_products, self._sum_eliminated_products]
        )
        return products - eliminated

    @cached_property
    def _preconditioner(self) -> Preconditioner:
        """The solver of the factorised Schur complement or, if the factor would be too large, of its diagonal."""
        from ..grouped.sparse import factorize_symmetric

        roots, product_count = np.sqrt(self._inverse_rest), (np.diff(self._cross_products.indptr) ** 2.0).sum()
        is_affordable = product_count <= MAX_SCHUR_PRODUCTS
        factor = factorize_symmetric(self._build_schur_complement(), FACTOR_RIDGE) if is_affordable else None
        return self._scale_by_diagonal if factor is None else lambda residual: roots * factor.solve(roots * residual)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_preconditioner", "_cross_products")}

    @cached_property
    def _pivoted_factor(self) -> tuple[Array, Array]:
        """The independent columns of ``R`` after ``L``, and the Cholesky factor of their scaled Schur complement."""
        if not len(self.graph.rest):
            return np.empty(0, int), np.empty((0, 0))
        schur = self._build_schur_complement().toarray()
        factor, pivots, rank, _ = lapack.dpstrf(schur, RANK_TOLERANCE)
        rank *= bool(schur.diagonal().max() > RANK_TOLERANCE)  # LAPACK accepts any positive first pivot
        return pivots[:rank] - 1, np.triu(factor[:rank, :rank])

    def compute_rank(self) -> int:
        """Return the exact rank of ``D``, from a dense factorisation."""
        return int(np.count_nonzero(self.inverse_leading)) + len(self._pivoted_factor[0])

    def compute_rest_root(self) -> Array:
        """Return ``F`` (m, r) such that ``D F`` is orthonormal, and spans what ``R`` adds to ``L``."""
        graph, (columns, factor) = self.graph, self._pivoted_factor
        root = np.zeros((len(columns), graph.design.size))
        if len(columns):
            inverse = lapack.dtrtri(factor)[0]
            root[:, graph.rest[columns]] = inverse.T * np.sqrt(self._inverse_rest[columns])
            root[:, graph.leading] = -(self._cross_products[:, columns] @ inverse).T * self.inverse_leading
        return np.ascontiguousarray(graph.uncentre_effects(root).T)


class _ColumnSolver:
    """Conjugate gradients for one right side ``rhs`` (m,), which can resume with another preconditioner."""

    def __init__(self, system: EffectSystem, rhs: Array, squares: float, tolerance: float) -> None:
        graph = system.graph
        self._system, self._squares, self._tolerance = system, squares, tolerance
        self.effects = np.zeros(len(rhs))
        self._leading_rhs, self._rest_rhs = rhs[graph.leading], rhs[graph.rest]
        self.effects[graph.leading] = self._leading_rhs * system.inverse_leading
        self._remaining = float(squares - self._leading_rhs @ self.effects[graph.leading])
        self._residual: Array | None = None
        self._is_solved = not (len(graph.rest) and rhs.any())

    @property
    def residual_squares(self) -> float:
        return max(self._remaining, MIN_RESIDUAL_FRACTION * self._squares)

    def iterate(self, precondition: Preconditioner, may_give_up: bool) -> bool:
        """Iterate to the tolerance and return True, or return False. With ``may_give_up``, do so if it is slow."""
        if self._is_solved:
            return True
        system, graph = self._system, self._system.graph
        if self._residual is None:
            self._residual = self._rest_rhs - system.eliminate_leading(np.zeros(len(graph.rest)), self._leading_rhs)[1]
        residual, direction, errors = self._residual, np.zeros(len(graph.rest)), [np.inf]
        for iteration in range(MAX_ITERATIONS):
            preconditioned = precondition(residual)
            errors.append(error := float(residual @ preconditioned))
            target = max(self._tolerance**2 * self.residual_squares, MIN_ERROR_FRACTION * self._squares)
            if error <= target:
                break
            if may_give_up and iteration >= PROBE_ITERATIONS:
                rate = min(np.sqrt(error / errors[-3]), 1.0)
                if error * rate ** max(MAX_DIAGONAL_ITERATIONS - iteration, 0) > target:
                    return False
            direction = preconditioned + error / errors[-2] * direction
            leading_direction, product = system.eliminate_leading(direction)
            if not (curvature := direction @ product) > 0:  # only rounding error in the null space is left
                break
            length = float(error / curvature)
            self.effects[graph.rest] += length * direction
            self.effects[graph.leading] += length * leading_direction
            residual -= length * product
            self._remaining -= length * error
        else:
            return False
        self._is_solved = True
        return True
