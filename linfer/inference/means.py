"""Estimated marginal means and their pairwise comparisons."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..errors import LinferError, check_choice, check_number
from ..formula.coding import format_column_label
from ..runtime import Array, check_memory, ignore_float_errors
from . import scenarios
from .distributions import MAX_DF, compute_critical_value, compute_two_sided_pvalue
from .fit import Fit
from .prediction import is_link_scale
from .wald import Contrasts, build_contrasts, compute_estimable_mask

CANCELLATION_TOLERANCE = 1e-12  # relative; a smaller difference between two design rows is rounding error
TUKEY_BRACKET_MARGIN = 0.1  # added to Bonferroni's critical value, so that the bracket contains Tukey's
TUKEY_NODE_COUNT = 16  # degrees of freedom at which the critical value is computed, where they differ between pairs
MAX_INTEGRATED_DF = 1e8  # beyond this the standard deviation counts as known
MAX_RANGE = 50  # upper end of the tabulated range distribution, in standard deviations
QUADRATURE_BATCH_SIZE = 5000  # values of q per batch, which bounds memory


def build_reference_grid(fit: Fit, focal: Any, at: dict[str, Any]) -> tuple[pd.Index, Array]:
    """Return the cells of the ``focal`` factors, and their design rows (cells, p) averaged over the reference grid.

    The grid weights all levels of the other factors equally and fixes each continuous variable at its mean, unless
    ``at`` gives its values. A term depends only on its variables, so it is averaged over the grid of those alone.
    """
    spec = scenarios.require_formula_spec(fit, "A marginal mean")
    scenarios.check_variables(fit, at)
    focal_items = list(focal) if isinstance(focal, list | tuple) else [focal]
    focal_names = [
        name
        for item in focal_items
        for name in ([item] if item in spec.variables else spec.get_term_variables(spec.get_term(item)))
    ]
    levels_by_name = {
        name: list(np.atleast_1d(np.array(at[name], object))) if name in at else scenarios.get_levels(fit, name)
        for name in spec.variables
    }
    if continuous_names := [name for name in focal_names if levels_by_name[name] is None]:
        raise LinferError(
            f"{continuous_names[0]!r} is not a factor. Give its values, as in at={{{continuous_names[0]!r}: [1, 2]}}."
        )
    grids: dict[str, list[Any]] = {
        name: levels or [scenarios.get_reference_values(fit)[name]] for name, levels in levels_by_name.items()
    }
    shape = [len(grids[name]) for name in focal_names]
    check_memory(
        4 * prod(shape) * len(spec.names), f"The marginal means of {prod(shape):,} cells", "Choose fewer factors."
    )
    cells, design_rows = np.indices(shape).reshape(len(shape), -1), np.zeros((prod(shape), len(fit.names)))
    for predictor, term in ((part, term) for part in fit.predictors for term in part.spec.terms):
        term_focal_names = [name for name in focal_names if name in spec.get_term_variables(term)]
        names = term_focal_names + [name for name in spec.get_term_variables(term) if name not in term_focal_names]
        grid_shape = [len(grids[name]) for name in names]
        grid_size, focal_shape = prod(grid_shape), grid_shape[: len(term_focal_names)]
        grid_indices = np.indices(grid_shape).reshape(len(names), grid_size)
        columns = {
            name: scenarios.repeat_column(spec, name, grids[name], indices)
            for name, indices in zip(names, grid_indices, strict=True)
        }
        term_mask = np.isin(np.arange(len(predictor.spec.names)), range(term.start, term.stop))
        design = predictor.spec.design.select(term_mask).select_storage(grid_size)
        group_count = prod(focal_shape)
        groups = (np.arange(grid_size) // (grid_size // group_count)).astype(np.uint32)
        matrix = design.build_matrix(spec.evaluate_term_predictors(term, columns, grid_size), grid_size)
        weights = np.full(grid_size, group_count / grid_size)
        averages = design.sum_by_group(matrix.sum_by_group(groups, group_count, weights))
        term_cells = [cells[focal_names.index(name)] for name in term_focal_names]
        design_rows[:, predictor.columns][:, term.columns] = averages[
            np.ravel_multi_index(term_cells, focal_shape) if term_cells else 0
        ]
    index = pd.MultiIndex.from_product([grids[name] for name in focal_names], names=focal_names)
    return index if len(focal_names) > 1 else index.get_level_values(0), design_rows


@ignore_float_errors
def compute_marginal_means(fit: Fit, focal: Any, at: dict[str, Any], which: str, alpha: float) -> pd.DataFrame:
    """Return the marginal mean, standard error and interval of each cell of ``focal``, on the scale ``which``."""
    index, design_rows = build_reference_grid(fit, focal, at)
    _, eta, se, df, _ = build_contrasts(
        fit, index, design_rows @ fit.estimate.coef, design_rows, compute_estimable_mask(fit, design_rows)
    )
    bounds = [eta + sign * compute_critical_value(alpha, df) * se for sign in (-1, 1)]
    if not is_link_scale(which):
        link = fit.family.link
        with np.errstate(all="ignore"):
            bounds, mu = [link.inverse(link.clip_to_monotone_range(bound, eta)) for bound in bounds], link.inverse(eta)
            eta, se = mu, se * np.abs(link.slope(eta, mu))
    frame = pd.DataFrame(
        {"mean": eta, "se": se, "ci_lower": np.minimum(*bounds), "ci_upper": np.maximum(*bounds)}, index
    )
    frame.columns.name = fit.kind.population_note
    return frame.assign(df=df) if np.ndim(df) else frame


class Pairwise(Contrasts):
    """All pairwise differences between marginal means, on the link scale.

    ``pvalue`` is adjusted for multiple comparisons. Intervals are simultaneous, by Tukey's method or otherwise
    Bonferroni's. With ``method="none"`` neither is adjusted.
    """

    method, means = "tukey", 2

    def _compute_pvalues(self) -> Array:
        """Return the p-values, adjusted by ``method``."""
        unadjusted, test_count = (
            compute_two_sided_pvalue(self._statistic, self._df),
            np.isfinite(self._statistic).sum(),
        )
        if self.method == "tukey" and self.means > 2:
            ranges = np.sqrt(2) * np.abs(self._statistic)
            return np.clip(compute_studentized_range_pvalue(ranges, self.means, self._df), unadjusted, 1)
        if self.method != "holm":
            return np.minimum(unadjusted * (test_count if self.method == "bonferroni" else 1), 1)
        order, adjusted = np.argsort(unadjusted), np.empty(len(unadjusted))
        adjusted[order] = np.minimum(
            np.maximum.accumulate(unadjusted[order] * (test_count - np.arange(len(unadjusted)))), 1
        )
        return adjusted

    def _compute_critical_value(self, alpha: float) -> Any:
        """Return the critical value of the intervals at level ``1 - alpha``."""
        check_number("alpha", alpha, 0, 1)
        bonferroni = compute_critical_value(alpha / (1 if self.method == "none" else len(self._effect)), self._df)
        if self.method != "tukey" or self.means <= 2 or np.isnan(bonferroni).all():
            return bonferroni
        if not np.ndim(self._df):
            return _find_tukey_value(alpha, self.means, self._df)
        # The ratio to the t value is nearly linear in 1 / df.
        inverse_df = 1 / self._df
        nodes = np.unique(np.linspace(np.nanmin(inverse_df), np.nanmax(inverse_df), TUKEY_NODE_COUNT).round(6))
        node_df = 1 / np.maximum(nodes, 1 / MAX_DF)
        ratios = [_find_tukey_value(alpha, self.means, df) for df in node_df] / compute_critical_value(alpha, node_df)
        return np.interp(inverse_df, nodes, ratios) * compute_critical_value(alpha, self._df)

    @property
    def result_frame(self) -> pd.DataFrame:
        """`summary_frame`, under statsmodels' name."""
        return self.summary_frame()


