"""Keys, limits, disconnects and shutdown."""

import asyncio
import contextlib
import http.client
import itertools
import json
import re
import socket
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from llamaprefix.cli import app
from llamaprefix.serve.http import gate
from llamaprefix.serve.http.app import make_app
from llamaprefix.serve.service import LocalService
from llamaprefix.serve.settings import Settings
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.support import EOS, WAIT, until, words

ROUTES = ["/v1/completions", *(f"/cache/{a}" for a in ("lookup", "warm", "pin", "unpin", "forget"))]
ENDLESS = {"prompt": "Go", "max_tokens": 8000, "logit_bias": {str(EOS): -100}}


@pytest.fixture(scope="module")
def keyed():
    keys = ("--api-key", "red", "--api-key", "blue", "--metrics-key", "operator")
    with serving(*keys, "--n-ctx", 512, "--max-body", "4kB", "--ram", "1MiB") as server:
        yield server


@contextlib.contextmanager
def posted(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=WAIT)
    with contextlib.closing(connection):
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        yield connection


@pytest.mark.parametrize("key", [None, "green", "red\xe9"])
def test_every_route_but_health_wants_a_key(keyed, key):
    for path in [*ROUTES, "/v1/chat/completions"]:
        status, reply = keyed.send(path, {"prompt": "a"}, key)
        assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    statuses = [keyed.send(path, key=key)[0] for path in ("/v1/models", "/metrics", "/health")]
    assert statuses == [401, 401, 200]
    assert keyed.send("/v1/completions", {"prompt": "a"}, "operator")[0] == 401


@pytest.mark.parametrize("salt", [None, "shared"])
def test_a_key_sees_and_changes_only_its_own(keyed, salt):
    body = {"prompt": words(1, 100), "cache_salt": salt}
    assert keyed.send("/cache/pin", body, "red")[0] == 200
    similar = {**body, "prompt": words(1, 50) + "~"}
    _, report = keyed.send("/cache/lookup", similar, "blue")
    assert (report["cached_tokens"], report["cached_text"]) == (0, "")
    assert keyed.send("/cache/unpin", body, "blue")[1] == {"released": False}
    assert keyed.send("/cache/forget", body, "blue")[1] == {"removed_tokens": 0}
    for key, cached in (("blue", 0), ("red", 99)):
        usage = keyed.send("/v1/completions", body, key)[1]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached
    assert keyed.send("/cache/unpin", body, "red")[1] == {"released": True}


def test_a_key_sees_only_its_own_metrics(keyed):
    for key in ("red", "blue"):
        keyed.send("/v1/completions", {"prompt": "a"}, key)
    red, blue, everything = (
        {sample.labels.get("key") for sample in keyed.samples(key)}
        for key in ("red", "blue", "operator")
    )
    assert len(red) == len(blue) == 1 and everything >= {*red, *blue, None} and red != blue


def test_pins_are_limited_for_each_key(keyed):
    bodies = [{"prompt": words(seed, 2), "cache_salt": "many"} for seed in range(33)]
    assert [keyed.send("/cache/pin", body, "blue")[0] for body in bodies] == [200] * 32 + [409]
    for key, body in (("red", bodies[-1]), ("blue", bodies[0])):
        assert keyed.send("/cache/pin", body, key)[0] == 200
        keyed.send("/cache/forget", body, key)
    assert keyed.send("/cache/pin", bodies[-1], "blue")[0] == 200
    for body in bodies:
        keyed.send("/cache/unpin", body, "blue")


def test_one_key_can_t_pin_the_others_out(keyed):
    bodies = [{"prompt": words(seed, 120), "cache_salt": "large"} for seed in range(8)]
    statuses = [keyed.send("/cache/pin", body, "red")[0] for body in bodies]
    assert (statuses[0], statuses[-1], keyed.send("/cache/pin", bodies[0], "blue")[0]) == (
        200,
        409,
        200,
    )
    for key, body in itertools.product(("red", "blue"), bodies):
        keyed.send("/cache/unpin", body, key)


@pytest.fixture
def service():
    settings = Settings(str(tiny_model()), {"n_ctx": 256})
    with contextlib.closing(settings.load()) as model:
        yield LocalService(model, settings)


def test_the_gate_knows_its_routes_under_a_prefix(service):
    app = make_app(service, gate.Rules(max_body=99, metrics_key="operator"))
    with TestClient(app, root_path="/llm") as client:
        assert [client.get(f"/llm/{path}").status_code for path in ("health", "metrics")] == [
            200,
            401,
        ]


def test_a_body_that_stalls_is_a_408(service, monkeypatch):
    monkeypatch.setattr(gate, "BODY_SECONDS", 0.01)
    app, sent = make_app(service, gate.Rules(max_body=99)), []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    asyncio.run(app({**scope, "headers": []}, asyncio.Event().wait, send))
    assert sent[0]["status"] == 408


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_a_413(keyed, chunked):
    body = json.dumps({"prompt": "a" * 5000}).encode()
    status, reply = keyed.send("/v1/completions", iter([body]) if chunked else body, "red")
    assert status == 413 and "4,000 bytes" in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_a_client_that_leaves_stops_its_work(stream):
    with serving("--max-queue", 1, "--ram", 0) as server:
        with posted(server, {**ENDLESS, "stream": stream}):
            until(lambda: server.metric("cache_engine_tokens") > 5)
            status, reply = server.send("/v1/completions", {"prompt": "a"})
            assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
        until(lambda: server.metric("requests_in_flight") == 0)
        assert server.settled("cache_engine_tokens") < 7000
        assert server.send("/v1/completions", {"prompt": "a"})[0] == 200
        assert server.send("/cache/pin", {"prompt": "no RAM"})[0] == 409
        assert "Traceback" not in server.log


def test_sigterm_finishes_running_requests_and_flushes(tmp_path):
    body = {**ENDLESS, "prompt": words(1, 300), "max_tokens": 1500, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with serving("--directory", tmp_path) as server, posted(server, body) as connection:
        reply = connection.getresponse()
        server.process.terminate()
        *events, last, done = re.sub("(?m)^: .*\n\n", "", reply.read().decode()).split("data: ")
        assert json.loads(last)["usage"]["completion_tokens"] == 1500 and done == "[DONE]\n\n"
        assert server.process.wait(WAIT) == 0
    whole = words(1, 300) + "".join(json.loads(e)["choices"][0]["text"] for e in events[1:])
    with serving("--directory", tmp_path) as server:
        assert server.send("/cache/lookup", {"prompt": whole})[1]["disk_tokens"] == 1799


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--api-key", ""], "key must be"),
        (["--max-body", "big"], "--max-body"),
        (["--chat-format", "none"], "--chat-format"),
        (["--parallel", "99"], "parallel"),
        ([], "in use"),
    ],
)
def test_a_bad_option_is_one_line(options, cause, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = ["--port", str(taken.getsockname()[1])]
        result = CliRunner().invoke(app, ["serve", str(tiny_model()), *port, *options])
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.sweep
def test_schemathesis_finds_no_server_error(tmp_path):
    with serving("--n-ctx", 256) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--max-examples", "40", "--seed", "1"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.metric("requests_total", status="200") > 50
        assert "Traceback" not in server.log
