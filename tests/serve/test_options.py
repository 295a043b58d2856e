"""What an operator sets and sees."""

import http.client
import json
import os
import subprocess
import sys
import time
from importlib.metadata import version

import pytest

from llamaprefix.serve.http import answer
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.serve.scripted import routes
from tests.support import EOS, WAIT, user, words, wrapped

TEMPLATE = "{{ greeting }}\n{% for m in messages %}{{ m.content }}\n{% endfor %}"
SITE = "https://chat.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The template is saved as Windows would."""
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    options = ["--chat-template-file", template, "--chat-template-kwargs", '{"greeting": "Hello"}']
    options += ["--alias", "acme/helper", "--cors-origin", SITE, "--temperature", 0]
    with serving(*options, "--max-tokens", 3, "--n-batch", 64) as server:
        yield server


def test_the_template_and_its_arguments_are_the_operator_s_unless_a_request_has_its_own(server):
    def prompt(**body):
        return bytes(server.send("/tokenize", {"messages": [user("Hi")], **body})[1]["tokens"])

    assert prompt() == b"Hello\nHi\n"
    assert prompt(chat_template_kwargs={"greeting": "Yo"}) == b"Yo\nHi\n"
    assert server.send("/tokenize", {"content": "Hi"})[1] == {"tokens": list(b"Hi"), "count": 2}


def test_sampling_is_the_operator_s_unless_a_request_has_its_own(server):
    def text(**body):
        body |= {"messages": [user("Hi")], "logit_bias": {str(EOS): -100}}
        return server.send("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]

    assert text() == text() == text(max_tokens=9)[:3] != text(max_tokens=9)


def test_the_model_has_its_alias(server):
    assert server.client().models.retrieve("acme/helper").id == "acme/helper"
    status, reply = server.send("/v1/models/other")
    assert (status, reply["error"]["code"]) == (404, "model_not_found")


def test_only_the_given_origin_may_call(server):
    def allowed(origin):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=WAIT)
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        connection.request("OPTIONS", "/v1/messages", headers=headers)
        reply = connection.getresponse()
        connection.close()
        return reply.getheader("Access-Control-Allow-Origin")

    assert (allowed(SITE), allowed("https://other.example")) == (SITE, None)


def test_the_log_has_counts_and_no_text(server):
    server.send("/v1/completions", {"prompt": "My secret is safe.", "max_tokens": 1})
    server.send("/health")
    assert "'/v1/completions' 200 prompt=18 cached=0 reply=1" in server.log
    assert "secret" not in server.log


def test_a_template_without_tools_is_said_at_start(server):
    assert "has no tools" in server.log.partition("Serving")[0]


def test_a_stream_shows_a_long_prefill_s_progress(server):
    body = {"messages": [user(words(1, 300))], "stream": True}
    lines = server.send("/v1/chat/completions", body)[1].split("\n\n")
    assert lines[0].startswith(": prefill ") and json.loads(lines[-3].removeprefix("data: "))


def test_a_silent_stream_gets_pings(monkeypatch):
    def slowly(real, *args):
        time.sleep(0.2)
        return real(*args)

    monkeypatch.setattr(answer, "PING_SECONDS", 0.02)
    with routes(tiny_model()) as server, wrapped("llama_decode", slowly):
        body = {"messages": [user("Hi")], "stream": True, "max_tokens": 1}
        assert server.http.post("/v1/chat/completions", json=body).text.startswith(": ping\n\n")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--version"], version("llamaprefix")),
        (["serve", tiny_model(), "--chat-template-kwargs", "[]"], "must be a JSON object"),
    ],
)
def test_the_command_line_answers(options, said):
    command = [sys.executable, "-m", "llamaprefix", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=WAIT)
    assert said in result.stdout + result.stderr


def test_threads_follow_the_cpus_that_the_process_may_use():
    program = f"""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.cpu_count = lambda: 64
from llamaprefix.serve.settings import Settings
llm = Settings({str(tiny_model())!r}).load().settings
print(llm.n_threads, llm.n_threads_batch)
"""
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("this system has no affinity")
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 1\n"


@pytest.mark.parametrize(
    ("llama", "cache", "is_full"),
    [({}, {}, False), ({"swa_full": True}, {}, True), ({}, {"deterministic": True}, True)],
)
def test_a_sliding_window_keeps_its_old_cells_only_if_asked(load, llama, cache, is_full):
    assert load("swa", cache | {"tune": True}, **llama).context_params.swa_full == is_full
