import json
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest
from typer.testing import CliRunner

from llamaprefix.cli import app
from llamaprefix.replay.log import read_log
from llamaprefix.testing import KINDS, tiny_model
from tests.cache.test_reuse import THINKING
from tests.insight.test_causes import TOOLS, WITH_TOOLS
from tests.support import Meter, system, user, words


def transcripts(clock=False):
    for seed in range(1, 5):
        chat = [system((f"It is 10:{seed}{seed}. " if clock else "") + words(0, 300))]
        for turn in range(3):
            reply = {"role": "assistant", "content": words(seed + 10 * turn + 5, 30)}
            chat += [user(words(seed + 10 * turn, 40)), reply]
        yield chat


def requests(clock=False):
    return [{"messages": chat[:end]} for end in (2, 4, 6) for chat in transcripts(clock)]


def jsonl(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


@pytest.fixture
def explain(tmp_path):
    def explain(data, *options, name="log.jsonl", model=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        arguments = ["explain", tmp_path / name, "--model", model or tiny_model(), *options]
        return CliRunner().invoke(app, list(map(str, arguments)))

    return explain


@pytest.mark.parametrize("kind", KINDS)
def test_the_prediction_is_what_a_real_run_gets(explain, load, kind):
    llm, prompts = load(kind), 0
    with Meter() as meter:
        for request in requests():
            prompts += llm.create_chat_completion(**request, max_tokens=1)["usage"]["prompt_tokens"]
    run = explain(jsonl(requests()), "--json", "--n-ctx", llm.n_ctx(), model=tiny_model(kind))
    result = json.loads(run.stdout)
    assert (result["requests"], result["prompt_tokens"]) == (12, prompts)
    assert result["cached_tokens"] == pytest.approx(prompts - meter.decoded, rel=0.01)
    assert {each["cause"] for each in result["findings"]} <= {"no_checkpoint"}


def test_a_clock_is_the_first_finding_and_fails_the_minimum(explain):
    assert explain(jsonl(requests()), "--min-hit-rate", 0.75).exit_code == 0
    result = explain(jsonl(requests(clock=True)), "--min-hit-rate", 0.75)
    assert result.exit_code == 3 and "below 0.75" in result.stderr
    assert "tokens lost in 3 requests: in message 0 ('system'), a value changes" in result.stdout
    assert "10:22" in result.stdout and "log.jsonl, line 2" in result.stdout


def test_causes_are_ranked_by_tokens_lost(explain):
    log = jsonl(requests(clock=True))
    findings = json.loads(explain(log, "--json", "--capacity-tokens", 500).stdout)["findings"]
    assert [each["cause"] for each in findings] == ["evicted", "changing_value"]


def test_logged_replies_count_as_cached(explain):
    whole = jsonl({"messages": chat} for chat in transcripts())
    paired = jsonl(
        {"request": {"messages": chat[:end]}, "response": {"choices": [{"message": chat[end]}]}}
        for chat in transcripts()
        for end in (2, 4, 6)
    )
    options = "--json", "--no-lookahead"
    runs = (explain(whole, *options, "--transcripts"), explain(paired, *options))
    without = json.loads(explain(jsonl(requests()), *options).stdout)["cached_tokens"]
    assert [json.loads(run.stdout)["cached_tokens"] for run in runs] == [without + 8 * 30] * 2
    rewritten = explain(
        paired, "--json", "--no-lookahead", model=tiny_model(chat_template=THINKING)
    )
    assert json.loads(rewritten.stdout)["findings"][0]["cause"] == "rewritten_history"


@pytest.mark.parametrize(
    "response",
    [
        "Yes",
        {"role": "assistant", "content": "Yes"},
        {"status_code": 200, "body": {"choices": [{"text": "Yes"}]}},
    ],
    ids=["text", "message", "batch"],
)
def test_a_reply_as_people_log_it(explain, response):
    result = explain(jsonl([{"prompt": ["So? "], "response": response}, {"prompt": "So? Yes!"}]))
    assert "Reused 7 of 12" in result.stdout and "no replies" not in result.stderr


def test_what_the_prediction_could_not_see_is_said(explain):
    log = jsonl([{"messages": [user("Hi")], "tools": TOOLS}])
    assert all(note in explain(log).stderr for note in ("no replies", "ignores tools"))
    assert "tools" not in explain(log, model=tiny_model(chat_template=WITH_TOOLS)).stderr


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("log.jsonl", "\ufeff" + jsonl(requests()).replace("\n", "\r\n\r\n")),
        ("LOG.JSON", "\ufeff\n" + json.dumps(requests(), indent=2)),
        ("log.json", jsonl(requests())),
        ("app.log", json.dumps(requests(), indent=2)),
        ("batch.txt", jsonl({"custom_id": "1", "body": each} for each in requests())),
        ("log.json", json.dumps([each | {"seed": 2**64, "top_p": 0.5} for each in requests()])),
        ("log.jsonl", jsonl({"request": {"body": json.dumps(each)}} for each in requests())),
        ("log.jsonl", jsonl(each["messages"] for each in requests())),
    ],
    ids=["windows", "array", "lines", "misnamed", "batch", "numbers", "proxy", "bare"],
)
def test_a_log_as_people_save_it(explain, name, data):
    assert explain(data, "--json", name=name).stdout == explain(jsonl(requests()), "--json").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("7", "'messages' or 'prompt'"),
        ('{"messages": [{"content": "Hi"}]}', "'role'"),
        ('{"messages": [{"role": "user", "content": [7]}]}', "message 0"),
        ('{"messages": [{"role": "user", "content": 7}]}', "str"),
        ('{"messages": [{"role": "assistant", "tool_calls": "#"}]}', "message 0"),
        ('{"prompt": [999]}', "out of range"),
        ('{"prompt": "a", "tools": 1}', "'tools'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_by_its_number(explain, line, cause):
    result = explain(f'{{"prompt": "a"}}\n\n{line}\n')
    assert result.exit_code == 1 and "line 3" in result.stderr and cause in result.stderr


@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
def test_other_encodings_and_empty_files_are_named(explain, name):
    assert "UTF-8" in explain(jsonl(requests()).encode("utf-16"), name=name).stderr
    assert "empty" in explain(" \n", name=name).stderr


@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
def test_a_log_is_streamed(tmp_path, name):
    entries = [{"prompt": "a" * 1000}] * 5000
    (tmp_path / name).write_text(json.dumps(entries) if name == "log.json" else jsonl(entries))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_log(tmp_path / name, transcripts=False)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def in_protocol(protocol, rules, question):
    function = {"name": "f", "description": "Does it."}
    call, schema = {"name": "f", "arguments": '{"a": 1}'}, {"type": "object"}
    if protocol == "messages":
        use = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": "Done"}
        return {
            "system": [{"type": "text", "text": rules}],
            "messages": [user(question), {"role": "assistant", "content": [use]}, user([result])],
            "tools": [function | {"input_schema": schema}],
        }
    if protocol == "responses":
        result = {"type": "function_call_output", "call_id": "c", "output": "Done"}
        return {
            "instructions": rules,
            "input": [user(question), {"type": "function_call", "call_id": "c", **call}, result],
            "tools": [function | {"type": "function", "parameters": schema}],
        }
    calling = {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]}
    result = {"role": "tool", "tool_call_id": "c", "content": "Done"}
    return {
        "messages": [system(rules), user(question), calling, result],
        "tools": [{"type": "function", "function": function | {"parameters": schema}}],
    }


