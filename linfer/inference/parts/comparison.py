"""Likelihood-ratio tests between fits whose distributions differ, and the test of proportional odds."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from math import comb

import numpy as np
import pandas as pd
from scipy import special

from ...errors import LinferError, LinferWarning, check_choice, format_list, warn
from ...linalg.stacked import StackedDesign
from ...objective.distributions.base import MAIN_PART, Distribution
from ...objective.distributions.family import FamilyDistribution
from ...objective.extended_families import ExtendedFamily, NegativeBinomial
from ...objective.families import Poisson
from ...solvers.dispatch import solve_problem
from ...solvers.shape import maximise_over_scale, sum_log_density
from ..anova import check_nested, check_same_rows, make_same_model_error
from ..fit import Fit
from ..goodness import count_parameters, get_log_likelihood
from ..mixed.anova import refit_by_maximum_likelihood
from ..requirements import require_likelihood
from .prediction import get_distribution

MIN_STATISTIC = 1e-5  # a smaller likelihood ratio is that of an estimate at its bound


def needs_distribution_test(fits: list[Fit]) -> bool:
    """Return whether the fits have several predictors, or include both a Poisson and a negative binomial one."""
    return any(fit.spec.parts for fit in fits) or {type(fit.family) for fit in fits} == {Poisson, NegativeBinomial}


def build_distribution_table(fits: list[Fit], test: str | None) -> pd.DataFrame:
    """Sort ``fits`` by size, and test each against the previous one."""
    check_choice("test", None if test is None else test.lower(), (None, "lr", "lrt", "chisq"))
    for fit in fits:
        require_likelihood(fit, "The likelihood-ratio test", "Use wald_test on the larger fit.")
        fit.require_in_memory_data("The comparison of distributions")
    fits = sorted(fits, key=count_parameters)
    log_likelihoods = [_compute_max_log_likelihood(fit) for fit in fits]
    table_rows = [(count_parameters(fits[0]), log_likelihoods[0], np.nan, np.nan, np.nan)]
    for (reduced, full), (lower, upper) in zip(pairwise(fits), pairwise(log_likelihoods), strict=True):
        boundary_count, df = (
            _check_nested_distributions(reduced, full),
            count_parameters(full) - count_parameters(reduced),
        )
        if df == 0:
            raise make_same_model_error(reduced, full)
        statistic, df = max(2 * (upper - lower), 0.0), max(df, 1)
        table_rows.append(
            (count_parameters(full), upper, df, statistic, _compute_boundary_pvalue(statistic, df, boundary_count))
        )
    labels = [f"{fit.estimate.loss.name}: {fit.spec.title}" for fit in fits]
    return pd.DataFrame(table_rows, labels, ["n_params", "llf", "df", "statistic", "pvalue"], dtype=float)


def _compute_max_log_likelihood(fit: Fit) -> float:
    """Return the log-likelihood. That of a GLM is maximised over the dispersion, at which R does not evaluate it."""
    if not fit.family.has_likelihood:
        raise LinferError(f"{fit.family.name} has no likelihood, so it cannot be compared with another distribution.")
    if not fit.family.has_scale:
        return get_log_likelihood(fit)
    if fit.spec.groupings:
        return get_log_likelihood(refit_by_maximum_likelihood(fit))
    return sum_log_density(fit.finite_rows, fit.family, maximise_over_scale(fit.finite_rows, fit.family, fit.scale))


def _compute_boundary_pvalue(statistic: float, df: float, boundary_count: int) -> float:
    """Return the p-value of a mixture of chi-squares, for independent parameters at a bound (Self and Liang 1987)."""
    if statistic < MIN_STATISTIC:
        return 1.0
    weights = {df - count: comb(boundary_count, count) / 2**boundary_count for count in range(boundary_count + 1)}
    return float(sum(weight * special.chdtrc(part_df, statistic) for part_df, weight in weights.items() if part_df > 0))


def _check_nested_distributions(reduced: Fit, full: Fit) -> int:
    """Raise unless ``reduced`` is nested in ``full``. Return the number of parameters that it holds at a bound."""
    check_same_rows(reduced, full)
    error = LinferError(f"{reduced.estimate.loss.name} is not nested in {full.estimate.loss.name}. Compare their AIC.")
    small, large = (fit.estimate.loss if fit.spec.parts else FamilyDistribution(fit.family) for fit in (reduced, full))
    assert isinstance(small, Distribution) and isinstance(large, Distribution)
    boundary_count = 0
    if isinstance(small, FamilyDistribution) and isinstance(large, FamilyDistribution):
        frees_theta = (
            type(large.base) is NegativeBinomial
            and large.base.estimated
            and isinstance(small.base, Poisson | NegativeBinomial)
        )
        shapes = [
            base.shape if isinstance(base, ExtendedFamily) and not base.estimated else None
            for base in (small.base, large.base)
        ]
        is_same_family = type(small.base) is type(large.base) and shapes[1] in (None, shapes[0])
        adds_zeros = small.zeros is None and large.zeros == "inflation"
        if (
            not (frees_theta or is_same_family)
            or small.base.link != large.base.link
            or not (adds_zeros or small.zeros == large.zeros)
        ):
            raise error
        boundary_count = (frees_theta and isinstance(small.base, Poisson)) + adds_zeros
    elif small.name != large.name:
        raise error
    indices = {parameter.label: index for index, parameter in enumerate(large.parameters)}
    for index, predictor in enumerate(reduced.predictors):
        if not large.has_thresholds or index == 0:
            check_nested(*_select_comparable_predictors(reduced, index, full, indices[predictor.label]))
        elif not set(predictor.names) <= set(full.predictors[index].names):
            raise LinferError("The smaller fit has nominal= terms that the larger one lacks. Compare their AIC.")
    effects = [{(g.name, name) for g in fit.spec.groupings for name in g.effect_names} for fit in (reduced, full)]
    if not effects[0] <= effects[1]:
        raise LinferError("The smaller fit has random effects that the larger one lacks. Compare their AIC.")
    if reduced.spec.groupings and reduced.random_estimates.node_count > 1 and full.spec.parts:
        raise LinferError("The larger fit uses Laplace's approximation. Fit the smaller one with n_quadrature=1.")
    return boundary_count + len(effects[1] - effects[0])


def _select_comparable_predictors(reduced: Fit, index: int, full: Fit, full_index: int) -> tuple[Fit, Fit]:
    """Return one predictor of each fit. An ordinal model's main predictor gains the terms of its thresholds."""
    small, large = reduced.select_predictor(index), full.select_predictor(full_index)
    if full.spec.parts and get_distribution(full).has_thresholds:
        data, (main, thresholds, *_) = large.require_training_data(""), full.rows.design.predictors
        rows = large.rows.with_design(replace(main, blocks=main.blocks + thresholds.blocks[1:]))
        large = replace(large, data=replace(data, problem=replace(data.problem, rows=rows)))
    return small.select_groupings(), large.select_groupings()


