"""Putting the cache behind a model as stock loads it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as api

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.dropin.attributes import CallAttributes
from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.engine import determinism, identity, settings
from llamaprefix.engine.context import Engine
from llamaprefix.errors import ConfigError
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.store import weights
from llamaprefix.store.addresses import digest
from llamaprefix.store.directory import Directory
from llamaprefix.store.disk import DiskTier

log = logging.getLogger("llamaprefix")

_PARALLEL = 16  # docs/benchmarks.md has the throughput at each size


class Loader:
    """Make it before stock's constructor runs, so that a bad setting costs no loading time."""

    def __init__(self, model_path: str, config: CacheConfig, arguments: Mapping[str, Any]) -> None:
        settings.check_sizes(arguments)
        self.arguments = {
            **arguments,
            **(determinism.arguments(arguments) if config.deterministic else {}),
        }
        self._config = config
        self._directory = None
        if config.directory is not None:
            self._directory = Directory.open(config.directory)
            paths = filter(None, (model_path, arguments.get("lora_path")))
            self._files = [weights.identities(path) for path in paths]

    def make_backend(self, llm: CallAttributes, tokenizer: CheckedTokenizer) -> Backend | None:
        """None means that the model runs as stock, because no prefix of it is safe to reuse."""
        config, params = self._config, llm.context_params
        pool = None
        if api.llama_get_memory(llm.ctx) is not None:
            engine = Engine(llm.ctx, params)
            pool = engine.pool(one_branch=config.deterministic)
        if pool is None:
            if config.deterministic:
                raise ConfigError(
                    "deterministic=True needs the cache, which can't serve this model"
                )
            if not params.embeddings:
                log.warning("this model's memory is of a kind that is not cached; it runs as stock")
            return None
        if config.deterministic:
            determinism.limit_batches(engine)

        manager = KVCacheManager(
            engine,
            pool,
            tokenizer,
            n_ctx=settings.padded(params.n_ctx),
            ram_bytes=parse_size("ram", config.ram),
            disk=self._disk(llm),
            shift=config.shift,
            draft=config.draft,
        )
        parallel = min(config.parallel or _PARALLEL, pool.branches, engine.most_together)
        return Backend(EngineLoop(manager, parallel), config, tokenizer, logits_all=llm._logits_all)

    def _disk(self, llm: CallAttributes) -> DiskTier | None:
        if self._directory is None:
            return None
        facts = identity.describe(
            llm.ctx,
            llm.context_params,
            llm.kv_overrides,
            float(llm.lora_scale) if llm.lora_path else None,
            deterministic=self._config.deterministic,
        )
        key = digest(facts, *(digest(*weights.hash_files(self._directory, f)) for f in self._files))
        budget = parse_size("disk", self._config.disk)
        return DiskTier(self._directory, key, ascii(Path(llm.model_path).name)[1:-1], budget)
