"""`ChatHandler`: the server's rendering and parsing, in process."""

import pickle
from contextlib import closing

import pytest

from llamaprefix import ChatHandler, Llama, LlamaPrefixError
from llamaprefix.testing import scripted_model, tiny_model
from tests.chat.templates import meaning
from tests.serve.scripted import AGENT, ANSWER, CALL, THOUGHT, TOOLS, answering, cached
from tests.support import QUIET, Meter, Stock, ask, looked_ahead, user

ASKED = [user("How is the capital?")]
CALLED = THOUGHT, "", [("weather", {"city": "Oslo"})]


def agent(kind=Llama, **settings):
    model = str(scripted_model(AGENT, control=["<tool_call>", "</tool_call>"]))
    return closing(kind(model, n_ctx=2048, **{"chat_handler": ChatHandler(), **QUIET, **settings}))


def message(llm, messages, **arguments):
    return llm.create_chat_completion(messages, tools=TOOLS, **arguments)["choices"][0]["message"]


def test_a_tool_loop_hits():
    with agent() as llm:
        first = llm.create_chat_completion(ASKED, tools=TOOLS)
        called = first["choices"][0]["message"]
        assert meaning(called) == CALLED
        with Meter() as meter:
            second = llm.create_chat_completion([*ASKED, *answering(called)], tools=TOOLS)
        assert second["choices"][0]["message"]["content"] == ANSWER
        assert cached(second) >= first["usage"]["total_tokens"] - 1
        assert meter.decoded <= second["usage"]["total_tokens"] - cached(second)


def test_a_stream_has_thoughts_and_arguments():
    with agent() as llm:
        chunks = list(llm.create_chat_completion(ASKED, tools=TOOLS, stream=True))
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
        parts = [call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", ())]
        assert "".join(parts) == '{"city": "Oslo"}'
        assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("settings", [{"kind": Stock}, {"prefix_cache": False}])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_it_works_without_the_cache(settings, choice):
    with agent(**settings) as llm:
        assert meaning(message(llm, ASKED, tool_choice=choice)) == CALLED


def test_a_processor_of_the_caller_s_still_sees_the_markers_parsed():
    with agent() as llm:
        assert meaning(message(llm, ASKED, logits_processor=[lambda _, logits: logits])) == CALLED


def test_without_it_a_call_is_text_as_in_stock():
    with closing(Llama(scripted_model(CALL), **QUIET)) as llm:
        assert message(llm, ASKED) == {"role": "assistant", "content": CALL}


def test_its_arguments_go_to_the_template_and_survive_pickling():
    model = tiny_model(chat_template="{{ greeting }} {{ messages[0].content }}")
    with closing(Llama(model, chat_handler=ChatHandler(greeting="Hello"), **QUIET)) as first:
        assert bytes(ask(first, [user("you")]).tokens).startswith(b"Hello you")
        with closing(pickle.loads(pickle.dumps(first))) as second:
            assert second.prefix_cache.lookup([user("you")]).prompt_tokens == len("Hello you")


def test_lookahead_prepares_the_step_after_a_call():
    with agent(prefix_cache={"lookahead": True}) as llm:
        called = message(llm, ASKED)
        looked_ahead(llm)
        report = llm.prefix_cache.lookup([*ASKED, *answering(called)], tools=TOOLS)
        assert report.lookahead_tokens >= len("tool\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"tool_choice": "some"}, "tool_choice"), ({"functions": [{"name": "a"}]}, "functions")],
)
def test_a_bad_argument_is_named(arguments, cause):
    with agent() as llm, pytest.raises(LlamaPrefixError, match=cause):
        message(llm, ASKED, **arguments)
