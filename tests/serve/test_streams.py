"""What a running request costs the server: no thread, and few calls for a token."""

import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import llamaprefix
from llamaprefix.scheduler import runner
from llamaprefix.scheduler.request import Request
from llamaprefix.testing import KINDS, tiny_model
from tests.serve.scripted import cached, routes
from tests.support import EOS, TOLERANCE, Stock, stock, text, until, user, words, wrapped

PLAIN = {"temperature": 0, "logit_bias": {EOS: -100}}


def own_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith("llamaprefix")]


def test_streams_have_no_threads_and_the_loops_thread_outlives_them():
    before, decoders = len(own_threads()), set()

    def decode(real, ctx, batch):
        if not decoders:
            until(lambda: len(server.model.loop.inbox) + sum(server.model.queue()) == 24)
        decoders.add(threading.current_thread())
        assert len(own_threads()) <= before + 3  # the loop's, and two that render
        return real(ctx, batch)

    def chat(seed):
        chunks = server.chat([user(words(seed, 9))], stream=True, max_tokens=20, **PLAIN)
        return chunks[-1]["choices"][0]["finish_reason"]

    with (
        routes(tiny_model(), {"lookahead": False}) as server,
        wrapped("llama_decode", decode),
        ThreadPoolExecutor(24) as pool,
    ):
        assert set(pool.map(chat, range(24))) == {"length"}
        assert chat(25) == "length"
    assert len(decoders) == 1
    until(lambda: not decoders.copy().pop().is_alive())


def test_a_token_of_a_lone_stream_makes_at_most_forty_calls_of_ours(monkeypatch):
    """It counts in mid-stream: how many steps a request's start takes is a matter of timing."""
    monkeypatch.setattr(runner, "STREAM_SECONDS", 0)  # as on a model with slower steps
    calls, at_decodes, root = [0], [], str(Path(llamaprefix.__file__).parent)

    def count(frame, event, argument):
        calls[0] += event == "call" and frame.f_code.co_filename.startswith(root)

    def read_at_once(real, *arguments):
        """Or tokens would share the calls that send them."""
        time.sleep(0.005)
        at_decodes.append(calls[0])
        return real(*arguments)

    with contextlib.ExitStack() as stack:
        threading.setprofile(count)
        stack.callback(threading.setprofile, None)
        server = stack.enter_context(routes(tiny_model(), {"lookahead": False, "draft": False}))
        stack.enter_context(wrapped("llama_decode", read_at_once))
        server.model.observers.clear()
        body = {"max_tokens": 500, "logit_bias": {EOS: -100}, "temperature": 0.7, "seed": 1}
        assert len(server.chat([user(words(1, 300))], stream=True, **body)) > 0.9 * 500
    assert 20 < (at_decodes[-1] - at_decodes[-321]) / 320 <= 40


def test_a_finished_request_is_freed_without_the_garbage_collector():
    def count():
        return sum(type(each) is Request for each in gc.get_objects())

    with routes(tiny_model(), {"lookahead": False}) as server:
        server.model.observers.clear()
        gc.collect()
        gc.disable()
        try:
            before = count()
            for seed in range(8):
                server.chat([user(words(seed, 9))], max_tokens=3)
            assert count() - before <= 2
        finally:
            gc.enable()


@pytest.mark.parametrize("kind", KINDS)
def test_long_replies_are_stocks_and_are_cached_whole(kind):
    def complete(prompt, **body):
        return server.post("/v1/completions", prompt=prompt, **PLAIN, **body)

    prompts = [text(seed, 300) for seed in range(3)]
    with routes(tiny_model(kind)) as server, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda each: complete(each, max_tokens=90, logprobs=0), prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            (choice,) = reply["choices"]
            tokens = prompt + list(choice["text"].encode())
            again = complete([*tokens, 65], max_tokens=1, logprobs=0)
            assert cached(again) == len(tokens) - 1
            tokens += [65, ord(again["choices"][0]["text"])]
            with contextlib.closing(stock(kind, logits_all=True, flash_attn=True)) as oracle:
                oracle.eval(tokens)
                rows = Stock.logits_to_logprobs(oracle.scores[: len(tokens) - 1])
            expected = rows[range(len(rows)), tokens[1:]]
            told = [choice, *again["choices"]]
            found = [value for each in told for value in each["logprobs"]["token_logprobs"]]
            assert found == pytest.approx([*expected[299:389], expected[-1]], abs=2 * TOLERANCE)


@pytest.mark.heals
def test_a_request_reads_the_disk_and_survives_its_damage(tmp_path, caplog):
    body = {"prompt": text(1, 600), "max_tokens": 8, **PLAIN}
    replies = []
    for is_damaged in (False, False, True):
        for path in tmp_path.rglob("*.state") if is_damaged else ():
            path.write_bytes(path.read_bytes()[:-9])
        with routes(tiny_model(), {"directory": tmp_path}) as server:
            replies.append(server.post("/v1/completions", **body))
    assert list(map(cached, replies)) == [0, 599, 0] and "decoding it again" in caplog.text
    assert replies[0]["choices"] == replies[2]["choices"]
