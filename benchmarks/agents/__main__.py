"""Each agent takes three turns with a tool call each, the last of which reads an image."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import typer
from PIL import Image

from benchmarks import report
from benchmarks.agents.clients import AGENTS, Agent
from benchmarks.agents.stage import (
    TURNS,
    NotingService,
    Served,
    answering_model,
    model_for,
    serving,
)
from llamaprefix.engine.vocabulary import Vocabulary

_MODULES = Path(sys.prefix, "agents", "node_modules")
_NOTES = ("Apples keep until March.", "Pears ripen in a bowl.")
_SPARE_TOKENS = 64
_TURN_SECONDS = 600


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(AGENTS)}.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="dense or hybrid. Default: both.")] = None,
    shift_across_chats: Annotated[
        bool, typer.Option(help="Instead, start a chat in each of two folders, with that option.")
    ] = False,
) -> None:
    """Print the results as Markdown. The exit status is 1 if a target was missed."""
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        raise typer.BadParameter("agents call home, so run this through scripts/agents")
    cases = list(itertools.product(names or AGENTS, kind or ("dense", "hybrid")))
    raise typer.Exit(not (_in_two_folders if shift_across_chats else _three_turns)(cases))


def _in_two_folders(cases: list[tuple[str, str]]) -> bool:
    rows, least = [], 1.0
    for name, kind in cases:
        usage = _second_chat(AGENTS[name], kind)
        details, total = usage["prompt_tokens_details"], usage["prompt_tokens"]
        shares = [details[each] / total for each in ("cached_tokens", "shift_tokens")]
        rows.append([name, kind, f"{shares[0] - shares[1]:.1%}", f"{shares[0]:.1%}"])
        least = min(least, shares[0])
    report.table("A new chat in another folder", ["Agent", "Model", "Exact", "With moves"], rows)
    return report.target("The least reused", least, 0.9, at_least=True, unit="")


def _second_chat(agent: Agent, kind: str) -> dict[str, Any]:
    """The usage of its first main request. Both chats are answered at once, with no call."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(answering_model(kind), {"shift": "across_chats"}) as (url, service),
    ):
        (home := Path(scratch, "home")).mkdir()
        environment = agent.set_up(home, url) | {"HOME": str(home)}
        for folder, turn in zip(("project", "another-project"), TURNS, strict=False):
            service.served.clear()
            _fill(project := Path(scratch, folder))
            _say([*agent.first, turn.question], project, environment)
        usage = max(service.served, key=lambda each: len(each.query.tools or ())).usage
        assert usage is not None
        return usage


def _three_turns(cases: list[tuple[str, str]]) -> bool:
    real = Vocabulary.from_file(Path(sys.prefix, "vocabulary.gguf"))
    rows, worst = [], 0
    for name, each in cases:
        agent = AGENTS[name]
        version = json.loads((_MODULES / agent.package / "package.json").read_bytes())["version"]
        run = _run(agent, each)
        n_first = len(real.tokenize(run.first_prompt))
        rows.append([name, version, each, n_first, f"{run.reused:.1%}", max(run.beyond)])
        worst = max(worst, *run.beyond)
    columns = ["Agent", "Version", "Model", "First prompt", "Reused later", "Most beyond the new"]
    report.table("Coding agents", columns, rows)
    return report.target("Tokens decoded beyond the new messages", worst, _SPARE_TOKENS, unit="")


class _Run(NamedTuple):
    first_prompt: bytes
    reused: float  # the share of the later prompts
    beyond: list[int]  # for each of those, the tokens decoded beyond its new messages


def _run(agent: Agent, kind: str) -> _Run:
    with tempfile.TemporaryDirectory() as scratch:
        home, project = Path(scratch, "home"), Path(scratch, "project")
        files = _fill(project)
        calls = [*map(agent.read, files[:2]), agent.look(files[2])]
        with serving(model_for(kind, calls), {}) as (url, service):
            home.mkdir()
            environment = agent.set_up(home, url) | {"HOME": str(home)}
            for number, turn in enumerate(TURNS):
                command = [*(agent.later if number else agent.first), turn.question]
                if turn.answer not in (output := _say(command, project, environment)):
                    raise RuntimeError(f"{command[0]} did not finish turn {number + 1}:\n{output}")
                service.wait_until_idle()  # as while a person reads the answer
            first, *later = _main_requests(service)
            prompt_tokens = sum(each.usage["prompt_tokens"] for each in later if each.usage)
            return _Run(
                service.prompt_of(first.query),
                1 - sum(each.decoded for each in later) / prompt_tokens,
                [each.decoded - service.new_tokens(each.query) for each in later],
            )


def _fill(project: Path) -> list[Path]:
    project.mkdir()
    files = [project / name for name in ("alpha.txt", "bravo.md", "chart.png")]
    for path, text in zip(files, _NOTES, strict=False):
        path.write_text(text)
    Image.new("RGB", (64, 64), "red").save(files[-1])
    return files


def _say(command: list[str], folder: Path, environment: dict[str, str]) -> str:
    node = Path(shutil.which("node") or "").parent
    path = os.pathsep.join(map(str, [_MODULES / ".bin", node, os.defpath]))
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment | {"PATH": path, "PWD": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TURN_SECONDS,
    )
    return done.stdout + done.stderr


def _main_requests(service: NotingService) -> list[Served]:
    """Those of the chat itself, and not for a title. Its tools must really have run."""
    tools = max((each.query.tools or [] for each in service.served), key=len)
    requests = [each for each in service.served if each.query.tools == tools]
    last = requests[-1].query
    results = json.dumps([each for each in last.messages or () if each["role"] == "tool"])
    if not (last.has_images and all(note in results for note in _NOTES)):
        raise RuntimeError(f"the tools' results are not all in the last request: {results}")
    if len(requests) != 2 * len(TURNS):
        raise RuntimeError(f"the chat took {len(requests)} requests")
    return requests


if __name__ == "__main__":
    typer.run(main)
