"""What `tune=True` and the server choose, from the device, its free memory and the model.

docs/server.md gives the reason for each setting. None of them changes which state on disk is found.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llama_cpp import llama_cpp as api

from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.engine import determinism, devices, settings
from llamaprefix.engine.upstream import ggml
from llamaprefix.model import footprint
from llamaprefix.model.sizing import Fit, Given, Machine, fit

_BATCH_ON_CPU, _BATCH_ON_GPU = 512, 2048


class Share(NamedTuple):
    """How much of a machine is one replica's."""

    neighbours: int = 1  # replicas on the host, with this one
    of_gpus: float = 1.0  # of each GPU that it sees


WHOLE_MACHINE = Share()


@dataclass(frozen=True, kw_only=True)
class Chosen:
    """The settings that a model runs with, whoever chose them."""

    gpu_layers: int  # with the output, as llama.cpp counts them
    n_layers: int
    cpu_experts: int  # layers on a GPU whose experts are not
    flash_attn: bool
    n_ctx: int
    n_threads: int
    n_threads_batch: int
    n_batch: int
    pool_tokens: int
    parallel: int
    mirrored: int  # sequences that can have plain attention at once
    last_n_tokens_size: int

    def __str__(self) -> str:
        """In the names of the server's options."""
        parts = [
            f"--n-ctx {self.n_ctx}",
            "--flash-attn" if self.flash_attn else "--no-flash-attn",
            f"--n-threads {self.n_threads} ({self.n_threads_batch} for prompts)",
            f"--n-batch {self.n_batch}",
            f"--pool-tokens {self.pool_tokens}",
            f"--parallel {self.parallel}",
        ]
        if self.mirrored:
            parts.append(f"and plain attention for up to {self.mirrored} long chats")
        where = placement_in_words(self.gpu_layers, self.n_layers, self.cpu_experts)
        return f"On {where} with {', '.join(parts)}."


class Tuned(NamedTuple):
    arguments: dict[str, Any]  # of stock's constructor
    config: CacheConfig
    fit: Fit


def tune(
    path: str, config: CacheConfig, given: Mapping[str, Any], share: Share = WHOLE_MACHINE
) -> Tuned:
    """Choose all that the caller has not given. No weights are read."""
    given = {name: value for name, value in given.items() if value is not None}
    settings.check_sizes(given)
    cores = max(1, devices.usable_cores() // share.neighbours)
    arguments = {
        "n_threads": max(min(cores, 4), cores // 2),
        "n_threads_batch": given.get("n_threads", cores),
        "n_gpu_layers": -1,
        "flash_attn": True,
        "swa_full": False,
    } | given
    if config.deterministic:
        given = arguments = arguments | determinism.arguments(given)
        config = replace(config, parallel=1)

    model = footprint.measure(path, arguments, config)
    host_bytes = devices.free_host_bytes() / share.neighbours - parse_size("ram", config.ram)
    gpus = _usable_gpus(arguments, share.of_gpus)
    wishes = Given(
        n_ctx=(given["n_ctx"] or model.trained) if "n_ctx" in given else None,
        pool=config.pool_tokens,
        parallel=config.parallel,
        gpu_layers=given.get("n_gpu_layers"),
        may_mirror=not config.deterministic,
    )
    found = fit(Machine(host_bytes, gpus), model, wishes)
    gpu_layers = found.placement.gpu_layers
    arguments.setdefault("n_batch", _BATCH_ON_GPU if gpu_layers else _BATCH_ON_CPU)
    arguments["n_ctx"] = found.n_ctx
    if gpus and gpu_layers < found.n_layers:
        arguments["n_gpu_layers"] = gpu_layers
    return Tuned(arguments, replace(config, pool_tokens=found.pool, parallel=found.parallel), found)


def placement_in_words(gpu_layers: int, n_layers: int, cpu_experts: int) -> str:
    if not gpu_layers:
        return "the CPU"
    exceptions = [f"{gpu_layers} of {n_layers} layers"] if gpu_layers < n_layers else []
    exceptions += [f"the experts of {cpu_experts} layers on the CPU"] if cpu_experts else []
    return f"a GPU ({', and '.join(exceptions)})" if exceptions else "a GPU"


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def experts_on_cpu(layers: Sequence[int]) -> ctypes.Array[_Override]:
    """For `tensor_buft_overrides`. It must outlive the load."""
    pattern = rf"blk\.({'|'.join(map(str, layers))})\.{footprint.EXPERTS}"
    on_cpu = ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    return (_Override * 2)(_Override(pattern.encode(), on_cpu))


def _usable_gpus(arguments: Mapping[str, Any], share: float) -> list[devices.Gpu]:
    """Each with as much free as this replica may take, and as the caller's split lets it fill."""
    gpus = devices.gpus()
    free = [min(gpu.free_bytes, gpu.total_bytes * share) for gpu in gpus]
    if arguments.get("split_mode") == api.LLAMA_SPLIT_MODE_NONE:
        parts = [float(n == arguments.get("main_gpu", 0)) for n in range(len(gpus))]
    else:
        parts = [*arguments.get("tensor_split", ()), *[0] * len(gpus)][: len(gpus)]
    parts = parts if any(parts) else free
    whole = min((room / part for room, part in zip(free, parts, strict=True) if part), default=0)
    return [
        replace(gpu, free_bytes=int(whole * part)) for gpu, part in zip(gpus, parts, strict=True)
    ]
