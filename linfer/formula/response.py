"""The left side of a formula: numbers, class labels, successes and failures, or multiple responses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..data.columns import Column
from ..data.rows import TRIALS, Y
from ..data.text import check_level_spelling
from ..errors import LinferError, format_list
from ..runtime import Array
from .expressions import Expression
from .factors import Factor, build_factor


class ResponseOptions(NamedTuple):
    """The response forms that a model accepts, besides one numeric or boolean column."""

    max_levels: int = 0  # maximum number of levels
    allow_pairs: bool = False  # cbind(successes, failures)
    allow_multiple: bool = False
    is_joint: bool = False  # whether several columns are one response


@dataclass(eq=False)
class Response:
    """The specification of the response. Labels are coded by level index, so the second of two is the event."""

    factors: list[Factor]
    is_paired: bool = False
    is_joint: bool = False

    @property
    def names(self) -> list[str]:
        """The name of each response."""
        names = [factor.name for factor in self.factors]
        if self.is_joint:
            return [" + ".join(names)]
        return [f"cbind({', '.join(names)})"] if self.is_paired else names

    @property
    def levels(self) -> list[Any] | None:
        return self.factors[0].levels

    def evaluate(self, columns: Mapping[str, Column], row_count: int) -> dict[str, Array]:
        """Return the response arrays for a solver."""
        return self.combine_columns([factor.evaluate(columns, row_count) for factor in self.factors])

    def combine_columns(self, values: list[Array]) -> dict[str, Array]:
        """Return the response arrays from the factors' ``values``. A pair becomes proportions and trial counts."""
        if not self.is_paired:
            return {Y: np.asarray(values[0] if len(values) == 1 else values, float)}
        for factor, counts in zip(self.factors, values, strict=True):
            if counts.min(initial=0) < 0:
                raise LinferError(
                    f"{factor.name!r} in {self.names[0]} has negative counts, such as {counts.min():g}. "
                    "Write cbind(successes, failures)."
                )
        trials = np.add(*values, dtype=float)
        return {Y: values[0] / np.where(trials > 0, trials, 1), TRIALS: trials}


def build_response(
    expressions: list[Expression],
    is_paired: bool,
    response_options: ResponseOptions,
    columns: Mapping[str, Column],
    row_count: int,
) -> tuple[Response, dict[str, Array]]:
    """Fit the response. Return it and its arrays on the training rows."""
    names = ", ".join(expression.name for expression in expressions)
    if is_paired and response_options.allow_pairs and len(expressions) != 2:
        raise LinferError(f"cbind({names}) must have two arguments: cbind(successes, failures).")
    is_paired = is_paired and response_options.allow_pairs
    if len(expressions) > 1 and not is_paired and not response_options.allow_multiple:
        pair_hint = f" For successes and failures write cbind({names})." if response_options.allow_pairs else ""
        raise LinferError(
            f"This model takes one response, but the left side has {names}. For their sum write "
            f"I({names.replace(', ', ' + ')}); for several responses use ols.{pair_hint}"
        )
    factors, values = [], []
    for expression in expressions:
        factor, value, _ = build_factor(
            expression, columns, row_count, None, as_categorical=response_options.max_levels > 2
        )
        if response_options.max_levels > 2 and expression.is_column:
            check_level_spelling(columns[expression.columns[0]].to_categorical())
        if factor.width:
            raise LinferError(f"The response {factor.name!r} has {factor.width} columns. Join responses with +.")
        levels = factor.levels
        if levels is not None and levels != [False, True] and response_options.max_levels <= 2:
            has_numeric_levels = all(isinstance(level, int | float) for level in levels)
            if has_numeric_levels and not (
                response_options.allow_pairs and len(levels) == 2 and not is_paired and set(levels) != {0, 1}
            ):
                factor, value = Factor(factor.expression), np.array(levels, float)[value]
            elif len(levels) != 2 or response_options.max_levels < 2 or is_paired:
                raise LinferError(_describe_invalid_labels(factor.name, levels, response_options))
        factors.append(factor)
        values.append(value)
    response = Response(factors, is_paired, response_options.is_joint)
    return response, response.combine_columns(values)


def _describe_invalid_labels(name: str, levels: list[Any], response_options: ResponseOptions) -> str:
    """Return the error message for response ``levels`` that the model does not accept."""
    if len(levels) == 1:
        return f"The response {name!r} is {levels[0]!r} in every row used, so there is nothing to model."
    requirement = "numbers or two labels" if response_options.max_levels else "numbers"
    return (
        f"The response {name!r} has the labels {format_list(levels)}, but this model needs {requirement}. "
        f"Use mnlogit for several classes, or logit with I({name} == {levels[-1]!r}) for one against the rest."
    )
