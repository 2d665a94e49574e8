"""Kernels that walk the rows by level. ``codes`` is a tuple with an array (n,) for each factor."""

import numpy as np

from ...runtime import Array
from ..jit import compile_kernel

SINGLETON, PERFECT_FIT = 1, 2  # indices into EXCLUSION_REASONS


@compile_kernel
def count_levels(codes: Array, level_count: int) -> Array:
    """Return ``numpy.bincount(codes)``, without its checks and conversion, which take most of its time."""
    counts = np.zeros(level_count, np.int64)
    for code in codes:
        counts[code] += 1
    return counts


@compile_kernel
def group_rows(codes: Array, level_count: int) -> tuple[Array, Array]:
    """Return where each level begins among the rows sorted by ``codes``, and their stable order."""
    starts = np.zeros(level_count + 1, np.int64)
    starts[1:] = np.cumsum(count_levels(codes, level_count))
    order, positions = np.empty(len(codes), np.int64), starts.copy()
    for i in range(len(codes)):
        order[positions[codes[i]]] = i
        positions[codes[i]] += 1
    return starts, order


@compile_kernel
def multiply_schur_complement(
    vector: Array,
    leading_rhs: Array | None,
    starts: Array,
    inverse_totals: Array,
    codes: tuple[Array, ...],
    values: Array | None,
    weights: Array | None,
) -> tuple[Array, Array]:
    """Solve for the leading effects ``a`` at the other effects ``vector``. Return ``a`` and ``R'W(L a + R vector)``.

    The rows are sorted by leading level, and level ``g`` has the rows ``starts[g] : starts[g + 1]``. Row ``i`` of ``R``
    has ``values[e, i]`` in column ``codes[e][i]``. None stands for zeros in ``leading_rhs``, and otherwise for ones.
    """
    leading, product = np.empty(len(inverse_totals)), np.zeros(len(vector))
    predictors = np.empty(np.diff(starts).max())
    for level in range(len(inverse_totals)):
        start, stop = np.uint64(starts[level]), np.uint64(starts[level + 1])
        total = 0.0 if leading_rhs is None else leading_rhs[level]
        for i in range(start, stop):
            predictor = 0.0
            for e in range(len(codes)):
                predictor += vector[codes[e][i]] if values is None else vector[codes[e][i]] * values[e, i]
            predictors[i - start] = predictor
            total -= predictor if weights is None else predictor * weights[i]
        effect = leading[level] = total * inverse_totals[level]
        for i in range(start, stop):
            residual = predictors[i - start] + effect
            residual = residual if weights is None else residual * weights[i]
            for e in range(len(codes)):
                product[codes[e][i]] += residual if values is None else residual * values[e, i]
    return leading, product


@compile_kernel
def merge_rows_by_level(
    starts: Array, codes: tuple[Array, ...], values: Array | None, weights: Array | None, column_count: int
) -> tuple[Array, Array, Array]:
    """Return the values, column indices and row starts of ``L'WR``. See `multiply_schur_complement`."""
    sums, indices = np.empty(starts[-1] * len(codes)), np.empty(starts[-1] * len(codes), np.int32)
    row_starts, positions, count = np.zeros(len(starts), np.int32), np.full(column_count, -1), 0
    for level in range(len(starts) - 1):
        for i in range(starts[level], starts[level + 1]):
            weight = 1.0 if weights is None else weights[i]
            for e in range(len(codes)):
                column = codes[e][i]
                if positions[column] < row_starts[level]:
                    positions[column], indices[count], sums[count] = count, column, 0.0
                    count += 1
                sums[positions[column]] += weight if values is None else weight * values[e, i]
        row_starts[level + 1] = count
    return sums[:count], indices[:count], row_starts


@compile_kernel
def label_components(codes: Array, level_count: int, other_codes: Array, other_level_count: int) -> Array:
    """Return, for each level of ``other_codes``, the first level that the levels of ``codes`` connect it with."""
    parents, neighbours = np.arange(other_level_count), np.full(level_count, -1, np.int32)
    component_count = other_level_count
    for i in range(len(codes)):
        left, right = np.int64(neighbours[codes[i]]), np.int64(other_codes[i])
        neighbours[codes[i]] = right
        if left < 0 or left == right:
            continue
        while parents[left] != left:
            parents[left] = parents[parents[left]]
            left = parents[left]
        while parents[right] != right:
            parents[right] = parents[parents[right]]
            right = parents[right]
        if left != right:
            parents[max(left, right)] = min(left, right)
            component_count -= 1
            if component_count == 1:
                break
    for level in range(other_level_count):
        parents[level] = parents[parents[level]]
    return parents


@compile_kernel
def mark_uninformative_levels(codes: tuple[Array, ...], row_counts: Array, level_count: int) -> Array:
    """Drop rows until no level has one observation, or all at one bound. Return the reason for each level, or 0.

    ``row_counts`` (3, n) holds the observations in each row, those above the lower bound and those below the upper.
    ``codes`` number the ``level_count`` levels of all the factors consecutively.
    """
    row_count, reasons = row_counts.shape[1], np.zeros(level_count, np.uint8)
    level_counts = np.zeros((3, level_count), np.int64)
    for factor_codes in codes:
        for i in range(row_count):
            for k in range(3):
                level_counts[k, factor_codes[i]] += row_counts[k, i]
    is_kept, is_forward = np.ones(row_count, np.bool_), True
    has_changed = ((level_counts[0] == 1) | (level_counts[1] == 0) | (level_counts[2] == 0)).any()
    while has_changed:
        has_changed = False
        for position in range(row_count):
            i, is_dropped = position if is_forward else row_count - 1 - position, False
            for factor_codes in codes:
                level = factor_codes[i]
                if is_kept[i] and not reasons[level]:
                    is_perfect = level_counts[1, level] == 0 or level_counts[2, level] == 0
                    reasons[level] = SINGLETON if level_counts[0, level] == 1 else PERFECT_FIT * is_perfect
                is_dropped |= is_kept[i] and reasons[level] > 0
            if is_dropped:
                is_kept[i], has_changed = False, True
                for factor_codes in codes:
                    level_counts[:, factor_codes[i]] -= row_counts[:, i]
        is_forward = not is_forward
    return reasons
