"""What `tune=True` and a server choose, and the mirror that they give a pool on CPU."""

import contextlib
import itertools
import pickle
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import numpy as np
import pytest

from llamaprefix import CacheConfig, ConsistencyError, StateError
from llamaprefix.dropin.attributes import raw_context
from llamaprefix.dropin.llama import model_of
from llamaprefix.engine import devices
from llamaprefix.engine.batch import Run
from llamaprefix.engine.mirror import MirroredEngine
from llamaprefix.engine.saved import SavedState
from llamaprefix.serve.settings import Settings
from llamaprefix.testing import scripted_model, tiny_lora, tiny_model
from tests.serve.process import serving
from tests.serve.scripted import routes
from tests.support import (
    QUIET,
    TOLERANCE,
    WAIT,
    Answer,
    Fault,
    Meter,
    Recorder,
    ask,
    batches,
    cold,
    costing,
    needs_free_idle_cells,
    text,
    user,
    words,
    wrapped,
)

N_CTX = 1024
DENSE = ["dense", "qwen2vl"]
WITH_ATTENTION = [*DENSE, "swa", "hybrid", "lfm2", "qwen35"]
pytestmark = [needs_free_idle_cells, pytest.mark.host_only]


@pytest.fixture
def served(load):
    def served(kind="dense", cache=None, **arguments):
        usual = {"tune": True, "draft": False, "lookahead": False, "ram": "16MiB"}
        return load(kind, usual | (cache or {}), n_gpu_layers=0, **arguments)

    return served


def engine_of(llm):
    return llm._prefix_loaded.backend.manager.engine


@contextlib.contextmanager
def kernels(llm):
    """Yields each decode's size, and whether it was in the pool, which has flash attention."""
    seen = []

    def note(real, ctx, batch):
        seen.append((batch.n_tokens, ctx == raw_context(llm)))
        return real(ctx, batch)

    with wrapped("llama_decode", note):
        yield seen


@pytest.mark.parametrize("kind", WITH_ATTENTION)
def test_a_long_prompt_takes_flash_attention_and_its_reply_and_next_turn_the_mirror(served, kind):
    llm = served(kind)
    with kernels(llm) as seen:
        first = ask(llm, text(1, 300), 3)
        second = ask(llm, first.tokens + text(2, 29), 2)
    assert seen[0][1] and sum(size for size, _ in itertools.takewhile(in_mirror, seen[::-1])) >= 33
    assert second.decoded == 30


def in_mirror(decode):
    return not decode[1]


@pytest.mark.parametrize("loss", ["its end", "its middle"])
def test_check_sees_what_the_mirror_has_lost_and_writes_nothing_back(served, loss):
    llm = served()
    ask(llm, text(1, 300), 20)
    engine = engine_of(llm)
    assert engine._pool.end(0) == 300 < engine.end(0)
    memory = engine.mirror._memory
    llama_cpp.llama_memory_seq_rm(memory, 0, *((310, -1) if loss == "its end" else (100, 101)))
    with pytest.raises(ConsistencyError):
        llm.prefix_cache.check()


def test_check_sees_what_the_pool_has_lost_behind_a_copy_in_the_mirror(served):
    llm = served()
    ask(llm, text(1, 300), 20)
    engine_of(llm)._pool.remove(0)
    with pytest.raises(ConsistencyError):
        llm.prefix_cache.check()


def test_a_short_chat_stays_in_the_pool(served):
    llm = served()
    with kernels(llm) as seen:
        ask(llm, text(1, 30), 3)
    assert seen == [(30, True), (1, True), (1, True)]


@pytest.mark.parametrize("kind", WITH_ATTENTION)
def test_chats_in_turn_and_their_edits_lose_nothing_to_the_mirror(served, kind):
    llm = served(kind)
    chats = [ask(llm, text(n, 600), 5).tokens for n in range(6)]
    for chat in chats:
        assert ask(llm, chat + text(9, 19)).decoded == 20
        assert ask(llm, chat[:400] + text(8, 20)).decoded <= (20 if kind in DENSE else 164)


