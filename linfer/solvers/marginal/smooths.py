"""The `MarginalLikelihood` of an additive model, in which all the coefficients are at their mode."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...data.rows import Chunk, Dataset
from ...linalg.factorization import NotPositiveDefiniteError
from ...linalg.gram import Covariance
from ...linalg.stacked import sum_pair_products
from ...objective.classification import Softmax
from ...objective.distributions.base import Distribution
from ...objective.losses import HessianType, Likelihood
from ...objective.penalties import SmoothingPenalty
from ...runtime import Array
from ..irls import Control, RowObjective, Solution, SolverStatus, solve_irls, stop_at_boundary
from ..smoothing import Smoothing
from ..steps.newton import StepSolver
from .dispersion import sum_conditional_likelihood
from .likelihood import MarginalEvaluation, MarginalLikelihood
from .optimiser import minimise_criterion
from .row_terms import compute_row_terms

WORKING_CONTROL = Control(30, 1e-4)  # of the fit that selects ``sp`` by the working model, as a start
MAX_MODE_ITERATIONS, MODE_TOLERANCE = 50, 1e-6  # the criterion is corrected for the remaining step, to first order
MAX_SEARCH_ITERATIONS = 100
EXCLUSION_RIDGE = 1e12  # relative to the Gram diagonal; removes the columns that ML does not integrate out
MIN_APPROXIMATED_ROWS = 1000  # from here, the search ends with a Newton step of up to 0.05 standard errors
APPROXIMATE_TOLERANCE = 0.05**2  # the decrease of that step; the error that it leaves is under 0.01 standard errors
SLOPE_SAMPLE_ROWS, MIN_ROWS_TO_SAMPLE = 16_000, 80_000  # on that many rows, the slopes of log|H| are nearly negligible
MAX_SAMPLED_COLUMNS = 500  # the sample cannot represent more
MAX_SAMPLE_INFORMATION_ERROR = (
    0.25  # relative, in any direction; a larger one means that the sample lacks influential rows
)
MAX_TARGET_ROUNDS, LOG_SP_TOLERANCE = 20, 1e-4  # for alternately matching df= and estimating the other parameters


@dataclass(eq=False)
class SmoothEvaluation(MarginalEvaluation):
    """An `Evaluation` with the coefficients' ``mode``, and its derivatives (p, size) in the relative coordinates."""

    mode: Solution
    mode_slopes: Array
    forces: Array
    likelihood: SmoothLikelihood

    @cached_property
    def average_information(self) -> Array:
        ridge, likelihood = self.mode.step_solver.penalty.ridge, self.likelihood
        assert ridge is not None
        prior_slopes = np.divide(self.forces, ridge, np.zeros(self.forces.shape), where=likelihood.is_penalised)
        products = self.forces @ (prior_slopes.T - self.mode_slopes[:, likelihood.layout.variances])
        return likelihood.convert_average_information(self, products, self.forces @ self.mode.coef)

    def predict_mode(self, point: Array) -> Array:
        """Return the coefficients at ``point``: a Newton step under its penalty, corrected for its shape."""
        likelihood, approximation = self.likelihood, self.mode.approximation
        shape, (sp, ridge) = likelihood.layout.shape, likelihood.unpack_smoothness(point)
        shape_change = self.jacobian[shape, shape] @ (point - self.point)[shape]
        change = StepSolver(SmoothingPenalty(ridge, sp=sp)).compute_step(approximation).change
        return approximation.coef + change + self.mode_slopes[:, shape] @ shape_change.clip(-1, 1)


class SmoothOptimum(NamedTuple):
    """The selected ``sp`` and ``loss``, with the last ``evaluation``, whose ``point`` may be a short step away."""

    sp: Array
    loss: Any
    evaluation: SmoothEvaluation

    def complete(self, solution: Solution, smoothing: Smoothing) -> Solution:
        """Return the final ``solution`` with the original ``smoothing``, which tells which ``sp`` were selected."""
        return replace(solution, step_solver=replace(solution.step_solver, smoothing=smoothing))


