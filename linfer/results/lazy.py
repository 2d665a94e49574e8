"""Lazy row-wise results: Dask collections for data in a Dask frame."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, TypeVar

import pandas as pd

from ..data.frames import is_partitioned
from ..inference.evaluation import build_partitioned_dataset

Method = TypeVar("Method", bound=Callable[..., Any])


def map_by_partition(method: Method) -> Method:
    """Decorate a row-wise results method so that it runs lazily on each partition of a Dask frame.

    The partitions are those of the method's ``new`` argument or, without one, of the training data. For in-memory
    data the method is called directly.
    """
    has_new_parameter = method.__code__.co_varnames[1:2] == ("new",)

    @wraps(method)
    def wrapper(results: Any, *args: Any, **options: Any) -> Any:
        fit, new = results._fit, options.get("new", args[0] if args else None) if has_new_parameter else None
        if not (is_partitioned(new) or (new is None and fit.is_partitioned)):
            return method(results, *args, **options)
        if method.__name__.startswith("get_") or options.get("se"):
            fit.scale  # noqa: B018  (cache it now: it depends on all rows, not on one partition)
        args, options = args[has_new_parameter:], {name: value for name, value in options.items() if name != "new"}
        results_class, new_placeholder = type(results), [None] * has_new_parameter
        if new is None:
            rows = fit.rows

            def apply_to_rows(*partition_data: Any) -> Any:
                return method(results_class(fit.with_rows(*partition_data)), *new_placeholder, *args, **options)

            return _make_lazy(
                apply_to_rows(*rows.get_representative_rows(fit.data.model_frame)),
                lambda transform, meta: rows.map_lazily(
                    lambda *partition_data: transform(apply_to_rows(*partition_data)), meta
                ),
            )
        row_options = {
            option: options[option] for option in ("offset", "exposure", "weights") if options.get(option) is not None
        }
        partitions, column_names = build_partitioned_dataset(fit, new, row_options)
        detached_results = results_class(fit.with_rows(None, None))

        def apply_to_table(table: pd.DataFrame) -> Any:
            return method(detached_results, table, *args, **options | column_names)

        return _make_lazy(
            apply_to_table(partitions.table._meta),
            lambda transform, meta: partitions.map_lazily(
                lambda partition: transform(apply_to_table(partition.table)), meta
            ),
        )

    return wrapper  # type: ignore[return-value]


def _make_lazy(example: Any, collect: Callable[[Callable[[Any], Any], Any], Any]) -> Any:
    """Return the lazy equivalent of ``example``: a Dask collection, a `LazyRows` or a tuple of those.

    Parameters
    ----------
    example : object
        The result for one partition.
    collect : callable
        ``collect(transform, meta)`` builds the Dask collection of ``transform`` applied to each partition's result.
        ``meta`` is an empty Series or frame with the output schema.
    """
    if isinstance(example, pd.Series) and example.name is None:  # Parquet needs a name
        return collect(lambda result: result.rename("value"), example.iloc[:0].rename("value"))
    if isinstance(example, pd.Series | pd.DataFrame):
        return collect(lambda result: result, example.iloc[:0])
    lazy = LazyRows(example, collect)
    return tuple(lazy._apply(itemgetter(i)) for i in range(len(example))) if isinstance(example, tuple) else lazy


class LazyRows:
    """Proxy for predictions or influence measures that returns each Series or frame as a Dask collection."""

    def __init__(self, example: Any, collect: Callable[[Callable[[Any], Any], Any], Any]) -> None:
        self._example, self._collect = example, collect

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._example) if not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        if callable(getattr(type(self._example), name, None)):
            return lambda *args, **options: self._apply(methodcaller(name, *args, **options))
        return self._apply(attrgetter(name))

    def _apply(self, accessor: Callable[[Any], Any]) -> Any:
        return _make_lazy(
            accessor(self._example),
            lambda transform, meta: self._collect(lambda result: transform(accessor(result)), meta),
        )

    def __repr__(self) -> str:
        return f"<Lazy {type(self._example).__name__}: call summary_frame() for a Dask frame>"
