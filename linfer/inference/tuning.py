"""Regularisation paths over a grid of ``alpha``, cross-validation, and selection rules."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.rows import Chunk, Dataset
from ..errors import ConvergenceError, LinferError, check_number, format_count
from ..objective.regularisers import PrincipalComponents
from ..progress import iterate_with_progress
from ..runtime import Array, ignore_float_errors
from ..solvers.path import PathPoint, PenaltySpec, RegularisationPath
from ..solvers.piecewise_path import PiecewisePath
from ..solvers.problem import Problem
from .model_kind import ModelKind

MIN_PATH_POINTS = 5  # before early stopping applies
MIN_RELATIVE_IMPROVEMENT = 1e-5  # a smaller change between adjacent points is treated as no improvement
SATURATED_DEVIANCE_RATIO = 1e-3  # relative to the null deviance: the fit is nearly saturated
EXACT_DEVIANCE_RATIO = 1e-12  # relative to the null deviance: the fit is exact
MAX_NONCONVEX_DF_RATIO = 0.7  # df / nobs at which a non-convex path stops
MAX_GRID_EXTENSIONS = 8
EXTENSION_RATIO = 1e-2  # each extension reduces the smallest alpha by this factor
EXTENSION_POINT_COUNT = 31  # including the current last point
FOLD = "~fold"

PathSolver = RegularisationPath | PiecewisePath


class Folds(NamedTuple):
    """A dataset with a `FOLD` column, the number of folds, and a cache key that identifies the assignment."""

    rows: Dataset
    fold_count: int
    key: Hashable


class PathTuner:
    """A regularisation path, with cross-validation and selection of ``alpha``.

    On the default grid the path stops early once the fit no longer changes, and `select_alpha` can extend it.
    """

    def __init__(self, kind: ModelKind, problem: Problem, penalty_spec: PenaltySpec, alphas: Any = None) -> None:
        self.kind = kind
        self.problem = problem
        self.penalty_spec = penalty_spec
        self.points: list[PathPoint] = []
        self.path: PathSolver = kind.create_path(problem, penalty_spec)
        self.is_component_count = isinstance(penalty_spec.regulariser, PrincipalComponents)
        self.is_extensible = alphas is None and not self.is_component_count
        self._fold_scores: dict[Hashable, Array] = {}
        self._extend_path(
            self.path.build_alpha_grid() if alphas is None else self._validate_alphas(alphas),
            allow_truncation=alphas is None,
            stop_early=isinstance(self.path, RegularisationPath),
        )

    def _validate_alphas(self, alphas: Any) -> Array:
        """Validate and deduplicate ``alphas``, and sort them from the strongest penalty to the weakest."""
        for alpha in np.ravel(alphas).tolist() or [None]:
            if alpha != 0:
                check_number("Each of alphas", alpha, 0, integer=self.is_component_count)
        ascending = np.unique(np.asarray(alphas, float))
        return ascending if self.is_component_count else ascending[::-1]

    @property
    def alphas(self) -> Array:
        return np.array([point.alpha for point in self.points])

    def _extend_path(self, alphas: Array, allow_truncation: bool, stop_early: bool = True) -> None:
        """Solve at each of ``alphas`` and append the solutions to ``points``.

        With ``allow_truncation``, a convergence failure after the first point ends the path instead of raising. If
        ``stop_early`` is also true, a sparse path ends once the deviance levels off or the fit is nearly saturated.
        """
        null_deviance, regulariser = self.path.null_deviance, self.penalty_spec.regulariser
        for alpha in iterate_with_progress(alphas.tolist(), "Path"):
            point = self.path.solve(alpha)
            if point is None and not (allow_truncation and self.points):
                raise ConvergenceError(f"The path did not converge at alpha={alpha:g}. Use stronger penalties.")
            if point is None:
                self.is_extensible = False
                return
            self.points.append(point)
            if allow_truncation and stop_early and regulariser.is_sparse and len(self.points) >= MIN_PATH_POINTS:
                decrease = self.points[-2].deviance - point.deviance
                explained = null_deviance - point.deviance
                is_flat = regulariser.convex and 0 <= decrease < MIN_RELATIVE_IMPROVEMENT * explained
                if (
                    is_flat
                    or point.deviance <= SATURATED_DEVIANCE_RATIO * null_deviance
                    or (not regulariser.convex and point.df > MAX_NONCONVEX_DF_RATIO * self.problem.rows.nobs)
                ):
                    return

    def assign_folds(self, fold_count: int, seed: int) -> Folds:
        """Assign the rows to random folds, stratified to distribute rare events or classes evenly."""
        rows, loss = self.problem.rows, self.problem.loss
        check_number("folds", fold_count, 1, integer=True)
        check_number("seed", seed, -1, integer=True)
        if fold_count > rows.size:
            raise LinferError(f"folds={fold_count} exceeds the {format_count(rows.size, 'row')}. Use fewer folds.")
        stratum_count = getattr(loss, "classes", 2 if loss.family.edges else 1)

        def compute_strata(chunk: Chunk) -> Array:
            return (
                np.ceil(chunk.y).clip(0, stratum_count - 1).astype(np.intp)
                if stratum_count > 1
                else np.zeros(chunk.size, np.intp)
            )

        fold_indices = rows.assign_stratified_folds(compute_strata, stratum_count, int(fold_count), int(seed))
        return Folds(rows.with_columns({FOLD: fold_indices}), int(fold_count), (fold_count, seed))

    @ignore_float_errors
    def cross_validate(self, folds: Folds) -> pd.DataFrame:
        """Return the held-out mean deviance (``mean``) and its standard error over folds (``se``) by ``alpha``."""
        rows, fold_count, key = folds
        if fold_count < 2:
            raise LinferError("Cross-validation requires at least two folds, but the labels in folds= define only one.")
        if key not in self._fold_scores or self._fold_scores[key].shape[1] < len(self.points) + 1:
            self._fold_scores[key] = np.array(
                rows.run_with_shared_passes(
                    [partial(self._score_fold, rows, fold) for fold in range(fold_count)], "Folds"
                )
            )
        deviances = self._fold_scores[key][:, 1:]  # (folds, alphas)
        fold_weights = self._fold_scores[key][:, 0] / rows.weight_sum
        mean = fold_weights @ deviances
        se = np.sqrt(fold_weights @ (deviances - mean) ** 2 / (fold_count - 1))
        return pd.DataFrame({"mean": mean, "se": se}, self.index)

    @property
    def index(self) -> pd.Index:
        return (
            pd.Index(self.alphas.astype(int), name="k")
            if self.is_component_count
            else pd.Index(self.alphas, name="alpha")
        )

    @ignore_float_errors
    def _score_fold(self, rows: Dataset, fold: int) -> Array:
        """Return the weight sum of ``fold``, followed by its held-out mean deviance at each ``alpha``.

        The deviances are infinite from the first ``alpha`` at which the training path does not converge.
        """
        train = rows.filter(lambda chunk: chunk.columns[FOLD] != fold)
        test = rows.filter(lambda chunk: chunk.columns[FOLD] == fold)
        problem = replace(self.problem, rows=train.materialize())
        if problem.smoothing is not None:
            problem.smoothing = replace(problem.smoothing, nobs=train.nobs)
        path: PathSolver = self.kind.create_path(problem, self.penalty_spec)
        coefs = []
        for alpha in self.alphas.tolist():
            if (point := path.solve(alpha)) is None:
                break
            coefs.append(point.coef)
        deviances, loss = np.full(len(self.points), np.inf), self.path.loss

        def sum_deviances(chunk: Chunk) -> Array:
            etas = (
                [chunk.compute_eta(coef) for coef in coefs]
                if chunk.y.ndim > 1
                else chunk.compute_eta(np.array(coefs).T)
            )
            return np.array(
                [chunk.weighted_sum(loss.compute_derivatives(chunk, eta, None).value).sum() for eta in etas]
            )

        if coefs:
            deviances[: len(coefs)] = np.nan_to_num(
                test.map_reduce(sum_deviances, len(coefs)) / test.weight_sum, nan=np.inf, posinf=np.inf
            )
        return np.append(test.weight_sum, deviances)

    @ignore_float_errors
    def _compute_bic(self) -> Array:
        """Return the BIC of each point of the path."""
        n = self.problem.rows.nobs
        deviance, df = np.array([(point.deviance, point.df) for point in self.points]).T
        fit_term = self.kind.compute_bic_deviances(deviance, self.path.loss, n)
        # Exclude nearly saturated fits, for which BIC decreases without bound.
        return np.where(df <= max(n / 2, df[0]), fit_term + df * np.log(n), np.inf)

    @ignore_float_errors
    def select_alpha(self, rule: str, folds: Folds | None) -> float:
        """Return the ``alpha`` selected by cross-validation on ``folds``, or by BIC if ``folds`` is None.

        ``rule="cv1se"`` applies the one-standard-error rule. A default grid is extended while its smallest ``alpha``
        has the best score and the score is still improving.
        """
        # With separable data the deviance decreases indefinitely, so the search needs an earlier limit.
        min_deviance_ratio = SATURATED_DEVIANCE_RATIO if self.path.loss.attainable_bounds else EXACT_DEVIANCE_RATIO
        for _ in range(MAX_GRID_EXTENSIONS):
            table = None if folds is None else self.cross_validate(folds)
            scores = self._compute_bic() if table is None else table["mean"].to_numpy()
            best_index = int(scores.argmin())
            is_improving = len(scores) > 1 and scores[-2] - scores[-1] > MIN_RELATIVE_IMPROVEMENT * abs(scores[-1])
            if (
                best_index < len(scores) - 1
                or not (self.is_extensible and is_improving)
                or self.points[-1].deviance < min_deviance_ratio * self.path.null_deviance
            ):
                break
            self._extend_path(
                self.alphas[-1] * np.geomspace(1, EXTENSION_RATIO, EXTENSION_POINT_COUNT)[1:],
                allow_truncation=True,
                stop_early=False,
            )
        if not np.isfinite(scores[best_index]):
            raise ConvergenceError("No value of alpha converged in every fold. Pass alpha as a number.")
        if rule == "cv1se" and table is not None:
            best_index = int(np.flatnonzero(scores <= scores[best_index] + table["se"].iloc[best_index])[0])
        return float(self.alphas[best_index])
