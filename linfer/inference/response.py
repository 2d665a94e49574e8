"""Validation of a response against its family."""

from __future__ import annotations

import numpy as np

from ..data.rows import Chunk, Dataset
from ..objective.families import Family


def check_response(family: Family, rows: Dataset, name: str) -> None:
    """Raise if the response ``name`` has a value outside the support of ``family``."""

    def check_chunk(chunk: Chunk) -> None:
        trials = chunk.trials if chunk.trials is not None or chunk.weights is None else np.asarray(chunk.precision)
        family.validate_response(chunk.y, trials, name)

    rows.validate_rows(check_chunk)
