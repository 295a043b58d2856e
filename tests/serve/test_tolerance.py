"""What real clients send is taken, and nothing in their history ends a chat."""

import random

import pydantic
import pytest
from openai.types import responses

from llamaprefix.testing import scripted_model, tiny_model
from tests.chat.templates import NAMES, needs_templates, source
from tests.images import picture
from tests.serve.scripted import ANSWER, FUNCTION, THOUGHT, routes
from tests.serve.test_agents import ASKED, family
from tests.support import Meter, until, user, words

IMAGE = picture(1)
_BASE64 = {"type": "base64", "media_type": "image/png", "data": IMAGE.partition(",")[2]}
_USE = {"type": "tool_use", "id": "a", "name": "gone", "input": {}}


def replying(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def resulting(*blocks):
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    return [replying(_USE), user([result])]


# Each entry is a few messages or items that some client keeps in its history.
HISTORIES = {
    "/v1/chat/completions": [
        [user([{"type": "image_url", "image_url": {"url": IMAGE}}])],
        [user([{"type": "image_url", "image_url": {"url": "https://example.test/a.png"}}])],
        [user([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}])],
        [user([{"type": "file", "file": {"file_id": "a"}}])],
        [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '{"b'}}]}],
        [{"role": "tool", "tool_call_id": "lost", "content": "\0"}],
        [{"role": "developer", "content": "Hurry"}],
    ],
    "/v1/messages": [
        resulting({"type": "image", "source": _BASE64}),
        resulting({"type": "tool_reference", "tool_name": "weather"}),
        resulting(),
        [user([{"type": "document", "source": _BASE64 | {"media_type": "application/pdf"}}])],
        [user([{"type": "search_result", "source": "a", "title": "b", "content": []}])],
        [replying({"type": "redacted_thinking", "data": "a"})],
        [replying(_USE | {"type": "server_tool_use"})],
        [replying({"type": "web_search_tool_result", "content": {"type": "error"}})],
    ],
    "/v1/responses": [
        [user([{"type": "input_image", "image_url": IMAGE}])],
        [user([{"type": "input_image", "file_id": "a"}, {"type": "input_file", "file_id": "a"}])],
        [{"type": "web_search_call", "id": "a", "action": {"type": "search"}}],
        [{"type": "reasoning", "summary": [], "encrypted_content": "a"}],
        [{"type": "compaction", "encrypted_content": "a"}],
        [{"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "*** Begin"}],
        [{"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]}],
    ],
}


def prompt_on(server, route, history):
    field = "input" if route == "/v1/responses" else "messages"
    server.post(route, **{field: history}, max_tokens=1, cache_store=False)
    return server.model.vocabulary.detokenize(server.model.observers[0].prompt, special=True)


@pytest.mark.sweep
@needs_templates
@pytest.mark.parametrize("name", NAMES)
def test_nothing_in_a_history_fails_a_chat_on_any_template(name):
    rng = random.Random(name)
    with routes(tiny_model(chat_template=source(name))) as server:
        for route, entries in HISTORIES.items():
            history = [each for entry in rng.sample(entries, len(entries)) for each in entry]
            assert b"Why so" in prompt_on(server, route, [user("Hi"), *history, user("Why so")])


@pytest.mark.parametrize(
    ("block", "read"),
    [
        ({"type": "image", "source": _BASE64}, b"(image left out"),
        ({"type": "tool_reference", "tool_name": "weather"}, b"The tool weather can be called."),
        ({"type": "document", "source": {"type": "text", "data": "Clause 4"}}, b"Clause 4"),
        ({"type": "document", "source": _BASE64}, b"(document left out)"),
    ],
    ids=["image", "reference", "text", "pdf"],
)
def test_a_block_that_the_model_can_t_take_is_its_text_or_a_placeholder(block, read):
    with routes(scripted_model(ANSWER)) as server:
        assert read in prompt_on(server, "/v1/messages", [*ASKED, *resulting(block)])


@pytest.fixture(scope="module")
def server():
    with routes(scripted_model(ANSWER), n_ctx=32_768) as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1},
        {"seed": -1, "top_k": -1, "temperature": 2.5},
        {"stop": [f"stop {n}" for n in range(40)]},
        {"tools": [{"type": "function", "function": {"name": f"f{n}"}} for n in range(129)]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_llama_server_accepts_is_accepted(server, fields):
    assert server.message(ASKED, **fields)["content"] == ANSWER


@pytest.mark.parametrize("base", ["", "/v1", "/v1/v1"])
def test_a_base_url_may_have_v1_or_not(server, base):
    for route in ("/chat/completions", "/messages"):
        assert ANSWER in str(server.post(base + route, messages=ASKED))


def test_the_first_delta_has_content(server):
    first, *_ = server.chat(ASKED, stream=True)
    assert first["choices"][0]["delta"].keys() >= {"role", "content"}


def test_continuing_a_message_rules_out_opening_another(server):
    chat = [*ASKED, {"role": "assistant", "content": "It"}]
    refused = server.chat(chat, 400, continue_final_message=True, add_generation_prompt=True)
    assert "add_generation_prompt" in refused["error"]["message"]


def test_the_front_door_leads_to_the_page(server):
    assert server.http.get("/").text == server.http.get("/cache/").text
    assert "<title>llamaprefix cache" in server.http.get("/").text


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX_TOOLS = [
    {"type": "web_search"},
    {
        "type": "namespace",
        "name": "sky",
        "description": "Above",
        "tools": [{"type": "function", **FUNCTION}],
    },
    {"type": "custom", "name": "patch", "format": GRAMMAR},
]


@pytest.mark.parametrize(
    ("written", "call"),
    [
        (
            '{"name": "sky__weather", "arguments": {"city": "Oslo"}}',
            {"type": "function_call", "namespace": "sky", "name": "weather"},
        ),
        (
            '{"name": "patch", "arguments": {"input": "Add a\\nline"}}',
            {"type": "custom_tool_call", "name": "patch", "input": "Add a\nline"},
        ),
    ],
    ids=["namespace", "custom"],
)
def test_codex_s_tools_are_called_in_their_own_form_and_the_next_step_hits(written, call):
    with routes(scripted_model(f"<tool_call>\n{written}\n</tool_call>")) as server:
        sent = server.post("/v1/responses", input=ASKED, tools=CODEX_TOOLS, stream=True)
        pydantic.TypeAdapter(list[responses.ResponseStreamEvent]).validate_python(sent)
        first = sent[-1]["response"]
        (made,) = first["output"]
        assert call.items() <= made.items()
        result = {"type": f"{call['type']}_output", "call_id": made["call_id"], "output": "Done"}
        usage = server.post("/v1/responses", input=[*ASKED, made, result], tools=CODEX_TOOLS)[
            "usage"
        ]
        assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


def test_a_streamed_response_opens_before_its_prefill_and_tells_an_overflow_as_an_event():
    with routes(tiny_model(), n_ctx=2048, llama={"n_batch": 64}) as server:
        body = {"input": words(1, 1000), "stream": True, "max_output_tokens": 1}
        text = server.http.post("/v1/responses", json=body).text
        assert text.index("response.created") < text.index(": prefill")
        first, *_, last = server.post("/v1/responses", **body | {"input": words(1, 3000)})
        assert (first["type"], last["type"]) == ("response.created", "response.failed")
        assert last["response"]["error"]["code"] == "context_length_exceeded"


@needs_templates
@pytest.mark.parametrize("route", HISTORIES)
def test_lookahead_has_decoded_the_last_reply_on_every_protocol(route):
    field = "input" if route == "/v1/responses" else "messages"
    with family("Qwen3.5-4B", f"{THOUGHT}\n</think>\n\n{ANSWER * 4}") as server:
        match server.post(route, **{field: ASKED}):
            case {"choices": [{"message": message}]}:
                said = [message]
            case {"content": blocks}:
                said = [replying(*blocks)]
            case {"output": said}:
                pass
        until(lambda: server.model.lookahead.is_done)
        with Meter() as meter:
            server.post(route, **{field: [*ASKED, *said, user("So?")]}, max_tokens=1)
        assert meter.decoded - meter.ahead < len(ANSWER * 2)
