"""The `ModelKind` of mixed models."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..inference.fit import Fit
from ..inference.likelihood import convert_marginal_criterion
from ..inference.mixed import satterthwaite
from ..inference.mixed.components import compute_component_bounds
from ..inference.mixed.partition import compute_variance_fractions, compute_variance_partition
from ..inference.model_kind import Description, format_iteration_limit
from ..io.schema import register_class
from ..objective.families import Gaussian
from ..report.descriptions import describe_criteria
from ..report.random_effects import build_random_table
from ..report.tables import format_number
from ..results.mixed import LinearMixedResults, MixedResults
from ..runtime import Array
from ..solvers.mixed.estimate import GroupEstimate, MixedDetails, PairEstimate
from ..solvers.mixed.fitting import maximise_marginal_likelihood
from ..solvers.problem import Problem, Solver
from .likelihood_kind import LikelihoodKind, describe_family

register_class(
    "MixedDetails",
    MixedDetails,
    "groups pairs criterion is_restricted node_count parameter_count log_determinant_error",
)
register_class("GroupEstimate", GroupEstimate, "covariance modes mode_covariances mode_root edf is_singular")
register_class("PairEstimate", PairEstimate, "left right keys covariances")
register_class("VarianceUncertainty", satterthwaite.VarianceUncertainty, "root perturbations bias")


class MixedKind(LikelihoodKind, name="mixed"):
    """Models with random effects, fitted by their marginal likelihood."""

    has_cluster_leverage = False
    population_note = "random effects at zero"
    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = {
        "variance_uncertainty": satterthwaite.compute_variance_uncertainty,
        "variance_partition": compute_variance_partition,
        "component_bounds": compute_component_bounds,
    }

    def select_solver(self, method: str) -> Solver:
        return maximise_marginal_likelihood

    def build_refit_problem(self, fit: Fit, problem: Problem) -> Problem:
        """Return ``problem`` unchanged: its shape and smoothness are estimated together with the variances."""
        return problem

    def compute_log_likelihood(self, fit: Fit) -> float:
        details, family = fit.estimate.details, fit.family
        if not isinstance(details, MixedDetails) or not family.has_likelihood:
            return super().compute_log_likelihood(fit)
        return convert_marginal_criterion(fit, details.criterion)

    def count_parameters(self, fit: Fit) -> float:
        separation = fit.estimate.separation
        return fit.random_estimates.parameter_count + (0 if separation is None else separation.lost_rank)

    def compute_contrast_df(self, fit: Fit, contrasts: Array | None) -> Any:
        return _get_cluster_df(fit) or satterthwaite.compute_contrast_df(fit, contrasts)

    def compute_joint_df(self, fit: Fit, build_contrasts: Callable[[], Array]) -> float:
        return _get_cluster_df(fit) or satterthwaite.compute_joint_df(fit, build_contrasts())

    def describe_separation(self, fit: Fit) -> tuple[str, str]:
        return "can be fitted perfectly", "a random term in place of the factor"

    def create_results(self, fit: Fit) -> MixedResults:
        return (LinearMixedResults if fit.estimate.loss.is_quadratic else MixedResults)(fit)

    def describe(self, fit: Fit) -> Description:
        details, family = fit.random_estimates, fit.family
        kind = "additive" if fit.spec.smooths else "linear"
        title = (
            f"{kind.capitalize()} mixed model" if fit.estimate.loss.is_quadratic else f"Generalised {kind} mixed model"
        )
        header_items = [
            ("Family", describe_family(fit)),
            ("Likelihood", _describe_likelihood(details, family.has_likelihood)),
        ]
        icc, marginal, conditional = (format_number(value, 3) for value in compute_variance_fractions(fit))
        footer_items = [("R-squared", f"{marginal} marginal, {conditional} conditional"), ("ICC", icc)]
        if family.has_scale and not isinstance(family, Gaussian):
            footer_items.append(("Dispersion", f"{format_number(fit.scale)} (estimated)"))
        return Description(title, header_items, footer_items + describe_criteria(fit), [build_random_table(fit)])

    def list_measures(self, fit: Fit) -> dict[str, float]:
        _, marginal, conditional = compute_variance_fractions(fit)
        return {"Marginal R-squared": marginal, "Conditional R-squared": conditional}

    def list_notes(self, fit: Fit) -> list[str]:
        groups, notes = fit.random_estimates.groups, super().list_notes(fit)
        singular_terms = [
            term
            for grouping in fit.spec.groupings
            for (term, _, _), is_singular in zip(grouping.blocks, groups[grouping.name].is_singular, strict=True)
            if is_singular
        ]
        if singular_terms:
            notes.append(
                f"The fit is singular: {' and '.join(dict.fromkeys(singular_terms))} has a variance of zero, or "
                "perfectly correlated effects. That is the best estimate from these data."
            )
        return notes

    def explain_nonconvergence(self, fit: Fit) -> str:
        if not fit.estimate.loss.has_unbounded_domain:
            return (
                f"The fit did not converge: with the {fit.family.link.name} link, random effects take some means out "
                "of their range. Choose a link without that limit, such as 'log' or 'logit'."
            )
        return format_iteration_limit(fit, "simplify the random terms")


def _get_cluster_df(fit: Fit) -> float | None:
    """Return the degrees of freedom of a covariance from clusters, or None for one that relies on the model."""
    return None if fit.robust is None or math.isinf(fit.robust.df) else fit.robust.df


def _describe_likelihood(details: MixedDetails, has_likelihood: bool) -> str:
    name = "maximum likelihood" if has_likelihood else "extended quasi-likelihood"
    if details.node_count == 0:
        text = "REML" if details.is_restricted else name
    elif details.node_count == 1:
        text = f"{name}, Laplace's approximation"
    else:
        text = f"{name}, adaptive quadrature with {details.node_count} nodes"
    if details.log_determinant_error:
        text += f"; iterative, with a standard error of {details.log_determinant_error / 2:.2g} in the log-likelihood"
    return text
