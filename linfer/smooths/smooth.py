"""Smooth terms: tensor products of bases, reparameterised so that every penalty is diagonal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ..data.rows import WEIGHTS, Dataset
from ..linalg.blocks import Block, Columns
from ..linalg.design import Design
from ..runtime import Array
from .bases import SmoothBasis

MAX_MATERIALIZED_ROWS = 20_000  # above this, column sums are computed from the block's inputs and then encoded


def _fix_signs(vectors: Array) -> Array:
    """Return the rows of ``vectors`` with signs that do not depend on the LAPACK implementation."""
    return vectors * np.where(vectors @ np.cos(np.arange(vectors.shape[1])) < 0, -1, 1)[:, None]


@dataclass(eq=False)
class Smooth:
    """Design block with penalties ``sum(penalty_diagonals[k] * coef**2)`` and optional ``constraints @ coef >= 0``."""

    block: Block
    penalty_diagonals: Array
    constraints: Array | None = None
    basis_norm: float = 1.0  # maximum over points of the sum of the absolute basis function values

    @staticmethod
    def from_basis(basis: SmoothBasis, key: str, points: Array) -> Smooth:
        """Rotate ``basis`` to the eigenvectors of its penalty. The constant comes first if it is unpenalised.

        As in mgcv, the penalty is scaled by the norm of the basis, which is evaluated at ``points``.
        """
        penalty_root, constant, block = basis.roughness(), basis.constant(), basis.block(key)
        _, singular_values, eigenvectors = np.linalg.svd(penalty_root)
        null_space = eigenvectors[len(singular_values) :]
        if constant is not None:
            constant = constant / np.linalg.norm(constant)
            complement = np.linalg.svd(null_space - np.outer(null_space @ constant, constant), full_matrices=False)[2]
            null_space = np.vstack([constant, complement[:-1]])
        eigenvectors = np.vstack([null_space, eigenvectors[: len(singular_values)][::-1]])
        eigenvectors = _fix_signs(eigenvectors)
        basis_norm = np.abs(block.expand(basis.evaluate(key, points))).sum(axis=0).max()
        penalty_scale = basis_norm**2 / np.abs(penalty_root.T @ penalty_root).sum(axis=0).max()
        penalty_diagonal = np.append(np.zeros(len(null_space)), penalty_scale * singular_values[::-1] ** 2)
        return Smooth(Block(block.inputs, block.decode(eigenvectors.T)), penalty_diagonal[None], None, basis_norm)

    @staticmethod
    def from_tensor_product(margins: list[Smooth]) -> Smooth:
        """Return the tensor product of ``margins``, with one penalty for each margin."""
        if len(margins) == 1:
            return margins[0]
        ones = [np.ones(margin.block.size) for margin in margins]
        penalty_diagonals = [
            reduce(np.kron, [*ones[:i], margin.penalty_diagonals[0], *ones[i + 1 :]][::-1])
            for i, margin in enumerate(margins)
        ]
        scales = [np.prod([other.basis_norm**2 for other in margins if other is not margin]) for margin in margins]
        return Smooth(
            Block.product([margin.block for margin in margins]), np.array(penalty_diagonals) * np.array(scales)[:, None]
        )

    def compute_column_sums(self, columns: Columns, size: int, frequency: Array | None) -> Array:
        """Return the frequency-weighted sum of each column of the block over ``size`` rows."""
        weights = np.ones(size) if frequency is None else frequency
        design = (
            Design((Block(self.block.inputs),), materialize=False)
            if size > MAX_MATERIALIZED_ROWS
            else Design((self.block,)).select_storage(size)
        )
        sums = Dataset(design, {**columns, WEIGHTS: weights}, size).map_reduce(
            lambda chunk: chunk.X.rmatvec(chunk.columns[WEIGHTS])
        )
        return self.block.encode(sums) if size > MAX_MATERIALIZED_ROWS else sums

    def centre(self, sums: Array) -> Smooth:
        """Drop the constant column and impose the sum-to-zero constraint, given the column ``sums``.

        With one penalty the new coefficients are orthonormal combinations of the old, as in mgcv. That defines the
        identity matrices of ``ti()`` and ``select=True``. Several penalties would not stay diagonal.
        """
        transform, diagonals = np.vstack([-sums[1:] / sums[0], np.eye(len(sums) - 1)]), self.penalty_diagonals[:, 1:]
        if len(diagonals) == 1:
            transform, null_count = np.linalg.qr(transform)[0], int((diagonals == 0).sum())
            root = np.sqrt(diagonals[0, null_count:, None]) * transform[1 + null_count :, null_count:]
            _, singular_values, rotation = np.linalg.svd(root)
            transform[:, null_count:] = transform[:, null_count:] @ rotation[::-1].T
            transform, diagonals = (
                _fix_signs(transform.T).T,
                np.append(np.zeros(null_count), singular_values[::-1] ** 2),
            )
        return replace(self, block=self._combine_columns(transform), penalty_diagonals=np.atleast_2d(diagonals))

    def _combine_columns(self, transform: Array) -> Block:
        return Block(self.block.inputs, self.block.decode(transform))

    @staticmethod
    def from_interaction(margins: list[Smooth], product_sums: Array) -> Smooth:
        """Return the tensor product of the centred ``margins``, given the column sums of their uncentred product."""
        sums = product_sums.reshape([margin.block.size for margin in margins], order="F")
        # The first column of each margin is constant, so the edges of ``sums`` are multiples of the margins' sums.
        edges = [np.moveaxis(sums, i, 0).reshape(sums.shape[i], -1)[:, 0] for i in range(len(margins))]
        return Smooth.from_tensor_product([margin.centre(edge) for margin, edge in zip(margins, edges, strict=True)])

    def penalise_null_space(self) -> Smooth:
        """Return the smooth with one further penalty, on the columns that have none."""
        is_free = ~self.penalty_diagonals.any(axis=0)
        return replace(self, penalty_diagonals=np.vstack([self.penalty_diagonals, is_free])) if is_free.any() else self

    def make_random(self, values: Array) -> Smooth:
        """Return the smooth with a penalty for each unpenalised column, such as the constant and the slope.

        Those columns become orthonormal, and the others orthogonal to them, over the points at which the block has the
        ``values`` (columns, points). The variances are then independent of the variable's units and origin.
        """
        count, transform = int((self.penalty_diagonals == 0).sum()), np.eye(self.block.size)
        orthonormal, triangle = np.linalg.qr(values[:count].T)
        transform[:count, :count] = np.linalg.inv(triangle) * np.sqrt(values.shape[1])
        transform[:count, count:] = -np.linalg.solve(triangle, orthonormal.T @ values[count:].T)
        diagonals = np.vstack([self.penalty_diagonals, np.eye(count, self.block.size)])
        return replace(self, block=self._combine_columns(transform), penalty_diagonals=diagonals)

    def multiply_by(self, factor: Block, shares_smoothness: bool = False) -> Smooth:
        """Return the interaction with ``factor``: a copy of the smooth per column, penalised separately or alike."""
        identity = np.eye(factor.size)
        constraints = None if self.constraints is None else np.kron(identity, self.constraints)
        diagonals = np.kron(np.ones(factor.size) if shares_smoothness else identity, self.penalty_diagonals)
        return Smooth(self.block.repeat_by_level(factor), diagonals, constraints)
