"""Well-conditioned coordinates for a design, and its rank.

Forming ``X'WX`` is fast but squares the condition number, so solvers work in another basis of the same column space.
Dense columns are centred, which nearly always suffices. Otherwise each ill-conditioned column is replaced by its
residual on the preceding columns, computed from the data. A residual at the level of rounding error marks an aliased
column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.rows import Dataset
from ..linalg.design import Design
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, Covariance
from ..runtime import Array
from .aliasing import PIVOT_TOLERANCE, TermColumns, rank_columns_for_dropping

IDENTIFYING_RIDGE = 1e3  # relative to the Gram diagonal; keeps penalised columns out of the conditioning test
ROUNDING_TOLERANCE = 30 * np.finfo(float).eps  # a stored number's relative error, with a margin
ALIASING_TOLERANCE = 1e-11  # a smaller residual, relative to the column's scale, marks an aliased column
MAX_NOISE_RATIO = 1e-2  # of a column's squared rounding error to its residual variance
MAX_INFLATION_SMALL = 1e4  # variance inflation accepted in a small problem
MAX_INFLATION_LARGE = 1e7  # the same in a large problem, where extra passes are expensive
SMALL_PROBLEM_WORK = 1e8  # rows * columns**2 below which a problem is small
CENTRING_SAMPLE_SIZE = 1024  # rows used to estimate the column means, which need not be exact
EMPTY_COLUMN_TOLERANCE = 1e-100  # any nonzero value in an all-zero column makes a row non-estimable
ESTIMABILITY_TOLERANCE = 1e-7  # of x'v for a null vector v, relative to the aliased column's scale
ESTIMABILITY_NOISE_MULTIPLE = 30  # of the rounding error of x'v; a lower limit of that tolerance
MAX_ORTHOGONALISATION_ROUNDS = 60  # of Gram-Schmidt
NOISE_SQUARES_MULTIPLE = 100  # a residual must exceed its rounding error tenfold
UNCENTRED_SCALE_FACTOR = 0.05  # an uncentred column's root mean square overstates its standard deviation
NULL_ENTRY_TOLERANCE = 1e-9  # smaller relative entries of a null vector are rounding error


class IllConditionedError(ArithmeticError):
    """The Gram matrix is too ill-conditioned in the current basis."""


@dataclass(eq=False)
class NullSpace:
    """The null space of a design, in the model's coordinates.

    Attributes
    ----------
    aliased
        Mask of the columns that are linear combinations of the others.
    empty
        Mask of the aliased columns that are all zero.
    vectors
        For each non-empty aliased column, the ``v`` with ``X v = 0`` that is 1 there and 0 at the other aliased ones.
    tolerance
        For each aliased column, the magnitude up to which ``x'v`` is rounding error.
    """

    aliased: Array
    empty: Array
    vectors: Array
    tolerance: Array

    def get_null_vector(self, weights: Array) -> Array:
        """Return the null vector, or matrix of null vectors, whose entries at the aliased columns are ``weights``."""
        empty = self.empty[self.aliased]
        result = self.vectors @ weights[~empty]
        result[self.empty] = weights[empty]
        return result

    def draw_null_vector(self) -> Array:
        """Return a pseudo-random null vector ``v``, scaled so that ``|x'v| > 1`` unless ``x'b`` is estimable."""
        draws = np.random.default_rng(0).uniform(0.5, 1, len(self.tolerance))
        return self.get_null_vector(draws / (self.tolerance * len(self.tolerance)))


@dataclass(eq=False)
class Reparameterization:
    """Working coordinates: the centred columns in ``untransformed_mask``, followed by linear combinations.

    Attributes
    ----------
    model
        The model's design.
    centred
        The same design with its dense columns centred.
    intercept_adjustment
        What centring adds to the intercept, per unit of each coefficient.
    noise
        The typical rounding error of an entry in each column.
    omitted
        Mask of the columns that the caller excluded.
    null_space
        Empty unless ``is_rank_revealing``.
    transform_matrix
        The linear combinations (p, k) of the centred columns, if any.
    """

    model: Design
    centred: Design
    intercept_adjustment: Array
    noise: Array
    omitted: Array
    untransformed_mask: Array
    null_space: NullSpace
    transform_matrix: Array | None = None
    is_rank_revealing: bool = False

    def __post_init__(self) -> None:
        self.design = self.centred.select(self.untransformed_mask)
        if self.transform_matrix is not None:
            self.design = replace(self.design, transform_matrix=(self.centred, self.transform_matrix))
        self._is_centring_only = self.design is self.centred

    def _to_centred_coordinates(self, coef: Array) -> Array:
        """Convert working coefficients to coefficients of all the centred columns."""
        result, count = np.zeros((self.model.size, *coef.shape[1:])), self.untransformed_mask.sum()
        result[self.untransformed_mask] = coef[:count]
        return result if self.transform_matrix is None else result + self.transform_matrix @ coef[count:]

    def to_model_coordinates(self, coef: Array) -> Array:
        """Convert working coefficients, a vector or the columns of a matrix, to the model's coordinates."""
        return self.undo_centring(coef.copy() if self._is_centring_only else self._to_centred_coordinates(coef))

    def undo_centring(self, coef: Array) -> Array:
        """Convert coefficients of the centred columns to the model's coordinates, in place."""
        if self.model.intercept is not None:
            coef[self.model.intercept] -= self.intercept_adjustment @ coef
        return coef

    def apply_centring(self, coef: Array) -> Array:
        """Return a copy of ``coef`` converted by the inverse of `undo_centring`."""
        coef = coef.copy()
        if self.model.intercept is not None:
            coef[self.model.intercept] += self.intercept_adjustment @ coef
        return coef

    def to_model_covariance(self, covariance: Covariance) -> Covariance:
        """Convert the covariance of the working coefficients to the model's coordinates."""
        diagonal = None if covariance.diagonal is None else self.scatter(covariance.diagonal)
        right_factor = None if covariance.right_factor is None else self.to_model_coordinates(covariance.right_factor)
        return Covariance(self.to_model_coordinates(covariance.left_factor), diagonal, right_factor)

    def transform_contrasts(self, contrasts: Array) -> Array:
        """Convert ``contrasts`` (k, p), which must not involve the intercept, to working coordinates."""
        untransformed = contrasts[:, self.untransformed_mask]
        return (
            untransformed
            if self.transform_matrix is None
            else np.hstack([untransformed, contrasts @ self.transform_matrix])
        )

    def gather(self, values: Array) -> Array:
        """Map per-column ``values`` on the last axis to the working columns; transformed columns get zero."""
        result = np.zeros((*values.shape[:-1], self.design.size))
        result[..., : self.untransformed_mask.sum()] = values[..., self.untransformed_mask]
        return result

    def scatter(self, values: Array) -> Array:
        """Map a vector of values for the working columns to the model's columns; the reverse of `gather`."""
        result = np.zeros(self.model.size)
        result[self.untransformed_mask] = values[: self.untransformed_mask.sum()]
        return result

    def identify_columns(self, gram: BlockGram, penalised: Array) -> BlockGram:
        """Return ``gram`` with a large ridge on the model's ``penalised`` columns, which cannot be aliased."""
        if not penalised.any():
            return gram
        return gram.add_diagonal(self.gather(penalised) * (IDENTIFYING_RIDGE * gram.diagonal() + 1))

    def is_well_conditioned(self, gram: BlockGram, row_count: int) -> bool:
        """Return whether ``gram`` keeps enough precision, and no column is dominated by rounding error."""
        if self.is_rank_revealing:
            return True
        try:
            variances = gram.inverse.variances
        except NotPositiveDefiniteError:
            return False
        diagonal = gram.diagonal()
        if (variances * diagonal).max(initial=0) > _get_max_variance_inflation(self.design, row_count):
            return False
        intercept = self.design.intercept
        if intercept is None:
            return True
        return (variances * self.noise[self.untransformed_mask] ** 2).max() * diagonal[intercept] < MAX_NOISE_RATIO


