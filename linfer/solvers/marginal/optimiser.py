"""Minimisation of a marginal likelihood by sequential quadratic programming.

Far from the optimum the model Hessian is the expected information, for which one step is exact in a balanced design.
Near it, the average information (Gilmour, Thompson and Cullis 1995) is corrected by BFGS updates from recent steps.
These steps turn the axes of a nearly singular covariance matrix only slowly, so a long search continues in its factors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import lapack

from ...runtime import Array
from ..irls import SolverStatus
from .cones import minimise_quadratic
from .evaluation import Evaluation, EvaluationType, FactorChart

CONE_PHASE_ITERATIONS, FACTOR_PHASE_ITERATIONS = 12, 60  # alternate, until a phase on the cone converges
MAX_SHORT_STEP = 0.3  # relative change of each variance, below which a step informs the BFGS updates
SECANT_MEMORY = 20  # steps kept for those updates
EXPECTED_FRACTION = 0.02  # of the expected information, added so that the average information is not singular
MIN_EIGENVALUE = 1e-10  # of the model Hessian, scaled to a unit diagonal
MIN_CURVATURE_RATIO = 0.1  # observed over modelled curvature; Powell's damping keeps updates positive definite
MAX_BACKTRACKS = 25
MAX_UNDEFINED_EVALUATIONS = 40  # more indicate an optimum on the edge of the domain; each is a whole failed fit
STALLED_DECREASE = 1e-4  # a failed line search has converged if the predicted decrease is below this


def minimise_criterion(
    evaluate: Callable[[Array, EvaluationType], EvaluationType | None],
    start: EvaluationType,
    tolerance: float,
    maxiter: int,
    extrapolate: Callable[[Array, EvaluationType], EvaluationType] | None = None,
) -> tuple[EvaluationType, list[float], SolverStatus]:
    """Return the last evaluation, the criterion at each iteration, and the status.

    ``evaluate(point, previous)`` may start from the ``previous`` evaluation, and returns None where the criterion is
    not defined. The iteration stops when the predicted decrease is at most ``tolerance``. If ``extrapolate`` is given,
    it takes that last step in place of an evaluation.
    """
    evaluate = _limit_undefined_evaluations(evaluate)
    current, history, status = start, list[float](), SolverStatus.ITERATION_LIMIT
    phase_length = CONE_PHASE_ITERATIONS if start.feasible_set.cones else maxiter
    while status is SolverStatus.ITERATION_LIMIT and len(history) < maxiter:
        if history:
            chart = FactorChart(current)
            evaluate_factors = partial(chart.evaluate, evaluate)
            limit = min(FACTOR_PHASE_ITERATIONS, maxiter - len(history))
            current = _iterate(evaluate_factors, chart.start, tolerance, limit, history)[0].base
        limit = min(phase_length, maxiter - len(history))
        current, status = _iterate(evaluate, current, tolerance, limit, history, extrapolate)
    return current, history, status


def _limit_undefined_evaluations(
    evaluate: Callable[[Array, EvaluationType], EvaluationType | None],
) -> Callable[[Array, EvaluationType], EvaluationType | None]:
    """Return ``evaluate``, which gives up once the search keeps leaving the criterion's domain."""
    undefined_count = 0

    def evaluate_within_limit(point: Array, previous: EvaluationType) -> EvaluationType | None:
        nonlocal undefined_count
        evaluation = evaluate(point, previous) if undefined_count < MAX_UNDEFINED_EVALUATIONS else None
        undefined_count += evaluation is None
        return evaluation

    return evaluate_within_limit


