"""The cumulative link model (McCullagh 1980): ``P(y <= k) = F(threshold_k - eta)``."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from ...runtime import Array
from ..links import LINKS, Link
from ..losses import Observations
from .base import MAIN_PART, Average, Distribution, LogDensity, Parameter, Start, UnitScale

THRESHOLD_PART = "thresholds"
RATIO_NAMES = {  # of an exponentiated coefficient and threshold, by link
    "logit": ("odds ratio", "odds"),
    "cloglog": ("inverse hazard ratio", "cumulative hazard"),
}


@dataclass(eq=False)
class Ordinal(Distribution):
    """The response is the index of a level. The predictors are ``eta`` and each threshold."""

    link: Link
    levels: list[Any]

    has_thresholds = is_discrete = True

    @cached_property
    def parameters(self) -> list[Parameter]:  # type: ignore[override]
        family, threshold_family = (
            UnitScale(self.link, name) for name in RATIO_NAMES.get(self.link.name, (None, None))
        )
        labels = [f"{low}|{high}" for low, high in pairwise(self.levels)]
        return [
            Parameter(MAIN_PART, None, family),
            *(Parameter(THRESHOLD_PART, label, threshold_family) for label in labels),
        ]

    @property
    def name(self) -> str:
        return f"Ordinal ({self.link.name})"

    @property
    def output_labels(self) -> list[Any]:
        return self.levels

    def _evaluate_bound(self, eta: Array, positions: Array, is_finite: Array) -> tuple[Array, Array, Array, Array]:
        """Return ``F``, ``1 - F``, and two derivatives at a threshold. The derivatives are 0 unless ``is_finite``."""
        cdf, complement, density, slope = self.link.differentiate_inverse(eta.take(positions, mode="clip") - eta[0])
        return cdf, complement, density * is_finite, slope * is_finite

    def compute_log_density(self, rows: Observations, eta: Array, needs_information: bool) -> LogDensity:
        (count, size), level = eta.shape, rows.y.astype(np.intp)
        has_lower, has_upper, indices = level > 0, level < count - 1, np.arange(size)
        lower, upper = np.maximum(level, 1), np.minimum(level + 1, count - 1)  # the predictors of the two thresholds
        lower_positions, upper_positions = lower * size + indices, upper * size + indices
        lower_cdf, lower_complement, lower_density, lower_slope = self._evaluate_bound(eta, lower_positions, has_lower)
        upper_cdf, upper_complement, upper_density, upper_slope = self._evaluate_bound(eta, upper_positions, has_upper)
        # F(u) - F(l) = F(u) (1 - F(l)) - F(l) (1 - F(u)), which does not cancel in either tail.
        probability = np.maximum(upper_cdf, ~has_upper) * np.maximum(lower_complement, ~has_lower)
        probability -= lower_cdf * upper_complement * (has_lower & has_upper)
        inverse = 1 / probability
        lower_score, upper_score = -lower_density * inverse, upper_density * inverse
        score, positions = np.zeros((count, size)), (lower_positions, upper_positions)
        score[0] = -lower_score - upper_score
        score.ravel()[lower_positions] = lower_score
        score.ravel()[upper_positions] += upper_score
        if not needs_information:
            return LogDensity(np.log(probability), score, None)

        weights = (lower_score**2 + lower_slope * inverse, upper_score**2 - upper_slope * inverse)
        cross_weight, weight = lower_score * upper_score, np.zeros((count * (count + 1) // 2, size))
        weight[0] = weights[0] + weights[1] + 2 * cross_weight
        row_starts = np.arange(count) * np.arange(1, count + 1) // 2 * size  # of the lower triangle
        weight.ravel()[row_starts[upper] + lower_positions] = cross_weight
        for predictor, bound_positions, bound_weight in zip((lower, upper), positions, weights, strict=True):
            starts = row_starts[predictor]
            weight.ravel()[starts + bound_positions] += bound_weight
            weight.ravel()[starts + indices] -= bound_weight + cross_weight
        return LogDensity(np.log(probability), score, weight)

    def list_starts(self, average: Average) -> list[Start]:
        cumulative = average(lambda chunk: chunk.y <= np.arange(len(self.levels) - 1)[:, None])
        return [Start(np.append(0.0, self.link(cumulative)))]

    def _compute_cumulative(self, eta: Array) -> Array:
        """Return ``P(y <= k)`` for k from -1 to the last level, (levels + 1, n)."""
        return np.vstack([np.zeros(eta.shape[1]), self.link.inverse(eta[1:] - eta[0]), np.ones(eta.shape[1])])

    def compute_mean(self, rows: Observations, eta: Array) -> Array:
        probabilities = np.diff(self._compute_cumulative(eta), axis=0)
        return np.where((probabilities < 0).any(axis=0), np.nan, probabilities)  # thresholds can cross beyond the data

    def get_mean_link(self) -> Link:
        return LINKS["logit"]

    def compute_cdf(self, rows: Observations, eta: Array, values: Array) -> Array:
        return self._compute_cumulative(eta)[(values + 1).astype(np.intp), np.arange(len(values))]

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Array) -> Array:
        return (self._compute_cumulative(eta)[1:-1] < rng.random(eta.shape[1])).sum(axis=0).astype(float)
