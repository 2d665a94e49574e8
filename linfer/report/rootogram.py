"""The hanging rootogram (Kleiber and Zeileis 2016)."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..data.rows import Chunk
from ..errors import check_number
from ..inference.fit import Fit
from ..inference.response_distribution import (
    compute_count_probabilities,
    find_largest_count,
    read_counts,
    require_counts,
)
from .canvas import create_figure, set_labels, set_level_ticks

DEFAULT_MAX_COUNT, MAX_COUNT = 50, 1000


def plot_rootogram(fit: Fit, max_count: int | None, ax: Any) -> Any:
    """Hang the root of each value's observed frequency from the root of its expected one."""
    require_counts(fit, "A rootogram")
    max_count = int(min(find_largest_count(fit), DEFAULT_MAX_COUNT)) if max_count is None else max_count
    check_number("max_count", max_count, -1, len(fit.output_labels) or MAX_COUNT + 1, integer=True)
    counts = np.arange(max_count + 1.0)

    def sum_frequencies(chunk: Chunk) -> Any:
        is_observed = read_counts(fit, chunk) == counts[:, None]
        return chunk.frequency_weighted_sum(np.array([is_observed, compute_count_probabilities(fit, chunk, counts)]))

    observed, expected = np.sqrt(fit.rows.map_reduce(sum_frequencies, 2 * len(counts)))
    figure, (ax, *_) = create_figure(ax)
    ax.bar(counts, observed, bottom=expected - observed, color="0.8", label="observed")
    ax.plot(counts, expected, "o-", color="C3", markersize=4, label="expected")
    ax.axhline(0, color="0.3", linewidth=1)
    ax.use_sticky_edges = False
    ax.locator_params("x", integer=True)
    if fit.output_labels:
        set_level_ticks(ax, fit.output_labels[: len(counts)])
    ax.legend(frameon=False)
    set_labels(ax, fit.spec.response.names[0], "square root of frequency", fit.estimate.loss.name)
    return figure
