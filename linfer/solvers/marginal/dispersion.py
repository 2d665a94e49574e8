"""The conditional log-likelihood as a function of a family's shape and dispersion."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.rows import Chunk
from ...objective.extended_families import ExtendedFamily
from ...objective.families import Family
from ...runtime import Array

LOG_SCALE_STEP = 1e-4  # of the central difference, for a family without analytic derivatives
SHAPE_MARGIN = 0.05  # keeps the unconstrained shape inside its search bounds
MAX_SHAPE_STEP = 2.0  # in one iteration, on the unconstrained scale


class ShapeCoordinate:
    """The parameter for an estimated shape: its reciprocal if a limiting family exists, as for the negative binomial.

    That makes the limit a bound at a finite distance. Any other shape keeps its unconstrained value.
    """

    def __init__(self, family: ExtendedFamily) -> None:
        self.family, self._is_reciprocal = family, family.has_limiting_family
        self.shape_bounds = (family.search_bounds[0] + SHAPE_MARGIN, family.search_bounds[1] - SHAPE_MARGIN)

    def from_shape(self, shape: float) -> float:
        shape = float(np.clip(shape, *self.shape_bounds))
        return float(np.exp(-shape)) if self._is_reciprocal else shape

    def to_shape(self, value: float) -> float:
        return float(-np.log(value)) if self._is_reciprocal else value

    def compute_slope(self, value: float) -> float:
        """Return the derivative of the unconstrained shape in the parameter."""
        return -1 / value if self._is_reciprocal else 1.0

    def compute_step_bounds(self, value: float) -> tuple[float, float]:
        if self._is_reciprocal:
            return self.from_shape(np.inf), self.from_shape(-np.inf)
        return self.from_shape(value - MAX_SHAPE_STEP), self.from_shape(value + MAX_SHAPE_STEP)

    def build_final_family(self, value: float) -> ExtendedFamily:
        """Return the family at the estimate, which is the limiting family at the bound."""
        is_limit = self._is_reciprocal and value <= self.from_shape(np.inf)
        self.family.check_shape_estimate(self.to_shape(value))
        return self.family.with_unconstrained_shape(self.family.search_bounds[1] if is_limit else self.to_shape(value))


def sum_conditional_likelihood(family: Family, scale: float, chunk: Chunk, mu: Array, deviance: float) -> list[Any]:
    """Return ``-2 log f(y | mu)``, its gradient and its information in the shape and the log dispersion.

    Without either parameter the value is the chunk's ``deviance``, which differs by a constant. A quasi family has the
    extended quasi-likelihood. Weights divide the dispersion, where there is one.
    """
    if isinstance(family, ExtendedFamily) and family.estimated:
        log_density, score, _, _ = family.compute_shape_derivatives(chunk.y, mu, chunk.precision, scale)
        outer_products = score[:, None] * score / (1.0 if family.has_scale else chunk.precision)
        return [chunk.frequency_weighted_sum(values) for values in (-2 * log_density, -2 * score, 2 * outer_products)]
    if not family.has_scale:
        return [deviance, np.zeros(0), np.zeros((0, 0))]
    count = chunk.frequency_weighted_sum(np.ones(chunk.size))

    def compute_value(trial_scale: float) -> float:
        if not family.has_likelihood:
            return deviance / trial_scale + count * np.log(trial_scale)
        return -2 * chunk.frequency_weighted_sum(family.log_density(chunk.y, mu, 1.0, trial_scale / chunk.precision))  # type: ignore[arg-type]

    value, forward, backward = (compute_value(scale * np.exp(step)) for step in (0, LOG_SCALE_STEP, -LOG_SCALE_STEP))
    return [value, np.array([(forward - backward) / (2 * LOG_SCALE_STEP)]), np.array([[count]])]
