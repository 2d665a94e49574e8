"""The Gram matrix of a model with a smooth for each of many levels, and its inverse.

No row has columns of two levels, so the matrix is block diagonal with a dense border. The operations that a fit repeats
cost time linear in the levels. Any other falls back on the dense form, which is built on first use.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..runtime import Array
from .blocks import LevelCoding
from .factorization import CholeskyFactorization, NotPositiveDefiniteError
from .gram import BlockGram, Covariance


@dataclass(frozen=True, eq=False)
class LevelLayout:
    """The column ``indices`` (levels, q) of each level's block, where ``size`` marks padding, and of the ``border``."""

    size: int
    indices: Array
    border: Array

    def gather(self, values: Array) -> Array:
        """Return ``values`` (size, ...) by level, (levels, q, ...), with zeros as padding."""
        return np.concatenate([values, np.zeros((1, *values.shape[1:]))])[self.indices]

    def join(self, by_level: Array, border: Array | float) -> Array:
        """Invert `gather`, with ``border`` for the other columns."""
        values = np.empty((self.size + 1, *by_level.shape[2:]))
        values[self.indices], values[self.border] = by_level, border
        return values[:-1]

    def build_block_diagonal(self, blocks: Array) -> Array:
        """Return the dense matrix (size, size) that has only the ``blocks`` (levels, q, q)."""
        matrix, rows = np.zeros((self.size, self.size)), np.broadcast_to(self.indices[:, :, None], blocks.shape)
        is_used = (rows < self.size) & (rows.swapaxes(1, 2) < self.size)
        matrix[rows[is_used], rows.swapaxes(1, 2)[is_used]] = blocks[is_used]
        return matrix


class LevelGramBuilder(BlockGram):
    """Collects the blocks of a `LevelGram`, in which the columns ``level_slice`` have the ``coding``."""

    def __init__(self, size: int, level_slice: slice, coding: LevelCoding) -> None:
        count = level_slice.stop - level_slice.start
        other_count = size - count
        super().__init__(np.zeros((other_count,) * 2), level_slice, np.zeros(count), np.zeros((count, other_count)))
        self._coding, self._level_columns = coding, np.arange(size)[level_slice]

    def set_levels(self, cell_grams: Array) -> None:
        """Set the levels' blocks from the sums (cells, width, width) of the raw columns."""
        matrix, width = self._coding.matrix, cell_grams.shape[-1]
        by_level = cell_grams.reshape(self._coding.level_count, -1, width, width)
        products = by_level @ matrix.reshape(-1, width, matrix.shape[1])
        self._blocks = matrix.T @ products.reshape(len(by_level), len(matrix), -1)

    def build(self) -> LevelGram:
        """Return the matrix. A column that occurs in one level only, such as its indicator, joins its block."""
        (level_count, q, _), size, corner = self._blocks.shape, self.size, self.dense_block
        indices, cross = np.full((level_count, q + 1), size), np.zeros((level_count, q + 1, len(corner)))
        positions = np.divmod(self._coding.columns, q)
        indices[positions], cross[positions] = self._level_columns, self.cross_block
        is_used = indices[:, :q] < size
        blocks = np.zeros((level_count, q + 1, q + 1))
        blocks[:, :q, :q] = self._blocks * is_used[:, :, None] * is_used[:, None]

        occurs = np.asarray(cross.any(axis=1))
        candidates = np.flatnonzero(occurs.sum(axis=0) == 1)
        levels, first = np.unique(occurs[:, candidates].argmax(axis=0), return_index=True)
        joined = candidates[first]
        is_separate = np.count_nonzero(corner[np.ix_(joined, joined)], axis=0) == 1
        levels, joined = levels[is_separate], joined[is_separate]
        indices[levels, q], cross[levels, q] = self.dense_indices[joined], corner[joined]
        blocks[levels, q] = blocks[levels, :, q] = cross[levels, :, joined]

        np.einsum("lii->li", blocks)[indices == size] = 1.0
        is_border = ~np.isin(np.arange(len(corner)), joined)
        layout = LevelLayout(size, indices, self.dense_indices[is_border])
        return LevelGram(layout, blocks, cross[:, :, is_border], corner[np.ix_(is_border, is_border)])


