"""A chat template that takes any chat, whatever its author foresaw."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from llamaprefix.chat.events import Json, tool_call
from llamaprefix.chat.render import probes, repairs
from llamaprefix.chat.render.formats import Format
from llamaprefix.chat.render.probes import ASKED, NAME, TEXT, THOUGHT, answered, calling, said
from llamaprefix.chat.render.repairs import Chat, Repair
from llamaprefix.errors import TEMPLATE_FAULTS, PromptError

_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan", "content")
_RULES, _MORE_RULES = said("system", probes.RULES), said("system", probes.MORE_RULES)
_ANSWER = said("assistant", TEXT)
_BROKEN = said("assistant", "", tool_calls=[tool_call(probes.ID, NAME, f'{{"a": "{probes.VALUE}')])
_MOST_REPAIRS = 16  # of single messages, which each cost some renderings; the rest are made plain
_LONG_ID = said("assistant", "", tool_calls=[tool_call("call_0123456789abcdef", NAME, {})])


class Template:
    """Renders OpenAI's messages, with those repairs that this template turns out to need.

    When it is made, it renders probe chats. Where one is refused, or a word of it is lost, and a
    repair cures that, every later chat gets the repair. It doesn't change afterwards, so any
    thread may call it.
    """

    def __init__(self, fill: Format) -> None:
        self.format = fill
        self._repairs: list[Repair] = []
        self._thought_field = _THOUGHT_FIELDS[0]
        self._tools: list[Json] | None = None
        self._takes_parts = False
        self._takes_parts = not self._keeps([ASKED])  # many vision models' take no plain text
        self._takes_parts &= self._keeps([ASKED])
        self._tools = probes.TOOLS
        self.lists_tools = self._keeps([ASKED], probes.NEXT_NAME)
        self._tools = probes.TOOLS if self._keeps([ASKED]) else None
        self._learn_roles()
        self.writes_calls = self._learn_calls()
        self._learn_thoughts()
        self._learn_turns()

    def render(self, chat: Chat, tools: Sequence[Json] | None, variables: Mapping[str, Any]) -> str:
        """If the template refuses, only the tools or the messages that it refuses are changed."""
        listed = list(tools or ()) or None
        try:
            chat = repairs.paired(chat)
            if listed and self.writes_calls and not self.lists_tools:
                chat, listed = _with_tools_described(chat, listed), None
            return self._fill(chat, {**variables, "tools": listed})
        except TEMPLATE_FAULTS as refusal:
            with contextlib.suppress(*TEMPLATE_FAULTS):
                return self._render_refused(chat, listed, variables)
            raise PromptError(f"the chat template refused: {refusal}") from refusal

    def probe(self, chat: Chat, **variables: Any) -> str:
        """What it makes of a probe chat, with thinking on, or "" if it refuses."""
        given = {"tools": self._tools, "add_generation_prompt": False} | probes.THINKING | variables
        with contextlib.suppress(*TEMPLATE_FAULTS):
            return self._fill(repairs.paired(chat), given)
        return ""

    @property
    def has_parallel_calls(self) -> bool:
        return repairs.one_call_at_a_time not in self._repairs

    def _render_refused(
        self, chat: Chat, tools: list[Json] | None, given: Mapping[str, Any]
    ) -> str:
        """The form of the tools depends on them alone, and that of a message on those before it."""
        completed = list(map(repairs.complete_tool, tools or ()))
        for listed in (tools, completed):
            if self._takes([ASKED], variables := {**given, "tools": listed}):
                break
        else:
            chat, variables = _with_tools_described(chat, completed), {**given, "tools": None}
        takes = partial(self._takes, variables=variables)
        done, rest = Chat(), chat
        for n_repairs in itertools.count():
            with contextlib.suppress(*TEMPLATE_FAULTS):
                return self._fill(done + rest, variables)
            if takes(done + rest):  # it lacks only a question
                return self._fill([*done, *rest, said("user", "")], variables)
            start = _first_refused(done, rest, takes)
            stop = len(rest) if n_repairs >= _MOST_REPAIRS else _end_of_results(rest, start)
            ways = repairs.ways_to_add(done + rest[:start], rest[start:stop])
            if (repaired := next(filter(takes, ways), None)) is None:
                break
            done, rest = repaired, rest[stop:]
        rules = list(itertools.takewhile(lambda each: each["role"] == "system", chat))
        return self._fill(repairs.user_first(rules + repairs.plain(chat[len(rules) :])), variables)

    def _takes(self, chat: Chat, variables: Mapping[str, Any]) -> bool:
        """As the start of a chat: a question may be still to come."""
        has_question = any(each["role"] == "user" for each in chat)
        with contextlib.suppress(*TEMPLATE_FAULTS):
            self._fill(chat if has_question else [*chat, ASKED], variables)
            return True
        return False

    def _fill(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        for repair in self._repairs:
            chat = repair(chat)
        chat = list(map(self._with_thought, chat))
        return self.format(repairs.as_parts(chat) if self._takes_parts else chat, variables)

    def _with_thought(self, message: Json) -> Json:
        if not (thought := message.get("reasoning_content")):
            return message
        if self._thought_field != "content":
            return message | {self._thought_field: thought}
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}

    def _keeps(self, chat: Chat, *words: str) -> bool:
        text = self.probe(chat)
        return all(word in text for word in (probes.QUESTION, *words))

    def _mend(self, chat: Chat, words: Sequence[str], *cures: Repair) -> bool:
        """Adopt the first cure that is needed and works. It runs before those adopted so far."""
        keeps, before = partial(self._keeps, chat, *words), self._repairs
        for self._repairs in (before, *([cure, *before] for cure in cures)):
            if keeps():
                return True
        self._repairs = before
        return False

    def _learn_roles(self) -> None:
        self._mend([ASKED, _ANSWER, ASKED], [TEXT], repairs.empty_thoughts)
        self._mend([_RULES, ASKED], [probes.RULES], repairs.system_as_user)
        both = [probes.RULES, probes.MORE_RULES]
        self._mend([_RULES, _MORE_RULES, ASKED], both, repairs.one_system_message)
        for late in ([_RULES, ASKED, _ANSWER, _MORE_RULES], [ASKED, _ANSWER, _MORE_RULES]):
            if probes.MORE_RULES not in self.probe(late).partition(TEXT)[2]:  # lost, or moved up
                self._repairs.insert(0, repairs.late_system_as_user)
                break

    def _learn_turns(self) -> None:
        """These run last, since other repairs can put two turns of one role in a row."""
        more = said("user", probes.NEXT_VALUE)
        for chat, cure in (
            ([ASKED, more], repairs.joined_runs),
            ([*answered(calling()), more], repairs.user_in_result),
        ):
            if not self._keeps(chat, probes.NEXT_VALUE):
                self._repairs.append(cure)

    def _learn_calls(self) -> bool:
        if f"{{'{probes.KEY}': '{probes.VALUE}'" in self.probe([ASKED, calling()]):
            self._repairs.insert(0, repairs.arguments_as_text)
        cures = (repairs.arguments_as_text, repairs.no_content_with_calls)
        if writes_calls := self._mend([ASKED, calling()], [probes.VALUE], *cures):
            if not self._keeps([ASKED, _LONG_ID]):
                self._repairs.insert(0, repairs.short_ids)
            if NAME not in self.probe([ASKED, calling()]).rpartition(probes.QUESTION)[2]:
                self._repairs.insert(0, repairs.ids_with_names)
            self._mend([ASKED, calling(content=TEXT)], [probes.VALUE], cures[1])
            two = answered(calling({probes.KEY: probes.VALUE}, {probes.KEY: probes.NEXT_VALUE}))
            self._mend(two, [probes.NEXT_VALUE], repairs.one_call_at_a_time)
            self._mend(answered(_BROKEN), [probes.VALUE], repairs.broken_arguments_as_object)
        else:
            self._repairs.insert(0, repairs.calls_as_text)
        self._mend(answered(calling()), [probes.RESULT], repairs.results_as_user)
        return writes_calls

    def _learn_thoughts(self) -> None:
        thinking = [_ANSWER | {"reasoning_content": THOUGHT}, calling(reasoning_content=THOUGHT)]
        for self._thought_field in _THOUGHT_FIELDS:
            texts = [self.probe([ASKED, message]) for message in thinking]
            if any(
                THOUGHT in text and '"thinking"' not in text.replace("'", '"') for text in texts
            ):
                both = calling(content=TEXT, reasoning_content=THOUGHT)
                self._mend([ASKED, both], [], repairs.text_as_thought)
                return
        self._thought_field = _THOUGHT_FIELDS[0]


def _first_refused(done: Chat, rest: Chat, takes: Callable[[Chat], bool]) -> int:
    ends = range(1, len(rest))
    return bisect.bisect_left(ends, True, key=lambda end: not takes(done + rest[:end]))


def _end_of_results(chat: Chat, start: int) -> int:
    """A message's calls and their results are repaired together."""
    results = itertools.takewhile(lambda each: each["role"] == "tool", chat[start + 1 :])
    return start + 1 + len(list(results))


def _with_tools_described(chat: Chat, tools: list[Json]) -> Chat:
    """For a template that leaves that to the system prompt, as DeepSeek V3's does."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    count = int(chat[0]["role"] == "system")
    described = said("system", f"You can call these tools:\n{listed}")
    return repairs.one_system_message([*chat[:count], described, *chat[count:]])
