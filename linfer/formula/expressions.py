"""Formula expressions: Python source bound to columns, functions and constants."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import MAX_EXACT_INTEGER, Column, as_column, as_numeric_column, is_finite
from ..data.model_frame import select_complete_rows
from ..data.text import check_text_levels
from ..errors import LinferError, format_count
from ..runtime import Array, check_memory
from . import functions as builtin
from .functions import Categorised, StatefulTransform, as_numbers
from .missing_values import (
    apply_operator,
    call_keeping_missing,
    compare_keeping_missing,
    operate_keeping_missing,
    transform_keeping_missing,
)
from .row_dependence import SubsetEvaluator, find_row_dependence
from .source import compile_expression
from .syntax import escape_name, format_code
from .transform_state import TransformNotFittedError, sketch_summary, sketch_transform

MAX_EXACT_ADDEND = 2**62  # the sum of two smaller integers cannot overflow int64
# A summary is stored as state only up to the larger of these sizes; a longer one would amount to the rows themselves.
SMALL_SUMMARY_SIZE = 12
ROWS_PER_SUMMARY_VALUE = 10


class Mode(Enum):
    """Whether an evaluation fits transform state, and how it treats missing values."""

    APPLY = "use the fitted state; a missing or infinite result is an error"
    FIT = "fit the state on these rows, then as APPLY"
    SCAN = "raise TransformNotFittedError at the first call without state, then as APPLY"
    ALL_ROWS = "fit the state, and propagate missing values to the result"
    REPLAY = "use the fitted state, and propagate missing values to the result"


@dataclass(eq=False)
class Function:
    """A function called in a formula: a library function by ``registered_name``, or a ``user_callable``."""

    registered_name: str | None
    user_callable: Any = None

    serialize_by_value = True  # for Dask workers, whose serialiser supports any function

    def __getstate__(self) -> dict[str, Any]:
        if "<" in getattr(self.user_callable, "__qualname__", ""):
            raise LinferError(
                f"The formula calls {self.user_callable.__qualname__}, which pickle cannot find by name. "
                "Define it at the top of a module, or use save() and pass the function to load()."
            )
        return vars(self)

    def resolve(self) -> Any:
        """Return the callable."""
        if self.registered_name is None:
            return self.user_callable
        return builtin.FUNCTIONS.get(self.registered_name) or builtin.get_library_function(self.registered_name)


@dataclass(eq=False)
class Expression:
    """Python source with every name resolved. It keeps no other reference to the caller's scope.

    Attributes
    ----------
    fitted_state : dict
        Maps a call's id in the source to a transform's state, or to the value of a summary such as a mean.
    row_wise : bool
        Whether a row's value depends only on that row and ``fitted_state``.
    imputes_from_rows : bool
        Whether a row-wise expression fills a missing value from other rows, as ``x.ffill()`` does.
    allows_infinite : bool
        Whether an infinite value is valid, as ``log(0)`` is inside a nonlinear model.
    categorised : Categorised or None
        The options of ``C()``, if the values were computed by `evaluate_all_rows`.
    """

    code: str
    columns: tuple[str, ...]
    functions: dict[str, Function] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    fitted_state: dict[str, Any] = field(default_factory=dict)
    row_wise: bool = True
    imputes_from_rows: bool = False
    allows_infinite: bool = False
    categorised: Categorised | None = None

    @property
    def name(self) -> str:
        return format_code(self.code)

    @property
    def is_column(self) -> bool:
        """Whether the expression is a bare column name."""
        return self.code.isidentifier() and bool(self.columns)

    def is_levels_of(self, name: str) -> bool:
        """Return whether the expression is the column ``name``, either bare or in ``C()`` or ``factor()``."""
        code = escape_name(name)
        return self.code == code or self.code.startswith((f"C({code})", f"C({code},", f"factor({code})"))

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The columns in which a missing value drops the row: all except those that the expression handles itself."""
        if self.is_column:
            return self.columns
        if self.reads_other_rows:
            return ()
        return tuple(
            name for name in self.columns if name not in compile_expression(self.code, self.columns).nullable_columns
        )

    @property
    def reads_other_rows(self) -> bool:
        """Whether some row's value depends on other rows, so that it is evaluated before any row is dropped."""
        return not self.row_wise or self.imputes_from_rows

    @property
    def is_sequential(self) -> bool:
        """Whether the source calls a lag, a cumulative function or a window."""
        return not self.is_column and compile_expression(self.code, self.columns).is_sequential

    @property
    def value_key(self) -> str:
        """The column key under which the result of `evaluate_all_rows` is stored."""
        return f"~value of {self.code}"

    def classify(self, columns: Mapping[str, Column], row_count: int) -> Expression:
        """Return the expression with ``row_wise`` and ``imputes_from_rows`` set, from trials on its complete rows."""
        if self.is_column or not self.columns or self._is_elementwise():
            return self
        if self.is_sequential:
            return replace(self, row_wise=False)
        complete_rows = select_complete_rows(
            pd.RangeIndex(row_count), {name: columns[name] for name in self.columns}, self.required_columns, {}
        )
        if not complete_rows.size:
            return self
        trial = replace(self, fitted_state=dict(self.fitted_state))
        try:
            value = trial._evaluate_code(complete_rows.columns, complete_rows.size, None, Mode.ALL_ROWS)
        except LinferError:  # `fit_transforms` reports the error if it recurs on the rows used in the fit
            return self
        row_wise, imputes_from_rows = find_row_dependence(
            trial._make_subset_evaluator(complete_rows.columns), _get_column(value), complete_rows.columns
        )
        return replace(self, row_wise=row_wise, imputes_from_rows=imputes_from_rows)

    def evaluate_all_rows(self, columns: Mapping[str, Column], row_count: int) -> tuple[Expression, Column]:
        """Evaluate before any row is dropped. Return the fitted expression and its values, which may be missing."""
        fitted = replace(self, fitted_state=dict(self.fitted_state))
        value = fitted._evaluate_code(columns, row_count, None, Mode.ALL_ROWS)
        if isinstance(value, Categorised):
            fitted.categorised = replace(value, data=None)
        return fitted, replace(_get_column(value), name=self.name)

    def fit_transforms(
        self, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None
    ) -> tuple[Expression, Any]:
        """Fit the transform state on these rows. Return the fitted expression and its value."""
        if self.is_column:
            return self, _validate_finite(self, columns[self.columns[0]], columns)
        for name in compile_expression(self.code, self.columns).operand_columns:
            if columns[name].kind == "text":
                missing_mask = columns[name].missing_mask
                check_text_levels(
                    (columns[name] if missing_mask is None else columns[name].take(~missing_mask)).to_categorical()
                )
        if self.value_key in columns:
            return self, self.evaluate(columns, row_count)
        fitted = replace(self, fitted_state=dict(self.fitted_state))
        return fitted, fitted._evaluate_code(columns, row_count, freq_weights, Mode.FIT)

    def evaluate_partition(self, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None) -> Any:
        """Evaluate on one partition. Raises `TransformNotFittedError` at a call whose state needs all partitions."""
        if self.is_column:
            return self.evaluate(columns, row_count)
        return self._evaluate_code(columns, row_count, freq_weights, Mode.SCAN)

    def evaluate(self, columns: Mapping[str, Column], row_count: int) -> Any:
        """Evaluate on new rows with the fitted state. Return a `Column`, or a `Categorised` that wraps one."""
        if self.is_column:
            return _validate_finite(self, columns[self.columns[0]], columns)
        if self.value_key in columns:
            column = _validate_finite(self, columns[self.value_key], columns)
            return column if self.categorised is None else replace(self.categorised, data=column)
        if not self.row_wise:
            raise LinferError(
                f"The term {self.name!r} depends on its whole column, so its values on new rows are not comparable "
                "with the fit. Compute it as a column of both frames, or use center(), standardize() or poly()."
            )
        if self.imputes_from_rows and (
            incomplete_columns := [name for name in self.columns if columns[name].missing_mask is not None]
        ):
            raise LinferError(
                f"The term {self.name!r} fills missing values from other rows, and {incomplete_columns[0]!r} has "
                "missing values in the new data. The result would depend on which rows are passed together. "
                "Fill them beforehand."
            )
        return self._evaluate_code(columns, row_count, None, Mode.APPLY)

    def build_namespace(self) -> dict[str, Any]:
        """Return the constants and resolved functions by name."""
        return {**self.constants, **{name: function.resolve() for name, function in self.functions.items()}}

    def _is_elementwise(self) -> bool:
        """Return whether the source has only arithmetic and known row-wise functions."""
        are_functions_row_wise = all(
            f.registered_name in builtin.ROW_WISE or isinstance(f.resolve(), np.ufunc) or f.resolve() is np.where
            for f in self.functions.values()
        )
        return are_functions_row_wise and not compile_expression(self.code, self.columns).uses_methods

    def _make_subset_evaluator(self, columns: Mapping[str, Column]) -> SubsetEvaluator:
        """Return the function that `find_row_dependence` calls."""

        def evaluate(indices: Array, masked_column: str | None) -> Column:
            subset = {name: columns[name].take(indices) for name in self.columns}
            if masked_column is not None:
                subset[masked_column] = subset[masked_column].with_missing(len(indices) // 2)
            return _get_column(self._evaluate_code(subset, len(indices), None, Mode.REPLAY))

        return evaluate

    def _evaluate_code(
        self, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None, mode: Mode
    ) -> Any:
        """Run the compiled source on ``columns``.

        The rewritten source calls the helpers defined here, which read columns, and fit or reuse the state of each
        call. Unless ``mode`` is ``APPLY`` or ``REPLAY``, new state is written to ``self.fitted_state``.

        Parameters
        ----------
        columns : mapping of str to Column
            The input columns, each of ``row_count`` rows.
        freq_weights : ndarray of shape (row_count,) or None
            Frequency weights for fitting state.

        Returns
        -------
        Column or Categorised
        """
        compiled = compile_expression(self.code, self.columns)
        uses_arrays = self._is_elementwise()
        is_fitting = mode not in (Mode.APPLY, Mode.REPLAY)
        keeps_missing = mode in (Mode.ALL_ROWS, Mode.REPLAY)
        marks_undefined = keeps_missing and not compiled.nullable_columns  # a term with fillna may mean to fill 0/0

        def read_values(name: str) -> Any:
            column = columns[name]
            if column.period is not None and compiled.measures_time:
                return column.to_series().dt.start_time
            if column.exact_values is not None:
                return column.to_series()
            if (
                column.is_integer
                and column.missing_mask is None
                and (name in compiled.cast_columns or _exceeds_float_precision(column.values))
            ):
                integers = column.values if column.values.dtype == np.uint64 else column.values.astype(np.int64)
                return integers if uses_arrays else pd.Series(integers)
            return column.to_floats() if uses_arrays and column.kind == "number" else column.to_series()

        def apply_transform(call_id: str, function: StatefulTransform, x: Array, args: Any, kwargs: Any) -> Array:
            if is_fitting and call_id not in self.fitted_state:
                if not (keeps_missing or is_finite(x)):
                    return x  # rejected below by _validate_finite, which reports the invalid rows
                if mode is Mode.SCAN:
                    raise TransformNotFittedError(sketch_transform(call_id, function, x, freq_weights, args, kwargs))
                finite_values = x[np.isfinite(x.reshape(len(x), -1)).all(axis=1)] if keeps_missing else x
                self.fitted_state[call_id] = function.fit(finite_values, freq_weights, *args, **kwargs)
            apply = partial(function.apply, **self.fitted_state[call_id])
            return transform_keeping_missing(apply, x) if keeps_missing else apply(x)

        def call_function(call_id: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(function, StatefulTransform):
                return apply_transform(call_id, function, np.asarray(as_numbers(args[0]), float), args[1:], kwargs)
            if call_id in self.fitted_state:
                return self.fitted_state[call_id]
            if isinstance(function, np.ufunc) and (len(args) > function.nin or "out" in kwargs):
                raise LinferError(f"{function.__name__} takes {format_count(function.nin, 'argument')}")
            if isinstance(function, np.ufunc) and function.__name__ not in ("isnat", "invert"):
                args = tuple(as_numbers(arg) for arg in args)
            value = call_keeping_missing(function, args, kwargs) if keeps_missing else function(*args, **kwargs)
            if is_fitting and call_id in compiled.column_call_ids and _is_summary(value, row_count, function):
                if mode is Mode.SCAN:
                    raise TransformNotFittedError(sketch_summary(call_id, function, freq_weights, args, kwargs))
                if freq_weights is not None:  # summarise the rows repeated by their frequency weights
                    value = _call_on_repeated_rows(function, args, kwargs, freq_weights, row_count)
                value = value.to_numpy() if isinstance(value, pd.Series) else value
                if np.size(value) <= max(SMALL_SUMMARY_SIZE, row_count // ROWS_PER_SUMMARY_VALUE):
                    self.fitted_state[call_id] = value
            return value

        namespace = {
            "__builtins__": {"__import__": builtins.__import__},  # NumPy's methods import lazily
            "_values": read_values,
            "_columns": columns,
            "_named": self.build_namespace(),
            "_call": call_function,
            "_compare": compare_keeping_missing if keeps_missing else apply_operator,
            "_partial_operator": operate_keeping_missing if marks_undefined else apply_operator,
            "_number": lambda value: as_numbers(value * 1.0 if _is_64_bit_integer(value) else value),
            "_addend": _convert_addend,
        }
        try:
            with np.errstate(all="ignore"):
                value = eval(compiled.code, namespace)
                if isinstance(value, Categorised):
                    value = replace(value, data=self._convert_to_column(value.data, columns, row_count))
                else:
                    value = self._convert_to_column(value, columns, row_count)
        except Exception as error:
            raise LinferError(
                f"The term {self.name!r} cannot be evaluated: {_describe_error(error, self, columns)}"
            ) from error
        if not keeps_missing:
            _validate_finite(self, _get_column(value), columns)
        return value

    def _convert_to_column(self, value: Any, columns: Mapping[str, Column], row_count: int) -> Column:
        """Convert a scalar, vector or (row_count, k) matrix to a `Column`. A matrix is stored as (k, row_count)."""
        if isinstance(value, Column):
            return value
        if isinstance(value, pd.Series | pd.DataFrame) and len(value) == row_count:
            value = _restore_row_order(value)
        if np.ndim(value) == 0:
            value = np.full(row_count, value)
        if len(value) != row_count or np.ndim(value) > 2:
            raise LinferError(f"it returns {format_count(len(value), 'value')} for {format_count(row_count, 'row')}")
        if np.ndim(value) == 2 and np.shape(value)[1] == 1:
            value = np.asarray(value)[:, 0]
        if np.ndim(value) == 2:
            matrix = np.ascontiguousarray(np.asarray(value, float).T)
            missing_mask = np.isnan(matrix).any(axis=0)
            return Column(self.name, "number", matrix, missing_mask if missing_mask.any() else None)
        is_object_array = pd.api.types.is_object_dtype(getattr(value, "dtype", None))
        if is_object_array and any(isinstance(item, pd.DateOffset) for item in value):
            raise LinferError("it returns calendar offsets, not numbers. Take .dt.start_time of each period first")
        is_float_array = isinstance(value, np.ndarray) and value.dtype == float
        column = as_numeric_column(self.name, value) if is_float_array else as_column(self.name, pd.Series(value))
        if column.kind == "number" and not column.is_integer and all(columns[name].is_integer for name in self.columns):
            column.is_integer = "/" not in self.code.replace("//", "") and bool(
                (column.values == np.rint(column.values)).all()
            )
        return column


def _restore_row_order(value: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    """Sort ``value`` by row number. A grouped window puts that in the last level of its index, after the groups."""
    row_numbers = pd.RangeIndex(len(value))
    if not isinstance(value.index, pd.MultiIndex):
        return value if value.index.equals(row_numbers) else value.sort_index()
    value = value.set_axis(value.index.get_level_values(-1)).sort_index()
    if not value.index.equals(row_numbers):
        raise LinferError("its index does not identify the rows. Compute it as a column")
    return value


def _get_column(value: Column | Categorised) -> Column:
    return value.data if isinstance(value, Categorised) else value


def _is_64_bit_integer(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iu" and dtype.itemsize == 8


def _convert_addend(value: Any) -> Any:
    """Prepare an operand of ``+``, ``-``, ``%`` or ``//``. 64-bit integers stay exact and cannot overflow."""
    if getattr(getattr(value, "dtype", None), "kind", "") == "b":
        return as_numbers(value)
    if (
        _is_64_bit_integer(value)
        and np.ndim(value)
        and (value.dtype.kind == "u" or np.abs(value).max() >= MAX_EXACT_ADDEND)
    ):
        return pd.Series(np.asarray(value).astype(object))
    return value


def _exceeds_float_precision(values: Array) -> bool:
    """Return whether integers are too large for float64, as nanosecond timestamps are. Their differences stay exact."""
    return _is_64_bit_integer(values) and np.abs(values).max(initial=0) > MAX_EXACT_INTEGER


def _call_on_repeated_rows(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], freq_weights: Array, row_count: int
) -> Any:
    """Call a function or bound method with each row repeated ``freq_weights`` times."""
    check_memory(4 * freq_weights.sum(), "A summary of the repeated rows", "Use center(), or compute it beforehand.")
    row_indices = np.repeat(np.arange(row_count), freq_weights.astype(int))

    def repeat_rows(value: Any) -> Any:
        return (
            value.take(row_indices, axis=0)
            if isinstance(value, np.ndarray | pd.Series) and value.shape[:1] == (row_count,)
            else value
        )

    instance = getattr(function, "__self__", None)
    function = (
        getattr(repeat_rows(instance), function.__name__) if isinstance(instance, np.ndarray | pd.Series) else function
    )
    return function(*map(repeat_rows, args), **{name: repeat_rows(value) for name, value in kwargs.items()})


def _is_summary(value: Any, row_count: int, function: Any) -> bool:
    """Return whether a call reduced its columns to a few numbers, which must stay fixed on new data."""
    if isinstance(value, np.ndarray | pd.Series):
        is_reducer = getattr(function, "__name__", "") in ("quantile", "percentile", "unique")
        return value.ndim == 0 or is_reducer or (isinstance(value, np.ndarray) and row_count not in value.shape)
    return bool(pd.api.types.is_scalar(value))


def _describe_error(error: Exception, expression: Expression, columns: Mapping[str, Column]) -> str:
    """Return the message of an evaluation ``error``, with a hint for common causes."""
    reason = str(getattr(error, "message", error)).rstrip(".")
    if "truth value" in reason:
        return "use &, | and ~ in place of and, or and not, or where(condition, a, b)."
    if expression.code.startswith("lag("):  # its unit is a label
        return f"{reason}."
    text_columns = [name for name in expression.columns if columns[name].kind in ("text", "category")]
    return f"{reason}." + (
        f" Column {text_columns[0]!r} holds text or categories, not numbers." if text_columns else ""
    )


def _validate_finite(expression: Expression, column: Column, columns: Mapping[str, Column]) -> Column:
    """Return ``column``. Raises `LinferError` if it has a NaN, or an infinite value that is not allowed."""
    if column.missing_mask is None and (column.all_finite or expression.allows_infinite or is_finite(column.values)):
        return column
    invalid_mask = (
        column.missing_mask if column.levels is not None else ~np.atleast_2d(np.isfinite(column.values)).all(axis=0)
    )
    assert invalid_mask is not None
    count_text = format_count(int(invalid_mask.sum()), "row")
    if expression.is_column:
        raise LinferError(f"Column {expression.name!r} is infinite in {count_text}. Drop them, or set them to NaN.")
    row = np.flatnonzero(invalid_mask)[:1]
    example = " and ".join(f"{name} is {columns[name].take(row).to_series().iloc[0]}" for name in expression.columns)
    example_text = f", for example where {example}" if example else ""
    raise LinferError(
        f"The term {expression.name!r} is infinite or undefined in {count_text}{example_text}. "
        "Drop those rows or change the term."
    )
