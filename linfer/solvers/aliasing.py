"""The choice of which linearly dependent columns to drop.

By default the later column is dropped, as in R. Two rules take precedence, so that the remaining coefficients mean
what the formula asked for:

1. A term that a larger factor determines is dropped entirely, such as a treatment arm alongside unit fixed effects.
2. A term that loses only some columns loses those of its reference level.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime import Array

PIVOT_TOLERANCE = 1e-6  # relative to a null vector's largest entry; smaller entries are rounding error


class TermColumns(NamedTuple):
    """The columns and factors of one term, as needed to choose among aliased columns."""

    columns: slice
    factors: frozenset[str]
    is_categorical: bool  # whether any factor has levels
    reference_columns: Sequence[int]  # indices within the term


def rank_columns_for_dropping(null_space: Array, candidates: Array, terms: Sequence[TermColumns]) -> Array:
    """Return a permutation of the column indices in which later entries are dropped first.

    Parameters
    ----------
    null_space : (p, r) array
        A basis of the design's null space, for columns scaled to a common magnitude.
    candidates : (p,) bool array
        The columns that may be dropped; not the empty or penalised ones.
    terms
        The model's terms, in the order of their columns.
    """
    indices = np.arange(len(null_space))
    null_space = null_space / np.abs(null_space).max(axis=0)
    is_involved = np.abs(null_space).max(axis=1) > PIVOT_TOLERANCE
    involved_terms = [term for term in terms if term.factors and is_involved[term.columns].any()]
    order, is_dropped = indices.copy(), np.zeros(len(indices), bool)
    for term in involved_terms:
        is_reference = np.isin(indices[term.columns] - term.columns.start, term.reference_columns)
        order[term.columns] = indices[term.columns][np.argsort(is_reference, kind="stable")]
    max_factor_columns = max((_count_columns(term) for term in involved_terms if term.is_categorical), default=0)
    smaller_terms = [term for term in involved_terms if _count_columns(term) < max_factor_columns]
    for term in sorted(smaller_terms, key=lambda term: (_count_columns(term), -term.columns.start)):
        term_indices = indices[term.columns][candidates[term.columns]]
        if is_involved[term_indices].all() and _is_determined(
            null_space, term, term_indices, involved_terms, is_dropped
        ):
            is_dropped[term_indices] = True
    return order[np.argsort(is_dropped[order], kind="stable")]


def _count_columns(term: TermColumns) -> int:
    return term.columns.stop - term.columns.start


def _is_determined(
    null_space: Array, term: TermColumns, term_indices: Array, terms: list[TermColumns], is_dropped: Array
) -> bool:
    """Return whether columns ``term_indices`` are spanned by other terms, and only if a larger factor is included.

    Interactions that contain ``term`` and columns in ``is_dropped`` are excluded from the spanning set.
    """
    is_excluded, is_in_larger_factor = is_dropped.copy(), np.zeros(len(null_space), bool)
    for other in terms:
        is_excluded[other.columns] |= other.factors > term.factors
        is_in_larger_factor[other.columns] = other.is_categorical and _count_columns(other) > _count_columns(term)

    def compute_rank_without(excluded: Array) -> int:
        """Return the rank on ``term_indices`` of the null vectors that are zero on the ``excluded`` columns."""
        constraints = null_space[excluded]
        stacked = np.vstack([constraints, null_space[term_indices]])
        return _compute_rank(stacked) - _compute_rank(constraints)

    if compute_rank_without(is_excluded) < len(term_indices):
        return False
    return compute_rank_without(is_excluded | is_in_larger_factor) < len(term_indices)


def _compute_rank(matrix: Array) -> int:
    matrix = matrix[np.abs(matrix).max(axis=1, initial=0) > PIVOT_TOLERANCE]
    return int(np.linalg.matrix_rank(matrix, PIVOT_TOLERANCE)) if matrix.size else 0
