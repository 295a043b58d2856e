"""Models that are named as a repository come from a hub, here one on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import gguf
import pytest

from llamaprefix.cli import hub as client
from llamaprefix.testing import tiny_model, tiny_vision_model
from tests.images import picture, showing
from tests.serve.process import serving
from tests.support import WAIT

COMMIT = "1" * 40


class Hub(http.server.ThreadingHTTPServer):
    """It has one repository, `acme/tiny-GGUF`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.asked, self.sent = {}, [], []


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.asked.append(self.path)
        name = self.path.partition(f"/acme/tiny-GGUF/resolve/{COMMIT}/")[2]
        body = hub.files.get(name, b"")
        if self.path.startswith("/api/models/acme/tiny-GGUF"):
            siblings = [{"rfilename": each} for each in hub.files]
            body = json.dumps(
                {"id": "acme/tiny-GGUF", "sha": COMMIT, "siblings": siblings}
            ).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.sent += [name] * bool(name)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def run(*arguments):
    command = [sys.executable, "-m", "llamaprefix", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def in_parts(model, folder):
    """Its files by name, split as llama.cpp's own tool would."""
    reader = gguf.GGUFReader(model)
    architecture = reader.get_field("general.architecture").contents()
    writer = gguf.GGUFWriter(folder / "tiny-Q8_0.gguf", architecture, split_max_tensors=12)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {f"Q8_0/{path.name}": path.read_bytes() for path in folder.glob("*.gguf")}


def test_a_repository_is_served_with_its_projector_and_starts_offline_the_next_time(hub):
    model, projector = (path.read_bytes() for path in tiny_vision_model())
    hub.files = {"README.md": b"Hi", "tiny-F16.gguf": b"too large", "tiny-Q4_K_M.gguf": model}
    hub.files["mmproj-F16.gguf"] = projector
    counts = []
    for _ in range(2):
        hub.asked.clear()
        with serving(model="acme/tiny-GGUF") as server:
            assert "Serving tiny-Q4_K_M" in server.log
            for side in (48, 96):
                body = {"messages": [showing(picture(1, side, side))], "max_tokens": 1}
                counts.append(
                    server.send("/v1/chat/completions", body)[1]["usage"]["prompt_tokens"]
                )
    assert counts[0] == counts[2] < counts[1] == counts[3]
    assert sorted(hub.sent) == ["mmproj-F16.gguf", "tiny-Q4_K_M.gguf"] and not hub.asked


def test_all_the_parts_of_a_split_model_are_fetched(hub, tmp_path):
    hub.files = in_parts(tiny_model(), tmp_path)
    status, said = run("inspect", "acme/tiny-GGUF:q8_0")
    assert status == 0 and "dense" in said
    assert len(hub.files) > 1 and sorted(hub.sent) == sorted(hub.files)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("acme/tiny-GGUF:Q2_K", "it has no Q2_K, only tiny-Q8_0.gguf"),
        ("acme/other", "the hub did not list it"),
        ("models/missing.gguf", "OWNER/REPO[:QUANT]"),
    ],
)
def test_a_model_that_can_t_be_had_is_one_line_of_error(hub, name, cause):
    hub.files = {"tiny-Q8_0.gguf": b"weights"}
    status, said = run("inspect", name)
    assert status == 1 and cause in said and not hub.sent


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [(None, "m-Q4_K_M.gguf"), ("Q4_K", "m-Q4_K.gguf"), ("f16", "m.F16.gguf")],
)
def test_a_quant_is_never_taken_for_one_that_contains_its_name(quant, chosen):
    names = ["m-BF16.gguf", "m.F16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf"]
    projectors = ["mmproj-BF16.gguf", "mmproj-F16.gguf"]
    assert client._choose(names + projectors, quant) == ([chosen], "mmproj-F16.gguf")
