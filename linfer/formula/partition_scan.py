"""Fitting of a formula's state over all partitions of a Dask frame.

A pass counts the rows, sketches the inputs of transforms and smooths, and collects a random subsample plus coverage
rows, which contain every level and extreme value. The specification is then built from those rows as for in-memory
data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column
from ..data.model_frame import ModelFrame, RowCounts, check_row_counts, select_complete_rows, select_weighted_rows
from ..data.partitions import Partition, Partitions
from ..data.rows import FREQUENCY, WEIGHTS, add_nested
from ..data.sketches import DistinctValueSketch
from ..data.text import check_text_levels
from ..errors import LinferError
from ..runtime import Array
from .builder import Formula
from .expressions import Expression
from .functions import Categorised
from .transform_state import PendingTransform, TransformNotFittedError

SUBSAMPLE_ROWS = 65_536  # maximum size of the random subsample
SUBSAMPLE_DIVISOR = 16  # a large partition contributes at most one row in this many
SUBSAMPLE_OVERSAMPLING = 4  # bounds the rows drawn before merging, as a multiple of SUBSAMPLE_ROWS
MIN_SUBSAMPLE_ROWS = 1024  # lower bound for small frames, divided among the partitions
MAX_LEVELS = 1_000_000


@dataclass(eq=False)
class PartitionReader:
    """Selects a partition's usable rows. ``options`` maps each weight, offset or cluster option to its column."""

    names: list[str]
    required: list[str]
    options: dict[str, str]
    trials: list[Expression]  # the arguments of a cbind() response
    classifiers: Sequence[Callable[[ModelFrame], Array]] = ()  # each gives the reasons for which rows are excluded

    def __call__(self, partition: Partition) -> ModelFrame:
        options = {
            role: replace(partition.columns[name], name=name.removeprefix("~")) for role, name in self.options.items()
        }
        model_frame = select_weighted_rows(
            select_complete_rows(
                partition.table.index, {name: partition.columns[name] for name in self.names}, self.required, options
            )
        )
        if self.trials and model_frame.size:
            counts = [
                expression.evaluate(model_frame.columns, model_frame.size).as_numeric("A count")
                for expression in self.trials
            ]
            zero_trial_mask = (counts[0] == 0) & (counts[-1] == 0)
            if zero_trial_mask.any():
                model_frame = model_frame.drop_rows(zero_trial_mask)
        for classify in self.classifiers:
            model_frame = model_frame.exclude_rows(classify(model_frame)) if model_frame.size else model_frame
        return model_frame


@dataclass(eq=False)
class ScanSummary:
    """Mergeable summary of some partitions. ``random_subsample`` is sorted by ``ranks``."""

    counts: RowCounts
    totals: Array  # observation count and weight sum
    coverage_rows: pd.DataFrame
    random_subsample: pd.DataFrame
    ranks: Array
    transform_sketches: dict[int, PendingTransform] = field(default_factory=dict)  # by expression index
    distinct: dict[tuple[int, ...], DistinctValueSketch] = field(default_factory=dict)  # by margin


