"""Every chat template in llama.cpp's source: what it renders is parsed back into the message."""

import random
from pathlib import Path

import pytest

from tests.chat.templates import (
    NAMES,
    QUESTION,
    assistant,
    cut,
    meaning,
    needs_templates,
    real,
    results,
)

pytestmark = needs_templates

OSLO, THOUGHT = {"city": "Oslo"}, "I wonder.\n\nIt is far north."
MESSAGES = {
    "text": assistant("It is <b>cold</b>, and {dark}.\n\n[1] Say 'brr'."),
    "thought and text": assistant("It is cold.", thought=THOUGHT),
    "call": assistant("", OSLO),
    "no arguments": assistant("", {}),
    "text and call": assistant("Let me look.", OSLO),
    "thought and call": assistant("", OSLO, thought=THOUGHT),
    "parallel calls": assistant("", OSLO, {"city": "Lima", "days": 2}),
    "strings": assistant("", {"city": "São 车 🙂, <b> & {x}: [y]", "note": "123"}),
    "quotes": assistant("", {"city": 'He said "no", it\'s C:\\new', "note": "a\n  b\n\nc"}),
    "numbers": assistant("", OSLO | {"days": -3, "scale": 2.5e-07, "fresh": False}),
    "nested": assistant(
        "", OSLO | {"tags": ["a, b", 1, [], None], "more": {"x": {"y": [True, "}"]}, "z": {}}}
    ),
}
FAILING = {"MiniMax-M3"}


def faults(name):
    model, rng = real(name), random.Random(name)
    for case, message in MESSAGES.items():
        if case == "parallel calls" and not model.template.has_parallel_calls:
            continue
        prompt, reply = model.written(message)
        thought, text, calls = meaning(message)
        kept = (thought if thought in reply else "", text if text in reply else "", calls)
        as_thought = message | {"content": "", "reasoning_content": text}
        if text and calls and (not kept[1] or model.written(as_thought)[1] == reply):
            continue  # the template has no place for text beside a call
        for pieces in ([reply], list(reply), cut(reply, rng), cut(reply, rng, 40)):
            if meaning(parsed := model.parse(prompt, pieces)) != kept:
                yield case, reply, parsed
                break
        else:
            ours, theirs = (model.render([QUESTION, m, *results(m)]) for m in (parsed, message))
            said = reply[: reply.rindex("Oslo")] if "Oslo" in reply else reply.rstrip()
            if (prompt + said in theirs) and prompt + said not in ours:
                yield case, "the next turn misses", ours[len(prompt) :]


@pytest.mark.parametrize("name", NAMES)
def test_what_a_template_renders_is_parsed_back_and_hits_in_the_next_turn(name):
    if real(name).template.writes_calls:
        found = list(faults(name))
        assert bool(found) == (name in FAILING), found
    else:
        prompt, reply = real(name).written(MESSAGES["text"])
        assert (
            real(name).parse(prompt, list(reply))["content"].rstrip() == MESSAGES["text"]["content"]
        )


def test_the_docs_name_the_templates_that_fail():
    with_calls = {name for name in NAMES if real(name).template.writes_calls}
    assert len(with_calls - FAILING) >= 55
    page = (Path(__file__).parents[2] / "docs/server.md").read_text()
    assert f"{len(with_calls - FAILING)} of the {len(with_calls)}" in page
    assert all(name in page for name in FAILING)
