"""Factorisations of a matrix on a `BlockPattern`, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from ...runtime import Array
from ..factorization import CholeskyFactorization, Factorization, NotPositiveDefiniteError
from .pattern import BlockPattern, Blocks

MAX_DENSE_SIZE = 400  # up to this many effects, a dense factor costs less than loading the compiled sparse one


class LevelFactorization(Factorization, Protocol):
    """A factorisation that also gives the inverse on its pattern."""

    @property
    def log_determinant_error(self) -> float:
        """The standard error of a stochastic log determinant, and otherwise zero."""

    def compute_inverse_blocks(self) -> Blocks:
        """Return the blocks of the inverse at which the matrix is nonzero."""


class BlockDiagonalFactorization:
    """The matrix of a single grouping. All its (q, q) blocks are inverted together, by the sweep operator."""

    log_determinant_error = 0.0

    def __init__(self, blocks: Blocks) -> None:
        inverse, self._log_determinant = blocks[0].copy(), 0.0
        for j in range(len(inverse)):
            pivot_row = inverse[j].copy()
            pivots = pivot_row[j]
            if not pivots.min() > 0:
                raise NotPositiveDefiniteError
            self._log_determinant += float(np.log(pivots).sum())
            multipliers = pivot_row / pivots
            inverse -= multipliers[:, None] * pivot_row
            inverse[j] = inverse[:, j] = multipliers
            inverse[j, j] = -1 / pivots
        self._inverse = np.negative(inverse, out=inverse)

    def solve(self, rhs: Array) -> Array:
        effects = rhs.T.reshape(rhs.shape[1:] + self._inverse.shape[1:])
        return np.einsum("abl,...bl->...al", self._inverse, effects).reshape(rhs.shape[::-1]).T

    def compute_log_determinant(self) -> float:
        return self._log_determinant

    def compute_inverse_blocks(self) -> Blocks:
        return [self._inverse]


class DenseLevelFactorization(CholeskyFactorization):
    """A small matrix of several groupings, stored densely."""

    log_determinant_error = 0.0

    def __init__(self, pattern: BlockPattern, blocks: Blocks) -> None:
        matrix, self._pattern = np.zeros((pattern.size, pattern.size), order="F"), pattern
        matrix[pattern.entry_indices] = pattern.flatten(blocks)
        super().__init__(matrix)

    def compute_inverse_blocks(self) -> Blocks:
        upper_inverse, (rows, columns) = lapack.dpotri(self.upper)[0], self._pattern.entry_indices
        return self._pattern.unflatten(upper_inverse[np.minimum(rows, columns), np.maximum(rows, columns)])


def select_factorization(pattern: BlockPattern) -> Callable[[Blocks], LevelFactorization]:
    """Return the constructor of the fastest factorisation. The first grouping should be the largest."""
    if len(pattern.shapes) == 1:
        return BlockDiagonalFactorization
    if pattern.size <= MAX_DENSE_SIZE:
        return partial(DenseLevelFactorization, pattern)
    from .iterative import IterativeFactorization
    from .sparse import SparseFactorization, analyse_pattern

    structure = analyse_pattern(pattern)
    return partial(IterativeFactorization, pattern) if structure is None else partial(SparseFactorization, structure)
