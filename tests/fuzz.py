"""A mutation fuzzer for the server's routes and the log reader: python -m tests.fuzz SEED COUNT

It starts a server of its own on loopback, with a cap on its memory. A crash, a 500, an error
inside a stream or a request that takes longer than `PATIENCE` ends the run.
"""

import copy
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from llamaprefix.replay.log import read_log
from llamaprefix.testing import scripted_model
from tests.serve.process import serving
from tests.serve.scripted import AGENT, CITY, FUNCTION
from tests.support import user, with_pre_tokenizer

PATIENCE, HEADROOM = 30, 2 * 2**30  # seconds; bytes of address space
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-z]+$", "minLength": 1},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
        "size": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]},
    },
    "$defs": {"tag": {"enum": ["a", "b"]}},
    "required": ["code"],
}
_STRICT = FUNCTION | {"parameters": SCHEMA, "strict": True}
_CALLED = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_MARKED = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
_CHAT = [
    {"role": "system", "content": [_MARKED]},
    user("Weather?"),
    {
        "role": "assistant",
        "reasoning_content": "Hm",
        "tool_calls": [{"id": "a", "function": _CALLED}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Rain"},
]
_TOOLS = [{"type": "function", "function": _STRICT}]
_COMMON = {"stream": False, "cache_salt": "a", "cache_prompt": True, "seed": 1, "temperature": 0.5}
_ANTHROPIC = {
    "system": [_MARKED],
    "messages": [
        user("Weather?"),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}],
        },
        user([{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}]),
    ],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["x"],
}
SEEDS = [
    (
        "/v1/chat/completions",
        {"messages": _CHAT, "tools": _TOOLS, "tool_choice": "required", "n": 2},
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [user("Hi"), {"role": "assistant", "content": "Well"}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "chat_template_kwargs": {"enable_thinking": True},
            "continue_final_message": False,
            "logprobs": True,
            "top_logprobs": 2,
            "logit_bias": {"65": 5},
        },
    ),
    ("/v1/completions", {"prompt": ["Once", "Twice"], "echo": True, "logprobs": 1, "stop": ["x"]}),
    ("/v1/completions", {"prompt": [65, 66], "json_schema": CITY, "top_k": 3, "min_p": 0.1}),
    (
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [
                user([{"type": "input_text", "text": "Weather?"}]),
                {"type": "function_call", "call_id": "a", **_CALLED},
                {"type": "function_call_output", "call_id": "a", "output": "Rain"},
            ],
            "tools": [{"type": "function", **_STRICT}],
            "text": {"format": {"type": "json_schema", "schema": CITY}},
            "metadata": {"a": "b"},
        },
    ),
    ("/v1/messages", _ANTHROPIC),
    ("/v1/messages/count_tokens", _ANTHROPIC),
    ("/tokenize", {"prompt": "Hello"}),
    ("/cache/clear", {"all_salts": False}),
    *(
        (f"/cache/{action}", {"messages": _CHAT[:2], "tools": _TOOLS})
        for action in ("lookup", "warm", "pin", "unpin", "forget")
    ),
]
_SCALARS = [None, True, False, 0, -1, 1, 2**31, 2**64, 1e308, -0.5, float("nan"), "", "#", "\0"]
_TEXTS = [
    "\ud800",
    "\udc00shared",
    "<|im_end|>",
    "<tool_call>",
    "</think>",
    "{{ 1 }}",
    '"',
    "(",
    "é",
]
_UNITS = ["a", " ", "7", "-", "a?", "(", "[", "中", "<|im_start|>", '{"a":']
_KEYWORDS = [
    "$ref",
    "allOf",
    "oneOf",
    "not",
    "const",
    "enum",
    "format",
    "pattern",
    "type",
    "images",
]


def cap_memory(server):
    server.send("/v1/completions", {"prompt": "a", "json_schema": {}, "max_tokens": 1})
    pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[0])
    most = pages * resource.getpagesize() + HEADROOM
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (most, most))


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _mutate(body, rng):
    parent, key = rng.choice(list(_places(body)))
    old, kind = parent[key], rng.random()
    donor, name = rng.choice(list(_places(copy.deepcopy(rng.choice(SEEDS)[1]))))
    if kind < 0.1:
        del parent[key]
    elif kind < 0.25:
        parent[key] = rng.choice(_SCALARS)
    elif kind < 0.35:
        parent[key] = donor[name]
    elif kind < 0.45 and isinstance(parent, dict):
        parent[rng.choice([str(name), *_KEYWORDS])] = rng.choice([donor[name], "#", [{}]])
    elif kind < 0.5:
        for _ in range(rng.choice([2, 60, 200])):
            old = rng.choice([[old], {"items": old}])
        parent[key] = old
    elif isinstance(old, str):
        long = rng.choice(_UNITS) * rng.choice([3, 300, 100_000])
        parent[key] = rng.choice([old + rng.choice(_TEXTS), rng.choice(_TEXTS), long])
    elif isinstance(old, list):
        parent[key] = old * rng.choice([0, 2, 50])
    elif isinstance(old, bool):
        parent[key] = not old


def requests(rng):
    while True:
        path, seed = rng.choice(SEEDS)
        body = copy.deepcopy(_COMMON | seed | {"stream": rng.random() < 0.4})
        for _ in range(rng.choice([1, 1, 2, 3])):
            _mutate(body, rng)
        data = bytearray(json.dumps(body).encode()[: 2**19])
        if rng.random() < 0.05:
            data[rng.randrange(len(data))] = rng.randrange(256)
        yield path, bytes(data)


def run(seed, count):
    """Returns the totals by status."""
    totals, stream = Counter(), requests(random.Random(seed))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = with_pre_tokenizer(scripted_model(AGENT), "tekken", folder)
        options = "--n-ctx", 2048, "--max-body", "512KiB", "--max-tokens", 24, "--directory", folder
        with serving(*options, "--no-log-requests", model=model) as server:
            cap_memory(server)
            for number in range(count):
                path, data = next(stream)
                began = time.monotonic()
                status, reply = server.send(path, data)
                story = f"request {number} to {path}: {data[:2000]!r}\n{server.log[-3000:]}"
                assert status < 500 and "server_error" not in str(reply), story
                seconds = time.monotonic() - began
                assert seconds < PATIENCE, story
                totals[status] += 1
                totals["slowest, ms"] = max(totals["slowest, ms"], round(1000 * seconds))
                (folder / "log.jsonl").write_bytes(data)
                read = read_log(folder / "log.jsonl", transcripts=True, on_error=lambda _: None)
                totals["logs read"] += bool(list(read))
            assert "Traceback" not in server.log, server.log[-3000:]
    return totals


if __name__ == "__main__":
    print(dict(run(*map(int, sys.argv[1:]))))
