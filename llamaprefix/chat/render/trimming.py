"""Choosing the messages that a chat loses when it no longer fits.

Cuts lie on a grid of half a context, measured from the chat's first message. The grid stays put
as the chat grows, so the same cut serves many turns, and those are exact hits.
"""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Messages = Sequence[Mapping[str, Any]]

_INSTRUCTIONS = ("system", "developer")
_RESULTS = ("tool", "function")
_MESSAGE_TOKENS = 6  # roughly what a template puts round a message


def messages_to_drop(
    messages: Messages,
    n_ctx: int,
    max_tokens: int | None,
    *,
    prompt_size: Callable[[tuple[int, ...]], int],
    text_size: Callable[[str], int],
) -> tuple[int, ...]:
    """Their indices. `prompt_size` gives the exact length of the prompt without some."""
    reply = min(max_tokens, n_ctx // 2) if max_tokens and max_tokens > 0 else n_ctx // 4
    if prompt_size(()) + reply <= n_ctx:
        return ()

    roles = [message.get("role") for message in messages]
    first = next((i for i, role in enumerate(roles) if role not in _INSTRUCTIONS), len(roles))
    questions = [i for i, role in enumerate(roles) if role == "user"]
    last_question = questions[-1] if questions else first - 1
    # Past the last question, as in a long agent run, that question stays and later calls go.
    calls = [i for i in range(last_question + 2, len(roles)) if roles[i] not in _RESULTS]
    cuts = [i for i in questions if i > first] + calls
    if not cuts:
        return ()

    def dropped(cut: int) -> tuple[int, ...]:
        return tuple(i for i in range(first, cut) if i != last_question)

    sizes = (text_size(_text(message)) + _MESSAGE_TOKENS for message in messages)
    offsets = [0, *itertools.accumulate(sizes)]
    step = max(1, (n_ctx - offsets[first]) // 2)
    lines = {(offsets[cut] - offsets[first]) // step: cut for cut in reversed(cuts)}
    coarse = sorted(cut for line, cut in lines.items() if line)
    tried = coarse + [cut for cut in cuts if cut > max(coarse, default=0)]
    best = bisect.bisect_left(
        tried, True, key=lambda cut: prompt_size(dropped(cut)) + reply <= n_ctx
    )
    return dropped(tried[min(best, len(tried) - 1)])


def _text(message: Mapping[str, Any]) -> str:
    parts = (message.get(key) for key in ("content", "tool_calls", "function_call"))
    return "".join(p if isinstance(p, str) else json.dumps(p, default=str) for p in parts if p)
