"""Operations that propagate missing values, for terms that are evaluated before incomplete rows are dropped."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ..runtime import Array
from .functions import ROW_WISE


def apply_operator(operation: str, left: Any, right: Any) -> Any:
    """Apply the ``operator`` function named ``operation``, such as ``"gt"``. A comparison with NaN is false."""
    return getattr(operator, operation)(left, right)


def compare_keeping_missing(operation: str, left: Any, right: Any) -> Any:
    """Like `apply_operator`, but the result is missing where an operand is."""
    result = apply_operator(operation, left, right)
    if np.ndim(result) != 1 or not (missing := _find_missing([left, right], len(result))).any():
        return result
    return pd.Series(result).astype("boolean").mask(missing)


def operate_keeping_missing(operation: str, left: Any, right: Any) -> Any:
    """Apply a division or a power so that NaN in the result means a missing operand, and infinity an invalid one."""
    return _mark_undefined(getattr(operator, operation)(left, right), (left, right))


def _mark_undefined(result: Any, operands: Any) -> Any:
    """Return ``result`` with infinity where it is NaN although no operand is missing."""
    if np.ndim(result) != 1 or result.dtype != float:
        return result
    result = result.copy()
    result[np.isnan(np.asarray(result)) & ~_find_missing(operands, len(result))] = np.inf
    return result


def call_keeping_missing(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function so that NaN in the result means a missing input, and infinity an invalid one."""
    if function is np.where and getattr(args[0], "dtype", None) == "boolean":
        return pd.Series(np.where(args[0].fillna(False), *args[1:])).mask(args[0].isna().to_numpy())
    result = function(*args, **kwargs)
    is_mathematical = isinstance(function, np.ufunc) or function is ROW_WISE["log"]
    return _mark_undefined(result, args) if is_mathematical else result


def transform_keeping_missing(transform: Callable[[Array], Array], x: Array) -> Array:
    """Apply a transform to the finite values of ``x`` (n,). The other values pass through to every output column."""
    finite_mask = np.isfinite(x)
    if x.ndim > 1 or finite_mask.all():
        return transform(x)
    transformed = transform(np.where(finite_mask, x, x[finite_mask].mean() if finite_mask.any() else 0.0))
    return np.where(finite_mask, transformed.T, x).T


def _find_missing(operands: Any, row_count: int) -> Array:
    """Return the mask of rows in which any operand of shape (row_count,) is missing."""
    masks = [np.asarray(pd.isna(operand)) for operand in operands if np.shape(operand) == (row_count,)]
    return np.logical_or.reduce([np.zeros(row_count, bool), *masks])
