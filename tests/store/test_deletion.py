"""What is deleted, or has expired, is gone from every tier and from the directory's bytes."""

import contextlib
import errno
import random
import sqlite3
import subprocess
import time

import numpy as np
import pytest

from llamaprefix import CacheConfig, ConfigError
from llamaprefix.store.directory import Directory
from llamaprefix.store.disk import DiskTier
from llamaprefix.store.index import Index
from llamaprefix.testing import KINDS
from tests.cli.test_store_commands import run
from tests.support import Meter, Recorder, ask, is_on_disk, text, until, words

SECRET, OTHER = text(1, 300), text(2, 300)
VARIANTS = [{}, {"type_k": 8}, {"weights": 1}, {"kind": "hybrid"}]


def as_released(folder):
    """Leave only the tables that every store of format 1 has."""
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite3")) as db:
        db.executescript("DROP TABLE scopes; DROP TABLE settings")


@pytest.mark.parametrize("is_old", [False, True], ids=["with notes", "without"])
@pytest.mark.parametrize("how", ["clear", "forget", "command"])
def test_a_namespace_is_deleted_under_any_model_and_settings(start, folder, how, is_old):
    for variant in VARIANTS:
        with contextlib.closing(start(**variant)) as llm:
            ask(llm.with_cache(namespace="ann"), SECRET)
            ask(llm.with_cache(namespace="bob"), OTHER)
    if is_old:
        as_released(folder)
    assert is_on_disk(folder, SECRET)
    if how == "command":
        assert run("store", "forget", folder.parent, "--namespace", "ann")[1].startswith(
            "Deleted 1,2"
        )
    else:
        cache = start(rope_freq_base=5000).with_cache(namespace="ann").prefix_cache
        cache.clear() if how == "clear" else cache.forget(SECRET[:20])
    assert not is_on_disk(folder, SECRET)
    for variant in VARIANTS:
        assert ask(start(**variant).with_cache(namespace="bob"), OTHER).decoded == 1


def test_forget_spares_other_chats_under_other_settings(start, folder):
    with contextlib.closing(start()) as llm:
        for prompt in (SECRET, OTHER):
            ask(llm, prompt)
    start(type_k=8).prefix_cache.forget(SECRET[:20])
    assert not is_on_disk(folder, SECRET) and ask(start(), OTHER).decoded == 1


def test_the_instance_clears_its_model_under_any_settings(start, folder):
    with contextlib.closing(start()) as llm:
        ask(llm.with_cache(namespace="ann"), SECRET)
    start(type_k=8).prefix_cache.clear()
    assert not is_on_disk(folder, SECRET)


def test_a_busy_index_keeps_no_stray_copy_of_a_row(start, folder):
    llm, rng = start("recurrent"), random.Random(0)
    prompts = [(rng.choice("abcd"), text(seed, rng.randrange(20, 250))) for seed in range(250)]
    for namespace, prompt in prompts:
        llm.with_cache(namespace=namespace).prefix_cache.warm(prompt)
    llm.prefix_cache.flush()
    for namespace in "abc":
        llm.with_cache(namespace=namespace).prefix_cache.clear()
    index = (folder / "index.sqlite3").read_bytes()
    for namespace, prompt in prompts:
        runs = (
            np.array(prompt[at : at + 8], ">i4").tobytes() for at in range(0, len(prompt) - 8, 8)
        )
        assert any(each in index for each in runs) == (namespace == "d")


def test_a_tenant_is_deleted_and_what_does_not_say_whose_it_is_is_reported(start, folder):
    with contextlib.closing(start()) as llm:
        ask(llm.with_cache(namespace="acme/"), SECRET)
        ask(llm.with_cache(namespace="acme/old"), text(3, 50))
    as_released(folder)
    with contextlib.closing(start()) as llm:
        ask(llm.with_cache(namespace="acme/new"), SECRET)
        ask(llm.with_cache(namespace="other/"), OTHER)
    code, output = run("store", "forget", folder.parent, "--tenant", "acme")
    assert code == 0 and "1 stored namespaces don't say whose" in output
    assert not is_on_disk(folder, SECRET) and is_on_disk(folder, OTHER)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_state_expires_in_every_tier_with_no_request_to_prompt_it(start, folder, kind):
    llm = start(kind, {"ttl": 2, "draft": True})
    ann, pin = llm.with_cache(namespace="ann"), text(3, 50)
    llm.prefix_cache.pin(pin)
    ask(ann, "secret " + words(1, 300))
    report = ann.prefix_cache.lookup("public " + words(1, 300))
    assert llm.prefix_cache.flush() and is_on_disk(folder, SECRET)
    history = llm._prefix_frames.backend.manager.history
    until(lambda: llm.prefix_cache.stats().entries == 1 and not history.nbytes)
    until(lambda: not list(folder.rglob("*.state")))
    with llm._prefix_frames.backend.manager.writer.alone():
        assert not is_on_disk(folder, SECRET)
    assert "secret" not in f"{llm.prefix_cache.picture(text=True)} {report.diagnose()}"
    assert ann.prefix_cache.lookup("secret " + words(1, 300)).matched_tokens == 0
    assert ask(llm, [*pin, 65]).decoded == 1


