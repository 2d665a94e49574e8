"""The design: a list of blocks, and the storage layout in which its chunks are multiplied."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..runtime import Array
from .blocks import Block, Columns, LevelCoding, Numbers
from .gram import BlockGram, Covariance
from .level_gram import LevelGramBuilder
from .matrix import CellBlock, Dense, Matrix, SparseMatrix, StridedDense

OFFSET = "~offset"  # the key of the offset column
MAX_DENSE_LEVELS = 2  # up to this many columns per local value, dense storage is cheaper than cell form
MIN_DIAGONAL_LEVELS = 150  # from this many columns, the largest factor's Gram block is stored as a diagonal
MAX_MATERIALIZED_ELEMENTS, MAX_MATERIALIZED_FLOPS = 2e6, 2e8  # smaller problems use NumPy alone
MAX_MATERIALIZED_SPLINE_ROWS = 100_000  # expanding a spline costs several times as much as a pass in cell form
FEW_ROWS = 50  # with fewer rows, even a design wide enough for a diagonal block can be materialised
MIN_VIEW_COLUMNS = 8  # narrower numeric blocks are copied instead of read in place
CHUNK_ELEMENTS = 2**19  # values per chunk, few enough to stay in cache
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2_048, 65_000  # the minimum amortises the overhead per chunk
MIN_EXTRA_CHUNK_ROWS, MAX_EXTRA_CHUNK_ROWS = 64, 32_768  # the limits for a chunk with extra values per row
SPARSE_VALUES_PER_ROW = 4  # assumed in sizing the chunks of a sparse matrix
MAX_VARIANCE_FACTOR_ELEMENTS = 1e6  # for a larger covariance factor, `get_variance_width` reports 0 in cell form


class StorageLayout(NamedTuple):
    """The blocks that a chunk stores densely or in cell form, with their column indices."""

    view: Block | None  # the numeric block that is read in place
    dense: list[tuple[Block, slice]]  # the other dense blocks, each with its slice of their shared array
    dense_indices: Array | slice  # column indices of ``view`` and then ``dense``
    cells: list[tuple[Block, slice]]  # blocks in cell form, each with its column slice
    diagonal_slice: slice | None  # the columns whose Gram block is stored as a diagonal
    level_block: Block | None = None  # or else the block whose Gram block is stored by level


@dataclass(eq=False)
class Design:
    """The structure of a model matrix ``X``, without its data.

    Attributes
    ----------
    blocks
        The columns of each term, in order.
    intercept, intercept_value
        The index of the constant column, if there is one, and its value.
    materialize
        Whether chunks store every column densely. Small problems do, and so need no compiled kernels.
    sparse
        Whether the only block is a SciPy sparse matrix.
    shift
        The value to subtract from each dense column.
    transform_matrix
        Another design ``Z`` and a matrix ``M``; the columns ``Z M`` are appended to those of the blocks.
    min_chunk_rows
        A lower limit on the rows of a chunk, for passes that return large sums.
    """

    blocks: tuple[Block, ...]
    intercept: int | None = None
    intercept_value: float = 1.0
    materialize: bool = False
    sparse: bool = False
    shift: Array | None = None
    transform_matrix: tuple[Design, Array] | None = None
    min_chunk_rows: int = 0

    def __post_init__(self) -> None:
        self.block_slices, self.size = [], 0
        for block in self.blocks:
            self.block_slices.append(slice(self.size, self.size + block.size))
            self.size += block.size
        self._block_column_count = self.size
        self.size += self.transform_matrix[1].shape[1] if self.transform_matrix else 0

    def with_min_chunk_rows(self, row_count: int) -> Design:
        return replace(self, min_chunk_rows=row_count)

    def add_offsets(self, eta: Array, columns: Columns) -> None:
        """Add any offset in ``columns`` to the linear predictor ``eta``, in place."""
        if OFFSET in columns:
            eta += columns[OFFSET]

    def select_storage(self, rows: int) -> Design:
        """Return the design with ``materialize`` set for the fastest products on ``rows`` rows."""
        should_materialize = (
            rows * self.size <= MAX_MATERIALIZED_ELEMENTS
            and rows * self.size**2 <= MAX_MATERIALIZED_FLOPS
            and (self.size < 2 * MIN_DIAGONAL_LEVELS or rows < FEW_ROWS)
            and (
                rows <= MAX_MATERIALIZED_SPLINE_ROWS
                or all(block.width == 1 or block.cells == 1 for block in self.blocks)
            )
        )
        return self if should_materialize == self.materialize else self._with_other_storage

    @cached_property
    def _with_other_storage(self) -> Design:
        return replace(self, materialize=not self.materialize)

    def merge_strided_columns(self, columns: Columns) -> tuple[Design, Columns]:
        """Merge each run of evenly strided numeric columns into one block; return the design and columns with views.

        A data frame usually stores its numeric columns in one array, so a chunk can then copy them in one call.
        """
        if self.materialize:
            return self, columns
        runs: list[list[Block]] = []
        for block in self.blocks:
            if runs and _compute_column_stride([*runs[-1][-2:], block], columns):
                runs[-1].append(block)
            else:
                runs.append([block])
        blocks, views = list[Block](), {}
        for run in runs:
            if len(run) > 1:
                key, first = f"~from {run[0].inputs[0].key}/{len(blocks)}", columns[run[0].inputs[0].key]
                strides = (_compute_column_stride(run[:2], columns), first.strides[0])
                views[key] = as_strided(first, (len(run), len(first)), strides, writeable=False)
            blocks.append(Block((Numbers(key, len(run)),)) if len(run) > 1 else run[0])
        return replace(self, blocks=tuple(blocks)), {**columns, **views}

    def select(self, keep: Array) -> Design:
        """Return the design restricted to the columns where ``keep`` is true."""
        if keep.all():
            return self
        pairs = zip(self.blocks, self.block_slices, strict=True)
        blocks = tuple(block.select(keep[block_slice]) for block, block_slice in pairs if keep[block_slice].any())
        has_intercept = self.intercept is not None and keep[self.intercept]
        return replace(
            self,
            blocks=blocks,
            intercept=int(keep[: self.intercept].sum()) if has_intercept else None,
            sparse=self.sparse and bool(blocks),
            shift=None if self.shift is None else self.shift[keep],
        )

    @cached_property
    def layout(self) -> StorageLayout:
        """The assignment of blocks to in-place, dense and cell storage."""
        dense: list[tuple[Block, slice]] = []
        cells: list[tuple[Block, slice]] = []
        for block, block_slice in zip(self.blocks, self.block_slices, strict=True):
            is_dense = (
                self.materialize
                or block.cells == 1
                or (block.is_selection and block.size <= MAX_DENSE_LEVELS * block.width)
            )
            (dense if is_dense else cells).append((block, block_slice))
        views = [
            pair for pair in dense if pair[0].cells == 1 and pair[0].size >= MIN_VIEW_COLUMNS and not self.materialize
        ]
        view = max(views, key=lambda pair: pair[0].size, default=None)
        if view is None and not cells:
            return StorageLayout(None, dense, slice(None), cells, None)
        dense = [pair for pair in dense if pair is not view]
        dense_slices = [block_slice for _, block_slice in ([view] if view else []) + dense] + [
            slice(self._block_column_count, self.size)
        ]
        offsets = np.cumsum([0] + [block.size for block, _ in dense]).tolist()
        dense = [(block, slice(*offsets[i : i + 2])) for i, (block, _) in enumerate(dense)]
        factors = [(block.size, block_slice) for block, block_slice in cells if block.is_selection and block.width == 1]
        size, largest_slice = max(factors, key=lambda factor: factor[0], default=(0, None))
        repeated = [block for block, _ in cells if isinstance(block.coding, LevelCoding) and block.size > size]
        level_block = max(repeated, key=lambda block: block.size, default=None)
        diagonal_slice = largest_slice if size >= MIN_DIAGONAL_LEVELS and level_block is None else None
        return StorageLayout(view and view[0], dense, np.r_[tuple(dense_slices)], cells, diagonal_slice, level_block)

    @cached_property
    def keys(self) -> list[str]:
        """Keys of the data columns that the design reads; some may be absent from the data."""
        block_keys = [
            block_input.key + suffix
            for block in self.blocks
            for block_input in block.inputs
            for suffix in ("", "/cell")
        ]
        return list(dict.fromkeys(block_keys + (self.transform_matrix[0].keys if self.transform_matrix else [])))

    @property
    def predictors(self) -> tuple[Design, ...]:
        """The design of each linear predictor."""
        return (self,)

    @property
    def dense_size(self) -> int:
        """The number of columns in the dense block of the Gram matrix."""
        diagonal_slice = self.layout.diagonal_slice
        return self.size - (diagonal_slice.stop - diagonal_slice.start if diagonal_slice else 0)

    def get_chunk_rows(self, extra_width: int = 0) -> int:
        """Return the number of rows per chunk, given ``extra_width`` additional values per row.

        Chunks are small enough to stay in cache, but large enough to amortise the partial sums that they return.
        """
        values_per_row = sum(block.width / 2 for block, _ in self.layout.cells)
        values_per_row += (
            SPARSE_VALUES_PER_ROW if self.sparse else self.size - sum(block.size for block, _ in self.layout.cells)
        )
        if extra_width:
            return int(
                max(
                    MIN_EXTRA_CHUNK_ROWS,
                    self.min_chunk_rows,
                    min(MAX_EXTRA_CHUNK_ROWS, CHUNK_ELEMENTS // (values_per_row + extra_width)),
                )
            )
        cached_rows = min(MAX_CHUNK_ROWS, CHUNK_ELEMENTS // max(values_per_row, 1))
        amortising_rows = 2 * self.size * self.dense_size // max(values_per_row, 1)
        return int(max(MIN_CHUNK_ROWS, self.min_chunk_rows, cached_rows, amortising_rows))

    def get_variance_width(self, covariance: Covariance) -> int:
        """Return the number of temporary values per row to allow for `Matrix.compute_variances`."""
        if not self.layout.cells:
            return covariance.left_factor.shape[1]
        dense_column_count = self.size - sum(block.size for block, _ in self.layout.cells)
        is_factor_small = self.size * covariance.left_factor.shape[1] < MAX_VARIANCE_FACTOR_ELEMENTS
        return 2 * dense_column_count if is_factor_small else 0

    def build_matrix(self, columns: Columns, rows: int) -> Matrix:
        """Return the chunk of ``X`` for the evaluated variables ``columns``, which have ``rows`` rows."""
        if self.transform_matrix:
            source, weights = self.transform_matrix
            return self._without_transform.build_matrix(columns, rows).append_columns(
                source.build_matrix(columns, rows).matvec(weights)
            )
        if self.sparse:
            block = self.blocks[0]
            return SparseMatrix(self.size, rows, Dense(block.encode(columns[block.inputs[0].key])), slice(None), [])
        layout = self.layout
        shift = np.zeros(self.size)[layout.dense_indices] if self.shift is None else self.shift[layout.dense_indices]
        view_size = layout.view.size if layout.view else 0
        other_columns = np.empty((len(shift) - view_size, rows))
        for block, dense_slice in layout.dense:
            if self.materialize:
                other_columns[dense_slice] = block.expand(columns)
            else:
                np.subtract(block.expand(columns), shift[view_size:][dense_slice, None], out=other_columns[dense_slice])
        if self.materialize:
            return Matrix(
                self.size,
                rows,
                Dense(other_columns if self.shift is None else other_columns - shift[:, None]),
                layout.dense_indices,
                [],
            )
        view = np.asarray(layout.view.expand(columns)) if layout.view else np.empty((0, rows))
        dense = StridedDense(view, shift, other_columns)
        cells = []
        for block, block_slice in layout.cells:
            codes, values = block.read(columns)
            assert codes is not None
            values = None if values is None else np.ascontiguousarray(values)
            cells.append(CellBlock(block, block_slice, np.ascontiguousarray(codes), values))
        return Matrix(self.size, rows, dense, layout.dense_indices, cells)

    @cached_property
    def _without_transform(self) -> Design:
        return replace(self, transform_matrix=None)

    def compute_gram(self, gram_blocks: list[Array]) -> BlockGram:
        """Assemble ``X'WX`` from the sums of `Matrix.compute_gram_blocks`."""
        layout, sums = self.layout, iter(gram_blocks)
        if isinstance(layout.dense_indices, slice):
            return BlockGram(gram_blocks[0])
        if not layout.cells:
            order = np.argsort(layout.dense_indices)
            return BlockGram(
                gram_blocks[0] if (np.diff(order) > 0).all() else gram_blocks[0].take(order, 0).take(order, 1)
            )
        gram = (
            BlockGram.zeros(self.size, layout.diagonal_slice)
            if layout.level_block is None
            else self._start_level_gram()
        )
        gram.set_block(layout.dense_indices, layout.dense_indices, next(sums))
        for i, (block, block_slice) in enumerate(layout.cells):
            gram.set_block(block_slice, layout.dense_indices, block.encode(_flatten_cell_sums(next(sums))))
            cell_grams = next(sums)[:, 0]  # block diagonal, because each row is in one cell
            if block_slice == layout.diagonal_slice:
                gram.diagonal_block[:] = block.encode(cell_grams.ravel())
            elif isinstance(gram, LevelGramBuilder) and block is layout.level_block:
                gram.set_levels(cell_grams)
            else:
                coding = block.get_coding_matrix().reshape(block.cells, block.width, -1)
                gram.set_block(block_slice, block_slice, block.encode((cell_grams @ coding).reshape(-1, block.size)))
            for other, other_slice in layout.cells[:i]:
                gram.set_block(block_slice, other_slice, other.encode(block.encode(_flatten_cell_sums(next(sums))).T).T)
        return gram.build() if isinstance(gram, LevelGramBuilder) else gram

    def _start_level_gram(self) -> LevelGramBuilder:
        block, block_slice = next(pair for pair in self.layout.cells if pair[0] is self.layout.level_block)
        return LevelGramBuilder(self.size, block_slice, block.coding)

    def sum_by_group(self, sums: list[Array]) -> Array:
        """Assemble the (groups, columns) matrix ``G'WX`` from the sums of `Matrix.sum_by_group`."""
        dense = sums[0].reshape(len(sums[0]), -1)
        if isinstance(self.layout.dense_indices, slice):
            return dense
        out = np.empty((len(dense), self.size))
        out[:, self.layout.dense_indices] = dense
        for (block, block_slice), raw in zip(self.layout.cells, sums[1:], strict=True):
            out[:, block_slice] = block.encode(_flatten_cell_sums(raw).T).T
        return out


def _compute_column_stride(blocks: list[Block], columns: Columns) -> int:
    """Return the constant stride in bytes between uncoded numeric columns of one array, or 0 if there is none."""
    if not all(len(block.inputs) == block.cells == block.width == 1 and block.coding is None for block in blocks):
        return 0
    arrays = [columns[block.inputs[0].key] for block in blocks]
    array_layouts = {(id(array.base), array.dtype, array.strides) for array in arrays}
    address_steps = set(np.diff([array.ctypes.data for array in arrays]).tolist())
    is_evenly_spaced = (
        len(array_layouts) == len(address_steps) == 1 and arrays[0].ndim == 1 and arrays[0].base is not None
    )
    return address_steps.pop() if is_evenly_spaced else 0


def _flatten_cell_sums(sums: Array) -> Array:
    """Reshape sums from (cell, other cell, value, other value) to (raw column, other raw column)."""
    cells, other_cells, width, other_width = sums.shape
    return sums.transpose(0, 2, 1, 3).reshape(cells * width, other_cells * other_width)
