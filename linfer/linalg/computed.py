"""A dense design whose columns are computed from other variables, one chunk at a time."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from ..runtime import Array
from .blocks import Block, Columns, Numbers
from .design import Design
from .matrix import Matrix

COMPUTED_KEY = "~computed"

ColumnFunction = Callable[[Columns, int], Array]  # maps a chunk's variables and row count to an array (k, rows)


@dataclass(eq=False)
class ComputedDesign(Design):
    """The columns that ``compute`` returns, or a selection or transformation of them."""

    compute: ColumnFunction | None = None

    @staticmethod
    def from_function(compute: ColumnFunction, width: int, materialize: bool) -> ComputedDesign:
        blocks = (Block((Numbers(COMPUTED_KEY, width),)),) if width else ()
        return ComputedDesign(blocks, materialize=materialize, compute=compute)

    def build_matrix(self, columns: Columns, rows: int) -> Matrix:
        if self.compute is not None and COMPUTED_KEY not in columns:
            columns = ChainMap({COMPUTED_KEY: self.compute(columns, rows)}, cast(Any, columns))
        return super().build_matrix(columns, rows)
