"""M- and MM-estimation: IRLS with the scale re-estimated before each step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..data.rows import Chunk, Dataset
from ..errors import LinferError
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..objective.losses import HessianType
from ..objective.robust import Huber, MEstimatorLoss
from ..runtime import Array
from .estimate import Estimate
from .irls import Control, RowObjective, Solution, SolverStatus, solve_irls
from .likelihood import compute_least_squares_start
from .nuisance import Nuisance
from .problem import Problem, SolverOutput, SolverState
from .pseudo_data import solve_with_selected_smoothness, summarise_pseudo_data
from .s_estimator import BISQUARE, MAD_CONSISTENCY, RHO_MAX, fit_fast_s, update_m_scale
from .start import INITIAL_ETA
from .steps.constrained import AugmentedNewton
from .steps.newton import StepSolver

ScaleRule = Callable[[Dataset, Array, float], float]  # (rows, coef, previous scale) -> new scale
ROUNDING_TOLERANCE = 1e-14  # residuals below this fraction of the response or fitted values are rounding error
ZERO_RESPONSE_MAGNITUDE = 1e-100  # keeps the minimum scale positive for an all-zero response
MIN_SCALE_SUBSAMPLE_ROWS = 1024  # enough to estimate the magnitude of the response
NEAR_EXACT_SCALE_RATIO = 1e3  # a scale within this factor of its minimum indicates a nearly exact fit
EXACT_SCALE_RATIO = 4  # a scale within this factor of its minimum is reported as zero dispersion
DAMPING_START_ITERATION = 40  # later scale updates are damped
DAMPING_BASE, MIN_DAMPING_EXPONENT, DAMPING_DELAY = 0.9, 7, 150  # the damping increases in late iterations
NEWTON_STEP_THRESHOLD = 0.03  # Newton weights are used once the relative step is below this
MAX_NEWTON_STEPS = 15  # after these, iteration reverts to IRLS weights
INNER_TOLERANCE = 3e-3  # a shorter IRLS step needs no line search
SCALE_TOLERANCE_RATIO = 100  # relative tolerance of the scale, as a multiple of ``control.tol``
CONSTRAINT_WEIGHT = 1e6  # large enough to act as an equality constraint
MAX_VARIANCE_INFLATION = 1e8  # a coefficient whose variance increases more under reweighting is unidentified
RARE_LEVEL_MAXITER, RARE_LEVEL_TOLERANCE = 60, 1e-3  # the Huber fit of rare levels is only a starting value
S_ESTIMATE_TOLERANCE = 1e-5  # tightest tolerance of the S-estimate, which supplies only the scale and a start
RESTART_TOLERANCE = 1e-4  # the Huber fit before a restart is only a starting value
MIN_DAMPED_SCALE_RATIO = 0.5  # a scale that decreases below this fraction of its previous value is not damped
STEP_NOISE_RATIO = 0.1  # a step below this fraction of the minimum scale is rounding error


def compute_mad_scale(rows: Dataset, coef: Array, previous_scale: float) -> float:
    """Return the median absolute precision-weighted residual divided by 0.6745; ``previous_scale`` is unused."""
    median = rows.compute_quantiles(
        lambda chunk: np.abs(chunk.y - chunk.compute_eta(coef)) * np.sqrt(chunk.precision), 0.5
    )
    return float(median) / MAD_CONSISTENCY


def compute_min_scale(rows: Dataset) -> float:
    """Return the scale below which residuals are rounding error."""
    subsample = rows.draw_subsample(MIN_SCALE_SUBSAMPLE_ROWS)
    magnitudes = subsample.map_concatenate(lambda chunk: np.abs(chunk.y) * np.sqrt(chunk.precision))
    return ROUNDING_TOLERANCE * (
        float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else ZERO_RESPONSE_MAGNITUDE
    )


def _compute_fitted_magnitude(rows: Dataset, solution: Solution) -> float:
    """Return the root mean square magnitude of the terms of ``X @ coef``, which sets a residual's rounding error."""
    return float(np.sqrt(np.abs(solution.approximation.gram.diagonal()) @ solution.coef**2 / rows.nobs))


