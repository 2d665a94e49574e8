"""Factorisations of symmetric positive definite matrices, behind one interface."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from ..runtime import Array


class NotPositiveDefiniteError(ArithmeticError):
    """Raised when a matrix that must be positive definite is not."""


class Factorization(Protocol):
    """A factorised (m, m) matrix. Constructing one raises `NotPositiveDefiniteError` if it has no factor."""

    def solve(self, rhs: Array) -> Array:
        """Return the product of the inverse with ``rhs``, of shape (m,) or (m, k)."""

    def compute_log_determinant(self) -> float:
        """Return the logarithm of the determinant."""


class DiagonalFactorization:
    """A diagonal matrix."""

    def __init__(self, diagonal: Array) -> None:
        if not diagonal.min() > 0:
            raise NotPositiveDefiniteError
        self.diagonal = diagonal

    def solve(self, rhs: Array) -> Array:
        return (rhs.T / self.diagonal).T

    def compute_log_determinant(self) -> float:
        return float(np.log(self.diagonal).sum())


class CholeskyFactorization:
    """A dense matrix, as ``U'U``. Only its upper triangle is read."""

    def __init__(self, matrix: Array) -> None:
        self.upper: Array
        self.upper, info = lapack.dpotrf(matrix) if len(matrix) else (matrix, 0)
        if info or (len(matrix) and not math.isfinite(self.upper[-1, -1])):
            raise NotPositiveDefiniteError

    def solve(self, rhs: Array) -> Array:
        return lapack.dpotrs(self.upper, rhs)[0] if rhs.size else rhs

    def compute_log_determinant(self) -> float:
        return float(2 * np.log(self.upper.diagonal()).sum())

    @cached_property
    def inverse_root(self) -> Array:
        """The upper triangular ``R`` for which the inverse is ``R R'``."""
        return lapack.dtrtri(self.upper)[0] if len(self.upper) else self.upper


class BorderedFactorization:
    """The matrix ``[[A, C], [C', D]]``, for a factorised ``A`` (m, m) and a dense border of p columns.

    Attributes
    ----------
    regression
        ``A⁻¹ C``, (m, p).
    schur_complement, schur
        ``D - C' A⁻¹ C`` and its factorisation. Its inverse is the last block of the inverse.
    """

    def __init__(self, leading: Factorization, cross_block: Array, dense_block: Array) -> None:
        self.leading, self.regression = leading, leading.solve(cross_block)
        self.schur_complement = dense_block - np.dot(cross_block.T, self.regression)
        self.schur = CholeskyFactorization(self.schur_complement)

    def solve(self, rhs: Array) -> Array:
        leading_rhs, dense_rhs = rhs[: len(self.regression)], rhs[len(self.regression) :]
        dense_part = self.schur.solve(dense_rhs - np.dot(self.regression.T, leading_rhs))
        return np.concatenate([self.leading.solve(leading_rhs) - np.dot(self.regression, dense_part), dense_part])

    def compute_log_determinant(self) -> float:
        return self.leading.compute_log_determinant() + self.schur.compute_log_determinant()

    def compute_inverse_update(self) -> tuple[Array, Array]:
        """Return the row blocks (m, p) and (p, p) of the ``R`` for which the inverse is ``diag(A⁻¹, 0) + R R'``."""
        return -np.dot(self.regression, self.schur.inverse_root), self.schur.inverse_root
