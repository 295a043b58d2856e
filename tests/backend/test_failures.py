"""A device that fails. Metal's failure is acted out here: its line is sent through ggml's log."""

import contextlib
import ctypes
import os
import warnings
from types import SimpleNamespace

import llama_cpp
import numpy as np
import openai
import psutil
import pytest

from llamaprefix import EngineError
from llamaprefix.dropin.llama import model_of
from llamaprefix.engine.upstream import ggml
from llamaprefix.testing import KINDS, tiny_model
from tests.serve.process import serving
from tests.serve.scripted import routes
from tests.support import EOS, WAIT, ask, is_in_memory, is_on_disk, text, until, user, wrapped

ERROR = 4
METALS_LINE = b"ggml_metal_synchronize: error: command buffer 1 failed with status 5\n"


@contextlib.contextmanager
def failing_like_metal(engine):
    """The decode returns 0, and only the log knows. Every later one returns -3."""
    device = SimpleNamespace(has_failed=False)
    engine.is_offloaded = True

    def synchronize(real, ctx):
        real(ctx)
        device.has_failed = True
        ggml("ggml_log_internal", None, ctypes.c_int, ctypes.c_char_p)(ERROR, METALS_LINE)

    def decode(real, *arguments):
        return -3 if device.has_failed else real(*arguments)

    with wrapped("llama_synchronize", synchronize), wrapped("llama_decode", decode):
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_failed_in_silence_is_neither_answered_nor_kept(load, tmp_path, kind):
    llm, good, bad = load(kind, {"directory": tmp_path}), text(1, 100), text(2, 60)
    ask(llm, good)
    with failing_like_metal(model_of(llm).manager.engine):
        for cause in ("command buffer 1 failed", "returned -3"):
            with pytest.raises(EngineError, match=cause):
                llm(good + bad, max_tokens=1)
        llm.prefix_cache.flush()
    assert is_on_disk(tmp_path, good) and not is_on_disk(tmp_path, bad)
    assert not is_in_memory(llm, bad)
    ask(llm, good + bad)


def test_the_failure_is_heard_after_other_code_has_set_the_log(load):
    llm, before = load(), (llama_cpp.llama_log_callback(), ctypes.c_void_p())
    engine, silent = model_of(llm).manager.engine, llama_cpp.llama_log_callback(lambda *_: None)
    engine.is_offloaded = True
    ask(llm, text(1, 10))
    llama_cpp.llama_log_get(*map(ctypes.byref, before))
    llama_cpp.llama_log_set(silent, None)
    try:
        with failing_like_metal(engine), pytest.raises(EngineError, match="command buffer"):
            llm(text(2, 10), max_tokens=1)
    finally:
        llama_cpp.llama_log_set(*before)


@pytest.mark.heals
def test_health_is_503_while_the_device_fails():
    with routes(tiny_model()) as server:
        assert server.http.get("/health").status_code == 200
        with failing_like_metal(server.model.manager.engine):
            for _ in range(2):
                server.chat([user("Hi")], status=500)
                assert server.http.get("/health").json()["error"]["code"] == "device_failed"


@pytest.mark.skipif("rpc" not in os.environ.get("LLAMAPREFIX_BACKEND", ""), reason="it needs RPC")
def test_when_the_device_is_killed_in_a_decode_all_are_told_and_the_store_stays_right(
    load, tmp_path
):
    def complete(client, prompt, **more):
        arguments = {"model": "any", "temperature": 0, "logit_bias": {str(EOS): -100}}
        with warnings.catch_warnings(action="ignore"):  # OpenAI has deprecated the route
            return client.completions.create(prompt=prompt, **arguments, **more)

    layers = os.environ["LLAMAPREFIX_GPU_LAYERS"]
    with serving("--directory", tmp_path, "--n-gpu-layers", layers, "--no-draft") as server:
        assert "On a GPU" in server.log
        complete(server.client(), text(1, 600), max_tokens=1)
        until(lambda: is_on_disk(tmp_path, text(1, 600)[-20:]))
        stream, said = complete(server.client(), text(2, 50), max_tokens=8000, stream=True), ""
        with pytest.raises(openai.APIError, match="device has failed"):
            for number, chunk in enumerate(stream):
                said += chunk.choices[0].text
                if number == 5:
                    psutil.Process(server.process.pid).children()[0].kill()
        assert server.send("/health")[0] == 503
        assert server.send("/v1/completions", {"prompt": "a"})[0] == 503
        assert server.process.wait(WAIT) != 0 and "Remote RPC server crashed" in server.log

    llm = load(cache={"directory": tmp_path}, flash_attn=True)
    assert ask(llm, text(1, 600)).cached == 599
    right = llm(text(2, 50), max_tokens=len(said), temperature=0, logit_bias={EOS: -np.inf})
    assert said == right["choices"][0]["text"]
