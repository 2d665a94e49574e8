"""Construction of a design, with its column names and terms, from fitted factors."""

from __future__ import annotations

import itertools
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError
from ..linalg.blocks import Block, Numbers
from ..linalg.design import Design
from ..runtime import Array
from ..smooths.smooth import Smooth
from .coding import Subterm, build_contrast_coding, choose_subterm_codings, find_reference_index, format_column_label
from .factors import Factor
from .functions import OmittedLevels
from .limits import check_size, check_terms
from .smooth_terms import SmoothTerm
from .spec import Term


def build_design(
    formula_terms: tuple[tuple[str, ...], ...],
    fitted_factors: dict[str, tuple[Factor, Array, Any]],
    smooths: dict[str, tuple[SmoothTerm, Smooth, Any]],
    row_count: int,
    absorbs_intercept: bool = False,
) -> tuple[list[str], list[Term], Design]:
    """Return the column names, terms and design, in patsy's column order.

    Parameters
    ----------
    formula_terms : tuple of tuple of str
        The factor source of each term, in formula order. The intercept is ``()``.
    fitted_factors, smooths : dict
        The results of `build_factor` and `build_smooth_term`, by source.
    row_count : int
        Number of rows, for the memory check.
    absorbs_intercept : bool
        Whether absorbed effects supply the intercept, which then has no column but still determines the coding.
    """
    categorical = frozenset(code for code, (factor, _, _) in fitted_factors.items() if factor.levels is not None)
    check_terms(formula_terms, categorical)
    indicators = frozenset(code for code in categorical if isinstance(fitted_factors[code][2], OmittedLevels))
    coded_terms = ((), *filter(None, formula_terms)) if absorbs_intercept else formula_terms
    ordered_terms = [
        (codes, subterms if indicators.isdisjoint(codes) else [Subterm(codes, (False,) * len(codes))])
        for codes, subterms in choose_subterm_codings(coded_terms, categorical - indicators)
        if codes or not absorbs_intercept
    ]
    term_order = {frozenset(codes): i for i, codes in enumerate(formula_terms)}
    term_sizes = {}
    for codes, subterms in ordered_terms:
        if codes and codes[0] in smooths:
            term, smooth, _ = smooths[codes[0]]
            term_sizes[term.name] = (smooth.block.size, smooth.block.is_selection)
        else:
            width = sum(
                prod(
                    _count_factor_columns(fitted_factors[c][0], is_full_rank)
                    for c, is_full_rank in zip(*s, strict=True)
                )
                for s in subterms
            )
            has_indicator_coding = len(subterms) == 1 and all(
                fitted_factors[c][0].width <= 1 and fitted_factors[c][2] is None for c in codes
            )
            term_name = ":".join(fitted_factors[c][0].name for c in codes)
            term_sizes[term_name] = (width, has_indicator_coding and bool(categorical.intersection(codes)))
    check_size(term_sizes, row_count)

    names: list[str] = []
    terms, blocks = [], []
    for codes, subterms in ordered_terms:
        start, references, subterm_codings, reference_columns = len(names), dict[str, str](), [], list[int]()
        if codes and codes[0] in smooths:
            term, smooth, _ = smooths[codes[0]]
            factors: tuple[str, ...] = (term.name,)
            blocks.append(smooth.block)
            names += [f"{term.name}[{j}]" for j in range(smooth.block.size)]
        else:
            factors = tuple(fitted_factors[code][0].name for code in codes)
            for subterm in subterms:
                block, column_names = _build_subterm_block(subterm, fitted_factors, references)
                blocks.append(block)
                subterm_offset = len(names) - start
                reference_columns += (subterm_offset + _find_reference_columns(subterm, fitted_factors, block)).tolist()
                names += column_names
                subterm_codings.append((tuple(fitted_factors[code][0].name for code in subterm.factors), subterm.full))
        terms.append(
            Term(
                ":".join(factors) or "Intercept",
                factors,
                start,
                len(names),
                term_order[frozenset(codes)],
                references,
                subterm_codings,
                reference_columns,
            )
        )
    if len(set(names)) < len(names):
        duplicate_name = next(name for name, count in pd.Series(names).value_counts().items() if count > 1)
        raise LinferError(f"Two columns of the model would be named {duplicate_name!r}. Rename a column or a level.")
    return (
        names,
        terms,
        Design(
            tuple(block for block in blocks if block.size), 0 if () in formula_terms and not absorbs_intercept else None
        ),
    )


def _count_factor_columns(factor: Factor, is_full_rank: bool) -> int:
    """Return the number of design columns of ``factor``."""
    return max(factor.width, 1) if factor.levels is None else len(factor.levels) - (not is_full_rank)


def _find_reference_columns(
    subterm: Subterm, fitted_factors: dict[str, tuple[Factor, Array, Any]], block: Block
) -> Array:
    """Return the indices of a subterm's columns for the reference level of a factor coded at full rank."""
    indices, is_reference, stride = np.arange(block.size), np.zeros(block.size, bool), 1
    for code, is_full_rank in zip(*subterm, strict=True):
        factor, _, contrast = fitted_factors[code]
        width = _count_factor_columns(factor, is_full_rank)
        if is_full_rank and factor.levels is not None:
            is_reference |= indices // stride % width == find_reference_index(factor.levels, contrast)
        stride *= width
    return indices[is_reference]


def _build_subterm_block(
    subterm: Subterm, fitted_factors: dict[str, tuple[Factor, Array, Any]], references: dict[str, str]
) -> tuple[Block, list[str]]:
    """Return a subterm's block and column names, and record its reference levels in ``references``."""
    blocks, names = [], []
    for code, is_full_rank in zip(*subterm, strict=True):
        factor, _, contrast = fitted_factors[code]
        name = factor.name
        if factor.levels is None:
            blocks.append(Block((Numbers(name, max(factor.width, 1)),)))
            names.append([f"{name}[{j}]" for j in range(factor.width)] if factor.width > 1 else [name])
            continue
        if len(factor.levels) == 1 and not is_full_rank:
            raise LinferError(
                f"{name!r} is {factor.levels[0]!r} in every row used, so it has no effect to estimate. "
                "Remove it from the formula."
            )
        block, suffixes, reference = build_contrast_coding(name, factor.levels, contrast, is_full_rank)
        blocks.append(block)
        names.append([name + suffix for suffix in suffixes])
        if reference is not None:
            references[name] = format_column_label(reference)
    column_names = [":".join(parts[::-1]) or "Intercept" for parts in itertools.product(*names[::-1])]
    return Block.product(blocks), column_names
