"""Recorded agent runs as an app edits them: with a clock, or with old tool results pruned."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Chat = list[dict[str, str]]
Edit = Callable[[Chat, int], Chat]  # takes the number of the request

_RESULT = "Tool result: "
_LEAST_LOOKUP = 500  # characters; a shorter result only confirms something


def recorded(log: Path) -> Iterator[Chat]:
    """For a template without tools: a call is part of a reply, and a result is a user's message."""

    def plain(message: Any) -> dict[str, str]:
        calls = (json.dumps(call["function"]) for call in message.get("tool_calls") or ())
        text = (message.get("content") or "") + "".join(calls)
        if message["role"] == "tool":
            return {"role": "user", "content": _RESULT + text}
        return {"role": message["role"], "content": text}

    for line in filter(str.strip, log.read_text("utf-8-sig").split("\n")):
        yield list(map(plain, json.loads(line)["messages"]))


def results_in(chat: Chat) -> list[int]:
    return [at for at, message in enumerate(chat) if message["content"].startswith(_RESULT)]


def with_a_clock(chat: Chat, number: int) -> Chat:
    """The runs' system prompt opens with the time. Its length changes too, so keys must turn."""
    minutes, seconds = divmod(47 * number, 60)
    time = f"{9 + number % 2}:{minutes % 60:02}:{seconds:02}"
    rules, count = re.subn(r"\d\d:\d\d:\d\d", time, chat[0]["content"], count=1)
    return [chat[0] | {"content": rules if count else f"It is {time}. {rules}"}, *chat[1:]]


def pruned(chat: Chat, number: int = 0, kept: int = 2) -> Chat:
    """All tool results are cleared but the last few."""
    cleared = set(results_in(chat)[:-kept])
    note = {"content": f"{_RESULT}[cleared]"}
    return [message | note if at in cleared else message for at, message in enumerate(chat)]


def calls_only(chats: Iterator[Chat], count: int, longest: int) -> Chat:
    """A run's opening, and then so many look-ups of any runs, each result cut to that length."""
    first = next(chats)
    steps = (
        [chat[at - 1], chat[at] | {"content": chat[at]["content"][:longest]}]
        for chat in itertools.chain([first], chats)
        for at in results_in(chat)
        if len(chat[at]["content"]) >= _LEAST_LOOKUP
    )
    return [*first[:2], *itertools.chain(*itertools.islice(steps, count))]


EDITS: dict[str, Edit] = {"a clock": with_a_clock, "pruned results": pruned}
