import numpy as np
import pytest

from llamaprefix import ConfigError
from llamaprefix.testing import tiny_model
from tests.support import MODELS, cold, text

MEMORY = {"qwen3": "dense", "lfm2": "hybrid", "qwen35": "hybrid"}


@pytest.mark.parametrize("kind", MODELS)
def test_each_model_has_its_kind_of_memory_and_notices_a_wrong_early_token(load, kind):
    llm, tokens = load(kind), text(0, 120)
    assert llm._prefix_loaded.backend.memory.name == MEMORY.get(kind, kind)
    wrong = [*tokens[:5], 10, *tokens[6:]]
    assert np.abs(cold(llm, tokens)[-4:] - cold(llm, wrong)[-4:]).max() > 0.03


def test_a_model_depends_on_its_seed_alone():
    first = tiny_model(seed=99)
    content = first.read_bytes()
    first.unlink()
    assert tiny_model(seed=99).read_bytes() == content != tiny_model().read_bytes()


def test_an_unknown_kind_lists_the_known():
    with pytest.raises(ConfigError, match="dense, swa"):
        tiny_model("huge")
