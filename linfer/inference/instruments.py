"""Diagnostics of two-stage least squares. Each is a Wald test in an auxiliary regression, with the fit's covariance."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from ..data.rows import Dataset
from ..errors import LinferWarning
from ..formula.expressions import Expression
from ..formula.factors import Factor
from ..formula.response import Response
from ..formula.syntax import escape_name
from ..linalg.blocks import Block, Numbers
from ..runtime import Array
from ..solvers.dispatch import solve_problem
from ..solvers.problem import Problem, SolverOutput
from ..solvers.two_stage import RESIDUAL_KEY, FirstStage, build_auxiliary_problem
from .covariance.choice import compute_robust_covariance
from .distributions import compute_f_quantile
from .fit import Fit
from .model_kind import MODEL_KINDS
from .wald import Test, test_columns

REAL_ROOT_TOLERANCE = 1e-6  # a smaller relative imaginary part is rounding error
MAX_ROOT = 1e10  # in standard errors; a larger root is one at infinity


def _list_stages(fit: Fit) -> list[FirstStage]:
    state = fit.require_training_data("The first stage").solver_state
    assert state is not None
    return list(state.first_stages)


def _build_auxiliary_fit(fit: Fit, problem: Problem, output: SolverOutput, names: list[str] | None = None) -> Fit:
    """Return a fit with the covariance type of ``fit``. Without ``names``, its columns are the first stage's."""
    spec, (estimate, state) = fit.spec.first_stage, output
    assert spec is not None
    data = replace(fit.require_training_data("This test"), problem=problem, solver_state=state)
    kind = MODEL_KINDS["absorbed" if spec.absorbed else "likelihood"]
    spec = spec if names is None else replace(spec, names=names, terms=[], design=problem.rows.design)
    auxiliary = Fit(kind, spec, estimate, fit.counts, fit.nobs, data=data)
    with warnings.catch_warnings(action="ignore", category=LinferWarning):  # the fit itself has given them
        return replace(auxiliary, robust=compute_robust_covariance(auxiliary, data.covariance), statistics={})


def _find_excluded_columns(fit: Fit) -> Array:
    assert fit.spec.first_stage is not None
    return np.flatnonzero(fit.spec.first_stage.find_columns_outside(fit.spec))


def fit_first_stages(fit: Fit) -> dict[str, Fit]:
    """Return the regression of each endogenous column on all the instruments, by name."""
    fits = {}
    for stage in _list_stages(fit):
        name, stage_fit = fit.names[stage.column], _build_auxiliary_fit(fit, stage.problem, stage.output)
        response = Response([Factor(Expression(escape_name(name), (name,)))], False)
        title = f"{name} ~ {' + '.join(term.name for term in stage_fit.spec.terms if term.factors)}"
        title += " | " * bool(fit.spec.absorbed) + " + ".join(grouping.name for grouping in fit.spec.absorbed)
        sources = {role: source for role, source in fit.spec.sources.items() if role != "offset"}
        fits[name] = replace(stage_fit, spec=replace(stage_fit.spec, title=title, response=response, sources=sources))
    return fits


def test_instrument_strength(fit: Fit) -> dict[str, Test]:
    """Return the F test of the excluded instruments in each first stage, by name."""
    stages, columns = fit.get_statistic("first_stages"), _find_excluded_columns(fit)
    return {name: test_columns(stage, columns, name) for name, stage in stages.items()}


def _append_columns(rows: Dataset, blocks: list[Block]) -> Dataset:
    return rows.with_design(replace(rows.design, blocks=(*rows.design.blocks, *blocks)).select_storage(rows.size))


def _get_second_stage_rows(fit: Fit) -> Dataset:
    """Return the rows with the first stages' fitted values in their design, and those stages' residuals as columns."""
    state = fit.require_training_data("This test").solver_state
    assert state is not None and state.second_stage_rows is not None
    return state.second_stage_rows


def test_endogeneity(fit: Fit) -> Test:
    """Return the Wu-Hausman test: that of the first stages' residuals, added to the least squares fit."""
    blocks = [Block((Numbers(RESIDUAL_KEY.format(stage.column)),)) for stage in _list_stages(fit)]
    rows = _append_columns(_get_second_stage_rows(fit).with_design(fit.rows.design), blocks)
    response = rows.compute_column(lambda chunk: chunk.y if chunk.offset is None else chunk.y - chunk.offset)
    problem = build_auxiliary_problem(fit.require_training_data("This test").problem, rows, response)
    auxiliary = _build_auxiliary_fit(fit, problem, solve_problem(problem), fit.names + ["residual"] * len(blocks))
    return test_columns(auxiliary, len(fit.names) + np.arange(len(blocks)), "Wu-Hausman test")


