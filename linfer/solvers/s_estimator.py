"""The S-estimate that starts an MM-estimate: the candidate fit with the smallest robust scale.

This is the fast-S algorithm of Salibian-Barrera and Yohai (2006), on a subsample of the rows and with a fixed seed.
With many columns a random subset is rarely free of outliers, so fits to the most central rows are candidates too.
"""

from __future__ import annotations

import numpy as np

from ..data.rows import Chunk, Dataset
from ..objective.robust import Tukey
from ..runtime import Array, check_memory
from .problem import SolverState

BISQUARE = Tukey(1.54764)  # mean rho under normal errors is RHO_MAX / 2: a breakdown point of 50%
RHO_MAX = BISQUARE.c**2 / 6
MAD_CONSISTENCY = 0.6745  # median absolute value of a standard normal variable
TINY = 1e-300  # keeps divisors positive
MIN_COLUMN_SCALE = 1e-100  # keeps the scale of an all-zero column, and its square, positive
MIN_LOG_SCALE_STEP, MAX_LOG_SCALE_STEP = -1.5, 0.7  # safeguard the Newton step in log(scale)
MIN_SUBSAMPLE_ROWS, SUBSAMPLE_ROWS_PER_COLUMN = 1500, 25  # bound the cost of the search
LEVERAGE_JITTER = 1e-8  # keeps the Gram matrix invertible if the subsample lacks a level
MAX_LEVERAGE = 0.12  # rows with higher leverage are treated as rows of rare levels
SINGULARITY_TOLERANCE = 1e-6  # a smaller eigenvalue of the scaled Gram matrix means an undetermined coefficient
REFINEMENT_SCHEDULE = ((300, 2), (30, 6), (5, 20))  # (candidates kept, IRLS steps) in each round
SUBSET_JITTER = 1e-10  # a level that a subset lacks keeps its initial coefficient
SCALE_ROUNDING_TOLERANCE = 1e-15  # minimum scale, relative to the median absolute initial residual
REFINEMENT_FLOP_BUDGET, MIN_CANDIDATES = 1e8, 8  # limit the candidates in one IRLS step
CLEAN_FRACTION, EXPECTED_CLEAN_SUBSETS = 0.6, 12  # determine the number of random subsets
MIN_SUBSETS, MAX_SUBSETS, SUBSET_FLOP_BUDGET = 600, 4000, 2e9  # limit that number
MAX_COORDINATE_PROJECTIONS = 40  # single variables used to rank rows by centrality
BATCH_ELEMENTS = 10**5  # approximate size of the weighted copies of ``X`` formed at once
REFINEMENT_OVERHEAD_COLUMNS = 20  # the fixed cost of refining a candidate, as a number of additional columns
MAX_CLEAN_EXPONENT = 30  # prevents underflow of the probability of an outlier-free subset


def update_m_scale(rows: Dataset, coef: Array, previous_scale: float, columns: int) -> float:
    """Return the scale after one Newton step on ``sum(rho(r / scale)) = RHO_MAX * (nobs - columns) / 2``."""

    def compute_sums(chunk: Chunk) -> tuple[float, float]:
        u = (chunk.y - chunk.compute_eta(coef)) * (np.sqrt(chunk.precision) / previous_scale)
        return chunk.frequency_weighted_sum(BISQUARE.rho(u)), chunk.frequency_weighted_sum(u * BISQUARE.psi(u))

    rho_sum, derivative = rows.map_reduce(compute_sums)
    return float(previous_scale * _compute_scale_factor(rho_sum, derivative, rows.nobs - columns))


def _compute_scale_factor(rho_sum: Array | float, derivative: Array | float, df_resid: float) -> Array:
    """Return the factor by which a clipped Newton step in ``log(scale)`` multiplies the scale."""
    excess = rho_sum - RHO_MAX * max(df_resid, 1) / 2
    return np.exp(np.clip(excess / (derivative + TINY), MIN_LOG_SCALE_STEP, MAX_LOG_SCALE_STEP))


