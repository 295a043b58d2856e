"""The settings that a server chooses for itself, from the device, its free memory and the model.

docs/server.md gives the reason for each. Of them, only flash attention is part of the key of
state on disk.
"""

from __future__ import annotations

import ctypes
import platform
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from joblib import cpu_count
from llama_cpp import llama_cpp as api

from llamaprefix.config import parse_size
from llamaprefix.core.memory import Dense
from llamaprefix.dropin.llama import Llama
from llamaprefix.dropin.loading import Loader
from llamaprefix.engine import devices, settings
from llamaprefix.engine.context import Engine
from llamaprefix.engine.kinds import classify, hyperparameter
from llamaprefix.engine.mirror import MirroredEngine, mirror_params
from llamaprefix.engine.proof import disproof
from llamaprefix.engine.upstream import LlamaContext

_CONTEXTS_ON_CPU, _CONTEXTS_ON_GPU = 4, 16  # the most that the pool holds
_BATCH_ON_CPU, _BATCH_ON_GPU = 512, 2048
_DENSE_PARALLEL = 32
_M_ARENA_MAX = -8  # of glibc's malloc.h


def limit_malloc_arenas() -> None:
    """Let the process's threads reuse each other's freed memory. Call it before they start.

    glibc gives threads up to eight arenas for each core, and each keeps the most that it ever
    held. A server would grow as its requests' largest buffers land in one after another.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def default_arguments(given: dict[str, Any], *, neighbours: int, is_exact: bool) -> dict[str, Any]:
    """Of `Llama`. `neighbours` replicas share the host."""
    cores = max(1, cpu_count() // neighbours)
    layers = given.get("n_gpu_layers", 0 if is_exact else -1)
    return {
        "n_threads": max(min(cores, 4), cores // 2),
        "n_threads_batch": given.get("n_threads", cores),
        "n_gpu_layers": layers,
        "n_batch": _BATCH_ON_GPU if _is_offloaded(layers) else _BATCH_ON_CPU,
        "flash_attn": True,
        "swa_full": is_exact,
        "verbose": False,
        "neighbours": neighbours,  # for `_Tuner`; stock ignores it
    }


class _Tuner(Loader):
    """Sizes the pool once the weights are loaded, and gives a CPU's pool a mirror."""

    def tune(self, params: api.llama_context_params, model: api.llama_model_p) -> None:
        config, memory = self._config, classify(model)
        self._n_ctx = self._n_ctx or api.llama_model_n_ctx_train(model)
        self._contexts = self._spare_bytes(model) / (self._n_ctx * _token_bytes(model))
        if not config.deterministic:
            has_flash = params.flash_attn_type == api.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if config.pool_tokens is None and has_flash and memory.has_cells:
                config = replace(config, pool_tokens=self._pool_tokens(model))
            if config.parallel is None and not memory.needs_checkpoints:
                config = replace(config, parallel=_DENSE_PARALLEL)
        self._config = config
        super().tune(params, model)

    def settle(self, context: LlamaContext, stack: ExitStack) -> LlamaContext:
        context = super().settle(context, stack)
        if self._proven is None or not self._mirror_pays(context.params):
            return context
        params, pool = mirror_params(context.params, self._n_ctx), self._proven[1]
        mirror = LlamaContext(model=context.model, params=params, verbose=context.verbose)
        stack.callback(mirror.close)
        engine = MirroredEngine(context.ctx, context.params, Engine(mirror.ctx, params))
        if disproof(engine, pool) is None:
            self._proven = engine, pool
        else:
            mirror.close()  # type: ignore[no-untyped-call]
        return context

    def _mirror_pays(self, params: api.llama_context_params) -> bool:
        assert self._proven is not None
        pool = self._proven[1]
        return (
            isinstance(pool.memory, Dense)
            and not pool.idle_cells_cost
            and params.type_v == api.GGML_TYPE_F16
            and self._contexts >= pool.cells / self._n_ctx + 1
            and not (self._config.deterministic or self.arguments.get("lora_path"))
            and not self._is_offloaded
        )

    def _pool_tokens(self, model: api.llama_model_p) -> int:
        """On CPU it leaves one context's memory for the mirror."""
        if self._is_offloaded:
            contexts = min(self._contexts, _CONTEXTS_ON_GPU)
        else:
            contexts = min(self._contexts - 1, _CONTEXTS_ON_CPU)
        tokens = min(int(contexts) * self._n_ctx, settings.most_cells(model, self._n_ctx))
        return int(max(tokens, self._n_ctx))

    def _spare_bytes(self, model: api.llama_model_p) -> float:
        """Half of what is left beside the weights and the RAM tier."""
        host = devices.free_host_bytes() / self.arguments["neighbours"]
        host -= parse_size("ram", self._config.ram)
        if not self._is_offloaded:
            host -= api.llama_model_size(model)
        device = devices.free_device_bytes(devices.GPU) if self._is_offloaded else None
        free = host if device is None else device / self.arguments["neighbours"]
        return float(free / 2)

    @property
    def _is_offloaded(self) -> bool:
        return _is_offloaded(self.arguments["n_gpu_layers"])


class TunedLlama(Llama):
    """Give it `default_arguments`."""

    _prefix_loader = _Tuner


def describe(llm: Llama) -> str:
    """What was chosen, in the names of the options."""
    flash = llm.context_params.flash_attn_type == api.LLAMA_FLASH_ATTN_TYPE_ENABLED
    parts = [
        "--flash-attn" if flash else "--no-flash-attn",
        f"--n-threads {llm.n_threads} ({llm.n_threads_batch} for prompts)",
        f"--n-batch {llm.n_batch}",
    ]
    if (backend := llm._prefix_loaded.backend) is not None:
        parts.append(f"--pool-tokens {backend.manager.state.pool.cells}")
        parts.append(f"--parallel {backend.loop.scheduler.parallel}")
        if isinstance(backend.manager.engine, MirroredEngine):
            parts.append("and plain attention where it is faster")
    device = "a GPU" if _is_offloaded(llm.model_params.n_gpu_layers) else "the CPU"
    return f"On {device} with {', '.join(parts)}."


def _is_offloaded(n_gpu_layers: int) -> bool:
    return n_gpu_layers != 0 and bool(api.llama_supports_gpu_offload())


def _token_bytes(model: api.llama_model_p) -> int:
    """About the most that a cell takes: as if every layer had full attention, in F16."""
    stated = partial(hyperparameter, model)
    heads = max(1, api.llama_model_n_head(model))
    usual = api.llama_model_n_embd(model) // heads
    sizes = (int(stated(f"attention.{each}_length") or usual) for each in ("key", "value"))
    layers, kv_heads = api.llama_model_n_layer(model), api.llama_model_n_head_kv(model) or heads
    return int(max(1, 2 * layers * kv_heads * sum(sizes)))
