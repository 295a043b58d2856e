"""What crosses to and from a device, counted on the wire of an RPC device on loopback."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import report
from benchmarks.contestant import LLAMA_SERVER, OUR_SERVER, Setup
from benchmarks.race import apart, token_bytes, wait_for_quiet
from benchmarks.servers import Server
from benchmarks.shaped import shaped_model
from tests.backend import device

_ROOT = Path(__file__).parents[1]
_CHAT, _REPLY = 2000, 64  # tokens
_SETS, _GETS = (6, 18), (8, 19)  # RPC's commands that write a tensor, and that read one
_TENSOR_BYTES = 296  # of its description, which has its name
_ROWS = {"swap": "Swapping a chat out", "restore": "Restoring it", "token": "A generated token"}


class Wire:
    """A proxy before a device. It counts the tensors that are written and read, and all bytes."""

    def __init__(self, endpoint: str) -> None:
        self.counts: Counter[str] = Counter()
        host, _, port = endpoint.rpartition(":")
        self._device = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = "{}:{}".format(*self._listener.getsockname())
        self._kind = "other"  # of the last command, whose reply comes before the next is sent
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            with client, socket.create_connection(self._device) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._replies, args=(server, client), daemon=True).start()
                with contextlib.suppress(OSError):
                    self._commands(client, server)
                    server.shutdown(socket.SHUT_RDWR)

    def _commands(self, client: socket.socket, server: socket.socket) -> None:
        with client.makefile("rb") as source:
            while header := source.read(9):
                command, size = struct.unpack("=BQ", header)
                body = source.read(size)
                is_state = b"cache_" in body[:_TENSOR_BYTES]
                self._kind = "other"
                if is_state and command in (*_SETS, *_GETS):
                    self._kind = "restore" if command in _SETS else "swap"
                self.counts[self._kind] += command in (*_SETS, *_GETS)
                self.counts[f"{self._kind} bytes"] += len(header) + size
                server.sendall(header + body)

    def _replies(self, server: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while chunk := server.recv(2**20):
                self.counts[f"{self._kind} bytes"] += len(chunk)
                client.sendall(chunk)


def over_rpc(setup: Setup, program: Path | None) -> Iterator[bool]:
    """Each server has room for one chat on the device, so two that take turns are swapped."""
    model = apart(shaped_model, "135m")
    setup = replace(setup, model=model, n_ctx=2304, flash=True, is_tight=True)
    library = subprocess.check_output([_ROOT / "scripts/build-backend", "rpc"], text=True).strip()
    results = {OUR_SERVER: _count(OUR_SERVER, None, setup, library)}
    if program is not None:
        results[LLAMA_SERVER] = _count(LLAMA_SERVER, program, setup, library)
    report.table(
        f"Transfers and bytes over RPC, for chats of {_CHAT:,} tokens",
        ["", *(f"{name}: {what}" for name in results for what in ("transfers", "bytes"))],
        (
            [title, *(round(each[n]) for each in results.values() for n in (row, f"{row} bytes"))]
            for row, title in _ROWS.items()
        ),
    )
    for row, title in _ROWS.items() if program else ():
        share = results[OUR_SERVER][f"{row} bytes"] / results[LLAMA_SERVER][f"{row} bytes"]
        yield report.target(f"{title}: bytes against llama-server", round(share, 3), 1)


def _count(name: str, program: Path | None, setup: Setup, library: str) -> dict[str, float]:
    size = token_bytes(setup.model)
    first, second = np.random.default_rng(0).integers(1000, 100_000, (2, _CHAT)).tolist()
    child, endpoint = device.start(library)
    wire = Wire(endpoint)
    ours = {"LLAMAPREFIX_BACKEND": library, "LLAMAPREFIX_RPC": wire.endpoint}
    ours["PYTHONPATH"] = str(_ROOT / "tests/backend/site")
    if program is not None:
        # The first option matches no tensor, but makes llama-server load the library in time.
        setup = replace(setup, options=("--override-tensor", "none=CPU", "--rpc", wire.endpoint))
    with mock.patch.dict(os.environ, {"GGML_BACKEND_PATH": library} if program else ours):
        server = Server(name, program, setup, size)

    def send(prompt: list[int], max_tokens: int = 1) -> Counter[str]:
        before = wire.counts.copy()
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0.7}
        server.post("/v1/completions", body | {"top_k": 40, "seed": 1})
        wait_for_quiet()
        return wire.counts - before

    with child, contextlib.closing(server):
        send(first)
        swap, restore = send(second), send(first)
        short, long = send(first, 2), send(first, 2 + _REPLY)
    counts: dict[str, float] = {}
    for end in ("", " bytes"):
        counts |= {f"swap{end}": swap[f"swap{end}"], f"restore{end}": restore[f"restore{end}"]}
        more = (long[kind + end] - short[kind + end] for kind in ("swap", "restore", "other"))
        counts[f"token{end}"] = sum(more) / _REPLY
    return counts
