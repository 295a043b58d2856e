"""Requests on different threads: what shares a decode, who waits, and who is harmed."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaprefix import ConfigError
from llamaprefix.core.planner import Planner
from llamaprefix.engine import teams
from llamaprefix.runtime import decoding, seating
from llamaprefix.testing import KINDS
from tests.support import MODELS, WAIT, Fault, Recorder, ask, text, until, wrapped


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine a thread can be slow to come back. These tests are not about that."""
    monkeypatch.setattr(seating, "_LATE_SECONDS", 5)
    monkeypatch.setattr(seating, "_AWAY_SECONDS", 5)
    monkeypatch.setattr(seating, "TURN_SECONDS", WAIT)
    monkeypatch.setattr(decoding, "_CHUNK_SECONDS", WAIT)


@contextlib.contextmanager
def batches():
    """Yields the list of decodes, each as the tokens of every sequence in it."""
    seen = []

    def note(real, ctx, batch):
        tokens = {}
        for index in range(batch.n_tokens):
            tokens.setdefault(batch.seq_id[index][0], []).append(batch.token[index])
        seen.append(list(tokens.values()))
        return real(ctx, batch)

    with wrapped("llama_decode", note):
        yield seen


def in_order(seen):
    """Threads that the engine serves in one order may return in another, so ask the engine."""
    return [token for batch in seen for tokens in batch for token in tokens]


def together(llm, works):
    """Start each of `works` in turn, but let none step until all are waiting."""
    guard = llm._prefix_loaded.backend.guard
    with ThreadPoolExecutor(len(works)) as pool:
        with guard.lock:
            futures = []
            for work in works:
                futures.append(pool.submit(work))
                until(lambda: len(guard.lobby.waiting()) == len(futures))
        return [future.exception(WAIT) or future.result() for future in futures]


def request(llm, prompt, max_tokens=8):
    def work():
        recorder = Recorder()
        llm(prompt, max_tokens=max_tokens, temperature=0, **recorder.arguments)
        return recorder

    return work


def assert_cold(llm, recorders):
    for recorder in recorders:
        recorder.assert_cold(llm)
    llm.prefix_cache.check()


@pytest.mark.parametrize("kind", MODELS)
def test_threads_share_decodes(load, kind, flash):
    llm = load(kind, {"parallel": 6}, flash_attn=flash)
    with batches() as seen:
        recorders = together(llm, [request(llm, text(seed, 10), 12) for seed in range(6)])
    assert sum(len(batch) == 6 for batch in seen) >= 9
    assert sum(len(tokens) for batch in seen for tokens in batch) == 6 * (10 + 11)
    assert_cold(llm, recorders)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("settings", [{}, {"logits_all": True}, {"n_ubatch": 16}], ids=str)
def test_short_prompts_of_like_length_share_a_batch(load, kind, settings):
    llm, lengths = load(kind, {"parallel": 5}, flash_attn=True, **settings), (30, 3, 32, 31, 40)
    with batches() as seen:
        recorders = together(llm, [request(llm, text(n, n), 3) for n in lengths])
    assert all(len(set(map(len, batch))) == 1 for batch in seen)
    if "n_ubatch" not in settings:
        assert max(sum(map(len, batch)) for batch in seen) >= 4 * 29
    assert_cold(llm, recorders)


def test_parallel_limits_a_batch(load):
    llm = load(cache={"parallel": 2})
    with batches() as seen:
        assert_cold(llm, together(llm, [request(llm, text(seed, 10)) for seed in range(5)]))
    assert max(map(len, seen)) == 2


@pytest.mark.parametrize("fields", [{"parallel": 0}, {"parallel": 64}, {"parallel": 1.0}], ids=str)
def test_a_bad_parallel_is_named(load, fields):
    with pytest.raises(ConfigError, match="parallel"):
        load(cache=fields)


