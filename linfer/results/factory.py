"""Penalised results classes, and the factory that selects the results class for a fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..inference.fit import Fit
from .classification import SoftmaxResults
from .losses import (
    QuantileProcess,
    QuantileResults,
    RobustResults,
)
from .multi_fit import SeveralResults
from .penalised import Penalised
from .regression import LeastSquaresResults, Results


class PenalisedResults(Penalised, Results):
    """A penalised GLM or additive model."""


class PenalisedLeastSquaresResults(Penalised, LeastSquaresResults):
    """A penalised least squares fit."""


class PenalisedQuantileResults(Penalised, QuantileResults):
    """A penalised quantile regression."""


class PenalisedRobustResults(Penalised, RobustResults):
    """A penalised robust regression."""


class PenalisedSoftmaxResults(Penalised, SoftmaxResults):
    """A penalised softmax regression."""


def create_results(fit: Fit | Mapping[Any, Fit]) -> Any:
    """Create the results for one fit, or for a mapping of fits keyed by response or quantile."""
    if not isinstance(fit, Mapping):
        return fit.kind.create_results(fit)
    results_class = QuantileProcess if isinstance(next(iter(fit)), float) else SeveralResults
    return results_class({key: create_results(single_fit) for key, single_fit in fit.items()})
