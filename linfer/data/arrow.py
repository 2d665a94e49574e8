"""Conversion of Arrow and polars columns to pandas."""

from __future__ import annotations

from typing import Any

import pandas as pd

PLAIN_TEXT = "linfer.text"  # key in a Series' attrs: it is text, and categorical only as a means of transport


def convert_arrow_column(column: Any, declared_categorical: bool = False) -> pd.Series:
    """Wrap an Arrow array in a Series. A dictionary that is ``declared_categorical`` keeps its order of levels."""
    decoded = decode_arrow(column, declared_categorical)
    return pd.Series(pd.arrays.ArrowExtensionArray(column)) if decoded is None else decoded


def decode_arrow(column: Any, declared_categorical: bool = False) -> pd.Series | None:
    """Return the values of an encoded Arrow array in a plain layout, or None if it already has one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_run_end_encoded(column.type):
        return convert_arrow_column(pc.run_end_decode(column))
    if pa.types.is_string_view(column.type):
        return convert_arrow_column(column.cast(pa.large_string()))
    if not pa.types.is_dictionary(column.type):
        return None
    # Chunks may have different dictionaries, and a dictionary may hold nulls or repeated values.
    chunks = getattr(column, "chunks", [column]) or [pa.array([], column.type)]
    parts = []
    for chunk in chunks:
        positions, levels = pd.factorize(pd.Series(chunk.dictionary.to_pylist() + [None], dtype=object))
        indices = chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        parts.append(pd.Categorical.from_codes(positions[indices], levels))
    is_order_meaningful = column.type.ordered or declared_categorical
    values = pd.api.types.union_categoricals(parts, sort_categories=not is_order_meaningful)
    return pd.Series(values.as_ordered() if column.type.ordered else values)


def convert_polars_column(column: Any) -> pd.Series:
    """Convert a polars Series. pyarrow is not required."""
    # narwhals' to_pandas requires pyarrow, rounds integers with nulls to float64, and is 1.4 to 3.6x slower on floats.
    import polars as pl

    dtype = column.dtype
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        text = column.cast(pl.String)
        levels = dtype.categories if dtype == pl.Enum else text.drop_nulls().unique().sort()
        codes = text.cast(pl.Enum(levels)).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        series = pd.Series(pd.Categorical.from_codes(codes, levels.to_list(), ordered=dtype == pl.Enum))
        series.attrs[PLAIN_TEXT] = dtype == pl.String
        return series
    if str(dtype) in ("Int128", "UInt128"):  # NumPy has no such type
        return pd.Series(column.to_list(), dtype=object)
    if dtype.is_integer() and column.null_count():
        return pd.Series(pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy()))
    series = pd.Series(column.to_numpy(), copy=False)
    zone = getattr(dtype, "time_zone", None)
    return series.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else series
