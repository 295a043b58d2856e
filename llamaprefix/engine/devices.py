"""The cores and the GPUs that this process may use, and the memory that is left on each."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import psutil

from llamaprefix.engine.upstream import ggml

METAL, CUDA = "MTL", "CUDA"  # ggml's names of back ends
_DISCRETE, _INTEGRATED = 1, 2  # its types of device
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_callbacks: list[object] = []  # that ggml may call


@dataclass(frozen=True)
class Gpu:
    backend: str
    free_bytes: int
    total_bytes: int
    shares_host_memory: bool = False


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


def gpu_backends() -> set[str]:
    """Unlike `gpus`, this makes no context on any of them."""
    return set(map(_backend, _gpu_devices()))


def gpus() -> list[Gpu]:
    """Those that llama.cpp spreads a model over, in its order."""
    measure = ggml("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    found = []
    for device in _gpu_devices():
        free, total, backend = c_size_t(), c_size_t(), _backend(device)
        measure(device, free, total)
        is_shared = backend == METAL or _type(device) == _INTEGRATED
        found.append(Gpu(backend, free.value, total.value, is_shared))
    return found


def before_abort(last_words: Callable[[str], None]) -> None:
    """CUDA and RPC abort the process when they lose their device, on whichever thread sees it."""
    callback = CFUNCTYPE(None, c_char_p)(lambda text: last_words(text.decode(errors="replace")))
    _callbacks.append(callback)
    ggml("ggml_set_abort_callback", c_void_p, c_void_p)(callback)


def _gpu_devices() -> list[int]:
    count = ggml("ggml_backend_dev_count", c_size_t, part="ggml")()
    devices = list(map(ggml("ggml_backend_dev_get", c_void_p, c_size_t, part="ggml"), range(count)))
    discrete = [each for each in devices if _type(each) == _DISCRETE]
    remote = [each for each in discrete if _backend(each) == "RPC"]
    local = [each for each in discrete if each not in remote]
    return remote + (local or [each for each in devices if _type(each) == _INTEGRATED])


def _type(device: int) -> int:
    return int(ggml("ggml_backend_dev_type", c_int, c_void_p)(device))


def _backend(device: int) -> str:
    registry = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
    return str(ggml("ggml_backend_reg_name", c_char_p, c_void_p)(registry).decode())
