"""Telling the cause of a miss from the prompt and what the cache held in its place."""

from __future__ import annotations

import bisect
import codecs
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from llamaprefix.core import images
from llamaprefix.core.memory import Dense
from llamaprefix.core.sources import Source, likely_prompt_end
from llamaprefix.core.splicing import Splice
from llamaprefix.core.tokens import Tokens
from llamaprefix.diagnosis import Cause, Diagnosis
from llamaprefix.insight import places
from llamaprefix.insight.overlap import Overlap, is_reordered, likeliest, overlap
from llamaprefix.insight.places import Chat
from llamaprefix.report import Reason, Report

_LEAST_LOST = 16
_LEAST_REPEAT = 48  # two new conversations may share a sentence
_SAME_TEXT = 16  # tokens; a template's markup alone can agree for half as many
_QUOTED = 40  # characters on each side
_LOOK_BACK = 256  # characters
_BEGUN_ALIKE = (Cause.CHANGING_VALUE, Cause.REORDERED_PASSAGES)


class Reader(Protocol):
    def text(self, tokens: Tokens) -> str: ...
    def octets(self, tokens: Tokens) -> bytes: ...
    def turns(self, tokens: Tokens) -> list[bytes]: ...
    def ends_a_turn(self, tokens: Tokens) -> bool:
        """Whether any of the tokens does."""


class Others(Protocol):
    def onward(self) -> list[Tokens]:
        """How cached paths go on from where the match ended."""

    def just_before(self, prompt: Tokens) -> dict[int, list[Tokens]]:
        """The same for each fork in the last few tokens of the match, by its position."""


@dataclass(frozen=True)
class Evidence:
    """Making it does no work. All of it is from the request's own namespace."""

    prompt: Tokens
    others: Others
    once_held: int  # how much of the prompt an earlier request had left in the cache
    budget: str  # the one that would have evicted it
    reader: Reader
    can_shift: bool  # as far as the model's kind of memory says


def diagnose(report: Report, evidence: Evidence, chat: Chat) -> Diagnosis:
    if report.reason in (Reason.REUSE_OFF, Reason.LOGITS_NEEDED) or report.decoded_tokens <= 1:
        return Diagnosis()
    if report.shift_tokens:
        return Diagnosis()
    matched, found = report.matched_tokens, []
    if (evicted := evidence.once_held - matched) >= _LEAST_LOST:
        found.append(Diagnosis(cause=Cause.EVICTED, lost_tokens=evicted, budget=evidence.budget))
    else:
        found.append(_of_parting(evidence, matched, evidence.others.onward(), chat))
        if len(evidence.prompt) - matched >= _LEAST_REPEAT:
            found += _of_earlier_partings(evidence, matched, chat)
    if (skipped := matched - report.cached_tokens) >= _LEAST_LOST:
        text = evidence.reader.text(evidence.prompt)
        offset = len(evidence.reader.text(evidence.prompt[:matched]))
        unkept = Diagnosis(cause=Cause.NO_CHECKPOINT, lost_tokens=skipped)
        found.append(_located(unkept, chat, places.message_at(chat, text, offset).message))
    return max(found, key=lambda diagnosis: diagnosis.lost_tokens, default=Diagnosis())


def _of_earlier_partings(evidence: Evidence, matched: int, chat: Chat) -> list[Diagnosis]:
    """A clock, or a passage's number, matches its first digits in some unrelated request."""
    forks, prompt = evidence.others.just_before(evidence.prompt), evidence.prompt
    best = likeliest(prompt[matched:], (path for paths in forks.values() for path in paths))
    return [
        replace(found, lost_tokens=min(found.lost_tokens, len(prompt) - matched))
        for position, paths in forks.items()
        if any(path is best for path in paths)
        and (found := _of_parting(evidence, position, paths, chat)).cause in _BEGUN_ALIKE
    ]


