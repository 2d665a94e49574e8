"""Mergeable summaries of a column. ``+`` combines the summaries of two partitions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..runtime import Array, check_memory

MAX_SKETCH_VALUES = 100_000  # bounds a sketch's memory
LANCZOS_BREAKDOWN_RTOL = 1e-12  # a smaller off-diagonal entry means that the distinct values are exhausted


def hash_uint64(bits: Array) -> Array:
    """Hash a uint64 array elementwise, by multiplications and xor-shifts."""
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0xD6E8FEB86659FD93)
    return bits ^ (bits >> np.uint64(29))


@dataclass(eq=False)
class DistinctValueSketch:
    """The sorted distinct values of a vector, or the distinct points of a (variables, rows) array.

    Above `MAX_SKETCH_VALUES` it keeps the extremes and the points with the smallest hashes, a sample that is
    independent of the row order.
    """

    values: Array

    @staticmethod
    def from_values(x: Array) -> DistinctValueSketch:
        """Build the sketch of ``x``, of shape (rows,) or (variables, rows)."""
        points = np.atleast_2d(np.asarray(x, float))
        if len(points) == 1:
            points = np.unique(points)[None]
        else:
            points = points[:, np.lexsort(points[::-1])]
            points = points[:, np.append(True, np.diff(points).any(axis=0))]
        if points.shape[1] > MAX_SKETCH_VALUES:
            # Adding 0.0 turns -0.0 into 0.0, so that equal values have equal hashes.
            hashes = reduce(
                lambda hashes, row: hash_uint64(hashes ^ (row + 0.0).view(np.uint64)), points, np.zeros(1, np.uint64)
            )
            keep_mask = hashes <= np.partition(hashes, MAX_SKETCH_VALUES)[MAX_SKETCH_VALUES]
            keep_mask[[*points.argmin(axis=1), *points.argmax(axis=1)]] = True
            points = points.compress(keep_mask, axis=1)
        return DistinctValueSketch(points.reshape(*x.shape[:-1], -1))

    def __add__(self, other: DistinctValueSketch) -> DistinctValueSketch:
        return DistinctValueSketch.from_values(np.concatenate([self.values, other.values], axis=-1))


@dataclass(eq=False)
class QuantileSketch:
    """Sorted values with their frequencies.

    Above `MAX_SKETCH_VALUES`, adjacent values are merged into their weighted mean and ``exact`` is False.
    """

    values: Array
    counts: Array
    exact: bool = True

    @staticmethod
    def from_values(x: Array, frequency: Array | None, exact: bool = True) -> QuantileSketch:
        """Build the sketch of ``x`` (n,), with each value repeated ``frequency`` times."""
        if frequency is None:
            values, counts = np.unique(x, return_counts=True)
        else:
            values, inverse = np.unique(x, return_inverse=True)
            counts = np.bincount(inverse, frequency)
        if len(values) <= MAX_SKETCH_VALUES:
            return QuantileSketch(values, 1.0 * counts, exact)
        cumulative_counts = np.cumsum(counts)
        bin_indices = (cumulative_counts / cumulative_counts[-1] * (MAX_SKETCH_VALUES / 2)).astype(int)
        # Frequent values and the two extremes each get their own bin.
        unmerged_mask = counts > cumulative_counts[-1] / MAX_SKETCH_VALUES
        unmerged_mask[[0, -1]] = True
        bin_starts = np.flatnonzero(
            np.append(True, (np.diff(bin_indices) > 0) | unmerged_mask[1:] | unmerged_mask[:-1])
        )
        bin_counts = np.add.reduceat(1.0 * counts, bin_starts)
        bin_means = np.add.reduceat(values * counts, bin_starts) / bin_counts
        return QuantileSketch(np.where(unmerged_mask[bin_starts], values[bin_starts], bin_means), bin_counts, False)

    def __add__(self, other: QuantileSketch) -> QuantileSketch:
        return QuantileSketch.from_values(
            np.append(self.values, other.values), np.append(self.counts, other.counts), self.exact and other.exact
        )


@dataclass(eq=False)
class MomentSketch:
    """The nodes (``values``) and weights (``counts``) of a Gaussian quadrature rule for a column's distribution."""

    values: Array
    counts: Array
    exact = True

    @staticmethod
    def from_values(x: Array, frequency: Array | None, node_count: int) -> MomentSketch:
        """Build a rule of at most ``node_count`` nodes that matches moments up to order ``2 * node_count - 1``.

        The Lanczos recurrence on ``diag(x)`` gives the Jacobi matrix. Its eigenvalues are the nodes, and the squared
        first components of its eigenvectors are the relative weights (the Golub-Welsch algorithm).
        """
        weights = np.ones(len(x)) if frequency is None else frequency
        weight_sum, mean = weights.sum(), np.average(x, weights=weights)
        x, jacobi = x - mean, np.zeros((node_count + 1, node_count + 1))
        previous_vector = np.zeros(len(x))
        current_vector = np.sqrt(weights / weight_sum)
        size = 0
        while size < node_count:
            jacobi[size, size] = np.dot(current_vector * current_vector, x)
            next_vector = (x - jacobi[size, size]) * current_vector - (
                jacobi[size, size - 1] * previous_vector if size else 0
            )
            size += 1
            jacobi[size, size - 1] = np.linalg.norm(next_vector)
            if jacobi[size, size - 1] <= LANCZOS_BREAKDOWN_RTOL * np.abs(jacobi).max():
                break
            previous_vector, current_vector = current_vector, next_vector / jacobi[size, size - 1]
        eigenvalues, eigenvectors = np.linalg.eigh(jacobi[:size, :size])
        return MomentSketch(mean + eigenvalues, weight_sum * eigenvectors[0] ** 2)

    def __add__(self, other: MomentSketch) -> MomentSketch:
        return MomentSketch(np.append(self.values, other.values), np.append(self.counts, other.counts))


@dataclass(eq=False)
class GroupSums:
    """Sums by group: ``sums`` (groups, width) has one row for each of the distinct ``keys``."""

    keys: Array
    sums: Array

    def __add__(self, other: GroupSums) -> GroupSums:
        keys, inverse = np.unique(np.append(self.keys, other.keys), return_inverse=True)
        check_memory(4 * len(keys) * self.sums.shape[1], f"The scores of {len(keys):,} clusters", "Use fewer clusters.")
        sums = np.zeros((len(keys), self.sums.shape[1]))
        sums[inverse[: len(self.keys)]] = self.sums
        sums[inverse[len(self.keys) :]] += other.sums
        return GroupSums(keys, sums)
