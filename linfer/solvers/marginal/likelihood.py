"""The marginal likelihood of a model with smooths or random effects, by Laplace's approximation.

A smooth is a random effect with the precision ``S / scale``, for its ridge penalty ``S``. With ``H`` the penalised
Hessian of the integrated coefficients at their mode, the criterion (``-2 llf``) is ::

    -2 log f(y | coef) + coef' S coef / scale + log|H| - log|S|

(Wood 2011; Bates et al. 2015), which is exact for a linear model. Derivatives are first taken in *relative*
coordinates: the variances divided by the dispersion, the unconstrained shape and the log dispersion.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...linalg.gram import Covariance
from ...linalg.grouped.effects import GroupEffects
from ...objective.extended_families import ExtendedFamily
from ...objective.losses import Likelihood
from ...runtime import Array
from ..smoothing import Smoothing
from .cones import FeasibleSet
from .dispersion import ShapeCoordinate
from .parameters import ParameterLayout

RELATIVE_NOISE = 1e-13  # rounding error of the criterion, relative to the magnitude of its terms
LOG_DENSITY_NOISE = 1e-11  # rounding error of a log density with a large shape
MIN_SCALE_RATIO = 0.02  # limit on the decrease of the dispersion in one step
LOG_SP_MARGIN = 5.0  # narrows the range of ``log sp``, so that the gradient keeps its precision at the bound
SMOOTH_LEVEL_COUNT = 4  # a smooth informs its variance about as this many levels do
SHAPE_STEP = 1e-4  # of the central difference of the weights and scores in the unconstrained shape


class VarianceDerivatives(NamedTuple):
    """Derivatives in k relative variances, at fixed weights.

    Attributes
    ----------
    traces : (k,) array
        The gradient of ``log|H| - log|S|``.
    forces : (k, coefficients) array
        Their product with the mode is minus the penalty's gradient, and ``H⁻¹`` maps them to the mode's derivatives.
    information : (k, k) array
        The expected information.
    """

    traces: Array
    forces: Array
    information: Array


@dataclass(eq=False)
class MarginalEvaluation:
    """The fields of an `Evaluation`, with the ``jacobian`` of the relative coordinates and the information in those."""

    point: Array
    value: float
    noise: float
    gradient: Array
    expected_information: Array
    relative_scales: Array
    feasible_set: FeasibleSet
    jacobian: Array
    relative_expected: Array


class MarginalLikelihood:
    """The parts of the criterion that do not depend on how ``H`` is factorised.

    Attributes
    ----------
    smoothing
        The smooths' penalties in the solver's coordinates. ``sp`` is estimated where ``fixed_sp`` is NaN.
    loss
        The loss, which holds an initial shape.
    is_integrated
        Mask (p,) of the coefficients that are integrated out: all for REML, and otherwise the penalised ones.
    df
        The number of observations that inform the dispersion.
    """

    def __init__(
        self,
        smoothing: Smoothing,
        loss: Likelihood,
        is_restricted: bool,
        gram_diagonal: Array,
        nobs: float,
        groupings: Sequence[GroupEffects] = (),
        coef_count: int = 0,
    ) -> None:
        self.smoothing, self.loss, family = smoothing, loss, loss.family
        self.is_free_sp, self.is_penalised = np.isnan(smoothing.fixed_sp), smoothing.penalised
        self.is_integrated = self.is_penalised | is_restricted
        self.df = nobs - (self.is_integrated & ~self.is_penalised).sum()
        self.shape = ShapeCoordinate(family) if isinstance(family, ExtendedFamily) and family.estimated else None
        smooth_count = int(self.is_free_sp.sum())
        self.layout = ParameterLayout(groupings, smooth_count, bool(self.shape), family.has_scale, coef_count)
        self.sp_bounds = (np.empty(0), np.empty(0))
        if smooth_count:
            _, lower, upper = (values[self.is_free_sp] for values in smoothing.compute_search_range(gram_diagonal))
            self.sp_bounds = (np.exp(lower + LOG_SP_MARGIN), np.exp(upper - LOG_SP_MARGIN))

    def pack_parameters(self, point: Array, sp: Array, scale: float) -> Array:
        """Return ``point``, which holds any relative covariances, with ``sp``, ``scale`` and the initial shape."""
        layout, point = self.layout, point.copy()
        point[layout.smooths], point[layout.scale] = 1 / sp[self.is_free_sp].clip(*self.sp_bounds), 1.0
        point *= max(scale, np.finfo(float).tiny) if layout.has_scale else 1.0
        if self.shape is not None:
            point[layout.shape] = self.shape.from_shape(self.shape.family.unconstrained_shape)
        return point

    def unpack_smoothness(self, point: Array) -> tuple[Array, Array]:
        """Return all the smoothing parameters, and the ridge (p,)."""
        sp = self.smoothing.fixed_sp.copy()
        sp[self.is_free_sp] = self.layout.get_scale(point) / point[self.layout.smooths]
        return sp, sp @ self.smoothing.penalty_diagonals

    def build_loss(self, point: Array, shift: float = 0.0) -> Likelihood:
        """Return the loss at the shape in ``point``, plus ``shift`` on the unconstrained scale."""
        if self.shape is None:
            return self.loss
        shape = self.shape.to_shape(point[self.layout.shape.start])
        return Likelihood(self.shape.family.with_unconstrained_shape(shape + shift))

    def build_final_loss(self, point: Array) -> Likelihood:
        """Return the loss at the estimate ``point``, which has the limiting family at the shape's bound."""
        return Likelihood(self.shape.build_final_family(point[self.layout.shape.start])) if self.shape else self.loss

    def list_shifted_losses(self, point: Array) -> list[tuple[float, Likelihood]]:
        """Return the weights and losses of a central difference in the shape, if that is estimated."""
        signs = (1, -1) if self.shape else ()
        return [(sign / (2 * SHAPE_STEP), self.build_loss(point, sign * SHAPE_STEP)) for sign in signs]

    def differentiate_smooths(self, sp: Array, ridge: Array, coef: Array, inverse: Covariance) -> VarianceDerivatives:
        """Return the derivatives in each free ``1 / sp``. ``inverse`` is the coefficients' block of ``H⁻¹``."""
        slopes = sp[self.is_free_sp, None] ** 2 * self.smoothing.penalty_diagonals[self.is_free_sp]  # of -S
        fractions = np.divide(slopes, ridge, np.zeros(slopes.shape), where=self.is_penalised)
        traces = fractions @ (1 - ridge * inverse.variances)
        return VarianceDerivatives(traces, slopes * coef, inverse.sum_hat_squares(ridge, fractions))

    def embed_information(self, traces: Array, variance_information: Array) -> Array:
        """Return the expected information of all parameters, with the entries of the variances and dispersion set."""
        layout, information = self.layout, np.zeros((self.layout.size, self.layout.size))
        information[layout.variances, layout.variances] = variance_information
        if layout.has_scale:
            index = layout.scale.start
            information[layout.variances, index] = information[index, layout.variances] = traces
            information[index, index] = self.df
        return information

    def convert_average_information(self, evaluation: MarginalEvaluation, products: Array, slopes: Array) -> Array:
        """Return the mean of the observed and the expected information.

        ``products`` is ``forces (S⁻¹ - H⁻¹) forces'``, and ``slopes`` the product of the forces with the mode.
        """
        layout, information = self.layout, evaluation.relative_expected.copy()
        scale = layout.get_scale(evaluation.point)
        information[layout.variances, layout.variances] = products / scale
        if layout.has_scale:
            index = layout.scale.start
            information[layout.variances, index] = information[index, layout.variances] = slopes / scale
        return evaluation.jacobian.T @ information @ evaluation.jacobian

    def convert_derivatives(
        self, point: Array, value: float, gradient: Array, information: Array
    ) -> MarginalEvaluation:
        """Convert derivatives in the relative coordinates to those in ``point``."""
        layout, scale = self.layout, self.layout.get_scale(point)
        jacobian, lower, upper = np.eye(layout.size), np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
        relative_scales, noise = np.zeros(layout.size), RELATIVE_NOISE * (abs(value) + self.df)
        for block in layout.blocks:
            lower[block.parameters] = 0.0 if block.size == 1 else -np.inf
            relative_scales[block.parameters] = 1 / block.level_count
        relative_scales[layout.smooths] = 1 / SMOOTH_LEVEL_COUNT
        upper[layout.smooths], lower[layout.smooths] = scale / self.sp_bounds[0], scale / self.sp_bounds[1]
        relative_scales = np.sqrt(relative_scales * np.abs(information.diagonal())) / scale
        if layout.has_scale:
            jacobian[layout.variances] /= scale
            jacobian[layout.variances, layout.scale.start] = -point[layout.variances] / scale**2
            jacobian[layout.scale, layout.scale], relative_scales[layout.scale] = 1 / scale, 1 / scale
            lower[layout.scale] = MIN_SCALE_RATIO * scale
        if self.shape is not None:
            index = layout.shape.start
            jacobian[index, index] = self.shape.compute_slope(point[index])
            lower[index], upper[index] = self.shape.compute_step_bounds(point[index])
            relative_scales[index] = abs(jacobian[index, index]) * np.sqrt(information[index, index] / self.df)
            noise += LOG_DENSITY_NOISE * self.df
        return MarginalEvaluation(
            point,
            value,
            noise,
            gradient @ jacobian,
            jacobian.T @ information @ jacobian,
            relative_scales,
            FeasibleSet(lower, upper, layout.cones),
            jacobian,
            information,
        )
