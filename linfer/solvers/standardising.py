"""The coordinates in which a regulariser acts: standardised columns, orthonormal groups or principal components."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ..data.rows import Dataset
from ..errors import LinferError
from ..linalg.blocks import Block, Numbers
from ..linalg.design import Design
from ..linalg.gram import BlockGram
from ..runtime import Array, check_memory

CONSTANT_TOLERANCE = 1e-13  # a variance below this fraction of the mean square is rounding error
CORRELATION_RANK_TOLERANCE = 1e-11  # smaller relative eigenvalues of a correlation matrix are set to zero
SPAN_RANK_TOLERANCE = 1e-12  # smaller relative eigenvalues of the rows' Gram matrix are dropped


@dataclass(eq=False)
class Standardization:
    """Standardised coordinates of the penalised columns. A coordinate is a coefficient times its column's ``scale``.

    Attributes
    ----------
    columns
        Indices of the penalised columns, ordered by group.
    starts
        Group ``g`` consists of ``columns[starts[g] : starts[g + 1]]``.
    weights
        Penalty weight of each group.
    blocks
        A further linear transform for some groups, as ``(backward, forward)``: ``forward`` maps scaled coefficients
        to the group's coordinates, and ``backward`` maps them back.
    """

    columns: Array
    scale: Array
    starts: Array
    weights: Array
    blocks: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def _transform_groups(self, values: Array, transform_index: int, transpose: bool = False) -> Array:
        """Multiply each group of ``values`` in place by its backward (index 0) or forward (index 1) transform."""
        for group, transforms in self.blocks.items():
            group_slice = slice(self.starts[group], self.starts[group + 1])
            values[group_slice] = (
                transforms[transform_index].T if transpose else transforms[transform_index]
            ) @ values[group_slice]
        return values

    def to_standardised(self, coef: Array) -> Array:
        """Return the coordinates for ``coef``, which has an entry for every column of the design."""
        return self._transform_groups((coef[self.columns].T * self.scale).T, 1)

    def to_coefficients(self, coordinates: Array) -> Array:
        """Return the coefficients of the penalised columns."""
        return (self._transform_groups(coordinates.copy(), 0).T / self.scale).T

    def transform_gradient(self, gradient: Array) -> Array:
        """Map a gradient from the penalised columns to the standardised coordinates."""
        return self._transform_groups((gradient.T / self.scale).T, 0, transpose=True)

    def transform_gram(self, matrix: Array) -> Array:
        """Map the Gram matrix of the penalised columns to the standardised coordinates, in place."""
        matrix *= 1 / self.scale
        matrix *= 1 / self.scale[:, None]
        return self._transform_groups(self._transform_groups(matrix, 0, transpose=True).T, 0, transpose=True).T

    def compute_group_norms(self, coordinates: Array) -> Array:
        """Return the Euclidean norm of each group, over all responses."""
        squares = coordinates**2 if coordinates.ndim == 1 else (coordinates**2).sum(axis=1)
        return np.sqrt(squares if len(squares) == len(self.weights) else np.add.reduceat(squares, self.starts[:-1]))

    def replicate(self, count: int, size: int, is_grouped: bool) -> Standardization:
        """Return the standardisation of ``count`` copies of a design with ``size`` columns.

        If ``is_grouped``, the copies of each group form one group; otherwise each coefficient is a separate group.
        """
        group_indices = [np.arange(first, last) for first, last in zip(self.starts, self.starts[1:], strict=False)]
        source_indices = np.concatenate([np.tile(indices, count) for indices in group_indices] or [self.columns])
        copy_indices = np.concatenate(
            [np.arange(count).repeat(len(indices)) for indices in group_indices] or [self.columns]
        )
        columns, scale = self.columns[source_indices] + size * copy_indices, self.scale[source_indices]
        if not is_grouped:
            return Standardization(columns, scale, np.arange(len(source_indices) + 1), self.weights.repeat(count))
        group_transforms = [self.blocks.get(group, (np.eye(1), np.eye(1))) for group in range(len(group_indices))]
        blocks = {
            g: (np.kron(np.eye(count), backward), np.kron(np.eye(count), forward))
            for g, (backward, forward) in enumerate(group_transforms)
        }
        return Standardization(columns, scale, count * self.starts, self.weights, blocks)

    def restrict(self, group_mask: Array, column_mask: Array) -> Standardization:
        """Return the standardisation of the groups in ``group_mask``, for the design restricted to ``column_mask``."""
        group_sizes = np.diff(self.starts)
        coordinate_mask, new_group_index = np.repeat(group_mask, group_sizes), np.cumsum(group_mask) - 1
        blocks = {
            int(new_group_index[group]): transforms for group, transforms in self.blocks.items() if group_mask[group]
        }
        columns = (np.cumsum(column_mask) - 1)[self.columns[coordinate_mask]]
        return Standardization(
            columns,
            self.scale[coordinate_mask],
            np.append(0, np.cumsum(group_sizes[group_mask])),
            self.weights[group_mask],
            blocks,
        )


class Moments:
    """The weighted means and mean squares of a design's columns, taken from ``X'WX`` if that is available."""

    def __init__(self, rows: Dataset, gram: BlockGram | None = None) -> None:
        design = rows.design
        self.rows, self.gram = rows, rows.compute_gram() if gram is None and design.layout.cells else gram
        if self.gram is not None and design.intercept is not None:
            sums = self.gram.matvec(1.0 * (np.arange(design.size) == design.intercept)) / design.intercept_value
        else:
            sums = rows.map_reduce(lambda chunk: chunk.X.rmatvec(chunk.apply_weights(np.ones(chunk.size))))
        if self.gram is not None:
            squares = self.gram.diagonal()
        else:
            squares = rows.map_reduce(
                lambda chunk: chunk.X.sum_column_squares(chunk.apply_weights(np.ones(chunk.size)))
            )
        self.means, self.mean_squares = sums / rows.weight_sum, squares / rows.weight_sum

    def build_standardization(self, weights: Array, groups: Array | None, noise_floor: Array) -> Standardization:
        """Return the standardisation of the columns with positive ``weights``, orthonormalised within ``groups``.

        Columns that are constant up to ``noise_floor`` are omitted, so their coefficients stay zero.
        """
        variances = self.mean_squares - self.means**2
        columns = np.flatnonzero((weights > 0) & (variances > CONSTANT_TOLERANCE * self.mean_squares + noise_floor**2))
        labels = columns if groups is None else groups[columns]
        order = np.argsort(labels, kind="stable")
        columns, starts = columns[order], np.append(np.unique(labels[order], return_index=True)[1], len(columns))
        standardization = Standardization(
            columns, np.sqrt(variances[columns]), starts, weights[columns[starts[:-1]]].astype(float)
        )
        for group in np.flatnonzero(np.diff(starts) > 1).tolist():
            eigenvalues, eigenvectors = self._decompose_correlations(
                standardization, slice(starts[group], starts[group + 1])
            )
            singular_values = np.sqrt(eigenvalues)
            standardization.blocks[group] = (
                eigenvectors / np.where(eigenvalues > 0, singular_values, np.inf),
                (eigenvectors * singular_values).T,
            )
            standardization.weights[group] *= np.sqrt(np.count_nonzero(eigenvalues))
        return standardization

    def compute_principal_components(self, standardization: Standardization) -> tuple[Standardization, int]:
        """Return the principal components as a standardisation with one group, and the number with nonzero variance."""
        if not len(standardization.columns):
            raise LinferError("PrincipalComponents needs a column that varies.")
        eigenvalues, eigenvectors = self._decompose_correlations(standardization, slice(None))
        components = replace(
            standardization,
            starts=np.array([0, len(eigenvalues)]),
            weights=np.ones(1),
            blocks={0: (eigenvectors, eigenvectors.T)},
        )
        return components, int(np.count_nonzero(eigenvalues))

    def _decompose_correlations(self, standardization: Standardization, group_slice: slice) -> tuple[Array, Array]:
        """Return the eigenvalues (descending) and eigenvectors of the correlation matrix of ``group_slice``."""
        columns = standardization.columns[group_slice]
        scale = standardization.scale[group_slice]
        design = self.rows.design
        if self.gram is None:
            gram = (
                self.rows.with_design(design.select(np.isin(np.arange(design.size), columns))).compute_gram().to_array()
            )
        else:
            gram = self.gram.matvec(1.0 * (np.arange(design.size)[:, None] == columns))[columns]
        covariance = gram / self.rows.weight_sum - np.outer(self.means[columns], self.means[columns])
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scale, scale))
        return np.where(eigenvalues > CORRELATION_RANK_TOLERANCE * eigenvalues[-1], eigenvalues, 0)[::-1], eigenvectors[
            :, ::-1
        ]


class RowSpan:
    """A problem with a quadratic penalty and more columns than rows, reduced to the span of the rows.

    The solution lies in that span. The reduced design has the free columns, followed by the principal component
    scores of the penalised columns.
    """

    def __init__(self, moments: Moments, standardization: Standardization, free: Array) -> None:
        rows, design = moments.rows, moments.rows.design
        check_memory(
            5 * rows.size * design.size, f"A dense copy of {design.size:,} columns", "Use Lasso or ElasticNet."
        )
        matrix = rows.map_concatenate(lambda chunk: chunk.X.to_array(), design.size)
        penalty_scale = standardization.scale * np.sqrt(standardization.weights)
        means = np.zeros(len(penalty_scale)) if design.intercept is None else moments.means[standardization.columns]
        scaled = (matrix[standardization.columns] - means[:, None]) / penalty_scale[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
        is_nonzero, free_count = eigenvalues > SPAN_RANK_TOLERANCE * eigenvalues[-1], int(free.sum())
        singular_values = np.sqrt(eigenvalues[is_nonzero])
        eigenvectors = eigenvectors[:, is_nonzero]
        reduced_size = free_count + int(is_nonzero.sum())

        self._free = free
        self._intercept = design.intercept
        self._expansion = np.zeros((design.size, reduced_size))
        self._expansion[free, np.arange(free_count)] = 1
        self._expansion[standardization.columns, free_count:] = (
            scaled @ (eigenvectors / singular_values) / penalty_scale[:, None]
        )
        self.prior, self.centre = np.zeros(design.size), np.zeros(design.size)
        self.prior[standardization.columns] = penalty_scale**-2.0
        self.centre[standardization.columns] = means / design.intercept_value

        intercept = None if design.intercept is None else int(free[: design.intercept].sum())
        reduced_design = Design(
            (Block((Numbers("~span", reduced_size),)),), intercept, design.intercept_value, materialize=True
        )
        self.rows = rows.with_columns(
            {"~span": np.vstack([matrix[free], (eigenvectors * singular_values).T])}
        ).with_design(reduced_design)
        self.free, ones = np.arange(reduced_size) < free_count, np.ones(len(singular_values))
        self.standardization = Standardization(
            np.arange(free_count, reduced_size), ones, np.arange(len(ones) + 1), ones
        )

    def reduce_vector(self, values: Array) -> Array:
        """Return the ``values`` of the free columns, followed by zeros for the scores."""
        return np.append(values[self._free], np.zeros(len(self.standardization.columns)))

    def expand_solution(self, coef: Array) -> Array:
        """Return the coefficients of the original design from those of the reduced design."""
        coef = self._expansion @ coef
        if self._intercept is not None:
            coef[self._intercept] -= self.centre @ coef
        return coef