def test_a_batch_of_short_prefills_is_split_and_equals_cold(served):
    llm, prompts = served(), [text(n, 330) for n in range(3)]
    engine = engine_of(llm)
    for seq, prompt in enumerate(prompts):
        engine.decode([Run(seq, 0, np.array(prompt[:300], np.int32), 0)])
    with kernels(llm) as seen:
        rows = engine.decode(
            [Run(seq, 300, np.array(p[300:], np.int32), 1) for seq, p in enumerate(prompts)]
        )
    assert seen == [(30, False)] * 3
    for prompt, row in zip(prompts, rows, strict=True):
        assert np.abs(row[0] - cold(llm, prompt)[-1]).max() <= TOLERANCE


def test_four_long_chats_share_batches_with_no_option(served):
    llm, recorders = served(), [Recorder() for _ in range(4)]
    for n in range(4):
        llm.prefix_cache.warm(text(n, 800))

    def send(n):
        llm(text(n, 801), max_tokens=200, temperature=0, **recorders[n].arguments)

    with batches() as seen, ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(4)))
    assert max(map(len, seen)) == 4
    for recorder in recorders:
        recorder.assert_cold(llm)


@pytest.mark.parametrize("kind", WITH_ATTENTION)
def test_long_chats_at_once_share_batches_in_the_mirror(served, kind):
    llm, texts = served(kind), [text(n, 330) for n in range(3)]
    engine = engine_of(llm)
    for seq, tokens in enumerate(texts):
        engine.decode([Run(seq, 0, np.array(tokens[: 300 + seq], np.int32), 0)])

    def step(at):
        runs = [Run(s, at + s, np.array([t[at + s]], np.int32), 1) for s, t in enumerate(texts)]
        return engine.decode(runs)

    with kernels(llm) as seen:
        for at in range(300, 320):
            step(at)
        engine.hand_over()
        engine.watch()
        rows = step(320)
    assert seen == [(3, False)] * 20 + [(3, True)]
    for seq, row in enumerate(rows):
        assert np.abs(row[0] - cold(llm, texts[seq])[320 + seq]).max() <= TOLERANCE


def test_more_chats_at_once_than_the_mirror_holds_stay_in_the_pool(served):
    llm, texts = served(), [text(n, 330) for n in range(5)]
    for seq, tokens in enumerate(texts):
        engine_of(llm).decode([Run(seq, 0, np.array(tokens[:300], np.int32), 0)])
    with kernels(llm) as seen:
        step_together(engine_of(llm), texts, range(300, 320))
    assert seen == [(5, True)] * 20


@pytest.mark.parametrize("n_chats", [3, 5], ids=["they fit the mirror", "more"])
def test_long_drafts_that_are_rejected_leave_every_window_whole(served, n_chats):
    llm, texts = served("swa", {"parallel": 8}), [text(n, 340) for n in range(7)]
    engine = engine_of(llm)

    def run(seq, start, stop, rows=1):
        return Run(seq, start, np.array(texts[seq][start:stop], np.int32), rows)

    for seq in range(7):
        engine.decode([run(seq, 0, 270)])
        engine.decode([run(seq, 270, 300)])  # so the mirror is full of the last four
    engine.decode([run(seq, 300, 324, rows=24) for seq in range(n_chats)])
    assert all(engine.seq_rm(seq, 301) for seq in range(n_chats))
    for seq in range(n_chats):
        (row,) = engine.decode([run(seq, 301, 302)])
        assert np.abs(row[0] - cold(llm, texts[seq])[301]).max() <= TOLERANCE


def test_writing_a_copy_back_takes_no_window_cell_that_a_plan_may_count_on(served):
    engine, tokens = engine_of(served("swa")), np.array(text(1, 60), np.int32)
    engine.decode([Run(1, 0, tokens[:10], 0, stays_in_pool=True)])
    engine.decode([Run(0, 0, tokens, 0, stays_in_pool=True)])
    engine.decode_in_mirror([Run(1, 10, tokens[10:], 0)])
    promised = engine.lowest(0)
    engine.hand_over()
    assert 0 < engine._pool.lowest(0) <= promised


