"""Knot placement that follows the data density without disclosing any point, so that knots are safe to save."""

from __future__ import annotations

import numpy as np

from ..runtime import Array

MIN_CELL_POINTS = 5  # the usual minimum group size in statistical disclosure control
LEAVES_PER_THRESHOLD = 1.7  # the splitting threshold over the mean count of a leaf
MAX_TREE_DEPTH = 60


def place_knots(points: Array, min_count: int, max_count: int) -> Array:
    """Return knots (variables, m) for ``points`` (variables, n), with m from ``min_count`` to about ``max_count``.

    The knots are the centres of the cells of a k-d tree that halves the bounding box. A cell is split only if it
    holds at least `MIN_CELL_POINTS`, and both halves get a knot even if one is empty. The knots therefore do not
    depend on where any smaller group of points lies within its cell.
    """
    threshold = max(MIN_CELL_POINTS, LEAVES_PER_THRESHOLD * points.shape[1] / max_count)
    lower, width = points.min(axis=1, keepdims=True), np.ptp(points, axis=1)
    cells, leaves = np.zeros(points.shape[1], np.intp), []
    for depth in range(MAX_TREE_DEPTH + 1):  # all the cells of one depth have the same width
        counts = np.bincount(cells, minlength=lower.shape[1])
        is_split = (counts >= threshold) & (depth < MAX_TREE_DEPTH)
        leaves.append((lower[:, ~is_split], width))
        if not is_split.any():
            break
        points, cells = points[:, is_split[cells]], (np.cumsum(is_split) - 1)[cells[is_split[cells]]]
        axis, parents = int(width.argmax()), lower[:, is_split]
        lower, width = _halve_cells(parents, width)
        cells += parents.shape[1] * (points[axis] >= parents[axis, cells] + width[axis])
    while sum(lower.shape[1] for lower, _ in leaves) < min_count:
        leaves = [_halve_cells(lower, width) for lower, width in leaves]
    return np.hstack([lower + width[:, None] / 2 for lower, width in leaves])


def _halve_cells(lower: Array, width: Array) -> tuple[Array, Array]:
    """Split cells with corners ``lower`` (variables, m) along their longest side. The lower halves come first."""
    shift = width / 2 * (np.arange(len(width)) == width.argmax())
    return np.hstack([lower, lower + shift[:, None]]), width - shift
