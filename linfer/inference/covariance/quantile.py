"""Covariances for a piecewise-linear loss, which depend on the density of the residuals at its breaks."""

from __future__ import annotations

import numpy as np

from ...data.rows import WEIGHTS, Chunk, Dataset, Y
from ...errors import LinferError
from ...linalg.blocks import Block, Numbers
from ...linalg.design import Design
from ...linalg.gram import Covariance
from ...objective.piecewise import PiecewiseLinear, PiecewiseLinearLoss
from ...runtime import Array, check_memory
from ...solvers.dispatch import solve_problem
from ...solvers.piecewise import compute_hall_sheather_bandwidth, solve_piecewise_linear
from ...solvers.problem import Problem, SolverState
from ..fit import Fit
from ..records import RobustCovariance
from .equations import EstimatingEquations
from .quantile_density import estimate_bread, widen_to_rank_intervals
from .sandwich import Meat, compute_sandwich

ZERO_RESIDUAL_TOLERANCE = 1e-9  # relative to the mean absolute residual; a smaller one is an interpolated row


class QuantileEquations(EstimatingEquations):
    """The equations of a cost with one break, whose bread comes from `estimate_bread`."""

    def __init__(self, fit: Fit, state: SolverState) -> None:
        super().__init__(fit, state)
        self.inverse_bread, self.df, self._has_ties, self._is_uncertain = estimate_bread(get_piecewise_loss(fit), state)

    def compute_covariance(self, meat: Array) -> Covariance:
        covariance = super().compute_covariance(meat)
        is_checked = self._find_slopes() if self._has_ties else self._is_uncertain
        if is_checked is None or not is_checked.any():
            return covariance
        is_penalised = self.fit.require_training_data("A robust covariance").problem.penalised
        is_checked = is_checked & (self.state.basis.gather(~is_penalised) > 0)
        return widen_to_rank_intervals(get_piecewise_loss(self.fit), self.state, covariance, is_checked)

    def _find_slopes(self) -> Array:
        """Return a mask of the solver's columns that are unpenalised and purely numeric."""
        design = self.fit.spec.design
        is_numeric = np.concatenate([np.full(block.size, block.cells == 1) for block in design.blocks])
        is_intercept = np.arange(design.size) == design.intercept
        is_penalised = self.fit.require_training_data("A robust covariance").problem.penalised
        return self.state.basis.gather(is_numeric & ~is_intercept & ~is_penalised) > 0


def get_piecewise_loss(fit: Fit) -> PiecewiseLinearLoss:
    """Return the fit's loss, with its kernel bandwidth."""
    assert isinstance(fit.estimate.loss, PiecewiseLinearLoss)
    return fit.estimate.loss


def compute_density_covariance(fit: Fit, state: SolverState) -> RobustCovariance:
    """Return the default covariance. A cost with several breaks uses the kernel estimator."""
    if len(get_piecewise_loss(fit).cost.breaks) > 1:
        return compute_kernel_covariance(fit, state)
    return _compute_powell_sandwich(fit, state, "density", QuantileEquations)


def compute_kernel_covariance(fit: Fit, state: SolverState) -> RobustCovariance:
    """Return Powell's sandwich with a normal kernel, as quantreg's ``se="ker"``."""
    return _compute_powell_sandwich(fit, state, "kernel", EstimatingEquations)


def compute_iid_covariance(fit: Fit, state: SolverState) -> RobustCovariance:
    """Return quantreg's ``se="iid"``."""
    return RobustCovariance(
        "iid", state.basis.to_model_covariance(compute_iid_matrix(fit, state)), fit.df_resid_unseparated
    )


def _compute_powell_sandwich(
    fit: Fit, state: SolverState, cov_type: str, equations: type[EstimatingEquations]
) -> RobustCovariance:
    if fit.df_resid_unseparated <= 0:
        return RobustCovariance(cov_type, Covariance(np.full((len(fit.params), 1), np.nan)), np.nan)

    def estimate_meat(_: EstimatingEquations) -> Meat:
        return Meat(cov_type, compute_score_products(get_piecewise_loss(fit), state), fit.df_resid_unseparated)

    return compute_sandwich(fit, state, cov_type, estimate_meat, equations)


def compute_score_products(loss: PiecewiseLinearLoss, state: SolverState) -> Array:
    """Return the covariance (p, p) of the scores. With one break, each has variance ``-slopes[0] * slopes[1]``."""
    slopes = loss.cost.slopes
    if len(slopes) == 2 and state.design_gram is not None and WEIGHTS not in state.rows.columns:
        return -slopes[0] * slopes[1] * state.design_gram.to_array()

    def compute_weights(chunk: Chunk) -> Array:
        squared_scores = (
            np.full(chunk.size, -slopes[0] * slopes[1])
            if len(slopes) == 2
            else loss.cost.slope(chunk.y - chunk.compute_eta(state.coef)) ** 2
        )
        return chunk.apply_weights(squared_scores) * chunk.precision

    return state.rows.compute_gram(compute_weights).to_array()


def compute_iid_matrix(fit: Fit, state: SolverState) -> Covariance:
    """Return ``q (1 - q) s² (X'X)⁻¹`` as in quantreg; the sparsity ``s`` is the slope of sorted residuals near 0."""
    loss = fit.estimate.loss
    rows = state.rows
    column_count = len(state.coef)
    assert isinstance(loss, PiecewiseLinearLoss)
    if len(loss.cost.breaks) > 1 or fit.spec.smooths:
        raise LinferError("cov_type='iid' is for a cost with one break, and no smooths. Use 'kernel'.")
    fit.require_in_memory_data("cov_type='iid'")
    q, n = loss.cost.level, int(rows.nobs)
    residuals = rows.map_concatenate(
        lambda chunk: (chunk.y - chunk.compute_eta(state.coef) - loss.cost.breaks[0]) * chunk.precision
    )
    if n > rows.size:
        check_memory(4 * n, "cov_type='iid' on the repeated rows", "Use 'kernel'.")
        residuals = residuals.repeat(rows.map_concatenate(lambda chunk: chunk.frequency).astype(int))  # type: ignore[arg-type, return-value]
    zero_count = int((np.abs(residuals) <= ZERO_RESIDUAL_TOLERANCE * np.abs(residuals).mean()).sum())
    window_size = max(column_count + 1, int(np.ceil(n * compute_hall_sheather_bandwidth(q, n)))) + 1
    nearest_residuals = np.sort(residuals[np.argsort(np.abs(residuals))[zero_count : zero_count + window_size]])
    sparsity = 0.0 if len(nearest_residuals) == 0 else np.nan
    if len(nearest_residuals) > 1:
        line_design = Design((Block(()), Block((Numbers("rank"),))), 0, materialize=True)
        ranked_rows = Dataset(
            line_design,
            {"rank": np.arange(len(nearest_residuals)) / (n - column_count), Y: nearest_residuals},
            len(nearest_residuals),
        )
        median_regression = Problem(
            ranked_rows,
            PiecewiseLinearLoss(PiecewiseLinear.quantile(0.5)),
            fit.require_in_memory_data("").problem.control,
            select_solver=lambda method: solve_piecewise_linear,
        )
        sparsity = solve_problem(median_regression)[0].coef[1]
    inverse = rows.compute_gram(lambda chunk: chunk.apply_weights(np.ones(chunk.size)) * chunk.precision).inverse
    return inverse.scale(q * (1 - q) * sparsity**2)
