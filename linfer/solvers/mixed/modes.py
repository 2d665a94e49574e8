"""The conditional modes of the random effects of a generalised linear mixed model, by IRLS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from ...linalg.gram import QuadraticApproximation
from ...linalg.grouped.factorization import LevelFactorization
from ...linalg.grouped.pattern import Blocks
from ...objective.losses import HessianType, Likelihood
from ...runtime import Array
from ..irls import NEGLIGIBLE_CHI_SQUARE, Control, Solution, solve_irls, stop_at_boundary
from ..marginal.parameters import CovarianceRoots
from ..steps.newton import Step, StepSolver
from .design import RandomChunk, RandomDesign

DEVIANCE_NOISE = 1e-13  # rounding error of one row's deviance


@dataclass(eq=False)
class EffectGram:
    """``L' Z'WZ L + I``, with the methods of a `BlockGram` that IRLS calls. ``unscaled`` is ``Z'WZ``."""

    design: RandomDesign
    blocks: Blocks
    unscaled: Blocks

    @cached_property
    def factorization(self) -> LevelFactorization:
        return self.design.factorize(self.blocks)

    def diagonal(self) -> Array:
        return self.design.pattern.get_diagonal(self.blocks)

    def add_diagonal(self, diagonal: Array) -> EffectGram:
        return replace(self, blocks=self.design.pattern.add_diagonal([block.copy() for block in self.blocks], diagonal))

    def matvec(self, v: Array) -> Array:
        return self.design.pattern.build_sparse_matrix(self.design.pattern.flatten(self.blocks)) @ v


class EffectStepSolver(StepSolver):
    """Newton's step through the factorisation of an `EffectGram`."""

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        assert isinstance(approximation.gram, EffectGram)
        change = approximation.gram.factorization.solve(approximation.score)
        return Step(change, float(change @ approximation.score))


@dataclass(eq=False)
class EffectObjective:
    """The `Objective` ``deviance + u'u`` of the spherical effects ``u``, at fixed coefficients ``coef``."""

    design: RandomDesign
    loss: Likelihood
    roots: CovarianceRoots
    coef: Array

    is_quadratic = reuse_hessian = False
    max_relative_decrease = np.inf

    @property
    def has_bounded_domain(self) -> bool:
        return not self.loss.has_unbounded_domain

    def get_max_factor_step(self, change: Array) -> float:
        return 0.0

    def get_decrement_noise_floor(self, approximation: QuadraticApproximation) -> float:
        return 0.0 if self.loss.family.has_scale else NEGLIGIBLE_CHI_SQUARE

    def get_deviance_noise_floor(self, approximation: QuadraticApproximation) -> float:
        return DEVIANCE_NOISE * self.design.rows.weight_sum

    def build_predictor(self, effects: Array) -> Callable[[RandomChunk], Array]:
        """Return the function that gives a chunk's linear predictor at the spherical ``effects`` (m,)."""
        pattern, coef = self.design.pattern, self.coef
        parts = pattern.split(pattern.multiply_effects(self.roots.root, effects))
        return lambda random_chunk: random_chunk.chunk.compute_eta(coef) + random_chunk.matvec(parts)

    def evaluate(self, coef: Array, hessian: Any) -> QuadraticApproximation:
        """Return the approximation at the effects ``coef``, with a Hessian of the type ``hessian``."""
        pattern, loss, compute_eta = self.design.pattern, self.loss, self.build_predictor(coef)

        def sum_chunk(random_chunk: RandomChunk) -> list[Any]:
            chunk = random_chunk.chunk
            value, score, weight, boundary_distance = loss.compute_derivatives(
                chunk, compute_eta(random_chunk), hessian
            )
            assert weight is not None
            return [
                chunk.weighted_sum(value) if boundary_distance > 0 else np.inf,
                random_chunk.rmatvec(chunk.apply_weights(score)),
                random_chunk.sum_random_products(chunk.apply_weights(weight)),
            ]

        deviance, scores, products = self.design.map_reduce(sum_chunk)
        score = pattern.multiply_effects(self.roots.transposed, pattern.join(scores)) - coef
        blocks = pattern.add_diagonal(pattern.transform(self.roots.transposed, products), 1.0)
        value = float(deviance + coef @ coef) if np.isfinite(deviance + score.sum()) else np.inf
        return QuadraticApproximation(coef, value, score, cast(Any, EffectGram(self.design, blocks, products)))

    def find_mode(self, start: Array, control: Control) -> Solution | None:
        """Return the solution from ``start`` or, if that is outside the domain, from zero. None means failure."""
        for effects in (start, np.zeros(len(start))):
            approximation = self.evaluate(effects, HessianType.OBSERVED)
            if np.isfinite(approximation.deviance):
                solution = solve_irls(self, EffectStepSolver(), approximation, control, stop_at_boundary)
                if solution.converged:
                    return solution
        return None
