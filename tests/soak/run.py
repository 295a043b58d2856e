"""One server's soak: a few short lives on one directory, and then a long one that is measured."""

import contextlib
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from llamaprefix.store import upkeep
from llamaprefix.store.directory import Directory
from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.soak.users import Oracle, Users

KINDS = {"dense": "dense", "hybrid": "qwen35"}  # a hybrid that can take a draft back
CONNECTIONS, WINDOWS = 3, 20
LIVES = (0.02, 0.02, 0.02, 0.02, 0.02, 0.9)  # shares of the operations; every second is killed
START_UP = ("On the CPU", "Note:", "Serving", "llama_context", "--shared-prompt would")
# The most that the last third of the long life may differ from its second sixth, as a factor.
LEVEL = {"memory, MB": 1.1, "threads": 1.5, "CPU for an operation, ms": 1.25, "share drafted": 2}


def soak(kind, operations, seed, on_window=lambda figures: None):
    """Returns the totals, and the figures of each window of the long life."""
    model, windows = tiny_model(KINDS[kind]), []
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        oracle = stack.enter_context(contextlib.closing(Oracle(model)))
        threads = stack.enter_context(ThreadPoolExecutor(CONNECTIONS))
        groups = [Users(f"{seed}.{n}", oracle, directory) for n in range(CONNECTIONS)]

        def drive(server, count):
            each = -(-count // CONNECTIONS)
            for future in [threads.submit(group.run, server.port, each) for group in groups]:
                future.result()
            return each * CONNECTIONS

        options = "--directory", directory, "--ram", "4MB", "--no-log-requests"
        for number, share in enumerate(LIVES):
            with serving(*options, model=model) as server:
                try:
                    if share < max(LIVES):
                        drive(server, round(share * operations))
                    else:
                        for _ in range(WINDOWS):
                            windows.append(_measured(server, drive, share * operations / WINDOWS))
                            on_window(windows[-1])
                finally:
                    lines = server.log.splitlines()
                    told = [line for line in lines if not any(map(line.__contains__, START_UP))]
                    assert not told, "\n".join(told[:60])
                if number % 2 == 0:
                    server.process.kill()
        store = Directory(directory, heals=False)
        assert not upkeep.damaged(store, iter)
        with store.writing() as index:
            assert not store.sweep(index), "a file has no row"
    totals = sum((group.totals for group in groups), Counter(restarts=len(LIVES) - 1))
    return totals, windows


def _measured(server, drive, count):
    process = psutil.Process(server.process.pid)

    def counts():
        replies = server.metric("tokens_total", kind="completion")
        return sum(process.cpu_times()[:2]), server.metric("cache_draft_tokens_total"), replies

    before = counts()
    done = drive(server, round(count))
    seconds, drafted, replies = (new - old for new, old in zip(counts(), before, strict=True))
    return {
        "memory, MB": process.memory_info().rss / 1e6,
        "threads": process.num_threads(),
        "CPU for an operation, ms": 1000 * seconds / done,
        "share drafted": drafted / max(1, replies),
    }


def early_and_late(windows):
    """The median of each figure, just after the server has warmed up and at the end."""
    sixth = len(windows) // 6
    parts = windows[sixth : 2 * sixth], windows[-2 * sixth :]
    return {name: [statistics.median(w[name] for w in part) for part in parts] for name in LEVEL}


def drifting(windows):
    """The figures that did not stay level. Only the share drafted may not fall either."""
    return [
        name
        for name, (early, late) in early_and_late(windows).items()
        if late > early * LEVEL[name] or (name == "share drafted" and late < early / LEVEL[name])
    ]
