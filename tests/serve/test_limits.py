"""Requests that would kill or stall the process are answered or refused."""

import enum
import string

import pydantic
import pytest

from llamaprefix.testing import tiny_model
from tests import fuzz
from tests.serve.process import serving
from tests.support import user, with_pre_tokenizer


def chain(length, link=lambda schema: schema):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "integer"}}}


def nested(schema, depth):
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def patterned(count, combined="allOf"):
    return {"type": "string", combined: [{"pattern": f"a.{{{n}}}"} for n in range(count)]}


def branching(count, branches):
    signs = string.ascii_letters + string.digits
    patterns = (
        "|".join(f"[^{signs[n]}]{'.' * (n * k % 7)}{signs[(n + k) % 62]}" for n in range(branches))
        for k in range(count)
    )
    return {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}


def each_with_a_pattern(count):
    links = chain(count)["$defs"]
    return {name: link | {"pattern": f"a.{{{name}}}"} for name, link in links.items()}


def keyed(count):
    return {"type": "object", "patternProperties": {f"^{n}a.*b$": {} for n in range(count)}}


TOO_MUCH = {
    "$refs add up": [chain(1300), chain(12, lambda schema: nested(schema, 100))],
    "pattern is longer": [{"type": "string", "pattern": "a?" * 30_000}],
    "256 patterns": [patterned(2000, "anyOf")],
    "in combination": [
        patterned(32),
        branching(4, 62),
        {**chain(32), "$defs": each_with_a_pattern(32)},
    ],
    "patternProperties": [keyed(100)],
    "properties": [{"properties": dict.fromkeys(map(str, range(5000)), {})}],  # noqa: RUF024
    "nested": [nested({}, 200)],
}
AT_THE_LIMITS = [
    chain(340),
    chain(9, lambda schema: nested(schema, 100)),
    patterned(256, "anyOf"),
    patterned(16),
    branching(3, 39),
    keyed(32),
    {"type": "string", "pattern": "a?" * 1024},
    {"const": "a" * 60_000},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = with_pre_tokenizer(tiny_model(), "tekken", tmp_path_factory.mktemp("model"))
    with serving(model=model) as server:
        fuzz.cap_memory(server)
        yield server
        assert server.send("/health")[0] == 200


def asking(schema):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    chat = {"messages": [user("Hi")], "max_tokens": 8}
    yield chat | {"response_format": {"type": "json_object", "schema": schema}}
    yield chat | {"tools": [tool], "tool_choice": "required"}


@pytest.mark.parametrize("limit", TOO_MUCH)
def test_a_schema_past_a_limit_is_refused_by_name(server, limit):
    for body in (body for schema in TOO_MUCH[limit] for body in asking(schema)):
        status, reply = server.send("/v1/chat/completions", body)
        assert status == 400 and limit in reply["error"]["message"]


@pytest.mark.parametrize("schema", AT_THE_LIMITS, ids=lambda schema: str(schema)[:30])
def test_a_schema_at_a_limit_is_answered_or_refused(server, schema):
    assert {server.send("/v1/chat/completions", body)[0] for body in asking(schema)} <= {200, 400}


def test_a_large_real_schema_is_below_the_limits(server):
    colour = enum.Enum("Colour", {"red": "red"})
    model = pydantic.create_model("Leaf", colour=(colour, ...))
    for n in range(20):
        code = (str, pydantic.Field(pattern=r"^[A-Z]{2}\d{4}$"))
        model = pydantic.create_model(f"Level{n}", code=code, below=(list[model] | None, None))
    assert server.send("/v1/chat/completions", next(asking(model.model_json_schema())))[0] == 200


@pytest.mark.parametrize("run", ["a", " "])
def test_a_long_run_is_refused_only_for_its_length(server, run):
    status, reply = server.send("/v1/chat/completions", {"messages": [user(run * 100_000 + ".")]})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert server.send("/tokenize", {"prompt": run * 100_000})[1]["count"] == 100_000


@pytest.mark.sweep
def test_a_seeded_fuzzer_finds_no_crash_hang_or_500():
    totals = fuzz.run(seed=0, count=600)
    assert totals[200] > 100 and totals[400] > 100 and totals["logs read"] > 100
