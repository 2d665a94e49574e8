"""Conversion of an input column of any dtype to numeric values or level codes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError, format_list
from ..linalg.blocks import CODE_DTYPE
from ..runtime import Array
from .arrow import PLAIN_TEXT, decode_arrow
from .rows import take_rows
from .text import normalize_text, sort_unparsable_first

TIME_KINDS = ("date", "zoned date", "duration")
CONTINUOUS_KINDS = ("number", *TIME_KINDS)
MAX_EXACT_INTEGER = 2**53  # float64 cannot distinguish consecutive integers above this
MICROSECONDS_PER_DAY = 86_400e6
INT64_LIMIT = 2**63  # integers of smaller magnitude fit in int64
LEVEL_SCAN_PREFIX_ROWS = 20_000  # a prefix this long usually contains every level, so the rest is skipped
MAX_PYTHON_SORT_LEVELS = 10_000  # pandas sorts more levels than this much faster than Python


@dataclass(eq=False)
class Column:
    """The values of one column, with their missing-value mask.

    Attributes
    ----------
    kind
        ``"number"``, ``"date"``, ``"zoned date"`` or ``"duration"``, where ``values`` are numbers or days;
        ``"boolean"``, ``"text"`` or ``"category"``, where they are indices into ``levels``.
    missing_mask
        True where a value is missing, or None if none is.
    original
        The pandas object that backs ``values``. This reference makes pandas copy on the user's next write.
    is_integer
        Whether the input numbers were integers.
    all_finite
        Whether all values are known to be finite.
    exact_values
        An object array of numbers that have more digits than ``values`` can represent, such as long identifiers.
    period
        For dates that are the starts of periods, the pandas frequency, such as ``"Q-MAR"``.
    is_ordered
        Whether the input was an ordered category.
    """

    name: str
    kind: str
    values: Array
    missing_mask: Array | None = None
    levels: list[Any] | None = None
    original: Any = None
    is_integer: bool = False
    all_finite: bool = False
    exact_values: Array | None = None
    period: str | None = None
    is_ordered: bool = False

    def __len__(self) -> int:
        return self.values.shape[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({} if self.kind in TIME_KINDS else {"original": None})

    def take(self, selector: Array) -> Column:
        """Return the rows that ``selector``, a boolean mask or an index array, selects."""
        missing_mask = None if self.missing_mask is None else _normalize_mask(self.missing_mask[selector])
        original = self.original.iloc[selector] if self.kind in TIME_KINDS else None
        values = take_rows(self.values, np.flatnonzero(selector) if selector.dtype == bool else selector)
        exact_values = None if self.exact_values is None else self.exact_values[selector]
        return replace(self, values=values, missing_mask=missing_mask, original=original, exact_values=exact_values)

    def with_missing(self, index: int) -> Column:
        """Return a copy in which the value at ``index`` is missing."""
        row_mask = np.arange(len(self)) == index
        original = self.original.mask(row_mask) if self.kind in TIME_KINDS else None
        missing_mask = row_mask if self.missing_mask is None else row_mask | self.missing_mask
        return replace(self, missing_mask=missing_mask, original=original, all_finite=False, exact_values=None)

    def as_numeric(self, role: str) -> Array:
        """Return numeric values, with NaN where missing. ``role`` names the column's use in the error for text."""
        if self.levels is None:
            return self.values if self.missing_mask is None else self.to_floats()
        if not all(isinstance(level, int | float) for level in self.levels):
            raise LinferError(
                f"{role} must be numeric, but {self.name!r} contains text such as "
                f"{format_list(sort_unparsable_first(self.levels), 3)}. Convert it with pandas.to_numeric."
            )
        values = np.array([*self.levels, np.nan], float)[self.values]
        return values if self.missing_mask is None else np.where(self.missing_mask, np.nan, values)

    def to_floats(self) -> Array:
        """Return a float64 copy of a continuous column, with NaN where missing.

        A float16 or float32 value becomes the short decimal that it represents, so that it compares as it prints.
        """
        values = self.values.astype(float)
        if self.values.dtype.char in "ef":
            with np.errstate(all="ignore"):
                exponent = np.floor(np.log10(np.abs(values)))
                decimal_scale = 10.0 ** (np.finfo(self.values.dtype).precision - 1 - exponent)
                rounded = np.rint(values * decimal_scale) / decimal_scale
                round_trip_mask = rounded.astype(self.values.dtype) == self.values
                values = np.where(round_trip_mask & (decimal_scale >= 1), rounded, values)
        return values if self.missing_mask is None else np.where(self.missing_mask, np.nan, values)

    def convert_from_numeric(self, days: Any) -> Any:
        """Convert numbers to this column's kind. For dates and durations the unit is days."""
        if self.kind == "number":
            return days
        duration = convert_days_to_timedelta(days)
        epoch = pd.Timestamp(0, tz="UTC" if "zoned" in self.kind else None).as_unit("us")
        return duration if self.kind == "duration" else epoch + duration

    def to_categorical(self) -> Column:
        """Return the column as codes of the levels that occur, in their categorical order or else sorted."""
        if self.levels is None:
            if self.kind != "number":
                values = self.original
            elif self.is_integer:
                values = self.values
            else:
                values = self.to_floats()
            codes, levels = pd.factorize(values if self.exact_values is None else self.exact_values, sort=True)
            levels = [int(level) if self.is_integer else level for level in levels.tolist()]
            return Column(self.name, "category", codes.astype(CODE_DTYPE), self.missing_mask, levels)
        if self.kind == "text" and self.original is not None:  # unfiltered output of factorize: every level occurs
            return self
        used_mask = _find_used_codes(self.values, len(self.levels))
        if used_mask.all():
            return self
        levels = [level for level, is_used in zip(self.levels, used_mask, strict=True) if is_used]
        return replace(self, values=(np.cumsum(used_mask) - 1).astype(CODE_DTYPE)[self.values], levels=levels)

    def encode_levels(self, levels: list[Any], term: str) -> Array:
        """Return each row's index into a model's ``levels``. An unknown level raises an error that names ``term``."""
        encoded = self if self.levels is not None else self.to_categorical()
        assert encoded.levels is not None
        if encoded.levels == levels:
            return encoded.values
        code_by_level = {normalize_text(level): i for i, level in enumerate(levels)}
        code_mapping = [code_by_level.get(level, -1) for level in encoded.levels]
        codes = np.array(code_mapping, np.int32).take(encoded.values)
        if min(code_mapping, default=0) < 0 and codes.min(initial=0) < 0:
            unknown_levels = [encoded.levels[i] for i in np.unique(encoded.values[codes < 0])]
            noun = "levels" if len(unknown_levels) > 1 else "level"
            raise LinferError(
                f"{term!r} has the unknown {noun} {format_list(unknown_levels)}. "
                f"The model's levels are {format_list(levels)}. Drop or recode those rows."
            )
        return codes.view(CODE_DTYPE)

    def to_series(self) -> pd.Series:
        """Return the Series that formula expressions receive. Numbers are float64, to avoid integer overflow."""
        if self.kind in TIME_KINDS:
            dates = self.original.reset_index(drop=True)
            return dates if self.period is None else dates.dt.to_period(self.period)
        if self.exact_values is not None:
            return pd.Series(self.exact_values, dtype=object)
        if self.levels is None:
            return pd.Series(self.to_floats())
        if self.kind == "boolean" and self.missing_mask is None:
            return pd.Series(self.as_numeric("").astype(bool))
        codes = (
            self.values.astype(np.int64)
            if self.missing_mask is None
            else np.where(self.missing_mask, -1, self.values.astype(int))
        )
        if self.kind == "category":
            return pd.Series(pd.Categorical.from_codes(codes, pd.Index(self.levels, tupleize_cols=False), ordered=True))
        return pd.Series(np.array([*self.levels, None], object)[codes], dtype=object)


