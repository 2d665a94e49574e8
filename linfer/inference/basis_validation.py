"""Grouped cross-validation of a basis dimension.

Rows that share a value of a smooth's argument often share other causes too, and a large basis fits that shared noise
as if it were signal. Holding out whole groups of such rows, or declared clusters, exposes this.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..data.model_frame import ModelFrame
from ..data.rows import Chunk, Dataset
from ..data.sketches import MAX_SKETCH_VALUES, DistinctValueSketch
from ..formula.smooth_terms import SmoothTerm
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import QuadraticApproximation
from ..objective.losses import HessianType, Loss
from ..runtime import Array, ignore_float_errors
from ..solvers.irls import RowObjective
from .fit import Fit
from .tied_values import count_distinct_points, merge_near_ties

FOLD = "~validation fold"
FOLD_COUNT = 10
MIN_TIED_FRACTION = 0.05  # of the rows; fewer ties cannot affect the choice of k
MIN_GAIN = 0.5  # in simulation, accepts under 10% of growth for noise and about 90% for real structure
MAX_EDF_PER_POINT = 0.8
MARGIN_STRIDES = (1, 3, 7, 9)  # coprime with FOLD_COUNT, so neighbours along any argument get different folds
DAMPING = 1e-9  # relative to the full information; a level that only one fold has keeps its coefficient


def list_distinct_values(fit: Fit, smooth: SmoothTerm) -> list[Array]:
    """Return the sorted distinct values of each argument of ``smooth``, or a fixed sample if too many."""
    data = fit.require_training_data("The basis dimension check")
    if data.distinct is not None:
        return [values.ravel() for values in data.distinct[smooth.name][: len(smooth.arguments)]]
    columns, size = data.model_frame.columns, data.model_frame.size
    return [DistinctValueSketch.from_values(factor.evaluate(columns, size)).values for factor in smooth.arguments]


def count_tied_groups(fit: Fit, smooth: SmoothTerm) -> int:
    """Return the number of distinct points among the arguments of ``smooth``."""
    data = fit.require_training_data("The basis dimension check")
    if data.distinct is not None:
        sketch = data.distinct[smooth.name][-1]
        if sketch.shape[-1] < MAX_SKETCH_VALUES:  # exact, although partitions may share values
            return count_distinct_points(list(np.atleast_2d(sketch)))

    def count_in_partition(model_frame: ModelFrame, rows: Dataset) -> int:
        values = (factor.evaluate(model_frame.columns, model_frame.size) for factor in smooth.arguments)
        return count_distinct_points([np.asarray(coordinate, float) for coordinate in values])

    return int(data.map_rows(count_in_partition))


def has_grouped_rows(fit: Fit, smooth: SmoothTerm) -> bool:
    """Return whether the fit declares clusters, or enough rows share their values of the smooth's arguments."""
    if fit.require_training_data("The basis dimension check").covariance.groups:
        return True
    return count_tied_groups(fit, smooth) < (1 - MIN_TIED_FRACTION) * fit.nobs


def is_interpolating(fit: Fit, smooth: SmoothTerm) -> bool:
    """Return whether a surface nearly interpolates its distinct points.

    It then oscillates between them. Cross-validation misses this, since without a fold the penalty determines the fit.
    """
    edf = fit.estimate.edf[fit.spec.get_term(smooth.name).columns].sum()
    return len(smooth.arguments) > 1 and bool(edf > MAX_EDF_PER_POINT * count_tied_groups(fit, smooth))


def sum_within_cluster_squares(fit: Fit) -> float:
    """Return the weighted sum of squared residuals about their means in the first declared clustering, in memory."""
    codes = next(iter(fit.require_in_memory_data("The basis dimension check").covariance.groups.values()))
    residuals, weights = fit.rows.map_concatenate(
        lambda c: np.array([c.y - fit.family.link.inverse(fit.compute_eta(c)), c.apply_weights(np.ones(c.size))])
    )
    means = np.bincount(codes, weights * residuals)[codes] / np.bincount(codes, weights)[codes]
    return float(weights @ (residuals - means) ** 2)


