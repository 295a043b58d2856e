"""One call of `eval`: a list of tokens to make resident, and how far that has got."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from llamaprefix.core.tokens import Tokens
from llamaprefix.diagnosis import Diagnosis
from llamaprefix.engine.context import Logits
from llamaprefix.insight.causes import Evidence, diagnose
from llamaprefix.insight.places import Chat
from llamaprefix.report import Report


class Cancelled(BaseException):
    """Ends a request that nobody waits for. No chat handler catches a BaseException."""


@dataclass(eq=False, kw_only=True, slots=True)
class Job:
    tokens: Tokens  # all of them, from position 0
    limit: int  # the most that may be reused; logits can come only from what is decoded
    position: int = 0  # how many the request has had evaluated
    is_prompt: bool = False  # it starts a request, and gets a report and checkpoints
    is_request: bool = True  # it is no warm-up: it wants logits, counts, and may shift
    reuse: bool = True
    stable: int = 0  # where the next turn of its chat will part from it, if that is known
    on_rows: Callable[[int, Logits], None] | None = None  # takes the logits of every token
    on_progress: Callable[[int, int], object] | None = None
    cancel: threading.Event | None = None

    began: float = field(default_factory=time.monotonic)
    logits: Logits | None = None  # of the last token
    report: Report | None = None
    evidence: Evidence | None = None
    decode_seconds: float = 0.0
    admissions: int = 0
    was_cut: bool = False  # it is a remembered chat with a part cut out
    stops: dict[int, bool] = field(default_factory=dict)  # checkpoints to keep; True if spare

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.position

    @property
    def awaits_report(self) -> bool:
        return self.is_prompt and self.report is None

    def final_report(self, chat: Chat) -> Report:
        assert self.report is not None
        report = replace(self.report, dropped_messages=chat.dropped)
        if self.evidence is None:
            return report._diagnosed_by(Diagnosis)
        return report._diagnosed_by(partial(diagnose, self.report, self.evidence, chat))

    def check_cancelled(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise Cancelled
