"""The solver of mixed models: a fit without random effects, and from there the marginal likelihood."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...data.rows import OFFSET, Chunk, Dataset
from ...errors import LinferError
from ...linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ...objective.distributions.base import Distribution
from ...objective.penalties import SmoothingPenalty
from ...runtime import Array
from ..distribution import maximise_distribution
from ..estimate import Estimate
from ..irls import Control, RowObjective, SolverStatus
from ..likelihood import maximise_likelihood
from ..marginal.optimiser import minimise_criterion
from ..marginal.smooths import LOG_SP_TOLERANCE, MAX_TARGET_ROUNDS
from ..problem import Problem, SolverOutput, SolverState
from ..separation import SEPARATED_DEVIANCE
from ..steps.constrained import InequalityConstrainedNewton
from .checks import check_identified
from .curvature import compute_parameter_covariance
from .design import RandomDesign
from .estimate import MixedDetails, build_group_estimates
from .gaussian import GaussianLikelihood
from .laplace import LaplaceLikelihood
from .likelihood import LikelihoodEvaluation, MixedLikelihood, Mode

INITIAL_VARIANCE_RATIO = 0.5  # of the random effects to the working residual, at the start
NODE_COUNTS = (5, 11, 25, 51, 101, 201)  # tried in turn, until the optimum no longer moves
QUADRATURE_TOLERANCE = 1e-3  # of the criterion's decrease with more nodes: a move of 0.03 standard errors
RELATIVE_QUADRATURE_TOLERANCE = 1e-5  # of its change in value, per level; the next rule's error is far smaller
NEGLIGIBLE_RESIDUAL_RATIO = 1e-9  # of the initial dispersion; a stalled fit below it is an exact fit


@dataclass(eq=False, kw_only=True)
class MixedState(SolverState):
    """A `SolverState` whose Gram matrix has the random effects integrated out."""

    optimum: LikelihoodEvaluation
    parameter_covariance: Array | None
    compute_random_part: Callable[[Chunk], Array]

    def add_random_offset(self, rows: Dataset) -> Dataset:
        compute_random_part = self.compute_random_part
        offsets = rows.compute_column(lambda chunk: compute_random_part(chunk) + chunk.columns.get(OFFSET, 0.0))
        return rows.with_columns({OFFSET: offsets})

    def get_parameter_covariance(self) -> Array:
        if self.parameter_covariance is None:
            self.parameter_covariance = compute_parameter_covariance(self.optimum)
        return self.parameter_covariance


class _Search(NamedTuple):
    optimum: LikelihoodEvaluation
    history: list[float]
    status: SolverStatus


def maximise_marginal_likelihood(problem: Problem) -> SolverOutput:
    """Fit a model with ``problem.groupings``. ``problem.options`` may hold ``reml`` and ``n_quadrature``.

    The fit without random effects supplies the basis, any aliasing and separation, and the start.
    """
    fit_fixed_effects = maximise_distribution if isinstance(problem.loss, Distribution) else maximise_likelihood
    if not problem.groupings:
        return fit_fixed_effects(problem)
    initial, state = fit_fixed_effects(replace(problem, control=Control()))
    is_binary = len(problem.loss.attainable_bounds) == 2
    if state is None or (is_binary and problem.smoothing and initial.deviance < SEPARATED_DEVIANCE * problem.rows.nobs):
        raise LinferError(
            "Separation: the fixed effects fit every row perfectly, so no variance component can be estimated. Remove "
            "the terms that determine the response."
        )
    design, smoothing = RandomDesign(state.rows, problem.groupings), state.step_solver.smoothing
    if smoothing is not None:  # a df= starts at its sp without random effects
        smoothing = replace(smoothing, fixed_sp=np.where(smoothing.free, np.nan, initial.sp))
    likelihood: MixedLikelihood
    if problem.loss.is_quadratic:
        likelihood = GaussianLikelihood(design, smoothing, problem.options.get("reml", True), state.coef)
    else:
        likelihood = LaplaceLikelihood(design, smoothing, initial.loss, state.coef)
    check_identified(likelihood, likelihood.loss)
    search = _search_from(likelihood, _build_initial_point(likelihood, initial, state), problem)
    search = _match_target_df(search, problem)
    return _build_output(search, initial, state, problem)


def _build_initial_point(likelihood: MixedLikelihood, initial: Estimate, state: SolverState) -> Array:
    layout, groupings, row_count = likelihood.layout, likelihood.design.groupings, state.rows.nobs
    pairs = zip(likelihood.level_information, groupings, strict=True)
    row_weights = np.array([information * grouping.level_count / row_count for information, grouping in pairs])
    point = layout.build_diagonal_point(
        INITIAL_VARIANCE_RATIO / row_weights / sum(grouping.design.size for grouping in groupings)
    )
    point = likelihood.pack_parameters(point, initial.sp, initial.deviance / row_count)
    if isinstance(likelihood, LaplaceLikelihood):
        point[layout.coef] = state.coef
    return point


def _minimise(likelihood: MixedLikelihood, point: Array, control: Control, previous: _Search | None = None) -> _Search:
    """Minimise the criterion from ``point``, continuing the history of any ``previous`` search."""
    start = likelihood.improve(point, previous and previous.optimum)
    if start is None:
        raise LinferError(
            "The fixed effects fit the response exactly, so there is no variance to estimate. Check the response."
            if isinstance(likelihood, GaussianLikelihood)
            else "The marginal likelihood cannot be evaluated: the fixed effects fit the response exactly, or the link "
            "lets the means leave their range. Check the response, or choose a link such as 'log'."
        )
    optimum, history, status = minimise_criterion(likelihood.improve, start, control.tol, control.maxiter)
    return _Search(optimum, (previous.history if previous else []) + history, status)


def _search_from(likelihood: MixedLikelihood, point: Array, problem: Problem) -> _Search:
    """Minimise the criterion, with as many quadrature nodes as are requested or needed."""
    control = problem.control
    node_count = 1 if isinstance(problem.loss, Distribution) else problem.options.get("n_quadrature")
    if not isinstance(likelihood, LaplaceLikelihood):
        return _minimise(likelihood, point, control)
    if node_count is not None or likelihood.pattern.size > likelihood.design.groupings[0].level_count:
        likelihood.node_count = node_count or 1
        return _minimise(likelihood, point, control)
    search, value_tolerance = None, QUADRATURE_TOLERANCE + RELATIVE_QUADRATURE_TOLERANCE * likelihood.pattern.size
    for likelihood.node_count in NODE_COUNTS:
        previous, search = search, _minimise(likelihood, point, control, search)
        if previous is not None:
            decrease = search.history[len(previous.history)] - search.optimum.value
            if decrease < QUADRATURE_TOLERANCE and abs(search.optimum.value - previous.optimum.value) < value_tolerance:
                break
        point = search.optimum.point
    assert search is not None
    return search


def _build_marginal_approximation(mode: Mode) -> QuadraticApproximation:
    """Return the approximation of the deviance in the coefficients, with the effects at their mode."""
    gram = BlockGram(mode.factor.schur_complement - np.diag(mode.ridge))
    return QuadraticApproximation(mode.coef, mode.deviance + mode.effects @ mode.effects, mode.ridge * mode.coef, gram)


def _match_target_df(search: _Search, problem: Problem) -> _Search:
    """Alternate between the variances and the ``sp`` of smooths with ``df=``, until both are stable."""
    likelihood = search.optimum.likelihood
    smoothing, initial_sp = likelihood.smoothing, likelihood.smoothing.fixed_sp.copy()
    for penalty_indices, _ in smoothing.targets:
        initial_sp[penalty_indices] = np.nan
    for _ in range(MAX_TARGET_ROUNDS if smoothing.targets else 0):
        mode = search.optimum.mode
        sp = replace(smoothing, fixed_sp=initial_sp).match_targets(_build_marginal_approximation(mode), mode.sp)
        if np.nanmax(np.abs(np.log(sp / mode.sp))) < LOG_SP_TOLERANCE:
            break
        likelihood.smoothing = replace(smoothing, fixed_sp=np.where(likelihood.is_free_sp, np.nan, sp))
        search = _minimise(likelihood, search.optimum.point, problem.control, search)
    return search


def _build_output(search: _Search, initial: Estimate, initial_state: SolverState, problem: Problem) -> SolverOutput:
    """Return ``initial`` with the mixed model's estimates. Its aliasing and separation still apply."""
    optimum, is_converged = search.optimum, search.status is SolverStatus.CONVERGED
    likelihood, mode, basis = optimum.likelihood, optimum.mode, initial_state.basis
    layout, loss, scale = (
        likelihood.layout,
        likelihood.build_final_loss(optimum.point),
        likelihood.layout.get_scale(optimum.point),
    )
    if layout.has_scale and scale < NEGLIGIBLE_RESIDUAL_RATIO * initial.deviance / likelihood.df and not is_converged:
        terms = " and ".join(dict.fromkeys(block.term for block in layout.blocks))
        raise LinferError(
            f"With {terms} the model fits the response exactly, so there is no residual variance. If the response is "
            "constant within groups, keep one row for each group."
        )
    approximation, step_solver = _build_marginal_approximation(mode), initial_state.step_solver
    coef, effects = mode.coef, mode.effects
    if step_solver.smoothing is not None:
        step_solver = replace(step_solver, penalty=SmoothingPenalty(mode.ridge, sp=mode.sp))
        if isinstance(step_solver, InequalityConstrainedNewton):  # like sp, the variances ignore the constraints
            change = step_solver.compute_step(approximation).change
            coef, effects = coef + change, effects - mode.factor.regression @ change
    working_covariance, shrinkage = step_solver.compute_covariance(approximation.gram, coef)
    coef_root, parameter_covariance, node_count = working_covariance.left_factor, None, 0
    if isinstance(likelihood, LaplaceLikelihood):
        node_count = likelihood.node_count
        if is_converged:
            parameter_covariance = compute_parameter_covariance(optimum)
            coef_root = np.linalg.cholesky(parameter_covariance[layout.coef, layout.coef] / scale)
    details = MixedDetails(
        *build_group_estimates(optimum, effects, coef_root),
        criterion=float(optimum.value),
        is_restricted=problem.loss.is_quadratic and problem.options.get("reml", True),
        node_count=node_count,
        parameter_count=layout.scale.stop + int((~likelihood.is_penalised).sum()),
        log_determinant_error=mode.random_factor.log_determinant_error,
    )
    state = MixedState(
        initial_state.rows,
        basis,
        approximation,
        step_solver,
        coef,
        working_covariance,
        optimum=optimum,
        parameter_covariance=parameter_covariance,
        compute_random_part=partial(details.compute_random_part, problem.groupings),
    )
    deviance = mode.deviance
    if coef is not mode.coef:
        deviance = RowObjective(state.add_random_offset(state.rows), loss).evaluate(coef, approximation.gram).deviance
    estimate = state.to_estimate(loss, deviance, shrinkage, search.history, is_converged)
    return replace(
        estimate,
        cov_unscaled=basis.to_model_covariance(Covariance(coef_root)),
        edf=estimate.edf if initial.separation is None else np.where(initial.separation.unbounded, 1.0, estimate.edf),
        aliased=initial.aliased,
        dispersion=scale,
        null_space_vector=initial.null_space_vector,
        separation=initial.separation,
        details=details,
    ), state