def fit_fast_s(start: SolverState, has_initial_eta: bool) -> tuple[Array, float, Array | None]:
    """Search for an S-estimate. If ``has_initial_eta``, ``start.coef`` is the only candidate.

    Returns
    -------
    coef, scale
        The best candidate and its M-scale.
    known_gram
        Levels with few rows in the subsample are excluded. If that leaves coefficients undetermined, this is the
        Gram matrix of the remaining rows, scaled to the full row count; otherwise None.
    """
    column_count = len(start.coef)
    rows = start.rows.draw_subsample(max(MIN_SUBSAMPLE_ROWS, SUBSAMPLE_ROWS_PER_COLUMN * column_count))
    check_memory(4 * rows.size * column_count, f"MM-estimation of {column_count:,} coefficients", "Use method='m'.")
    augmented = rows.map_concatenate(
        lambda chunk: (
            np.vstack([chunk.X.to_array(), chunk.y - chunk.compute_eta(start.coef)]) * np.sqrt(chunk.precision)
        ),
        column_count,
    )
    frequency = rows.map_concatenate(lambda chunk: np.ones(chunk.size) if chunk.frequency is None else chunk.frequency)
    ridge = (0 * start.coef if start.penalty.ridge is None else start.penalty.ridge) * rows.nobs / start.rows.nobs
    column_scale, known_gram = np.sqrt(start.approximation.gram.diagonal() / start.rows.nobs) + MIN_COLUMN_SCALE, None
    if rows.size < start.rows.size:
        scaled = augmented[:-1] / column_scale[:, None]
        scaled_gram = scaled @ scaled.T + np.diag(LEVERAGE_JITTER + ridge / column_scale**2)
        leverage = np.einsum("ji,ji->i", np.linalg.solve(scaled_gram, scaled), scaled)
        is_common = leverage < MAX_LEVERAGE
        augmented = augmented[:, is_common]
        frequency = frequency[is_common]
        scaled = scaled[:, is_common]
        if np.linalg.eigvalsh(scaled @ scaled.T + np.diag(ridge / column_scale**2))[0] < SINGULARITY_TOLERANCE:
            known_gram = augmented[:-1] @ augmented[:-1].T * (start.rows.size / rows.size)
    search = _CandidateSearch(augmented[:-1], augmented[-1], frequency, ridge, start.coef, column_scale)
    candidates = (
        np.zeros((1, column_count))
        if has_initial_eta
        else np.vstack([search.fit_random_subsets(), search.fit_central_subsets()])
    )
    scales = search.update_scales(candidates, None, 0)
    for candidate_count, step_count in REFINEMENT_SCHEDULE:
        best_indices = np.argsort(scales)[: min(candidate_count, search.max_candidates)]
        candidates, scales = search.refine_candidates(candidates[best_indices], scales[best_indices], step_count)
    return start.coef + candidates[scales.argmin()], float(scales.min()), known_gram


