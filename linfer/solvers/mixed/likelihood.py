"""The `MarginalLikelihood` of a model with random effects, and its derivatives.

The effects are ``b = L u`` for spherical ``u``. With the working weights ``W`` at the mode, the criterion is ::

    -2 log f(y | b) + (u'u + coef' S coef) / scale + log|H| - log|S|,      H = [Z L, X]' W [Z L, X] + diag(I, S),

where ``H`` is restricted to the effects and the coefficients that are integrated out (Bates et al. 2015). For a level
with the block ``V`` of ``H⁻¹``, let ``T = L⁻ᵀ (I - V) L⁻¹`` and ``r = L⁻ᵀ u``. At fixed weights, the gradient in the
relative covariance ``L L'`` is the sum of ``T - r r' / scale`` over the levels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...linalg.factorization import BorderedFactorization, CholeskyFactorization
from ...linalg.gram import Covariance
from ...linalg.grouped.factorization import LevelFactorization
from ...linalg.grouped.pattern import Blocks
from ...objective.losses import Likelihood
from ...runtime import Array
from ..marginal.likelihood import MarginalEvaluation, MarginalLikelihood, VarianceDerivatives
from ..marginal.parameters import CovarianceRoots
from ..smoothing import Smoothing
from .design import CrossProducts, RandomDesign

LOG_DETERMINANT_ERRORS = 3  # multiple of a stochastic log determinant's standard error that counts as noise


@dataclass(eq=False)
class Mode:
    """The conditional mode at given parameters, with the factorised ``H``.

    Attributes
    ----------
    effects
        ``u``, of shape (m,).
    deviance
        The family's deviance at the mode.
    products
        The cross-products, in the coordinates of ``b``.
    """

    roots: CovarianceRoots
    sp: Array
    ridge: Array
    effects: Array
    coef: Array
    deviance: float
    products: CrossProducts
    random_factor: LevelFactorization
    factor: BorderedFactorization

    @property
    def penalty(self) -> float:
        return float(self.effects @ self.effects + self.ridge @ self.coef**2)


@dataclass(eq=False)
class IntegratedInverse:
    """The inverse of ``H`` on the integrated parameters: ``diag(random_blocks, 0) + R R'``.

    ``R'`` consists of ``effect_root`` (k, m) and ``coef_root`` (k, p), for the k integrated coefficients.
    """

    random_blocks: Blocks
    effect_root: Array
    coef_root: Array
    log_determinant: float


@dataclass(eq=False)
class LikelihoodEvaluation(MarginalEvaluation):
    """An `Evaluation` of a mixed model's likelihood. See `VarianceDerivatives` for ``forces`` (variances, m + p)."""

    mode: Mode
    inverse: IntegratedInverse
    forces: Array
    likelihood: MixedLikelihood

    @cached_property
    def average_information(self) -> Array:
        return self.likelihood.compute_average_information(self)


