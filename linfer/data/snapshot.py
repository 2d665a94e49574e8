"""Protection of a fit from later writes to the buffers that its columns share with the user.

Small data are copied. Large data are not, so their fingerprint is verified before the rows are read again.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..errors import LinferError
from ..runtime import Array, parallel_map
from .columns import Column

MAX_COPIED_VALUES = 200_000
MAX_COPIED_ROWS = 10_000  # longer columns are read in place, where neighbouring ones form a strided block
SAMPLED_ROWS = 64
CHECKSUM_BLOCK_ROWS = 2**16
_MULTIPLIERS = np.arange(1, 2 * CHECKSUM_BLOCK_ROWS, 2, dtype=np.uint64)  # odd, so no change of one value cancels


def copy_if_small(columns: dict[str, Column]) -> dict[str, Column]:
    """Return ``columns`` with private copies of their values, if that is cheap."""
    shared = {name: column for name, column in columns.items() if _is_shared(column)}
    sizes = [column.values.size for column in shared.values()]
    if sum(sizes) > MAX_COPIED_VALUES or any(len(column) > MAX_COPIED_ROWS for column in shared.values()):
        return columns
    return columns | {name: replace(column, values=column.values.copy()) for name, column in shared.items()}


class BufferSnapshot:
    """A fingerprint of the columns that are views of the user's memory.

    Parameters
    ----------
    columns
        Those that own their values are ignored.
    copy_on_write
        Whether the frame copies a buffer before it is edited, as pandas does. Only a write that bypasses the frame
        can then change it, and only a sample of rows is compared. Otherwise a checksum of all rows is compared too.
    """

    def __init__(self, columns: Iterable[Column], copy_on_write: bool) -> None:
        self._columns = [column for column in columns if _is_shared(column)]
        self._sample_views = [column.values[..., :: len(column) // SAMPLED_ROWS + 1] for column in self._columns]
        self._sample_bytes = [view.tobytes() for view in self._sample_views]
        self._checksums = None if copy_on_write or not self._columns else self._compute_checksums()
        self._is_verification_due = False

    def _compute_checksums(self) -> list[int]:
        return list(parallel_map(lambda column: _compute_checksum(column.values), self._columns))

    def verify_sample(self) -> None:
        """Raise `LinferError` if a sampled value has changed."""
        self._check_unchanged([view.tobytes() for view in self._sample_views], self._sample_bytes)

    def schedule_verification(self) -> None:
        """Record that the user's code may have run, so that the next read of the rows verifies them."""
        self._is_verification_due = bool(self._columns)

    def verify_if_due(self) -> None:
        """Raise `LinferError` if verification is due and the fingerprint has changed."""
        if self._is_verification_due:
            self.verify_sample()
            if self._checksums is not None:
                self._check_unchanged(self._compute_checksums(), self._checksums)
            self._is_verification_due = False

    def _check_unchanged(self, actual: Iterable[object], expected: Iterable[object]) -> None:
        for column, actual_value, expected_value in zip(self._columns, actual, expected, strict=True):
            if actual_value != expected_value:
                raise LinferError(
                    f"The data changed after the model was built: the memory of column {column.name!r} was "
                    "overwritten, as by a write to a NumPy array that the frame wraps. Build the model again, or "
                    "build it on a copy."
                )


def _is_shared(column: Column) -> bool:
    return column.original is not None and column.kind == "number" and not column.values.flags.owndata


def _compute_checksum(values: Array) -> int:
    """Return a position-weighted sum of the bit patterns of ``values`` (n,), modulo 2**64 in each block."""
    bits = values.view(f"u{values.itemsize}")
    blocks = (bits[start : start + CHECKSUM_BLOCK_ROWS] for start in range(0, len(bits), CHECKSUM_BLOCK_ROWS))
    return hash(tuple(int(np.einsum("i,i->", block, _MULTIPLIERS[: len(block)])) for block in blocks))