def convert_days_to_timedelta(days: Any) -> Any:
    """Return a number of days, or an array of them, as durations. Microseconds span any calendar date."""
    return pd.to_timedelta(np.rint(np.multiply(days, MICROSECONDS_PER_DAY)).astype("timedelta64[us]"))


def _normalize_mask(mask: Array) -> Array | None:
    """Return ``mask``, or None if it is all False."""
    return mask if mask.any() else None


def _find_used_codes(codes: Array, level_count: int) -> Array:
    """Return a mask (level_count,) of the codes that occur. The code ``level_count`` marks a missing value."""
    used_mask = np.zeros(level_count + 1, bool)
    for batch in (codes[:LEVEL_SCAN_PREFIX_ROWS], codes[LEVEL_SCAN_PREFIX_ROWS:]):
        if not used_mask[:level_count].all():
            used_mask[batch] = True
    return used_mask[:level_count]


def as_column(name: str, series: pd.Series) -> Column:
    """Convert a pandas Series of any dtype to a `Column`."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        return as_numeric_column(name, series.to_numpy(), series)
    if isinstance(dtype, pd.SparseDtype):
        return as_column(name, series.sparse.to_dense())
    if isinstance(dtype, pd.CategoricalDtype):
        kind = "text" if series.attrs.get(PLAIN_TEXT) else "category"
        column = _build_level_column(name, kind, series.array.codes, dtype.categories.tolist(), series)
        column.is_ordered = bool(dtype.ordered)
        return column
    if isinstance(dtype, pd.ArrowDtype) and (decoded := decode_arrow(series.array.__arrow_array__())) is not None:
        return as_column(name, decoded)
    kind = _infer_kind(name, series)
    if kind == "text":
        codes, levels = series.array.factorize()
        if len(levels) > MAX_PYTHON_SORT_LEVELS and isinstance(series.dtype, pd.StringDtype):
            order = levels.argsort()
            codes, levels = np.append(np.argsort(order), -1)[codes], levels.take(order)
        return _build_level_column(name, "text", codes, levels.tolist(), series)
    if kind == "boolean":
        missing_mask = (
            None if isinstance(dtype, np.dtype) and dtype.kind == "b" else _normalize_mask(series.isna().to_numpy())
        )
        values = series.to_numpy(bool) if missing_mask is None else series.to_numpy(object, na_value=False).astype(bool)
        return Column(name, kind, values.astype(CODE_DTYPE), missing_mask, [False, True])
    return _read_numbers(name, series) if kind == "number" else _read_time_column(name, kind, series)


def _read_numbers(name: str, series: pd.Series) -> Column:
    """Read a nullable, Arrow or object column. Values too large for float64's precision are also kept exactly."""
    dtype, missing_mask = series.dtype, _normalize_mask(series.isna().to_numpy())
    is_integer = dtype.kind in "iu" or (dtype.kind == "O" and pd.api.types.infer_dtype(series) == "integer")
    non_missing = series if missing_mask is None else series[~missing_mask]
    if is_integer and len(non_missing) and max(-int(non_missing.min()), int(non_missing.max())) < INT64_LIMIT:
        values = (series if missing_mask is None else series.where(~missing_mask, 0)).to_numpy(np.int64)
        return Column(name, "number", values, missing_mask, None, series, is_integer=True)
    is_low_precision = dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8
    column = replace(
        as_numeric_column(name, _convert_to_floats(series, np.float32 if is_low_precision else float), series),
        is_integer=is_integer,
    )
    if dtype.kind != "f" and np.fmax.reduce(np.abs(column.values), initial=0) >= MAX_EXACT_INTEGER:
        column.exact_values = series.to_numpy(object, na_value=np.nan)
    return column


