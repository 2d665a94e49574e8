"""Rows that tell nothing about the coefficients: singletons, and those that infinite effects fit perfectly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ...data.rows import EXCLUSION_REASONS, FREQUENCY, Chunk, Dataset, Y
from ...linalg.absorbed.design import AbsorbedDesign
from ...linalg.absorbed.graph import LevelGraph
from ...linalg.blocks import CODE_DTYPE
from ...objective.losses import Likelihood
from ...runtime import Array

SEPARATED = np.uint8(EXCLUSION_REASONS.index("separated"))


@dataclass(eq=False)
class UninformativeRowsError(Exception):
    """Some rows must be dropped. ``classify`` gives each row's index into `EXCLUSION_REASONS`, or 0 to keep it."""

    classify: Callable[[Chunk], Array]


def check_levels(rows: Dataset, graph: LevelGraph, loss: Likelihood) -> None:
    """Raise `UninformativeRowsError` if a level has one observation, or all its responses at one attainable bound."""
    from ...linalg.absorbed.kernels import mark_uninformative_levels

    has_bounds = np.isinf(list(loss.attainable_bounds.values())).any()
    if not has_bounds and not (graph.row_counts == 1).any():
        return

    def count_observations(partition: Dataset) -> list[Array]:
        counts, signs = np.ones((3, partition.size), np.uint8), loss.compute_separation_signs(partition.columns[Y])
        counts[1], counts[2] = signs >= 0, signs <= 0
        if FREQUENCY in partition.columns:  # only the difference between one and several matters
            counts[0] += partition.columns[FREQUENCY] > 1
        return [counts]

    (row_counts,) = rows.collect(count_observations)
    codes = tuple(effect.codes + CODE_DTYPE(effect.levels.start) for effect in graph.intercepts)
    reasons = mark_uninformative_levels(codes, row_counts, graph.design.size)
    if reasons.any():
        raise UninformativeRowsError(_build_level_classifier(graph.design, reasons))


def _build_level_classifier(design: AbsorbedDesign, reasons: Array) -> Callable[[Chunk], Array]:
    tables = {
        grouping.key: reasons[slices[0]] for grouping, slices in zip(design.groupings, design.slices, strict=True)
    }
    return lambda chunk: reduce(
        np.maximum, (table.take(chunk.columns[key], mode="clip") for key, table in tables.items())
    )