@pytest.mark.parametrize("length", range(200, 232, 4))
def test_a_drafted_reply_may_fill_the_context(served, monkeypatch, length):
    costing(monkeypatch, further_token=0.001)
    llm = served(cache={"draft": True}, n_ctx=512)
    reply = llm(text(1, length), max_tokens=None, temperature=0, logit_bias={65: 100})
    assert reply["usage"]["total_tokens"] == 512
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 200


def test_code_on_the_context_finds_its_logits_and_its_adapter_is_never_left_out(served):
    llm = served()
    ask(llm, text(1, 300), 20)
    with kernels(llm) as seen:
        llm.eval(text(1, 300) + text(2, 10))
        row = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),))
        assert np.abs(row - cold(llm, text(1, 300) + text(2, 10))[-1]).max() <= TOLERANCE
        ask(llm, text(3, 300), 20)
    assert not any(map(in_mirror, seen))


@pytest.mark.parametrize("new", [20, 100])
def test_a_shift_of_a_mirrored_chat_equals_one_in_the_pool(served, load, new):
    head, cut, rest = text(0, 60), text(1, 80), text(2, 300)
    rows = []
    for llm in (served(cache={"shift": True}), load(cache={"shift": True}, flash_attn=True)):
        ask(llm, head + cut + rest[:-20], max_tokens=1)
        ask(llm, head + cut + rest, max_tokens=1)
        answer = Answer(llm, head + rest + text(3, new))
        assert answer.report.shift_tokens == len(rest)
        rows.append(answer.recorder.rows[359 + new])
        ask(llm, head + cut + rest)
    assert np.abs(rows[0] - rows[1]).max() <= TOLERANCE


def step_together(engine, texts, positions):
    for at in positions:
        runs = [Run(seq, at, np.array(t[at : at + 1], np.int32), 1) for seq, t in enumerate(texts)]
        rows = engine.decode(runs)
    return rows


@pytest.mark.heals
@pytest.mark.parametrize("error", [MemoryError, StateError])
@pytest.mark.parametrize("nth", [0, 1])
def test_a_failure_while_cells_are_moved_leaves_no_wrong_state(served, nth, error):
    llm = served()
    recorders, both_run = [Recorder() for _ in range(2)], threading.Barrier(2)

    def send(n):
        stream = llm(text(n, 30), max_tokens=200, stream=True, **recorders[n].arguments)
        next(stream)
        both_run.wait(WAIT)
        with contextlib.suppress(MemoryError):
            list(stream)

    fault = Fault(nth, error=error("refused"), calls=["llama_state_seq_set_data"])
    with fault, ThreadPoolExecutor(2) as pool:
        list(pool.map(send, range(2)))
    llm.prefix_cache.check()
    for recorder in recorders:
        recorder.assert_cold(llm)
        ask(llm, recorder.tokens)


def test_what_the_mirror_decoded_is_stored_as_flash_attention_reads_it(served, load, tmp_path):
    llm = served(cache={"directory": tmp_path})
    tokens = ask(llm, text(1, 300), 40).tokens
    llm.close()
    assert ask(load(cache={"directory": tmp_path}, flash_attn=True), tokens).decoded == 1


def test_a_server_finds_what_was_stored_with_flash_attention_and_one_context(
    served, load, tmp_path
):
    earlier = load(cache={"directory": tmp_path}, flash_attn=True)
    tokens = ask(earlier, text(1, 300)).tokens
    earlier.close()
    assert ask(served(cache={"directory": tmp_path}), tokens).decoded == 1


def test_the_pool_follows_free_memory(served, monkeypatch):
    sizes = []
    for megabytes in (0, 30, 40, 500):
        monkeypatch.setattr(devices, "free_host_bytes", lambda free=megabytes * 2**20: free)
        chosen = model_of(served()).settings
        sizes.append((chosen.pool_tokens, chosen.mirrored))
    assert sizes == sorted(set(sizes)) and (sizes[0], sizes[-1]) == ((N_CTX, 0), (32 * N_CTX, 4))


