"""Rewriting a chat that OpenAI's types allow, but that a template would refuse or lose part of.

Each takes plain messages, and returns new ones. What becomes of a message depends on no later one,
but for the end of its turn, so the next turn still hits.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llamaprefix.chat.events import Json, tool_call

Chat = list[Json]
Repair = Callable[[Chat], Chat]


def paired(chat: Chat) -> Chat:
    """Every call has an id of its own, and every result has that of a call, and its name."""
    repaired, taken = [], set[str]()
    unanswered: list[tuple[str | None, Json]] = []  # each call, by the id that it came with
    for index, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            unanswered = []
            for n, call in enumerate(calls):
                given = call.get("id")
                taken.add(own := given if given and given not in taken else f"call_{index}_{n}")
                unanswered.append((given, call | {"id": own}))
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool":
            wanted = message.get("tool_call_id")
            at = next(
                (n for n, each in enumerate(unanswered) if not wanted or each[0] == wanted), None
            )
            orphan = tool_call(wanted or f"call_{index}", "tool", "")
            call = orphan if at is None else unanswered.pop(at)[1]
            taken.add(call["id"])
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        repaired.append(message)
    return repaired


def one_system_message(chat: Chat) -> Chat:
    count = len(list(itertools.takewhile(lambda each: each["role"] == "system", chat)))
    return [_joined(chat[:count]), *chat[count:]] if count > 1 else chat


def late_system_as_user(chat: Chat) -> Chat:
    count = len(list(itertools.takewhile(lambda each: each["role"] == "system", chat)))
    return [*chat[:count], *(_as_user(m) if m["role"] == "system" else m for m in chat[count:])]


def system_as_user(chat: Chat) -> Chat:
    if chat[0]["role"] != "system":
        return chat
    count = 2 if chat[1:] and chat[1]["role"] == "user" else 1
    return [_as_user(_joined(chat[:count])), *chat[count:]]


def empty_thoughts(chat: Chat) -> Chat:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in chat]


def short_ids(chat: Chat) -> Chat:
    """Nine letters or digits, as Mistral's templates demand."""

    def short(old: str, name: str) -> str:
        is_fit = re.fullmatch("[a-zA-Z0-9]{9}", old)
        return old if is_fit else hashlib.sha256(ascii(old).encode()).hexdigest()[:9]

    return _with_ids(chat, short)


def ids_with_names(chat: Chat) -> Chat:
    """Kimi's templates write a call's id alone, which is to have the tool's name in it."""
    numbers = itertools.count()
    return _with_ids(chat, lambda old, name: f"functions.{name}:{next(numbers)}")


def arguments_as_text(chat: Chat) -> Chat:
    def with_text(call: Json) -> Json:
        return tool_call(call["id"], call["function"]["name"], _text(call["function"]["arguments"]))

    return _with_calls(chat, lambda m: [m | {"tool_calls": list(map(with_text, m["tool_calls"]))}])