def test_use_renews_and_a_restart_does_not(start):
    llm = start(cache={"ttl": 3})
    ask(llm, SECRET)
    while llm.prefix_cache.lookup(SECRET).matched_tokens:
        llm(OTHER, max_tokens=1)
        time.sleep(0.05)
    assert ask(llm, OTHER).decoded == 1
    llm.close()
    time.sleep(0.2)
    assert start().prefix_cache.lookup(OTHER).matched_tokens == 300
    assert start(cache={"ttl": 0.1}).prefix_cache.lookup(OTHER).matched_tokens == 0


def test_a_stream_that_outlives_its_state_stays_right(start):
    llm, recorder = start("hybrid", {"ttl": 0.05}), Recorder()
    for _ in llm(SECRET, max_tokens=4, stream=True, temperature=0, **recorder.arguments):
        until(lambda: not llm.prefix_cache.stats().entries)
    recorder.assert_cold(llm)


@pytest.mark.parametrize("ttl", [0, -1, "1h", True, float("nan"), float("inf")])
def test_a_bad_ttl_is_named(ttl):
    with pytest.raises(ConfigError, match="ttl"):
        CacheConfig(ttl=ttl)


@pytest.mark.heals
@pytest.mark.parametrize("times", [1, 99], ids=["once", "for long"])
def test_a_permission_error_deletes_nothing(start, folder, monkeypatch, times):
    with contextlib.closing(start()) as llm:
        ask(llm, SECRET)
    files, read, refusals = set(folder.rglob("*.state")), np.fromfile, [None] * times

    def refusing(*arguments):  # permissions don't bind root
        if refusals:
            raise PermissionError(errno.EACCES, "Permission denied", refusals.pop())
        return read(*arguments)

    monkeypatch.setattr(np, "fromfile", refusing)
    llm = start()
    monkeypatch.setattr(llm._prefix_frames.backend.manager.writer.disk, "write", lambda _: True)
    assert ask(llm, SECRET).cached == (299 if times == 1 else 0)
    assert len(refusals) < times and set(folder.rglob("*.state")) == files


@pytest.mark.heals
@pytest.mark.parametrize("prefix", [SECRET[:50], SECRET[:200], SECRET], ids=len)
def test_forget_frees_room_on_a_full_disk(start, folder, prefix):
    folder.parent.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "none", folder.parent]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this test needs the right to mount a tmpfs")
    try:
        with contextlib.closing(start()) as llm:
            for prompt in (SECRET, SECRET[:100] + OTHER):
                ask(llm, prompt)
        with contextlib.closing(start()) as llm:
            with pytest.raises(OSError, match="No space"):
                (folder.parent / "filler").write_bytes(bytes(2**21))
            assert llm.prefix_cache.forget(prefix) >= 200
            assert not is_on_disk(folder, SECRET[100:])
            (folder.parent / "more").write_bytes(bytes(2**16))
    finally:
        subprocess.run(["umount", "--lazy", folder.parent], check=True)


@pytest.mark.parametrize("is_old", [False, True], ids=["with notes", "without"])
def test_state_under_other_settings_is_pointed_out(start, folder, caplog, is_old):
    with contextlib.closing(start()) as llm:
        ask(llm, SECRET)
    if is_old:
        as_released(folder)
    start(), start(weights=1)
    assert not caplog.text
    start(flash_attn=True, type_k=8)
    assert "flash_attn is False there and True here; type_k is 1 there and 8 here" in caplog.text