def test_overidentification(fit: Fit) -> Test | None:
    """Return the score test that the instruments do not explain the residuals, or None if there is none to spare.

    It is Sargan's test under the model-based covariance, and Hansen's under a robust one (Wooldridge 1995).
    """
    stage_design, excluded = _list_stages(fit)[0].problem.rows.design, _find_excluded_columns(fit)
    instruments = stage_design.select(np.isin(np.arange(stage_design.size), excluded))
    rows = _append_columns(_get_second_stage_rows(fit), list(instruments.blocks))
    residuals = fit.rows.compute_column(lambda chunk: chunk.y - fit.compute_eta(chunk))
    problem = build_auxiliary_problem(fit.require_training_data("This test").problem, rows, residuals)
    estimate, state = solve_problem(problem)
    assert state is not None
    if not (df := round(estimate.edf.sum() - fit.rank)):
        return None
    if fit.robust is None:
        statistic = (fit.nobs - max(fit.absorbed_rank - 1, 0)) * (1 - estimate.deviance / fit.estimate.deviance)
        return Test.from_statistic("Sargan's test", statistic, df, np.inf)
    output, names = (estimate, replace(state, coef=0 * state.coef)), fit.names + ["instrument"] * len(excluded)
    auxiliary = _build_auxiliary_fit(fit, problem, output, names)
    return test_columns(auxiliary, np.arange(len(fit.names), len(names)), "Hansen's test")


@dataclass(frozen=True, eq=False)
class AndersonRubin:
    """The regression of ``y - (estimate + unit * t) d`` on the instruments, as a polynomial in ``t``.

    ``coef`` (2, q) and ``covariances`` (3, q, q) hold the terms in rising powers. ``multiplier`` times the Wald
    statistic over q has an F distribution with ``df`` in the denominator.
    """

    estimate: float
    unit: float
    coef: Array
    covariances: Array
    multiplier: float
    df: float

    def find_intervals(self, alpha: float) -> Array:
        """Return the intervals (k, 2) of the values that the test at the level ``alpha`` does not reject."""
        (constant, slope), count = self.coef, self.coef.shape[1]
        critical_value = count * compute_f_quantile(alpha, count, self.df) / self.multiplier
        products = np.array(
            [
                np.outer(constant, constant),
                np.outer(constant, slope) + np.outer(slope, constant),
                np.outer(slope, slope),
            ]
        )
        scales = np.sqrt(self.covariances[0].diagonal())
        terms = (critical_value * self.covariances - products) / np.outer(scales, scales)
        # A value is accepted where this matrix polynomial is positive definite. Its roots are those of a pencil.
        zeros, identity = np.zeros((count, count)), np.eye(count)
        roots = linalg.eigvals(
            np.block([[zeros, identity], [-terms[0], -terms[1]]]), np.block([[identity, zeros], [zeros, terms[2]]])
        )
        roots = np.sort(
            roots.real[(np.abs(roots.imag) <= REAL_ROOT_TOLERANCE * np.abs(roots)) & (np.abs(roots) < MAX_ROOT)]
        )
        margin = 2 * np.abs(roots).max(initial=1.0)
        points = np.append(-margin, roots) / 2 + np.append(roots, margin) / 2
        is_accepted = [np.linalg.eigvalsh(terms[0] + t * terms[1] + t * t * terms[2])[0] >= 0 for t in points]
        changes = np.flatnonzero(np.diff([False, *is_accepted, False]))
        return self.estimate + self.unit * np.array([-np.inf, *roots, np.inf])[changes].reshape(-1, 2)


def build_anderson_rubin(fit: Fit) -> AndersonRubin | None:
    """Return the test of the only endogenous coefficient; None if there are several, or no test of the instruments."""
    stage, *others = _list_stages(fit)
    stage_fit = fit.get_statistic("first_stages")[fit.names[stage.column]]
    columns = np.setdiff1d(_find_excluded_columns(fit), np.flatnonzero(stage_fit.estimate.aliased))
    strength, unit = test_columns(stage_fit, columns), np.sqrt(fit.estimate.deviance / stage_fit.estimate.deviance)
    if others or np.isnan(strength.statistic) or not unit > 0:
        return None
    selector = unit * (np.arange(len(fit.names)) == stage.column)

    def fit_at(position: float) -> tuple[Array, Array]:
        response = fit.rows.compute_column(
            lambda chunk: chunk.y - fit.compute_eta(chunk) - position * chunk.X.matvec(selector)
        )
        problem = build_auxiliary_problem(stage.problem, stage.problem.rows, response)
        auxiliary = _build_auxiliary_fit(fit, problem, solve_problem(problem))
        return auxiliary.estimate.coef[columns], auxiliary.covariance.select(columns).to_array()

    (coef, covariance), (_, shifted_covariance) = fit_at(0.0), fit_at(1.0)
    quadratic = unit**2 * stage_fit.covariance.select(columns).to_array()
    moments = stage_fit.cluster_moments
    return AndersonRubin(
        float(fit.estimate.coef[stage.column]),
        float(unit),
        np.array([coef, -unit * stage_fit.estimate.coef[columns]]),
        np.array([covariance, shifted_covariance - covariance - quadratic, quadratic]),
        1.0 if moments is None else moments.compute_hotelling_test(columns)[0],
        strength.df_denom,
    )
