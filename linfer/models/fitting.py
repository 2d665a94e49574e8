"""Execution of one ``fit`` call: from model data and validated options to results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..data.frames import Frame
from ..errors import ConvergenceError, LinferError, format_list, warn
from ..formula.builder import Formula
from ..formula.limits import DESIGN_COPY_COUNT
from ..formula.spec import FormulaSpec, Spec
from ..inference import selection
from ..inference.covariance.choice import compute_robust_covariance
from ..inference.fit import Fit
from ..inference.fit_warnings import collect_warnings
from ..inference.model_kind import ModelKind
from ..inference.records import CovarianceChoice, PenaltyInfo, TrainingData
from ..inference.tuning import PathTuner
from ..linalg.nonlinear_design import NonlinearDesign
from ..linalg.stacked import StackedDesign
from ..objective.distributions.base import Distribution
from ..objective.losses import Loss
from ..objective.regularisers import GroupLasso, Regulariser
from ..progress import progress_context
from ..results.factory import create_results
from ..results.penalised import PathResults
from ..results.terms import BackfitIteration
from ..runtime import Array, check_memory
from ..solvers.aliasing import TermColumns
from ..solvers.dispatch import solve_each_response, solve_problem
from ..solvers.estimate import Estimate
from ..solvers.irls import Control
from ..solvers.problem import Instruments, Problem, SolverState
from ..solvers.smoothing import Smoothing
from .basis_dimension import select_basis_dimensions
from .penalty_weights import as_regulariser, build_penalty_weights
from .preparation import InMemoryData, ModelData, PartitionedData
from .smoothing import build_stacked_smoothing

Fits = Fit | dict[Any, Fit]  # one fit, or fits keyed by response name or quantile


@dataclass(eq=False)
class FitOptions:
    """Validated options of one ``fit`` call, and the methods that run it.

    Attributes
    ----------
    prepare
        Rebuilds the `ModelData` from a formula with different basis dimensions.
    criterion
        Smoothing criterion as passed in ``smoothing=``; None selects REML.
    options
        Solver-specific options, such as the step and seed of a gradient method.
    ridge
        Strength of a ridge penalty on the unstandardised columns, excluding the intercept.
    """

    kind: ModelKind
    loss: Loss
    control: Control
    prepare: Callable[..., ModelData]
    method: str = "irls"
    criterion: str | None = None
    covariance: CovarianceChoice = field(default_factory=CovarianceChoice)

    options: dict[str, Any] = field(default_factory=dict)
    ridge: float | None = None
    data_source: InMemoryData | PartitionedData | None = None

    def fit_responses(
        self,
        model_data: ModelData,
        penalty: Any,
        start_params: Any,
        callback: Callable[[BackfitIteration], Any] | None = None,
    ) -> Fits:
        """Return the fit, or a dict of fits by response name if there are several responses."""
        response_count = len(model_data.spec.response.names)
        with progress_context(not model_data.rows.is_in_memory):
            if penalty is not None:
                return _key_by_response(self._fit_penalised(model_data, as_regulariser(penalty)))
            _check_unpenalised_fit(model_data, start_params)
            if (
                response_count > 1
                and not (
                    model_data.spec.smooths
                    or model_data.spec.groupings
                    or model_data.spec.absorbed
                    or model_data.spec.first_stage
                )
                and self.method == "irls"
            ):
                return _key_by_response([self._attach_robust_covariance(fit) for fit in self._fit_jointly(model_data)])
            fits = []
            for response_index in range(response_count):
                response_data = _select_response(model_data, response_index)
                problem = self._build_problem(response_data)
                output = solve_problem(
                    _with_start(_with_callback(problem, response_data, callback), response_data, start_params)
                )
                fit = self._build_fit(response_data, problem, *output)
                _, fit = self._select_basis_dimensions(response_data, response_index, fit, callback)
                fits.append(self._attach_robust_covariance(fit))
            return _key_by_response(fits)

    def _fit_jointly(self, model_data: ModelData) -> list[Fit]:
        """Return a least squares fit of each response, from shared passes."""
        outputs = solve_each_response(self._build_problem(model_data), len(model_data.spec.response.names))
        return [self._build_fit(_select_response(model_data, index), *output) for index, output in enumerate(outputs)]

    def _fit_penalised(self, model_data: ModelData, regulariser: Regulariser) -> list[Fit]:
        """Return one penalised fit per response. Responses are fitted jointly only under `GroupLasso`."""
        response_count = len(model_data.spec.response.names)
        fits = []
        for response_index in (
            [None] if isinstance(regulariser, GroupLasso) or response_count == 1 else range(response_count)
        ):
            response_data = self._prepare_penalised(model_data, response_index)
            problem = self._build_problem(response_data)
            penalty_spec = build_penalty_weights(response_data.spec, regulariser)
            estimate, penalty_info = selection.build_selected_estimate(self.kind, problem, penalty_spec)
            fits += self._split_by_response(response_data, problem, estimate, penalty_info)
        return fits

    def fit_path(self, model_data: ModelData, regulariser: Regulariser, alphas: Any, frame: Frame) -> PathResults:
        """Fit the regularisation path of ``regulariser`` over ``alphas``."""
        response_names = model_data.spec.response.names
        if len(response_names) > 1 and not isinstance(regulariser, GroupLasso):
            raise LinferError(
                f"fit_path with several responses requires GroupLasso; got {type(regulariser).__name__}. "
                "Fit a separate path for each response."
            )
        path_data = self._prepare_penalised(model_data, None)
        problem, penalty_spec = self._build_problem(path_data), build_penalty_weights(path_data.spec, regulariser)

        def build_results(alpha: float | str, rule: str) -> Any:
            estimate, penalty_info = selection.build_penalised_estimate(self.kind, problem, penalty_spec, alpha, rule)
            return finalize_results(
                _key_by_response(self._split_by_response(path_data, problem, estimate, penalty_info))
            )

        is_multi_predictor = isinstance(path_data.rows.design, StackedDesign)
        outer_labels = (path_data.spec.response.levels or [])[1:] if is_multi_predictor else response_names
        labels = (
            pd.MultiIndex.from_product([outer_labels, path_data.spec.names])
            if is_multi_predictor or len(outer_labels) > 1
            else pd.Index(path_data.spec.names)
        )
        return PathResults(
            PathTuner(self.kind, problem, penalty_spec, alphas), path_data.model_frame, frame, labels, build_results
        )

    def _build_problem(self, model_data: ModelData) -> Problem:
        """Build the solver's `Problem`, including smoothing or ridge penalties."""
        spec, rows, has_scale = model_data.spec, model_data.rows, self.loss.family.has_scale
        specs = [spec] * len(rows.design.predictors)
        if isinstance(self.loss, Distribution):
            specs = [spec.parts[parameter.part] for parameter in self.loss.parameters]
        smoothing = build_stacked_smoothing(specs, self.criterion, self.method, has_scale, rows.nobs)
        if self.ridge is not None:
            ridge_diagonal = 1.0 * (np.arange(len(spec.names)) != spec.design.intercept)
            smoothing = Smoothing(penalty_diagonals=ridge_diagonal[None], fixed_sp=np.array([self.ridge]))
        return Problem(
            rows,
            self.loss,
            self.control,
            smoothing,
            None,
            specs[0].get_rounding_errors(model_data.model_frame.columns),
            self.method,
            self.options,
            _describe_terms(specs[0]),
            [grouping.effects for grouping in spec.groupings],
            self.kind.select_solver,
            [grouping.effects for grouping in spec.absorbed],
            _describe_instruments(spec),
        )

    def _build_fit(self, model_data: ModelData, problem: Problem, estimate: Estimate, state: SolverState | None) -> Fit:
        """Build a `Fit` from the solver's estimate and final state."""
        if isinstance(design := model_data.spec.design, NonlinearDesign):
            # Inference uses the Jacobian at the estimate.
            model_data = model_data.with_nonlinear_design(design.with_params(estimate.coef))
            problem = replace(problem, rows=model_data.rows)
        training_data = TrainingData(
            model_data.model_frame, problem, state, self.covariance, model_data.distinct, model_data.snapshot
        )
        return Fit(
            self.kind,
            model_data.spec,
            estimate,
            model_data.counts,
            problem.rows.nobs,
            problem.method,
            data=training_data,
        )

    def _select_basis_dimensions(
        self, model_data: ModelData, response_index: int, fit: Fit, callback: Any = None
    ) -> tuple[ModelData, Fit]:
        """Return ``fit`` with the basis dimension selected for any smooth that does not specify ``k``."""

        def fit_with_dimensions(dimensions: dict[str, list[int]], previous: Fit | None) -> tuple[ModelData, Fit]:
            assert isinstance(model_data.source, Formula)
            resized_data = self.prepare(model_data.source.with_basis_dimensions(dimensions))
            response_data, initial_eta = _select_response(resized_data, response_index), None
            if previous and not (self.loss.is_quadratic or previous.estimate.separation or previous.has_stacked_design):
                initial_eta = previous.rows.compute_column(previous.compute_eta)
            problem = self._build_problem(response_data)
            output = solve_problem(_with_callback(problem, response_data, callback).with_initial_eta(initial_eta))
            return response_data, self._build_fit(response_data, problem, *output)

        return (
            select_basis_dimensions(model_data, fit, fit_with_dimensions)
            if fit.spec.smooths and not fit.spec.parts
            else (model_data, fit)
        )

    def _prepare_penalised(self, model_data: ModelData, response_index: int | None) -> ModelData:
        """Return the model data for a penalised fit of one response, or of all if ``response_index`` is None.

        Unspecified basis dimensions come from the unpenalised fit, provided that there are more than two observations
        per column.
        """
        if model_data.spec.smooths and response_index is None and len(model_data.spec.response.names) > 1:
            raise LinferError("GroupLasso with several responses does not support smooths. Use bs() terms.")
        has_adaptive_basis = any(smooth.max_k != smooth.k for smooth in model_data.spec.smooths.values())
        if has_adaptive_basis and 2 * len(model_data.spec.names) < model_data.rows.nobs:
            response_data = _select_response(model_data, response_index or 0)
            problem = self._build_problem(response_data)
            fit = self._build_fit(response_data, problem, *solve_problem(problem))
            return self._select_basis_dimensions(response_data, response_index or 0, fit)[0]
        return model_data if response_index is None else _select_response(model_data, response_index)

    def _split_by_response(
        self, model_data: ModelData, problem: Problem, estimate: Estimate, penalty_info: PenaltyInfo
    ) -> list[Fit]:
        """Split a penalised estimate into one `Fit` per response."""
        response_count = len(model_data.spec.response.names)
        solutions = (
            [selection.extract_response(problem, estimate, k) for k in range(response_count)]
            if response_count > 1
            else [(problem, estimate)]
        )
        return [
            replace(self._build_fit(_select_response(model_data, k), *solution, None), penalty_info=penalty_info)
            for k, solution in enumerate(solutions)
        ]

    def _attach_robust_covariance(self, fit: Fit) -> Fit:
        """Return ``fit`` with the requested robust covariance, if there is one and the fit converged."""
        robust = compute_robust_covariance(fit, self.covariance) if fit.estimate.converged else None
        return fit if robust is None else replace(fit, robust=robust, statistics={})