def _of_parting(evidence: Evidence, matched: int, paths: list[Tokens], chat: Chat) -> Diagnosis:
    reader, ours = evidence.reader, evidence.prompt[matched:]
    if (theirs := likeliest(ours, paths)) is None:
        return Diagnosis()
    common, decoder = overlap(ours, theirs), codecs.getincrementaldecoder("utf-8")("replace")
    shared = decoder.decode(reader.octets(evidence.prompt[:matched]))
    begun, _ = decoder.getstate()  # they may part in the middle of a character
    our_text, their_text = (
        (begun + reader.octets(t)).decode(errors="replace") for t in (ours, theirs)
    )
    index, start = places.message_at(chat, shared + our_text, len(shared))
    message = None if index is None else chat.messages[index]
    is_reply = places.field_of(message, "role") == "assistant"
    is_repeat = common.together >= _LEAST_REPEAT and common.tokens >= common.ours
    is_moved = common.together >= _LEAST_REPEAT and is_reordered(ours, theirs)
    is_in_tools = not is_reply and places.is_in_tools(chat, shared + our_text, len(shared))
    before, lost = shared[-_LOOK_BACK:], common.tokens

    if _is_same_text(reader, ours, theirs):
        cause, lost = Cause.RETOKENIZED, max(lost, min(len(ours), len(theirs), _SAME_TEXT))
    elif (
        is_repeat
        and not is_reply
        and places.are_tools_reordered(chat, before + our_text, before + their_text)
    ):
        cause, index = Cause.REORDERED_TOOLS, None
    elif is_moved and not is_reply and not is_in_tools:
        cause = Cause.REORDERED_PASSAGES
    elif is_repeat and _is_cut(reader, ours, theirs, common, is_chat=bool(chat.messages)):
        cause = Cause.TRIMMED_HISTORY
    elif is_repeat and is_in_tools:
        cause, index = Cause.CHANGED_TOOLS, None
    elif is_reply and places.was_written(message, shared[start:] + _rest_of_turn(reader, theirs)):
        cause, lost = Cause.REWRITTEN_HISTORY, max(lost, 1)
    elif is_repeat:
        cause = Cause.REWRITTEN_HISTORY if is_reply else Cause.CHANGING_VALUE
    else:
        return Diagnosis()
    diagnosis = Diagnosis(
        cause=cause,
        lost_tokens=lost,
        prompt_text=shared[-_QUOTED:] + our_text[:_QUOTED],
        cached_text=shared[-_QUOTED:] + their_text[:_QUOTED],
    )
    if evidence.can_shift:
        diagnosis = _with_savings(
            diagnosis, evidence, np.concatenate([evidence.prompt[:matched], theirs]), matched
        )
    return _located(diagnosis, chat, index)


def _with_savings(found: Diagnosis, evidence: Evidence, cached: Tokens, matched: int) -> Diagnosis:
    """What each level of shift would move from that text, if checkpoints are no obstacle."""
    prompt = evidence.prompt
    if images.has_any(prompt):
        return found
    sources = [Source(cached, likely_prompt_end(cached, evidence.reader.ends_a_turn))]
    own, across = (
        sum(m.length for m in Splice(sources, level).moves(prompt, matched, len(prompt), Dense()))
        for level in (False, True)
    )
    return replace(found, shift_saves=own, across_chats_saves=across)


def _rest_of_turn(reader: Reader, tokens: Tokens) -> str:
    end = bisect.bisect(range(len(tokens)), False, key=lambda n: reader.ends_a_turn(tokens[:n]))
    return reader.text(tokens[:end])


def _is_same_text(reader: Reader, ours: Tokens, theirs: Tokens) -> bool:
    """A prompt that merely stops or goes on in the middle of a token is not."""
    if min(len(ours), len(theirs)) < 2:
        return False
    short, long = sorted((reader.octets(each[:_SAME_TEXT]) for each in (ours, theirs)), key=len)
    return long.startswith(short)


def _is_cut(
    reader: Reader, ours: Tokens, theirs: Tokens, common: Overlap, *, is_chat: bool
) -> bool:
    if is_chat and reader.ends_a_turn(theirs):
        ends = (
            reader.ends_a_turn(theirs[: common.theirs]),
            reader.ends_a_turn(ours[: common.ours]),
        )
        return ends == (True, False)
    return common.ours <= _LEAST_LOST and common.theirs - common.ours >= _LEAST_REPEAT


def _located(diagnosis: Diagnosis, chat: Chat, index: int | None) -> Diagnosis:
    if index is None:
        return diagnosis
    return replace(
        diagnosis, message=index, role=str(places.field_of(chat.messages[index], "role"))
    )