def compare_pairwise(fit: Fit, term: Any, method: str, at: dict[str, Any]) -> Pairwise:
    """Return the pairwise differences between the marginal means of ``term``, adjusted by ``method``."""
    index, design_rows = build_reference_grid(fit, term, at)
    return test_differences(fit, index, design_rows @ fit.estimate.coef, design_rows, method)


def test_differences(fit: Fit, index: pd.Index, values: Array, design_rows: Array, method: str) -> Pairwise:
    """Return the pairwise differences of ``values`` (cells,), which have the gradients ``design_rows`` (cells, p)."""
    check_choice("method", method, ("tukey", "holm", "bonferroni", "none"))
    check_memory(
        2 * len(design_rows) ** 2 * design_rows.shape[1],
        f"All the pairs of {len(design_rows):,} means",
        "Use t_test for the pairs that matter.",
    )
    first, second = np.triu_indices(len(design_rows), 1)
    names = [
        " ".join(map(format_column_label, key)) if isinstance(key, tuple) else format_column_label(key) for key in index
    ]
    labels = [f"{names[j]} - {names[i]}" for i, j in zip(first, second, strict=True)]
    differences = design_rows[second] - design_rows[first]
    differences[np.abs(differences) < CANCELLATION_TOLERANCE * np.abs(design_rows[first])] = 0
    effects = (values[second] - values[first]) * differences.any(axis=1)
    result = Pairwise(*build_contrasts(fit, labels, effects, differences, compute_estimable_mask(fit, differences)))
    result.note = fit.kind.population_note
    result.method, result.means = method, len(design_rows)
    return result


