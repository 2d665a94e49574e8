"""Conversion of a formula or arrays to model data, held in memory or in Dask partitions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..data.frames import read_group_columns, split_interaction
from ..data.model_frame import ROW_OPTIONS, ModelFrame, RowCounts, select_complete_rows, select_fitted_rows
from ..data.partitioned import LazyColumn, PartitionedDataset, make_in_memory_error
from ..data.partitions import Partition, Partitions, attach_option_columns
from ..data.rows import TRIALS, Chunk, Dataset
from ..data.snapshot import BufferSnapshot, copy_if_small
from ..data.text import check_level_spelling
from ..formula.arrays import ArrayInput
from ..formula.builder import Formula
from ..formula.expressions import Expression
from ..formula.groupings import Grouping
from ..formula.partition_scan import PartitionReader, PartitionScan
from ..formula.response import ResponseOptions
from ..formula.smooth_builder import PartitionedSmoothState
from ..formula.spec import FormulaSpec, Spec, list_required_columns
from ..linalg.nonlinear_design import NonlinearDesign
from ..runtime import Array

Source = Formula | ArrayInput


@dataclass(eq=False)
class ModelData:
    """A model's specification and the rows to fit.

    For a Dask frame, ``model_frame`` holds only representative rows, and ``distinct`` holds the distinct values of each
    smooth's arguments.
    """

    spec: Spec
    model_frame: ModelFrame
    rows: Dataset
    source: Source
    counts: RowCounts
    distinct: dict[str, list[Any]] | None = None
    snapshot: BufferSnapshot | None = None

    def with_nonlinear_design(self, design: NonlinearDesign) -> ModelData:
        """Return a copy that uses ``design``: the same nonlinear model at other parameter values."""
        return replace(self, spec=replace(self.spec, design=design), rows=self.rows.with_design(design))


class InMemoryData:
    """Data source for in-memory columns. ``options`` holds the user's per-row options, such as weights and offset."""

    def __init__(
        self, source: Source, options: Mapping[str, Any], missing: str, response_options: ResponseOptions
    ) -> None:
        self.missing, self.response_options = missing, response_options
        self.source: Source
        self.exclusions: Array | None = None  # each input row's index into EXCLUSION_REASONS
        self.source, columns, self.required_columns = source.read_columns(
            [name for name in options.values() if isinstance(name, str)]
        )
        self.frame = source.frame
        row_options = {
            option_name: self.frame.resolve_column(value, option_name) for option_name, value in options.items()
        }
        self.columns, self.options = copy_if_small(columns), copy_if_small(row_options)
        self.snapshot = BufferSnapshot([*self.columns.values(), *self.options.values()], self.frame.protects_buffers)
        self.sources = {
            option_name: value if isinstance(value, str) else None for option_name, value in options.items()
        }

    def prepare(self, source: Source) -> ModelData:
        """Select the usable rows, and build the specification and dataset of ``source``."""
        model_frame = select_complete_rows(self.frame.index, self.columns, self.required_columns, self.options)
        if self.exclusions is not None:
            is_complete = slice(None) if model_frame.keep_mask is None else model_frame.keep_mask
            model_frame = model_frame.exclude_rows(self.exclusions[is_complete])
        model_frame = select_fitted_rows(model_frame, self.missing)
        with np.errstate(all="ignore"):
            response, responses = source.build_response(model_frame, self.response_options)
            if TRIALS in responses and not responses[TRIALS].all():
                model_frame = select_fitted_rows(model_frame.drop_rows(responses[TRIALS] == 0), "drop")
                response, responses = source.build_response(model_frame, self.response_options)
            spec, predictors = source.build_spec(model_frame, response, self.sources)
        rows = spec.build_dataset(model_frame, {**predictors, **responses})
        snapshot = self.snapshot if model_frame.keep_mask is None else None  # dropping rows copies the columns
        return ModelData(spec, model_frame, rows, source, model_frame.counts, snapshot=snapshot)

    def without_rows(self, model_data: ModelData, classify: Callable[[Chunk], Array]) -> InMemoryData:
        """Return the source without the rows of ``model_data`` for which ``classify`` gives a reason."""
        reasons = np.nan_to_num(model_data.model_frame.expand_to_all_rows(model_data.rows.map_concatenate(classify)))
        data_source = copy.copy(self)
        data_source.exclusions = np.maximum(reasons, 0 if self.exclusions is None else self.exclusions).astype(np.uint8)
        return data_source

    def with_clusters(self, model_data: ModelData, groups: Any) -> tuple[InMemoryData, ModelData | None, Any]:
        """Add the cluster columns ``groups``, whose missing values drop rows.

        Returns
        -------
        data_source : InMemoryData
            ``self``, or a copy that includes the cluster columns if they have missing values in the fitted rows.
        clustered_data : ModelData or None
            The rebuilt model data, or None if the rows are unchanged.
        cluster_codes : dict
            Integer codes of shape (n,) for each cluster column, by name.
        """
        columns, keep_mask = read_group_columns(self.frame, groups), model_data.model_frame.keep_mask
        data_source, clustered_data = self, None
        has_missing_labels = any(
            column.missing_mask is not None
            and (column.missing_mask if keep_mask is None else column.missing_mask[keep_mask]).any()
            for column in columns
        )
        if has_missing_labels:
            data_source = copy.copy(self)
            data_source.options = self.options | {
                f"cluster {len(self.options) + i}": column for i, column in enumerate(columns)
            }
            model_data = clustered_data = data_source.prepare(model_data.source)
        return (
            data_source,
            clustered_data,
            {column.name: model_data.model_frame.encode_groups(column).values for column in columns},
        )