class SmoothLikelihood(MarginalLikelihood):
    """REML or maximum likelihood on ``rows``, starting from the fit ``start``, which has the loss ``loss``.

    With ``may_sample``, the slopes of ``log|H|`` on many rows come from a sample that represents their information.
    """

    def __init__(self, rows: Dataset, smoothing: Smoothing, loss: Any, start: Solution, may_sample: bool) -> None:
        diagonal = start.approximation.gram.diagonal()
        super().__init__(smoothing, loss, smoothing.criterion == "reml", np.abs(diagonal), rows.nobs)
        self.rows, self._exclusion_ridge = rows, EXCLUSION_RIDGE * np.abs(diagonal) * ~self.is_integrated
        self._slope_sample = _draw_representative_sample(rows, loss, start) if may_sample else None

    def evaluate(self, point: Array, previous: SmoothEvaluation) -> SmoothEvaluation | None:
        """Return the criterion at ``point``, or None where it is not defined."""
        try:
            return self.evaluate_from(point, previous.predict_mode(point), previous.mode.coef)
        except NotPositiveDefiniteError:
            return None

    def evaluate_from(self, point: Array, *starts: Array) -> SmoothEvaluation | None:
        """Find the mode from the first of the coefficients ``starts`` that is in the domain, and evaluate there."""
        (sp, ridge), objective = self.unpack_smoothness(point), RowObjective(self.rows, self.build_loss(point))
        for start in starts:
            if np.isfinite((approximation := objective.evaluate(start, HessianType.OBSERVED)).deviance):
                step_solver = StepSolver(SmoothingPenalty(ridge, sp=sp))
                mode = solve_irls(
                    objective,
                    step_solver,
                    approximation,
                    Control(MAX_MODE_ITERATIONS, MODE_TOLERANCE),
                    stop_at_boundary,
                )
                return self.evaluate_at_mode(point, mode) if mode.converged else None
        return None

    def evaluate_at_mode(self, point: Array, mode: Solution) -> SmoothEvaluation | None:
        """Return the criterion and its gradient. ``mode`` has the observed weights from before its last step."""
        layout, scale, coef = self.layout, self.layout.get_scale(point), mode.coef
        sp, ridge = self.unpack_smoothness(point)
        information = integrated = mode.approximation.gram.add_diagonal(ridge)
        if not self.is_integrated.all():
            integrated = information.add_diagonal(self._exclusion_ridge)
        traces, forces, variance_information = self.differentiate_smooths(sp, ridge, coef, integrated.inverse)
        value, auxiliary_gradient, auxiliary_information, coef_slopes, shape_slope, shape_force = self._sum_rows(
            point, mode, integrated.inverse.compress_for_rows()
        )
        penalty, prior_precisions = ridge @ coef**2, ridge + self._exclusion_ridge
        value += penalty / scale + coef_slopes @ (coef - mode.approximation.coef)
        value += integrated.compute_log_determinant() - np.log(prior_precisions[prior_precisions > 0]).sum()
        integrated_count = self.rows.nobs - self.df  # of the coefficients that have a flat prior
        value -= integrated_count * np.log(2 * np.pi * scale)

        mode_forces = np.zeros((len(coef), layout.size))
        mode_forces[:, layout.variances], mode_forces[:, layout.shape] = forces.T, shape_force[:, None]
        mode_slopes = information.solve(mode_forces)
        gradient, auxiliary = coef_slopes @ mode_slopes, slice(layout.shape.start, layout.scale.stop)
        gradient[layout.variances] += traces - forces @ coef / scale
        gradient[auxiliary] += auxiliary_gradient
        gradient[layout.shape] += shape_slope
        gradient[layout.scale] -= penalty / scale + integrated_count
        expected = self.embed_information(traces, variance_information)
        expected[auxiliary, auxiliary] = auxiliary_information
        if not np.isfinite(value + gradient.sum()):
            return None
        converted = self.convert_derivatives(point, value, gradient, expected)
        return SmoothEvaluation(**vars(converted), mode=mode, mode_slopes=mode_slopes, forces=forces, likelihood=self)

    def _sum_rows(self, point: Array, mode: Solution, inverse: Covariance) -> list[Any]:
        """Return the totals of the `RowTerms`, with those by row multiplied by ``X'``."""
        loss, shifted_losses, coef = self.build_loss(point), self.list_shifted_losses(point), mode.coef
        scale, sample = self.layout.get_scale(point), self._slope_sample

        def sum_slopes(chunk: Chunk) -> list[Any]:
            variances = chunk.X.compute_variances(inverse)
            terms = compute_row_terms(loss, shifted_losses, scale, chunk, chunk.compute_eta(coef), variances)
            shape_force = np.zeros(len(coef)) if terms.shape_scores is None else chunk.X.rmatvec(terms.shape_scores)
            return [*terms.likelihood, chunk.X.rmatvec(terms.eta_slopes), terms.shape_slope, shape_force]

        def sum_likelihood(chunk: Chunk) -> list[Any]:
            eta = chunk.compute_eta(coef)
            deviance = chunk.weighted_sum(loss.compute_derivatives(chunk, eta, None).value)
            return sum_conditional_likelihood(loss.family, scale, chunk, loss.family.link.inverse(eta), deviance)

        totals = list((sample or self.rows).map_reduce(sum_slopes, self.rows.design.get_variance_width(inverse)))
        if sample is None:
            return totals
        has_auxiliary = self.layout.has_shape or self.layout.has_scale
        likelihood = self.rows.map_reduce(sum_likelihood) if has_auxiliary else [mode.deviance, *totals[1:3]]
        ratio = (
            self.rows.weight_sum / sample.weight_sum
        )  # the shape's force has mean zero, so the sample cannot give it
        return [*likelihood, ratio * totals[3], ratio * totals[4], np.zeros(len(coef))]


