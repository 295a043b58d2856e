"""What the cache may cost. Work is counted here; time is the benchmark's business."""

import gc
import tracemalloc

import pytest

from tests.support import MODELS, Chat, Meter, Recorder, ask, stock, text, words, wrapped


def test_a_chat_that_only_grows_copies_no_state(load, flash):
    chat = Chat(load(flash_attn=flash), 1, words(0, 300))
    for _ in range(6):
        answer = chat.turn()
        assert (answer.copies, answer.decoded) == (0, answer.new)


def test_unrelated_prompts_are_decoded_once_and_saved_once(load):
    llm = load()
    ask(llm, text(0, 200))
    for seed in range(1, 6):
        answer = ask(llm, text(seed, 200))
        assert (answer.decoded, answer.copies) == (200, 1)


def test_idle_chats_leave_the_pool_where_attention_would_span_them(load):
    llm = load(cache={"pool_tokens": 8192})
    for seed in range(8):
        ask(llm, text(seed, 900))
    ask(llm, text(9, 30), max_tokens=1)
    assert [cell.token for cell in llm.prefix_cache.cells()] == text(9, 30)


def test_a_chat_that_started_behind_another_is_packed_once_it_is_alone(load):
    llm = load(n_ctx=2048)
    stream = llm(text(1, 1000), stream=True, **Recorder().arguments)
    next(stream)
    short = ask(llm, text(2, 30))
    table = llm._prefix_loaded.backend.manager.state.table
    assert table.extent(1, 30) > 1000
    stream.close()
    assert ask(llm, [*short.tokens, 65]).decoded == 2
    assert table.extent(1, 30) == 30


def test_interleaved_streams_that_fit_do_not_thrash(load):
    llm = load()
    streams = [llm.generate(text(seed, 200), temp=0) for seed in range(3)]
    with Meter() as meter:
        for stream in streams * 20:
            next(stream)
    assert (meter.decoded, meter.copies) == (3 * (200 + 19), 0)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_streams_that_must_swap_at_every_token_decode_nothing_twice(load, kind):
    llm = load(kind, n_ctx=512)
    streams = [llm.generate(text(seed, 300), temp=0) for seed in range(2)]
    with Meter() as meter:
        for stream in streams * 150:
            next(stream)
    assert meter.decoded == 2 * (300 + 149)
    assert llm._prefix_loaded.backend.manager.executor.tree.span_count < 2 * 450 / 32
    assert llm.prefix_cache.stats().memory_bytes < 2 * 450 * 1200


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
@pytest.mark.sweep
def test_the_budget_holds_counting_everything(load, kind):
    budget = 1_500_000
    fixed, passing = 300_000, 500_000  # the table and the policy's sums; a request's own lists
    llm = load(kind, {"ram": budget}, n_ctx=2048)
    llm(text(0, 2000), max_tokens=2)  # grows what is allocated once
    llm.prefix_cache.clear()
    tree = llm._prefix_loaded.backend.manager.executor.tree

    def save(real, ctx, data, size, *rest):
        assert tree.saved_bytes + size <= budget, "room is made before allocating"
        return real(ctx, data, size, *rest)

    with wrapped("llama_state_seq_get_data", save), wrapped("llama_state_seq_get_data_ext", save):
        tracemalloc.start()
        try:
            for seed in range(500):
                llm(text(seed, 2000 if seed == 250 else 1 + seed % 20), max_tokens=2)
                assert llm.prefix_cache.stats().memory_bytes <= budget
            gc.collect()  # empties Python's free lists, whose size depends on earlier tests
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert budget / 2 < held < budget + fixed
    assert peak < budget + fixed + passing
    llm.prefix_cache.check()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("ram", [0, "1GiB"])
def test_whatever_fits_stock_fits(load, kind, ram, flash):
    llm = load(kind, {"ram": ram}, n_ctx=512, flash_attn=flash)
    for seed in range(3):
        ask(llm, text(seed, 150))
    assert (
        ask(llm, text(0, 100) + text(4, 380), max_tokens=None).reply["usage"]["total_tokens"] == 512
    )


@pytest.mark.parametrize("n_ctx", [0, 300, 512])
@pytest.mark.parametrize("pool", [None, 16384])
def test_the_context_size_is_reported_as_stock_reports_it(load, n_ctx, pool):
    ours, theirs = load(cache={"pool_tokens": pool}, n_ctx=n_ctx), stock(n_ctx=n_ctx)
    assert ours.n_ctx() == theirs.n_ctx()
    assert ours.context_params.n_ctx == theirs.context_params.n_ctx
    assert ours.prefix_cache.stats().engine_capacity == (pool or theirs.n_ctx())
    with pytest.raises(ValueError, match=f"context window of {theirs.n_ctx()}"):
        ours(text(0, theirs.n_ctx()))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("n_batch", [1, 8])
def test_langchains_defaults_work(load, kind, n_batch):
    chat = Chat(load(kind, n_batch=n_batch, seed=-1, n_parts=-1, f16_kv=True), 1)
    chat.turn(temperature=0.8)
    answer = chat.turn(temperature=0.8)
    assert answer.decoded == answer.new