def _find_tukey_value(alpha: float, mean_count: int, df: float) -> float:
    """Return the t value of Tukey's simultaneous intervals for ``mean_count`` means."""
    from scipy.optimize import brentq

    bonferroni = compute_critical_value(alpha / math.comb(mean_count, 2), df)
    return brentq(
        lambda t: compute_studentized_range_pvalue(np.array([np.sqrt(2) * t]), mean_count, df)[0] - alpha,
        0,
        bonferroni + TUKEY_BRACKET_MARGIN,
    )


@lru_cache(maxsize=8)
def _tabulate_range_tail(mean_count: int) -> Callable[[Array], Array]:
    """Return the log upper tail probability of the range of ``mean_count`` standard normal variables."""
    from scipy.interpolate import CubicSpline

    ranges, z = np.linspace(0, MAX_RANGE, 1001)[:, None], np.linspace(-9, 35, 441)
    with np.errstate(all="ignore"):  # P(range > r | maximum = z), and the density of the maximum
        conditional_tail = -np.expm1(
            (mean_count - 1) * np.log1p(-np.exp(special.log_ndtr(z - ranges) - special.log_ndtr(z)))
        )
        max_density = mean_count * np.exp(-(z**2) / 2 + (mean_count - 1) * special.log_ndtr(z)) / np.sqrt(2 * np.pi)
    return CubicSpline(ranges[:, 0], np.log(conditional_tail @ max_density * (z[1] - z[0])))


def compute_studentized_range_pvalue(q: Array, mean_count: int, df: Any) -> Array:
    """Return the upper tail probability of the studentised range of ``mean_count`` means, at each value of ``q``.

    ``df`` is a number or has the shape of ``q``. One fixed quadrature serves all values. SciPy integrates each value
    adaptively, which takes minutes for the pairs of a factor with many levels.
    """
    log_tail, all_df = _tabulate_range_tail(mean_count), np.minimum(np.atleast_1d(df), MAX_INTEGRATED_DF)
    node_count, tails = 800 if (all_df < 5).any() else 200, []
    for batch in np.array_split(np.arange(len(q)), len(q) // QUADRATURE_BATCH_SIZE + 1):
        # Integrate over the logarithm of the estimated standard deviation.
        batch_df = all_df[batch] if np.ndim(df) else all_df
        log_stds = np.linspace(-40 / batch_df - 12 / np.sqrt(2 * batch_df), 7 / np.sqrt(2 * batch_df), node_count)
        weights = np.exp(batch_df * (log_stds - np.expm1(2 * log_stds) / 2))
        values = np.exp(log_tail(np.minimum(q[batch] * np.exp(log_stds), MAX_RANGE)))
        tails.append((values * weights).sum(axis=0) / weights.sum(axis=0))
    return np.concatenate(tails)