def _draw_representative_sample(rows: Dataset, loss: Likelihood, start: Solution) -> Dataset | None:
    """Return a sample of many ``rows`` that has their information in every direction, or None."""
    if rows.size < MIN_ROWS_TO_SAMPLE or rows.design.size > MAX_SAMPLED_COLUMNS:
        return None
    sample, gram = rows.draw_subsample(SLOPE_SAMPLE_ROWS), start.approximation.gram
    sample_gram = RowObjective(sample, loss).evaluate(start.coef, HessianType.CLIPPED_OBSERVED).gram
    root = start.step_solver.compute_information(gram).inverse.left_factor
    difference = sample_gram.scale(rows.weight_sum / sample.weight_sum).matvec(root) - gram.matvec(root)
    return sample if np.linalg.norm(root.T @ difference, 2) < MAX_SAMPLE_INFORMATION_ERROR else None


class SoftmaxLikelihood(SmoothLikelihood):
    """The criterion of a multinomial model, in which a row's weight is the matrix ``W = diag(p) - p p'``.

    For the covariance ``V`` of a row's linear predictors, ``log|H|`` has the gradient ``W (diag(V) - 2 V p)`` in them.
    """

    def _sum_rows(self, point: Array, mode: Solution, inverse: Covariance) -> list[Any]:
        loss, coef = self.loss, mode.coef
        assert isinstance(loss, Softmax)

        def sum_chunk(chunk: Chunk) -> list[Any]:
            eta, roots = chunk.compute_eta(coef), chunk.X.matvec(inverse.left_factor)
            probabilities = loss.compute_probabilities(eta)[1:]
            projections = np.einsum("kji,ji->ki", roots, probabilities)
            slopes = probabilities * np.einsum("kji,kji->ji", roots, roots - 2 * projections[:, None])
            slopes -= probabilities * slopes.sum(axis=0)
            deviance = chunk.weighted_sum(loss.compute_derivatives(chunk, eta, None).value)
            return [deviance, chunk.X.rmatvec(chunk.apply_weights(slopes))]

        deviance, coef_slopes = self.rows.map_reduce(sum_chunk, 2 * len(coef))
        return [deviance, np.zeros(0), np.zeros((0, 0)), coef_slopes, 0.0, np.zeros(len(coef))]


