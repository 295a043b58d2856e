"""Making logits independent of how a prompt was split into batches, on CPU.

It takes three things. Cells must lie in position order, so the engine holds one branch. Flash
attention must take its row-by-row path, which it does for small batches. And the matrix kernels
must round a row in a batch as they do a row alone, which depends on the weights and the CPU.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamaprefix.core.state import Pool
from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import LlamaEngine
from llamaprefix.errors import ConfigError

_BATCH = 32
_TRIAL_SPLITS = (1, 3, 6, 11, 19)  # batches of 1, 2, 3, 5, 8 and 13
_REQUIRED: dict[str, tuple[object, str]] = {
    "flash_attn": (True, "other attention sums in an order that depends on the pool"),
    "swa_full": (True, "a small window cache recycles its cells out of order"),
    "n_gpu_layers": (0, "GPU kernels depend on the size of the batch"),
    "op_offload": (False, "GPU kernels depend on the size of the batch"),
}


def arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that stock `Llama` must get. One that was given otherwise is an error."""
    for name, (value, why) in _REQUIRED.items():
        if given.get(name) not in (None, value):
            raise ConfigError(f"deterministic=True rules out {name}={given[name]!r}: {why}")
    n_ubatch = given.get("n_ubatch", _BATCH)
    if not 0 < n_ubatch <= _BATCH:
        raise ConfigError(
            f"deterministic=True rules out n_ubatch={n_ubatch}: above {_BATCH}, flash attention "
            "may switch to a kernel that rounds differently"
        )
    if "LLAMA_KV_ROWS_DISABLE" in os.environ:
        raise ConfigError(
            "deterministic=True rules out LLAMA_KV_ROWS_DISABLE: attention would sum a lone "
            "token's cells in another order than a batch's"
        )
    return {name: value for name, (value, _) in _REQUIRED.items()} | {"n_ubatch": n_ubatch}


def limit_batches(engine: LlamaEngine, pool: Pool) -> None:
    """Decode a trial in two ways, and unless every bit agrees, go token by token from now on.

    An engine that attends over the whole pool always does, and on one thread: it shares a lone
    token's cells out among its threads, which a short trial doesn't show.
    """
    if pool.idle_cells_cost:
        engine.n_batch = 1
        engine.use_one_thread()
        return
    count = min(_BATCH, engine.n_batch)
    trial = np.random.default_rng(0).integers(engine.n_vocab, size=count, dtype=np.int32)

    def logits(splits: tuple[int, ...]) -> bytes:
        rows, position = b"", 0
        for batch in filter(len, np.split(trial, splits)):
            rows += engine.decode([Run(0, position, batch, len(batch))])[0].tobytes()
            position += len(batch)
        engine.remove(0)
        return rows

    if logits(()) != logits(_TRIAL_SPLITS):
        engine.n_batch = 1
