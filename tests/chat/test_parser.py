"""The parser's properties, on seeded random replies."""

import json
import random
import sys

import pytest

from llamaprefix.chat.events import Arguments, CallEnd, CallStart, Text
from llamaprefix.chat.parse.cursor import Cursor
from tests.chat.templates import QUESTION, assistant, cut, meaning, needs_templates, real

pytestmark = needs_templates

# One template for each way of writing a call.
FORMS = [
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "GLM-4.6",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "deepseek-ai-DeepSeek-V3.2",
    "Kimi-K2-Thinking",
    "meta-llama-Llama-3.1-8B-Instruct",
]
OSLO = {"city": "Oslo"}


def word(rng):
    return "".join(rng.choices("ab 1\n\"'\\{}[]<>,:=/é车🙂", k=rng.randint(0, 12))).join("az")


def value(rng, depth):
    scalars = [word(rng), rng.randint(-99, 99), rng.random(), True, None]
    if not depth or rng.random() < 0.5:
        return rng.choice(scalars)
    items = [value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice([items, {f"k{n}": item for n, item in enumerate(items)}])


@pytest.mark.parametrize("name", FORMS)
def test_random_arguments_come_back(name):
    rng = random.Random(name)
    for _ in range(40):
        more = {"days": rng.randint(-9, 9), "tags": [value(rng, 2)], "more": {"k": value(rng, 2)}}
        message = assistant("", {"city": word(rng)} | dict(rng.sample(list(more.items()), 2)))
        prompt, reply = real(name).written(message)
        assert meaning(real(name).parse(prompt, cut(reply, rng))) == meaning(message), reply


@pytest.mark.parametrize("name", FORMS)
def test_a_damaged_reply_parses_alike_however_it_is_cut_and_gives_only_whole_calls(name):
    rng = random.Random(name)
    message = assistant("Let me look.", OSLO, OSLO | {"tags": [1, "a"]}, thought="I wonder.")
    prompt, reply = real(name).written(message)
    for _ in range(150):
        parts = cut(reply, rng, 30)
        parts.insert(rng.randrange(len(parts)), rng.choice(parts))
        del parts[rng.randrange(len(parts))]
        damaged = "".join(parts)[: rng.choice([None, rng.randrange(len(reply))])]
        whole = meaning(real(name).parse(prompt, [damaged]))
        assert all(isinstance(arguments, dict) for _, arguments in whole[2])
        for pieces in (list(damaged), cut(damaged, rng)):
            assert meaning(real(name).parse(prompt, pieces)) == whole, damaged
        events = real(name).events(prompt, cut(damaged, rng))
        kinds = [type(event) for event in events if isinstance(event, CallStart | CallEnd)]
        assert kinds == [CallStart, CallEnd] * (len(kinds) // 2)


def steps(work):
    """The lines of Python that it runs, and the longest text that the cursor held."""
    count = longest = 0

    def trace(frame, event, argument):
        nonlocal count, longest
        count += 1
        if isinstance(cursor := frame.f_locals.get("self"), Cursor):
            longest = max(longest, len(vars(cursor).get("text", "")))
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count, longest


@pytest.mark.parametrize("name", FORMS[:4])
@pytest.mark.parametrize("filler", ["word ", " ", "\n", "<", "</parameter>", '\\"', "<tool_call>"])
def test_work_is_linear_in_the_reply(name, filler):
    def cost(count):
        long = f"a{filler * (count // len(filler))}z"
        prompt, reply = real(name).written(assistant("", {"city": long}, thought=long))
        pieces = cut(long + reply + long, random.Random(0)), cut(reply, random.Random(0))
        return steps(lambda: [real(name).events(prompt, each) for each in pieces])

    cost(10)
    (short, _), (long, held) = cost(300), cost(1200)
    assert long < 4.5 * short and held < 300


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
        ' {"name":"weather","parameters":{"city":"Oslo"}}',
        '{"arguments": {"city": "Oslo"}, "name": "weather"}',
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>',
    ],
)
@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"])
def test_a_call_in_plain_json_counts_on_any_template(name, reply):
    prompt = real(name).render([QUESTION])
    assert meaning(real(name).parse(prompt, list(reply))) == ("", "", [("weather", OSLO)])


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "Ada", "arguments": {}}',
        '<tool_call>\n{"name": "weathers", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>',
        "  Use <tool_call> for that.  ",
    ],
)
def test_what_is_no_call_stays_text(reply):
    model = real("Qwen-Qwen2.5-7B-Instruct")
    assert meaning(model.parse(model.render([QUESTION]), list(reply))) == ("", reply, [])


def test_a_marker_inside_an_argument_is_text():
    note = "</parameter> and </function> </tool_call> <think>"
    prompt, reply = real("Qwen3-Coder").written(assistant("", OSLO | {"note": note}))
    events = real("Qwen3-Coder").events(prompt, list(reply))
    assert json.loads("".join(e.text for e in events if isinstance(e, Arguments)))["note"] == note
    assert not any(isinstance(event, Text) for event in events)
