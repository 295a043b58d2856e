"""Making a `Model`. Stock's constructor loads the weights, and two hooks shape its context."""

from __future__ import annotations

import ctypes
import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.cache.splicer import Splicer
from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.core.memory import Memory, WholeSequences
from llamaprefix.core.state import Pool
from llamaprefix.engine import determinism, devices, identity, openmp, settings, upstream
from llamaprefix.engine.context import LlamaEngine, UncachedEngine, WholeSequenceEngine
from llamaprefix.engine.kinds import lack_of_prefixes
from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.log import POOL_PAST_TRAINING, VALUES_PADDED, LoadLog
from llamaprefix.engine.mirror import Mirror, MirroredEngine, mirror_params
from llamaprefix.engine.projector import Projector
from llamaprefix.engine.proof import disproof, proven_rotation, take_signature
from llamaprefix.engine.upstream import LlamaContext, LlamaModel
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.errors import ConfigError, EngineError, StateError
from llamaprefix.model.model import Model
from llamaprefix.model.sizing import Fit
from llamaprefix.model.tuning import WHOLE_MACHINE, Chosen, Share, experts_on_cpu, tune
from llamaprefix.scheduler.advice import Advice, Limit
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.store.directory import Directory
from llamaprefix.store.disk import DiskTier
from llamaprefix.store.models import ModelKey
from llamaprefix.store.weights import WeightFiles

log = logging.getLogger("llamaprefix")

_STOCK_N_CTX = inspect.signature(StockLlama.__init__).parameters["n_ctx"].default
_PARALLEL = 16  # the benchmark's `parallel` part measures each size


def load(
    path: str,
    config: CacheConfig,
    arguments: Mapping[str, Any],
    *,
    share: Share = WHOLE_MACHINE,
    mmproj: str | None = None,
) -> Model:
    """A model with no `Llama` in front of it. `arguments` are those of stock's constructor."""
    loader, llm = Loader(path, config, arguments, share), object.__new__(LoadingLlama)
    loader.construct(llm)
    vocabulary = Vocabulary(llm, Lifetime())
    projector = Projector.load(llm, mmproj, vocabulary.lifetime.use) if mmproj else None
    model = loader.model(llm, vocabulary, llm.close) or loader.uncached_model(llm, vocabulary)
    model.projector = projector
    return model


class LoadingLlama(StockLlama):
    """Stock has no argument for sequences or experts, so a `Loader` steps in as it loads."""

    _prefix_loader: Loader | None = None  # until the context is made
    _prefix_context: LlamaContext
    _prefix_is_fitted = False  # the tuner has chosen which layers are on a GPU

    @property
    def model_params(self) -> Any:
        return self._model_params

    @model_params.setter
    def model_params(self, params: Any) -> None:
        self._model_params = params
        if self._prefix_loader is not None:
            self._prefix_loader.place_experts(params)

    @property
    def context_params(self) -> Any:
        has_weights = "tokenizer_" in vars(self)
        if self._prefix_loader is not None and has_weights:
            self._prefix_loader.shape(self._context_params, self._model)
        return self._context_params

    @context_params.setter
    def context_params(self, params: Any) -> None:
        self._context_params = params

    def _settle(self, context: LlamaContext) -> None:
        loader, self._prefix_loader = self._prefix_loader, None
        self._prefix_context = loader.settle(context, self._stack) if loader else context

    _ctx: Any = property(lambda self: self._prefix_context, _settle)


