"""Results of mixed models."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from ..errors import LinferError, check_choice, format_list
from ..inference.mixed.anova import test_random_terms
from ..inference.mixed.components import build_component_table
from ..inference.mixed.partition import compute_variance_fractions
from ..inference.mixed.prediction import MixedPrediction
from ..inference.prediction import Prediction
from ..inference.smooths import add_selection_uncertainty
from ..report import random_effects as random_plots
from ..runtime import Array, ignore_float_errors
from ..solvers.mixed.estimate import GroupEstimate
from ..statsmodels_hints import validate_keywords
from .core import CoreResults
from .lazy import map_by_partition
from .regression import LeastSquaresResults, Results


class RandomEffectResults(CoreResults):
    """The estimates of a model's random part."""

    def _label_by_group(self, read: Callable[[GroupEstimate], Array]) -> dict[str, pd.DataFrame]:
        """Return ``read`` of each grouping, (q, levels + 1), as a frame with a row for each level."""
        fit = self._fit
        return {
            grouping.name: pd.DataFrame(
                read(fit.random_estimates.groups[grouping.name])[:, :-1].T,
                grouping.build_index(),
                grouping.effect_names,
                copy=True,
            )
            for grouping in fit.spec.groupings
        }

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """Conditional modes of the random effects: for each grouping, a frame with a row for each level."""
        return self._label_by_group(lambda group: group.modes)

    @property
    def random_effects_se(self) -> dict[str, pd.DataFrame]:
        """Conditional standard deviations of `random_effects`, given the fixed effects and variances, as in lme4."""
        return self._label_by_group(lambda group: np.sqrt(np.maximum(group.mode_covariances.diagonal().T, 0)))

    @property
    def random_covariance(self) -> dict[str, pd.DataFrame]:
        """Covariance matrix of the random effects of each grouping."""
        groups = self._fit.random_estimates.groups
        return {
            grouping.name: pd.DataFrame(groups[grouping.name].covariance, *[grouping.effect_names] * 2, copy=True)
            for grouping in self._fit.spec.groupings
        }

    @property
    def cov_re(self) -> pd.DataFrame:
        """`random_covariance` of a model with one grouping."""
        covariances = self.random_covariance
        if len(covariances) > 1:
            raise LinferError(f"The model has the groupings {format_list(covariances)}. Use random_covariance[name].")
        return next(iter(covariances.values()))

    @property
    def is_singular(self) -> bool:
        """Whether a variance is zero, or a covariance matrix is singular, as with a correlation of 1 or -1."""
        return any(any(group.is_singular) for group in self._fit.random_estimates.groups.values())

    @property
    def df_denom(self) -> pd.Series:
        """Degrees of freedom of each coefficient's t test and interval, by Satterthwaite's approximation.

        In a generalised model they are reduced further, to allow for the bias of maximum likelihood variances.
        """
        fit = self._fit
        return self._label_coefficients(np.where(fit.finite_mask, fit.coefficient_df, np.nan))

    def variance_components(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the standard deviations and correlations, with intervals at level ``1 - alpha``.

        The intervals profile the fit's own criterion: REML, or the likelihood.
        """
        return build_component_table(self._fit, alpha)

    def plot_random_effects(self, groups: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Plot the sorted `random_effects` of ``groups``, by default all, with intervals, and return the figure."""
        return random_plots.plot_random_effects(self._fit, groups, alpha, ax)


class MixedResults(RandomEffectResults, Results):
    """Results of a model with random effects. ``params`` holds the fixed effects.

    Fitted values and residuals include the random effects. Marginal means, effects and `plot_predictions` describe the
    population: they set the random effects to zero.
    """

    @property
    def icc(self) -> float:
        """Intraclass correlation: the random effects' share of the variance that the fixed effects leave."""
        return compute_variance_fractions(self._fit)[0]

    @property
    def rsquared_marginal(self) -> float:
        """The fixed effects' share of the variance, on the link scale (Nakagawa's R²)."""
        return compute_variance_fractions(self._fit)[1]

    @property
    def rsquared_conditional(self) -> float:
        """The share of the variance of the fixed and random effects together, on the link scale."""
        return compute_variance_fractions(self._fit)[2]

    def test_random_effects(self) -> pd.DataFrame:
        """Test that each random slope, and each intercept without a correlated slope, has zero variance.

        The statistic is the ratio of the fit's likelihood, REML or not. The p-value allows for the boundary.
        """
        return test_random_terms(self._fit)

    # Prediction

    def _list_included(self, random_effects: bool | str | Sequence[str]) -> list[str]:
        """Return the names of the groupings that ``random_effects`` selects."""
        names = [grouping.name for grouping in self._fit.spec.groupings]
        if isinstance(random_effects, bool | np.bool_):
            return names if random_effects else []
        included = list(random_effects) if isinstance(random_effects, list | tuple) else [random_effects]
        for name in included:
            check_choice("random_effects", name, names)
        return cast(list[str], included)

    @validate_keywords
    @map_by_partition
    def predict(
        self,
        new: Any = None,
        which: str = "response",
        *,
        offset: Any = None,
        exposure: Any = None,
        random_effects: bool | str | Sequence[str] = True,
    ) -> pd.Series:
        """Return one prediction per input row; see `Results.predict`.

        ``random_effects=False`` sets all random effects to zero, and names keep only those groupings. An unseen
        level has effects of zero.
        """
        row_options = {"offset": offset, "exposure": exposure}
        return MixedPrediction(
            self._fit, self._list_included(random_effects), new, which, row_options, False
        ).predicted_mean

    @validate_keywords
    @map_by_partition
    def get_prediction(
        self,
        new: Any = None,
        which: str = "response",
        *,
        offset: Any = None,
        exposure: Any = None,
        weights: Any = None,
        unconditional: bool = False,
        random_effects: bool | str | Sequence[str] = True,
    ) -> Prediction:
        """Return predictions with standard errors and intervals; see `predict` and `Results.get_prediction`.

        The intervals of an unseen level include the variance between levels. Without random effects, only the
        interval for a new observation does.
        """
        row_options = {"offset": offset, "exposure": exposure, "weights": weights}
        fit = add_selection_uncertainty(self._fit) if unconditional else self._fit
        return MixedPrediction(fit, self._list_included(random_effects), new, which, row_options, True)

    # Random terms written as s(g, bs="re") are also reported with the smooths.

    def _iterate_random_smooths(self) -> Iterator[tuple[str, GroupEstimate, int, int]]:
        """Yield the label, the grouping's estimate, and the indices of the effect and its covariance block."""
        for grouping in self._fit.spec.groupings:
            starts = [start for _, start, _ in grouping.blocks]
            for label, effect in grouping.smooth_labels.items():
                yield label, self._fit.random_estimates.groups[grouping.name], effect, starts.index(effect)

    @property
    def edf(self) -> pd.Series:
        """Effective degrees of freedom of each smooth, including ``s(g, bs="re")``."""
        values = {label: group.edf[block] for label, group, _, block in self._iterate_random_smooths()}
        return pd.Series(super().edf.to_dict() | values, dtype=float)

    @property
    @ignore_float_errors
    def sp(self) -> pd.Series:
        """Smoothing parameters. That of ``s(g, bs="re")`` is the dispersion divided by its variance."""
        values = {label: self.scale / group.covariance[a, a] for label, group, a, _ in self._iterate_random_smooths()}
        return pd.Series([*super().sp, *values.values()], [*super().sp.index, *values], dtype=float)


class LinearMixedResults(MixedResults, LeastSquaresResults):
    """Results of a linear mixed model. Sums of squares and ``rsquared`` are those of the conditional residuals."""
