"""Rows copied during a pass to form a small in-memory dataset."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..linalg.design import Design
from ..runtime import Array
from .rows import FREQUENCY, OFFSET, TRIALS, WEIGHTS, Chunk, Dataset, Y, take_rows


class CollectedRows:
    """Copies of the rows of ``chunk`` that ``keep_mask`` selects. ``+`` concatenates those of two chunks.

    The design's columns, ``extra_keys``, the response, the offset and the weight columns are copied.
    """

    def __init__(self, chunk: Chunk, keep_mask: Array, extra_keys: Sequence[str] = ()) -> None:
        index = np.flatnonzero(keep_mask)
        keys = (*chunk.design.keys, *extra_keys, Y, OFFSET, WEIGHTS, FREQUENCY, TRIALS)
        self.column_batches = [{key: take_rows(chunk.columns[key], index) for key in keys if key in chunk.columns}]
        self.size = len(index)

    def __add__(self, other: CollectedRows) -> CollectedRows:
        merged = copy.copy(self)
        merged.column_batches, merged.size = self.column_batches + other.column_batches, self.size + other.size
        return merged

    def to_dataset(self, design: Design) -> Dataset:
        """Return the collected rows as an in-memory dataset with ``design``."""
        keys = self.column_batches[0]
        columns = {key: concatenate_parts([batch[key] for batch in self.column_batches]) for key in keys}
        return Dataset(design, columns, self.size)


def concatenate_parts(parts: list[Any]) -> Any:
    """Concatenate arrays or sparse matrices along the last axis, which indexes the rows."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis=-1)
    from scipy.sparse import hstack

    return hstack(parts, format="csc")
