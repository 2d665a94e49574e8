"""Newton steps under linear constraints on the coefficients."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ...runtime import Array
from .newton import Step, StepSolver

TINY = 1e-300  # keeps divisors positive
BINDING_TOLERANCE = 1e-7  # slack of a binding constraint, relative to the magnitude of its terms
BINDING_STD_TOLERANCE = 1e-9  # additional slack, relative to the constraint's unscaled standard error
RANK_TOLERANCE = 1e-9  # smaller singular values of the unit constraint normals are treated as zero
NNLS_ITERATIONS_PER_CONSTRAINT = 100  # iteration limit of the projection on the constraints


@dataclass(eq=False, kw_only=True)
class InequalityConstrainedNewton(StepSolver):
    """Steps that keep ``constraints @ coef >= 0``. The selection of smoothing parameters ignores the constraints."""

    constraints: Array

    accepts_any_start = False

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        """Return the step to the penalised minimum, projected on the constraints by non-negative least squares."""
        unconstrained_step = super().compute_step(approximation)
        if (self.constraints @ (approximation.coef + unconstrained_step.change)).min() >= 0:
            return unconstrained_step
        from scipy.optimize import nnls

        information = self.compute_information(approximation.gram)
        factor = information.inverse.left_factor
        normals = self.constraints @ factor
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + TINY
        normal_basis, normals = np.linalg.qr(normals.T)
        point = (approximation.score + approximation.gram.matvec(approximation.coef)) @ factor @ normal_basis
        multipliers, _ = nnls(normals, -point, maxiter=NNLS_ITERATIONS_PER_CONSTRAINT * normals.shape[1])
        change = unconstrained_step.change + factor @ (normal_basis @ (normals @ multipliers))
        return Step(change, float(change @ information.matvec(change)))

    def is_step_exact(self, approximation: QuadraticApproximation, step: Step) -> bool:
        return False

    def compute_covariance(self, gram: BlockGram, coef: Array) -> tuple[Covariance, Array]:
        """Return the unscaled covariance and the degrees of freedom that each coefficient loses.

        Binding constraints reduce the degrees of freedom. The covariance ignores them, which is conservative.
        """
        cov_unscaled, shrinkage = super().compute_covariance(gram, coef)
        normals = self.constraints @ cov_unscaled.left_factor
        norms = np.linalg.norm(normals, axis=1)
        tolerance = BINDING_TOLERANCE * np.abs(self.constraints) @ np.abs(coef) + BINDING_STD_TOLERANCE * norms
        is_binding = self.constraints @ coef <= tolerance
        _, singular_values, right_vectors = np.linalg.svd(
            normals[is_binding] / norms[is_binding, None], full_matrices=False
        )
        constrained_factor = cov_unscaled.left_factor @ right_vectors[singular_values > RANK_TOLERANCE].T
        return cov_unscaled, shrinkage + np.einsum("ij,ij->i", constrained_factor, gram.matvec(constrained_factor))


@dataclass(eq=False, kw_only=True)
class EqualityConstrainedNewton(StepSolver):
    """Steps that leave ``contrasts @ coef`` unchanged, for ``contrasts`` of shape (m, p)."""

    contrasts: Array

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        information = self.compute_information(approximation.gram)
        free_change = information.solve(self.penalty.compute_score(approximation))
        normals = information.solve(self.contrasts.T)
        change = free_change - normals @ np.linalg.solve(self.contrasts @ normals, self.contrasts @ free_change)
        return Step(change, float(change @ information.matvec(change)))


@dataclass(eq=False, kw_only=True)
class AugmentedNewton(StepSolver):
    """Steps with ``extra_information`` (p, p) added to the Hessian, which suppresses movement in its range."""

    extra_information: Array

    def update(self, approximation: QuadraticApproximation, optimise: bool = True) -> Self:
        if self.smoothing is None:
            return self
        gram = BlockGram(approximation.gram.to_array() + self.extra_information)
        return super().update(replace(approximation, gram=gram), optimise)

    def compute_information(self, gram: BlockGram) -> BlockGram:
        return BlockGram(super().compute_information(gram).to_array() + self.extra_information)
