"""Reuse after an edit. Where one attention layer alone counts, moved state must equal cold."""

import functools
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import llama_cpp
import numpy as np
import pytest

from llamaprefix import Llama
from llamaprefix.cache import splicer
from llamaprefix.core.splicing import REFRESHED, REPAIRED
from llamaprefix.testing import tiny_model
from tests.serve.scripted import routes
from tests.support import (
    QUIET,
    WAIT,
    Answer,
    Chat,
    Fault,
    Recorder,
    ask,
    looked_ahead,
    system,
    text,
    user,
    words,
)

# The tensor that silences the other layer. Keys and values then depend on token and position only.
ONE_LAYER = {
    "neighbours": ("llama", "blk.0.attn_output.weight"),
    "halves": ("qwen3", "blk.0.attn_output.weight"),
    "m-rope": ("qwen2vl", "blk.0.attn_output.weight"),
    "beside a window": ("gemma3", "blk.0.attn_output.weight"),
    "a window": ("gemma3", "blk.1.attn_output.weight"),
    "granitehybrid": ("granitehybrid", "blk.0.ssm_out.weight"),
    "lfm2": ("lfm2", "blk.0.shortconv.out_proj.weight"),
    "interleaved m-rope": ("qwen35", "blk.0.ssm_out.weight"),
}
OWN, ACROSS = {"shift": True}, {"shift": "across_chats"}
A, B, C, D, NEW = (text(n, length) for n, length in enumerate((80, 150, 150, 150, 30)))


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    @functools.cache
    def one_layer(name):
        kind, silenced = ONE_LAYER[name]
        path = shutil.copy(tiny_model(kind), tmp_path_factory.mktemp("model"))
        tensors = {each.name: each for each in gguf.GGUFReader(path, "r+").tensors}
        tensors[silenced].data[:] = 0
        return path

    return one_layer


@pytest.fixture
def start(one_layer):
    loaded = []

    def start(name="neighbours", cache=OWN, **settings):
        settings = {"n_ctx": 1024, **QUIET, **settings}
        loaded.append(Llama(one_layer(name), prefix_cache=cache, **settings))
        return loaded[-1]

    yield start
    for llm in loaded:
        llm.close()


def spliced(llm, prompt):
    """A request that takes moves, checked against cold and against the engine's count."""
    predicted = llm.prefix_cache.lookup(prompt)
    answer = Answer(llm, prompt)
    answer.recorder.assert_cold(llm)
    assert answer.report.approximate and answer.report.shift_tokens == predicted.shift_tokens > 0
    assert answer.decoded == answer.report.decoded_tokens
    llm.prefix_cache.check()
    return answer


def edited(rng, tokens, count):
    """With replacements, insertions and deletions. Also returns how many tokens are new."""
    tokens, new = list(tokens), 0
    for place in sorted(rng.sample(range(20, len(tokens) - 200, 110), count), reverse=True):
        removed, added = rng.choice([(5, 5), (3, 9), (0, 20), (1, 0), (55, 0), (30, 2)])
        tokens[place : place + removed] = rng.choices(range(33, 127), k=added)
        new += added
    return tokens, new


@pytest.mark.parametrize("tier", ["engine", "RAM", "disk"])
@pytest.mark.parametrize("name", ONE_LAYER)
def test_random_edits_equal_cold_from_every_tier(start, tmp_path, flash, name, tier):
    rng = random.Random(f"{name} {tier}")
    cache = OWN | ({"directory": tmp_path} if tier == "disk" else {})
    llm = start(name, cache, flash_attn=flash)
    tokens = ask(llm, text(1, 700)).tokens
    for turn in range(3):
        if tier == "RAM":
            llm(text(9 + turn, 1000), max_tokens=1)
        elif tier == "disk" and not turn:
            llm.close()
            llm = start(name, cache, flash_attn=not flash)
        count = rng.randint(1, 3)
        tokens, new = edited(rng, tokens, count)
        answer = spliced(llm, tokens + text(20 + turn, 20))
        refreshed = REFRESHED + REPAIRED if turn else 0
        before_the_edit = answer.report.matched_tokens - (
            answer.cached - answer.report.shift_tokens
        )
        assert answer.decoded <= before_the_edit + new + count * REPAIRED + refreshed + 21
        tokens = answer.tokens


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_freq_base": 500.0, "rope_freq_scale": 0.25},
        {"type_k": llama_cpp.GGML_TYPE_F32},
        {"type_v": llama_cpp.GGML_TYPE_Q8_0, "flash_attn": True},
    ],
    ids=str,
)
def test_the_turn_follows_the_settings(start, settings):
    llm = start(**settings)
    ask(llm, A + B + C)
    answer = Answer(llm, A + D[:70] + C + NEW)
    answer.recorder.assert_cold(llm, 0.06 if "type_v" in settings else None)
    assert answer.report.shift_tokens >= len(C) - REPAIRED


