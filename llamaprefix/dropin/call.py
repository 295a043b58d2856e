"""What stock `Llama` keeps in its attributes, kept for each call of the user's instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaprefix.cache.manager import ExternalState
from llamaprefix.core.branch import Handle, next_moment
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix
from llamaprefix.engine.projector import Images
from llamaprefix.engine.protocol import Logits
from llamaprefix.insight.places import Chat
from llamaprefix.model.options import Options
from llamaprefix.report import Report
from llamaprefix.scheduler.reply import Reply
from llamaprefix.scheduler.request import Request


class Scores:
    """Stock's `scores` array, and which rows are filled: a reused token brings no logits."""

    def __init__(self, shape: tuple[int, ...], array: Logits | None = None) -> None:
        self.shape = shape
        self.known: NDArray[np.bool_] = np.zeros(shape[0], np.bool_)
        self.epoch: int | None = None  # None while the rows must serve no later prompt
        self.handed_out = False  # the caller has the array, and may have written to it
        self._tokens: Tokens = np.zeros(shape[0], np.int32)
        if array is not None:
            self.array = array

    @cached_property
    def array(self) -> Logits:
        """It can take gigabytes, and most calls never need it."""
        return np.zeros(self.shape, np.float32)

    def align(self, tokens: Tokens, start: int) -> None:
        """Keep only the rows that also hold for `tokens`, which are unchanged before `start`."""
        same = start + common_prefix(self._tokens[start:], tokens[start:])
        self.known[same:] = False
        self._tokens[start : len(tokens)] = tokens[start:]

    def missing(self, start: int, stop: int) -> NDArray[np.intp]:
        return start + np.flatnonzero(~self.known[start:stop])

    def write(self, start: int, rows: Logits) -> None:
        self.array[start : start + len(rows)] = rows
        self.known[start : start + len(rows)] = True


class Origin(Enum):
    """Where external state came from, which says whether the next call may go on from it."""

    NONE = auto()
    LOADED = auto()  # from `load_state`: while that saves work
    BY_HAND = auto()  # built through `_ctx` outside any request: if the prompt has all of it


@dataclass(eq=False)
class Call:
    """One completion, or one run of low-level calls, as upstream's code sees it.

    It belongs to the thread that is advancing it. The engine loop never reads it.
    """

    options: Options
    input_ids: Tokens = field(default_factory=NO_TOKENS.view)
    n_tokens: int = 0
    scores: Scores = field(default_factory=lambda: Scores((0, 0)))
    sampler: Any = None
    seed: int | None = None
    requires_eval: bool = True

    began: int = field(default_factory=next_moment)  # its tokens are older than a later deletion
    handle: Handle = field(default_factory=Handle)
    images: Images = field(default_factory=dict)  # that `input_ids` has
    evaluated: int = 0  # how far `input_ids` is known to be what was evaluated
    logits: Logits | None = None  # of the token before `evaluated`
    paused: Request | None = None  # that evaluated the last token, and can take the next
    running: bool = False  # a call or a stream is at work on it
    thread: int = 0  # that last advanced it, once the context has been handed out
    opens_generation: bool = False  # the next `eval` is a prompt, read at its last token only
    tokens_left: int | None = None  # that `generate` may go past; 0 once it has refused to
    echoes: bool = False  # the completion reads the logits of its whole prompt

    external: ExternalState | None = None
    origin: Origin = Origin.NONE
    epoch: int = 0  # in which the state was loaded

    unstable: int | None = None  # how much of its prompt's end the chat's next turn will change
    markers: frozenset[int] = frozenset()  # control tokens whose text its reply is to have
    on_sample: Callable[[int, Logits], object] | None = None  # perhaps in the engine loop
    said: list[dict[str, Any]] | None = None  # the messages that the chat goes on with, if parsed
    chat: Chat = field(default_factory=Chat)
    report: Report | None = None
    reply: Reply | None = None
    n_drafted: int = 0
    n_accepted: int = 0

    @property
    def tokens(self) -> Tokens:
        return self.input_ids[: self.n_tokens]
