"""The traffic."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.script import QUESTION_TOKENS, Request, Script


def interleaved(
    script: Script,
    rules: int = 0,
    opening: int = 1250,
    turns: int = 4,
    users: int = 4,
    length: int = 0,
) -> Iterator[Request]:
    """The users take turns."""
    chats: list[list[Any]] = [
        [script.message("system", "rules", rules)] if rules else [] for _ in range(users)
    ]
    for turn in range(turns):
        for user, chat in enumerate(chats):
            tokens = QUESTION_TOKENS if turn else opening
            yield script.turn(chat, (user, turn), tokens, timed=turn > 0, length=length)


def side_requests(script: Script) -> Iterator[Request]:
    """One long chat, with a short request for a title after every turn."""
    chat: list[Any] = []
    for turn in range(9):
        yield script.turn(chat, turn, QUESTION_TOKENS if turn else 1250, timed=turn > 0)
        title = [{"role": "system", "content": "Write a title for these notes."}]
        yield script.turn(title, ("title", turn), 60, timed=turn > 0)


def agents(script: Script, log: Path, runs: int = 3, steps: int = 5) -> Iterator[Request]:
    """Recorded runs advance in turn. What the agent said is replaced by the script's replies."""
    lines = log.read_text("utf-8-sig").split("\n")
    recorded = [iter(json.loads(line)["messages"]) for line in filter(str.strip, lines)][:runs]
    chats: list[list[Any]] = [[] for _ in recorded]
    for step in range(steps):
        for run, (chat, messages) in enumerate(zip(chats, recorded, strict=True)):
            for message in messages:
                if message["role"] == "assistant":
                    yield script.answer(chat, (run, step), timed=bool(run or step))
                    break
                role = "system" if message["role"] == "system" else "user"
                chat.append({"role": role, "content": message["content"]})


def edits(script: Script) -> Iterator[Request]:
    """Regenerate the last reply, edit an early question, then go back to the first branch."""
    chat: list[Any] = []
    for turn in range(4):
        yield script.turn(chat, turn, 100 if turn else 700, timed=False)
    for again in range(6):
        del chat[-1]
        yield script.answer(chat, ("again", again))
        yield script.turn(chat[:2], ("edit", again))
        yield script.turn(chat, ("more", again))


def no_reuse(script: Script, count: int = 17, tokens: int = 400) -> Iterator[Request]:
    """Prompts that share only the template's first tokens."""
    for index in range(count):
        yield script.turn([script.message("system", index, tokens)], index, timed=index > 0)


def dropping(script: Script, turns: int, limit: int) -> Iterator[Request]:
    """One chat, whose app drops the oldest turns so that the prompt stays within `limit`."""
    chat: list[Any] = [script.message("system", "rules", 100)]
    for turn in range(turns):
        question = script.message("user", turn, QUESTION_TOKENS)
        while len(script.render([*chat, question])) > limit:
            del chat[1:3]
        yield script.turn(chat, turn)


def trimmed(script: Script) -> Iterator[Request]:
    """A chat of eight turns that loses its oldest turn with every new one."""
    chat: list[Any] = [script.message("system", "rules", 100)]
    for turn in range(7):
        script.turn(chat, turn)
    for turn in range(7, 24):
        yield script.turn(chat, turn, timed=turn > 7)
        del chat[1:3]
