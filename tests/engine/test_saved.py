"""Saved state is read as llama.cpp wrote it, though nothing in it names its layout."""

import itertools

import numpy as np
import pytest

from llamaprefix.engine.batch import Run
from llamaprefix.engine.saved import SavedState
from llamaprefix.errors import StateError


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid", "qwen2vl", "qwen35"])
def test_a_cell_or_two_of_small_numbers_are_read_whole(load, kind, flash):
    """An M-RoPE cell's position and token can then pass for the header that follows a cell."""
    engine = load(kind, flash_attn=flash)._prefix_loaded.backend.manager.engine
    for seq, count in itertools.product((0, 1), (1, 2)):
        for tokens in itertools.product((0, 1, 2), repeat=count):
            engine.clear()
            engine.decode([Run(seq, 0, np.array(tokens, np.int32), 1)])
            blob = engine.save_sequence(seq)
            state = SavedState.read(blob)
            assert state.sections[0].positions.tolist() == list(range(count))
            assert state.sections[0].keys
            assert np.array_equal(state.to_blob(is_transposed=not flash), blob)
    engine.clear()


def test_a_block_of_another_layout_is_refused():
    with pytest.raises(StateError, match="unknown layout"):
        SavedState.read(np.ones(200, np.uint8))
