import contextlib
import json
import sqlite3

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from llamaprefix.cli import app
from llamaprefix.cli.prompt_files import read_entries
from llamaprefix.testing import tiny_model
from tests.support import ask, system, user, words

RULES = "Be brief.\nBe kind.\n" + words(0, 200)
CHAT = [system(RULES)]


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture
def warm(tmp_path):
    def warm(name, content, *options, kind="dense"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return run(
            "warm", tiny_model(kind), tmp_path / name, "--directory", tmp_path / "kv", *options
        )

    return warm


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rules.txt", RULES),
        ("windows.txt", "\ufeff" + RULES.replace("\n", "\r\n")),
        ("messages.json", json.dumps(CHAT)),
        ("LIST.JSON", "\ufeff" + json.dumps([{"messages": [user("Hi")]}, CHAT], indent=2)),
        ("log.jsonl", f"\r\n{json.dumps({'messages': CHAT, 'tools': None})}\r\n\r\n"),
    ],
    ids=lambda value: value[:13],
)
def test_a_warmed_directory_serves_the_first_request(warm, load, tmp_path, kind, name, content):
    assert warm(name, content, "--system", "--namespace", "a", kind=kind)[0] == 0
    llm = load(kind, {"directory": tmp_path / "kv"}).with_cache(namespace="a")
    assert ask(llm, [*CHAT, user("Why?")]).report.disk_tokens > len(RULES)
    assert "0 of them new" in warm(name, content, "--system", "--namespace", "a", kind=kind)[1]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.jsonl", json.dumps(CHAT) + "\n{oops", [], "line 2 is not valid JSON"),
        ("a.json", '[{"role": "user", "content": "a"}, 5]', [], "item 2 must be an object"),
        ("a.json", '[{"role": "user", "content": 5}]', [], "a.json, item 1: "),
        ("a.json", "[" * 100_000, [], "nested too deeply"),
        ("a.txt", "hello".encode("utf-16"), [], "save it as UTF-8"),
        ("a.txt", " \n", [], "is empty"),
        ("a.txt", "a" * 300, ["--n-ctx", 256], "exceed context window"),
        (
            "a.json",
            json.dumps([[user(c * 200)] for c in "ab"]),
            ["--disk", "400KB"],
            "does not fit",
        ),
        ("a.txt", "a" * 300, ["--disk", "100KB"], "does not fit"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_warmed_is_named_with_the_cause(warm, name, content, options, cause):
    code, output = warm(name, content, *options)
    assert (code, cause in output, name in output) == (1, True, True)


values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "messages", "tools"]), inner)
    ),
    max_leaves=12,
)


@settings(
    derandomize=True,
    database=None,
    max_examples=300,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.binary() | values.map(lambda v: json.dumps(v).encode()),
    st.sampled_from(["json", "jsonl", "txt"]),
)
def test_any_file_gives_prompts_or_an_error_that_names_it(tmp_path, content, suffix):
    path = tmp_path / f"input.{suffix}"
    path.write_bytes(content)
    try:
        outcome = [entry.place for entry in read_entries(path, as_system=False) if entry.prompt]
    except ValueError as error:
        outcome = [str(error)]
    assert outcome and all(line.startswith(str(path)) for line in outcome)


def test_list_verify_and_prune(warm, tmp_path):
    store = tmp_path / "kv"
    warm("a.txt", words(0, 600))
    listed = run("store", "list", store)[1]
    assert "tiny-llama" in listed and " 1 600 0 " in listed
    assert run("store", "verify", store) == (0, "All is sound.")

    last = min(store.rglob("*.state"), key=lambda path: path.stat().st_size)
    last.write_bytes(last.read_bytes()[:-1])
    code, output = run("store", "verify", store)
    assert (code, f"{last} is damaged" in output) == (1, True)
    assert run("store", "prune", store)[0] == run("store", "verify", store)[0] == 0
    assert " 1 512 0 " in run("store", "list", store)[1]

    assert run("store", "prune", store, "--disk", "0")[0] == 0
    assert (run("store", "list", store)[1], list(store.rglob("*.state"))) == (
        "The store is empty.",
        [],
    )


@pytest.mark.parametrize("command", ["list", "verify", "prune"])
def test_a_folder_that_is_no_store_is_left_as_it_is(tmp_path, command):
    code, output = run("store", command, tmp_path)
    assert (code, "holds no store" in output, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.heals
@pytest.mark.parametrize(
    ("damage", "left"), [("total SET bytes = 1", 3), ("objects SET start = 7", 0)]
)
def test_verify_only_reports_a_damaged_index_and_prune_mends_it(warm, tmp_path, damage, left):
    warm("a.txt", words(0, 600))
    store, index = tmp_path / "kv", tmp_path / "kv" / "llamaprefix-v1" / "index.sqlite3"
    with contextlib.closing(sqlite3.connect(index)) as db, db:
        db.execute(f"UPDATE {damage}")
    damaged = index.read_bytes()
    assert (run("store", "verify", store)[0], index.read_bytes()) == (1, damaged)
    assert run("store", "prune", store)[0] == run("store", "verify", store)[0] == 0
    assert len(list(store.rglob("*.state"))) == left
