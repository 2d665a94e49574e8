"""The bread of a quantile regression's sandwich: ``X'W diag(f) X``, for each row's density ``f`` at its quantile.

Two estimates of ``f`` are used. For a continuous response it comes from the residuals nearest zero. Where the
residuals are tied, a density does not exist, and an equivalent one comes from how far the fit moves when the quantile
is perturbed by its sampling error. ``benchmarks/hard_cases.py`` simulates the coverage of both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...data.rows import Chunk, Dataset
from ...errors import ConvergenceError
from ...linalg.gram import BlockGram, Covariance
from ...objective.piecewise import PiecewiseLinearLoss
from ...runtime import Array, serial_blas
from ...solvers.interior_point import PenaltyTerms
from ...solvers.irls import Control
from ...solvers.piecewise import compute_hall_sheather_bandwidth, minimise_piecewise_loss
from ...solvers.problem import SolverState
from ...solvers.robust import compute_min_scale

RESIDUAL = "~residual"
ZERO_TOLERANCE = 1e-7  # relative to the kernel bandwidth: the solver's error in an interpolated residual
MAX_TAIL_FRACTION = 0.5  # of the rows beyond the quantile, in the window; the outermost are far from its density
MAX_HALF_WINDOW = 0.3  # as a fraction of all rows
MIN_HALF_WINDOW_ROWS = 2
INTERPOLATED_WEIGHT = 0.25  # a residual that the fit sets to zero is weak evidence of the density
PRIOR_ROWS = 0.25  # pseudo-rows at the pooled density, for each coefficient
DF_PER_WINDOW_ROW = 0.75  # 0.5 would match the density's variance alone; its bias is conservative
LARGE_WINDOW_ROWS = 40  # for each coefficient: enough to neglect the pseudo-rows, if no direction is short of rows
MAX_DENSITY_RATIO = 3.0  # to the pooled density in any direction, for that shortcut
TIE_RATIO = 1.25  # a window that holds this many times its nominal count has tied residuals
PERTURBATION = 1.96  # standard errors of a row's empirical quantile level
MAX_PERTURBATION = 0.9  # of the distance from the quantile to 0 or 1
MIN_RELATIVE_WIDTH = 0.25  # of the mean distance between the perturbed fits, for rows near where they cross
MAX_DENSITY_RANGE = 1e8  # keeps the bread invertible where part of the fit cannot move
SPACING_SAMPLE_ROWS = 20_000
MAX_RANK_INVERSION_SIZE = 1e6  # observations times slopes
MIN_WINDOW_ROWS = 10  # for a coefficient; with fewer, its density is mostly the pooled one
MINORITY_FRACTION = 0.2  # of the rows; a normal predictor's slope depends on 39%
NOISE_RATIO = 1.5  # of the mean absolute residual of a coefficient's rows to that of all rows
MIN_NOISY_WINDOW_ROWS = 30  # higher, since a chance excess of such rows in the window overstates their density
MAX_UNCERTAIN_COUNT = 12  # each such coefficient costs two refits
SCREENING_ROWS = 1024
TOLERANCE_MARGIN = 100  # safety factor between a noise floor and a difference that counts as nonzero
GRAM_JITTER = 1e-12  # relative to the diagonal; keeps the Gram matrix invertible
REFIT_MAXITER = 200  # iteration limit of a perturbed refit
REFIT_TOLERANCE = 1e-11  # its convergence tolerance; the differences between refits must exceed the solver's error
MIN_ROWS_PER_DISCRETE_VALUE = 4  # a response is discrete if it has more rows than this per distinct value


class QuantileBread(NamedTuple):
    """The inverse bread, and the degrees of freedom of its density estimate."""

    inverse: Covariance
    df: float
    has_ties: bool = False
    is_uncertain: Array | None = None  # (p,): too few residuals determine the density for that coefficient


@dataclass(frozen=True)
class _Window:
    """The residuals from ``low`` to ``high``, of which ``count`` observations are in use."""

    low: float
    high: float
    tolerance: float
    count: float
    effective_count: float  # Kish's, under unequal weights
    has_ties: bool

    def compute_membership(self, chunk: Chunk) -> Array:
        return _compute_membership(chunk.columns[RESIDUAL], self.low, self.high, self.tolerance)


def estimate_bread(loss: PiecewiseLinearLoss, state: SolverState) -> QuantileBread:
    """Return the bread of a cost with one break, in the solver's coordinates."""
    rows = state.rows
    coef = state.coef
    gram = state.design_gram or state.rows.compute_gram()
    rows = rows.with_columns(
        {RESIDUAL: rows.compute_column(lambda chunk: chunk.y - chunk.compute_eta(coef) - loss.cost.breaks[0])}
    )
    window = _find_window(rows, loss, len(coef))
    if window.has_ties and not rows.compute_range(lambda chunk: np.abs(chunk.columns[RESIDUAL]))[1] > window.tolerance:
        return QuantileBread(state.cov_unscaled, np.inf)  # an exact fit: the kernel's bandwidth is zero too
    if has_ties := window.has_ties or _is_response_coarse(state):
        density = _estimate_density_with_ties(rows, loss, state, gram, window.tolerance)
        bread, df = rows.compute_gram(lambda chunk: chunk.apply_weights(density(chunk))), np.inf
    else:
        bread, df = _sum_window(rows, window, state, gram), max(DF_PER_WINDOW_ROW * window.effective_count, 1.0)
    inverse = state.penalty.compute_information(bread.scale(float(loss.cost.jumps[0]))).inverse
    return QuantileBread(inverse, df, has_ties, None if has_ties else _find_uncertain(rows, window, state, gram))