def _get_max_variance_inflation(design: Design, row_count: int) -> float:
    """Return the largest acceptable variance inflation. It is stricter where orthogonalisation is cheap."""
    return MAX_INFLATION_SMALL if row_count * design.dense_size**2 < SMALL_PROBLEM_WORK else MAX_INFLATION_LARGE


def compute_centred_basis(
    rows: Dataset, omitted: Array | None = None, precision: Array | None = None
) -> Reparameterization:
    """Return the basis that centres the dense columns at their means in a subsample.

    ``precision`` is each column's relative rounding error, if any is stored with less precision than float64.
    """
    model = rows.design
    omitted = np.zeros(model.size, bool) if omitted is None else omitted
    centred = model
    intercept_adjustment = np.zeros(model.size)
    means = np.zeros(model.size)
    if model.intercept is not None and not omitted[model.intercept] and not model.sparse:
        subsample = rows.draw_subsample(CENTRING_SAMPLE_SIZE)
        for block, block_slice in zip(model.blocks, model.block_slices, strict=True):
            if block.inputs and block.cells == 1:  # indicators keep their zeros, which are exact
                means[block_slice] = np.add.reduce(block.expand(subsample.columns), axis=1) / subsample.size
        means[model.intercept] = 0.0
        centred, intercept_adjustment = replace(model, shift=means), means / model.intercept_value
    noise = np.abs(means) * (ROUNDING_TOLERANCE if precision is None else np.maximum(precision, ROUNDING_TOLERANCE))
    no_columns = np.zeros(model.size, bool)
    return Reparameterization(
        model,
        centred,
        intercept_adjustment,
        noise,
        omitted,
        ~omitted,
        NullSpace(no_columns, no_columns, np.zeros((model.size, 0)), intercept_adjustment[:0]),
    )