class Loader:
    """Gets a context that the cache can serve, or else the one that stock would have made.

    Making it checks the settings, so a bad one costs no loading time. Then call `construct`, during
    which stock's constructor calls `place_experts` before it loads the weights, `shape` before it
    makes the context, and `settle` after.
    """

    def __init__(
        self,
        path: str,
        config: CacheConfig,
        arguments: Mapping[str, Any],
        share: Share = WHOLE_MACHINE,
    ) -> None:
        self._directory = None if config.directory is None else Directory.open(config.directory)
        self._weights = WeightFiles(path, arguments.get("lora_path"))
        self._is_fitted = config.tune and arguments.get("n_gpu_layers") is None
        self._fit: Fit | None = None
        if config.tune:
            arguments, config, self._fit = tune(path, config, arguments, share)
        settings.check_sizes(arguments)
        exact = determinism.arguments(arguments) if config.deterministic else {}
        self._arguments = {**arguments, **exact}
        self._path = path
        self._config = config
        self._n_ctx = arguments.get("n_ctx", _STOCK_N_CTX)
        self._cpu_experts = self._fit.placement.cpu_experts if self._fit else ()
        self._log = LoadLog()
        self._proven: tuple[LlamaEngine, Pool] | None = None
        self._why_not = ""

    def construct(self, llm: LoadingLlama) -> None:
        llm._prefix_loader, llm._prefix_is_fitted = self, self._is_fitted
        with self._log.listening():
            super(LoadingLlama, llm).__init__(self._path, **self._arguments)

    def place_experts(self, params: Any) -> None:
        if self._cpu_experts:
            self._overrides = experts_on_cpu(self._cpu_experts)
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)

    def shape(self, params: api.llama_context_params, model: LlamaModel) -> None:
        trained = api.llama_model_n_ctx_train(model.model)
        self._n_ctx = self._n_ctx or trained
        if self._n_ctx <= trained:  # only the pool may be longer
            self._log.untrue.add(POOL_PAST_TRAINING)
        settings.share_one_pool(
            params,
            model.model,
            n_ctx=self._n_ctx,
            config=self._config,
            drafts=self._config.draft or self._arguments.get("draft_model") is not None,
            gpu_layers=model.params.n_gpu_layers,
        )

    def settle(self, context: LlamaContext, stack: ExitStack) -> LlamaContext:
        """That context, if its pool can be shared. If not, a new one with stock's settings."""
        params = context.params
        if self._prove(LlamaEngine, context):
            self._add_mirror(context, stack)
        else:
            context.close()  # type: ignore[no-untyped-call]
            settings.as_stock(params, self._n_ctx)
            context = LlamaContext(model=context.model, params=params, verbose=context.verbose)
            stack.callback(context.close)
            self._prove(WholeSequenceEngine, context)
        params.n_ctx = self._n_ctx
        return context

    def model(
        self, llm: LoadingLlama, vocabulary: Vocabulary, free: Callable[[], None]
    ) -> Model | None:
        """None means that no prefix of it is safe to reuse. The result doesn't refer to `llm`."""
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
            vocabulary,
            n_ctx=settings.padded(params.n_ctx),
            ram_bytes=parse_size("ram", config.ram),
            disk=self._disk(llm, pool.memory),
            weights=self._weights,
            splicer=_splicer(config, engine, pool, vocabulary),
            draft=config.draft,
        )
        parallel = min(config.parallel or _PARALLEL, pool.branches, engine.most_together)
        loop = EngineLoop(manager, parallel)
        if pool.branches > 1:
            loop.scheduler.advice = Advice(_cures(params, parallel))
        vocabulary.prepare()
        return Model(loop, vocabulary, config, self._chosen(llm, loop), free)

    def uncached_model(self, llm: LoadingLlama, vocabulary: Vocabulary) -> Model:
        """It serves one request at a time, each from nothing."""
        if api.llama_get_memory(llm.ctx) is None or api.llama_model_has_encoder(llm.model):
            raise ConfigError(f"this model can't generate text here: {self._why_not}")
        engine = UncachedEngine(llm.ctx, llm.context_params)
        engine.is_offloaded = bool(_backends_in_use(llm.model_params))
        pool = engine.pool(one_branch=True, idle_cells_are_free=False)
        loop = EngineLoop(
            KVCacheManager(engine, pool, vocabulary, n_ctx=pool.cells, ram_bytes=0), 1
        )
        config = CacheConfig(ram=0, overflow=self._config.overflow)
        return Model(loop, vocabulary, config, self._chosen(llm, loop), llm.close)

    def _prove(self, kind: type[LlamaEngine], context: LlamaContext) -> bool:
        missing, earlier = upstream.missing_names(), self._why_not
        self._why_not = lack_of_prefixes(context.ctx) or ""
        if missing:
            self._why_not = f"this release of llama-cpp-python has no {', '.join(missing)}"
        try:
            if self._why_not or (engine := kind(context.ctx, context.params)).kind is None:
                return False
            backends = _backends_in_use(context.model.params)
            engine.is_offloaded = bool(backends)
            pool = engine.pool(
                one_branch=self._config.deterministic,
                idle_cells_are_free=settings.idle_cells_are_free(
                    context.params, backends, has_kv_rows=self._log.has_kv_rows
                ),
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

    def _add_mirror(self, context: LlamaContext, stack: ExitStack) -> None:
        assert self._proven is not None
        params, pool = context.params, self._proven[1]
        if (fit := self._fit) is None:
            return
        streams = min(fit.mirrored, pool.branches)
        keeps_old_windows = params.swa_full and api.llama_model_n_swa(context.model.model) > 0
        is_barred = keeps_old_windows or pool.idle_cells_cost or self._arguments.get("lora_path")
        if is_barred or not streams or params.type_v != api.GGML_TYPE_F16 or params.embeddings:
            return
        self._log.untrue.add(VALUES_PADDED)  # the pool does have flash attention
        own = mirror_params(params, fit.stream, streams)
        mirror = LlamaContext(model=context.model, params=own, verbose=context.verbose)
        stack.callback(mirror.close)
        engine = MirroredEngine(context.ctx, params, Mirror(mirror.ctx, own))
        if disproof(engine, pool) is None:
            self._proven = engine, pool
        else:
            mirror.close()  # type: ignore[no-untyped-call]

    def _chosen(self, llm: LoadingLlama, loop: EngineLoop) -> Chosen:
        engine, asked = loop.manager.engine, llm.model_params.n_gpu_layers
        n_layers = self._fit.n_layers if self._fit else api.llama_model_n_layer(llm.model) + 1
        return Chosen(
            gpu_layers=min(asked, n_layers) if _backends_in_use(llm.model_params) else 0,
            n_layers=n_layers,
            cpu_experts=len(self._cpu_experts),
            flash_attn=llm.context_params.flash_attn_type == api.LLAMA_FLASH_ATTN_TYPE_ENABLED,
            n_ctx=loop.manager.n_ctx,
            n_threads=llm.n_threads,
            n_threads_batch=llm.n_threads_batch,
            n_batch=llm.n_batch,
            pool_tokens=loop.manager.state.pool.cells,
            parallel=loop.scheduler.parallel,
            mirrored=engine.mirror.streams if isinstance(engine, MirroredEngine) else 0,
            last_n_tokens_size=llm.last_n_tokens_size,
        )

    def _disk(self, llm: LoadingLlama, memory: Memory) -> DiskTier | None:
        if self._directory is None:
            return None
        facts = identity.describe(
            llm._prefix_context.ctx,
            llm.context_params,
            llm.kv_overrides,
            float(llm.lora_scale) if llm.lora_path else None,
            deterministic=self._config.deterministic,
            whole_sequences=isinstance(memory, WholeSequences),
        )
        files = self._weights.digests(self._directory)
        key = ModelKey(ascii(Path(llm.model_path).name)[1:-1], files, facts)
        disk = DiskTier(
            self._directory,
            key,
            parse_size("disk", self._config.disk),
            shifts=bool(self._config.shift),
        )
        for differences in disk.other_settings():
            logging.getLogger("llamaprefix.misses").warning(
                "%s has state of this model only under other settings: %s",
                self._directory.folder.parent,
                identity.explain(facts, differences),
            )
        return disk


def _splicer(
    config: CacheConfig, engine: LlamaEngine, pool: Pool, vocabulary: Vocabulary
) -> Splicer | None:
    if not config.shift:
        return None
    rotation = proven_rotation(engine, pool, vocabulary.model.model)
    if isinstance(rotation, str):
        logging.getLogger("llamaprefix.misses").warning("this model can't shift: %s", rotation)
    return Splicer(rotation, vocabulary.ends_a_turn, across_chats=config.shift == "across_chats")


def _backends_in_use(params: api.llama_model_params) -> set[str]:
    """Those of the GPUs, if the model has any layer there."""
    return devices.gpu_backends() if params.n_gpu_layers else set()


def _cures(params: api.llama_context_params, parallel: int) -> dict[Limit, str]:
    cures = {Limit.POOL: "with a larger pool_tokens they would share batches"}
    if params.flash_attn_type == api.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        cures[Limit.ATTENTION] = (
            "with flash_attn=True and a larger pool_tokens they would share batches"
        )
    if parallel < _PARALLEL:
        cures[Limit.PARALLEL] = f"a parallel above {parallel} would put more of them in a batch"
    return cures
