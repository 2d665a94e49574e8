"""Steps under a regulariser: coordinate descent, with closed forms for ridge and principal components."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...linalg.factorization import NotPositiveDefiniteError
from ...linalg.gram import BlockGram, QuadraticApproximation
from ...objective.penalties import Penalty
from ...objective.regularisers import L0, PrincipalComponents, Regulariser
from ...runtime import Array
from ..standardising import Standardization
from .newton import Step, StepSolver

RANK_TOLERANCE = 1e-13  # eigenvalues below this fraction of the largest are rounding error
TINY = 1e-300  # keeps divisors and tolerances positive
MIN_RELATIVE_GAIN = 1e-9  # a discrete move with a smaller relative gain could cycle on rounding error
COLLINEARITY_TOLERANCE = 1e-9  # minimum ratio of residual to total sum of squares for a column to be added
NEWTON_JITTER = 1e-12  # relative ridge that keeps the system positive definite on a collinear support
MAX_NEWTON_STEPS = 3  # per call of `_take_active_set_steps`
MAX_LLA_ITERATIONS = 5000  # local linear approximations of a concave penalty
MAX_DESCENT_RESTARTS = 1000  # calls of `run_coordinate_descent` per lasso problem
MIN_SWEEPS = 20  # coordinate descent sweeps between Newton steps, for an empty support
GROUPED_SWEEPS = 200  # sweeps per call with groups or several responses, which take no Newton steps
THRESHOLD_ITERATIONS = 30  # fixed-point iterations for the minimum in a single coordinate


class ProfiledQuadratic:
    """The Gram matrix of the penalised columns in standardised coordinates, with the free columns profiled out.

    ``free`` indexes the columns that the regulariser does not act on; ``ridge`` is added to their diagonal.

    Attributes
    ----------
    gram
        Schur complement of the free block.
    free_inverse
        Pseudo-inverse of the free block.
    curvature_bounds
        Largest eigenvalue of each group's diagonal block of ``gram``, or 0 where it is negligible.
    """

    def __init__(self, gram: BlockGram, standardization: Standardization, free: Array, ridge: Array) -> None:
        self.source_gram, self.standardization, matrix = gram, standardization, gram.to_array()
        free_block = matrix[np.ix_(free, free)] + np.diag(ridge[free])
        cross_block = matrix[free][:, standardization.columns]
        norms = np.sqrt(np.where(free_block.diagonal() > 0, free_block.diagonal(), 1))
        outer_norms = np.outer(norms, norms)
        self.free_inverse = np.linalg.pinv(free_block / outer_norms, RANK_TOLERANCE, hermitian=True) / outer_norms
        self.free_regression = self.free_inverse @ cross_block  # regression of the penalised columns on the free ones
        is_contiguous = len(standardization.columns) and (np.diff(standardization.columns) == 1).all()
        penalised_index = (
            (slice(standardization.columns[0], standardization.columns[-1] + 1),) * 2
            if is_contiguous
            else np.ix_(standardization.columns, standardization.columns)
        )
        schur_complement = np.dot(-cross_block.T, self.free_regression)
        schur_complement += matrix[penalised_index]
        self.gram = standardization.transform_gram(schur_complement)
        self.curvature_bounds = self.gram.diagonal()[standardization.starts[:-1]].copy()
        for group in standardization.blocks:
            group_slice = slice(standardization.starts[group], standardization.starts[group + 1])
            self.curvature_bounds[group] = np.linalg.eigvalsh(self.gram[group_slice, group_slice])[-1]
        self.curvature_bounds[self.curvature_bounds < RANK_TOLERANCE * self.curvature_bounds.max(initial=0)] = 0

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """Nonzero eigenvalues and eigenvectors of ``gram`` relative to the penalty weights, for a whole ridge path."""
        inverse_root_weights = self.standardization.weights**-0.5
        eigenvalues, eigenvectors = np.linalg.eigh(self.gram * np.outer(inverse_root_weights, inverse_root_weights))
        is_nonzero = eigenvalues > RANK_TOLERANCE * eigenvalues.max(initial=0)
        return eigenvalues[is_nonzero], eigenvectors[:, is_nonzero] * inverse_root_weights[:, None]


@dataclass(frozen=True, eq=False, kw_only=True)
class RegularisedPenalty(Penalty):
    """The penalty ``2 weight_sum P(alpha)`` on the standardised columns, plus the smooths' ``ridge`` on the others."""

    ridge: Array
    regulariser: Regulariser
    standardization: Standardization
    weight_sum: float
    alpha: float = 0.0

    def evaluate(self, coef: Array) -> float:
        standardization, smooth_penalty = self.standardization, super().evaluate(coef)
        if not coef[standardization.columns].any():
            return smooth_penalty
        group_norms = standardization.compute_group_norms(standardization.to_standardised(coef))
        values = self.regulariser.value(group_norms, self.alpha * standardization.weights)
        return smooth_penalty + 2 * self.weight_sum * float(values.sum())


