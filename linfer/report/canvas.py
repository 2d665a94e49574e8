"""Shared plotting helpers. matplotlib is imported only when a plot is drawn."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..errors import LinferError, make_missing_extra_error
from ..runtime import Array

MAX_POINTS = 5000  # larger scatter plots are subsampled
EXTREME_POINT_COUNT = 25  # points at each end of each variable that a subsample always keeps
DENSE_SCATTER_POINTS = 1000  # more points are drawn smaller, more transparent and rasterised
MIN_TREND_POINTS = 40  # fewer points give unreliable bin means
MAX_QUANTILE_POINTS = 20_000  # bin edges are computed from a subsample of at most this size
MAX_PANELS = 36  # more panels are illegible
MAX_LEVEL_TICKS = 25  # more tick labels overlap
MAX_HORIZONTAL_LABEL_CHARS = 35  # tick labels with a greater total length are rotated


def create_figure(
    ax: Any, rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 4.0), panels: int | None = None
) -> tuple[Any, list[Any]]:
    """Return a figure and its flat list of axes: those in ``ax``, or a new ``rows`` by ``columns`` grid.

    ``size`` is the size of one panel in inches. If ``panels`` is given, new axes beyond that count are removed.
    """
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < (panels or 1):
            raise LinferError(
                f"This plot has {panels} panels, but ax= has {len(axes)}. Pass an array of axes, or omit ax=."
            )
        return axes[0].figure, axes
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise make_missing_extra_error("A plot", "matplotlib", "plot") from error
    figure, axes = pyplot.subplots(
        rows, columns, figsize=(size[0] * columns, size[1] * rows), layout="constrained", squeeze=False
    )
    if "inline" in pyplot.get_backend():
        figure._ipython_display_ = partial(_show_once, figure)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    for unused_panel in axes.flat[panels:] if panels else ():
        unused_panel.remove()
    return figure, list(axes.flat)


def _show_once(figure: Any) -> None:
    """Display and close ``figure``, which a notebook would otherwise show both as cell output and as an open figure."""
    from IPython.display import display
    from matplotlib import pyplot

    del figure._ipython_display_
    display(figure)
    pyplot.close(figure)


def escape_mathtext(text: Any) -> str:
    """Escape ``text`` so that matplotlib neither parses it as mathtext nor omits it from a legend."""
    text = str(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def set_labels(ax: Any, x: Any, y: Any, title: Any = "") -> None:
    """Set the escaped axis labels and title."""
    ax.set(xlabel=escape_mathtext(x), ylabel=escape_mathtext(y), title=escape_mathtext(title))


def subsample_indices(*values: Array) -> Array:
    """Return the indices to draw: all up to `MAX_POINTS`, or else a random sample plus each array's extremes."""
    size = len(values[0])
    if size <= MAX_POINTS:
        return np.arange(size)
    k = EXTREME_POINT_COUNT
    extremes = [np.argpartition(np.nan_to_num(array), [k, size - k])[np.r_[:k, -k:0]] for array in values]
    sample = np.random.default_rng(0).choice(size, MAX_POINTS, replace=False)
    return np.unique(np.concatenate([sample, *extremes]))


def draw_points(ax: Any, x: Array, y: Array, indices: Array | None = None, color: str = "C0") -> None:
    """Draw a scatter plot of the points at ``indices``, by default a subsample that stays fast and legible."""
    indices = subsample_indices(x, y) if indices is None else indices
    is_dense = len(indices) > DENSE_SCATTER_POINTS
    ax.scatter(
        x[indices],
        y[indices],
        5 if is_dense else 14,
        color,
        alpha=0.3 if is_dense else 0.55,
        linewidths=0,
        rasterized=is_dense,
    )


def draw_trend(ax: Any, x: Array, y: Array) -> None:
    """Draw the means of ``y`` in equal-count bins of ``x``."""
    is_finite = np.isfinite(x + y)
    x, y = x[is_finite], y[is_finite]
    if len(x) >= MIN_TREND_POINTS:
        bin_count = int(np.clip(len(x) ** 0.35, 4, 30))
        edges = np.quantile(x[:: len(x) // MAX_QUANTILE_POINTS + 1], np.linspace(0, 1, bin_count + 1)[1:-1])
        bins = np.searchsorted(np.unique(edges), x)
        counts = np.bincount(bins)
        x_means, y_means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
        ax.plot(x_means, y_means, color="C3", linewidth=1.5)


def draw_rug(ax: Any, x: Any) -> None:
    """Draw a rug of the values ``x`` along the x axis."""
    ax.plot(x, np.full(len(x), 0.015), "|", color="0.2", alpha=0.3, markersize=7, transform=ax.get_xaxis_transform())


def set_level_ticks(ax: Any, levels: list[Any]) -> None:
    """Label the x positions 0, 1, ... with ``levels``, skipping some if there are too many to read."""
    step = len(levels) // MAX_LEVEL_TICKS + 1
    names = [escape_mathtext(level) for level in levels[::step]]
    ax.set_xticks(range(0, len(levels), step), names, rotation=90 * (sum(map(len, names)) > MAX_HORIZONTAL_LABEL_CHARS))
