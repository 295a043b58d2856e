"""Whatever OpenAI's types allow, however odd or sparse, renders on every chat template."""

import random

import pytest

from llamaprefix.chat.render.messages import tool_for_template
from llamaprefix.serve.protocols.bodies import Message
from tests.chat.templates import NAMES, TOOLS, needs_templates, real

pytestmark = needs_templates


def call(arguments, name="weather"):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}


MESSAGES = [
    *({"role": role, "content": "Words"} for role in ("system", "developer", "user", "assistant")),
    *({"role": role, "content": ""} for role in ("system", "user", "assistant")),
    {"role": "user", "name": "ada", "content": [{"type": "text", "text": "Part"}] * 2},
    {"role": "user", "content": []},
    {"role": "assistant"},
    {"role": "assistant", "refusal": "No"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
    {"role": "assistant", "content": "Words", "reasoning_content": "Hm", "tool_calls": []},
    *(
        {"role": "assistant", "tool_calls": [call(text)]}
        for text in ("", "{", "[1]", '{"a": null}')
    ),
    {"role": "assistant", "content": "Words", "tool_calls": [call("{}"), call("{}", "other")]},
    {"role": "assistant", "function_call": {"name": "weather", "arguments": "{}"}},
    {"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "a", "input": ""}}]},
    {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    {"role": "tool", "tool_call_id": "unknown", "content": ""},
    {"role": "function", "name": "weather", "content": None},
]
PARAMETERS = [
    None,
    {},
    {"type": "object", "properties": {"a": {}, "b": True, "c": {"type": ["string", "null"]}}},
    {"properties": {"a": {"type": "array"}, "b": {"anyOf": [{"$ref": "#/$defs/B"}]}}},
]
TOOL_LISTS = [None, TOOLS, *([{"function": {"name": "a", "parameters": p}}] for p in PARAMETERS)]


@pytest.mark.parametrize("name", NAMES)
def test_an_odd_chat_renders_and_keeps_its_question(name):
    rng = random.Random(name)
    for first in MESSAGES:
        chat = [first, *rng.choices(MESSAGES, k=rng.randint(0, 4))]
        chat = [Message.model_validate(message).plain() for message in chat]
        tools = list(map(tool_for_template, rng.choice(TOOL_LISTS) or ()))
        assert real(name).render(chat, tools=tools), chat
        asked = real(name).render([*chat, {"role": "user", "content": "Why so"}], tools=tools)
        assert "Why so" in asked, chat