def _convert_to_floats(series: pd.Series, dtype: Any) -> Array:
    """Return ``series`` as an array of the float type ``dtype``, with NaN where missing."""
    if series.dtype == object:
        return series.where(series.notna(), np.nan).to_numpy().astype(dtype)
    return series.to_numpy(dtype, na_value=np.nan)


def as_numeric_column(name: str, values: Array, original: Any = None) -> Column:
    """Build a column from a numeric NumPy array, in which NaN is a missing value."""
    if values.dtype.kind != "f":
        return Column(name, "number", values, None, None, original, is_integer=True)
    all_finite = is_finite(values)
    return Column(
        name,
        "number",
        values,
        None if all_finite else _normalize_mask(np.isnan(values)),
        None,
        original,
        all_finite=all_finite,
    )


def is_finite(values: Array) -> bool:
    """Return whether every value is finite. For float64, a finite sum of squares proves it in one fast pass."""
    if values.dtype.kind != "f":
        return True
    supports_dot_product = values.dtype == float and (values.ndim == 1 or values.flags.c_contiguous)
    return bool((supports_dot_product and np.vdot(values, values) < np.inf) or np.isfinite(values).all())


def _infer_kind(name: str, series: pd.Series) -> str:
    """Return the `Column.kind` of ``series`` from its dtype or, failing that, its values. Zoned dates give "date"."""
    kind_by_dtype = {
        "b": "boolean",
        "f": "number",
        "i": "number",
        "u": "number",
        "M": "date",
        "m": "duration",
        "U": "text",
    }
    if isinstance(series.dtype, pd.StringDtype):
        return "text"
    if isinstance(series.dtype, pd.PeriodDtype):
        return "date"
    if series.dtype.kind in kind_by_dtype:
        return kind_by_dtype[series.dtype.kind]
    inferred_type = pd.api.types.infer_dtype(series if series.dtype == object else series.astype(object), skipna=True)
    if inferred_type in ("integer", "floating", "mixed-integer-float", "decimal", "empty", "integer-na"):
        return "number"
    if inferred_type in ("date", "datetime", "datetime64", "timedelta", "timedelta64", "boolean", "string"):
        return {"bool": "boolean", "stri": "text", "date": "date", "time": "duration"}[inferred_type[:4]]
    non_missing = series.dropna()
    if all(
        hasattr(value, "__float__") and np.ndim(value) == 0 and not isinstance(value, complex) for value in non_missing
    ):
        return "number"
    if inferred_type == "complex" or not all(pd.api.types.is_hashable(value) for value in non_missing):
        raise LinferError(f"Column {name!r} has values such as {non_missing.iloc[0]!r}: neither numbers nor labels.")
    return "text"