def _check_unpenalised_fit(model_data: ModelData, start_params: Any) -> None:
    """Raise if the model is too wide to fit without a penalty, or if ``start_params`` cannot apply."""
    design, remedy = model_data.rows.design, "Use fewer columns, or a penalty such as Lasso()."
    check_memory(DESIGN_COPY_COUNT * design.size * design.dense_size, f"A fit of {design.size:,} columns", remedy)
    if len(model_data.spec.response.names) > 1 and start_params is not None:
        raise LinferError("start_params cannot be used with several responses, which are fitted without iteration.")


def _with_start(problem: Problem, model_data: ModelData, start_params: Any) -> Problem:
    """Return ``problem`` with the user's ``start_params``, which have a column for each of several predictors."""
    if start_params is None:
        return problem
    columns = [start_params]
    if isinstance(design := problem.rows.design, StackedDesign):
        is_frame = hasattr(start_params, "columns")
        columns = [start_params[name] for name in start_params] if is_frame else list(np.atleast_1d(start_params).T)
        if np.ndim(start_params) != 2 or len(columns) != len(design.predictors):
            raise LinferError("start_params must have the shape of params: one column per non-reference class.")
    coef = np.concatenate([resolve_start_params(column, model_data.spec.names) for column in columns])
    return problem.with_initial_coef(coef)


