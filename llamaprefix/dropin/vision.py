"""Upstream's own vision handlers, through the cache.

Such a handler renders the chat, tokenizes it with its images, and then evaluates it piece by piece
in a context that it has emptied. We run a copy of it whose tokenizing yields no piece, and whose
completion is given our ids instead.
"""

from __future__ import annotations

import copy
import ctypes
from types import SimpleNamespace
from typing import Any

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_chat_format import Llava15ChatHandler, MTMDChatHandler, Qwen25VLChatHandler

from llamaprefix import forking
from llamaprefix.core.tokens import NO_TOKENS
from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.projector import Projector, quiet_like_llama
from llamaprefix.errors import PromptError

_KNOWN = tuple(kind.__call__ for kind in (Llava15ChatHandler, MTMDChatHandler, Qwen25VLChatHandler))
_loading = forking.fork_safe_lock(forking.Order.CACHE)


def is_upstreams(handler: object) -> bool:
    """A subclass counts too, unless it has a `__call__` of its own."""
    return type(handler).__call__ in _KNOWN


class _Overlay:
    """An object with a few of its attributes replaced."""

    def __init__(self, real: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class VisionHandler:
    def __init__(self, handler: Any, lifetime: Lifetime) -> None:
        self._handler = handler
        self._lifetime = lifetime

    def __call__(self, *, llama: StockLlama, **arguments: Any) -> Any:
        projector, prompts = self._projector(llama), []

        def bitmap_of(octets: bytes) -> Any:
            """The handler's own redirects the process's output, which threads can't share."""
            buffer = (ctypes.c_uint8 * len(octets)).from_buffer_copy(octets)
            make = projector.mtmd.mtmd_helper_bitmap_init_from_buf
            if (bitmap := make(projector.ctx, buffer, len(octets), False)) is None:
                raise PromptError("Failed to create bitmap from image bytes")
            return bitmap

        def tokenize(ctx: Any, chunks: Any, text: Any, bitmaps: Any, count: int) -> int:
            prompts.append(projector.tokenize(text, list(bitmaps)))
            return 0

        twin = copy.copy(self._handler)
        twin._mtmd_cpp = _Overlay(projector.mtmd, mtmd_tokenize=tokenize)
        twin._create_bitmap_from_bytes = bitmap_of
        untouched = _Overlay(
            llama,
            reset=lambda: None,
            _ctx=SimpleNamespace(kv_cache_clear=lambda: None),
            n_tokens=0,
            input_ids=NO_TOKENS,
            create_completion=lambda prompt, **rest: llama.create_completion(prompts[0], **rest),
        )
        return twin(llama=untouched, **arguments)

    def _projector(self, llama: StockLlama) -> Projector:
        handler = self._handler
        with _loading:
            handler._init_mtmd_context(llama)
            known: dict[int, Projector] = vars(llama._model).setdefault("prefix_projectors", {})
            if (ctx := handler.mtmd_ctx) not in known:
                known[ctx] = Projector(ctx, llama, handler.clip_model_path, self._lifetime.use)
                quiet_like_llama(known[ctx].mtmd)
            return known[ctx]
