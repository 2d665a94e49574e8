"""Tests of a mixed model's terms, and likelihood-ratio tests between fits."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ...errors import LinferError, LinferWarning, RankWarning, check_choice, format_list, warn
from ...runtime import Array, ignore_float_errors
from ...solvers.mixed.profile import compute_zero_variance_ratio
from ..anova import (
    TEST_ALIASES,
    build_column_mask,
    build_omitted_mask,
    check_comparable,
    check_nested,
    compute_wald_statistic,
    make_same_model_error,
    refit_with_sum_contrasts,
    restrict_to_common_rows,
    sort_terms,
)
from ..distributions import MAX_DF, compute_chi2_or_f_pvalue
from ..fit import Fit
from ..goodness import count_parameters, get_log_likelihood
from ..likelihood import convert_marginal_criterion
from ..requirements import require_likelihood
from ..wald import Test, test_smooth
from .satterthwaite import get_mixed_state

NEGLIGIBLE_RATIO = 1e-5  # a smaller likelihood ratio is within the convergence tolerance
PROBE_COUNT, SPAN_TOLERANCE = 2, 1e-7  # random vectors on which covariance matrices are compared
MIN_RELIABLE_DF = 15  # with fewer degrees of freedom, a likelihood-ratio test of fixed effects rejects too often


def refit_by_maximum_likelihood(fit: Fit, node_count: int | None = None) -> Fit:
    """Return the maximum likelihood fit, with ``node_count`` quadrature nodes if that is given and applies."""
    if not fit.spec.groupings:
        return fit
    details, options = fit.random_estimates, fit.require_training_data("A likelihood ratio").problem.options
    if details.is_restricted:
        return fit.refit(options=options | {"reml": False})
    if node_count and details.node_count not in (0, node_count):
        return fit.refit(options=options | {"n_quadrature": node_count})
    return fit


def compute_boundary_pvalue(statistic: float, df: int, boundary_count: int) -> float:
    """Return the p-value of a likelihood ratio with ``df`` parameters, of which ``boundary_count`` are zero variances.

    The null distribution is a binomial mixture of chi-squares: exact for one variance with its covariances (Stram and
    Lee 1994), and for several that are estimated independently.
    """
    counts = np.arange(boundary_count + 1)
    tails = np.where(counts == df, 1.0 * (statistic <= 0), compute_chi2_or_f_pvalue(statistic, df - counts))
    return float(special.binom(boundary_count, counts) @ tails / 2**boundary_count)


@ignore_float_errors
def test_random_terms(fit: Fit) -> pd.DataFrame:
    """Test each random slope, and each intercept without a correlated slope, by the fit's likelihood ratio."""
    require_likelihood(fit, "A test of a variance", "Fit with the default cov_type.")
    optimum, results = get_mixed_state(fit, "A test of a variance").optimum, {}
    solver_names = [grouping.name for grouping in optimum.likelihood.design.groupings]
    layout_blocks = {
        (solver_names[block.grouping], block.effects.start): block for block in optimum.likelihood.layout.blocks
    }
    for grouping in fit.spec.groupings:
        for _, start, stop in grouping.blocks:
            for effect in range(start, stop):
                if stop - start == 1:
                    statistic = compute_zero_variance_ratio(
                        optimum, layout_blocks[grouping.name, start].parameters.start
                    )
                elif grouping.effect_names[effect] != "Intercept":
                    statistic = _compute_slope_ratio(fit, grouping.name, effect)
                else:
                    continue
                statistic = 0.0 if statistic < NEGLIGIBLE_RATIO else statistic
                pvalue = compute_boundary_pvalue(statistic, stop - start, 1)
                results[grouping.name, grouping.effect_names[effect]] = (stop - start, statistic, pvalue)
    index = pd.MultiIndex.from_tuples(results, names=["group", "effect"])
    return pd.DataFrame(list(results.values()), index, ["df", "statistic", "pvalue"], dtype=float)


def _compute_slope_ratio(fit: Fit, name: str, effect: int) -> float:
    """Return the criterion's increase when the grouping ``name`` loses one of its correlated effects."""
    problem = fit.require_training_data("A test of a variance").problem
    groupings = [grouping.drop_effect(effect) if grouping.name == name else grouping for grouping in problem.groupings]
    options = problem.options | ({"n_quadrature": 1} if fit.random_estimates.node_count else {})
    return fit.refit(groupings=groupings, options=options).random_estimates.criterion - fit.random_estimates.criterion


