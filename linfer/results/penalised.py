"""Results of a penalised fit and of a regularisation path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ..data.frames import Frame, is_partitioned
from ..data.model_frame import ModelFrame
from ..errors import LinferError, check_choice, warn
from ..inference import selection
from ..inference.fit import Fit
from ..inference.fit_warnings import collect_warnings
from ..inference.tuning import FOLD, Folds, PathTuner
from ..report import path_plots
from ..runtime import Array
from .core import CoreResults, Immutable


class Penalised(CoreResults):
    """Results of a penalised fit.

    Prediction and saving work as for any other fit. The penalty biases the estimates, so ordinary tests raise an
    error. Use `debiased` for valid tests.
    """

    @cached_property
    def _names(self) -> pd.Index:
        return pd.Index(self._fit.names, object)[self._fit.reported_mask]

    def _label_coefficients(self, values: Array) -> pd.Series:
        is_filtered = len(values) > len(self._names) and not self._fit.has_stacked_design
        return super()._label_coefficients(values[self._fit.reported_mask] if is_filtered else values)

    @property
    def alpha(self) -> float:
        """Penalty strength, as specified or selected. For principal components, the number of components."""
        assert self._fit.penalty_info is not None
        return self._fit.penalty_info.alpha

    def _apply_post_selection(self, transform: Callable[[Fit], Fit]) -> Any:
        """Apply ``transform`` to the penalised fit, emit its warnings and return the new results."""
        assert self._fit.penalty_info is not None
        if self._fit.penalty_info.kind not in ("penalised", "posterior"):
            raise LinferError("These results are already refitted or debiased. Start from the penalised fit.")
        fit = transform(self._fit)
        for category, message in collect_warnings(fit):
            warn(message, category)
        return type(self)(fit)

    def refit(self) -> Self:
        """Refit the selected columns without the penalty, which removes the shrinkage.

        The columns were selected on the same data, so the refit has no p-values or confidence intervals either.
        """
        return self._apply_post_selection(selection.refit_selected)

    def debiased(self) -> Self:
        """Return estimates of all coefficients with valid intervals and tests, even with more columns than rows.

        Validity assumes that few true coefficients are large. With enough rows, this is the unpenalised fit.
        """
        return self._apply_post_selection(selection.debias_estimate)


class PathResults(Immutable):
    """A regularisation path: the penalised fit over a grid of strengths, from strongest to weakest."""

    _tuning: PathTuner
    _model_frame: ModelFrame
    _frame: Frame
    _labels: pd.Index
    _build_results: Callable[[float | str, str], Any]

    def __init__(
        self, tuning: PathTuner, model_frame: ModelFrame, frame: Frame, labels: pd.Index, build_results: Any
    ) -> None:
        vars(self).update(
            _tuning=tuning,
            _model_frame=model_frame,
            _frame=frame,
            _labels=labels,
            _build_results=build_results,
            _point_count=len(tuning.points),
        )

    @property
    def alphas(self) -> Array:
        """Penalty strengths. For principal components, the numbers of components."""
        return self._tuning.alphas[: vars(self)["_point_count"]]

    @property
    def params(self) -> pd.DataFrame:
        """Coefficients in the original units, with one row per penalty strength."""
        points, aliased = self._tuning.points[: len(self.alphas)], self._tuning.path.null_estimate.aliased
        values = np.array([np.where(aliased, np.nan, point.coef.T).ravel() for point in points])
        return pd.DataFrame(values, self._tuning.index[: len(points)], self._labels)

    def _resolve_folds(self, folds: Any, seed: int) -> Folds:
        """Build `Folds` from a fold count, a column name, or fold labels for the input rows or the rows used."""
        rows = self._tuning.problem.rows
        if not (isinstance(folds, str) or is_partitioned(folds) or np.ndim(folds)):
            return self._tuning.assign_folds(folds, seed)
        if not rows.is_in_memory:
            rows, labels, fold_count = rows.read_fold_column(folds)
            return Folds(rows.with_columns({FOLD: labels}), fold_count, folds if isinstance(folds, str) else object())
        is_aligned = not isinstance(folds, str | pd.Series) and len(folds) == self._model_frame.size
        column = (
            Frame({"folds": folds}).read_columns(["folds"])["folds"]
            if is_aligned
            else self._frame.resolve_column(folds, "folds")
        )
        model_frame = replace(self._model_frame, keep_mask=None) if is_aligned else self._model_frame
        codes = model_frame.encode_groups(column).values
        return Folds(rows.with_columns({FOLD: codes}), int(codes.max()) + 1, codes.tobytes())

    def cross_validate(self, folds: Any = 10, seed: int = 0) -> pd.DataFrame:
        """Cross-validate the path. The standardisation is recomputed for each fold.

        Parameters
        ----------
        folds : int, str, Series or array
            The number of folds, or a fold label for each row, as a column name or as values.
        seed : int
            The random seed for assigning rows to folds.

        Returns
        -------
        DataFrame
            The held-out mean deviance (``mean``) and its standard error (``se``) at each strength.
        """
        return self._tuning.cross_validate(self._resolve_folds(folds, seed)).iloc[: len(self.alphas)]

    def select(self, rule: str | float = "cv", *, folds: Any = 10, seed: int = 0) -> Any:
        """Return the fit at a selected or specified penalty strength.

        If the best strength is the weakest of the default grid, the search continues beyond the grid.

        Parameters
        ----------
        rule : str or float
            A selection rule that the penalty supports, such as ``"cv"``, ``"cv1se"`` or ``"bic"``, or a strength.
        folds, seed
            As in `cross_validate`.
        """
        if not isinstance(rule, str):
            type(self._tuning.penalty_spec.regulariser)(rule)  # validates alpha
            return self._build_results(rule, selection.RULE_DESCRIPTIONS["given"])
        check_choice("rule", rule, self._tuning.penalty_spec.regulariser.rules)
        resolved_folds = self._resolve_folds(folds, seed) if rule.startswith("cv") else None
        description = selection.RULE_DESCRIPTIONS[rule].format(
            folds=0 if resolved_folds is None else resolved_folds.fold_count
        )
        return self._build_results(
            rule if rule in ("gcv", "evidence") else self._tuning.select_alpha(rule, resolved_folds), description
        )

    def plot(self, against: str = "alpha", *, ax: Any = None) -> Any:
        """Plot the standardised coefficients against ``"alpha"`` or their L1 ``"norm"``, and return the figure."""
        check_choice("against", against, ("alpha", "norm"))
        column_scales = np.tile(self._tuning.path.scale, len(self._labels) // len(self._tuning.path.scale))
        return path_plots.plot_coefficient_path((self.params * column_scales).loc[:, column_scales > 0], against, ax)

    def plot_validation(self, folds: Any = 10, seed: int = 0, *, ax: Any = None) -> Any:
        """Plot `cross_validate`, marking the minimum and the one-standard-error choice, and return the figure."""
        return path_plots.plot_validation_curve(self.cross_validate(folds, seed), ax)

    def __repr__(self) -> str:
        alphas, penalty = self.alphas, self._tuning.penalty_spec.regulariser
        return f"<{penalty!r} path: {len(alphas)} values from {alphas[0]:.4g} to {alphas[-1]:.4g}>"
