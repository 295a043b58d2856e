"""What `tune=True` and the server choose, from the device, its free memory and the model.

docs/server.md gives the reason for each setting. None of them changes which state on disk is found.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from llama_cpp import llama_cpp as api

from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.engine import devices, settings
from llamaprefix.engine.kinds import classify, hyperparameter
from llamaprefix.model.sizing import AGENT_CONTEXT, Sizes, default_context, divide

_USUAL_CONTEXT = 8192  # a default context has the RoPE factors that one of this size has
_BATCH_ON_CPU, _BATCH_ON_GPU = 512, 2048
_DENSE_PARALLEL, _OTHER_PARALLEL = 32, 3


@dataclass(frozen=True, kw_only=True)
class Chosen:
    """The settings that a model runs with, whoever chose them."""

    is_offloaded: bool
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
        return f"On {'a GPU' if self.is_offloaded else 'the CPU'} with {', '.join(parts)}."


class Tuner:
    """Chooses in two steps: `arguments` before the weights are loaded, and `sizes` after.

    Whatever the caller has given stands. `neighbours` replicas share the host.
    """

    def __init__(self, given: Mapping[str, Any], config: CacheConfig, neighbours: int) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        cores = max(1, devices.usable_cores() // neighbours)
        layers = given.get("n_gpu_layers", 0 if config.deterministic else -1)
        self._is_offloaded = is_offloaded(layers)
        self._neighbours = neighbours
        self._has_context = "n_ctx" in given
        self._given = config
        self.arguments = {
            "n_ctx": _USUAL_CONTEXT,  # until the weights say how much fits
            "n_threads": max(min(cores, 4), cores // 2),
            "n_threads_batch": given.get("n_threads", cores),
            "n_gpu_layers": layers,
            "n_batch": _BATCH_ON_GPU if self._is_offloaded else _BATCH_ON_CPU,
            "flash_attn": True,
            "swa_full": config.deterministic,
        } | given

    def sizes(self, model: api.llama_model_p) -> Sizes:
        config, memory = self._given, classify(model)
        is_pooled = self.arguments["flash_attn"] and memory.has_cells and not config.deterministic
        has_mirror = is_pooled and not self._is_offloaded
        spare = int(self._spare_bytes(config, model) / _token_bytes(model))
        n_ctx = self.arguments["n_ctx"] or api.llama_model_n_ctx_train(model)
        if not self._has_context:
            fitting = default_context(
                spare, api.llama_model_n_ctx_train(model), has_mirror=has_mirror
            )
            if not self.arguments["flash_attn"]:  # its buffer of scores grows with the context
                fitting = min(fitting, AGENT_CONTEXT)
            n_ctx = _with_usual_rope(model, min(fitting, config.pool_tokens or fitting))
        most = min(settings.most_cells(model, n_ctx), self.parallel(model) * n_ctx)
        return divide(
            spare,
            n_ctx,
            config.pool_tokens,
            most if is_pooled else n_ctx,
            has_mirror=has_mirror,
            is_offloaded=self._is_offloaded,
        )

    def parallel(self, model: api.llama_model_p) -> int:
        usual = _OTHER_PARALLEL if classify(model).needs_checkpoints else _DENSE_PARALLEL
        return self._given.parallel or (1 if self._given.deterministic else usual)

    def _spare_bytes(self, config: CacheConfig, model: api.llama_model_p) -> float:
        """What is left beside the weights and the RAM tier."""
        host = devices.free_host_bytes() / self._neighbours - parse_size("ram", config.ram)
        if not self._is_offloaded:
            host -= api.llama_model_size(model)
        device = devices.free_device_bytes(devices.GPU) if self._is_offloaded else None
        return float(host if device is None else device / self._neighbours)


def is_offloaded(n_gpu_layers: int) -> bool:
    return n_gpu_layers != 0 and bool(api.llama_supports_gpu_offload())


def _with_usual_rope(model: api.llama_model_p, n_ctx: int) -> int:
    """LongRoPE switches its factors by the context's size, and stored state is keyed by that."""
    if 0 < settings.original_context(model) < _USUAL_CONTEXT:
        return max(n_ctx, _USUAL_CONTEXT)
    return min(n_ctx, settings.most_cells(model, _USUAL_CONTEXT))


def _token_bytes(model: api.llama_model_p) -> int:
    """About the most that a cell takes: as if every layer had full attention, in F16."""
    stated = partial(hyperparameter, model)
    heads = max(1, api.llama_model_n_head(model))
    usual = api.llama_model_n_embd(model) // heads
    sizes = (int(stated(f"attention.{each}_length") or usual) for each in ("key", "value"))
    layers, kv_heads = api.llama_model_n_layer(model), api.llama_model_n_head_kv(model) or heads
    return int(max(1, 2 * layers * kv_heads * sum(sizes)))