@ignore_float_errors
def build_mixed_term_table(fit: Fit, typ: int, test: str | None) -> pd.DataFrame:
    """Return a test of each term: by default an F test with Satterthwaite's degrees of freedom."""
    check_choice("test", str(test).lower(), ("none", "f", "wald", "lr", "lrt", "chisq"))
    uses_likelihood = TEST_ALIASES.get(str(test).lower()) == "lr"
    if fit.spec.smooths and (typ == 1 or uses_likelihood):
        raise LinferError("A model with smooths has only Wald tests of type 2 or 3. Otherwise compare two fits.")
    smooth_tests = _test_random_smooths(fit)
    fit = refit_with_sum_contrasts(fit) if typ == 3 else fit
    if uses_likelihood:
        require_likelihood(fit, "A likelihood-ratio test", "Use test='wald'.")
        fit = refit_by_maximum_likelihood(fit)

    @cache
    def compute_log_likelihood(omitted: tuple[bool, ...]) -> float:
        return get_log_likelihood(fit.refit(omitted=np.array(omitted)) if any(omitted) else fit)

    terms, tests = sort_terms([term for term in fit.spec.terms if term.factors]), list[Test]()
    for index, term in enumerate(terms):
        if term.name in fit.spec.smooths:
            tests += [test_smooth(fit, label) for label in fit.spec.smooths[term.name].labels]
            continue
        tested, omitted = build_column_mask(fit, [term]), build_omitted_mask(fit, terms, index, typ)
        statistic, df = compute_wald_statistic(fit, tested, omitted)
        if uses_likelihood:
            statistic = 2 * (compute_log_likelihood(tuple(omitted)) - compute_log_likelihood(tuple(omitted | tested)))
        df_denom = (
            np.inf
            if uses_likelihood
            else fit.kind.compute_joint_df(fit, partial(_build_contrasts, fit, tested, omitted))
        )
        # Every row of the default table is an F test, also where the denominator is infinite.
        tests.append(
            Test.from_statistic(term.name, statistic, df, df_denom if uses_likelihood else min(df_denom, MAX_DF))
        )
    tests += smooth_tests
    table = pd.DataFrame(
        [
            (test.df_num, np.inf if test.df_denom >= MAX_DF else test.df_denom, test.statistic, test.pvalue)
            for test in tests
        ],
        [test.name for test in tests],
        ["df", "df_denom", "statistic", "pvalue"],
        dtype=float,
    )
    if untested_terms := table.index[table["pvalue"].isna()].tolist():
        warn(f"There is no test of {format_list(untested_terms)}: aliased or separated.", RankWarning)
    return table


def _test_random_smooths(fit: Fit) -> list[Test]:
    """Return the likelihood-ratio test of each ``s(g, bs="re")``, where the fit supports one."""
    has_smooth_terms = any(grouping.smooth_names for grouping in fit.spec.groupings)
    if not has_smooth_terms or fit.data is None or fit.robust is not None:
        return []
    table, tests = test_random_terms(fit), []
    for grouping in fit.spec.groupings:
        for label, effect in grouping.smooth_labels.items():
            df, statistic, pvalue = table.loc[(grouping.name, grouping.effect_names[effect])]
            tests.append(Test(label, statistic, df, np.inf, pvalue))
    return tests


def _build_contrasts(fit: Fit, tested_mask: Array, omitted_mask: Array) -> Array:
    """Return the contrasts (m, p) that estimate the tested coefficients when the omitted ones are zero."""
    tested, omitted = (np.flatnonzero(mask & fit.finite_mask) for mask in (tested_mask, omitted_mask))
    contrasts, root = np.eye(len(fit.params))[tested], fit.estimate.cov_unscaled.left_factor
    if len(omitted):
        scales = np.linalg.norm(root[omitted], axis=1)
        contrasts[:, omitted] = -np.linalg.lstsq(root[omitted].T / scales, root[tested].T)[0].T / scales
    return contrasts


@ignore_float_errors
def build_mixed_model_table(fits: list[Fit], test: str | None) -> pd.DataFrame:
    """Sort ``fits`` by size, and test each against the previous one by the ratio of their maximum likelihoods."""
    check_choice("test", str(test).lower(), ("none", "lr", "lrt", "chisq"))
    for fit in fits:
        require_likelihood(fit, "A likelihood-ratio test", "Use anova or wald_test on the larger fit.")
        if not fit.family.has_likelihood:
            raise LinferError(f"{fit.family.name} has no likelihood. Use anova or wald_test on the larger fit.")
    # Quadrature and Laplace's approximation give different values, so all fits use the latter if one does.
    uses_laplace = any(fit.spec.groupings and fit.random_estimates.node_count == 1 for fit in fits)
    measured = sorted(
        (_measure_fit(fit, 1 if uses_laplace else None) for fit in fits), key=lambda item: item.parameter_count
    )
    results = [(np.nan, np.nan, np.nan)]
    for (reduced, reduced_count, reduced_llf), (full, count, llf) in pairwise(measured):
        check_comparable(reduced, full)
        check_nested(*restrict_to_common_rows(reduced.select_groupings(), full.select_groupings()))
        boundary_count, df = _count_added_variances(reduced, full), round(count - reduced_count)
        if df == 0:
            raise make_same_model_error(reduced, full)
        statistic = 2 * (llf - reduced_llf)
        statistic = 0.0 if statistic < NEGLIGIBLE_RATIO else statistic
        results.append((df, statistic, compute_boundary_pvalue(statistic, df, min(boundary_count, df))))
        _warn_of_few_groups(reduced, full)
    measures = [(count, 2 * (count - llf), np.log(fit.nobs) * count - 2 * llf, llf) for fit, count, llf in measured]
    columns = ["parameters", "aic", "bic", "llf", "df", "statistic", "pvalue"]
    return pd.DataFrame(np.hstack([measures, results]), [item.fit.spec.title for item in measured], columns)


