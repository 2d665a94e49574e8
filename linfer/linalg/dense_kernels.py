"""Kernels for products of centred dense columns that make no centred or weighted copy of the whole array."""

import numpy as np

from ..runtime import Array
from .jit import compile_kernel

TILE_ROWS = 512  # rows per tile, few enough to stay in the fastest caches
MAX_FULL_TILE_COLUMNS = 64  # wider designs use shorter tiles, to stay in cache
TILE_PADDING = 8  # avoids cache conflicts from a power-of-two stride
TRANSPOSE_ROWS = 64  # rows of a row-major array that are transposed at a time


@compile_kernel
def strided_matvec(out: Array, view: Array, shift: Array, coef: Array) -> None:
    """Add ``coef @ (view - shift)`` to ``out``, reading ``view`` (columns, rows) in place in the user's array."""
    if view.strides[0] < view.strides[1]:  # row-major storage
        for i in range(len(out)):
            row, total = np.ascontiguousarray(view[:, i]), 0.0
            for j in range(len(row)):
                total += coef[j] * (row[j] - shift[j])
            out[i] += total
        return
    for j in range(0, len(view), 2):
        k = min(j + 1, len(view) - 1)
        a, b = np.ascontiguousarray(view[j]), np.ascontiguousarray(view[k])
        coef_a, coef_b, shift_a, shift_b = coef[j], coef[k] * (k > j), shift[j], shift[k]
        for i in range(len(out)):
            out[i] += coef_a * (a[i] - shift_a) + coef_b * (b[i] - shift_b)


@compile_kernel
def strided_rmatvec(view: Array, shift: Array, v: Array) -> Array:
    """Return ``(view - shift) @ v``."""
    out = np.zeros(len(view))
    if view.strides[0] < view.strides[1]:
        for i in range(len(v)):
            row, weight = np.ascontiguousarray(view[:, i]), v[i]
            for j in range(len(row)):
                out[j] += weight * (row[j] - shift[j])
        return out
    for j in range(len(view) - 1, -1, -1):  # the last columns are still in cache
        column, column_shift, total = np.ascontiguousarray(view[j]), shift[j], 0.0
        for i in range(len(v)):
            total += v[i] * (column[i] - column_shift)
        out[j] = total
    return out


@compile_kernel
def load_tile(out: Array, view: Array, shift: Array, start: int, row_count: int) -> None:
    """Copy ``row_count`` data rows of ``view - shift``, from ``start``, to the top left corner of ``out``."""
    is_row_major = view.strides[0] < view.strides[1]
    step = TRANSPOSE_ROWS if is_row_major else row_count
    for first in range(0, row_count, step):
        for j in range(len(view)):
            column, column_shift = out[j, first : min(first + step, row_count)], shift[j]
            source = view[j, start + first : start + first + len(column)]
            if is_row_major:
                for i in range(len(column)):
                    column[i] = source[i] - column_shift
            else:
                contiguous = np.ascontiguousarray(source)
                for i in range(len(column)):
                    column[i] = contiguous[i] - column_shift


@compile_kernel
def _load_dense_tile(tile: Array, view: Array, shift: Array, other_columns: Array, start: int, row_count: int) -> None:
    """Copy ``row_count`` data rows of ``view - shift`` and then ``other_columns``, from ``start``, to ``tile``."""
    load_tile(tile, view, shift, start, row_count)
    for j in range(len(other_columns)):
        column, source = tile[len(view) + j], other_columns[j, start:]
        for i in range(row_count):
            column[i] = source[i]


@compile_kernel
def compute_dense_gram(view: Array, shift: Array, other_columns: Array, weights: Array) -> Array:
    """Return ``X'WX`` for the columns of ``view - shift`` and ``other_columns``, using 4 x 4 register blocks.

    At typical design widths this is twice as fast as BLAS, which must first weight and pack a copy.
    """
    column_count, row_count = len(view) + len(other_columns), len(weights)
    step = TILE_ROWS if column_count <= MAX_FULL_TILE_COLUMNS else 3 * TILE_ROWS // 4
    out = np.zeros((column_count + 3, column_count + 3))
    tile = np.zeros((column_count + 3, step + TILE_PADDING))
    weighted_tile = np.zeros((4, TILE_ROWS + TILE_PADDING))
    for start in range(0, row_count, step):
        w = weights[start : start + step]
        _load_dense_tile(tile, view, shift, other_columns, start, len(w))
        for j in range(0, column_count, 4):
            for r in range(4):
                column, weighted = tile[j + r], weighted_tile[r]
                for i in range(len(w)):
                    weighted[i] = column[i] * w[i]
            a0, a1, a2, a3 = weighted_tile[0], weighted_tile[1], weighted_tile[2], weighted_tile[3]
            for k in range(0, j + 1, 4):
                b0, b1, b2, b3 = tile[k], tile[k + 1], tile[k + 2], tile[k + 3]
                s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = u0 = u1 = u2 = u3 = v0 = v1 = v2 = v3 = 0.0
                for i in range(len(w)):
                    s0, s1, s2, s3 = s0 + a0[i] * b0[i], s1 + a0[i] * b1[i], s2 + a0[i] * b2[i], s3 + a0[i] * b3[i]
                    t0, t1, t2, t3 = t0 + a1[i] * b0[i], t1 + a1[i] * b1[i], t2 + a1[i] * b2[i], t3 + a1[i] * b3[i]
                    u0, u1, u2, u3 = u0 + a2[i] * b0[i], u1 + a2[i] * b1[i], u2 + a2[i] * b2[i], u3 + a2[i] * b3[i]
                    v0, v1, v2, v3 = v0 + a3[i] * b0[i], v1 + a3[i] * b1[i], v2 + a3[i] * b2[i], v3 + a3[i] * b3[i]
                for q, total in enumerate((s0, s1, s2, s3, t0, t1, t2, t3, u0, u1, u2, u3, v0, v1, v2, v3)):
                    out[j + q // 4, k + q % 4] += total
    for j in range(column_count):
        for k in range(j):
            out[k, j] = out[j, k]
    return out[:column_count, :column_count].copy()


@compile_kernel
def sum_dense_by_group(
    view: Array, shift: Array, other_columns: Array, weights: Array, groups: Array, group_count: int
) -> Array:
    """Return the weighted sums of ``view - shift`` and ``other_columns`` by group, shape (groups, columns)."""
    column_count = len(view) + len(other_columns)
    out, tile = np.zeros((group_count, column_count)), np.zeros((column_count, TILE_ROWS + TILE_PADDING))
    for start in range(0, len(weights), TILE_ROWS):
        row_count = min(TILE_ROWS, len(weights) - start)
        _load_dense_tile(tile, view, shift, other_columns, start, row_count)
        for i in range(row_count):
            sums, weight = out[groups[start + i]], weights[start + i]
            for j in range(column_count):
                sums[j] += weight * tile[j, i]
    return out