def _with_callback(
    problem: Problem, model_data: ModelData, callback: Callable[[BackfitIteration], Any] | None
) -> Problem:
    """Return ``problem`` with the user's ``callback`` for each backfitting cycle."""
    if callback is None or problem.smoothing is None or problem.smoothing.backfit is None:
        return problem

    def report_cycle(number: int, coef: Array, deviance: float, change: float) -> None:
        callback(BackfitIteration(number, deviance, change, coef, model_data))

    backfit = problem.smoothing.backfit._replace(callback=report_cycle)
    return replace(problem, smoothing=replace(problem.smoothing, backfit=backfit))


def _describe_terms(spec: Spec) -> list[TermColumns]:
    """Return the term structure used to choose among aliased columns; empty if no factor is categorical."""
    if not isinstance(spec, FormulaSpec):
        return []
    categorical = {name for name, factor in spec.factors.items() if factor.levels is not None}
    return [
        TermColumns(
            term.columns, frozenset(term.factors), not categorical.isdisjoint(term.factors), term.reference_columns
        )
        for term in (spec.terms if categorical else ())
    ]


def _describe_instruments(spec: Spec) -> Instruments | None:
    if (stage := spec.first_stage) is None:
        return None
    endogenous = spec.find_columns_outside(stage)
    return Instruments(
        stage.design, stage.find_columns_outside(spec), endogenous, np.array(spec.names)[endogenous].tolist()
    )


