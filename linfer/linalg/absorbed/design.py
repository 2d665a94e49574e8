"""The matrix ``D`` of absorbed effects, and its products on a chunk of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...runtime import Array
from ..blocks import Columns
from ..design import Design
from ..grouped.effects import GroupEffects


class EffectRows(NamedTuple):
    """One effect of a grouping: its ``levels`` among the columns of ``D``, and each row's code and slope variable."""

    levels: slice
    codes: Array
    values: Array | None  # (1, rows), or None for an intercept

    def select(self, rows: slice) -> EffectRows:
        return EffectRows(self.levels, self.codes[rows], None if self.values is None else self.values[:, rows])


class AbsorbedDesign:
    """The m columns of ``D``: for each grouping in turn, its intercepts and then each of its slopes."""

    def __init__(self, groupings: Sequence[GroupEffects]) -> None:
        self.groupings, self.size = list(groupings), 0
        self.slices: list[list[slice]] = []  # by grouping and effect
        for grouping in groupings:
            starts = self.size + grouping.level_count * np.arange(grouping.design.size + 1)
            self.slices.append([slice(start, start + grouping.level_count) for start in starts[:-1].tolist()])
            self.size = int(starts[-1])

    def read(self, columns: Columns, row_count: int) -> list[EffectRows]:
        """Return the rows of each effect."""
        effects = []
        for grouping, slices in zip(self.groupings, self.slices, strict=True):
            codes, values = grouping.read(columns, row_count)
            slopes = [] if values is None else list(np.ascontiguousarray(values[1:, None]))
            effects += [EffectRows(levels, codes, slope) for levels, slope in zip(slices, [None, *slopes], strict=True)]
        return effects

    def matvec(self, columns: Columns, row_count: int, effects: Array) -> Array:
        """Return ``D @ effects``, (..., rows), for ``effects`` (..., m). An unseen level counts as the last one."""
        total = np.zeros((*effects.shape[:-1], row_count))
        for levels, codes, values in self.read(columns, row_count):
            gathered = effects[..., levels].take(codes, axis=-1, mode="clip")
            total += gathered if values is None else gathered * values[0]
        return total


def add_effects(out: Array, effects: list[EffectRows], table: Array) -> Array:
    """Add ``D @ table`` to ``out`` (k, rows) in place, for ``table`` (m, k), and return it."""
    from .. import kernels

    for levels, codes, values in effects:
        kernels.gather_coefficient_matrix(out.T, codes, values, table[levels, None])
    return out


def accumulate_level_sums(sums: Array, effects: list[EffectRows], weights: Array, columns: Array) -> None:
    """Add ``D'W columns`` to ``sums`` (m, k), for ``columns`` (k, rows)."""
    from .. import kernels

    for levels, codes, values in effects:
        kernels.accumulate_cross_products(sums[levels, None, None], weights, codes, values, None, columns)


@dataclass(eq=False)
class WithinColumns:
    """Computes ``X + D table``. With minus the regression of ``X`` on ``D`` as ``table``, that is the within design."""

    source: Design
    absorbed: AbsorbedDesign
    table: Array

    serialize_by_value = True

    def __call__(self, columns: Columns, row_count: int) -> Array:
        values = self.source.build_matrix(columns, row_count).to_array()
        return add_effects(values, self.absorbed.read(columns, row_count), self.table)