class PartitionScan:
    """The ``formula`` with its transform state fitted on all rows, and the ``summary`` of the last pass."""

    def __init__(self, formula: Formula, partitions: Partitions, reader: PartitionReader, missing: str) -> None:
        self.formula = formula = formula.map_expressions(lambda expression: replace(expression, fitted_state={}))
        expressions, index_by_id = formula.expressions, {id(e): i for i, e in enumerate(formula.expressions)}
        self.margins = {
            code: [(index_by_id[id(e)],) for e in call.arguments]
            + [tuple(index_by_id[id(e)] for e in call.arguments)] * (len(call.basis_names) < len(call.arguments))
            for code, call in formula.smooths.items()
            if call.basis_names != ["re"]
        }
        all_margins = list(chain(*self.margins.values()))
        categorical_indices = {
            index_by_id[id(e)]
            for call in formula.smooths.values()
            if call.basis_names == ["re"]
            for e in call.arguments[: 2 - len(call.arguments)]
        }
        groups = [*formula.group_factors.values(), *(c.by for c in formula.smooths.values() if c.shares_smoothness)]
        categorical_indices |= {index_by_id[id(expression)] for expression in groups}
        scan_pass = _ScanPass(
            reader,
            expressions,
            all_margins,
            categorical_indices | set(range(formula.has_categorical_response)),
            partitions.count,
        )
        while True:
            self.summary = summary = partitions.map_reduce(scan_pass, scan_pass.merge_summaries)
            check_row_counts(RowCounts(0, 0) if summary is None else summary.counts, missing)
            for i, pending_transform in summary.transform_sketches.items():
                try:
                    expressions[i].fitted_state[pending_transform.call_id] = pending_transform.fit(
                        pending_transform.sketch
                    )
                except (LinferError, TypeError, ValueError) as error:
                    raise LinferError(
                        f"The term {expressions[i].name!r} cannot be evaluated: {str(error).rstrip('.')}."
                    ) from error
            # Another pass is needed only if a term has more state to fit, or its levels or distinct values need it.
            values = (
                scan_pass.evaluate_expressions(reader(Partition(summary.coverage_rows)))
                if summary.transform_sketches
                else []
            )
            if not any(
                isinstance(values[i], PendingTransform) or scan_pass.has_levels(i, values[i]) or (i,) in all_margins
                for i in summary.transform_sketches
            ):
                break

    @property
    def representative_rows(self) -> pd.DataFrame:
        return _concatenate_frames(self.summary.random_subsample, self.summary.coverage_rows)