def _key_by_response(fits: list[Fit]) -> Fits:
    """Return the only fit, or a dict of ``fits`` keyed by response name."""
    return {fit.spec.response.names[0]: fit for fit in fits} if len(fits) > 1 else fits[0]


def finalize_results(fits: Any) -> Any:
    """Build the results for ``fits`` and emit their warnings. Raise `ConvergenceError` if any did not converge."""
    results, all_fits = create_results(fits), list(fits.values()) if isinstance(fits, dict) else [fits]
    for fit in all_fits:
        if not fit.estimate.converged:
            raise ConvergenceError(fit.kind.explain_nonconvergence(fit), results)
    for category, message in dict.fromkeys(warning for fit in all_fits for warning in collect_warnings(fit)):
        warn(message, category)
    return results


def resolve_start_params(start_params: Any, names: list[str]) -> Array:
    """Return ``start_params`` (a sequence, dict or Series) as an array of shape (p,) in the order of ``names``."""
    if isinstance(start_params, dict | pd.Series):
        start = pd.Series(start_params)
        start_params = start.reindex(names).fillna(0) if set(start.index) == set(names) else None
    try:
        values = np.asarray(start_params, float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape != (len(names),) or not np.isfinite(values).all():
        raise LinferError(f"start_params must contain a finite number for each of {format_list(names)}.")
    return values


def _select_response(model_data: ModelData, response_index: int) -> ModelData:
    """Return ``model_data`` restricted to the response at ``response_index``."""
    spec, rows = model_data.spec, model_data.rows
    if len(spec.response.names) == 1:
        return model_data
    spec = replace(spec, response=replace(spec.response, factors=[spec.response.factors[response_index]]))
    return replace(model_data, spec=spec, rows=rows.select_response(response_index))
