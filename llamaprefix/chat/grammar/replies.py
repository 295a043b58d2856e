"""The grammar of a whole reply: a free thought, and then calls, JSON or free text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from llamaprefix.chat.events import Json
from llamaprefix.chat.grammar.arguments import ArgumentGrammar
from llamaprefix.chat.grammar.lark import ANY_TEXT, Lark, loosely, written
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.parse.markers import Marker, Slot, is_tag, shared_atoms
from llamaprefix.chat.parse.syntax import After, CallForm, Start, Syntax

_SPACE = r"/\s{0,8}/"


class ReplyGrammar:
    """Writes the grammar for one request. `functions` are the tools that may be called.

    Where the reply may be free text, a call's first atoms are a trigger: once the model has
    written them, the rest is forced. `ends_reply` says whether an atom is an end token.
    """

    def __init__(
        self,
        syntax: Syntax,
        functions: Sequence[Json],
        options: ChatOptions,
        ends_reply: Callable[[str], bool],
    ) -> None:
        self._lark = Lark()
        self._syntax = syntax
        self._functions = functions
        self._options = options
        self._ends_reply = ends_reply
        self._forms = [form for form in syntax.forms if form.is_native and functions]
        self._is_free = options.schema is None and options.tool_choice.mode != "required"
        self._arguments: dict[tuple[str, object], str] = {}

    def text(self, start: Start) -> str:
        if (thoughts := self._syntax.thoughts) is None:
            return self._lark.text(self._answer(start.after, start.gap))
        close = self._lark.until(ANY_TEXT, loosely(thoughts.close))
        thought = f"{close} {self._answer(After.THOUGHT, '')}"
        if start.is_in_thought:
            return self._lark.text(thought)
        choices = [self._answer(start.after, start.gap)]
        if start.after is After.PROMPT:
            choices.append(f"{self._lark.until(_SPACE, loosely(thoughts.opening))} {thought}")
        return self._lark.text(self._lark.either(choices))

    def _answer(self, after: After, gap: str) -> str:
        """What follows the thought, or stands in its place."""
        if self._is_free:
            return self._lark.either([ANY_TEXT, *self._triggered_calls()])
        choices = list(self._forced_calls(after, gap))
        schema = self._options.schema
        if schema is not None and self._options.tool_choice.mode != "required":
            opening = self._syntax.text_opening(after).behind(gap)
            value = self._lark.json(schema.value, (", ", ": "), is_strict=schema.is_strict)
            choices.append(f"{written(opening)} {value} {self._end(self._syntax.text_end)}")
        return self._lark.either(choices)

    def _forced_calls(self, after: After, gap: str) -> Iterator[str]:
        for form in self._forms:
            opening = form.openings[After.PROMPT if after is After.TEXT else after].behind(gap)
            for function in self._functions:
                yield f"{written(opening, function['name'])} {self._rest(form, function)}"

    def _triggered_calls(self) -> Iterator[str]:
        for form in self._forms:
            for after, opening in form.openings.items():
                if after is After.CALL:
                    continue
                before = ANY_TEXT if after is After.TEXT or opening.opens_with_tag else _SPACE
                count = self._trigger_length(opening)
                for function in self._functions:
                    name = function["name"]
                    trigger = self._lark.until(before, loosely(opening.head(count), name))
                    forced = written(opening.tail(count), name)
                    yield f"{trigger} {forced} {self._rest(form, function)}"

    def _trigger_length(self, opening: Marker) -> int:
        """Through the first tag that only a call has, or else past the tool's name."""
        shared = max(shared_atoms(opening, other) for other in self._syntax.text_markers())
        if any(map(is_tag, opening.atoms[: shared + 1])):
            return shared + 1
        return opening.atoms.index(Slot.NAME) + 2

    def _rest(self, form: CallForm, function: Json) -> str:
        """From a call's arguments to the end of the reply."""
        more, is_new = self._lark.reserve(("more", form.close, form.end))
        if is_new:
            opening = form.openings.get(After.CALL) if self._options.parallel_calls else None
            nexts = (
                f"{written(opening, each['name'])} {self._rest(form, each)}"
                for each in self._functions
                if opening is not None
            )
            self._lark.define(more, " | ".join([self._end(form.end), *nexts]))
        if (key := (function["name"], form.keyed)) not in self._arguments:
            schema, is_strict = function.get("parameters") or {}, bool(function.get("strict"))
            grammar = ArgumentGrammar(self._lark, form, schema, is_strict=is_strict)
            self._arguments[key] = grammar.rule()
        return f"{self._arguments[key]} {written(form.close, function['name'])} {more}"

    def _end(self, marker: Marker) -> str:
        """Up to its end token. The model may also stop before it, since the parser needs none."""
        atoms = enumerate(marker.atoms)
        ends = (n for n, atom in atoms if isinstance(atom, str) and self._ends_reply(atom))
        count = next(ends, len(marker))
        before = marker.head(count) + Marker((), marker.gaps[count : count + 1])
        return f"({written(before)})?"