def compute_rank_revealing_basis(
    rows: Dataset,
    basis: Reparameterization,
    penalised: Array,
    precision: Array | None = None,
    terms: Sequence[TermColumns] = (),
) -> Reparameterization:
    """Return a well-conditioned basis without the aliased columns, as chosen by `rank_columns_for_dropping`.

    Penalised columns are always identified, and are not transformed.
    """
    candidates = ~basis.omitted & ~penalised
    search = _RankSearch(rows, basis, candidates, precision)
    null_vectors, aliased, empty = search.null_vectors, search.aliased, search.empty
    order = np.arange(len(aliased))
    if null_vectors.shape[1] and any(term.is_categorical for term in terms):
        order = rank_columns_for_dropping(null_vectors * search.column_scale[:, None], candidates & ~empty, terms)
    # The search takes the columns of the diagonal block first, which also changes the order.
    is_reordered = basis.model.layout.diagonal_slice is not None or (np.diff(order) < 0).any()
    if is_reordered and null_vectors.shape[1]:
        null_vectors, pivots = _reduce_to_echelon_form(null_vectors, search.column_scale, basis.model.intercept, order)
        aliased = empty.copy()
        aliased[pivots] = True
        if (aliased != search.aliased).any():
            search = _RankSearch(rows, basis, candidates & ~aliased, precision, search)
    tolerance = np.full(len(aliased), EMPTY_COLUMN_TOLERANCE)
    tolerance[aliased & ~empty] = np.maximum(
        ESTIMABILITY_TOLERANCE * search.column_scale[aliased & ~empty],
        ESTIMABILITY_NOISE_MULTIPLE * search.noise @ np.abs(null_vectors),
    )
    return replace(
        basis,
        untransformed_mask=search.untransformed_mask | (penalised & ~basis.omitted),
        transform_matrix=search.transform_matrix if search.transform_matrix.shape[1] else None,
        is_rank_revealing=True,
        null_space=NullSpace(
            aliased, empty, _clean_null_vectors(null_vectors, search.column_scale, basis), tolerance[aliased]
        ),
    )


