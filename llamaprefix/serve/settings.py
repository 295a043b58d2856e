"""How a served model is loaded."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from joblib import cpu_count

from llamaprefix.chat import media
from llamaprefix.chat.formats import JinjaFormat
from llamaprefix.chat.options import ChatOptions, check_template_kwargs, with_thinking
from llamaprefix.chat.renderer import require_plain_format
from llamaprefix.config import as_config
from llamaprefix.dropin.chat_handler import EventHandler
from llamaprefix.dropin.llama import Llama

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
        """docs/server.md gives the reason for each default."""
        cores = max(1, cpu_count() // self.neighbours)
        threads = self.llama.get("n_threads")
        defaults: dict[str, Any] = {
            "n_ctx": N_CTX,
            "n_threads": max(min(cores, 4), cores // 2),
            "n_threads_batch": threads or cores,
            "n_gpu_layers": 0 if self.cache.get("deterministic") else -1,
            "flash_attn": True,
            "swa_full": bool(self.cache.get("deterministic")),
            "verbose": False,
        }
        given = {name: value for name, value in self.llama.items() if value is not None}
        return Llama(
            self.model,
            prefix_cache={"draft": True, "lookahead": True} | self.cache,
            **defaults | given,
        )
