"""Piecewise-linear losses on any number of rows, by reduction to a small exact problem.

Near the optimum most rows stay on one linear piece of the loss, so they sum to a linear term. The other rows go to the
interior-point solver. A further pass checks that no summed row crossed a breakpoint (Portnoy and Koenker 1997).
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from ..data.collected import CollectedRows
from ..data.rows import Chunk, Dataset
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..objective.losses import HessianType
from ..objective.penalties import Penalty
from ..objective.piecewise import PiecewiseLinear, PiecewiseLinearLoss, SmoothedPiecewiseLinearLoss
from ..objective.robust import Huber, MEstimatorLoss
from ..runtime import Array
from .interior_point import InteriorPointResult, PenaltyTerms, solve_interior_point
from .irls import Control, RowObjective, solve_irls
from .likelihood import compute_least_squares_start
from .problem import Problem, SolverOutput, SolverState
from .pseudo_data import solve_with_selected_smoothness, summarise_pseudo_data
from .robust import compute_min_scale, solve_robust
from .steps.newton import StepSolver

DISTANCE_KEY = "~distance"
SMOOTHING_ROUNDS = 3  # alternations between the fit and smoothing parameters with a target df
PILOT_CONTROL = Control(20, 1e-3)
RELATIVE_RIDGE = 1e-12  # makes a singular kernel Hessian invertible
NORMAL_IQR = 1.34  # the interquartile range of a standard normal, as rounded in quantreg
MIN_RELATIVE_IQR = 1e-9  # relative to the standard deviation; a smaller range may be due to ties
IQR_NOISE_MULTIPLE = 1000  # of the minimum scale; a larger range is not rounding error
MIN_BANDWIDTH = 1e-100  # keeps the bandwidth positive in an exact fit
COST_TOLERANCE = 1e-13  # a smaller relative increase is rounding error
MIN_PILOT_ROWS = 2500  # size of the subsample that locates the optimum
MIN_PILOT_ROWS_PER_COLUMN = 30  # a further lower limit of that size
MIN_REDUCED_ROWS = 2000  # target size of the reduced problem
MIN_REDUCED_ROWS_PER_COLUMN = 20  # a further lower limit of that size
PILOT_TOLERANCE = 1e-4  # the pilot fit need not be exact
MIN_DISTANCE_SAMPLE_ROWS = 20_000  # rows used to estimate the quantiles of the distances
RESIDUAL_NOISE = 1e-12  # rounding error of a residual, relative to the fitted terms
RESIDUAL_NOISE_MULTIPLE = 100  # of the minimum scale; a lower limit of that error
MIN_UNTIED_FRACTION = 0.9  # of rows off a breakpoint, for the pilot fit to be refined
MAX_REFINEMENT_ITERATIONS = 8  # of IRLS on the smoothed loss
MIN_QUANTILE_RANK = 30  # lower order statistics are too noisy
REFINEMENT_WIDTH_EXPONENT = 0.4  # the fraction of rows in the smoothing window scales as this power of columns / rows
REFINEMENT_TOLERANCE = 0.1  # relative to the sampling error, sqrt(columns / rows)
TINY = 1e-300  # keeps standard errors positive


def solve_piecewise_linear(problem: Problem) -> SolverOutput:
    """Return the exact minimiser, with a kernel estimate of the Hessian at that point."""
    return solve_with_selected_smoothness(_solve_at_given_smoothness, _linearize, problem, _fit_pilot)


def _fit_pilot(problem: Problem) -> SolverOutput:
    """Return a rough Huber fit, which follows the centre of the response whatever its tails."""
    return solve_robust(replace(problem, loss=MEstimatorLoss(Huber()), method="m", control=PILOT_CONTROL))


def _linearize(problem: Problem, state: SolverState, is_optimum: bool) -> QuadraticApproximation:
    """Return the pseudo-observations' problem at ``state``, which is the pilot fit unless it ``is_optimum``.

    An optimum interpolates some rows, whose scores lie between two slopes. The total score therefore comes from the
    optimality condition, and its variance from the slopes.
    """
    assert isinstance(problem.loss, PiecewiseLinearLoss)
    cost, rows, design, coef = problem.loss.cost, state.rows, state.rows.design, state.coef.copy()
    if (
        not is_optimum and design.intercept is not None and len(cost.breaks) == 1
    ):  # move from the centre to the quantile
        shift = rows.compute_quantiles(lambda chunk: chunk.y - chunk.compute_eta(coef), cost.level) - cost.breaks[0]
        coef[design.intercept] += float(shift) / design.intercept_value
    loss = with_bandwidth(problem.loss, rows, coef)

    def compute_terms(chunk: Chunk, eta: Array) -> tuple[Array, Any]:
        _, scores, curvatures, _ = loss.compute_derivatives(chunk, eta, HessianType.EXPECTED)
        if is_optimum and len(cost.breaks) == 1:
            scores = np.full(chunk.size, np.sqrt(-cost.slopes[0] * cost.slopes[1]))
        return scores, curvatures

    approximation = summarise_pseudo_data(rows, coef, compute_terms)
    ridge = state.penalty.ridge
    return replace(approximation, score=ridge * coef) if is_optimum and ridge is not None else approximation


def _solve_at_given_smoothness(problem: Problem) -> SolverOutput:
    loss = problem.loss
    assert isinstance(loss, PiecewiseLinearLoss)
    _, state = compute_least_squares_start(problem)
    rows = state.rows
    coef = state.coef
    step_solver = state.step_solver
    penalty_terms = build_default_penalty_terms(state)
    # A smooth's degrees of freedom depend on the Hessian, which depends on the residuals.
    for _ in range(SMOOTHING_ROUNDS if problem.smoothing is not None and problem.smoothing.targets else 1):
        if step_solver.is_adaptive:
            tuning_approximation = RowObjective(rows, with_bandwidth(loss, rows, coef)).evaluate(
                coef, HessianType.EXPECTED
            )
            step_solver = step_solver.update(tuning_approximation)
            penalty_terms.ridge = step_solver.penalty.ridge  # type: ignore[assignment]
        coef, history, is_converged = minimise_piecewise_loss(
            rows, loss.cost, penalty_terms, coef, state.cov_unscaled, problem.control
        )
    if loss.epsilon is not None and rows.design.intercept is not None:
        coef[rows.design.intercept] += _compute_intercept_shift(rows, loss.cost, coef) / rows.design.intercept_value
    loss = with_bandwidth(loss, rows, coef)
    approximation = RowObjective(rows, loss).evaluate(coef, HessianType.EXPECTED)
    cov_unscaled = step_solver.compute_information(_ensure_invertible(approximation.gram, step_solver)).inverse
    shrinkage = (
        step_solver.compute_covariance(_ensure_invertible(tuning_approximation.gram, step_solver), coef)[1]
        if step_solver.is_adaptive
        else 0 * coef
    )
    state = SolverState(
        rows, state.basis, approximation, step_solver, coef, cov_unscaled, design_gram=state.approximation.gram
    )
    estimate = state.to_estimate(loss, approximation.deviance, shrinkage, history, is_converged)
    estimate.dispersion = (
        _compute_score_variance(state, loss) if problem.smoothing else loss.bandwidth * float(loss.cost.jumps.sum())
    )
    return estimate, state


def _ensure_invertible(gram: BlockGram, step_solver: StepSolver) -> BlockGram:
    """Return the kernel Hessian, with a small ridge if some direction has no row near a breakpoint."""
    try:
        _ = step_solver.compute_information(gram).inverse
    except NotPositiveDefiniteError:
        return gram.add_diagonal(RELATIVE_RIDGE * np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    return gram


def _compute_score_variance(state: SolverState, loss: PiecewiseLinearLoss) -> float:
    """Return the score variance per unit of Hessian weight.

    Standard errors use a sandwich estimator, so only a smooth's prior needs this dispersion.
    """

    def compute_chunk_sums(chunk: Chunk) -> tuple[float, float]:
        _, score, weight, _ = loss.compute_derivatives(chunk, chunk.compute_eta(state.coef), HessianType.EXPECTED)
        return chunk.weighted_sum(score**2 * chunk.precision), chunk.weighted_sum(weight)  # type: ignore[arg-type]

    return float(np.divide(*state.rows.map_reduce(compute_chunk_sums)))


def build_default_penalty_terms(start: SolverState) -> PenaltyTerms:
    """Return zero penalty terms for the columns of the least squares fit ``start``."""
    column_rms = np.sqrt(start.approximation.gram.diagonal() / start.rows.weight_sum)
    return PenaltyTerms(np.where(column_rms > 0, column_rms, 1.0), *np.zeros((3, len(column_rms))))


def compute_hall_sheather_bandwidth(q: float, n: float) -> float:
    """Return the Hall-Sheather bandwidth, on the probability scale, for quantile ``q`` and ``n`` observations."""
    z = special.ndtri(q)
    return float((special.ndtri(0.975) ** 2 * 1.5 * np.exp(-z * z) / (2 * np.pi * (2 * z * z + 1) * n)) ** (1 / 3))


def with_bandwidth(loss: PiecewiseLinearLoss, rows: Dataset, coef: Array) -> PiecewiseLinearLoss:
    """Return ``loss`` with quantreg's kernel bandwidth for the residuals at ``coef``.

    If ties make the interquartile range negligible, the residual scale is the standard deviation.
    """

    def compute_residuals(chunk: Chunk) -> Array:
        return (chunk.y - chunk.compute_eta(coef)) * chunk.precision

    q = loss.cost.level
    n = rows.nobs
    residual_rows = rows.with_columns({"~r": rows.compute_column(compute_residuals)})
    half_width = compute_hall_sheather_bandwidth(q, n)
    while half_width >= min(q, 1 - q):
        half_width /= 2
    lower_quartile, upper_quartile = residual_rows.compute_quantiles(lambda chunk: chunk.columns["~r"], [0.25, 0.75])
    total, squares = residual_rows.map_reduce(
        lambda chunk: [
            chunk.frequency_weighted_sum(r := chunk.columns["~r"] - lower_quartile),
            chunk.frequency_weighted_sum(r * r),
        ]
    )
    std = np.sqrt(max(squares - total**2 / n, 0) / max(n - 1, 1))
    residual_scale = (
        min(std, (upper_quartile - lower_quartile) / NORMAL_IQR)
        if upper_quartile - lower_quartile > MIN_RELATIVE_IQR * std
        or upper_quartile - lower_quartile > IQR_NOISE_MULTIPLE * compute_min_scale(rows)
        else std
    )
    return replace(
        loss,
        bandwidth=float(special.ndtri(q + half_width) - special.ndtri(q - half_width)) * residual_scale + MIN_BANDWIDTH,
    )


def _compute_intercept_shift(rows: Dataset, cost: PiecewiseLinear, coef: Array) -> float:
    """Return the shift of the intercept to the midpoint of its optimal interval, or 0 if that increases the cost."""

    def find_nearest_breakpoints(chunk: Chunk) -> Array:
        offsets = chunk.y - chunk.compute_eta(coef) - cost.breaks[:, None]
        return np.array([offsets[offsets <= 0].max(initial=-np.inf), -offsets[offsets > 0].min(initial=np.inf)])

    shift = float(np.subtract(*rows.map_reduce(find_nearest_breakpoints, merge=np.maximum))) / 2
    if not np.isfinite(shift):
        return 0.0
    current_cost, shifted_cost = rows.map_reduce(
        lambda chunk: chunk.weighted_sum(cost(chunk.y - chunk.compute_eta(coef) - np.array([[0], [shift]])))
    )
    return shift if shifted_cost <= current_cost * (1 + COST_TOLERANCE) else 0.0


def minimise_piecewise_loss(
    rows: Dataset,
    cost: PiecewiseLinear,
    penalty_terms: PenaltyTerms,
    coef: Array,
    cov_unscaled: Covariance,
    control: Control,
) -> InteriorPointResult:
    """Return the exact minimiser of the summed ``cost`` plus ``penalty_terms``, starting from ``coef``.

    ``cov_unscaled`` is the inverse of ``X'WX``. It scales each row's distance from a breakpoint by the uncertainty of
    its fitted value, and the nearest rows form the reduced problem.
    """
    size, tail_probability = len(coef), min(cost.level, 1 - cost.level)
    # With these terms the smoothed loss cannot refine the pilot fit, so the subsample must be larger.
    has_extra_terms = penalty_terms.lasso.any() or penalty_terms.linear.any() or bool(penalty_terms.norms)
    pilot_size = int(
        max(
            (rows.size * size) ** (2 / 3) if has_extra_terms else 0,
            MIN_PILOT_ROWS,
            MIN_PILOT_ROWS_PER_COLUMN * size,
            3 * size / tail_probability,
        )
    )
    target_size = max(
        3 * np.sqrt(rows.size * size),
        MIN_REDUCED_ROWS,
        MIN_REDUCED_ROWS_PER_COLUMN * size,
        2 * rows.size * np.sqrt(size / pilot_size) if has_extra_terms else 0,
    )

    def solve_exactly(
        subset: Dataset, penalty_terms: PenaltyTerms, start: Array, tol: float = control.tol
    ) -> InteriorPointResult:
        subset = subset.require_in_memory("The exact fit").materialize()
        return solve_interior_point(
            Chunk(subset.design, subset.columns, subset.size), cost, penalty_terms, start, control.maxiter, tol
        )

    if rows.size < 2 * (target_size + pilot_size):
        return solve_exactly(rows, penalty_terms, coef)
    subsample = rows.draw_subsample(pilot_size)
    pilot_coef = solve_exactly(
        subsample, penalty_terms.scale(subsample.weight_sum / rows.weight_sum), coef, PILOT_TOLERANCE
    ).coef
    subsample = rows.draw_subsample(max(2 * pilot_size, MIN_DISTANCE_SAMPLE_ROWS))

    def compute_breakpoint_distances(chunk: Chunk, coef: Array) -> Array:
        return np.abs(chunk.y - chunk.compute_eta(coef) - cost.breaks[:, None]).min(axis=0)

    def compute_scaled_distances(chunk: Chunk) -> Array:
        return compute_breakpoint_distances(chunk, pilot_coef) / np.sqrt(chunk.X.compute_variances(cov_unscaled) + TINY)

    noise_floor = max(
        RESIDUAL_NOISE * (np.abs(pilot_coef) @ penalty_terms.column_rms),
        RESIDUAL_NOISE_MULTIPLE * compute_min_scale(rows),
    )
    breakpoint_distances = subsample.map_concatenate(lambda chunk: compute_breakpoint_distances(chunk, pilot_coef))
    is_off_breakpoint = breakpoint_distances > noise_floor
    # With many ties, the pilot fit is already at a vertex.
    if not has_extra_terms and is_off_breakpoint.mean() > MIN_UNTIED_FRACTION:
        width = _estimate_lower_quantile(
            breakpoint_distances[is_off_breakpoint],
            (size / rows.size) ** REFINEMENT_WIDTH_EXPONENT * np.sqrt(4 * tail_probability),
        )
        objective = RowObjective(rows, SmoothedPiecewiseLinearLoss(cost, width))
        refinement_control = Control(
            MAX_REFINEMENT_ITERATIONS, REFINEMENT_TOLERANCE * np.sqrt(size / rows.size), require_final_hessian=False
        )
        pilot_coef = solve_irls(
            objective,
            StepSolver(Penalty(penalty_terms.ridge)),
            objective.evaluate(pilot_coef, HessianType.OBSERVED),
            refinement_control,
        ).coef
    distances = subsample.map_concatenate(compute_scaled_distances)
    rows_with_distances = rows.with_columns({DISTANCE_KEY: rows.compute_column(compute_scaled_distances)})
    trial_coefs: list[Array] = []

    def classify_rows(chunk: Chunk, radius: float, candidates: list[Array]) -> tuple[Array, Array]:
        """Return each row's pilot slope, and whether it is near a breakpoint or crosses one at a candidate."""
        slopes, is_retained = cost.slope(chunk.y - chunk.compute_eta(pilot_coef)), chunk.columns[DISTANCE_KEY] <= radius
        for candidate in candidates:
            r = chunk.y - chunk.compute_eta(candidate)
            is_retained |= (cost.slope(r + noise_floor) < slopes) | (cost.slope(r - noise_floor) > slopes)
        return slopes, is_retained

    def reduce_chunk(chunk: Chunk) -> tuple[Array, CollectedRows]:
        slopes, is_retained = classify_rows(chunk, radius, trial_coefs)
        dropped_slopes = np.where(is_retained, 0.0, slopes)
        return chunk.X.rmatvec(chunk.apply_weights(dropped_slopes)), CollectedRows(chunk, is_retained)

    def count_retained_rows(chunk: Chunk) -> int:
        return int(np.count_nonzero(classify_rows(chunk, radius, trial_coefs)[1]))

    while 3 * target_size < rows.size:
        radius = _estimate_lower_quantile(distances[is_off_breakpoint], target_size / rows.size)
        rows.check_collection_size(rows.size * (distances <= radius).mean(), "The exact fit")
        linear_term, retained_rows = rows_with_distances.map_reduce(reduce_chunk)
        solution = solve_exactly(
            retained_rows.to_dataset(rows.design),
            replace(penalty_terms, linear=penalty_terms.linear + linear_term),
            pilot_coef,
        )
        trial_coefs.append(solution.coef)
        violation_count = rows_with_distances.map_reduce(count_retained_rows) - retained_rows.size
        if solution.converged and not violation_count:
            return solution
        if violation_count > target_size or len(trial_coefs) > 3 or not violation_count:
            target_size *= 3
            trial_coefs.clear()
    return solve_exactly(rows, penalty_terms, pilot_coef)


def _estimate_lower_quantile(values: Array, probability: float) -> float:
    """Return the ``probability`` quantile of the non-negative ``values``, interpolated towards 0 at low ranks."""
    values = np.sort(values)
    rank = max(probability * len(values), MIN_QUANTILE_RANK)  # below this rank, the density is assumed uniform
    return float(values[min(int(rank), len(values) - 1)]) * probability * len(values) / rank if len(values) else 1.0
