"""Learning how a model writes, from what its chat template makes of probe messages.

The template is the specification: a model was trained on what it renders. A probe's words are
found again in the result, and what stands between two of them is a marker. No model is named,
but for the few cases at the end where models are known to depart from their templates.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llamaprefix.chat.events import Json, as_message
from llamaprefix.chat.parse.markers import Marker, Slot, is_tag, shared_atoms
from llamaprefix.chat.parse.parser import Parser
from llamaprefix.chat.parse.syntax import After, CallForm, Keyed, Start, Syntax, Thoughts, Value
from llamaprefix.chat.render import probes
from llamaprefix.chat.render.probes import (
    ASKED,
    KEY,
    NAME,
    NEXT_KEY,
    TEXT,
    THOUGHT,
    VALUE,
    calling,
    said,
)
from llamaprefix.chat.render.template import Template

_SLOTS = dict.fromkeys((NAME, probes.NEXT_NAME), Slot.NAME)
_SLOTS |= dict.fromkeys((probes.ID, probes.NEXT_ID), Slot.ID) | {KEY: Slot.KEY, NEXT_KEY: Slot.KEY}
_LATE_SLOTS = _SLOTS | {NAME: Slot.LATE_NAME, probes.ID: Slot.LATE_ID}
_NUMBER = 7171
_SAMPLES = {"boolean": True, "null": None, "array": [1], "object": {"a": 1}}
_NESTED = {KEY: VALUE, NEXT_KEY: {"a": [1, True, "b"]}}
_LONGEST_END = 24  # atoms; past that it is the opening of a further turn


def learn(template: Template) -> Syntax:
    """Its `forms` are empty if the template has no calls, or none that we can read."""
    if not template.format.source:
        return Syntax()
    with contextlib.suppress(ValueError):  # a word of a probe was not found
        return _Learner(template).syntax()
    return Syntax()


def with_json_calls(syntax: Syntax) -> Syntax:
    """For a template with no calls of its own: the bare form, which a grammar can still force."""
    bare, *others = _json_forms(syntax.text_end)
    return replace(syntax, forms=(replace(bare, is_native=True), *others))


class _Learner:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._prompt = self._turn([], add_generation_prompt=True)
        answer = said("assistant", TEXT)
        replies = (answer, answer | {"reasoning_content": THOUGHT}, calling())
        turns = [self._turn([reply]) for reply in (*replies, calling(reasoning_content=THOUGHT))]
        self._header = shared_atoms(self._prompt, *filter(None, turns))  # before any reply
        self._thoughts: Thoughts | None = None
        self._thoughts = self._learn_thoughts()

    def syntax(self) -> Syntax:
        before, after = self._reply(said("assistant", TEXT)).split(TEXT)
        openings = {After.PROMPT: self._without_thought(Marker.of(before))}
        thinking = self._reply(said("assistant", TEXT, reasoning_content=THOUGHT))
        if THOUGHT in thinking:
            openings[After.THOUGHT] = self._after_thought(_between(thinking, THOUGHT, TEXT))
        elif self._thoughts:
            openings[After.THOUGHT] = openings[After.PROMPT] or Marker.of("\n\n")
        end = self._end(Marker.of(after))
        end = end if str(end).strip().startswith(("<", "[")) else Marker()
        syntax = Syntax(self._thoughts, openings, self._other_text_openings(), end)
        if self._template.writes_calls:
            with contextlib.suppress(ValueError):
                return self._checked(syntax, self._learn_form())
        elif self._template.lists_tools and "<tool_call>" in self._template.format.source:
            tagged = [form for form in _json_forms(end) if After.TEXT in form.openings]
            return replace(syntax, forms=(replace(tagged[0], is_native=True), *_json_forms(end)))
        return syntax

    def _turn(self, replies: list[Json], **variables: Any) -> Marker:
        """All that follows the question."""
        text = self._template.probe([ASKED, *replies], **variables)
        return Marker.of(text.rpartition(probes.QUESTION)[2])

    def _reply(self, message: Json) -> str:
        return str(self._turn([message]).tail(self._header))

    def _learn_thoughts(self) -> Thoughts | None:
        with_text = self._reply(said("assistant", TEXT, reasoning_content=THOUGHT))
        with_call = self._reply(calling(reasoning_content=THOUGHT))
        found = [
            (text[: text.index(THOUGHT)], Marker.of(_between(text, THOUGHT, word)))
            for text, word in ((with_text, TEXT), (with_call, NAME))
            if THOUGHT in text and word in text.partition(THOUGHT)[2]
        ]
        if found:
            closes = [close for _, close in found]
            close = closes[0].head(shared_atoms(*closes) if len(closes) > 1 else 1)
            opening = Marker.of(found[0][0]) or self._opening_in_prompt(close)
            if opening and close:
                gaps = (*opening.gaps[:-1], Marker.of(found[0][0]).gaps[-1] or opening.gaps[-1])
                return Thoughts(replace(opening, gaps=gaps), close)
        if "</think>" not in self._template.format.source:  # many strip thoughts, and write none
            return None
        self._header -= self._prompt.head(self._header).ends_with(Marker.of("<think>"))
        return Thoughts(Marker.of("<think>\n"), Marker.of("\n</think>"))

    def _opening_in_prompt(self, close: Marker) -> Marker:
        """Where every reply has a thought, its opening looks like the end of the turn's header."""
        rest, header = self._prompt.tail(self._header), self._prompt.head(self._header)
        if rest and not rest.starts_with(close):
            return rest
        if not (header and is_tag(header.atoms[-1])):
            return Marker()
        off = self._turn([], add_generation_prompt=True, **dict.fromkeys(probes.THINKING, False))
        self._header -= 1
        while self._header and off != self._prompt and off.ends_with(header.tail(self._header)):
            self._header -= 1
        return header.tail(self._header)

    def _without_thought(self, marker: Marker) -> Marker:
        """Some templates give every reply an empty thought."""
        if self._thoughts and marker.starts_with(self._thoughts.opening):
            marker = marker.tail(len(self._thoughts.opening))
            if marker.starts_with(self._thoughts.close):
                return marker.tail(len(self._thoughts.close))
        return marker

    def _after_thought(self, text: str) -> Marker:
        return Marker.of(text, _SLOTS).tail(len(self._thoughts.close) if self._thoughts else 0)

    def _other_text_openings(self) -> tuple[Marker, ...]:
        before, found, after = self._reply(calling(content=TEXT)).partition(TEXT)
        opening = self._without_thought(Marker.of(before))
        return (opening,) if found and VALUE in after else ()

    def _end(self, marker: Marker) -> Marker:
        """Up to the end-of-sequence token, if it has that."""
        stops = [Marker.of(stop) for stop in self._template.format.stops]
        counts = range(1, min(len(marker), _LONGEST_END) + 1)
        ending = (n for n in counts if any(map(marker.head(n).ends_with, stops)))
        return marker.head(next(ending, _LONGEST_END))

    def _learn_form(self) -> CallForm:
        one = self._reply(calling())
        is_json = re.search(rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}', one) is not None

        def split(text: str) -> tuple[str, str]:
            """What stands before the first call's arguments, and after its last value."""
            key, value = text.index(KEY), text.index(VALUE) + len(VALUE)
            if is_json:
                return text[: text.rindex("{", 0, key)], text[text.index("}", value) + 1 :]
            *_, last = None, *re.finditer("|".join(set(_SLOTS) - {KEY, NEXT_KEY}), text[:key])
            if last is None:
                raise ValueError("the call has no name")
            return text[: last.end()], text[value:]

        before, after = split(one)
        openings = {After.PROMPT: self._without_thought(Marker.of(before, _SLOTS))}
        openings[After.THOUGHT] = openings[After.PROMPT]
        if THOUGHT in (text := split(self._reply(calling(reasoning_content=THOUGHT)))[0]):
            openings[After.THOUGHT] = self._after_thought(text.partition(THOUGHT)[2])
        if TEXT in (text := split(self._reply(calling(content=TEXT)))[0]):
            openings[After.TEXT] = Marker.of(text.partition(TEXT)[2], _SLOTS)

        ending = self._end(Marker.of(after, _LATE_SLOTS))
        n_close = max(0, len(ending) - 1)
        _, rest = split(self._reply(calling({KEY: VALUE}, {KEY: VALUE})))
        has_next = self._template.has_parallel_calls and KEY in rest and probes.NEXT_NAME in rest
        if has_next and NAME not in split(rest)[0]:
            between = Marker.of(split(rest)[0], _LATE_SLOTS)
            n_close = shared_atoms(between, ending)
            openings[After.CALL] = between.tail(n_close)
        form = CallForm(openings, ending.head(n_close), ending.tail(n_close))
        unsorted = self._reply(calling({NEXT_KEY: 1, KEY: 2}))
        form = replace(form, sorts_keys=unsorted.index(KEY) < unsorted.index(NEXT_KEY))
        if is_json:
            return replace(form, separators=(",", ":")) if f'"{KEY}":2' in unsorted else form
        return replace(form, close=Marker(), keyed=self._learn_keyed(len(before), len(form.end)))

    def _learn_keyed(self, start: int, n_end: int) -> Keyed:
        """`start` is where the arguments begin in a reply, and `n_end` atoms follow the close."""

        def marker(text: str) -> Marker:
            return Marker.of(text, _SLOTS)

        def closing(text: str) -> Marker:
            whole = self._end(marker(text))
            return whole.head(len(whole) - n_end)

        def around(value: Any) -> Value:
            text = self._reply(calling({KEY: value, NEXT_KEY: value}))
            opening, between, last = text.partition(KEY)[2].split(str(value))
            to_next = marker(between[: between.index(NEXT_KEY)])
            return Value(marker(opening), to_next, closing(last))

        values = {"string": around(VALUE), "number": around(_NUMBER)}
        with contextlib.suppress(ValueError):
            if (lines := around(f"{VALUE}\n<{VALUE}")).opening != values["string"].opening:
                values["lines"] = lines
        number = values["number"]
        for name, sample in _SAMPLES.items():
            opening = marker(self._reply(calling({KEY: sample})).partition(KEY)[2])
            opening = replace(number.opening, atoms=opening.atoms[: len(number.opening)])
            values[name] = number._replace(opening=opening)
        nested = self._reply(calling({KEY: [VALUE]})).partition(KEY)[2]
        quote = _between(nested, "[", VALUE).rpartition("[")[2]
        text = self._reply(calling())
        first, empty = marker(text[start : text.index(KEY)]), self._reply(calling({}))[start:]
        return Keyed(first, closing(empty), values, quote if len(quote.strip()) > 1 else None)

    def _checked(self, syntax: Syntax, form: CallForm) -> Syntax:
        """With the form, if that reads back what the template writes."""
        syntax = replace(syntax, forms=(form, *_variants(form), *_json_forms(syntax.text_end)))
        parser = Parser(syntax, Start(), {NAME: {}})
        events = parser.feed(self._reply(calling(_NESTED))) + parser.finish()
        calls = as_message(events).get("tool_calls", ())
        if [json.loads(call["function"]["arguments"]) for call in calls] != [_NESTED]:
            raise ValueError("the template's own call can't be read")
        return syntax


