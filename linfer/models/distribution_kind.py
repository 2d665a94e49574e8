"""The `ModelKind` of models whose distribution has several linear predictors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from scipy import special

from ..data.rows import Chunk, Dataset
from ..errors import LinferError, format_list
from ..inference.fit import Fit
from ..inference.fit_warnings import MAX_LISTED_NAMES
from ..inference.goodness import NULL_MODEL_OPTIONS, get_null_deviance
from ..inference.mixed import satterthwaite
from ..inference.mixed.components import compute_component_bounds
from ..inference.model_kind import Description, ModelKind, format_iteration_limit
from ..inference.parts.prediction import get_distribution
from ..inference.predictors import LinearPredictor, stack_predictors
from ..io.schema import register_class
from ..objective.distributions.dirichlet import Dirichlet
from ..objective.distributions.family import FamilyDistribution
from ..objective.distributions.ordinal import THRESHOLD_PART, Ordinal
from ..objective.distributions.tobit import Tobit
from ..objective.families import Family
from ..report.descriptions import describe_criteria
from ..report.random_effects import build_random_table
from ..report.tables import format_number
from ..results import distributions
from ..runtime import Array
from ..solvers.dispatch import solve_problem
from ..solvers.mixed.fitting import maximise_marginal_likelihood
from ..solvers.problem import Problem, Solver

register_class("FamilyDistribution", FamilyDistribution, "base zeros models_dispersion")
register_class("Ordinal", Ordinal, "link levels")
register_class("Dirichlet", Dirichlet, "shares")
register_class("Tobit", Tobit, "lower upper models_dispersion")

TITLES = {Ordinal: "Ordinal regression", Dirichlet: "Dirichlet regression", Tobit: "Tobit regression"}
LIMIT_ETA = 7.0  # a linear predictor without finite coefficients is at a limit if every row is beyond this
LIMIT_MESSAGES = {  # by part and limit
    ("zero", -np.inf): "There are no excess zeros, so the zero part is at its limit and the fit is that without it.",
    ("theta", np.inf): "The counts are not overdispersed, so theta is infinite and the counts are Poisson.",
}
NO_ZEROS_MESSAGE = "There are no zeros, so the zero part is at its limit, and any counts are truncated at zero."


def count_censored_rows(fit: Fit) -> list[float] | None:
    """Return the number of observations at the lower and at the upper limit, for a Tobit model."""
    if not isinstance(loss := fit.estimate.loss, Tobit):
        return None
    sums = fit.rows.map_reduce(
        lambda chunk: [chunk.weighted_sum(chunk.y == limit) for limit in loss.read_limits(chunk)]
    )
    return [float(total) for total in sums]


def compute_reference_offset(fit: Fit) -> float:
    """Return the offset at which means are reported: 0 or, for a truncated count, which has no rate, the mean one."""
    if not get_distribution(fit).is_truncated:
        return 0.0
    total = fit.rows.map_reduce(lambda chunk: 0.0 if chunk.offset is None else chunk.weighted_sum(chunk.offset))
    return float(total / fit.rows.weight_sum)


def find_predictor_limits(fit: Fit) -> list[float]:
    """Return, for each linear predictor, the infinity towards which all its rows have moved, or else 0."""
    if fit.estimate.separation is None:
        return [0.0] * len(fit.predictors)
    coef = fit.estimate.coef
    extremes = fit.rows.map_reduce(
        lambda chunk: np.array([(eta := chunk.compute_eta(coef)).max(axis=1), -eta.min(axis=1)]), merge=np.maximum
    )
    return [
        -np.inf if upper < -LIMIT_ETA else np.inf if negated_lower < -LIMIT_ETA else 0.0
        for upper, negated_lower in extremes.T
    ]


class DistributionKind(ModelKind, name="distribution"):
    """Zero-inflated, hurdle, dispersion, ordinal, Dirichlet and Tobit models. The deviance is ``-2 llf``."""

    has_likelihood = True
    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = {
        "censored_counts": count_censored_rows,
        "predictor_limits": find_predictor_limits,
        "reference_offset": compute_reference_offset,
    }

    def select_solver(self, method: str) -> Solver:
        return maximise_marginal_likelihood

    def list_predictors(self, fit: Fit) -> list[LinearPredictor]:
        parameters = get_distribution(fit).parameters
        predictors = stack_predictors([p.label for p in parameters], [fit.spec.parts[p.part] for p in parameters])
        return [
            replace(predictor, is_threshold=p.part == THRESHOLD_PART)
            for predictor, p in zip(predictors, parameters, strict=True)
        ]

    def get_predictor_family(self, fit: Fit, index: int) -> Family:
        return get_distribution(fit).parameters[index].family

    def find_reported_columns(self, fit: Fit) -> Array:
        loss = get_distribution(fit)
        mask = np.repeat(
            [parameter.is_reported for parameter in loss.parameters], [len(p.names) for p in fit.predictors]
        )
        mask[fit.spec.design.intercept or 0] &= not loss.has_thresholds
        return mask

    def list_outputs(self, fit: Fit) -> list[Any]:
        return get_distribution(fit).output_labels

    def check_response(self, fit: Fit, rows: Dataset) -> None:
        loss, name = get_distribution(fit), fit.spec.response.names[0]
        rows.validate_rows(lambda chunk: loss.validate_response(chunk, name))

    def compute_log_likelihood(self, fit: Fit) -> float:
        return -fit.estimate.deviance / 2

    def compute_null_deviance(self, fit: Fit) -> float:
        is_intercept = np.concatenate([np.arange(len(p.names)) == p.spec.design.intercept for p in fit.predictors])
        problem = fit.require_training_data("The null model").problem
        rows = problem.rows.with_design(problem.rows.design.select(is_intercept))
        try:
            return solve_problem(replace(problem, rows=rows, **NULL_MODEL_OPTIONS))[0].deviance
        except LinferError:  # a predictor without an intercept may have no valid constant
            return np.nan

    def compute_null_log_likelihood(self, fit: Fit) -> float:
        return -get_null_deviance(fit) / 2

    def score_rows(self, fit: Fit, chunk: Chunk, eta: Array) -> tuple[Array, Array]:
        loss = get_distribution(fit)
        means, values = loss.compute_mean(chunk, eta), loss.compute_derivatives(chunk, eta, None).value
        return np.atleast_2d(chunk.y)[0] - means[0], values  # with several outputs only the loss is reported

    def create_results(self, fit: Fit) -> Any:
        classes = {Ordinal: distributions.OrdinalResults, Dirichlet: distributions.DirichletResults}
        return classes.get(type(fit.estimate.loss), distributions.DistributionResults)(fit)

    def describe(self, fit: Fit) -> Description:
        loss, footer_items = get_distribution(fit), []
        header_items = [("Family", loss.name)]
        if loss.has_thresholds:
            header_items.append(("Levels", " < ".join(map(str, fit.output_labels))))
        if (counts := fit.get_statistic("censored_counts")) is not None:
            header_items.append(("Censored", f"{counts[0]:,.0f} at the lower limit, {counts[1]:,.0f} at the upper"))
        for parameter, predictor in zip(loss.parameters, fit.predictors, strict=True):
            if not parameter.is_reported:
                footer_items.append(
                    (parameter.part.capitalize(), _describe_constant(fit, parameter.part, predictor.start))
                )
        title = TITLES.get(type(loss), "Generalised linear model")
        return Description(title, header_items, footer_items + describe_criteria(fit))

    def describe_limit(self, fit: Fit) -> list[str] | None:
        messages, is_unexplained = [], ~fit.finite_mask & ~fit.estimate.aliased
        for predictor, limit in zip(fit.predictors, fit.get_statistic("predictor_limits"), strict=True):
            if not fit.finite_mask[predictor.columns].any() and (predictor.label, limit) in LIMIT_MESSAGES:
                has_no_zeros = predictor.label == "zero" and get_distribution(fit).parameters[0].ignores_zeros
                messages.append(NO_ZEROS_MESSAGE if has_no_zeros else LIMIT_MESSAGES[predictor.label, limit])
                is_unexplained[predictor.columns] = False
        if is_unexplained.any():
            names = format_list(np.array(fit.names)[is_unexplained].tolist(), MAX_LISTED_NAMES)
            messages.append(
                f"Separation: the likelihood has its maximum at infinity, so there is no finite estimate of {names}. "
                "The other estimates are valid. For finite estimates merge levels, or use fewer terms."
            )
        return messages

    def explain_nonconvergence(self, fit: Fit) -> str:
        remedy = (
            "use fewer nominal= terms, since thresholds must not cross"
            if get_distribution(fit).has_thresholds
            else "use fewer terms"
        )
        return format_iteration_limit(fit, remedy)


def _describe_constant(fit: Fit, name: str, index: int) -> str:
    """Return the estimate and standard error of the dispersion or shape at the coefficient ``index``."""
    eta, error = fit.params[index], fit.bse[index]
    value = 1 + special.expit(eta) if name == "power" else np.exp(eta)
    slope = (value - 1) * (2 - value) if name == "power" else value
    return format_number(value) + f" (std err {format_number(slope * error, 3)})" * bool(np.isfinite(error))


class MixedDistributionKind(DistributionKind, name="mixed_distribution"):
    """The same with random effects, by Laplace's approximation."""

    population_note = "random effects at zero"
    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = {
        **DistributionKind.saved_statistics,
        "variance_uncertainty": satterthwaite.compute_variance_uncertainty,
        "component_bounds": compute_component_bounds,
    }

    def build_refit_problem(self, fit: Fit, problem: Problem) -> Problem:
        return problem

    def compute_log_likelihood(self, fit: Fit) -> float:
        return -fit.random_estimates.criterion / 2

    def count_parameters(self, fit: Fit) -> float:
        return fit.random_estimates.parameter_count

    def compute_contrast_df(self, fit: Fit, contrasts: Array | None) -> Any:
        return satterthwaite.compute_contrast_df(fit, contrasts)

    def compute_joint_df(self, fit: Fit, build_contrasts: Callable[[], Array]) -> float:
        return satterthwaite.compute_joint_df(fit, build_contrasts())

    def create_results(self, fit: Fit) -> Any:
        is_ordinal = get_distribution(fit).has_thresholds
        return (distributions.MixedOrdinalResults if is_ordinal else distributions.MixedDistributionResults)(fit)

    def describe(self, fit: Fit) -> Description:
        description = super().describe(fit)
        description.header_items.append(("Likelihood", "maximum likelihood, Laplace's approximation"))
        return description._replace(extra_tables=[build_random_table(fit)])
