"""Results methods for the terms of a linear predictor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..errors import LinferError
from ..inference import curves, diagnostics, means, terms
from ..inference.basis_check import check_smooths
from ..inference.curves import BandOptions
from ..report.term_plots import plot_differences, plot_terms
from ..runtime import Array
from .analysis import AnalysisResults
from .lazy import map_by_partition


@dataclass(frozen=True)
class BackfitIteration:
    """The state after one backfitting cycle, as passed to ``fit(callback=...)``.

    Attributes
    ----------
    number : int
        The cycle number.
    deviance : float
        The deviance of the working model.
    change : float
        The change in the terms, relative to the residuals.
    """

    number: int
    deviance: float
    change: float
    _coef: Array = field(repr=False)
    _model_data: Any = field(repr=False)

    @property
    def terms(self) -> pd.DataFrame:
        """Contribution of each term at the training rows after this cycle."""
        return pd.DataFrame(
            terms.compute_term_contributions(self._model_data.spec, self._model_data.rows, self._coef),
            self._model_data.model_frame.index,
        )


class TermResults(AnalysisResults):
    """Results of one linear predictor that is a sum of terms: marginal means, smooths and their plots."""

    def marginal_means(
        self, term: Any, *, at: Mapping[str, Any] | None = None, which: str = "response", alpha: float = 0.05
    ) -> pd.DataFrame:
        """Return the estimated marginal means of a factor, or of the level combinations of several factors.

        The linear predictor is averaged with equal weights over the levels of the other factors, excluding any offset.
        Each continuous variable is fixed at its mean or at the values in ``at``.
        """
        return means.compute_marginal_means(
            self._fit.kind.build_average_fit(self._fit), term, dict(at or {}), which, alpha
        )

    def t_test_pairwise(
        self, term: Any, method: str = "tukey", *, at: Mapping[str, Any] | None = None
    ) -> means.Pairwise:
        """Test all pairwise differences between the `marginal_means` of a factor, on the link scale.

        Parameters
        ----------
        term : str or list of str
            The factor or factors.
        method : {"tukey", "holm", "bonferroni", "none"}
            The multiple-comparison adjustment of the p-values.
        at : dict, optional
            Values at which to fix variables, as in `marginal_means`.
        """
        return means.compare_pairwise(self._fit.kind.build_average_fit(self._fit), term, method, dict(at or {}))

    def vif(self) -> pd.DataFrame:
        """Return each term's generalised variance inflation factor ``gvif`` and ``se_ratio = gvif ** (1 / (2 df))``."""
        return diagnostics.compute_variance_inflation(self._fit)

    @property
    def bandwidth(self) -> pd.Series:
        """Bandwidth of each kernel smooth, as specified or as selected by cross-validation."""
        kernels = [term.name for term in self._fit.spec.smooth_terms if self._fit.spec.smooths[term.name].is_kernel]
        return pd.Series(self._fit.estimate.bandwidths, kernels, dtype=float)

    @map_by_partition
    def predict_terms(self, new: Any = None, *, se: bool = False) -> Any:
        """Return each term's contribution to the linear predictor, excluding the intercept and offset.

        Parameters
        ----------
        new : DataFrame or dict, optional
            New data. Defaults to the training data.
        se : bool
            Also return standard errors.

        Returns
        -------
        DataFrame or tuple of DataFrame
            One column per term. With ``se=True``, the pair ``(contributions, standard_errors)``.
        """
        return terms.predict_terms(self._fit, new, se)

    def predict_smooth(
        self,
        term: str | None = None,
        at: Any = None,
        *,
        alpha: float = 0.05,
        simultaneous: bool = False,
        unconditional: bool = False,
    ) -> pd.DataFrame:
        """Return a univariate smooth on the link scale, with its confidence band.

        Parameters
        ----------
        term : str, optional
            The smooth, its argument, or one level's curve as the summary names it. Required if the model has several
            smooths. For ``s(log(x))``, ``at`` is in the units of ``x``; pass ``term="log(x)"`` for those of ``log(x)``.
        at : float or array_like, optional
            Evaluation points. Defaults to 100 equally spaced points.
        alpha : float
            The intervals have level ``1 - alpha``.
        simultaneous : bool
            Whether that level holds for all the points of a curve together.
        unconditional : bool
            Whether the intervals allow for the uncertainty of the smoothing parameters.

        Returns
        -------
        DataFrame
            Columns ``effect``, ``se``, ``ci_lower`` and ``ci_upper``.
        """
        return curves.compute_curves(self._fit, term, at, BandOptions(alpha, simultaneous, unconditional))

    def derivative(
        self,
        term: str | None = None,
        at: Any = None,
        *,
        alpha: float = 0.05,
        simultaneous: bool = False,
        unconditional: bool = False,
    ) -> pd.DataFrame:
        """Return the ``derivative`` of a univariate smooth, in the units of ``at``; see `predict_smooth`."""
        return curves.compute_derivative(self._fit, term, at, BandOptions(alpha, simultaneous, unconditional))

    def difference_smooths(
        self,
        term: str | None = None,
        at: Any = None,
        *,
        group_means: bool = True,
        alpha: float = 0.05,
        simultaneous: bool = False,
        unconditional: bool = False,
    ) -> pd.DataFrame:
        """Return the ``difference`` between the curves of each pair of levels of a ``by=`` factor, on the link scale.

        It includes the factor's own term, unless ``group_means`` is false. See `predict_smooth` for the other
        parameters.
        """
        options = BandOptions(alpha, simultaneous, unconditional)
        return curves.compute_differences(self._fit, term, at, group_means, options)

    def plot_difference_smooths(
        self, term: str | None = None, at: Any = None, *, ax: Any = None, **options: Any
    ) -> Any:
        """Plot `difference_smooths`, which takes the ``options``, with a panel for each pair. Return the figure."""
        return plot_differences(self._fit, self.difference_smooths(term, at, **options), ax)

    def check_smooths(self) -> pd.DataFrame:
        """Check the basis dimension and the concurvity of each smooth.

        A small ``pattern_pvalue`` indicates residual structure that the basis cannot represent: increase ``k``.
        ``concurvity`` is the fraction of the fitted smooth that the other terms' columns can reproduce.
        """
        if not self._fit.spec.smooths:
            raise LinferError("The model has no smooth to check.")
        return check_smooths(self._fit)

    def plot_terms(
        self,
        terms: Any = None,
        *,
        which: str = "link",
        residuals: bool = True,
        alpha: float = 0.05,
        simultaneous: bool = False,
        unconditional: bool = False,
        ax: Any = None,
    ) -> Any:
        """Plot each term with its confidence band, a rug and partial residuals, and return the figure.

        Parameters
        ----------
        terms : str or list of str, optional
            Terms, or curves as the summary names them. The default is all the terms; a warning names any that have no
            plot. Bivariate smooths are drawn as contours.
        which : {"link", "response"}
            ``"link"`` plots the term alone. ``"response"`` plots the mean, with the other terms at their averages and
            no offset.
        residuals : bool
            Show partial residuals.
        alpha, simultaneous, unconditional
            The kind of band, as in `predict_smooth`.
        ax : Axes or array of Axes, optional
            The matplotlib axes to draw on.
        """
        options = BandOptions(alpha, simultaneous, unconditional)
        fit = options.adjust_fit(self._fit)
        fit = fit.kind.build_average_fit(fit, keeps_effects=True) if fit.spec.absorbed else fit
        return plot_terms(fit.with_representative_rows(), terms, which, residuals, options, ax)
