"""The linear predictors of a fit. Most models have one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..formula.coding import format_column_label
from ..formula.spec import Spec, Term


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The terms ``spec`` of one linear predictor, whose coefficients begin at index ``start``.

    ``label`` prefixes the names of the coefficients, unless it is None. A threshold's intercept has the label alone.
    """

    spec: Spec
    label: Any = None
    start: int = 0
    is_threshold: bool = False

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.spec.names))

    @property
    def names(self) -> list[str]:
        return self.spec.names if self.label is None else [self.add_label(name) for name in self.spec.names]

    @property
    def smooth_components(self) -> list[tuple[str, Term, slice]]:
        """`Spec.smooth_components`, with the names and indices of the whole fit."""
        return [
            (self.add_label(name), term, slice(self.start + columns.start, self.start + columns.stop))
            for name, term, columns in self.spec.smooth_components
        ]

    def add_label(self, name: str) -> str:
        if self.is_threshold and name == "Intercept":
            return str(self.label)
        return name if self.label is None else f"{format_column_label(self.label)}:{name}"

    def get_term_columns(self, name: str) -> range:
        """Return the indices of the coefficients of the term ``name``; empty if this predictor lacks it."""
        term = self._terms_by_name.get(name)
        return range(0) if term is None else range(self.start + term.start, self.start + term.stop)

    @cached_property
    def _terms_by_name(self) -> dict[str, Term]:
        return {term.name: term for term in self.spec.terms}


def stack_predictors(labels: Sequence[Any], specs: Sequence[Spec]) -> list[LinearPredictor]:
    """Return a predictor for each label and specification, with consecutive coefficients."""
    starts = itertools.accumulate((len(spec.names) for spec in specs[:-1]), initial=0)
    return [LinearPredictor(*fields) for fields in zip(specs, labels, starts, strict=True)]