def _iterate(
    evaluate: Callable[[Array, EvaluationType], EvaluationType | None],
    current: EvaluationType,
    tolerance: float,
    maxiter: int,
    history: list[float],
    extrapolate: Callable[[Array, EvaluationType], EvaluationType] | None = None,
) -> tuple[EvaluationType, SolverStatus]:
    """Take up to ``maxiter`` steps, and append the criterion before each to ``history``."""
    secants = list[tuple[Array, Array]]()
    for _ in range(maxiter):
        history.append(current.value)
        if not np.isfinite(current.expected_information).all():
            return current, SolverStatus.STALLED
        secants = secants if secants and np.isfinite(current.average_information).all() else []
        hessian = _build_model_hessian(current, secants)
        if not (np.isfinite(hessian).all() and hessian.diagonal().min(initial=1) > 0):
            return current, SolverStatus.STALLED
        target, is_constrained = minimise_quadratic(hessian, current.gradient, current.point, current.feasible_set)
        step = target - current.point
        decrease = -step @ (current.gradient + hessian @ step / 2)
        if decrease <= tolerance:
            if extrapolate is not None:
                return extrapolate(target, current), SolverStatus.CONVERGED
            is_exact = not is_constrained or not step.any()
            return current if is_exact else evaluate(target, current) or current, SolverStatus.CONVERGED
        trial = search_line(evaluate, current, target)
        if trial is None:
            if not secants:
                is_negligible = decrease < STALLED_DECREASE + current.noise
                return current, SolverStatus.CONVERGED if is_negligible else SolverStatus.STALLED
            secants = []
            continue
        # A parameter that the evaluation profiles out has a gradient of exactly zero, and no part in the updates.
        step = np.where((trial.gradient == 0) & (current.gradient == 0), 0.0, trial.point - current.point)
        is_short = np.abs(step * current.relative_scales).max() < MAX_SHORT_STEP
        secants = [*secants[1 - SECANT_MEMORY :], (step, trial.gradient - current.gradient)] if is_short else []
        current = trial
    return current, SolverStatus.ITERATION_LIMIT


def _build_model_hessian(current: Evaluation, secants: list[tuple[Array, Array]]) -> Array:
    """Return a positive definite model of the Hessian. ``secants`` holds steps with their changes of the gradient."""
    if not secants:
        return make_positive_definite(current.expected_information)
    hessian = make_positive_definite(
        current.average_information + EXPECTED_FRACTION * (current.expected_information - current.average_information)
    )
    for step, gradient_change in secants:
        product = hessian @ step
        modelled, observed = step @ product, step @ gradient_change
        if not modelled > 0:
            continue
        if observed < MIN_CURVATURE_RATIO * modelled:
            weight = (1 - MIN_CURVATURE_RATIO) * modelled / (modelled - observed)
            gradient_change, observed = (
                weight * gradient_change + (1 - weight) * product,
                MIN_CURVATURE_RATIO * modelled,
            )
        hessian = (
            hessian + gradient_change[:, None] * (gradient_change / observed) - product[:, None] * (product / modelled)
        )
    return make_positive_definite(hessian)


def make_positive_definite(matrix: Array) -> Array:
    """Return ``matrix``, with any eigenvalues that are not clearly positive replaced by their magnitudes."""
    factor, info = lapack.dpotrf(matrix)
    if not info and (factor.diagonal() ** 2 > MIN_EIGENVALUE * matrix.diagonal()).all():
        return matrix
    scales = np.sqrt(np.where(matrix.diagonal() != 0, np.abs(matrix.diagonal()), 1.0))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    root = scales[:, None] * eigenvectors * np.sqrt(np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE))
    return root @ root.T


def search_line(
    evaluate: Callable[[Array, EvaluationType], EvaluationType | None], current: EvaluationType, target: Array
) -> EvaluationType | None:
    """Return the first evaluation towards ``target`` that lowers the criterion, or None."""
    step, length = target - current.point, 1.0
    slope = current.gradient @ step
    for _ in range(MAX_BACKTRACKS):
        trial = evaluate(target if length == 1 else current.point + length * step, current)
        increase = np.inf if trial is None else trial.value - current.value
        if increase < 0:
            return trial
        # A change within the noise is judged by the gradients, whose mean predicts it.
        if trial is not None and increase <= current.noise and trial.gradient @ step < -slope:
            return trial
        length *= np.clip(-slope * length / (2 * (increase - slope * length)), 0.2, 0.5)  # the parabola's minimum
    return None
