"""Kernels of a Cholesky factor whose leading columns are sparse, and whose trailing block is dense.

Column ``j`` of the sparse part has the sorted ``rows[starts[j] : starts[j + 1]]``, the first of which is ``j``.
``tail[a, b]`` holds the entry in column ``a`` and row ``b >= a`` of the dense part.
"""

import numpy as np

from ...runtime import Array
from ..jit import compile_kernel


@compile_kernel
def find_factor_structure(
    matrix_starts: Array, matrix_rows: Array, min_sparse_count: int, dense_ratio: int, max_column_length: int
) -> tuple[Array, Array]:
    """Return ``starts`` and ``rows`` of the factor's sparse part, from the sorted lower triangle of the matrix.

    A column's structure is that of the matrix, merged with those of its children in the elimination tree. After
    ``min_sparse_count`` columns, the dense part begins at the first that is longer than ``max_column_length``, or than
    the remaining size divided by ``dense_ratio``.
    """
    size = len(matrix_starts) - 1
    starts, rows = np.zeros(size + 1, np.int64), np.empty(2 * len(matrix_rows) + size, np.uint32)
    first_child, next_sibling, last_visitor = np.full(size, -1), np.full(size, -1), np.full(size, -1)
    for j in range(size):
        if starts[j] + size > len(rows):
            rows = np.concatenate((rows, rows))
        stop = starts[j]
        for position in range(matrix_starts[j], matrix_starts[j + 1]):
            rows[stop], last_visitor[matrix_rows[position]] = matrix_rows[position], j
            stop += 1
        sorted_stop, child = stop, first_child[j]
        while child >= 0:
            for position in range(starts[child] + 1, starts[child + 1]):
                if last_visitor[rows[position]] != j:
                    rows[stop], last_visitor[rows[position]] = rows[position], j
                    stop += 1
            child = next_sibling[child]
        length = stop - starts[j]
        if j >= min_sparse_count and (length > max_column_length or length * dense_ratio > size - j):
            return starts[: j + 1], rows[: starts[j]].copy()
        if stop > sorted_stop:
            rows[starts[j] : stop].sort()
        starts[j + 1] = stop
        if length > 1:
            parent = rows[starts[j] + 1]
            next_sibling[j], first_child[parent] = first_child[parent], j
    return starts, rows[: starts[size]].copy()


@compile_kernel
def eliminate_sparse_columns(starts: Array, rows: Array, values: Array, tail: Array) -> bool:
    """Factorise the sparse columns in place, leaving their Schur complement in ``tail``. Return False on failure."""
    sparse_count = np.uint32(len(starts) - 1)
    for j in range(sparse_count):
        start, stop = np.uint64(starts[j]), np.uint64(starts[j + 1])
        if not values[start] > 0:
            return False
        inverse_root = 1 / np.sqrt(values[start])
        for a in range(start, stop):
            values[a] *= inverse_root
        for a in range(start + np.uint64(1), stop):
            multiplier = values[a]
            if rows[a] >= sparse_count:
                target = tail[rows[a] - sparse_count]
                for b in range(a, stop):
                    target[rows[b] - sparse_count] -= multiplier * values[b]
            else:
                position = starts[rows[a]]
                for b in range(a, stop):
                    while rows[position] < rows[b]:
                        position += 1
                    values[position] -= multiplier * values[b]
    return True


@compile_kernel
def substitute_forward(starts: Array, rows: Array, values: Array, rhs: Array) -> None:
    """Eliminate the sparse columns from each right-hand side, the rows of ``rhs`` (k, size), in place."""
    for vector in rhs:
        for j in range(len(starts) - 1):
            solved = vector[j] = vector[j] / values[starts[j]]
            for a in range(np.uint64(starts[j] + 1), np.uint64(starts[j + 1])):
                vector[rows[a]] -= values[a] * solved


@compile_kernel
def substitute_backward(starts: Array, rows: Array, values: Array, rhs: Array) -> None:
    """Complete each solution in ``rhs`` (k, size), whose dense part is already solved, in place."""
    for vector in rhs:
        for j in range(len(starts) - 2, -1, -1):
            total = vector[j]
            for a in range(np.uint64(starts[j] + 1), np.uint64(starts[j + 1])):
                total -= values[a] * vector[rows[a]]
            vector[j] = total / values[starts[j]]


@compile_kernel
def invert_sparse_columns(starts: Array, rows: Array, values: Array, inverse: Array, tail_inverse: Array) -> None:
    """Fill the zeroed ``inverse`` with the inverse on the factor's structure (Takahashi, Fagan and Chen 1973)."""
    sparse_count = np.uint32(len(starts) - 1)
    for j in range(len(starts) - 2, -1, -1):
        start, stop, one = np.uint64(starts[j]), np.uint64(starts[j + 1]), np.uint64(1)
        # First accumulate the product of the later columns' inverse with this column of the factor.
        for a in range(start + one, stop):
            multiplier = values[a]
            if rows[a] >= sparse_count:
                source = tail_inverse[rows[a] - sparse_count]
                total = source[rows[a] - sparse_count] * multiplier
                for b in range(a + one, stop):
                    entry = source[rows[b] - sparse_count]
                    total += entry * values[b]
                    inverse[b] += entry * multiplier
            else:
                position = starts[rows[a]]
                total = inverse[position] * multiplier
                for b in range(a + one, stop):
                    while rows[position] < rows[b]:
                        position += 1
                    total += inverse[position] * values[b]
                    inverse[b] += inverse[position] * multiplier
            inverse[a] += total
        quadratic_form = 1.0
        for a in range(start + one, stop):
            quadratic_form += inverse[a] * values[a]
            inverse[a] /= -values[start]
        inverse[start] = quadratic_form / values[start] ** 2