class MixedLikelihood(MarginalLikelihood, ABC):
    """The parts of a mixed model's criterion that do not depend on the family.

    Attributes
    ----------
    level_information
        Each grouping's mean diagonal entry of ``Z'WZ`` at the start.
    initial_products
        The cross-products at the start.
    """

    def __init__(
        self,
        design: RandomDesign,
        smoothing: Smoothing | None,
        loss: Likelihood,
        is_restricted: bool,
        products: CrossProducts,
    ) -> None:
        size, groupings = design.rows.design.size, design.groupings
        smoothing, coef_count = (
            smoothing or Smoothing(np.empty((0, size)), np.empty(0)),
            0 if loss.is_quadratic else size,
        )
        super().__init__(
            smoothing, loss, is_restricted, products.fixed.diagonal(), design.rows.nobs, groupings, coef_count
        )
        self.design, self.pattern, self.initial_products = design, design.pattern, products
        self.level_information = [float(block.diagonal().mean()) for block in products.random[: len(groupings)]]

    @abstractmethod
    def evaluate(self, point: Array, previous: LikelihoodEvaluation | None = None) -> LikelihoodEvaluation | None:
        """Return the criterion at ``point``, or None where it is not defined. ``previous`` is a nearby evaluation."""

    def evaluate_profile(
        self, point: Array, previous: LikelihoodEvaluation | None = None
    ) -> LikelihoodEvaluation | None:
        """Like `evaluate`, but any coefficients in ``point`` may be replaced by their optimum."""
        return self.evaluate(point, previous)

    def improve(self, point: Array, previous: LikelihoodEvaluation | None = None) -> LikelihoodEvaluation | None:
        """Like `evaluate`, but the result may be at a better point that costs nothing more."""
        return self.evaluate(point, previous)

    def unpack_variances(self, point: Array) -> tuple[CovarianceRoots, Array, Array]:
        """Return the covariance roots, all smoothing parameters, and the ridge (p,)."""
        return self.layout.compute_roots(point, self.level_information), *self.unpack_smoothness(point)

    def scale_random_products(self, roots: CovarianceRoots, blocks: Blocks) -> Blocks:
        """Return ``L' Z'WZ L + I``."""
        return self.pattern.add_diagonal(self.pattern.transform(roots.transposed, blocks), 1.0)

    def add_fixed_border(
        self, random_factor: LevelFactorization, roots: CovarianceRoots, ridge: Array, products: CrossProducts
    ) -> BorderedFactorization:
        """Return the factorisation of ``H`` for all the coefficients."""
        cross = self.pattern.multiply_effects(roots.transposed, products.cross)
        return BorderedFactorization(random_factor, cross.T, products.fixed + np.diag(ridge))

    def invert(self, mode: Mode) -> IntegratedInverse:
        """Return the inverse of ``H``, and ``log|H| - log|S|``."""
        factor, mask = mode.factor, self.is_integrated
        schur = factor.schur if mask.all() else CholeskyFactorization(factor.schur_complement[np.ix_(mask, mask)])
        coef_root = np.zeros((len(schur.upper), len(mask)))
        coef_root[:, mask] = schur.inverse_root.T
        log_determinant = mode.random_factor.compute_log_determinant() + schur.compute_log_determinant()
        return IntegratedInverse(
            mode.random_factor.compute_inverse_blocks(),
            np.dot(-coef_root, factor.regression.T),
            coef_root,
            log_determinant - np.log(mode.ridge[self.is_penalised]).sum(),
        )

    def compute_level_traces(self, mode: Mode, inverse: IntegratedInverse) -> list[Array]:
        """Return ``T`` (q, q, levels) for each grouping."""
        blocks = []
        for block, root in zip(inverse.random_blocks, self.pattern.split(inverse.effect_root), strict=False):
            blocks.append(np.negative(block + np.einsum("kal,kbl->abl", root, root)))
        return self.pattern.transform(mode.roots.inverse_transposed, self.pattern.add_diagonal(blocks, 1.0))

    def differentiate(self, mode: Mode, inverse: IntegratedInverse) -> VarianceDerivatives:
        """Return the derivatives in all variances. The information omits the terms that link different levels."""
        layout, pattern, count = self.layout, self.pattern, self.layout.variances.stop
        traces, information = np.empty(count), np.zeros((count, count))
        forces = np.zeros((count, pattern.size + len(mode.coef)))
        level_traces, effects = self.compute_level_traces(mode, inverse), pattern.split(mode.effects)
        for k, (indices, basis) in enumerate(zip(layout.grouping_slices, layout.bases, strict=True)):
            width, inverse_root = basis.shape[1], mode.roots.inverse[k]
            traces[indices], information[indices, indices] = sum_level_moments(level_traces[k], basis)
            spherical_basis = (inverse_root @ basis @ inverse_root.T).reshape(-1, width)
            forces[indices, pattern.offsets[k] : pattern.offsets[k + 1]] = np.dot(spherical_basis, effects[k]).reshape(
                len(basis), -1
            )
        if self.is_free_sp.any():
            smooths, covariance = layout.smooths, Covariance(inverse.coef_root.T)
            traces[smooths], forces[smooths, pattern.size :], information[smooths, smooths] = (
                self.differentiate_smooths(mode.sp, mode.ridge, mode.coef, covariance)
            )
        return VarianceDerivatives(traces, forces, information)

    def compute_average_information(self, evaluation: LikelihoodEvaluation) -> Array:
        """Return the mean of the observed and the expected information."""
        mode, forces = evaluation.mode, evaluation.forces
        prior_variances = np.divide(1, mode.ridge, np.zeros(len(mode.ridge)), where=self.is_penalised)
        effect_forces, coef_forces = forces[:, : self.pattern.size], forces[:, self.pattern.size :]
        reduced = np.dot(coef_forces - np.dot(effect_forces, mode.factor.regression), mode.factor.schur.inverse_root)
        products = np.dot(effect_forces, effect_forces.T - mode.random_factor.solve(effect_forces.T))
        products += (coef_forces * prior_variances) @ coef_forces.T - reduced @ reduced.T
        return self.convert_average_information(evaluation, products, forces @ np.append(mode.effects, mode.coef))

    def build_evaluation(
        self,
        point: Array,
        value: float,
        gradient: Array,
        information: Array,
        mode: Mode,
        inverse: IntegratedInverse,
        forces: Array,
    ) -> LikelihoodEvaluation:
        """Return the evaluation for derivatives in the relative coordinates."""
        converted = self.convert_derivatives(point, value, gradient, information)
        converted.noise += LOG_DETERMINANT_ERRORS * mode.random_factor.log_determinant_error
        return LikelihoodEvaluation(**vars(converted), mode=mode, inverse=inverse, forces=forces, likelihood=self)


def sum_level_moments(blocks: Array, basis: Array) -> tuple[Array, Array]:
    """Return the sums of ``tr(T E_a)`` and ``tr(T E_a T E_b)`` over the ``blocks`` ``T`` (q, q, levels).

    ``basis`` (parameters, q, q) holds the matrices ``E``.
    """
    width = len(blocks)
    flat_basis, flat_blocks = basis.reshape(len(basis), -1), blocks.reshape(width * width, -1)
    moments = np.dot(flat_blocks, flat_blocks.T).reshape((width,) * 4).swapaxes(1, 2).reshape(width * width, -1)
    return flat_basis @ flat_blocks.sum(axis=1), flat_basis @ moments @ flat_basis.T
