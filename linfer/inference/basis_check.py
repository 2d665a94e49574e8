"""Diagnostics of smooth terms: adequacy of the basis dimension ``k``, and concurvity."""

from __future__ import annotations

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ..data.model_frame import ModelFrame
from ..data.rows import Chunk, Dataset
from ..formula.smooth_terms import SmoothTerm
from ..objective.losses import HessianType
from ..runtime import Array, check_memory, ignore_float_errors, parallel_map
from .basis_validation import has_grouped_rows, list_distinct_values
from .fit import Fit
from .goodness import get_null_deviance, get_pearson_chi2
from .residual_spectrum import ResidualPattern, test_spectrum

SIGNIFICANCE_LEVEL = 0.005  # of the residual pattern test, for increasing k
FIRST_SIGNIFICANCE_LEVEL = 0.05  # for a curve's first basis, which misses peaks; a needless increase costs only time
MAX_FIRST_K, MAX_FIRST_FACTOR, MAX_CHEAP_ROWS = 10, 6, 20_000  # that level applies up to this k, growth and row count
PARALLEL_ROW_THRESHOLD = 20_000  # with more rows, the smooths are binned in parallel
MAX_UNIVARIATE_BINS = 512  # limits the size of the cosine transform
MAX_MULTIVARIATE_BINS = 2000  # the same, over all the arguments of a smooth
ROUNDING_GUARD = 1e-9  # added before rounding down, so that rounding error does not lower an integer
CLIPPING_QUANTILES = [0.1, 0.9]  # of the residuals of a loss that is not a likelihood
DIVISION_GUARD = 1e-300  # avoids division by zero for an all-zero column
CONCURVITY_RCOND = 1e-12  # singular value cutoff for the normalised Gram matrix of the other terms

# Binning by lookup table
MIN_LOOKUP_ROWS = 50_000  # fewer rows use binary search
MIN_LOOKUP_EDGES = 100  # as do fewer bin edges
LOOKUP_TABLE_SIZE = 2**16  # cells between the first and the last edge

# Increasing k
MIN_GROWTH_RATIO = 1.15  # a smaller increase of the column count is skipped, unless it reaches max_k
MAX_DENSE_COLUMNS = 2000  # budget for the dense part of the design
MIN_BANDWIDTH_RATIO = 1.6  # to the smallest node spacing; a narrower kernel gets the finest grid
MAX_RELIABLE_DISPERSION = 1.3  # overdispersion alone inflates the edf, so above this the edf is not used
HIGH_EDF_FRACTION = 0.85  # edf per column above which the basis limits the fit
EXACT_FIT_RATIO = 1e-12  # of the null deviance; a smaller deviance is rounding error

# A univariate smooth that meets all four conditions is limited by its penalty, not by k.
PENALTY_LIMITED_MIN_K = 20
PENALTY_LIMITED_MAX_EDF_FRACTION = 0.25
PENALTY_LIMITED_MIN_PVALUE = 1e-30
PENALTY_LIMITED_MIN_EDF = 6

# Decreasing k
COLUMNS_PER_EDF = 3  # the target ratio of k to the edf
MIN_INFORMATIVE_EDF = 3  # a flatter fit does not indicate the k that it needs
MAX_SHRINK_RATIO = 0.7  # of the new k to the current one; a smaller reduction is skipped


def estimate_dispersion(fit: Fit) -> float:
    """Return ``fit.scale`` or, if the family fixes the dispersion, Pearson's estimate bounded below by 1."""
    if fit.has_stacked_design:
        return 1.0
    return fit.scale if fit.family.has_scale else max(get_pearson_chi2(fit) / max(fit.df_resid_unseparated, 1), 1)


