"""Fitted random terms. Those with the same grouping factors are merged into one `Grouping`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column
from ..errors import LinferError
from ..linalg.blocks import CODE_DTYPE
from ..linalg.design import Design
from ..linalg.grouped.effects import GroupEffects
from ..runtime import Array
from .factors import Factor
from .functions import Categorised


@dataclass(eq=False)
class Grouping:
    """The serialisable state of the random terms of one grouping.

    Attributes
    ----------
    factors
        The categorical factors whose combinations are the levels.
    cells
        For several factors, the sorted mixed-radix codes of the combinations that occur.
    effect_factors, design, effect_names
        The factors, design and column names of the effects.
    blocks
        The term's name, and the first and one past the last effect, of each covariance block.
    smooth_names
        The terms that were written as ``s(..., bs="re")``.
    """

    name: str
    factors: list[Factor]
    cells: Array | None
    effect_factors: list[Factor]
    design: Design
    effect_names: list[str]
    blocks: list[tuple[str, int, int]]
    smooth_names: list[str]
    predictor: int = 0

    @property
    def key(self) -> str:
        return f"~level/{self.name}"

    @property
    def level_counts(self) -> list[int]:
        """The number of levels of each factor."""
        return [len(factor.levels or ()) for factor in self.factors]

    @cached_property
    def effects(self) -> GroupEffects:
        """The numerical description that solvers use."""
        level_count = self.level_counts[0] if self.cells is None else len(self.cells)
        blocks = [(term, slice(start, stop)) for term, start, stop in self.blocks]
        return GroupEffects(self.name, self.effect_names, self.key, level_count, self.design, blocks, self.predictor)

    @property
    def smooth_labels(self) -> dict[str, int]:
        """The effect index of each ``s(..., bs="re")``, by its label. A ``by=`` factor has one for each level."""
        terms = [term for term, _, _ in self.blocks]
        return {
            term + (f"[{self.effect_names[start].partition('[')[2]}" if terms.count(term) > 1 else ""): start
            for term, start, _ in self.blocks
            if term in self.smooth_names
        }

    def build_index(self) -> pd.Index:
        """Return the labels of the levels."""
        levels = [pd.Index(factor.levels, name=factor.name, tupleize_cols=False) for factor in self.factors]
        if self.cells is None:
            return levels[0]
        return pd.MultiIndex(
            levels, np.unravel_index(self.cells, self.level_counts), names=[index.name for index in levels]
        )

    def compute_cell_codes(self, columns: Mapping[str, Column], row_count: int) -> Array:
        """Return each row's mixed-radix code, which is negative if one of its labels is unseen."""
        codes = [_encode_labels(factor, columns, row_count) for factor in self.factors]
        if len(codes) == 1:
            return codes[0]
        return np.where(np.min(codes, axis=0) < 0, -1, np.ravel_multi_index(codes, self.level_counts, "clip"))

    def evaluate(self, columns: Mapping[str, Column], row_count: int) -> dict[str, Any]:
        """Return the level codes and the effects' inputs on new rows. An unseen level has the code ``level_count``."""
        codes, level_count = self.compute_cell_codes(columns, row_count), self.effects.level_count
        if self.cells is not None:
            indices = np.searchsorted(self.cells, codes)
            codes = np.where(self.cells.take(indices, mode="clip") == codes, indices, -1)
        inputs = {factor.name: factor.evaluate(columns, row_count) for factor in self.effect_factors}
        return inputs | {self.key: np.where(codes < 0, level_count, codes).astype(CODE_DTYPE)}


def _encode_labels(factor: Factor, columns: Mapping[str, Column], row_count: int) -> Array:
    """Return the index of each row's label among the levels of ``factor``, or -1."""
    value = factor.expression.evaluate(columns, row_count)
    column, levels = (value.data if isinstance(value, Categorised) else value).to_categorical(), factor.levels or []
    if column.levels == levels:
        return column.values.astype(np.int64)
    if column.levels and {isinstance(levels[0], str), isinstance(column.levels[0], str)} == {True, False}:
        raise LinferError(
            f"{factor.name!r} had labels such as {levels[0]!r} in the fit, but has {column.levels[0]!r} in the new "
            "data. Convert the column to its type in the fit."
        )
    indices = factor.level_index.get_indexer(pd.Index(column.levels, object, tupleize_cols=False))
    return indices.take(column.values)
