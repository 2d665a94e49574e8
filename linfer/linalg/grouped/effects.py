"""The columns of ``Z`` that belong to one grouping factor, and their products on a chunk of rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...runtime import Array
from ..blocks import Columns
from ..design import Design


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """Random effects for each level of one grouping factor.

    Attributes
    ----------
    name, effect_names
        The names of the grouping and of its q effects.
    key
        The column of level codes. The code ``level_count`` marks a level that the fit did not have.
    design
        The q columns that the effects multiply.
    blocks
        The slices of effects that may be correlated, each with the text of its term.
    predictor
        The index of the linear predictor that has the effects.
    """

    name: str
    effect_names: list[str]
    key: str
    level_count: int
    design: Design
    blocks: list[tuple[str, slice]]
    predictor: int = 0

    @property
    def is_intercept(self) -> bool:
        """Whether the only effect is an intercept."""
        return self.design.size == 1 and not self.design.blocks[0].inputs

    def drop_effect(self, effect: int) -> GroupEffects:
        """Return the grouping without the effect at index ``effect``, whose block must have others."""
        blocks = [
            (term, slice(block.start - (block.start > effect), block.stop - (block.stop > effect)))
            for term, block in self.blocks
        ]
        names = [name for index, name in enumerate(self.effect_names) if index != effect]
        return replace(
            self, effect_names=names, design=self.design.select(np.arange(self.design.size) != effect), blocks=blocks
        )

    def read(self, columns: Columns, row_count: int, transform: Array | None = None) -> LevelRows:
        """Return the rows of ``Z``, with their effect columns multiplied by ``transform`` (q, q)."""
        values = None if self.is_intercept else self.design.build_matrix(columns, row_count).dense
        if values is not None and transform is not None:
            values = np.dot(transform.T, values)
        return LevelRows(np.ascontiguousarray(columns[self.key]), values)


class LevelRows(NamedTuple):
    """Each row's level ``codes`` (rows,) and its ``values`` (q, rows); None stands for an intercept."""

    codes: Array
    values: Array | None

    def get_values(self) -> Array:
        return np.ones((1, len(self.codes))) if self.values is None else self.values

    def matvec(self, effects: Array) -> Array:
        """Return ``Z b``, (..., rows), for ``effects`` of shape (..., q, levels)."""
        gathered = effects.take(self.codes, axis=-1)
        return gathered[..., 0, :] if self.values is None else np.einsum("...qi,qi->...i", gathered, self.values)

    def compute_bilinear_forms(self, blocks: Array, right_values: Array | None) -> Array:
        """Return ``values[:, i] @ blocks[:, :, codes[i]] @ right_values[:, i]`` for each row ``i``."""
        products = self.matvec(blocks.swapaxes(0, 1))
        return products[0] if right_values is None else np.einsum("qi,qi->i", products, right_values)

    def sum_products(self, count: int, weights: Array, right_values: Array | None, use_kernel: bool) -> Array:
        """Return the weighted sums of ``values`` times ``right_values`` (r, rows) in each level, (q, r, count)."""
        shape = [1 if values is None else len(values) for values in (self.values, right_values)]
        if use_kernel:
            from .. import kernels

            sums = np.zeros((count, 1, *shape))
            kernels.accumulate_cross_products(sums, weights, self.codes, self.values, None, right_values)
            return np.ascontiguousarray(sums[:, 0].transpose(1, 2, 0))
        products = weights[None] if self.values is None else self.values * weights
        products = products if right_values is None else (products[:, None] * right_values).reshape(-1, len(weights))
        return np.array([np.bincount(self.codes, row, count) for row in products]).reshape(*shape, count)