class _RankSearch:
    """Iterated Gram-Schmidt. Each round computes the Gram matrix of the current basis in one pass."""

    def __init__(
        self,
        rows: Dataset,
        basis: Reparameterization,
        candidates: Array,
        precision: Array | None,
        previous_search: _RankSearch | None = None,
    ) -> None:
        self.rows = rows
        self.basis = basis
        size = len(candidates)
        # A second search only orthogonalises the columns that the first one kept.
        self.can_drop_columns = previous_search is None
        if previous_search is None:
            squares = rows.with_design(basis.centred).compute_gram(lambda chunk: None).diagonal()
            self.column_scale: Array = np.where(
                squares > 0, np.sqrt(squares / rows.size), np.abs(basis.intercept_adjustment)
            )
            self.empty: Array = candidates & (self.column_scale == 0)
        else:
            self.column_scale, self.empty = previous_search.column_scale, previous_search.empty
        relative_noise = ROUNDING_TOLERANCE if precision is None else np.maximum(precision, ROUNDING_TOLERANCE)
        self.noise = basis.noise + relative_noise * self.column_scale
        self.aliased = self.empty & candidates
        self.untransformed_mask = candidates & ~self.empty
        self.transform_matrix, self.transformed_indices = np.zeros((size, 0)), np.zeros(0, int)
        null_vectors: dict[int, Array] = {}
        for _ in range(MAX_ORTHOGONALISATION_ROUNDS):
            if not self._run_round(null_vectors):
                break
        self.null_vectors = np.array([null_vectors[j] for j in sorted(null_vectors)]).reshape(len(null_vectors), size).T

    def _run_round(self, null_vectors: dict[int, Array]) -> bool:
        """Replace ill-conditioned columns by their residuals, and return whether another round is needed.

        Columns found to be aliased are added to ``null_vectors``, keyed by their index.
        """
        basis = replace(
            self.basis,
            untransformed_mask=self.untransformed_mask,
            transform_matrix=self.transform_matrix if len(self.transformed_indices) else None,
        )
        if not basis.design.size:
            return False
        gram = self.rows.with_design(basis.design).compute_gram(lambda chunk: None)
        # The model column that each dense working column represents.
        model_columns = np.append(np.flatnonzero(self.untransformed_mask), self.transformed_indices)[gram.dense_indices]
        order = np.argsort(np.where(model_columns == basis.model.intercept, -1, model_columns))
        has_noise = (model_columns != basis.model.intercept) & self.untransformed_mask[model_columns]
        noise_squares = np.where(has_noise, self.noise[model_columns] ** 2 * self.rows.size, 0.0)
        thresholds = (
            gram.dense_block.diagonal() / _get_max_variance_inflation(basis.design, self.rows.size)
            + NOISE_SQUARES_MULTIPLE * noise_squares
        )[order]
        rejected, residuals = _orthogonalise_columns(gram.compute_schur_complement()[np.ix_(order, order)], thresholds)
        if not len(rejected):
            return False
        vectors = basis._to_centred_coordinates(gram.back_substitute(residuals[np.argsort(order)]))
        columns = model_columns[order][rejected]
        centred_rows = self.rows.with_design(basis.centred)
        squares = centred_rows.map_reduce(
            lambda chunk: (chunk.X.matvec(vectors) ** 2).sum(axis=1), width=2 * len(columns)
        )
        scale_factor = np.where(basis.intercept_adjustment[columns] == 0, UNCENTRED_SCALE_FACTOR, 1.0)
        tolerance = np.maximum(
            self.noise @ np.abs(vectors), ALIASING_TOLERANCE * self.column_scale[columns] * scale_factor
        )
        is_aliased = (np.sqrt(squares / self.rows.size) <= tolerance) & self.can_drop_columns
        null_vectors.update(zip(columns[is_aliased].tolist(), vectors.T[is_aliased], strict=True))
        self.aliased[columns[is_aliased]] = True
        self.untransformed_mask = self.untransformed_mask.copy()
        self.untransformed_mask[columns] = False
        is_unchanged = ~np.isin(self.transformed_indices, columns)
        self.transform_matrix = np.hstack([self.transform_matrix[:, is_unchanged], vectors[:, ~is_aliased]])
        self.transformed_indices = np.append(self.transformed_indices[is_unchanged], columns[~is_aliased])
        return not is_aliased.all()