@dataclass(eq=False)
class _ScanPass:
    """One map-reduce pass of the scan. Each of ``margins`` is a tuple of indices into ``expressions``."""

    reader: PartitionReader
    expressions: list[Expression]
    margins: list[tuple[int, ...]]
    categorical_indices: set[int]
    partition_count: int

    def evaluate_expressions(self, model_frame: ModelFrame) -> list[Any]:
        """Return each expression's value, or its `PendingTransform` if it has unfitted state."""
        values: list[Any] = []
        for expression in self.expressions:
            try:
                values.append(
                    expression.evaluate_partition(
                        model_frame.columns, model_frame.size, model_frame.get_option("freq_weights")
                    )
                )
            except TransformNotFittedError as interruption:
                values.append(interruption.pending_transform)
        return values

    def has_levels(self, i: int, value: Any) -> bool:
        return isinstance(value, Categorised) or value.levels is not None or i in self.categorical_indices

    def _find_coverage_rows(self, model_frame: ModelFrame, values: list[Any]) -> Array:
        """Return row indices that cover every level and both extremes of each column and evaluated expression."""
        columns = [(column, column.levels is not None) for column in model_frame.columns.values()]
        columns += [
            (getattr(value, "data", value), self.has_levels(i, value))
            for i, value in enumerate(values)
            if not isinstance(value, PendingTransform)
        ]
        row_indices = [np.zeros(1, int)]
        unique_columns = {(id(column), is_categorical): (column, is_categorical) for column, is_categorical in columns}
        for column, is_categorical in unique_columns.values():
            if is_categorical and column.values.ndim == 1:
                row_indices.append(_find_row_per_level(column))
            elif column.missing_mask is None or not column.missing_mask.all():
                x = np.atleast_2d(column.values)[0] if column.missing_mask is None else column.to_floats()
                row_indices.append(
                    np.array(
                        [x.argmin(), x.argmax()] if column.missing_mask is None else [np.nanargmin(x), np.nanargmax(x)]
                    )
                )
        return np.unique(np.concatenate(row_indices))

    def __call__(self, partition: Partition) -> ScanSummary:
        """Summarise one partition."""
        model_frame, table = partition.get_or_compute(self.reader), partition.table
        if not model_frame.size:
            return ScanSummary(model_frame.counts, np.zeros(2), table.iloc[:0], table.iloc[:0], np.empty(0))
        values, weight_columns = self.evaluate_expressions(model_frame), model_frame.build_weight_columns()
        target_size = min(
            model_frame.size // SUBSAMPLE_DIVISOR,
            SUBSAMPLE_OVERSAMPLING * SUBSAMPLE_ROWS // self.partition_count,
            SUBSAMPLE_ROWS,
        )
        subsample_size = min(model_frame.size, max(target_size, MIN_SUBSAMPLE_ROWS // self.partition_count + 1))
        subsample_indices = np.random.default_rng(partition.index).choice(
            model_frame.size, subsample_size, replace=False
        )
        coverage_rows, random_subsample = (
            table.take(indices if model_frame.keep_mask is None else np.flatnonzero(model_frame.keep_mask)[indices])
            for indices in (self._find_coverage_rows(model_frame, values), subsample_indices)
        )
        totals = np.array(
            [weight_columns[key].sum() if key in weight_columns else model_frame.size for key in (FREQUENCY, WEIGHTS)],
            float,
        )
        summary = ScanSummary(
            model_frame.counts,
            totals,
            coverage_rows,
            random_subsample,
            (np.arange(subsample_size) + 0.5) / model_frame.size,
        )
        summary.transform_sketches = {i: value for i, value in enumerate(values) if isinstance(value, PendingTransform)}
        for margin in self.margins:
            if all(
                isinstance(values[i], Column) and values[i].levels is None and values[i].values.ndim == 1
                for i in margin
            ):
                summary.distinct[margin] = DistinctValueSketch.from_values(
                    np.array([values[i].values for i in margin], float)
                )
        return summary

    def merge_summaries(self, left: ScanSummary, right: ScanSummary) -> ScanSummary:
        """Merge two summaries, keeping at most `SUBSAMPLE_ROWS` subsample rows of lowest rank."""
        coverage_rows = _concatenate_frames(left.coverage_rows, right.coverage_rows)
        ranks = np.append(left.ranks, right.ranks)
        if len(left.coverage_rows) and len(right.coverage_rows):
            model_frame = self.reader(Partition(coverage_rows))
            with suppress(LinferError):  # column types differ between partitions; build_spec reports it
                coverage_rows = coverage_rows.take(
                    self._find_coverage_rows(model_frame, self.evaluate_expressions(model_frame))
                )
        order = np.argsort(ranks, kind="stable")[:SUBSAMPLE_ROWS]
        merged_sketches = [
            add_nested(getattr(left, name), getattr(right, name)) for name in ("transform_sketches", "distinct")
        ]
        return ScanSummary(
            left.counts + right.counts,
            left.totals + right.totals,
            coverage_rows,
            _concatenate_frames(left.random_subsample, right.random_subsample).take(order),
            ranks[order],
            *merged_sketches,
        )


def _find_row_per_level(column: Column) -> Array:
    """Return the index of one row for each level of ``column``."""
    values = column.values if column.exact_values is None else column.exact_values
    codes = values if column.levels is not None else pd.factorize(values, use_na_sentinel=False)[0]
    row_by_level = np.full(int(codes.max()) + 1, -1)
    row_by_level[codes] = np.arange(len(codes))
    if len(row_by_level) > MAX_LEVELS:
        check_text_levels(column.to_categorical())
        raise LinferError(
            f"{column.name!r} has over {MAX_LEVELS:,} levels. If it is an identifier, remove it from the formula."
        )
    return row_by_level[row_by_level >= 0]


def _concatenate_frames(top: pd.DataFrame, bottom: pd.DataFrame) -> pd.DataFrame:
    """Concatenate two frames by row, merging their category lists in an order consistent with both."""
    categories_by_column = {}
    for name in top.columns:
        if all(isinstance(table[name].dtype, pd.CategoricalDtype) for table in (top, bottom)):
            longer, shorter = sorted(
                (list(table[name].cat.categories) for table in (top, bottom)), key=len, reverse=True
            )
            merged = list(dict.fromkeys(longer + shorter))
            if len(merged) > len(longer):
                merged = list(dict.fromkeys([*top[name].cat.categories, *bottom[name].cat.categories]))
                merged = (
                    sorted(merged)
                    if all(pd.Index(categories).is_monotonic_increasing for categories in (longer, shorter))
                    else merged
                )
            categories_by_column[name] = merged
    tables = [top.copy(deep=False), bottom.copy(deep=False)]
    for table in tables:
        for name, merged in categories_by_column.items():  # a column name need not be a string
            table[name] = table[name].cat.set_categories(merged, ordered=top[name].cat.ordered)
    return pd.concat([table for table in tables if len(table)] or tables[:1])