def _bound_residuals(fit: Fit) -> tuple[Callable[[Chunk], Array], float]:
    """Return a function that gives a chunk's residuals, centred and clipped, and their variance.

    A quantile's own scores have little power in a tail, and under ties they follow the fitted curve.
    """

    def compute_residuals(chunk: Chunk) -> Array:
        return (chunk.y - fit.compute_eta(chunk)) * np.sqrt(chunk.precision)

    low, high = fit.rows.compute_quantiles(compute_residuals, CLIPPING_QUANTILES)
    total, squares = (
        fit.rows.map_reduce(
            lambda chunk: chunk.frequency_weighted_sum((compute_residuals(chunk).clip(low, high) - low) ** [[1], [2]])
        )
        / fit.rows.nobs
    )
    return (
        lambda chunk: (compute_residuals(chunk).clip(low, high) - low - total) / np.sqrt(chunk.precision),
        float(squares - total**2),
    )


def test_residual_patterns(fit: Fit, smooths: list[SmoothTerm]) -> list[ResidualPattern]:
    """Test the residuals for structure that the basis of each smooth cannot represent.

    Scores are summed in bins with equally many distinct argument values.
    """
    data = fit.require_training_data("The basis dimension check")
    map_function: Any = parallel_map if fit.rows.size > PARALLEL_ROW_THRESHOLD else map

    def compute_bin_edges(smooth: SmoothTerm) -> list[Array]:
        argument_count, edges = len(smooth.arguments), []
        max_bins = MAX_UNIVARIATE_BINS if argument_count == 1 else MAX_MULTIVARIATE_BINS
        for distinct_values in list_distinct_values(fit, smooth):
            bin_count = min(len(distinct_values), int(max(min(fit.nobs / 2, max_bins), 2) ** (1 / argument_count)))
            edges.append(distinct_values[np.arange(1, bin_count) * len(distinct_values) // bin_count])
        return edges

    def compute_scores_and_weights(chunk: Chunk) -> Array:
        """Return the scores and their variances, (2, predictors, rows)."""
        eta = fit.compute_eta(chunk)
        if compute_bounded is None:
            _, score, weight, _ = fit.estimate.loss.compute_derivatives(chunk, eta, HessianType.EXPECTED)
        else:
            score, weight = compute_bounded(chunk), None
        if weight is None:
            weight = np.ones(chunk.size)
        elif fit.has_stacked_design:
            weight = weight[np.equal(*np.tril_indices(len(score)))]
        stacked = chunk.apply_weights(np.array([score, weight]).reshape(2, -1, chunk.size))
        return stacked if fit.estimate.separation is None else np.where(np.isfinite(eta), stacked, 0)

    def compute_bin_sums(model_frame: ModelFrame, rows: Dataset) -> list[Array]:
        by_predictor = list(zip(*rows.map_concatenate(compute_scores_and_weights), strict=True))

        def sum_predictors(pair: tuple[SmoothTerm, list[Array]]) -> Array:
            return np.concatenate([_sum_by_bin(*pair, model_frame, *values) for values in by_predictor], axis=1)

        return list(map_function(sum_predictors, list(zip(smooths, edges_by_smooth, strict=True))))

    compute_bounded, dispersion = (None, estimate_dispersion(fit)) if fit.kind.has_likelihood else _bound_residuals(fit)
    edges_by_smooth = list(map_function(compute_bin_edges, smooths)) if smooths else []
    return [
        test_spectrum(smooth, sums[0], sums[1], dispersion, compute_bounded is None)
        for smooth, sums in zip(smooths, data.map_rows(compute_bin_sums) if smooths else [], strict=True)
    ]


def _sum_by_bin(
    smooth: SmoothTerm, edges: list[Array], model_frame: ModelFrame, scores: Array, weights: Array
) -> Array:
    """Return the sums of ``scores`` and ``weights`` in each bin, (2, components, *bins per argument)."""
    values, cell_indices = (
        [factor.evaluate(model_frame.columns, model_frame.size) for factor in smooth.factors],
        np.zeros(1, np.intp),
    )
    if smooth.by is not None and smooth.by.levels is None:
        scores, weights = scores * values[-1], weights * np.square(values[-1], dtype=float)
    elif smooth.by is not None:
        cell_indices = values[-1].astype(np.intp)
    for x, argument_edges in zip(values, edges, strict=False):
        cell_indices = cell_indices * (len(argument_edges) + 1) + _find_bin_indices(x, argument_edges)
    shape = [smooth.curve_levels.stop, *(len(argument_edges) + 1 for argument_edges in edges)]
    sums = [np.bincount(cell_indices, summands, prod(shape)).reshape(shape) for summands in (scores, weights)]
    return np.array(sums)[:, smooth.first_level :]


def _find_bin_indices(x: Array, edges: Array) -> Array:
    """Return ``searchsorted(edges, x, "right")``, approximated by a fine lookup table for large ``x``."""
    if len(x) < MIN_LOOKUP_ROWS or len(edges) < MIN_LOOKUP_EDGES:
        return np.searchsorted(edges, x, "right")
    cell_width = (float(edges[-1]) - float(edges[0])) / LOOKUP_TABLE_SIZE
    if cell_width > np.median(np.diff(edges)) / 4:
        return np.searchsorted(edges, x, "right")
    table = np.searchsorted(edges, edges[0] + cell_width * (np.arange(LOOKUP_TABLE_SIZE + 3) - 0.5), "right")
    return table.take(((x - float(edges[0])) / cell_width + 1).clip(0, LOOKUP_TABLE_SIZE + 2).astype(np.intp))


@ignore_float_errors
def propose_larger_k(fit: Fit) -> tuple[dict[str, list[int]], list[str]]:
    """Return a larger ``k``, by name, for each smooth that is below ``max_k`` and is limited by its basis.

    Also return the names of the smooths that get none because their residuals look like autocorrelated noise.
    """
    candidates = [smooth for smooth in fit.spec.smooths.values() if smooth.max_k != smooth.k]
    if not candidates or not fit.estimate.converged or not fit.df_resid_unseparated > 1:
        return {}, []
    kernel_names = [term.name for term in fit.spec.smooth_terms if fit.spec.smooths[term.name].is_kernel]
    bandwidths = dict(zip(kernel_names, fit.estimate.bandwidths, strict=True))
    min_bandwidths = {
        smooth.name: MIN_BANDWIDTH_RATIO * np.diff(smooth.nodes).min() for smooth in candidates if smooth.is_kernel
    }
    proposals = {
        name: fit.spec.smooths[name].max_k for name, bound in min_bandwidths.items() if bandwidths[name] < bound
    }
    splines, serial_names = [smooth for smooth in candidates if not smooth.is_kernel], []
    column_budget = min(fit.nobs / 2, MAX_DENSE_COLUMNS) / len(fit.predictors) - fit.spec.design.dense_size
    is_edf_reliable = fit.family.has_scale or estimate_dispersion(fit) < MAX_RELIABLE_DISPERSION
    is_exact_fit = fit.estimate.loss.is_quadratic and fit.estimate.deviance < EXACT_FIT_RATIO * get_null_deviance(fit)
    for smooth, (pvalue, pattern_factor, is_serial_noise) in zip(
        splines, test_residual_patterns(fit, splines), strict=True
    ):
        edf_fraction = max(
            _compute_unconstrained_edf(fit)[columns].mean()
            for _, term, columns in fit.smooth_components
            if term.name == smooth.name
        )
        argument_count, margin_count, component_count = len(smooth.arguments), len(smooth.k), len(smooth.labels)
        is_penalty_limited = (
            smooth.k[0] > PENALTY_LIMITED_MIN_K
            and edf_fraction < PENALTY_LIMITED_MAX_EDF_FRACTION
            and pvalue > PENALTY_LIMITED_MIN_PVALUE
            and edf_fraction * smooth.k[0] > PENALTY_LIMITED_MIN_EDF
            and argument_count == 1
        )
        is_first = argument_count == 1 and smooth.k[0] <= MAX_FIRST_K and fit.nobs <= MAX_CHEAP_ROWS
        is_first_peak = is_first and pattern_factor <= MAX_FIRST_FACTOR and pvalue < FIRST_SIGNIFICANCE_LEVEL
        has_pattern = pvalue < SIGNIFICANCE_LEVEL or is_first_peak
        has_high_edf = is_edf_reliable and edf_fraction > HIGH_EDF_FRACTION
        if is_exact_fit or is_penalty_limited or not (has_pattern or has_high_edf):
            continue
        if is_serial_noise and not has_grouped_rows(fit, smooth):  # for grouped rows, validation decides
            serial_names.append(smooth.name)
            continue
        argument_factor = pattern_factor if has_pattern else 2.0 ** (1 / argument_count)
        max_factor = (1 + max(column_budget, 0) / (component_count * prod(smooth.k))) ** (1 / margin_count)
        factor = min(argument_factor ** (argument_count / margin_count), max_factor)
        k = [
            min(int(size * factor + ROUNDING_GUARD), limit) for size, limit in zip(smooth.k, smooth.max_k, strict=True)
        ]
        if prod(k) > MIN_GROWTH_RATIO * prod(smooth.k) or (k == smooth.max_k):
            proposals[smooth.name] = k
            column_budget -= component_count * (prod(k) - prod(smooth.k))
    return proposals, serial_names


@ignore_float_errors
def propose_smaller_k(fit: Fit, enlarged_names: Collection[str]) -> dict[str, list[int]]:
    """Return a smaller ``k`` for each univariate spline in ``enlarged_names`` whose ``k`` far exceeds its edf."""
    edf_by_name = {
        name: 0.0
        for name in enlarged_names
        if len(fit.spec.smooths[name].arguments) == 1 and not fit.spec.smooths[name].is_kernel
    }
    for _, term, columns in fit.smooth_components:
        if term.name in edf_by_name:
            edf_by_name[term.name] = max(edf_by_name[term.name], _compute_unconstrained_edf(fit)[columns].sum())
    target_k = {name: int(COLUMNS_PER_EDF * edf) for name, edf in edf_by_name.items() if edf > MIN_INFORMATIVE_EDF}
    return {name: [k] for name, k in target_k.items() if k < MAX_SHRINK_RATIO * fit.spec.smooths[name].k[0]}


def _compute_unconstrained_edf(fit: Fit) -> Array:
    """Return the edf (p,) of each column, ignoring shape constraints.

    A monotone step function needs a fine basis even though its constrained edf is small.
    """
    state = fit.require_training_data("").solver_state
    if state is None or state.penalty.ridge is None or not state.step_solver.has_objective:
        return fit.estimate.edf
    return 1 - state.basis.scatter(state.penalty.ridge * state.cov_unscaled.variances)


@ignore_float_errors
def check_smooths(fit: Fit) -> pd.DataFrame:
    """Return the column count, edf, residual pattern p-value and concurvity of each smooth.

    Concurvity is the fraction of the fitted smooth's sum of squares that the other columns explain.
    """
    column_count = len(fit.params)
    check_memory(6 * column_count**2, "The check of concurvity", "Leave out the largest factor.")
    splines = [smooth for smooth in fit.spec.smooths.values() if smooth.k and not smooth.is_kernel]
    pvalues = {
        smooth.name: pvalue
        for smooth, (pvalue, _, _) in zip(splines, test_residual_patterns(fit, splines), strict=True)
    }
    gram, table_rows = fit.rows.compute_gram(lambda chunk: chunk.frequency).to_array(), {}
    column_norms = np.sqrt(gram.diagonal() + DIVISION_GUARD)
    gram /= np.outer(column_norms, column_norms)
    for term in fit.spec.smooth_terms:
        term_mask = np.isin(np.arange(column_count), range(term.start, term.stop))
        term_coef = fit.estimate.coef * column_norms * term_mask
        cross_products = (gram @ term_coef)[~term_mask]
        other_coef = np.linalg.lstsq(gram[np.ix_(~term_mask, ~term_mask)], cross_products, rcond=CONCURVITY_RCOND)[0]
        concurvity = cross_products @ other_coef / (term_coef @ gram @ term_coef)
        table_rows[term.name] = (
            term_mask.sum(),
            fit.estimate.edf[term_mask].sum(),
            pvalues.get(term.name, np.nan),
            np.clip(concurvity, 0, 1),
        )
    return pd.DataFrame(list(table_rows.values()), list(table_rows), ["columns", "edf", "pattern_pvalue", "concurvity"])
