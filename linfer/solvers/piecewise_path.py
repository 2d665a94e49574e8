"""Regularisation paths for piecewise-linear losses. Each point is solved exactly."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..data.rows import Chunk
from ..objective.piecewise import PiecewiseLinearLoss
from ..runtime import Array, check_memory, ignore_float_errors, serial_blas
from .dispatch import solve_problem
from .interior_point import GroupNorm, PenaltyTerms
from .irls import Control
from .path import PathPoint, PenaltySpec
from .piecewise import minimise_piecewise_loss
from .preconditioning import compute_centred_basis
from .problem import Problem
from .standardising import Moments

RELATIVE_RIDGE = 1e-8  # keeps the Gram matrix of collinear columns invertible
ALPHA_MAX_MARGIN = 1.001  # places the first point just above the largest entry alpha
BREAKPOINT_TOLERANCE = 1e-9  # relative to the residual scale; a closer row is on the breakpoint
ALPHA_COUNT = 30  # points on the default grid
ALPHA_MIN_RATIO = 1e-3  # end of a sparse penalty's grid, where rows outnumber columns
ALPHA_MIN_RATIO_WIDE = 3e-2  # the same otherwise
RIDGE_GRID_LIMITS = (0.1, 1e-7)  # ends of a ridge grid, relative to alpha_max over the residual scale
MAX_LINEARISATIONS = 30  # weighted lasso fits for a concave penalty
SLOPE_TOLERANCE = 1e-9  # relative change of the penalty slopes at convergence
PATH_MAXITER = 200  # of the interior-point solver along a path
PATH_TOLERANCE = 1e-8  # its tolerance along a path


class PiecewisePath:
    """The counterpart of `RegularisationPath` for the interior-point solver."""

    @ignore_float_errors
    def __init__(self, problem: Problem, penalty_spec: PenaltySpec) -> None:
        assert isinstance(problem.loss, PiecewiseLinearLoss)
        self.problem = problem
        self.regulariser = penalty_spec.regulariser
        self.weight_sum = problem.rows.weight_sum
        self.basis = compute_centred_basis(problem.rows)
        size, self.penalised_mask = problem.rows.design.size, penalty_spec.weights > 0
        check_memory(6 * size**2, f"A penalised quantile fit of {size:,} columns", "Use fewer columns.")
        self.null_estimate, _ = solve_problem(replace(problem, omitted=self.penalised_mask))
        self.loss, self.null_deviance = problem.loss, self.null_estimate.deviance
        rows, self.coef = (
            problem.rows.with_design(self.basis.design),
            self.basis.apply_centring(self.null_estimate.coef),
        )
        moments = Moments(rows)
        standardization = moments.build_standardization(penalty_spec.weights, penalty_spec.groups, self.basis.noise)
        self.scale, self._column_mask = np.zeros(size), ~self.penalised_mask & ~self.null_estimate.aliased
        self.scale[standardization.columns], self._column_mask[standardization.columns] = standardization.scale, True
        self.rows = rows.with_design(rows.design.select(self._column_mask))
        self.standardization = standardization.restrict(standardization.weights > 0, self._column_mask)
        ridge = (
            np.zeros(size) if problem.smoothing is None else self.null_estimate.sp @ problem.smoothing.penalty_diagonals
        )
        self._ridge, self._column_rms = ridge[self._column_mask], np.sqrt(moments.mean_squares[self._column_mask])
        gram = self.rows.compute_gram()
        self._cov_unscaled = gram.add_diagonal(RELATIVE_RIDGE * gram.diagonal() + self._ridge).inverse
        self._residual_scale = self.null_deviance / (self.weight_sum * self.loss.cost.jumps.sum()) or 1.0
        gradient = self.standardization.transform_gradient(self._compute_null_score()[self.standardization.columns])
        gradient_norms = self.standardization.compute_group_norms(gradient) / self.weight_sum
        entry_alphas = self.regulariser.compute_entry_alpha(gradient_norms, 1.0) / self.standardization.weights
        self.alpha_max = float(entry_alphas.max(initial=0)) * ALPHA_MAX_MARGIN or 1.0

    def _compute_null_score(self) -> Array:
        """Return a subgradient at the null fit. Rows on a breakpoint share the slope that makes the total zero."""
        coef = self.coef[self._column_mask]
        cost = self.loss.cost
        tolerance = BREAKPOINT_TOLERANCE * self._residual_scale

        def compute_chunk_sums(chunk: Chunk) -> list[Array]:
            r = chunk.y - chunk.compute_eta(coef)
            left_slopes = cost.slope(r - tolerance)
            slopes_and_jumps = chunk.apply_weights(np.array([left_slopes, cost.slope(r + tolerance) - left_slopes]))
            return [chunk.X.rmatvec(slopes_and_jumps), slopes_and_jumps.sum(axis=1)]

        sums, (slope_sum, jump_sum) = self.rows.map_reduce(compute_chunk_sums)
        return sums @ [1, np.clip(-slope_sum / jump_sum, 0, 1) if jump_sum else 0]

    def build_alpha_grid(self) -> Array:
        """Return a decreasing grid of ``alpha``. It is shorter than glmnet's, since each point costs a full fit."""
        if self.regulariser.l1_ratio == 0:
            return self.alpha_max / self._residual_scale * np.geomspace(*RIDGE_GRID_LIMITS, ALPHA_COUNT)
        return self.alpha_max * np.geomspace(
            1, ALPHA_MIN_RATIO if self.rows.nobs > len(self._column_mask) else ALPHA_MIN_RATIO_WIDE, ALPHA_COUNT
        )

    @ignore_float_errors
    def solve(self, alpha: float, control: Control | None = None) -> PathPoint | None:
        """Return the fit at ``alpha``, or None if it does not converge.

        A concave penalty is solved as a sequence of weighted lassos (local linear approximation).
        """
        standardization = self.standardization
        coef = self.coef[self._column_mask]
        slopes = None
        group_alphas = alpha * standardization.weights
        for _ in range(MAX_LINEARISATIONS):
            previous_slopes = slopes
            group_norms = standardization.compute_group_norms(standardization.to_standardised(coef))
            slopes = self.regulariser.slope(group_norms, group_alphas)
            if previous_slopes is not None and np.allclose(previous_slopes, slopes, SLOPE_TOLERANCE, 0):
                break
            with serial_blas:
                penalty_terms = self._build_penalty_terms(
                    self.weight_sum * slopes, self.weight_sum * group_alphas * (1 - self.regulariser.l1_ratio)
                )
                coef, history, is_converged = minimise_piecewise_loss(
                    self.rows,
                    self.loss.cost,
                    penalty_terms,
                    coef,
                    self._cov_unscaled,
                    control or Control(PATH_MAXITER, PATH_TOLERANCE),
                )
            if not is_converged:
                return None
        self.coef[self._column_mask] = coef
        deviance = 2 * self.rows.map_reduce(
            lambda chunk: chunk.weighted_sum(self.loss.cost(chunk.y - chunk.compute_eta(coef)))
        )
        shrinkage_factor = (
            1 / (1 + group_alphas.mean() * (1 - self.regulariser.l1_ratio) * 2 * self._residual_scale)
            if len(group_alphas)
            else 1.0
        )
        # The shrinkage factor assumes uncorrelated columns.
        df = self.null_estimate.edf.sum() + np.count_nonzero(coef[standardization.columns]) * shrinkage_factor
        return PathPoint(alpha, self.basis.to_model_coordinates(self.coef), float(deviance), float(df), history)

    def _build_penalty_terms(self, l1: Array, l2: Array) -> PenaltyTerms:
        """Return the penalty terms for the strengths ``l1`` and ``l2``, each with one entry per group."""
        standardization, group_sizes = self.standardization, np.diff(self.standardization.starts)
        penalty_terms = PenaltyTerms(self._column_rms, self._ridge.copy(), *np.zeros((2, len(self._ridge))))
        penalty_terms.ridge[standardization.columns] += np.repeat(l2, group_sizes) * standardization.scale**2
        penalty_terms.lasso[standardization.columns] = (
            np.repeat(np.where(group_sizes == 1, l1, 0.0), group_sizes) * standardization.scale
        )
        for group, (_, transform) in standardization.blocks.items():
            group_slice = slice(standardization.starts[group], standardization.starts[group + 1])
            if l1[group]:
                penalty_terms.norms.append(
                    GroupNorm(
                        standardization.columns[group_slice], transform * standardization.scale[group_slice], l1[group]
                    )
                )
        return penalty_terms