class PartitionedData:
    """Data source for a Dask frame.

    The partitions are scanned once. Each choice of basis dimensions costs one more pass, to centre the smooths.
    """

    def __init__(
        self,
        source: Formula,
        options: Mapping[str, Any],
        missing: str,
        response_options: ResponseOptions,
        classifiers: Sequence[Callable[[ModelFrame], Array]] = (),
    ) -> None:
        self.frame, self.source = source.frame, source
        self.user_options, self.missing, self.response_options = dict(options), missing, response_options
        _check_row_independence([expression for expression in source.expressions if expression.is_sequential])
        frame, self.options = attach_option_columns(source.frame.dask_frame, self.user_options)
        names = list_required_columns(source.expressions)
        source = replace(source, has_categorical_response=response_options.max_levels > 2)
        source.frame.read_columns(names)  # raises for absent or duplicate column names
        self.partitions = Partitions(frame, [*names, *self.options.values()])
        trials = source.responses if source.parsed.is_paired and response_options.allow_pairs else []
        self.reader = PartitionReader(
            names, list_required_columns(source.expressions, required=True), self.options, trials, classifiers
        )
        self.scan = PartitionScan(source, self.partitions, self.reader, missing)
        summary, representative_rows = self.scan.summary, Partition(self.scan.representative_rows)
        classified = (
            expression.classify(representative_rows.columns, len(representative_rows.table))
            for expression in self.scan.formula.expressions
        )
        _check_row_independence([expression for expression in classified if expression.reads_other_rows])
        self.partitions.local_objects.update(
            subsample=Partition(summary.random_subsample),
            representative_rows=representative_rows,
            model_frame=representative_rows.get_or_compute(self.reader),
            frame=source.frame,
        )

    def prepare(self, source: Source) -> ModelData:
        """Build the specification of ``source`` from the scan, and a dataset that loads partitions lazily."""
        assert isinstance(source, Formula)
        summary, model_frame, reader = self.scan.summary, self.partitions.local_objects["model_frame"], self.reader
        distinct = {
            code: [summary.distinct.get(margin) for margin in margins] for code, margins in self.scan.margins.items()
        }
        smooth_states = {
            code: PartitionedSmoothState(
                [None if sketch is None else sketch.values for sketch in distinct.get(code, ())]
            )
            for code in source.smooths
        }
        smooth_calls = {
            code: replace(
                call, basis_dimension=source.smooths[code].basis_dimension, partitioned_state=smooth_states[code]
            )
            for code, call in self.scan.formula.smooths.items()
        }
        formula = replace(
            self.scan.formula, smooths=smooth_calls, row_count=summary.counts.used, observation_count=summary.totals[0]
        )
        sources = {
            option_name: value if isinstance(value, str) else None
            for option_name, value in self.user_options.items()
            if option_name in ROW_OPTIONS
        }
        with np.errstate(all="ignore"):
            response, _ = formula.build_response(model_frame, self.response_options)
            spec, _ = formula.build_spec(model_frame, response, sources)
            if pending_states := [
                state for state in smooth_states.values() if state.compute_partition_sums is not None
            ]:
                # Centring needs column sums over all partitions: compute them in one pass, then rebuild the spec.
                sum_functions = [state.compute_partition_sums for state in pending_states]

                def compute_column_sums(partition: Partition) -> list[Any] | None:
                    partition_frame = _load_model_frame(spec, reader, partition)
                    return [function(partition_frame) for function in sum_functions] if partition_frame.size else None

                for state, sums in zip(pending_states, self.partitions.map_reduce(compute_column_sums), strict=True):
                    state.sums = sums
                spec, _ = formula.build_spec(model_frame, response, sources)

            for grouping in (*spec.groupings, *spec.absorbed):
                if grouping.cells is not None:  # the representative rows lack most combinations of levels
                    grouping.cells = self.partitions.map_reduce(
                        partial(_find_cells, spec, reader, grouping), np.union1d
                    )

        def load_partition(partition: Partition) -> Dataset | None:
            partition_frame = _load_model_frame(spec, reader, partition)
            return _build_dataset(spec, partition_frame) if partition_frame.size else None

        column_keys = load_partition(self.partitions.local_objects["representative_rows"]).columns  # type: ignore[union-attr]
        totals = (
            [] if TRIALS in column_keys else [summary.counts.used, *(int(summary.totals[0]), float(summary.totals[1]))]
        )
        rows = PartitionedDataset(
            self.partitions,
            reader,
            load_partition,
            spec.design.select_storage(summary.counts.used),
            column_keys,
            totals,
        )
        distinct_by_name = {call.name: smooth_states[code].distinct for code, call in smooth_calls.items()}
        self.partitions.local_objects["distinct"] = distinct_by_name
        return ModelData(spec, model_frame, rows, source, summary.counts, distinct_by_name)

    def without_rows(self, model_data: ModelData, classify: Callable[[Chunk], Array]) -> PartitionedData:
        """Rescan without the rows of ``model_data`` for which ``classify`` gives a reason."""
        spec = model_data.spec
        assert isinstance(spec, FormulaSpec)

        def classify_frame(model_frame: ModelFrame) -> Array:
            return _build_dataset(spec, _coerce_types(spec, model_frame)).map_concatenate(classify)

        classifiers = (*self.reader.classifiers, classify_frame)
        return PartitionedData(self.source, self.user_options, self.missing, self.response_options, classifiers)

    def with_clusters(self, model_data: ModelData, groups: Any) -> tuple[PartitionedData, ModelData, Any]:
        """Rescan with the cluster columns ``groups``. Return the new data source, model data and lazy cluster keys."""
        groups = list(groups) if isinstance(groups, list | tuple) and 0 < len(groups) <= 3 else [groups]
        groups = [_combine_dask_columns(self.frame.dask_frame, group) for group in groups]
        group_options = {f"groups{i + 1 if i else ''}": group for i, group in enumerate(groups)}
        data_source = PartitionedData(
            self.source, self.user_options | group_options, self.missing, self.response_options, self.reader.classifiers
        )
        reader = data_source.reader
        cluster_keys = {
            str(getattr(group, "name", group)): LazyColumn(partial(_hash_cluster_labels, reader, option_name))
            for option_name, group in group_options.items()
        }
        return data_source, data_source.prepare(self.source), cluster_keys