def test_a_containers_limit_bounds_free_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert devices.free_host_bytes() > 2**20
    limit.write_text(f"{2**20}\n")
    assert devices.free_host_bytes() < 2**20


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "swa", "swa_full": True},
        {"kind": "recurrent"},
        {"flash_attn": False},
        {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0},
        {"cache": {"deterministic": True}},
    ],
    ids=str,
)
def test_what_the_mirror_cannot_serve_has_none(served, options):
    llm = served(**options)
    assert type(engine_of(llm)) is not MirroredEngine
    assert llm.prefix_cache is not None


def test_an_adapter_is_never_left_out(served):
    ask(served(lora_path=str(tiny_lora())), text(1, 300))


def test_a_mirror_that_fails_its_proof_is_not_used(served, monkeypatch):
    convert = SavedState.to_blob

    def spoil(state, **form):
        blob = convert(state, **form)
        blob[-600:] = 64
        return blob

    monkeypatch.setattr(SavedState, "to_blob", spoil)
    llm = served()
    assert not isinstance(engine_of(llm), MirroredEngine)
    ask(llm, text(1, 300))


def test_tune_turns_on_what_the_server_does_and_survives_a_pickle(load):
    llm = pickle.loads(pickle.dumps(load(cache={"tune": True, "draft": False}, n_gpu_layers=0)))
    with contextlib.closing(llm):
        config, settings = llm.prefix_cache.config, model_of(llm).settings
    assert (config.draft, config.lookahead, CacheConfig(tune=True).draft) == (False, True, True)
    arguments = {"n_ctx": N_CTX, "n_gpu_layers": 0, **QUIET}
    with contextlib.closing(Settings(str(tiny_model()), arguments).load()) as server:
        assert settings == server.settings and settings.flash_attn and settings.mirrored == 4


def test_a_containers_quota_bounds_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_CONTAINER_QUOTA", quota := tmp_path / "cpu.max")
    quota.write_text("50000 100000\n")
    assert devices.usable_cores() == 1


def test_given_settings_stand(served):
    llm = served(cache={"pool_tokens": 1280, "parallel": 2}, n_batch=128)
    assert llm.prefix_cache.stats().engine_capacity == 1280
    assert (llm._prefix_loaded.backend.loop.scheduler.parallel, llm.n_batch) == (2, 128)


def test_the_server_prints_what_it_chose_and_nothing_alarming():
    with serving("--n-gpu-layers", "0", model=scripted_model("Hi")) as server:
        n_ctx = server.send("/v1/models")[1]["data"][0]["context_length"]
        assert n_ctx >= 16_384 and f"On the CPU with --n-ctx {n_ctx}, --flash-attn" in server.log
        assert f"may have {n_ctx:,} tokens" in server.log
        assert f"ANTHROPIC_BASE_URL={server.url} " in server.log
    with serving() as server:
        assert "overflow" not in server.log


def test_what_a_server_stored_with_a_small_context_is_found_with_the_default(tmp_path):
    decoded = []
    for n_ctx in (8192, None):
        with routes(scripted_model("Hi"), {"directory": tmp_path}, n_ctx=n_ctx) as server:
            with Meter() as meter:
                server.chat([user(words(1, 600))], max_tokens=1)
            decoded.append(meter.decoded - meter.ahead)
    assert decoded[0] > 600 and decoded[1] == 1


THREADS_IN_TURN = """
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from llamaprefix.serve.settings import Settings

llm = Settings(sys.argv[1], {"n_ctx": 512}).load()
threads = [ThreadPoolExecutor(1) for _ in range(12)]
before = psutil.Process().memory_info().rss
for thread in threads:
    thread.submit(lambda: len(b"x" * 10**7)).result()
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_thread_reuses_the_memory_that_another_has_freed():
    grown = subprocess.check_output([sys.executable, "-c", THREADS_IN_TURN, tiny_model()])
    assert int(grown) < 4 * 10**7