@dataclass(eq=False, kw_only=True)
class CoordinateDescent(StepSolver):
    """Minimises a quadratic approximation plus a `RegularisedPenalty`.

    Attributes
    ----------
    free
        Indices of the columns that the regulariser does not act on.
    is_quadratic
        Whether the loss is quadratic.
    precision
        Descent stops when no update lowers the deviance by more than ``precision * deviance``.
    warm_start
        Initial standardised coefficients. They and the profiled Gram matrix are reused along a path.
    has_converged
        Whether the last descent converged.
    """

    penalty: RegularisedPenalty
    free: Array
    is_quadratic: bool
    precision: float = 0.0
    warm_start: Array | None = None
    has_converged: bool = True
    _profiled: ProfiledQuadratic | None = None

    def with_alpha(self, alpha: float, precision: float) -> CoordinateDescent:
        return replace(self, penalty=replace(self.penalty, alpha=alpha), precision=precision)

    def profile_free_coefficients(self, gram: BlockGram) -> ProfiledQuadratic:
        """Return the `ProfiledQuadratic` of ``gram``, cached for the most recent ``gram``."""
        if self._profiled is None or self._profiled.source_gram is not gram:
            self._profiled = ProfiledQuadratic(gram, self.penalty.standardization, self.free, self.penalty.ridge)
        return self._profiled

    def is_step_exact(self, approximation: QuadraticApproximation, step: Step) -> bool:
        return True

    def _profile_approximation(
        self, approximation: QuadraticApproximation
    ) -> tuple[ProfiledQuadratic, Array, Array, Array]:
        """Return the profiled problem, the standardised coefficients, their profiled score and the free score."""
        profiled = self.profile_free_coefficients(approximation.gram)
        free_score = self.penalty.compute_score(approximation)[self.free]
        score = self.penalty.standardization.transform_gradient(
            approximation.score[self.penalty.standardization.columns] - profiled.free_regression.T @ free_score
        )
        return profiled, self.penalty.standardization.to_standardised(approximation.coef), score, free_score

    def _build_step(
        self, approximation: QuadraticApproximation, coordinates: Array, profiled: ProfiledQuadratic, free_score: Array
    ) -> Step:
        """Return the step to the standardised ``coordinates``, with the free coefficients at their optimum."""
        change, columns = np.zeros_like(approximation.coef), self.penalty.standardization.columns
        change[columns] = self.penalty.standardization.to_coefficients(coordinates) - approximation.coef[columns]
        change[self.free] = profiled.free_inverse @ free_score - profiled.free_regression @ change[columns]
        deviance_decrease = np.vdot(change, 2 * approximation.score - approximation.gram.matvec(change))
        return Step(
            change,
            float(
                deviance_decrease
                + self.penalty.evaluate(approximation.coef)
                - self.penalty.evaluate(approximation.coef + change)
            ),
        )

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        """Return the step to the penalised minimum; ridge and principal components have closed forms."""
        profiled, current, score, free_score = self._profile_approximation(approximation)
        if isinstance(self.penalty.regulariser, PrincipalComponents):
            k, solution = int(self.penalty.alpha), np.zeros_like(current)
            solution[:k] = BlockGram(profiled.gram[:k, :k]).inverse.matvec((score + profiled.gram @ current)[:k])
        elif self.penalty.regulariser.l1_ratio == 0:
            eigenvalues, eigenvectors = profiled.spectrum
            solution = eigenvectors @ (
                eigenvectors.T
                @ (score + profiled.gram @ current)
                / (eigenvalues + self.penalty.weight_sum * self.penalty.alpha)
            )
        else:
            solution = current.copy() if self.warm_start is None or not self.is_quadratic else self.warm_start.copy()
            self._run_coordinate_descent(
                profiled, solution, score - profiled.gram @ (solution - current), abs(approximation.deviance)
            )
        self.warm_start = solution
        return self._build_step(approximation, solution, profiled, free_score)

    def _run_coordinate_descent(
        self, profiled: ProfiledQuadratic, solution: Array, score: Array, deviance: float
    ) -> None:
        """Update ``solution`` in place by coordinate descent; ``score`` is the profiled score at its initial value.

        A concave penalty is minimised as a sequence of lasso problems, each with its local linear approximation.
        """
        from ...linalg.coordinate_descent import run_coordinate_descent

        standardization, strengths = (
            self.penalty.standardization,
            self.penalty.alpha * self.penalty.standardization.weights,
        )
        coef, score = (np.ascontiguousarray(np.atleast_2d(values.T)) for values in (solution, score))
        l2, tolerance = (
            self.penalty.weight_sum * strengths * (1 - self.penalty.regulariser.l1_ratio),
            self.precision * deviance + TINY,
        )
        is_ungrouped = not standardization.blocks and len(coef) == 1
        for _ in range(MAX_LLA_ITERATIONS if self.is_quadratic and not self.penalty.regulariser.convex else 1):
            previous_coef = coef.copy()
            l1 = self.penalty.weight_sum * self.penalty.regulariser.slope(
                standardization.compute_group_norms(coef.T), strengths
            )
            for _ in range(MAX_DESCENT_RESTARTS):
                max_sweeps = MIN_SWEEPS + np.count_nonzero(coef) // 4 if is_ungrouped else GROUPED_SWEEPS
                self.has_converged = run_coordinate_descent(
                    profiled.gram,
                    score,
                    coef,
                    standardization.starts,
                    profiled.curvature_bounds,
                    l1,
                    l2,
                    tolerance,
                    max_sweeps,
                )
                if self.has_converged:
                    break
                if is_ungrouped:
                    _take_active_set_steps(profiled.gram, score[0], coef[0], l1, l2)
            if self.penalty.weight_sum * ((coef - previous_coef) ** 2).max(initial=0) <= tolerance:
                break
        solution[:] = coef.T.reshape(solution.shape)

    def find_discrete_move(self, approximation: QuadraticApproximation, coef: Array) -> Array | None:
        """Return coefficients whose support is better than that of ``coef`` under ``approximation``, or None."""
        profiled, start, score, free_score = self._profile_approximation(approximation)
        current = self.penalty.standardization.to_standardised(coef)
        score = score - profiled.gram @ (current - start)
        strengths = self.penalty.weight_sum * self.penalty.alpha * self.penalty.standardization.weights
        find_move = (
            _find_best_subset_move if isinstance(self.penalty.regulariser, L0) else self._find_best_coordinate_move
        )
        self.warm_start = find_move(profiled.gram, score, current, strengths)
        return (
            None
            if self.warm_start is None
            else approximation.coef + self._build_step(approximation, self.warm_start, profiled, free_score).change
        )

    def _find_best_coordinate_move(self, gram: Array, score: Array, current: Array, strengths: Array) -> Array | None:
        """Return ``current`` with the best single coordinate added to or removed from the support, or None."""
        curvature, regulariser = np.maximum(gram.diagonal(), TINY), self.penalty.regulariser
        unpenalised_minimum = current + score / curvature
        magnitude = np.abs(unpenalised_minimum)
        for _ in range(THRESHOLD_ITERATIONS):
            magnitude = np.maximum(np.abs(unpenalised_minimum) - regulariser.slope(magnitude, strengths) / curvature, 0)
        candidate = np.where(current == 0, np.copysign(magnitude, unpenalised_minimum), 0)
        current_objective, candidate_objective = (
            curvature / 2 * (b - unpenalised_minimum) ** 2 + regulariser.value(np.abs(b), strengths)
            for b in (current, candidate)
        )
        j = int(np.nanargmax(current_objective - candidate_objective))
        is_improvement = current_objective[j] - candidate_objective[j] > MIN_RELATIVE_GAIN * current_objective[j]
        return np.where(np.arange(len(current)) == j, candidate, current) if is_improvement else None


