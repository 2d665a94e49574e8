"""Construction of groupings from a formula's random terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column
from ..data.frames import Frame
from ..data.text import check_level_spelling
from ..errors import LinferError
from ..linalg.blocks import CODE_DTYPE, Block
from ..linalg.design import Design
from ..runtime import Array
from .design_builder import build_design
from .expressions import Expression
from .factors import Factor, build_factor
from .groupings import Grouping
from .smooth_calls import SmoothCall
from .syntax import RandomTerm, get_called_name

MAX_CORRELATED_EFFECTS = 20  # 210 variances and covariances
MAX_EFFECTS = 50  # of one grouping; the work for each level grows with the fourth power
MAX_CELL_CODE = 2**62  # of a combination of levels

FittedFactor = tuple[Factor, Array, Any]  # the result of `build_factor`


def convert_random_smooth(call: SmoothCall, frame: Frame) -> RandomTerm:
    """Return the random term that ``s(..., bs="re")`` means.

    Its categorical arguments are the groups, or the first argument if none is categorical. The other arguments and any
    ``by=`` multiply the effects.
    """

    def is_categorical(argument: Expression) -> bool:
        if not argument.is_column:
            return get_called_name(argument.code) in ("C", "factor")
        return frame.read_columns(list(argument.columns))[argument.columns[0]].levels is not None

    groups = [argument.code for argument in call.arguments if is_categorical(argument)] or [call.arguments[0].code]
    multipliers = tuple(expression.code for expression in call.expressions if expression.code not in groups)
    return RandomTerm(call.name, (multipliers,), tuple(groups), is_correlated=False, is_smooth=True)


def build_group_factor(
    expression: Expression, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None
) -> FittedFactor:
    """Fit a factor whose values are group labels."""
    factor, codes, contrast = build_factor(expression, columns, row_count, freq_weights, as_categorical=True)
    if expression.is_column:
        column = columns[expression.columns[0]]
        check_level_spelling(replace(column, levels=factor.levels))
        if column.kind == "number" and not column.is_integer and (np.array(factor.levels, float) % 1).any():
            raise LinferError(
                f"A random effect such as (1 | {factor.name}) or s({factor.name}, bs='re') needs a factor, as does an "
                f"absorbed one, but {factor.name!r} has fractional values. The groups come after the bar. If these "
                f"are labels, write C({factor.name})."
            )
    return factor, codes, contrast


def build_groupings(
    terms: Sequence[RandomTerm],
    effect_factors: dict[str, FittedFactor],
    group_factors: dict[str, FittedFactor],
    prefix: str = "",
    predictor: int = 0,
) -> tuple[list[Grouping], dict[str, Any]]:
    """Return the groupings in formula order, and their input arrays on the training rows.

    ``prefix`` begins their names, and ``predictor`` is the index of their linear predictor.
    """
    terms_by_groups: dict[frozenset[str], list[RandomTerm]] = {}
    for term in terms:
        terms_by_groups.setdefault(frozenset(term.groups), []).append(term)
    groupings, inputs = [], {factor.name: values for factor, values, _ in effect_factors.values()}
    for merged_terms in terms_by_groups.values():
        fitted_groups = [group_factors[code] for code in merged_terms[0].groups]
        grouping = _merge_terms(merged_terms, [factor for factor, _, _ in fitted_groups], effect_factors)
        codes, grouping.name, grouping.predictor = fitted_groups[0][1], prefix + grouping.name, predictor
        if len(fitted_groups) > 1:
            if prod(grouping.level_counts) > MAX_CELL_CODE:
                raise LinferError(f"{grouping.name!r} has too many combinations of levels. Combine them in one column.")
            cell_codes = np.ravel_multi_index([values for _, values, _ in fitted_groups], grouping.level_counts)
            codes, grouping.cells = pd.factorize(cell_codes, sort=True)
        if prod(grouping.level_counts) < 2:
            raise LinferError(
                f"{merged_terms[0].name} needs several groups, but {grouping.name!r} has one level in the rows used. "
                "Remove the term."
            )
        groupings.append(grouping)
        inputs[grouping.key] = codes.astype(CODE_DTYPE, copy=False)
    return groupings, inputs


def _merge_terms(terms: list[RandomTerm], factors: list[Factor], effect_factors: dict[str, FittedFactor]) -> Grouping:
    """Return the grouping that has the effects of all ``terms``, without its ``cells``."""
    name, effect_names = ":".join(factor.name for factor in factors), list[str]()
    design_blocks, covariance_blocks = list[Block](), list[tuple[str, int, int]]()
    for term in terms:
        names, _, design = build_design(term.effects, effect_factors, {}, 0)
        if repeated := [effect for effect in names if effect in effect_names]:
            raise LinferError(
                f"{term.name} repeats the effect {repeated[0]!r} of {name!r}, which an earlier term has. Write each "
                "effect once; (0 + x | g) is a slope without an intercept."
            )
        start, stop = len(effect_names), len(effect_names) + len(names)
        if stop > MAX_EFFECTS or (term.is_correlated and len(names) > MAX_CORRELATED_EFFECTS):
            raise LinferError(
                f"{term.name} gives each level {stop:,} effects. The limit is {MAX_EFFECTS}, of which "
                f"{MAX_CORRELATED_EFFECTS} may be correlated. For a factor f with many levels write (1 | g:f)."
            )
        boundaries = (start, stop) if term.is_correlated else range(start, stop + 1)
        covariance_blocks += [(term.name, *ends) for ends in pairwise(boundaries)]
        effect_names += names
        design_blocks += design.blocks
    codes = dict.fromkeys(code for term in terms for effect in term.effects for code in effect)
    return Grouping(
        name,
        factors,
        None,
        [effect_factors[code][0] for code in codes],
        Design(tuple(design_blocks), materialize=True),
        effect_names,
        covariance_blocks,
        [term.name for term in terms if term.is_smooth],
    )
