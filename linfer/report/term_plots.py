"""Term plots: one panel per term, with its contribution, a confidence band, a rug and partial residuals."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import LinferError, LinferWarning, format_list, warn
from ..formula.groupings import Grouping
from ..formula.spec import FormulaSpec, Term
from ..inference import scenarios
from ..inference.curves import BandOptions, build_smooth_matrix, find_curve
from ..inference.distributions import compute_critical_value
from ..inference.fit import Fit
from ..inference.prediction import is_link_scale
from ..inference.residuals import compute_residuals
from ..inference.terms import build_term_design, compute_term_contributions
from ..linalg.gram import Covariance
from ..linalg.matrix import Matrix
from ..objective.links import LINKS
from ..runtime import Array, ignore_float_errors
from .canvas import (
    MAX_PANELS,
    create_figure,
    draw_points,
    draw_rug,
    escape_mathtext,
    set_labels,
    set_level_ticks,
    subsample_indices,
)
from .random_effects import draw_caterpillar

UNPLOTTABLE_REMEDY = (
    "It draws smooths of up to two variables and other terms of one; for the rest use plot_predictions."
)
MAX_DENSE_LEVELS = 500  # a factor with more is drawn without forming its dummies
PARAMETRIC_GRID_SIZE = 200  # points on the curve of a parametric term
SMOOTH_GRID_SIZE = 400  # points on the curve of a smooth
SURFACE_GRID_SIZE = 60  # points along each axis of a contour plot
MAX_DATA_DISTANCE = 7  # in grid steps; contours farther from the data are extrapolation and are masked
MAX_LARGE_LEVEL_MARKERS = 50  # from this many factor levels, markers are drawn small
MAX_LARGE_EFFECT_MARKERS = 60  # likewise for random effects
RESIDUAL_QUANTILES, RESIDUAL_FENCE = (0.05, 0.95), 1.0  # the axis ends this many of their ranges beyond them


class _Panels(NamedTuple):
    """The curves to plot, as a term and the index of a level, and the random effects, as a grouping and an index."""

    curves: list[tuple[Term, int]]
    random_effects: list[tuple[Grouping, int]]


def plot_terms(fit: Fit, names: Any, which: str, residuals: bool, options: BandOptions, ax: Any) -> Any:
    """Plot the terms in ``names``, by default all that can be plotted, with confidence bands."""
    spec = scenarios.require_formula_spec(fit, "This plot")
    curves, random_effects = _list_all_panels(spec) if names is None else _list_named_panels(spec, names)
    figure, axes = _create_panels(ax, len(curves) + len(random_effects), "terms=")
    plotter, axes_by_term = _TermPlotter(fit, not is_link_scale(which), residuals, options), dict[str, list[Any]]()
    for panel, (term, level) in zip(axes, curves, strict=False):
        plotter.draw(panel, term, level)
        axes_by_term.setdefault(term.name, []).append(panel)
    for term_axes in axes_by_term.values():
        _share_scale(term_axes)
    for panel, (grouping, effect) in zip(axes[len(curves) :], random_effects, strict=False):
        draw_caterpillar(panel, fit, grouping, effect, options.alpha)
        labels = {index: label for label, index in grouping.smooth_labels.items()}
        panel.set_title(escape_mathtext(labels.get(effect, f"{grouping.effect_names[effect]} | {grouping.name}")))
    return figure


def plot_differences(fit: Fit, table: pd.DataFrame, ax: Any) -> Any:
    """Plot the result of `compute_differences`, with a panel for each pair of levels."""
    pairs = table.index.unique(0)
    figure, axes = _create_panels(ax, len(pairs), "the name of one level's curve")
    for panel, pair in zip(axes, pairs, strict=False):
        curve = table.loc[pair].sort_index()
        panel.axhline(0, color="0.5", linewidth=1)
        panel.fill_between(curve.index, curve["ci_lower"], curve["ci_upper"], color="C0", alpha=0.25, linewidth=0)
        panel.plot(curve.index, curve["difference"], color="C0")
        set_labels(panel, curve.index.name, f"difference in {_format_predictor(fit)}", f"{pairs.name}: {pair}")
    _share_scale(axes[: len(pairs)])
    return figure


def _create_panels(ax: Any, count: int, selector: str) -> tuple[Any, list[Any]]:
    if count > MAX_PANELS:
        raise LinferError(f"The model has {count} panels to plot. Select at most {MAX_PANELS} with {selector}.")
    column_count = min(count, 2 if count == 4 else 3)
    return create_figure(ax, -(-count // column_count), column_count, (4.4, 3.4) if count > 1 else (5.5, 4.0), count)


def _share_scale(axes: list[Any]) -> None:
    """Give ``axes`` the same vertical limits."""
    limits = np.array([panel.get_ylim() for panel in axes])
    for panel in axes if len(axes) > 1 else ():
        panel.set_ylim(limits.min(), limits.max())


def _format_predictor(fit: Fit) -> str:
    response, link = fit.spec.response.names[0], fit.family.link.name
    return response if link == "identity" else f"{link}({response})"


def _is_plottable(spec: FormulaSpec, term: Term) -> bool:
    if term.name in spec.smooths:
        return len(spec.smooths[term.name].data_ranges) <= 2
    is_univariate = len(term.factors) == 1 and len(spec.get_term_variables(term)) == 1
    return is_univariate and spec.factors[term.name].expression.row_wise


def _list_curves(spec: FormulaSpec, term: Term) -> list[tuple[Term, int]]:
    """Return the panels of ``term``. The curves of ``bs="fs"`` share one, which has the level -1."""
    if not _is_plottable(spec, term):
        raise LinferError(f"plot_terms cannot draw {term.name!r}. {UNPLOTTABLE_REMEDY}")
    smooth = spec.smooths.get(term.name)
    return [
        (term, level)
        for level in ([0] if smooth is None else [-1] if smooth.shares_smoothness else smooth.curve_levels)
    ]


def _list_all_panels(spec: FormulaSpec) -> _Panels:
    """Return a panel for each term that has one, and warn of the others."""
    terms = sorted(
        (term for term in spec.terms if term.factors), key=lambda term: (term.name not in spec.smooths, term.order)
    )
    curves = [curve for term in terms if _is_plottable(spec, term) for curve in _list_curves(spec, term)]
    random_effects = [(grouping, effect) for grouping in spec.groupings for effect in range(len(grouping.effect_names))]
    if not (curves or random_effects):
        raise LinferError(f"plot_terms can draw no term of this model. {UNPLOTTABLE_REMEDY}")
    if omitted := [term.name for term in terms if not _is_plottable(spec, term)]:
        warn(f"plot_terms omits {format_list(omitted)}. {UNPLOTTABLE_REMEDY}", LinferWarning)
    return _Panels(curves, random_effects)


def _list_named_panels(spec: FormulaSpec, names: Any) -> _Panels:
    panels = _Panels([], [])
    for name in [names] if isinstance(names, str) else names:
        if random_effects := [(g, effect) for g in spec.groupings for effect in _find_random_effects(name, g)]:
            panels.random_effects.extend(random_effects)
        else:
            curve = find_curve(spec, name)
            panels.curves.extend([curve] if curve else _list_curves(spec, spec.get_term(name)))
    if not any(panels):
        raise LinferError("terms= is empty. Name a term, or omit it.")
    return panels


def _find_random_effects(name: Any, grouping: Grouping) -> list[int]:
    """Return the indices of the effects of ``grouping`` that the user's ``name`` selects."""
    compact_name = str(name).replace(" ", "")
    if name == grouping.name:
        return list(range(len(grouping.effect_names)))
    terms = {effect: term for term, start, stop in grouping.blocks for effect in range(start, stop)}
    terms = {effect: term.replace(" ", "") for effect, term in terms.items()}
    return [e for e, term in terms.items() if compact_name == term or compact_name.startswith(term[:-1] + ",bs=")]