def _find_uncertain(rows: Dataset, window: _Window, state: SolverState, gram: BlockGram) -> Array | None:
    """Return a mask (p,) of the coefficients that depend on few or noisy rows, of which the window holds too few.

    Row ``i`` contributes ``a_ij = x_i' (X'WX)^-1 e_j`` to coefficient ``j``, which therefore has the effective sample
    size ``sum(a**2)**3 / sum(|a|**3)**2`` (the Berry-Esseen ratio).
    For the contrast of a small group that is about the group's size.
    """
    if rows.nobs * gram.size > MAX_RANK_INVERSION_SIZE:
        return None
    inverse = state.penalty.compute_information(gram).inverse.to_array()

    def sum_powers(chunk: Chunk) -> list[Array]:
        influences = np.abs(chunk.X.matvec(inverse)) * chunk.precision
        frequency = chunk.apply_weights(np.ones(chunk.size)) / chunk.precision
        squares, window_frequency = influences**2, frequency * window.compute_membership(chunk)
        deviations = frequency * np.abs(chunk.columns[RESIDUAL])
        sums = [squares @ frequency, (squares * influences) @ frequency, squares @ window_frequency]
        return [*sums, squares @ deviations, deviations.sum()]

    square_sums, cube_sums, window_sums, deviation_sums, deviation_total = rows.map_reduce(sum_powers, gram.size)
    effective_sizes = square_sums**3 / cube_sums**2
    window_counts = effective_sizes * np.minimum(window_sums / square_sums, window.count / rows.nobs)
    is_minority = effective_sizes < MINORITY_FRACTION * rows.nobs
    is_noisy = deviation_sums / square_sums > NOISE_RATIO * deviation_total / rows.nobs
    is_uncertain = window_counts < np.where(is_noisy, MIN_NOISY_WINDOW_ROWS, np.where(is_minority, MIN_WINDOW_ROWS, 0))
    return is_uncertain if is_uncertain.sum() <= MAX_UNCERTAIN_COUNT else None


def _compute_response(chunk: Chunk) -> Array:
    return chunk.y if chunk.offset is None else chunk.y - chunk.offset


def _is_response_coarse(state: SolverState) -> bool:
    """Return whether the response is discrete, and the fitted values vary by less than the spacing of its values.

    The fit then jumps between those values, even where a continuous predictor leaves the residuals untied.
    """
    sample = state.rows.draw_subsample(SCREENING_ROWS)
    values = np.unique(sample.map_concatenate(_compute_response))
    if not 1 < len(values) < sample.nobs / MIN_ROWS_PER_DISCRETE_VALUE:
        return False
    return bool(sample.map_concatenate(lambda chunk: chunk.X.matvec(state.coef)).std() < np.median(np.diff(values)))


def _compute_membership(residuals: Array, low: float, high: float, tolerance: float) -> Array:
    is_inside = (residuals >= low - tolerance) & (residuals <= high + tolerance)
    return np.where(np.abs(residuals) <= tolerance, INTERPOLATED_WEIGHT, is_inside)


