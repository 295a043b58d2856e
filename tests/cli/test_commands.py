import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from llamaprefix.cli import app
from llamaprefix.testing import tiny_model
from tests.support import Meter, ask, text


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_the_demo_shows_that_returning_users_decode_little():
    command = [sys.executable, "-m", "llamaprefix", "demo", "--tiny"]
    shown = subprocess.check_output(command, text=True)
    counts = re.search(r"([\d,]+) tokens decoded instead of ([\d,]+)", shown).groups()
    ours, stock = (int(count.replace(",", "")) for count in counts)
    assert 8 * 20 < ours < stock / 10
    moved, cold = re.search(r"shift=True: (\d+) tokens decoded, from (\d+)", shown).groups()
    assert int(moved) < int(cold) / 5


@pytest.mark.parametrize("command", ["demo", "inspect"])
def test_a_file_that_is_no_model_is_one_line_of_error(tmp_path, command):
    path = tmp_path / "[bold]notes\x1b.gguf"
    path.write_text("not a model")
    result = run(command, path)
    assert (result.exit_code, "Failed to load model" in result.output) == (1, True)
    assert "[bold]notes\\x1b.gguf" in result.output
    assert "no such file" in run(command, tmp_path / "missing.gguf").output


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("dense", ["dense", "1.0 kB", "none are needed", "Shift yes"]),
        ("swa", ["window of 32", "524 bytes", "16.8 kB", "Shift yes"]),
        ("recurrent", ["recurrent", "token 0 bytes", "19.5 kB", "Shift no: its state"]),
        ("qwen35", ["hybrid", "Shift yes"]),
    ],
)
def test_inspect_names_the_memory_and_its_costs(kind, expected):
    shown = " ".join(run("inspect", tiny_model(kind)).output.split())
    assert [fact for fact in expected if fact not in shown] == []


def test_a_budget_holds_as_many_tokens_as_inspect_says(load):
    shown = run("inspect", tiny_model(), "--ram", "2MiB").output
    tokens = int(re.search(r"holds +([\d,]+)", shown)[1].replace(",", ""))
    llm = load(cache={"ram": "2MiB"}, n_ctx=2048)
    ask(llm, text(0, tokens - 5), max_tokens=1)
    ask(llm, text(1, 5))
    stats = llm.prefix_cache.stats()
    assert stats.memory_bytes > 0.99 * stats.memory_capacity
    assert llm.prefix_cache.lookup(text(0, tokens)).cached_tokens == tokens - 5


def test_a_bad_budget_is_named():
    assert "--ram must be" in run("inspect", tiny_model(), "--ram", "lots").output


def test_the_plan_is_shown_without_reading_any_weights():
    with Meter() as meter:
        shown = " ".join(run("inspect", tiny_model(), "--plan", "--n-ctx", 512).output.split())
    assert "Runs on the CPU Context 512 tokens" in shown
    assert meter.decoded == 0 and "Per token" not in shown
