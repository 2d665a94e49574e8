"""Estimating equations: the bread of a sandwich, and sums of products of the rows' scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.grouping import sum_group_products
from ...data.rows import FREQUENCY, Chunk, Dataset
from ...errors import LinferError
from ...linalg.blocks import Block, Columns
from ...linalg.gram import Covariance
from ...objective.losses import Derivatives, HessianType
from ...runtime import Array, parallel_map
from ...solvers.problem import SolverState

if TYPE_CHECKING:
    from ..fit import Fit

CLUSTER_KEY = "~cluster"
LEVERAGE_TOLERANCE = 1e-9  # a smaller 1 - leverage is zero up to rounding error
HAC_BLOCK_ELEMENTS = 2**19  # target size of one block of scores, rows times columns
MIN_HAC_BLOCK_ROWS = 64  # limits the overhead per block for wide designs
HAC_BLOCKS_PER_BATCH = 16  # bounds the number of (p, p) products in memory
MIN_HAC_BLOCK_ROWS_PER_LAG = 4  # limits the overlap of adjacent blocks


class EstimatingEquations:
    """The equations ``sum(x * score) = 0`` that a fit solves, in the solver's coordinates.

    Attributes
    ----------
    inverse_bread
        The inverse of their derivative in the coefficients.
    df
        The degrees of freedom of the estimated bread; infinite if its sampling error is negligible.
    """

    def __init__(self, fit: Fit, state: SolverState) -> None:
        self.fit = fit
        self.state = state
        self.rows = state.add_random_offset(state.rows)
        self.df = np.inf
        self.inverse_bread = state.cov_unscaled if state.nuisance is None else state.nuisance.inverse

    def compute_model_covariance(self, meat: Any) -> Covariance:
        """Return the sandwich in the model's coordinates."""
        return self.state.basis.to_model_covariance(self.compute_covariance(meat))

    def compute_covariance(self, meat: Array) -> Covariance:
        """Return ``bread⁻¹ meat bread⁻¹`` for the scores' covariance ``meat`` (p, p), which is overwritten."""
        inverse, ridge = self.inverse_bread, self.state.penalty.ridge
        if ridge is not None:  # the smooths' prior accounts for smoothing bias
            meat[np.diag_indices(len(meat))] += self.fit.scale * ridge
        if inverse.diagonal is None:
            return Covariance(
                inverse.left_factor @ (inverse.left_factor.T @ meat @ inverse.left_factor), None, inverse.left_factor
            )
        return Covariance(inverse.matvec(meat), None, inverse.to_array())

    def _compute_derivatives(self, chunk: Chunk, hessian_type: HessianType | None = None) -> Derivatives:
        return self.fit.estimate.loss.compute_derivatives(chunk, chunk.compute_eta(self.state.coef), hessian_type)

    def sum_independent(self, exponent: int, cov_type: str) -> Array:
        """Return the sum (p, p) of the rows' score outer products, each divided by ``(1 - leverage) ** exponent``.

        ``cov_type`` is used only in the error message for a leverage of 1.
        """
        inverse = self.state.cov_unscaled
        nuisance = self.state.nuisance

        def sum_products(chunk: Chunk) -> list[Any]:
            _, score, weight, _ = self._compute_derivatives(chunk, HessianType.EXPECTED if exponent else None)
            multiplier = self._compute_multipliers(chunk, weight, exponent, cov_type)
            gram_blocks = chunk.X.compute_gram_blocks(
                chunk.apply_weights(self.fit.estimate.loss.compute_score_outer_products(score)) * multiplier
            )
            if nuisance is None:
                return [gram_blocks]
            nuisance_score = nuisance.compute_score(chunk)
            weighted = chunk.apply_weights(nuisance_score) * multiplier
            return [gram_blocks, chunk.X.rmatvec(weighted * score), weighted @ nuisance_score]

        gram_blocks, *nuisance_sums = self.rows.map_reduce(
            sum_products, self.rows.design.get_variance_width(inverse) if exponent else 0
        )
        meat = self.rows.design.compute_gram(gram_blocks).to_array()
        if nuisance is None:
            return meat
        cross_sums, square_sum = nuisance_sums
        cross = np.outer(cross_sums, nuisance.loading)
        return meat - cross - cross.T + square_sum * np.outer(nuisance.loading, nuisance.loading)

    def _compute_multipliers(self, chunk: Chunk, weight: Array | None, exponent: int, cov_type: str) -> Any:
        """Return each row's precision weight divided by ``(1 - leverage) ** exponent``."""
        if not exponent:
            return chunk.precision
        complements = 1 - self.compute_unscaled_variances(chunk) * chunk.precision * (1 if weight is None else weight)
        if complements.min() < LEVERAGE_TOLERANCE:
            raise LinferError(
                f"{cov_type} divides by 1 - leverage, and some row has a leverage of 1: it alone determines a "
                "coefficient, as the only row of a level does. Use HC1, or drop the rows whose hat_diag is 1."
            )
        return chunk.precision / complements**exponent

    def sum_clustered(self, clusterings: tuple[Any, ...]) -> tuple[int, Array]:
        """Return the number of clusters in the intersection of ``clusterings``, and their meat (p, p).

        Each clustering is a column of keys for all the rows of the fit.
        """
        key_columns = {f"{CLUSTER_KEY}{i}": keys for i, keys in enumerate(clusterings)}
        return sum_group_products(
            self.attach_columns(key_columns),
            list(key_columns),
            self.sum_scores_by_cluster,
            lambda: self.sum_independent(0, ""),
        )

    def attach_columns(self, columns: Columns) -> Dataset:
        """Return ``rows`` with ``columns``, which cover all the rows of the fit. Separated rows have no score."""
        if self.rows.size == self.fit.rows.size:
            return self.rows.with_columns(columns)
        rows = self.fit.rows.with_columns(columns).filter(lambda chunk: np.isfinite(self.fit.compute_eta(chunk)))
        return rows.with_design(self.rows.design)

    def compute_unscaled_variances(self, chunk: Chunk) -> Array:
        """Return the variance (rows,) of the linear predictor at unit dispersion."""
        return chunk.X.compute_variances(self.state.cov_unscaled)

    def build_whitening(
        self, is_nested: Callable[[Block], bool], check_width: Callable[[int], None]
    ) -> tuple[Array, Callable[[Chunk], Array]]:
        """Return a root (p, r) of the inverse information, and the function that gives a chunk's orthonormal columns.

        A large factor for which ``is_nested`` is true is projected out of the columns, and is not among them.
        ``check_width`` is called with their number before they are formed.
        """
        inverse, layout = self.state.cov_unscaled, self.rows.design.layout
        root, levels = inverse.left_factor, np.empty(0, int)
        if inverse.diagonal is not None and not any(
            is_nested(block) for block, indices in layout.cells if indices == layout.diagonal_slice
        ):
            levels = np.flatnonzero(inverse.diagonal)
        check_width(root.shape[1] + len(levels))
        if inverse.diagonal is not None and len(levels):
            root = np.hstack([root, (np.arange(len(root))[:, None] == levels) * np.sqrt(inverse.diagonal[levels])])
        return root, lambda chunk: chunk.X.matvec(root)

    def sum_scores_by_cluster(self, chunk: Chunk, local_codes: Array, cluster_count: int) -> Array:
        """Return the score sums (cluster_count, p) of the clusters ``local_codes`` (rows,)."""
        sums = chunk.design.sum_by_group(
            chunk.X.sum_by_group(
                local_codes, cluster_count, chunk.apply_weights(self._compute_derivatives(chunk).score)
            )
        )
        if (nuisance := self.state.nuisance) is None:
            return sums
        nuisance_sums = np.bincount(local_codes, chunk.apply_weights(nuisance.compute_score(chunk)), cluster_count)
        return sums - np.outer(nuisance_sums, nuisance.loading)

    def compute_row_scores(self, chunk: Chunk) -> Array:
        """Return the weighted score of each row, (p, rows), adjusted for any nuisance parameter."""
        scores = chunk.X.scale_rows(chunk.apply_weights(self._compute_derivatives(chunk).score))
        if (nuisance := self.state.nuisance) is None:
            return scores
        return scores - np.outer(nuisance.loading, chunk.apply_weights(nuisance.compute_score(chunk)))

    def sum_autocorrelated(self, lag_count: int) -> Array:
        """Return the HAC meat (p, p) with Bartlett weights up to lag ``lag_count``.

        It equals the summed outer products of moving sums of ``lag_count + 1`` scores, divided by ``lag_count + 1``.
        """
        rows = self.rows
        if FREQUENCY in rows.columns:
            raise LinferError(
                "HAC standard errors need each observation's time index, so they cannot take freq_weights."
            )
        if lag_count >= rows.size:
            raise LinferError(f"maxlags={lag_count} must be less than the number of rows, {rows.size}.")
        block_size = max(
            HAC_BLOCK_ELEMENTS // rows.design.size, MIN_HAC_BLOCK_ROWS_PER_LAG * lag_count, MIN_HAC_BLOCK_ROWS
        )

        def sum_block_products(start: int) -> Array:
            window_ends = np.arange(start, min(start + block_size, rows.size + lag_count))
            first_row = max(start - lag_count, 0)
            block_rows: Dataset = rows.take(np.arange(first_row, min(window_ends[-1] + 1, rows.size)))
            scores = block_rows.map_concatenate(self.compute_row_scores)
            cumulative_sums = np.cumsum(np.pad(scores, ((0, 0), (1, 0))), axis=1)
            upper = np.minimum(window_ends + 1, rows.size) - first_row
            lower = np.maximum(window_ends - lag_count, 0) - first_row
            window_sums = cumulative_sums[:, upper] - cumulative_sums[:, lower]
            return window_sums @ window_sums.T

        starts = range(0, rows.size + lag_count, block_size)
        batches = (starts[i : i + HAC_BLOCKS_PER_BATCH] for i in range(0, len(starts), HAC_BLOCKS_PER_BATCH))
        return sum(sum(parallel_map(sum_block_products, batch)) for batch in batches) / (lag_count + 1)  # type: ignore[return-value]