def iterate_m_estimator(
    objective: RowObjective, step_solver: StepSolver, coef: Array, control: Control, scale_rule: ScaleRule | None
) -> tuple[Solution, MEstimatorLoss]:
    """Alternate scale updates with single IRLS steps, starting from ``coef``.

    IRLS weights select the local optimum, and Newton weights accelerate the final iterations. ``scale_rule=None``
    fixes the scale at that of ``objective.loss``. Returns the solution and the loss with its final scale.
    """
    rows = objective.rows
    loss = objective.loss
    history: list[float] = []
    assert isinstance(loss, MEstimatorLoss)
    response_min_scale = min_scale = compute_min_scale(rows)
    relative_step, newton_steps = np.inf, 0
    for iteration in range(control.maxiter):
        scale = loss.scale if scale_rule is None else max(scale_rule(rows, coef, loss.scale), min_scale)
        # Damp the update, because the median can alternate between rows indefinitely.
        if iteration > DAMPING_START_ITERATION and scale > MIN_DAMPED_SCALE_RATIO * loss.scale:
            damping = DAMPING_BASE ** max(iteration - DAMPING_DELAY, MIN_DAMPING_EXPONENT)
            scale = loss.scale + (scale - loss.scale) * damping
        use_newton = (
            relative_step < NEWTON_STEP_THRESHOLD
            and newton_steps < MAX_NEWTON_STEPS
            and not step_solver.is_adaptive
            and scale > NEAR_EXACT_SCALE_RATIO * min_scale
        )
        is_scale_converged = abs(scale - loss.scale) <= SCALE_TOLERANCE_RATIO * control.tol * scale + min_scale
        loss = replace(loss, scale=scale, uses_newton_weights=use_newton)
        if use_newton:
            newton_steps += 1
        objective = replace(objective, loss=loss)
        approximation = objective.evaluate(coef, HessianType.OBSERVED)
        solution = solve_irls(objective, step_solver, approximation, Control(1, INNER_TOLERANCE))
        change = solution.coef - coef
        coef = solution.coef
        step_solver = solution.step_solver
        history.append(approximation.deviance)
        min_scale = max(response_min_scale, ROUNDING_TOLERANCE * _compute_fitted_magnitude(rows, solution))
        relative_step = float(np.sqrt(abs(change @ solution.approximation.gram.matvec(change)) / rows.nobs)) / scale
        if has_converged := is_scale_converged and relative_step <= control.tol + STEP_NOISE_RATIO * min_scale / scale:
            break
    status = SolverStatus.CONVERGED if has_converged else SolverStatus.ITERATION_LIMIT
    return replace(solution, history=history, status=status), replace(loss, uses_newton_weights=False)


def _is_identified(state: SolverState, loss: MEstimatorLoss, step_solver: StepSolver) -> bool:
    """Return whether the rows with nonzero robustness weight determine every coefficient."""
    if not loss.rho_function.redescends:
        return True
    gram = state.rows.compute_gram(
        lambda chunk: chunk.apply_weights(
            loss.rho_function.weight(loss.standardise_residuals(chunk, chunk.compute_eta(state.coef)))
        )
    )
    try:
        variances = step_solver.compute_information(gram).inverse.variances
        return bool((variances < MAX_VARIANCE_INFLATION * state.cov_unscaled.variances).all())
    except NotPositiveDefiniteError:
        return False


def solve_robust(problem: Problem) -> SolverOutput:
    """Compute an M-estimate from a least squares start, or an MM-estimate from an S-estimate."""
    return solve_with_selected_smoothness(_solve_at_given_smoothness, _linearize, problem)


def _linearize(problem: Problem, state: SolverState, is_optimum: bool) -> QuadraticApproximation:
    """Return the pseudo-observations' problem, at the scale of the median absolute residual."""
    loss, rows, coef = problem.loss, state.rows, state.coef
    assert isinstance(loss, MEstimatorLoss)
    scale = loss.scale if loss.fixed_scale else max(compute_mad_scale(rows, coef, 0.0), compute_min_scale(rows))
    loss = replace(loss, scale=scale, uses_newton_weights=True)
    return summarise_pseudo_data(
        rows, coef, lambda chunk, eta: loss.compute_derivatives(chunk, eta, HessianType.OBSERVED)[1:3]
    )