def test_proportional_odds(fit: Fit) -> pd.DataFrame:
    """Return the likelihood-ratio test of separate coefficients at each threshold: for each term, and for all."""
    require_likelihood(fit, "The test of proportional odds", "Fit with nominal=, and use wald_test.")
    if fit.spec.smooths:
        raise LinferError("The test of proportional odds does not support smooths. Use bs() terms.")
    rows, terms = fit.rows, [term for term in fit.spec.parts[MAIN_PART].terms if term.factors]
    main, thresholds, *others = rows.design.predictors
    subsets = {term.name: [term] for term in terms} | ({"All terms": terms} if len(terms) > 1 else {})
    table_rows = {}
    for name, subset in subsets.items():
        is_moved = np.isin(np.arange(main.size), [j for term in subset for j in range(term.start, term.stop)])
        extended = replace(thresholds, blocks=thresholds.blocks + main.select(is_moved).blocks)
        design = StackedDesign([main.select(~is_moved), *[extended] * (1 + len(others))])
        estimate, _ = solve_problem(
            replace(fit.require_training_data("").problem, rows=rows.with_design(design), precision=None, terms=())
        )
        criteria = [getattr(result.details, "criterion", result.deviance) for result in (fit.estimate, estimate)]
        statistic = max(criteria[0] - criteria[1], 0.0) if estimate.converged else np.nan
        df = round(estimate.edf.sum() - fit.rank)
        table_rows[name] = (df, statistic, special.chdtrc(df, statistic))
    if failed := [name for name, row in table_rows.items() if np.isnan(row[1])]:
        warn(
            f"There is no test of {format_list(failed)}: with separate coefficients, the thresholds cross.",
            LinferWarning,
        )
    return pd.DataFrame(list(table_rows.values()), list(table_rows), ["df", "statistic", "pvalue"])
