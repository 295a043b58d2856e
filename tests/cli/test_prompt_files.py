"""Chats and templates are read in the forms that people have them."""

import json

import pytest

from llamaprefix.cli.prompt_files import read_entries, read_template
from llamaprefix.testing import tiny_model
from tests.cli.test_commands import run
from tests.support import ask, system, user, words

TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
CHAT = [system(words(0, 100)), user("Hi"), {"role": "assistant", "content": "Hello"}, user("So?")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
TURNS = [{"from": SPEAKERS[each["role"]], "value": each["content"]} for each in CHAT]
FILES = {
    "sharegpt.json": [{"id": "a", "conversations": TURNS}],
    "factory.jsonl": {"system": CHAT[0]["content"], "conversations": TURNS[1:]},
    "batch.jsonl": {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": CHAT}},
    "anthropic.json": {"system": CHAT[0]["content"], "messages": CHAT[1:]},
    "bare.JSON": CHAT,
}


@pytest.mark.parametrize("name", FILES)
def test_one_reader_takes_a_chat_for_every_command(tmp_path, load, name):
    (path := tmp_path / name).write_text(
        json.dumps(FILES[name]) + "\n", "utf-8-sig", newline="\r\n"
    )
    (shared,) = read_entries(path, as_system=True)
    assert shared.prompt == CHAT
    assert "in 1 request" in run("explain", path, "--model", tiny_model()).stdout
    assert run("warm", tiny_model(), path, "--directory", tmp_path / "kv").exit_code == 0
    assert ask(load(cache={"directory": tmp_path / "kv"}), CHAT).decoded <= len(
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", {"bos_token": "<s>", "chat_template": TEMPLATE}),
        ("named.json", {"chat_template": [{"name": "default", "template": TEMPLATE}]}),
        ("renamed.txt", {"chat_template": TEMPLATE}),
    ],
)
def test_a_template_is_found_in_a_tokenizer_s_json(tmp_path, name, content):
    (tmp_path / name).write_text(json.dumps(content, indent=2), "utf-8-sig", newline="\r\n")
    assert read_template(tmp_path / name) == TEMPLATE


def test_a_template_is_found_in_another_model():
    assert read_template(tiny_model(chat_template=TEMPLATE)) == TEMPLATE


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"bos_token": "<s>"}', "has no chat_template"), ("{{ .Prompt }}", "Ollama")],
)
def test_a_file_that_has_no_template_says_so(tmp_path, content, cause):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_template(tmp_path / "file")
