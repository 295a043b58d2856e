"""Recognising a chat in cached text by its own words, whatever a template put round them.

Tokens would not do: a template writes the date, and options, tools and trimming change the rest.
A chat is known by what its system and its user said. Replies are left out, since templates rewrite
them. In doubt a text counts as the chat's, because deleting too much costs only a miss.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llamaprefix.chat import media, probes
from llamaprefix.chat.trimming import Messages
from llamaprefix.core.targets import Overlap

_LONG = 32  # bytes; a shorter text could be there by chance, so it must be a whole message
_BEFORE, _AFTER = b"\n>]:", b"\n<[}#/"  # what most templates put next to a message
_MOST_PLACES = 256  # bounds the search in text that repeats itself
_LINE_BREAKS = re.compile(rb"\n\n+")
_INSTRUCTIONS = ("system", "developer")
_RULES = probes.RULES.encode()
_PROBE_WORDS = re.compile(f"{probes.RULES}|{probes.QUESTION}|{probes.VALUE}".encode())
_PROBE = [
    probes.said("system", probes.RULES),
    probes.ASKED,
    probes.said("assistant", probes.TEXT),
    probes.said("user", probes.VALUE),
]


class ChatText:
    """One chat's words, as far as the template keeps them in `rendered`.

    `render` gives the text that the template makes of other messages, or none if it refuses them.
    """

    def __init__(
        self, messages: Messages, rendered: bytes, render: Callable[[Messages], bytes]
    ) -> None:
        today = _plain(rendered)
        probe = _plain(render(_PROBE) or render(_PROBE[1:]))
        leading = itertools.takewhile(lambda each: each["role"] in _INSTRUCTIONS, messages)
        rules = [text for each in leading for text in _texts(each) if text in today]
        asked = (each for each in messages if each["role"] == "user")
        questions = [text for each in asked for text in _texts(each) if text in today]
        if questions and probe.find(_RULES) > probe.find(probes.QUESTION.encode()):
            rules = []  # the template moves them to the last question, so they have no fixed place
        self._texts = rules + questions
        self._n_rules = len(rules)
        # The markup that opens a user's turn: after the instructions, and after a reply.
        self._first_opening = _between(probe, probes.RULES, probes.QUESTION)
        self._later_opening = _between(probe, probes.TEXT, probes.VALUE).partition(_RULES)[0]
        beside = list(_PROBE_WORDS.finditer(probe))
        self._before = _BEFORE + b"".join(probe[: word.start()][-1:] for word in beside)
        self._after = _AFTER + b"".join(probe[word.end() :][:1] for word in beside)

    def overlap(self, cached: bytes) -> Overlap:
        """How much of the chat is in `cached`. After a gap, as trimming leaves, it may go on."""
        text, position, n_found = _plain(cached), 0, 0
        for index, wanted in enumerate(self._texts):
            may_count = index == n_found or len(wanted) >= _LONG
            if may_count and (end := self._end_of(wanted, text, position)) is not None:
                position, n_found = end, index + 1
        if n_found == len(self._texts):
            return Overlap.WHOLE if n_found else Overlap.NONE
        rest = text[position:]
        following, *later = self._texts[n_found:]
        if self._stops_within(following, rest, least=1):
            return Overlap.START
        if any(self._stops_within(wanted, rest, least=_LONG) for wanted in later):
            return Overlap.START
        if not n_found:
            return Overlap.NONE
        opening = self._later_opening if n_found > self._n_rules else self._first_opening
        has_another_turn = opening in rest[:-1] if opening else bool(rest.strip())
        return Overlap.NONE if has_another_turn else Overlap.START

    def _begins_a_message(self, text: bytes, at: int) -> bool:
        return at == 0 or text[at - 1] in self._before

    def _end_of(self, wanted: bytes, text: bytes, start: int) -> int | None:
        for at in _places(wanted, text, start):
            end = at + len(wanted)
            is_alone = self._begins_a_message(text, at) and text[end : end + 1] in self._after
            if is_alone or len(wanted) >= _LONG:
                return end
        return None

    def _stops_within(self, wanted: bytes, text: bytes, least: int) -> bool:
        """Whether `text` ends with at least so many of the first bytes of `wanted`."""
        first = max(0, len(text) - len(wanted))
        long = itertools.islice(_places(wanted[:_LONG], text, first), _MOST_PLACES)
        short = range(max(0, len(text) - _LONG + 1), len(text) - least + 1)
        starts = (at for at in short if self._begins_a_message(text, at))
        return any(wanted.startswith(text[at:]) for at in itertools.chain(long, starts))


def _plain(text: bytes) -> bytes:
    """Without what templates trim, or what JSON adds when they quote a message."""
    for escape, meaning in ((rb"\n", b"\n"), (rb"\r", b""), (rb"\t", b"")):
        text = text.replace(escape, meaning)
    return _LINE_BREAKS.sub(b"\n", text.translate(None, b' \t\r"\\'))


def _texts(message: Mapping[str, Any]) -> Iterator[bytes]:
    content = message.get("content")
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        for each in media.PLACE.split(text) if isinstance(text, str) else ():
            yield from filter(None, [_plain(each.strip().encode()).strip()])


def _between(text: bytes, before: str, after: str) -> bytes:
    head, found, _ = text.partition(after.encode())
    return head.rpartition(before.encode())[2] if found and before.encode() in head else b""


def _places(wanted: bytes, text: bytes, start: int) -> Iterator[int]:
    while (start := text.find(wanted, start)) >= 0:
        yield start
        start += 1