class _MeasuredFit(NamedTuple):
    fit: Fit
    parameter_count: float
    llf: float


def _measure_fit(fit: Fit, node_count: int | None) -> _MeasuredFit:
    """Return the maximum likelihood fit, its parameter count and its likelihood, with any smooths integrated out."""
    if fit.spec.groupings or not fit.spec.smooths:
        fit = refit_by_maximum_likelihood(fit, node_count)
        return _MeasuredFit(fit, count_parameters(fit), get_log_likelihood(fit))
    problem = fit.require_training_data("A likelihood ratio").problem
    assert problem.smoothing is not None
    refit = fit.refit(smoothing=replace(problem.smoothing, criterion="ml"), loss=problem.loss)
    state = refit.require_training_data("A likelihood ratio").solver_state
    if state is None or state.marginal_criterion is None:
        raise LinferError(
            f"{fit.spec.title!r} has no marginal likelihood. Use test_random_effects() on the mixed model."
        )
    count = (~problem.penalised & ~refit.estimate.aliased).sum() + problem.smoothing.free.sum()
    count += fit.family.has_scale + fit.family.estimated_shapes
    return _MeasuredFit(refit, count, convert_marginal_criterion(refit, state.marginal_criterion))


def _list_covariance_blocks(fit: Fit) -> list[tuple[str, set[tuple[frozenset[str], str]]]]:
    """Return each covariance block's term, and the grouping factors and name of each of its effects."""
    return [
        (
            term,
            {
                (frozenset(factor.name for factor in grouping.factors), name)
                for name in grouping.effect_names[start:stop]
            },
        )
        for grouping in fit.spec.groupings
        for term, start, stop in grouping.blocks
    ]


def _count_added_variances(reduced: Fit, full: Fit) -> int:
    """Return the number of variances that only ``full`` has. Raise unless it has every covariance of ``reduced``."""
    reduced_blocks, full_blocks = _list_covariance_blocks(reduced), _list_covariance_blocks(full)
    for term, effects in reduced_blocks:
        if not any(effects <= full_effects for _, full_effects in full_blocks):
            if _spans_covariances(full, reduced):  # no variance is known to be zero
                return 0
            raise LinferError(
                f"{full.spec.title!r} does not contain the term {term} of {reduced.spec.title!r}, so the fits are not "
                "nested. Compare their AIC, with reml=False if their fixed effects differ."
            )
    effect_counts = [sum(len(effects) for _, effects in blocks) for blocks in (reduced_blocks, full_blocks)]
    return effect_counts[1] - effect_counts[0] + max(len(full.estimate.sp) - len(reduced.estimate.sp), 0)


def _multiply_covariance_basis(fit: Fit, probes: Array) -> Array:
    """Return ``Z E Z'`` times ``probes`` (k, n), as a unit column (k n,) for each variance or covariance ``E``."""
    rows, products = fit.rows, []
    for grouping in fit.group_effects:
        level_rows = grouping.read(rows.columns, rows.size)
        values, sums = (
            level_rows.get_values(),
            level_rows.sum_products(grouping.level_count, np.ones(rows.size), probes, False),
        )
        for _, block in grouping.blocks:
            for a, b in combinations_with_replacement(range(block.start, block.stop), 2):
                products.append(
                    np.ravel(values[a] * sums[b][:, level_rows.codes] + values[b] * sums[a][:, level_rows.codes])
                )
    return np.transpose(products) / np.linalg.norm(products, axis=1)


def _spans_covariances(full: Fit, reduced: Fit) -> bool:
    """Return whether every covariance of the response under ``reduced`` is a combination of those under ``full``."""
    if not full.spec.groupings or full.is_partitioned or reduced.is_partitioned or full.rows.size != reduced.rows.size:
        return False
    probes = np.random.default_rng(0).standard_normal((PROBE_COUNT, full.rows.size))
    basis, targets = (_multiply_covariance_basis(fit, probes) for fit in (full, reduced))
    return bool(np.linalg.norm(targets - basis @ np.linalg.lstsq(basis, targets)[0]) < SPAN_TOLERANCE)


def _warn_of_few_groups(reduced: Fit, full: Fit) -> None:
    """Warn if ``full`` adds a fixed effect that few groups inform."""
    added = ~np.isin(full.names, reduced.names) & (full.estimate.edf == 1)
    if added.any() and (df := np.broadcast_to(full.coefficient_df, added.shape)[added].min()) < MIN_RELIABLE_DF:
        warn(
            f"An added fixed effect has only {df:.1f} degrees of freedom, so the likelihood-ratio p-value is too "
            "small. anova of the larger fit alone gives a test that holds its level.",
            LinferWarning,
        )
