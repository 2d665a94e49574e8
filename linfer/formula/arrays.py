"""Array input in place of a formula: the columns of ``X`` are used untransformed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column, is_finite
from ..data.frames import Frame, is_partitioned
from ..data.model_frame import ModelFrame
from ..errors import LinferError, format_count, format_list
from ..linalg.blocks import Block, Numbers
from ..linalg.design import Design
from ..runtime import Array, parallel_map
from .expressions import Expression
from .response import Response, ResponseOptions, build_response
from .spec import Spec, Term
from .syntax import escape_name

MATRIX_KEY = "~X"
MAX_SERIAL_COPY_SIZE = 2e6  # elements; larger matrices are copied in parallel
COPY_TILE_SIZE = 2**19  # elements per parallel task
MIN_TILE_COLUMNS = 16  # columns of X per task, however many rows there are
CONSTANT_SCREEN_ROWS = 20  # leading rows that rule out most non-constant columns cheaply


def is_sparse(matrix: Any) -> bool:
    return type(matrix).__module__.startswith("scipy.sparse")


def add_constant(data: Any, prepend: bool = True) -> Any:
    """Return a copy of ``data`` with a column of ones, named ``const`` in a frame.

    Parameters
    ----------
    data : array, Series, pandas or polars frame, or SciPy sparse matrix
        Returned unchanged if it already has a constant column. A single row always gets the new column.
    prepend : bool
        Whether the new column comes first or last.
    """
    _, column, names = read_matrix(data, copy=False)
    if len(column) > 1 and _find_constant_column(column.values) is not None:
        return data
    step = 1 if prepend else -1
    if is_sparse(data):
        from scipy import sparse

        return sparse.hstack([np.ones((len(column), 1)), data][::step], format="csr")
    if names is None:
        return np.column_stack([np.ones(len(column)), column.values.T][::step])
    frame = pd.DataFrame(data) if hasattr(data, "index") else pd.DataFrame(column.values.T, columns=names)
    return pd.concat([pd.Series(1.0, frame.index, name="const"), frame][::step], axis=1)


def read_matrix(data: Any, copy: bool) -> tuple[pd.Index | None, Column, list[str] | None]:
    """Return the row index or None, a `Column` with values of shape (p, n), and the column names or None."""
    index, names, original = None, None, None
    if is_partitioned(data):
        raise LinferError(
            "The upper-case models take arrays in memory. For a Dask frame use a formula, such as 'y ~ .'."
        )
    if isinstance(data, pd.Series):
        data = data.to_frame("x1" if data.name is None else data.name)
    if is_sparse(data):
        from scipy.sparse import csc_array

        values = csc_array(data.T, dtype=float, copy=copy)
    elif hasattr(data, "columns") or isinstance(data, Mapping):
        frame = Frame(data)
        index, names = frame.index if isinstance(data, pd.DataFrame) else None, frame.names
        if isinstance(data, pd.DataFrame) and len(set(names)) == len(names) and (data.dtypes == np.float64).all():
            original = data.copy(deep=not Frame.copies_on_write)
            values = original.to_numpy().T
        else:
            columns = frame.read_columns(names).values()
            values = np.array([column.as_numeric("With arrays, every column") for column in columns], float)
    else:
        values = _convert_to_floats(data, copy)
    return index, _build_matrix_column(values, names, original), names


def _convert_to_floats(data: Any, copy: bool) -> Array:
    """Convert an (n,) or (n, p) array to floats of shape (p, n). Masked entries become NaN."""
    try:
        values = np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else np.asarray(data, float)
    except (TypeError, ValueError) as error:
        raise LinferError(f"X must be numeric ({error}). For text and categories use a formula.") from None
    if values.ndim not in (1, 2):
        raise LinferError(f"X must have a row for each observation, but has the shape {values.shape}.")
    return _copy_contiguous(np.atleast_2d(values.T)) if copy else np.atleast_2d(values.T)


def _copy_contiguous(values: Array) -> Array:
    """Copy ``values`` (p, n) with each column of ``X`` contiguous, the fastest layout for passes over the data."""
    if values.size <= MAX_SERIAL_COPY_SIZE:
        return np.array(values, order="C")
    from ..linalg.dense_kernels import load_tile

    out: Array = np.empty(values.shape)
    zeros = np.zeros(len(values))
    tile_columns = max(COPY_TILE_SIZE // values.shape[1], MIN_TILE_COLUMNS)
    tiles = [slice(j, j + tile_columns) for j in range(0, len(out), tile_columns)]
    parallel_map(lambda tile: load_tile(out[tile], values[tile], zeros, 0, out.shape[1]), tiles)
    return out


def _build_matrix_column(values: Any, names: list[str] | None, original: Any) -> Column:
    """Wrap ``values`` (p, n) in a `Column` with its missing-row mask. Raises `LinferError` for infinite values."""
    if is_finite(values.data if is_sparse(values) else values):
        return Column("X", "number", values, original=original, all_finite=True)
    entries = values.tocoo() if is_sparse(values) else None
    infinite_columns = (
        np.isinf(values).any(axis=1).nonzero()[0] if entries is None else entries.row[np.isinf(entries.data)]
    )
    if len(infinite_columns):
        column_label = repr(names[infinite_columns[0]]) if names else f"{infinite_columns[0]} (counting from 0)"
        raise LinferError(f"Column {column_label} of X has infinite values. Drop those rows, or set them to NaN.")
    missing_mask = np.isnan(np.asarray(values.sum(axis=0)).ravel())
    return Column("X", "number", values, missing_mask, original=original)


def _find_constant_column(values: Any) -> int | None:
    """Return the index of the first constant, nonzero column of ``X`` in ``values`` (p, n), or None."""
    head = values[:, :CONSTANT_SCREEN_ROWS].toarray() if is_sparse(values) else values[:, :CONSTANT_SCREEN_ROWS]
    for j in np.flatnonzero((head == head[:, :1]).all(axis=1) & head.any(axis=1)):
        if ((values[[j]].toarray() if is_sparse(values) else values[j]) == head[j, 0]).all():
            return int(j)
    return None


@dataclass(eq=False)
class ArraySpec(Spec):
    """The specification of a model on arrays. ``has_column_names`` is whether ``X`` had column names."""

    has_column_names: bool = False

    def read_columns(self, new_data: Any, with_response: bool) -> tuple[Frame, dict[str, Column], list[str]]:
        response = None
        if with_response:
            if not isinstance(new_data, tuple) or len(new_data) != 2:
                raise LinferError("A model on arrays is evaluated on a pair: evaluate((y, X)).")
            response, new_data = new_data
        if self.has_column_names and hasattr(new_data, "columns"):
            frame = Frame(new_data)
            if frame.names != self.names:
                new_data = pd.DataFrame(
                    {n: c.as_numeric("Every column") for n, c in frame.read_columns(self.names).items()}, frame.index
                )
        elif not is_sparse(new_data) and np.ndim(new_data) == 1 and len(new_data) == len(self.names) > 1:
            new_data = [new_data[self.names] if self.has_column_names and isinstance(new_data, pd.Series) else new_data]
        arrays = ArrayInput(response, new_data, copy=False)
        matrix = arrays.columns[MATRIX_KEY]
        if matrix.values.shape[0] != len(self.names):
            raise LinferError(
                f"X has {format_count(matrix.values.shape[0], 'column')}, but the model has {len(self.names)}: "
                f"{format_list(self.names)}." + " Did you omit add_constant?" * (self.design.intercept is not None)
            )
        if is_sparse(matrix.values) != self.design.sparse:
            from scipy.sparse import csc_array

            matrix.values = csc_array(matrix.values) if self.design.sparse else matrix.values.toarray()  # type: ignore[attr-defined]
        names = [MATRIX_KEY, *(factor.name for factor in self.response.factors)][: len(arrays.columns)]
        return arrays.frame, dict(zip(names, arrays.columns.values(), strict=True)), names

    def evaluate_predictors(self, columns: Mapping[str, Column], row_count: int) -> dict[str, Any]:
        return {MATRIX_KEY: columns[MATRIX_KEY].values}


class ArrayInput:
    """A response and a design matrix, with the interface of `Formula`."""

    def __init__(self, y: Any, matrix: Any, copy: bool = True) -> None:
        index, column, self.names = read_matrix(matrix, copy)
        if index is None:
            has_index = isinstance(y, pd.Series | pd.DataFrame) and len(y) == len(column)
            index = y.index if has_index else pd.RangeIndex(len(column))
        self.frame = Frame({}, index)
        self.columns = {MATRIX_KEY: column}
        if isinstance(y, pd.DataFrame):
            responses = {str(name): y.iloc[:, j] for j, name in enumerate(y.columns)}
        elif y is not None and np.ndim(y) == 2:
            vectors = (y if np.ma.isMaskedArray(y) else np.asarray(y)).T
            responses = {f"y{j + 1}" if len(vectors) > 1 else "y": values for j, values in enumerate(vectors)}
        else:
            responses = {} if y is None else {str(getattr(y, "name", None) or "y"): y}
        for name, values in responses.items():
            if isinstance(values, str):
                raise LinferError("The upper-case models take arrays. For a formula use ols, glm and the like.")
            self.columns[name] = self.frame.resolve_column(values, name)

    def read_columns(self, option_names: Sequence[str] = ()) -> tuple[ArrayInput, dict[str, Column], list[str]]:
        return self, self.columns, list(self.columns)

    def build_response(self, model_frame: ModelFrame, response_options: ResponseOptions) -> Any:
        expressions = [Expression(escape_name(name), (name,)) for name in self.columns if name != MATRIX_KEY]
        return build_response(
            expressions, len(expressions) > 1, response_options, model_frame.columns, model_frame.size
        )

    def build_spec(
        self, model_frame: ModelFrame, response: Response, sources: dict[str, str | None]
    ) -> tuple[ArraySpec, dict[str, Any]]:
        values = model_frame.columns[MATRIX_KEY].values
        column_count, constant_index = values.shape[0], _find_constant_column(values)
        names = self.names or [
            f"x{j + (constant_index is None or j < constant_index)}" if j != constant_index else "const"
            for j in range(column_count)
        ]
        terms = [
            Term(name, () if j == constant_index else (name,), j, j + 1, -1 if j == constant_index else j)
            for j, name in enumerate(names)
        ]
        intercept_value = 1.0 if constant_index is None else float(values[constant_index, 0])
        blocks = (Block((Numbers(MATRIX_KEY, column_count),)),) if column_count else ()
        design = Design(blocks, constant_index, intercept_value, sparse=is_sparse(values))
        title = f"{' + '.join(response.names)} ~ {format_count(column_count, 'column')}"
        spec = ArraySpec(title, names, terms, design, response, sources, {}, self.names is not None)
        return spec, {MATRIX_KEY: values}
