"""Threads, and streams that are interleaved or abandoned."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_cpp import LlamaGrammar

from llamaprefix import ClosedError, Llama
from llamaprefix.testing import KINDS, tiny_model
from tests.support import EOS, QUIET, WAIT, Recorder, ask, stock, text, user, words


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ram", [0, "1GiB"])
@pytest.mark.sweep
def test_eight_threads_each_get_their_own_answer(load, kind, ram, flash):
    llm = load(kind, {"ram": ram}, n_ctx=512, n_batch=64, flash_attn=flash)

    def work(seed):
        recorder = Recorder()
        reply = llm(text(0, 80) + text(seed % 12, 120), max_tokens=8, **recorder.arguments)
        assert recorder.tokens[:200] == text(0, 80) + text(seed % 12, 120)
        assert bytes(recorder.tokens[200:]).decode() == reply["choices"][0]["text"][:-1]
        return recorder

    with ThreadPoolExecutor(8) as pool:
        recorders = list(pool.map(work, range(32), timeout=WAIT))
    for recorder in recorders:
        recorder.assert_cold(llm)
    llm.prefix_cache.check()


def test_close_during_calls_gives_each_a_clear_error(load):
    llm, started = load(), threading.Barrier(9, timeout=WAIT)

    def work(seed):
        stream = llm(text(seed, 50), max_tokens=None, stream=True, logit_bias={EOS: -99})
        next(stream)
        started.wait()
        with pytest.raises(ClosedError, match="closed"):
            while True:
                list(stream)
                llm.create_chat_completion([user("more")], max_tokens=50)

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(work, seed) for seed in range(8)]
        started.wait()
        llm.close()
        for future in futures:
            future.result(WAIT)
    assert llm._prefix_loaded.weights.model is None  # freed by the last call to leave


def test_close_from_a_callback_stops_that_request(load):
    llm = load()
    with pytest.raises(ClosedError):
        llm("hello", logits_processor=[lambda _, logits: (llm.close(), logits)[1]], temperature=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("from_a_pool", [False, True])
def test_sampler_seed_and_grammar_belong_to_the_stream(load, kind, from_a_pool):
    requests = [
        {"seed": 1, "temperature": 1, "repeat_penalty": 1.4, "logit_bias": {EOS: -99}},
        {"seed": 2, "mirostat_mode": 2, "grammar": LlamaGrammar.from_string("root ::= [0-9]{30}")},
    ]

    def streams(llm):
        for seed, request in enumerate(requests):
            messages = [user(words(seed, 50))]
            yield llm.create_chat_completion(messages, max_tokens=12, stream=True, **request)

    expected = [[chunk["choices"] for chunk in stream] for stream in streams(stock(kind))]
    ours, got = list(streams(load(kind))), [[], []]
    with ThreadPoolExecutor(3) as pool:
        for index in (0, 1) * len(expected[0]):
            chunk = (
                pool.submit(next, ours[index]).result(WAIT) if from_a_pool else next(ours[index])
            )
            got[index].append(chunk["choices"])
    assert got == expected


def test_reset_and_eval_leave_an_open_stream_alone(load):
    llm, recorder = load(), Recorder()
    for _ in llm(text(1, 50), max_tokens=5, stream=True, **recorder.arguments):
        llm.eval([10])
        llm.reset()
    assert recorder.tokens[:50] == text(1, 50) and 10 not in recorder.tokens
    recorder.assert_cold(llm)


def test_a_request_that_waits_in_a_processor_holds_no_lock(load):
    llm = load()
    with ThreadPoolExecutor(1) as pool:

        def processor(_, logits):
            pool.submit(llm, "another", max_tokens=1).result(WAIT)
            return logits

        llm("hello", max_tokens=2, logits_processor=[processor])
    assert llm.prefix_cache.stats().entries == 2


@pytest.mark.parametrize("chunks", [0, 3])
def test_an_abandoned_stream_blocks_nothing_and_leaks_nothing(load, chunks):
    llm = load(cache={"ram": 0}, n_ctx=256).with_cache(store=False)
    stream = llm.create_chat_completion([user("Hi")], stream=True, **Recorder().arguments)
    for _ in range(chunks):
        next(stream)
    ask(llm, text(1, 250))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stream.close).result(WAIT)
    assert (llm.prefix_cache.cells(), llm.prefix_cache.stats().entries) == ((), 0)


def test_the_model_is_freed_with_its_last_reference():
    gc.disable()
    try:
        llm = Llama(tiny_model(), **QUIET)
        llm.create_chat_completion([user("Hi")], max_tokens=2)
        next(llm.with_cache(namespace="a")("Hi", stream=True))
        llm.prefix_cache.pin("Hello")
        model, alive = llm._model, weakref.ref(llm)
        del llm
        assert (alive(), model.model) == (None, None)
    finally:
        gc.enable()


def test_a_stream_in_a_reference_cycle_is_collected():
    class App:
        def __init__(self):
            self.llm = Llama(tiny_model(), **QUIET)
            processors = [lambda _, logits: self and logits]
            self.stream = self.llm.create_chat_completion(
                [user("Hi")], stream=True, logits_processor=processors
            )
            next(self.stream)

    alive = weakref.ref(App().llm)
    gc.collect()
    assert alive() is None
