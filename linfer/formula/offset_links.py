"""Offsets and exposures that were passed as values, but are a function of a predictor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..data.columns import Column
from ..data.model_frame import ModelFrame
from ..runtime import Array

SCREENING_ROWS = 16
RELATIVE_TOLERANCE = 1e-6  # allows for a logarithm taken in single precision


class OffsetLink(NamedTuple):
    """The option ``role`` equals the column ``variable``, or its logarithm."""

    role: str
    variable: str
    is_logarithm: bool = False

    def evaluate(self, values: Array) -> Array:
        """Return the option's values at these values of the variable."""
        return np.log(values) if self.is_logarithm else values


def find_offset_links(
    model_frame: ModelFrame, sources: Mapping[str, str | None], variables: Iterable[str]
) -> tuple[OffsetLink, ...]:
    """Return a link for ``exposure=data.t``, ``offset=data.t`` or ``offset=np.log(data.t)`` if ``t`` is a variable."""
    forms = [
        form for form in (("exposure", False), ("offset", False), ("offset", True)) if sources.get(form[0], "") is None
    ]
    candidates = (OffsetLink(role, name, is_logarithm) for name in variables for role, is_logarithm in forms)
    return tuple(link for link in candidates if _is_linked(link, model_frame.columns[link.variable], model_frame))


def _is_linked(link: OffsetLink, column: Column, model_frame: ModelFrame) -> bool:
    option = model_frame.options[link.role].values
    return column.kind == "number" and all(
        np.allclose(link.evaluate(np.asarray(column.values[rows], float)), option[rows], RELATIVE_TOLERANCE, 0)
        for rows in (slice(SCREENING_ROWS), slice(None))
    )
