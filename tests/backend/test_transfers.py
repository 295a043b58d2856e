"""State goes to a GPU in a few large blocks. Without one, the engine is told that it has one."""

import pytest

from llamaprefix.cache import executor
from llamaprefix.dropin.llama import model_of
from tests.support import ask, text, wrapped


@pytest.fixture
def offloaded(load):
    def offloaded(*arguments, **settings):
        llm = load(*arguments, n_ctx=2048, **settings)
        model_of(llm).manager.engine.is_offloaded = True
        return llm

    return offloaded


def restores_for(llm, prompt):
    sizes = []

    def note(real, ctx, blob, size, seq):
        sizes.append(size)
        return real(ctx, blob, size, seq)

    with wrapped("llama_state_seq_set_data", note):
        assert ask(llm, prompt).decoded <= 21
    return sizes


@pytest.mark.parametrize("tier", ["RAM", "disk"])
@pytest.mark.parametrize("kind", ["dense", "qwen2vl", "swa", "qwen35"])
def test_a_long_chat_is_restored_in_one_piece(offloaded, tmp_path, flash, kind, tier):
    cache = {"directory": tmp_path} if tier == "disk" else {}
    llm = offloaded(kind, cache, flash_attn=flash)
    tokens = ask(llm, text(1, 1500)).tokens
    if tier == "disk":
        llm.close()
        llm = offloaded(kind, cache, flash_attn=flash)
    else:
        llm(text(2, 2000), max_tokens=1)
    assert len(restores_for(llm, tokens + text(3, 20))) == 1


def test_no_more_is_sent_than_is_used_nor_copied_than_the_bound(offloaded, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_JOINED", 600_000)
    llm = offloaded()
    ask(llm, text(1, 1500))
    llm(text(2, 2000), max_tokens=1)
    sizes = restores_for(llm, text(1, 1500)[:900] + text(3, 20))
    assert len(sizes) == 2 and 900 * 1024 < sum(sizes) < 900 * 1040


@pytest.mark.heals
def test_a_damaged_block_among_them_costs_only_what_follows_it(offloaded):
    llm = offloaded()
    ask(llm, text(1, 1500))
    llm(text(2, 2000), max_tokens=1)
    spans = model_of(llm).manager.state.tree.spans()
    next(s for s in spans if s.start == 512 and s.block).block.blob[8:16] = 255
    assert ask(llm, text(1, 1500)).cached == 512
