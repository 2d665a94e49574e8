"""Interior-point solver for a sum of hinges ``c max(t - a'b, 0)``, a linear term and a penalty.

Each hinge's residual is split into a positive and a negative part, and has a dual variable in [0, 1]. Mehrotra's
predictor-corrector method follows the central path; each step is one weighted least squares problem.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.rows import Chunk
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram
from ..objective.piecewise import PiecewiseLinear
from ..runtime import Array

MAX_RESTARTS = 8  # runs of the central path, each at a smaller residual scale
RESTART_SCALE_RATIO = 1e-3  # a run that reduces the residual scale this far is followed by another
RELATIVE_NOISE = 1e-14  # relative rounding error of residuals and Gram entries, with a margin
RESPONSE_SAMPLE_SIZE = 200  # responses used to estimate the noise floor
RESIDUAL_SAMPLE_SIZE = 2000  # residuals used to estimate their median
PROXIMAL_STRENGTH = 1e-12  # of the ridge towards the start, relative to the total cost
FEASIBILITY_TOLERANCE = 1e-6  # fraction of the initial dual infeasibility that may remain
FRACTION_TO_BOUNDARY = 0.9995  # keeps the iterates strictly interior
MIN_GROUP_CENTRING = 0.3  # group norms are smoothed by mu, which must therefore decrease gradually
ACCEPTABLE_GAP = 1e-7  # relative to the residual scale: still converged, if the iterations end early
VERTEX_RIDGE = 1e-10  # relative to a column's mean square; selects the nearest of several solutions
CONSTRAINT_RIDGE = 1e10  # relative to a column's mean square; fixes its coefficient at zero
OBJECTIVE_TOLERANCE = 1e-13  # a smaller relative increase is rounding error


class GroupNorm(NamedTuple):
    """The penalty ``strength * norm(matrix @ coef[columns])``."""

    columns: Array
    matrix: Array
    strength: float


@dataclass(eq=False)
class PenaltyTerms:
    """The terms added to the summed cost: ``ridge b² / 2 + lasso |b| + norms - linear b``.

    ``column_rms`` is each column's root mean square, which converts a coefficient to the units of the response.
    """

    column_rms: Array
    ridge: Array
    lasso: Array
    linear: Array
    norms: list[GroupNorm] = field(default_factory=list)

    def evaluate(self, coef: Array) -> float:
        norms = sum(norm.strength * np.linalg.norm(norm.matrix @ coef[norm.columns]) for norm in self.norms)
        return float(self.ridge @ coef**2 / 2 + self.lasso @ np.abs(coef) + norms - self.linear @ coef)

    def scale(self, factor: float) -> PenaltyTerms:
        """Return the terms multiplied by ``factor``, for a subsample with that fraction of the total weight."""
        norms = [norm._replace(strength=norm.strength * factor) for norm in self.norms]
        return PenaltyTerms(self.column_rms, self.ridge * factor, self.lasso * factor, self.linear * factor, norms)


class InteriorPointResult(NamedTuple):
    """The coefficients, the duality gap at each iteration (on the deviance scale), and the convergence flag."""

    coef: Array
    history: list[float]
    converged: bool


def solve_interior_point(
    rows: Chunk, cost: PiecewiseLinear, penalty_terms: PenaltyTerms, coef: Array, maxiter: int, tol: float
) -> InteriorPointResult:
    """Minimise ``cost`` summed over ``rows``, plus ``penalty_terms``, starting from ``coef``.

    Stop when the mean duality gap is at most ``tol`` times a typical residual. ``maxiter`` applies to each restart.
    """
    problem, history = _HingeProblem(rows, cost, penalty_terms), list[float]()
    residual_scale = problem.compute_residual_scale(coef)
    # Residuals far smaller than the initial ones have lost precision, so the solver restarts at their scale.
    for _ in range(MAX_RESTARTS):
        if not residual_scale:
            break
        coef, is_converged = _follow_central_path(problem, coef, residual_scale, maxiter, tol, history)
        previous_scale, residual_scale = residual_scale, problem.compute_residual_scale(coef)
        if not is_converged:
            return InteriorPointResult(coef, history, False)
        if residual_scale > RESTART_SCALE_RATIO * previous_scale:
            break
    return InteriorPointResult(coef, history or [0.0], True)


class _HingeProblem:
    """The hinges of a problem: one per row and breakpoint, followed by one per lasso-penalised coefficient."""

    def __init__(self, rows: Chunk, cost: PiecewiseLinear, penalty_terms: PenaltyTerms) -> None:
        self.rows = rows
        self.cost = cost
        self.penalty_terms = penalty_terms
        self.X = rows.X
        weights, self.lasso_indices = rows.apply_weights(np.ones(rows.size)), np.flatnonzero(penalty_terms.lasso)
        self.row_hinge_count, self.column_rms = (
            len(cost.breaks) * rows.size,
            penalty_terms.column_rms[self.lasso_indices],
        )
        self.costs = np.append(
            np.outer(cost.jumps, weights), 2 * penalty_terms.lasso[self.lasso_indices] / self.column_rms
        )
        self.linear = penalty_terms.linear + cost.slopes[0] * self.X.rmatvec(weights) - penalty_terms.lasso
        abs_responses = np.abs(rows.y[:: rows.size // RESPONSE_SAMPLE_SIZE + 1])
        # The median of the nonzero magnitudes, or zero if there are none.
        median_response = np.sort(abs_responses[abs_responses > 0])[np.count_nonzero(abs_responses) // 2 :][:1].sum()
        self.noise_floor = RELATIVE_NOISE * median_response
        self.total_row_cost = self.costs[: self.row_hinge_count].sum()

    def compute_residuals(self, coef: Array) -> Array:
        """Return ``t - a'b`` for each hinge."""
        return np.append(
            self.rows.y - self.rows.compute_eta(coef) - self.cost.breaks[:, None],
            -self.column_rms * coef[self.lasso_indices],
        )

    def compute_residual_scale(self, coef: Array) -> float:
        """Return the median magnitude of the nonzero residuals, or zero for an exact fit."""
        abs_residuals = np.abs(self.compute_residuals(coef))
        abs_residuals = abs_residuals[
            abs_residuals > RELATIVE_NOISE * (np.abs(coef) @ self.penalty_terms.column_rms) + self.noise_floor
        ]
        return (
            float(np.median(abs_residuals[:: len(abs_residuals) // RESIDUAL_SAMPLE_SIZE + 1]))
            if len(abs_residuals)
            else 0.0
        )

    def evaluate(self, coef: Array) -> float:
        """Return the summed cost plus the penalty terms."""
        residuals = self.rows.y - self.rows.compute_eta(coef)
        return float(self.rows.weighted_sum(self.cost(residuals))) + self.penalty_terms.evaluate(coef)

    def matvec(self, change: Array) -> Array:
        """Return ``A @ change``, where ``A`` has the row ``a`` for each hinge."""
        eta_change = self.X.matvec(change)
        return (
            eta_change
            if len(self.costs) == len(eta_change)
            else np.append(np.tile(eta_change, len(self.cost.breaks)), self.column_rms * change[self.lasso_indices])
        )

    def _sum_by_row(self, v: Array) -> Array:
        """Sum the hinge values ``v`` over the breakpoints of each data row."""
        return (
            v[: self.row_hinge_count]
            if self.row_hinge_count == self.rows.size
            else v[: self.row_hinge_count].reshape(-1, self.rows.size).sum(axis=0)
        )

    def rmatvec(self, v: Array) -> Array:
        """Return ``A' v``."""
        out = self.X.rmatvec(self._sum_by_row(v))
        out[self.lasso_indices] += self.column_rms * v[self.row_hinge_count :]
        return out

    def compute_gram(self, weights: Array, ridge: Array) -> BlockGram:
        """Return ``A' diag(weights) A + diag(ridge)``, with a small relative ridge for stability."""
        gram = self.rows.design.compute_gram(self.X.compute_gram_blocks(self._sum_by_row(weights)))
        diagonal = ridge + RELATIVE_NOISE * gram.diagonal()
        diagonal[self.lasso_indices] += self.column_rms**2 * weights[self.row_hinge_count :]
        return gram.add_diagonal(diagonal)


def _follow_central_path(
    problem: _HingeProblem, start: Array, residual_scale: float, maxiter: int, tol: float, history: list[float]
) -> tuple[Array, bool]:
    """Run predictor-corrector iterations from ``start``, and return the coefficients and whether they converged.

    ``mu`` is the cost-weighted mean complementarity product. Each iteration appends its gap to ``history``.
    """
    penalty_terms = problem.penalty_terms
    costs = problem.costs
    coef = start.copy()
    # This proximal term is too weak to move a linear programme's optimum, but keeps every step finite.
    proximal_ridge = PROXIMAL_STRENGTH * problem.total_row_cost * penalty_terms.column_rms**2 / residual_scale
    residuals, mu = problem.compute_residuals(coef), residual_scale
    interior_offset = mu + 2 * mu**2 / (np.hypot(residuals, 2 * mu) + np.abs(residuals))
    positive, negative = interior_offset + np.maximum(residuals, 0), interior_offset + np.maximum(-residuals, 0)
    dual = mu / negative
    slack = mu / positive
    groups = _SmoothedGroupNorms(penalty_terms.norms)
    relative_costs, infeasibility = costs / (2 * costs.sum()), 1.0
    has_common_step = bool(penalty_terms.ridge.any() or penalty_terms.norms)
    for _ in range(maxiter):
        mu = float(relative_costs @ (positive * slack + negative * dual))
        history.append(mu * 4 * costs.sum())
        if mu <= tol * residual_scale and infeasibility < FEASIBILITY_TOLERANCE:
            break
        scaling_diagonal = 1 / (positive / slack + negative / dual)
        weights = costs * scaling_diagonal
        gram = problem.compute_gram(weights, penalty_terms.ridge + proximal_ridge)
        negative_gradient = problem.linear - penalty_terms.ridge * coef - proximal_ridge * (coef - start)
        gram = groups.add_derivatives(gram, negative_gradient, coef, mu)

        def compute_direction(positive_target: Array, negative_target: Array) -> tuple[Any, ...]:
            """Return the Newton directions and step lengths, given each part's target change at the current duals."""
            target_difference = negative_target - positive_target
            change = gram.solve(problem.rmatvec(costs * dual + weights * target_difference) + negative_gradient)  # noqa: B023
            dual_step = scaling_diagonal * (target_difference - problem.matvec(change))  # noqa: B023
            positive_step = positive_target + positive * dual_step / slack  # noqa: B023
            negative_step = negative_target - negative * dual_step / dual  # noqa: B023
            primal_ratio = max(-(positive_step / positive).min(), -(negative_step / negative).min())  # noqa: B023
            dual_ratio = max(-(dual_step / dual).min(), (dual_step / slack).max())  # noqa: B023
            lengths = [FRACTION_TO_BOUNDARY / max(ratio, FRACTION_TO_BOUNDARY) for ratio in (primal_ratio, dual_ratio)]
            return (
                change,
                dual_step,
                positive_step,
                negative_step,
                *([min(lengths)] * 2 if has_common_step else lengths),
            )

        try:
            _, dual_step, positive_step, negative_step, primal_length, dual_length = compute_direction(
                -positive, -negative
            )
            predicted_mu = relative_costs @ (
                (positive + primal_length * positive_step) * (slack - dual_length * dual_step)
                + (negative + primal_length * negative_step) * (dual + dual_length * dual_step)
            )
            min_centring = MIN_GROUP_CENTRING if penalty_terms.norms else 0.0
            target_mu = mu * max((predicted_mu / mu) ** 3, min_centring)
            # The second-order correction is unreliable after a short predictor step.
            corrector_weight = min(primal_length, dual_length, 0.5) * 2
            change, dual_step, positive_step, negative_step, primal_length, dual_length = compute_direction(
                (target_mu + corrector_weight * positive_step * dual_step) / slack - positive,
                (target_mu - corrector_weight * negative_step * dual_step) / dual - negative,
            )
        except NotPositiveDefiniteError:
            break
        if not np.isfinite(primal_length + dual_length + change.sum()):
            break
        groups.update_duals(coef, primal_length * change, mu)
        coef = coef + primal_length * change
        positive, negative = positive + primal_length * positive_step, negative + primal_length * negative_step
        dual, slack = dual + dual_length * dual_step, slack - dual_length * dual_step
        infeasibility = infeasibility * (1 - dual_length)
    is_converged = mu <= max(tol, ACCEPTABLE_GAP) * residual_scale and infeasibility < FEASIBILITY_TOLERANCE
    is_active = (positive + negative) < residual_scale * np.minimum(dual, slack)
    if is_converged:
        coef = _refine_to_vertex(problem, coef, is_active, groups.find_zero_columns(coef, np.sqrt(mu * residual_scale)))
    return coef, is_converged


def _refine_to_vertex(problem: _HingeProblem, coef: Array, is_active: Array, zero_columns: list[int]) -> Array:
    """Return the nearest point at which the active hinges are exactly zero, or ``coef`` if that point is worse.

    Entries of ``coef`` in ``zero_columns`` or with an active lasso hinge are set to zero in place.
    """
    zero_columns = [*zero_columns, *problem.lasso_indices[is_active[problem.row_hinge_count :]]]
    coef[zero_columns] = 0
    mean_squares, refined_coef = problem.penalty_terms.column_rms**2, coef
    ridge = VERTEX_RIDGE * mean_squares
    ridge[zero_columns] = CONSTRAINT_RIDGE * mean_squares[zero_columns]
    try:
        gram = problem.compute_gram(1.0 * is_active, ridge)
        for _ in range(2):
            refined_coef = refined_coef + gram.solve(
                problem.rmatvec(np.where(is_active, problem.compute_residuals(refined_coef), 0.0))
            )
            refined_coef[zero_columns] = 0
    except NotPositiveDefiniteError:
        return coef
    initial_objective = problem.evaluate(coef)
    return (
        refined_coef
        if problem.evaluate(refined_coef) <= initial_objective + OBJECTIVE_TOLERANCE * abs(initial_objective)
        else coef
    )


class _SmoothedGroupNorms:
    """Euclidean norms smoothed by ``mu``, each with a dual vector in the unit ball (Chan, Golub and Mulet 1999)."""

    def __init__(self, norms: list[GroupNorm]) -> None:
        self.norms, self.duals = norms, [np.zeros(len(norm.matrix)) for norm in norms]

    def add_derivatives(self, gram: BlockGram, negative_gradient: Array, coef: Array, mu: float) -> BlockGram:
        """Return ``gram`` plus the Hessian of the norms, and update ``negative_gradient`` in place."""
        if not self.norms:
            return gram
        matrix = gram.to_array()
        for (columns, transform, strength), dual in zip(self.norms, self.duals, strict=True):
            group_coef = transform @ coef[columns]
            smoothed_norm = np.sqrt(group_coef @ group_coef + mu**2)
            dual_outer = np.outer(dual, group_coef / smoothed_norm)
            group_hessian = np.eye(len(group_coef)) - (dual_outer + dual_outer.T) / 2
            matrix[np.ix_(columns, columns)] += strength / smoothed_norm * transform.T @ group_hessian @ transform
            negative_gradient[columns] -= strength / smoothed_norm * group_coef @ transform
        return BlockGram(matrix)

    def update_duals(self, coef: Array, change: Array, mu: float) -> None:
        """Update the dual vectors for the step ``change`` from ``coef``, and project them onto the unit ball."""
        for (columns, transform, _), dual in zip(self.norms, self.duals, strict=True):
            group_coef, step = transform @ coef[columns], transform @ change[columns]
            smoothed_norm = np.sqrt(group_coef @ group_coef + mu**2)
            dual[:] = (group_coef + step - dual * (group_coef @ step) / smoothed_norm) / smoothed_norm
            dual /= max(float(np.linalg.norm(dual)), 1)

    def find_zero_columns(self, coef: Array, tolerance: float) -> list[int]:
        """Return the column indices of the groups whose norm is below ``tolerance``."""
        return [
            j
            for columns, transform, _ in self.norms
            if np.linalg.norm(transform @ coef[columns]) < tolerance
            for j in columns
        ]
