"""Support vectors of a support vector regression."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..data.rows import Chunk
from ..objective.piecewise import PiecewiseLinearLoss
from ..runtime import Array
from .fit import Fit

TUBE_TOLERANCE = 1e-7  # relative to epsilon: the solver's error in a residual on the tube
ROUNDING_TOLERANCE = 1e-12  # relative to the fitted value


def find_support_vectors(fit: Fit) -> Array:
    """Return a mask (n,) of the rows on or outside the epsilon tube."""
    return fit.rows.map_concatenate(partial(_is_support_vector, fit))


def count_support_vectors(fit: Fit) -> int:
    """Return the number of rows on or outside the epsilon tube."""
    return int(fit.rows.map_reduce(lambda chunk: np.count_nonzero(_is_support_vector(fit, chunk))))


def _is_support_vector(fit: Fit, chunk: Chunk) -> Array:
    eta, loss = fit.compute_eta(chunk), fit.estimate.loss
    assert isinstance(loss, PiecewiseLinearLoss) and loss.epsilon is not None
    return np.abs(chunk.y - eta) >= loss.epsilon * (1 - TUBE_TOLERANCE) - ROUNDING_TOLERANCE * np.abs(eta)
