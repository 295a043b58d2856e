"""What the cache tells its users."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from llamaprefix.diagnosis import Diagnosis
from llamaprefix.errors import StateError


class Reason(StrEnum):
    """Why a request reused no more than it did."""

    HIT = "hit"
    EXTENDED = "extended"
    DIVERGED = "diverged"
    NEW = "new"
    NO_CHECKPOINT = "no_checkpoint"
    LOGITS_NEEDED = "logits_needed"
    REUSE_OFF = "reuse_off"
    CANNOT_SHIFT = "cannot_shift"


_BECAUSE = {
    Reason.HIT: "the whole prompt was cached",
    Reason.EXTENDED: "the rest is new text after a cached prefix",
    Reason.DIVERGED: (
        "at token {matched_tokens} the prompt has {prompt_text!r} where the cache has "
        "{cached_text!r}"
    ),
    Reason.NEW: "nothing cached starts like this prompt",
    Reason.NO_CHECKPOINT: (
        "{matched_tokens} tokens matched, but this model resumes only from a checkpoint "
        "and had no later one"
    ),
    Reason.LOGITS_NEEDED: "the request reads the logits of the rest, which are not cached",
    Reason.REUSE_OFF: "reuse is turned off",
    Reason.CANNOT_SHIFT: (
        "the prompt has cached text after an edit at token {matched_tokens}, "
        "but this request can't shift: {cannot_shift}"
    ),
}


class _Diagnosable:
    """What a diagnosis needs is no field, so that a report stays plain data."""

    __slots__ = ("_diagnose",)
    _diagnose: Callable[[], Diagnosis]

    def diagnose(self) -> Diagnosis:
        """The cause of the miss, and its cure. The work is done now, so ask soon."""
        if not hasattr(self, "_diagnose"):
            raise StateError("a copy of a report can't be diagnosed; ask the original")
        return self._diagnose()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


def with_diagnosis(report: Report, diagnose: Callable[[], Diagnosis]) -> Report:
    object.__setattr__(report, "_diagnose", diagnose)
    return report


@dataclass(frozen=True, kw_only=True)
class Report(_Diagnosable):
    """How one prompt was served, or would be. `str()` gives a sentence for a person."""

    prompt_tokens: int
    matched_tokens: int
    reason: Reason
    engine_tokens: int = 0
    ram_tokens: int = 0
    disk_tokens: int = 0
    shift_tokens: int = 0
    lookahead_tokens: int = 0
    approximate: bool = False
    cannot_shift: str = ""
    prompt_text: str = ""
    cached_text: str = ""
    dropped_messages: tuple[int, ...] = ()
    plan_seconds: float = 0.0
    restore_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def cached_tokens(self) -> int:
        return self.engine_tokens + self.ram_tokens + self.disk_tokens + self.shift_tokens

    @property
    def decoded_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    def __str__(self) -> str:
        sources = {
            "in the engine": self.engine_tokens,
            "from RAM": self.ram_tokens,
            "from disk": self.disk_tokens,
            "shifted": self.shift_tokens,
            "of them decoded ahead": self.lookahead_tokens,
        }
        notes = [f"{count:,} {source}" for source, count in sources.items() if count]
        if self.approximate:
            notes.append("approximate")
        detail = f" ({', '.join(notes)})" if notes else ""
        because = _BECAUSE[self.reason].format_map(vars(self))
        if self.dropped_messages:
            because += f"; the oldest {len(self.dropped_messages)} messages were dropped to fit"
        counts = f"{self.cached_tokens:,} of {self.prompt_tokens:,}"
        return f"Reused {counts} prompt tokens{detail}: {because}."


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals for the whole cache since the model was loaded, and what each tier holds now."""

    hits: int
    misses: int
    evictions: int
    entries: int
    cached_tokens: int
    decoded_tokens: int
    engine_tokens: int
    engine_capacity: int
    memory_bytes: int
    memory_capacity: int
    disk_bytes: int
    disk_capacity: int
    draft_tokens: int = 0
    accepted_tokens: int = 0
    lookahead_tokens: int = 0
    shift_tokens: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that were reused."""
        return self.cached_tokens / max(1, self.cached_tokens + self.decoded_tokens)


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely the model finds one continuation of a prompt."""

    logprob: float
    token_logprobs: tuple[float, ...]
    is_greedy: bool  # greedy decoding would have written it


@dataclass(frozen=True)
class Cell:
    """One used cell of the engine's pool."""

    token: int
    position: int
    sequences: frozenset[int]
