"""The disk never holds up a step, and costs a long chat no more than a short one."""

import contextlib
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaprefix.store import disk
from llamaprefix.store.directory import Directory
from llamaprefix.store.files import Files
from llamaprefix.store.index import Index
from llamaprefix.testing import KINDS
from tests.support import EOS, WAIT, ask, text, user, words

_HOLDER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], 60, isolation_level=None)
db.execute(sys.argv[2])
print(db.execute("SELECT count(*) FROM objects").fetchone(), flush=True)
input()
"""


@contextlib.contextmanager
def another_process_in(folder, transaction):
    command = [sys.executable, "-c", _HOLDER, folder / "index.sqlite3", transaction]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        try:
            yield
        finally:
            process.communicate(b"\n")


@pytest.mark.parametrize("kind", KINDS)
def test_the_disk_is_never_used_under_the_caches_lock(start, kind, monkeypatch):
    first = start(kind)
    ask(first, text(0, 600))
    first.close()
    llm, uses = start(kind, {"ram": 0}), []
    lock = llm._prefix_loaded.backend.manager.lock
    for owner, name in ((Directory, "_connection"), (Files, "read"), (Files, "write")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *a, real=real, **k: uses.append(lock.is_held_here()) or real(*a, **k),
        )
    assert ask(llm, text(0, 600)).report.disk_tokens == 599
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(llm, [text(1, 600), text(0, 650), text(2, 300)], timeout=WAIT))
    cache = llm.prefix_cache
    assert cache.flush() and cache.stats().disk_bytes and cache.lookup(text(1, 600)).cached_tokens
    assert cache.forget(text(1, 600))
    cache.clear()
    assert len(uses) > 20 and not any(uses)


def test_others_generate_while_a_request_reads_a_slow_disk(start, monkeypatch):
    first = start()
    ask(first, text(0, 600))
    first.close()
    llm, reading, go_on, read = start(), threading.Event(), threading.Event(), Files.read
    monkeypatch.setattr(Files, "read", lambda *a: reading.set() or (go_on.wait(WAIT) and read(*a)))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm, text(0, 600), max_tokens=1)
        assert reading.wait(WAIT)
        other = llm(text(1, 50), max_tokens=20, logit_bias={EOS: -99})
        assert other["usage"]["completion_tokens"] == 20 and not slow.done()
        go_on.set()
        assert slow.result(WAIT)["usage"]["prompt_tokens_details"]["cached_tokens"] == 599


@pytest.mark.heals
@pytest.mark.parametrize("transaction", ["BEGIN", "BEGIN IMMEDIATE", "BEGIN EXCLUSIVE"])
def test_another_process_that_holds_the_index_stops_no_request_and_no_flush(
    start, folder, transaction, monkeypatch
):
    monkeypatch.setattr(disk, "_PATIENCE", 0.2)
    first = start()
    ask(first, text(0, 300))
    first.close()
    llm = start(cache={"ram": 0})
    with another_process_in(folder, transaction):
        for seed in range(1, 9):
            ask(llm, text(seed, 300))
        assert ask(llm, text(0, 300)).cached == (0 if "EXCLUSIVE" in transaction else 299)
        assert not llm.prefix_cache.flush()
    assert llm.prefix_cache.flush()
    cache = start().prefix_cache
    assert [cache.lookup(text(seed, 300)).cached_tokens for seed in range(9)] == [299] * 9


def test_a_reader_that_waited_in_vain_does_not_wait_again(start, folder, monkeypatch):
    llm, patience, connect = start(), [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: patience.append(a[1]) or connect(*a, **k)
    )
    with another_process_in(folder, "BEGIN EXCLUSIVE"):
        for _ in range(3):
            llm.prefix_cache.lookup("Hi")
    for _ in range(2):
        llm.prefix_cache.lookup("Hi")
    assert patience == [0.5, 0, 0, 0, 0.5]


@pytest.mark.sweep
def test_a_late_turn_costs_the_index_and_the_template_about_what_an_early_one_did(
    start, monkeypatch
):
    llm, chat, queries, rendered = start("recurrent", n_ctx=16384), [], [], []
    rows, handler = Index.rows, llm._chat_handlers[llm.chat_format]

    def counting(*, messages, **arguments):
        rendered[-1] += len(messages)
        return handler(messages=messages, **arguments)

    def count_query(*arguments):
        queries[-1] += 1
        return rows(*arguments)

    llm._chat_handlers[llm.chat_format] = counting
    monkeypatch.setattr(Index, "rows", count_query)
    for turn in range(480):
        queries.append(0)
        rendered.append(0)
        chat.append(user(words(turn, 3)))
        reply = llm.create_chat_completion(chat, max_tokens=2, logit_bias={EOS: -99})
        chat.append(reply["choices"][0]["message"])
        llm._prefix_loaded.backend.manager.call(int)
        llm._prefix_loaded.backend.manager.writer.write()
    assert (
        reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        < 40
    )
    assert sum(queries[-40:]) < 2 * sum(queries[20:60])
    assert rendered[-1] < len(chat) + 20  # once, as stock does, and its last few messages
