"""Firth's method: minimise the deviance minus ``log|X'WX|``, which always has a finite minimiser."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ..data.collected import CollectedRows
from ..data.rows import Chunk, Dataset
from ..linalg.design import Design
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..linalg.matrix import Matrix
from ..linalg.stacked import sum_pair_products
from ..objective.classification import Softmax
from ..objective.losses import HessianType, Likelihood, Loss
from ..runtime import Array
from .irls import RowObjective

MIN_COUPLED_LEVERAGE = 0.03  # below this, the uncorrected Hessian gains over a digit in each iteration
MAX_COUPLED_ROWS = 1500  # limits the size of the explicit hat matrix of high-leverage rows
MIN_RELATIVE_CURVATURE = 0.02  # bounds the step length near an inflection


@dataclass(eq=False)
class FirthObjective(RowObjective, ABC):
    """Firth's penalised deviance.

    ``full_design`` is the design whose information is penalised; a constrained fit uses a subset of its columns.
    """

    full_design: Design
    reuse_hessian = False

    @property
    def hat_rows_per_row(self) -> int:
        """The number of rows of the hat matrix for one row of data."""
        return 1

    @abstractmethod
    def _compute_weights(self, chunk: Chunk, eta: Array) -> Array:
        """Return each row's ``W``."""

    @abstractmethod
    def _compute_row_terms(self, chunk: Chunk, eta: Array, matrix: Matrix, inverse: Covariance) -> tuple[Array, ...]:
        """Return each row's deviance, penalised score, weight in an upper bound of the Hessian, and leverage."""

    @abstractmethod
    def _factor_hat_matrix(self, chunk: Chunk, eta: Array, roots: Array) -> tuple[Array, Array]:
        """Return ``Z`` with the hat matrix ``Z'Z``, and the ``u`` (p, hat rows) of `_correct_hessian`.

        ``roots`` is the full design times a factor of the inverse information.
        """

    @abstractmethod
    def sum_cumulants(self, chunk: Chunk, eta: Array, shifts: Array) -> tuple[Array, Array]:
        """Return the score's third cumulant, and a bound on its fourth, along each of the ``shifts`` of ``eta``."""

    def _build_full_matrix(self, chunk: Chunk) -> Matrix:
        return chunk.X if self.full_design is chunk.design else self.full_design.build_matrix(chunk.columns, chunk.size)

    def evaluate(self, coef: Array, hessian: HessianType | BlockGram) -> QuadraticApproximation:
        def compute_information_blocks(chunk: Chunk) -> list[Array]:
            weights = self._compute_weights(chunk, chunk.compute_eta(coef))
            return self._build_full_matrix(chunk).compute_gram_blocks(chunk.apply_weights(weights))

        gram = self.full_design.compute_gram(self.rows.map_reduce(compute_information_blocks))
        try:
            inverse = gram.inverse
        except NotPositiveDefiniteError:
            return QuadraticApproximation(coef, np.inf, np.zeros_like(coef), gram)

        min_leverage = max(MIN_COUPLED_LEVERAGE, gram.size * self.hat_rows_per_row / MAX_COUPLED_ROWS)
        min_leverage = min_leverage if hessian is HessianType.OBSERVED else np.inf

        def compute_chunk_sums(chunk: Chunk) -> tuple[float, Array, list[Array], CollectedRows]:
            deviance, score, weights, leverage = self._compute_row_terms(
                chunk, chunk.compute_eta(coef), self._build_full_matrix(chunk), inverse
            )
            return (
                chunk.weighted_sum(deviance),
                chunk.X.rmatvec(chunk.apply_weights(score)),
                chunk.X.compute_gram_blocks(chunk.apply_weights(weights)),
                CollectedRows(chunk, chunk.apply_weights(leverage) > min_leverage, self.full_design.keys),
            )

        width = self.full_design.get_variance_width(inverse) if self.hat_rows_per_row == 1 else 2 * gram.size
        deviance, score, gram_blocks, influential_rows = self.rows.map_reduce(compute_chunk_sums, width)
        hessian_gram = self.rows.design.compute_gram(gram_blocks)
        is_coupled = influential_rows.size * self.hat_rows_per_row > 1
        if is_coupled and hessian_gram.diagonal_slice is None and hessian_gram.size:
            hessian_gram = self._correct_hessian(
                hessian_gram, influential_rows.to_dataset(self.rows.design), coef, inverse
            )
        return QuadraticApproximation(coef, deviance - gram.compute_log_determinant(), score, hessian_gram)

    def _correct_hessian(self, approximation: BlockGram, rows: Dataset, coef: Array, inverse: Covariance) -> BlockGram:
        """Return the Hessian corrected for the derivative of the leverages of ``rows``.

        With the hat matrix ``H`` and the gradients ``u_i`` of the log weights, the exact half Hessian is
        ``approximation`` minus ``sum_ij H_ij² (u_i - u_j)(u_i - u_j)' / 4``. That term matters only for rows of high
        leverage, but without it convergence under separation is linear and slow. The objective is not convex, so the
        eigenvalues relative to ``approximation`` are made positive.
        """
        chunk = Chunk(rows.design, rows.columns, rows.size)
        roots = self._build_full_matrix(chunk).matvec(inverse.left_factor)
        whitened, u_vectors = self._factor_hat_matrix(chunk, chunk.compute_eta(coef), roots)
        squared_hat = (whitened.T @ whitened) ** 2
        laplacian = np.diag(squared_hat.sum(axis=1)) - squared_hat
        try:
            left_factor = approximation.inverse.left_factor
        except NotPositiveDefiniteError:
            return approximation
        whitened_u = left_factor.T @ u_vectors
        reductions, eigenvectors = np.linalg.eigh(whitened_u @ laplacian @ whitened_u.T / 2)
        factor = approximation.dense_block @ left_factor @ eigenvectors
        return BlockGram(factor * np.maximum(np.abs(1 - reductions), MIN_RELATIVE_CURVATURE) @ factor.T)


