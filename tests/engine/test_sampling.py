import numpy as np
import pytest

from llamaprefix.engine.sampling import Sampler
from tests.support import stock

N_VOCAB = 20_011


@pytest.mark.parametrize(
    ("settings", "is_shortened"),
    [
        ({"temp": 0}, True),
        ({"temp": 1.5}, True),
        ({"temp": 1, "top_k": 3, "typical_p": 0.9}, True),
        ({"temp": 1, "top_k": 0}, False),
        ({"temp": 0, "repeat_penalty": 3}, False),
        ({"temp": 1, "mirostat_mode": 2}, False),
    ],
    ids=str,
)
def test_a_shortlist_gives_the_tokens_of_the_whole_vocabulary(settings, is_shortened):
    llm, rng = stock(seed=5), np.random.default_rng(0)
    llm._n_vocab = N_VOCAB
    short, whole = (Sampler(llm._init_sampler(**settings), N_VOCAB, settings) for _ in "ab")
    whole._keeps, whole._is_greedy = 0, False
    assert bool(short._keeps or short._is_greedy) == is_shortened
    for trial in range(60):
        logits = rng.normal(size=N_VOCAB).astype(np.float32)
        if trial % 4 == 1:
            logits = logits.round(1)  # ties
        elif trial % 4 == 2:
            logits[5:] = -np.inf
        elif trial % 4 == 3:
            logits[-1] = 9  # in no pile
        elif settings["temp"] == 0:
            logits[trial] = np.nan
        assert short.pick([], logits) == whole.pick([], logits)
