"""Results of quantile, support vector, robust and nonlinear regression."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import pandas as pd

from ..inference.goodness import compute_rsquared
from ..inference.residuals import Influence
from ..inference.robust import compute_robust_weights, get_robust_scale
from ..inference.support_vectors import find_support_vectors
from ..objective.piecewise import PiecewiseLinear, PiecewiseLinearLoss
from ..objective.robust import MEstimatorLoss, RobustLoss
from ..report import plots
from .analysis import AnalysisResults
from .core import CoreResults
from .lazy import map_by_partition
from .multi_fit import SeveralResults
from .regression import LikelihoodResults
from .terms import TermResults


class CostResults(CoreResults):
    """Results of minimising a loss that assumes no response distribution."""

    @property
    def objective(self) -> float:
        """Total loss, excluding any penalty. For support vector regression, ``|b|² / 2 + C * total loss``."""
        return self._fit.kind.compute_objective(self._fit)

    def plot_diagnostics(self) -> Any:
        """Plot residual pattern, normality and spread, and any robust weights, and return the figure."""
        return plots.plot_diagnostics(self._fit.with_representative_rows())


class QuantileResults(TermResults, CostResults):
    """Results of a quantile regression, or of another piecewise-linear loss."""

    @property
    def _loss(self) -> PiecewiseLinearLoss:
        assert isinstance(self._fit.estimate.loss, PiecewiseLinearLoss)
        return self._fit.estimate.loss

    @property
    def q(self) -> float | None:
        """Quantile level, or None for another piecewise-linear loss."""
        return self._loss.q

    @property
    def loss(self) -> PiecewiseLinear:
        """Piecewise-linear loss applied to each residual."""
        return copy.deepcopy(self._loss.cost)

    def pseudo_rsquared(self) -> float:
        """Return Koenker and Machado's pseudo-R²: 1 minus `objective` over that of the intercept-only fit."""
        return compute_rsquared(self._fit)

    @property
    def scale(self) -> float:
        """Kernel bandwidth used for the default standard errors."""
        return self._loss.bandwidth


class QuantileProcess(SeveralResults):
    """Results for several quantiles. ``fit[0.5]`` selects one, and ``params`` has one column per quantile."""

    def plot(self, terms: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Plot each coefficient against ``q`` with its confidence band, and return the figure."""
        return plots.plot_quantile_process({q: results._fit for q, results in self._parts.items()}, terms, alpha, ax)

    plot_coefficients = plot


class SupportVectorResults(CostResults):
    """Results of a linear support vector regression.

    The ridge penalty biases the estimates, so there are no standard errors or tests.
    """

    @property
    def support(self) -> pd.Index:
        """Index labels of the support vectors: the rows on or outside the epsilon tube, which determine the fit."""
        fit = self._fit
        return fit.require_in_memory_data("The support").model_frame.index[find_support_vectors(fit)]


class Reweighted(CostResults):
    """Results of an M-estimator: the robust weights, loss and scale."""

    @property
    def weights(self) -> pd.Series:
        """Robust weight ``psi(u) / u`` of each row: 1 for full weight, and 0 for a rejected row."""
        return self._map_rows(partial(compute_robust_weights, self._fit.with_rows(None, None)))

    @property
    def loss(self) -> RobustLoss:
        """Robust loss function."""
        assert isinstance(self._fit.estimate.loss, MEstimatorLoss)
        return copy.copy(self._fit.estimate.loss.rho_function)

    @property
    def scale(self) -> float:
        """Robust estimate of the residual standard deviation."""
        return get_robust_scale(self._fit)


class RobustResults(TermResults, Reweighted):
    """Results of a robust regression."""


class RobustNonlinearResults(AnalysisResults, Reweighted):
    """Results of a nonlinear regression with a robust loss."""


class NonlinearResults(LikelihoodResults):
    """Results of nonlinear least squares. Standard errors and bands use the linearisation at the estimate."""

    @property
    def ssr(self) -> float:
        """Weighted sum of squared residuals."""
        return self.deviance

    @property
    def rsquared(self) -> float:
        """1 minus the ratio of `ssr` to the centred total sum of squares. It can be negative for a nonlinear model."""
        return compute_rsquared(self._fit)

    @property
    def resid_pearson(self) -> pd.Series:
        """Residuals multiplied by the square roots of their weights."""
        return self._compute_residuals("pearson")

    @map_by_partition
    def get_influence(self) -> Influence:
        """Return the linearised model's leverage, Cook's distance and related measures. Call ``summary_frame()``."""
        return Influence(self._fit)

    def plot_diagnostics(self) -> Any:
        """Plot residual pattern, normality, spread and influence, and return the figure."""
        return plots.plot_diagnostics(self._fit.with_representative_rows())
