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

from llamaprefix.chat.render import media, probes
from llamaprefix.chat.render.trimming import Messages
from llamaprefix.core.images import keys_of
from llamaprefix.core.targets import Overlap, Target, starting_with
from llamaprefix.core.tokens import Tokens

Render = Callable[[Messages], bytes]  # gives nothing if the template refuses

_LONG = 32  # bytes; a shorter text could be there by chance, so it must be a whole message
_BEFORE, _AFTER = b"\n>]:", b"<[}#/"  # what most templates put next to a message
_MOST_PLACES = 256  # bounds the search in text that repeats itself
_LINE_BREAKS = re.compile(rb"\n\n+")
_INSTRUCTIONS = ("system", "developer")
_PROBE = [
    probes.said("system", probes.RULES),
    probes.ASKED,
    probes.said("assistant", probes.TEXT),
    probes.said("user", probes.VALUE),
]


def chat_target(
    messages: Messages, prefix: Tokens, render: Render, octets: Callable[[Tokens], bytes]
) -> Target:
    """`prefix` is what the chat's prompts start with today, and `octets` gives a path's text."""
    words = ChatText(messages, render(messages) + octets(prefix), render)
    pictures, by_tokens = keys_of(prefix), starting_with(prefix)

    def by_content(path: Tokens) -> Overlap:
        theirs = keys_of(path) if pictures else []
        if theirs and theirs[0] not in pictures:
            return Overlap.NONE
        if theirs and not words.has_questions:
            return Overlap.WHOLE if theirs[: len(pictures)] == pictures else Overlap.START
        return words.overlap(octets(path))

    return (lambda path: max(by_tokens(path), by_content(path))) if len(prefix) else by_content


class Markup:
    """What a template writes between messages, learnt from probe chats."""

    def __init__(self, render: Render) -> None:
        probe, rules = _plain(render(_PROBE) or render(_PROBE[1:])), probes.RULES.encode()
        self.moves_rules = probe.find(rules) > probe.find(probes.QUESTION.encode())  # to the end
        # What opens a turn, from the end of the message before it.
        self.first_question = _between(probe, probes.RULES, probes.QUESTION)
        self.reply = _between(probe, probes.QUESTION, probes.TEXT)
        self.question = _between(probe, probes.TEXT, probes.VALUE).partition(rules)[0]
        called = _plain(render(probes.answered(probes.calling())))
        result = _between(called, probes.QUESTION, probes.RESULT)
        self.result = result[result.rfind(self.question) :] if self.question in result else b""

        words = "|".join([probes.RULES, probes.QUESTION, probes.VALUE]).encode()
        found = list(re.finditer(words, probe))
        self._before = _BEFORE + b"".join(probe[: word.start()][-1:] for word in found)
        self._after = _AFTER + b"".join(probe[word.end() :].lstrip()[:1] for word in found)

    def begins_message(self, text: bytes, at: int) -> bool:
        return at == 0 or text[at - 1] in self._before

    def ends_message(self, text: bytes, at: int) -> bool:
        return text[at : at + 2].lstrip()[:1] in self._after

    def count_questions(self, text: bytes) -> int:
        """Many templates write a tool's result as a user's turn. Most then mark it as well."""
        marked = text.count(self.result) if self.result not in (b"", self.question) else 0
        return text[:-1].count(self.question) - marked


