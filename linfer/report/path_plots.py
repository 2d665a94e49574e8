"""Plots of a regularisation path: the coefficients and the validation curve."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .canvas import create_figure, escape_mathtext, set_labels

MAX_LABELS = 12  # curves in the legend; the others are grey
MAX_CURVES = 300  # bounds the drawing time
COLOR_CYCLE_LENGTH = 10  # matplotlib's default colours repeat after this, so later curves are dashed


def _configure_alpha_axis(ax: Any, index: pd.Index) -> None:
    """If ``index`` holds ``alpha``, use a reversed logarithmic x axis, with weaker penalties to the right."""
    if index.name == "alpha":
        ax.set_xscale("log" if index.min() > 0 else "symlog")
        ax.invert_xaxis()


def plot_coefficient_path(frame: pd.DataFrame, against: str, ax: Any) -> Any:
    """Plot each non-zero column of ``frame`` against its index (``against="alpha"``) or against the L1 norm."""
    figure, (ax, *_) = create_figure(ax, size=(7.0, 4.5))
    x = frame.index if against == "alpha" else frame.abs().sum(axis=1)
    nonzero_count = int((frame != 0).any().sum())
    order = np.argsort(-frame.abs().mean().to_numpy())[:nonzero_count]
    if len(order) > MAX_LABELS:
        ax.plot(x, frame.iloc[:, order[MAX_LABELS:MAX_CURVES]], color="0.8", linewidth=0.6)
    for i, j in enumerate(order[:MAX_LABELS]):
        name = frame.columns[j]
        ax.plot(
            x,
            frame.iloc[:, j],
            "-" if i < COLOR_CYCLE_LENGTH else "--",
            label=escape_mathtext(": ".join(map(str, name)) if isinstance(name, tuple) else name),
        )
    ax.axhline(0, color="0.5", linewidth=1, zorder=0)
    if len(order):
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if against == "alpha":
        _configure_alpha_axis(ax, frame.index)
    set_labels(ax, frame.index.name if against == "alpha" else "L1 norm", "coefficient per standard deviation")
    return figure


def plot_validation_curve(table: pd.DataFrame, ax: Any) -> Any:
    """Plot the cross-validation deviance with its standard error, marking the minimum and the one-SE rule."""
    figure, (ax, *_) = create_figure(ax)
    table = table[np.isfinite(table["mean"])]
    mean, standard_error, best_alpha = table["mean"], table["se"], table["mean"].idxmin()
    ax.fill_between(table.index, mean - standard_error, mean + standard_error, alpha=0.25, linewidth=0)
    ax.plot(table.index, mean)
    ax.axvline(best_alpha, color="0.3", linestyle="--", label="minimum")
    ax.axvline(
        table.index[mean <= mean[best_alpha] + standard_error[best_alpha]][0],
        color="0.3",
        linestyle=":",
        label="one standard error",
    )
    ax.legend(frameon=False)
    _configure_alpha_axis(ax, table.index)
    set_labels(ax, table.index.name, "held-out mean deviance")
    return figure
