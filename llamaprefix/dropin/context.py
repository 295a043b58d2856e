"""What upstream's code finds at `llm._ctx`, and the sampler that it calls with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llama_cpp._internals import LlamaContext, LlamaSampler
from llama_cpp.llama import LogitsProcessor

from llamaprefix.dropin.frames import Frames, Phase
from llamaprefix.dropin.request import Bequest
from llamaprefix.engine.sampling import Chain

_CHANGES_MEMORY = ("decode", "encode", "kv_cache_")
_REACHES_MEMORY = ("ctx", "memory")


class NeedsContext(BaseException):
    """A chat handler that was only to be rendered went for the context."""


class RequestContext:
    """The real context, except that code which would change its memory is lent the engine first."""

    __slots__ = ("_real", "frames")

    def __init__(self, real: LlamaContext, frames: Frames) -> None:
        self._real = real
        self.frames = frames

    def __getattr__(self, name: str) -> Any:
        in_handler = name in _REACHES_MEMORY and self.frames.within(Phase.HANDLER, Phase.RENDER)
        if in_handler or name.startswith(_CHANGES_MEMORY):
            self.borrow()
        return getattr(self._real, name)

    def n_ctx(self) -> int:
        return self.frames.backend.n_ctx

    def kv_cache_seq_rm(self, seq_id: int, p0: int, p1: int) -> bool:
        if (request := self.frames.within(Phase.GENERATE)) is not None:
            return self.frames.backend.rewind(request, p0)
        self.borrow()
        return self._real.kv_cache_seq_rm(seq_id, p0, p1)

    def borrow(self) -> None:
        frame = self.frames.local.frame
        if frame is not None:
            if frame.phase is Phase.RENDER:
                raise NeedsContext
            frame.hold_engine()
        request = self.frames.to_change()
        self.frames.backend.borrow(request)
        request.bequest = Bequest.NONE


class RequestSampler:
    """Samples from the request's own logits. Processors run here, where they are free to raise."""

    def __init__(
        self, stock: LlamaSampler, chain: Chain, processors: Sequence[LogitsProcessor]
    ) -> None:
        self._stock = stock
        self._chain = chain
        self._processors = processors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def sample(self, ctx: RequestContext, idx: int = -1) -> int:
        request = ctx.frames.current()
        logits = ctx.frames.backend.logits(request, idx)
        for witness in ctx.frames.backend.witnesses:
            if request.guest is None:  # else its state is not that of its tokens
                witness.on_sample(
                    request.input_ids[: request.n_tokens + idx + 1], logits, request.report
                )
        if self._processors:
            logits = logits.copy()
            for processor in self._processors:
                logits[:] = processor(request.tokens, logits)
        request.sampled = self._chain.choose(logits)
        return request.sampled