def test_state_that_is_moved_without_its_turn_would_be_noticed(start, monkeypatch):
    llm = start()
    ask(llm, A + B + C)
    monkeypatch.setattr("llamaprefix.engine.rotation.Turn.apply", lambda _, keys, by: keys)
    assert Answer(llm, A + D[:70] + C + NEW).recorder.error(llm) > 0.1


@pytest.mark.parametrize("kind", ["hybrid", "qwen35", "swa"])
def test_a_state_that_can_t_be_cut_goes_on_from_the_old_chat_s_checkpoint(load, kind):
    """With the recurrent layer at work, and an edit that changes nothing that it could carry."""
    llm = load(kind, OWN)
    tokens = ask(llm, A + B + C).tokens
    tokens[5] += 1
    answer = Answer(llm, tokens + NEW)
    assert answer.decoded <= 6 + REPAIRED + len(NEW) + 1
    unedited = Answer(llm, A + B + C + tokens[-4:] + NEW).recorder.rows
    unrelated = Answer(llm, A + D + B + tokens[-4:] + NEW).recorder.rows
    row = len(tokens + NEW) - 1
    error, effect = (
        np.abs(each[row] - unedited[row]).max() for each in (answer.recorder.rows, unrelated)
    )
    assert error < effect / 4


@pytest.mark.parametrize("name", ["neighbours", "interleaved m-rope", "a window"])
def test_a_clock_that_changes_on_every_turn_costs_a_few_tokens(start, name):
    chat = Chat(start(name, OWN | {"tune": True, "lookahead": False}, n_gpu_layers=0), 1, "Rules")
    for turn in range(8):
        chat.messages[0] = system(f"It is 10:{7 * turn}. {words(0, 300)}")
        answer = chat.turn(request=spliced if turn else ask)
        assert not turn or answer.decoded <= 75 + 25 + REPAIRED


@pytest.mark.parametrize("swa_full", [True, False])
def test_a_moved_window_never_serves_the_exact_prefix_before_it(load, swa_full):
    llm = load("swa", OWN, swa_full=swa_full)
    tokens = ask(llm, A + B + C[:40] + D).tokens
    assert Answer(llm, A + B + NEW + C[:40] + text(9, 5) + tokens[270:] + NEW).report.shift_tokens
    for length in (246, 230, 100):
        ask(llm, (A + B + NEW)[:length] + text(8, 5))


def test_pruning_again_and_again_leaves_only_the_latest_steps_approximate(start):
    llm, calls = start(n_ctx=2048), [text(10 + n, 50) for n in range(12)]

    def chat(steps):
        results = (text(30 + n, 100) if n >= steps - 2 else list(b"[gone]") for n in range(steps))
        return A + [t for call, result in zip(calls, results, strict=False) for t in call + result]

    ask(llm, chat(2))
    for steps in range(3, 13):
        answer = spliced(llm, chat(steps))
        assert answer.decoded <= 150 + 50 + 6 + REPAIRED
    settled = chat(12)[: -2 * 150]
    assert ask(llm, settled + NEW).decoded == len(NEW)


def test_another_chat_s_text_is_moved_only_across_chats(start):
    for cache, is_moved in ((OWN, False), (ACROSS, True)):
        llm = start(cache=cache)
        ask(llm, [system(f"In /home/ann. {words(0, 400)}"), user(words(1, 60))])
        other = [system(f"In /srv/www/shop. {words(0, 400)}"), user(words(2, 60))]
        ask(llm.with_cache(namespace="other"), other)
        answer = (spliced if is_moved else ask)(llm, other)
        assert (answer.report.shift_tokens > 380) == is_moved


