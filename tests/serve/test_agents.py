"""What an agent needs of Chat Completions, on the real engine and on real chat templates."""

import json
import pathlib
import re

import pydantic
import pytest

from llamaprefix.testing import scripted_model, tiny_model
from tests.chat.templates import meaning, needs_templates, source
from tests.serve.scripted import (
    AGENT,
    ANSWER,
    CALL,
    CITY,
    FUNCTION,
    RESULT,
    THOUGHT,
    TOOLS,
    answering,
    cached,
    routes,
)
from tests.support import Meter, system, user, words

ASKED = [user("How is the capital?")]
OSLO = [("weather", {"city": "Oslo"})]
_QWEN = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
    "</tool_call>"
)
_HARMONY = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# A call as each family writes it, and the token that ends it.
FAMILIES = {
    "Qwen3.5-4B": (f"{THOUGHT}\n</think>\n\n{_QWEN}", "<|im_end|>"),
    "Qwen3-Coder": (_QWEN, "<|im_end|>"),
    "google-gemma-4-31B-it": (
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
        "<|tool_response>",
    ),
    "openai-gpt-oss-120b": (
        f'{_HARMONY} to=functions.weather<|channel|>commentary json<|message|>{{"city": "Oslo"}}',
        "<|call|>",
    ),
    "GLM-4.6": (
        f"\n<think>{THOUGHT}</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n"
        "<arg_value>Oslo</arg_value>\n</tool_call>",
        "<|observation|>",
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": (
        '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}',
        "</s>",
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": (
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]',
        "</s>",
    ),
    "deepseek-ai-DeepSeek-V3.1": (
        deepseek(
            '<|tool_calls_begin|><|tool_call_begin|>weather<|tool_sep|>{"city": "Oslo"}'
            "<|tool_call_end|><|tool_calls_end|>"
        ),
        deepseek("<|end_of_sentence|>"),
    ),
    "Kimi-K2-Instruct": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        '<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>',
        "<|im_end|>",
    ),
}


def family(name, replies=None):
    """Its markers are control tokens, whose text a reply would ordinarily leave out."""
    call, eos = FAMILIES[name]
    control = sorted(set(re.findall(r"<[|\uff5c][^<>]+>|<[^<>]+\|>|\[[A-Z_]+\]", call)))
    control += ["<|return|>"] * ("gpt-oss" in name)  # without it, llama.cpp stops at <|end|>
    model = scripted_model(replies or call, chat_template=source(name), control=control, eos=eos)
    return routes(model)


def on_template(name):
    return routes(tiny_model(chat_template=source(name)))


def joined(chunks):
    """A stream's deltas as one message."""
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    message = {k: "".join(d.get(k, "") for d in deltas) for k in ("content", "reasoning_content")}
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if (known := calls.setdefault(call["index"], call)) is not call:
            known["function"]["arguments"] += call["function"]["arguments"]
    return message | {"role": "assistant", "tool_calls": list(calls.values())}


@needs_templates
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_each_family_s_call_is_a_call_and_the_next_step_hits(name, choice):
    with family(name) as server:
        first = server.chat(ASKED, tools=TOOLS, tool_choice=choice)
        (whole,) = first["choices"]
        streamed = joined(server.chat(ASKED, tools=TOOLS, tool_choice=choice, stream=True))
        thought = THOUGHT if THOUGHT in FAMILIES[name][0] else ""
        assert meaning(whole["message"]) == meaning(streamed) == (thought, "", OSLO)
        assert whole["finish_reason"] == "tool_calls"
        with Meter() as meter:
            second = server.chat([*ASKED, *answering(streamed)], tools=TOOLS, max_tokens=1)
        assert cached(second) == second["usage"]["prompt_tokens"] - (meter.decoded - meter.ahead)
        if "gemma" not in name:  # whose template drops the empty thought that its prompt ends with
            assert cached(second) >= first["usage"]["total_tokens"] - 1


def test_arguments_hit_however_the_model_spaced_and_ordered_them():
    reply = (
        '<tool_call>\n{"name": "weather", "arguments": {"z":1.50,  "city":"Oslo"}}\n</tool_call>'
    )
    with routes(scripted_model(reply)) as server:
        first = server.chat(ASKED, tools=TOOLS)
        second = server.chat([*ASKED, *answering(first["choices"][0]["message"])], tools=TOOLS)
        assert cached(second) >= first["usage"]["total_tokens"] - 1


