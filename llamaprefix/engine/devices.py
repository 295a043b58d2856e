"""The cores that this process may use, and the memory that is left on the host or a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

import psutil

from llamaprefix.engine.upstream import ggml_library

CPU, GPU = 0, 1  # ggml's types of device
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Within the process's affinity, and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # not in a container, or "max"
        quota, period = map(int, _CONTAINER_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def free_host_bytes() -> int:
    """Files that are mapped, as weights are, count as free."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # not in a container, or "max"
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free


def free_device_bytes(kind: int) -> int | None:
    """Of the first device of that type, if there is one."""
    find = ggml_library("ggml").ggml_backend_dev_by_type
    find.restype = ctypes.c_void_p
    if not (device := find(kind)):
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    measure = ggml_library("ggml-base").ggml_backend_dev_memory
    measure(ctypes.c_void_p(device), ctypes.byref(free), ctypes.byref(total))
    return free.value
