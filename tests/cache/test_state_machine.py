"""Requests, streams, edits, pins, evictions and faults in any order never give a wrong answer."""

import contextlib
import itertools
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import llama_cpp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from llamaprefix import ConsistencyError, EngineError, Llama, PinError
from llamaprefix.cache import executor
from llamaprefix.cache.deletions import Deletions
from llamaprefix.core.cells import CellTable
from llamaprefix.engine import mirror
from llamaprefix.engine.context import LlamaEngine
from llamaprefix.scheduler import loop
from llamaprefix.scheduler.loop import QUIET_SECONDS, THREAD_NAME
from llamaprefix.store.disk import DiskTier
from llamaprefix.testing import KINDS, tiny_model
from tests.support import (
    GREEDY,
    MODELS,
    QUIET,
    WAIT,
    Fault,
    Recorder,
    Stock,
    assert_like_stock,
    cold,
    costing,
    is_in_memory,
    is_on_disk,
    looked_ahead,
    mirror_short_chats,
    needs_free_idle_cells,
    text,
    tolerance_for,
    until,
    user,
    words,
    wrapped,
)

N_CTX = 512
SECRETS = range(128, 255)
Q8 = llama_cpp.GGML_TYPE_Q8_0
SETTINGS = settings(
    max_examples=int(os.environ.get("LLAMAPREFIX_EXAMPLES", "8")),
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
numbers = st.integers(0, 10**6)
edits = st.tuples(
    st.integers(0, 3),  # which chat
    st.sampled_from(["grow", "grow", "grow", "repeat", "edit", "shorten", "cut", "branch", "new"]),
    numbers,
)
views = st.sampled_from([{}, {}, {}, {"namespace": "b"}, {"store": False}, {"reuse": False}])
ways = st.fixed_dictionaries({"has_hook": st.booleans(), "in_a_worker": st.booleans()})
SEEN = Counter()  # what the machine has exercised, over all of one test's examples


class Witness:
    """Keeps the logits behind every sampled token, in the loop or outside it."""

    def __init__(self):
        self.samples = []

    def on_report(self, report):
        pass

    def on_sample(self, tokens, logits, report):
        self.samples.append((tokens.tolist(), logits.copy(), report))
        SEEN["sampled on", threading.current_thread().name == THREAD_NAME] += 1


class Traffic(RuleBasedStateMachine):
    def __init__(self, kind, cache=None, tolerance=None, **settings):
        super().__init__()
        self.path, self.cache, self.settings = tiny_model(kind), cache or {}, settings
        self.given_tolerance = tolerance
        self.chats = [text(0, 90) + text(n, 30) for n in range(1, 5)]
        self.streams, self.pins, self.llm = [], [], None
        self.talks = [[], []]
        self.witness, self.workers = Witness(), ThreadPoolExecutor(4)

    @property
    def tolerance(self):
        return tolerance_for(self.llm) if self.given_tolerance is None else self.given_tolerance

    @initialize(
        ram=st.sampled_from(["1GiB", 0, 150_000, 600_000]),
        pool=st.sampled_from([None, 1024]),
        n_batch=st.sampled_from([512, 48]),
    )
    def load(self, ram, pool, n_batch):
        self.start_up(ram, pool, n_batch)

    def start_up(self, ram, pool, n_batch):
        cache = {"ram": ram, "pool_tokens": pool, **self.cache}
        self.llm = Llama(
            self.path,
            prefix_cache=cache,
            **{"n_ctx": N_CTX, "n_batch": n_batch, **QUIET, **self.settings},
        )
        self.llm._prefix_loaded.backend.model.observers.append(self.witness)

    @precondition(lambda self: "directory" in self.cache)
    @rule()
    def restart(self):
        state = self.llm.__getstate__()
        self.llm.close()
        self.llm, self.streams, self.pins = Llama.__new__(Llama), [], []
        self.llm.__setstate__(state)
        self.llm._prefix_loaded.backend.model.observers.append(self.witness)

    def teardown(self):
        self.workers.shutdown()
        if self.llm is not None:
            stats = self.llm.prefix_cache.stats()
            SEEN.update(
                {
                    name: getattr(stats, f"{name}_tokens")
                    for name in ("draft", "accepted", "lookahead")
                }
            )
            self.llm.close()

    def prompt(self, edit):
        index, how, n = edit
        old, new = self.chats[index], text(n, 1 + n % 120)
        cut = 1 + n % len(old)
        self.chats[index] = {
            "grow": old + new,
            "repeat": old,
            "edit": old[:cut] + new,
            "shorten": old[:cut],
            "cut": old[: cut // 4] + old[cut // 2 :] + new[:9],
            "branch": self.chats[n % 4] + new,
            "new": new,
        }[how][: N_CTX - 12]
        return list(self.chats[index])

    def start(self, edit, options, *, has_hook=True, in_a_worker=False):
        """A stream of tokens, whose logits are checked after the step."""
        prompt = self.prompt(edit)
        hook = [lambda _, logits: logits] if has_hook else None
        chunks = self.llm.with_cache(**options)(
            prompt, max_tokens=10, stream=True, logits_processor=hook, **GREEDY
        )
        read = partial(next, chunks, None)
        while chunk := self.workers.submit(read).result(WAIT) if in_a_worker else read():
            if self.chats[edit[0]] == prompt:
                self.chats[edit[0]] = prompt = [*prompt, *chunk["choices"][0]["text"].encode()]
            yield

    def wait_for_the_loop(self):
        backend = self.llm._prefix_loaded.backend
        if backend.model.lookahead:  # which any request that took moves has started
            looked_ahead(self.llm)
        until(lambda: not backend.loop._serving.locked())

    def advance(self, stream, steps):
        try:
            for _ in range(steps):
                next(stream, None)
        except PinError:
            assert self.pins

    @rule(edit=edits, options=views, way=ways, steps=st.integers(1, 4))
    def request(self, edit, options, way, steps):
        self.advance(self.start(edit, options, **way), steps)

    @rule(requests=st.lists(st.tuples(edits, views, st.booleans()), min_size=2, max_size=4))
    def requests_at_once(self, requests):
        streams = [self.start(edit, view, has_hook=has_hook) for edit, view, has_hook in requests]
        for future in [self.workers.submit(self.advance, stream, 11) for stream in streams]:
            future.result(WAIT)

    @rule(edit=edits, options=views, way=ways)
    def open_stream(self, edit, options, way):
        self.streams.append(self.start(edit, options, **way))
        self.advance(self.streams[-1], 1)

    @precondition(lambda self: self.streams)
    @rule(rounds=st.integers(1, 3))
    def advance_streams_in_turn(self, rounds):
        for stream in self.streams[-5:] * rounds:
            self.advance(stream, 1)

    @precondition(lambda self: self.streams)
    @rule(n=numbers)
    def close_stream(self, n):
        self.streams.pop(n % len(self.streams)).close()

    @rule(edit=edits, options=views, way=ways, nth=st.integers(0, 90), after=st.booleans())
    def interrupted_request(self, edit, options, way, nth, after):
        with (
            contextlib.suppress(KeyboardInterrupt),
            mock.patch.object(loop.log, "warning") as logged,
            Fault(nth, after=after, may_miss=True) as fault,
        ):
            self.advance(self.start(edit, options, **way), 3)
            self.wait_for_the_loop()
            is_logged = any(KeyboardInterrupt in map(type, c.args) for c in logged.call_args_list)
            assert is_logged or not fault.fired_on, "the interrupt was swallowed"
        if fault.fired_on:
            SEEN["fault on", fault.fired_on.name == THREAD_NAME] += 1

    @rule(edit=edits, way=ways, code=st.sampled_from([1, 2]))
    def failed_decode(self, edit, way, code):
        def decode(real, ctx, batch):
            return code if code == 1 else real(ctx, batch) or code

        with wrapped("llama_decode", decode), contextlib.suppress(EngineError):
            self.advance(self.start(edit, {}, **way), 1)

    @rule(
        edit=edits,
        way=ways,
        call=st.sampled_from(["set_data", "set_data_ext", "get_data", "get_data_ext"]),
    )
    def failed_copy(self, edit, way, call):
        def truncated(real, ctx, data, size, *rest):
            return real(ctx, data, size - 5, *rest)

        self.request((0, "repeat", 0), {}, {}, 1)  # takes the engine back from any loaded state
        with wrapped(f"llama_state_seq_{call}", truncated):
            self.advance(self.start(edit, {}, **way), 2)

    @precondition(lambda self: self.cache.get("lookahead"))
    @rule(index=st.integers(0, 1), n=numbers, waits=st.booleans())
    def chat(self, index, n, waits):
        """Its lookahead runs to its end, or gives way to a request that follows at once."""
        messages = self.talks[index] = [*self.talks[index][-4:], user(words(n, 1 + n % 40))]
        with contextlib.suppress(PinError):
            reply = self.llm.create_chat_completion(messages, max_tokens=10, **GREEDY)
            messages.append(reply["choices"][0]["message"])
        if not waits:
            time.sleep(QUIET_SECONDS)
            self.request((index, "grow", n), {}, {}, 2)
        looked_ahead(self.llm)

    @rule(edit=edits, options=views)
    def score(self, edit, options):
        prompt, endings = self.prompt(edit), [text(1, 5), text(2, 3)]
        with contextlib.suppress(PinError):
            scores = self.llm.with_cache(**options).prefix_cache.score(prompt, endings)
            rows = Stock.logits_to_logprobs(cold(self.llm, prompt + endings[1]))[-4:-1]
            error = np.abs(rows[range(3), endings[1]] - scores[1].token_logprobs).max()
            assert error <= 2 * max(self.tolerance, tolerance_for(self.llm))

    @rule(edit=edits)
    def warm(self, edit):
        with contextlib.suppress(PinError):
            prompt = self.prompt(edit)
            self.llm.prefix_cache.warm(prompt)
            assert self.llm.prefix_cache.warm(prompt).cached_tokens == len(prompt)

    @rule(index=st.integers(0, 3), length=st.integers(1, 150))
    def pin(self, index, length):
        prefix = self.chats[index][:length]
        with contextlib.suppress(PinError):
            self.pins.append((prefix, self.llm.prefix_cache.pin(prefix)))

    @precondition(lambda self: self.pins)
    @rule(n=numbers)
    def release(self, n):
        self.pins.pop(n % len(self.pins))[1].release()

    @rule(index=st.integers(0, 3), n=numbers)
    def forget(self, index, n):
        prefix = self.chats[index][: 1 + n % 200]
        self.llm.prefix_cache.forget(prefix)
        cached = self.llm.prefix_cache.lookup([*prefix, 1]).cached_tokens
        assert cached < len(prefix), "deleted text is found"

    @rule(edit=edits)
    def look_up(self, edit):
        prompt, before = self.prompt(edit), self.llm.prefix_cache.cells()
        with contextlib.suppress(PinError):
            assert self.llm.prefix_cache.lookup(prompt).cached_tokens < len(prompt)
        assert self.llm.prefix_cache.cells() == before

    @rule(edit=edits)
    def save_and_load(self, edit):
        recorder, reports = Recorder(), []
        llm = self.llm.with_cache(on_report=reports.append)
        with contextlib.suppress(PinError):
            llm.eval(self.prompt(edit))
            llm.load_state(llm.save_state())
            llm.eval([65])
            llm.sample(temp=0, **recorder.arguments)
            if not reports[0].approximate:  # loaded state is stock's, and is never bit-exact
                recorder.assert_cold(llm, max(self.tolerance, tolerance_for(self.llm)))

    @invariant()
    def answers_equal_cold(self):
        self.wait_for_the_loop()
        samples, self.witness.samples = self.witness.samples, []
        longest, expected = [], None
        for tokens, logits, report in sorted(samples, key=lambda sample: sample[0], reverse=True):
            if report.approximate:
                assert self.cache.get("shift")
                SEEN["approximate"] += 1
                continue
            if longest[: len(tokens)] != tokens:
                longest, expected = tokens, cold(self.llm, tokens)
            row = expected[len(tokens) - 1]
            assert_like_stock(self.llm, tokens, logits, row, report.prompt_tokens, self.tolerance)

    @invariant()
    def records_agree(self):
        self.llm.prefix_cache.check()


class EditingTraffic(Traffic):
    @rule(index=st.integers(0, 3), n=numbers, options=views, way=ways)
    def change_a_clock(self, index, n, options, way):
        self.request((index, "grow", 60), {}, way, 11)
        self.chats[index][n % 20 : n % 20 + 2] = text(n, 1 + n % 5)
        self.request((index, "grow", n), options, way, 2)


class SharingTraffic(Traffic):
    @rule(index=st.integers(0, 3), length=st.sampled_from([40, 90, 90, 120]))
    def share(self, index, length):
        prefix = self.chats[index][:length]
        with contextlib.suppress(PinError):
            self.pins.append((prefix, self.llm.prefix_cache.pin(prefix, shared=True)))
            self.request((index, "grow", length), {"namespace": "b"}, {}, 2)
            SEEN["grafts"] += any(top.start for top in self.tops("b"))

    @rule()
    def clear_a_namespace(self):
        self.streams.clear()
        self.wait_for_the_loop()
        self.llm.with_cache(namespace="b").prefix_cache.clear()
        assert not self.tops("b")

    def tops(self, namespace):
        manager = self.llm._prefix_loaded.backend.manager
        return manager.call(manager.state.tree.tops).get(namespace, [])


class DeletingTraffic(SharingTraffic):
    """Some chats have a secret, in tokens that no other text has. Once deleted, it stays so."""

    def __init__(self, kind, cache, **settings):
        directory = Path(tempfile.mkdtemp(dir=cache["directory"]))
        super().__init__(kind, cache | {"directory": directory, "ttl": 3600}, **settings)
        self.deleted, self.rng = [], random.Random(0)

    @initialize(n=numbers)
    def load(self, n):
        self.start_up(ram=250_000, pool=None, n_batch=48)
        for how in ("forget", "clear", "expire"):
            self.secret(n, how, self.rng.choice(["", "b"]), self.rng.choice([2, 11]))

    @rule(
        n=numbers,
        how=st.sampled_from(["forget", "forget", "clear", "expire"]),
        namespace=st.sampled_from(["", "b"]),
        steps=st.sampled_from([2, 11]),
    )
    def secret(self, n, how, namespace, steps):
        """Tell one, let other requests push it out, and delete it. Its stream may stay open."""
        llm, secret = self.llm.with_cache(namespace=namespace), self.rng.choices(SECRETS, k=300)
        prompt = self.chats[n % 4][: n % 150] + secret
        self.streams.append(stream := llm(prompt, max_tokens=10, stream=True, **GREEDY))
        self.advance(stream, steps)
        self.request((n % 4, "grow", n), {}, {}, 2)
        if steps > 10 and not SEEN["deleted what was evicted"]:  # once, whatever chance does
            self.push_out(secret[-20:])
        SEEN["deleted what was evicted"] += not is_in_memory(self.llm, secret[-20:])
        if how == "expire":
            stream.close()  # reading on would be a use
            self.let_all_expire()
        else:
            llm.prefix_cache.forget(prompt) if how == "forget" else llm.prefix_cache.clear()
        self.deleted.append(secret)
        self.deleted_text_is_nowhere()
        with contextlib.suppress(PinError):
            SEEN["deleted under a stream"] += bool(list(stream))
        self.deleted_text_is_nowhere()

    def push_out(self, tokens):
        for seed in range(90):
            if not is_in_memory(self.llm, tokens):
                return
            with contextlib.suppress(PinError):
                self.llm(text(seed, 300), max_tokens=1)

    def let_all_expire(self):
        self.wait_for_the_loop()
        self.llm.prefix_cache.flush()
        backend = self.llm._prefix_loaded.backend
        with mock.patch.object(backend.model._expiry, "_ttl", 1e-9):
            for _ in range(2):  # the first dates what has been used since the last
                backend.manager.change(backend.model._expiry._sweep_memory)
            backend.model._expiry._sweep_disk()

    @invariant()
    def deleted_text_is_nowhere(self):
        with self.llm._prefix_loaded.backend.manager.writer.alone():
            for secret in self.deleted[-4:]:
                assert not is_in_memory(self.llm, secret), "deleted text is in memory"
                assert not is_on_disk(self.cache["directory"], secret), "deleted text is on disk"


def interrupt_on_both_threads(traffic):
    """Random traffic may happen to miss one of them."""
    traffic.start_up(ram="1GiB", pool=None, n_batch=48)
    try:
        for nth, flag in itertools.product(range(0, 90, 3), [False, True]):
            if SEEN["fault on", False] and SEEN["fault on", True]:
                break
            way = {"has_hook": not flag, "in_a_worker": flag}
            traffic.interrupted_request((0, "new", nth + 60), {}, way, nth, after=True)
            traffic.answers_equal_cold()
            traffic.records_agree()
    finally:
        traffic.teardown()


def run(kind, machine=Traffic, **options):
    SEEN.clear()
    run_state_machine_as_test(lambda: machine(kind, **options), settings=SETTINGS)
    interrupt_on_both_threads(machine(kind, **options))
    for what in itertools.product(["sampled on", "fault on"], [False, True]):
        assert SEEN[what], f"never {what[0]} {'the loop' if what[1] else 'a caller'}'s thread"


@pytest.mark.heals
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.sweep
def test_any_traffic_equals_cold(kind, flash):
    run(kind, flash_attn=flash)


@pytest.mark.heals
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"flash_attn": n % 2 == 0}) for n, kind in enumerate(MODELS)),
        ("dense", {}),
        ("swa", {"swa_full": False, "n_ubatch": 16}),
    ],
)
@pytest.mark.sweep
def test_any_traffic_equals_cold_with_drafts_and_lookahead(kind, settings, monkeypatch):
    costing(monkeypatch, further_token=0.02)
    run(kind, cache={"draft": True, "lookahead": True}, **settings)
    assert SEEN["lookahead"]
    if kind not in ("recurrent", "hybrid"):  # llama.cpp can't roll these two back
        assert 0 < SEEN["accepted"] < SEEN["draft"]


