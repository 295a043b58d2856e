"""State that outlives the process."""

import contextlib
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import llama_cpp
import numpy as np
import pytest

from llamaprefix import Llama, StoreError
from llamaprefix.cache import disk_writer
from llamaprefix.store import weights
from llamaprefix.store.disk import DiskTier
from llamaprefix.testing import KINDS, tiny_lora, tiny_model
from tests.support import MODELS, QUIET, Answer, Chat, Meter, ask, is_on_disk, text, words

PROMPT = text(0, 600)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("ram", [0, "1GiB"])
def test_a_chat_goes_on_after_every_restart(start, kind, ram, flash):
    chat = Chat(None, 1, words(0, 500))
    for turn in range(3):
        chat.llm = start(kind, {"ram": ram}, flash_attn=flash)
        answer = chat.turn()
        assert answer.decoded == answer.new
        assert answer.report.disk_tokens == answer.cached and (answer.cached > 500) == (turn > 0)
        chat.llm.close()
    llm = start(kind, {"ram": ram}, flash_attn=flash, n_ctx=2048, swa_full=False)
    assert llm.prefix_cache.lookup(chat.messages[:-1]).decoded_tokens == 1
    assert ask(llm, chat.messages[:-1]).decoded == 1


def test_a_shared_prefix_is_stored_once_and_matched_to_the_token(start, folder):
    for seed in range(1, 6):
        llm = start(cache={"ram": 0})
        assert ask(llm, PROMPT + text(seed, 100), max_tokens=1).cached == (600 if seed > 1 else 0)
        llm.close()
    assert 1100 * 1024 < size(folder) < 1.1 * 1100 * 1024
    assert start().prefix_cache.stats().disk_bytes == pytest.approx(size(folder), abs=100)
    for length in (1, 255, 256, 257, 512, 599, 600, 650):
        llm = start().with_cache(store=False)
        assert ask(llm, [*(PROMPT + text(3, 100))[:length], 10]).cached == length


def test_only_what_no_other_tier_has_is_read(start):
    first = start()
    ask(first, PROMPT + text(1, 100))
    first.close()
    llm = start()
    ask(llm, PROMPT + text(2, 100))
    report = ask(llm, PROMPT + text(1, 110)).report
    assert (report.engine_tokens, report.disk_tokens) == (512, 188)


@pytest.mark.parametrize(
    "change",
    [
        {"weights": 1},
        {"lora_path": None},
        {"lora_path": "another"},
        {"lora_scale": 0.5},
        {"rope_freq_base": 5000.0},
        {"rope_freq_scale": 0.5},
        {"type_k": llama_cpp.GGML_TYPE_Q8_0},
        {"kv_overrides": {"llama.rope.freq_base": 5000.0}},
        {"cache": {"deterministic": True}},
    ],
    ids=str,
)
def test_state_is_not_reused_under_any_setting_that_shapes_it(start, change):
    base = {"lora_path": str(tiny_lora())} | ({"flash_attn": True} if "cache" in change else {})
    if change.get("lora_path"):
        change = {"lora_path": str(tiny_lora(seed=1))}
    for settings, cached in [(base, 0), (base | change, 0), (base, 599), (base | change, 599)]:
        llm = start(**settings)
        assert Answer(llm, PROMPT).cached == cached
        llm.close()


