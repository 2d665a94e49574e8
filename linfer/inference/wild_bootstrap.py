"""The wild cluster bootstrap with the null hypothesis imposed (Cameron, Gelbach and Miller 2008).

Each draw is computed from the clusters' sums alone (Roodman et al. 2019). Outside least squares it perturbs the scores
of the linearised model (Kline and Santos 2012).
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError, check_number
from ..runtime import Array, check_memory, ignore_float_errors
from .covariance.small_sample import ClusterSums, sum_by_cluster
from .fit import Fit
from .requirements import require_valid_inference
from .wald import parse_estimable_hypotheses

WEBB_WEIGHTS = np.sqrt([1.5, 1, 0.5, 0.5, 1, 1.5]) * np.repeat([-1, 1], 3)
MIN_SIGN_CLUSTERS = 6  # with fewer, random signs cannot give a p-value under 0.05
TIE_TOLERANCE = 1e-9  # a draw with equal weights reproduces the statistic, up to rounding error
MAX_DOUBLINGS, BISECTION_COUNT = 30, 30  # in the search for a bound, from one standard error


@ignore_float_errors
def run_wild_bootstrap(fit: Fit, hypotheses: Any, reps: int, alpha: float, seed: int) -> pd.DataFrame:
    """Return the estimate, p-value and inverted interval of each hypothesis, or of each coefficient if None."""
    require_valid_inference(fit, "The wild bootstrap")
    data = fit.require_training_data("The wild bootstrap")
    if not data.covariance.groups or not fit.kind.has_cluster_leverage or data.solver_state is None:
        raise LinferError("The wild bootstrap needs a fit by ols or glm with cluster=, and without random terms.")
    check_number("reps", reps, 1, integer=True)
    check_number("alpha", alpha, 1 / (reps + 1), 1)
    check_number("seed", seed, -1, integer=True)
    sums = sum_by_cluster(fit, data.solver_state, data.covariance.groups, "The wild bootstrap")
    check_memory(
        5 * reps * sum(sums.scores.shape), f"{int(reps):,} draws of {len(sums.scores):,} clusters", "Lower reps."
    )
    weights = draw_weights(len(sums.scores), int(reps), int(seed))
    if hypotheses is None:
        labels, values, directions, null_values = fit.names, fit.estimate.coef, sums.root, np.zeros(len(fit.names))
        is_estimable = fit.finite_mask
    else:
        (labels, values, gradients, null_values), is_estimable = parse_estimable_hypotheses(fit, hypotheses)
        directions = gradients @ sums.root
    table = np.full((len(labels), 4), np.nan)
    for row in np.flatnonzero(is_estimable):
        test, value = _RestrictedTest(sums, directions[row], weights), values[row]
        table[row, 0] = value
        if test.is_defined:
            bounds = (value - test.find_distance(sign, alpha) for sign in (1, -1))
            table[row, 1:] = test.compute_pvalue(value - null_values[row]), *bounds
    return pd.DataFrame(table, labels, ["effect", "pvalue", "ci_lower", "ci_upper"])


def draw_weights(cluster_count: int, reps: int, seed: int) -> Array:
    """Return the weights (draws, clusters), of which the first draw is the data itself.

    They are random signs, or every pattern of signs if ``reps`` allows. Webb's six points, which reject too often with
    six or eight clusters, are used only with fewer.
    """
    if cluster_count >= MIN_SIGN_CLUSTERS and 2**cluster_count <= reps + 1:
        return 1.0 - 2 * (np.arange(2**cluster_count)[:, None] >> np.arange(cluster_count) & 1)
    points = WEBB_WEIGHTS if cluster_count < MIN_SIGN_CLUSTERS else np.array([-1.0, 1.0])
    return np.vstack([np.ones(cluster_count), np.random.default_rng(seed).choice(points, (reps, cluster_count))])


class _RestrictedTest:
    """The bootstrap t test of one whitened ``direction`` (r,), as a function of the estimate's distance from the null.

    The restricted scores are linear in that distance. So is a draw's estimate, and its variance is quadratic.
    """

    def __init__(self, sums: ClusterSums, direction: Array, weights: Array) -> None:
        direction = np.pad(direction, (0, sums.scores.shape[1] - len(direction)))
        loadings = sums.grams @ direction
        self._standard_error = np.linalg.norm(sums.scores @ direction)
        self.is_defined = self._standard_error > TIE_TOLERANCE * np.linalg.norm(sums.scores) * np.linalg.norm(direction)
        scores = np.array([sums.scores, loadings / (direction @ direction)])  # the constant and the linear term
        self._estimates = (scores @ direction) @ weights.T
        residual_scores = weights * (scores @ direction)[:, None] - (weights @ scores) @ loadings.T
        self._variances = np.einsum("arg,brg->abr", residual_scores, residual_scores)

    def compute_pvalue(self, distance: float) -> float:
        powers = np.array([1.0, distance])
        squares = (powers @ self._estimates) ** 2 / np.einsum("a,b,abr->r", powers, powers, self._variances)
        exceeding_count = np.count_nonzero(~(squares < (1 - TIE_TOLERANCE) * (distance / self._standard_error) ** 2))
        return exceeding_count / len(squares)

    def find_distance(self, sign: int, alpha: float) -> float:
        """Return the distance of this ``sign`` at which the p-value falls to ``alpha``; infinite if it never does."""
        inner, outer = 0.0, sign * float(self._standard_error)
        for _ in range(MAX_DOUBLINGS):
            if self.compute_pvalue(outer) <= alpha:
                break
            inner, outer = outer, 2 * outer
        else:
            return sign * np.inf
        for _ in range(BISECTION_COUNT):
            middle = (inner + outer) / 2
            inner, outer = (inner, middle) if self.compute_pvalue(middle) <= alpha else (middle, outer)
        return outer
