"""A request to the engine loop, and what the loop sends back."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from llamaprefix.cache.reporting import Findings, Prompt
from llamaprefix.core import images
from llamaprefix.core.branch import Handle
from llamaprefix.core.ngrams import Guess
from llamaprefix.core.splicing import MoveState
from llamaprefix.core.stored import Blobs, Piece, Stored
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.projector import Image, Images
from llamaprefix.engine.protocol import Logits
from llamaprefix.errors import MissingImage
from llamaprefix.insight.places import Chat
from llamaprefix.report import Report
from llamaprefix.scheduler.reply import Reply


class NotWorthIt(Exception):
    """Ends a lookahead that would add nothing, or push something of worth out."""


class Status(Enum):
    WAITING = auto()
    PREFETCHING = auto()  # another thread is fetching what its plan needs: saved state, or images
    RUNNING = auto()
    PAUSED = auto()  # its caller has something to do first, and its place is kept for a moment
    PREEMPTED = auto()  # it gave up its place, and waits again
    FINISHED = auto()


@dataclass(slots=True)
class Output:
    """What a request's caller is told after a step."""

    status: Status
    n_computed: int
    tokens: Tokens  # all of the request's, so far
    texts: Sequence[str] = ()  # the chunks of a streamed reply that are now safe to show
    error: BaseException | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Params:
    """What a caller wants done with a request's tokens.

    With `sample` and `reply` it is a whole generation: the loop samples each token and appends it,
    until the reply is finished. Without them it is one `eval`, and its caller gets `logits`.
    """

    images: Images = field(default_factory=dict)  # that the tokens have
    prompt: Prompt | None = None  # set if it starts a request of the user's, which gets a report
    wants_logits: bool = True
    sample: Callable[[Tokens, Logits], int] | None = None
    reply: Reply | None = None
    forced: Callable[[Tokens], list[int]] | None = None  # what a schema says must come next
    drafts_in_caller: bool = False  # it pauses after every step, for its caller to set `guess`
    streams: bool = False  # each chunk of the reply is sent as it comes
    runs_ahead: bool = False  # of its reader, however slow that is
    on_progress: Callable[[int, int], object] | None = None  # a prefill pauses for it
    streams_progress: bool = False  # a prefill sends an output after each chunk, and goes on
    on_rows: Callable[[int, Logits], None] | None = None  # takes the logits of every token
    cancel: threading.Event | None = None


@dataclass(eq=False, slots=True)
class Request:
    """Tokens to make resident, the caller's frozen `params`, and the scheduler's state.

    The caller makes it, and hands it to `EngineLoop.run`. From then on only the scheduler writes to
    it, except while the last output said PAUSED or PREFETCHING. `abort` is always allowed.

    An `eval` that has finished is paused. A caller that samples for itself may `append` a token,
    if it asked for `room`, and run the same request again.
    """

    handle: Handle
    tokens: Tokens  # all of them, from position 0
    limit: int  # the most that may be reused; logits can come only from what is decoded
    params: Params = field(default_factory=Params)
    n_computed: int = 0
    room: int = 0  # for tokens that its caller appends

    # Results.
    outputs: queue.SimpleQueue[Output] = field(default_factory=queue.SimpleQueue)
    logits: Logits | None = None  # of the last token that was decoded, once it has finished
    findings: Findings | None = None
    n_drafted: int = 0
    n_accepted: int = 0
    plan_seconds: float = 0.0
    read_seconds: float = 0.0
    prefill_seconds: float = 0.0

    # What the caller brings from the disk, and from the projector.
    stored: Stored | None = None
    wanted: Sequence[Piece] = ()
    blobs: Blobs = field(default_factory=dict)
    unencoded: Sequence[Image] = ()

    # The scheduler's own.
    status: Status = Status.WAITING
    moves: list[MoveState] = field(default_factory=list)  # that its prefill has yet to reach
    guess: Guess | None = None  # for the next step
    texts: list[str] = field(default_factory=list)  # of this step
    is_aborted: bool = False
    was_admitted: bool = False
    stays_in_pool: bool = False  # llama.cpp keeps refusing state, and so might the mirror's
    thread: int = 0  # of its caller
    arrival: float = 0.0
    submitted: float = 0.0  # when its caller last handed it over
    since: float = 0.0  # when it last began to wait, or was paused
    running_since: float = 0.0
    returns_at_once: bool = True  # its caller came straight back from the last pause

    send: Callable[[Output], None] = field(init=False)  # to `outputs`, unless it has a ticket
    n_prompt: int = field(init=False)
    image_ranges: dict[int, int] = field(init=False)
    _buffer: Tokens = field(init=False)

    def __post_init__(self) -> None:
        """The tokens are copied: a caller that is interrupted may go on to change its own."""
        self.send = self.outputs.put
        self.n_prompt = len(self.tokens)
        self.image_ranges = images.ranges(self.tokens)
        room = self.params.reply.max_tokens if self.params.reply else self.room
        self._buffer = np.empty(self.n_prompt + room, np.int32)
        self._buffer[: self.n_prompt] = self.tokens
        self.tokens = self._buffer[: self.n_prompt]

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.n_computed

    @property
    def may_shift(self) -> bool:
        """Only as it begins, so that its report can say so."""
        prompt = self.params.prompt
        return prompt is not None and prompt.may_shift and self.findings is None

    @property
    def room_to_draft(self) -> int:
        """How many guesses could still be accepted: none unless the loop is generating it."""
        if (reply := self.params.reply) is None or self.n_computed < self.n_prompt:
            return 0
        return reply.max_tokens - reply.n_tokens - 1

    @property
    def is_cancelled(self) -> bool:
        cancel = self.params.cancel
        return self.is_aborted or (cancel is not None and cancel.is_set())

    def image_at(self, start: int) -> Image | None:
        if start not in self.image_ranges:
            return None
        if (image := self.params.images.get(images.key_at(self.tokens, start))) is None:
            raise MissingImage("an image of this prompt is no longer cached; send the chat again")
        return image

    def append(self, token: int) -> None:
        length = len(self.tokens)
        self._buffer[length] = token
        self.tokens = self._buffer[: length + 1]

    def hand_back(self, status: Status) -> None:
        """Give it to its caller, who has something to do before it can go on."""
        self.status = status
        self.send(Output(status, self.n_computed, self.tokens))

    def abort(self) -> None:
        self.is_aborted = True

    def report(self, chat: Chat) -> Report:
        assert self.findings is not None
        return self.findings.for_user(
            chat,
            plan_seconds=self.plan_seconds,
            restore_seconds=self.read_seconds + self.findings.report.restore_seconds,
            decode_seconds=self.prefill_seconds,
        )
