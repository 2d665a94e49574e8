"""A chunk of the design matrix, and its three products: ``X b``, ``X'v`` and ``X'WX``."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..runtime import Array, parallel_map
from .blocks import Block, CategoricalInput
from .gram import Covariance

MIN_SYMMETRIC_COLUMNS = 12  # wider arrays use a symmetric product, which is half the work
MIN_PARALLEL_GRAM_FLOPS = 1e8  # larger Gram products are split between two threads
MIN_PARALLEL_VIEW_ELEMENTS = 2e6  # likewise for ``X'v``, which helps when there is only one chunk
MAX_KERNEL_GRAM_COLUMNS = 400  # wider Gram matrices use BLAS instead of the compiled kernel
MIN_CELL_VARIANCE_ROWS = 2000  # more rows amortise the tables of `_compute_variances_by_cell`


class CellBlock(NamedTuple):
    """A block in cell form, with its slice of the design's columns."""

    block: Block
    columns_slice: slice
    codes: Array
    values: Array | None

    def sum_cross_products(self, weights: Array, values: Array | None, other: CellBlock | None = None) -> Array:
        """Return weighted sums of products with ``values``, shape (cells, cells of ``other``, width, len(values))."""
        from . import kernels

        shape = (self.block.cells, other.block.cells if other else 1, self.block.width)
        out = np.zeros((*shape, 1 if values is None else len(values)))
        kernels.accumulate_cross_products(out, weights, self.codes, self.values, other.codes if other else None, values)
        return out


def _compute_self_product(array: Array) -> Array:
    array = np.ascontiguousarray(array)
    return np.dot(array, array.T)


class Dense:
    """Dense columns in one (columns, rows) array. Small problems use only this class, and so no compiled kernels."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def matvec(self, coef: Array) -> Array:
        """Return ``X b``, with shape (rows,) or (rows, k)."""
        return np.dot(self.array.T, coef)

    def rmatvec(self, v: Array) -> Array:
        return np.dot(self.array, v.T)

    def compute_gram(self, weights: Array) -> Array:
        if len(self.array) > MIN_SYMMETRIC_COLUMNS and weights.min() >= 0:
            root_weighted = self.array * np.sqrt(weights)
            halves = (
                np.array_split(root_weighted, 2, axis=1)
                if root_weighted.size * len(root_weighted) > MIN_PARALLEL_GRAM_FLOPS
                else None
            )
            return (
                np.dot(root_weighted, root_weighted.T)
                if halves is None
                else np.add(*parallel_map(_compute_self_product, halves))
            )
        return np.dot(self.array * weights, self.array.T)

    def sum_by_group(self, groups: Array, count: int, weights: Array) -> Array:
        """Return the weighted column sums in each of ``count`` groups, shape (groups, columns)."""
        return np.array([np.bincount(groups, weights * column, count) for column in self.array]).reshape(-1, count).T


class StridedDense(Dense):
    """The columns ``view - shift``, read in place from the user's array, followed by ``other_columns``."""

    def __init__(self, view: Array, shift: Array, other_columns: Array) -> None:
        from . import dense_kernels

        self.view = view
        self.shift = shift
        self.other_columns = other_columns
        self.kernels = dense_kernels

    @cached_property
    def array(self) -> Array:
        if not len(self.view):
            return self.other_columns
        out = np.empty((len(self.view) + len(self.other_columns), self.other_columns.shape[1]))
        self.kernels.load_tile(out, self.view, self.shift, 0, out.shape[1])
        out[len(self.view) :] = self.other_columns
        return out

    def matvec(self, coef: Array) -> Array:
        if coef.ndim > 1 or not len(self.view):
            return super().matvec(coef)
        out = np.dot(coef[len(self.view) :], self.other_columns)
        self.kernels.strided_matvec(out, self.view, self.shift, coef)
        return out

    def rmatvec(self, v: Array) -> Array:
        if v.ndim > 1 or not len(self.view):
            return super().rmatvec(v)
        middle = len(self.view) // 2
        halves = [slice(None)] if self.view.size < MIN_PARALLEL_VIEW_ELEMENTS else [slice(middle), slice(middle, None)]
        sums = parallel_map(lambda half: self.kernels.strided_rmatvec(self.view[half], self.shift[half], v), halves)
        return np.concatenate([*sums, np.dot(self.other_columns, v)])

    def compute_gram(self, weights: Array) -> Array:
        if len(self.view) + len(self.other_columns) > MAX_KERNEL_GRAM_COLUMNS:
            return super().compute_gram(weights)
        return self.kernels.compute_dense_gram(self.view, self.shift, self.other_columns, weights)

    def sum_by_group(self, groups: Array, count: int, weights: Array) -> Array:
        return self.kernels.sum_dense_by_group(self.view, self.shift, self.other_columns, weights, groups, count)


