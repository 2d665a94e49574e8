"""The terms of Laplace's approximation that depend on the rows.

``log|H|`` depends on the mode and the shape through the weights. Its derivative in a row's weight is the variance of
that row's linear predictor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...data.rows import Chunk
from ...objective.distributions.base import Distribution
from ...objective.losses import HessianType, Likelihood
from ...runtime import Array
from .dispersion import sum_conditional_likelihood


class RowTerms(NamedTuple):
    """The terms of one chunk, with the prior weights applied.

    Attributes
    ----------
    likelihood
        The result of `sum_conditional_likelihood`.
    scores
        Each row's score.
    eta_slopes, shape_slope
        The partial derivatives of ``log|H|`` in each linear predictor (rows,), and in the shape.
    shape_scores
        The derivative of ``scores`` in the shape, or None if no shape is estimated.
    """

    likelihood: list[Any]
    scores: Array
    eta_slopes: Array
    shape_slope: float
    shape_scores: Array | None


def compute_row_terms(
    loss: Likelihood | Distribution,
    shifted_losses: Sequence[tuple[float, Likelihood]],
    scale: float,
    chunk: Chunk,
    eta: Array,
    variances: Array,
) -> RowTerms:
    """Return the terms at the linear predictor ``eta``, which has the unscaled ``variances``, both (rows,)."""
    if isinstance(loss, Distribution):
        value, score, _, _ = loss.compute_derivatives(chunk, eta, None)
        likelihood = [chunk.weighted_sum(value), np.zeros(0), np.zeros((0, 0))]
        slopes = loss.compute_determinant_slopes(chunk, eta, variances)
        return RowTerms(likelihood, chunk.apply_weights(score), chunk.apply_weights(slopes), 0.0, None)
    value, score, weight_slope, mu = loss.compute_weight_slopes(chunk.y, eta)
    shifts = [
        (factor, shifted.compute_derivatives(chunk, eta, HessianType.OBSERVED)) for factor, shifted in shifted_losses
    ]
    shape_slope = sum(factor * chunk.weighted_sum(variances * shifted.weight) for factor, shifted in shifts)
    shape_scores = (
        chunk.apply_weights(np.add(*(factor * shifted.score for factor, shifted in shifts))) if shifts else None
    )
    return RowTerms(
        sum_conditional_likelihood(loss.family, scale, chunk, mu, chunk.weighted_sum(value)),
        chunk.apply_weights(score),
        chunk.apply_weights(variances * weight_slope),
        shape_slope,
        shape_scores,
    )
