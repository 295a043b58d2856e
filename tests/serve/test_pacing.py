"""Slow templates and large images are bounded over all requests, and our faults are 500s."""

import base64
import http.client
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from llamaprefix.chat.render import pacing
from llamaprefix.chat.render.formats import JinjaFormat
from llamaprefix.engine.projector import Projector
from llamaprefix.scheduler.runner import Runner
from llamaprefix.serve.replies import Choice
from llamaprefix.serve.service import MOST_WITH_IMAGES
from llamaprefix.serve.settings import Defaults
from llamaprefix.testing import tiny_model, tiny_vision_model
from tests.chat.templates import assistant, needs_templates, results, source
from tests.images import picture, showing
from tests.serve.process import serving
from tests.serve.scripted import routes
from tests.support import until, user

CALLED = assistant("", {"city": "Oslo"})
AGENT_RUN = [user("Go"), *[CALLED, *results(CALLED)] * 2047]
# It writes next to nothing, so any chat fits, and takes minutes over the longest.
CUBIC = """{% for a in messages %}{% for b in messages %}{% for c in messages %}
{%- endfor %}{% endfor %}{% endfor %}{{ messages[-1].content }}"""


@needs_templates
@pytest.mark.parametrize("name", ["Cohere2MoE", "google-gemma-4-31B-it"])
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.sweep
def test_a_chat_that_cannot_fit_is_refused_without_being_rendered_whole(monkeypatch, name, kind):
    finished, fill = [], JinjaFormat.__call__

    def noting(template, messages, variables):
        text = fill(template, messages, variables)
        finished.append(len(messages))
        return text

    with routes(tiny_model(kind, chat_template=source(name))) as server:
        monkeypatch.setattr(JinjaFormat, "__call__", noting)
        assert server.chat(AGENT_RUN, 400)["error"]["code"] == "context_length_exceeded"
        assert max(finished) < 200
        assert server.chat(AGENT_RUN[:21], max_tokens=1)


@needs_templates
def test_thoughts_that_the_whole_chat_loses_do_not_count_against_its_start(monkeypatch):
    called = assistant("", {"city": "Oslo"}, thought="Hm. " * 200)
    chat = [user("Go"), *[called, *results(called)] * 40, assistant("Done."), user("Thanks")]
    monkeypatch.setattr(pacing, "LIGHT_SECONDS", 0)
    with routes(tiny_model(chat_template=source("openai-gpt-oss-120b")), n_ctx=10_000) as server:
        assert server.chat(chat, max_tokens=1)


def test_few_requests_at_once_keep_their_images(monkeypatch):
    running, counts, updates = set(), [], Choice.updates

    async def counted(choice, scoring):
        running.add(choice)
        counts.append(len(running))
        async for update in updates(choice, scoring):
            yield update
        running.remove(choice)

    monkeypatch.setattr(Choice, "updates", counted)
    model, projector = tiny_vision_model()
    with routes(model, defaults=Defaults(mmproj=str(projector))) as server:
        reply = server.chat([showing(picture(1), "Who?")], n=20, max_tokens=8)
    assert len(reply["choices"]) == 20 and 1 < max(counts) <= MOST_WITH_IMAGES


@pytest.mark.parametrize("overflow", ["error", "trim"])
def test_a_slow_chat_gets_the_tokens_of_a_quick_one(monkeypatch, overflow):
    chat = [user(str(n)) | {"role": ("user", "assistant")[n % 2]} for n in range(301)]
    n_ctx = 8192 if overflow == "error" else 512
    with routes(tiny_model(), {"overflow": overflow}, n_ctx=n_ctx) as server:
        quick = server.prompt(chat)
        monkeypatch.setattr(pacing, "LIGHT_SECONDS", 0)
        assert server.prompt(chat) == quick


def test_rendering_stops_when_its_clients_leave_and_holds_up_no_quick_chat():
    with serving(model=tiny_model(chat_template=CUBIC)) as server:
        process, clients = psutil.Process(server.process.pid), []
        began = process.cpu_times().user
        for _ in range(3):
            clients.append(http.client.HTTPConnection("127.0.0.1", server.port))
            body = json.dumps({"messages": [user("a"), assistant("b")] * 2048})
            clients[-1].request("POST", "/tokenize", body, {"Content-Type": "application/json"})
        until(lambda: process.cpu_times().user - began > 1.5)
        body = {"messages": [user("Hi")], "max_tokens": 1}
        assert server.send("/v1/chat/completions", body)[0] == 200
        for client in clients:
            client.close()
        until(lambda: process.cpu_percent(0.3) < 5, seconds=20)


def test_only_one_chat_at_a_time_has_its_images_decoded(monkeypatch):
    file, inside, counts = io.BytesIO(), set(), []
    Image.new("1", (2000, 2000)).save(file, "PNG")
    chat = [showing(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")]

    def counted(real):
        def call(*arguments, **options):
            inside.add(threading.get_ident())
            counts.append(len(inside))
            try:
                return real(*arguments, **options)
            finally:
                inside.discard(threading.get_ident())

        return call

    model, projector = tiny_vision_model("qwen2vl")
    with routes(model, defaults=Defaults(mmproj=str(projector)), n_ctx=256) as server:
        monkeypatch.setattr(Image.Image, "convert", counted(Image.Image.convert))
        monkeypatch.setattr(Projector, "prompt_of", counted(Projector.prompt_of))
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda _: server.chat(chat, 400), range(6)))
    assert counts == [1] * 12


@pytest.mark.heals
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_of_ours_is_a_logged_500(monkeypatch, caplog, error, stream):
    def fail(*_):
        raise error("our own bug")

    with routes(tiny_model()) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "_decode", fail)
            reply = server.chat([user("Hi")], 200 if stream else 500, stream=stream)
        assert (reply[-1] if stream else reply)["error"]["type"] == "server_error"
        assert "our own bug" in caplog.text and "our own bug" not in str(reply)
        assert stream or 'status="500"' in server.http.get("/metrics").text
        assert server.chat([user("Hi")], max_tokens=1)


@needs_templates
@pytest.mark.parametrize("properties", [["a"], "x", {"a": {"type": "object", "properties": [1]}}])
def test_a_malformed_tool_is_never_our_fault(properties):
    function = {"name": "f", "parameters": {"type": "object", "properties": properties}}
    body = {"messages": [user("Hi")], "tools": [{"type": "function", "function": function}]}
    with routes(tiny_model(chat_template=source("openai-gpt-oss-120b"))) as server:
        assert server.http.post("/tokenize", json=body).status_code in (200, 400)
