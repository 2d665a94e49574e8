"""Runtime settings, the thread pool, and memory limits."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from .errors import LinferError, check_number
from .system_limits import count_usable_cores, read_openmp_limit, read_total_memory

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
T = TypeVar("T")
R = TypeVar("R")

# Overflow and 0/0 are expected: a trial step can leave the domain, and some results are NaN by design.
ignore_float_errors = np.errstate(all="ignore")  # a decorator


MAX_DEFAULT_THREADS = 16  # passes are bound by memory bandwidth beyond this
NEGLIGIBLE_BYTES = 2**24  # smaller allocations are allowed without querying the system
# After freeing a block this large, glibc reuses smaller ones instead of mapping new pages for each chunk.
MALLOC_WARMUP_BYTES = 30 << 20


@dataclass(frozen=True)
class Settings:
    """The values set by `settings`; None selects the default."""

    threads: int | None = None
    chunk_rows: int | None = None
    memory: float | None = None


_settings = ContextVar("linfer_settings", default=Settings())  # noqa: B039  (the default is frozen)
_thread_state = threading.local()


def get_settings() -> Settings:
    """Return the settings of the calling thread or asyncio task."""
    return _settings.get()


@contextmanager
def use_settings(values: Settings) -> Iterator[None]:
    """Apply ``values`` inside a ``with`` block. Worker threads use this to inherit their caller's settings."""
    token = _settings.set(values)
    try:
        yield
    finally:
        _settings.reset(token)


@contextmanager
def settings(
    *, threads: int | None = None, chunk_rows: int | None = None, memory: float | None = None
) -> Iterator[None]:
    """Set linfer's thread, chunk and memory limits for the calling thread, inside a ``with`` block.

    Parameters
    ----------
    threads : int, optional
        Threads that share a pass over the rows. The default is the number of usable cores, at most 16,
        within any CPU quota, ``OMP_NUM_THREADS`` and the BLAS limit of ``threadpoolctl``.
    chunk_rows : int, optional
        Rows that a thread processes at a time. The default is sized for the CPU cache.
    memory : float, optional
        Maximum bytes for a model's matrices. The default is half the memory of the machine or container.
    """
    overrides: dict[str, Any] = {"threads": threads, "chunk_rows": chunk_rows, "memory": memory}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    for name, value in overrides.items():
        check_number(name, value, 0, integer=name != "memory")
    with use_settings(replace(get_settings(), **overrides)):
        yield


def get_thread_count() -> int:
    """Return the number of threads that share a pass."""
    if requested := get_settings().threads:
        return int(requested)
    if not threading.main_thread().is_alive():  # the interpreter starts no pool once it is shutting down
        return 1
    return min(count_usable_cores(), MAX_DEFAULT_THREADS, read_openmp_limit(), serial_blas.get_caller_limit())


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
    """Map ``function`` over ``items`` on the thread pool, in order, with floating-point warnings suppressed."""
    caller_settings = get_settings()

    def run_task(item: T) -> R:
        with np.errstate(all="ignore"), use_settings(caller_settings):
            return function(item)

    is_pool_thread = threading.current_thread().name.startswith("linfer")
    is_nested = is_pool_thread or getattr(_thread_state, "is_single_threaded", False)
    if len(items) <= 1 or is_nested or (threads := get_thread_count()) == 1:
        return [run_task(item) for item in items]
    with serial_blas:
        futures: list[Future[R]] = []
        with suppress(RuntimeError):  # the pool rejects tasks once the main thread has returned
            futures.extend(_get_thread_pool(threads).submit(run_task, item) for item in items)
        try:
            return [future.result() for future in futures] + [run_task(item) for item in items[len(futures) :]]
        finally:
            for future in futures:
                future.cancel()


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Disable the thread pool for this thread, and BLAS threading, for a caller that is already parallel."""
    previous, _thread_state.is_single_threaded = getattr(_thread_state, "is_single_threaded", False), True
    try:
        with serial_blas:
            yield
    finally:
        _thread_state.is_single_threaded = previous


@cache
def _get_thread_pool(threads: int) -> ThreadPoolExecutor:
    np.empty(MALLOC_WARMUP_BYTES, np.uint8)
    return ThreadPoolExecutor(threads, thread_name_prefix="linfer")


class _SerialBlas:
    """Limits BLAS to one thread while any caller is in the context. Its idle threads would busy-wait on the cores."""

    def __init__(self) -> None:
        self._controller: Any = None
        self._limit: Any = None
        self._caller_limit = MAX_DEFAULT_THREADS
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0

    def _read_limit(self) -> int:
        self._controller = self._controller or ThreadpoolController().select(user_api="blas")
        return min((library.num_threads for library in self._controller.lib_controllers), default=MAX_DEFAULT_THREADS)

    def get_caller_limit(self) -> int:
        """Return the BLAS thread limit that applies outside linfer, as set by ``threadpool_limits``."""
        with self._lock:
            return self._caller_limit if self._active_count else self._read_limit()

    def __enter__(self) -> None:
        with self._lock:
            if self._active_count == 0:
                self._caller_limit = self._read_limit()
                self._limit = self._controller.limit(limits=1)
            self._active_count += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._active_count -= 1
            if self._active_count == 0:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()

if hasattr(os, "register_at_fork"):  # a child inherits the pool and the lock, but not their threads
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
    os.register_at_fork(after_in_child=serial_blas.reset)


def get_memory_limit() -> float:
    """Return the maximum number of bytes for a model's matrices."""
    return get_settings().memory or read_total_memory() / 2


def check_memory(float_count: float, operation: str, remedy: str) -> None:
    """Raise `LinferError` if ``float_count`` float64 values exceed the memory limit.

    The message starts with ``operation`` and ends with ``remedy``.
    """
    if 8 * float_count > (get_settings().memory or NEGLIGIBLE_BYTES) and 8 * float_count > get_memory_limit():
        raise LinferError(
            f"{operation} would need {8e-9 * float_count:,.1f} GB of memory, and the limit is "
            f"{1e-9 * get_memory_limit():,.1f} GB. {remedy}"
        )
