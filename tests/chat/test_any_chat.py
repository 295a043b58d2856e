"""Whatever OpenAI's types allow, however odd or sparse, renders on every chat template."""

import functools
import random

import pytest

from llamaprefix.chat.render.messages import tool_for_template
from llamaprefix.serve.protocols.bodies import Message
from tests.chat.templates import NAMES, QUESTION, TOOLS, assistant, needs_templates, real, results
from tests.support import system, user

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


def marked(message, word):
    """With a word of its own, unless it is a reply, which a template may rewrite."""
    message = Message.model_validate(message).plain()
    is_marked = message["role"] != "assistant" and message["content"]
    return message | {"content": f"{message['content']} {word}"} if is_marked else message


def kept_start(name, chat, added, tools):
    """Whether the prompt stays, up to the last word that lies before any rewritten reply."""
    before, after = (real(name).render(each, tools=tools) for each in (chat, [*chat, added]))
    opens_a_turn = added["role"] in ("user", "system")
    fixed = (
        m for m in chat if m["role"] == "user" or not (opens_a_turn or m["role"] == "assistant")
    )
    words = [each["content"].split()[-1] for each in fixed if each["content"]]
    end = max((before.rfind(word) + len(word) for word in words if word in before), default=0)
    return before[:end] == after[:end]


@functools.cache
def moves_its_own_text(name):
    """Some templates write the tools or the system prompt into the last question."""
    roles = ("system", "user", "assistant", "user")
    chat = [marked({"role": role, "content": "Words"}, f"w{n}x") for n, role in enumerate(roles)]
    return not kept_start(name, chat[:3], chat[3], TOOLS)


@pytest.mark.parametrize("name", NAMES)
def test_a_message_added_at_the_end_changes_no_earlier_token(name):
    rng, changed = random.Random(name), []
    for added in MESSAGES:
        chat = [MESSAGES[0], MESSAGES[2], *rng.choices(MESSAGES, k=rng.randint(0, 5)), added]
        *chat, added = (marked(each, f"w{n}x") for n, each in enumerate(chat))
        tools = list(map(tool_for_template, rng.choice(TOOL_LISTS) or ()))
        if not kept_start(name, chat, added, tools):
            changed.append((chat, added, tools))
    assert moves_its_own_text(name) or not changed[:1]


def test_few_templates_move_their_own_text():
    assert sum(map(moves_its_own_text, NAMES)) <= 5


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_was_cut_off_changes_only_itself(name):
    sound, cut_off = assistant("", {"city": "Oslo"}), assistant("", {"city": "Rome"})
    cut_off["tool_calls"][0]["function"]["arguments"] = '{"city": "Ro'
    chat = [system("Rules"), QUESTION, sound, *results(sound), sound, *results(sound)]
    before, after = (real(name).render(c) for c in (chat, [*chat, cut_off, *results(cut_off)]))
    assert after.startswith(before[: before.rindex("sunny")])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rules", [[], [system("Rules")]], ids=["alone", "second"])
def test_a_late_system_message_stays_in_its_place(name, rules):
    prompt = real(name).render([*rules, QUESTION, assistant("Fine"), system("Hurry"), user("And?")])
    assert prompt.index("Fine") < prompt.index("Hurry")