class _CandidateSearch:
    """Vectorised fits of many candidates, each a row of changes to ``initial_coef``.

    ``X`` has shape (columns, rows), and ``y`` contains the residuals at ``initial_coef``.
    """

    def __init__(
        self, X: Array, y: Array, frequency: Array, ridge: Array, initial_coef: Array, column_scale: Array
    ) -> None:
        self.X = X
        self.y = y
        self.frequency = frequency
        self.penalty_score = -ridge * initial_coef
        self.ridge = np.diag(ridge + SUBSET_JITTER * column_scale**2)
        self.max_candidates = max(
            int(REFINEMENT_FLOP_BUDGET / (X.size * (len(X) + REFINEMENT_OVERHEAD_COLUMNS))), MIN_CANDIDATES
        )
        self.min_scale = SCALE_ROUNDING_TOLERANCE * np.median(np.abs(y)) + TINY

    def fit_random_subsets(self) -> Array:
        """Fit random elemental subsets: enough for an outlier-free one at 40% contamination, within a cost limit."""
        column_count, row_count = self.X.shape
        required_count = EXPECTED_CLEAN_SUBSETS / CLEAN_FRACTION ** min(column_count, MAX_CLEAN_EXPONENT)
        subset_count = int(min(max(required_count, MIN_SUBSETS), MAX_SUBSETS, SUBSET_FLOP_BUDGET / column_count**3))
        subset_indices = np.random.default_rng(0).choice(
            row_count, (subset_count, column_count), p=self.frequency / self.frequency.sum()
        )
        X = self.X.T[subset_indices]
        return np.linalg.solve(
            X.swapaxes(1, 2) @ X + self.ridge,
            X.swapaxes(1, 2) @ self.y[subset_indices][..., None] + self.penalty_score[:, None],
        )[..., 0]

    def fit_central_subsets(self) -> Array:
        """Fit least squares to all rows, and to the most central half under each of several distances."""
        augmented = np.vstack([self.X, self.y])
        augmented = augmented - np.median(augmented, axis=1, keepdims=True)
        mad = np.median(np.abs(augmented), axis=1)
        augmented = augmented[mad > 0] / mad[mad > 0, None]
        spatial_signs = augmented / (np.linalg.norm(augmented, axis=0) + TINY)
        projections = np.vstack(
            [
                np.linalg.eigh(spatial_signs @ spatial_signs.T)[1].T[-3:] @ augmented,
                augmented[-min(self.max_candidates, MAX_COORDINATE_PROJECTIONS) :],
            ]
        )
        distances = np.vstack(
            [
                (augmented[:-1] ** 2).sum(axis=0),
                (augmented**2).sum(axis=0),
                projections,
                -projections,
                np.abs(projections),
                0 * self.y,
            ]
        )
        return self._solve_weighted(1.0 * (distances <= np.median(distances, axis=1, keepdims=True)))

    def refine_candidates(self, candidates: Array, scales: Array, step_count: int) -> tuple[Array, Array]:
        """Return the candidates and their scales after ``step_count`` IRLS steps."""
        for _ in range(step_count):
            scales = self.update_scales(candidates, scales, 1)
            candidates = self._solve_weighted(BISQUARE.weight((self.y - candidates @ self.X) / scales[:, None]))
        return candidates, self.update_scales(candidates, scales, 3)

    def update_scales(self, candidates: Array, scales: Array | None, step_count: int) -> Array:
        """Take ``step_count`` Newton steps from ``scales`` or, if that is None, from the median absolute residual."""
        residuals = self.y - candidates @ self.X
        if scales is None:
            median_index = min((residuals.shape[1] + len(self.X)) // 2, residuals.shape[1] - 1)
            scales = (
                np.partition(np.abs(residuals), median_index, axis=1)[:, median_index] / MAD_CONSISTENCY
                + self.min_scale
            )
        for _ in range(step_count):
            u, df_resid = residuals / scales[:, None], self.frequency.sum() - len(self.X)
            rho_sums, derivatives = BISQUARE.rho(u) @ self.frequency, u * BISQUARE.psi(u) @ self.frequency
            scales = scales * _compute_scale_factor(rho_sums, derivatives, df_resid) + self.min_scale
        return scales

    def _solve_weighted(self, weights: Array) -> Array:
        """Return a weighted least squares fit for each row of ``weights`` (candidates, rows)."""
        weights = weights * self.frequency
        batches = np.array_split(weights, len(weights) * self.X.size // BATCH_ELEMENTS + 1)
        grams = np.concatenate([(self.X * batch[:, None]) @ self.X.T for batch in batches])
        right_sides = (weights * self.y) @ self.X.T + self.penalty_score
        return np.linalg.solve(grams + self.ridge, right_sides[..., None])[..., 0]
