"""Gram matrices, their inverses, and the quadratic approximation of an objective.

A factor with many levels has a diagonal block in ``X'WX``. `BlockGram` and `Covariance` store that block separately, so
that their cost is linear in the number of levels instead of quadratic or cubic.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..runtime import Array, check_memory
from .factorization import BorderedFactorization, CholeskyFactorization, DiagonalFactorization


@dataclass(eq=False)
class Covariance:
    """The symmetric matrix ``diag(diagonal) + left_factor @ right_factor.T``.

    ``right_factor`` defaults to ``left_factor``. A quadratic form loses half as many digits in this factored form as
    with the explicit matrix.
    """

    left_factor: Array
    diagonal: Array | None = None
    right_factor: Array | None = None

    @property
    def _right_or_left_factor(self) -> Array:
        return self.left_factor if self.right_factor is None else self.right_factor

    def matvec(self, v: Array) -> Array:
        """Return the product with a vector or matrix ``v``."""
        out = np.dot(self.left_factor, np.dot(self._right_or_left_factor.T, v))
        return out if self.diagonal is None else out + (self.diagonal * v.T).T

    @cached_property
    def variances(self) -> Array:
        """The diagonal of the matrix."""
        out = np.einsum("ij,ij->i", self.left_factor, self._right_or_left_factor)
        return out if self.diagonal is None else out + self.diagonal

    def compress_for_rows(self) -> Covariance:
        """Return a matrix with the same quadratic form in each training row, and a factor that may be narrower."""
        return self

    def multiply_squares(self, weights: Array) -> Array:
        """Return ``weights`` (k, p) times the matrix of the squared entries. ``right_factor`` must be None."""
        factor = self.left_factor
        if self.diagonal is None:
            return weights @ (factor @ factor.T) ** 2
        products = [np.einsum("ij,ij->i", factor @ ((factor.T * row) @ factor), factor) for row in weights]
        return np.reshape(products, weights.shape) + weights * self.diagonal * (2 * self.variances - self.diagonal)

    def sum_hat_squares(self, ridge: Array, weights: Array) -> Array:
        """Return ``weights A² weights'``, (k, k), where ``A²`` holds the squared entries of ``I - S½ V S½``.

        ``S`` is ``diag(ridge)``. Where it is zero, ``weights`` (k, p) must be zero; elsewhere, ``diagonal`` must.
        """
        is_penalised = ridge > 0
        root, weights = self.left_factor[is_penalised] * np.sqrt(ridge[is_penalised, None]), weights[:, is_penalised]
        return weights @ (np.eye(len(root)) - root @ root.T) ** 2 @ weights.T

    def transform(self, contrasts: Array) -> Covariance:
        """Return ``L V L'`` for ``L = contrasts``."""
        left, right = contrasts @ self.left_factor, contrasts @ self._right_or_left_factor
        if self.diagonal is not None:
            used_columns = np.flatnonzero(self.diagonal * contrasts.any(axis=0))
            diagonal_factor = contrasts[:, used_columns] * np.sqrt(np.abs(self.diagonal[used_columns]))
            left = np.hstack([left, diagonal_factor])
            right = np.hstack([right, diagonal_factor * np.sign(self.diagonal[used_columns])])
        return Covariance(left, None, None if self.right_factor is None else right)

    def select(self, indices: Array | slice) -> Covariance:
        """Return the submatrix with rows and columns ``indices``."""
        diagonal, right_factor = (
            None if part is None else part[indices] for part in (self.diagonal, self.right_factor)
        )
        return Covariance(self.left_factor[indices], diagonal, right_factor)

    def add_outer_product(self, vector: Array) -> Covariance:
        """Return the matrix plus ``vector vector'``, for a vector (p,) or a matrix (p, k)."""
        right = None if self.right_factor is None else np.column_stack([self.right_factor, vector])
        return Covariance(np.column_stack([self.left_factor, vector]), self.diagonal, right)

    def scale(self, factor: float) -> Covariance:
        """Return the matrix multiplied by ``factor``."""
        if factor == 1:
            return self
        diagonal = None if self.diagonal is None else self.diagonal * factor
        if self.right_factor is None:
            return Covariance(self.left_factor * np.sqrt(factor), diagonal)
        return Covariance(self.left_factor * factor, diagonal, self.right_factor)

    def to_array(self) -> Array:
        """Return the matrix as a dense array."""
        size = len(self.left_factor)
        check_memory(2 * size**2, f"A covariance matrix of {size:,} coefficients", "Use bse or t_test instead.")
        out = self.left_factor @ self._right_or_left_factor.T
        if self.diagonal is not None:
            out[np.diag_indices(size)] += self.diagonal
        return out if self.right_factor is None else (out + out.T) / 2


