"""Dummies nested in clusters. As in fixest, they do not reduce the degrees of freedom of a clustered covariance."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.grouping import is_nested as is_nested_in_memory
from ...data.rows import Chunk, Dataset
from ...data.sketches import hash_uint64
from ...linalg.blocks import Block, CategoricalInput
from ...linalg.design import Design
from ...linalg.stacked import map_shared
from ...runtime import Array
from ..fit import Fit
from .equations import CLUSTER_KEY

SCREENING_ROWS = 1024  # a sample that usually shows that nothing is nested, which saves a pass
VARIANCE_TOLERANCE = 1e-11  # of a uniform tag within one level: rounding error


def count_nested_df(fit: Fit, clusterings: list[Any]) -> float:
    """Return the degrees of freedom of the dummies that are nested in at least one of the ``clusterings``.

    A factor is nested if each of its levels lies within one cluster. A numeric column counts as such a dummy if it
    is nonzero in only one cluster. The intercept is never nested, even where a factor's full coding implies it.
    """
    if fit.kind.is_nonlinear:
        return 0.0

    def find_nested_columns(design: Design) -> Array:
        rows = fit.rows.with_design(design)
        return np.any([_find_nested_columns(rows.with_columns({CLUSTER_KEY: codes})) for codes in clusterings], axis=0)

    is_nested = np.concatenate(map_shared(find_nested_columns, fit.rows.design.predictors))
    if fit.spec.absorbed:
        return float(fit.estimate.edf[is_nested].sum()) + _count_nested_effects(fit, clusterings)
    return max(float(fit.estimate.edf[is_nested].sum()) - (len(fit.predictors) - fit.intercept_count), 0.0)


def _count_nested_effects(fit: Fit, clusterings: list[Any]) -> float:
    """Return the rank of the absorbed effects, less the intercept and the dummies that are not nested."""
    all_rows, groupings = (
        [fit.rows.with_columns({CLUSTER_KEY: codes}) for codes in clusterings],
        fit.absorbed_design.groupings,
    )
    dummy_counts = [
        grouping.level_count * grouping.design.size - 1
        for grouping in groupings
        if not any(
            is_nested_in_clusters(rows, Block((CategoricalInput(grouping.key, grouping.level_count),)))
            for rows in all_rows
        )
    ]
    return max(fit.absorbed_rank - 1 - sum(dummy_counts), 0)


def is_nested_in_clusters(rows: Dataset, block: Block) -> bool:
    """Return whether each cell of ``block`` lies within one cluster of the `CLUSTER_KEY` column."""
    factors = Block(tuple(part for part in block.inputs if isinstance(part, CategoricalInput)))
    if not rows.is_in_memory:
        return bool(_has_one_cluster(rows.with_design(Design((factors,)))).all())
    subsets = (rows.draw_subsample(SCREENING_ROWS).materialize().columns, rows.materialize().columns)
    return all(is_nested_in_memory(np.asarray(factors.read(columns)[0]), columns[CLUSTER_KEY]) for columns in subsets)


def _find_nested_columns(rows: Dataset) -> Array:
    """Return a mask (p,) of the design's columns that are nested in the `CLUSTER_KEY` column."""
    design = rows.design
    candidates = [
        (block, indices)
        for block, indices in zip(design.blocks, design.block_slices, strict=True)
        if block.inputs and (block.cells == 1 or _is_categorical(block))
    ]
    is_nested = np.zeros(design.size, bool)
    for subset in (rows.draw_subsample(SCREENING_ROWS), rows):
        if not candidates:
            break
        uncoded_design = Design(
            tuple(Block(block.inputs) for block, _ in candidates), sparse=design.sparse
        ).select_storage(subset.size)
        has_one_cluster = _has_one_cluster(subset.with_design(uncoded_design))
        for (block, indices), uncoded_indices in zip(candidates, uncoded_design.block_slices, strict=True):
            flags = has_one_cluster[uncoded_indices]
            is_nested[indices] = flags if block.cells == 1 and block.coding is None else flags.all()
        candidates = [(block, indices) for block, indices in candidates if is_nested[indices].any()]
    return is_nested


def _is_categorical(block: Block) -> bool:
    return all(isinstance(part, CategoricalInput) for part in block.inputs)


def _has_one_cluster(rows: Dataset) -> Array:
    """Return, for each column, whether its nonzero rows share a cluster: a random tag then has no variance there."""

    def sum_tag_moments(chunk: Chunk) -> Array:
        tags = hash_uint64(chunk.columns[CLUSTER_KEY].astype(np.uint64) + np.uint64(1)) / 2.0**64
        return chunk.X.rmatvec(np.array([np.ones(chunk.size), tags, tags * tags]))

    column_sums, first_moments, second_moments = rows.map_reduce(sum_tag_moments).T
    return np.abs(column_sums * second_moments - first_moments**2) <= VARIANCE_TOLERANCE * column_sums**2