def _solve_at_given_smoothness(problem: Problem) -> SolverOutput:
    loss, control = problem.loss, problem.control
    assert isinstance(loss, MEstimatorLoss)
    _, start = compute_least_squares_start(problem)
    rows, coef, step_solver = start.rows, start.coef, start.step_solver
    scale_rule = None if loss.fixed_scale else compute_mad_scale
    has_start_converged, s_coef = True, None
    if problem.method == "mm" and not loss.fixed_scale:
        coef, scale, known_gram = fit_fast_s(start, INITIAL_ETA in rows.columns)
        if known_gram is not None:  # fit the rare levels that fast-S excluded with a monotone loss, the rest fixed
            coef = iterate_m_estimator(
                RowObjective(rows, MEstimatorLoss(Huber(), scale)),
                AugmentedNewton(extra_information=CONSTRAINT_WEIGHT * known_gram),
                coef,
                Control(RARE_LEVEL_MAXITER, RARE_LEVEL_TOLERANCE),
                None,
            )[0].coef
        m_scale_rule = partial(update_m_scale, columns=len(coef))
        s_solution, s_loss = iterate_m_estimator(
            RowObjective(rows, MEstimatorLoss(BISQUARE, scale)),
            step_solver,
            coef,
            replace(control, tol=max(control.tol, S_ESTIMATE_TOLERANCE)),
            m_scale_rule,
        )
        coef = s_solution.coef
        has_start_converged = s_solution.converged
        loss = replace(loss, scale=s_loss.scale)
        scale_rule = None
        s_coef = coef
    solution, fitted_loss = iterate_m_estimator(RowObjective(rows, loss), step_solver, coef, control, scale_rule)
    if problem.method != "mm" and not _is_identified(
        replace(start, coef=solution.coef), fitted_loss, solution.step_solver
    ):
        # An outlier in a rare level gave all its rows zero weight. Restart from a fit with a monotone loss.
        coef = iterate_m_estimator(
            RowObjective(rows, MEstimatorLoss(Huber(), loss.scale)),
            step_solver,
            coef,
            replace(control, tol=RESTART_TOLERANCE),
            scale_rule,
        )[0].coef
        solution, fitted_loss = iterate_m_estimator(RowObjective(rows, loss), step_solver, coef, control, scale_rule)
    if not has_start_converged:
        solution.status = SolverStatus.ITERATION_LIMIT
    loss = fitted_loss
    result, state = compute_huber_covariance(replace(start, coef=solution.coef), solution, loss, problem.method == "mm")
    if s_coef is not None and result.dispersion:
        state.nuisance = _build_scale_nuisance(state, loss, s_coef)
    return result, state


def _compute_scale_score(loss: MEstimatorLoss, s_coef: Array, chunk: Chunk) -> Array:
    """Return each row's term (rows,) of the S-estimate's scale equation, before prior weights."""
    residuals = loss.standardise_residuals(chunk, chunk.compute_eta(s_coef))
    return (BISQUARE.rho(residuals) / RHO_MAX - 0.5) / chunk.precision


def _build_scale_nuisance(state: SolverState, loss: MEstimatorLoss, s_coef: Array) -> Nuisance:
    """Return the effect of the S-estimate's scale on an MM-estimate (Croux, Dhaene and Hoorelbeke 2003).

    The scale solves ``sum(rho(u_S) / RHO_MAX - 1/2) = 0`` up to a degrees-of-freedom term, for the scaled residuals
    ``u_S`` at ``s_coef``.
    """
    coef = state.coef
    compute_score = partial(_compute_scale_score, loss, s_coef)

    def compute_sums(chunk: Chunk) -> tuple[Array, float, float]:
        eta = chunk.compute_eta(coef)
        cross_derivative = chunk.X.rmatvec(
            chunk.apply_weights(
                loss.rho_function.psi_derivative(loss.standardise_residuals(chunk, eta)) * (chunk.y - eta)
            )
        )
        s_residuals = loss.standardise_residuals(chunk, chunk.compute_eta(s_coef))
        return (
            cross_derivative,
            chunk.frequency_weighted_sum(BISQUARE.psi(s_residuals) * s_residuals) / RHO_MAX,
            chunk.weighted_sum(compute_score(chunk)),
        )

    cross_derivative, scale_derivative, score_sum = state.rows.map_reduce(compute_sums)
    # lmrob takes the variance as mean(chi**2) - 1/4, which exceeds mean((chi - 1/2)**2) by the mean score.
    return Nuisance(compute_score, cross_derivative / scale_derivative, state.cov_unscaled, float(score_sum))


