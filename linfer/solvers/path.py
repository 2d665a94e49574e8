"""Regularisation paths: fits along a sequence of ``alpha``, each warm-started from the previous one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import LinferError
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..linalg.stacked import StackedDesign
from ..objective.losses import HessianType, Loss
from ..objective.regularisers import PrincipalComponents, Regulariser
from ..objective.robust import MEstimatorLoss
from ..runtime import Array, check_memory, ignore_float_errors, serial_blas
from .dispatch import solve_problem
from .estimate import Estimate
from .irls import Control, RowObjective, solve_irls
from .preconditioning import compute_centred_basis
from .problem import Problem
from .smoothing import Smoothing
from .standardising import Moments, RowSpan
from .steps.coordinate_descent import CoordinateDescent, RegularisedPenalty

SCREENING_MIN_COLUMNS = 600  # with more columns than this, only a working set of them is solved for
WIDE_MIN_COLUMNS = 100  # a design is wide if it has more columns than this and than rows
MAX_FLOAT32_ENTRIES = 2e7  # size limit of the single-precision copy of the design
ALPHA_MIN_RATIO = 1e-4  # glmnet's default where rows outnumber the penalised columns
ALPHA_MIN_RATIO_WIDE = 1e-2  # glmnet's default otherwise
ALPHA_COUNT = 100  # glmnet's default grid size
MAX_COMPONENT_FRACTION = 0.8  # limits principal components plus unpenalised columns, relative to the rows
MAX_EXTRAPOLATION = 1.5  # of the warm start, relative to the previous step in alpha
PATH_KKT_TOLERANCE = 1e-3  # relative violation of the optimality conditions allowed along a path
STRICT_KKT_TOLERANCE = 1e-9  # the same for a fit with its own stopping rule
VIOLATION_LIMIT = 100  # violating groups added at once, unless more than this are retained
MIN_PREDICTION_EXTRA_GROUPS = 150  # added beyond the violations at a new alpha
KKT_EXTRA_GROUPS = 30  # added beyond the violations after a failed KKT check
PATH_TOLERANCE = 1e-5  # IRLS tolerance along a path
LARGE_PATH_TOLERANCE = 1.5e-4  # the same where the Hessian is expensive
MIN_TOLERANCE = 1e-7  # lower limit of the IRLS tolerance
NONCONVEX_MAXITER_FACTOR = 10  # non-convex penalties converge slowly
STRICT_DESCENT_TOLERANCE = 1e-24  # of coordinate descent, for a fit with its own stopping rule
SMALL_DESCENT_TOLERANCE = 1e-14  # the same along a path, for a small working set
LARGE_DESCENT_TOLERANCE = 1e-8  # the same for a large working set
SMALL_WORKING_SET_COLUMNS = 150  # the largest working set that counts as small
MAX_DISCRETE_MOVES = 1000  # at one alpha
SEPARATION_DEVIANCE_RATIO = 1e-6  # of the null deviance; a smaller deviance near the boundary indicates separation
MAX_SINGLE_PASS_COLUMNS = 2400  # size limit of a Gram matrix that serves the whole path of a quadratic loss


@dataclass(eq=False)
class PenaltySpec:
    """A regulariser with each column's penalty weight (0 if unpenalised) and, optionally, its group."""

    regulariser: Regulariser
    weights: Array
    groups: Array | None = None


class PathPoint(NamedTuple):
    """The fit at one ``alpha``."""

    alpha: float
    coef: Array  # in the model's coordinates
    deviance: float
    df: float
    history: list[float]