def _find_window(rows: Dataset, loss: PiecewiseLinearLoss, column_count: int) -> _Window:
    """Return the window with equally many nonzero residuals on each side of zero, by Hall and Sheather's bandwidth."""
    q, n = loss.cost.level, rows.nobs
    tolerance = max(
        ZERO_TOLERANCE * loss.bandwidth * rows.nobs / rows.weight_sum, TOLERANCE_MARGIN * compute_min_scale(rows)
    )
    half_fraction = min(compute_hall_sheather_bandwidth(q, n), MAX_TAIL_FRACTION * min(q, 1 - q), MAX_HALF_WINDOW)
    half_count = max(round(n * half_fraction), MIN_HALF_WINDOW_ROWS)
    negative_count, nonpositive_count = rows.map_reduce(
        lambda chunk: [
            chunk.frequency_weighted_sum(chunk.columns[RESIDUAL] < bound) for bound in (-tolerance, tolerance)
        ]
    )
    ranks = np.clip([negative_count - half_count, nonpositive_count + half_count - 1], 0, n - 1)
    low, high = rows.compute_quantiles(lambda chunk: chunk.columns[RESIDUAL], ranks / max(n - 1, 1)).tolist()
    low, high = min(low, 0.0), max(high, 0.0)

    def sum_membership(chunk: Chunk) -> list[float]:
        membership = _compute_membership(chunk.columns[RESIDUAL], low, high, tolerance)
        sums = [chunk.weighted_sum(membership), chunk.weighted_sum(membership * chunk.precision)]
        return [chunk.frequency_weighted_sum(membership), chunk.frequency_weighted_sum(membership > 0), *sums]

    count, inside_count, weight_sum, squared_weight_sum = rows.map_reduce(sum_membership)
    has_ties = inside_count > TIE_RATIO * (2 * half_count + column_count) or high - low <= 2 * tolerance
    return _Window(low, high, tolerance, count, weight_sum**2 / squared_weight_sum, bool(has_ties))


def _sum_window(rows: Dataset, window: _Window, state: SolverState, gram: BlockGram) -> BlockGram:
    """Return Powell's ``X'W diag(f) X`` for a uniform kernel, shrunk toward the pooled density by leverage.

    For a group of rows this is the posterior mean of its density, so a rare level with no row in the window gets
    nearly the pooled one.
    """
    width = window.high - window.low
    fraction = window.count / rows.nobs
    size = len(state.coef)
    inverse = state.penalty.compute_information(gram.scale(fraction / width)).inverse.scale(fraction / width)
    if window.count >= LARGE_WINDOW_ROWS * size and inverse.diagonal is None:
        window_rows = rows.filter(lambda chunk: window.compute_membership(chunk) > 0)
        bread = window_rows.compute_gram(lambda chunk: chunk.apply_weights(window.compute_membership(chunk)))
        ratios = np.linalg.eigvalsh(inverse.left_factor.T @ bread.matvec(inverse.left_factor)) / fraction
        if ratios[0] > 1 / MAX_DENSITY_RATIO and ratios[-1] < MAX_DENSITY_RATIO:
            return bread.scale(1 / width)

    def compute_weights(chunk: Chunk) -> Array:
        prior = PRIOR_ROWS * chunk.X.compute_variances(inverse) * chunk.precision
        return chunk.apply_weights((window.compute_membership(chunk) + prior) / (fraction + prior))

    return rows.compute_gram(compute_weights).scale(fraction / width)


class _Perturbation:
    """Refits with a linear term subtracted from the cost, which is how sampling error enters the subgradient."""

    def __init__(self, loss: PiecewiseLinearLoss, state: SolverState, gram: BlockGram) -> None:
        rows = state.rows
        self._cost = loss.cost
        self._state = state
        self._ridge = np.zeros(gram.size) if state.penalty.ridge is None else state.penalty.ridge
        self._column_rms = np.where(gram.diagonal() == 0, 1.0, np.sqrt(gram.diagonal() / rows.weight_sum))
        self.inverse = gram.add_diagonal(self._ridge * loss.bandwidth + GRAM_JITTER * gram.diagonal()).inverse
        self.weight_variation = (
            rows.map_reduce(lambda chunk: chunk.weighted_sum(np.ones(chunk.size) * chunk.precision)) / rows.weight_sum
        )

    def refit(self, linear: Array) -> Array:
        """Return the coefficients (p,) that minimise the cost less ``linear @ coef``."""
        state, penalty_terms = self._state, PenaltyTerms(self._column_rms, self._ridge, np.zeros(len(linear)), linear)
        with serial_blas:
            result = minimise_piecewise_loss(
                state.rows, self._cost, penalty_terms, state.coef, self.inverse, Control(REFIT_MAXITER, REFIT_TOLERANCE)
            )
        if not result.converged:
            raise ConvergenceError("A refit for the standard errors did not converge. Use cov_type='bootstrap'.")
        return result.coef