class DistributionLikelihood(SmoothLikelihood):
    """The criterion of a `Distribution`, which differentiates its own weights."""

    def _sum_rows(self, point: Array, mode: Solution, inverse: Covariance) -> list[Any]:
        loss, coef = self.loss, mode.coef
        assert isinstance(loss, Distribution)

        def sum_chunk(chunk: Chunk) -> Array:
            covariances = sum_pair_products(chunk.X.matvec(inverse.left_factor))
            return chunk.X.rmatvec(
                chunk.apply_weights(loss.compute_determinant_slopes(chunk, chunk.compute_eta(coef), covariances))
            )

        slopes = self.rows.map_reduce(sum_chunk, 2 * len(coef))
        return [mode.deviance, np.zeros(0), np.zeros((0, 0)), slopes, 0.0, np.zeros(len(coef))]


def select_smoothness(
    rows: Dataset, smoothing: Smoothing, loss: Any, start: Solution, control: Control
) -> SmoothOptimum | None:
    """Return the ``sp`` and shape that maximise the marginal likelihood.

    ``start`` is a fit with the working model's ``sp``. The ``sp`` of a smooth with ``df=`` is matched in turn. None
    means that Laplace's approximation has no regular optimum: the fit is exact, or a Hessian is nearly singular.
    """
    penalty, optimum = start.step_solver.penalty, None
    if not isinstance(penalty, SmoothingPenalty):
        return None
    sp = penalty.sp
    try:
        for _ in range(MAX_TARGET_ROUNDS):
            has_observed_weights = optimum is None and loss.has_canonical_link
            optimum = _maximise_likelihood(rows, smoothing, loss, start, sp, control, has_observed_weights)
            if optimum is None or not smoothing.targets:
                break
            start, loss = optimum.evaluation.mode, optimum.evaluation.likelihood.build_loss(optimum.evaluation.point)
            sp = smoothing.match_targets(
                RowObjective(rows, loss).evaluate(start.coef, HessianType.EXPECTED), optimum.sp
            )
            if np.nanmax(np.abs(np.log(sp / optimum.sp))) < LOG_SP_TOLERANCE:
                break
    except NotPositiveDefiniteError:
        return None
    return optimum


def _maximise_likelihood(
    rows: Dataset, smoothing: Smoothing, loss: Any, start: Solution, sp: Array, control: Control, is_mode: bool
) -> SmoothOptimum | None:
    """Search from ``sp``, of which only the free entries vary. ``is_mode`` says that ``start`` needs no refit."""
    is_free = smoothing.free & smoothing.penalty_diagonals.any(axis=1)
    is_approximate = rows.nobs >= MIN_APPROXIMATED_ROWS and control.tol >= Control.tol
    likelihood_type = SoftmaxLikelihood if isinstance(loss, Softmax) else SmoothLikelihood
    likelihood = (DistributionLikelihood if isinstance(loss, Distribution) else likelihood_type)(
        rows, replace(smoothing, fixed_sp=np.where(is_free, np.nan, sp)), loss, start, is_approximate
    )
    scale = (start.deviance + start.step_solver.penalty.evaluate(start.coef)) / likelihood.df
    point = likelihood.pack_parameters(np.zeros(likelihood.layout.size), sp, scale)
    first = likelihood.evaluate_at_mode(point, start) if is_mode else likelihood.evaluate_from(point, start.coef)
    if first is None:
        return None
    tolerance = APPROXIMATE_TOLERANCE if is_approximate else control.tol
    last, _, status = minimise_criterion(
        likelihood.evaluate, first, tolerance, MAX_SEARCH_ITERATIONS, lambda target, last: replace(last, point=target)
    )
    if status is not SolverStatus.CONVERGED:
        return None
    return SmoothOptimum(likelihood.unpack_smoothness(last.point)[0], likelihood.build_final_loss(last.point), last)
