"""Maximum likelihood for a family's *auxiliary* parameters: its unconstrained shape, then any log dispersion."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..data.rows import Chunk, Dataset
from ..linalg.gram import BlockGram, QuadraticApproximation
from ..objective.extended_families import ExtendedFamily, ShapeDerivatives
from ..objective.families import Family
from ..objective.losses import HessianType, Likelihood
from ..runtime import Array
from . import newton
from .irls import BOUNDARY_TOLERANCE, NEGLIGIBLE_CHI_SQUARE, RowObjective

MEAN_COLUMN = "~mean"
SEARCH_RADIUS = 20  # half-width of the search box around the starting value
GRADIENT_TOLERANCE = 1e-6  # stopping rule of the Newton search
LIMIT_RADIUS = 8  # a shape this close to its upper bound is compared with the limiting family
BOUND_MARGIN = 1e-2  # keeps the search below the upper bound
LOG_DENSITY_NOISE = 1e-12  # rounding error of one log density
LIMIT_TOLERANCE = 1e-8  # the limit is preferred unless its log-likelihood is lower by more than this


def with_means(rows: Dataset, family: Family, coef: Array) -> Dataset:
    """Return ``rows`` with the fitted means in column `MEAN_COLUMN`, so that later passes need no design matrix."""
    return rows.with_columns(
        {MEAN_COLUMN: rows.compute_column(lambda chunk: family.link.inverse(chunk.compute_eta(coef)))}
    )


def sum_log_density(rows: Dataset, family: Family, scale: float) -> float:
    """Return the log-likelihood at dispersion ``scale``; ``rows`` must have the column `MEAN_COLUMN`."""

    def sum_chunk(chunk: Chunk) -> float:
        trials = chunk.trials
        weight = chunk.precision if trials is None else trials
        log_density = family.log_density(chunk.y, chunk.columns[MEAN_COLUMN], weight, scale)
        return chunk.frequency_weighted_sum(log_density if trials is None else log_density * chunk.precision / trials)

    return float(rows.map_reduce(sum_chunk))


def maximise_over_scale(rows: Dataset, family: Family, start: float) -> float:
    """Return the maximum likelihood dispersion, searching from ``start``."""
    objective = newton.compute_finite_differences(lambda point: -sum_log_density(rows, family, float(np.exp(point[0]))))
    log_start = np.log([start])
    return float(
        np.exp(
            newton.minimise_in_box(
                objective, log_start, log_start - SEARCH_RADIUS, log_start + SEARCH_RADIUS, GRADIENT_TOLERANCE
            )[0]
        )
    )


def is_near_limit(family: ExtendedFamily, shape: float) -> bool:
    """Return whether the unconstrained ``shape`` is so large that the limiting family may fit better."""
    return family.has_limiting_family and shape > family.search_bounds[1] - LIMIT_RADIUS


def _unpack_auxiliary(family: ExtendedFamily, auxiliary: Array) -> tuple[ExtendedFamily, float]:
    """Return the family and the dispersion that ``auxiliary`` represents."""
    return family.with_unconstrained_shape(auxiliary[0]), float(np.exp(auxiliary[1])) if family.has_scale else 1.0


def _get_likelihood_multiplier(rows: Dataset, family: Family) -> float:
    """Return the mean factor by which the weights multiply a log density: 1 if they divide a dispersion instead."""
    return 1.0 if family.has_scale else rows.weight_sum / rows.nobs


def _sum_derivatives(chunk: Chunk, derivatives: ShapeDerivatives) -> list[Array]:
    """Return the log-likelihood of ``chunk``, and its score and information in the auxiliary parameters."""
    return [chunk.frequency_weighted_sum(values) for values in derivatives[:3]]


def maximise_over_shape(rows: Dataset, family: ExtendedFamily, start: Array) -> Array:
    """Return the auxiliary parameters that maximise the likelihood at the means in `MEAN_COLUMN`."""
    multiplier = _get_likelihood_multiplier(rows, family)  # the tolerances apply to weights with a mean of 1

    def compute_derivatives(auxiliary: Array) -> newton.ValueGradientHessian:
        trial_family, scale = _unpack_auxiliary(family, auxiliary)

        def sum_chunk(chunk: Chunk) -> list[Array]:
            mu = chunk.columns[MEAN_COLUMN]
            return _sum_derivatives(chunk, trial_family.compute_shape_derivatives(chunk.y, mu, chunk.precision, scale))

        log_likelihood, score, information = (total / multiplier for total in rows.map_reduce(sum_chunk))
        return -log_likelihood if np.isfinite(log_likelihood) else np.inf, -score, information

    lower, upper = start - SEARCH_RADIUS, start + SEARCH_RADIUS
    lower[0], upper[0] = family.search_bounds
    interior_start = np.append(upper[0] - LIMIT_RADIUS, start[1:]) if start[0] >= upper[0] else start
    point = newton.minimise_in_box(compute_derivatives, interior_start, lower, upper - BOUND_MARGIN, GRADIENT_TOLERANCE)
    if not is_near_limit(family, point[0]):
        return point
    limit = np.append(upper[0], point[1:])
    at_limit, at_point = (sum_log_density(rows, *_unpack_auxiliary(family, values)) for values in (limit, point))
    return limit if at_limit >= at_point - LIMIT_TOLERANCE * multiplier else point


@dataclass(eq=False)
class JointApproximation(QuadraticApproximation):
    """An approximation of ``-2 llf``, with the family's deviance at the same point."""

    family_deviance: float = np.inf


