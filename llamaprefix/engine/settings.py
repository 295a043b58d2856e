"""Choosing the context's settings, between loading the model and making the context."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from llama_cpp import llama_cpp as api

from llamaprefix.config import CacheConfig
from llamaprefix.core.cells import MAX_SEQUENCES
from llamaprefix.engine import devices
from llamaprefix.engine.kinds import classify, hyperparameter
from llamaprefix.errors import ConfigError

# One id is the scratch sequence. An id costs a dense model a row of logits, but the others a
# whole recurrent state or a window of cells.
_DENSE_SEQUENCES, _OTHER_SEQUENCES = 32, 4
_MOST_ON_METAL, _MOST_BESIDE_A_GPU = 9, 31
_CELL_PADDING = 256
_SNAPSHOTS = 3  # of a recurrent state, to take drafts back; each costs as much as the state
_LEAST_BATCH = 64  # llama.cpp needs a micro-batch longer than the snapshots


def padded(n_ctx: int) -> int:
    """The size that llama.cpp gives a context that is asked to hold `n_ctx` tokens."""
    return -(-n_ctx // _CELL_PADDING) * _CELL_PADDING


def check_sizes(arguments: Mapping[str, Any]) -> None:
    """Refuse what would wrap round in llama.cpp's unsigned fields, or make it abort."""
    for name, least in (("n_ctx", 0), ("n_batch", 1), ("n_ubatch", 0)):
        size = arguments.get(name, least)
        if not (hasattr(size, "__index__") and least <= size < 2**31):
            raise ConfigError(f"{name} must be a whole number of at least {least}, not {size!r}")


def most_sequences(backends: Collection[str], gpu_layers: int, n_layers: int) -> int:
    """How many ids a pool with flash attention should have at most, unless more are asked for.

    Metal reserves one layer's keys and values of the whole pool for each. And where layers are on
    the CPU, a GPU takes over batches of 32 tokens, so llama.cpp's probe of one token for each id
    finds attention on the wrong device, and turns its `kv_rows` kernel off.
    """
    if gpu_layers and devices.METAL in backends:
        return _MOST_ON_METAL
    is_partial = backends and 0 <= gpu_layers <= n_layers  # the output counts as a layer too
    return _MOST_BESIDE_A_GPU if is_partial else MAX_SEQUENCES + 1


def idle_cells_are_free(
    params: api.llama_context_params, backends: Collection[str], *, has_kv_rows: bool
) -> bool:
    """In every step, CUDA converts keys and values to F16 up to the highest cell in use."""
    is_converted = devices.CUDA in backends and {params.type_k, params.type_v} != {
        api.GGML_TYPE_F16
    }
    return has_kv_rows and not is_converted


def share_one_pool(
    params: api.llama_context_params,
    model: api.llama_model_p,
    *,
    n_ctx: int,
    config: CacheConfig,
    drafts: bool,
    gpu_layers: int,
) -> None:
    """Ask for one pool of cells that many sequences share. Calling it twice changes nothing."""
    n_ctx = n_ctx or api.llama_model_n_ctx_train(model)
    if config.pool_tokens is not None and config.pool_tokens < n_ctx:
        raise ConfigError(
            f"pool_tokens ({config.pool_tokens}) must be at least n_ctx ({n_ctx}), "
            "or a full request would not fit"
        )
    _check_rope(model, n_ctx, config.pool_tokens or n_ctx)
    params.n_ctx = config.pool_tokens or n_ctx
    params.kv_unified = True
    sequences = _OTHER_SEQUENCES if classify(model).needs_checkpoints else _DENSE_SEQUENCES
    if params.flash_attn_type != api.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        layers = api.llama_model_n_layer(model)
        sequences = min(sequences, most_sequences(devices.gpu_backends(), gpu_layers, layers))
    params.n_seq_max = max(params.n_seq_max, sequences, (config.parallel or 0) + 1)
    params.n_outputs_max = max(params.n_batch, params.n_seq_max)  # fewer aborts
    if (
        drafts
        and not config.deterministic
        and min(params.n_batch, params.n_ubatch, n_ctx) >= _LEAST_BATCH
    ):
        params.n_rs_seq = _SNAPSHOTS  # llama.cpp ignores it where it can't roll back


def as_stock(params: api.llama_context_params, n_ctx: int) -> None:
    """Undo `share_one_pool`."""
    stock = api.llama_context_default_params()
    params.n_ctx, params.n_outputs_max, params.n_rs_seq = n_ctx, stock.n_outputs_max, stock.n_rs_seq
    params.kv_unified = params.embeddings or stock.kv_unified
    most = min(params.n_batch, api.llama_max_parallel_sequences())
    params.n_seq_max = most if params.embeddings else stock.n_seq_max


def most_cells(original: int, n_ctx: int) -> int:
    """LongRoPE models switch their factors by the size of the pool, not of the request."""
    return original - original % _CELL_PADDING if padded(n_ctx) <= original else 2**30


def _check_rope(model: api.llama_model_p, n_ctx: int, pool: int) -> None:
    if pool > max(n_ctx, most := most_cells(original_context(model), n_ctx)):
        raise ConfigError(
            f"pool_tokens ({pool}) must not pass {most} on this model unless n_ctx does: "
            "it would switch the model to its long-context RoPE factors"
        )


def original_context(model: api.llama_model_p) -> int:
    """The context size past which the model may use LongRoPE's long factors, or 0."""
    if hyperparameter(model, "rope.scaling.type") == "yarn":
        return 0
    return int(hyperparameter(model, "rope.scaling.original_context_length") or 0)
