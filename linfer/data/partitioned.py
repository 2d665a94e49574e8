"""A `Dataset` backed by the partitions of a Dask frame.

No rows are stored: a loader builds each partition's in-memory dataset again in every pass. Adding a column or a filter
only wraps the loader.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..errors import LinferError
from ..linalg.blocks import Columns
from ..linalg.design import Design
from ..runtime import Array, check_memory
from .collected import CollectedRows
from .model_frame import ModelFrame
from .order import assign_folds, compute_quantiles
from .partitions import Partition, Partitions, attach_option_columns
from .rows import FREQUENCY, WEIGHTS, Chunk, Dataset
from .sketches import QuantileSketch

PartitionLoader = Callable[[Partition], Any]  # returns a partition's data, or None if it has no rows
MAX_COLLECTED_ROWS = 1_000_000  # limit on the rows that a reduced problem copies to the client process
MAX_FOLD_LEVELS = 100  # limit on the distinct values of a fold column, each of which needs a fit
MIN_SUBSAMPLE_ROWS = 32  # a filtered subsample with fewer rows, and under half the requested size, is redrawn
QUANTILE_SUBSAMPLE_SIZE = 65_536  # rows from which the quantile brackets are estimated
BRACKET_HALF_WIDTH = 3  # in probability units of 1 / sqrt(subsample size): at least six standard errors


@dataclass(eq=False)
class LazyColumn:
    """A column that is computed on each partition by ``read``."""

    read: PartitionLoader


def make_in_memory_error(operation: str) -> LinferError:
    """Build the error for an ``operation`` that does not support Dask frames."""
    return LinferError(
        f"{operation} needs all the rows in memory, so it cannot run on a Dask frame. Fit to a pandas frame, such as a "
        "sample of this one."
    )


class PartitionedDataset(Dataset):
    """A dataset whose rows are loaded from partitions in each pass.

    In ``partitions.local_objects``, ``"subsample"`` is a `Partition` with a random subsample of the rows, any prefix of
    which is also a random subsample. ``"representative_rows"`` has the rows of `get_representative_rows`.

    Parameters
    ----------
    samples
        Returns a partition's `ModelFrame`.
    loader
        Returns a partition's `Dataset`, or None if it has no usable rows.
    keys
        The keys of the loaded columns.
    totals
        ``[size, nobs, weight_sum]``, or an empty list to compute them on first use.
    """

    is_in_memory = False

    def __init__(
        self,
        partitions: Partitions,
        model_frame_loader: PartitionLoader,
        loader: PartitionLoader,
        design: Design,
        keys: Any,
        totals: list[float],
    ) -> None:
        self.partitions = partitions
        self.model_frame_loader = model_frame_loader
        self.loader = loader
        self.design = design
        self.columns, self._totals = dict.fromkeys(keys), totals
        self._pending_validators: list[PartitionLoader] = []  # run in the next pass

    def _copy_with(self, **changes: Any) -> PartitionedDataset:
        """Return a shallow copy with the attributes in ``changes`` replaced."""
        rows = copy.copy(self)
        vars(rows).update(changes)
        return rows

    def _build_design_loader(self) -> PartitionLoader:
        """Return a loader that applies the current design, and gives None for an empty partition."""
        loader, design = self.loader, self.design
        return lambda partition: (
            None if (rows := partition.get_or_compute(loader)) is None or not rows.size else rows.with_design(design)
        )

    def map_partitions_with(self, function: Callable[[Partition, Dataset], Any], merge: Any = None) -> Any:
        """Like `map_partitions`, but call ``function(partition, rows)``. Pending validators run first."""
        load_rows, validators = self._build_design_loader(), list(self._pending_validators)

        def run_on_partition(partition: Partition) -> Any:
            for validator in validators:
                validator(partition)
            return None if (rows := load_rows(partition)) is None else function(partition, rows)

        result = self.partitions.map_reduce(run_on_partition, merge)
        self._pending_validators.clear()
        return result

    def map_partitions(self, function: Callable[[Dataset], Any], merge: Any = None) -> Any:
        return self.map_partitions_with(lambda partition, rows: function(rows), merge)

    def map_reduce(self, function: Callable[[Chunk], Any], width: int = 0, merge: Any = None) -> Any:
        result = self.map_partitions(lambda rows: rows.map_reduce(function, width, merge), merge)
        return 0.0 if result is None else result

    def validate_rows(self, function: Callable[[Chunk], Any]) -> None:
        load_rows = self._build_design_loader()
        self._pending_validators.append(
            lambda partition: (rows := load_rows(partition)) and rows.validate_rows(function)
        )
        self._pending_validators[-1](self.partitions.local_objects["representative_rows"])

    def run_with_shared_passes(self, jobs: Sequence[Callable[[], Any]], label: str) -> list[Any]:
        return self.partitions.run_with_shared_passes(jobs)

    def map_lazily(self, function: Callable[[ModelFrame, Dataset], Any], meta: Any) -> Any:
        """Return the Dask collection of ``function(model_frame, rows)`` by partition. ``meta`` is an empty result."""
        load_rows, load_model_frame = self._build_design_loader(), self.model_frame_loader
        return self.partitions.map_lazily(
            lambda partition: (
                (rows := load_rows(partition)) and function(partition.get_or_compute(load_model_frame), rows)
            ),
            meta,
        )

    def map_with_model_frame(self, function: Callable[[ModelFrame, Dataset], Any], model_frame: ModelFrame) -> Any:
        load_model_frame = self.model_frame_loader
        return self.map_partitions_with(
            lambda partition, rows: function(partition.get_or_compute(load_model_frame), rows)
        )

    def compute_model_frame_column(
        self, function: Callable[[ModelFrame], Array], model_frame: ModelFrame
    ) -> LazyColumn:
        load_model_frame = self.model_frame_loader
        return LazyColumn(lambda partition: function(partition.get_or_compute(load_model_frame)))

    def require_random_access(self, operation: str) -> None:
        raise make_in_memory_error(operation)

    def get_representative_table(self) -> Any:
        return self.partitions.local_objects["representative_rows"].table

    def get_representative_rows(self, model_frame: ModelFrame) -> tuple[ModelFrame, Dataset]:
        """Return the random subsample together with rows that cover every level and extreme value."""
        partition = self.partitions.local_objects["representative_rows"]
        return partition.get_or_compute(self.model_frame_loader), self._build_design_loader()(
            Partition(partition.table)
        )

    def map_concatenate(self, function: Callable[[Chunk], Array], width: int = 0) -> Array:
        raise make_in_memory_error("This operation")

    def take(self, index: Array) -> Dataset:
        raise make_in_memory_error("This operation")

    def _is_one_chunk(self, width: int) -> bool:
        return False

    def _get_total(self, index: int) -> Any:
        """Return the entry ``index`` of ``[size, nobs, weight_sum]``, computed in one pass on first use."""
        if not self._totals:
            self._totals += self.map_partitions(lambda rows: [rows.size, rows.nobs, rows.weight_sum]) or [0, 0, 0]
        return self._totals[index]

    size = property(lambda self: self._get_total(0))
    nobs = property(lambda self: self._get_total(1))
    weight_sum = property(lambda self: self._get_total(2))

    def compute_column(self, function: Callable[[Chunk], Array]) -> LazyColumn:
        load_rows = self._build_design_loader()
        return LazyColumn(lambda partition: load_rows(partition).map_concatenate(function))

    def make_constant_column(self, value: float) -> LazyColumn:
        load_rows = self._build_design_loader()
        return LazyColumn(lambda partition: load_rows(partition).make_constant_column(value))

    def with_design(self, design: Design) -> Dataset:
        return self._copy_with(design=design)

    def with_columns(self, columns: Columns) -> Dataset:
        if not all(isinstance(column, LazyColumn) for column in columns.values()):
            raise make_in_memory_error("This operation")
        load_rows, added_columns = self._build_design_loader(), dict(columns)

        def load_with_columns(partition: Partition) -> Dataset | None:
            return (rows := load_rows(partition)) and rows.with_columns(
                {key: partition.get_or_compute(column.read) for key, column in added_columns.items()}
            )

        totals = [] if {WEIGHTS, FREQUENCY} & set(added_columns) else self._totals
        return self._copy_with(
            loader=load_with_columns, columns={**self.columns, **dict.fromkeys(added_columns)}, _totals=totals
        )

    def transform_partitions(self, function: Callable[[Dataset], Dataset], design: Design) -> Dataset:
        load_rows = self._build_design_loader()
        rows = self._copy_with(
            loader=lambda partition: (rows := load_rows(partition)) and function(rows), design=design, _totals=[]
        )
        if design is not self.design:
            representative_rows = rows._build_design_loader()(
                Partition(self.partitions.local_objects["representative_rows"].table)
            )
            rows.columns = dict.fromkeys(representative_rows.columns)
        return rows

    def filter(self, predicate: Callable[[Chunk], Array]) -> Dataset:
        return self.transform_partitions(lambda rows: rows.filter(predicate), self.design)

    def read_fold_column(self, folds: Any) -> tuple[Dataset, LazyColumn, int]:
        frame, names = attach_option_columns(self.partitions.frame, {"folds": folds})
        rows = self._copy_with(partitions=Partitions(frame, [*self.partitions.names, names["folds"]], self.partitions))
        return rows, *rows._encode_fold_column(names["folds"])

    def _encode_fold_column(self, name: str) -> tuple[LazyColumn, int]:
        """Return the fold column ``name`` as level codes, and its number of levels (at most `MAX_FOLD_LEVELS`)."""
        load_model_frame = self.model_frame_loader

        def read_group_column(partition: Partition) -> Any:
            return partition.get_or_compute(load_model_frame).encode_groups(partition.columns[name])

        levels = sorted(
            self.map_partitions_with(lambda partition, rows: set(read_group_column(partition).levels), set.union)
        )
        if len(levels) > MAX_FOLD_LEVELS:
            raise LinferError(
                f"{name!r} has {len(levels):,} distinct values. On a Dask frame use at most {MAX_FOLD_LEVELS} folds."
            )
        # The random subsample lacks the column, so its rows are assigned to the folds cyclically.
        return LazyColumn(
            lambda partition: (
                read_group_column(partition).encode_levels(levels, name)
                if name in partition.columns
                else np.arange(partition.get_or_compute(load_model_frame).size) % len(levels)
            )
        ), len(levels)

    def draw_subsample(self, size: int) -> Dataset:
        """Return up to about ``size`` rows of the random subsample or, if a filter leaves too few, of all rows."""
        rows = self._build_design_loader()(Partition(self.partitions.local_objects["subsample"].table.iloc[:size]))
        if rows is not None and (rows.size >= min(size // 2, MIN_SUBSAMPLE_ROWS) or rows.size == self.size):
            return rows.materialize()
        step = self.size // size + 1
        return self.map_reduce(lambda chunk: CollectedRows(chunk, np.arange(chunk.size) % step == 0)).to_dataset(
            self.design
        )

    def check_collection_size(self, row_count: float, operation: str) -> None:
        if row_count > MAX_COLLECTED_ROWS:
            raise LinferError(
                f"{operation} would collect {row_count:,.0f} rows of the Dask frame in this process, which can "
                "happen with many ties or columns. Fit to a sample of it."
            )
        check_memory(3 * row_count * len(self.columns), operation, "Fit to a sample of the frame.")

    def require_in_memory(self, operation: str) -> Dataset:
        self.check_collection_size(self.size, operation)
        return self.map_reduce(lambda chunk: CollectedRows(chunk, np.ones(chunk.size, bool))).to_dataset(self.design)

    def compute_quantiles(self, function: Callable[[Chunk], Array], probabilities: Any) -> Array:
        """Compute quantiles in one pass that sketches only the values in a bracket around each quantile.

        The brackets come from a subsample. If one misses its quantile, a second pass runs with unbounded brackets.
        """
        subsample, levels = self.draw_subsample(QUANTILE_SUBSAMPLE_SIZE), np.atleast_1d(probabilities)
        margins = np.array([[-BRACKET_HALF_WIDTH], [BRACKET_HALF_WIDTH]]) / np.sqrt(subsample.size)
        bracket_levels = levels + margins  # (2, quantiles); a level outside (0, 1) gives an infinite bound
        brackets = np.where(
            abs(bracket_levels - 0.5) < 0.5,
            subsample.compute_quantiles(function, bracket_levels.clip(0, 1)),
            margins * np.inf,
        )
        while True:
            sketches = self.map_partitions(partial(_build_bracket_sketches, function, brackets.T))
            quantiles = np.array(
                [
                    compute_quantiles(sketch.values, sketch.counts, level)
                    for sketch, level in zip(sketches, levels, strict=True)
                ]
            )
            if np.isfinite(quantiles).all() or np.isinf(brackets).all():
                return quantiles.reshape(np.shape(probabilities))
            brackets = margins * np.inf + 0 * levels

    def assign_stratified_folds(
        self, strata: Callable[[Chunk], Array], n_strata: int, n_folds: int, seed: int
    ) -> LazyColumn:
        load_rows, self.partitions.is_ordered = self._build_design_loader(), True
        counts = np.zeros((self.partitions.count, n_strata), int)
        counts_by_partition = self.map_partitions_with(
            lambda partition, rows: {partition.index: np.bincount(rows.map_concatenate(strata), minlength=n_strata)}
        )
        for partition_index, partition_counts in counts_by_partition.items():
            counts[partition_index] = partition_counts
        # Number the rows by stratum, then by partition. The offsets have shape (partitions, strata).
        stratum_offsets = (np.cumsum(counts.T) - counts.T.ravel()).reshape(n_strata, -1).T
        return LazyColumn(
            lambda partition: assign_folds(
                load_rows(partition).map_concatenate(strata),
                stratum_offsets[partition.index or 0],
                n_folds,
                seed,
                int(counts.sum()),
            )
        )


def _build_bracket_sketches(function: Callable[[Chunk], Array], brackets: Array, rows: Dataset) -> list[QuantileSketch]:
    """Sketch the values of ``function`` in each ``(low, high)`` row of ``brackets``.

    Values below and above a bracket are counted as ``-inf`` and ``inf``, which preserves the ranks.
    """
    x = rows.map_concatenate(function)
    frequency = rows.map_concatenate(lambda chunk: chunk.columns[FREQUENCY]) if FREQUENCY in rows.columns else None
    sketches = []
    for low, high in brackets:
        inside_mask = (x >= low) & (x <= high)
        tail_counts = np.array(
            [tail_mask.sum() if frequency is None else frequency @ tail_mask for tail_mask in (x < low, x > high)]
        )
        tail_sketch = QuantileSketch(np.array([-np.inf, np.inf])[tail_counts > 0], 1.0 * tail_counts[tail_counts > 0])
        sketches.append(
            QuantileSketch.from_values(x[inside_mask], None if frequency is None else frequency[inside_mask])
            + tail_sketch
        )
    return sketches
