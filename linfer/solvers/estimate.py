"""The output of a solver, as plain data in the model's coordinates."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ..linalg.gram import Covariance
from ..objective.losses import Loss
from ..runtime import Array


@dataclass(frozen=True, eq=False)
class Separation:
    """The limit in which infinite coefficients fit some rows perfectly.

    Attributes
    ----------
    directions
        One column ``d`` (p,) for each round of detection. ``x'b`` is infinite, with the sign of the first ``x'd`` that
        exceeds 1 in magnitude.
    unbounded
        Mask (p,) of the columns whose estimates do not exist.
    observation_count
        The number of observations that are fitted perfectly.
    lost_rank
        The rank that the design loses without those observations.
    """

    directions: Array
    unbounded: Array
    observation_count: float
    lost_rank: int = 0


@dataclass(frozen=True, eq=False)
class SmoothingEstimate:
    """The smoothing parameters, each kernel's bandwidth, and the deviance and change of each backfitting cycle.

    ``biases`` (p, k) holds the estimated smoothing bias of k smooths, whose squares the covariance includes.
    ``serial_names`` lists the smooths whose basis did not grow because the residuals look autocorrelated.
    """

    sp: Array
    bandwidths: list[float] = field(default_factory=list)
    cycles: list[tuple[float, float]] = field(default_factory=list)
    biases: Array | None = None
    serial_names: list[str] = field(default_factory=list)


class Details:
    """Base class of the record of results that only one solver produces."""


@dataclass(frozen=True, eq=False)
class LikelihoodDetails(Details):
    """Results of maximum likelihood by IRLS.

    Attributes
    ----------
    on_boundary
        Whether a fitted mean is at the edge of its range.
    shape_direction
        If an estimated shape is correlated with the coefficients, the ``u`` that adds ``u u'`` to their covariance.
    """

    on_boundary: bool = False
    shape_direction: Array | None = None


@dataclass(frozen=True, eq=False)
class DescentDetails(Details):
    """The decrease in deviance that a Newton step predicts after a gradient method has stopped."""

    newton_decrement: float


@dataclass(frozen=True, eq=False)
class PerceptronDetails(Details):
    """The number of updates of a perceptron, and whether its classes may be linearly separable."""

    update_count: int
    may_be_separable: bool


DetailsType = TypeVar("DetailsType", bound=Details)


@dataclass(eq=False)
class Estimate:
    """The results that all solvers share, and the ``details`` of one.

    Attributes
    ----------
    coef
        Always finite; zero for an omitted or aliased column.
    cov_unscaled
        The inverse of the Fisher information, including the penalty.
    edf
        Each column's effective degrees of freedom: 1 unless it is penalised, omitted or aliased.
    aliased
        Mask of the columns dropped as linear combinations of the others.
    penalty
        The value added to the deviance at the minimum.
    dispersion
        The factor that scales ``cov_unscaled`` to a covariance, if it is not the Pearson estimate.
    null_space_vector
        A null vector ``v`` of the design, if any, with ``|x'v| > 1`` where ``x'b`` is not estimable.
    """

    coef: Array
    cov_unscaled: Covariance
    loss: Loss
    deviance: float
    edf: Array
    aliased: Array
    history: list[float]
    converged: bool
    penalty: float = 0.0
    dispersion: float | None = None
    null_space_vector: Array | None = None
    separation: Separation | None = None
    smoothing: SmoothingEstimate | None = None
    details: Details | None = None

    def get_details(self, details_type: type[DetailsType]) -> DetailsType:
        """Return ``details``, which the caller knows to be of ``details_type``."""
        assert isinstance(self.details, details_type)
        return self.details

    @property
    def sp(self) -> Array:
        """The smoothing parameters; empty without smooths."""
        return np.empty(0) if self.smoothing is None else self.smoothing.sp

    @property
    def bandwidths(self) -> list[float]:
        """The bandwidth of each kernel smooth."""
        return [] if self.smoothing is None else self.smoothing.bandwidths

    @property
    def criterion(self) -> float:
        """The minimised objective: deviance plus penalty."""
        return self.deviance + self.penalty

    @property
    def params(self) -> Array:
        """The coefficients as reported: NaN where aliased, and infinite under separation."""
        params = np.where(self.aliased, np.nan, self.coef)
        if self.separation is not None:
            params[self.separation.unbounded] = np.nan
            for direction in self.separation.directions.T[::-1]:
                is_infinite = self.separation.unbounded & (direction != 0)
                params[is_infinite] = np.copysign(np.inf, direction[is_infinite])
        return params

    def select(self, columns: slice) -> Estimate:
        """Return the estimate of the coefficients at ``columns`` alone."""
        separation = self.separation and replace(
            self.separation,
            directions=self.separation.directions[columns],
            unbounded=self.separation.unbounded[columns],
        )
        return replace(
            self,
            coef=self.coef[columns],
            cov_unscaled=self.cov_unscaled.select(columns),
            edf=self.edf[columns],
            aliased=self.aliased[columns],
            null_space_vector=None if self.null_space_vector is None else self.null_space_vector[columns],
            separation=separation,
        )
