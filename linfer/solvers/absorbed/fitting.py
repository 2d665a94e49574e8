"""Maximum likelihood with absorbed effects, by IRLS on the coefficients and the effects together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...data.rows import OFFSET, WEIGHTS, Chunk, Dataset, Y
from ...errors import LinferError
from ...linalg.absorbed.design import AbsorbedDesign, accumulate_level_sums
from ...linalg.absorbed.system import EffectSystem
from ...objective.extended_families import ExtendedFamily
from ...objective.losses import HessianType, Likelihood
from ...runtime import Array
from ..estimate import Estimate
from ..irls import ACCEPTABLE_DECREASE, MAX_BACKTRACKS
from ..nuisance import build_shape_nuisance
from ..problem import Problem, SolverOutput
from ..separation import MIN_OUTWARD_STEP, PERFECT_FIT_DEVIANCE
from ..shape import MEAN_COLUMN, maximise_over_shape
from ..start import INITIAL_ETA
from .exclusion import SEPARATED, UninformativeRowsError, check_levels
from .within import AbsorbedDetails, WithinFit, WithinSolver, build_level_graph

REPORT_EXCLUSIONS = "report_exclusions"  # the option under which the caller drops uninformative rows
ROW_STATE = "~row state"  # column (2, rows): the weighted deviance and the last step
RESPONSE = "~response"  # column: the response itself, where the working response replaces it
TOLERANCE_RATIO = 1e-2  # of the projection's final tolerance to ``tol``
MAX_PROJECTION_TOLERANCE = 1e-3  # early steps need no more
MIN_WEIGHT_RATIO = 1e-14  # to the weight at the mean response; keeps the working response finite
CERTIFICATE_RATIO = 1e-6  # a step that moves every other row less than this, relative to the outward ones, separates
SEPARATED_STEP_RATIO = 1e-3  # of the largest outward step; slower rows are left to the next round
MAX_SELECTION_ITERATIONS = 20  # after these, the smoothing parameters are fixed, since they can oscillate
SHAPE_TOLERANCE = 1e-7  # on the unconstrained scale


def solve_absorbed(problem: Problem) -> SolverOutput:
    """Return the fit of the informative rows, or with `REPORT_EXCLUSIONS` raise `UninformativeRowsError`."""
    if not problem.rows.size:
        raise LinferError("No rows are left to fit: each is alone in an absorbed level, or can be fitted perfectly.")
    assert isinstance(problem.loss, Likelihood)
    try:
        graph = build_level_graph(problem.rows, AbsorbedDesign(problem.absorbed))
        check_levels(problem.rows, graph, problem.loss)
        solver = WithinSolver(problem, graph)
        if problem.loss.is_quadratic:
            return solver.solve(problem.rows, TOLERANCE_RATIO * problem.control.tol)
        return _IterativeSolver(problem, solver).run()
    except UninformativeRowsError as error:
        if problem.options.get(REPORT_EXCLUSIONS):
            raise
        classify = error.classify
    kept_rows = problem.rows.filter(lambda chunk: classify(chunk) == 0).materialize()
    estimate, state = solve_absorbed(replace(problem, rows=kept_rows))
    details = estimate.get_details(AbsorbedDetails)
    return replace(estimate, details=replace(details, rank=details.rank + problem.rows.nobs - kept_rows.nobs)), state


@dataclass(frozen=True, eq=False)
class _Point:
    """Coefficients (p,) and effects (m,), or a change of them."""

    design: AbsorbedDesign
    coef: Array
    effects: Array

    def matvec(self, chunk: Chunk) -> Array:
        return chunk.X.matvec(self.coef) + self.design.matvec(chunk.columns, chunk.size, self.effects)

    def compute_eta(self, chunk: Chunk) -> Array:
        return self.matvec(chunk) if chunk.offset is None else self.matvec(chunk) + chunk.offset

    def add(self, other: _Point, multiple: float) -> _Point:
        return _Point(self.design, self.coef + multiple * other.coef, self.effects + multiple * other.effects)


class _Linearization(NamedTuple):
    """The working rows at a point, and the size of the step that led there.

    ``outward_step`` is the largest move of a row towards its bound, and ``other_step`` that of any row elsewhere.
    """

    rows: Dataset
    deviance: float
    decrease: float
    outward_step: float
    other_step: float


class _IterativeSolver:
    """Newton's method with step halving. Any shape is updated after each step."""

    def __init__(self, problem: Problem, within: WithinSolver) -> None:
        assert isinstance(problem.loss, Likelihood)
        self.problem, self.within, self.rows, self.loss = (
            problem,
            within,
            problem.rows,
            problem.loss.with_initial_nuisance(),
        )
        self._mean = self.rows.map_reduce(lambda chunk: chunk.weighted_sum(chunk.y)) / self.rows.weight_sum
        self._auxiliary: Array | None = None

    def run(self) -> SolverOutput:
        control, history = self.problem.control, list[float]()
        point, current = None, self._linearize(self._build_initial_eta(), None, HessianType.EXPECTED)
        tolerance, is_converged = MAX_PROJECTION_TOLERANCE, False
        smoothing, ridge = self.problem.smoothing, np.zeros(self.rows.design.size)
        for iteration in range(control.maxiter):
            solution = self.within.approximate(current.rows, tolerance) if tolerance > control.tol else None
            fit = None if solution else self.within.solve(current.rows, tolerance)
            if fit is not None:
                solution = fit.estimate.coef, fit.effects
                ridge = ridge if smoothing is None else fit.estimate.sp @ smoothing.penalty_diagonals
                if iteration == MAX_SELECTION_ITERATIONS:
                    self.within.problem = self.within.problem.with_fixed_hyperparameters(fit.estimate)
            assert solution is not None
            point, current, step = self._search_line(point, current, _Point(self.within.graph.design, *solution), ridge)
            history.append(current.deviance)
            if step is None and iteration:
                break
            self._check_separation(current, step)
            magnitude = abs(current.deviance) + ridge @ point.coef**2 + ACCEPTABLE_DECREASE * self.rows.weight_sum
            relative_decrease = current.decrease / magnitude if iteration else 1.0
            is_stable = self._update_shape(point) <= max(SHAPE_TOLERANCE, control.tol)
            is_converged = is_stable and tolerance <= control.tol and relative_decrease <= control.tol**2
            if is_converged := is_converged and current.outward_step < MIN_OUTWARD_STEP:
                break
            if self.loss.estimates_nuisance:
                current = self._linearize(point.compute_eta, None)
            tolerance = float(np.clip(relative_decrease / 10, TOLERANCE_RATIO * control.tol, MAX_PROJECTION_TOLERANCE))
        assert point is not None
        if fit is None or not self.loss.has_canonical_link:
            current = self._linearize(point.compute_eta, None, HessianType.EXPECTED)
            fit = self.within.solve(current.rows, tolerance)
        return self._build_output(
            fit, replace(fit.estimate, deviance=current.deviance, history=history, converged=is_converged)
        )

    def _build_initial_eta(self) -> Callable[[Chunk], Array]:
        loss, mean = self.loss, self._mean
        if INITIAL_ETA in self.rows.columns:
            return lambda chunk: chunk.columns[INITIAL_ETA]
        return lambda chunk: loss.compute_initial_eta(chunk.y, mean)

    def _build_constant_point(self) -> _Point:
        """Return the point whose linear predictor gives the mean response at the mean offset."""
        graph, rows = self.within.graph, self.rows
        offset = rows.map_reduce(lambda chunk: chunk.columns[OFFSET].sum()) / rows.size if OFFSET in rows.columns else 0
        effects = np.zeros(graph.design.size)
        effects[graph.leading] = self.loss.compute_null_eta(self._mean) - offset
        return _Point(graph.design, np.zeros(rows.design.size), effects)

    def _linearize(
        self,
        compute_eta: Callable[[Chunk], Array],
        step: _Point | None,
        hessian_type: HessianType = HessianType.CLIPPED_OBSERVED,
    ) -> _Linearization:
        """Return the weighted least squares problem at the linear predictor ``compute_eta``."""
        loss, mean = self.loss, np.array([self._mean])
        null_eta = np.array([loss.compute_null_eta(self._mean)])
        null_weight = loss.compute_derivatives_from_values(mean, null_eta, HessianType.EXPECTED).weight
        assert null_weight is not None
        min_weight = MIN_WEIGHT_RATIO * float(null_weight[0])

        def compute_working_values(chunk: Chunk) -> Array:
            values, eta = np.empty((4, chunk.size)), compute_eta(chunk)
            deviance, score, weight, boundary_distance = loss.compute_derivatives(chunk, eta, hessian_type)
            assert weight is not None
            weight = np.maximum(weight, min_weight)
            values[0], values[1] = eta + score / weight, chunk.apply_weights(weight)
            values[2] = chunk.apply_weights(deviance) if boundary_distance > 0 else np.inf
            values[3] = 0.0 if step is None else step.matvec(chunk)
            return values

        def add_working_columns(partition: Dataset) -> Dataset:
            values = (partition := partition.materialize()).map_concatenate(compute_working_values)
            columns = {Y: values[0], WEIGHTS: values[1], ROW_STATE: values[2:], RESPONSE: partition.columns[Y]}
            return partition.with_columns(columns)

        def summarise_step(chunk: Chunk) -> Array:
            (deviance, change), signs = chunk.columns[ROW_STATE], loss.compute_separation_signs(chunk.columns[RESPONSE])
            outward = signs * change
            is_other = (outward <= 0) & ((signs == 0) | (deviance > PERFECT_FIT_DEVIANCE))
            return np.array(
                [deviance.sum(), chunk.weighted_sum(change**2), outward.max(), (np.abs(change) * is_other).max()]
            )

        rows = self.rows.transform_partitions(add_working_columns, self.rows.design)
        summary = rows.map_reduce(summarise_step, merge=lambda a, b: np.append(a[:2] + b[:2], np.maximum(a[2:], b[2:])))
        return _Linearization(rows, *np.where(np.isnan(summary), np.inf, summary).tolist())

    def _search_line(
        self, point: _Point | None, current: _Linearization, target: _Point, ridge: Array
    ) -> tuple[_Point, _Linearization, _Point | None]:
        """Move from ``point`` to ``target``. Return the new point, its rows, and the step if it descends."""
        if point is None:  # the initial linear predictor is not a point of the model
            point, first = self._build_constant_point(), self._linearize(target.compute_eta, None)
            if np.isfinite(first.deviance) and self.loss.has_canonical_link:
                return target, first, None
            if not np.isfinite((current := self._linearize(point.compute_eta, None)).deviance):
                raise LinferError(
                    f"No effects were found that keep every mean of {self.loss.family!r} in its range. "
                    "Check the offset, or choose another link."
                )
            return (target, first, None) if first.deviance < current.deviance else (point, current, None)
        initial_value = current.deviance + ridge @ point.coef**2
        noise = ACCEPTABLE_DECREASE * (abs(initial_value) + ACCEPTABLE_DECREASE * self.rows.weight_sum)
        step = target.add(point, -1)
        for halving in range(MAX_BACKTRACKS):
            trial_point = point.add(step, 0.5**halving)
            trial = self._linearize(trial_point.compute_eta, step)
            if trial.deviance + ridge @ trial_point.coef**2 <= initial_value + noise:
                return trial_point, trial, step
        return point, current, None

    def _check_separation(self, current: _Linearization, step: _Point | None) -> None:
        """Raise if ``step`` moves some rows towards their bound and no other row, since no estimate then exists."""
        outward_step, loss = current.outward_step, self.loss
        if (
            step is not None
            and outward_step > MIN_OUTWARD_STEP
            and current.other_step < CERTIFICATE_RATIO * outward_step
        ):
            threshold = SEPARATED_STEP_RATIO * outward_step
            raise UninformativeRowsError(
                lambda chunk: SEPARATED * (loss.compute_separation_signs(chunk.y) * step.matvec(chunk) > threshold)
            )

    def _update_shape(self, point: _Point) -> float:
        """Maximise over any estimated shape at the means of ``point``, and return its change."""
        family, rows = self.loss.family, self.rows
        if not (isinstance(family, ExtendedFamily) and family.estimated):
            return 0.0
        rows = rows.with_columns(
            {MEAN_COLUMN: rows.compute_column(lambda chunk: family.link.inverse(point.compute_eta(chunk)))}
        )
        if (start := self._auxiliary) is None:
            deviance = rows.map_reduce(
                lambda chunk: chunk.weighted_sum(family.deviance(chunk.y, chunk.columns[MEAN_COLUMN]))
            )
            start = np.array(
                [family.initial_value, np.log(abs(deviance) / rows.nobs + np.finfo(float).tiny)][: 1 + family.has_scale]
            )
        self._auxiliary = maximise_over_shape(rows, family, start)
        family.check_shape_estimate(self._auxiliary[0])
        self.loss = Likelihood(family.with_unconstrained_shape(self._auxiliary[0]))
        return float(abs(self._auxiliary[0] - start[0]))

    def _build_output(self, fit: WithinFit, estimate: Estimate) -> SolverOutput:
        """Return the last least squares fit as one of the response itself."""
        working_rows, loss = fit.state.rows, self.loss
        offset = working_rows.compute_column(lambda chunk: chunk.columns[OFFSET])
        state = replace(fit.state, rows=self.rows.with_columns({OFFSET: offset}).with_design(working_rows.design))
        estimate = replace(estimate, loss=loss)
        if loss.family.has_correlated_shape:
            lost_information = _compute_lost_shape_information(state.rows, loss, state.coef, state.system)
            state.nuisance, direction = build_shape_nuisance(
                state.rows, loss, state.coef, state.cov_unscaled, lost_information
            )
            estimate.cov_unscaled = estimate.cov_unscaled.add_outer_product(state.basis.to_model_coordinates(direction))
        return estimate, state


def _compute_lost_shape_information(rows: Dataset, loss: Likelihood, coef: Array, system: EffectSystem) -> float:
    """Return the information about a correlated shape that estimating the effects removes."""
    family, absorbed = loss.family, system.graph.design
    assert isinstance(family, ExtendedFamily)

    def add_chunk(sums: Array, chunk: Chunk) -> None:
        mu = family.link.inverse(eta := chunk.compute_eta(coef))
        cross = chunk.apply_weights(family.compute_expected_shape_information(mu)[0] * family.link.slope(eta, mu))
        accumulate_level_sums(sums, absorbed.read(chunk.columns, chunk.size), cross, np.ones((1, chunk.size)))

    return system.compute_quadratic_form(rows.accumulate(lambda: np.zeros((absorbed.size, 1)), add_chunk))
