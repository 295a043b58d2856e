"""One directory's soak: a few short lives of `llamaprefix serve`, then a long one, measured.

The long one runs in this process, so that users can also call its model directly.
"""

import contextlib
import logging
import socket
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace

import psutil
import uvicorn

from llamaprefix import Llama
from llamaprefix.dropin.llama import model_of
from llamaprefix.serve.http.app import make_app
from llamaprefix.serve.http.gate import Rules
from llamaprefix.serve.service import LocalService
from llamaprefix.serve.settings import Settings, limit_malloc_arenas
from llamaprefix.store import upkeep
from llamaprefix.store.directory import Directory
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.soak.users import DirectUsers, Oracle, Users

KINDS = {"dense": "dense", "hybrid": "qwen35"}  # a hybrid that can take a draft back
RAM, CONNECTIONS, SHORT_LIVES, WINDOWS = "4MB", 3, 5, 24
SHORT_SHARE, HTTP_SHARE = 0.02, 0.09  # of the operations: in all short lives; in the long one
ADVICE = ("On the CPU", "Note:", "Serving", "llama_context", "--shared-prompt", "keeps missing")
ADVICE += ("requests have waited", "A request may have", "'s clients: ")
SO_FAR = ("operations", "requests over HTTP", "generations", "replies checked against cold")
# The most that the last third of the long life may differ from its second sixth, as a factor.
LEVEL = {
    "memory, MB": 1.1,
    "threads": 1.5,
    "CPU for an operation, ms": 1.25,
    "drafted for a reply": 2,
}


def soak(kind, operations, seed, on_window=lambda figures: None):
    """Returns the totals, and the figures of each window of the long life."""
    limit_malloc_arenas()  # as a server does first; here the users' threads start before it
    model, windows = tiny_model(KINDS[kind]), []
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        oracle = stack.enter_context(contextlib.closing(Oracle(model)))
        threads = stack.enter_context(ThreadPoolExecutor(CONNECTIONS + 1))
        remote = [Users(f"{seed}.{n}", oracle, directory) for n in range(CONNECTIONS)]
        direct = DirectUsers(f"{seed}.direct", oracle, directory)

        def drive(server, over_http, directly=0):
            counts = dict.fromkeys(remote, over_http / CONNECTIONS) | {direct: directly}
            for future in [threads.submit(each.run, server, n) for each, n in counts.items()]:
                future.result()

        def totals():
            return sum((each.totals for each in (*remote, direct)), Counter())

        options = "--directory", directory, "--ram", RAM, "--no-log-requests"
        for number in range(SHORT_LIVES):
            with serving(*options, model=model) as server:
                try:
                    drive(server, operations * SHORT_SHARE / SHORT_LIVES)
                finally:
                    _assert_only_advice(server.log.splitlines())
                if number % 2 == 0:
                    server.process.kill()
        with _in_this_process(model, directory) as server:
            each = operations / WINDOWS
            for _ in range(WINDOWS):
                with _measuring(server.llm, totals) as figures:
                    drive(server, each * HTTP_SHARE, each * (1 - HTTP_SHARE - SHORT_SHARE))
                windows.append(figures)
                on_window(figures | {name: totals()[name] for name in SO_FAR})
            server.llm.prefix_cache.check()
        store = Directory(directory, heals=False)
        assert not upkeep.damaged(store, iter)
        with store.writing() as index:
            assert not store.sweep(index), "a file has no row"
        return totals() + Counter(restarts=SHORT_LIVES), windows


@contextlib.contextmanager
def _in_this_process(model, directory):
    settings, cache = Settings(str(model)), {"tune": True, "directory": directory, "ram": RAM}
    told = BufferingHandler(10**6)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: _assert_only_advice(map(told.format, told.buffer)))
        logging.root.addHandler(told)
        stack.callback(logging.root.removeHandler, told)
        llm = Llama(model, prefix_cache=cache, n_threads=1, verbose=False)
        stack.callback(llm.close)
        service = LocalService(model_of(llm), settings)
        app = make_app(service, Rules(is_local=True))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        port = listener.getsockname()[1]
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        yield SimpleNamespace(llm=llm, port=port)


def _assert_only_advice(lines):
    faults = [line for line in lines if not any(map(line.__contains__, ADVICE))]
    assert not faults, "\n".join(faults[:60])


@contextlib.contextmanager
def _measuring(llm, totals):
    def counts():
        drafted = llm.prefix_cache.stats().draft_tokens
        return time.process_time(), totals()["operations"], drafted, totals()["generations"]

    before, figures = counts(), {}
    yield figures
    seconds, done, drafted, replies = (new - old for new, old in zip(counts(), before, strict=True))
    figures["memory, MB"] = psutil.Process().memory_info().rss / 1e6
    figures["threads"] = psutil.Process().num_threads()
    figures["CPU for an operation, ms"] = 1000 * seconds / done
    figures["drafted for a reply"] = drafted / max(1, replies)


def early_and_late(windows):
    """The median of each figure, just after the server has warmed up and at the end."""
    sixth = len(windows) // 6
    parts = windows[sixth : 2 * sixth], windows[-2 * sixth :]
    return {name: [statistics.median(w[name] for w in part) for part in parts] for name in LEVEL}


def drifting(windows):
    """The figures that did not stay level. The tokens drafted may not fall either."""
    return [
        name
        for name, (early, late) in early_and_late(windows).items()
        if late > early * LEVEL[name]
        or (name == "drafted for a reply" and late < early / LEVEL[name])
    ]