def test_a_chat_is_found_among_many_that_asked_the_same(start):
    llm, question = start(), text(5, 60)
    tokens = ask(llm, A + B + question).tokens
    for seed in range(10, 30):
        llm(text(seed, 200) + question, max_tokens=1)
    assert spliced(llm, NEW + tokens + question).report.shift_tokens > len(A + B)


def test_a_new_turn_that_quotes_its_own_chat_stays_exact(start):
    llm = start()
    assert ask(llm, ask(llm, A + B + C).tokens + NEW + B).decoded == len(NEW + B) + 1


@pytest.mark.parametrize("restarts", [False, True])
def test_passages_that_were_seen_or_warmed_are_moved_in_their_order(start, tmp_path, restarts):
    cache = ACROSS | {"directory": tmp_path}
    llm = start(cache=cache)
    ask(llm, A + B + C + text(7, 150) + NEW)
    llm.prefix_cache.warm(D)
    if restarts:
        llm.close()
        llm = start(cache=cache)
    assert spliced(llm, NEW + B + text(7, 150) + text(9, 30)).decoded <= 60 + REPAIRED
    assert spliced(llm, text(8, 30) + D + text(9, 30)).decoded <= 60 + REPAIRED


@pytest.mark.parametrize("cache", [OWN, ACROSS], ids=str)
@pytest.mark.parametrize("order", ["CDB", "DBC", "DCB"])
def test_passages_in_a_new_order_are_decoded_and_what_follows_them_is_moved(start, cache, order):
    llm, history = start(cache=cache), text(7, 400)
    ask(llm, A + B + C + D + history)
    passages = [token for name in order for token in {"B": B, "C": C, "D": D}[name]]
    moved = spliced(llm, A + passages + history + NEW).report.shift_tokens
    assert moved == pytest.approx(len(history) - REPAIRED, abs=2)


def test_a_pruned_result_that_comes_again_is_no_new_order(start):
    llm = start()
    ask(llm, A + B + C + D)
    assert spliced(llm, A + NEW[:9] + C + D + NEW + B + NEW).report.shift_tokens > 280


def test_a_stored_block_is_moved_only_as_far_as_its_chat_follows_it(start, tmp_path):
    llm = start(cache=OWN | {"directory": tmp_path})
    ask(llm, A + B)
    ask(llm, A + C + D)
    llm.close()
    spliced(start(cache=OWN | {"directory": tmp_path}), A + C[:5] + NEW + C[5:] + D + NEW)


def test_a_recurrent_state_is_never_replaced_by_that_of_a_mere_passage(start):
    llm = start("interleaved m-rope", ACROSS)
    llm.prefix_cache.warm(D)
    assert ask(llm, A + B + C + D + NEW).cached == 0


def test_finding_the_runs_takes_no_longer_in_a_larger_cache(start, monkeypatch):
    llm, compared = start(cache=ACROSS), []
    for seed in range(10, 70):
        llm.prefix_cache.warm(text(seed, 100))
    monkeypatch.setattr(
        splicer, "Source", lambda *a, real=splicer.Source, **k: compared.append(a) or real(*a, **k)
    )
    assert llm.prefix_cache.lookup(NEW + text(17, 100) + NEW).shift_tokens == 100 - REPAIRED
    assert len(compared) == 1


def test_a_shared_pin_is_never_moved_into_a_namespace(start):
    llm = start(cache=ACROSS)
    with llm.prefix_cache.pin(A + B, shared=True):
        ann = llm.with_cache(namespace="ann")
        ask(ann, A + B + C)
        assert spliced(ann, NEW + A + B + C + NEW).report.shift_tokens < len(C)


def test_a_move_that_costs_more_than_decoding_is_not_taken(start):
    llm = start()
    ask(llm, A + B + C)
    llm._prefix_loaded.backend.manager.splicer.rotation.token_seconds = 1.0
    assert ask(llm, A + C + NEW).cached == len(A)


def test_a_deletion_stops_the_moves_of_a_request_that_has_begun(load):
    llm, recorder = load(cache=OWN, n_batch=32), Recorder()
    ask(llm, A + B + C + D)
    forgotten = []

    def forget_once(done, total):
        forgotten[:] = forgotten or [llm.prefix_cache.forget(A + B)]

    prompt = A + text(9, 100) + C + D + NEW
    assert llm.prefix_cache.lookup(prompt).shift_tokens
    llm.with_cache(on_progress=forget_once)(prompt, max_tokens=2, **recorder.arguments)
    recorder.assert_cold(llm)


