"""The random effects design ``Z`` on a dataset, and its cross-products with itself and the fixed design ``X``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...data.rows import Chunk, Dataset
from ...errors import LinferError
from ...linalg.blocks import CODE_DTYPE
from ...linalg.grouped.effects import GroupEffects, LevelRows
from ...linalg.grouped.factorization import select_factorization
from ...linalg.grouped.pattern import BlockPattern, Blocks, LevelPairs, sort_distinct
from ...linalg.stacked import StackedDesign, get_pair_index, sum_pair_products
from ...runtime import Array, check_memory

WHITENING_SAMPLE_SIZE = 1024  # rows from which the effect columns are decorrelated, which need not be exact
MIN_SAMPLE_RESIDUAL = 1e-3  # relative to a column's norm; a smaller one is checked on all the rows
COLLINEARITY_TOLERANCE = 1e-12  # relative to a column's norm; a smaller residual is rounding error
MIN_ROWS_PER_SUM = 3  # in a chunk, so that the rows cost more than merging the chunk's sums by level
PAIR_KEY = "~pair {}"  # column: the index of each row's pair of levels


class CrossProducts(NamedTuple):
    """``Z'WZ`` as blocks, ``X'WZ`` (p, m) and ``X'WX`` (p, p)."""

    random: Blocks
    cross: Array
    fixed: Array


class RandomDesign:
    """The groupings of a model, largest first, with ``rows`` that have a column for each pair of groupings.

    Attributes
    ----------
    transforms
        For each grouping, the (q, q) matrix that makes the columns of each covariance block orthonormal. The solver's
        effects are multiplied by it to give the model's, so results do not depend on units or origins.
    factorize
        Maps the blocks of a matrix on ``pattern`` to their factorisation.
    """

    def __init__(self, rows: Dataset, groupings: Sequence[GroupEffects]) -> None:
        self.groupings = sorted(groupings, key=lambda grouping: -grouping.level_count * grouping.design.size)
        self.transforms = [_compute_whitening_transform(rows, grouping) for grouping in self.groupings]
        cross_pairs: list[LevelPairs] = []
        for left, right in itertools.combinations(range(len(self.groupings)), 2):
            column, *levels = _find_level_pairs(rows, self.groupings[left], self.groupings[right])
            rows = rows.with_columns({PAIR_KEY.format(len(cross_pairs)): column})
            cross_pairs.append(LevelPairs(left, right, *levels))
        shapes = [(grouping.design.size, grouping.level_count) for grouping in self.groupings]
        self.pattern = BlockPattern(shapes, cross_pairs)
        self.factorize = select_factorization(self.pattern)
        sum_count = sum(len(pair.left_levels) for pair in self.pattern.pairs)
        check_memory(
            8 * self.pattern.size * rows.design.size,
            f"A model of {self.pattern.size:,} random effects and {rows.design.size:,} fixed effects",
            "Make the largest fixed factor a random term.",
        )
        self.rows = rows.with_design(rows.design.with_min_chunk_rows(MIN_ROWS_PER_SUM * sum_count))
        self._layout = RandomLayout(self.groupings, self.transforms, [len(pair.left_levels) for pair in cross_pairs])

    def map_reduce(self, function: Callable[[RandomChunk], Any], width: int = 0) -> Any:
        """Sum ``function`` over the chunks of rows."""
        layout = self._layout
        return self.rows.map_reduce(lambda chunk: function(build_random_chunk(chunk, layout)), width)

    def compute_column(self, function: Callable[[RandomChunk], Array]) -> Any:
        """Return the values of ``function`` as a column for `Dataset.with_columns`."""
        layout = self._layout
        return self.rows.compute_column(lambda chunk: function(build_random_chunk(chunk, layout)))

    def assemble_cross_products(self, random: Blocks, fixed_sums: list[Any]) -> CrossProducts:
        """Return the cross-products from the totals of `RandomChunk.sum_fixed_products`."""
        cross, gram_blocks = fixed_sums
        return CrossProducts(random, self.pattern.join(cross), self.rows.design.compute_gram(gram_blocks).to_array())


class RandomLayout(NamedTuple):
    """What a chunk needs of a `RandomDesign`. It is small, because it is sent to each partition."""

    groupings: list[GroupEffects]
    transforms: list[Array]
    pair_counts: list[int]


