"""Groups of rows that share, or nearly share, their values of a smooth's arguments."""

from __future__ import annotations

import numpy as np

from ..runtime import Array

NEAR_TIE_RATIO = 3e-3  # of the local mean spacing; a continuous variable has about this fraction of such spacings
SPACING_BLOCK_COUNT = 10  # of consecutive values, each with its own mean spacing


def merge_near_ties(distinct: Array) -> Array:
    """Return the first of each run of sorted ``distinct`` values that differ only by rounding or jitter."""
    if len(distinct) <= 2 * SPACING_BLOCK_COUNT:
        return distinct
    blocks = np.array_split(np.diff(distinct), SPACING_BLOCK_COUNT)
    return distinct[np.concatenate([[True], *(block > NEAR_TIE_RATIO * block.mean() for block in blocks)])]


def count_distinct_points(coordinates: list[Array]) -> int:
    """Return the number of distinct points, for one array (n,) of ``coordinates`` in each dimension."""
    first_values = merge_near_ties(np.unique(coordinates[0]))
    if len(coordinates) == 1 or len(first_values) > (1 - 10 * NEAR_TIE_RATIO) * len(coordinates[0]):
        return len(first_values)
    ranks = [np.searchsorted(merge_near_ties(np.unique(values)), values, "right") for values in coordinates]
    return 1 + int(np.diff(np.array(ranks)[:, np.lexsort(ranks)]).any(axis=0).sum())
