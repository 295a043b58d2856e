"""Responses and Messages, checked against the types of their makers' own clients."""

import anthropic
import pydantic
import pytest
from openai.types import responses

from llamaprefix.serve.tenants import tenants_by_digest
from llamaprefix.testing import scripted_model, tiny_model
from tests.serve.scripted import AGENT, ANSWER, CITY, FUNCTION, RESULT, THOUGHT, TOOLS, routes
from tests.support import Meter, system, user, words

ASKED = [user("How is the capital?")]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGES_TOOLS = [{"name": "weather", "description": "Tells the weather", "input_schema": CITY}]


@pytest.fixture
def server():
    with routes(scripted_model(AGENT)) as server:
        yield server


def test_a_response_s_items_go_back_as_input_and_hit(server):
    first = server.post("/v1/responses", input=ASKED[0]["content"], tools=RESPONSES_TOOLS)
    thought, call = responses.Response.model_validate(first).output
    assert thought.content[0].text == THOUGHT
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    items = [*ASKED, *first["output"], result]
    second = responses.Response(**server.post("/v1/responses", input=items, tools=RESPONSES_TOOLS))
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens >= first["usage"]["total_tokens"] - 1
    assert first["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


def test_a_streamed_response_has_valid_events_in_order(server):
    sent = server.post("/v1/responses", input=ASKED, tools=RESPONSES_TOOLS, stream=True)
    events = pydantic.TypeAdapter(list[responses.ResponseStreamEvent]).validate_python(sent)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    parts = [each.delta for each in events if each.type == "response.function_call_arguments.delta"]
    assert "".join(parts) == events[-1].response.output[1].arguments == '{"city": "Oslo"}'


def test_a_response_that_is_cut_short_is_incomplete(server):
    reply = server.post("/v1/responses", input=ASKED, max_output_tokens=3)
    assert (reply["status"], reply["incomplete_details"]["reason"]) == (
        "incomplete",
        "max_output_tokens",
    )


@pytest.mark.parametrize(
    "fields",
    [{"previous_response_id": "resp_1"}, {"background": True}],
)
def test_responses_refuses_by_name_what_it_lacks(server, fields):
    error = server.post("/v1/responses", 400, input="Hi", **fields)["error"]
    assert error["param"].split(".")[0] in fields


def test_a_message_s_blocks_go_back_and_hit(server):
    first = server.post("/v1/messages", messages=ASKED, tools=MESSAGES_TOOLS, max_tokens=99)
    thought, call = anthropic.types.Message.model_validate(first).content
    assert (thought.thinking, call.input) == (THOUGHT, {"city": "Oslo"})
    assert first["stop_reason"] == "tool_use"
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}])
    chat = [*ASKED, {"role": "assistant", "content": first["content"]}, result]
    counted = server.post("/v1/messages/count_tokens", messages=chat, tools=MESSAGES_TOOLS)
    second = anthropic.types.Message(
        **server.post("/v1/messages", messages=chat, tools=MESSAGES_TOOLS)
    )
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")
    reused, usage = second.usage.cache_read_input_tokens, first["usage"]
    assert reused >= usage["input_tokens"] + usage["output_tokens"] - 1
    assert reused + second.usage.input_tokens == counted["input_tokens"]


def test_a_streamed_message_has_valid_events_in_order(server):
    sent = server.post("/v1/messages", messages=ASKED, tools=MESSAGES_TOOLS, stream=True)
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(sent)
    block = ["content_block_start", "content_block_stop"]
    kinds = [event["type"] for event in sent if event["type"] != "content_block_delta"]
    assert kinds == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_a_stop_sequence_is_named(server):
    reply = server.post("/v1/messages", messages=[user(RESULT)], stop_sequences=["your"])
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "your")
    assert reply["content"] == [{"type": "text", "text": "Bring "}]


def test_messages_has_anthropic_s_key_and_errors():
    with routes(tiny_model(), tenants=tenants_by_digest(["secret"], [])) as server:
        refused = server.post("/v1/messages", 401, messages=ASKED)
        assert (refused["type"], refused["error"]["type"]) == ("error", "authentication_error")
        server.http.headers["x-api-key"] = "secret"
        assert server.post("/v1/messages", messages=ASKED, max_tokens=1)["type"] == "message"
        error = server.post("/v1/messages", 400, messages=[])["error"]
        assert error["type"] == "invalid_request_error" and "messages" in error["message"]


def test_the_three_protocols_give_one_prompt(server):
    server.chat([system("Be brief."), *ASKED], tools=TOOLS)
    one = server.post("/v1/messages", system="Be brief.", messages=ASKED, tools=MESSAGES_TOOLS)
    other = server.post(
        "/v1/responses", instructions="Be brief.", input=ASKED, tools=RESPONSES_TOOLS
    )
    assert one["usage"]["input_tokens"] == 1
    usage = other["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1


@pytest.mark.parametrize(
    "hint", [{"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}, 7, None]
)
def test_cache_control_puts_a_checkpoint_where_the_next_request_parts(hint):
    def decoded(ending):
        rules = {"type": "text", "text": words(3, 200), "cache_control": hint}
        blocks = [rules, {"type": "text", "text": ending}]
        with Meter() as meter:
            server.post("/v1/messages", system=blocks, messages=ASKED, max_tokens=1)
        return meter.decoded - meter.ahead

    with routes(tiny_model("hybrid")) as server:
        assert decoded("It is noon.") > 200
        assert (decoded("Now it is night.") < 100) == (hint is not None)


def test_openai_s_cache_fields_are_never_an_error(server):
    hints = {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "prompt_cache_options": 3}
    assert server.chat(ASKED, **hints)["choices"]
    assert server.post("/v1/responses", input=ASKED, **hints)["output"]