class RandomChunk:
    """A chunk of rows with its part of ``Z``. Effects are lists with an array (..., q, levels) for each grouping."""

    def __init__(self, chunk: Chunk, layout: RandomLayout) -> None:
        self.chunk, self._pair_counts = chunk, layout.pair_counts
        self._level_counts = [grouping.level_count for grouping in layout.groupings]
        self._use_kernel = not chunk.design.materialize
        pairs = zip(layout.groupings, layout.transforms, strict=True)
        self.levels = [grouping.read(chunk.columns, chunk.size, transform) for grouping, transform in pairs]

    def _iterate_blocks(self) -> Iterator[tuple[LevelRows, Array | None, int]]:
        """Yield, for each block of the pattern, the left rows coded by pair, the right values and the pair count."""
        for rows, count in zip(self.levels, self._level_counts, strict=True):
            yield rows, rows.values, count
        for index, (left, right) in enumerate(itertools.combinations(self.levels, 2)):
            codes = np.ascontiguousarray(self.chunk.columns[PAIR_KEY.format(index)])
            yield LevelRows(codes, left.values), right.values, self._pair_counts[index]

    def matvec(self, effects: list[Array]) -> Array:
        """Return ``Z b``, (..., rows)."""
        return reduce(np.add, (rows.matvec(part) for rows, part in zip(self.levels, effects, strict=True)))

    def rmatvec(self, v: Array) -> list[Array]:
        """Return ``Z'v``."""
        pairs = zip(self.levels, self._level_counts, strict=True)
        return [rows.sum_products(count, v, None, self._use_kernel)[:, 0] for rows, count in pairs]

    def sum_random_products(self, weights: Array) -> Blocks:
        """Return the blocks of ``Z'WZ``."""
        return [
            rows.sum_products(count, weights, right, self._use_kernel) for rows, right, count in self._iterate_blocks()
        ]

    def sum_fixed_products(self, weights: Array) -> list[Any]:
        """Return ``X'WZ``, as an array (p, q, levels) for each grouping, and the raw blocks of ``X'WX``."""
        X, design, cross = self.chunk.X, self.chunk.design, []
        for index, (rows, count) in enumerate(zip(self.levels, self._level_counts, strict=True)):
            sums = np.empty((design.size, 1 if rows.values is None else len(rows.values), count))
            selected = self._select_weights(weights, index)
            for effect, values in enumerate(
                [selected] if rows.values is None else (row * selected for row in rows.values)
            ):
                sums[:, effect] = design.sum_by_group(X.sum_by_group(rows.codes, count, values)).T
            cross.append(sums)
        return [cross, X.compute_gram_blocks(weights)]

    def _select_weights(self, weights: Array, grouping: int) -> Array:
        """Return the weights between the fixed design and the effects of the grouping at index ``grouping``."""
        return weights

    def sum_squares(self, roots: Array) -> Array:
        """Return the variances of the linear predictor whose ``roots`` are (r, rows)."""
        return (roots**2).sum(axis=0)

    def compute_variances(self, blocks: Blocks) -> Array:
        """Return the diagonal of ``Z V Z'``, for the blocks of ``V``."""
        pairs = zip(self._iterate_blocks(), blocks, strict=True)
        forms = [rows.compute_bilinear_forms(block, right) for (rows, right, _), block in pairs]
        return reduce(np.add, forms + forms[len(self.levels) :])  # a cross block occurs twice