def test_weights_are_known_by_content_not_by_path(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_ALWAYS_HASHED", 0)
    hashed, real = [], weights.hashlib.file_digest
    monkeypatch.setattr(weights.hashlib, "file_digest", lambda *a: hashed.append(1) or real(*a))

    def cached(name, seed=None):
        if seed is not None:
            shutil.copy(tiny_model(seed=seed), tmp_path / name)
        llm = Llama(tmp_path / name, prefix_cache={"directory": tmp_path}, **QUIET)
        answer = Answer(llm, text(0, 50))
        llm.close()
        return answer.cached

    assert [cached("a", 0), cached("a"), len(hashed)] == [0, 49, 1]
    assert [cached("b", 0), cached("a", 1)] == [49, 0]


def test_every_part_of_a_split_model_is_in_the_key(tmp_path):
    def cached(last_seed):
        first, last = (gguf.GGUFReader(tiny_model(seed=seed)) for seed in (0, last_seed))
        out = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=12)
        for field in list(first.fields.values())[4:]:
            out.add_key_value(field.name, field.contents(), *field.types)
        for tensor in (*first.tensors[:12], *last.tensors[12:]):
            out.add_tensor(tensor.name, np.array(tensor.data))
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        llm = Llama(
            tmp_path / "m-00001-of-00002.gguf", prefix_cache={"directory": tmp_path}, **QUIET
        )
        answer = Answer(llm, text(0, 50))
        llm.close()
        return answer.cached

    assert [cached(0), cached(0), cached(1)] == [0, 49, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_namespaces_stay_apart_across_a_restart(start, kind):
    first = start(kind)
    ask(first.with_cache(namespace="../a"), PROMPT)
    first.close()
    llm = start(kind)
    for other in ("", "b", "../A"):
        assert ask(llm.with_cache(namespace=other), PROMPT).report.matched_tokens == 0
    assert ask(llm.with_cache(namespace="../a"), PROMPT).decoded == 1


def test_private_and_shifted_state_never_reach_the_disk(start):
    first, head, rest = start(cache={"shift": True}), text(0, 60), text(2, 200)
    ask(first, head + text(1, 80) + rest)
    assert Answer(first, [*head, *rest, 10]).report.approximate
    ask(first.with_cache(store=False), text(5, 100))
    first.close()
    llm = start()
    assert [ask(llm, prompt).cached for prompt in (head + rest, text(5, 100))] == [60, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_deterministic_state_is_bit_identical_from_disk(start, kind):
    first = start(kind, {"deterministic": True})
    miss = Answer(first, PROMPT)
    first.close()
    hit = Answer(start(kind, {"deterministic": True}), PROMPT)
    np.testing.assert_equal((hit.decoded, hit.recorder.rows), (1, miss.recorder.rows))


def test_the_budget_holds_over_several_models_and_keeps_what_was_used(start, folder):
    models = [start(kind, {"disk": "2MB", "ram": 0}) for kind in ("dense", "hybrid")]
    for seed in range(20):
        for llm in models:
            llm(text(seed + 1, 200), max_tokens=1)
            llm(text(0, 100), max_tokens=1)
            llm.prefix_cache.flush()
            assert size(folder) <= 2_000_000
    cache = start().prefix_cache
    assert [cache.lookup(text(seed, 100)).cached_tokens for seed in (0, 1, 20)] == [99, 0, 99]


def test_a_prompt_larger_than_the_budget_keeps_its_start(start):
    llm = start(cache={"disk": "400KB"})
    ask(llm, PROMPT)
    assert not llm.prefix_cache.flush()
    assert ask(start().with_cache(store=False), PROMPT).cached == 256


@pytest.mark.parametrize("kind", KINDS)
def test_forget_really_removes_a_chat_and_spares_those_that_share_its_block(start, folder, kind):
    first, shared = start(kind), text(0, 100)
    a, b = shared + text(1, 500), shared + text(2, 100)
    for prompt in (a, b):
        ask(first, prompt, max_tokens=1)
    first.close()
    before, secret = size(folder), np.array(a[100:120], ">i4").tobytes()
    assert secret in (folder / "index.sqlite3").read_bytes()

    assert start(kind).prefix_cache.forget(a[:400]) == 500
    assert not any(secret in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert kind != "dense" or before - size(folder) > 500 * 1024
    llm = start(kind)
    assert ask(llm, b).decoded == 1
    assert ask(llm, a).report.matched_tokens == 100


def test_clear_removes_a_namespace_or_a_model_and_nothing_else(start, folder):
    llm, other_model = start(), start(weights=1)
    for each in (llm, llm.with_cache(namespace="a"), other_model):
        ask(each, PROMPT)
    other_model.close()
    llm.with_cache(namespace="a").prefix_cache.clear()
    assert len(list(folder.rglob("*.state"))) == 6
    llm.prefix_cache.clear()
    llm.close()
    assert len(list(folder.rglob("*.state"))) == 3
    assert [ask(start(weights=seed), PROMPT).cached for seed in (0, 1)] == [0, 599]


def test_files_are_private_and_what_is_not_ours_is_left_alone(start, folder):
    newer = folder.with_name("llamaprefix-v2")
    foreign = [newer / "index.sqlite3", folder / "notes.txt", folder / "ab" / "mine.state"]
    start().close()
    for path in foreign:
        path.parent.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
    (folder / "index.sqlite3").unlink()
    llm = start()
    ask(llm, PROMPT)
    llm.prefix_cache.flush()
    assert not [p for p in folder.parent.rglob("*") if stat.S_IMODE(p.stat().st_mode) & 0o077]
    llm.prefix_cache.clear()
    assert all(path.exists() for path in foreign)


def test_a_path_that_cannot_be_used_is_an_error_at_start(load, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"can't use .*file"):
        load(cache={"directory": tmp_path / "file" / "kv"})


def test_a_slow_disk_delays_no_request_and_takes_bounded_memory(start, monkeypatch):
    monkeypatch.setattr(disk_writer, "QUEUE_BYTES", 300_000)
    gate, write = threading.Event(), DiskTier.write
    monkeypatch.setattr(DiskTier, "write", lambda *a: gate.wait(60) and write(*a))
    llm = start()
    for seed in range(6):
        llm(text(seed, 600), max_tokens=1)
    queued = llm._prefix_loaded.backend.manager.writer._pending
    assert 0 < sum(pending.nbytes for pending in queued) < 300_000 + 270_000  # one block over
    gate.set()
    with Meter() as meter:
        assert llm.prefix_cache.flush()
    cache = start().prefix_cache
    assert meter.decoded == 0
    assert [cache.lookup(text(seed, 600)).cached_tokens for seed in range(6)] == [599] * 6


@pytest.mark.parametrize("ending", ["", "del llm", "raise SystemExit"])
@pytest.mark.host_only
def test_a_normal_exit_finishes_the_writes(start, folder, ending):
    program = f"""
from llamaprefix import Llama
llm = Llama({str(tiny_model())!r}, n_ctx=1024, verbose=False, prefix_cache={{"directory": "kv"}})
stream = llm({PROMPT}, stream=True)
next(stream)
{ending}
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder.parents[1],
        env=environment,
        capture_output=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert ask(start(), PROMPT).decoded == 1


@pytest.mark.parametrize("length", [200, 400])
def test_forget_stops_exactly_at_a_prefix_that_was_warmed(start, length):
    first = start()
    ask(first, PROMPT[:length], max_tokens=1)
    first.prefix_cache.warm(PROMPT[:50])
    first.close()
    assert start().prefix_cache.forget(PROMPT[:length]) == length - 50
    assert ask(start(), PROMPT).cached == 50


def test_forget_removes_a_prompt_whose_tail_was_evicted(start, folder):
    first = start(cache={"disk": "400KB"})
    ask(first, PROMPT)
    first.close()
    assert start().prefix_cache.forget(PROMPT) == 256
    assert not list(folder.rglob("*.state"))


def test_a_block_that_can_never_fit_evicts_nothing(start):
    llm = start(cache={"disk": "250KB"})
    for prompt in (text(1, 30), PROMPT, PROMPT):
        ask(llm, prompt)
    assert not llm.prefix_cache.flush()
    assert start().prefix_cache.lookup(text(1, 30)).cached_tokens == 29


def test_many_first_requests_start_one_writer(start):
    llm, before = start(), set(threading.enumerate())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: llm(text(seed, 20)), range(8)))
    (writer,) = (t for t in set(threading.enumerate()) - before if t.name == "llamaprefix-disk")
    llm.close()
    writer.join(60)
    assert not writer.is_alive()


@pytest.mark.host_only  # on a slow device the lock outlasts the writer's patience
def test_a_request_does_not_wait_for_another_process_to_finish_writing(start, folder):
    llm = start(cache={"ram": 0})
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite3")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert [ask(llm, p).cached for p in (PROMPT, text(1, 900), PROMPT)] == [0, 0, 0]
    assert llm.prefix_cache.flush()


@pytest.mark.parametrize("kind", [*MODELS, "qwen2vl"])
@pytest.mark.parametrize("first", [False, True], ids=["plain first", "flash first"])
def test_a_chat_goes_on_under_the_other_attention_kernel(start, folder, kind, first):
    chat = Chat(None, 1, words(9, 300))
    for turn, flash in enumerate([first, not first, first, not first]):
        with contextlib.closing(start(kind, flash_attn=flash)) as chat.llm:
            answer = chat.turn()
            assert not turn or answer.decoded == answer.new
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite3")) as db:
        assert db.execute("SELECT count(DISTINCT model) FROM objects").fetchone() == (1,)
    assert start(kind, flash_attn=not first).prefix_cache.forget(chat.messages[:2]) > 300
    assert not is_on_disk(folder, text(9, 300))