def _between(text: str, first: str, second: str) -> str:
    start = text.index(first) + len(first)
    return text[start : text.index(second, start)]


def _variants(form: CallForm) -> Iterator[CallForm]:
    """gpt-oss names the tool after the channel, although its template has it before."""
    if "<|channel|>" in form.openings[After.PROMPT].atoms:
        name = f" to=functions.{NAME}"
        heads = [f"<|channel|>{channel}{name}" for channel in ("commentary", "analysis")]
        for head in (*heads, f"{name}<|channel|>commentary"):
            for kind in (" <|constrain|>json", " json", ""):
                opening = Marker.of(f"{head}{kind}<|message|>", _SLOTS)
                yield replace(form, openings=dict.fromkeys((After.PROMPT, After.THOUGHT), opening))


def _json_forms(end: Marker) -> list[CallForm]:
    """What small models fall back on: a name and arguments in JSON, bare or between tags."""
    forms = []
    for tag, end_tag in (("", ""), ("<tool_call>\n", "\n</tool_call>")):
        places = (After.PROMPT, After.THOUGHT, *([After.TEXT] if tag else []))
        for key in ("arguments", "parameters"):
            name_first = f'{{"name": "{NAME}", "{key}": ', "}"
            for opening, close in (name_first, (f'{{"{key}": ', f', "name": "{NAME}"}}')):
                openings = dict.fromkeys(places, Marker.of(tag + opening, _SLOTS))
                closing = Marker.of(close + end_tag, _LATE_SLOTS)
                forms.append(CallForm(openings, closing, end, is_native=False))
    return forms
