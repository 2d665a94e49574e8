"""Blocks: implicit representations of the columns of one term.

Every term has the same structure. A row belongs to one *cell* and has a few local *values* in it:

==================  ========================  ======================
term                cell                      values
==================  ========================  ======================
numeric             a single cell             the variables
factor              the level                 1
spline              the interval of ``x``     1, t, t², t³
interaction         the tuple of cells        the products of values
==================  ========================  ======================

The *raw* columns are the pairs (cell, value). A *coding* maps them linearly to the term's
columns: a contrast for a factor, a basis for a spline.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ..runtime import Array

Columns: TypeAlias = Mapping[str, Any]  # evaluated variables by name, with rows on the last axis
LocalValues: TypeAlias = tuple[Array | None, Array | None]  # cell codes (None for one cell), values (None for 1)
CODE_DTYPE = np.uint32
MIN_REPEATED_LEVELS = 12  # with fewer, dense codings and Gram matrices are faster


@dataclass(frozen=True)
class Numbers:
    """One or more numeric columns."""

    key: str
    width: int = 1
    cells = 1

    def read(self, columns: Columns) -> LocalValues:
        return None, np.asarray(columns[self.key], float).reshape(self.width, columns[self.key].shape[-1])


@dataclass(frozen=True)
class CategoricalInput:
    """A factor, stored as integer codes."""

    key: str
    cells: int
    width = 1

    def read(self, columns: Columns) -> LocalValues:
        return columns[self.key], None


@dataclass(frozen=True)
class PiecewisePolynomialInput:
    """Piecewise polynomials, cubic by default, stored as each row's interval and its position ``t`` in it."""

    key: str
    cells: int
    width: int = 4

    def read(self, columns: Columns) -> LocalValues:
        t = columns[self.key]
        powers = np.empty((self.width, len(t)))
        powers[0] = 1.0
        for degree in range(1, self.width):
            np.multiply(powers[degree - 1], t, out=powers[degree])
        return columns[self.key + "/cell"], powers


BlockInput: TypeAlias = Numbers | CategoricalInput | PiecewisePolynomialInput


@dataclass(eq=False)
class LevelCoding:
    """The coding ``matrix`` (raw columns, q) repeated for each level of a factor, of which ``columns`` are kept."""

    matrix: Array
    level_count: int
    columns: Array

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.level_count * len(self.matrix), len(self.columns)

    def decode(self, coef: Array) -> Array:
        padded = np.zeros((self.level_count * self.matrix.shape[1], *coef.shape[1:]))
        padded[self.columns] = coef
        by_level = padded.reshape(self.level_count, self.matrix.shape[1], prod(coef.shape[1:]))
        return (self.matrix @ by_level).reshape(self.shape[0], *coef.shape[1:])

    def encode(self, raw: Array) -> Array:
        by_level = self.matrix.T @ raw.reshape(self.level_count, len(self.matrix), prod(raw.shape[1:]))
        return by_level.reshape(self.level_count * self.matrix.shape[1], *raw.shape[1:])[self.columns]