class RegularisationPath:
    """The solver's state along a path. The standardisation and the null model come from the problem's rows only.

    ``free_mask`` marks the unpenalised columns that are not aliased, and ``null_estimate`` is their fit.
    ``penalised_mask`` (p,) marks the penalised columns. ``component_count`` exists only for principal components.
    """

    @ignore_float_errors
    def __init__(self, problem: Problem, penalty_spec: PenaltySpec) -> None:
        self.problem = problem
        self.regulariser = penalty_spec.regulariser
        self.weight_sum = problem.rows.weight_sum
        design = problem.rows.design
        self._class_count = len(design.predictors) + 1 if isinstance(design, StackedDesign) else 0
        base_rows = problem.rows.with_design(design.predictors[0])
        self.basis, size = compute_centred_basis(base_rows), design.size
        self.rows = base_rows.with_design(self.basis.design)
        self.penalised_mask = np.tile(penalty_spec.weights > 0, max(self._class_count - 1, 1))
        self._fixed_start: Array | None = None  # the start at every alpha, for a loss with many local minima
        # For a quadratic loss, one Gram matrix of moderate size serves the whole path.
        is_single_pass = problem.loss.is_quadratic and size <= min(problem.rows.size, MAX_SINGLE_PASS_COLUMNS)
        self._is_screened = self.regulariser.l1_ratio > 0 and size > SCREENING_MIN_COLUMNS and not is_single_pass
        is_wide = not self._is_screened and not self._class_count and size > max(problem.rows.size, WIDE_MIN_COLUMNS)
        with serial_blas:
            self.null_estimate = self._fit_null_model(self.penalised_mask)
            self.loss: Loss = self.null_estimate.loss.with_fixed_nuisance()
            self.free_mask = ~self.penalised_mask & ~self.null_estimate.aliased
            self.coef = np.concatenate(
                [
                    self.basis.apply_centring(class_coef)
                    for class_coef in np.split(self.null_estimate.coef, max(self._class_count - 1, 1))
                ]
            )
            smoothing = problem.smoothing
            self.ridge = np.zeros(size) if smoothing is None else self.null_estimate.sp @ smoothing.penalty_diagonals
            approximation = (
                None
                if self._is_screened or is_wide or self._class_count
                else RowObjective(self.rows, self.loss).evaluate(self.coef.copy(), HessianType.CLIPPED_OBSERVED)
            )
            moments = Moments(self.rows, approximation.gram if approximation and self.loss.is_quadratic else None)
            self.standardization = moments.build_standardization(
                penalty_spec.weights, penalty_spec.groups, self.basis.noise
            )
            self.scale = np.zeros(base_rows.design.size)
            self.scale[self.standardization.columns] = self.standardization.scale
            if self._class_count:
                self._expand_to_all_classes(penalty_spec.groups is not None)
            self._unreduced_problem = (self.rows, self.standardization)
            self._row_span = (
                RowSpan(moments, self.standardization, self.free_mask)
                if is_wide and self.regulariser.l1_ratio == 0
                else None
            )
            if self._row_span is not None:
                self.coef = self._row_span.reduce_vector(self.coef)
                self.ridge = self._row_span.reduce_vector(self.ridge)
                self.rows, self.standardization = self._row_span.rows, self._row_span.standardization
                self.free_mask = self._row_span.free
            if isinstance(self.regulariser, PrincipalComponents):
                moments = Moments(self.rows) if self._row_span else moments
                self.standardization, self.component_count = moments.compute_principal_components(self.standardization)
            self._working_set_mask = np.full(len(self.standardization.weights), not self._is_screened)
            self._build_working_problem(approximation)
            self._entry_alphas = self._compute_entry_alphas()
        self.alpha_max = float(self._entry_alphas.max(initial=0)) or 1.0
        self._last_alpha, self.null_deviance = self.alpha_max, self._approximation.deviance
        self._earlier_point = (self.alpha_max, self.coef.copy(), self._entry_alphas)

    def _expand_to_all_classes(self, is_grouped: bool) -> None:
        """Add coefficients for the reference class, as in glmnet, so that the penalty is symmetric in the classes.

        The reference class's unpenalised coefficients stay at zero.
        """
        size = len(self.scale)
        self.rows = self.rows.with_design(StackedDesign([self.rows.design] * self._class_count))
        self.standardization = self.standardization.replicate(self._class_count, size, is_grouped)
        self.coef, self.free_mask, self.ridge = (
            np.append(np.zeros(size, values.dtype), values) for values in (self.coef, self.free_mask, self.ridge)
        )

    def _fit_null_model(self, penalised: Array) -> Estimate:
        """Fit the unpenalised columns. Smoothing and shape parameters come from the unregularised fit, if it exists."""
        problem, design = self.problem, self.problem.rows.design
        if (problem.smoothing or problem.loss.estimates_nuisance) and 2 * design.dense_size < problem.rows.nobs:
            full_estimate, state = solve_problem(problem)
            if full_estimate.converged and state is not None:
                problem = problem.with_fixed_hyperparameters(full_estimate)
                if (
                    isinstance(full_estimate.loss, MEstimatorLoss)
                    and full_estimate.loss.rho_function.redescends
                    and not self._is_screened
                ):
                    self._fixed_start = self.basis.apply_centring(full_estimate.coef)
        null_estimate, _ = solve_problem(replace(problem, omitted=penalised))
        if null_estimate.separation is not None or not null_estimate.converged:
            raise LinferError(
                "The unpenalised terms alone fit some rows perfectly, as they do where the response is constant, "
                "so no penalty gives finite estimates. Penalise those terms too, or check the response."
            )
        return null_estimate

    def _build_working_problem(self, approximation: QuadraticApproximation | None = None) -> None:
        """Build the objective and the penalty for the unpenalised columns and the groups in the working set."""
        self._column_mask = self.free_mask.copy() if self._is_screened else np.ones(len(self.free_mask), bool)
        self._column_mask[
            self.standardization.columns[np.repeat(self._working_set_mask, np.diff(self.standardization.starts))]
        ] = True
        size = int(self._column_mask.sum())
        check_memory(5 * size**2, f"A penalised fit with {size:,} candidate columns", "Use a stronger, sparse penalty.")
        rows = self.rows.with_design(self.rows.design.select(self._column_mask))
        self._objective = RowObjective(rows, self.loss)
        self._approximation = approximation or self._objective.evaluate(
            self.coef[self._column_mask], HessianType.CLIPPED_OBSERVED
        )
        standardization = self.standardization.restrict(self._working_set_mask, self._column_mask)
        free_indices = np.flatnonzero(self.free_mask[self._column_mask])
        penalty = RegularisedPenalty(
            ridge=self.ridge[self._column_mask],
            regulariser=self.regulariser,
            standardization=standardization,
            weight_sum=self.weight_sum,
        )
        self._step_solver = CoordinateDescent(penalty=penalty, free=free_indices, is_quadratic=self.loss.is_quadratic)

    @cached_property
    def _column_scale(self) -> Array:
        return np.where(self.scale > 0, self.scale, 1.0)

    @cached_property
    def _float32_design(self) -> Array | None:
        """The scaled design in float32, which stays in cache for the KKT checks; None unless it is small and dense."""
        rows, design = self.rows, self.rows.design
        if (
            self._class_count
            or design.sparse
            or design.layout.cells
            or rows.size * design.size > MAX_FLOAT32_ENTRIES
            or not rows.is_in_memory
        ):
            return None
        return rows.map_concatenate(
            lambda chunk: (chunk.X.dense / self._column_scale[design.layout.dense_indices, None]).astype(np.float32)
        )

    def _compute_entry_alphas(self, approximate: bool = False) -> Array:
        """Return, for each group, the ``alpha`` below which it becomes nonzero, given the current fit.

        With ``approximate``, the gradient may be computed in single precision.
        """
        working_rows = self._objective.rows
        standardization = self.standardization
        coef = self.coef[self._column_mask]
        intercept, score = working_rows.design.intercept, self._approximation.score
        curvature = (
            1.0
            if intercept is None
            else self._approximation.gram.diagonal()[intercept]
            / (self.weight_sum * working_rows.design.intercept_value**2)
        )
        if self._is_screened or self._row_span is not None:
            row_scores = working_rows.compute_column(
                lambda chunk: chunk.apply_weights(
                    self.loss.compute_derivatives(chunk, chunk.compute_eta(coef), None).score
                )
            )
            rows, standardization = self._unreduced_problem
            if approximate and self._float32_design is not None and (max_score := np.abs(row_scores).max()):
                score = np.empty((len(self.scale), *row_scores.shape[:-1]))
                dense_indices = rows.design.layout.dense_indices
                scaled_score = self._float32_design @ (row_scores / max_score).T.astype(np.float32)
                score[dense_indices] = (scaled_score.T * (max_score * self._column_scale[dense_indices])).T
            else:
                score = rows.rmatvec(row_scores)
        gradient_norms = (
            standardization.compute_group_norms(standardization.transform_gradient(score[standardization.columns]))
            / self.weight_sum
        )
        return self.regulariser.compute_entry_alpha(gradient_norms, curvature) / standardization.weights

    def build_alpha_grid(self) -> Array:
        """Return glmnet's grid of 100 values down from ``alpha_max``, or the counts of principal components."""
        if isinstance(self.regulariser, PrincipalComponents):
            return np.arange(
                min(self.component_count, max(int(MAX_COMPONENT_FRACTION * self.rows.nobs) - self.free_mask.sum(), 1))
                + 1.0
            )
        min_ratio = (
            ALPHA_MIN_RATIO if self.rows.nobs > self.basis.model.size - self.free_mask.sum() else ALPHA_MIN_RATIO_WIDE
        )
        return self.alpha_max * np.geomspace(1, min_ratio ** (2 - getattr(self.regulariser, "q", 1)), ALPHA_COUNT)

    @ignore_float_errors
    def solve(self, alpha: float, control: Control | None = None) -> PathPoint | None:
        """Return the fit at ``alpha``, or None if it does not converge. Without ``control``, tolerances are looser."""
        if isinstance(self.regulariser, PrincipalComponents):
            alpha = min(alpha, float(self.component_count))
        earlier_alpha, earlier_coef, earlier_entry_alphas = self._earlier_point
        current_point = (self._last_alpha, self.coef.copy(), self._entry_alphas)
        extrapolation = (
            np.clip((self._last_alpha - alpha) / (earlier_alpha - self._last_alpha), 0, MAX_EXTRAPOLATION)
            if earlier_alpha > self._last_alpha
            else 0.0
        )
        with serial_blas:
            # While the active set is constant, coefficients and gradients are nearly linear in alpha.
            self._update_working_set(
                self._entry_alphas + extrapolation * (self._entry_alphas - earlier_entry_alphas),
                alpha,
                is_prediction=True,
            )
            predicted_coef = self.coef + extrapolation * (self.coef - earlier_coef)
            columns = self.standardization.columns
            predicted_coef[columns] *= predicted_coef[columns] * self.coef[columns] > 0  # a coefficient stops at zero
            is_convex_sparse = self.regulariser.convex and self.regulariser.l1_ratio > 0
            history = self._solve_working_problem(
                alpha, control, predicted_coef[self._column_mask] if is_convex_sparse and extrapolation else None
            )
            while self._is_screened and history is not None:  # check the KKT conditions outside the working set
                self._entry_alphas = self._compute_entry_alphas(approximate=control is None)
                if not self._update_working_set(
                    self._entry_alphas, alpha * (1 + (PATH_KKT_TOLERANCE if control is None else STRICT_KKT_TOLERANCE))
                ):
                    break
                history = self._solve_working_problem(alpha, control, None)
        if history is None:
            return None
        self._earlier_point, self._last_alpha = current_point, alpha
        return PathPoint(alpha, self._to_model_coordinates(self.coef), self._deviance, self._compute_df(alpha), history)

    def _update_working_set(self, entry_alphas: Array, alpha: float, is_prediction: bool = False) -> bool:
        """Extend the working set if a group outside it enters at ``alpha``, and return whether it changed.

        The groups with the largest ``entry_alphas`` are added. With ``is_prediction``, zero groups are first removed.
        """
        if not self._is_screened or not (entry_alphas[~self._working_set_mask] > alpha).any():
            return False
        is_active = self.standardization.compute_group_norms(self.standardization.to_standardised(self.coef)) > 0
        # At a given alpha the set only grows, so the search terminates.
        is_retained = is_active if is_prediction else self._working_set_mask
        candidates = np.flatnonzero(~is_retained)
        violation_count = min(int((entry_alphas[candidates] > alpha).sum()), max(is_retained.sum(), VIOLATION_LIMIT))
        added_count = violation_count + (
            max(is_active.sum() // 2, MIN_PREDICTION_EXTRA_GROUPS) if is_prediction else KKT_EXTRA_GROUPS
        )
        self._working_set_mask = is_retained.copy()
        self._working_set_mask[candidates[np.argsort(-entry_alphas[candidates])[:added_count]]] = True
        self._build_working_problem()
        return True

    def _solve_working_problem(
        self, alpha: float, control: Control | None, predicted_coef: Array | None
    ) -> list[float] | None:
        """Minimise over the working set, and return the deviance history, or None if that fails to converge.

        With a discontinuous threshold, IRLS restarts after each discrete move until the objective stops decreasing.
        """
        if control is None:
            tolerance = LARGE_PATH_TOLERANCE if self._objective.reuse_hessian else PATH_TOLERANCE
            maxiter = self.problem.control.maxiter
            is_small = self._column_mask.sum() <= SMALL_WORKING_SET_COLUMNS
            descent_tolerance = SMALL_DESCENT_TOLERANCE if is_small else LARGE_DESCENT_TOLERANCE
        else:
            maxiter = control.maxiter
            tolerance = control.tol
            descent_tolerance = STRICT_DESCENT_TOLERANCE
        irls_control = Control(
            maxiter=maxiter * (1 if self.regulariser.convex else NONCONVEX_MAXITER_FACTOR),
            tol=max(tolerance, MIN_TOLERANCE),
            require_final_hessian=control is not None,
        )
        step_solver = self._step_solver = self._step_solver.with_alpha(alpha, descent_tolerance)
        penalty = step_solver.penalty
        approximation = self._approximation
        best_value = np.inf
        history: list[float] = []
        if self._fixed_start is not None:
            approximation = self._objective.evaluate(self._fixed_start, HessianType.CLIPPED_OBSERVED)
        elif predicted_coef is not None and self.loss.is_quadratic:
            step_solver.warm_start = penalty.standardization.to_standardised(predicted_coef)
        elif predicted_coef is not None and np.isfinite(
            (predicted_approximation := self._objective.evaluate(predicted_coef, approximation.gram)).deviance
        ):
            approximation = predicted_approximation
        for _ in range(MAX_DISCRETE_MOVES):
            try:
                solution = solve_irls(self._objective, step_solver, approximation, irls_control)
            except NotPositiveDefiniteError:
                return None
            value = solution.deviance + penalty.evaluate(solution.coef)
            if not (solution.converged and step_solver.has_converged) or (
                not self.regulariser.convex
                and solution.approximation.near_boundary
                and solution.deviance < SEPARATION_DEVIANCE_RATIO * self.null_deviance
            ):
                return None
            if value >= best_value:  # the approximation overestimated the gain from the last discrete move
                break
            history += solution.history
            best_value = value
            self._approximation = solution.approximation
            self._deviance = solution.deviance
            self.coef[self._column_mask] = solution.coef
            moved_coef = (
                step_solver.find_discrete_move(solution.approximation, solution.coef)
                if self.regulariser.has_discontinuous_threshold and len(penalty.standardization.columns)
                else None
            )
            if moved_coef is None:
                break
            approximation = (
                solution.approximation
                if self.loss.is_quadratic
                else self._objective.evaluate(moved_coef, HessianType.CLIPPED_OBSERVED)
            )
            if not np.isfinite(approximation.deviance):
                break
        step_solver.warm_start = penalty.standardization.to_standardised(self.coef[self._column_mask])
        return history

    def _to_model_coordinates(self, coef: Array) -> Array:
        """Convert a vector or matrix of solver coefficients to the model's coordinates."""
        if self._class_count:
            reference_coef, *other_coefs = np.split(coef, self._class_count)
            return np.concatenate(
                [self.basis.to_model_coordinates(class_coef - reference_coef) for class_coef in other_coefs]
            )
        return self.basis.to_model_coordinates(coef if self._row_span is None else self._row_span.expand_solution(coef))

    def _compute_df(self, alpha: float) -> float:
        """Return the unpenalised degrees of freedom, plus the component count, ridge trace or nonzero count."""
        unpenalised_df = float(self.null_estimate.edf.sum())
        if isinstance(self.regulariser, PrincipalComponents):
            return unpenalised_df + alpha
        if self.regulariser.l1_ratio == 0:
            eigenvalues = self._step_solver.profile_free_coefficients(self._approximation.gram).spectrum[0]
            return unpenalised_df + float((eigenvalues / (eigenvalues + self.weight_sum * alpha)).sum())
        penalised_coef = self.coef[self.standardization.columns]
        return unpenalised_df + np.count_nonzero(
            penalised_coef if penalised_coef.ndim == 1 else penalised_coef.any(axis=1)
        )

    def _build_ridge_diagonal(self) -> Array:
        """Return the diagonal (p,) of the ridge penalty at ``alpha = 1``."""
        diagonal = np.zeros(len(self.free_mask))
        diagonal[self.standardization.columns] = (
            self.weight_sum * self.standardization.weights * self.standardization.scale**2
        )
        return diagonal

    def compute_ridge_strength(self, criterion: str) -> float:
        """Select the ridge's ``alpha`` as a smoothing parameter, by ``criterion``: REML (the evidence) or GCV."""
        if not len(self.standardization.columns):
            return self.alpha_max
        penalty_diagonals, family = np.array([self._build_ridge_diagonal(), self.ridge]), self.loss.family
        smoothing = Smoothing(
            penalty_diagonals, np.array([np.nan, 1.0]), [], criterion, family.has_scale, self.rows.nobs
        )
        estimate, _ = solve_problem(
            Problem(
                self.rows, self.loss, self.problem.control, smoothing, ~self.free_mask & (penalty_diagonals[0] == 0)
            )
        )
        return float(estimate.sp[0])

    @ignore_float_errors
    def compute_posterior_covariance(self, alpha: float) -> Covariance:
        """Return the unscaled posterior covariance at the current fit, under the ridge's normal prior."""
        gram = RowObjective(self.rows, self.loss).evaluate(self.coef, HessianType.EXPECTED).gram
        ridge_diagonal = self._build_ridge_diagonal()
        is_fixed = ~self.free_mask & (ridge_diagonal == 0)
        matrix = gram.add_diagonal(alpha * ridge_diagonal + self.ridge).to_array()[np.ix_(~is_fixed, ~is_fixed)]
        left_factor = np.zeros((len(is_fixed), len(matrix)))
        try:
            left_factor[~is_fixed] = BlockGram(matrix).inverse.left_factor
        except NotPositiveDefiniteError:
            raise LinferError(
                f"A ridge of alpha={alpha:g} is too weak to identify collinear columns. Increase alpha."
            ) from None
        if self._row_span is None:
            return Covariance(self._to_model_coordinates(left_factor))
        # Orthogonal to the row span the posterior equals the prior: add the full prior, and subtract its span part.
        prior = self._row_span.prior / (self.weight_sum * alpha)
        shift = self._row_span.centre + self.basis.intercept_adjustment
        span_factor = self._to_model_coordinates(np.diag(~self.free_mask / np.sqrt(self.weight_sum * alpha)))
        left_factor = self._to_model_coordinates(left_factor)
        intercept_vector, weighted_shift = 1.0 * (np.arange(len(prior)) == self.basis.model.intercept), prior * shift
        right_factor = np.column_stack(
            [left_factor, -span_factor, (shift @ weighted_shift) * intercept_vector - weighted_shift, -intercept_vector]
        )
        return Covariance(
            np.column_stack([left_factor, span_factor, intercept_vector, weighted_shift]), prior, right_factor
        )
