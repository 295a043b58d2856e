"""One request to generate, and what comes back for it, in no protocol's words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from llamaprefix.chat.events import Event, Json
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.renderer import Breakpoint

Prompt = str | list[int]


@dataclass(frozen=True, kw_only=True)
class Query:
    """It has `messages` or `prompts`. It is plain data, so it can travel to a replica."""

    messages: list[Json] | None = None
    prompts: tuple[Prompt, ...] = ()
    tools: list[Json] | None = None
    options: ChatOptions = field(default_factory=ChatOptions)
    sampling: Json = field(default_factory=dict)  # arguments of `create_completion`
    seed: int | None = None
    n: int = 1  # choices for each prompt
    n_top: int | None = None  # the likeliest tokens to list beside each, or None for no logprobs
    echo: bool = False
    streams: bool = False
    salt: str | None = None
    reuse: bool = True
    store: bool = True
    breakpoints: tuple[Breakpoint, ...] = ()
    retains: bool = False
    parses_calls: bool = False  # its client sends a call's arguments back as an object, not as text
    prompt_field: str = "messages"  # what the protocol calls it, for errors

    @property
    def n_choices(self) -> int:
        return self.n * max(1, len(self.prompts))

    @property
    def has_images(self) -> bool:
        return any("images" in message for message in self.messages or ())

    @property
    def is_heavy(self) -> bool:
        """Whether it is sure to take long to prepare: it has images, or needs a grammar."""
        is_strict = any(tool["function"].get("strict") for tool in self.tools or ())
        is_forced = self.options.schema is not None or self.options.tool_choice.mode == "required"
        return self.has_images or is_strict or is_forced

    def prompt_of(self, choice: int) -> list[Json] | Prompt:
        return self.messages or self.prompts[choice // self.n]


class Accepted(NamedTuple):
    """Nothing is wrong with the request. It comes before any prefill, and may come again."""


class Progress(NamedTuple):
    done: int
    total: int


class Said(NamedTuple):
    choice: int
    events: list[Event]  # a choice's last ends with `Finish`


Update = Accepted | Progress | Said
