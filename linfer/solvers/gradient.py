"""Full-batch and stochastic gradient descent: ``coef += step_size * preconditioner @ X'(score)``.

The preconditioner is the inverse information, which decorrelates and scales the columns, so the step size does not
depend on their units.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..data.rows import Chunk, Dataset, take_rows
from ..errors import LinferError
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import Covariance, QuadraticApproximation
from ..linalg.stacked import StackedDesign
from ..objective.classification import PerceptronLoss
from ..objective.losses import HessianType, Likelihood, Loss
from ..runtime import Array
from .estimate import DescentDetails
from .irls import Control, RowObjective
from .likelihood import compute_least_squares_start, maximise_likelihood
from .multi_predictor import StackedBasis, build_stacked_basis
from .problem import Problem, SolverOutput, SolverState
from .softmax import find_separated_classes
from .start import INITIAL_ETA, compute_constant_start
from .steps.newton import StepSolver

GRADIENT_METHODS = ("gd", "sgd")
DEFAULT_BATCH_COUNT = 16  # per epoch, subject to the limits on the batch size
MIN_BATCH_SIZE = 8  # lower limit of the default batch size
MAX_BATCH_SIZE = 8192  # upper limit of the default batch size
MAX_EPOCH_STEP = 6  # bounds the sum of the initial step sizes over an epoch
DEVIANCE_NOISE = 1e-22  # scale floor, relative to the initial deviance
FITTED_VALUE_NOISE = 1e-20  # scale floor, relative to the mean square of the fitted terms
DIVERGENCE_RATIO = 1e3  # growth of the deviance at which a fixed step size is rejected
DEVIANCE_TOLERANCE = 1e-15  # a smaller relative increase is rounding error
STEP_GROWTH = 1.25  # after a full-batch step that lowers the deviance
STEP_REDUCTION = 0.4  # after an epoch that raises the deviance
HESSIAN_REFRESH_EPOCHS = 5  # interval between updates of the preconditioner
MIN_SEPARATION_STEP = 0.3  # a Newton step that changes every eta by less rules out separation


def run_epoch(
    batches: list[Chunk],
    loss: Loss,
    coef: Array,
    preconditioner: Covariance,
    step_size: float,
    snapshot: QuadraticApproximation | None = None,
) -> tuple[Array, Array, int]:
    """Take one gradient step for each batch.

    Return the final coefficients, their mean over the batches weighted by size, and the number of nonzero scores.
    With a ``snapshot``, each batch's gradient noise at that point is subtracted, so that a constant ``step_size``
    converges (SVRG; Johnson and Zhang 2013).
    """
    coef_sum = np.zeros_like(coef)
    update_count = 0
    row_count = sum(batch.size for batch in batches)
    for batch in batches:
        score, snapshot_score = loss.compute_derivatives(batch, batch.compute_eta(coef), None).score, 0 * coef
        if snapshot is not None:
            score = score - loss.compute_derivatives(batch, batch.compute_eta(snapshot.coef), None).score
            snapshot_score = snapshot.score * (batch.size / row_count)
        coef = coef + step_size * preconditioner.matvec(batch.X.rmatvec(batch.apply_weights(score)) + snapshot_score)
        coef_sum, update_count = coef_sum + coef * batch.size, update_count + int(np.count_nonzero(score))
    return coef, coef_sum / row_count, update_count


def build_batches(rows: Dataset, order: Array, batch_size: int) -> list[Chunk]:
    """Copy the rows at indices ``order`` into nearly equal batches of at most ``batch_size`` rows."""
    keys = [key for key in rows.columns if key[0] == "~" or key in rows.design.keys]
    batch_indices = np.array_split(order if rows.index is None else rows.index[order], -(-len(order) // batch_size))
    return [
        Chunk(rows.design, {key: take_rows(rows.columns[key], indices) for key in keys}, len(indices))
        for indices in batch_indices
    ]


def initialize_descent(problem: Problem) -> SolverState:
    """Return a well-conditioned basis and the approximation at a constant fit or at the given start."""
    if isinstance(problem.rows.design, StackedDesign):
        basis = build_stacked_basis(problem)
        rows, coef = problem.rows.with_design(basis.design), basis.compute_initial_coef(problem)
    else:
        _, start = compute_least_squares_start(problem)
        basis, rows, coef = start.basis, start.rows, start.coef  # type: ignore[assignment]
        if INITIAL_ETA not in rows.columns:
            coef = compute_constant_start(rows, problem.loss) if isinstance(problem.loss, Likelihood) else 0 * coef
        if isinstance(problem.loss, PerceptronLoss):
            return replace(start, coef=coef)
    approximation = RowObjective(rows, problem.loss).evaluate(coef, HessianType.EXPECTED)
    if not np.isfinite(approximation.deviance):
        raise LinferError(
            "The starting values give a mean outside its valid range. Pass other start_params, or use method='irls'."
        )
    return SolverState(rows, basis, approximation, StepSolver(), coef, approximation.gram.inverse)


def solve_gradient_descent(problem: Problem) -> SolverOutput:
    """Minimise the loss by gradient descent (``method="gd"``) or SVRG (``method="sgd"``).

    Stop when the root mean square of the Newton step, in standard errors, is at most ``control.tol``.
    """
    state = initialize_descent(problem)
    loss = problem.loss
    control = problem.control
    fixed_step = problem.options.get("step")
    rows, approximation, preconditioner = state.rows, state.approximation, state.cov_unscaled
    objective, is_stochastic = RowObjective(rows, loss), problem.method == "sgd"
    batch_size = min(
        problem.options.get("batch_size")
        or int(np.clip(rows.size // DEFAULT_BATCH_COUNT, MIN_BATCH_SIZE, MAX_BATCH_SIZE)),
        rows.size,
    )
    rng = np.random.default_rng(problem.options.get("seed") or 0)
    batches = build_batches(rows, rng.permutation(rows.size), batch_size) if is_stochastic else []
    # The preconditioned curvature of a batch is about 1 + columns / batch_size.
    step_size = fixed_step or (
        min(0.5 * batch_size / (batch_size + len(approximation.coef)), MAX_EPOCH_STEP / len(batches))
        if is_stochastic
        else 1.0
    )
    history = [approximation.deviance]
    coef = approximation.coef
    initial_deviance = approximation.deviance

    # A lower bound on the scale, so that an exact fit can converge.
    scale_floor = (
        DEVIANCE_NOISE * initial_deviance
        + FITTED_VALUE_NOISE * float(coef**2 @ approximation.gram.diagonal()) / rows.nobs
    )

    def is_converged(approximation: QuadraticApproximation, inverse: Covariance) -> bool:
        scale = approximation.deviance / rows.nobs + scale_floor if loss.family.has_scale else 1.0
        return bool(approximation.score @ inverse.matvec(approximation.score) <= control.tol**2 * len(coef) * scale)

    for epoch in range(1, control.maxiter):
        if is_stochastic:
            rng.shuffle(batches)
            trial_coef = run_epoch(
                batches,
                loss,
                approximation.coef,
                preconditioner,
                step_size * len(batches),
                approximation if epoch > 1 else None,
            )[0]
        else:
            trial_coef = approximation.coef + step_size * preconditioner.matvec(approximation.score)
        trial_approximation = objective.evaluate(trial_coef, approximation.gram)
        if fixed_step and not trial_approximation.deviance < DIVERGENCE_RATIO * initial_deviance + 1e-300:
            raise LinferError(f"With step={fixed_step:g} the loss diverges. Pass a smaller step, or omit step.")
        has_improved = trial_approximation.deviance <= approximation.deviance * (1 + DEVIANCE_TOLERANCE)
        step_size = fixed_step or step_size * (
            (1.0 if is_stochastic else STEP_GROWTH) if has_improved else STEP_REDUCTION
        )
        approximation = trial_approximation if has_improved or fixed_step else approximation
        history.append(approximation.deviance)
        if is_converged(approximation, preconditioner) or epoch % HESSIAN_REFRESH_EPOCHS == 0:
            # Refresh the outdated Hessian.
            approximation = objective.evaluate(approximation.coef, HessianType.EXPECTED)
            try:
                preconditioner = approximation.gram.inverse
            except NotPositiveDefiniteError:
                break
            if is_converged(approximation, preconditioner):
                break
            step_size = fixed_step or (step_size if is_stochastic else 1.0)
    approximation = (
        approximation
        if approximation.hessian_is_current
        else objective.evaluate(approximation.coef, HessianType.EXPECTED)
    )
    state = replace(state, approximation=approximation, coef=approximation.coef, cov_unscaled=preconditioner)
    newton_step = preconditioner.matvec(approximation.score)
    _check_separation(problem, state, newton_step)
    result = state.to_estimate(
        loss, approximation.deviance, 0 * coef, history, is_converged(approximation, preconditioner)
    )
    result.details = DescentDetails(float(approximation.score @ newton_step))
    return result, state


def _check_separation(problem: Problem, state: SolverState, newton_step: Array) -> None:
    """Raise `LinferError` under separation, where gradient descent stops at arbitrary finite coefficients."""
    loss, basis = problem.loss, state.basis
    if (
        not loss.attainable_bounds
        or state.rows.compute_range(lambda chunk: np.abs(chunk.X.matvec(newton_step)))[1] < MIN_SEPARATION_STEP
    ):
        return
    if isinstance(basis, StackedBasis):
        is_separated = find_separated_classes(problem.rows, basis, state.coef, newton_step) is not None
    else:
        is_separated = maximise_likelihood(replace(problem, method="irls", control=Control()))[0].separation is not None
    if is_separated:
        raise LinferError(
            "Some rows can be fitted perfectly (separation), so some estimates are infinite, and "
            f"method={problem.method!r} would never converge to them. Omit method= to identify the infinite estimates."
        )
