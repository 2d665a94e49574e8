"""Statistics of a fit under a robust loss."""

from __future__ import annotations

import numpy as np

from ..data.rows import Chunk
from ..objective.robust import MEstimatorLoss
from ..runtime import Array
from .fit import Fit

WEIGHT_THRESHOLDS = np.array([0.5, 0.1])


def get_robust_loss(fit: Fit) -> MEstimatorLoss:
    """Return the fit's loss, with its estimated scale."""
    assert isinstance(fit.estimate.loss, MEstimatorLoss)
    return fit.estimate.loss


def get_robust_scale(fit: Fit) -> float:
    """Return the scale of the residuals, which is zero for an exact fit."""
    return 0.0 if fit.estimate.dispersion == 0 else get_robust_loss(fit).scale


def compute_robust_weights(fit: Fit, chunk: Chunk) -> Array:
    """Return the weights ``psi(u) / u``, shape (n,), divided by the weight at ``u = 0``."""
    loss = get_robust_loss(fit)
    residuals = loss.standardise_residuals(chunk, fit.compute_eta(chunk))
    return loss.rho_function.weight(residuals) / loss.rho_function.weight(np.zeros(1))


def count_downweighted(fit: Fit) -> list[float]:
    """Return the number of observations with a robust weight below each of `WEIGHT_THRESHOLDS`."""

    def count_chunk(chunk: Chunk) -> Array:
        return chunk.frequency_weighted_sum(1.0 * (compute_robust_weights(fit, chunk) < WEIGHT_THRESHOLDS[:, None]))

    return list(fit.rows.map_reduce(count_chunk).tolist())