def test_a_clock_is_found_alike_in_all_three_protocols(explain):
    results = []
    for protocol in ("chat", "messages", "responses"):
        log = [in_protocol(protocol, f"{n}:00. {words(0, 900)}", "Why?") for n in range(8)]
        results.append(json.loads(explain(jsonl(log), "--json").stdout))
    assert results[0] == results[1] == results[2]
    assert results[0]["hit_rate"] < 0.02 and results[0]["findings"][0]["cause"] == "changing_value"


@pytest.mark.parametrize(
    "response",
    [
        {"content": [{"type": "thinking"}, {"type": "text", "text": "Yes"}]},
        {"output": [{"type": "reasoning"}, {"content": [{"type": "output_text", "text": "Yes"}]}]},
    ],
    ids=["messages", "responses"],
)
def test_a_reply_in_another_protocol(explain, response):
    result = explain(jsonl([{"prompt": "So? ", "response": response}, {"prompt": "So? Yes!"}]))
    assert "Reused 7 of 12" in result.stdout


@pytest.mark.parametrize(
    ("line", "status"), [('{"event": "start"}', 0), ("[INFO] started", 0), ('{"prompt": "a', 1)]
)
def test_the_run_goes_on_past_a_foreign_or_damaged_line(explain, line, status):
    result = explain(f"{line}\n{jsonl(requests())}")
    assert result.exit_code == status and "line 1" in result.stderr
    assert "in 12 requests" in result.stdout


@pytest.mark.parametrize("write", [jsonl, partial(json.dumps, indent=1)], ids=["lines", "array"])
def test_a_log_comes_through_a_pipe(explain, write):
    command = [
        sys.executable,
        "-m",
        "llamaprefix",
        "explain",
        "-",
        "--model",
        tiny_model(),
        "--json",
    ]
    piped = subprocess.run(command, input=write(requests()), capture_output=True, text=True)
    assert piped.stdout == explain(jsonl(requests()), "--json").stdout


def test_what_lookahead_removes_is_no_loss_and_the_template_is_the_server_s(explain, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(THINKING)
    log = jsonl({"messages": chat} for chat in transcripts())
    options = "--json", "--transcripts", "--chat-template-file", template
    ahead, plain = (json.loads(explain(log, *options, *o).stdout) for o in ([], ["--no-lookahead"]))
    assert not ahead["findings"] and plain["findings"][0]["cause"] == "rewritten_history"
    assert ahead["cached_tokens"] >= plain["cached_tokens"] + 8 * 30
