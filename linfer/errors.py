"""Exception and warning classes, argument checks, and message formatting."""

from __future__ import annotations

import difflib
import math
import sys
import warnings
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any


class LinferError(ValueError):
    """The data or the model is invalid for the requested operation. The message gives the cause and the remedy."""


class FractionalResponseError(LinferError):
    """A response that must count events has fractions."""


class ConvergenceError(LinferError):
    """A fit did not converge. ``results`` holds the last iterate."""

    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results


class LinferWarning(UserWarning):
    """Part of a result is undefined, and is reported as NaN or infinite."""


class RankWarning(LinferWarning):
    """A column is linearly dependent on the others, or a contrast is not estimable."""


class SeparationWarning(LinferWarning):
    """Some rows are predicted perfectly, so some estimates are infinite."""


def find_calling_frame() -> tuple[FrameType, int]:
    """Return the nearest stack frame outside linfer, and its depth above the caller."""
    frame, depth = sys._getframe(1), 0
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("linfer", "functools"):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str, category: type[Warning]) -> None:
    """Emit a warning attributed to the nearest calling line outside linfer."""
    warnings.warn(message, category, stacklevel=find_calling_frame()[1] + 1)


def make_missing_extra_error(feature: str, package: str, extra: str) -> ImportError:
    """Build the error for an optional dependency that is not installed."""
    return ImportError(f'{feature} needs {package}: pip install {package}, or install linfer with its extra "{extra}".')


def format_list(items: Iterable[Any], max_items: int = 6) -> str:
    """Format up to ``max_items`` items for a message, as in ``'a', 'b' and 3 more``."""
    items = list(items)
    text = ", ".join(repr(item.item() if hasattr(item, "item") else item) for item in items[:max_items])
    return text + (f" and {len(items) - max_items:,} more" if len(items) > max_items else "")


def format_count(count: float, noun: str) -> str:
    """Format a count with its noun, as in ``1 row`` or ``1,200 rows``."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the ``candidates`` closest to ``name``, or else lists some of them."""
    name_by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    query = name.casefold()
    matches = difflib.get_close_matches(query, name_by_casefold, n=3)
    matches = matches or [candidate for candidate in name_by_casefold if candidate.startswith(query)][:3]
    if matches:
        return f"Did you mean {' or '.join(repr(name_by_casefold[candidate]) for candidate in matches)}?"
    return f"Choose from {format_list(name_by_casefold.values(), 12)}." if name_by_casefold else ""


def check_choice(option: str, value: Any, choices: Collection[Any]) -> None:
    """Raise `LinferError` unless ``value`` is one of ``choices``. ``option`` is the parameter's name."""
    if not isinstance(value, str | int | None) or value not in choices:
        raise LinferError(f"{option}={value!r} is not known. Choose from {format_list(choices, 20)}.")


def check_number(option: str, value: Any, low: float, high: float = float("inf"), *, integer: bool = False) -> None:
    """Raise `LinferError` unless ``low < value < high`` and, if ``integer``, ``value`` is an integer."""
    try:
        is_valid = not isinstance(value, bool) and bool(low < value < high) and (not integer or value == int(value))
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        bounds = {
            (False, False): "",
            (True, False): f" above {low:g}",
            (False, True): f" below {high:g}",
            (True, True): f" between {low:g} and {high:g}",
        }[math.isfinite(low), math.isfinite(high)]
        if integer and math.isfinite(low + high):
            bounds = f" from {math.floor(low) + 1:,} to {math.ceil(high) - 1:,}"
        raise LinferError(f"{option} must be {'an integer' if integer else 'a number'}{bounds}, not {value!r}.")
