"""Conjugate gradients in place of a factor that would be too large.

The first grouping is eliminated exactly. Its Schur complement, scaled to a unit diagonal, is ``I + N``. Solutions are
accurate to `SOLVE_TOLERANCE`. The log determinant and the inverse are exact to first order in ``N``; fixed random
probes estimate the remainder (Hutchinson 1990; Ubaru, Chen and Saad 2017).
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...runtime import Array, parallel_map
from ..factorization import NotPositiveDefiniteError
from .factorization import BlockDiagonalFactorization
from .pattern import BlockPattern, Blocks

PROBE_COUNT = 32  # the error of a variance is at most 1 / sqrt(PROBE_COUNT) standard errors, and usually far less
SOLVE_TOLERANCE = 1e-10  # relative residual; the Schur complement of the fixed effects loses several digits
PROBE_TOLERANCE = 1e-5  # far below the sampling error of the probes
MAX_ITERATIONS = 5000
ENTRY_BATCH_SIZE = 20_000  # entries whose probe products are formed at once


class IterativeFactorization:
    """A `LevelFactorization` that needs memory only in proportion to the pattern."""

    def __init__(self, pattern: BlockPattern, blocks: Blocks) -> None:
        from scipy.sparse import diags_array

        self._pattern, self._lead = pattern, BlockDiagonalFactorization(blocks[:1])
        lead, rest = slice(pattern.offsets[1]), slice(pattern.offsets[1], None)
        matrix = pattern.build_sparse_matrix(pattern.flatten(blocks))
        lead_inverse = BlockPattern(pattern.shapes[:1]).build_sparse_matrix(
            self._lead.compute_inverse_blocks()[0].ravel()
        )
        cross = matrix[lead, rest]
        regression = lead_inverse @ cross
        diagonal = matrix.diagonal()[rest] - (cross * regression).sum(axis=0)
        if not diagonal.min() > 0:
            raise NotPositiveDefiniteError
        self._scales = diagonal**-0.5
        scaling = diags_array(self._scales)
        self._rest, self._regression = (scaling @ matrix[rest, rest] @ scaling).tocsr(), (regression @ scaling).tocsr()
        self._cross_transposed = (cross @ scaling).T.tocsr()

    def _multiply(self, vectors: Array) -> Array:
        """Return ``(I + N) @ vectors``."""
        return self._rest @ vectors - self._cross_transposed @ (self._regression @ vectors)

    def _run_conjugate_gradients(self, rhs: Array, tolerance: float) -> tuple[Array, Array, Array]:
        """Solve ``(I + N) x = rhs`` (m, k). Also return the step lengths and residual ratios, each (iterations, k)."""
        solution, residual, direction = np.zeros_like(rhs), rhs.copy(), rhs.copy()
        squares = np.einsum("ik,ik->k", residual, residual)
        target, lengths, ratios, tiny = tolerance**2 * squares, [], [], np.finfo(float).tiny
        for _ in range(MAX_ITERATIONS):
            product = self._multiply(direction)
            curvature = np.einsum("ik,ik->k", direction, product)
            if not curvature.min(initial=0) >= 0:
                raise NotPositiveDefiniteError
            lengths.append(squares / (curvature + tiny))
            solution += lengths[-1] * direction
            residual -= lengths[-1] * product
            previous, squares = squares, np.einsum("ik,ik->k", residual, residual)
            ratios.append(squares / (previous + tiny))
            if (squares <= target).all():
                return solution, np.array(lengths), np.array(ratios)
            direction = residual + ratios[-1] * direction
        raise NotPositiveDefiniteError

    def _extend(self, vectors: Array) -> Array:
        """Map scaled vectors (m, k) of the Schur complement to all the effects, by back substitution."""
        return np.vstack([-(self._regression @ vectors), self._scales[:, None] * vectors])

    def solve(self, rhs: Array) -> Array:
        lead_rhs, rest_rhs = np.split(rhs.reshape(len(rhs), -1 if rhs.size else 0), [self._pattern.offsets[1]])
        reduced = np.ascontiguousarray(self._scales[:, None] * rest_rhs - self._regression.T @ lead_rhs)
        solution = self._extend(self._run_conjugate_gradients(reduced, SOLVE_TOLERANCE)[0])
        solution[: len(lead_rhs)] += self._lead.solve(lead_rhs)
        return solution.reshape(rhs.shape)

    @cached_property
    def _probe_results(self) -> tuple[Array, Array, Array, Array]:
        """The probes ``z`` (m, k), ``N z``, the solutions, and each probe's estimate of ``log|I + N|``."""
        from scipy.linalg import eigh_tridiagonal

        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(self._scales), PROBE_COUNT))
        halves = [np.ascontiguousarray(half) for half in np.hsplit(probes, 2)]
        results = list(parallel_map(lambda half: self._run_conjugate_gradients(half, PROBE_TOLERANCE), halves))
        quadratures = []
        for _, all_lengths, all_ratios in results:
            for lengths, ratios in zip(all_lengths.T, all_ratios.T, strict=True):
                lengths, ratios = lengths[lengths > 0], ratios[lengths > 0][:-1]
                # The coefficients of conjugate gradients give the tridiagonal matrix of the Lanczos process.
                diagonal = 1 / lengths + np.append(0, ratios / lengths[:-1])
                eigenvalues, eigenvectors = eigh_tridiagonal(diagonal, np.sqrt(ratios) / lengths[:-1])
                quadratures.append(len(probes) * eigenvectors[0] ** 2 @ np.log(eigenvalues))
        products = self._multiply(probes) - probes
        estimates = np.array(quadratures) - np.einsum("ik,ik->k", probes, products)  # the trace of N is zero
        return probes, products, np.hstack([solution for solution, _, _ in results]), estimates

    @property
    def log_determinant_error(self) -> float:
        return float(self._probe_results[3].std(ddof=1) / np.sqrt(PROBE_COUNT))

    def compute_log_determinant(self) -> float:
        exact_part = self._lead.compute_log_determinant() - 2 * np.log(self._scales).sum()
        return float(exact_part + self._probe_results[3].mean())

    def compute_inverse_blocks(self) -> Blocks:
        """Return the inverse on the pattern, from ``(I + N)⁻¹ = I - N + N (I + N)⁻¹ N``."""
        pattern, (probes, products, solutions, _) = self._pattern, self._probe_results
        rows, columns = pattern.entry_indices
        left, remainders = self._extend(products), self._extend(probes - solutions)
        blocks = pattern.unflatten(_average_products(left, remainders - self._extend(probes), rows, columns))
        for index, pair in enumerate(pattern.pairs):
            pair_rows, pair_columns = (pattern.unflatten(indices)[index] for indices in (rows, columns))
            if pair.left == pair.right:
                if pair.left:  # a small variance needs the first-order term exactly
                    blocks[index] = _average_products(left, remainders, pair_rows, pair_columns)
                blocks[index] = (blocks[index] + blocks[index].swapaxes(0, 1)) / 2 + self._compute_level_terms(
                    pair.left
                )
            elif pair.left == 0:
                rest_columns = pair_columns.ravel() - pattern.offsets[1]
                exact_part = self._regression[pair_rows.ravel(), rest_columns] * self._scales[rest_columns]
                blocks[index] -= exact_part.reshape(pair_rows.shape)
        return blocks

    def _compute_level_terms(self, grouping: int) -> Array:
        """Return the exact terms (q, q, levels) of the diagonal blocks of the inverse for one grouping."""
        width, count = self._pattern.shapes[grouping]
        start = max(self._pattern.offsets[grouping] - self._pattern.offsets[1], 0)
        effects = [slice(start + a * count, start + (a + 1) * count) for a in range(width)]
        if grouping == 0:
            sums = [[(self._regression[a] * self._regression[b]).sum(axis=1) for b in effects] for a in effects]
            return self._lead.compute_inverse_blocks()[0] + np.array(sums)

        def compute_term(a: slice, b: slice) -> Array:
            if a == b:
                return self._scales[a] ** 2
            eliminated = (self._cross_transposed[a] * self._regression[:, b].T).sum(axis=1)
            return (eliminated - self._rest[a, b].diagonal()) * self._scales[a] * self._scales[b]

        return np.array([[compute_term(a, b) for b in effects] for a in effects])


def _average_products(left: Array, right: Array, rows: Array, columns: Array) -> Array:
    """Return the mean over the probes of ``left[rows] * right[columns]``, in the shape of ``rows``."""
    batches = [slice(start, start + ENTRY_BATCH_SIZE) for start in range(0, rows.size, ENTRY_BATCH_SIZE)]
    sums = parallel_map(
        lambda batch: np.einsum("ik,ik->i", left[rows.ravel()[batch]], right[columns.ravel()[batch]]), batches
    )
    return np.concatenate(list(sums)).reshape(rows.shape) / PROBE_COUNT
