"""Resolution of the names in an expression to columns, functions and constants."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.frames import Frame
from ..data.text import normalize_text
from ..errors import LinferError, suggest_name
from . import functions as builtin
from .expressions import Expression, Function
from .source import MODULE_NAMES, find_name_uses, is_column_reference
from .syntax import SMOOTH_FUNCTIONS, format_code

MODULES = dict(zip(MODULE_NAMES, (np, np, pd, pd), strict=True))


class Scope(NamedTuple):
    """Namespaces for name resolution: the data's columns first, then the caller's variables."""

    columns: Frame
    variables: Mapping[str, Any]


def bind_expression(code: str, scope: Scope) -> Expression:
    """Resolve each name in ``code`` to a column, function or constant of ``scope``."""
    columns: dict[str, None] = {}
    expression = Expression(code, ())
    for path, is_called, is_option in find_name_uses(code):
        name = ".".join(path)
        if is_column_reference(path, is_called, scope.columns):
            columns[path[0]] = None
            continue
        value = _resolve_name(path, is_called, code.isidentifier(), scope)
        if is_called or callable(value):
            registered_name = builtin.get_library_name(value)
            expression.functions[name] = Function(registered_name, None if registered_name else value)
        elif isinstance(value, pd.DataFrame) or (_is_column_like(value, scope.columns) and not is_option):
            raise LinferError(
                f"The data has no column {path[0]!r}. A variable of that name exists in the calling scope, but "
                "with data= every column must be in the data: add it with .assign(), or use the frame's column names."
            )
        else:
            expression.constants[name] = _copy_constant(value, is_option or "isin(" in code or "cut(" in code)
    expression.columns = tuple(columns)
    return expression


def _is_column_like(value: Any, frame: Frame) -> bool:
    return isinstance(value, np.ndarray | pd.Series | list) and len(np.atleast_1d(value)) == len(frame.index) > 1


def _copy_constant(value: Any, keep_as_array: bool) -> Any:
    """Copy a constant. A Series becomes a lookup dict unless ``keep_as_array``, as for an option like ``knots=``."""
    if isinstance(value, pd.Series) and not keep_as_array:
        value = value.to_dict()
    if isinstance(value, np.ndarray | pd.Series | pd.Index):
        return np.array(value)
    if isinstance(value, dict):
        return {normalize_text(key): item for key, item in value.items()}
    return list(map(normalize_text, value)) if isinstance(value, list | range | set) else normalize_text(value)


def _resolve_name(path: tuple[str, ...], is_called: bool, is_whole_term: bool, scope: Scope) -> Any:
    """Return the function or constant named by the dotted ``path``. Raises `LinferError` if there is none."""
    name, undefined = path[0], object()
    variable = scope.variables.get(name, undefined)
    if len(path) > 1:
        try:
            return reduce(getattr, path[1:], MODULES[name] if name in MODULES and variable is undefined else variable)
        except AttributeError:
            name = name if variable is undefined and name not in MODULES else ".".join(path)
    elif is_called:
        is_user_function = callable(variable) and not str(getattr(variable, "__module__", None)).startswith(
            ("math", "patsy", "numpy")
        )
        if name in builtin.FUNCTIONS and (
            name in builtin.RESERVED or not is_user_function or isinstance(variable, np.ufunc)
        ):
            return builtin.FUNCTIONS[name]
        if callable(variable):
            return variable
        nesting_hint = (
            f" {name}() must be a separate term, not part of an expression."
            if name in (*SMOOTH_FUNCTIONS, "cbind")
            else ""
        )
        raise LinferError(
            f"The formula calls {name!r}, which is not a known "
            f"function.{nesting_hint or ' ' + suggest_name(name, builtin.FUNCTIONS)}"
        )
    elif not is_whole_term:
        for candidate in (builtin.CONTRASTS.get(name, undefined), variable, builtin.CONSTANTS.get(name, undefined)):
            if candidate is not undefined:
                return candidate
        if name in ("int", "float", "str", "bool"):
            return builtin.FUNCTIONS[name]
    raise scope.columns.make_missing_column_error(name)


def evaluate_constant(code: str, scope: Scope) -> Any:
    """Evaluate an option that reads no column, such as ``k=n_knots``."""
    try:
        return ast.literal_eval(code)
    except ValueError:
        pass
    try:
        return eval(code, {**builtin.CONSTANTS, **MODULES, "c": lambda *values: values}, scope.variables)
    except Exception as error:
        raise LinferError(
            f"The option {format_code(code)!r} cannot be evaluated: {error}. Put text in quotes."
        ) from error