@dataclass(eq=False)
class JointObjective(RowObjective):
    """``-2 llf`` as a function of the coefficients followed by the auxiliary parameters."""

    loss: Likelihood

    reuse_hessian = False
    max_relative_decrease = np.inf  # the value has an arbitrary origin

    def get_decrement_noise_floor(self, approximation: QuadraticApproximation) -> float:
        return NEGLIGIBLE_CHI_SQUARE * _get_likelihood_multiplier(self.rows, self.loss.family)

    def get_deviance_noise_floor(self, approximation: QuadraticApproximation) -> float:
        noise_per_observation = LOG_DENSITY_NOISE * _get_likelihood_multiplier(self.rows, self.loss.family)
        return noise_per_observation * self.rows.nobs + super().get_deviance_noise_floor(approximation)

    def evaluate(self, coef: Array, hessian: HessianType | BlockGram) -> JointApproximation:
        """Return the approximation at ``coef``. The clipped Hessian is block diagonal, so it is positive definite."""
        assert isinstance(hessian, HessianType) and isinstance(self.loss.family, ExtendedFamily)
        mean_coef, auxiliary = np.split(coef, [self.rows.design.size])
        lower, upper = self.loss.family.search_bounds
        if not lower < auxiliary[0] < upper:
            return JointApproximation(coef, np.inf, np.zeros(len(coef)), BlockGram.zeros(0, None))
        family, scale = _unpack_auxiliary(self.loss.family, auxiliary)
        loss = Likelihood(family)

        def sum_chunk(chunk: Chunk) -> list[object]:
            eta = chunk.compute_eta(mean_coef)
            mu, mean_part = family.link.inverse(eta), loss.compute_derivatives(chunk, eta, hessian)
            shape_part = family.compute_shape_derivatives(chunk.y, mu, chunk.precision, scale)
            cross = shape_part.cross_information * family.link.slope(eta, mu)
            return [
                *_sum_derivatives(chunk, shape_part),
                chunk.X.rmatvec(cross if chunk.frequency is None else cross * chunk.frequency),
                chunk.weighted_sum(mean_part.value) if mean_part.boundary_distance > 0 else np.inf,
                chunk.X.rmatvec(chunk.apply_weights(mean_part.score)),
                chunk.X.compute_gram_blocks(chunk.compute_working_weights(mean_part.weight)),
                mean_part.boundary_distance < BOUNDARY_TOLERANCE,
            ]

        log_likelihood, shape_score, information, cross, deviance, mean_score, gram_blocks, near_boundary = (
            self.rows.map_reduce(sum_chunk)
        )
        if hessian is not HessianType.OBSERVED:
            cross, information = 0 * cross, np.diag(np.abs(information.diagonal()) + np.abs(shape_score))
        gram = self.rows.design.compute_gram(gram_blocks).scale(1 / scale).append_columns(cross, information)
        score = np.append(mean_score / scale, shape_score)
        value = -2 * log_likelihood if np.isfinite(log_likelihood + deviance + score.sum()) else np.inf
        return JointApproximation(coef, value, score, gram, True, bool(near_boundary), float(deviance))
