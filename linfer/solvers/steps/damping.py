"""Step solvers for nonlinear least squares with bounds: projected Gauss-Newton and Levenberg-Marquardt."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ...linalg.factorization import NotPositiveDefiniteError
from ...linalg.gram import BlockGram, QuadraticApproximation
from ...linalg.nonlinear_design import NonlinearDesign
from ...runtime import Array
from .newton import Step, StepSolver

MAX_VARIANCE_INFLATION = 1e12  # above this, the eigendecomposition replaces the direct inverse
NEGATIVE_EIGENVALUE_TOLERANCE = 1e-10  # a scaled Hessian with a more negative eigenvalue is indefinite
RANK_TOLERANCE = 1e-15  # smaller scaled eigenvalues and relative singular values are rounding error
ZERO_PARAMETER_MAGNITUDE = 1e-3  # magnitude assumed for a zero parameter, in residual norms per column norm
INITIAL_RELATIVE_RADIUS = 0.3  # the first step changes the parameters by at most 30%
MIN_PREDICTED_REDUCTION = 1e-12  # relative to the deviance; below this the gain ratio is rounding error
POOR_GAIN_RATIO = 0.25  # below this the radius is halved
GOOD_GAIN_RATIO = 0.75  # from this value the radius grows
RADIUS_GROWTH = 2.5  # factor applied after a good step
MIN_RELATIVE_DAMPING = 1e-16  # relative to the largest eigenvalue; keeps a singular system solvable
MAX_DAMPING_ITERATIONS = 20  # Newton iterations for the damping parameter
MAX_RADIUS_RATIO = 1.05  # a step may exceed the radius by 5%


def compute_scaled_spectrum(
    approximation: QuadraticApproximation, free_mask: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """Eigendecompose the Hessian block of ``free_mask``, with rows and columns divided by ``scale``.

    Return the ascending eigenvalues (k,), the eigenvectors in unscaled coordinates (k, k), and the score along each.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(
        approximation.gram.dense_block[np.ix_(free_mask, free_mask)] / np.outer(scale[free_mask], scale[free_mask])
    )
    eigenvectors = eigenvectors / scale[free_mask, None]
    return eigenvalues, eigenvectors, approximation.score[free_mask] @ eigenvectors


def compute_minimum_norm_step(approximation: QuadraticApproximation, free_mask: Array) -> Array:
    """Return the Gauss-Newton step (p,) in the parameters of ``free_mask``; it is zero in unidentified directions."""
    change, diagonal = np.zeros(len(free_mask)), approximation.gram.diagonal()
    with suppress(NotPositiveDefiniteError):
        if free_mask.all() and (approximation.gram.inverse.variances * diagonal).max() < MAX_VARIANCE_INFLATION:
            return approximation.gram.inverse.matvec(approximation.score)
    eigenvalues, eigenvectors, rotated_score = compute_scaled_spectrum(
        approximation, free_mask & (diagonal != 0), np.sqrt(np.abs(diagonal))
    )
    if eigenvalues.min(initial=0) < -NEGATIVE_EIGENVALUE_TOLERANCE:
        raise NotPositiveDefiniteError
    change[free_mask & (diagonal != 0)] = eigenvectors @ np.where(
        eigenvalues > RANK_TOLERANCE, rotated_score / eigenvalues, 0
    )
    return change


class ProjectedGaussNewton(StepSolver):
    """Gauss-Newton steps that respect the parameter bounds of a nonlinear design."""

    def __init__(self, design: NonlinearDesign) -> None:
        super().__init__()
        self.lower_bounds, self.upper_bounds = design.lower_bounds, design.upper_bounds

    def find_free_parameters(self, approximation: QuadraticApproximation) -> Array:
        """Return the mask of parameters that can move in the direction of their score without crossing a bound."""
        return np.where(
            approximation.score > 0, approximation.coef < self.upper_bounds, approximation.coef > self.lower_bounds
        )

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        self.free_mask = self.find_free_parameters(approximation)
        while True:  # the step in the other parameters can push a free one against its bound
            change = compute_minimum_norm_step(approximation, self.free_mask)
            is_blocked = (change != 0) & np.where(
                change > 0, approximation.coef >= self.upper_bounds, approximation.coef <= self.lower_bounds
            )
            if not is_blocked.any():
                return Step(change, float(change @ approximation.score))
            self.free_mask = self.free_mask & ~is_blocked


