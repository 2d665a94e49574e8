"""Progress bars, displayed only in a terminal or a notebook and only for long operations."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_thread_state = threading.local()

DISPLAY_DELAY_SECONDS = 2.0  # shorter operations display no bar


def _is_interactive() -> bool:
    """Return whether this is the main thread of a terminal or notebook session."""
    has_display = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return has_display and threading.current_thread() is threading.main_thread()


class ProgressBar:
    """Displays a fit's pass number, its deviance, and the completed fraction of the current pass."""

    def __init__(self, is_partitioned: bool) -> None:
        self.is_partitioned = is_partitioned  # if so, in-memory passes cover only a subsample
        self.visible, self.deviance, self._start_time = _is_interactive(), np.nan, time.monotonic()
        self._pass_count = self._completed_count = self._task_count = 0
        self._tqdm_bar: Any = None

    def next_pass(self, task_count: int) -> None:
        """Start a pass that consists of ``task_count`` tasks."""
        self._pass_count, self._completed_count, self._task_count = self._pass_count + 1, 0, task_count
        self.advance(0)

    def advance(self, task_count: int) -> None:
        """Record ``task_count`` more completed tasks, and update the display once the delay has elapsed."""
        self._completed_count += task_count
        if not self.visible or time.monotonic() - self._start_time < DISPLAY_DELAY_SECONDS:
            return
        if self._tqdm_bar is None:
            from tqdm import tqdm

            self._tqdm_bar = tqdm(
                total=1,
                leave=False,
                bar_format="{desc} |{bar}| {elapsed}",
                miniters=0,
                mininterval=DISPLAY_DELAY_SECONDS / 10,
                desc="Pass 1",
            )
        deviance = "" if np.isnan(self.deviance) else f", deviance {self.deviance:,.10g}"
        self._tqdm_bar.set_description_str(f"Pass {self._pass_count}{deviance}", refresh=False)
        self._tqdm_bar.update(self._completed_count / self._task_count - self._tqdm_bar.n)

    def close(self) -> None:
        if self._tqdm_bar is not None:
            self._tqdm_bar.close()


@contextmanager
def progress_context(is_partitioned: bool) -> Iterator[ProgressBar]:
    """Yield the enclosing block's progress bar, or else a new one that is closed on exit."""
    outer_bar = getattr(_thread_state, "bar", None)
    _thread_state.bar = bar = outer_bar or ProgressBar(is_partitioned)
    try:
        yield bar
    finally:
        _thread_state.bar = outer_bar
        if outer_bar is None:
            bar.close()


def report_deviance(deviance: float, in_memory: bool) -> None:
    """Report the latest deviance to the active bar, if any. Partitioned data counts its passes separately."""
    if (bar := getattr(_thread_state, "bar", None)) is not None and bar.visible and in_memory != bar.is_partitioned:
        bar.deviance = deviance
        if in_memory:
            bar.next_pass(1)
            bar.advance(1)


def iterate_with_progress(items: Iterable[T], label: str) -> Iterable[T]:
    """Wrap ``items`` in a bar that appears after `DISPLAY_DELAY_SECONDS`, in a terminal or notebook only."""
    if not _is_interactive():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, delay=DISPLAY_DELAY_SECONDS, leave=False)
