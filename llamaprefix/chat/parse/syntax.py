"""How one model writes a reply: its markers for thoughts, text and calls. probing.py learns it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from llamaprefix.chat.parse.markers import Marker, Slot

_PROMPT_END = 512  # characters, which hold any marker that a prompt may end with


class After(Enum):
    """What comes before a marker."""

    PROMPT = auto()
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


class Value(NamedTuple):
    """The markers round one argument's value."""

    opening: Marker  # from its key
    to_next: Marker  # up to the next key
    to_end: Marker  # if it is the last, through the call's close


@dataclass(frozen=True, eq=False)
class Keyed:
    """Arguments that are written one by one, as tags or as a Python call, and not as JSON."""

    first: Marker  # from the tool's name up to the first key
    empty: Marker  # from the name through the call's close, if there are no arguments
    values: Mapping[str, Value]  # by JSON type, and "lines" for a string that has several
    quote: str | None = None  # round the strings of nested values, if those are not JSON

    @property
    def is_typed(self) -> bool:
        """Whether the markers tell a string from other values. If not, the schema must."""
        return self.values["string"].opening.atoms != self.values["number"].opening.atoms


@dataclass(frozen=True, eq=False)
class CallForm:
    """A call is an opening, which has the name, and then arguments, and then `close`."""

    openings: Mapping[After, Marker]
    close: Marker = field(default_factory=Marker)  # empty with `keyed`, whose markers have it
    end: Marker = field(default_factory=Marker)  # of the turn, after the last call's close
    keyed: Keyed | None = None
    separators: tuple[str, str] = (", ", ": ")
    sorts_keys: bool = False
    is_native: bool = True  # False for a form that we read although the template has another

    @property
    def is_named_late(self) -> bool:
        """Whether a call's name or id follows its arguments, so that it can't be streamed."""
        return bool({Slot.LATE_NAME, Slot.LATE_ID} & set(self.close.atoms))

    def dumps(self, arguments: Any) -> str:
        """With the spacing and the order that the template would give them."""
        return json.dumps(
            arguments, ensure_ascii=False, separators=self.separators, sort_keys=self.sorts_keys
        )

    def markers(self) -> list[Marker]:
        markers = [*self.openings.values(), self.close, self.end]
        if self.keyed is not None:
            markers += [self.keyed.first, self.keyed.empty]
            markers += [marker for value in self.keyed.values.values() for marker in value]
        return markers


class Thoughts(NamedTuple):
    opening: Marker
    close: Marker


class Start(NamedTuple):
    """Where the prompt leaves the reply."""

    after: After = After.PROMPT  # THOUGHT if the prompt has closed one, TEXT if it is continued
    is_in_thought: bool = False
    gap: str = ""  # the white space that the prompt ends with


@dataclass(frozen=True, eq=False)
class Syntax:
    """All that the parser and the grammar know of a template. The default is plain text."""

    thoughts: Thoughts | None = None
    text_openings: Mapping[After, Marker] = field(default_factory=dict)
    other_text_openings: tuple[Marker, ...] = ()  # as before a call
    text_end: Marker = field(default_factory=Marker)
    forms: tuple[CallForm, ...] = ()  # the first is the template's own

    def start_after(self, prompt: str) -> Start:
        ending = Marker.of(prompt[-_PROMPT_END:])
        gap = ending.gaps[-1]
        if self.thoughts is None:
            return Start(gap=gap)
        opening, close = self.thoughts
        # A longer close is also how such a template opens any message.
        is_closed = len(close) == 1 and ending.ends_with(close)
        return Start(After.THOUGHT if is_closed else After.PROMPT, ending.ends_with(opening), gap)

    def text_opening(self, after: After) -> Marker:
        return self.text_openings.get(after, Marker())

    def text_markers(self) -> list[Marker]:
        """All but those of calls."""
        openings = [*self.text_openings.values(), *self.other_text_openings]
        return [*(self.thoughts or ()), *openings, self.text_end]

    def tags(self, *, with_calls: bool) -> set[str]:
        """What in its markers may be a control token, which the parser must be shown."""
        of_calls = [m for form in self.forms if form.is_native for m in form.markers()]
        markers = self.text_markers() + (of_calls if with_calls else [])
        texts = [re.findall(r"<[^<>]+>|\[[^\[\]]+\]", str(marker)) for marker in markers]
        atoms = (atom for marker in markers for atom in marker.atoms if isinstance(atom, str))
        return {*atoms, *(text for found in texts for text in found)}
