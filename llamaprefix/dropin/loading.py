"""Putting the cache behind a model as stock loads it."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.core.memory import Memory, WholeSequences
from llamaprefix.core.state import Pool
from llamaprefix.dropin.attributes import CallAttributes
from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.engine import determinism, identity, openmp, settings, upstream
from llamaprefix.engine.context import Engine, WholeSequenceEngine
from llamaprefix.engine.kinds import lack_of_prefixes
from llamaprefix.engine.proof import disproof, take_signature
from llamaprefix.engine.upstream import LlamaContext
from llamaprefix.errors import ConfigError, EngineError, StateError
from llamaprefix.scheduler.advice import Advice, Limit
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.store.directory import Directory
from llamaprefix.store.disk import DiskTier
from llamaprefix.store.models import Model
from llamaprefix.store.weights import WeightFiles

log = logging.getLogger("llamaprefix")

_STOCK_N_CTX = inspect.signature(StockLlama.__init__).parameters["n_ctx"].default
_PARALLEL = 16  # the benchmark's `parallel` part measures each size


class Loader:
    """Gets a context that the cache can serve, or else the one that stock would have made.

    Make it before stock's constructor runs, so that a bad setting costs no loading time. That
    constructor calls `tune` before it makes the context, and `settle` after.
    """

    def __init__(self, model_path: str, config: CacheConfig, arguments: Mapping[str, Any]) -> None:
        settings.check_sizes(arguments)
        self.arguments = {
            **arguments,
            **(determinism.arguments(arguments) if config.deterministic else {}),
        }
        self.capabilities = upstream.Capabilities()
        self._config = config
        self._n_ctx = arguments.get("n_ctx", _STOCK_N_CTX)
        self._proven: tuple[Engine, Pool] | None = None
        self._why_not = ""
        self._directory = None
        if config.directory is not None:
            self._directory = Directory.open(config.directory)
        self._weights = WeightFiles(model_path, arguments.get("lora_path"))

    def tune(self, params: api.llama_context_params, model: api.llama_model_p) -> None:
        drafts = self._config.draft or self.arguments.get("draft_model") is not None
        settings.share_one_pool(
            params, model, n_ctx=self._n_ctx, config=self._config, drafts=drafts
        )

    def settle(self, context: LlamaContext, stack: ExitStack) -> LlamaContext:
        """That context, if its pool can be shared. If not, a new one with stock's settings."""
        params, n_ctx = context.params, self._n_ctx or context.model.n_ctx_train()
        if not self._prove(Engine, context):
            context.close()  # type: ignore[no-untyped-call]
            settings.as_stock(params, n_ctx)
            context = LlamaContext(model=context.model, params=params, verbose=context.verbose)
            stack.callback(context.close)
            self._prove(WholeSequenceEngine, context)
        params.n_ctx = n_ctx
        return context

    def make_backend(self, llm: CallAttributes, tokenizer: CheckedTokenizer) -> Backend | None:
        """None means that the model runs as stock, because no prefix of it is safe to reuse."""
        config, params = self._config, llm.context_params
        if self._proven is None:
            if config.deterministic:
                raise ConfigError(
                    f"deterministic=True needs the cache, which can't serve this model: "
                    f"{self._why_not}"
                )
            if not params.embeddings:
                log.warning("this model is not cached, and runs as stock: %s", self._why_not)
            return None
        engine, pool = self._proven
        if config.deterministic:
            determinism.limit_batches(engine, pool)
        if config.deterministic or llm.lora_path:  # either has come since the proof
            engine.signature = take_signature(engine, pool)
            openmp.release_pool()

        manager = KVCacheManager(
            engine,
            pool,
            tokenizer,
            n_ctx=settings.padded(params.n_ctx),
            ram_bytes=parse_size("ram", config.ram),
            disk=self._disk(llm, pool.memory),
            weights=self._weights,
            shift=config.shift,
            draft=config.draft,
        )
        parallel = min(config.parallel or _PARALLEL, pool.branches, engine.most_together)
        loop = EngineLoop(manager, parallel)
        if pool.branches > 1:
            loop.scheduler.advice = Advice(_cures(params, parallel))
        return Backend(loop, config, tokenizer, logits_all=llm._logits_all)

    def _prove(self, kind: type[Engine], context: LlamaContext) -> bool:
        missing, earlier = upstream.missing_names(), self._why_not
        self._why_not = lack_of_prefixes(context.ctx) or ""
        if missing:
            self._why_not = f"this release of llama-cpp-python has no {', '.join(missing)}"
        try:
            if self._why_not or (engine := kind(context.ctx, context.params)).kind is None:
                return False
            pool = engine.pool(
                one_branch=self._config.deterministic,
                idle_cells_are_free=self.capabilities.idle_cells_are_free,
            )
            self._why_not = disproof(engine, pool) or ""
        except (EngineError, StateError) as error:
            self._why_not = str(error)
        if self._why_not:
            return False
        if earlier:
            log.warning("only whole sequences of this model are cached: %s", earlier)
        self._proven = engine, pool
        return True

    def _disk(self, llm: CallAttributes, memory: Memory) -> DiskTier | None:
        if self._directory is None:
            return None
        facts = identity.describe(
            llm.ctx,
            llm.context_params,
            llm.kv_overrides,
            float(llm.lora_scale) if llm.lora_path else None,
            deterministic=self._config.deterministic,
            whole_sequences=isinstance(memory, WholeSequences),
        )
        files = self._weights.digests(self._directory)
        model = Model(ascii(Path(llm.model_path).name)[1:-1], files, facts)
        disk = DiskTier(self._directory, model, parse_size("disk", self._config.disk))
        for differences in disk.other_settings(identity.USUAL):
            logging.getLogger("llamaprefix.misses").warning(
                "%s has state of this model only under other settings: %s",
                self._directory.folder.parent,
                identity.explain(facts, differences),
            )
        return disk


def _cures(params: api.llama_context_params, parallel: int) -> dict[Limit, str]:
    cures = {Limit.POOL: "with a larger pool_tokens they would share batches"}
    if params.flash_attn_type == api.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        cures[Limit.ATTENTION] = (
            "with flash_attn=True and a larger pool_tokens they would share batches"
        )
    if parallel < _PARALLEL:
        cures[Limit.PARALLEL] = f"a parallel above {parallel} would put more of them in a batch"
    return cures
