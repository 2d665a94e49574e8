"""Contrast coding of terms. patsy determines the order of the terms and the rank of each factor's coding."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from ..data.text import normalize_text
from ..errors import LinferError, format_list
from ..linalg.blocks import Block, CategoricalInput
from ..runtime import check_memory
from .functions import OmittedLevels

Codes = tuple[str, ...]


class Subterm(NamedTuple):
    """A subset of a term's ``factors``. ``full`` marks those coded at full rank, with a column for every level."""

    factors: Codes
    full: tuple[bool, ...]


class _StubFactor:
    """A one-row patsy factor that conveys only whether it is categorical."""

    origin = None

    def __init__(self, code: str, is_categorical: bool) -> None:
        self.code, self.is_categorical = code, is_categorical

    def name(self) -> str:
        return self.code

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return patsy.builtins.C([0], levels=[0, 1]) if self.is_categorical else np.zeros(1)


@lru_cache(maxsize=256)
def choose_subterm_codings(terms: tuple[Codes, ...], categorical: frozenset[str]) -> list[tuple[Codes, list[Subterm]]]:
    """Return the terms in column order, each with its subterms."""
    import patsy.builtins

    stubs = {code: _StubFactor(code, code in categorical) for term in terms for code in term}
    patsy_terms = [patsy.Term([stubs[code] for code in term]) for term in terms]
    (design_info,) = patsy.design_matrix_builders([patsy_terms], lambda: iter([{}]), patsy.EvalEnvironment([]))
    ordered_terms = []
    for term, subterms in design_info.term_codings.items():
        codings = []
        for subterm in subterms:
            widths = [subterm.contrast_matrices[f].matrix.shape[1] if f.is_categorical else 1 for f in subterm.factors]
            codings.append(Subterm(tuple(f.code for f in subterm.factors), tuple(width == 2 for width in widths)))
        ordered_terms.append((tuple(factor.code for factor in term.factors), codings))
    return ordered_terms


def format_column_label(level: Any) -> str:
    """Format ``level`` for use in a column name."""
    return level if isinstance(level, str) else repr(level) if isinstance(level, float) else str(level)


def build_contrast_coding(
    name: str, levels: list[Any], contrast: Any, is_full_rank: bool
) -> tuple[Block, list[str], Any]:
    """Return a factor's block, its column name suffixes, and its reference level or None."""
    block_input = CategoricalInput(name, len(levels))
    contrast = contrast() if isinstance(contrast, type) else contrast
    if isinstance(contrast, OmittedLevels):
        convert = (
            (lambda value: value and pd.Timestamp(value)) if isinstance(levels[0], pd.Timestamp) else normalize_text
        )
        omitted = [_resolve_reference_index(name, levels, convert(reference)) for reference in contrast.references]
        kept = np.delete(np.arange(len(levels)), omitted)
        references = ", ".join(format_column_label(levels[index]) for index in omitted)
        return Block((block_input,), kept), [f"[{format_column_label(levels[index])}]" for index in kept], references
    if contrast is None or type(contrast) is patsy.Treatment:
        if is_full_rank:
            return Block((block_input,)), [f"[{format_column_label(level)}]" for level in levels], None
        reference_index = _resolve_reference_index(name, levels, None if contrast is None else contrast.reference)
        suffixes = [
            f"[T.{format_column_label(level)}]" for level in levels[:reference_index] + levels[reference_index + 1 :]
        ]
        column_indices = np.arange(len(levels) - 1)
        return (
            Block((block_input,), column_indices + (column_indices >= reference_index)),
            suffixes,
            levels[reference_index],
        )
    check_memory(4 * len(levels) ** 2, f"The contrasts of {name!r}", "Use the default treatment coding.")
    try:
        if type(contrast) is patsy.Sum and contrast.omit is not None and contrast.omit not in levels:
            raise ValueError(f"the omitted level {contrast.omit!r} does not occur in the rows used")
        if hasattr(contrast, "code_with_intercept"):
            contrast = (contrast.code_with_intercept if is_full_rank else contrast.code_without_intercept)(levels)
        if not isinstance(contrast, patsy.ContrastMatrix):
            matrix = np.asarray(contrast, float)
            contrast = patsy.ContrastMatrix(matrix, [f"[custom{j}]" for j in range(matrix.shape[1])])
        if len(contrast.matrix) != len(levels):
            raise ValueError(f"they have {len(contrast.matrix)} rows for {len(levels)} levels")
    except (patsy.PatsyError, ValueError, TypeError, IndexError) as error:
        raise LinferError(f"The contrasts of {name!r} cannot be built: {getattr(error, 'message', error)}.") from None
    return Block((block_input,), np.array(contrast.matrix, float)), list(contrast.column_suffixes), None


def resolve_reference(contrast: Any, declared_levels: list[Any]) -> Any:
    """Replace a positional ``Treatment(i)`` or ``Sum(i)`` by its level. As in patsy, unused levels count too."""
    attribute = {patsy.Treatment: "reference", patsy.Sum: "omit"}.get(type(contrast))
    if attribute is None:
        return contrast
    level = normalize_text(getattr(contrast, attribute))
    is_position = isinstance(level, int | np.integer) and level not in declared_levels
    if is_position and -len(declared_levels) <= level < len(declared_levels):
        level = declared_levels[level]
    return type(contrast)(level)


def find_reference_index(levels: list[Any], contrast: Any) -> int:
    """Return the index of the reference level of a treatment ``contrast``, or 0 by default."""
    reference = getattr(contrast, "reference", None)
    return levels.index(reference) if reference in levels else 0


def _resolve_reference_index(name: str, levels: list[Any], reference: Any) -> int:
    """Return the index of ``reference`` in ``levels``, or 0 for None. Raises `LinferError` if it is absent."""
    if reference is None:
        return 0
    if reference in levels:
        return levels.index(reference)
    raise LinferError(
        f"The reference {reference!r} of {name!r} is not among its levels in the rows used: {format_list(levels)}."
    )