@dataclass(eq=False)
class Matrix:
    """A chunk of rows of a design: dense columns at ``dense_indices``, and blocks in cell form.

    Per-row arrays have the rows on their last axis.
    """

    size: int
    rows: int
    columns: Dense
    dense_indices: Array | slice
    cells: list[CellBlock]

    @property
    def dense(self) -> Any:
        return self.columns.array

    def matvec(self, coef: Array) -> Array:
        """Return ``X b``: shape (rows,) for a vector, or (k, rows) for a (columns, k) matrix."""
        out = self.columns.matvec(coef[self.dense_indices])
        if self.cells:
            from . import kernels

            gather = kernels.gather_coefficients if coef.ndim == 1 else kernels.gather_coefficient_matrix
            for block, column_indices, codes, values in self.cells:
                table = block.decode(coef[column_indices]).reshape(block.cells, block.width, *coef.shape[1:])
                gather(out, codes, values, np.ascontiguousarray(table))
        return out.T

    def compute_predictor(self, coef: Array) -> Array:
        """Return the prediction on the link scale, which equals `matvec` unless the model is nonlinear."""
        return self.matvec(coef)

    def rmatvec(self, v: Array) -> Array:
        """Return ``X'v``: shape (columns,) for a vector, or (columns, k) for a (k, rows) array."""
        if isinstance(self.dense_indices, slice):
            return self.columns.rmatvec(v)
        out = np.empty((self.size, *v.shape[:-1]))
        out[self.dense_indices] = self.columns.rmatvec(v)
        for cell_block in self.cells:
            raw = (
                cell_block.sum_cross_products(v, None)
                if v.ndim == 1
                else cell_block.sum_cross_products(np.ones(self.rows), np.ascontiguousarray(v))
            )
            out[cell_block.columns_slice] = cell_block.block.encode(raw.reshape(-1, *v.shape[:-1]))
        return out

    def compute_gram_blocks(self, weights: Array | None) -> list[Array]:
        """Return the raw blocks of ``X'WX``. They are additive over chunks; `Design.compute_gram` assembles them."""
        weights = np.ones(self.rows) if weights is None else weights
        sums = [self.columns.compute_gram(weights)]
        for i, cell_block in enumerate(self.cells):
            sums += [
                cell_block.sum_cross_products(weights, self.dense),
                cell_block.sum_cross_products(weights, cell_block.values),
            ]
            sums += [cell_block.sum_cross_products(weights, other.values, other) for other in self.cells[:i]]
        return sums

    def sum_by_group(self, groups: Array, count: int, weights: Array) -> list[Array]:
        """Return the raw blocks of ``G'WX`` for the indicators ``G`` of ``groups``; see `Design.sum_by_group`."""
        factor = CellBlock(Block((CategoricalInput("", count),)), slice(0), groups, None)
        return [self.columns.sum_by_group(groups, count, weights)] + [
            factor.sum_cross_products(weights, cell_block.values, cell_block) for cell_block in self.cells
        ]

    def compute_variances(self, covariance: Covariance) -> Array:
        """Return the diagonal of ``X V X'`` for ``V = covariance``."""
        if self.cells and self.rows > MIN_CELL_VARIANCE_ROWS:
            out = self._compute_variances_by_cell(covariance)
        else:
            left = self.matvec(covariance.left_factor)
            out = np.einsum(
                "ij,ij->j", left, left if covariance.right_factor is None else self.matvec(covariance.right_factor)
            )
        if covariance.diagonal is None:
            return out
        cells = [
            cell_block._replace(values=None if cell_block.values is None else cell_block.values**2)
            for cell_block in self.cells
        ]
        squared = type(self)(self.size, self.rows, Dense(self.dense**2), self.dense_indices, cells)
        return out + squared.matvec(covariance.diagonal)

    def _compute_variances_by_cell(self, covariance: Covariance) -> Array:
        """Compute the low-rank part of `compute_variances` from tables indexed by pairs of cells.

        The dense columns span few dimensions of the covariance factor. In the orthogonal complement, a row's term
        depends only on its blocks in cell form, and comes from small tables.
        """
        from . import kernels

        right = covariance.left_factor if covariance.right_factor is None else covariance.right_factor
        dense = [covariance.left_factor[self.dense_indices]]
        if covariance.right_factor is not None:
            dense.append(right[self.dense_indices])
        dense_basis = np.linalg.qr(np.vstack(dense).T)[0]
        left = self.matvec(covariance.left_factor @ dense_basis)
        out = np.einsum("ij,ij->j", left, left if covariance.right_factor is None else self.matvec(right @ dense_basis))
        complement = covariance.left_factor - covariance.left_factor @ dense_basis @ dense_basis.T
        raw_factors = [
            [
                cell_block.block.decode(factor[cell_block.columns_slice]).reshape(
                    cell_block.block.cells, cell_block.block.width, -1
                )
                for factor in (complement, right)
            ]
            for cell_block in self.cells
        ]
        for i, (cell_block, (raw_left, raw_right)) in enumerate(zip(self.cells, raw_factors, strict=True)):
            kernels.contract_variances(
                out,
                (raw_left @ raw_right.swapaxes(1, 2))[:, None].copy(),
                cell_block.codes,
                cell_block.values,
                None,
                cell_block.values,
            )
            for other, (_, other_raw_right) in zip(self.cells[:i], raw_factors, strict=False):
                table = 2 * np.tensordot(raw_left, other_raw_right, (2, 2)).transpose(0, 2, 1, 3).copy()
                kernels.contract_variances(out, table, cell_block.codes, cell_block.values, other.codes, other.values)
        return out

    def sum_column_squares(self, weights: Array) -> Array:
        """Return the diagonal of ``X'WX``; requires a matrix with no blocks in cell form."""
        out = np.empty(self.size)
        out[self.dense_indices] = self.dense**2 @ weights
        return out

    def compute_column_max_abs(self) -> Array:
        """Return a bound on the absolute values in each column."""
        out = np.empty(self.size)
        out[self.dense_indices] = np.maximum(self.dense.max(axis=1), -self.dense.min(axis=1))
        for block, column_indices, _, values in self.cells:
            out[column_indices] = block.compute_coding_max_abs() * (1.0 if values is None else np.abs(values).max())
        return out

    def to_array(self) -> Array:
        """Return the chunk as a new dense (columns, rows) array."""
        return (
            self.matvec(np.eye(self.size))
            if self.cells
            else self.dense[np.argsort(np.arange(self.size)[self.dense_indices])]
        )

    def scale_rows(self, v: Array) -> Array:
        """Return the per-row terms of `rmatvec`, shape (columns, rows)."""
        return self.to_array() * v

    def append_columns(self, new_columns: Array) -> Matrix:
        """Return the matrix with the dense ``new_columns`` (k, rows) appended."""
        size = self.size + len(new_columns)
        column_indices = np.append(np.arange(self.size)[self.dense_indices], np.arange(self.size, size))
        return Matrix(size, self.rows, Dense(np.vstack([self.dense, new_columns])), column_indices, self.cells)


class SparseMatrix(Matrix):
    """A chunk of rows of a SciPy sparse matrix, stored transposed in ``dense``."""

    def matvec(self, coef: Array) -> Array:
        return (self.dense.T @ coef).T

    def rmatvec(self, v: Array) -> Array:
        return self.dense @ v.T

    def compute_gram_blocks(self, weights: Array | None) -> list[Array]:
        return [((self.dense if weights is None else self.dense * weights) @ self.dense.T).toarray()]

    def sum_by_group(self, groups: Array, count: int, weights: Array) -> list[Array]:
        from scipy.sparse import csr_array

        indicators = csr_array((weights, groups, np.arange(len(groups) + 1)), shape=(len(groups), count))
        return [(self.dense @ indicators).T.toarray()]

    def compute_column_max_abs(self) -> Array:
        return abs(self.dense).max(axis=1).toarray().ravel()

    def to_array(self) -> Array:
        return self.dense.toarray()

    def append_columns(self, new_columns: Array) -> Matrix:
        from scipy.sparse import csc_array, vstack

        return SparseMatrix(
            self.size + len(new_columns),
            self.rows,
            Dense(vstack([self.dense, csc_array(new_columns)], "csc")),
            self.dense_indices,
            [],
        )
