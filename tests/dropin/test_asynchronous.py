import asyncio
import threading

import pytest

from llamaprefix import AsyncLlama, ConfigError, PromptError
from tests.support import EOS, WAIT, Meter, Recorder, ask, stock, text, until, user, words, wrapped

NO_END = {"logit_bias": {EOS: -99}}


def settle(llm):
    until(lambda: not llm._prefix_loaded.lifetime.users)


@pytest.mark.parametrize("cache", [{"parallel": 1}, False])
def test_replies_and_streams_are_stock_s(load, cache):
    arguments = {"max_tokens": 9, "seed": 3, "temperature": 1}
    chats = [[user(words(seed, 30))] for seed in range(6)]
    expected = [stock().create_chat_completion(chat, **arguments)["choices"][0] for chat in chats]

    async def streamed(llm, chat):
        stream = await llm.create_chat_completion(chat, stream=True, **arguments)
        return "".join([chunk["choices"][0]["delta"].get("content", "") async for chunk in stream])

    async def main(llm):
        replies = await asyncio.gather(*(llm.create_chat_completion(c, **arguments) for c in chats))
        assert [reply["choices"][0] for reply in replies] == expected
        texts = await asyncio.gather(*(streamed(llm, chat) for chat in chats))
        assert texts == [choice["message"]["content"] for choice in expected]
        plain = stock()("Hello", **arguments)["choices"]
        assert (await llm("Hello", **arguments))["choices"] == plain
        assert (await llm.create_completion("Hello", None, **arguments))["choices"] == plain

    asyncio.run(main(AsyncLlama(load(cache=cache))))


def test_an_async_callback_is_refused(load):
    with pytest.raises(ConfigError, match=r"on_report .* can't be async"):
        AsyncLlama(load()).with_cache(on_report=asyncio.sleep)


def test_tasks_share_decodes(load):
    llm, widths = load(), []

    def note(real, ctx, batch):
        widths.append(len({batch.seq_id[index][0] for index in range(batch.n_tokens)}))
        return real(ctx, batch)

    async def main(llm):
        loop = llm.llm._prefix_loaded.backend.loop
        with loop.manager.lock.mutex:
            tasks = asyncio.gather(*(llm(text(seed, 5), **NO_END) for seed in range(8)))
            await asyncio.to_thread(until, lambda: len(loop.inbox) == 8)
        await tasks

    with wrapped("llama_decode", note):
        asyncio.run(main(AsyncLlama(llm)))
    assert widths.count(8) >= 14


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_stops_within_a_chunk_and_keeps_what_was_decoded(load, stream):
    llm, reading, cancelled = load(n_batch=64), threading.Event(), threading.Event()

    def progress(done, total):
        if done == 128:
            reading.set()
            cancelled.wait(WAIT)

    async def main(llm):
        task = asyncio.create_task(llm(text(1, 900), stream=stream))
        await asyncio.to_thread(reading.wait, WAIT)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    with Meter() as meter:
        asyncio.run(main(AsyncLlama(llm).with_cache(on_progress=progress)))
        settle(llm)
    assert meter.decoded == 128
    assert ask(llm, text(1, 900)).cached == 128


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_stream_that_is_left_stops(load, how):
    llm, recorder, left = load(), Recorder(), threading.Event()

    def hold(tokens, logits):
        if len(tokens) == 15:
            left.wait(WAIT)
        return recorder(tokens, logits)

    async def main(llm):
        stream = await llm(text(1, 10), max_tokens=900, stream=True, logits_processor=[hold])
        if how == "close":
            await stream.aclose()
        del stream
        await asyncio.sleep(0.05)
        left.set()

    asyncio.run(main(AsyncLlama(llm)))
    settle(llm)
    assert len(recorder.rows) <= 6


def test_errors_namespaces_and_run(load):
    async def main(llm):
        for stream in (False, True):
            with pytest.raises(PromptError, match="exceed"):
                await llm(text(1, 2000), stream=stream)
        assert (await llm.run(lambda llm: llm.with_cache(namespace="b")))("Hi")["choices"]
        tenant = llm.with_cache(namespace="a")
        await tenant.run(lambda llm: llm.prefix_cache.warm(text(1, 50)))
        for each, cached in ((tenant, 50), (llm, 0)):
            usage = (await each(text(1, 60), max_tokens=1))["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached

    asyncio.run(main(AsyncLlama(load())))
    with pytest.raises(ConfigError, match=r"llamaprefix\.Llama"):
        AsyncLlama(stock())