class LevenbergMarquardt(ProjectedGaussNewton):
    """Levenberg-Marquardt steps, within a trust region that grows while the linearisation predicts well.

    The step norm scales each parameter by the largest norm of its Jacobian column so far (Moré 1978) or, if
    ``is_relative``, by the reciprocal of its magnitude. Parameters in ``undamped_mask`` are excluded from the norm.
    """

    def __init__(self, design: NonlinearDesign, is_relative: bool = False, undamped_mask: Array | None = None) -> None:
        super().__init__(design)
        self.is_relative, self.undamped_mask = (
            is_relative,
            np.zeros(design.size, bool) if undamped_mask is None else undamped_mask,
        )
        self.scale, self.radius = np.zeros(design.size), np.nan
        self.last_trial: tuple[float, float, float] | None = None  # deviance, predicted reduction, radius

    def update(self, approximation: QuadraticApproximation, optimise: bool = True) -> LevenbergMarquardt:
        """Update the parameter scales, and the trust-region radius from the gain ratio of the last trial."""
        column_norms = np.sqrt(np.abs(approximation.gram.diagonal()))
        if self.is_relative:
            fallback_magnitudes = (
                ZERO_PARAMETER_MAGNITUDE
                * np.sqrt(approximation.deviance)
                / (column_norms + 1e-300)
                * (approximation.coef == 0)
            )
            self.scale = 1 / np.maximum(np.abs(approximation.coef), fallback_magnitudes)
        else:
            self.scale = np.maximum(self.scale, column_norms)
        if self.last_trial is None:
            self.radius = (
                INITIAL_RELATIVE_RADIUS
                if self.is_relative
                else float(np.linalg.norm(self.scale * approximation.coef)) or np.inf
            )
        else:
            previous_deviance, predicted_reduction, previous_radius = self.last_trial
            gain_ratio = (
                (previous_deviance - approximation.deviance) / predicted_reduction
                if predicted_reduction > MIN_PREDICTED_REDUCTION * previous_deviance
                else 1.0
            )
            self.radius = previous_radius * (
                0.5 if gain_ratio < POOR_GAIN_RATIO else 1.0 if gain_ratio < GOOD_GAIN_RATIO else RADIUS_GROWTH
            )
        return self

    def scale_step(self, approximation: QuadraticApproximation, step: Step, length: float) -> Array:
        """Return the step within ``length`` times the effective radius, clipped to the bounds, and record the trial."""
        scale = np.where(self.scale > 0, self.scale, 1.0) * np.where(self.undamped_mask, 0, 1)
        full_norm = float(np.linalg.norm(scale * step.change))
        radius, change = length * min(self.radius, full_norm), length * step.change
        if radius < full_norm:
            change = self._solve_trust_region(approximation, scale, radius)
        change = (approximation.coef + change).clip(self.lower_bounds, self.upper_bounds) - approximation.coef
        predicted_reduction = float(change @ (2 * approximation.score - approximation.gram.matvec(change)))
        is_full_step = length == 1 and radius == full_norm
        self.last_trial = (
            approximation.deviance,
            predicted_reduction,
            max(radius, self.radius * is_full_step / RADIUS_GROWTH),
        )
        return change

    def _solve_trust_region(self, approximation: QuadraticApproximation, scale: Array, radius: float) -> Array:
        """Return the damped step whose scaled norm is about ``radius``. Undamped parameters are profiled out."""
        damped_mask, profiled_mask = self.free_mask & ~self.undamped_mask, self.free_mask & self.undamped_mask
        gram, change = approximation.gram.dense_block, np.zeros(len(scale))
        regression = (
            np.linalg.lstsq(gram[np.ix_(profiled_mask, profiled_mask)], gram[profiled_mask], rcond=RANK_TOLERANCE)[0]
            if profiled_mask.any()
            else gram[:0]
        )
        profiled = QuadraticApproximation(
            approximation.coef,
            0.0,
            approximation.score - approximation.score[profiled_mask] @ regression,
            BlockGram(gram - gram[:, profiled_mask] @ regression),
        )
        eigenvalues, eigenvectors, rotated_score = compute_scaled_spectrum(profiled, damped_mask, scale)
        eigenvalues = np.maximum(eigenvalues, 0)
        damping = max(
            MIN_RELATIVE_DAMPING * eigenvalues.max(initial=0),
            (np.abs(rotated_score) / radius - eigenvalues).max(initial=0),
            1e-300,
        )
        # Newton's method on the reciprocal of the step norm, which is nearly linear.
        for _ in range(MAX_DAMPING_ITERATIONS):
            rotated_step = rotated_score / (eigenvalues + damping)
            step_norm = np.linalg.norm(rotated_step)
            if not step_norm > MAX_RADIUS_RATIO * radius:
                break
            damping += (step_norm / radius - 1) * step_norm**2 / (rotated_step**2 @ (1 / (eigenvalues + damping)))
        change[damped_mask] = eigenvectors @ rotated_step
        change[profiled_mask] = -regression @ change
        return change
