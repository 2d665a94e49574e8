"""The design of several linear predictors, whose coefficients are stored consecutively.

Per-row values have a leading axis of predictors. Weights have a leading axis of pairs ``j >= k`` of predictors, in the
order of ``numpy.tril_indices``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from ..runtime import Array
from .blocks import Columns
from .design import OFFSET, Design
from .gram import BlockGram
from .matrix import Matrix

CHUNK_WEIGHT_ELEMENTS = 2**19  # bounds rows * predictors**2, because a chunk has a weight for each pair of predictors
MIN_CHUNK_ROWS = 1024  # amortises the overhead per chunk

T = TypeVar("T")
R = TypeVar("R")


def format_offset_key(index: int) -> str:
    """Return the key of the column with the offset of the predictor at ``index``."""
    return f"{OFFSET}{index or ''}"


@cache
def list_pairs(count: int) -> tuple[Array, Array]:
    """Return the first and the second predictor of each pair, for ``count`` predictors."""
    left, right = np.tril_indices(count)
    return left, right


def get_pair_index(left: int, right: int) -> int:
    """Return the index of a pair of predictors on the leading axis of weights."""
    return max(left, right) * (max(left, right) + 1) // 2 + min(left, right)


def sum_pair_products(roots: Array) -> Array:
    """Return the covariances (pairs, rows) of linear predictors whose ``roots`` are (r, predictors, rows)."""
    return np.array(
        [np.einsum("ri,ri->i", roots[:, j], roots[:, k]) for j, k in zip(*list_pairs(roots.shape[1]), strict=True)]
    )


def map_shared(function: Callable[[T], R], items: Sequence[T], key: Callable[[T], Any] = id) -> list[R]:
    """Map ``function`` over ``items``, calling it once for items with the same ``key``, which share the result."""
    results: dict[Any, R] = {}
    for item in items:
        if key(item) not in results:
            results[key(item)] = function(item)
    return [results[key(item)] for item in items]


class StackedDesign(Design):
    """A design for each linear predictor. Predictors that share a design also share its matrix in each chunk."""

    def __init__(self, predictors: Sequence[Design]) -> None:
        super().__init__((), materialize=all(design.materialize for design in predictors))
        self._predictors, offsets = tuple(predictors), np.cumsum([0, *(design.size for design in predictors)]).tolist()
        self.predictor_slices = [slice(start, stop) for start, stop in pairwise(offsets)]
        self.size = offsets[-1]
        self.keys = list(dict.fromkeys(key for design in predictors for key in design.keys))
        self.has_one_design = len(set(map(id, predictors))) == 1

    @property
    def predictors(self) -> tuple[Design, ...]:
        return self._predictors

    def split(self, values: Array) -> list[Array]:
        """Split the first axis of ``values`` into the parts for each predictor."""
        return [values[predictor_slice] for predictor_slice in self.predictor_slices]

    def select(self, keep: Array) -> StackedDesign:
        pairs = list(zip(self.predictors, self.split(keep), strict=True))
        return StackedDesign(
            map_shared(lambda pair: pair[0].select(pair[1]), pairs, lambda pair: (id(pair[0]), pair[1].tobytes()))
        )

    def select_storage(self, rows: int) -> StackedDesign:
        return StackedDesign([design.select_storage(rows) for design in self.predictors])

    def with_min_chunk_rows(self, row_count: int) -> StackedDesign:
        design = StackedDesign(self.predictors)
        design.min_chunk_rows = row_count
        return design

    def add_offsets(self, eta: Array, columns: Columns) -> None:
        for index, part in enumerate(eta):
            if (key := format_offset_key(index)) in columns:
                part += columns[key]

    def get_chunk_rows(self, extra_width: int = 0) -> int:
        count = len(self.predictors)
        design_rows = min(map_shared(lambda design: design.get_chunk_rows(extra_width * count), self.predictors))
        return max(min(design_rows, CHUNK_WEIGHT_ELEMENTS // count**2), MIN_CHUNK_ROWS, self.min_chunk_rows)

    def build_matrix(self, columns: Columns, rows: int) -> Any:
        return StackedMatrix(map_shared(lambda design: design.build_matrix(columns, rows), self.predictors), self)

    def compute_gram(self, gram_blocks: list[Any]) -> BlockGram:
        out = np.empty((self.size, self.size))
        designs = self.predictors
        slices = self.predictor_slices
        for j, k, sums in zip(*list_pairs(len(designs)), gram_blocks, strict=True):
            block = designs[j].compute_gram(sums).to_array() if designs[j] is designs[k] else sums
            out[slices[j], slices[k]], out[slices[k], slices[j]] = block, block.T
        return BlockGram(out)

    def sum_by_group(self, sums: list[Any]) -> Array:
        return np.hstack([design.sum_by_group(part) for design, part in zip(self.predictors, sums, strict=True)])


class StackedMatrix:
    """A chunk of a `StackedDesign`, with the products of a `Matrix`."""

    def __init__(self, predictors: list[Matrix], design: StackedDesign) -> None:
        self.predictors, self.design = predictors, design

    def matvec(self, coef: Array) -> Array:
        """Return ``X b``: shape (predictors, rows) for a vector, and (k, predictors, rows) for a (p, k) matrix."""
        if self.design.has_one_design and coef.ndim == 1:
            return np.ascontiguousarray(self.predictors[0].matvec(coef.reshape(len(self.predictors), -1).T))
        parts = zip(self.predictors, self.design.split(coef), strict=True)
        return np.stack([matrix.matvec(part) for matrix, part in parts], axis=-2)

    compute_predictor = matvec

    def rmatvec(self, v: Array) -> Array:
        if self.design.has_one_design:
            return self.predictors[0].rmatvec(v).T.ravel()
        return np.concatenate([matrix.rmatvec(part) for matrix, part in zip(self.predictors, v, strict=True)])

    def compute_gram_blocks(self, weights: Array) -> list[Any]:
        pairs = zip(*list_pairs(len(self.predictors)), weights, strict=True)
        return [_compute_cross_products(self.predictors[j], self.predictors[k], weight) for j, k, weight in pairs]

    def sum_by_group(self, groups: Array, count: int, weights: Array) -> list[Any]:
        return [matrix.sum_by_group(groups, count, part) for matrix, part in zip(self.predictors, weights, strict=True)]

    def scale_rows(self, v: Array) -> Array:
        return np.vstack([matrix.scale_rows(part) for matrix, part in zip(self.predictors, v, strict=True)])


def _compute_cross_products(left: Matrix, right: Matrix, weights: Array) -> Any:
    """Return ``left' W right``: the raw blocks if both are one matrix, and otherwise the product itself."""
    if left is right:
        return left.compute_gram_blocks(weights)
    if not left.size * right.size:
        return np.zeros((left.size, right.size))
    if left.size < right.size:  # only the narrower matrix is expanded
        return right.rmatvec(left.scale_rows(weights)).T
    return left.rmatvec(right.scale_rows(weights))
