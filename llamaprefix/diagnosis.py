"""Why a request decoded tokens that it need not have, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    NONE = "none"
    CHANGING_VALUE = "changing_value"
    REORDERED_TOOLS = "reordered_tools"
    CHANGED_TOOLS = "changed_tools"
    REWRITTEN_HISTORY = "rewritten_history"
    RETOKENIZED = "retokenized"
    TRIMMED_HISTORY = "trimmed_history"
    EVICTED = "evicted"
    NO_CHECKPOINT = "no_checkpoint"
    REORDERED_PASSAGES = "reordered_passages"


_WORDS = {
    Cause.CHANGING_VALUE: (
        "a value changes ahead of text that doesn't",
        "Move what changes, such as a clock, to the end of the last message.",
    ),
    Cause.REORDERED_TOOLS: ("the same tools come in another order", "Sort the tools by name."),
    Cause.REORDERED_PASSAGES: (
        "the same passages come in another order",
        "Keep passages in one order, such as by their ids, and put those that change last.",
    ),
    Cause.CHANGED_TOOLS: ("the list of tools has changed", "Send the same tools every time."),
    Cause.REWRITTEN_HISTORY: (
        "an earlier reply is rendered differently now that it is history",
        "Send replies back unchanged, with their thoughts. Where the template rewrites them, "
        "lookahead decodes that while idle.",
    ),
    Cause.RETOKENIZED: (
        "the same text has other tokens than the model wrote it with",
        "Turn lookahead on, which decodes it while idle, or pass the prompt as token ids.",
    ),
    Cause.TRIMMED_HISTORY: (
        "earlier messages were dropped, which moves all that follows",
        "Drop many turns at once and seldom, as overflow='trim' does (--trim on the server), or "
        "set shift=True (--shift).",
    ),
    Cause.EVICTED: (
        "it was cached, but evicted for the {budget} budget",
        "Raise {budget} (--{option} on the server).",
    ),
    Cause.NO_CHECKPOINT: (
        "it matched, but this model resumes only from a checkpoint",
        "Warm or pin the shared prefix (--shared-prompt on the server), and leave room in ram for "
        "checkpoints.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """`str()` gives the cause and the cure for a person, with any quoted text escaped."""

    cause: Cause = Cause.NONE
    lost_tokens: int = 0
    message: int | None = None
    role: str | None = None
    prompt_text: str = ""
    cached_text: str = ""
    budget: str | None = None
    shift_saves: int = 0
    across_chats_saves: int = 0

    @property
    def cure(self) -> str:
        option = str(self.budget).replace("_", "-")
        return _WORDS.get(self.cause, ("", ""))[1].format(budget=self.budget, option=option)

    @property
    def because(self) -> str:
        """The cause in words. It quotes nothing of the prompt."""
        where = "" if self.message is None else f"in message {self.message} ({self.role!r}), "
        return where + _WORDS[self.cause][0].format(budget=self.budget)

    @property
    def savings(self) -> str:
        """What each level of `shift` would reuse in spite of the cause, if either would any."""
        levels = {
            "shift=True (--shift)": self.shift_saves,
            "shift='across_chats' (--shift-across-chats)": self.across_chats_saves,
        }
        saved = [f"{level} would save {count:,} tokens" for level, count in levels.items() if count]
        return f"If approximate state will do, {', and '.join(saved)}." if saved else ""

    def __str__(self) -> str:
        if self.cause is Cause.NONE:
            return "No lost reuse was found."
        quotes = ""
        if self.cached_text:
            quotes = (
                f" The prompt has {self.prompt_text!r} where the cache has {self.cached_text!r}."
            )
        lost = f"Lost {self.lost_tokens:,} tokens: {self.because}."
        return f"{lost}{quotes} {self.cure} {self.savings}".rstrip()
