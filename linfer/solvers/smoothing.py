"""The smooths' penalties, and the selection of their smoothing parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ..errors import LinferError
from ..linalg.factorization import NotPositiveDefiniteError
from ..linalg.gram import QuadraticApproximation
from ..objective.penalties import Penalty, SmoothingPenalty
from ..runtime import Array
from ..smooths.kernel import KernelSmoother
from . import newton
from .criteria import CRITERIA, PenalisedSolution, SmoothnessCriterion
from .estimate import SmoothingEstimate
from .preconditioning import Reparameterization

LOG_SP_RANGE = 22.0  # search radius in log sp, around the value at which penalty and data have equal weight
TINY = 1e-300  # keeps divisors and arguments of logarithms positive
MAX_TARGET_CYCLES = 20  # alternations between matching target ``df`` and optimising the other ``sp``
LOG_SP_TOLERANCE = 1e-7  # those alternations stop at a smaller change in ``log sp``
UNDAMPED_ROUNDS, DAMPING_BASE = 25, 0.6  # later updates are damped geometrically
GRADIENT_TOLERANCE = 1e-6  # stopping rule of the Newton search in ``log sp``
RESTART_MIN_COLUMNS, RESTART_LOG_SP_OFFSET = 20, 4  # larger penalties are checked for a second local minimum
MAX_ROOT_ITERATIONS, ROOT_TOLERANCE = 100, 1e-9  # stopping rule when matching a target ``df``


class BackfitOptions(NamedTuple):
    """The terms to backfit: a column mask for each spline, and the kernel smoothers.

    ``callback`` is called after each cycle with its number, the model's coefficients, the deviance and the relative
    change.
    """

    terms: list[Array]
    kernels: list[KernelSmoother]
    callback: Callable[[int, Array, float, float], None] | None = None


@dataclass(frozen=True, eq=False)
class Smoothing:
    """Diagonal penalties whose smoothing parameters ``sp`` are fixed, set by a target ``df``, or estimated.

    Attributes
    ----------
    penalty_diagonals
        The diagonal of each penalty, shape (penalties, columns).
    fixed_sp
        Each penalty's ``sp``, or NaN if it is not fixed.
    targets
        For each smooth with a ``df``: its penalty indices, and the degrees of freedom of its penalised columns.
    constraints
        Matrix ``A`` of the shape constraints ``A coef >= 0``. The selection of ``sp`` ignores them.
    backfit
        If set, the model is fitted by backfitting.
    """

    penalty_diagonals: Array
    fixed_sp: Array
    targets: list[tuple[Array, float]] = field(default_factory=list)
    criterion: str = "reml"
    has_scale: bool = False
    nobs: float = 0
    constraints: Array | None = None
    backfit: BackfitOptions | None = None

    @property
    def penalised(self) -> Array:
        """Mask of the columns that some penalty or kernel smoother identifies."""
        kernel_masks = [kernel.columns for kernel in self.backfit.kernels] if self.backfit else []
        return np.any([self.penalty_diagonals[self.fixed_sp != 0].any(axis=0), *kernel_masks], axis=0)

    @property
    def free(self) -> Array:
        """Mask of the penalties whose ``sp`` the criterion selects."""
        is_free = np.isnan(self.fixed_sp)
        for penalties, _ in self.targets:
            is_free[penalties] = False
        return is_free

    def build_criterion(self) -> SmoothnessCriterion:
        return CRITERIA[self.criterion](self.penalty_diagonals, self.has_scale, self.nobs)

    def reparameterize(self, basis: Reparameterization) -> Smoothing:
        """Return the penalties, constraints and column masks in the coordinates of ``basis``."""
        constraints, backfit = self.constraints, self.backfit
        if constraints is not None:
            if constraints[:, basis.null_space.aliased].any():
                raise LinferError(
                    "The linear part of a monotone, convex or concave smooth cannot be estimated. Either another term "
                    "contains the same variable and should be removed, or the variable separates the response."
                )
            constraints = basis.transform_contrasts(constraints)
        if backfit is not None:
            kernels = [kernel._replace(columns=basis.gather(kernel.columns) > 0) for kernel in backfit.kernels]
            backfit = backfit._replace(terms=[basis.gather(term) > 0 for term in backfit.terms], kernels=kernels)
        penalty_diagonals = basis.gather(self.penalty_diagonals)
        return replace(self, penalty_diagonals=penalty_diagonals, constraints=constraints, backfit=backfit)

    def append(self, other: Smoothing) -> Smoothing:
        """Return the penalties of these columns, followed by those of another linear predictor."""
        return replace(
            self,
            penalty_diagonals=block_diag(self.penalty_diagonals, other.penalty_diagonals),
            fixed_sp=np.append(self.fixed_sp, other.fixed_sp),
            targets=self.targets + [(indices + len(self.fixed_sp), df) for indices, df in other.targets],
        )

    def with_fixed_smoothness(self, fitted: SmoothingEstimate) -> Smoothing:
        """Return the same penalties with ``sp`` and any bandwidths fixed at their ``fitted`` values."""
        backfit = self.backfit
        if backfit is not None:
            kernels = [
                kernel._replace(bandwidth=bandwidth, is_cross_validated=False)
                for kernel, bandwidth in zip(backfit.kernels, fitted.bandwidths, strict=True)
            ]
            backfit = BackfitOptions(backfit.terms, kernels)
        return replace(self, fixed_sp=fitted.sp, targets=[], backfit=backfit)

    def select_penalty(
        self, approximation: QuadraticApproximation, previous: Penalty, optimise: bool = True
    ) -> SmoothingPenalty:
        """Return the penalty for ``approximation``, searching from ``previous``.

        If ``optimise`` is false, targets are matched but the criterion is not minimised.
        """
        if not np.isnan(self.fixed_sp).any():
            return SmoothingPenalty(self.fixed_sp @ self.penalty_diagonals, sp=self.fixed_sp)
        start, lower, upper = self.compute_search_range(approximation.gram.diagonal())
        update_count = 0
        if isinstance(previous, SmoothingPenalty):
            start, update_count = np.log(previous.sp), previous.update_count
        log_sp = np.where(np.isnan(self.fixed_sp), start, np.log(self.fixed_sp))
        is_free = self.free & self.penalty_diagonals.any(axis=1)
        for _ in range(MAX_TARGET_CYCLES if self.targets else 1):
            previous_log_sp = log_sp.copy()
            for penalty_indices, df in self.targets:
                log_sp[penalty_indices] += self._solve_target_df(
                    df, penalty_indices, approximation, log_sp, lower, upper
                )
            if is_free.any() and optimise and approximation.deviance > 0:
                log_sp[is_free] = self._minimise_criterion(
                    approximation, log_sp, is_free, lower, upper, may_restart=not update_count
                )
            if np.abs(np.nan_to_num(log_sp - previous_log_sp)).max() < LOG_SP_TOLERANCE:
                break
        if update_count >= UNDAMPED_ROUNDS:  # the IRLS weights and ``sp`` can oscillate
            damping = DAMPING_BASE ** (update_count - UNDAMPED_ROUNDS + 1)
            log_sp = np.where(np.isnan(self.fixed_sp), start + (log_sp - start) * damping, log_sp)
        sp = np.exp(log_sp)
        return SmoothingPenalty(sp @ self.penalty_diagonals, sp=sp, update_count=update_count + 1)

    def match_targets(self, approximation: QuadraticApproximation, sp: Array) -> Array:
        """Return ``sp`` with the entries of the smooths that have a ``df`` solved for it."""
        return self.select_penalty(approximation, SmoothingPenalty(sp @ self.penalty_diagonals, sp=sp), False).sp

    def compute_search_range(self, gram_diagonal: Array) -> tuple[Array, Array, Array]:
        """Return the initial value and the bounds of each ``log sp``, from the diagonal (p,) of ``X'WX``."""
        is_penalised = self.penalty_diagonals > 0
        log_ratios = np.log(
            np.where(is_penalised, gram_diagonal + TINY, 1) / np.where(is_penalised, self.penalty_diagonals, 1)
        )
        median_log_ratio = np.array(
            [np.median(row[mask]) if mask.any() else 0.0 for row, mask in zip(log_ratios, is_penalised, strict=True)]
        )
        data_traces = is_penalised @ gram_diagonal + TINY
        start = np.log(data_traces / (self.penalty_diagonals.sum(axis=1) + TINY))  # as in mgcv
        lower = np.minimum(median_log_ratio - LOG_SP_RANGE, start)
        upper = np.where(is_penalised, log_ratios, -np.inf).max(axis=1).clip(median_log_ratio) + LOG_SP_RANGE
        return start, lower, upper

    def _minimise_criterion(
        self,
        approximation: QuadraticApproximation,
        log_sp: Array,
        is_free: Array,
        lower: Array,
        upper: Array,
        may_restart: bool,
    ) -> Array:
        """Return the ``log_sp[is_free]`` that minimises the criterion between ``lower`` and ``upper``."""
        criterion = self.build_criterion()

        def evaluate_criterion(point: Array) -> newton.ValueGradientHessian:
            full_log_sp = log_sp.copy()
            full_log_sp[is_free] = point
            try:
                value, gradient, hessian = criterion.evaluate(approximation, full_log_sp)
            except NotPositiveDefiniteError:
                return np.inf, np.zeros(len(point)), np.eye(len(point))
            return value, gradient[is_free], hessian[is_free][:, is_free]

        minimiser = newton.minimise_in_box(
            evaluate_criterion, log_sp[is_free], lower[is_free], upper[is_free], gtol=GRADIENT_TOLERANCE
        )
        if may_restart and (self.penalty_diagonals[is_free] > 0).sum(axis=1).max() > RESTART_MIN_COLUMNS:
            # High-frequency signal can give the criterion a second local minimum at much smaller ``sp``.
            restart = log_sp[is_free] - RESTART_LOG_SP_OFFSET
            if evaluate_criterion(restart)[0] < evaluate_criterion(minimiser)[0]:
                return newton.minimise_in_box(
                    evaluate_criterion, restart, lower[is_free], upper[is_free], gtol=GRADIENT_TOLERANCE
                )
        return minimiser

    def _solve_target_df(
        self,
        df: float,
        penalty_indices: Array,
        approximation: QuadraticApproximation,
        log_sp: Array,
        lower: Array,
        upper: Array,
    ) -> float:
        """Return the shift of ``log_sp[penalty_indices]`` that gives their columns ``df`` degrees of freedom.

        Uses Newton's method, safeguarded by bisection.
        """
        column_count, shift = self.penalty_diagonals[penalty_indices].any(axis=0).sum(), 0.0
        min_shift, max_shift = (lower - log_sp)[penalty_indices].max(), (upper - log_sp)[penalty_indices].min()
        for _ in range(MAX_ROOT_ITERATIONS):
            shifted_log_sp = log_sp.copy()
            shifted_log_sp[penalty_indices] += shift
            solution = PenalisedSolution(approximation, np.exp(shifted_log_sp)[:, None] * self.penalty_diagonals)
            excess = column_count - solution.trace[penalty_indices].sum() - df
            if abs(excess) < ROOT_TOLERANCE or max_shift - min_shift < ROOT_TOLERANCE:
                break
            min_shift, max_shift = (shift, max_shift) if excess > 0 else (min_shift, shift)
            shift += excess / (
                solution.trace[penalty_indices].sum() - solution.double_trace[penalty_indices][:, penalty_indices].sum()
            )
            shift = shift if min_shift < shift < max_shift else (min_shift + max_shift) / 2
        return shift