@pytest.mark.heals
@pytest.mark.sweep
def test_any_traffic_equals_cold_with_a_small_window_cache(flash):
    run("swa", flash_attn=flash, swa_full=False, n_ubatch=16)


@pytest.mark.heals
@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid"])
@pytest.mark.sweep
def test_any_traffic_equals_cold_with_quantised_state(kind):
    # Rounding to 8 bits magnifies noise: stock differs from itself by 0.014 across batch shapes.
    # One wrong token costs at least 0.09, and the test below allows no difference at all.
    run(kind, tolerance=0.06, flash_attn=True, type_k=Q8, type_v=Q8)


@pytest.mark.heals
@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in MODELS), ("swa", {"type_k": Q8, "type_v": Q8})],
)
@pytest.mark.sweep
def test_any_deterministic_traffic_equals_cold_bit_for_bit(kind, settings):
    run(kind, cache={"deterministic": True}, tolerance=0, **settings)


@pytest.mark.heals
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache", [{"shift": True}, {"disk": "1MB"}], ids=["shift", "small"])
@pytest.mark.sweep
def test_any_traffic_equals_cold_across_restarts(kind, cache, tmp_path):
    run(kind, cache={"directory": tmp_path, **cache})


@pytest.mark.heals
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_any_traffic_on_shared_pins_equals_cold(kind, tmp_path):
    cache = {"directory": tmp_path, "shift": kind == "dense"}
    run(kind, SharingTraffic, cache=cache, flash_attn=kind in ("dense", "hybrid"))
    assert SEEN["grafts"]


