"""`Dataset`, the only interface through which solvers read data.

A pass maps a function over chunks of rows, on several threads, and sums or concatenates the results.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import runtime
from ..linalg.blocks import Columns
from ..linalg.design import OFFSET as OFFSET
from ..linalg.design import Design
from ..linalg.gram import BlockGram
from ..linalg.matrix import Matrix
from ..progress import iterate_with_progress
from ..runtime import Array
from .order import assign_folds, compute_quantiles

if TYPE_CHECKING:
    from .model_frame import ModelFrame

# Keys of the columns that are not predictors. No term name can collide with them.
Y = "~y"
WEIGHTS = "~weights"  # the total weight of a row: precision times frequency
FREQUENCY = "~frequency"  # the factor of the weight that counts repeated rows
TRIALS = "~trials"  # the factor of the weight that counts a cbind response's trials

EXCLUSION_REASONS = ("", "singleton", "perfect_fit", "separated")  # why a fit drops a complete row
MAX_SINGLE_CHUNK_VALUES = 2e6  # temporary values up to which a materialised design is not split into chunks
TASKS_PER_THREAD = 4  # several tasks per thread balance the load
LARGE_SUBSAMPLE_SIZE = 20_000  # from this size, a subsample is read in longer blocks of consecutive rows
SHORT_BLOCK_ROWS, LONG_BLOCK_ROWS = 8, 32
INVERSE_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 form a low-discrepancy sequence


class _RowSelection(Mapping[str, Any]):
    """The rows of ``columns`` that ``selector`` selects. Each column is gathered on first access and cached."""

    def __init__(self, columns: Columns, selector: Array | slice) -> None:
        self._columns, self._selector, self._cache = columns, selector, dict[str, Any]()

    def __getitem__(self, key: str) -> Any:
        if key not in self._cache:
            self._cache[key] = take_rows(self._columns[key], self._selector)
        return self._cache[key]

    def __contains__(self, key: object) -> bool:
        return key in self._columns

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._columns else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def take_rows(values: Any, selector: Array | slice) -> Any:
    """Return ``values[..., selector]`` of an array or a sparse matrix, for an index array or a slice."""
    if values.ndim == 1:
        return values[selector]
    if isinstance(selector, slice) or not isinstance(values, np.ndarray) or values.strides[1] > values.itemsize:
        return values[:, selector]
    out = np.empty((len(values), len(selector)), values.dtype)  # fancy indexing would stride across columns
    for column, gathered in zip(values, out, strict=True):
        column.take(selector, out=gathered, mode="clip")
    return out


class Chunk:
    """A block of consecutive dataset rows. Absent weights, frequencies, trials and offsets are None."""

    def __init__(self, design: Design, columns: Columns, size: int) -> None:
        self.design, self.columns, self.size = design, columns, size
        self.y: Array = columns.get(Y)  # type: ignore[assignment]
        self.weights: Array | None = columns.get(WEIGHTS)
        self.frequency: Array | None = columns.get(FREQUENCY)
        self.trials: Array | None = columns.get(TRIALS)
        self.offset: Array | None = columns.get(OFFSET)
        self._matrix: Matrix | None = None

    @property
    def X(self) -> Matrix:
        """The chunk's rows of the design matrix, built on first access."""
        if self._matrix is None:
            self._matrix = self.design.build_matrix(self.columns, self.size)
        return self._matrix

    @property
    def precision(self) -> Array | float:
        """The precision weight of one observation in each row: ``weights / frequency``."""
        if self.weights is None:
            return 1.0
        return self.weights if self.frequency is None else self.weights / self.frequency

    def compute_eta(self, coef: Array) -> Array:
        """Compute the linear predictor ``X @ coef + offset``."""
        eta = self.X.compute_predictor(coef)
        self.design.add_offsets(eta, self.columns)
        return eta

    def apply_weights(self, values: Array) -> Array:
        """Multiply ``values`` (..., size) by the row weights."""
        return values if self.weights is None else values * self.weights

    def compute_working_weights(self, weight: Array | None) -> Array | None:
        """Multiply a loss's ``weight`` (size,) by the row weights. None represents all ones."""
        return self.weights if weight is None else self.apply_weights(weight)

    def weighted_sum(self, values: Array) -> Any:
        """Return the weighted sum of ``values`` (..., size) over the rows."""
        return values.sum(axis=-1) if self.weights is None else np.dot(values, self.weights)

    def frequency_weighted_sum(self, values: Array) -> Any:
        """Return the sum of ``values`` (..., size) over the observations, weighting each row by its frequency."""
        return values.sum(axis=-1) if self.frequency is None else np.dot(values, self.frequency)