@pytest.mark.heals
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["neighbours", "lfm2", "a window"])
def test_a_fault_at_any_call_of_a_splice_leaves_no_wrong_state(start, name):
    llm = start(name)
    for nth in range(0, 200, 3):
        llm.prefix_cache.clear()
        tokens = ask(llm, A + B + C + D).tokens
        prompt = A + NEW + B + text(9, 7) + tokens[230:] + NEW
        with pytest.raises(KeyboardInterrupt), Fault(nth, after=nth % 2, may_miss=True) as fault:
            Answer(llm, prompt)
            raise KeyboardInterrupt
        Answer(llm, prompt).recorder.assert_cold(llm)
        llm.prefix_cache.check()
        if not fault.fired_on:
            break
    assert nth > 20


def test_edited_chats_at_once_each_equal_cold(start):
    llm, ready = start(cache=OWN | {"tune": True}, n_gpu_layers=0), threading.Barrier(4)
    recorders, reports = [Recorder() for _ in range(4)], []
    for n in range(4):
        ask(llm, A + text(10 + n, 400))

    def send(n):
        ready.wait(WAIT)
        prompt = A[:40] + text(20 + n, 5 + n) + A[40:] + text(10 + n, 400) + NEW
        llm.with_cache(on_report=reports.append)(prompt, max_tokens=8, **recorders[n].arguments)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(4)))
    assert all(report.shift_tokens > 400 for report in reports)
    for recorder in recorders:
        recorder.assert_cold(llm)


@pytest.mark.parametrize("kind", ["dense", "swa", "qwen35"])
@pytest.mark.parametrize("is_chat", [True, False])
def test_lookahead_makes_moved_state_exact(load, kind, is_chat):
    llm = load(kind, OWN | {"lookahead": True})
    if is_chat:
        chat = Chat(llm, 1, f"At 9. {words(0, 300)}")
        chat.turn()
        chat.messages[0] = system(f"At 10. {words(0, 300)}")
        assert chat.turn(request=Answer).report.shift_tokens
        prompt = [*chat.messages, user("So?")]
    else:
        tokens = ask(llm, A + B + C).tokens
        answer = Answer(llm, NEW + tokens + NEW)
        assert answer.report.shift_tokens
        prompt = answer.tokens + NEW
    looked_ahead(llm)
    report = llm.prefix_cache.lookup(prompt)
    assert not report.approximate and report.decoded_tokens <= 31
    Answer(llm, prompt).recorder.assert_cold(llm)


def test_a_diagnosis_says_what_each_level_would_save(load):
    def chats(llm, question):
        reply = {"role": "assistant", "content": "Yes"}
        ask(llm, [system(f"At 9. {words(0, 300)}"), user(words(1, 60))])
        return llm.prefix_cache.lookup(
            [system(f"At 10. {words(0, 300)}"), user(question), reply, user("So?")]
        )

    for question in (words(1, 60), words(2, 60)):
        found = chats(load(), question).diagnose()
        real = [chats(load(cache=cache), question).shift_tokens for cache in (OWN, ACROSS)]
        assert [found.shift_saves, found.across_chats_saves] == real
        assert f"--shift-across-chats) would save {real[1]}" in str(found)
    assert real[0] == 0 < real[1]


def test_the_server_counts_moved_tokens():
    with routes(tiny_model(), ACROSS | {"lookahead": False}) as server:
        counts = []
        for n, route in enumerate(["/v1/chat/completions"] * 2 + ["/v1/messages", "/v1/responses"]):
            field = "input" if "responses" in route else "messages"
            usage = server.post(route, **{field: [user(f"{n}: {words(0, 300)}")]}, max_tokens=1)[
                "usage"
            ]
            details = (
                usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
            )
            counts.append(details["shift_tokens"])
        assert counts[0] == 0 and min(counts[1:]) > 250
        metrics = server.http.get("/metrics").text
        for name in (
            'llamaprefix_tokens_total{key="",kind="shift"}',
            "llamaprefix_cache_shift_tokens_total",
        ):
            (line,) = (each for each in metrics.splitlines() if each.startswith(name))
            assert float(line.split()[-1]) == sum(counts)
