from contextlib import closing

import pytest

from llamaprefix import ConfigError
from llamaprefix.testing import scripted_model
from tests.support import QUIET, Stock, user, words


def said(model, *questions):
    with closing(Stock(str(model), n_ctx=4096, **QUIET)) as llm:
        replies = [llm.create_chat_completion([user(each)], temperature=1) for each in questions]
    return [reply["choices"][0]["message"]["content"] for reply in replies]


@pytest.mark.parametrize(
    "reply", ["", "a", "ha ha ha ha", "Ride车。 🙂\n", words(1, 3000)], ids=len
)
def test_it_says_its_reply_to_any_prompt(reply):
    assert said(scripted_model(reply), "Hello", words(2, 500)) == [reply] * 2


def test_the_last_cue_that_occurs_picks_the_reply():
    model = scripted_model({"": "Pardon?", "rain": "Take a coat.", "snow": "Stay at home."})
    questions = "Hi", f"rain {words(3, 2000)}", "snow, then rain"
    assert said(model, *questions) == ["Pardon?", "Take a coat.", "Stay at home."]


def test_a_cue_that_is_too_short_is_refused():
    with pytest.raises(ConfigError, match="3 characters"):
        scripted_model({"a": "Yes"})
