"""The standard error of a family's estimated shape."""

from __future__ import annotations

import numpy as np

from ..data.rows import Chunk
from ..objective.extended_families import ExtendedFamily
from ..runtime import Array
from ..solvers.mixed.fitting import MixedState
from ..solvers.nuisance import sum_shape_information
from ..solvers.shape import MEAN_COLUMN, maximise_over_scale
from .fit import Fit
from .statistics import saved_statistic

SHAPE_STEP = 1e-5  # of the central difference that converts from the unconstrained scale


@saved_statistic("shape_se")
def get_shape_standard_error(fit: Fit) -> float:
    """Return the model-based standard error of the shape, or NaN if it is fixed, infinite or from a penalised fit."""
    family = fit.family
    if not (isinstance(family, ExtendedFamily) and family.estimated and np.isfinite(family.shape)):
        return np.nan
    if fit.data is None or fit.data.solver_state is None or fit.penalty_info is not None:
        return np.nan
    above, below = (family.with_unconstrained_shape(family.unconstrained_shape + h) for h in (SHAPE_STEP, -SHAPE_STEP))
    return float(np.sqrt(_compute_variance(fit, family)) * (above.shape - below.shape) / (2 * SHAPE_STEP))


def _compute_variance(fit: Fit, family: ExtendedFamily) -> float:
    """Return the variance of the unconstrained shape: as in glm.nb, or in betareg if it is correlated with the mean."""
    state, rows = fit.require_training_data("A standard error").solver_state, fit.finite_rows
    if isinstance(state, MixedState):
        index = state.optimum.likelihood.layout.shape.start
        return float(state.get_parameter_covariance()[index, index] * state.optimum.jacobian[index, index] ** 2)
    if family.has_correlated_shape:
        cross, information = sum_shape_information(rows, family, fit.compute_eta)
        return float(1 / (information - cross @ fit.estimate.cov_unscaled.matvec(cross)))
    scale = maximise_over_scale(rows, family, fit.scale) if family.has_scale else 1.0

    def sum_information(chunk: Chunk) -> Array:
        derivatives = family.compute_shape_derivatives(chunk.y, chunk.columns[MEAN_COLUMN], chunk.precision, scale)
        return chunk.frequency_weighted_sum(derivatives.information)

    return float(np.linalg.inv(rows.map_reduce(sum_information))[0, 0])
