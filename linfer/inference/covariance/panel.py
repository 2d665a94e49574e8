"""Meats for panels whose scores are correlated over time. Both weight the lags by Bartlett's kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.periods import PanelIndex
from ...data.rows import FREQUENCY
from ...errors import LinferError, format_count
from ...runtime import Array, check_memory
from .equations import CLUSTER_KEY, EstimatingEquations
from .sandwich import Meat
from .small_sample import get_single_clustering

PERIOD_KEY = "~period"


def estimate_cross_sectional_meat(equations: EstimatingEquations, periods: Array, lag_count: int | None) -> Meat:
    """Return the meat of Driscoll and Kraay (1998), which allows any correlation between units.

    The corrections and the default ``lag_count``, the fourth root of the number of periods, are fixest's.
    """
    fit, rows = equations.fit, equations.attach_columns({PERIOD_KEY: periods})
    distinct, codes = np.unique(rows.materialize().columns[PERIOD_KEY], return_inverse=True)
    if (count := len(distinct)) < 2:
        raise LinferError("Driscoll-Kraay standard errors need several periods, but the time has one value.")
    lag_count = _resolve_lag_count(lag_count, distinct)
    sums = rows.with_columns({PERIOD_KEY: codes.astype(np.uint32)}).map_reduce(
        lambda chunk: equations.sum_scores_by_cluster(chunk, np.ascontiguousarray(chunk.columns[PERIOD_KEY]), count)
    )
    matrix = _sum_lagged_products(sums, PanelIndex(np.zeros(count), distinct), lag_count)
    correction = count / (count - 1) * (rows.nobs - 1) / fit.df_resid_unseparated
    return Meat(
        f"Driscoll-Kraay, {format_count(lag_count, 'lag')} of {count:,} periods", matrix * correction, count - 1
    )


def estimate_within_unit_meat(
    equations: EstimatingEquations, units: Mapping[str, Any], periods: Array, lag_count: int | None
) -> Meat:
    """Return the meat of Newey and West (1987) within each of the independent ``units``."""
    name, unit_codes = get_single_clustering(units, "cov_type='hac-panel'")
    fit, rows = equations.fit, equations.attach_columns({PERIOD_KEY: periods, CLUSTER_KEY: unit_codes}).materialize()
    if FREQUENCY in rows.columns:
        raise LinferError("HAC standard errors need each observation's time index, so they cannot take freq_weights.")
    check_memory(3 * rows.size * rows.design.size, "The scores of a panel", "Use cov_type='cluster'.")
    lag_count = _resolve_lag_count(lag_count, np.unique(periods))
    index = PanelIndex(rows.columns[CLUSTER_KEY], rows.columns[PERIOD_KEY])
    matrix = _sum_lagged_products(rows.map_concatenate(equations.compute_row_scores).T, index, lag_count)
    df = fit.df_resid_unseparated
    return Meat(f"Newey-West within {name}, {format_count(lag_count, 'lag')}", matrix * (rows.nobs / df), df)


def _resolve_lag_count(lag_count: int | None, distinct_periods: Array) -> int:
    if lag_count is None:
        return int(len(distinct_periods) ** 0.25)
    if lag_count > (span := int(np.ptp(distinct_periods))):
        raise LinferError(f"maxlags={lag_count} must be less than the number of periods, {span + 1}.")
    return int(lag_count)


def _sum_lagged_products(scores: Array, index: PanelIndex, lag_count: int) -> Array:
    """Return the weighted sum (p, p) of the products of ``scores`` (n, p) with their lags."""
    matrix = scores.T @ scores
    for lag in range(1, lag_count + 1):
        lagged = index.find_lagged(lag)
        products = scores[lagged >= 0].T @ scores[lagged[lagged >= 0]]
        matrix += (1 - lag / (lag_count + 1)) * (products + products.T)
    return matrix
