"""The pytest plugin, as a user's project gets it, and the assertions."""

import subprocess
import sys

import pytest
from llama_cpp import llama_cpp as api

from llamaprefix import ConfigError
from llamaprefix.dropin.attributes import raw_context
from llamaprefix.testing import KINDS, assert_decodes_at_most, assert_equals_cold
from tests.support import EOS, stock, system, text, user, words

USERS_TESTS = """
import sys
import pytest

def test_nothing_heavy_is_loaded_yet():
    assert not {"llama_cpp", "llamaprefix", "gguf"} & set(sys.modules)

def test_the_fixtures_agree(tiny_gguf, tiny_llama):
    assert tiny_llama.model_path == str(tiny_gguf) and tiny_llama("Hi")["choices"]
"""


def test_the_entry_point_gives_the_fixtures_and_loads_nothing_until_then(tmp_path):
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "--strict-markers"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("tiny_llama", KINDS, indirect=True)
@pytest.mark.tiny(chat_template="[{{ messages[0].content }}]", n_ctx=256)
def test_any_kind_with_a_template_of_one_s_own(tiny_llama, request):
    llm = tiny_llama
    assert llm._prefix_loaded.backend.memory.name == request.node.callspec.params["tiny_llama"]
    with assert_equals_cold(llm):
        for _ in range(2):
            reply = llm.create_chat_completion([user("Hi")], max_tokens=3, logit_bias={EOS: -99})
    assert (reply["usage"]["prompt_tokens"], llm.n_ctx()) == (4, 256)


@pytest.mark.tiny("hybrid")
def test_the_mark_chooses_the_file(tiny_gguf):
    assert "granitehybrid" in tiny_gguf.name


def test_too_many_tokens_fail_with_the_report_and_the_cure(tiny_llama):
    def chat(minute):
        messages = [system(f"10:{minute} {words(0, 100)}"), user("Hi")]
        tiny_llama.with_cache().create_chat_completion(messages, max_tokens=1)

    chat(41)
    with assert_decodes_at_most(tiny_llama, 1):
        chat(41)
    with pytest.raises(AssertionError, match="1 tokens were decoded, but at most 0"):  # noqa: SIM117
        with assert_decodes_at_most(tiny_llama, 0):
            chat(41)
    with pytest.raises(AssertionError) as failure, assert_decodes_at_most(tiny_llama, 20):
        chat(52)
    assert all(part in str(failure.value) for part in ("Reused 11 of", "10:41", "Move what"))


def test_a_failure_tells_replies_from_prompts(tiny_llama):
    with pytest.raises(AssertionError, match="took 19 of"), assert_decodes_at_most(tiny_llama, 20):
        tiny_llama(text(1, 10), max_tokens=20, logit_bias={EOS: -99})


def test_a_wrong_answer_fails_with_the_report(tiny_llama):
    llm = tiny_llama
    llm(text(1, 50), max_tokens=1)
    memory = api.llama_get_memory(raw_context(llm))
    api.llama_memory_seq_rm(memory, 0, 10, 40)  # behind the cache's back
    with pytest.raises(AssertionError, match=r"(?s)differ from cold.*Reused 50 of 60"):  # noqa: SIM117
        with assert_equals_cold(llm):
            llm(text(1, 60), max_tokens=1)


def test_an_assertion_that_could_not_fail_is_refused(tiny_llama):
    with pytest.raises(AssertionError, match="nothing to compare"), assert_equals_cold(tiny_llama):
        pass
    with pytest.raises(AssertionError, match="its stream"), assert_decodes_at_most(tiny_llama, 1):
        tiny_llama(text(1, 50), stream=True)
    with pytest.raises(ConfigError, match="cache on"), assert_decodes_at_most(stock(), 1):
        pass


def test_prompts_can_be_counted_alone(tiny_llama):
    endless = {"max_tokens": None, "logit_bias": {258: -100}}
    tiny_llama("a" * 1900, max_tokens=1)
    with assert_decodes_at_most(tiny_llama, 5, prompts_only=True):
        assert tiny_llama("a" * 1900 + "bcdef", **endless)["usage"]["completion_tokens"] > 100
    with (
        pytest.raises(AssertionError, match="6 tokens were decoded"),
        assert_decodes_at_most(tiny_llama, 5, prompts_only=True),
    ):
        tiny_llama("a" * 1900 + "uvwxyz", **endless)