def _take_active_set_steps(gram: Array, score: Array, coef: Array, l1: Array, l2: Array) -> None:
    """Take Newton steps on the support of ``coef`` with its signs fixed, where coordinate descent is slow.

    Each step stops at the first sign change and zeroes that coefficient. Updates ``coef`` and ``score`` in place.
    """
    active = np.flatnonzero(coef)
    for _ in range(MAX_NEWTON_STEPS):
        gram_rows, active_coef = gram[active], coef[active]
        try:
            system = BlockGram(gram_rows[:, active]).add_diagonal(l2[active] + NEWTON_JITTER * gram.diagonal()[active])
            change = system.solve(score[active] - l1[active] * np.sign(active_coef) - l2[active] * active_coef)
        except NotPositiveDefiniteError:
            return
        zero_crossings = np.where((active_coef * change < 0) & (l1[active] > 0), -active_coef / change, np.inf)
        step_length = min(1.0, zero_crossings.min(initial=np.inf))
        coef[active] = np.where(zero_crossings <= step_length, 0, active_coef + step_length * change)
        score -= (coef[active] - active_coef) @ gram_rows
        active = active[zero_crossings > step_length]
        if step_length == 1:
            return


def _find_best_subset_move(gram: Array, score: Array, current: Array, strengths: Array) -> Array | None:
    """Return the coefficients after the best addition, removal or swap, refitted on the new support, or None."""
    active = np.flatnonzero(current)
    inverse = np.linalg.pinv(gram[np.ix_(active, active)], RANK_TOLERANCE, hermitian=True)
    slopes = inverse @ gram[active]
    inverse_diagonal = np.maximum(inverse.diagonal(), TINY)[:, None]
    active_coef = current[active, None]
    residual_norm_squared = gram.diagonal() - np.einsum("ij,ij->j", slopes, gram[active])
    # Row 0 removes nothing, and row i + 1 removes the i-th active column. The last column adds nothing.
    candidate_scores = np.vstack([score, score + slopes * active_coef / inverse_diagonal])
    candidate_norms_squared = np.vstack([residual_norm_squared, residual_norm_squared + slopes**2 / inverse_diagonal])
    can_add = (candidate_norms_squared > COLLINEARITY_TOLERANCE * gram.diagonal()) & (current == 0)
    addition_gains = np.where(can_add, candidate_scores**2 / (2 * candidate_norms_squared) - strengths, -np.inf)
    removal_gains = np.append(0, strengths[active] - (active_coef**2 / (2 * inverse_diagonal))[:, 0])
    gains = np.pad(addition_gains, ((0, 0), (0, 1))) + removal_gains[:, None]
    removal_index, addition_index = np.unravel_index(gains.argmax(), gains.shape)
    if not gains[removal_index, addition_index] > MIN_RELATIVE_GAIN * strengths.max():
        return None
    support = [j for i, j in enumerate(active) if i != removal_index - 1] + [addition_index] * bool(
        addition_index < len(current)
    )
    solution = np.zeros_like(current)
    solution[support] = np.linalg.lstsq(gram[np.ix_(support, support)], (score + gram @ current)[support])[0]
    return solution