class _TermPlotter:
    """Plotter for the terms of one fit.

    Bands include the uncertainty of the overall mean, which gives nearly nominal coverage (Marra and Wood 2012).
    """

    def __init__(self, fit: Fit, is_response_scale: bool, show_residuals: bool, options: BandOptions) -> None:
        self.fit, self.is_response_scale = fit, is_response_scale
        self.show_residuals, self.options = show_residuals, options
        self.spec = scenarios.require_formula_spec(fit, "")
        self.model_frame = fit.require_in_memory_data("This plot").model_frame
        self.link = fit.family.link if is_response_scale else LINKS["identity"]
        self.column_means = fit.rows.map_reduce(lambda chunk: chunk.X.rmatvec(np.ones(chunk.size))) / fit.rows.size
        self.coef = np.where(fit.finite_mask | fit.estimate.aliased, fit.estimate.coef, np.nan)

    @cached_property
    def working_residuals(self) -> Array:
        return self.fit.rows.map_concatenate(lambda chunk: compute_residuals(self.fit, chunk, "working"))

    def _compute_baseline(self, term: Term) -> tuple[Array, float]:
        """Return the mean design row with the columns of ``term`` set to zero, and the offset of the plotted curve.

        On the response scale, the offset is the mean contribution of the other terms. On the link scale, it centres a
        parametric term and is zero for a smooth.
        """
        other_means = self.column_means.copy()
        other_means[term.columns] = 0
        term_mean = (
            0.0 if term.name in self.spec.smooths else float((self.column_means - other_means) @ self.fit.estimate.coef)
        )
        return other_means, float(other_means @ self.fit.estimate.coef) if self.is_response_scale else -term_mean

    def _compute_covariance(self, term: Term, term_matrix: Array | Matrix, other_means: Array) -> Covariance:
        """Return the covariance of the plotted points. For the levels of a large factor it has only their variances."""
        covariance = self.fit.covariance
        if isinstance(term_matrix, Matrix):
            products = covariance.matvec(other_means)
            variances = term_matrix.compute_variances(covariance.select(term.columns))
            variances += other_means @ products + 2 * term_matrix.matvec(products[term.columns])
            return Covariance(np.zeros((len(variances), 0)), variances)
        design_matrix = np.tile(other_means, (len(term_matrix), 1))
        design_matrix[:, term.columns] = term_matrix
        return covariance.transform(design_matrix)

    @ignore_float_errors
    def _compute_band(self, term: Term, term_matrix: Array | Matrix) -> list[Array]:
        """Return the estimate, lower bound and upper bound for ``term_matrix`` of shape (points, term columns)."""
        (other_means, offset), coef = self._compute_baseline(term), self.coef[term.columns]
        eta = offset + (term_matrix.matvec(coef) if isinstance(term_matrix, Matrix) else term_matrix @ coef)
        half_width: Any = 0.0
        if self.fit.penalty_info is None or self.fit.penalty_info.kind == "posterior":
            half_width = self.options.compute_half_widths(
                self.fit, self._compute_covariance(term, term_matrix, other_means)
            )
        return [
            self.link.inverse(self.link.clip_to_monotone_range(eta + sign * half_width, eta)) for sign in (0, -1, 1)
        ]

    @ignore_float_errors
    def _draw_partial_residuals(self, ax: Any, term: Term, x: Array, row_indices: Array, to_axis_values: Any) -> None:
        """Draw the partial residuals of a subsample of ``row_indices``."""
        indices = row_indices[subsample_indices(x[row_indices])]
        if self.show_residuals and not (self.is_response_scale and self.fit.family.discrete):
            contribution = (
                compute_term_contributions(self.spec, self.fit.rows.take(indices), self.coef)[term.name]
                + self._compute_baseline(term)[1]
            )
            mean = self.link.inverse(contribution)
            x, y = (
                to_axis_values(x[indices]),
                mean + self.working_residuals[indices] * self.link.slope(contribution, mean),
            )
            low, high = np.nanquantile(np.where(np.isfinite(y), y, np.nan), RESIDUAL_QUANTILES) if len(y) else (0, 0)
            low, high = low - RESIDUAL_FENCE * (high - low), high + RESIDUAL_FENCE * (high - low)
            draw_points(ax, x, y, np.flatnonzero((y >= low) & (y <= high)), "0.55")
            for is_beyond, marker, height in ((y < low, "v", 0.0), (y > high, "^", 1.0)):  # marked on the frame
                if is_beyond.any():
                    heights, transform = np.full(is_beyond.sum(), height), ax.get_xaxis_transform()
                    ax.scatter(x[is_beyond], heights, 16, "C3", marker=marker, transform=transform, clip_on=False)

    def draw(self, ax: Any, term: Term, level: int) -> None:
        """Draw ``term`` on ``ax``. ``level`` is the index of a smooth's ``by`` level."""
        smooth, columns, size = self.spec.smooths.get(term.name), self.model_frame.columns, self.model_frame.size
        row_indices, title = np.arange(size), term.name
        if smooth is None:
            (name,) = self.spec.get_term_variables(term)
            levels, x = scenarios.get_levels(self.fit, name), columns[name].values
            grid = np.arange(len(levels)) if levels else np.linspace(np.nanmin(x), np.nanmax(x), PARAMETRIC_GRID_SIZE)
            new_column = scenarios.repeat_column(
                self.spec, name, levels or columns[name].convert_from_numeric(grid), np.arange(len(grid))
            )
            predictors = self.spec.evaluate_term_predictors(term, {name: new_column}, len(grid))
            term_rows = build_term_design(self.spec, term, len(grid)).build_matrix(predictors, len(grid))
            matrix: Any = term_rows if len(grid) > MAX_DENSE_LEVELS and levels else term_rows.to_array().T
        else:
            name, levels, index = smooth.arguments[0].name, None, smooth.curve_levels.index(max(level, 0))
            width = (term.stop - term.start) // len(smooth.curve_levels)
            curve_columns = (
                term.columns if level < 0 else slice(term.start + index * width, term.start + (index + 1) * width)
            )
            label = term.name if level < 0 else smooth.curve_labels[index]
            title = f"{label}, edf {self.fit.estimate.edf[curve_columns].sum():.1f}"
            if not smooth.bases:
                return self._draw_random_effects(ax, curve_columns, title, name)
            if level < 0:
                return self._draw_all_curves(ax, term, title)
            values = [factor.evaluate(columns, size) for factor in smooth.factors]
            row_indices = np.flatnonzero(values[-1] == level) if smooth.by and smooth.by.levels else row_indices
            if len(smooth.data_ranges) == 2:
                return self._draw_surface(ax, term, level, [column[row_indices] for column in values[:2]], title)
            x, grid = values[0], np.linspace(*smooth.data_ranges[0], SMOOTH_GRID_SIZE)
            matrix = build_smooth_matrix(self.fit, term, [grid], level)
        estimate, low, high = self._compute_band(term, matrix)
        if levels:
            ax.vlines(grid, low, high, color="C0")
            ax.plot(grid, estimate, "o", color="C0", markersize=5 if len(levels) < MAX_LARGE_LEVEL_MARKERS else 1)
            set_level_ticks(ax, levels)
        else:
            to_axis_values = columns[name].convert_from_numeric if name in columns else np.asarray
            if smooth is None or smooth.by is None or smooth.by.levels is not None:
                self._draw_partial_residuals(ax, term, x, row_indices, to_axis_values)
            ax.fill_between(to_axis_values(grid), low, high, color="C0", alpha=0.25, linewidth=0)
            ax.plot(to_axis_values(grid), estimate, color="C0")
            draw_rug(ax, to_axis_values(x[row_indices[subsample_indices(x[row_indices])]]))
        set_labels(ax, name, self._format_effect_label(), title)

    def _format_effect_label(self) -> str:
        return self.spec.response.names[0] if self.is_response_scale else f"effect on {_format_predictor(self.fit)}"

    def _draw_all_curves(self, ax: Any, term: Term, title: str) -> None:
        """Draw the curve of each level, without bands. The levels share one basis."""
        smooth = self.spec.smooths[term.name]
        grid, name = np.linspace(*smooth.data_ranges[0], SMOOTH_GRID_SIZE), smooth.arguments[0].name
        coef = self.coef[term.columns].reshape(len(smooth.curve_levels), -1)
        eta = build_smooth_matrix(self.fit, term, [grid], 0)[:, : coef.shape[1]] @ coef.T
        column = self.model_frame.columns.get(name)
        x = grid if column is None else column.convert_from_numeric(grid)
        ax.plot(x, self.link.inverse(eta + self._compute_baseline(term)[1]), color="C0", alpha=0.5, linewidth=1)
        set_labels(ax, name, self._format_effect_label(), title)

    def _draw_random_effects(self, ax: Any, columns: slice, title: str, name: str) -> None:
        """Draw the sorted random effects with their intervals."""
        order = np.argsort(self.coef[columns])
        effects = self.coef[columns][order]
        half_width = compute_critical_value(self.options.alpha, self.fit.df_test) * self.fit.bse[columns][order]
        ax.vlines(
            range(len(order)),
            effects - half_width,
            effects + half_width,
            color="C0",
            alpha=1 if len(order) < MAX_LARGE_EFFECT_MARKERS else 0.15,
        )
        ax.plot(effects, "o", color="C0", markersize=4 if len(order) < MAX_LARGE_EFFECT_MARKERS else 1)
        levels = next(
            smooth.arguments[0].levels
            for smooth in self.spec.smooths.values()
            if smooth.arguments[0].name == name and not smooth.bases
        )
        if levels and len(levels) == len(order):
            set_level_ticks(ax, [levels[i] for i in order])
        set_labels(ax, f"{name}, in order of effect", "random effect", title)

    def _draw_surface(self, ax: Any, term: Term, level: int, data: list[Array], title: str) -> None:
        """Draw the contours of a smooth of two variables, masked far from the data."""
        smooth, indices = self.spec.smooths[term.name], subsample_indices(*data)
        grid = np.meshgrid(*(np.linspace(*limits, SURFACE_GRID_SIZE) for limits in smooth.data_ranges))
        eta = build_smooth_matrix(self.fit, term, [axis.ravel() for axis in grid], level) @ self.coef[term.columns]
        ranges, grid_shape = np.array(smooth.data_ranges), (SURFACE_GRID_SIZE, SURFACE_GRID_SIZE)
        grid_coordinates = (SURFACE_GRID_SIZE - 1) * (np.array(data)[:, indices] - ranges[:, :1]) / np.diff(ranges)
        occupied_cells = np.unique(np.rint(grid_coordinates), axis=1)
        all_cells = np.indices(grid_shape)[::-1].reshape(2, -1)
        squared_distance = ((all_cells[:, :, None] - occupied_cells[:, None]) ** 2).sum(axis=0).min(axis=1)
        values = self.link.inverse(eta + self._compute_baseline(term)[1])
        surface = np.ma.masked_where(squared_distance > MAX_DATA_DISTANCE**2, values).reshape(grid_shape)
        ax.figure.colorbar(
            ax.contourf(*grid, surface, 12, cmap="viridis"), ax=ax, label=escape_mathtext(self._format_effect_label())
        )
        ax.scatter(data[0][indices], data[1][indices], 3, "white", alpha=0.6, linewidths=0, rasterized=True)
        set_labels(ax, smooth.arguments[0].name, smooth.arguments[1].name, title)
