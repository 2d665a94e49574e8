"""P-values and critical values. Infinite degrees of freedom select the normal or chi-square distribution."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from ..errors import check_number

MAX_DF = 1e15  # stands for infinity in an array of degrees of freedom


def compute_two_sided_pvalue(statistic: Any, df: Any) -> Any:
    """Return the p-value of a t or z statistic. ``df`` is a number, or an array with a value for each statistic."""
    if np.all(df == np.inf):
        return 2 * special.ndtr(-np.abs(statistic))
    return 2 * special.stdtr(np.minimum(df, MAX_DF), -np.abs(statistic))


def compute_critical_value(alpha: float, df: Any) -> Any:
    """Return the t or z value that leaves ``alpha / 2`` in each tail, in the shape of ``df``."""
    check_number("alpha", alpha, 0, 1)
    if isinstance(df, np.ndarray):
        return -special.stdtrit(np.minimum(df, MAX_DF), alpha / 2)
    return -float(special.ndtri(alpha / 2) if df == np.inf else special.stdtrit(df, alpha / 2))


def compute_chi2_or_f_pvalue(chi_square: Any, df: Any, df_denominator: float = np.inf) -> Any:
    """Return the p-value of a chi-square statistic or, given a denominator, of ``F = chi_square / df``."""
    chi_square, df = np.maximum(chi_square, 0), np.where(np.greater(df, 0), df, np.nan)
    if df_denominator == np.inf:
        return special.chdtrc(df, chi_square)
    return special.fdtrc(df, df_denominator, chi_square / df)


def compute_f_quantile(alpha: float, df: float, df_denom: float) -> float:
    """Return the upper ``alpha`` quantile of the F distribution."""
    check_number("alpha", alpha, 0, 1)
    return float(special.chdtri(df, alpha) / df if df_denom == np.inf else special.fdtri(df, df_denom, 1 - alpha))