def _orthogonalise_columns(gram: Array, thresholds: Array, block_size: int = 64) -> tuple[Array, Array]:
    """Orthogonalise columns in order by blocked Gram-Schmidt on ``gram``, skipping unreliable residuals.

    A residual ``X c`` is unreliable if its squared norm is at most ``sum(thresholds * c**2)``.
    Return the indices (k,) of those columns, and their coefficients ``c`` as a (p, k) array.
    """
    size = len(gram)
    vectors, is_accepted = np.eye(size), np.zeros(size, bool)
    for start in range(0, size, block_size):
        stop = min(start + block_size, size)
        orthonormal = vectors[:start, :start][:, is_accepted[:start]]
        projections = orthonormal.T @ gram[:start, start:stop]
        block_vectors = vectors[:stop, start:stop]
        block_vectors[:start] = -orthonormal @ projections
        block_gram = gram[start:stop, start:stop] - projections.T @ projections
        for j in range(stop - start):
            if block_gram[j, j] > thresholds[:stop] @ block_vectors[:, j] ** 2:
                is_accepted[start + j] = True
                norm = np.sqrt(block_gram[j, j])
                block_vectors[:, j] /= norm
                coefficients = block_gram[j, j + 1 :] / norm
                block_vectors[:, j + 1 :] -= np.outer(block_vectors[:, j], coefficients)
                block_gram[j + 1 :, j + 1 :] -= np.outer(coefficients, coefficients)
    return np.flatnonzero(~is_accepted), vectors[:, ~is_accepted]


def _reduce_to_echelon_form(
    null_vectors: Array, column_scale: Array, intercept: int | None, order: Array
) -> tuple[Array, Array]:
    """Return ``null_vectors`` in the echelon form whose pivots are latest in ``order``, and the sorted pivots."""
    scaled = null_vectors * column_scale[:, None]
    pivots = np.zeros(null_vectors.shape[1], int)
    for k in range(len(pivots)):
        magnitudes = np.abs(scaled[:, k:])
        magnitudes /= magnitudes.max(axis=0)
        if intercept is not None:
            magnitudes[intercept] = 0
        pivots[k] = order[magnitudes.max(axis=1)[order] > PIVOT_TOLERANCE][-1]
        best = k + int(magnitudes[pivots[k]].argmax())
        scaled[:, [k, best]] = scaled[:, [best, k]]
        scaled[:, k] /= scaled[pivots[k], k]
        others = np.flatnonzero((scaled[pivots[k]] != 0) & (np.arange(len(pivots)) != k))
        scaled[:, others] -= np.outer(scaled[:, k], scaled[pivots[k], others])
    order = np.argsort(pivots)
    return (scaled * column_scale[pivots] / np.where(column_scale > 0, column_scale, 1)[:, None])[:, order], pivots[
        order
    ]


def _clean_null_vectors(null_vectors: Array, column_scale: Array, basis: Reparameterization) -> Array:
    """Return ``null_vectors`` in the model's coordinates, with entries at rounding level set to zero."""
    magnitudes = np.abs(null_vectors) * column_scale[:, None]
    tolerance = np.maximum(NULL_ENTRY_TOLERANCE * magnitudes.max(axis=0, initial=0), basis.noise @ np.abs(null_vectors))
    null_vectors = np.where((magnitudes > tolerance) | (null_vectors == 1), null_vectors, 0.0)
    intercept = basis.model.intercept
    if intercept is not None:
        intercept_tolerance = NULL_ENTRY_TOLERANCE * (np.abs(basis.intercept_adjustment) @ np.abs(null_vectors))
        null_vectors = basis.undo_centring(null_vectors)
        null_vectors[intercept] *= np.abs(null_vectors[intercept]) > intercept_tolerance
    return null_vectors