class LevelGram(BlockGram):
    """``blocks`` (levels, q, q), their products ``cross`` (levels, q, b) with the border, and its ``corner`` (b, b)."""

    diagonal_block, cross_block = np.empty(0), np.empty((0, 0))

    def __init__(self, layout: LevelLayout, blocks: Array, cross: Array, corner: Array) -> None:
        self._layout, self._blocks, self._cross, self._corner = layout, blocks, cross, corner

    @property
    def size(self) -> int:
        return self._layout.size

    @cached_property
    def dense_block(self) -> Array:  # type: ignore[override]
        matrix, border = self._layout.build_block_diagonal(self._blocks), self._layout.border
        matrix[:, border] = columns = self._layout.join(self._cross, self._corner)
        matrix[border] = columns.T
        return matrix

    def diagonal(self) -> Array:
        return self._layout.join(np.einsum("lii->li", self._blocks), self._corner.diagonal())

    def matvec(self, v: Array) -> Array:
        layout, matrix = self._layout, v.reshape(len(v), -1)
        by_level, border = layout.gather(matrix), matrix[layout.border]
        border_product = np.tensordot(self._cross, by_level, ((0, 1), (0, 1))) + self._corner @ border
        return layout.join(self._blocks @ by_level + self._cross @ border, border_product).reshape(v.shape)

    def scale(self, factor: float) -> LevelGram:
        is_padding = self._layout.indices == self.size
        blocks = self._blocks * np.where(is_padding, 1.0, factor)[:, :, None]
        return LevelGram(self._layout, blocks, self._cross * factor, self._corner * factor)

    def add_diagonal(self, diagonal: Array) -> LevelGram:
        blocks = self._blocks.copy()
        np.einsum("lii->li", blocks)[...] += self._layout.gather(diagonal)
        return LevelGram(self._layout, blocks, self._cross, self._corner + np.diag(diagonal[self._layout.border]))

    @cached_property
    def inverse(self) -> LevelCovariance:
        try:
            lower = np.linalg.cholesky(self._blocks)
        except np.linalg.LinAlgError:
            raise NotPositiveDefiniteError from None
        scales = np.einsum("lii->li", lower)  # the general inverse pivots, so it needs a balanced matrix
        roots = np.linalg.inv(lower.swapaxes(1, 2) / scales[:, None]) / scales[:, :, None]
        whitened = roots.swapaxes(1, 2) @ self._cross
        schur = CholeskyFactorization(self._corner - np.tensordot(whitened, whitened, ((0, 1), (0, 1))))
        border_root = self._layout.join(-roots @ whitened @ schur.inverse_root, schur.inverse_root)
        log_determinant = 2 * np.log(scales).sum() + schur.compute_log_determinant()
        if not np.isfinite(log_determinant):
            raise NotPositiveDefiniteError
        return LevelCovariance(self._layout, roots, border_root, float(log_determinant))

    def solve(self, v: Array) -> Array:
        return self.inverse.matvec(v)

    def compute_log_determinant(self) -> float:
        return self.inverse.log_determinant


class LevelCovariance(Covariance):
    """The inverse of a `LevelGram`: blocks with the ``roots`` (levels, q, q), plus ``R R'`` for ``R = border_root``."""

    def __init__(self, layout: LevelLayout, roots: Array, border_root: Array, log_determinant: float) -> None:
        self._layout, self._roots, self._border_root = layout, roots, border_root
        self._blocks, self.log_determinant = roots @ roots.swapaxes(1, 2), log_determinant

    @cached_property
    def left_factor(self) -> Array:  # type: ignore[override]
        factor = self._layout.build_block_diagonal(self._roots)
        factor[:, self._layout.border] = self._border_root
        return factor

    def matvec(self, v: Array) -> Array:
        matrix, root = v.reshape(len(v), -1), self._border_root
        block_product = self._layout.join(self._blocks @ self._layout.gather(matrix), 0.0)
        return (block_product + root @ (root.T @ matrix)).reshape(v.shape)

    @cached_property
    def variances(self) -> Array:
        return self._layout.join(np.einsum("lii->li", self._blocks), 0.0) + (self._border_root**2).sum(axis=1)

    def compress_for_rows(self) -> Covariance:
        """A training row has one level, so all the levels' roots can share q columns."""
        return Covariance(np.hstack([self._layout.join(self._roots, 0.0), self._border_root]))

    def multiply_squares(self, weights: Array) -> Array:
        return self._multiply_squares(weights, self._blocks, 0.0, self._border_root)

    def sum_hat_squares(self, ridge: Array, weights: Array) -> Array:
        scales = self._layout.gather(np.sqrt(ridge))
        blocks = self._blocks * scales[:, :, None] * scales[:, None] - np.eye(scales.shape[1])
        return self._multiply_squares(weights, blocks, -1.0, self._border_root * np.sqrt(ridge)[:, None]) @ weights.T

    def _multiply_squares(self, weights: Array, blocks: Array, border_diagonal: float, root: Array) -> Array:
        """Return ``weights`` (k, p) times the squared entries of ``diag(blocks, border_diagonal) + root root'``."""
        layout, level_roots = self._layout, self._layout.gather(root)
        border_squares = root @ root[layout.border].T
        border_squares[layout.border, np.arange(len(layout.border))] += border_diagonal
        border_squares **= 2
        level_weights, within = layout.gather(weights.T), level_roots @ level_roots.swapaxes(1, 2)
        outer_products = (level_roots[..., None] * level_roots[..., None, :]).reshape(*level_roots.shape[:2], -1)
        by_level = (blocks * (blocks + 2 * within)) @ level_weights
        by_level += outer_products @ np.tensordot(outer_products, level_weights, ((0, 1), (0, 1)))
        by_level += layout.gather(border_squares) @ weights.T[layout.border]
        return layout.join(by_level, (weights @ border_squares).T).T