def _build_level_column(name: str, kind: str, codes: Array, levels: list[Any], original: Any) -> Column:
    """Build a column from level codes. -1 and blank text are missing; text is normalised and sorted."""
    labels = unique_labels = levels
    if kind == "text" or pd.api.types.infer_dtype(levels) != "integer":  # integers are already normal and distinct
        labels = [normalize_text(str(level) if kind == "text" else level) for level in levels]
        unique_labels = [label for label in dict.fromkeys(labels) if not isinstance(label, str) or label.strip()]
    if kind == "text":
        unique_labels.sort()
    if unique_labels != labels:
        code_by_label = {label: i for i, label in enumerate(unique_labels)}
        codes = np.array([*(code_by_label.get(label, -1) for label in labels), -1], np.int32).take(codes)
    missing_mask = codes < 0 if codes.min(initial=0) < 0 else None
    codes = codes if missing_mask is None else np.where(missing_mask, np.int32(len(unique_labels)), codes)
    return Column(
        name,
        kind,
        codes.view(CODE_DTYPE) if codes.dtype == np.int32 else codes.astype(CODE_DTYPE),
        missing_mask,
        unique_labels,
        original,
    )


def _read_time_column(name: str, kind: str, series: pd.Series) -> Column:
    """Convert dates to days since 1970 (in UTC if they have a time zone), and durations to days."""
    period = None
    if isinstance(series.dtype, pd.PeriodDtype):
        period, series = series.array.freqstr, series.dt.to_timestamp()
    elif isinstance(series.dtype, pd.ArrowDtype):
        series = series.array.__arrow_array__().to_pandas(date_as_object=False)
    elif series.dtype == object:
        time_zone_flags = {getattr(value, "tzinfo", None) is not None for value in series.dropna()}
        if len(time_zone_flags) > 1:
            raise LinferError(f"Column {name!r} mixes dates with and without a time zone. Use pandas.to_datetime.")
        series = pd.to_datetime(series, utc=True in time_zone_flags) if kind == "date" else pd.to_timedelta(series)
    if getattr(series.dtype, "tz", None) is not None:
        kind = "zoned date"
    return replace(as_numeric_column(name, convert_to_days(series), series), kind=kind, period=period)


def read_numeric_values(values: Any) -> Array:
    """Return numbers, or dates (also as text) or durations as days. Raise `ValueError` or `TypeError` otherwise."""
    try:
        if np.asarray(values).dtype.kind not in "mM":
            return np.atleast_1d(np.asarray(values, float))
    except (TypeError, ValueError):
        pass
    series = pd.Series(
        np.atleast_1d(values).tolist() if np.asarray(values).dtype.kind in "OU" else np.atleast_1d(values)
    )
    return convert_to_days(series if series.dtype.kind in "mM" else pd.to_datetime(series, format="ISO8601"))


def convert_to_days(series: pd.Series) -> Array:
    """Return dates as days since 1970, or durations as days."""
    values = (series.dt.tz_convert(None) if getattr(series.dtype, "tz", None) else series).to_numpy()
    return (values - np.datetime64(0, "D") if values.dtype.kind == "M" else values) / np.timedelta64(1, "D")
