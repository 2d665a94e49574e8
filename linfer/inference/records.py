"""The records that a `Fit` holds besides its specification and estimate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..data.model_frame import ModelFrame
from ..data.rows import Dataset
from ..data.snapshot import BufferSnapshot
from ..linalg.gram import Covariance
from ..runtime import Array
from ..solvers.problem import Problem, SolverState
from .covariance.moments import ClusterMoments


@dataclass(eq=False)
class CovarianceChoice:
    """A ``cov_type`` with its options. ``groups`` holds each clustering's codes for the rows of the fit.

    ``periods`` holds each row's period, for a panel's estimators.
    """

    kind: str = "nonrobust"
    groups: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    periods: Any = None


@dataclass(eq=False)
class TrainingData:
    """The part of a fit that holds the training rows. It is pickled, but never saved.

    For a Dask frame, ``model_frame`` holds only representative rows, and ``distinct`` holds the distinct values of
    each smooth's arguments.
    """

    model_frame: ModelFrame
    problem: Problem
    solver_state: SolverState | None
    covariance: CovarianceChoice = field(default_factory=CovarianceChoice)  # reused by refits
    distinct: dict[str, list[Any]] | None = None
    snapshot: BufferSnapshot | None = None

    def map_rows(self, function: Callable[[ModelFrame, Dataset], Any]) -> Any:
        """Return the sum of ``function`` over the partitions, or its value on all rows if they are in memory."""
        return self.problem.rows.map_with_model_frame(function, self.model_frame)

    def compute_column(self, function: Callable[[ModelFrame], Array]) -> Any:
        """Return ``function`` of the rows' model frame as a column for `Dataset.with_columns`."""
        return self.problem.rows.compute_model_frame_column(function, self.model_frame)


@dataclass(eq=False)
class RobustCovariance:
    """A covariance other than the model-based one, and the denominator degrees of freedom of its tests.

    With ``is_small_sample``, they apply even if the dispersion is known. ``moments`` gives them by contrast.
    """

    label: str
    covariance: Covariance
    df: float
    is_small_sample: bool = False
    moments: ClusterMoments | None = None


@dataclass(frozen=True, eq=False)
class StreamState:
    """The distance of a streamed estimate ``b`` from the points ``b_t`` at which batches gave information ``H_t``.

    Attributes
    ----------
    displacement, squared_displacement
        ``sum(H_t (b - b_t))``, (p,), and ``sum((b - b_t)' H_t (b - b_t))``.
    weight_sums
        The sums of the rows' working weights, and of those times their squared logarithmic slopes.
    """

    displacement: Array
    squared_displacement: float
    weight_sums: Array


@dataclass(eq=False)
class PenaltyInfo:
    """The penalty of a fit, which determines the inference that is still valid.

    Attributes
    ----------
    kind
        ``"penalised"`` has no standard errors; ``"posterior"`` has the ridge's posterior intervals; ``"refit"`` has
        standard errors that ignore the selection; ``"debiased"`` has valid tests.
    reported_mask
        For a refit, the selected columns.
    """

    kind: str
    description: str
    alpha: float
    penalised_mask: Array
    reported_mask: Array | None = None
    supports_prediction: bool = True
