"""The sparsity pattern of ``Z'WZ``, for a design ``Z`` with q effects for each level of each grouping.

A vector of effects holds each grouping's (q, levels) array in turn. A symmetric matrix is a list of `Blocks`, with one
array for each `LevelPairs` of the pattern.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...runtime import Array

Blocks = list[Array]  # each (q of the left grouping, q of the right grouping, pairs of levels)


class LevelPairs(NamedTuple):
    """The levels of the groupings ``left`` and ``right`` that share a row, sorted by left and then right level."""

    left: int
    right: int
    left_levels: Array
    right_levels: Array


class BlockPattern:
    """The nonzero blocks: first each grouping with itself, and then ``cross_pairs``, which have ``left < right``.

    ``shapes`` holds the effect count and the level count of each grouping.
    """

    def __init__(self, shapes: list[tuple[int, int]], cross_pairs: Sequence[LevelPairs] = ()) -> None:
        self.shapes = shapes
        self.offsets = list(itertools.accumulate((width * count for width, count in shapes), initial=0))
        self.size = self.offsets[-1]
        levels = [np.arange(count) for _, count in shapes]
        self.pairs = [*(LevelPairs(k, k, indices, indices) for k, indices in enumerate(levels)), *cross_pairs]

    def split(self, values: Array) -> list[Array]:
        """Split the last axis of ``values`` (..., size) into an array (..., q, levels) for each grouping."""
        bounds = zip(self.offsets, self.offsets[1:], self.shapes, strict=False)
        return [values[..., start:stop].reshape(values.shape[:-1] + shape) for start, stop, shape in bounds]

    def join(self, parts: Sequence[Array]) -> Array:
        """Invert `split`."""
        flat = [part.reshape((*part.shape[:-2], part.shape[-2] * part.shape[-1])) for part in parts]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=-1)

    def multiply_effects(self, matrices: Sequence[Array], values: Array) -> Array:
        """Multiply the effects of each level in ``values`` (..., size) by their grouping's (q, q) matrix."""
        return self.join([_multiply(matrix, part) for matrix, part in zip(matrices, self.split(values), strict=True)])

    def transform(self, matrices: Sequence[Array], blocks: Blocks) -> Blocks:
        """Return ``M A M'``, for ``M`` as in `multiply_effects`. ``blocks`` may hold only the diagonal ones."""
        pairs = zip(self.pairs, blocks, strict=False)
        return [transform_blocks(matrices[pair.left], block, matrices[pair.right]) for pair, block in pairs]

    def get_diagonal(self, blocks: Blocks) -> Array:
        return self.join([block.diagonal().T for block in blocks[: len(self.shapes)]])

    def add_diagonal(self, blocks: Blocks, diagonal: Array | float) -> Blocks:
        """Add ``diagonal``, a number or an array (size,), to ``blocks`` in place, and return them."""
        parts = self.split(diagonal) if isinstance(diagonal, np.ndarray) else [diagonal] * len(self.shapes)
        for block, part in zip(blocks, parts, strict=False):
            np.einsum("iil->il", block)[...] += part
        return blocks

    @cached_property
    def entry_indices(self) -> tuple[Array, Array]:
        """The row and column of each value of `flatten`."""
        rows, columns = [], []
        for pair in self.pairs:
            (left_width, left_count), (right_width, right_count) = self.shapes[pair.left], self.shapes[pair.right]
            left = self.offsets[pair.left] + left_count * np.arange(left_width)[:, None, None] + pair.left_levels
            right = self.offsets[pair.right] + right_count * np.arange(right_width)[:, None] + pair.right_levels
            left, right = np.broadcast_arrays(left, right)
            rows.append(left.ravel())
            columns.append(right.ravel())
        return np.concatenate(rows), np.concatenate(columns)

    def flatten(self, blocks: Blocks) -> Array:
        return np.concatenate([block.ravel() for block in blocks])

    def unflatten(self, values: Array) -> Blocks:
        """Invert `flatten`."""
        blocks, start = [], 0
        for pair in self.pairs:
            shape = (self.shapes[pair.left][0], self.shapes[pair.right][0], len(pair.left_levels))
            blocks.append(values[start : start + prod(shape)].reshape(shape))
            start += prod(shape)
        return blocks

    def build_sparse_matrix(self, values: Array) -> Any:
        """Return the symmetric SciPy matrix with the flattened ``values``."""
        from scipy.sparse import csr_array

        rows, columns = self.entry_indices
        cross = slice(sum(width**2 * count for width, count in self.shapes), None)
        indices = (np.append(rows, columns[cross]), np.append(columns, rows[cross]))
        return csr_array((np.append(values, values[cross]), indices), shape=(self.size, self.size))


def _multiply(matrix: Array, values: Array) -> Array:
    """Return ``matrix @ values``. For one effect, a scalar product avoids the overhead of BLAS."""
    return matrix[0, 0] * values if matrix.size == 1 else matrix @ values


def transform_blocks(left: Array, blocks: Array, right: Array) -> Array:
    """Return ``left @ blocks[:, :, i] @ right.T`` for each ``i``."""
    left_product = _multiply(left, blocks.reshape(len(blocks), -1)).reshape(len(left), *blocks.shape[1:])
    return _multiply(right, left_product)


def sort_distinct(keys: Array) -> Array:
    """Return the distinct ``keys`` in order. For integers this is several times faster than ``numpy.unique``."""
    keys = np.sort(keys)
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]