@ignore_float_errors
def compute_held_out_deviances(fit: Fit, smooth: SmoothTerm, loss: Loss) -> Array:
    """Return each fold's held-out deviance under ``loss``, at the fit's smoothing parameters.

    The fit without a fold is one Newton step from the full fit, which is exact for least squares. The result has
    `FOLD_COUNT` entries for each declared clustering, or for the groups of tied rows if none is declared.
    """
    data = fit.require_training_data("The basis dimension check")
    if data.solver_state is None or data.solver_state.penalty.ridge is None:
        return np.full(FOLD_COUNT * max(len(data.covariance.groups), 1), np.inf)
    state, deviances = data.solver_state, []
    for labels in data.covariance.groups.values() or [_rank_rows(fit, smooth)]:
        rows = fit.rows.with_columns({FOLD: labels})
        if fit.estimate.separation is not None:
            rows = rows.filter(lambda chunk: np.isfinite(fit.compute_eta(chunk)))
        rows = state.add_random_offset(rows.with_design(state.rows.design))
        tasks = [partial(_evaluate_fold, rows, fold, loss, state.coef) for fold in range(FOLD_COUNT)]
        approximations = rows.run_with_shared_passes(tasks, "Folds")
        deviances += [
            _approximate_held_out_deviance(held_out, approximations, data.solver_state.penalty.ridge)
            for held_out in approximations
        ]
    return np.array(deviances)


def has_lower_held_out_deviance(deviances: Array, baseline: Array) -> bool:
    """Return whether ``deviances`` are lower than ``baseline`` by `MIN_GAIN` standard errors over the folds."""
    gains = baseline - deviances
    return bool(np.isfinite(gains).all() and gains.mean() > MIN_GAIN * gains.std(ddof=1) / np.sqrt(len(gains)))


def _rank_rows(fit: Fit, smooth: SmoothTerm) -> Any:
    """Return a column of integers that is equal for tied rows, and consecutive for neighbouring values."""
    distinct = [merge_near_ties(values) for values in list_distinct_values(fit, smooth)]

    def compute_ranks(model_frame: ModelFrame) -> Array:
        values = (factor.evaluate(model_frame.columns, model_frame.size) for factor in smooth.arguments)
        ranks = (np.searchsorted(starts, x, "right") - 1 for starts, x in zip(distinct, values, strict=True))
        return sum(rank * MARGIN_STRIDES[i % len(MARGIN_STRIDES)] for i, rank in enumerate(ranks))  # type: ignore[return-value]

    return fit.require_training_data("The basis dimension check").compute_column(compute_ranks)


def _evaluate_fold(rows: Dataset, fold: int, loss: Loss, coef: Array) -> QuadraticApproximation | None:
    """Return the quadratic approximation of the deviance of ``fold`` at ``coef``, or None if the fold is empty."""

    def is_in_fold(chunk: Chunk) -> Array:
        return chunk.columns[FOLD] % FOLD_COUNT == fold

    fold_rows = rows.filter(is_in_fold)
    return RowObjective(fold_rows, loss).evaluate(coef, HessianType.EXPECTED) if fold_rows.size else None


def _approximate_held_out_deviance(
    held_out: QuadraticApproximation | None, approximations: list[QuadraticApproximation | None], ridge: Array
) -> float:
    """Return the quadratic approximation of one fold's deviance, at the penalised minimum of the other folds."""
    if held_out is None:
        return 0.0
    training = [
        approximation for approximation in approximations if approximation is not None and approximation is not held_out
    ]
    gram = sum((approximation.gram for approximation in training), held_out.gram.scale(DAMPING))
    score = sum(approximation.score for approximation in training) - ridge * held_out.coef
    try:
        change = gram.add_diagonal(ridge).solve(score)
    except NotPositiveDefiniteError:
        return np.inf
    return float(held_out.deviance + change @ (held_out.gram.matvec(change) - 2 * held_out.score))
