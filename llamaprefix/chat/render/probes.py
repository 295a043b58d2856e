"""Made-up chats, whose words can be found again in what a template makes of them."""

from __future__ import annotations

from typing import Any

from llamaprefix.chat.events import Json, tool_call

RULES, MORE_RULES, QUESTION, TEXT, THOUGHT, RESULT = (f"zqword{n}" for n in "abcdef")
NAME, NEXT_NAME = "zqnamea", "zqnameb"
ID, NEXT_ID = "zqcallida", "zqcallidb"
KEY, NEXT_KEY = "zqkeya", "zqkeyb"
VALUE, NEXT_VALUE = "zqvaluea", "zqvalueb"
THINKING = {"enable_thinking": True, "thinking": True}  # the two names that templates give it

_PARAMETERS = {
    "type": "object",
    "properties": {KEY: {"type": "string", "description": "a"}},
    "required": [KEY],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "a", "parameters": _PARAMETERS}}
    for name in (NAME, NEXT_NAME)
]
ASKED = {"role": "user", "content": QUESTION}


def said(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def calling(*arguments: Json, content: str = "", **fields: Any) -> Json:
    """With one call, or two."""
    names = zip((ID, NEXT_ID), (NAME, NEXT_NAME), arguments or [{KEY: VALUE}], strict=False)
    return said("assistant", content, tool_calls=[tool_call(*each) for each in names], **fields)


def answered(message: Json) -> list[Json]:
    """A question, the calls in `message`, and their results."""
    results = [said("tool", RESULT, tool_call_id=call["id"]) for call in message["tool_calls"]]
    return [ASKED, message, *results]
