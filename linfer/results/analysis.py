"""Post-estimation methods: marginal effects, contrasts, the bootstrap and plots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..data.columns import Column
from ..data.frames import Frame
from ..errors import LinferError
from ..inference.bootstrap import Bootstrap, run_bootstrap
from ..inference.effects import MarginalEffects, compute_marginal_effects
from ..inference.mixed.bootstrap import run_mixed_bootstrap
from ..report import plots
from .core import CoreResults


class AnalysisResults(CoreResults):
    """Marginal effects, the bootstrap, and coefficient and prediction plots."""

    @property
    def edf(self) -> pd.Series:
        """Effective degrees of freedom of each smooth: its part of the trace of ``(X'WX + S)⁻¹ X'WX``."""
        edf = self._fit.estimate.edf
        return pd.Series({label: edf[columns].sum() for label, _, columns in self._fit.smooth_components}, dtype=float)

    @property
    def sp(self) -> pd.Series:
        """Smoothing parameters, on the scale that ``sp=`` accepts. A tensor product has one per margin."""
        smooths = self._fit.spec.smooths
        counts = {name: len(smooth.penalty_diagonals) // len(smooth.labels) for name, smooth in smooths.items()}
        labels = [label for label, term, _ in self._fit.smooth_components for _ in range(counts[term.name])]
        return pd.Series(self._fit.estimate.sp, labels, dtype=float, copy=True)

    def _resolve_groups(self, groups: Any, option: str) -> Column | None:
        """Encode ``groups`` for the training rows. It is the name of a model column, a Series or an array."""
        if groups is None:
            return None
        require_data = self._fit.require_training_data if isinstance(groups, str) else self._fit.require_in_memory_data
        model_frame = require_data(f"{option}= as values").model_frame
        if not isinstance(groups, str):
            return model_frame.encode_groups(
                Frame({}, model_frame.labels).resolve_column(groups, getattr(groups, "name", None) or option)
            )
        columns_by_name = {
            column.name: column for column in (*model_frame.columns.values(), *model_frame.options.values())
        }
        if groups not in columns_by_name:
            raise LinferError(
                f"Results store only the columns that the model uses, and {groups!r} is not one of them. "
                f"Pass {option}=data[{groups!r}]."
            )
        return columns_by_name[groups].to_categorical()

    def get_margeff(
        self, at: Any = None, *, variables: Any = None, by: Any = None, which: str = "response", dummy: bool = False
    ) -> MarginalEffects:
        """Compute average marginal effects.

        For a continuous variable, the effect is the derivative of the prediction, averaged over the observations. It
        includes every power, transform, interaction and smooth that contains the variable. For a categorical variable,
        it is the mean change in the prediction from the reference level to each other level.

        Parameters
        ----------
        at : dict or "mean", optional
            Values at which to fix variables, such as ``{"age": [30, 50]}``. ``"mean"`` fixes every continuous
            variable at its mean.
        variables : str or list of str, optional
            Defaults to all variables.
        by : str, Series or array, optional
            A column name or group labels. Effects are averaged within each group.
        which : {"response", "link"}
            The scale of the prediction.
        dummy : bool
            For numeric variables whose only values are 0 and 1, report the change from 0 to 1.

        Returns
        -------
        MarginalEffects
            Call ``summary_frame()`` for a table.
        """
        return compute_marginal_effects(
            self._fit.kind.build_average_fit(self._fit, keeps_effects=True),
            variables,
            at,
            self._resolve_groups(by, "by"),
            which,
            dummy,
        )

    def bootstrap(self, reps: int = 999, *, groups: Any = None, seed: int = 0) -> Bootstrap:
        """Refit the model to bootstrap resamples of the observations or of whole groups.

        Parameters
        ----------
        reps : int
            The number of resamples.
        groups : str, Series or array, optional
            The groups to resample. Defaults to the fit's clusters, if any. Without either, a mixed model simulates new
            random effects and responses: the parametric bootstrap.
        seed : int
            The random seed.

        Returns
        -------
        Bootstrap
            Provides ``params`` (one row per resample), ``bse``, ``conf_int()`` and ``summary_frame()``.
        """
        column, covariance = (
            self._resolve_groups(groups, "groups"),
            self._fit.require_in_memory_data("The bootstrap").covariance,
        )
        codes = list(covariance.groups.values()) if column is None else [column.values]
        if len(codes) > 1 or (column is None and covariance.kind.lower().startswith("hac")):
            raise LinferError(
                f"The bootstrap does not support this fit's covariance ({self.cov_type}). "
                "Pass a single grouping as groups=."
            )
        return (run_mixed_bootstrap if self._fit.spec.groupings else run_bootstrap)(
            self._fit, codes[0] if codes else None, reps, seed
        )

    def plot_coefficients(
        self, terms: Any = None, *, exponentiate: bool = False, alpha: float = 0.05, ax: Any = None
    ) -> Any:
        """Plot coefficients with their confidence intervals, and return the figure.

        By default the intercept, smooths and factors with more than 50 levels are omitted. A model with ``i()``
        terms has those drawn against time instead.
        """
        return plots.plot_coefficients(self._fit, terms, exponentiate, alpha, ax)

    def plot_predictions(
        self,
        variable: str,
        *,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
        which: str = "response",
        alpha: float = 0.05,
        ax: Any = None,
    ) -> Any:
        """Plot the prediction against one variable with a confidence band, and return the figure.

        Parameters
        ----------
        variable : str
            The variable on the horizontal axis.
        by : str, optional
            Draw one curve per level of this variable.
        at : dict, optional
            Values for the other variables, which default to their mean or most frequent level.
        which : {"response", "link"}
            The scale of the prediction.
        alpha : float
            The band has level ``1 - alpha``.
        ax : Axes, optional
            The matplotlib axes to draw on.
        """
        return plots.plot_predictions(
            self._fit.with_representative_rows(), variable, by, dict(at or {}), which, alpha, ax
        )