def test_deterministic_requests_take_turns(load):
    with pytest.raises(ConfigError, match="parallel"):
        load(cache={"deterministic": True, "parallel": 2})
    llm = load(cache={"deterministic": True})
    for recorder in together(llm, [request(llm, text(seed, 40)) for seed in range(3)]):
        recorder.assert_cold(llm, tolerance=0)


def test_long_chats_are_batched_only_with_flash_attention(load, flash):
    llm = load(n_ctx=2048, flash_attn=flash)
    with batches() as seen:
        recorders = together(llm, [request(llm, text(seed, 400)) for seed in range(4)])
    assert max(map(len, seen)) == (4 if flash else 1)
    assert_cold(llm, recorders)


def test_without_flash_attention_chats_that_grow_long_stop_sharing(load):
    llm = load(n_ctx=2048)
    with batches() as seen:
        recorders = together(llm, [request(llm, text(seed, 10), 400) for seed in range(4)])
    sizes = list(map(len, seen))
    assert 100 < sizes.count(4) < 200 and sum(sizes) == 4 * 400
    assert_cold(llm, recorders)


@pytest.mark.parametrize("kind", KINDS)
def test_a_burst_decodes_its_common_prefix_once(load, kind, flash):
    llm = load(kind, n_batch=64, flash_attn=flash)
    prompts = [text(0, 300) + text(seed, 20) for seed in range(16)]
    with batches() as seen:
        recorders = together(llm, [request(llm, prompt, 4) for prompt in prompts])
    assert sum(len(tokens) for batch in seen for tokens in batch) == 300 + 16 * (20 + 3)
    assert_cold(llm, recorders)


def test_a_burst_shares_nothing_across_namespaces(load):
    llm = load(n_batch=64, flash_attn=True)
    works = [request(llm.with_cache(namespace=name), text(0, 200), 1) for name in "ab"]
    with batches() as seen:
        together(llm, works)
    assert sum(len(tokens) for batch in seen for tokens in batch) == 400


