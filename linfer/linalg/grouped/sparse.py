"""A Cholesky factorisation that eliminates the largest grouping level by level, and is sparse or dense after it."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from ...runtime import Array, get_memory_limit
from ..factorization import NotPositiveDefiniteError
from . import sparse_kernels
from .pattern import BlockPattern, Blocks, LevelPairs, sort_distinct

DENSE_RATIO = 7  # LAPACK is about this factor squared faster than the sparse kernel, per operation
MAX_SPARSE_COLUMN_LENGTH = 1000  # bounds the work of one sparse column
MAX_UNORDERED_TAIL = 1500  # a larger dense part repays the search for a fill-reducing order
MAX_ORDERED_DEGREE = 200  # mean products per remaining column; a denser Schur complement has no sparse factor
MAX_ORDERED_PRODUCTS = 3e7  # bounds the cost of forming the pattern of the Schur complement
DENSE_ROW_MULTIPLE = 10  # of the root of the size: the length of a dense row, as in AMD
MAX_TAIL_SIZE = 6000  # a dense factor and inverse of this size take seconds, in each iteration
TAIL_COPY_COUNT = 4  # the factor and the inverse, of the current and the trial parameters


class FactorStructure(NamedTuple):
    """The result of the symbolic analysis; see `sparse_kernels` for ``starts`` and ``rows``.

    ``order`` lists the effects in elimination order. ``positions`` locates each entry of the pattern in a buffer of
    the sparse values followed by the dense part.
    """

    pattern: BlockPattern
    order: Array
    starts: Array
    rows: Array
    positions: Array

    def split_buffer(self, buffer: Array) -> tuple[Array, Array]:
        """Return views of the sparse values and the dense part."""
        return buffer[: len(self.rows)], buffer[len(self.rows) :].reshape(self.tail_size, self.tail_size)

    @property
    def tail_size(self) -> int:
        return len(self.order) + 1 - len(self.starts)

    @property
    def is_affordable(self) -> bool:
        return self.tail_size <= MAX_TAIL_SIZE and 8 * TAIL_COPY_COUNT * self.tail_size**2 < get_memory_limit()


def analyse_pattern(pattern: BlockPattern) -> FactorStructure | None:
    """Return the structure of the factor, or None if its dense part is too large for an exact factorisation."""
    rows, columns = pattern.entry_indices
    degrees = np.bincount(rows, minlength=pattern.size) + np.bincount(columns, minlength=pattern.size)
    # Eliminating the larger groupings first causes no fill if the groupings are nested.
    rest = [start + np.argsort(degrees[start:stop], kind="stable") for start, stop in pairwise(pattern.offsets[1:])]
    structure = _find_structure(pattern, pattern.offsets[1], np.concatenate(rest))
    if structure.tail_size > MAX_UNORDERED_TAIL and (order := _find_minimum_degree_order(pattern)) is not None:
        ordered = _find_structure(pattern, pattern.offsets[1], order)
        structure = min(structure, ordered, key=lambda candidate: candidate.tail_size)
    return structure if structure.is_affordable else None


def factorize_symmetric(matrix: Any, ridge: float) -> SparseFactorization | None:
    """Return the factor of a symmetric SciPy ``matrix + ridge * I``, or None if it is too large."""
    from scipy.sparse import triu

    upper, size = triu(matrix, 1, "coo"), matrix.shape[0]
    pattern = BlockPattern([(1, size)], [LevelPairs(0, 0, upper.row, upper.col)])
    structure = _find_structure(pattern, 0, _order_by_minimum_degree(matrix.tocsr()))
    blocks = [matrix.diagonal() + ridge, upper.data]
    return SparseFactorization(structure, blocks) if structure.is_affordable else None


def _find_structure(pattern: BlockPattern, lead_size: int, rest_order: Array) -> FactorStructure:
    """Analyse the factor that eliminates the first ``lead_size`` effects, and then the effects ``rest_order``."""
    size, order = pattern.size, np.append(np.arange(lead_size), rest_order)
    ranks = np.argsort(order)
    first, second = (ranks[indices] for indices in pattern.entry_indices)
    entry_columns, entry_rows = np.minimum(first, second), np.maximum(first, second)
    entry_keys = entry_columns * size + entry_rows
    matrix_columns, matrix_rows = np.divmod(sort_distinct(entry_keys), size)
    matrix_starts = np.searchsorted(matrix_columns, np.arange(size + 1))
    starts, rows = sparse_kernels.find_factor_structure(
        matrix_starts, matrix_rows, lead_size, DENSE_RATIO, MAX_SPARSE_COLUMN_LENGTH
    )
    sparse_count = len(starts) - 1
    factor_keys = np.repeat(np.arange(sparse_count) * size, np.diff(starts)) + rows
    tail_positions = len(rows) + (entry_columns - sparse_count) * (size - sparse_count) + entry_rows - sparse_count
    positions = np.where(entry_columns < sparse_count, np.searchsorted(factor_keys, entry_keys), tail_positions)
    return FactorStructure(pattern, order, starts, rows, positions)


def _find_minimum_degree_order(pattern: BlockPattern) -> Array | None:
    """Return a fill-reducing order of the effects after the first grouping, or None if no order can help."""
    lead_size, matrix = pattern.offsets[1], pattern.build_sparse_matrix(np.ones(len(pattern.entry_indices[0])))
    cross = matrix[:lead_size, lead_size:]
    if (np.diff(cross.indptr).astype(float) ** 2).sum() > MAX_ORDERED_PRODUCTS:
        return None
    schur = cross.T @ cross + matrix[lead_size:, lead_size:]
    if schur.nnz > MAX_ORDERED_DEGREE * schur.shape[0]:
        return None
    return lead_size + _order_by_minimum_degree(schur.tocsr())


def _order_by_minimum_degree(matrix: Any) -> Array:
    """Return a fill-reducing order of a symmetric CSR ``matrix``. Dense rows, which slow the search, come last."""
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import spilu

    is_dense = np.diff(matrix.indptr) > min(DENSE_ROW_MULTIPLE * np.sqrt(matrix.shape[0]), MAX_SPARSE_COLUMN_LENGTH)
    if not len(sparse_rows := np.flatnonzero(~is_dense)):
        return np.flatnonzero(is_dense)
    # SciPy exposes SuperLU's ordering only through a factorisation, so this one drops every off-diagonal entry.
    magnitudes = abs(matrix[sparse_rows][:, sparse_rows])
    dominant = (magnitudes + (magnitudes.sum() + 1) * eye_array(len(sparse_rows))).tocsc()
    factor = spilu(dominant, 1.0, 1.0, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return np.append(sparse_rows[np.argsort(factor.perm_c)], np.flatnonzero(is_dense))


class SparseFactorization:
    """The numerical factor of ``blocks`` on an analysed ``structure``."""

    log_determinant_error = 0.0

    def __init__(self, structure: FactorStructure, blocks: Blocks) -> None:
        self._structure, buffer = structure, np.zeros(len(structure.rows) + structure.tail_size**2)
        buffer[structure.positions] = structure.pattern.flatten(blocks)
        self._values, tail = structure.split_buffer(buffer)
        self._sparse_part = (structure.starts, structure.rows, self._values)
        if not sparse_kernels.eliminate_sparse_columns(*self._sparse_part, tail):
            raise NotPositiveDefiniteError
        self._tail_factor, info = lapack.dpotrf(tail.T, lower=True, clean=False, overwrite_a=True)
        if info:
            raise NotPositiveDefiniteError

    def solve(self, rhs: Array) -> Array:
        if not rhs.size:
            return rhs
        order, tail = self._structure.order, slice(len(self._structure.starts) - 1, None)
        vectors = np.atleast_2d(rhs.T).take(order, axis=1)
        sparse_kernels.substitute_forward(*self._sparse_part, vectors)
        vectors[:, tail] = lapack.dpotrs(self._tail_factor, vectors[:, tail].T, lower=True)[0].T
        sparse_kernels.substitute_backward(*self._sparse_part, vectors)
        solution = np.empty_like(vectors)
        solution[:, order] = vectors
        return solution.T.reshape(rhs.shape)

    def compute_log_determinant(self) -> float:
        diagonal = np.append(self._values[self._structure.starts[:-1]], self._tail_factor.diagonal())
        return float(2 * np.log(diagonal).sum())

    def compute_inverse_blocks(self) -> Blocks:
        buffer = np.zeros(len(self._values) + self._tail_factor.size)
        inverse, tail_inverse = self._structure.split_buffer(buffer)
        tail_inverse.T[...] = self._tail_factor
        lapack.dpotri(tail_inverse.T, lower=True, overwrite_c=True)
        sparse_kernels.invert_sparse_columns(*self._sparse_part, inverse, tail_inverse)
        return self._structure.pattern.unflatten(buffer[self._structure.positions])
