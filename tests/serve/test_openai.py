"""The official client against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from llamaprefix.serve.protocols.bodies import Message
from tests.serve.process import serving
from tests.support import EOS, stock, system, text, user, words

NO_END = {"logit_bias": {str(EOS): -100}}
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Oslo", "Lima"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]


@pytest.fixture(scope="module")
def server():
    with serving("--n-ctx", 1024) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    return server.client()


def chat(client, messages, **arguments):
    arguments = {"model": "any", "max_tokens": 8, "temperature": 0, **arguments}
    return client.chat.completions.create(messages=messages, **arguments)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_concurrent_chats_get_stock_s_answers_and_then_hit(client):
    chats = [[system(words(seed, 100)), user("Hello")] for seed in range(8)]
    reference = stock(flash_attn=True)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda messages: chat(client, messages), chats))
    for messages, reply in zip(chats, replies, strict=True):
        expected = reference.create_chat_completion(messages, max_tokens=8, temperature=0)
        answer = expected["choices"][0]["message"]
        assert reply.choices[0].message.content == answer["content"]
        assert cached(chat(client, [*messages, answer, user("More")])) >= reply.usage.prompt_tokens


@pytest.mark.parametrize(
    "ending", [NO_END, {"logit_bias": {str(EOS): 100}}, {"logit_bias": {"65": 100}, "stop": "AAA"}]
)
def test_a_stream_has_the_text_and_usage_of_the_whole_reply(client, ending):
    messages = [user(words(20, 60))]
    chat(client, messages, **ending)
    whole = chat(client, messages, **ending)
    *chunks, last = chat(
        client, messages, stream=True, stream_options={"include_usage": True}, **ending
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (streamed, last.usage, last.choices) == (
        whole.choices[0].message.content,
        whole.usage,
        [],
    )
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert not any(chunk.usage for chunk in chat(client, messages, stream=True, **ending))


@pytest.mark.parametrize("prompt", [words(21, 40), text(22, 40)])
@pytest.mark.filterwarnings(
    "ignore:deprecated:DeprecationWarning"
)  # the client says so of the route
def test_completions(client, prompt):
    arguments = {"prompt": prompt, "max_tokens": 6, "temperature": 0, **NO_END}
    expected = stock(flash_attn=True)(**arguments)["choices"][0]["text"]
    for sent in (prompt, [prompt]):
        reply = client.completions.create(model="any", **arguments | {"prompt": sent})
        assert reply.choices[0].text == expected
    *chunks, last = client.completions.create(
        model="any", stream=True, stream_options={"include_usage": True}, **arguments
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert (cached(last), last.usage.completion_tokens) == (39, 6)


def test_models_names_the_file_but_not_its_folder(client):
    (model,) = client.models.list()
    assert model.id.startswith("tiny-llama") and chat(client, [user("Hi")]).model == model.id


def test_a_seed_repeats_and_no_seed_does_not(client):
    def texts(**arguments):
        replies = [chat(client, [user("Hi")], temperature=2, **NO_END, **arguments) for _ in "abc"]
        return {reply.choices[0].message.content for reply in replies}

    assert len(texts(seed=-2)) == len(texts(seed=2**40)) == 1 < len(texts())
    assert len(texts(seed=-1)) > 1  # as on llama-server


def test_cache_salt_picks_the_namespace(client):
    def reused(salt):
        return cached(chat(client, [user(words(23, 80))], extra_body={"cache_salt": salt}))

    assert [reused(salt) > 0 for salt in ("a", "b", "a")] == [False, False, True]


def test_parts_and_the_developer_role_mean_the_same_prompt(client):
    plain = chat(client, [system(words(24, 50)), user("Hi")])
    parts = [{"type": "text", "text": "Hi"}]
    other = chat(client, [{"role": "developer", "content": words(24, 50)}, user(parts)])
    assert cached(other) == plain.usage.prompt_tokens - 1


def test_response_format(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = chat(client, [user("Where?")], max_tokens=99, response_format=wanted)
    assert json.loads(reply.choices[0].message.content)["city"] in ("Oslo", "Lima")
    reply = chat(client, [user("Where?")], response_format={"type": "json_object"})
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "time"}}])
def test_a_tool_is_called_whole_and_in_a_stream_and_its_result_goes_back(client, choice):
    messages = [user("Where?")]
    arguments = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 99}
    whole = chat(client, messages, **arguments).choices[0]
    with client.chat.completions.stream(
        model="any", messages=messages, temperature=0, **arguments
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    for reply in (whole, streamed):
        (call,) = reply.message.tool_calls
        assert reply.finish_reason == "tool_calls" and not reply.message.content
        assert call.function.name in (["weather", "time"] if choice == "required" else ["time"])
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    assert cached(chat(client, [*messages, whole.message, result], tools=TOOLS))


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    "value",
    [
        *(
            {"type": "string", "pattern": pattern}
            for pattern in (r"^\[[a-z]+]$", r"^\d{3}$", "^((((a?){40}){40}){40}){40}$")
        ),
        {"type": "string", "maxLength": 5000},
        {"properties": {"any": {"description": "Any value"}}},
        {"$ref": "#/$defs/N", "$defs": {"N": {"properties": {"next": {"$ref": "#/$defs/N"}}}}},
    ],
    ids=str,
)
def test_schemas_that_upstream_can_t_convert_work(client, value):
    assert chat(client, [user("Hi")], extra_body=schema(value)).choices[0].message.content


@pytest.mark.parametrize(
    "value",
    [
        {"type": "array", "minItems": 10**9},
        {"type": "string", "pattern": "^a{999999999}$"},
        {"type": "string", "pattern": "^[a]" + "+" * 3000 + "$"},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}},
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_absurd_schema_gets_an_answer(server, value):
    assert server.send("/v1/completions", {"prompt": "a", **schema(value)})[0] in (200, 400)


def test_a_bias_and_a_schema_both_hold(client):
    wanted = schema({"type": "string", "minLength": 3, "maxLength": 3})
    reply = chat(client, [user("Hi")], logit_bias={"65": 100}, extra_body=wanted)
    assert reply.choices[0].message.content == '"AAA"'


def test_a_call_that_is_cut_short_is_no_call(client):
    (choice,) = chat(client, [user("Hi")], tools=TOOLS, tool_choice="required").choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_a_template_gets_a_call_s_arguments_as_an_object():
    call = {"id": "1", "function": {"name": "time", "arguments": '{"city": "Oslo"}'}}
    message = Message.model_validate({"role": "assistant", "tool_calls": [call]})
    assert message.plain()["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages.0.content.0.type"),
        ({"messages": [user("x" * 2000)]}, "messages"),
        ({"temperature": 101}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"stop": [""]}, "stop.0"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"cache_salt": 7}, "cache_salt"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "some"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "colour"}), "response_format"),
        (schema({"$ref": "#/$defs/missing"}), "response_format"),
        (schema({"type": "string", "pattern": "("}), "response_format"),
        (schema({"description": "a" * 70_000}), "response_format"),
        ({**schema({}), "logit_bias": {"999": 1}}, "logit_bias"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_names_its_field(client, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, [user("Hi")], stream=stream, extra_body=fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
    assert raised.value.body["message"].startswith(param)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"", "JSON object"),
        (b"\xff\xfe{", "body"),
        (b"[" * 100_000, "body"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "\\ud800"}', "prompt"),
        (b'{"prompt": [999]}', "prompt"),
        (b'{"prompt": ""}', "prompt"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_malformed_body_is_a_400(server, body, cause):
    status, reply = server.send("/v1/completions", body)
    assert status == 400 and cause in reply["error"]["message"]


def test_extreme_sampling_settings_give_a_reply(server):
    for fields in ({"temperature": 1e-45}, {"top_p": 0, "top_k": 0}, {"min_p": 1, "top_k": -1}):
        assert server.send("/v1/completions", {"prompt": "a", **fields})[0] == 200


def test_an_unknown_route_has_the_error_shape(server):
    status, reply = server.send("/v1/embeddings", {})
    assert (status, reply["error"]["type"]) == (404, "invalid_request_error")


def test_the_cache_routes(server, client):
    rules = {"messages": [system(words(25, 200))], "cache_salt": "routes"}
    asked = {**rules, "messages": [*rules["messages"], user("Hi")]}

    def call(action, body):
        status, reply = server.send(f"/cache/{action}", body)
        assert status == 200
        return reply

    assert call("lookup", asked)["reason"] == "new"
    warmed = call("warm", rules)["decoded_tokens"]
    assert call("lookup", asked)["cached_tokens"] == warmed > 200
    assert call("pin", rules) == call("pin", rules) == {"pinned": True}
    assert [call("unpin", rules)["released"] for _ in "ab"] == [True, False]
    assert call("forget", rules)["removed_tokens"] == warmed
    assert cached(chat(client, asked["messages"], extra_body={"cache_salt": "routes"})) == 0
    assert server.send("/cache/warm", {})[0] == 400


def test_health_and_metrics(server, client):
    assert server.send("/health") == (200, {"status": "ok"})
    names = [("tokens_total", {"kind": "cached"}), ("cache_cached_tokens_total", {"replica": "0"})]
    chat(client, [user(words(26, 50))])
    before = [server.metric(name, **labels) for name, labels in names]
    reused = cached(chat(client, [user(words(26, 50))]))
    assert [server.metric(name, **labels) - reused for name, labels in names] == before
