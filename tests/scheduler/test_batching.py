"""Requests on different threads: what shares a decode, who waits, and who is harmed."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaprefix import ConfigError
from llamaprefix.scheduler import runner, scheduler
from llamaprefix.testing import KINDS
from tests.support import EOS, MODELS, WAIT, Fault, Recorder, ask, batches, text, until, wrapped


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine a thread can be slow to come back. These tests are not about that."""
    monkeypatch.setattr(scheduler, "LATE_SECONDS", 5)
    monkeypatch.setattr(scheduler, "AWAY_SECONDS", 5)
    monkeypatch.setattr(scheduler, "TURN_SECONDS", WAIT)
    monkeypatch.setattr(runner, "CHUNK_SECONDS", WAIT)


def together(llm, works):
    """Start each of `works` in turn, but let none step until all are waiting."""
    loop = llm._prefix_loaded.backend.loop
    with ThreadPoolExecutor(len(works)) as pool:
        with loop.manager.lock.mutex:
            futures = []
            for work in works:
                futures.append(pool.submit(work))
                until(lambda: len(loop.inbox) == len(futures))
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
def test_ctrl_c_during_a_shared_decode_ends_only_the_main_threads_request(load, kind):
    llm = load(kind)
    loop = llm._prefix_loaded.backend.loop
    joined, interrupted = threading.Event(), threading.Event()

    def decode(real, ctx, batch):
        if not joined.is_set():
            joined.set()
            until(lambda: len(loop.inbox) + len(loop.scheduler) == 2)
        elif batch.n_tokens == 2 and not interrupted.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(WAIT)
        return real(ctx, batch)

    with wrapped("llama_decode", decode), ThreadPoolExecutor(1) as pool:
        other = pool.submit(request(llm, text(1, 10), 20))
        joined.wait(WAIT)
        with pytest.raises(KeyboardInterrupt):
            llm(text(9, 10), logit_bias={EOS: -99})
        interrupted.set()
        recorder = other.result(WAIT)
    assert len(recorder.rows) == 20
    assert_cold(llm, [recorder])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("after", [False, True])
def test_a_fault_in_a_shared_decode_reaches_all_who_were_in_it(load, kind, after):
    llm, prompts = load(kind, {"parallel": 2}), [text(seed, 10) for seed in range(3)]
    with Fault(2, after=after, error=OSError, calls=["llama_decode"]) as fault:
        *errors, recorder = together(llm, [request(llm, prompt) for prompt in prompts])
    assert fault.fired_on.name == "llamaprefix-loop"
    assert [type(error) for error in errors] == [OSError, OSError]
    assert_cold(llm, [recorder])
    ask(llm, prompts[0])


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


def test_workers_decode_through_one_thread_which_ends_with_their_requests(load):
    before = set(threading.enumerate())
    llm, callers = load(n_threads=2, n_threads_batch=2), set()

    def note(real, *args):
        callers.add(threading.current_thread())
        return real(*args)

    with wrapped("llama_decode", note):
        recorders = together(llm, [request(llm, text(seed, 10), 3) for seed in range(4)])
    assert [thread.name for thread in callers] == ["llamaprefix-loop"]
    assert_cold(llm, recorders)
    until(lambda: set(threading.enumerate()) <= before)