def test_a_stream_flows_while_a_long_prompt_is_read(load, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_SECONDS", 0)  # as on a model that is slow
    llm = load(n_ctx=2048, flash_attn=True)
    with batches() as seen:
        works = [request(llm, text(1, 10), 40), request(llm, text(2, 1280), 1)]
        recorders = together(llm, works)
    sizes = [len(batch[0]) for batch in seen]
    assert max(sizes) == 64 and sizes.count(64) >= 19
    assert (64, 64) not in itertools.pairwise(sizes)
    assert_cold(llm, recorders)


def test_those_who_wait_are_not_planned_again_at_every_token(load, monkeypatch):
    monkeypatch.setattr(seating, "TURN_SECONDS", 0)  # overdue, though nobody can give way
    llm, plans, plan = load(cache={"ram": 0}, n_ctx=512), [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *args: plans.append(1) or plan(*args))
    assert_cold(llm, together(llm, [request(llm, text(seed, 300), 100) for seed in range(3)]))
    assert len(plans) < 12


def test_what_is_cached_goes_first(load, monkeypatch):
    monkeypatch.setattr(seating, "TOKENS_PER_SECOND", 1)  # as if they had come at one moment
    llm = load(cache={"parallel": 1})
    cold, half, cached = text(1, 900), text(2, 900), text(3, 900)
    llm.prefix_cache.warm(half[:450])
    llm.prefix_cache.warm(cached)
    with batches() as seen:
        together(llm, [request(llm, prompt, 1) for prompt in (cold, half, cached)])
    assert in_order(seen) == cached[-1:] + half[450:] + cold


def test_a_request_that_has_waited_goes_before_a_cached_one(load, monkeypatch):
    monkeypatch.setattr(seating, "TOKENS_PER_SECOND", 10**9)  # as if it had waited for long
    llm = load(cache={"parallel": 1})
    llm.prefix_cache.warm(text(3, 900))
    with batches() as seen:
        together(llm, [request(llm, text(seed, 900), 1) for seed in (1, 3)])
    assert in_order(seen) == text(1, 900) + text(3, 900)[-1:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_reply_gives_way_and_loses_nothing(load, kind, monkeypatch):
    monkeypatch.setattr(seating, "TURN_SECONDS", 0)
    llm = load(kind, {"parallel": 1})
    with batches() as seen:
        works = [request(llm, text(1, 20), 200), request(llm, text(2, 300), 3)]
        recorders = together(llm, works)
    assert all(len(batch[0]) == 1 for batch in seen[-150:])
    assert sum(len(batch[0]) for batch in seen) == 20 + 199 + 300 + 2
    assert_cold(llm, recorders)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ram", [0, "1GiB"])
def test_when_the_pool_fills_requests_wait_and_none_fails(load, kind, ram):
    llm = load(kind, {"ram": ram}, n_ctx=256, flash_attn=True)
    with batches() as seen:
        recorders = together(llm, [request(llm, text(seed, 40), None) for seed in range(3)])
    assert [len(recorder.rows) for recorder in recorders] == [216] * 3
    assert max(map(len, seen)) == 3
    if ram:
        assert sum(len(tokens) for batch in seen for tokens in batch) == 3 * 255
    assert_cold(llm, recorders)


@pytest.mark.parametrize("where", ["on_progress", "on_report", "processor"])
def test_a_callback_that_raises_harms_no_other(load, where):
    llm = load(n_batch=16)

    def fail(*_):
        raise LookupError("mine")

    def faulty():
        if where == "processor":
            return llm(text(9, 40), logits_processor=[fail])
        return llm.with_cache(**{where: fail})(text(9, 40))

    error, *recorders = together(llm, [faulty, *(request(llm, text(s, 40)) for s in range(3))])
    assert isinstance(error, LookupError)
    assert_cold(llm, recorders)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("after", [False, True])
def test_an_interrupt_in_a_shared_decode_ends_only_the_thread_that_it_hit(load, kind, after):
    llm = load(kind)

    def interrupted():
        with Fault(0, after=after, calls=["llama_decode"]):
            request(llm, text(9, 10))()

    prompts = [text(9, 10), text(1, 10), text(2, 10)]
    for prompt in prompts:
        ask(llm, prompt, 1)  # so that the first decode is one that they share
    error, *recorders = together(llm, [interrupted, *(request(llm, p) for p in prompts[1:])])
    assert isinstance(error, KeyboardInterrupt)
    assert_cold(llm, recorders)


def test_a_consumer_that_stops_reading_holds_nobody_up(load, monkeypatch):
    monkeypatch.undo()
    llm, recorder = load(cache={"parallel": 1}, n_ctx=256), Recorder()
    stream = llm(text(1, 200), max_tokens=8, stream=True, **recorder.arguments)
    next(stream)
    others = together(llm, [request(llm, text(seed, 200)) for seed in (2, 3)])
    list(stream)
    assert_cold(llm, [recorder, *others])


def test_a_long_pin_lets_others_run(load):
    llm, answered = load(n_batch=64), []
    with ThreadPoolExecutor(1) as pool:

        def meanwhile(done, total):
            answered.append(pool.submit(llm.prefix_cache.stats).result(WAIT))

        llm.with_cache(on_progress=meanwhile).prefix_cache.pin(text(1, 256))
    assert len(answered) == 4


def test_workers_decode_through_one_thread_which_ends_with_the_model(load, monkeypatch):
    monkeypatch.setattr(teams, "_STREAK", 99)
    before = set(threading.enumerate())
    llm, callers = load(n_threads=2, n_threads_batch=2), set()

    def note(real, *args):
        callers.add(threading.current_thread())
        return real(*args)

    with wrapped("llama_decode", note):
        recorders = together(llm, [request(llm, text(seed, 10), 3) for seed in range(4)])
    if teams._pause is not None:
        assert [thread.name for thread in callers] == ["llamaprefix-team"]
    assert_cold(llm, recorders)
    llm.close()
    until(lambda: set(threading.enumerate()) <= before)