def test_a_call_inside_a_thought_is_no_call():
    thought = f"I could say {CALL} but won't."
    with routes(scripted_model(f"<think>\n{thought}\n</think>\n\n{ANSWER}")) as server:
        assert meaning(server.message(ASKED, tools=TOOLS)) == (thought, ANSWER, [])


def test_text_round_a_call_is_kept():
    with routes(scripted_model(f"Let me look.\n{CALL}\nOne moment!")) as server:
        message = server.message(ASKED, tools=TOOLS)
        assert meaning(message) == ("", "Let me look.\nOne moment!", OSLO)


@needs_templates
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("Qwen3.5-4B", f"{THOUGHT}\n</think>\n\n{ANSWER}"),
        ("openai-gpt-oss-120b", f"{_HARMONY}<|channel|>final<|message|>{ANSWER}"),
    ],
)
def test_a_thought_is_no_part_of_the_answer_and_the_chat_goes_on(name, reply):
    with family(name, reply) as server:
        assert meaning(message := server.message(ASKED)) == (THOUGHT, ANSWER, [])
        assert server.message([*ASKED, message, user("And then?")])["content"] == ANSWER


@needs_templates
def test_template_arguments_and_the_effort_reach_the_template():
    with on_template("Qwen3.5-4B") as server:
        assert server.prompt(ASKED).endswith("<think>\n")
        off = server.prompt(ASKED, chat_template_kwargs={"enable_thinking": False})
        assert off.endswith("</think>\n\n") and server.prompt(ASKED, reasoning_effort="none") == off
        refused = server.chat(ASKED, 400, chat_template_kwargs={"messages": []})
        assert refused["error"]["param"] == "chat_template_kwargs"
    with on_template("openai-gpt-oss-120b") as server:
        assert "Reasoning: low" in server.prompt(ASKED, reasoning_effort="low")


@needs_templates
def test_mistral_takes_any_call_id():
    function = {"name": "weather", "arguments": "{}"}
    call = {"id": f"call_{'0' * 32}", "type": "function", "function": function}
    chat = [*ASKED, *answering({"role": "assistant", "tool_calls": [call]})]
    with on_template("mistralai-Mistral-Nemo-Instruct-2407") as server:
        called, answered = re.findall(r'id": "(\w{9})"', server.prompt(chat, tools=TOOLS))
        assert called == answered


def test_tools_with_a_schema_give_a_call_or_the_json_after_a_free_thought():
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    replies = AGENT | {RESULT: '<think>\nNo JSON here!\n</think>\n\n{"city": "Bergen"}'}
    with routes(scripted_model(replies)) as server:
        called = server.message(ASKED, tools=TOOLS, response_format=wanted)
        assert meaning(called) == (THOUGHT, "", OSLO)
        last = server.message([*ASKED, *answering(called)], tools=TOOLS, response_format=wanted)
        assert meaning(last) == ("No JSON here!", '{"city": "Bergen"}', [])


@needs_templates
@pytest.mark.parametrize("name", ["Qwen3.5-4B", "google-gemma-2-2b-it"])
def test_system_and_developer_messages_reach_any_template(name):
    chat = [system("Be brief."), {"role": "developer", "content": "Be kind."}, *ASKED]
    with on_template(name) as server:
        assert re.search("(?s)Be brief.*Be kind.*capital", server.prompt(chat))


def test_a_prompt_past_the_context_is_refused_in_the_words_that_agents_know():
    with routes(tiny_model(), n_ctx=256) as server:
        error = server.chat([user("x" * 300)], 400)["error"]
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 256 tokens" in error["message"]
        error = server.post("/v1/messages", 400, messages=[user("x" * 300)])["error"]
        assert "prompt is too long" in error["message"]


def test_arguments_stream_as_they_come_and_the_finish_has_its_own_chunk():
    city = words(1, 200).replace("\\", "/").replace('"', "'")
    with routes(scripted_model(CALL.replace("Oslo", city))) as server:
        *chunks, last = server.chat(ASKED, tools=TOOLS, stream=True)
        assert len(chunks) > 20 and meaning(joined(chunks))[2] == [("weather", {"city": city})]
        assert (last["choices"][0]["delta"], last["choices"][0]["finish_reason"]) == (
            {},
            "tool_calls",
        )


