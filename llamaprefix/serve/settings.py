"""How a served model is loaded."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from llamaprefix.chat import media
from llamaprefix.chat.formats import JinjaFormat
from llamaprefix.chat.options import ChatOptions, check_template_kwargs, with_thinking
from llamaprefix.chat.renderer import require_plain_format
from llamaprefix.config import as_config
from llamaprefix.dropin.chat_handler import EventHandler
from llamaprefix.dropin.llama import Llama
from llamaprefix.engine.identity import USUAL
from llamaprefix.serve.request import Request
from llamaprefix.serve.tuning import TunedLlama, default_arguments, limit_malloc_arenas

log = logging.getLogger("llamaprefix.misses")

N_CTX, MAX_QUEUE = 8192, 128
_LEAST_BODY, _TOKEN_BYTES = 256 * 1024, 64


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What the operator has chosen for every request."""

    alias: str | None = None  # the model's name
    chat_template: str | None = None
    mmproj: str | None = None  # the projector's file
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    shared: tuple[Request, ...] = ()  # the prefixes to pin for every tenant

    def __post_init__(self) -> None:
        check_template_kwargs(self.template_kwargs)
        if self.chat_template is not None:
            JinjaFormat(self.chat_template, "", "")

    def handler(self, options: ChatOptions | None = None) -> EventHandler:
        options = options or ChatOptions()
        kwargs = with_thinking(self.template_kwargs) | with_thinking(options.template_kwargs)
        return EventHandler(
            replace(options, template_kwargs=kwargs), self.chat_template, self.mmproj
        )


@dataclass(frozen=True)
class Settings:
    model: str
    llama: dict[str, Any] = field(default_factory=dict)  # arguments of `Llama`
    cache: dict[str, Any] = field(default_factory=dict)  # fields of `CacheConfig`
    tenants: int = 0
    neighbours: int = 1  # replicas that share the host's cores
    defaults: Defaults = field(default_factory=Defaults)

    def __post_init__(self) -> None:
        as_config(self.cache)
        require_plain_format(self.llama.get("chat_format"))

    @property
    def n_ctx(self) -> int:
        return int(self.llama.get("n_ctx", N_CTX))

    @property
    def max_body(self) -> int:
        images = media.MOST_BYTES if self.defaults.mmproj else 0
        return max(_LEAST_BODY, _TOKEN_BYTES * self.n_ctx) + images

    def load(self) -> Llama:
        limit_malloc_arenas()
        given = {name: value for name, value in self.llama.items() if value is not None}
        is_exact = bool(self.cache.get("deterministic"))
        chosen = default_arguments(given, neighbours=self.neighbours, is_exact=is_exact)
        arguments = chosen | {"n_ctx": N_CTX} | given
        cache = {"draft": True, "lookahead": True} | self.cache
        llm = TunedLlama(self.model, prefix_cache=cache, **arguments)
        if "flash_attn" in given or not _is_stored_without_flash(llm):
            return llm
        llm.close()
        log.warning("so flash attention is off; --flash-attn would leave that state unused")
        return TunedLlama(self.model, prefix_cache=cache, **arguments | {"flash_attn": False})


def _is_stored_without_flash(llm: Llama) -> bool:
    """As `warm` and the library store it by default."""
    backend = llm._prefix_loaded.backend
    writer = backend.manager.writer if backend and not backend.config.deterministic else None
    return writer is not None and {"flash_attn_type": 0} in writer.disk.other_settings(USUAL)
