"""The partitions of a Dask frame, and passes over them. This is the only module that imports Dask."""

from __future__ import annotations

import io
import pickle
import queue
import threading
import uuid
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from .. import runtime
from ..errors import LinferError
from ..progress import ProgressBar, progress_context
from .columns import Column
from .frames import Frame, is_partitioned
from .rows import add_nested

MergeFunction = Callable[[Any, Any], Any]
PassRequest = tuple[Callable[["Partition"], Any], MergeFunction]  # (map function, merge function)
MERGE_FAN_IN = 4  # results combined at each node of the merge tree
CHECKSUM_BLOCK_ROWS = 32_768  # rows hashed at a time, to keep the temporaries in cache
ROW_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so multiplication modulo 2**64 is invertible
_shared_pass_state = threading.local()


class Partition:
    """One partition during one pass, with a cache of the values derived from it."""

    def __init__(self, table: pd.DataFrame, index: int | None = None) -> None:
        self.table = table
        self.index = index
        self._cache: dict[Any, Any] = {}

    @cached_property
    def columns(self) -> dict[str, Column]:
        frame = Frame(self.table)
        return frame.read_columns(frame.names)

    def get_or_compute(self, loader: Callable[[Partition], Any]) -> Any:
        """Return ``loader(self)``, computed at most once for each loader."""
        if loader not in self._cache:
            self._cache[loader] = loader(self)
        return self._cache[loader]

    def compute_checksums(self, names: Sequence[str], ordered: bool) -> list[int]:
        """Compute a checksum of the columns ``names`` that ignores row order and, if ``ordered``, one that does not."""
        columns, size = [self.columns[name] for name in names], len(self.table)
        checksums = [size, 0]
        level_hashes = [  # the trailing 1 is the hash of a missing value
            column.levels and np.array([*(zlib.crc32(repr(level).encode()) for level in column.levels), 1], np.uint64)
            for column in columns
        ]
        for start in range(0, size, CHECKSUM_BLOCK_ROWS):
            hashes = np.zeros(min(CHECKSUM_BLOCK_ROWS, size - start), np.uint64)
            for column, hash_by_code in zip(columns, level_hashes, strict=True):
                hashes *= np.uint64(ROW_HASH_MULTIPLIER)
                values = column.values[start : start + CHECKSUM_BLOCK_ROWS]
                if isinstance(hash_by_code, np.ndarray):
                    hashes += hash_by_code.take(values.astype(np.intp))
                else:
                    hashes += values.view(f"u{values.itemsize}")
            hashes ^= hashes >> np.uint64(32)  # the sum of squares then depends on which values share a row
            checksums[0] += int(np.dot(hashes, hashes)) + int(hashes.sum())
            if ordered:
                row_numbers = np.arange(start + 1, start + 1 + len(hashes), dtype=np.uint64)
                checksums[1] += int(np.dot(hashes, row_numbers))
        return checksums if ordered else checksums[:1]


