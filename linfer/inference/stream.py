"""Incremental fitting (``partial_fit``) that retains no rows.

Each earlier batch is represented by the quadratic approximation of its deviance at the estimate obtained with that
batch. This is exact for least squares. For other losses it degrades as the estimate drifts, as in an ordered stream,
so the approximation error is tracked and added to the covariance.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.rows import Chunk, Dataset
from ..errors import LinferError, LinferWarning, warn
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..objective.links import Identity, LogFailure, Power
from ..objective.losses import HessianType
from ..objective.penalties import Penalty
from ..runtime import Array, ignore_float_errors
from ..solvers.estimate import Estimate
from ..solvers.gradient import GRADIENT_METHODS
from ..solvers.irls import Control, RowObjective, solve_irls
from ..solvers.problem import Problem
from ..solvers.steps.newton import StepSolver
from .evaluation import build_observed_dataset
from .fit import Fit
from .goodness import get_pearson_chi2
from .records import RobustCovariance, StreamState, TrainingData
from .scenarios import get_reference_values

NORMAL_KURTOSIS = 3.0  # assumed for the rows' changes of the linear predictor
MAX_WEIGHT_ELASTICITY = 3.0  # under a power link, a row's weight varies as at most this power of eta
BATCH_TOLERANCE = 1e-5  # IRLS convergence tolerance for one batch
MIN_APPROXIMATION_ERROR = 0.1  # in standard errors: a smaller error would widen them by at most 0.5%
WARNING_APPROXIMATION_ERROR = 2.0  # in standard errors: a larger approximation error triggers a warning


@ignore_float_errors
def update_with_batch(fit: Fit, batch: Any, row_options: Mapping[str, Any]) -> Fit:
    """Return the fit updated with ``batch``. ``row_options`` contains the batch's weights and offsets."""
    if fit.method not in GRADIENT_METHODS or (fit.robust is not None and fit.stream_state is None):
        raise LinferError(
            "partial_fit requires a fit with method='sgd' or 'gd' and the model-based (nonrobust) covariance."
        )
    if not fit.finite_mask.all():
        raise LinferError(
            "A coefficient is aliased in the first batch. Start from a batch in which every column varies."
        )
    model_frame, rows = build_observed_dataset(fit, batch, row_options)
    rows = rows.filter(lambda chunk: chunk.apply_weights(np.ones(chunk.size)) > 0).require_in_memory("partial_fit")
    if not rows.size:
        return fit
    estimate = _update_estimate(fit.estimate, rows)
    batch_fit = replace(
        fit, estimate=estimate, statistics={}, data=TrainingData(model_frame, Problem(rows, estimate.loss), None)
    )
    statistics: dict[str, Any] = dict.fromkeys(("llf", "llnull", "null_deviance", "centered_tss"), np.nan)
    statistics["pearson_chi2"] = (
        estimate.deviance if estimate.loss.is_quadratic else get_pearson_chi2(fit) + get_pearson_chi2(batch_fit)
    )
    statistics["typical_values"] = get_reference_values(fit)
    updated = replace(
        batch_fit,
        counts=fit.counts + replace(model_frame.counts, used=rows.size, zero_weight_count=model_frame.size - rows.size),
        nobs=fit.nobs + rows.nobs,
        robust=None,
        statistics=statistics,
        data=None,
        partial_fit_count=fit.partial_fit_count + 1,
    )
    return updated if estimate.loss.is_quadratic else _add_approximation_error(fit, updated, rows)


@dataclass(eq=False)
class _WhitenedObjective(RowObjective):
    """A batch's deviance at ``origin + covariance_root @ coef``. The earlier batches contribute ``coef @ coef``."""

    origin: Array  # (p,)
    covariance_root: Array  # (p, p)
    reuse_hessian = False

    def evaluate(self, coef: Array, hessian_type: HessianType | BlockGram) -> QuadraticApproximation:
        approximation = super().evaluate(self.origin + self.covariance_root @ coef, HessianType.EXPECTED)
        gram = BlockGram(self.covariance_root.T @ approximation.gram.matvec(self.covariance_root))
        return replace(approximation, coef=coef, score=approximation.score @ self.covariance_root, gram=gram)


def _compute_covariance_root(covariance: Covariance) -> Array:
    """Return a square ``R`` with ``R R'`` equal to ``covariance``."""
    return covariance.left_factor if covariance.diagonal is None else np.linalg.cholesky(covariance.to_array())


