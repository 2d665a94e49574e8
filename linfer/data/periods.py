"""The time order of a panel's rows."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..errors import LinferError
from ..runtime import Array
from .columns import Column


def encode_periods(times: Column) -> Array:
    """Return each row's period (n,), counted from 0, or -1 where it is missing.

    Whole numbers, periods and monthly dates advance in steps of their greatest common divisor, so a period that no
    row has is still a gap. Any other values are numbered in their sorted order.
    """
    if times.kind == "text":
        raise LinferError("The time is text, whose order is unknown. Convert it to numbers, dates or a category.")
    is_observed = np.ones(len(times), bool) if times.missing_mask is None else ~times.missing_mask
    observed, periods = times.take(is_observed), np.full(len(times), -1)
    _, first_rows, ranks = np.unique(observed.values, return_index=True, return_inverse=True)
    if len(first_rows) > 1 and (positions := _count_regular_steps(observed.take(first_rows))) is not None:
        distances = (positions - positions[0]).astype(np.int64)
        ranks = (distances // np.gcd.reduce(distances))[ranks]
    periods[is_observed] = ranks
    return periods


def _count_regular_steps(times: Column) -> Array | None:
    """Return the distinct, sorted ``times`` as whole numbers of their unit, or None if they have none."""
    if times.kind == "number":
        values = times.values
        years, months = np.divmod(values, 100)
        if (
            years[0] < years[-1]
            and all(1000 < year < 3000 for year in years[[0, -1]])
            and np.isin(months, range(1, 13)).all()
        ):
            raise LinferError(
                f"The time has codes such as {values[0]:.0f}, which jump at each new year. Convert it to dates, or to "
                "year * 12 + month."
            )
        return values if (values == np.rint(values)).all() else None
    if not times.kind.endswith("date"):
        return None
    dates = times.to_series()
    if times.period is not None:
        return dates.astype("int64").to_numpy()
    months = (12 * dates.dt.year + dates.dt.month).to_numpy()
    is_monthly = (dates.dt.day.nunique() == 1 or dates.dt.is_month_end.all()) and np.diff(months).all()
    return months if is_monthly else None


def find_lagged_rows(times: Column, units: Column | None, lag: int) -> Array:
    """Return the index (n,) of the row of the same unit ``lag`` periods earlier, or -1."""
    periods = encode_periods(times)
    codes = np.zeros(len(periods), int) if units is None else pd.factorize(units.to_series())[0]
    rows = np.flatnonzero((periods >= 0) & (codes >= 0))
    lagged = np.full(len(periods), -1)
    positions = PanelIndex(codes[rows], periods[rows]).find_lagged(lag)
    lagged[rows] = np.where(positions < 0, -1, rows[positions])
    return lagged


class PanelIndex:
    """A lookup of rows by their codes of ``units`` and ``periods``, both (n,). Each pair may occur once."""

    def __init__(self, units: Array, periods: Array) -> None:
        self._units, self._periods = units.astype(np.int64), periods
        self._distinct_periods = pd.Index(np.unique(periods))
        self._keys = pd.Index(self._compute_keys(0))
        if not self._keys.is_unique:
            raise LinferError(
                f"{self._keys.duplicated().sum():,} rows repeat a time within their unit, so their order is "
                "undefined. Check the unit and time columns, or combine those rows."
            )

    def _compute_keys(self, lag: int) -> Array:
        ranks = self._distinct_periods.get_indexer(self._periods - lag)
        return np.where(ranks < 0, -1, self._units * len(self._distinct_periods) + ranks)

    def find_lagged(self, lag: int) -> Array:
        """Return the position (n,) of the row of the same unit ``lag`` periods earlier, or -1."""
        return self._keys.get_indexer(self._compute_keys(lag))