@pytest.mark.heals
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_deleted_text_stays_gone_in_any_traffic(kind, tmp_path):
    cache = {"directory": tmp_path, "disk": "3MB", "draft": True}
    cache["shift"] = kind != "swa" and "across_chats"
    run(kind, DeletingTraffic, cache=cache, flash_attn=kind in ("dense", "hybrid"))
    assert SEEN["deleted what was evicted"] and SEEN["deleted under a stream"]


@pytest.mark.heals
@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (Deletions, "overtook", lambda *_: False),
        (DiskTier, "forget", lambda *_: 0),
    ],
    ids=["a stream stores on", "the disk is left out"],
)
def test_the_machine_notices_a_broken_deletion(monkeypatch, tmp_path, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match="deleted text is"):
        run("dense", DeletingTraffic, cache={"directory": tmp_path})


@pytest.fixture
def busy_mirror(monkeypatch):
    mirror_short_chats(monkeypatch, after_tokens=2)
    engine = mirror.MirroredEngine
    decode = engine.decode_in_mirror
    monkeypatch.setattr(
        engine, "decode_in_mirror", lambda *a: SEEN.update(["mirror"]) or decode(*a)
    )


@needs_free_idle_cells
@pytest.mark.heals
@pytest.mark.parametrize(
    ("kind", "shift"),
    [("dense", False), ("dense", True), ("swa", False), ("hybrid", False), ("qwen35", False)],
)
@pytest.mark.sweep
def test_any_traffic_equals_cold_through_the_mirror(kind, shift, busy_mirror, monkeypatch):
    monkeypatch.setattr(executor, "DEFRAG_CELLS", 2)
    repack = CellTable.repack
    monkeypatch.setattr(
        CellTable, "repack", lambda t, s: SEEN.update(["move"] * len(s)) or repack(t, s)
    )
    run(kind, cache={"shift": shift, "tune": True}, n_gpu_layers=0)
    assert SEEN["mirror"] > 100 and (SEEN["move"] or kind != "dense")
    assert kind == "hybrid" or 0 < SEEN["accepted"] < SEEN["draft"]


