"""Images over HTTP, in all three protocols."""

import base64
import struct
import zlib

import pytest

from llamaprefix.serve.settings import Defaults
from llamaprefix.testing import tiny_model, tiny_vision_model
from tests.images import cold_rows, image_calls, picture, showing
from tests.serve.process import serving
from tests.serve.scripted import cached, routes
from tests.support import user

MODEL, PROJECTOR = tiny_vision_model("qwen2vl")


@pytest.fixture
def server():
    with routes(MODEL, defaults=Defaults(mmproj=str(PROJECTOR))) as server:
        yield server


def test_an_image_sent_by_one_protocol_hits_by_the_others(server):
    url, brief = picture(1), {"temperature": 0, "max_tokens": 1}
    first = server.chat([showing(url, "Who?")], **brief)
    expected = cold_rows("qwen2vl", [showing(url, "Who?")], reply=[65])[0].argmax()
    assert first["choices"][0]["message"]["content"] == chr(expected)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [user([{"type": "image", "source": source}, {"type": "text", "text": "Who?"}])]
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Who?"}]
    with image_calls() as calls:
        assert server.post("/v1/messages", messages=blocks, **brief)["usage"]["input_tokens"] == 1
        usage = server.post("/v1/responses", input=[user(parts)], **brief)["usage"]
        counted = server.post("/v1/messages/count_tokens", messages=blocks)["input_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] + 1 == usage["input_tokens"] == counted
    assert not calls


def test_a_url_is_not_fetched(server):
    assert "nothing is fetched" in server.prompt([showing("http://localhost/cat.png")])


def test_a_huge_image_is_left_out_by_its_header(server):
    file = bytearray(base64.b64decode(picture(1).partition(",")[2]))
    file[16:24] = struct.pack(">II", 9000, 9000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    assert "pixels" in server.prompt([showing(url)])


def test_an_image_without_a_projector_is_a_placeholder():
    with routes(tiny_model()) as server:
        assert "(image left out" in server.prompt([showing(picture(1))])


def test_the_command_takes_a_projector_and_an_image_hits_after_a_restart(tmp_path):
    body = {"messages": [showing(picture(1, 400, 400), "Who?")], "max_tokens": 1}
    for is_known in (False, True):
        with serving("--mmproj", PROJECTOR, "--directory", tmp_path, model=MODEL) as server:
            status, reply = server.send("/v1/chat/completions", body)
            assert status == 200 and (cached(reply) > 2500) == is_known
            assert "image batch" not in server.log
