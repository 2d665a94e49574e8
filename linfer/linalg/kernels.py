"""Scatter and gather kernels by cell, which NumPy cannot compute in one pass.

Row ``i`` of a block is in cell ``codes[i]`` and has the local values ``values[:, i]``.
``None`` stands for a single cell, or for the single value 1; numba removes those branches at compile time.
Indices are unsigned, which avoids a check for a negative index in each lookup.
"""

from numpy import uint64

from ..runtime import Array
from .jit import compile_kernel


@compile_kernel
def accumulate_cross_products(
    out: Array,
    weights: Array,
    codes: Array,
    values: Array | None,
    other_codes: Array | None,
    other_values: Array | None,
) -> None:
    """Add each row's weighted outer product of local values to ``out[cell, other cell]``."""
    width, other_width = out.shape[2:]
    other_cells, cell_size = uint64(out.shape[1]), uint64(width * other_width)
    for j in range(width):
        k = 0
        while k < other_width:
            sums = out.reshape(-1)[j * other_width + k :]
            sum_count = min(other_width - k, 4)  # sums accumulated in one pass
            for i in range(len(codes)):
                offset = (
                    uint64(codes[i]) if other_codes is None else codes[i] * other_cells + other_codes[i]
                ) * cell_size
                weighted_value = weights[i] if values is None else weights[i] * values[j, i]
                if other_values is None:
                    sums[offset] += weighted_value
                else:
                    sums[offset] += weighted_value * other_values[k, i]
                    if sum_count > 1:
                        sums[offset + uint64(1)] += weighted_value * other_values[k + 1, i]
                    if sum_count > 2:
                        sums[offset + uint64(2)] += weighted_value * other_values[k + 2, i]
                    if sum_count > 3:
                        sums[offset + uint64(3)] += weighted_value * other_values[k + 3, i]
            k += sum_count


@compile_kernel
def gather_coefficients(out: Array, codes: Array, values: Array | None, table: Array) -> None:
    """Add ``values[:, i] @ table[codes[i]]`` to ``out[i]``."""
    for j in range(table.shape[1]):
        for i in range(len(codes)):
            out[i] += table[codes[i], j] if values is None else values[j, i] * table[codes[i], j]


@compile_kernel
def gather_coefficient_matrix(out: Array, codes: Array, values: Array | None, table: Array) -> None:
    """Apply `gather_coefficients` to a ``table`` whose last axis indexes several coefficient vectors."""
    for i in range(len(codes)):
        for j in range(table.shape[1]):
            value = 1.0 if values is None else values[j, i]
            for k in range(out.shape[1]):
                out[i, k] += value * table[codes[i], j, k]


@compile_kernel
def contract_variances(
    out: Array,
    table: Array,
    codes: Array,
    values: Array | None,
    other_codes: Array | None,
    other_values: Array | None,
) -> None:
    """Add ``values[:, i] @ table[cell, other cell] @ other_values[:, i]`` to ``out[i]``.

    This is the adjoint of `accumulate_cross_products`.
    """
    for j in range(table.shape[2]):
        for k in range(table.shape[3]):
            for i in range(len(codes)):
                term = table[codes[i], 0, j, k] if other_codes is None else table[codes[i], other_codes[i], j, k]
                term = term if values is None else term * values[j, i]
                out[i] += term if other_values is None else term * other_values[k, i]
