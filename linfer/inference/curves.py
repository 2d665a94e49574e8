"""The curves of a univariate smooth: their values, derivatives and differences, with confidence bands."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import TIME_KINDS, Column, as_numeric_column, read_numeric_values
from ..errors import LinferError, check_choice
from ..formula.coding import format_column_label
from ..formula.factors import Factor
from ..formula.spec import FormulaSpec, Spec, Term
from ..linalg.blocks import CODE_DTYPE
from ..linalg.gram import Covariance
from ..runtime import Array
from .distributions import compute_critical_value
from .fit import Fit
from .smooths import add_selection_uncertainty
from .terms import build_term_design

DEFAULT_POINT_COUNT = 100
RELATIVE_STEP = 1e-6  # of the range: near the cube root of the machine precision, as central differences need
MAX_STEP_FRACTION = 1e-4  # of the distance from zero
BAND_DRAW_COUNT = 10_000  # for a simultaneous band; its level has a standard error of 0.2%
MAX_BAND_POINTS = 1000  # of a longer curve, evenly spaced points determine the band's width
MIN_EIGENVALUE = 1e-8  # of a correlation matrix; smaller components do not affect the maximum
MAX_COMPARED_LEVELS = 50  # 1,225 pairs


@dataclass(frozen=True)
class BandOptions:
    """The level ``1 - alpha`` of a band, whether that holds for the whole curve, and whether ``sp`` is uncertain."""

    alpha: float
    simultaneous: bool
    unconditional: bool

    def adjust_fit(self, fit: Fit) -> Fit:
        """Validate the options, and return ``fit`` with the covariance that they ask for."""
        check_choice("simultaneous", self.simultaneous, (True, False))
        check_choice("unconditional", self.unconditional, (True, False))
        return add_selection_uncertainty(fit) if self.unconditional else fit

    def compute_half_widths(self, fit: Fit, covariance: Covariance) -> Array:
        """Return the band's half-widths (m,) for estimates with this ``covariance``."""
        errors, pointwise = np.sqrt(covariance.variances), compute_critical_value(self.alpha, fit.df_test)
        if not self.simultaneous or not (is_random := errors > 0).any():
            return pointwise * errors
        indices = np.flatnonzero(is_random)
        indices = indices[:: len(indices) // MAX_BAND_POINTS + 1]
        correlations = covariance.select(indices).to_array() / np.outer(errors[indices], errors[indices])
        eigenvalues, eigenvectors = np.linalg.eigh(correlations)
        root, generator = (
            (eigenvectors * np.sqrt(np.abs(eigenvalues)))[:, eigenvalues > MIN_EIGENVALUE],
            np.random.default_rng(0),
        )
        maxima = np.abs(generator.standard_normal((BAND_DRAW_COUNT, root.shape[1])) @ root.T).max(axis=1)
        if np.isfinite(fit.df_test):
            maxima /= np.sqrt(generator.chisquare(fit.df_test, BAND_DRAW_COUNT) / fit.df_test)
        return max(float(np.quantile(maxima, 1 - self.alpha)), pointwise) * errors


def build_smooth_matrix(fit: Fit, term: Term, arguments: list[Array], level: int) -> Array:
    """Return a smooth's design matrix (points, columns) at ``arguments``, for the index ``level`` of ``by``."""
    smooth, point_count = fit.spec.smooths[term.name], len(arguments[0])
    by = []
    if smooth.by is not None:
        by = [np.ones(point_count) if smooth.by.levels is None else np.full(point_count, level, CODE_DTYPE)]
    design = build_term_design(fit.spec, term, point_count)
    return design.build_matrix(smooth.read_inputs([*arguments, *by]), point_count).to_array().T


def find_curve(spec: Spec, name: Any) -> tuple[Term, int] | None:
    """Return the term and the level's index of the curve that a summary prints as ``name``, if there is one."""
    for term in spec.smooth_terms:
        smooth = spec.smooths[term.name]
        for level, label in zip(smooth.curve_levels, smooth.curve_labels, strict=True):
            if label == name != term.name:
                return term, level
    return None


class _CurveGrid:
    """The points ``at`` on the smooth ``name``: for ``s(log(x))``, values of ``x`` unless ``name`` is ``log(x)``.

    ``levels`` maps the label of each selected curve to the index of its level.
    """

    def __init__(self, fit: Fit, name: str | None, at: Any) -> None:
        curve = find_curve(fit.spec, name)
        self.fit, (self.term, in_argument_units) = fit, _find_smooth(fit.spec, curve[0].name if curve else name)
        self.smooth = smooth = fit.spec.smooths[self.term.name]
        self.levels = dict(zip(smooth.curve_labels, smooth.curve_levels, strict=True))
        self.levels = {str(name): curve[1]} if curve else self.levels
        self.variable = None if in_argument_units else find_source_variable(fit.spec, smooth.arguments[0])
        self.low, self.high = smooth.data_ranges[0]
        if self.variable is not None and smooth.variable_range is not None:
            self.low, self.high = smooth.variable_range
        elif at is None:  # no range of the variable is known
            self.variable = None
        self.label = self.variable or smooth.arguments[0].name
        try:
            self.x = np.linspace(self.low, self.high, DEFAULT_POINT_COUNT) if at is None else read_numeric_values(at)
        except (TypeError, ValueError):
            self.x = np.array([np.nan])
        if self.x.ndim != 1 or not len(self.x) or not np.isfinite(self.x).all():
            raise LinferError(f"at= must contain finite numeric values or dates of {self.label!r}.")

    def build_index(self) -> pd.Index:
        """Return the points as labels, which are dates or durations if the variable is."""
        spec = self.fit.spec
        kind = spec.types[self.label].kind if isinstance(spec, FormulaSpec) and self.label in spec.types else "number"
        labels = Column(self.label, kind, self.x).convert_from_numeric(self.x) if kind in TIME_KINDS else self.x
        return pd.Index(labels, name=self.label)

    def build_matrix(self, x: Array, level: int) -> Array:
        if self.variable is not None:
            x = self.smooth.arguments[0].evaluate({self.variable: as_numeric_column(self.variable, x)}, len(x))
        return build_smooth_matrix(self.fit, self.term, [x], level)

    def build_frame(self, title: str, contrasts: Array, columns: Any, options: BandOptions) -> pd.DataFrame:
        """Return the table of ``contrasts`` (points, k) of the coefficients at ``columns``."""
        fit = self.fit
        coef = np.where(fit.estimate.aliased, 0, fit.params)[columns]
        is_used = np.asarray(contrasts.any(axis=0))
        estimate = contrasts[:, is_used] @ coef[is_used]
        covariance = fit.covariance.select(columns).select(is_used).transform(contrasts[:, is_used])
        half_widths = options.compute_half_widths(fit, covariance)
        values = [estimate, np.sqrt(covariance.variances), estimate - half_widths, estimate + half_widths]
        return pd.DataFrame(np.transpose(values), self.build_index(), [title, "se", "ci_lower", "ci_upper"])


def _stack_frames(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return next(iter(frames.values())) if len(frames) == 1 else pd.concat(frames)


def compute_curves(fit: Fit, name: str | None, at: Any, options: BandOptions) -> pd.DataFrame:
    """Return a smooth's values, with their standard errors and band."""
    grid = _CurveGrid(options.adjust_fit(fit), name, at)
    return _stack_frames(
        {
            label: grid.build_frame("effect", grid.build_matrix(grid.x, level), grid.term.columns, options)
            for label, level in grid.levels.items()
        }
    )


def compute_derivative(fit: Fit, name: str | None, at: Any, options: BandOptions) -> pd.DataFrame:
    """Return a smooth's derivative by central differences, with its standard error and band."""
    grid, frames = _CurveGrid(options.adjust_fit(fit), name, at), {}
    x, step = grid.x, np.full(len(grid.x), RELATIVE_STEP * (grid.high - grid.low))
    if grid.variable is not None:  # a transform such as log() may be undefined beyond zero
        step = np.where(x != 0, np.minimum(step, MAX_STEP_FRACTION * np.abs(x)), step)
    above, below = x + step, np.where((x == 0) & (grid.low >= 0) & (grid.variable is not None), x, x - step)
    for label, level in grid.levels.items():
        slopes = (grid.build_matrix(above, level) - grid.build_matrix(below, level)) / (above - below)[:, None]
        frames[label] = grid.build_frame("derivative", slopes, grid.term.columns, options)
    return _stack_frames(frames)


def compute_differences(fit: Fit, name: str | None, at: Any, group_means: bool, options: BandOptions) -> pd.DataFrame:
    """Return the difference between the curves of each pair of levels, with the factor's own effect if asked."""
    check_choice("group_means", group_means, (True, False))
    by_levels = {name: smooth for name, smooth in fit.spec.smooths.items() if smooth.by and smooth.by.levels}
    if len(by_levels) == 1:  # the variable or the factor then names it, even beside a reference smooth
        ((term_name, smooth),) = by_levels.items()
        name = term_name if name in (None, *(factor.name for factor in smooth.factors)) else name
    grid = _CurveGrid(options.adjust_fit(fit), name, at)
    by = grid.smooth.by
    if by is None or by.levels is None:
        raise LinferError(
            f"{grid.term.name!r} has no by= factor. The smooths with one are {list(by_levels) or 'none'}."
        )
    if len(by.levels) > MAX_COMPARED_LEVELS:
        raise LinferError(f"{by.name!r} has {len(by.levels):,} levels, and at most {MAX_COMPARED_LEVELS} are compared.")
    levels, columns = range(len(by.levels)), np.r_[grid.term.columns]
    matrices = [grid.build_matrix(grid.x, level) for level in levels]
    if group_means and (main := next((term for term in fit.spec.terms if term.factors == (by.name,)), None)):
        design = build_term_design(fit.spec, main, len(levels))
        level_rows = design.build_matrix({by.name: np.array(levels, CODE_DTYPE)}, len(levels)).to_array().T
        matrices = [np.hstack([matrices[i], np.tile(level_rows[i], (len(grid.x), 1))]) for i in levels]
        columns = np.r_[grid.term.columns, main.columns]
    labels, selected = [format_column_label(level) for level in by.levels], set(grid.levels.values())
    frames = {
        f"{labels[b]} - {labels[a]}": grid.build_frame("difference", matrices[b] - matrices[a], columns, options)
        for a, b in itertools.combinations(levels, 2)
        if selected & {a, b}
    }
    return pd.concat(frames, names=[by.name])


def _find_smooth(spec: Spec, name: str | None) -> tuple[Term, bool]:
    """Return the univariate smooth that ``name`` selects, and whether ``name`` is that smooth's argument."""
    if name is None and len(spec.smooths) != 1:
        raise LinferError(f"Specify the smooth with term=. The model has {list(spec.smooths) or 'none'}.")
    by_argument = [
        term
        for term in spec.smooth_terms
        if [factor.name.replace(" ", "") for factor in spec.smooths[term.name].arguments]
        == [str(name).replace(" ", "")]
    ]
    term = spec.smooth_terms[0] if name is None else by_argument[0] if len(by_argument) == 1 else spec.get_term(name)
    if term.name not in spec.smooths or len(spec.smooths[term.name].data_ranges) != 1:
        raise LinferError(
            f"{term.name!r} is not a smooth of one continuous variable. For other terms use get_margeff(at=...)."
        )
    return term, len(by_argument) == 1


def find_source_variable(spec: Spec, argument: Factor) -> str | None:
    """Return the numeric column of which ``argument`` is a row-wise transform, if there is exactly one."""
    expression = argument.expression
    if expression.is_column or len(expression.columns) != 1 or not expression.row_wise:
        return None
    is_numeric = isinstance(spec, FormulaSpec) and spec.types[expression.columns[0]].kind == "number"
    return expression.columns[0] if is_numeric else None
