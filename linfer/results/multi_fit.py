"""Results of several fits that share a design, such as one fit per response."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..data.frames import is_partitioned
from ..errors import suggest_name
from ..io import archive
from ..report.tables import Report, Row, Table
from .core import CoreResults, Immutable


class SeveralResults(Immutable):
    """Results with one fit per response. ``fit["y1"]`` returns the results for response ``y1``.

    Every attribute and method of the individual results is available here. Scalars are combined into a Series indexed
    by response, Series into a frame with one column per response, frames by column-wise concatenation, and any other
    values into a dict.
    """

    _parts: dict[Any, CoreResults]
    _SHARED_ATTRIBUTES = ("nobs", "cov_type", "converged", "n_iter", "alpha")

    def __init__(self, parts: Mapping[Any, CoreResults]) -> None:
        self.__dict__["_parts"] = parts

    def __getitem__(self, key: Any) -> Any:
        key = float(f"{key:.14g}") if isinstance(key, float) else key
        if key not in self._parts:
            raise KeyError(f"There is no fit for {key!r}. {suggest_name(str(key), map(str, self._parts))}")
        return self._parts[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(next(iter(self._parts.values())))})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        values = {key: getattr(results, name) for key, results in self._parts.items()}
        first = next(iter(values.values()))
        if callable(first):
            return lambda *args, **options: _combine_values(
                {key: method(*args, **options) for key, method in values.items()}, type(self)
            )
        is_shared = name in self._SHARED_ATTRIBUTES or name.startswith("df_")
        return first if is_shared and len(set(values.values())) == 1 else _combine_values(values)

    def summary(self, exponentiate: bool = False, *, alpha: float = 0.05) -> Report:
        """Return the summaries of all the fits, stacked in one report."""
        reports = {key: results.summary(exponentiate, alpha=alpha) for key, results in self._parts.items()}
        first, tables = next(iter(reports.values())), []
        for key, report in reports.items():
            footer_rows = [Row(f"{label}: {value}", ruled=not i) for i, (label, value) in enumerate(report.closing)]
            for table in report.tables:
                header = (f"{key} {table.header[0]}".strip(), *table.header[1:])
                tables.append(Table(header, table.rows + footer_rows * (table is report.tables[-1])))
        frame = pd.concat({key: report.frame for key, report in reports.items()})
        notes = list(dict.fromkeys(note for report in reports.values() for note in report.notes))
        shared_items = [item for item in first.facts if all(item in report.facts for report in reports.values())]
        return Report(first.title, shared_items, tables, frame, [], notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save all the fits in one file."""
        archive.write_archive(path, {key: results._fit.drop_training_data() for key, results in self._parts.items()})

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


class _ResultsByKey(dict[Any, Any]):
    """A dict with one object per fit, whose ``summary_frame`` combines their frames."""

    def summary_frame(self, *args: Any, **options: Any) -> pd.DataFrame:
        return _combine_values({key: value.summary_frame(*args, **options) for key, value in self.items()})


def _combine_values(values: dict[Any, Any], results_class: type[SeveralResults] = SeveralResults) -> Any:
    """Combine one value per fit into a single object, as described in `SeveralResults`."""
    first = next(iter(values.values()))
    if isinstance(first, CoreResults):
        return results_class(values)
    if is_partitioned(first) and first.ndim == 1:
        frame = first.to_frame(name=str(next(iter(values))))
        return frame.assign(**{str(key): value for key, value in values.items()})
    if is_partitioned(first):  # Parquet requires string column names
        columns = {f"{key}:{name}": frame[name] for key, frame in values.items() for name in frame.columns}
        return first.assign(**columns)[list(columns)]
    if isinstance(first, pd.Series | pd.DataFrame):
        return pd.concat(values, axis=1)
    return pd.Series(values) if np.isscalar(first) else _ResultsByKey(values)
