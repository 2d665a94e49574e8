"""Factors: expressions with a fitted type (numeric or categorical) and levels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column
from ..data.text import check_text_levels, normalize_text
from ..errors import LinferError, format_list
from ..runtime import Array
from .coding import resolve_reference
from .expressions import Expression
from .functions import Categorised


@dataclass(eq=False)
class Factor:
    """A numeric factor of ``width`` columns (0 for a plain vector), or a categorical one with ``levels``."""

    expression: Expression
    levels: list[Any] | None = None
    width: int = 0
    is_undeclared_text = False  # set during fitting: text that is not declared categorical

    @property
    def name(self) -> str:
        return self.expression.name

    @cached_property
    def level_index(self) -> pd.Index:
        """The levels with a hash table, for looking up many labels."""
        return pd.Index([normalize_text(level) for level in self.levels or ()], object, tupleize_cols=False)

    def evaluate(self, columns: Mapping[str, Column], row_count: int) -> Array:
        """Return the numeric values, or the indices into ``levels``, on new rows."""
        value = self.expression.evaluate(columns, row_count)
        column = value.data if isinstance(value, Categorised) else value
        return (
            column.as_numeric(f"The term {self.name!r}")
            if self.levels is None
            else column.encode_levels(self.levels, self.name)
        )


def build_factor(
    expression: Expression,
    columns: Mapping[str, Column],
    row_count: int,
    freq_weights: Array | None,
    as_categorical: bool = False,
) -> tuple[Factor, Array, Any]:
    """Fit a factor. Return it, its values on the training rows, and the contrast given in ``C()``, if any."""
    expression, value = expression.fit_transforms(columns, row_count, freq_weights)
    categorised = value if isinstance(value, Categorised) else Categorised(value) if as_categorical else None
    column: Column = value if categorised is None else categorised.data
    if categorised is None and column.levels is None:
        return Factor(expression, None, len(column.values) * (column.values.ndim - 1)), column.values, None
    if column.values.ndim > 1:
        raise LinferError(f"The term {expression.name!r} has several columns, so it cannot be categorical.")
    declared_levels = column.levels
    if column.kind != "boolean" or categorised is not None:  # a constant boolean keeps both levels, as in patsy
        column = column.to_categorical()
    if categorised is None:
        check_text_levels(column)
    elif categorised.levels is not None:
        declared_levels = [normalize_text(level) for level in np.asarray(categorised.levels, object).ravel()]
        column = _reorder_levels(column, declared_levels, expression.name)
    contrast = categorised and resolve_reference(categorised.contrast, declared_levels or column.levels or [])
    factor = Factor(expression, column.levels)
    factor.is_undeclared_text = categorised is None and column.kind == "text"
    return factor, column.values, contrast


def _reorder_levels(column: Column, declared_levels: list[Any], name: str) -> Column:
    """Recode ``column`` in the order of ``declared_levels``, dropping those that do not occur."""
    assert column.levels is not None
    observed_levels = set(column.levels)
    if undeclared_levels := observed_levels.difference(declared_levels):
        raise LinferError(
            f"{name!r} has {format_list(sorted(undeclared_levels, key=str))} in the data, but not among levels=."
        )
    levels = [level for level in dict.fromkeys(declared_levels) if level in observed_levels]
    return replace(column, values=column.encode_levels(levels, name), levels=levels)
