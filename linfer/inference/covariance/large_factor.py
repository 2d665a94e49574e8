"""Sandwich covariances in time and memory linear in the levels of one large factor.

The inverse bread is ``diag(d) + L L'``. A unit with the score ``s`` has the influence ``e + L t``, in which ``e = d s``
is sparse and ``t = L's`` is short.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ...data.grouping import intersect_codes
from ...data.rows import Chunk
from ...linalg.gram import Covariance
from ...linalg.sparse_covariance import SparseCovariance
from ...objective.losses import HessianType
from ...runtime import Array, check_memory
from ...solvers.problem import SolverState
from .equations import CLUSTER_KEY, EstimatingEquations

MIN_FACTOR_LEVELS = 500  # with fewer, the dense meat takes under 0.1 s


@dataclass(eq=False)
class InfluenceSums:
    """A weighted sum of meats. Each term has a multiplier, and the units' ``e`` (sparse) and ``t`` (units, k)."""

    terms: list[tuple[float, Any, Array]]

    def __mul__(self, factor: float) -> InfluenceSums:
        return InfluenceSums([(multiplier * factor, *parts) for multiplier, *parts in self.terms])  # type: ignore[misc]

    def __add__(self, other: InfluenceSums) -> InfluenceSums:
        return InfluenceSums(self.terms + other.terms)


def has_large_factor(state: SolverState) -> bool:
    """Return whether `LargeFactorEquations` suit the fit with this ``state``."""
    levels, is_plain = state.rows.design.layout.diagonal_slice, type(state) is SolverState and state.nuisance is None
    return (
        is_plain and state.rows.is_in_memory and levels is not None and levels.stop - levels.start >= MIN_FACTOR_LEVELS
    )


class LargeFactorEquations(EstimatingEquations):
    """Equations whose meats are `InfluenceSums`."""

    def sum_independent(self, exponent: int, cov_type: str) -> Any:
        def compute_scores(chunk: Chunk) -> Array:
            _, score, weight, _ = self._compute_derivatives(chunk, HessianType.EXPECTED if exponent else None)
            return score * np.sqrt(
                chunk.apply_weights(np.ones(chunk.size)) * self._compute_multipliers(chunk, weight, exponent, cov_type)
            )

        return self._sum_by_unit(self.rows.map_concatenate(compute_scores), np.arange(self.rows.size))

    def sum_clustered(self, clusterings: tuple[Any, ...]) -> tuple[int, Any]:
        codes = reduce(intersect_codes, clusterings)
        codes = self.attach_columns({CLUSTER_KEY: codes}).materialize().columns[CLUSTER_KEY]
        scores = self.rows.map_concatenate(lambda chunk: chunk.apply_weights(self._compute_derivatives(chunk).score))
        return int(np.count_nonzero(np.bincount(codes))), self._sum_by_unit(scores, codes)

    def _sum_by_unit(self, scores: Array, units: Array) -> InfluenceSums:
        """Return the influences of the ``units`` (n,), whose rows have the weighted ``scores`` (n,)."""
        from scipy.sparse import csr_array

        rows, root, diagonal = self.rows, self.inverse_bread.left_factor, self.inverse_bread.diagonal
        levels, unit_count = rows.design.layout.diagonal_slice, int(units.max()) + 1
        assert diagonal is not None and levels is not None
        check_memory(
            3 * rows.size * root.shape[1], "The scores of a robust covariance", "Absorb the factors: y ~ x | g."
        )

        def read_factor(chunk: Chunk) -> Array:
            """Return each row's column among the levels, or -1 for the reference, and its value."""
            cell = next(cell for cell in chunk.X.cells if cell[1] == levels)
            columns = cell.block.decode(np.arange(1.0, cell.block.size + 1)).take(cell.codes) - 1
            return np.array([columns, np.ones(chunk.size) if cell.values is None else cell.values[0]])

        columns, values = rows.map_concatenate(read_factor)
        values, columns = values * scores * (columns >= 0), levels.start + columns.clip(0).astype(int)
        sparse = csr_array((values * diagonal[columns], (units, columns)), (unit_count, len(diagonal)))
        membership = csr_array((scores, (units, np.arange(rows.size))), (unit_count, rows.size))
        return InfluenceSums([(1.0, sparse, membership @ rows.map_concatenate(lambda chunk: chunk.X.matvec(root)).T)])

    def compute_model_covariance(self, meat: InfluenceSums) -> Covariance:
        from scipy.sparse import diags_array, eye_array, vstack

        inverse, basis, terms = self.inverse_bread, self.state.basis, list(meat.terms)
        assert inverse.diagonal is not None
        root = inverse.left_factor
        if (ridge := self.state.penalty.ridge) is not None:  # the smooths' prior accounts for smoothing bias
            terms.append(
                (self.fit.scale, diags_array(np.sqrt(ridge) * inverse.diagonal).tocsr(), np.sqrt(ridge)[:, None] * root)
            )
        cross = sum(multiplier * (sparse.T @ dense) for multiplier, sparse, dense in terms)
        core = sum(multiplier * (dense.T @ dense) for multiplier, _, dense in terms)
        left, right = (
            basis.to_model_coordinates(np.hstack(parts)) for parts in ([root, cross], [root @ core + cross, root])
        )
        to_model = eye_array(basis.model.size, format="csr")[np.flatnonzero(basis.untransformed_mask)]
        sparse_root = vstack([sparse for _, sparse, _ in terms], "csr")[:, : to_model.shape[0]] @ to_model
        multipliers = np.concatenate([np.full(len(dense), multiplier) for multiplier, _, dense in terms])
        return SparseCovariance.from_factors(left, right, sparse_root, multipliers)