def _update_estimate(estimate: Estimate, rows: Dataset) -> Estimate:
    """Minimise the batch's deviance plus the quadratic approximation of all the earlier ones."""
    covariance_root = _compute_covariance_root(estimate.cov_unscaled)
    objective, prior = (
        _WhitenedObjective(rows, estimate.loss, estimate.coef, covariance_root),
        Penalty(np.ones(len(covariance_root))),
    )
    start = objective.evaluate(np.zeros(len(covariance_root)), HessianType.EXPECTED)
    solution = (
        solve_irls(objective, StepSolver(prior), start, Control(tol=BATCH_TOLERANCE))
        if np.isfinite(start.deviance)
        else None
    )
    if solution is None or not solution.converged:
        raise LinferError("The batch has rows whose means are outside the valid range at the current estimates.")
    deviance = estimate.deviance + solution.deviance + prior.evaluate(solution.coef)
    return replace(
        estimate,
        coef=estimate.coef + covariance_root @ solution.coef,
        cov_unscaled=Covariance(
            covariance_root @ prior.compute_information(solution.approximation.gram).inverse.left_factor
        ),
        deviance=deviance,
        history=[*estimate.history, deviance],
    )


def _add_approximation_error(previous_fit: Fit, updated_fit: Fit, rows: Dataset) -> Fit:
    """Return ``updated_fit`` with its stream state, and a covariance that includes the approximation error.

    If row ``i`` has the weight ``w_i``, the logarithmic slope ``c_i`` of that weight, and its linear predictor has
    moved by ``d_i`` since it was approximated, the neglected score has a length in standard errors of at most
    ``sqrt(sum(w c² d⁴) / scale) / 2``. That bound is estimated from ``sum(w d²)``, which the state tracks.
    """
    state = previous_fit.stream_state
    if state is None:
        sums = (
            _sum_working_weights(previous_fit, previous_fit.rows)
            if previous_fit.data
            else _sum_working_weights(updated_fit, rows) * previous_fit.nobs / rows.nobs
        )
        state = StreamState(np.zeros(len(previous_fit.params)), 0.0, sums)
    change = updated_fit.estimate.coef - previous_fit.estimate.coef
    covariance_root = _compute_covariance_root(previous_fit.estimate.cov_unscaled)
    whitened = np.linalg.solve(covariance_root, change)
    state = StreamState(
        state.displacement + np.linalg.solve(covariance_root.T, whitened),
        float(state.squared_displacement + 2 * state.displacement @ change + whitened @ whitened),
        state.weight_sums + _sum_working_weights(updated_fit, rows),
    )
    weight_sum, curvature_sum = state.weight_sums
    error = state.squared_displacement / weight_sum * np.sqrt(NORMAL_KURTOSIS * curvature_sum / updated_fit.scale) / 2
    if not error > MIN_APPROXIMATION_ERROR:
        return replace(updated_fit, stream_state=state)
    if error > WARNING_APPROXIMATION_ERROR:
        warn(
            "The batches differ so much that the streamed estimates may be far from those of one fit to all the rows, "
            "and their standard errors were widened to match. Shuffle the rows, or fit to a Dask frame.",
            LinferWarning,
        )
    inflation = 1 + error**2
    label = f"widened {np.sqrt(inflation):.3g} times for the stream's approximation"
    robust = RobustCovariance(label, updated_fit.covariance.scale(inflation), updated_fit.df_resid_unseparated)
    return replace(updated_fit, robust=robust, stream_state=state)


def _sum_working_weights(fit: Fit, rows: Dataset) -> Array:
    """Return the sums over ``rows`` of the working weight ``w``, and of ``w c²`` for a bound ``c`` on its log slope."""
    is_power_link = isinstance(fit.family.link, Identity | Power | LogFailure)

    def sum_chunk(chunk: Chunk) -> Array:
        eta = fit.compute_eta(chunk)
        weight = fit.estimate.loss.compute_derivatives(chunk, eta, HessianType.EXPECTED).weight
        assert weight is not None
        weight = weight if weight.ndim == 1 else weight.clip(0).sum(axis=0)  # for softmax, the trace
        slope = MAX_WEIGHT_ELASTICITY / eta if is_power_link else 1.0
        return np.array([chunk.weighted_sum(weight), chunk.weighted_sum(weight * slope**2)])

    return rows.map_reduce(sum_chunk)