class Partitions:
    """The columns ``names`` of a Dask frame.

    With ``parent``, the instance shares its local objects and verifies its order-independent checksum.

    Attributes
    ----------
    local_objects
        Objects, by name, that stay in this process. References to them are None in a serialised task.
    is_ordered
        Whether the row order within partitions matters, and so must not change between passes.
    pass_count
        The number of passes made so far.
    """

    def __init__(self, frame: Any, names: Sequence[str], parent: Partitions | None = None) -> None:
        self.frame = frame
        self.names = list(dict.fromkeys(names))
        self.is_ordered = False
        self.pass_count = 0
        self.local_objects: dict[str, Any] = {} if parent is None else parent.local_objects
        self._checksum_names: list[str] = self.names if parent is None else parent._checksum_names
        self._checksums: list[int | None] = [None if parent is None else parent._checksums[0], None]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_delayed_partitions"}

    @property
    def table(self) -> Any:
        """The Dask frame restricted to ``names``."""
        names = set(self.names)  # keeping the frame's column order avoids a copy of each partition
        return self.frame[[key for key in self.frame.columns if str(key) in names]]

    @cached_property
    def _delayed_partitions(self) -> list[Any]:
        import dask

        with dask.config.set({"optimization.tune.active": False}):  # it would fuse and copy narrow partitions
            return self.table.to_delayed()

    @property
    def count(self) -> int:
        """The number of partitions."""
        return len(self._delayed_partitions)

    def map_reduce(self, function: Callable[[Partition], Any], merge: MergeFunction | None = None) -> Any:
        """Apply ``function`` to each partition and merge the results in a tree. None results are skipped."""
        requests = getattr(_shared_pass_state, "requests", None)
        if requests is None:
            return self._run_pass([(function, merge or add_nested)])[0]
        requests.put(((function, merge or add_nested), future := Future[Any]()))
        return future.result()

    def run_with_shared_passes(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run ``jobs`` on threads and return their results. A pass starts once every active job has requested one."""
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        caller_settings = runtime.get_settings()

        def run_job(job: Callable[[], Any]) -> Any:
            _shared_pass_state.requests = requests
            try:
                with runtime.use_settings(caller_settings):
                    return job()
            finally:
                requests.put(None)  # signals that this job has finished

        active_count = len(jobs)
        pending: list[Any] = []
        failure = None
        with ThreadPoolExecutor(len(jobs)) as pool:
            job_futures = [pool.submit(run_job, job) for job in jobs]
            while active_count:
                try:
                    while len(pending) < active_count:
                        request = requests.get()
                        if request is None:
                            active_count -= 1
                        else:
                            pending.append(request)
                    if failure is not None:
                        for _, future in pending:
                            future.set_exception(failure)
                    elif pending:
                        pass_results = self._run_pass([request for request, _ in pending])
                        for (_, future), pass_result in zip(pending, pass_results, strict=True):
                            future.set_result(pass_result)
                    pending = []
                except BaseException as error:  # forward KeyboardInterrupt too, or the jobs would block forever
                    failure = error
        if failure is not None:
            raise failure
        return [job_future.result() for job_future in job_futures]

    def _run_pass(self, requests: list[PassRequest]) -> list[Any]:
        """Run one pass for all ``requests`` and return the merged result of each.

        Raises `LinferError` if the data's checksums differ from those of an earlier pass.
        """
        from dask import delayed

        functions = [function for function, _ in requests]
        map_task = self._make_task(
            partial(_run_on_partition, functions, (self._checksum_names, self.is_ordered), self.count > 1)
        )
        merge_task = self._make_task(partial(_merge_results, [merge for _, merge in requests]))
        map_task, merge_task = (
            delayed(task, name=f"linfer-code-{task.token}", traverse=False) for task in (map_task, merge_task)
        )
        tree_level = leaves = [
            delayed(_call_function)(map_task, partition, i, dask_key_name=f"linfer-pass-{uuid.uuid4().hex}")
            for i, partition in enumerate(self._delayed_partitions)
        ]
        while len(tree_level) > 1:
            tree_level = [
                delayed(_call_function)(merge_task, *tree_level[i : i + MERGE_FAN_IN])
                for i in range(0, len(tree_level), MERGE_FAN_IN)
            ]
        self.pass_count += 1
        with progress_context(True) as bar:
            bar.next_pass(len(leaves))
            checksums, *results = _compute_with_progress(tree_level[0], leaves, bar)
        for i, checksum in enumerate(total % 2**64 for total in checksums):
            if self._checksums[i] not in (None, checksum):
                raise LinferError(
                    f"The Dask frame returned {'a different row order' if i else 'different rows'} than in an "
                    "earlier pass. This happens after sample() without random_state=, or when its files change. "
                    "Seed it, persist() it, or write it to Parquet, and rebuild the model."
                )
            self._checksums[i] = checksum
        return results

    def map_lazily(self, function: Callable[[Partition], Any], meta: Any) -> Any:
        """Return the Dask collection of a Series or frame for each partition. ``meta`` is an empty result.

        The result stays aligned with the frame under any later column selection. Dask fuses Parquet partitions
        according to the columns read, so two branches that read different columns would be partitioned differently.
        A step whose output has every column makes the optimiser share one read between all branches.
        """
        task = self._make_task(partial(_map_partition_table, function, meta, list(self.table.columns)))
        return _pin_columns(self.frame).map_partitions(task, meta=meta, enforce_metadata=False)

    def _make_task(self, function: Callable[..., Any]) -> _SerializedTask:
        """Wrap ``function`` for a worker, excluding the objects in ``local_objects`` from serialisation."""
        return _SerializedTask(function, {id(value) for value in self.local_objects.values()})


def _pin_columns(frame: Any) -> Any:
    """Return ``frame`` behind an identity step, through which the optimiser pushes no column selection."""
    return frame.map_partitions(_return_partition, meta=frame._meta, enforce_metadata=False)


def _return_partition(table: pd.DataFrame) -> pd.DataFrame:
    return table


def _call_function(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _run_on_partition(
    functions: list[Callable[[Partition], Any]],
    checksum_arguments: tuple[list[str], bool],
    use_single_thread: bool,
    table: pd.DataFrame,
    index: int,
) -> list[Any]:
    """Return the partition's checksums, then the result of each function (None if ``table`` is empty)."""
    with (
        runtime.use_one_thread() if use_single_thread or _is_dask_worker() else nullcontext(),
        np.errstate(all="ignore"),
    ):
        partition = Partition(table, index)
        return [
            partition.compute_checksums(*checksum_arguments),
            *(function(partition) if len(table) else None for function in functions),
        ]


def _merge_results(merge_functions: list[MergeFunction], *results: list[Any]) -> list[Any]:
    """Merge outputs of `_run_on_partition`: sum the checksums, and apply each request's merge function."""
    values_by_request = ([value for value in values if value is not None] for values in zip(*results, strict=True))
    with np.errstate(all="ignore"):
        return [
            reduce(merge, values) if values else None
            for merge, values in zip([add_nested, *merge_functions], values_by_request, strict=True)
        ]


def _map_partition_table(
    function: Callable[[Partition], Any], meta: Any, columns: list[Any], table: pd.DataFrame
) -> Any:
    """Apply ``function`` to the ``columns`` of one partition. Return ``meta`` if it is empty or the result is None."""
    with runtime.use_one_thread():
        result = function(Partition(table[columns])) if len(table) else None
    return meta if result is None else result


def _is_dask_worker() -> bool:
    return threading.current_thread().name.startswith("Dask")


def _compute_with_progress(root: Any, leaves: list[Any], bar: ProgressBar) -> Any:
    """Compute ``root`` on the active scheduler. A visible ``bar`` advances as each of the ``leaves`` completes."""
    from dask.base import get_scheduler
    from dask.callbacks import Callback

    if not bar.visible:
        return root.compute()
    client = getattr(get_scheduler(), "__self__", None)
    if not hasattr(client, "cancel"):
        keys = {leaf.key for leaf in leaves}
        return root.compute(
            callbacks=[*Callback.active, (None, None, None, lambda key, *_: bar.advance(key in keys), None)]
        )
    from dask.distributed import as_completed

    assert client is not None
    futures = client.compute([root, *leaves])
    try:
        for future in as_completed(futures):
            if future is futures[0]:
                break
            bar.advance(1)
        return futures[0].result()
    except KeyboardInterrupt:
        client.cancel(futures)
        raise


class _SerializedTask:
    """A function for a Dask worker, which runs under the caller's settings.

    Pickling replaces any `Partitions`, and each object whose id is in ``local_ids``, with None.
    """

    def __init__(self, function: Callable[..., Any], local_ids: set[int]) -> None:
        self.function = function
        self.local_ids = local_ids
        self.token = uuid.uuid4().hex
        self.settings = runtime.get_settings()

    def __call__(self, *args: Any) -> Any:
        with runtime.use_settings(self.settings):
            return self.function(*args)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialize_task, (self._pickled_function, self.token, self.settings)

    @cached_property
    def _pickled_function(self) -> bytes:
        import cloudpickle

        local_ids = self.local_ids

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                return 0 if id(value) in local_ids or isinstance(value, Partitions) else None

            def reducer_override(self, value: Any) -> Any:
                if getattr(type(value), "serialize_by_value", False):
                    return object.__new__, (type(value),), vars(value)
                return super().reducer_override(value)

        Pickler(file := io.BytesIO()).dump(self.function)
        return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Loads the objects that `_SerializedTask` excluded as None."""

    def persistent_load(self, key: Any) -> None:
        return None


def _deserialize_task(content: bytes, token: str, settings: runtime.Settings) -> _SerializedTask:
    task = _SerializedTask(_Unpickler(io.BytesIO(content)).load(), set())
    task.token, task.settings = token, settings
    return task


def attach_option_columns(frame: Any, options: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    """Return a Dask frame that has a column for each of ``options``, and the column name of each option."""
    names, schema = {}, Frame(frame)
    for role, value in options.items():
        if isinstance(value, str):
            if value not in schema:
                raise schema.make_missing_column_error(value)
            names[role] = value
        elif (is_partitioned(value) and value.ndim == 1) or (np.isscalar(value) and role in ("offset", "exposure")):
            names[role] = f"~{role}"
            frame = frame.assign(**{names[role]: value}) if np.isscalar(value) else _attach_series(frame, value, role)
        else:
            raise LinferError(
                f"With a Dask frame, {role} must be a column's name or a Dask Series, not {type(value).__name__}."
            )
    return frame, names


def _attach_series(frame: Any, series: Any, role: str) -> Any:
    """Add a Dask Series to a frame as the column ``~role``, unless its rows cannot be matched unambiguously."""
    from dask.dataframe.dask_expr._expr import are_co_aligned

    if are_co_aligned(frame.expr, series.expr) or (frame.known_divisions and series.known_divisions):
        return frame.assign(**{f"~{role}": series})
    if frame.npartitions != series.npartitions:
        raise _make_alignment_error(role)
    meta = frame._meta.assign(**{f"~{role}": series._meta})
    return frame.map_partitions(_attach_to_partition, series, role, meta=meta, align_dataframes=False)


def _attach_to_partition(table: pd.DataFrame, series: pd.Series, role: str) -> pd.DataFrame:
    if not table.index.equals(series.index):
        raise _make_alignment_error(role)
    return table.assign(**{f"~{role}": series.array})


def _make_alignment_error(role: str) -> LinferError:
    return LinferError(
        f"{role} is a Dask Series whose partitions have index labels that differ from the frame's, and the frame's "
        "divisions are unknown, so its rows cannot be matched. Compute it from the frame, or store it as a column."
    )
