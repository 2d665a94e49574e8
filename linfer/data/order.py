"""Quantiles and stratified random fold assignment."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import Array
from .sketches import hash_uint64

MAX_FULL_SORT_SIZE = 50_000  # longer vectors are bracketed before sorting
BRACKET_SAMPLE_SIZE = 5000  # approximate size of the subsample that locates the bracket
BRACKET_MARGIN = 200  # subsample ranks added on each side, to cover sampling error
MAX_FOLD_PERMUTATIONS = 4096  # bounds the table of permutations from which the blocks draw


def compute_quantiles(x: Array, frequency: Array | None, probabilities: Any) -> Array:
    """Compute R's default (type 7) quantiles of ``x`` (n,), with each value repeated ``frequency`` times."""
    nobs = len(x) if frequency is None else frequency.sum()
    position = np.asarray(probabilities, float) * (nobs - 1)
    ranks = np.minimum(np.array([position // 1, position // 1 + 1], int), int(nobs) - 1)
    if frequency is None:
        lower_values, upper_values = _select_order_statistics(x, ranks)
    else:
        order = np.argsort(x)
        cumulative_frequency = np.cumsum(frequency[order])
        lower_values, upper_values = x[order[np.searchsorted(cumulative_frequency[:-1], ranks, "right")]]
    return lower_values + (position % 1) * (upper_values - lower_values)


def _select_order_statistics(x: Array, ranks: Array) -> Array:
    """Return ``np.sort(x)[ranks]``.

    For a long ``x``, a subsample brackets the ranks and only the values inside the bracket are sorted. If the bracket
    misses a rank, all values are sorted.
    """
    if len(x) > MAX_FULL_SORT_SIZE and ranks.size:
        sample = np.sort(x[:: len(x) // BRACKET_SAMPLE_SIZE])
        first_index, last_index = (int(rank / len(x) * len(sample)) for rank in (ranks.min(), ranks.max()))
        padded = np.pad(sample, BRACKET_MARGIN, constant_values=(-np.inf, np.inf))
        low, high = padded[[first_index, last_index + 2 * BRACKET_MARGIN]]
        below_count, candidates = np.count_nonzero(x < low), x[(x >= low) & (x <= high)]
        if below_count <= ranks.min() and ranks.max() < below_count + len(candidates):
            x, ranks = candidates, ranks - below_count
    return np.sort(x)[ranks]


def assign_folds(strata: Array, stratum_offsets: Array, n_folds: int, seed: int, total_rows: int) -> Array:
    """Return a fold index in ``[0, n_folds)`` for each row, stratified by ``strata``.

    The rows of a stratum are numbered consecutively from its offset, and each block of ``n_folds`` numbers gets a
    random permutation of the folds. A partition therefore needs only the counts of the preceding rows.

    Parameters
    ----------
    strata : ndarray of shape (n,)
        The stratum index of each row.
    stratum_offsets : ndarray of shape (n_strata,)
        The global index of this partition's first row in each stratum.
    total_rows : int
        The number of rows in all partitions.
    """
    order = np.argsort(strata.astype(np.uint16), kind="stable")
    counts = np.bincount(strata, minlength=len(stratum_offsets))
    local_offsets = np.cumsum(counts) - counts
    global_indices = np.empty(len(strata), np.uint64)
    global_indices[order] = np.arange(len(strata)) + np.repeat(stratum_offsets - local_offsets, counts)
    block_indices, position_in_block = np.divmod(global_indices, np.uint64(n_folds))
    permutation_count = min(total_rows // n_folds + 1, MAX_FOLD_PERMUTATIONS)
    permutations = np.random.default_rng(seed).permuted(np.tile(np.arange(n_folds), (permutation_count, 1)), axis=1)
    return permutations[hash_uint64(block_indices) % np.uint64(len(permutations)), position_in_block]
