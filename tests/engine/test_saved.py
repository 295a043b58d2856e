"""Saved state is read as llama.cpp wrote it, though nothing in it names its layout."""

import contextlib
import itertools

import numpy as np
import pytest

from llamaprefix import Llama
from llamaprefix.engine.batch import Run
from llamaprefix.engine.saved import SavedState
from llamaprefix.errors import StateError
from llamaprefix.testing import scripted_model
from tests.support import QUIET, text


def assert_short_states_are_read_whole(llm, *, has_mrope):
    """Their few numbers can pass for cells and a header of the other layout."""
    engine = llm._prefix_loaded.backend.manager.engine
    for seq, count in itertools.product((0, 1), (1, 2, 3)):
        for tokens in itertools.product((0, 1, 65), repeat=count):
            engine.clear()
            engine.decode([Run(seq, 0, np.array(tokens, np.int32), 1)])
            blob = engine.save_sequence(seq)
            state = SavedState.read(blob)
            section = state.sections[0]
            assert section.cells.shape == (count, 24 if has_mrope else 12)
            assert section.positions.tolist() == list(range(count))
            assert len(section.keys) == len(section.values) > 0
            assert np.array_equal(state.to_blob(is_transposed=state.is_transposed), blob)
    engine.clear()


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid", "qwen2vl", "qwen35"])
def test_a_short_state_is_read_whole(load, kind, flash):
    llm = load(kind, flash_attn=flash)
    assert_short_states_are_read_whole(llm, has_mrope=kind.startswith("qwen"))


@pytest.mark.parametrize("hybrid", [False, True])
def test_keys_that_are_mostly_zero_pass_for_no_header(hybrid, flash):
    model = scripted_model({"": "Yes.", "why": "Because."}, hybrid=hybrid)
    llm = Llama(model, prefix_cache={"shift": True}, n_ctx=1024, flash_attn=flash, **QUIET)
    with contextlib.closing(llm):
        assert_short_states_are_read_whole(llm, has_mrope=False)
        for clock in (1, 2):
            reply = llm(text(clock, 5) + text(3, 600), max_tokens=1)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 300


def test_a_block_of_another_layout_is_refused():
    with pytest.raises(StateError, match="unknown layout"):
        SavedState.read(np.ones(200, np.uint8))
