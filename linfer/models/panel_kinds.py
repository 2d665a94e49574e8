"""The `ModelKind` of models with absorbed effects, and that of two-stage least squares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..errors import LinferError, format_count, format_list
from ..formula.builder import Formula
from ..formula.spec import FormulaSpec
from ..formula.syntax import format_code
from ..inference import instruments
from ..inference.absorbed import effects
from ..inference.absorbed.equations import AbsorbedEquations
from ..inference.covariance.equations import EstimatingEquations
from ..inference.fit import Fit
from ..inference.goodness import compute_within_rsquared, fit_null_model
from ..inference.likelihood import compute_null_log_likelihood
from ..inference.model_kind import MODEL_KINDS, Description, format_iteration_limit
from ..inference.wald import Test
from ..io.schema import register_class
from ..objective.families import Binomial
from ..report.descriptions import describe_absorbed_terms, format_test
from ..report.tables import format_number
from ..results import panel
from ..solvers.absorbed.fitting import REPORT_EXCLUSIONS, solve_absorbed
from ..solvers.absorbed.within import AbsorbedDetails, AbsorbedState
from ..solvers.problem import Problem, Solver, SolverState
from ..solvers.two_stage import solve_two_stages
from .likelihood_kind import LikelihoodKind

MIN_OBSERVATIONS_PER_EFFECT = 20  # with fewer, a binary model's coefficients or a shape are biased by over 5%
MAX_TRIAL_WEIGHT = 0.25  # the largest working weight of one trial, under the logit link
MIN_FIRST_STAGE_F = 10  # the rule of Staiger and Stock (1997)

register_class(
    "AbsorbedDetails", AbsorbedDetails, "effects rank within_squares column_means mean_effect weight_sum null_effects"
)
register_class("AndersonRubin", instruments.AndersonRubin, "estimate unit coef covariances multiplier df")
register_class("Test", Test, "name statistic df_num df_denom pvalue")


class AbsorbedKind(LikelihoodKind, name="absorbed"):
    """Least squares, GLMs and additive models with absorbed effects."""

    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = {
        "normalised_effects": effects.normalise_effects,
        "effect_null_vectors": effects.draw_null_vectors,
    }

    def select_solver(self, method: str) -> Solver:
        return solve_absorbed

    def build_refit_problem(self, fit: Fit, problem: Problem) -> Problem:
        return replace(super().build_refit_problem(fit, problem), options={**problem.options, REPORT_EXCLUSIONS: False})

    def build_estimating_equations(self, fit: Fit, state: SolverState) -> EstimatingEquations:
        return (AbsorbedEquations if isinstance(state, AbsorbedState) else EstimatingEquations)(fit, state)

    def build_average_fit(self, fit: Fit, keeps_effects: bool = False) -> Fit:
        if not fit.spec.absorbed:
            return fit
        fit.scale  # noqa: B018  (cached first, since it needs the effects)
        fit = effects.add_intercept(fit)
        return fit if keeps_effects else replace(fit, spec=replace(fit.spec, absorbed=()), kind=MODEL_KINDS["average"])

    def compute_null_deviance(self, fit: Fit) -> float:
        return fit_null_model(self._build_pooled_fit(fit))[1]

    def compute_null_log_likelihood(self, fit: Fit) -> float:
        return compute_null_log_likelihood(self._build_pooled_fit(fit))

    def _build_pooled_fit(self, fit: Fit) -> Fit:
        """Return a fit with an intercept, whose refits have neither effects nor instruments."""
        fit = self.build_average_fit(fit)
        data = fit.require_training_data("The null model")
        return replace(fit, data=replace(data, problem=replace(data.problem, select_solver=None)))

    def create_results(self, fit: Fit) -> Any:
        return (panel.AbsorbedLeastSquaresResults if fit.estimate.loss.is_quadratic else panel.AbsorbedResults)(fit)

    def describe(self, fit: Fit) -> Description:
        description = super().describe(fit)
        if not fit.spec.absorbed:
            return description
        terms = ", ".join(f"{name} ({count})" for name, count in describe_absorbed_terms(fit).items())
        footer = description.footer_items
        if fit.estimate.loss.is_quadratic:
            footer = [*footer[:2], ("Within R-squared", format_number(compute_within_rsquared(fit))), *footer[2:]]
        return description._replace(header_items=[*description.header_items, ("Absorbed", terms)], footer_items=footer)

    def list_measures(self, fit: Fit) -> dict[str, float]:
        is_within = fit.spec.absorbed and fit.estimate.loss.is_quadratic
        return super().list_measures(fit) | ({"Within R-squared": compute_within_rsquared(fit)} if is_within else {})

    def list_warnings(self, fit: Fit) -> list[str]:
        messages, is_binary = [], isinstance(fit.family, Binomial)
        factors = fit.spec.factors.values() if isinstance(fit.spec, FormulaSpec) else ()
        for name in (name for factor in factors if factor.name.startswith("i(") for name in factor.expression.columns):
            if count := fit.counts.missing_counts.get(name):
                messages.append(
                    f"{format_count(count, 'row')} without the period {name!r} are dropped. If those are the units "
                    "that are never treated, fill it with the reference period, so that they serve as controls."
                )
        if count := fit.counts.excluded_counts.get("separated"):
            messages.append(
                f"Separation: a combination of the terms and effects fits {format_count(count, 'row')} perfectly, "
                "so they are dropped. A coefficient that only they determine is NaN; the others are valid."
            )
        size = max(fit.nobs, is_binary * fit.absorbed_estimates.weight_sum / MAX_TRIAL_WEIGHT)  # counts the trials
        if (is_binary or fit.family.estimated_shapes) and size < MIN_OBSERVATIONS_PER_EFFECT * fit.absorbed_rank:
            messages.append(
                f"With {fit.nobs / fit.absorbed_rank:.1f} observations for each effect, maximum likelihood overstates "
                + ("the coefficients" if is_binary else "the precision")
                + ", however many levels there are. Consider a random term (1 | g), or "
                + ("ols." if is_binary else "a quasi family with cluster=.")
            )
        return messages

    def explain_nonconvergence(self, fit: Fit) -> str:
        return format_iteration_limit(fit, "choose a link that keeps every mean in its range, such as 'log' or 'logit'")


class AverageKind(LikelihoodKind, name="average"):
    """A model with absorbed effects, with their mean as its intercept."""

    population_note = "absorbed effects at their mean"


def _compute_if_absorbed(compute: Callable[[Fit], Any], fit: Fit) -> Any:
    return compute(fit) if fit.spec.absorbed else None


class InstrumentalKind(AbsorbedKind, name="instrumental"):
    """Two-stage least squares, with or without absorbed effects."""

    has_likelihood = False
    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = {
        **{key: partial(_compute_if_absorbed, compute) for key, compute in AbsorbedKind.saved_statistics.items()},
        "first_stages": instruments.fit_first_stages,
        "instrument_strength": instruments.test_instrument_strength,
        "endogeneity": instruments.test_endogeneity,
        "overidentification": instruments.test_overidentification,
        "anderson_rubin": instruments.build_anderson_rubin,
    }

    def select_solver(self, method: str) -> Solver:
        return solve_two_stages

    def compute_log_likelihood(self, fit: Fit) -> float:
        return np.nan

    def compute_null_log_likelihood(self, fit: Fit) -> float:
        return np.nan

    def create_results(self, fit: Fit) -> Any:
        return (panel.AbsorbedInstrumentalResults if fit.spec.absorbed else panel.InstrumentalResults)(fit)

    def describe(self, fit: Fit) -> Description:
        _, header_items, footer_items, _ = super().describe(fit)
        tests = {f"First stage, {name}": test for name, test in fit.get_statistic("instrument_strength").items()}
        tests |= {test.name: test for key in ("endogeneity", "overidentification") if (test := fit.get_statistic(key))}
        footer_items = [*footer_items[1:-1], *((name, format_test(test)) for name, test in tests.items())]
        return Description("Two-stage least squares", header_items[1:], footer_items)

    def list_measures(self, fit: Fit) -> dict[str, float]:
        strengths = {
            f"First-stage F, {name}": test.fvalue for name, test in fit.get_statistic("instrument_strength").items()
        }
        return super().list_measures(fit) | strengths

    def list_warnings(self, fit: Fit) -> list[str]:
        tests = fit.get_statistic("instrument_strength")
        if not (weak := [name for name, test in tests.items() if test.fvalue < MIN_FIRST_STAGE_F]):
            return []
        return [
            f"The instruments are weak for {format_list(weak)} (first-stage F below {MIN_FIRST_STAGE_F}), so the usual "
            "tests and intervals are unreliable. Use anderson_rubin_interval()."
        ]


def check_panel_terms(formula: Formula, is_least_squares: bool) -> None:
    """Raise if absorbed effects or instruments are combined with terms or a family that they do not support."""
    parsed = formula.parsed
    if parsed.random_terms and (parsed.absorbed_terms or parsed.instrument_terms):
        raise LinferError(
            f"{parsed.random_terms[0].name} cannot be combined with absorbed effects or instruments. Remove it, and "
            "pass the groups as cluster=."
        )
    read_columns = {
        term: {
            name
            for code in term
            if code in formula.factors and not formula.factors[code].is_sequential
            for name in formula.factors[code].columns
        }
        for term in parsed.terms + parsed.instrument_terms
    }
    endogenous = {
        name for term in parsed.endogenous_terms if len(read_columns[term]) == 1 for name in read_columns[term]
    }
    for term, names in read_columns.items():
        if term not in parsed.endogenous_terms and (shared := names & endogenous):
            raise LinferError(
                f"{min(shared)!r} is endogenous, so {format_code(':'.join(term))!r} is too. Write every term that "
                "contains it before the ~ in the brackets."
            )
    if parsed.instrument_terms and (formula.smooths or not is_least_squares):
        raise LinferError("Instruments require least squares without s(). Use ols, and bs(x, df) for a curve.")