@needs_free_idle_cells
@pytest.mark.heals
@pytest.mark.parametrize("kind", ["dense", "swa", "qwen35"])
@pytest.mark.sweep
def test_deletions_and_restarts_hold_with_the_servers_settings(kind, busy_mirror, tmp_path):
    run(kind, DeletingTraffic, cache={"directory": tmp_path, "tune": True}, n_gpu_layers=0)
    assert SEEN["mirror"] > 100 and SEEN["deleted under a stream"]


@pytest.mark.heals
@pytest.mark.parametrize("kind", ["dense", "swa", "qwen35"])
@pytest.mark.parametrize("shift", [True, "across_chats"])
@pytest.mark.sweep
def test_moved_state_never_passes_for_exact_in_any_traffic(kind, shift):
    is_across = shift == "across_chats"
    run(kind, EditingTraffic, cache={"shift": shift, "lookahead": is_across}, flash_attn=is_across)
    assert SEEN["approximate"]


@pytest.mark.heals
@pytest.mark.parametrize(
    ("kind", "method", "broken", "noticed_as"),
    [
        (
            "dense",
            "restore_block",  # past the few tokens that the proof at load would catch
            lambda real: lambda e, seq, blob, stop: real(e, seq, blob, stop - (stop > 3)),
            ConsistencyError,
        ),
        (
            "hybrid",
            "save_checkpoint",
            lambda real: lambda e, seq, room: _wipe(real(e, seq, room)),
            AssertionError,
        ),
    ],
    ids=["a cell short", "a wiped checkpoint"],
)
def test_the_machine_notices_a_broken_executor(monkeypatch, kind, method, broken, noticed_as):
    monkeypatch.setattr(LlamaEngine, method, broken(getattr(LlamaEngine, method)))
    with pytest.raises((noticed_as, EngineError)) as caught:
        run(kind)
    assert not str(caught.value).startswith("never")


def _wipe(blob):
    if blob is not None:
        blob[-4000:] = 0
    return blob