@dataclass(eq=False)
class Dataset:
    """Evaluated variables in memory, with the design that turns them into a matrix.

    Attributes
    ----------
    columns
        Arrays or sparse matrices by key, with the rows on the last axis.
    size
        The number of rows.
    index
        If set, the dataset consists of these row indices of ``columns``, which are gathered chunk by chunk.
    """

    design: Design
    columns: Columns
    size: int
    index: Array | None = None

    is_in_memory = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_single_chunk"}

    def map_reduce(self, function: Callable[[Chunk], Any], width: int = 0, merge: Any = None) -> Any:
        """Apply ``function`` to each chunk and merge the results.

        Parameters
        ----------
        function
            Maps a chunk to numbers, arrays, or sequences or dicts of them.
        width
            The number of temporary values per row that ``function`` allocates, if large. It sets the chunk size.
        merge
            Combines two results. The default, `add_nested`, sums them.
        """
        if self._is_one_chunk(width):
            with np.errstate(all="ignore"):
                return function(self._single_chunk)
        merge = merge or add_nested
        return reduce(merge, self._map_chunk_batches(lambda chunks: reduce(merge, map(function, chunks)), width))

    def map_concatenate(self, function: Callable[[Chunk], Array], width: int = 0) -> Array:
        """Apply ``function`` to each chunk and concatenate the results on the last axis, which indexes the rows."""
        if self._is_one_chunk(width):
            return self.map_reduce(function, width)
        batches = self._map_chunk_batches(lambda chunks: [function(chunk) for chunk in chunks], width)
        results = [result for batch in batches for result in batch]
        return results[0] if len(results) == 1 else np.concatenate(results, axis=-1)

    def accumulate(self, create: Callable[[], Any], update: Callable[[Any, Chunk], None]) -> Any:
        """Return the sum of accumulators from ``create``, which ``update`` changes in place for each chunk.

        There is one accumulator for each thread, so this suits sums that are larger than a chunk.
        """

        def accumulate_chunks(chunks: Iterable[Chunk]) -> Any:
            total = create()
            for chunk in chunks:
                update(total, chunk)
            return total

        def accumulate_partition(rows: Dataset) -> Any:
            if rows._is_one_chunk(0):
                return accumulate_chunks([rows._single_chunk])
            return reduce(add_nested, rows._map_chunk_batches(accumulate_chunks, 0, tasks_per_thread=1))

        return self.map_partitions(accumulate_partition)

    def collect(self, function: Callable[[Dataset], Sequence[Array]]) -> list[Array]:
        """Return the arrays (..., rows) that ``function`` gives for each partition, joined in memory in row order."""
        parts = self.map_partitions(lambda rows: [function(rows.materialize())], operator.add)
        return (
            list(parts[0]) if len(parts) == 1 else [np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)]
        )

    def map_partitions(self, function: Callable[[Dataset], Any], merge: Any = None) -> Any:
        """Apply ``function`` to each in-memory partition and merge the results. This class is a single partition."""
        return function(self)

    def map_with_model_frame(self, function: Callable[[ModelFrame, Dataset], Any], model_frame: ModelFrame) -> Any:
        """Return the sum of ``function`` over the partitions. ``model_frame`` is that of in-memory rows."""
        return function(model_frame, self)

    def compute_model_frame_column(self, function: Callable[[ModelFrame], Array], model_frame: ModelFrame) -> Any:
        """Return ``function`` of each partition's model frame as a column for `with_columns`."""
        return function(model_frame)

    def get_representative_rows(self, model_frame: ModelFrame) -> tuple[ModelFrame, Dataset]:
        """Return in-memory rows that cover every level and extreme value."""
        return model_frame, self

    def get_representative_table(self) -> Any:
        """Return the user's columns at the representative rows. Only partitions keep them."""
        raise NotImplementedError

    def map_lazily(self, function: Callable[[ModelFrame, Dataset], Any], meta: Any) -> Any:
        """Return the Dask collection of ``function`` by partition, for which ``meta`` is an empty result."""
        raise NotImplementedError

    def read_fold_column(self, folds: Any) -> tuple[Dataset, Any, int]:
        """Return rows that can read the Dask column ``folds``, its codes as a column, and its number of levels."""
        raise NotImplementedError

    def require_random_access(self, operation: str) -> None:
        """Raise `LinferError` unless the rows are in memory, as ``operation`` requires."""

    def validate_rows(self, function: Callable[[Chunk], Any]) -> None:
        """Apply the validator ``function``, which may raise, to every row. Partitions defer it to their next pass."""
        self.map_reduce(lambda chunk: function(chunk) or 0)

    def run_with_shared_passes(self, jobs: Sequence[Callable[[], Any]], label: str) -> list[Any]:
        """Return the results of ``jobs``, which make passes over this dataset. ``label`` titles the progress bar."""
        return [job() for job in iterate_with_progress(jobs, label)]

    def assign_stratified_folds(self, strata: Callable[[Chunk], Array], n_strata: int, n_folds: int, seed: int) -> Any:
        """Return a column of random fold indices in ``[0, n_folds)``, with each stratum spread evenly over the folds.

        ``strata`` maps a chunk to stratum indices in ``[0, n_strata)``.
        """
        stratum_indices = self.map_concatenate(strata)
        counts = np.bincount(stratum_indices, minlength=n_strata)
        return assign_folds(stratum_indices, np.cumsum(counts) - counts, n_folds, seed, self.size)

    def compute_column(self, function: Callable[[Chunk], Array]) -> Any:
        """Return the values of ``function`` as a column for `with_columns`. Partitions recompute it in each pass."""
        return self.map_concatenate(function)

    def make_constant_column(self, value: float) -> Any:
        """Return a column for `with_columns` that equals ``value`` in every row."""
        return np.broadcast_to(value, self.size)

    def compute_range(self, function: Callable[[Chunk], Array]) -> tuple[float, float]:
        """Compute the minimum and maximum of ``function`` over the rows."""
        negated_min, maximum = self.map_reduce(
            lambda chunk: np.array([-(values := function(chunk)).min(), values.max()]), merge=np.maximum
        )
        return -negated_min, maximum

    def compute_quantiles(self, function: Callable[[Chunk], Array], probabilities: Any) -> Array:
        """Compute quantiles of ``function`` over the observations, weighting each row by its frequency."""
        frequency = self.map_concatenate(lambda chunk: chunk.columns[FREQUENCY]) if FREQUENCY in self.columns else None
        return compute_quantiles(self.map_concatenate(function), frequency, probabilities)

    def compute_gram(self, weights: Callable[[Chunk], Array | None] = lambda chunk: chunk.weights) -> BlockGram:
        """Compute ``X'WX``, where ``weights`` gives each chunk's diagonal of ``W``."""
        return self.design.compute_gram(self.map_reduce(lambda chunk: chunk.X.compute_gram_blocks(weights(chunk))))

    @cached_property
    def nobs(self) -> float:
        """The number of observations: the sum of the frequencies, or else the number of rows."""
        if FREQUENCY not in self.columns:
            return self.size
        return float(self.map_reduce(lambda chunk: chunk.frequency_weighted_sum(np.ones(chunk.size))))

    @cached_property
    def weight_sum(self) -> float:
        """The sum of the weights."""
        if WEIGHTS not in self.columns:
            return self.size
        return float(self.map_reduce(lambda chunk: chunk.weighted_sum(np.ones(chunk.size))))

    def with_design(self, design: Design) -> Dataset:
        """Return a dataset with the same rows and ``design``."""
        return self if design is self.design else replace(self, design=design)

    def with_columns(self, columns: Columns) -> Dataset:
        """Return a dataset with ``columns`` added or replaced."""
        if self.index is not None:
            columns = {key: self._scatter_rows(values) for key, values in columns.items()}
        return replace(self, columns={**self.columns, **columns})

    def select_response(self, response_index: int) -> Dataset:
        """Return a dataset whose only response is the one at ``response_index``."""
        return self.with_columns({Y: self.compute_column(lambda chunk: chunk.y[response_index])})

    def transform_partitions(self, function: Callable[[Dataset], Dataset], design: Design) -> Dataset:
        """Return the dataset that results from applying ``function`` to each partition. Its design is ``design``."""
        return function(self)

    def require_in_memory(self, operation: str) -> Dataset:
        """Return an in-memory dataset, which supports `map_concatenate` and `take`, for the named ``operation``."""
        return self

    def check_collection_size(self, row_count: float, operation: str) -> None:
        """Raise `LinferError` if ``row_count`` rows are too many for ``operation`` to collect from partitions."""

    def take(self, index: Array) -> Dataset:
        """Return a view of the rows at ``index``, whose entries must be distinct. No column is copied."""
        return replace(self, size=len(index), index=index if self.index is None else self.index[index])

    def filter(self, predicate: Callable[[Chunk], Array]) -> Dataset:
        """Return the rows for which ``predicate`` is true."""
        return self.take(np.flatnonzero(self.map_concatenate(predicate)))

    def materialize(self) -> Dataset:
        """Return a dataset without ``index``, in which each column is copied once, on first access."""
        return self if self.index is None else Dataset(self.design, self._select_rows(slice(None)), self.size)

    def rmatvec(self, v: Array) -> Array:
        """Compute ``X'v``."""
        if self._is_one_chunk(0):
            return self._single_chunk.X.rmatvec(v)
        return self.with_columns({"~v": v}).map_reduce(lambda chunk: chunk.X.rmatvec(chunk.columns["~v"]))

    def draw_subsample(self, size: int) -> Dataset:
        """Return a deterministic copy of about ``size`` rows, in short blocks spread over the dataset."""
        if size >= self.size:
            return self
        block_length = SHORT_BLOCK_ROWS if size < LARGE_SUBSAMPLE_SIZE else LONG_BLOCK_ROWS
        block_count = max(size // block_length, 1)
        spacing = self.size // block_count
        jitter = np.arange(block_count) * INVERSE_GOLDEN_RATIO % 1  # avoids aliasing with periodic data
        starts = np.arange(block_count) * spacing + (jitter * max(spacing - block_length + 1, 1)).astype(int)
        index = (starts[:, None] + np.arange(min(block_length, spacing))).ravel()
        return Dataset(self.design, self._select_rows(index), len(index))

    def _scatter_rows(self, values: Array) -> Array:
        """Expand ``values`` (..., size) to the row positions in ``index``, with zeros elsewhere."""
        assert self.index is not None
        out = np.zeros((*values.shape[:-1], self.index.max(initial=0) + 1), values.dtype)
        out[..., self.index] = values
        return out

    def _select_rows(self, selector: Array | slice) -> Columns:
        """Return the columns restricted lazily to ``selector``, which is relative to this dataset's rows."""
        return _RowSelection(self.columns, selector if self.index is None else self.index[selector])

    @cached_property
    def _single_chunk(self) -> Chunk:
        """All rows as one chunk, whose design matrix is then cached between passes."""
        columns = self.columns if self.index is None else self._select_rows(slice(None))
        return Chunk(self.design, columns, self.size)

    def _is_one_chunk(self, width: int) -> bool:
        """Return whether a pass with ``width`` temporary values per row runs as a single chunk."""
        if chunk_rows := runtime.get_settings().chunk_rows:
            return self.size <= chunk_rows
        return (
            self.design.materialize and self.size * width <= MAX_SINGLE_CHUNK_VALUES
        ) or self.size <= self.design.get_chunk_rows(width)

    def _map_chunk_batches(
        self, function: Callable[[Iterator[Chunk]], Any], width: int, tasks_per_thread: int = TASKS_PER_THREAD
    ) -> Any:
        """Split the chunks into consecutive batches, apply ``function`` to each in parallel, and keep their order."""
        chunk_rows = runtime.get_settings().chunk_rows or self.design.get_chunk_rows(width)
        task_count = min(tasks_per_thread * runtime.get_thread_count(), -(-self.size // chunk_rows))
        chunk_count = -(-self.size // (chunk_rows * task_count)) * task_count  # equal chunks per task
        boundaries = (np.arange(chunk_count + 1) * self.size // chunk_count).tolist()

        def iterate_chunks(first_chunk: int) -> Iterator[Chunk]:
            for i in range(first_chunk, first_chunk + chunk_count // task_count):
                if size := boundaries[i + 1] - boundaries[i]:
                    yield Chunk(self.design, self._select_rows(slice(boundaries[i], boundaries[i + 1])), size)

        return runtime.parallel_map(
            function, [iterate_chunks(first_chunk) for first_chunk in range(0, chunk_count, chunk_count // task_count)]
        )


def add_nested(left: Any, right: Any) -> Any:
    """Add numbers or arrays, sequences of them elementwise, or dicts by key."""
    if isinstance(left, tuple | list):
        return [add_nested(a, b) for a, b in zip(left, right, strict=True)]
    if isinstance(left, dict):
        return left | {key: add_nested(left[key], value) if key in left else value for key, value in right.items()}
    return left + right