def broken_arguments_as_object(chat: Chat) -> Chat:
    """For arguments that were cut off, or are no JSON object."""

    def whole(call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return (
            call
            if isinstance(arguments, dict)
            else tool_call(call["id"], name, {"arguments": arguments})
        )

    return _with_calls(chat, lambda m: [m | {"tool_calls": list(map(whole, m["tool_calls"]))}])


def no_content_with_calls(chat: Chat) -> Chat:
    return _with_calls(chat, lambda message: [message | {"content": None}])


def text_as_thought(chat: Chat) -> Chat:
    """gpt-oss has one place for what comes before a call."""

    def moved(message: Json) -> Chat:
        said = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
        return [message | {"reasoning_content": said, "content": ""} if said else message]

    return _with_calls(chat, moved)


def one_call_at_a_time(chat: Chat) -> Chat:
    repaired: Chat = []
    later: Chat = []  # calls that wait for the result of the one before
    for message in chat:
        if message["role"] != "tool":
            repaired, later = repaired + later, []
        if len(calls := message.get("tool_calls", ())) > 1:
            message = message | {"tool_calls": calls[:1]}
            later = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
        elif message["role"] == "tool" and later and repaired[-1]["role"] == "tool":
            repaired.append(later.pop(0))
        repaired.append(message)
    return repaired + later


def calls_as_text(chat: Chat) -> Chat:
    def written(message: Json) -> Chat:
        calls = (_text(call["function"]) for call in message["tool_calls"])
        text = "\n".join(filter(None, (message["content"], *calls)))
        return [{k: v for k, v in message.items() if k != "tool_calls"} | {"content": text}]

    return _with_calls(chat, written)


def results_as_user(chat: Chat) -> Chat:
    return [_as_user(message) if message["role"] == "tool" else message for message in chat]


def joined_runs(chat: Chat) -> Chat:
    """Neither the user nor the assistant speaks twice in a row."""
    repaired: Chat = []
    for role, run in itertools.groupby(chat, lambda each: each["role"]):
        messages = list(run)
        repaired += [_joined(messages)] if role in ("user", "assistant") else messages
    return repaired


def user_in_result(chat: Chat) -> Chat:
    """What the user says straight after a tool's result becomes the end of that."""
    repaired: Chat = []
    for message in chat:
        if message["role"] == "user" and repaired and repaired[-1]["role"] == "tool":
            result = repaired.pop()
            message = result | {"content": _joined([result, message])["content"]}
        repaired.append(message)
    return repaired


def user_first(chat: Chat) -> Chat:
    count = len(list(itertools.takewhile(lambda each: each["role"] == "system", chat)))
    is_first = count < len(chat) and chat[count]["role"] == "user"
    return chat if is_first else [*chat[:count], _as_user({"content": ""}), *chat[count:]]


def plain(chat: Chat) -> Chat:
    """Only text, from the user and the assistant in turn."""
    texts = [
        _as_user(each)
        if each["role"] != "assistant"
        else {"role": "assistant", "content": each["content"]}
        for each in calls_as_text(chat)
    ]
    return joined_runs([each for each in texts if each["content"]])


def ways_to_add(chat: Chat, messages: Chat) -> Iterator[Chat]:
    """The chat with messages that the template refused there, in ever plainer forms."""
    for added in (broken_arguments_as_object(messages), plain(messages)):
        yield chat + added
        yield chat[:-1] + user_in_result(joined_runs(chat[-1:] + added[:1])) + added[1:]
        for calls in filter(None, (each.get("tool_calls") for each in chat[-1:])):
            no_results = [
                {
                    "role": "tool",
                    "tool_call_id": c["id"],
                    "name": c["function"]["name"],
                    "content": "",
                }
                for c in calls
            ]
            yield [*chat, *no_results, {"role": "assistant", "content": "…"}, *added]
        for role, text in itertools.product(("user", "assistant"), ("", "…")):
            yield [*chat, {"role": role, "content": text}, *added]


def as_parts(chat: Chat) -> Chat:
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]}
        if type(m["content"]) is str
        else m
        for m in chat
    ]


def complete_tool(tool: Json) -> Json:
    """With the fields that OpenAI leaves optional, and templates take for granted."""
    function = {"description": ""} | tool["function"]
    parameters = _complete_schema({"type": "object"} | (function.get("parameters") or {}))
    return tool | {"function": function | {"parameters": parameters}}


def _complete_schema(given: Any) -> Json:
    schema: Json = given if isinstance(given, dict) else {}
    stated = schema.get("type")
    kind = stated[0] if isinstance(stated, list) and stated else stated or "string"
    schema = {"description": ""} | schema | {"type": kind}
    if kind == "array":
        return schema | {"items": _complete_schema(schema.get("items"))}
    if kind != "object":
        return schema
    named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    properties = {key: _complete_schema(each) for key, each in named.items()}
    return {"required": [], "additionalProperties": {}} | schema | {"properties": properties}


def _joined(messages: Chat) -> Json:
    text = "\n\n".join(message["content"] for message in messages if message["content"])
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return messages[-1] | {"content": text} | ({"tool_calls": calls} if calls else {})


def _as_user(message: Json) -> Json:
    return {"role": "user", "content": message["content"]}


def _text(value: Any) -> str:
    source = value if isinstance(value, str) else getattr(value, "source", None)
    return json.dumps(value, ensure_ascii=False) if source is None else source


def _with_calls(chat: Chat, change: Callable[[Json], Chat]) -> Chat:
    return [new for old in chat for new in (change(old) if old.get("tool_calls") else [old])]


def _with_ids(chat: Chat, rename: Callable[[str, str], str]) -> Chat:
    repaired, names = [], {}
    for message in chat:
        if calls := message.get("tool_calls"):
            names = {call["id"]: rename(call["id"], call["function"]["name"]) for call in calls}
            message = message | {"tool_calls": [call | {"id": names[call["id"]]} for call in calls]}
        elif message["role"] == "tool":
            old = message["tool_call_id"]
            message = message | {"tool_call_id": names.get(old) or rename(old, message["name"])}
        repaired.append(message)
    return repaired
