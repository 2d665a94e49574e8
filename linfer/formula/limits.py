"""Up-front checks that reject a model whose matrices cannot fit in memory."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import LinferError, check_number
from ..runtime import check_memory

DESIGN_COPY_COUNT = 8  # p-by-p matrices that a fit allocates at its peak
MAX_TERMS = 20_000  # from interactions; the matrices of this many columns take 25 GB
MAX_CROSSED_FACTORS = 10  # categorical factors in one interaction; choosing their coding takes exponential time
MAX_DEGREE = 100  # of poly() and bs()
MAX_SPLINE_COLUMNS = 2000  # of bs(), cr() and cc(), whose columns are dense
SMALL_MODEL_COLUMNS = 100  # a model with fewer columns needs no memory check
IDENTIFIER_ROWS_PER_LEVEL = 1.5  # a term with fewer rows per level is treated as an identifier
MIN_ABSORBED_LEVELS = 1000  # a second factor this large, or with this many products with the first, is absorbed
MIN_ABSORBED_PRODUCTS = 2e7


@dataclass(eq=False)
class LargeFactorsError(Exception):
    """The factors with the source ``codes`` should be absorbed, since their dummies would be too slow."""

    codes: list[str]


def check_factor_sizes(level_counts: dict[str, int], has_absorbed_terms: bool) -> None:
    """Raise `LargeFactorsError` if several of the main effects with these ``level_counts`` are large.

    One large factor has a diagonal block in ``X'WX``, unless other effects are absorbed.
    """
    largest, second, *_ = *sorted(level_counts.values(), reverse=True), 0, 0
    if has_absorbed_terms or second >= MIN_ABSORBED_LEVELS or largest * second >= MIN_ABSORBED_PRODUCTS:
        threshold = MIN_ABSORBED_LEVELS if has_absorbed_terms else min(second, MIN_ABSORBED_LEVELS)
        if codes := [code for code, count in level_counts.items() if count >= threshold]:
            raise LargeFactorsError(codes)


def check_terms(terms: tuple[tuple[str, ...], ...], categorical: frozenset[str]) -> None:
    """Raise `LinferError` if ``terms`` (tuples of factor source) are too many or of too high an order to code."""
    if (order := max((len(categorical.intersection(term)) for term in terms), default=0)) > MAX_CROSSED_FACTORS:
        raise LinferError(
            f"An interaction crosses {order} categorical variables, and the limit is {MAX_CROSSED_FACTORS}. "
            "Cross fewer, or combine them into one column."
        )
    check_memory(
        DESIGN_COPY_COUNT * len(terms) ** 2,
        f"The formula has {len(terms):,} terms, so the model",
        "Use fewer variables or interactions, or pass a matrix with a penalty such as Lasso().",
    )


def check_degree(degree: int, minimum: int) -> None:
    """Raise `LinferError` unless ``degree`` is an integer from ``minimum`` to `MAX_DEGREE`."""
    check_number("The degree", degree, minimum - 1, integer=True)
    if degree > MAX_DEGREE:
        raise LinferError(f"the degree is {int(degree):,}, and the limit is {MAX_DEGREE}. For a flexible curve use s()")


def check_size(term_sizes: dict[str, tuple[int, bool]], row_count: int) -> None:
    """Raise `LinferError` if the model's cross-product matrices exceed the memory limit.

    ``term_sizes`` maps each term to its number of columns and whether its cross-product matrix is diagonal. The largest
    diagonal term needs memory only in proportion to its levels. That exemption is meant for fixed effects, so it does
    not apply to an identifier, which has a level for nearly every row.
    """
    column_count = sum(width for width, _ in term_sizes.values())
    if column_count < SMALL_MODEL_COLUMNS:
        return
    diagonal_term = max(
        (name for name, (_, is_diagonal) in term_sizes.items() if is_diagonal), key=term_sizes.__getitem__, default=""
    )
    dense_widths = {
        name: width
        for name, (width, _) in term_sizes.items()
        if name != diagonal_term or IDENTIFIER_ROWS_PER_LEVEL * width > row_count
    }
    widest_term = max(dense_widths, key=dense_widths.__getitem__, default=diagonal_term)
    if diagonal_term not in dense_widths and sum(dense_widths.values()) < SMALL_MODEL_COLUMNS:
        widest_term = diagonal_term
    check_memory(
        DESIGN_COPY_COUNT * column_count * sum(dense_widths.values()),
        f"The term {widest_term!r} has {term_sizes[widest_term][0]:,} columns for {row_count:,} rows, so the model",
        "If it is an identifier, remove it from the formula; if not, absorb it (y ~ x | g) or merge its rare levels.",
    )
