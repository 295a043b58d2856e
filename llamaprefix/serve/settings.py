"""How a served model is loaded."""

from __future__ import annotations

import ctypes
import platform
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llamaprefix.chat.options import ChatOptions, check_template_kwargs, with_thinking
from llamaprefix.chat.prompter import Prompter
from llamaprefix.chat.render import media
from llamaprefix.chat.render.formats import JinjaFormat, require_plain_format
from llamaprefix.config import CacheConfig, as_config
from llamaprefix.engine.projector import Projector
from llamaprefix.engine.vocabulary import Tokenize, Vocabulary
from llamaprefix.model.loading import load
from llamaprefix.model.model import Model
from llamaprefix.model.tuning import WHOLE_MACHINE, Share
from llamaprefix.serve.query import Query

MAX_QUEUE = 128
MAX_BODY = media.MOST_BYTES + 16 * 2**20  # a chat's images, and its text
_M_ARENA_MAX = -8  # of glibc's malloc.h


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What the operator has chosen for every request."""

    alias: str | None = None  # the model's name
    chat_template: str | None = None
    chat_format: str | None = None
    mmproj: str | None = None  # the projector's file
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    shared: tuple[Query, ...] = ()  # the prefixes to pin for every tenant

    def __post_init__(self) -> None:
        check_template_kwargs(self.template_kwargs)
        require_plain_format(self.chat_format)
        if self.chat_template is not None:
            JinjaFormat(self.chat_template, "", "")

    def prompter(
        self,
        vocabulary: Vocabulary,
        tokenize: Tokenize,
        options: ChatOptions | None = None,
        projector: Projector | None = None,
    ) -> Prompter:
        options = options or ChatOptions()
        kwargs = with_thinking(self.template_kwargs) | with_thinking(options.template_kwargs)
        options = replace(options, template_kwargs=kwargs)
        return Prompter(
            vocabulary,
            tokenize,
            options,
            self.chat_template,
            self.chat_format,
            projector,
            has_placeholders=True,
        )


@dataclass(frozen=True)
class Settings:
    model: str
    llama: dict[str, Any] = field(default_factory=dict)  # arguments of `Llama`
    cache: dict[str, Any] = field(default_factory=dict)  # fields of `CacheConfig`
    tenants: int = 0
    replicas: int = 1  # the most that there may be
    defaults: Defaults = field(default_factory=Defaults)

    @property
    def name(self) -> str:
        return self.defaults.alias or Path(self.model).stem

    def __post_init__(self) -> None:
        as_config(self.cache)

    def load(self, share: Share = WHOLE_MACHINE) -> Model:
        limit_malloc_arenas()
        arguments = {"verbose": False} | self.llama
        fields: dict[str, Any] = {"tune": True} | self.cache
        config = CacheConfig(**fields)
        return load(self.model, config, arguments, share=share, mmproj=self.defaults.mmproj)


def limit_malloc_arenas() -> None:
    """Let the process's threads reuse each other's freed memory. Call it before they start.

    glibc gives threads up to eight arenas for each core, and each keeps the most that it ever
    held. A server would grow as its requests' largest buffers land in one after another.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
