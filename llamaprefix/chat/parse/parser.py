"""The one parser from a reply's text to events. Its time is linear in the reply."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from llamaprefix.chat.events import Arguments, CallEnd, CallStart, Event, Json, Text, Thought
from llamaprefix.chat.parse.arguments import ArgumentReader
from llamaprefix.chat.parse.cursor import Cursor, Found, Markers, NeedsMore
from llamaprefix.chat.parse.markers import Marker, Slot
from llamaprefix.chat.parse.syntax import After, CallForm, Start, Syntax


class _To(Enum):
    THOUGHT = auto()
    AFTER_THOUGHT = auto()
    BETWEEN = auto()
    END = auto()


_Meaning = _To | CallForm


class _Tables(NamedTuple):
    between: Markers[_Meaning]
    in_thought: Markers[_Meaning]
    in_text: Markers[_Meaning]


class Parser:
    """Turns one reply, in pieces, into text, thoughts and calls.

    It is a state machine whose edges are the markers of a `Syntax`. A state looks only for its own
    edges, so a call inside a thought, or a tag inside an argument, is plain text. How the reply is
    cut into pieces changes only how the events are cut. One thread at a time may call it.

    `tools` has the schema of each tool that may be called. A call to any other is text.
    """

    def __init__(
        self,
        syntax: Syntax,
        start: Start,
        tools: Mapping[str, Json],
        *,
        parallel: bool = True,
        only_native: bool = False,
    ) -> None:
        self.has_ended = False  # the turn is over, although no end token has come
        self.n_calls = 0  # that were whole
        self.n_thought_pieces = 0
        self._syntax = syntax
        self._tools = tools
        self._parallel = parallel
        self._tables = _tables(syntax, bool(tools), only_native)
        self._cursor = Cursor(list(tools))
        self._events: list[Event] = []
        self._ids: set[str] = set()
        self._held: list[Event] | None = None  # of a call whose name or id is still to come
        self._has_markers = False
        self._state: Callable[[], None] | None = self._between
        self._cursor.gap = _gap_of(syntax.text_opening(start.after).behind(start.gap))
        if start.is_in_thought and syntax.thoughts is not None:
            self._state = self._in_thought
            self._cursor.gap = (
                Marker((), syntax.thoughts.opening.gaps[-1:]).behind(start.gap).gaps[0]
            )
        elif start.after is After.TEXT:
            self._state = self._in_text

    @property
    def is_in_thought(self) -> bool:
        return self._state == self._in_thought

    def feed(self, text: str) -> list[Event]:
        if self._state == self._in_text and self._cursor.passes(text, self._tables.in_text):
            return [Text(text)]  # most tokens
        self._cursor.add("" if self.has_ended else text)
        with contextlib.suppress(NeedsMore):
            while self._state is not None:
                self._state()
        self.has_ended = self._state is None
        self.n_thought_pieces += bool(text) and self.is_in_thought
        events, self._events = self._events, []
        return events

    def finish(self, *, is_cut_short: bool = False) -> list[Event]:
        self._cursor.is_whole, self._cursor.is_cut_short = True, is_cut_short
        return self.feed("")

    def _between(self) -> None:
        """Nothing has been said since the prompt or the last marker."""
        cursor = self._cursor
        if (found := cursor.peek(self._tables.between)) is not None:
            self._follow(found)
        elif cursor.is_whole and self._has_markers and not cursor.text[cursor.at :].strip():
            self._state = None
        else:
            self._state = self._in_text

    def _in_text(self) -> None:
        last: tuple[Marker, _Meaning] = self._syntax.text_end, _To.END
        self._follow(self._cursor.read_until(self._tables.in_text, self._say, last))

    def _in_thought(self) -> None:
        self._follow(self._cursor.read_until(self._tables.in_thought, self._think))

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def _think(self, text: str) -> None:
        if text:
            self._events.append(Thought(text))

    def _follow(self, found: Found[_Meaning] | None) -> None:
        self._has_markers = True
        if found is None or found.meaning is _To.END:
            self._state = None
        elif isinstance(found.meaning, CallForm):
            self._open_call(found, found.meaning)
        elif self._cursor.accept(found) is _To.THOUGHT:
            self._state = self._in_thought
        else:
            self._state = self._between
            if found.meaning is _To.AFTER_THOUGHT:
                self._cursor.gap = _gap_of(self._syntax.text_opening(After.THOUGHT))

    def _open_call(self, found: Found[_Meaning], form: CallForm) -> None:
        if self.n_calls and not self._parallel:
            self._state = None
            return
        self._cursor.record = []
        self._cursor.accept(found)
        self._held = [] if form.is_named_late else None
        if self._held is None:
            self._start_call(found.fills)
        schema = self._tools.get(found.fills.get(Slot.NAME, ""), {})
        reader = ArgumentReader(self._cursor, form, schema, self._add_arguments)
        self._state = functools.partial(self._in_arguments, reader, form, found.fills)

    def _start_call(self, fills: Mapping[Slot, str]) -> None:
        """The model's own id is kept, since the next prompt will have it."""
        call_id = fills.get(Slot.ID) or fills.get(Slot.LATE_ID)
        if call_id is None or call_id in self._ids:
            call_id = f"call_{uuid.uuid4().hex}"
        self._ids.add(call_id)
        self._events.append(CallStart(call_id, fills.get(Slot.NAME) or fills[Slot.LATE_NAME]))

    def _add_arguments(self, text: str) -> None:
        (self._events if self._held is None else self._held).append(Arguments(text))

    def _in_arguments(self, reader: ArgumentReader, form: CallForm, fills: dict[Slot, str]) -> None:
        if not reader.read():
            self._break_call()
            return
        if self._held is None:
            self._end_call()
        self._state = functools.partial(self._after_call, form, fills)

    def _after_call(self, form: CallForm, fills: dict[Slot, str]) -> None:
        found = self._cursor.peek(_markers_after_call(form))
        if self._held is not None:
            late = (Slot.LATE_NAME, Slot.LATE_ID)
            fills = fills | {s: found.fills[s] for s in late if found and s in found.fills}
            if Slot.NAME not in fills and Slot.LATE_NAME not in fills:
                self._break_call()
                return
            self._start_call(fills)
            self._events += self._held
            self._end_call()
        self._state, self._cursor.gap = self._between, ""
        if found is not None:
            self._follow(found)

    def _end_call(self) -> None:
        self._events.append(CallEnd())
        self.n_calls += 1
        self._cursor.record = self._held = None

    def _break_call(self) -> None:
        written = "".join(self._cursor.record or ())
        self._events.append(CallEnd(written) if self._held is None else Text(written))
        self._cursor.record = self._held = None
        self._state, self._cursor.gap = self._in_text, ""


