"""The engine loop's own time, with 32 users on a model whose step is quick."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import queue
import random
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import uvicorn
from llama_cpp import llama_cpp as api

import llamaprefix
from benchmarks import report
from benchmarks.contestant import LLAMA_SERVER, OUR_SERVER, OURS, Setup
from benchmarks.lookahead import wait_for_lookahead
from benchmarks.race import wait_for_quiet
from benchmarks.script import SAMPLING, Script
from benchmarks.servers import Server
from benchmarks.shaped import shaped_model
from llamaprefix.engine.batch import Run
from llamaprefix.serve.http.app import make_app
from llamaprefix.serve.http.gate import Rules
from llamaprefix.serve.service import LocalService
from llamaprefix.serve.settings import Settings

_USERS, _REPLY, _QUESTION, _WAVES, _N_CTX = 32, 128, 20, 7, 256
_BARE = "a bare loop"
Chats = list[list[Any]]


@dataclass(frozen=True)
class _Decode:
    seconds: float
    sequences: frozenset[int]
    has_logits: frozenset[int]
    is_step: bool  # every token has logits, which in a prefill only the last has


@dataclass(frozen=True)
class _Wave:
    seconds: float
    decodes: list[_Decode]  # none for llama-server, whose calls can't be watched

    @property
    def outside(self) -> float:
        return self.seconds - sum(decode.seconds for decode in self.decodes)

    @property
    def full_steps(self) -> float:
        """The share of generation steps that hold every request which is generating."""
        steps = [decode for decode in self.decodes if decode.is_step]
        last = {seq: decode for decode in steps for seq in decode.sequences}
        generating: set[int] = set()
        full = 0
        for decode in self.decodes:
            if decode.is_step:
                full += decode.sequences >= generating
            generating |= decode.has_logits
            generating -= {seq for seq in decode.sequences if last.get(seq) is decode}
        return full / len(steps)


class _Host:
    """One of our contestants, in a process of its own, with every `llama_decode` timed."""

    def __init__(self, setup: Setup) -> None:
        self._llm = llamaprefix.Llama(
            setup.model,
            n_ctx=_N_CTX,
            n_threads=setup.threads,
            n_threads_batch=setup.threads,
            n_gpu_layers=setup.gpu_layers,
            flash_attn=True,
            verbose=False,
            prefix_cache={"parallel": _USERS, "pool_tokens": _USERS * _N_CTX, **setup.cache},
        )
        self._threads = ThreadPoolExecutor(_USERS)
        self._decodes: list[_Decode] = []
        api.llama_decode = partial(self._timed, api.llama_decode)

    def listen(self) -> int:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        model, settings = self._llm._prefix_frames.backend.model, Settings(self._llm.model_path)
        app = make_app(LocalService(model, settings), Rules(max_body=2**20))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
        return int(listener.getsockname()[1])

    def decodes(self) -> list[_Decode]:
        """Those of the wave that has just ended. Lookahead's come after its last step."""
        decodes, self._decodes = self._decodes, []
        while decodes and not decodes[-1].has_logits:
            decodes.pop()
        return decodes

    def rest(self) -> None:
        """Let lookahead finish, so that it takes no time from the next contestant."""
        wait_for_lookahead(self._llm)
        self._decodes = []

    def in_process(self, chats: Chats) -> _Wave:
        def read(chat: list[Any]) -> None:
            stream = self._llm.create_chat_completion(chat, **_arguments())
            assert sum(1 for _ in stream) == _REPLY + 2  # with the role and the finish

        started = time.perf_counter()
        list(self._threads.map(read, chats))
        return _Wave(time.perf_counter() - started, self.decodes())

    def bare(self, chats: Chats) -> _Wave:
        """Decode, sample with the same sampler, and hand each token to a waiting thread."""
        llm, engine = self._llm, self._llm._prefix_frames.backend.manager.engine
        tokens = [llm._renderer().render(chat, {}) for chat in chats]
        queues: list[queue.SimpleQueue[int]] = [queue.SimpleQueue() for _ in chats]
        engine.clear()
        started = time.perf_counter()
        readers = self._threads.map(lambda each: [each.get() for _ in range(_REPLY)], queues)
        settings: Any = {"temp": SAMPLING["temperature"], "top_k": SAMPLING["top_k"]}
        samplers: list[Any] = [llm._init_sampler(**settings) for _ in chats]
        runs = [Run(seq, 0, prompt, 1) for seq, prompt in enumerate(tokens)]
        for batch in [*([seq] for seq in range(_USERS)), *[range(_USERS)] * (_REPLY - 1)]:
            for seq, rows in zip(batch, engine.decode([runs[seq] for seq in batch]), strict=True):
                queues[seq].put(token := samplers[seq].pick(tokens[seq], rows[0]))
                position = runs[seq].position + len(runs[seq].tokens)
                runs[seq] = Run(seq, position, np.array([token], np.int32), 1)
        list(readers)
        return _Wave(time.perf_counter() - started, self.decodes())

    def _timed(self, decode: Any, ctx: Any, batch: Any) -> Any:
        started, code = time.perf_counter(), decode(ctx, batch)
        api.llama_synchronize(ctx)
        rows = [(batch.seq_id[index][0], batch.logits[index]) for index in range(batch.n_tokens)]
        sequences, wanted = frozenset(seq for seq, _ in rows), [seq for seq, row in rows if row]
        seconds = time.perf_counter() - started
        self._decodes.append(
            _Decode(seconds, sequences, frozenset(wanted), len(wanted) == len(rows))
        )
        return code