@dataclass(eq=False)
class Block:
    """The row-wise product of ``inputs``, transformed by ``coding``. With no inputs it is the intercept.

    ``coding`` is a (raw columns, columns) matrix, a `LevelCoding`, the indices of the raw columns to keep, or None to
    keep them all; ``is_selection`` is true in the last two cases. Raw column ``cell * width + j`` is value ``j``
    in that cell.
    """

    inputs: tuple[BlockInput, ...]
    coding: Any = None

    def __post_init__(self) -> None:
        self.cells = prod([block_input.cells for block_input in self.inputs])
        self.width = prod([block_input.width for block_input in self.inputs])
        self.size = self.cells * self.width if self.coding is None else self.coding.shape[-1]
        self.is_selection = self.coding is None or self.coding.ndim == 1

    @staticmethod
    def product(factors: list[Block]) -> Block:
        """Return the interaction of ``factors``. The columns of the first vary fastest."""
        block = factors[0] if factors else Block(())
        for other in factors[1:]:
            shape = (other.cells, block.cells, other.width, block.width)
            raw_indices: Array = np.arange(prod(shape)).reshape(shape).transpose(0, 2, 1, 3)
            raw_indices = raw_indices.reshape(other.cells * other.width, -1)  # [other's raw column, block's raw column]
            if block.is_selection and other.is_selection:
                coding = raw_indices[np.ix_(other.get_kept_indices(), block.get_kept_indices())].ravel()
            else:
                coding = np.empty((raw_indices.size, other.size * block.size))
                coding[raw_indices.ravel()] = np.kron(other.get_coding_matrix(), block.get_coding_matrix())
            block = Block(block.inputs + other.inputs, coding)
        return block

    def repeat_by_level(self, factor: Block) -> Block:
        """Return the product with the indicators ``factor``, without forming its coding if there are many."""
        if factor.size < MIN_REPEATED_LEVELS or self.is_selection:
            return Block.product([self, factor])
        columns = (self.size * factor.get_kept_indices()[:, None] + np.arange(self.size)).ravel()
        return Block(self.inputs + factor.inputs, LevelCoding(self.coding, factor.cells, columns))

    def get_kept_indices(self) -> Array:
        """Return the indices of the raw columns that are kept; requires ``is_selection``."""
        return np.arange(self.size) if self.coding is None else self.coding

    def get_coding_matrix(self) -> Array:
        """Return the coding as a (raw columns, columns) matrix."""
        return (
            self.decode(np.eye(self.size)) if self.is_selection or isinstance(self.coding, LevelCoding) else self.coding
        )

    def compute_coding_max_abs(self) -> Array | float:
        """Return the largest absolute entry in each column of the coding."""
        if isinstance(coding := self.coding, LevelCoding):
            return np.abs(coding.matrix).max(axis=0).take(coding.columns, mode="wrap")
        return 1.0 if self.is_selection else np.abs(coding).max(axis=0)

    def select(self, keep: Array) -> Block:
        """Return the block restricted to the columns where ``keep`` is true."""
        if keep.all():
            return self
        if isinstance(self.coding, LevelCoding):
            return Block(self.inputs, replace(self.coding, columns=self.coding.columns[keep]))
        return Block(self.inputs, self.get_kept_indices()[keep] if self.coding is None else self.coding[..., keep])

    def decode(self, coef: Array) -> Array:
        """Map coefficients of the block's columns to coefficients of the raw columns."""
        if self.coding is None:
            return coef
        if not self.is_selection:
            return self.coding.decode(coef) if isinstance(self.coding, LevelCoding) else self.coding @ coef
        raw = np.zeros((self.cells * self.width, *coef.shape[1:]))
        raw[self.coding] = coef
        return raw

    def encode(self, raw: Array) -> Array:
        """Map sums over the raw columns to sums over the block's columns, along the first axis."""
        if self.coding is None:
            return raw
        if isinstance(self.coding, LevelCoding):
            return self.coding.encode(raw)
        return raw[self.coding] if self.is_selection else self.coding.T @ raw

    def read(self, columns: Columns) -> LocalValues:
        """Return the cell codes (rows,) and the local values (width, rows)."""
        codes = None
        values = None
        stride = 1
        for block_input in self.inputs:
            input_codes, input_values = block_input.read(columns)
            if input_codes is not None:
                codes = input_codes if codes is None else codes + input_codes * CODE_DTYPE(stride)
            if input_values is not None:
                values = (
                    input_values
                    if values is None
                    else (input_values[:, None] * values).reshape(
                        len(input_values) * len(values), -1 if input_values.size else 0
                    )
                )
            stride *= block_input.cells
        return codes, values

    def expand(self, columns: Columns) -> Array | float:
        """Return the block as a dense (columns, rows) array, or 1.0 for the intercept."""
        if isinstance(coding := self.coding, LevelCoding):
            levels, indices = np.divmod(coding.columns, coding.matrix.shape[1])
            level_columns = np.asarray(Block(self.inputs[:-1], coding.matrix).expand(columns))
            return level_columns[indices] * (columns[self.inputs[-1].key] == levels[:, None])
        codes, values = self.read(columns)
        if codes is None:
            return 1.0 if values is None else self.encode(values)
        if self.is_selection:
            cell, value_index = np.divmod(self.get_kept_indices(), self.width)
            is_in_cell = codes == cell.astype(CODE_DTYPE)[:, None]
            return is_in_cell if values is None else is_in_cell * values[value_index]
        table = self.get_coding_matrix().reshape(self.cells, self.width, -1).take(codes, axis=0)
        return table[:, 0].T if values is None else np.einsum("ji,ijk->ki", values, table)
