"""Statistics that need the training rows. Each is computed on first use, and a saved model holds its value."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from ..data.partitioned import make_in_memory_error

if TYPE_CHECKING:
    from .fit import Fit

Value = TypeVar("Value")
STATISTICS: dict[str, Callable[[Fit], Any]] = {}  # by the key under which a saved model holds the value


def saved_statistic(key: str) -> Callable[[Callable[[Fit], Value]], Callable[[Fit], Value]]:
    """Decorate a function of a fit, so that the fit caches and saves its value under ``key``."""

    def register_statistic(compute: Callable[[Fit], Value]) -> Callable[[Fit], Value]:
        STATISTICS[key] = compute
        return wraps(compute)(lambda fit: fit.get_statistic(key))

    return register_statistic


class FrozenStatistics(dict[str, Any]):
    """Full-data statistics held by a fit on a subset of the rows. A missing one raises, and is not computed."""

    def __missing__(self, name: str) -> Any:
        raise make_in_memory_error(f"This result's {name}")

    def __contains__(self, name: object) -> bool:
        return True