_host: _Host


def _start(setup: Setup) -> None:
    global _host
    _host = _Host(setup)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_host, method)(*arguments)


def _arguments() -> dict[str, Any]:
    return {"max_tokens": _REPLY, "stream": True, **SAMPLING}


def _over_http(port: int, chats: Chats) -> float:
    """One thread only collects the bytes, so that the client takes little from the server."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        started, replies = time.perf_counter(), [bytearray() for _ in chats]
        for chat, reply in zip(chats, replies, strict=True):
            body = json.dumps({"messages": chat, **_arguments()})
            head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
            head += f"\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            selector.register(connection, selectors.EVENT_READ, (connection, reply))
        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                reply += (received := connection.recv(65536))
                if not received or b"data: [DONE]" in reply[-64:]:
                    selector.unregister(connection)
        seconds = time.perf_counter() - started
    assert all(reply.count(b"data: {") == _REPLY + 2 for reply in replies), replies[0][-400:]
    return seconds


def _entrants(stack: contextlib.ExitStack, setup: Setup) -> dict[str, Callable[[Chats], _Wave]]:
    def host(**cache: bool) -> Callable[..., Any]:
        spawn = multiprocessing.get_context("spawn")
        process = stack.enter_context(
            ProcessPoolExecutor(1, spawn, _start, (replace(setup, cache=cache),))
        )
        process.submit(_call, "decodes").result()
        return lambda *arguments: process.submit(_call, *arguments).result()

    served = host(draft=True, lookahead=True)  # the server's defaults
    port = served("listen")

    def over_http(chats: Chats) -> _Wave:
        wave = _Wave(_over_http(port, chats), served("decodes"))
        served("rest")
        return wave

    entrants: dict[str, Callable[[Chats], _Wave]] = {
        _BARE: partial(host(), "bare"),
        OURS: partial(host(), "in_process"),
        OUR_SERVER: over_http,
    }
    return entrants


def _race(
    entrants: dict[str, Callable[[Chats], _Wave]], model: Path, count: int
) -> dict[str, list[_Wave]]:
    script, rng = Script(model), random.Random(0)
    waves: dict[str, list[_Wave]] = {name: [] for name in entrants}
    for number in range(1 + count):
        chats = [[script.message("user", (number, user), _QUESTION)] for user in range(_USERS)]
        for name in rng.sample(list(entrants), len(entrants)):
            wave = entrants[name](chats)
            wait_for_quiet()
            waves[name] += [wave] if number else []  # the first touches all memory
    return waves


def against_llama_server(setup: Setup, llama_server: Path | None) -> Iterator[bool]:
    """Our server is a process on its defaults, with nothing timed inside it."""
    setup = replace(setup, model=shaped_model("toy"), slots=_USERS, n_ctx=_N_CTX, budget=0)
    with contextlib.ExitStack() as stack:

        def start(name: str, flash: bool) -> Callable[[Chats], _Wave]:
            server = Server(name, llama_server, replace(setup, flash=flash), token_bytes=0)
            stack.callback(server.close)
            return lambda chats: _Wave(_over_http(server.port, chats), [])

        peers = {
            f"{LLAMA_SERVER}, flash attention {'on' if flash else 'off'}": start(
                LLAMA_SERVER, flash
            )
            for flash in ((False, True) if llama_server else ())
        }
        waves = _race({OUR_SERVER: start(OUR_SERVER, True), **peers}, setup.model, 2 * _WAVES)
    rows = (_row(name, each)[:2] for name, each in waves.items())
    report.table(f"{_USERS} users at once, over HTTP", ["", "Tokens/s"], rows)
    if best := min(peers, key=lambda name: sum(w.seconds for w in waves[name]), default=None):
        ratios = [
            b.seconds / a.seconds for a, b in zip(waves[OUR_SERVER], waves[best], strict=True)
        ]
        yield report.target(
            f"Tokens a second, against {best}", median(ratios), 1.2, ratios, at_least=True
        )


def many_users(setup: Setup) -> Iterator[bool]:
    setup = replace(setup, model=shaped_model("toy"))
    with contextlib.ExitStack() as stack:
        waves = _race(_entrants(stack, setup), setup.model, _WAVES)
    report.table(
        f"{_USERS} users at once",
        ["", "Tokens/s", "Outside `llama_decode`, µs a token", "Full steps"],
        (_row(name, each) for name, each in waves.items()),
    )
    yield from _targets(waves)


def _row(name: str, waves: list[_Wave]) -> list[object]:
    tokens = _USERS * _REPLY
    speed = round(tokens / median(wave.seconds for wave in waves))
    if not waves[0].decodes:
        return [name, speed, "", ""]
    outside = round(1e6 * median(wave.outside for wave in waves) / tokens)
    return [name, speed, outside, f"{median(wave.full_steps for wave in waves):.0%}"]


def _targets(waves: dict[str, list[_Wave]]) -> Iterator[bool]:
    for name, most in ((OURS, 1.25), (OUR_SERVER, 1.6)):
        ratios = [a.outside / b.outside for a, b in zip(waves[name], waves[_BARE], strict=True)]
        yield report.target(f"{name}, time outside, against {_BARE}", median(ratios), most, ratios)
        full = 100 * min(wave.full_steps for wave in waves[name])
        yield report.target(f"{name}, full steps, at worst", full, 90, at_least=True, unit="%")
