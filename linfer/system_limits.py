"""CPU and memory limits that the operating system or the environment sets for this process."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_MEMORY_FILES = (("", "memory.max"), ("memory", "memory.limit_in_bytes"))  # (subdirectory, file): v2, then v1


@cache
def count_usable_cores() -> int:
    """Return the number of cores within the process's affinity mask and CPU quota."""
    from joblib import cpu_count

    return int(cpu_count())


def read_openmp_limit() -> int:
    """Return the outermost level of ``OMP_NUM_THREADS``, or ``sys.maxsize`` if it is not a positive integer."""
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(value) if value.isdecimal() and int(value) > 0 else sys.maxsize


@cache
def read_total_memory() -> int:
    """Return the physical memory in bytes, or the smallest limit of an enclosing control group."""
    import psutil

    limits = [psutil.virtual_memory().total]
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[-1].lstrip("/")) for line in CGROUP_MEMBERSHIP.read_text().splitlines()]
    for ancestor in {path for group in groups for path in (group, *group.parents)}:
        for subdirectory, file_name in CGROUP_MEMORY_FILES:
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((CGROUP_ROOT / subdirectory / ancestor / file_name).read_text()))
    return min(limits)