def widen_to_rank_intervals(
    loss: PiecewiseLinearLoss, state: SolverState, covariance: Covariance, is_slope: Array
) -> Covariance:
    """Widen ``covariance`` until the Wald interval of each slope holds its rank-inversion interval (Koenker 1994).

    Under ties a slope can jump between a flat fit and a tilted one, which no density shows. Its probability falls
    with the number of rows, and each slope costs two refits, so large problems are not checked.
    """
    if state.rows.nobs * is_slope.sum() > MAX_RANK_INVERSION_SIZE:
        return covariance
    perturbation, q = _Perturbation(loss, state, state.design_gram or state.rows.compute_gram()), loss.cost.level
    score_variance = -np.prod(loss.cost.slopes) * perturbation.weight_variation
    for j in np.flatnonzero(is_slope):
        linear = np.zeros(len(is_slope))
        linear[j] = PERTURBATION * np.sqrt(score_variance / perturbation.inverse.variances[j])
        # Beyond this bound the rows' subgradients cannot balance the linear term, and the cost has no minimum.
        direction = perturbation.inverse.matvec(linear) / (linear[j] * perturbation.inverse.variances[j])
        absolute_sum = state.rows.map_reduce(lambda chunk: chunk.weighted_sum(np.abs(chunk.X.matvec(direction))))  # noqa: B023
        linear[j] = min(linear[j], MAX_PERTURBATION * min(q, 1 - q) * float(loss.cost.jumps[0]) * absolute_sum / 2)
        changes = [(perturbation.refit(sign * linear) - state.coef) / PERTURBATION for sign in (-1, 1)]
        change = max(changes, key=lambda candidate: abs(candidate[j]))
        if (excess := change[j] ** 2 - covariance.variances[j]) > 0:
            covariance = covariance.add_outer_product(change * np.sqrt(excess) / abs(change[j]))
    return covariance


def _estimate_density_with_ties(
    rows: Dataset, loss: PiecewiseLinearLoss, state: SolverState, gram: BlockGram, tolerance: float
) -> Callable[[Chunk], Array]:
    """Return a function that gives each row's equivalent density.

    The model is refitted with each row's quantile moved up and down by `PERTURBATION` standard errors. For a group of
    rows, the two fits are the ends of the distribution-free interval of its quantile. A fit that moves is also
    uncertain by half the spacing of the response's values, whatever the number of rows. One that does not move has
    the density of a response that is spread evenly over that spacing.
    """
    q, jump = loss.cost.level, float(loss.cost.jumps[0])
    perturbation = _Perturbation(loss, state, gram)
    inverse, weight_variation = perturbation.inverse, perturbation.weight_variation

    def compute_shifts(chunk: Chunk) -> Array:
        """Return the change (2, rows) of the quantile level, downward and upward."""
        shift = PERTURBATION * np.sqrt(q * (1 - q) * chunk.X.compute_variances(inverse) * weight_variation)
        return np.minimum(shift, MAX_PERTURBATION * np.array([[q], [1 - q]]))

    shift_sums = rows.map_reduce(lambda chunk: chunk.X.rmatvec(chunk.apply_weights(compute_shifts(chunk))))
    linear_terms = shift_sums * [-jump, jump]
    fits = [perturbation.refit(linear) for linear in linear_terms.T]

    def compute_distances(chunk: Chunk) -> Array:
        distances = np.abs(chunk.X.matvec(fits[1] - fits[0]))
        return np.where(distances > TOLERANCE_MARGIN * tolerance, distances, 0.0)

    values = np.unique(rows.draw_subsample(SPACING_SAMPLE_ROWS).map_concatenate(_compute_response))
    spacings = np.pad(np.diff(values), 1, "edge") if len(values) > 1 else np.zeros(2)
    distance_sum, moved_count = rows.map_reduce(
        lambda chunk: [chunk.frequency_weighted_sum(d := compute_distances(chunk)), chunk.frequency_weighted_sum(d > 0)]
    )
    mean_distance = distance_sum / max(moved_count, 1)
    min_spacing = max(mean_distance, spacings.max()) / MAX_DENSITY_RANGE + tolerance

    def compute_density(chunk: Chunk) -> Array:
        fitted, distances = chunk.X.matvec(state.coef), compute_distances(chunk)
        below, above = (
            spacings[np.searchsorted(values, fitted + side * TOLERANCE_MARGIN * tolerance)] for side in (-1, 1)
        )
        spacing = np.maximum(np.maximum(below, above), min_spacing)
        distances = np.where(distances > 0, np.maximum(distances, MIN_RELATIVE_WIDTH * mean_distance), 0.0)
        widths = np.hypot(distances, PERTURBATION * np.minimum(distances**2 / spacing, spacing))
        return np.minimum(compute_shifts(chunk).sum(axis=0) / widths, 1 / spacing)

    return compute_density
