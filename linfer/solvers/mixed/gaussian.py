"""The exact marginal likelihood of a linear mixed model. After one pass it does not read the rows again."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...linalg.factorization import NotPositiveDefiniteError
from ...objective.families import Gaussian
from ...objective.losses import Likelihood
from ...runtime import Array
from ..smoothing import Smoothing
from .design import RandomChunk, RandomDesign
from .likelihood import LikelihoodEvaluation, MixedLikelihood, Mode

MIN_RESIDUAL_RATIO = 1e-12  # of the least squares deviance; a smaller penalised deviance is rounding error
CANCELLATION_NOISE = 1e-15  # relative rounding error of the least squares deviance


class GaussianLikelihood(MixedLikelihood):
    """REML or maximum likelihood, from the cross-products of the residuals at ``origin``, a fit without effects."""

    def __init__(self, design: RandomDesign, smoothing: Smoothing | None, is_restricted: bool, origin: Array) -> None:
        def sum_chunk(random_chunk: RandomChunk) -> list[Any]:
            chunk = random_chunk.chunk
            residuals = chunk.y - chunk.compute_eta(origin)
            weights, scores = chunk.apply_weights(np.ones(chunk.size)), chunk.apply_weights(residuals)
            return [
                random_chunk.sum_random_products(weights),
                random_chunk.sum_fixed_products(weights),
                random_chunk.rmatvec(scores),
                chunk.X.rmatvec(scores),
                np.dot(scores, residuals),
                0.0 if chunk.weights is None else chunk.frequency_weighted_sum(np.log(chunk.precision)),
            ]

        random, fixed_sums, effect_score, self._coef_score, self.initial_deviance, self._log_weight_sum = (
            design.map_reduce(sum_chunk)
        )
        products = design.assemble_cross_products(random, fixed_sums)
        super().__init__(design, smoothing, Likelihood(Gaussian()), is_restricted, products)
        self._origin, self._effect_score = origin, design.pattern.join(effect_score)

    def evaluate(self, point: Array, previous: LikelihoodEvaluation | None = None) -> LikelihoodEvaluation | None:
        return self._evaluate(point, profiles_scale=False)

    def improve(self, point: Array, previous: LikelihoodEvaluation | None = None) -> LikelihoodEvaluation | None:
        """Evaluate at the multiple of ``point`` that has the optimal dispersion."""
        return self._evaluate(point, profiles_scale=True)

    def _find_mode(self, point: Array) -> Mode:
        """Solve the penalised least squares problem."""
        (roots, sp, ridge), products = self.unpack_variances(point), self.initial_products
        random_factor = self.design.factorize(self.scale_random_products(roots, products.random))
        factor = self.add_fixed_border(random_factor, roots, ridge, products)
        effect_score = self.pattern.multiply_effects(roots.transposed, self._effect_score)
        score = np.concatenate([effect_score, self._coef_score - ridge * self._origin])
        solution = factor.solve(score)
        effects, coef = solution[: self.pattern.size], self._origin + solution[self.pattern.size :]
        mode = Mode(roots, sp, ridge, effects, coef, 0.0, products, random_factor, factor)
        mode.deviance = float(self.initial_deviance + ridge @ self._origin**2 - score @ solution - mode.penalty)
        return mode

    def _evaluate(self, point: Array, profiles_scale: bool) -> LikelihoodEvaluation | None:
        try:
            mode = self._find_mode(point)
            inverse = self.invert(mode)
        except NotPositiveDefiniteError:
            return None
        layout, penalised_deviance = self.layout, mode.deviance + mode.penalty
        if not penalised_deviance > MIN_RESIDUAL_RATIO * self.initial_deviance:
            return None
        if profiles_scale:
            point = point * (penalised_deviance / self.df / layout.get_scale(point))
        scale = layout.get_scale(point)
        value = penalised_deviance / scale + self.df * np.log(2 * np.pi * scale) + inverse.log_determinant
        traces, forces, information = self.differentiate(mode, inverse)
        gradient = np.append(
            traces - forces @ np.append(mode.effects, mode.coef) / scale, self.df - penalised_deviance / scale
        )
        information = self.embed_information(traces, information)
        evaluation = self.build_evaluation(
            point, value - self._log_weight_sum, gradient, information, mode, inverse, forces
        )
        evaluation.noise += CANCELLATION_NOISE * np.sqrt(self.df) * self.initial_deviance / scale
        return evaluation