def _gap_of(text_opening: Marker) -> str:
    """The white space before the text, if that is all there is to its opening."""
    return "" if text_opening else text_opening.gaps[0]


@functools.lru_cache(maxsize=64)
def _tables(syntax: Syntax, with_calls: bool, only_native: bool) -> _Tables:
    forms = [f for f in syntax.forms if with_calls and (f.is_native or not only_native)]
    calls: list[tuple[Marker, _Meaning]] = [
        (marker, form)
        for form in forms
        for after, marker in form.openings.items()
        if after is not After.CALL
    ]
    in_text: list[tuple[Marker, _Meaning]] = [
        *((form.openings[After.TEXT], form) for form in forms if After.TEXT in form.openings),
        *((marker, form) for marker, form in calls if marker.opens_with_tag),
        (syntax.text_end, _To.END),
        *((form.end, _To.END) for form in forms if form.end.opens_with_tag),
    ]
    between: list[tuple[Marker, _Meaning]] = []
    in_thought: list[tuple[Marker, _Meaning]] = []
    if syntax.thoughts is not None:
        opening, close = syntax.thoughts
        in_thought = [(close, _To.AFTER_THOUGHT)]
        between = [(opening, _To.THOUGHT), *in_thought]
        in_text += in_thought if len(close) > 1 else []  # it ends a message, and opens the next
    texts = [*syntax.text_openings.values(), *syntax.other_text_openings]
    between += [*((marker, _To.BETWEEN) for marker in texts), *calls, (syntax.text_end, _To.END)]
    return _Tables(Markers(between), Markers(in_thought), Markers(in_text))


@functools.lru_cache(maxsize=64)
def _markers_after_call(form: CallForm) -> Markers[_Meaning]:
    """A model may leave off anywhere in the close, as when the rest is its end token."""
    whole = form.close + form.end
    meanings: list[tuple[Marker, _Meaning]] = [(whole, _To.END)] if form.end else []
    meanings += [(whole.head(count), _To.BETWEEN) for count in range(len(whole), 0, -1)]
    if After.CALL in form.openings:
        meanings.append((form.close + form.openings[After.CALL], form))
    return Markers(meanings)
