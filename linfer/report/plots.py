"""Plots of a fit: residual diagnostics, coefficients, and predictions against one variable."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..errors import LinferError
from ..inference import scenarios
from ..inference.class_prediction import ClassPrediction
from ..inference.fit import Fit
from ..inference.mixed.prediction import MixedPrediction
from ..inference.parts.prediction import DistributionPrediction
from ..inference.prediction import Prediction, is_link_scale
from ..inference.residuals import Influence
from ..inference.response_distribution import compute_quantile_residuals
from ..inference.scenarios import get_reference_values
from ..objective.families import Family
from ..runtime import Array
from .canvas import (
    MAX_PANELS,
    create_figure,
    draw_points,
    draw_rug,
    draw_trend,
    escape_mathtext,
    set_labels,
    set_level_ticks,
    subsample_indices,
)
from .event_study import find_period_factor, plot_event_study
from .summary import MAX_UNABRIDGED_LEVELS, build_coefficient_frame, get_ratio_name

NORMAL_MAD = 0.6745  # median absolute deviation of the standard normal distribution
MAX_QQ_POINTS = 2000  # larger Q-Q plots are subsampled
LABELLED_POINT_COUNT = 3  # most extreme rows that are annotated with their index
MAX_GROUP_CURVES = 30  # more curves for the levels of a grouping cannot be told apart
MAX_COEFFICIENT_LABELS = 60  # more tick labels overlap
MAX_MINOR_TICK_RATIO = 30  # minor ticks of a log axis are labelled only if the intervals span a smaller ratio
GRID_SIZE = 200  # points on a prediction curve


def plot_diagnostics(fit: Fit) -> Any:
    """Plot residuals against fitted values, normal Q-Q, scale-location, and influence or weights.

    A GLM shows quantile residuals, which are standard normal if the model is correct.
    """
    fit.require_in_memory_data("This plot")
    family, loss = fit.family, fit.estimate.loss
    fitted = fit.rows.map_concatenate(lambda chunk: fit.family.link.inverse(fit.compute_eta(chunk)))
    influence = Influence(fit).summary_frame() if fit.kind.has_response_distribution else None
    if influence is None:
        residuals = fit.rows.map_concatenate(
            lambda chunk: (chunk.y - fit.compute_eta(chunk)) * np.sqrt(chunk.precision)
        )
        residuals, residual_label = residuals / (np.median(np.abs(residuals)) / NORMAL_MAD or 1.0), "scaled residual"
    elif not loss.is_quadratic and family.has_likelihood and type(family).cdf is not Family.cdf:
        residuals, residual_label = compute_quantile_residuals(fit, 0), "quantile residual"
    else:
        residuals, residual_label = influence["standard_resid"].to_numpy(), "standardised residual"
    response = fit.spec.response.names[0]
    figure, (residual_ax, qq_ax, scale_ax, influence_ax) = create_figure(None, 2, 2, (4.6, 3.5))
    indices = subsample_indices(fitted, residuals)
    for ax, values in ((residual_ax, residuals), (scale_ax, np.sqrt(np.abs(residuals)))):
        draw_points(ax, fitted, values, indices)
        draw_trend(ax, fitted, values)
    set_labels(residual_ax, f"fitted {response}", residual_label, "Pattern")
    set_labels(scale_ax, f"fitted {response}", f"√|{residual_label}|", "Spread")

    sorted_residuals = np.sort(residuals[np.isfinite(residuals)])
    ranks = np.arange(len(sorted_residuals))
    if len(ranks) > MAX_QQ_POINTS:  # subsample uniformly in normal scores, so that the tails keep every point
        probabilities = special.ndtr(np.linspace(-6, 6, MAX_QQ_POINTS))
        ranks = np.unique((probabilities * len(ranks)).astype(int).clip(0, len(ranks) - 1))
    draw_points(qq_ax, special.ndtri((ranks + 0.5) / len(sorted_residuals)), sorted_residuals[ranks])
    qq_ax.axline((0, 0), slope=1, color="0.5", linewidth=1)
    set_labels(qq_ax, "normal quantile", residual_label, "Normality")

    residual_ax.axhline(0, color="0.5", linewidth=1, zorder=0)
    if influence is not None:
        leverage, standardised, cooks_distance = (
            influence[column].to_numpy() for column in ("hat_diag", "standard_resid", "cooks_d")
        )
        _draw_labelled_points(influence_ax, leverage, standardised, cooks_distance, influence.index)
        influence_ax.axhline(0, color="0.5", linewidth=1, zorder=0)
        set_labels(influence_ax, "leverage", "standardised residual", "Influence (largest Cook's distances named)")
    elif (weights := fit.kind.compute_row_weights(fit)) is not None:
        _draw_labelled_points(
            influence_ax, residuals, weights, np.abs(residuals), fit.require_in_memory_data("").model_frame.index
        )
        set_labels(influence_ax, residual_label, "weight", "Weights (largest residuals named)")
    else:
        influence_ax.remove()
    figure.suptitle(escape_mathtext(fit.spec.title), wrap=True)
    return figure


def plot_quantile_residuals(fit: Fit) -> Any:
    """Plot quantile residuals against the first linear predictor, and against normal quantiles."""
    residuals, eta = (
        compute_quantile_residuals(fit, 0),
        fit.rows.map_concatenate(lambda chunk: fit.compute_eta(chunk)[0]),
    )
    index, ranks = fit.require_in_memory_data("This plot").model_frame.index, np.argsort(np.argsort(residuals))
    figure, axes = create_figure(None, 1, 2, (4.5, 3.8))
    quantiles = special.ndtri((ranks + 0.5) / len(ranks))
    for panel, x, label in zip(axes, (eta, quantiles), ("linear predictor", "normal quantile"), strict=True):
        _draw_labelled_points(panel, x, residuals, np.abs(residuals), index)
        panel.axline((0, 0) if x is quantiles else (x.mean(), 0), slope=float(x is quantiles), color="0.5", linewidth=1)
        set_labels(panel, label, "quantile residual", "")
    return figure


def _draw_labelled_points(ax: Any, x: Array, y: Array, priority: Array, index: pd.Index) -> None:
    """Draw a scatter plot, and annotate the points of highest ``priority`` with their ``index`` labels."""
    draw_points(ax, x, y, subsample_indices(x, y, priority))
    for row in np.argpartition(-np.nan_to_num(priority), min(LABELLED_POINT_COUNT, len(x) - 1))[:LABELLED_POINT_COUNT]:
        ax.annotate(escape_mathtext(index[row]), (x[row], y[row]), (3, 3), textcoords="offset points", fontsize=8)


def plot_quantile_process(fits: dict[float, Fit], terms: Any, alpha: float, ax: Any) -> Any:
    """Plot each coefficient and its confidence band against the quantile, one panel per coefficient."""
    quantiles, spec = sorted(fits), next(iter(fits.values())).spec
    selected_terms = (
        [term for term in spec.terms if term.name not in spec.smooths]
        if terms is None
        else [spec.get_term(name) for name in np.atleast_1d(terms)]
    )
    column_indices = [j for term in selected_terms for j in range(term.start, term.stop)]
    if not 0 < len(column_indices) <= MAX_PANELS:
        raise LinferError(
            f"The model has {len(column_indices)} coefficients to plot. Select 1 to {MAX_PANELS} with terms=."
        )
    frames = np.array([build_coefficient_frame(fits[q], alpha, False) for q in quantiles])
    column_count = min(len(column_indices), 2 if len(column_indices) == 4 else 3)
    figure, axes = create_figure(
        ax, -(-len(column_indices) // column_count), column_count, (4.0, 3.2), len(column_indices)
    )
    for panel, j in zip(axes, column_indices, strict=False):
        panel.fill_between(quantiles, frames[:, j, -2], frames[:, j, -1], alpha=0.25, linewidth=0)
        panel.plot(quantiles, frames[:, j, 0], "o-", markersize=4)
        set_labels(panel, "quantile", "coefficient", spec.names[j])
    return figure


def plot_coefficients(fit: Fit, terms: Any, exponentiate: bool, alpha: float, ax: Any) -> Any:
    """Plot the coefficients of ``terms`` with their ``1 - alpha`` confidence intervals."""
    spec = fit.spec
    if terms is None:
        selected_terms = [
            term
            for term in (spec.all_terms if spec.parts else spec.terms)
            if (term.factors or fit.kind.is_nonlinear)
            and term.name not in spec.smooths
            and term.stop - term.start <= 2 * MAX_UNABRIDGED_LEVELS
        ]
    else:
        selected_terms = [spec.get_term(name) for name in ([terms] if isinstance(terms, str) else terms)]
    event_terms = [term for term in (spec.terms if terms is None else selected_terms) if find_period_factor(fit, term)]
    if event_terms and (terms is None or len(event_terms) == len(selected_terms)):
        return plot_event_study(fit, event_terms, exponentiate, alpha, ax)
    column_indices = [j for term in selected_terms for j in fit.get_term_columns(term)]
    frame = build_coefficient_frame(fit, alpha, exponentiate).iloc[column_indices]
    if frame.empty:
        raise LinferError("There is no coefficient to plot by default. Select some with terms=.")
    estimate, positions = frame.iloc[:, 0].where(fit.finite_mask[column_indices]), np.arange(len(frame))
    figure, (ax, *_) = create_figure(ax, size=(6.5, min(1.3 + 0.3 * len(frame), 14)))
    ax.axvline(float(exponentiate), color="0.5", linewidth=1)
    ax.hlines(positions, frame["ci_lower"], frame["ci_upper"], color="C0")
    ax.plot(estimate, positions, "o", color="C0", markersize=5 if len(frame) <= MAX_COEFFICIENT_LABELS else 1)
    step = len(frame) // MAX_COEFFICIENT_LABELS + 1
    names = [escape_mathtext(name) + " (no estimate)" * bool(np.isnan(value)) for name, value in estimate.items()]
    ax.set_yticks(positions[::step], names[::step])
    ax.set_ylim(len(frame) - 0.5, -0.5)
    if exponentiate:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        if frame["ci_upper"].max() < MAX_MINOR_TICK_RATIO * frame["ci_lower"].min():
            ax.xaxis.set_minor_formatter("{x:g}")
    quantity = get_ratio_name(fit) if exponentiate else "coefficient"
    set_labels(ax, f"{quantity}, with {100 * (1 - alpha):g}% interval", "", spec.response.names[0])
    return figure


def plot_predictions(
    fit: Fit, variable: str, by: str | None, at: dict[str, Any], which: str, alpha: float, ax: Any
) -> Any:
    """Plot predictions against ``variable``, with one curve for each value of ``by`` or each class.

    The other variables are fixed at their mean or most frequent level, unless ``at`` sets them.
    """
    fit = fit.kind.build_average_fit(fit) if fit.spec.absorbed else fit
    mixed_fit, fit = fit, fit.select_groupings({by, *at} - {None})  # type: ignore[arg-type]
    spec, data = scenarios.require_formula_spec(fit, "This plot"), fit.require_in_memory_data("This plot")
    group_levels = {grouping.name: grouping.build_index() for grouping in spec.groupings}
    scenarios.check_variables(fit, [variable, *(name for name in (*at, by) if name not in (None, *group_levels))])
    if by in group_levels and by not in at:
        if len(group_levels[by]) > MAX_GROUP_CURVES:
            raise LinferError(f"{by!r} has more than {MAX_GROUP_CURVES} levels. Select some with at={{{by!r}: [...]}}.")
        at = at | {by: list(group_levels[by])}
    column, levels = data.model_frame.columns[variable], scenarios.get_levels(fit, variable)
    grid = levels or column.convert_from_numeric(
        np.linspace(np.nanmin(column.values), np.nanmax(column.values), GRID_SIZE)
    )
    fixed_values = get_reference_values(fit) | at
    groups = [None] if by is None else np.atleast_1d(at[by]).tolist() if by in at else scenarios.get_levels(fit, by)
    if groups is None:
        by_column = data.model_frame.columns[str(by)]
        groups = list(by_column.convert_from_numeric(np.unique(np.nanquantile(by_column.values, [0.1, 0.5, 0.9]))))
    has_curve_by_output = bool(fit.output_labels) and (
        not spec.parts or which in ("response", "mean") or (spec.response.is_joint and which != "precision")
    )
    if has_curve_by_output:
        if by is not None:
            raise LinferError(
                "The plot has a curve for each class, so by= is not supported. Set other variables with at=."
            )
        groups = fit.output_labels[not spec.parts and is_link_scale(which) :]
    figure, (ax, *_) = create_figure(ax)
    offset_roles = [role for role in ("offset", "exposure") if role in spec.sources]
    row_options: dict[str, Any] = {role: float(role == "exposure") for role in offset_roles}
    offset_links = [link for name in spec.variables for link in spec.get_offset_links(name)]
    unit = " per unit of exposure" * ("exposure" in set(offset_roles) - {link.role for link in offset_links})
    is_mean = bool(spec.parts) and which in ("response", "mean") and not offset_links
    if is_mean and offset_roles and (offset := fit.get_statistic("reference_offset")):
        row_options[offset_roles[0]] = np.exp(offset) if offset_roles[0] == "exposure" else offset
        unit = " at the mean offset"
    for i, group in enumerate(groups):
        new_data = pd.DataFrame(fixed_values | ({} if by is None else {by: group}) | {variable: grid})
        row_options |= {link.role: link.evaluate(new_data[link.variable].to_numpy(float)) for link in offset_links}
        if spec.parts:
            prediction: Prediction = DistributionPrediction(fit, new_data, which, row_options)
        elif mixed_fit.spec.groupings:
            prediction = MixedPrediction(mixed_fit, group_levels, new_data, which, row_options, False)
        else:
            prediction = (ClassPrediction if fit.output_labels else Prediction)(fit, new_data, which, row_options)
        mean, bounds = prediction.predicted_mean.to_numpy(), prediction.conf_int(alpha).to_numpy().T
        mean, (low, high) = (mean[:, i], bounds[i :: len(groups)]) if has_curve_by_output else (mean, bounds)
        style = {
            "color": f"C{i}",
            "label": None if group is None else escape_mathtext(f"{group:.3g}" if isinstance(group, float) else group),
        }
        if levels:
            positions = np.arange(len(levels)) + 0.5 * ((i + 0.5) / len(groups) - 0.5)
            ax.vlines(positions, low, high, color=style["color"])
            ax.plot(positions, mean, "o", **style)
        else:
            ax.fill_between(grid, low, high, color=style["color"], alpha=0.2, linewidth=0)
            ax.plot(grid, mean, **style)
    if levels:
        set_level_ticks(ax, levels)
    else:
        draw_rug(ax, column.convert_from_numeric(column.values[subsample_indices(column.values)]))
    if by is not None or has_curve_by_output:
        ax.legend(title=escape_mathtext(by or spec.response.names[0]), frameon=False)
    response = spec.response.names[0]
    if spec.response.levels is not None:
        response = f"P({response})" if fit.output_labels else f"P({response} = {spec.response.levels[1]})"
    if which not in ("response", "mean", "link", "linear"):
        response = f"{which} of {spec.response.names[0]}"
    elif is_link_scale(which) and fit.family.link.name != "identity":
        response = f"{fit.family.link.name}({response})"
    title = f"{'other ' if group_levels else ''}{fit.kind.population_note or ''}"
    set_labels(ax, variable, f"predicted {response}{unit}", title)
    return figure