class StackedRandomChunk(RandomChunk):
    """A `RandomChunk` of several linear predictors, with the leading axes of a `StackedDesign`."""

    def __init__(self, chunk: Chunk, layout: RandomLayout) -> None:
        super().__init__(chunk, layout)
        self._predictors, self._count = (
            [grouping.predictor for grouping in layout.groupings],
            len(chunk.design.predictors),
        )
        self._pairs = [(k, k) for k in self._predictors] + list(itertools.combinations(self._predictors, 2))

    def matvec(self, effects: list[Array]) -> Array:
        total = np.zeros((*effects[0].shape[:-2], self._count, self.chunk.size))
        for rows, part, predictor in zip(self.levels, effects, self._predictors, strict=True):
            total[..., predictor, :] += rows.matvec(part)
        return total

    def rmatvec(self, v: Array) -> list[Array]:
        parts = zip(self.levels, self._level_counts, self._predictors, strict=True)
        return [
            rows.sum_products(count, v[predictor], None, self._use_kernel)[:, 0] for rows, count, predictor in parts
        ]

    def sum_random_products(self, weights: Array) -> Blocks:
        parts = zip(self._iterate_blocks(), self._pairs, strict=True)
        return [
            rows.sum_products(count, weights[get_pair_index(*pair)], right, self._use_kernel)
            for (rows, right, count), pair in parts
        ]

    def _select_weights(self, weights: Array, grouping: int) -> Array:
        return weights[[get_pair_index(self._predictors[grouping], k) for k in range(self._count)]]

    def compute_variances(self, blocks: Blocks) -> Array:
        covariances = np.zeros((self._count * (self._count + 1) // 2, self.chunk.size))
        for index, ((rows, right, _), block, pair) in enumerate(
            zip(self._iterate_blocks(), blocks, self._pairs, strict=True)
        ):
            multiplicity = 2 if index >= len(self.levels) and pair[0] == pair[1] else 1
            covariances[get_pair_index(*pair)] += multiplicity * rows.compute_bilinear_forms(block, right)
        return covariances

    def sum_squares(self, roots: Array) -> Array:
        return sum_pair_products(roots)


def build_random_chunk(chunk: Chunk, layout: RandomLayout) -> RandomChunk:
    return (StackedRandomChunk if isinstance(chunk.design, StackedDesign) else RandomChunk)(chunk, layout)


def _compute_whitening_transform(rows: Dataset, grouping: GroupEffects) -> Array:
    """Return the block-diagonal (q, q) matrix that makes each block's columns orthonormal per row."""
    if grouping.is_intercept:
        return np.ones((1, 1))
    width = grouping.design.size

    def triangularise(*matrices: Array) -> Array:
        return np.asarray(np.linalg.qr(np.vstack([np.zeros((width, width)), *matrices]), mode="r"))

    def triangularise_chunk(chunk: Chunk) -> Array:
        return triangularise(grouping.read(chunk.columns, chunk.size).get_values().T)

    for subset in (rows.draw_subsample(WHITENING_SAMPLE_SIZE), rows):
        triangle = subset.map_reduce(triangularise_chunk, merge=triangularise) / np.sqrt(subset.size)
        transform, block_triangles = np.zeros((width, width)), [triangle[:, block] for _, block in grouping.blocks]
        for (term, block), columns in zip(grouping.blocks, block_triangles, strict=True):
            factor = columns[block] if block.start == 0 else np.asarray(np.linalg.qr(columns, mode="r"))
            residuals = np.abs(factor.diagonal()) / (np.linalg.norm(columns, axis=0) + np.finfo(float).tiny)
            if residuals.min() > (COLLINEARITY_TOLERANCE if subset is rows else MIN_SAMPLE_RESIDUAL):
                transform[block, block] = np.linalg.inv(factor)
            elif subset is rows:
                name = grouping.effect_names[block][int(residuals.argmin())]
                raise LinferError(
                    f"In {term}, the effect {name!r} is zero or a combination of the other effects in the rows used, "
                    "so its variance cannot be estimated. Remove it."
                )
        if transform.diagonal().all():
            break
    return transform


def _find_level_pairs(rows: Dataset, left: GroupEffects, right: GroupEffects) -> tuple[Any, Array, Array]:
    """Return a column with the index of each row's pair of levels, and the left and right level of each pair."""

    def compute_keys(chunk: Chunk) -> Array:
        return chunk.columns[left.key].astype(np.int64) * right.level_count + chunk.columns[right.key]

    keys = rows.map_partitions(
        lambda partition: sort_distinct(partition.map_concatenate(compute_keys)),
        lambda first, second: sort_distinct(np.append(first, second)),
    )

    def find_pair_indices(chunk: Chunk) -> Array:
        chunk_keys = compute_keys(chunk)
        order, indices = np.argsort(chunk_keys), np.empty(chunk.size, CODE_DTYPE)
        indices[order] = np.searchsorted(keys, chunk_keys[order])  # a search in sorted order stays in cache
        return indices

    return rows.compute_column(find_pair_indices), *np.divmod(keys, right.level_count)
