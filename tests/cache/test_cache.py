"""`llm.prefix_cache` and `with_cache`."""

import functools
import pickle

import pytest
from llama_cpp import llama_cpp as api

from llamaprefix import Cell, ConsistencyError, Reason
from llamaprefix.dropin.attributes import raw_context
from llamaprefix.testing import KINDS
from tests.support import (
    Chat,
    Meter,
    Recorder,
    ask,
    needs_free_idle_cells,
    system,
    text,
    user,
    words,
)

STRICT = (
    "{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 1) %}{{ raise_exception('alternate') }}"
    "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ tools | tojson if loop.first }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
TOOLS = [{"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("kind", KINDS)
def test_lookup_predicts_a_request_and_changes_nothing(load, kind):
    llm = load(kind)
    chat = Chat(llm, 1, words(0, 200))
    chat.turn()
    ask(llm, text(2, 50))
    prompt = [*chat.messages, user("And then?")]
    before = llm.prefix_cache.stats(), llm.prefix_cache.cells(), llm.n_tokens, llm._seed
    with Meter() as meter:
        predicted = llm.prefix_cache.lookup(prompt)
    assert (meter.decoded, meter.copies) == (0, 0)
    assert before == (llm.prefix_cache.stats(), llm.prefix_cache.cells(), llm.n_tokens, llm._seed)
    assert str(predicted) == str(ask(llm, prompt).report)
    assert predicted.reason is Reason.EXTENDED


def test_a_report_says_which_tier_served_how_much(load):
    llm = load()
    assert ask(llm, text(0, 100) + text(1, 50)).report.reason is Reason.NEW
    ask(llm, text(0, 100) + text(2, 50))
    report = ask(llm, text(0, 100) + text(1, 50) + [10]).report
    assert (report.engine_tokens, report.ram_tokens, report.decoded_tokens) == (100, 50, 1)
    assert min(report.plan_seconds, report.restore_seconds, report.decode_seconds) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_warming_messages_covers_what_every_continuation_shares(load, kind):
    llm, rules = load(kind, template=STRICT), system(words(0, 200))
    warmed = llm.prefix_cache.warm([rules], tools=TOOLS)
    assert warmed.decoded_tokens == warmed.prompt_tokens > 250
    for question in ("Why?", "How?"):
        assert ask(llm, [rules, user(question)], tools=TOOLS).cached == warmed.prompt_tokens
    with Meter() as meter:
        assert llm.prefix_cache.warm([rules], tools=TOOLS).reason is Reason.HIT
    assert meter.decoded == 0


def test_text_is_warmed_as_a_completion_would_tokenize_it(load):
    llm = load(kv_overrides={"tokenizer.ggml.add_bos_token": True})
    assert llm.prefix_cache.warm("Once upon").prompt_tokens == 10
    assert llm("Once upon a time")["usage"]["prompt_tokens_details"]["cached_tokens"] == 10


@pytest.mark.parametrize("kind", KINDS)
def test_forget_removes_one_chat_from_every_tier_and_spares_the_rest(load, kind, flash):
    llm, shared = load(kind, flash_attn=flash), text(0, 100)
    llm.prefix_cache.warm(shared)
    a, b = shared + text(1, 100), shared + text(2, 100)
    for prompt in (a, b, a):
        ask(llm, prompt, max_tokens=1)
    assert llm.prefix_cache.forget(a[:150]) == 100
    assert llm.prefix_cache.forget(text(3, 10)) == 0
    assert not [c for c in llm.prefix_cache.cells() if (c.position, c.token) == (100, a[100])]
    assert ask(llm, a).decoded == 100
    assert ask(llm, b).decoded == 1


def test_forget_releases_the_pins_that_it_covers_and_no_others(load):
    llm = load()
    llm.prefix_cache.pin(text(0, 50))
    inner = llm.prefix_cache.pin(text(0, 100))
    assert llm.prefix_cache.forget(text(0, 80)) == 50
    inner.release()
    assert ask(llm, text(0, 100)).cached == 50


@pytest.mark.parametrize("kind", KINDS)
def test_namespaces_share_nothing_in_any_tier(load, kind, flash):
    llm, secret = load(kind, flash_attn=flash), "The code is 4711. " + words(0, 100)
    a, b = llm.with_cache(namespace="a"), llm.with_cache(namespace="b")
    a(secret)
    for _ in ("in the engine", "in RAM"):
        report = ask(b, "The code is unknown").report
        assert (report.matched_tokens, report.cached_text) == (0, "")
        assert llm.prefix_cache.lookup(secret).matched_tokens == 0
        assert b.n_tokens == 0 and b.prefix_cache.forget(secret) == 0
        assert ord("4") not in [
            cell.token for cell in b.prefix_cache.cells() if cell.position == 12
        ]
        b.prefix_cache.clear()
        ask(b, text(1, 1000))
    assert ask(a, secret).decoded == 1


def test_clear_empties_one_namespace_or_on_the_instance_all(load):
    llm = load()
    a, b = llm.with_cache(namespace="a"), llm.with_cache(namespace="b")
    for tenant in (a, b):
        tenant.prefix_cache.pin(text(0, 100))
    a.prefix_cache.clear()
    assert [ask(tenant, text(0, 100)).decoded for tenant in (a, b)] == [100, 1]
    llm.prefix_cache.clear()
    stats = llm.prefix_cache.stats()
    assert (stats.entries, stats.memory_bytes, llm.prefix_cache.cells()) == (0, 0, ())
    assert ask(b, text(0, 100)).decoded == 100


def test_with_cache_inherits_what_is_left_out_and_keeps_it_through_pickling(load):
    reports = []
    tenant = load().with_cache(namespace="a", on_report=reports.append)
    tenant("hello there")
    tenant.with_cache(reuse=False)("hello there")
    tenant.with_cache(on_report=None)("hello there")
    assert [report.reason for report in reports] == [Reason.NEW, Reason.REUSE_OFF]

    copy = pickle.loads(pickle.dumps(tenant))
    copy("hello there")
    assert ask(copy.with_cache(namespace="a"), "hello there").decoded == 1
    assert ask(copy.with_cache(namespace=""), "hello there").decoded == 11


def test_a_with_cache_keeps_the_model_alive_and_never_closes_it(load):
    llm = load()
    llm.with_cache(namespace="a").close()
    tenant = pickle.loads(pickle.dumps(llm)).with_cache()
    assert ask(tenant, "hello").text == ask(llm, "hello").text


@pytest.mark.parametrize("kind", KINDS)
def test_store_false_reuses_but_leaves_nothing(load, kind, flash):
    llm = load(kind, flash_attn=flash)
    llm.prefix_cache.warm(text(0, 100))
    prompt, recorder = text(0, 100) + text(1, 100), Recorder()
    with Meter() as meter:
        stream = llm.with_cache(store=False).generate(prompt, **recorder.arguments)
        next(stream)
        assert llm.prefix_cache.lookup(prompt).matched_tokens == 100
        llm(text(2, 1000), max_tokens=1)  # pushes the stream out
        next(stream)
    assert meter.decoded == 100 + 1000 + 1
    recorder.assert_cold(llm)
    stream.close()
    assert llm.prefix_cache.stats().entries == 2
    assert ask(llm, prompt).decoded == 100


def test_reuse_false_decodes_all_but_stores(load):
    llm = load()
    fresh = llm.with_cache(reuse=False)
    assert [ask(each, text(0, 100)).decoded for each in (fresh, fresh, llm)] == [100, 100, 1]


def test_a_long_prefill_reports_its_progress(load):
    steps = []
    llm = load(n_batch=100).with_cache(on_progress=lambda *step: steps.append(step))
    llm.prefix_cache.warm(text(0, 150))
    llm(text(0, 420), max_tokens=5)
    assert steps == [(100, 150), (150, 150), (250, 420), (350, 420), (420, 420)]


def test_a_callback_may_use_the_model(load):
    llm, titles = load(n_batch=32), []
    recorder = Recorder()
    nosy = llm.with_cache(on_progress=lambda *_: titles.append(ask(llm, text(len(titles), 20))))
    nosy(text(50, 100), max_tokens=3, **recorder.arguments)
    recorder.assert_cold(llm)
    assert len(titles) == 4


def test_stats_agree_with_the_engine(load):
    llm = load()
    answers = [ask(llm, prompt) for prompt in (text(0, 100), text(1, 50), text(0, 150))]
    stats = llm.prefix_cache.stats()
    assert (stats.hits, stats.misses, stats.entries) == (1, 2, 3)
    assert (stats.cached_tokens, stats.decoded_tokens) == (100, sum(a.decoded for a in answers))
    assert stats.hit_rate == pytest.approx(1 / 3)
    assert (stats.engine_tokens, stats.memory_capacity) == (153, 2 * 1024**3)


@needs_free_idle_cells
def test_cells_show_who_shares_what(load):
    llm = load(flash_attn=True)
    llm("abc", max_tokens=1)
    llm("abd", max_tokens=1)
    assert llm.prefix_cache.cells() == (
        Cell(ord("a"), 0, frozenset({0, 1})),
        Cell(ord("b"), 1, frozenset({0, 1})),
        Cell(ord("c"), 2, frozenset({0})),
        Cell(ord("d"), 2, frozenset({1})),
    )


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid", "qwen35"])
def test_check_compares_with_the_engines_own_table(load, kind):
    llm = load(kind)
    ask(llm, text(0, 100))
    api.llama_memory_seq_rm(api.llama_get_memory(raw_context(llm)), 0, 40, 41)
    with pytest.raises(ConsistencyError, match="same cells as the engine"):
        llm.prefix_cache.check()
    llm.prefix_cache.clear()
    ask(llm, text(0, 100))


def test_forget_spares_a_shorter_prefix_that_was_warmed(load):
    llm = load()
    llm.prefix_cache.warm(text(0, 50))
    ask(llm, text(0, 100), max_tokens=1)
    assert llm.prefix_cache.forget(text(0, 80)) == 50


def test_a_method_patched_on_the_instance_does_not_merge_namespaces(load):
    llm = load()
    llm.create_completion = functools.partial(llm.create_completion)
    assert [ask(llm.with_cache(namespace=name), text(0, 50)).cached for name in "ab"] == [0, 0]


@needs_free_idle_cells
def test_copies_of_what_the_engine_holds_make_room_for_a_pin(load):
    llm = load(cache={"ram": 300_000, "pool_tokens": 2048}, flash_attn=True)
    for seed in range(4):
        llm.prefix_cache.pin(text(seed, 120)).release()
    with llm.prefix_cache.pin(text(9, 120)) as pin:
        assert pin.saved_bytes() < 150_000
        assert ask(llm, text(0, 121)).decoded == 1


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid", "qwen2vl", "qwen35"])
@pytest.mark.parametrize("tokens", [[1], [65], [1, 1], [0, 1]], ids=str)
def test_check_reads_an_engine_that_holds_only_a_cell_or_two(load, kind, tokens):
    llm = load(kind, flash_attn=True)
    other = llm(text(1, 20), max_tokens=9, stream=True, temperature=0)
    next(other)  # so that the tokens go to another sequence than 0
    llm.with_cache(namespace="b").prefix_cache.warm(tokens)
    other.close()
    llm.prefix_cache.forget(text(1, 20))
    assert len(llm.prefix_cache.cells()) == len(tokens)
    llm.prefix_cache.check()