class ChatText:
    """One chat's texts: its instructions, and then its questions, as far as `rendered` has them."""

    def __init__(self, messages: Messages, rendered: bytes, render: Render) -> None:
        self._markup = markup = Markup(render)
        today = _plain(rendered)
        leading = list(itertools.takewhile(lambda each: each["role"] in _INSTRUCTIONS, messages))
        rules = [text for each in leading for text in _texts(each) if text in today]
        questions: list[bytes] = []
        wordless = [0]  # before the first question and after each: other turns that look like one
        for message in messages[len(leading) :]:
            own = [t for t in _texts(message) if t in today] if message["role"] == "user" else []
            is_result = message["role"] in ("tool", "function")
            if own:
                questions += own
                wordless += [0] * len(own)
            elif message["role"] != "assistant":
                wordless[-1] += not is_result or markup.result == markup.question

        self.has_questions = bool(questions)
        # The instructions alone would stand for every other chat that has them, too.
        are_enough = len(leading) == len(messages)
        if not (are_enough or (questions and not markup.moves_rules)):
            rules = []
        self._texts = rules + questions
        self._n_rules = len(rules)
        self._wordless = wordless

    def overlap(self, cached: bytes) -> Overlap:
        """How much of the chat is in `cached`. A doubtful match is a `START`, and spares pins."""
        if not self._texts:
            return Overlap.NONE
        text = _plain(cached)
        position, n_found, is_sure = self._follow(text, 0, 0)
        if n_found == len(self._texts):
            return Overlap.WHOLE if is_sure else Overlap.START
        is_ours = self._goes_no_further(text[position:], n_found)
        is_ours = is_ours or self._has_a_later_part(text, has_rules=n_found >= self._n_rules)
        return Overlap.START if is_ours else Overlap.NONE

    def _follow(self, text: bytes, position: int, index: int) -> tuple[int, int, bool]:
        """Find the texts in turn, from that one on.

        Returns where the last ends, the index of the next, and whether each question stood alone.
        """
        is_sure = True
        while index < len(self._texts):
            if (end := self._end_of(self._texts[index], text, position)) is None:
                break
            is_sure &= index < self._n_rules or self._markup.ends_message(text, end)
            position, index = end, index + 1
        return position, index, is_sure

    def _goes_no_further(self, rest: bytes, n_found: int) -> bool:
        """Whether what follows that many texts is a reply or part of the next, and no other's."""
        if n_found == len(self._texts) or self._stops_within(self._texts[n_found], rest, least=1):
            return True
        markup = self._markup
        if n_found > self._n_rules and markup.question:
            return markup.count_questions(rest) <= self._wordless[n_found - self._n_rules]
        if n_found and markup.first_question:
            return markup.first_question not in rest[:-1]
        return n_found > 0 and not rest.strip()

    def _has_a_later_part(self, text: bytes, *, has_rules: bool) -> bool:
        """Whether it opens with any question of ours, as when trimmed or under other rules."""
        first_turn = text.partition(self._markup.reply)[0] if self._markup.reply else text
        for index in range(self._n_rules, len(self._texts)):
            if first_turn == text and self._stops_within(self._texts[index], text, least=_LONG):
                return True
            if (end := self._end_of(self._texts[index], first_turn, 0)) is not None:
                position, n_found, _ = self._follow(text, end, index + 1)
                is_telling = has_rules or sum(map(len, self._texts[index:n_found])) >= _LONG
                if is_telling and self._goes_no_further(text[position:], n_found):
                    return True
        return False

    def _end_of(self, wanted: bytes, text: bytes, start: int) -> int | None:
        for at in _places(wanted, text, start):
            end = at + len(wanted)
            ends = self._markup.ends_message(text, end) or text[end : end + 1] == b"\n"
            if len(wanted) >= _LONG or (ends and self._markup.begins_message(text, at)):
                return end
        return None

    def _stops_within(self, wanted: bytes, text: bytes, least: int) -> bool:
        """Whether `text` ends with at least so many of the first bytes of `wanted`."""
        first = max(0, len(text) - len(wanted))
        long = _places(wanted[:_LONG], text, first) if len(wanted) >= _LONG else ()
        short = range(max(0, len(text) - _LONG + 1), len(text) - least + 1)
        starts = itertools.chain(
            itertools.islice(long, _MOST_PLACES),
            (at for at in short if self._markup.begins_message(text, at)),
        )
        return any(wanted.startswith(text[at:]) for at in starts)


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
            yield from filter(None, [_plain(each.strip().encode(errors="replace")).strip()])


def _between(text: bytes, before: str, after: str) -> bytes:
    head, found, _ = text.partition(after.encode())
    return head.rpartition(before.encode())[2] if found and before.encode() in head else b""


def _places(wanted: bytes, text: bytes, start: int) -> Iterator[int]:
    while (start := text.find(wanted, start)) >= 0:
        yield start
        start += 1