@pytest.mark.parametrize("hours", [24, -24], ids=["ahead", "behind"])
def test_ttl_holds_after_a_write_while_the_clock_was_wrong(start, folder, monkeypatch, hours):
    real = time.time_ns
    with monkeypatch.context() as patch, contextlib.closing(start()) as llm:
        patch.setattr(time, "time_ns", lambda: real() + hours * 3600 * 10**9)
        ask(llm, SECRET)
    llm = start(cache={"ttl": 1})
    ask(llm, OTHER)
    assert llm.prefix_cache.flush() and is_on_disk(folder, OTHER)
    until(lambda: not list(folder.rglob("*.state")), seconds=30)


def test_a_clock_that_is_set_back_makes_nothing_younger(start, folder, monkeypatch):
    llm, real = start(cache={"ttl": 30}), time.time_ns
    ask(llm, SECRET)
    assert llm.prefix_cache.flush()
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite3")) as db, db:
        db.execute("UPDATE objects SET used = used - ?", [28 * 10**9])
    monkeypatch.setattr(time, "time_ns", lambda: real() - 3600 * 10**9)
    until(lambda: not list(folder.rglob("*.state")), seconds=20)


def test_processes_that_all_see_the_clock_set_back_move_the_dates_once(start, folder, monkeypatch):
    instances, real = [start(cache={"ttl": 10_000}) for _ in range(3)], time.time_ns
    ask(instances[0], SECRET)
    assert instances[0].prefix_cache.flush()
    monkeypatch.setattr(time, "time_ns", lambda: real() - 6000 * 10**9)
    for llm in instances:
        llm._prefix_loaded.backend.model._expiry._sweep_disk()
    assert is_on_disk(folder, SECRET)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_shared_pin_that_tenants_use_does_not_expire_on_disk(start, folder, kind):
    llm, pin = start(kind, {"ttl": 2}), text(3, 300)
    llm.prefix_cache.pin(pin, shared=True)
    ask(llm, SECRET)
    assert llm.prefix_cache.flush()
    while llm.prefix_cache.lookup(SECRET).matched_tokens:
        llm.with_cache(namespace="ann")(pin + OTHER[:20], max_tokens=1)
        time.sleep(0.05)
    llm.close()
    later = start(kind)
    with Meter() as meter:
        later.prefix_cache.pin(pin, shared=True)
    assert meter.decoded == 0


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_question_expires_though_the_start_of_its_block_is_in_use(start, folder, kind):
    llm, rules = start(kind, {"ttl": 2}), text(3, 100)
    ask(llm, rules + SECRET)
    assert llm.prefix_cache.flush()

    def is_gone():
        llm(rules + OTHER, max_tokens=1)
        time.sleep(0.05)
        with llm._prefix_frames.backend.manager.writer.alone():
            return not is_on_disk(folder, SECRET)

    until(is_gone, seconds=30)
    llm.close()
    assert ask(start(kind), rules + OTHER).decoded == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_request_renews_the_checkpoint_that_it_resumes_from(start, folder, kind):
    llm = start(kind)
    for _ in range(2):
        repeated = time.time_ns()
        ask(llm, OTHER)
        assert llm.prefix_cache.flush()
    llm.close()
    with Directory(folder.parent).writing() as index:
        index.db.execute("UPDATE objects SET used = 0 WHERE used < ?", (repeated,))
    assert ask(start(kind, {"ttl": 3600}), OTHER).decoded == 1


def test_state_that_is_deleted_between_its_lookup_and_its_read_is_only_a_miss(start, monkeypatch):
    with contextlib.closing(start()) as llm:
        ask(llm, SECRET)
    llm, other, read = start(), start(), DiskTier.read
    monkeypatch.setattr(DiskTier, "read", lambda *a: other.prefix_cache.clear() or read(*a))
    assert ask(llm, SECRET).cached == 0


@pytest.mark.parametrize("code", ["INTERRUPT", "PROTOCOL", "SCHEMA", "ERROR", "AUTH"])
def test_an_error_that_is_not_damage_empties_nothing(start, monkeypatch, code):
    with contextlib.closing(start()) as llm:
        ask(llm, SECRET)

    def fail(*_):
        error = sqlite3.OperationalError("it did not go through")
        error.sqlite_errorname = f"SQLITE_{code}"
        raise error

    llm = start()
    with monkeypatch.context() as patch:
        patch.setattr(Index, "chain", fail)
        assert llm.prefix_cache.lookup(SECRET).cached_tokens == 0
    assert ask(llm, SECRET).decoded == 1
