"""The marginal likelihood of a generalised linear mixed model, by Laplace's approximation or adaptive quadrature.

The coefficients are parameters of the criterion, and only the effects are at their mode. ``log|H|`` depends on both
through the weights, and the implicit function theorem carries its derivative through the mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...data.rows import Chunk
from ...errors import LinferError
from ...linalg.factorization import NotPositiveDefiniteError
from ...objective.losses import HessianType, Likelihood
from ...runtime import Array
from ..irls import Control, Solution
from ..marginal.optimiser import search_line
from ..marginal.parameters import CovarianceRoots
from ..marginal.row_terms import compute_row_terms
from ..smoothing import Smoothing
from .design import RandomChunk, RandomDesign
from .likelihood import IntegratedInverse, LikelihoodEvaluation, MixedLikelihood, Mode
from .modes import EffectGram, EffectObjective
from .quadrature import compute_quadrature_correction

MODE_CONTROL = Control(maxiter=100, tol=1e-7)  # the criterion is corrected for the remaining step, to first order
MAX_LINK_VARIANCE = 2500.0  # a standard deviation of 50 puts nearly every mean within rounding error of its bound
MAX_COEF_ITERATIONS, COEF_TOLERANCE = 20, 1e-7  # of the coefficients at given variances


class RowSums(NamedTuple):
    """Sums over the rows at the mode.

    Attributes
    ----------
    value, auxiliary_gradient, auxiliary_information
        See `sum_conditional_likelihood`.
    coef_score
        ``X' score``, (p,).
    coef_slopes, effect_slopes
        The partial derivatives of ``log|H|`` in the coefficients (p,) and in ``b``.
    shape_slope, shape_scores
        The partial derivatives in the shape of ``log|H|`` and of ``Z' score``.
    """

    value: float
    auxiliary_gradient: Array
    auxiliary_information: Array
    coef_score: Array
    coef_slopes: Array
    effect_slopes: list[Array]
    shape_slope: float
    shape_scores: list[Array]


class LaplaceLikelihood(MixedLikelihood):
    """Maximum likelihood for ``loss``, which holds an initial shape. ``node_count=1`` is Laplace's approximation."""

    def __init__(self, design: RandomDesign, smoothing: Smoothing | None, loss: Any, coef: Array) -> None:
        hessian_type = HessianType.EXPECTED if isinstance(loss, Likelihood) else HessianType.CLIPPED_OBSERVED

        def sum_chunk(random_chunk: RandomChunk) -> list[Any]:
            chunk = random_chunk.chunk
            weights = _compute_weights(loss, chunk, chunk.compute_eta(coef), hessian_type)
            return [random_chunk.sum_random_products(weights), random_chunk.sum_fixed_products(weights)]

        products = design.assemble_cross_products(*design.map_reduce(sum_chunk))
        super().__init__(design, smoothing, loss, False, products)
        self.node_count = 1

    def _predict_effects(self, point: Array, roots: CovarianceRoots, previous: LikelihoodEvaluation | None) -> Array:
        """Return the mode at ``point``, extrapolated linearly from ``previous``."""
        if previous is None:
            return np.zeros(self.pattern.size)
        mode, change = previous.mode, previous.jacobian @ (point - previous.point)
        force = change[self.layout.variances] @ previous.forces[:, : self.pattern.size]
        effects = mode.effects + mode.random_factor.solve(force) - mode.factor.regression @ change[self.layout.coef]
        transforms = [inverse @ root for inverse, root in zip(roots.inverse, mode.roots.root, strict=True)]
        return self.pattern.multiply_effects(transforms, effects)

    def evaluate(self, point: Array, previous: LikelihoodEvaluation | None = None) -> LikelihoodEvaluation | None:
        roots, sp, ridge = self.unpack_variances(point)
        objective = EffectObjective(self.design, self.build_loss(point), roots, point[self.layout.coef])
        try:
            solution = objective.find_mode(self._predict_effects(point, roots, previous), MODE_CONTROL)
            if solution is None:
                return None
            mode = self._build_mode(objective, solution, sp, ridge)
            evaluation = self._evaluate_at_mode(point, objective, mode, solution.coef - solution.approximation.coef)
        except NotPositiveDefiniteError:
            return None
        return evaluation if np.isfinite(evaluation.value + evaluation.gradient.sum()) else None

    def evaluate_profile(
        self, point: Array, previous: LikelihoodEvaluation | None = None
    ) -> LikelihoodEvaluation | None:
        """With smooths, evaluate at the optimal coefficients, whose gradient is then reported as exactly zero.

        A smooth's penalty can change by many orders in one step, so no quadratic model holds jointly in both.
        """
        if not self.is_free_sp.any():
            return self.evaluate(point, previous)
        coef, point = self.layout.coef, point.copy()
        if previous is not None:
            information, ridge = previous.mode.factor.schur_complement, self.unpack_variances(point)[2]
            new_information = information - np.diag(previous.mode.ridge) + np.diag(ridge)
            point[coef] = np.linalg.solve(new_information, information @ previous.point[coef])
        evaluation = self.evaluate(point, previous)
        for iteration in range(MAX_COEF_ITERATIONS):
            if evaluation is None:
                return None
            step, scale = np.zeros(len(point)), self.layout.get_scale(point)
            step[coef] = -evaluation.mode.factor.schur.solve(evaluation.gradient[coef]) * scale / 2
            decrease = float(-step @ evaluation.gradient / 2)
            if iteration and decrease < COEF_TOLERANCE + evaluation.noise:
                evaluation.gradient[coef], evaluation.noise = 0.0, evaluation.noise + decrease
                return evaluation
            trial = search_line(self.evaluate, evaluation, evaluation.point + step)
            evaluation = trial or (evaluation if decrease < COEF_TOLERANCE else None)
        return None

    def improve(self, point: Array, previous: LikelihoodEvaluation | None = None) -> LikelihoodEvaluation | None:
        if previous is not None:
            self._check_variances_finite(previous.point)
        return self.evaluate_profile(point, previous)

    def _check_variances_finite(self, point: Array) -> None:
        """Raise if the search has taken a variance beyond any plausible size."""
        if not (self.loss.family.discrete and np.isinf(list(self.loss.attainable_bounds.values())).any()):
            return
        for block in self.layout.blocks:
            if np.abs(point[block.parameters]).max() > MAX_LINK_VARIANCE:
                raise LinferError(
                    f"Separation: {block.term} can fit nearly every row perfectly, so its variance has no finite "
                    "estimate. Remove the term or its slopes."
                )

    def _build_mode(self, objective: EffectObjective, solution: Solution, sp: Array, ridge: Array) -> Mode:
        """Add the fixed design to the factorisation of the last IRLS iteration, at the same weights."""
        gram, loss = solution.approximation.gram, objective.loss
        compute_eta = objective.build_predictor(solution.approximation.coef)
        assert isinstance(gram, EffectGram)

        def sum_chunk(random_chunk: RandomChunk) -> list[Any]:
            weights = _compute_weights(loss, random_chunk.chunk, compute_eta(random_chunk), HessianType.OBSERVED)
            return random_chunk.sum_fixed_products(weights)

        products = self.design.assemble_cross_products(gram.unscaled, self.design.map_reduce(sum_chunk))
        factor = self.add_fixed_border(gram.factorization, objective.roots, ridge, products)
        effects = solution.coef
        deviance = solution.deviance - effects @ effects
        return Mode(objective.roots, sp, ridge, effects, objective.coef, deviance, products, gram.factorization, factor)

    def _sum_rows(
        self,
        objective: EffectObjective,
        mode: Mode,
        inverse: IntegratedInverse,
        scale: float,
        shifted_losses: Sequence[tuple[float, Likelihood]],
    ) -> RowSums:
        pattern, loss, compute_eta = self.pattern, objective.loss, objective.build_predictor(mode.effects)
        covariance_blocks, coef_root = pattern.transform(mode.roots.root, inverse.random_blocks), inverse.coef_root
        effect_root = pattern.split(pattern.multiply_effects(mode.roots.root, inverse.effect_root))

        def sum_chunk(random_chunk: RandomChunk) -> list[Any]:
            chunk, eta = random_chunk.chunk, compute_eta(random_chunk)
            variances = random_chunk.compute_variances(covariance_blocks)
            if len(coef_root):
                variances = variances + random_chunk.sum_squares(
                    chunk.X.matvec(coef_root.T) + random_chunk.matvec(effect_root)
                )
            terms = compute_row_terms(loss, shifted_losses, scale, chunk, eta, variances)
            return [
                *terms.likelihood,
                chunk.X.rmatvec(terms.scores),
                chunk.X.rmatvec(terms.eta_slopes),
                random_chunk.rmatvec(terms.eta_slopes),
                terms.shape_slope,
                [] if terms.shape_scores is None else random_chunk.rmatvec(terms.shape_scores),
            ]

        return RowSums(*self.design.map_reduce(sum_chunk, 3 * len(coef_root)))

    def _evaluate_at_mode(
        self, point: Array, objective: EffectObjective, mode: Mode, last_step: Array
    ) -> LikelihoodEvaluation:
        """Return the criterion and its gradient. The weights in ``mode`` are those before ``last_step`` (m,)."""
        layout, pattern, scale = self.layout, self.pattern, self.layout.get_scale(point)
        shifted_losses = self.list_shifted_losses(point)
        inverse = weighted_inverse = self.invert(mode)
        traces, forces, variance_information = self.differentiate(mode, inverse)
        value, gradient, mode_gradient = 0.0, np.zeros(layout.size), np.zeros(pattern.size)
        if self.node_count > 1:
            variances = inverse.random_blocks[0][0, 0]
            correction = compute_quadrature_correction(
                objective, mode.effects, variances, scale, self.node_count, shifted_losses
            )
            value, mode_gradient = correction.value, correction.mode_gradient
            # The correction depends on each level's log curvature, which reweights that level's term of log|H|.
            level_traces = (1 - variances) * mode.roots.inverse[0][0, 0] ** 2
            gradient[0] = correction.variance_gradient + correction.log_curvature_gradient @ level_traces
            gradient[layout.shape], gradient[layout.scale] = correction.shape_gradient, correction.log_scale_gradient
            gradient[layout.coef] = correction.coef_gradient
            reweighted = inverse.random_blocks[0] * (1 + correction.log_curvature_gradient)
            weighted_inverse = replace(inverse, random_blocks=[reweighted])

        sums = self._sum_rows(objective, mode, weighted_inverse, scale, shifted_losses)
        effect_slopes = pattern.multiply_effects(mode.roots.transposed, pattern.join(sums.effect_slopes))
        value += sums.value + mode.penalty / scale + inverse.log_determinant + effect_slopes @ last_step
        mode_gradient = mode_gradient + effect_slopes
        adjoint = mode.random_factor.solve(mode_gradient)

        auxiliary = slice(layout.shape.start, layout.scale.stop)
        gradient[layout.variances] += traces - forces @ np.append(mode.effects, mode.coef) / scale
        gradient[layout.variances] += forces[:, : pattern.size] @ adjoint
        gradient[auxiliary] += sums.auxiliary_gradient
        gradient[layout.scale] -= mode.penalty / scale
        gradient[layout.coef] += 2 * (mode.ridge * mode.coef - sums.coef_score) / scale
        gradient[layout.coef] += sums.coef_slopes - mode_gradient @ mode.factor.regression
        information = self.embed_information(traces, variance_information)
        information[auxiliary, auxiliary] = sums.auxiliary_information
        information[layout.coef, layout.coef] = 2 * mode.factor.schur_complement / scale
        if self.shape is not None:
            shape_force = pattern.multiply_effects(mode.roots.transposed, pattern.join(sums.shape_scores))
            gradient[layout.shape] += sums.shape_slope + shape_force @ adjoint
        return self.build_evaluation(point, value, gradient, information, mode, inverse, forces)


def _compute_weights(loss: Likelihood, chunk: Chunk, eta: Array, hessian_type: HessianType) -> Array:
    weight = loss.compute_derivatives(chunk, eta, hessian_type).weight
    assert weight is not None
    return chunk.apply_weights(weight)