@pytest.mark.parametrize(
    "fields", [{"grammar": 'root ::= "a"'}, {"functions": [FUNCTION]}, {"function_call": "auto"}]
)
def test_a_field_that_can_t_be_obeyed_is_refused_by_name(fields):
    with routes(scripted_model(ANSWER)) as server:
        assert server.chat(ASKED, 400, **fields)["error"]["param"] in fields


def test_a_top_level_schema_is_obeyed():
    with routes(tiny_model()) as server:
        assert server.message(ASKED, json_schema={"const": 7})["content"] == "7"


def test_strict_holds_a_call_to_its_schema_and_leaves_text_free():
    only_lima = CITY | {"properties": {"city": {"enum": ["Lima"]}}}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": only_lima, "strict": True}}]
    with routes(scripted_model(AGENT)) as server:
        called = server.message(ASKED, tools=tools, parallel_tool_calls=False, max_tokens=99)
        assert meaning(called) == (THOUGHT, "", [("weather", {"city": "Lima"})])
        assert server.message([*ASKED, *answering(called)], tools=tools)["content"] == ANSWER


def test_parallel_calls_can_be_turned_off():
    with routes(scripted_model(f"{CALL}\n{CALL.replace('Oslo', 'Lima')}")) as server:
        both = server.message(ASKED, tools=TOOLS)
        assert meaning(both) == ("", "", [*OSLO, ("weather", {"city": "Lima"})])
        assert len({call["id"] for call in both["tool_calls"]}) == 2
        one = server.message(ASKED, tools=TOOLS, parallel_tool_calls=False)
        assert meaning(one) == ("", "", OSLO)


def test_the_last_message_can_be_continued():
    chat = [*ASKED, {"role": "assistant", "content": "It is "}]
    with routes(tiny_model()) as server:
        assert server.prompt(chat, continue_final_message=True).endswith("assistant\nIt is ")
        assert server.prompt(chat).endswith("It is <|im_end|>\n<|im_start|>assistant\n")


def test_a_pydantic_model_with_formats_that_can_t_be_enforced_is_accepted():
    class Job(pydantic.BaseModel):
        tags: set[int]
        path: pathlib.Path
        id: pydantic.UUID4

    named = {"name": "Job", "schema": Job.model_json_schema()}
    with routes(tiny_model()) as server:
        wanted = {"type": "json_schema", "json_schema": named}
        assert server.message(ASKED, response_format=wanted, max_tokens=8)["content"] == '{"tags":'
        named["strict"] = True
        assert (
            server.chat(ASKED, 400, response_format=wanted)["error"]["param"] == "response_format"
        )


def test_a_billing_header_that_changes_is_no_miss():
    def ask(code):
        header = f"x-anthropic-billing-header: cc_version=2.1.1; cc_entrypoint=cli; cch={code};"
        blocks = [{"type": "text", "text": text} for text in (header, words(2, 300))]
        return server.post("/v1/messages", system=blocks, messages=ASKED, max_tokens=1)["usage"]

    with routes(tiny_model()) as server:
        assert ask("a5145")["input_tokens"] > 300
        assert ask("77b0c")["input_tokens"] == 1


def test_a_template_without_tools_refuses_them():
    with routes(tiny_model()) as server:
        error = server.chat(ASKED, 400, tools=TOOLS)["error"]
        assert error["param"] == "tools" and "has no tools" in error["message"]


def test_a_call_s_logprobs_include_its_markers():
    with routes(scripted_model(CALL, control=["<tool_call>"])) as server:
        (choice,) = server.chat(ASKED, tools=TOOLS, logprobs=True)["choices"]
        assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == CALL
        assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])


@needs_templates
def test_thoughts_that_a_new_question_strips_are_rewritten_history_and_no_change_of_tools():
    model = tiny_model(chat_template=source("Qwen3.5-4B"))
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    thought = {"role": "assistant", "reasoning_content": "Norway, I think.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "a", "content": words(1, 300)}
    chat = [user("Weather?"), thought, result]
    with routes(model) as server:
        server.chat(chat, tools=TOOLS, max_tokens=1)
        chat += [{"role": "assistant", "content": "Rain."}, user("And Bergen?")]
        found = server.post("/cache/lookup", messages=chat, tools=TOOLS)["diagnosis"]
    assert (found["cause"], found["message"]) == ("rewritten_history", 1)
