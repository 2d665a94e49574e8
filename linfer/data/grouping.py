"""Outer products of sums by group, for rows in memory or in partitions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import pandas as pd

from ..linalg.blocks import CODE_DTYPE
from ..runtime import Array, check_memory
from .rows import Chunk, Dataset
from .sketches import GroupSums, hash_uint64

GROUP = "~group"  # column: the index of each row's group
MAX_GROUP_SUM_ELEMENTS = 2**18  # groups times columns; above this, rows in memory are processed in group order

GroupSummer = Callable[[Chunk, Array, int], Array]  # (chunk, codes (rows,), group count) -> sums (groups, p)


def renumber_codes(codes: Array) -> Array:
    """Return ``codes`` renumbered from 0, in order of first appearance."""
    return pd.factorize(codes)[0].astype(CODE_DTYPE)


def intersect_codes(codes: Array, other_codes: Array) -> Array:
    """Return a code for each combination of ``codes`` and ``other_codes`` that occurs."""
    return renumber_codes(codes.astype(np.int64) * (int(other_codes.max()) + 1) + other_codes)


def is_nested(codes: Array, clusters: Array) -> bool:
    """Return whether the rows of each level in ``codes`` all have the same value of ``clusters``."""
    cluster_by_level = np.zeros(int(codes.max()) + 1, clusters.dtype)
    cluster_by_level[codes] = clusters
    return bool((cluster_by_level[codes] == clusters).all())


def sum_group_products(
    rows: Dataset, keys: list[str], sum_by_group: GroupSummer, sum_row_products: Callable[[], Array]
) -> tuple[int, Array]:
    """Return the number of groups, and the sum (p, p) of the outer products of their sums.

    The columns ``keys`` identify a group: by codes in memory, and by hashes in partitions. ``sum_row_products`` gives
    the result more quickly where each observation is a group.
    """
    if not rows.is_in_memory:
        totals = rows.map_partitions(partial(_sum_partition_groups, keys, sum_by_group))
        return len(totals.keys), totals.sums.T @ totals.sums
    columns = rows.materialize().columns
    codes = reduce(intersect_codes, (columns[key] for key in keys))
    codes = codes if rows.index is None else renumber_codes(codes)
    count = int(codes.max()) + 1
    if count == rows.nobs:
        return count, sum_row_products()
    if count * rows.design.size > MAX_GROUP_SUM_ELEMENTS:
        return count, _sum_products_in_group_order(rows, codes, count, sum_by_group)
    sums = _sum_groups(rows, codes, count, sum_by_group)
    return count, sums.T @ sums


def _sum_groups(rows: Dataset, codes: Array, count: int, sum_by_group: GroupSummer) -> Array:
    return rows.with_columns({GROUP: codes}).map_reduce(
        lambda chunk: sum_by_group(chunk, np.ascontiguousarray(chunk.columns[GROUP]), count)
    )


def _sum_partition_groups(keys: list[str], sum_by_group: GroupSummer, rows: Dataset) -> GroupSums:
    rows = rows.materialize()
    codes, hashes = pd.factorize(reduce(lambda a, b: hash_uint64(a) + b, (rows.columns[key] for key in keys)))
    check_memory(4 * len(hashes) * rows.design.size, f"The scores of {len(hashes):,} clusters", "Use fewer clusters.")
    return GroupSums(hashes, _sum_groups(rows, codes.astype(CODE_DTYPE), len(hashes), sum_by_group))


def _sum_products_in_group_order(rows: Dataset, codes: Array, count: int, sum_by_group: GroupSummer) -> Array:
    """Return the sum of the outer products without holding the sums of all groups."""

    def sum_chunk(chunk: Chunk) -> tuple[Array, dict[int, Array]]:
        """Return the products of the interior groups, and the partial sums of the first and last group."""
        first, last = (int(code) for code in chunk.columns[GROUP][[0, -1]])
        sums = sum_by_group(chunk, chunk.columns[GROUP] - CODE_DTYPE(first), last - first + 1)
        return sums[1:-1].T @ sums[1:-1], {first: sums[0], last: sums[-1]}

    rows = rows.with_columns({GROUP: codes})
    sorted_rows = rows if (codes[1:] >= codes[:-1]).all() else rows.take(np.argsort(codes))
    products, boundary_sums = sorted_rows.map_reduce(sum_chunk, rows.design.size * count // rows.size)
    sums = np.array(list(boundary_sums.values()))
    return products + sums.T @ sums