class LogisticFirthObjective(FirthObjective):
    """The penalty adds half an event and half a non-event per unit of leverage."""

    loss: Likelihood

    def _compute_weights(self, chunk: Chunk, eta: Array) -> Array:
        return self.loss.family.evaluate(chunk.y, eta).variance

    def _compute_row_terms(self, chunk: Chunk, eta: Array, matrix: Matrix, inverse: Covariance) -> tuple[Array, ...]:
        mu, residual, variance, deviance = self.loss.family.evaluate(chunk.y, eta)
        leverage = variance * matrix.compute_variances(inverse)
        return deviance, residual + leverage * (0.5 - mu), variance * (1 + leverage), leverage

    def _factor_hat_matrix(self, chunk: Chunk, eta: Array, roots: Array) -> tuple[Array, Array]:
        mu, _, variance, _ = self.loss.family.evaluate(chunk.y, eta)
        return roots * np.sqrt(chunk.apply_weights(variance)), chunk.X.scale_rows(1 - 2 * mu)

    def sum_cumulants(self, chunk: Chunk, eta: Array, shifts: Array) -> tuple[Array, Array]:
        (mu, _, variance, _), squares = self.loss.family.evaluate(chunk.y, eta), shifts * shifts
        third_cumulant = chunk.weighted_sum(squares * shifts * (variance * (1 - 2 * mu)))
        return third_cumulant, chunk.weighted_sum(squares * squares * variance)


class SoftmaxFirthObjective(FirthObjective):
    """The hat matrix has a row for each class of each row, and the penalty adds half its leverage to the class's count.

    That is the bias reduction of Kosmidis and Firth (2011).
    """

    loss: Softmax

    @property
    def hat_rows_per_row(self) -> int:
        return self.loss.classes

    def _centre_shifts(self, probabilities: Array, shifts: Array) -> Array:
        """Return the changes (r, classes, n) of the log probabilities for ``shifts`` (r, classes - 1, n) of ``eta``."""
        mean = np.einsum("rki,ki->ri", shifts, probabilities[1:])[:, None]
        return np.concatenate([-mean, shifts - mean], axis=1)

    def _compute_weights(self, chunk: Chunk, eta: Array) -> Array:
        weights = self.loss.compute_derivatives(chunk, eta, HessianType.OBSERVED).weight
        assert weights is not None
        return weights

    def _compute_row_terms(self, chunk: Chunk, eta: Array, matrix: Matrix, inverse: Covariance) -> tuple[Array, ...]:
        derivatives = self.loss.compute_derivatives(chunk, eta, HessianType.OBSERVED)
        probabilities = self.loss.compute_probabilities(eta)
        roots = self._centre_shifts(probabilities, matrix.matvec(inverse.left_factor))
        class_leverages = probabilities * np.einsum("rki,rki->ki", roots, roots)
        leverage = class_leverages.sum(axis=0)
        score = derivatives.score + (class_leverages - leverage * probabilities)[1:] / 2
        weights = derivatives.weight * (1 + leverage / 2) + sum_pair_products(roots[:, 1:] * probabilities[1:])
        return derivatives.value, score, weights, leverage

    def _factor_hat_matrix(self, chunk: Chunk, eta: Array, roots: Array) -> tuple[Array, Array]:
        probabilities = self.loss.compute_probabilities(eta)
        whitened = self._centre_shifts(probabilities, roots) * np.sqrt(chunk.apply_weights(probabilities))
        u_vectors = [chunk.X.scale_rows(unit[1:, None] - probabilities[1:]) for unit in np.eye(self.loss.classes)]
        return whitened.reshape(len(roots), -1), np.hstack(u_vectors)

    def sum_cumulants(self, chunk: Chunk, eta: Array, shifts: Array) -> tuple[Array, Array]:
        probabilities = self.loss.compute_probabilities(eta)
        shifts = self._centre_shifts(probabilities, shifts)
        cubes = probabilities * shifts * shifts * shifts
        return chunk.weighted_sum(cubes.sum(axis=1)), chunk.weighted_sum((cubes * shifts).sum(axis=1))


def build_firth_objective(rows: Dataset, loss: Loss, full_design: Design) -> FirthObjective:
    """Return the penalised deviance of a logistic or softmax ``loss``."""
    return (SoftmaxFirthObjective if isinstance(loss, Softmax) else LogisticFirthObjective)(rows, loss, full_design)