def compute_huber_covariance(
    state: SolverState, solution: Solution, loss: MEstimatorLoss, is_reweighted: bool
) -> tuple[Estimate, SolverState]:
    """Compute Huber's covariance as ``MASS::rlm`` does: from ``X'X`` or, if ``is_reweighted``, from ``X'WX``.

    Returns the estimate, and a state whose ``cov_unscaled`` is the bread of a sandwich covariance. Raises
    `LinferError` if the rows with nonzero weight do not determine every coefficient.
    """
    rows = state.rows
    coef = state.coef
    step_solver = solution.step_solver

    def compute_sums(chunk: Chunk) -> tuple[Array, list[Array], list[Array]]:
        u, rho_function = loss.standardise_residuals(chunk, chunk.compute_eta(coef)), loss.rho_function
        psi_slope, weight = rho_function.psi_derivative(u), rho_function.weight(u)
        sums = np.array(
            [
                chunk.frequency_weighted_sum(v)
                for v in (rho_function.rho(u), (u * weight) ** 2, psi_slope, psi_slope**2, weight)
            ]
        )
        gram_blocks = chunk.X.compute_gram_blocks(chunk.compute_working_weights(weight if is_reweighted else None))
        return sums, gram_blocks, chunk.X.compute_gram_blocks(chunk.compute_working_weights(psi_slope))

    sums, gram_blocks, hessian_blocks = rows.map_reduce(compute_sums)
    n = rows.nobs
    mean_rho, mean_psi_squared, mean_slope, mean_slope_squared, mean_weight = sums / n
    try:
        if loss.scale > NEAR_EXACT_SCALE_RATIO * compute_min_scale(rows) and not _is_identified(
            state, loss, step_solver
        ):
            raise NotPositiveDefiniteError
        shrinkage = (
            step_solver.compute_covariance(solution.approximation.gram, coef)[1]
            if step_solver.is_adaptive
            else np.zeros_like(coef)
        )
        cov_unscaled = step_solver.compute_information(
            rows.design.compute_gram(gram_blocks).scale(1.0 if is_reweighted else mean_weight)
        ).inverse
    except NotPositiveDefiniteError:
        raise LinferError(
            "The loss gives zero weight to all of the rows that determine some coefficient, which can happen with a "
            "rare level. Merge rare levels, or use a loss that gives every row positive weight, such as Huber()."
        ) from None
    edf = len(coef) - shrinkage.sum()
    correction = 1 + edf * (mean_slope_squared - mean_slope**2) / ((n - 1) * mean_slope**2)
    is_exact_fit = loss.scale <= EXACT_SCALE_RATIO * max(
        compute_min_scale(rows), ROUNDING_TOLERANCE * _compute_fitted_magnitude(rows, solution)
    )
    state = replace(
        state,
        approximation=solution.approximation,
        step_solver=step_solver,
        cov_unscaled=cov_unscaled.scale(mean_weight),
    )
    result = state.to_estimate(loss, 2 * n * loss.scale**2 * mean_rho, shrinkage, solution.history, solution.converged)
    variance = 0.0 if is_exact_fit else mean_psi_squared * (loss.scale * correction / mean_slope) ** 2
    result.dispersion = variance * n / (n - edf) if n > edf else np.nan
    hessian = step_solver.compute_information(rows.design.compute_gram(hessian_blocks))
    return result, replace(state, cov_unscaled=_compute_bread(hessian, state, mean_slope))


def _compute_bread(hessian: BlockGram, state: SolverState, mean_slope: float) -> Covariance:
    """Return the inverse of the observed ``hessian`` or, if that is not positive definite, of its average."""
    try:
        return hessian.inverse
    except NotPositiveDefiniteError:
        return state.cov_unscaled.scale(1 / abs(mean_slope))