@dataclass(eq=False)
class BlockGram:
    """``X'WX``, stored in blocks.

    ``diagonal_block`` is the diagonal for the columns in ``diagonal_slice``, ``dense_block`` the matrix for the other
    columns, and ``cross_block`` (diagonal columns, dense columns) the products between the two sets.
    """

    dense_block: Array
    diagonal_slice: slice | None = None
    diagonal_block: Array = field(default_factory=lambda: np.empty(0))
    cross_block: Array = field(default_factory=lambda: np.empty((0, 0)))

    @staticmethod
    def zeros(size: int, diagonal_slice: slice | None) -> BlockGram:
        diagonal_size = diagonal_slice.stop - diagonal_slice.start if diagonal_slice else 0
        dense_size = size - diagonal_size
        return BlockGram(
            np.zeros((dense_size, dense_size)),
            diagonal_slice,
            np.zeros(diagonal_size),
            np.zeros((diagonal_size, dense_size)),
        )

    @property
    def size(self) -> int:
        return len(self.dense_block) + len(self.diagonal_block)

    @cached_property
    def dense_indices(self) -> Array:
        """Indices of the columns outside ``diagonal_slice``."""
        return np.delete(np.arange(self.size), self.diagonal_slice or [])

    def set_block(self, rows: Array | slice, columns: Array | slice, values: Array) -> None:
        """Set the block at ``rows`` and ``columns`` to ``values``, and the symmetric block to their transpose."""
        if isinstance(columns, slice) and columns == self.diagonal_slice:
            rows, columns, values = columns, rows, values.T
        column_indices = np.searchsorted(self.dense_indices, np.arange(self.size)[columns])
        if isinstance(rows, slice) and rows == self.diagonal_slice:
            self.cross_block[:, column_indices] = values
        else:
            row_indices = np.searchsorted(self.dense_indices, np.arange(self.size)[rows])
            self.dense_block[row_indices[:, None], column_indices] = values
            self.dense_block[column_indices[:, None], row_indices] = values.T

    def _join_blocks(self, diagonal_part: Array | float, dense_part: Array) -> Array:
        """Combine values for the diagonal and dense columns into one array in column order."""
        out = np.empty((self.size, *dense_part.shape[1:]))
        out[self.diagonal_slice], out[self.dense_indices] = diagonal_part, dense_part
        return out

    def diagonal(self) -> Array:
        """Return the diagonal of the matrix."""
        dense_part = self.dense_block.diagonal()
        return dense_part if self.diagonal_slice is None else self._join_blocks(self.diagonal_block, dense_part)

    def matvec(self, v: Array) -> Array:
        """Return the product with a vector or matrix ``v``."""
        if self.diagonal_slice is None:
            return self.dense_block @ v
        diagonal_part, dense_part = v[self.diagonal_slice], v[self.dense_indices]
        diagonal_product = (self.diagonal_block * diagonal_part.T).T + self.cross_block @ dense_part
        return self._join_blocks(diagonal_product, self.cross_block.T @ diagonal_part + self.dense_block @ dense_part)

    def to_array(self) -> Array:
        """Return the matrix as a dense array."""
        return self.dense_block if self.diagonal_slice is None else self.matvec(np.eye(self.size))

    def scale(self, factor: float) -> BlockGram:
        """Return the matrix multiplied by ``factor``."""
        return BlockGram(
            self.dense_block * factor, self.diagonal_slice, self.diagonal_block * factor, self.cross_block * factor
        )

    def __add__(self, other: BlockGram) -> BlockGram:
        return BlockGram(
            self.dense_block + other.dense_block,
            self.diagonal_slice,
            self.diagonal_block + other.diagonal_block,
            self.cross_block + other.cross_block,
        )

    def add_diagonal(self, diagonal: Array) -> BlockGram:
        """Return the matrix plus ``diag(diagonal)``."""
        dense_part = self.dense_block.copy()
        dense_part.flat[:: len(dense_part) + 1] += (
            diagonal if self.diagonal_slice is None else diagonal[self.dense_indices]
        )
        if self.diagonal_slice is None:
            return replace(self, dense_block=dense_part)
        return replace(self, dense_block=dense_part, diagonal_block=self.diagonal_block + diagonal[self.diagonal_slice])

    def compute_schur_complement(self) -> Array:
        """Return the Schur complement of the diagonal block: ``dense_block`` with the other columns projected out."""
        if self.diagonal_slice is None:
            return self.dense_block
        scaled = self.cross_block / np.sqrt(self.diagonal_block)[:, None]
        return self.dense_block - scaled.T @ scaled

    def back_substitute(self, coef: Array) -> Array:
        """Extend the combinations ``coef`` (dense columns, k) so that they are orthogonal to the diagonal columns."""
        if self.diagonal_slice is None:
            return coef
        return self._join_blocks(-(self.cross_block @ coef) / self.diagonal_block[:, None], coef)

    def append_columns(self, cross: Array, corner: Array) -> BlockGram:
        """Return the matrix bordered by k dense columns, with products ``cross`` (p, k) and ``corner`` (k, k)."""
        dense_cross = cross[self.dense_indices]
        dense_block = np.vstack([np.hstack([self.dense_block, dense_cross]), np.hstack([dense_cross.T, corner])])
        if self.diagonal_slice is None:
            return BlockGram(dense_block)
        cross_block = np.hstack([self.cross_block, cross[self.diagonal_slice]])
        return BlockGram(dense_block, self.diagonal_slice, self.diagonal_block, cross_block)

    @cached_property
    def _factorization(self) -> CholeskyFactorization | BorderedFactorization:
        """The factorisation, with any diagonal columns first. Raises `NotPositiveDefiniteError`."""
        if self.diagonal_slice is None:
            return CholeskyFactorization(self.dense_block)
        return BorderedFactorization(DiagonalFactorization(self.diagonal_block), self.cross_block, self.dense_block)

    @cached_property
    def inverse(self) -> Covariance:
        """The inverse. Raises `NotPositiveDefiniteError`."""
        if isinstance(self._factorization, CholeskyFactorization):
            return Covariance(self._factorization.inverse_root)
        diagonal = self._join_blocks(1 / self.diagonal_block, np.zeros(len(self.dense_block)))
        return Covariance(self._join_blocks(*self._factorization.compute_inverse_update()), diagonal)

    def solve(self, v: Array) -> Array:
        """Return ``inverse @ v`` for a vector or matrix, without forming the inverse."""
        if self.diagonal_slice is None:
            return self._factorization.solve(v)
        solution = self._factorization.solve(np.concatenate([v[self.diagonal_slice], v[self.dense_indices]]))
        return self._join_blocks(*np.split(solution, [len(self.diagonal_block)]))

    def compute_log_determinant(self) -> float:
        """Return the log determinant. Raises `NotPositiveDefiniteError`."""
        return self._factorization.compute_log_determinant()


@dataclass(eq=False)
class QuadraticApproximation:
    """The least squares approximation of the objective around ``coef``, computed by one pass over the rows.

    At ``coef + d`` the deviance is approximately ``deviance - 2 score'd + d' gram d``.
    """

    coef: Array
    deviance: float
    score: Array
    gram: BlockGram
    hessian_is_current: bool = True  # whether ``gram`` was computed at ``coef``
    near_boundary: bool = False  # whether some mean is close to the boundary of its range
