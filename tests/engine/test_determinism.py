"""`deterministic=True`. The state machine also runs it against cold with no tolerance."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llamaprefix import ConfigError
from tests.support import MODELS, Answer, Recorder, text

EXACT = {"deterministic": True}
PROMPT = text(0, 300) + text(1, 350)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.sweep
def test_logits_are_bit_identical_on_a_miss_a_hit_a_restore_and_beside_others(load, kind):
    miss = Answer(load(kind, EXACT), PROMPT).recorder.rows
    llm = load(kind, EXACT, n_threads=2, n_threads_batch=2)
    llm(PROMPT[:333] + text(2, 100))
    for between in (None, None, text(3, 200), PROMPT[:100] + text(4, 300)):
        if between:
            llm(between)
        answer = Answer(llm, PROMPT)
        np.testing.assert_equal(answer.recorder.rows, miss)
        assert answer.cached >= 256

    def beside_others(seed):
        recorder = Recorder()
        llm(text(seed, 100), max_tokens=3)
        llm(PROMPT, max_tokens=4, temperature=0, **recorder.arguments)
        return recorder.rows

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(beside_others, range(4))), [miss] * 4)


@pytest.mark.parametrize(
    "setting",
    [{"flash_attn": False}, {"n_ubatch": 512}, {"swa_full": False}, {"n_gpu_layers": -1}],
    ids=str,
)
def test_a_conflicting_setting_is_refused_with_the_reason(load, setting):
    with pytest.raises(ConfigError, match=f"rules out {next(iter(setting))}=.*: "):
        load(cache=EXACT, **setting)
