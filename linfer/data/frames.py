"""A read-only adapter over the supported data frame libraries."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError, format_count, format_list, suggest_name
from ..runtime import Array, parallel_map
from .arrow import convert_arrow_column, convert_polars_column
from .columns import MAX_EXACT_INTEGER, Column, as_column, as_numeric_column

_UNNAMED_COLUMN_PATTERN = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.1")
_INDEX_COLUMN_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")
MIN_PARALLEL_ROWS = 50_000  # shorter columns do not repay the thread pool's overhead
MAX_GROUPINGS = 3  # a longer list with one item for each row is a single grouping


def is_partitioned(data: Any) -> bool:
    """Return whether ``data`` is a Dask collection."""
    return hasattr(type(data), "__dask_graph__") and hasattr(data, "_meta")


class Frame:
    """Named columns that share one index, read on demand.

    Parameters
    ----------
    data
        A pandas or polars frame, an Arrow table, a structured array, or a mapping of names to columns.
        Of a Dask frame only the column names and dtypes are read.
    index
        The row labels, if ``data`` is a mapping.
    """

    copies_on_write = int(pd.__version__.split(".")[0]) >= 3

    def __init__(self, data: Any, index: pd.Index | None = None) -> None:
        self._index = index
        self._read_series: Callable[[Any], pd.Series]
        self._mapping = self.dask_frame = self._lazy_reader = None
        self._arrow_index_names: list[str] = []
        if is_partitioned(data):
            self.dask_frame, data = data, data._meta
        library = type(data).__module__.split(".")[0]
        self.protects_buffers = library not in ("polars", "pyarrow")  # those may wrap a writable NumPy array
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        if isinstance(data, pd.Series):
            data = data.to_dict()
        if isinstance(data, pd.DataFrame):
            keys, self._index = data.columns.tolist(), data.index
            # A closure over self would form a reference cycle, and delay freeing the partition.
            self._read_series = partial(_read_pandas_column, data, data.index)
        elif library == "polars" and hasattr(data, "collect"):
            self._lazy_reader = _LazyFrameReader(data)
            keys, self._read_series = data.collect_schema().names(), self._lazy_reader.read_series
        elif library == "polars" and hasattr(data, "lazy"):
            keys, self._index = data.columns, pd.RangeIndex(data.height)
            self._read_series = lambda key: convert_polars_column(data[key])
        elif library == "pyarrow" and hasattr(data, "column_names"):
            keys, self._index = data.column_names, pd.RangeIndex(data.num_rows)
            metadata = data.schema.pandas_metadata or {}
            self._arrow_index_names = [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]
            categorical_names = {
                column["field_name"] for column in metadata.get("columns", ()) if column["pandas_type"] == "categorical"
            }
            self._read_series = lambda key: convert_arrow_column(data[key], key in categorical_names)
        elif isinstance(data, Mapping):
            keys, self._mapping = list(data), data
            self._read_series = lambda key: self.align_values(data[key], f"Column {key!r}", allow_scalar=True)
        else:
            raise LinferError(
                f"data must be a pandas, polars or Dask frame, an Arrow table or a dict, not {type(data).__name__}."
            )
        self.names = [str(key) for key in keys]
        self._key_by_name = dict(zip(self.names, keys, strict=True))

    def __contains__(self, name: object) -> bool:
        return name in self._key_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def infer_index(self, names: Sequence[str]) -> None:
        """Infer the index of a mapping from the columns ``names``, so that its other entries are unconstrained."""
        if self._index is None and self._lazy_reader is None:
            assert self._mapping is not None
            values = [
                self._mapping[self._key_by_name[name]] for name in names if name in self
            ] or self._mapping.values()
            series_indexes = [value.index for value in values if isinstance(value, pd.Series)]
            lengths = [len(value) for value in values if pd.api.types.is_list_like(value)]
            self._index = series_indexes[0] if series_indexes else pd.RangeIndex(lengths[0] if lengths else 1)

    @property
    def index(self) -> pd.Index:
        """The row labels."""
        if self._index is None and self._lazy_reader is not None:
            self._index = pd.RangeIndex(self._lazy_reader.count_rows())
        elif self._index is None:
            self.infer_index([])
        return self._index

    @property
    def stored_index_names(self) -> list[str]:
        """The columns that store a pandas index or R's row names, as written to a CSV, Parquet or Arrow file."""
        leading_unnamed = takewhile(_UNNAMED_COLUMN_PATTERN.fullmatch, self.names)
        return [*leading_unnamed, *filter(_INDEX_COLUMN_PATTERN.fullmatch, self.names), *self._arrow_index_names]

    def prefetch(self, names: Sequence[str]) -> None:
        """Read the columns ``names`` of a lazy frame in one query. Unknown names are ignored."""
        if self._lazy_reader is not None:
            self._lazy_reader.collect([name for name in names if name in self])

    def make_missing_column_error(self, name: str) -> LinferError:
        """Build the error for a ``name`` that is not a column."""
        hint = "It is a level of the index: call reset_index()." if name in self.index.names else ""
        return LinferError(f"The data has no column {name!r}. {hint or suggest_name(name, self.names)}")

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Read the columns ``names``. A name that is absent or duplicated raises `LinferError`."""
        self.infer_index(names)
        for name in names:
            if name not in self._key_by_name:
                raise self.make_missing_column_error(name)
            if len(self._key_by_name) < len(self.names) and self.names.count(name) > 1:
                raise LinferError(f"The data has several columns named {name!r}. Rename or drop all but one.")
        self.prefetch(names)
        named_series = [(name, self._read_series(self._key_by_name[name])) for name in names]
        if len(self.index) < MIN_PARALLEL_ROWS:
            return {name: as_column(name, values) for name, values in named_series}
        return dict(zip(names, parallel_map(lambda pair: as_column(*pair), named_series), strict=True))

    def resolve_column(self, source: Any, role: str) -> Column:
        """Build a column from ``source``: a column name, a Series aligned by index, or an array in row order."""
        if isinstance(source, str):
            return self.read_columns([source])[source]
        if type(source) is np.ndarray and source.dtype.kind in "fiu" and source.shape == (len(self.index),):
            return as_numeric_column(role, source.copy())
        return as_column(role, self.align_values(source, role, allow_scalar=role in ("offset", "exposure")))

    def align_values(self, values: Any, role: str, allow_scalar: bool = False) -> pd.Series:
        """Return a copy of ``values`` as a Series with one value for each row.

        ``role`` names the argument in errors. With ``allow_scalar``, a scalar is repeated for every row.
        """
        index = self.index
        if is_partitioned(values):
            raise LinferError(f"{role} is a Dask collection, which requires a Dask frame and a formula.")
        if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        if isinstance(values, pd.Series):
            return _align_series(values, index, role)
        if type(values).__module__.startswith("polars"):
            values = convert_polars_column(values).array
        elif type(values).__module__.startswith("pyarrow"):
            values = convert_arrow_column(values).array
        elif allow_scalar and not pd.api.types.is_list_like(values):
            values = [values] * len(index)
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] == 1:
            values = values.reshape(-1) if np.ma.isMaskedArray(values) else np.asarray(values)[:, 0]
        if not pd.api.types.is_list_like(values) or getattr(values, "ndim", 1) != 1 or isinstance(values, set | dict):
            raise LinferError(f"{role} must be a column's name or one value for each row, not {type(values).__name__}.")
        series = _read_sequence(values)
        if len(series) != len(index):
            raise LinferError(f"{role} has {format_count(len(series), 'value')} for {format_count(len(index), 'row')}.")
        return series


def read_group_columns(frame: Frame, groups: Any) -> list[Column]:
    """Read ``groups``: one grouping, or several as a list, a frame or a matrix with one column each."""
    if groups is None:
        return []
    if isinstance(groups, pd.DataFrame):
        groups = [groups.iloc[:, j] for j in range(groups.shape[1])]
    elif isinstance(groups, np.ndarray) and groups.ndim == 2:
        groups = list(groups.T)
    elif not isinstance(groups, list | tuple) or (len(groups) == len(frame.index) > MAX_GROUPINGS):
        groups = [groups]
    names = [str(getattr(grouping, "name", None) or f"groups{i + 1 if i else ''}") for i, grouping in enumerate(groups)]
    if not names:
        raise LinferError("groups is empty. Name a column.")
    return [_read_group_column(frame, grouping, name) for grouping, name in zip(groups, names, strict=True)]


def split_interaction(grouping: Any, column_names: Any) -> list[Any]:
    """Return the column names in ``"a:b"``, or ``[grouping]`` if it is anything else."""
    is_interaction = isinstance(grouping, str) and grouping not in column_names
    return [name.strip() for name in grouping.split(":")] if is_interaction else [grouping]


def _read_group_column(frame: Frame, grouping: Any, role: str) -> Column:
    """Read one grouping. ``"a:b"`` gives a label for each combination, which is missing where either is."""
    columns = [frame.resolve_column(part, role) for part in split_interaction(grouping, frame)]
    if len(columns) == 1:
        return columns[0]
    table = pd.DataFrame({index: column.to_series() for index, column in enumerate(columns)})
    return as_column(grouping, table.groupby(list(table), observed=True).ngroup())


def _align_series(series: pd.Series, index: pd.Index, role: str) -> pd.Series:
    """Reorder ``series`` to match ``index``. Missing labels or an ambiguous match raise `LinferError`."""
    if series.index.equals(index):
        return series.copy()
    remedy = "Give it the frame's index, or pass .to_numpy() if it is already in the order of the rows."
    if not series.index.is_unique:
        raise LinferError(f"{role} is a Series whose index repeats labels and differs from the data's. {remedy}")
    has_same_level_count = series.index.nlevels == index.nlevels
    indices: Array = series.index.get_indexer(index) if has_same_level_count else np.full(len(index), -1)
    if (indices < 0).any():
        raise LinferError(
            f"{role} is a Series whose index lacks the rows {format_list(index[indices < 0], 3)}. {remedy}"
        )
    if len(series) == len(index) and not index.is_unique:  # matching by label and by position would differ
        raise LinferError(f"{role} is a Series, and the data's index repeats labels. {remedy}")
    return series.iloc[indices]


def _read_pandas_column(data: pd.DataFrame, index: pd.Index, key: Any) -> pd.Series:
    """Return the column ``key``, after verifying that ``data`` still has ``index``."""
    if data.index is not index and not data.index.equals(index):
        raise LinferError(
            f"The frame's rows changed after the model was built, so {key!r} cannot be read. Rebuild the model."
        )
    return data[key] if Frame.copies_on_write else data[key].copy()


def _read_sequence(values: Any) -> pd.Series:
    """Copy a list or array into a Series. Masked entries become missing, and large integers stay exact."""
    series = pd.Series(values, copy=True)
    was_converted = series.dtype == float and getattr(values, "dtype", np.dtype(object)).kind != "f"
    if was_converted and series.abs().max() >= MAX_EXACT_INTEGER:
        return pd.Series(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    return series


class _LazyFrameReader:
    """Collects only the requested columns of a polars LazyFrame."""

    def __init__(self, query: Any) -> None:
        self.query = query
        self.collected: Any = None

    def count_rows(self) -> int:
        import polars as pl

        return int(self.query.select(pl.len()).collect().item() if self.collected is None else self.collected.height)

    def collect(self, names: Sequence[str]) -> None:
        """Run the query if ``names`` has a new column. Earlier columns are read again, to verify the row order."""
        import polars as pl

        collected_names = [] if self.collected is None else self.collected.columns
        if new_names := [name for name in dict.fromkeys(names) if name not in collected_names]:
            collected = self.query.select(pl.col(name) for name in collected_names + new_names).collect()
            if collected_names and not collected[collected_names].equals(self.collected):
                raise LinferError(
                    f"The LazyFrame returned different rows or a different row order when {format_list(new_names)} "
                    "was read. Call .collect() on it first."
                )
            self.collected = collected

    def read_series(self, name: str) -> pd.Series:
        self.collect([name])
        return convert_polars_column(self.collected[name])
