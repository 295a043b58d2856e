"""What `tune=True` and the server choose, from the device, its free memory and the model.

docs/server.md gives the reason for each setting. None of them changes which state on disk is found.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from llama_cpp import llama_cpp as api

from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.engine import devices, settings
from llamaprefix.engine.kinds import classify, hyperparameter

_CONTEXTS_ON_CPU, _CONTEXTS_ON_GPU = 4, 16  # the most that the pool holds
_BATCH_ON_CPU, _BATCH_ON_GPU = 512, 2048
_DENSE_PARALLEL = 32
_MIRRORED = 4  # sequences at most


@dataclass(frozen=True, kw_only=True)
class Chosen:
    """The settings that a model runs with, whoever chose them."""

    is_offloaded: bool
    flash_attn: bool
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
            "--flash-attn" if self.flash_attn else "--no-flash-attn",
            f"--n-threads {self.n_threads} ({self.n_threads_batch} for prompts)",
            f"--n-batch {self.n_batch}",
            f"--pool-tokens {self.pool_tokens}",
            f"--parallel {self.parallel}",
        ]
        if self.mirrored:
            parts.append(f"and plain attention for up to {self.mirrored} long chats")
        return f"On {'a GPU' if self.is_offloaded else 'the CPU'} with {', '.join(parts)}."


class Tuner:
    """Chooses in two steps: `arguments` before the weights are loaded, and `sized` after.

    Whatever the caller has given stands. `neighbours` replicas share the host.
    """

    def __init__(self, given: Mapping[str, Any], config: CacheConfig, neighbours: int) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        cores = max(1, devices.usable_cores() // neighbours)
        layers = given.get("n_gpu_layers", 0 if config.deterministic else -1)
        self._is_offloaded = is_offloaded(layers)
        self._neighbours = neighbours
        self.arguments = {
            "n_threads": max(min(cores, 4), cores // 2),
            "n_threads_batch": given.get("n_threads", cores),
            "n_gpu_layers": layers,
            "n_batch": _BATCH_ON_GPU if self._is_offloaded else _BATCH_ON_CPU,
            "flash_attn": True,
            "swa_full": config.deterministic,
        } | given
        self.mirrored = 0  # how many sequences a mirror has memory for, once the pool is `sized`

    def sized(self, config: CacheConfig, model: api.llama_model_p, n_ctx: int) -> CacheConfig:
        """`config` with a pool and a batch size. On CPU the pool leaves room for a mirror."""
        if config.deterministic:
            return config
        memory, has_flash = classify(model), self.arguments["flash_attn"]
        contexts = int(self._spare_bytes(config, model) / (n_ctx * _token_bytes(model)))
        if config.pool_tokens is None and has_flash and memory.has_cells:
            if self._is_offloaded:
                pooled = min(contexts, _CONTEXTS_ON_GPU)
            else:
                pooled = min(contexts - 1, _CONTEXTS_ON_CPU)
            tokens = min(pooled * n_ctx, settings.most_cells(model, n_ctx))
            config = replace(config, pool_tokens=max(tokens, n_ctx))
        if config.parallel is None and not memory.needs_checkpoints:
            config = replace(config, parallel=_DENSE_PARALLEL)
        if has_flash and memory.has_cells and not self._is_offloaded:
            pooled = -(-(config.pool_tokens or n_ctx) // n_ctx)
            self.mirrored = max(0, min(contexts - pooled, pooled, _MIRRORED))
        return config

    def _spare_bytes(self, config: CacheConfig, model: api.llama_model_p) -> float:
        """Half of what is left beside the weights and the RAM tier."""
        host = devices.free_host_bytes() / self._neighbours - parse_size("ram", config.ram)
        if not self._is_offloaded:
            host -= api.llama_model_size(model)
        device = devices.free_device_bytes(devices.GPU) if self._is_offloaded else None
        return float((host if device is None else device / self._neighbours) / 2)


def is_offloaded(n_gpu_layers: int) -> bool:
    return n_gpu_layers != 0 and bool(api.llama_supports_gpu_offload())


def _token_bytes(model: api.llama_model_p) -> int:
    """About the most that a cell takes: as if every layer had full attention, in F16."""
    stated = partial(hyperparameter, model)
    heads = max(1, api.llama_model_n_head(model))
    usual = api.llama_model_n_embd(model) // heads
    sizes = (int(stated(f"attention.{each}_length") or usual) for each in ("key", "value"))
    layers, kv_heads = api.llama_model_n_layer(model), api.llama_model_n_head_kv(model) or heads
    return int(max(1, 2 * layers * kv_heads * sum(sizes)))
