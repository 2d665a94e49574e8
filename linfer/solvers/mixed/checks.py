"""Checks that the data can identify a model's variance components. Each error names the term."""

from __future__ import annotations

import numpy as np

from ...errors import LinferError
from ...linalg.factorization import CholeskyFactorization
from ...linalg.grouped.effects import GroupEffects
from ...objective.losses import Likelihood
from ...runtime import Array
from .design import RandomChunk, RandomDesign
from .likelihood import MixedLikelihood, sum_level_moments

RANK_TOLERANCE = 1e-11  # a smaller relative sum of squares or eigenvalue is rounding error
MIN_LOADING = 0.1  # of a parameter in a null vector of the information, for its term to be named


def check_identified(likelihood: MixedLikelihood, loss: Likelihood) -> None:
    """Raise `LinferError` if some variance component has no unique finite estimate."""
    design, products = likelihood.design, likelihood.initial_products
    fixed_mask = ~likelihood.is_penalised
    fixed_root = CholeskyFactorization(products.fixed[np.ix_(fixed_mask, fixed_mask)]).inverse_root
    for index, (grouping, cross) in enumerate(zip(design.groupings, design.pattern.split(products.cross), strict=True)):
        _check_slopes_vary(grouping, products.random[index], design.transforms[index])
        _check_distinct_parameters(likelihood, index, loss.is_quadratic)
        if grouping.level_count <= len(fixed_root):
            explained = (np.tensordot(fixed_root.T, cross[fixed_mask], 1) ** 2).sum(axis=(0, 2))
            _check_not_fixed(grouping, explained / products.random[index].diagonal().sum(axis=0))
    for pair in design.pattern.pairs[len(design.groupings) :]:
        left, right = design.groupings[pair.left], design.groupings[pair.right]
        is_same_partition = len(pair.left_levels) == left.level_count == right.level_count
        if is_same_partition and left.predictor == right.predictor and set(left.effect_names) & set(right.effect_names):
            raise LinferError(
                f"{left.blocks[0][0]} and {right.blocks[0][0]} are the same term: {left.name!r} and {right.name!r} "
                "divide the rows into the same groups. Remove one."
            )
    if len(loss.attainable_bounds) == 2:
        _check_groups_overlap(design)


def _get_term(grouping: GroupEffects, effect: int | np.integer) -> str:
    return next(term for term, block in grouping.blocks if block.start <= effect < block.stop)


def _check_slopes_vary(grouping: GroupEffects, products: Array, transform: Array) -> None:
    """Raise if, beside an intercept, a slope's variable is constant within each level. ``products`` is whitened."""
    if len(transform) == 1 or "Intercept" not in grouping.effect_names:
        return
    intercept = grouping.effect_names.index("Intercept")
    sums, totals = products[intercept], products.sum(axis=2)
    within_products = totals - np.dot(sums / (sums[intercept] + np.finfo(float).tiny), sums.T)
    loadings = np.linalg.inv(transform)
    loadings[intercept] = 0
    within_squares = np.einsum("aj,ab,bj->j", loadings, within_products, loadings)
    for effect in np.flatnonzero(within_squares < RANK_TOLERANCE * totals.diagonal() @ loadings**2):
        raise LinferError(
            f"In {_get_term(grouping, effect)}, {grouping.effect_names[effect]!r} is constant within each level of "
            f"{grouping.name!r}, so it has no slope there. Keep it as a fixed effect only."
        )


def _check_distinct_parameters(likelihood: MixedLikelihood, index: int, has_residual: bool) -> None:
    """Raise if the covariance of the response is linearly dependent in one grouping's parameters and the residual's."""
    grouping, basis = likelihood.design.groupings[index], likelihood.layout.bases[index]
    blocks = likelihood.initial_products.random[index] / likelihood.level_information[index]
    traces, information = sum_level_moments(blocks, basis)
    scales = np.sqrt(information.diagonal()) + np.finfo(float).tiny
    eigenvalues, eigenvectors = np.linalg.eigh(information / scales / scales[:, None])
    if eigenvalues[0] < RANK_TOLERANCE:
        effects = np.flatnonzero(basis[np.abs(eigenvectors[:, 0]) > MIN_LOADING].any(axis=(0, 1)))
        terms = " and ".join(dict.fromkeys(_get_term(grouping, effect) for effect in effects))
        raise LinferError(
            f"The variances and covariances of {terms} are not identified: some effects repeat others, or never occur "
            f"in the same level of {grouping.name!r}. Remove an effect, or write || for uncorrelated effects."
        )
    row_count, explained = likelihood.design.rows.nobs, ((traces / scales) @ eigenvectors) ** 2 @ (1 / eigenvalues)
    if has_residual and explained > row_count * (1 - RANK_TOLERANCE / eigenvalues[0]):
        cause = "one row" if grouping.level_count >= row_count else "no more rows than effects"
        raise LinferError(
            f"The variance of {grouping.blocks[0][0]} cannot be told from the residual variance, because each level "
            f"of {grouping.name!r} has {cause}. Remove the term or its slopes."
        )


def _check_not_fixed(grouping: GroupEffects, explained_fractions: Array) -> None:
    """Raise if the fixed effects span an effect's columns, as ``explained_fractions`` (q,) of 1 show."""
    for effect in np.flatnonzero(explained_fractions > 1 - RANK_TOLERANCE):
        raise LinferError(
            f"The fixed effects already fit {grouping.effect_names[effect]!r} for each level of {grouping.name!r}, so "
            f"{_get_term(grouping, effect)} has no variance to estimate. Make {grouping.name!r} either fixed or random."
        )


def _check_groups_overlap(design: RandomDesign) -> None:
    """Raise if a grouping's intercepts alone separate a binary response, so that their variance diverges."""

    def count_outcomes(random_chunk: RandomChunk) -> list[Array]:
        y = random_chunk.chunk.y
        pairs = zip(random_chunk.levels, level_counts, strict=True)
        return [np.array([np.bincount(rows.codes, values, count) for values in (y, 1 - y)]) for rows, count in pairs]

    level_counts = [grouping.level_count for grouping in design.groupings]
    for grouping, counts in zip(design.groupings, design.map_reduce(count_outcomes), strict=True):
        if "Intercept" in grouping.effect_names and not counts.all(axis=0).any():
            raise LinferError(
                f"Separation: no level of {grouping.name!r} has both outcomes, so the variance of "
                f"{_get_term(grouping, grouping.effect_names.index('Intercept'))} has no finite estimate. Remove the "
                "term, and keep one row for each level."
            )
