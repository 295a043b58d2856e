"""What upstream's code finds at `llm._ctx`, and the sampler that it calls with it."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from llamaprefix.core.images import as_stock
from llamaprefix.dropin import lending
from llamaprefix.dropin.call import Origin
from llamaprefix.dropin.frames import Frames, Phase
from llamaprefix.dropin.rendering import NeedsContext
from llamaprefix.engine.sampling import Sampler
from llamaprefix.engine.upstream import LlamaContext

_CHANGES_MEMORY = ("decode", "encode", "kv_cache_")
_REACHES_MEMORY = ("ctx", "memory")
_UPSTREAM = ("llama_cpp.llama", "llama_cpp.llama_chat_format")


class CallContext:
    """The real context, except that code which would change its memory gets exclusive access."""

    __slots__ = ("_real", "frames")

    def __init__(self, real: LlamaContext, frames: Frames) -> None:
        self._real = real
        self.frames = frames

    def __getattr__(self, name: str) -> Any:
        if name in _REACHES_MEMORY:
            return self.pointer(name, sys._getframe(1))
        if name.startswith(_CHANGES_MEMORY):
            self.take_engine()
        return getattr(self._real, name)

    def pointer(self, name: str, caller: FrameType) -> Any:
        """Upstream's methods and handlers keep no pointer, so they get one with no guard."""
        if self.frames.within(Phase.HANDLER, Phase.RENDER):
            self.take_engine()
        if caller.f_globals.get("__name__") not in _UPSTREAM:
            lending.hand_out(self.frames.backend, self.frames.current())
        return getattr(self._real, name)

    def n_ctx(self) -> int:
        return self.frames.backend.n_ctx

    def kv_cache_seq_rm(self, seq_id: int, p0: int, p1: int) -> bool:
        if (call := self.frames.within(Phase.GENERATE)) is not None:
            return self.frames.backend.rewind(call, p0)
        self.take_engine()
        return self._real.kv_cache_seq_rm(seq_id, p0, p1)

    def take_engine(self) -> None:
        if self.frames.within(Phase.RENDER):
            raise NeedsContext
        self.frames.hold_engine()
        call = self.frames.to_change()
        self.frames.backend.take_engine(call)
        call.origin = Origin.NONE


class CallSampler:
    """Samples from the call's own logits. Processors run here, where they are free to raise."""

    def __init__(self, sampler: Sampler) -> None:
        self._chain = sampler.chain
        self.pick = sampler.pick  # it needs no frame, so the engine loop can call it

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chain, name)

    def sample(self, ctx: CallContext, idx: int = -1) -> int:
        call = ctx.frames.current()
        logits = ctx.frames.backend.logits(call, idx)
        if call.external is None and not call.images:  # else its state is not that of its tokens
            for observer in ctx.frames.backend.model.observers:
                observer.on_sample(call.input_ids[: call.n_tokens + idx + 1], logits, call.report)
        token = self.pick(as_stock(call.tokens) if call.images else call.tokens, logits)
        if call.on_sample is not None:
            call.on_sample(token, logits)
        return token
