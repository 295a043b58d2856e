"""Putting the cache behind a model that stock has just loaded."""

from __future__ import annotations

import logging
from typing import Any

from llama_cpp import llama_cpp as api

from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.attributes import Loaded
from llamaprefix.dropin.backend import Backend
from llamaprefix.engine.context import Engine
from llamaprefix.engine.determinism import limit_batches
from llamaprefix.engine.settings import padded
from llamaprefix.errors import ConfigError
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.scheduler import Scheduler

log = logging.getLogger("llamaprefix")


def make_backend(
    loaded: Loaded, params: Any, config: CacheConfig, *, logits_all: bool
) -> Backend | None:
    """None means that the model runs as stock, because no prefix of it is safe to reuse."""
    model, context = loaded.model, loaded.context
    assert model is not None and context is not None
    pool = None
    if api.llama_get_memory(context.ctx) is not None:
        engine = Engine(context.ctx, params)
        pool = engine.pool(one_branch=config.deterministic)
    if pool is None:
        if config.deterministic:
            raise ConfigError("deterministic=True needs the cache, which can't serve this model")
        if not params.embeddings:
            log.warning("this model's memory is of a kind that is not cached; it runs as stock")
        return None

    if config.deterministic:
        limit_batches(engine)

    def text(tokens: Tokens) -> str:
        return model.detokenize(tokens.tolist(), special=True).decode(errors="replace")

    guard = Guard(engine, pool, parse_size("ram", config.ram), shift=config.shift)
    return Backend(Scheduler(guard, padded(params.n_ctx), text), config, logits_all=logits_all)
