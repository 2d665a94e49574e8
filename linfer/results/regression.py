"""Results of least squares, GLMs and additive models."""

from __future__ import annotations

import copy
from typing import Any, Self

import pandas as pd

from ..inference import diagnostics
from ..inference.goodness import (
    compute_adjusted_rsquared,
    compute_aic,
    compute_bic,
    compute_rsquared,
    get_log_likelihood,
    get_null_deviance,
    get_null_log_likelihood,
    get_pearson_chi2,
    get_total_sum_of_squares,
)
from ..inference.residuals import Influence
from ..inference.shape import get_shape_standard_error
from ..inference.stream import update_with_batch
from ..inference.wald import Test, test_overall
from ..inference.wild_bootstrap import run_wild_bootstrap
from ..objective.families import Family
from ..report import plots
from .analysis import AnalysisResults
from .checking import DistributionChecks
from .lazy import map_by_partition
from .terms import TermResults


class LikelihoodResults(AnalysisResults):
    """Deviance, log-likelihood and information criteria, and updates from batches of rows."""

    @property
    def deviance(self) -> float:
        """Weighted sum of the unit deviances. For least squares, the residual sum of squares."""
        return self._fit.estimate.deviance

    @property
    def null_deviance(self) -> float:
        """Deviance of the intercept-only model, refitted with the offset."""
        return get_null_deviance(self._fit)

    @property
    def llf(self) -> float:
        """Log-likelihood, as computed by R. NaN for a quasi family."""
        return get_log_likelihood(self._fit)

    @property
    def llnull(self) -> float:
        """Log-likelihood of the intercept-only model."""
        return get_null_log_likelihood(self._fit)

    @property
    def aic(self) -> float:
        """Akaike information criterion, ``-2 llf + 2 k``. ``k`` includes an estimated dispersion or shape."""
        return compute_aic(self._fit)

    @property
    def bic(self) -> float:
        """Bayesian information criterion, ``-2 llf + k log(nobs)``."""
        return compute_bic(self._fit)

    def pseudo_rsquared(self, kind: str = "mcfadden") -> float:
        """Return a pseudo-R².

        Parameters
        ----------
        kind : {"mcfadden", "cox_snell", "nagelkerke", "deviance"}
            The definition. McFadden's is ``1 - llf / llnull``.
        """
        return diagnostics.compute_pseudo_rsquared(self._fit, kind)

    def partial_fit(
        self, batch: Any, *, offset: Any = None, exposure: Any = None, weights: Any = None, freq_weights: Any = None
    ) -> Self:
        """Return new results updated with a batch of rows. For a model fitted to arrays, pass ``(y, X)``.

        The initial fit must use ``method="sgd"`` or ``"gd"``, and its data must contain every factor level. The step
        is scaled by the inverse of the accumulated information, so it decreases as rows are added. No rows are stored.
        """
        row_options = {"offset": offset, "exposure": exposure, "weights": weights, "freq_weights": freq_weights}
        return type(self)(update_with_batch(self._fit, batch, row_options))


class Results(TermResults, LikelihoodResults, DistributionChecks):
    """Results of a GLM or additive model. The object is immutable, and its ``repr`` is the summary."""

    @property
    def family(self) -> Family:
        """Response family, with its estimated shape parameter."""
        return copy.copy(self._fit.family)

    @property
    def pearson_chi2(self) -> float:
        """Pearson's chi-square, ``sum(weight * (y - mu)² / V(mu))``."""
        return get_pearson_chi2(self._fit)

    @property
    def resid_pearson(self) -> pd.Series:
        """Pearson residuals, ``(y - mu) * sqrt(weight / V(mu))``."""
        return self._compute_residuals("pearson")

    @property
    def resid_deviance(self) -> pd.Series:
        """Deviance residuals: the signed square roots of the weighted unit deviances."""
        return self._compute_residuals("deviance")

    @property
    def resid_working(self) -> pd.Series:
        """Working residuals, ``(y - mu) * d eta / d mu``."""
        return self._compute_residuals("working")

    @map_by_partition
    def get_influence(self) -> Influence:
        """Return leverage, Cook's distance, studentised residuals, DFFITS and DFBETAS. Call ``summary_frame()``."""
        return Influence(self._fit)

    @property
    def shape_se(self) -> float:
        """Standard error of the family's estimated ``theta``, ``precision`` or ``power``; NaN if there is none."""
        return get_shape_standard_error(self._fit)

    def wild_bootstrap(
        self, hypotheses: Any = None, *, reps: int = 9999, alpha: float = 0.05, seed: int = 0
    ) -> pd.DataFrame:
        """Test by the wild cluster bootstrap, on the clusters of the fit.

        Parameters
        ----------
        hypotheses : optional
            As in `t_test`. By default each coefficient is tested against zero.
        reps, seed : int
            The number of draws, and their seed. With fewer possible patterns of signs, each is used once.
        alpha : float
            The intervals hold the values that the test at this level does not reject.

        Returns
        -------
        DataFrame
            ``effect``, ``pvalue``, ``ci_lower`` and ``ci_upper``.
        """
        return run_wild_bootstrap(self._fit, hypotheses, reps, alpha, seed)

    def test_overdispersion(self) -> Test:
        """Test whether the variance exceeds that implied by the family.

        For counts, this is a one-sided z test that the mean of ``((y - mu)² - y) / mu`` is zero. For binomial
        trials, it is Pearson's chi-square test.
        """
        return diagnostics.test_overdispersion(self._fit)

    def test_heteroskedasticity(self) -> Test:
        """Run Koenker's Breusch-Pagan test: ``n R²`` from regressing the squared residuals on the design."""
        return diagnostics.test_heteroskedasticity(self._fit)

    def plot_diagnostics(self) -> Any:
        """Plot residual pattern, normality, spread and influence, and return the figure."""
        return plots.plot_diagnostics(self._fit.with_representative_rows())


class LeastSquaresResults(Results):
    """Results of a least squares model: the Gaussian family with the identity link."""

    @property
    def ssr(self) -> float:
        """Weighted sum of squared residuals."""
        return self.deviance

    @property
    def centered_tss(self) -> float:
        """Weighted total sum of squares about the mean, of the response minus any offset."""
        return get_total_sum_of_squares(self._fit)

    @property
    def ess(self) -> float:
        """Explained sum of squares: about the mean with an intercept, and about zero without one."""
        return self.null_deviance - self.deviance

    @property
    def rsquared(self) -> float:
        """R², ``ess / (ess + ssr)``. Without an intercept it is uncentred, as in R."""
        return compute_rsquared(self._fit)

    @property
    def rsquared_adj(self) -> float:
        """Adjusted R², in which each sum of squares is divided by its degrees of freedom."""
        return compute_adjusted_rsquared(self._fit)

    @property
    def fvalue(self) -> float:
        """F statistic for the joint test of all terms except the intercept."""
        return test_overall(self._fit).statistic

    @property
    def f_pvalue(self) -> float:
        """P-value of `fvalue`."""
        return test_overall(self._fit).pvalue
