"""What stock `Llama` keeps in its attributes, kept for each request instead."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.branch import Cursor
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix
from llamaprefix.engine.context import Logits
from llamaprefix.insight.places import Chat
from llamaprefix.report import Report
from llamaprefix.runtime.guard import Guest
from llamaprefix.runtime.options import Options


class Scores:
    """Stock's `scores` array, and which rows are filled: a reused token brings no logits."""

    def __init__(self, array: Logits) -> None:
        self.array = array
        self.known: NDArray[np.bool_] = np.zeros(len(array), np.bool_)
        self.epoch: int | None = None  # None while the rows must serve no later prompt
        self.handed_out = False  # the caller has the array, and may have written to it
        self._tokens: Tokens = np.zeros(len(array), np.int32)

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


class Bequest(Enum):
    """Whether the next request may go on from a guest's state."""

    NONE = auto()
    LOADED = auto()  # from `load_state`: while that saves work
    BY_HAND = auto()  # built through `_ctx` outside any request: if the prompt has all of it


@dataclass(eq=False)
class Request:
    options: Options
    input_ids: Tokens = field(default_factory=NO_TOKENS.view)
    n_tokens: int = 0
    scores: Scores = field(default_factory=lambda: Scores(np.empty((0, 0), np.float32)))
    sampler: Any = None
    seed: int | None = None
    requires_eval: bool = True

    cursor: Cursor = field(default_factory=Cursor)
    evaluated: int = 0  # how far `input_ids` is known to be what was evaluated
    logits: Logits | None = None  # of the token before `evaluated`
    sampled: int = 0  # the token that it last sampled
    running: bool = False  # a call or a stream is at work on it
    opens_generation: bool = False  # the next `eval` is a prompt, read at its last token only
    echoes: bool = False  # the completion reads the logits of its whole prompt

    guest: Guest | None = None
    bequest: Bequest = Bequest.NONE
    epoch: int = 0  # in which the state was loaded

    stable: int = 0
    chat: Chat = field(default_factory=Chat)
    report: Report | None = None

    @property
    def tokens(self) -> Tokens:
        return self.input_ids[: self.n_tokens]
