"""The contestants that answer over HTTP, each a process on a loopback port."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.contestant import (
    EXAMPLE_SERVER,
    NGRAMS,
    OUR_SERVER,
    SLOT_FILES,
    SLOTS_IN_TURN,
    Result,
    Setup,
    peak_bytes,
    time_wave,
)
from benchmarks.script import Request

_PROMPT_TOKENS = ("llamacpp:prompt_tokens_total", "llamaprefix_cache_decoded_tokens_total")
_SLOT_FILE = "slot.bin"


class DidNotStart(RuntimeError):
    pass


class Server:
    def __init__(self, name: str, program: Path | None, setup: Setup, token_bytes: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._slot = setup.folder / _SLOT_FILE if name == SLOT_FILES and setup.folder else None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        if name == OUR_SERVER:
            command = _ours(setup, self.port, token_bytes)
        elif name == EXAMPLE_SERVER:
            config = Path(self._scratch.name, "config.json")
            own = replace(setup, folder=setup.folder or config.parent / "sequences")
            config.write_text(json.dumps(_example_config(own, self.port, token_bytes)))
            command = [sys.executable, program, "-C", config]
        else:
            command = [program, *_llama_server(setup, self.port, token_bytes)]
            command += ["--slot-save-path", setup.folder] if self._slot else []
            command += ["--slot-prompt-similarity", 0] if name == SLOTS_IN_TURN else []
            command += ["--spec-type", "ngram-simple"] if name == NGRAMS else []
        command += setup.options
        log = Path(self._scratch.name, "log")
        with log.open("w") as output:
            self._process = subprocess.Popen(map(str, command), stdout=output, stderr=output)  # type: ignore[call-overload]
        while self._process.poll() is None:
            with contextlib.suppress(OSError), self._open("/v1/models"):
                return
            time.sleep(0.2)
        raise DidNotStart(f"{name} did not start: {log.read_text()[-300:]}")

    def serve(self, wave: list[Request], source: int) -> Result:
        before = self._prompt_tokens()
        result = time_wave(wave, self._send)
        if self._slot is not None:  # off the clock, as our writer is
            self._move_slot("save")
        replies = sum(len(request.reply) - 1 for request in wave)
        return replace(result, decoded=self._prompt_tokens() - before + replies)

    def post(self, path: str, body: object) -> Any:
        with self._open(path, body) as reply:
            return json.load(reply)

    def stream(self, body: object) -> Iterator[Any]:
        with self._open("/v1/chat/completions", body) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    def close(self) -> int:
        self._process.terminate()
        _, self._process.returncode, usage = os.wait4(self._process.pid, 0)
        self._scratch.cleanup()
        return peak_bytes(usage.ru_maxrss)

    def _send(self, request: Request) -> Iterator[Any]:
        if self._slot is not None and self._slot.exists():
            self._move_slot("restore")
        yield from self.stream(request.arguments)

    def _move_slot(self, action: str) -> None:
        self.post(f"/slots/0?action={action}", {"filename": _SLOT_FILE})

    def _prompt_tokens(self) -> int:
        """A server's own count, since its calls to llama.cpp can't be watched from outside."""
        with self._open("/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
            (count,) = (s.value for f in families for s in f.samples if s.name in _PROMPT_TOKENS)
        return int(count)

    @contextlib.contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body).encode(), headers)
            if (reply := connection.getresponse()).status != 200:
                raise ConnectionError(f"{path} gave {reply.status}: {reply.read()[:300]!r}")
            yield reply


def _ours(setup: Setup, port: int, token_bytes: int) -> list[object]:
    """On its defaults, but for what the workload is about. A tight budget pays for the mirror."""
    tight = ["--n-ctx", setup.n_ctx, "--pool-tokens", setup.n_ctx]
    tight += ["--ram", setup.budget - setup.n_ctx * token_bytes]
    return [
        *(sys.executable, "-m", "llamaprefix", "serve", setup.model, "--port", port),
        *(["--type-k", setup.keys] if setup.keys != "f16" else []),
        *(tight if setup.is_tight else []),
        *(["--shift"] if setup.shift else []),
        *(["--directory", setup.folder] if setup.folder else []),
    ]


def _llama_server(setup: Setup, port: int, token_bytes: int) -> list[object]:
    """A stream for each slot, which is much the faster layout without flash attention."""
    left = setup.budget - (setup.slots - 1) * setup.n_ctx * token_bytes
    return [
        *("--model", setup.model, "--host", "127.0.0.1", "--port", port),
        *("--offline", "--no-ui", "--metrics", "--threads", setup.threads),
        *("--n-gpu-layers", 999 if setup.gpu_layers < 0 else setup.gpu_layers),
        *("--flash-attn", "on" if setup.flash else "off", "--cache-ram", max(0, left) // 1024**2),
        *("--parallel", setup.slots, "--ctx-size", setup.slots * setup.n_ctx),
        *("--no-kv-unified", "--no-cache-idle-slots", "--cache-type-k", setup.keys),
        *(["--cache-reuse", 48] if setup.shift else []),
    ]


def _example_config(setup: Setup, port: int, token_bytes: int) -> dict[str, Any]:
    """It has no tier in RAM, so it gets the budget as cells. It cuts back the sequence that
    matches best, if only by the template's opening, so it needs its disk cache too."""
    cells = min(setup.n_ctx + setup.budget // token_bytes, setup.n_ctx * max(setup.slots, 4))
    is_split = not setup.flash and setup.slots > 1
    model = {
        "path": str(setup.model),
        "n_ctx": (setup.slots + 1) * setup.n_ctx if is_split else cells,
        "n_seq_max": setup.slots + 1 if is_split else 32,
        "kv_unified": not is_split,
        "max_seq_len": setup.n_ctx,
        "threads": setup.threads,
        "threads_batch": setup.threads,
        "n_gpu_layers": setup.gpu_layers,
        "flash_attn": setup.flash,
        "store_logits": False,
    }
    disk = {"path": str(setup.folder), "max_bytes": 20 * 1024**3}
    return {"server": {"port": port}, "model": model, "disk_cache": disk}