def _check_row_independence(expressions: list[Expression]) -> None:
    """Raise if ``expressions``, which depend on other rows and cannot run per partition, is not empty."""
    if expressions:
        raise make_in_memory_error(f"The term {expressions[0].name!r} depends on other rows of its column. It")


def _load_model_frame(spec: FormulaSpec, reader: PartitionReader, partition: Partition) -> ModelFrame:
    """Return the partition's model frame, with its columns coerced to the types in ``spec``."""
    model_frame = partition.get_or_compute(reader)
    return _coerce_types(spec, model_frame) if model_frame.size else model_frame


def _coerce_types(spec: FormulaSpec, model_frame: ModelFrame) -> ModelFrame:
    expressions = spec.list_expressions(with_response=True)
    expressions += spec.first_stage.list_expressions() if spec.first_stage else []
    return replace(model_frame, columns=spec.coerce_types(model_frame.columns, expressions))


def _build_dataset(spec: FormulaSpec, model_frame: ModelFrame) -> Dataset:
    """Return the dataset of a partition's ``model_frame``, with the response and any instruments."""
    arguments = (model_frame.columns, model_frame.size)
    instruments = spec.first_stage.evaluate_predictors(*arguments) if spec.first_stage else {}
    return spec.build_dataset(
        model_frame, instruments | spec.evaluate_predictors(*arguments) | spec.response.evaluate(*arguments)
    )


def _combine_dask_columns(frame: Any, group: Any) -> Any:
    """Return labels for the combinations that ``group`` names as ``"a:b"``, or any other ``group`` as it is."""
    if len(names := split_interaction(group, frame.columns)) < 2:
        return group
    labels = frame[names].map_partitions(
        lambda table: pd.util.hash_pandas_object(table, index=False).astype(str).where(table.notna().all(axis=1)),
        meta=(group, object),
    )
    return labels.rename(group)


def _find_cells(spec: FormulaSpec, reader: PartitionReader, grouping: Grouping, partition: Partition) -> Any:
    """Return the codes of the combinations of levels in ``partition``, or None if it has no rows."""
    model_frame = _load_model_frame(spec, reader, partition)
    return np.unique(grouping.compute_cell_codes(model_frame.columns, model_frame.size)) if model_frame.size else None


def _hash_cluster_labels(reader: PartitionReader, option_name: str, partition: Partition) -> Any:
    """Return a hash of each row's cluster label, of shape (rows,), that is consistent across partitions."""
    column = partition.get_or_compute(reader).options[option_name].to_categorical()
    check_level_spelling(column)
    labels = [
        str(int(level) if isinstance(level, float) and level.is_integer() else level) for level in column.levels or ()
    ]
    return pd.util.hash_array(np.array(labels, object), categorize=False).take(column.values)


def create_data_source(
    source: Source, options: Mapping[str, Any], missing: str, response_options: ResponseOptions
) -> InMemoryData | PartitionedData:
    """Return a `PartitionedData` for a formula on a Dask frame, and otherwise an `InMemoryData`."""
    if isinstance(source, Formula) and source.frame.dask_frame is not None:
        return PartitionedData(source, options, missing, response_options)
    return InMemoryData(source, options, missing, response_options)
