"""Conversion between objects and JSON data, with arrays stored separately. Only allow-listed classes are built."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError
from ..formula.expressions import Expression
from ..formula.safety import find_disallowed_syntax
from ..inference.model_kind import MODEL_KINDS, ModelKind
from ..runtime import Array
from ..smooths.bases import SmoothBasis
from .schema import ENTRIES, TAGS, USER_BASE_CLASSES

USER_CLASS_TAG = "own class"
# tag -> (type, encoder, decoder)
_SCALAR_CODECS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "decimal": (Decimal, str, Decimal),
    "timestamp": (
        datetime.datetime | np.datetime64,
        lambda value: [pd.Timestamp(value).isoformat(), getattr(getattr(value, "tzinfo", None), "key", None)],
        lambda value: pd.Timestamp(value[0]).tz_convert(value[1]) if value[1] else pd.Timestamp(value[0]),
    ),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta | np.timedelta64, lambda value: pd.Timedelta(value).isoformat(), pd.Timedelta),
    "period": (pd.Period, lambda value: [str(value.start_time), value.freqstr], lambda value: pd.Period(*value)),
}


class Encoder:
    """Encodes an object as JSON data, and collects its NumPy arrays by name in ``arrays``."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._array_name_by_id: dict[int, str] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.number | np.bool_ | np.str_) and not isinstance(value, np.timedelta64):
            value = value.item()
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value)):
            return value
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [self(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        if isinstance(value, np.ndarray):
            if value.dtype == object:
                return self(value.tolist())
            name = self._array_name_by_id.setdefault(id(value), f"a{len(self._array_name_by_id)}")
            self.arrays[name] = value
            return {"array": name}
        if isinstance(value, pd.Interval):
            return {"interval": self([value.left, value.right, value.closed])}
        for tag, (scalar_type, encode_scalar, _) in _SCALAR_CODECS.items():
            if isinstance(value, scalar_type):
                return {tag: encode_scalar(value)}
        return self._encode_object(value)

    def _encode_object(self, value: Any) -> Any:
        """Encode a model kind, an instance of a schema class, or an instance of a user-defined subclass."""
        if isinstance(value, ModelKind):
            return {"kind": value.name}
        if isinstance(value, Expression) and not value.is_column and (reason := find_disallowed_syntax(value)):
            raise LinferError(
                f"The term {value.name!r} uses {reason}, which is not allowed in a saved model. Move it into a "
                "named function and pass that to load(), or compute the term as a column."
            )
        if (tag := TAGS.get(type(value))) is not None:
            fields = {saved: self(getattr(value, attribute)) for saved, attribute in ENTRIES[tag].fields.items()}
            return {"class": tag, "fields": fields}
        if not isinstance(value, USER_BASE_CLASSES):
            raise LinferError(
                f"A saved model contains only data, so it cannot store {value!r}. Pickle the results instead."
            )
        names = [field.name for field in dataclasses.fields(value)] if isinstance(value, SmoothBasis) else vars(value)  # type: ignore[arg-type]
        return {USER_CLASS_TAG: type(value).__name__, "fields": {name: self(getattr(value, name)) for name in names}}


class Decoder:
    """The inverse of `Encoder`. ``user_objects`` holds the user-defined functions and classes by name."""

    def __init__(self, arrays: Mapping[str, Array], user_objects: Mapping[str, Any]) -> None:
        self.arrays, self.user_objects = arrays, user_objects

    def __call__(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self(item) for item in data]
        if not isinstance(data, dict):
            return data
        tag, content = next(iter(data.items()))
        if tag in _SCALAR_CODECS:
            return _SCALAR_CODECS[tag][2](content)
        if tag == "array":
            return self.arrays[content]
        if tag == "kind":
            return MODEL_KINDS[content]
        if tag == "class":
            return self._build_builtin(content, data["fields"])
        if tag == USER_CLASS_TAG:
            return self._build_user_object(self._get_user_object(content, "class"), data["fields"])
        builders: dict[str, Any] = {"tuple": tuple, "dict": dict, "interval": lambda parts: pd.Interval(*parts)}
        return builders[tag](self(content))

    def _get_user_object(self, name: str, object_kind: str) -> Any:
        """Return the user-defined ``object_kind`` ("function" or "class") that was passed to ``load`` as ``name``."""
        if name not in self.user_objects:
            raise LinferError(
                f"This model uses the user-defined {object_kind} {name!r}, and saved files contain no code. "
                f"Pass it with load(path, functions={{{name!r}: {name}}})."
            )
        return self.user_objects[name]

    def _build_builtin(self, tag: str, saved_fields: dict[str, Any]) -> Any:
        """Build an object of the schema. A field that an older version lacks takes its default."""
        entry = ENTRIES[tag]
        attributes = {entry.fields[saved]: self(item) for saved, item in saved_fields.items()}
        if not dataclasses.is_dataclass(entry.type):
            if len(attributes) != len(entry.fields):
                raise ValueError(f"a {tag} lacks a field")
            return _create_without_init(entry.type, attributes)
        value = entry.type(**attributes)
        if isinstance(value, Expression):
            self._bind_expression(value)
        return value

    def _build_user_object(self, user_class: Any, saved_fields: dict[str, Any]) -> Any:
        if not (isinstance(user_class, type) and issubclass(user_class, USER_BASE_CLASSES)):
            raise LinferError(f"{user_class!r} is not the kind of class that this model was saved with.")
        return _create_without_init(user_class, {name: self(item) for name, item in saved_fields.items()})

    def _bind_expression(self, expression: Expression) -> None:
        """Attach the user-defined functions, and reject source that is not on the allow-list."""
        for name, function in expression.functions.items():
            function.user_callable = (
                self._get_user_object(name, "function") if function.registered_name is None else None
            )
        unresolved = [
            f"the function {function.registered_name!r}"
            for function in expression.functions.values()
            if function.resolve() is None
        ]
        if reason := next(iter(unresolved), None) or find_disallowed_syntax(expression):
            raise LinferError(
                f"The file's term {expression.name!r} uses {reason}, which is not allowed. It was not run."
            )


def _create_without_init(saved_type: type, attributes: dict[str, Any]) -> Any:
    value: Any = object.__new__(saved_type)
    vars(value).update(attributes)
    return value
