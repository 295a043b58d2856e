"""Recognising a request as a recent chat that has lost a middle part, or goes on after one.

Shifted state still carries traces of the text that was cut, so it must serve no other chat. A
request counts as the same chat only if it has *all* the rest of that chat's last prompt.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from llamaprefix.core import images
from llamaprefix.core.branch import Handle
from llamaprefix.core.plan import Cutout
from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens, common_prefix

LEAST_SHIFT = 48  # a shorter gain may be chance, and isn't worth an approximate answer
_REMEMBERED = 1024
_UNSTABLE = 16  # the end of a prompt, which a template may rewrite once it is history
_ANCHOR = 16
_MOST_PLACES = 64  # bounds the search in text that repeats itself


@dataclass(frozen=True)
class _Prompt:
    tip: Span
    length: int  # without the unstable end
    anchor: bytes  # its last tokens


@dataclass(frozen=True)
class Lineage:
    """The most that a request can reuse as the next turn of a recent chat."""

    length: int = 0
    keys: tuple[int, ...] = ()
    cutout: Cutout | None = None


class RecentChats:
    def __init__(self) -> None:
        self._prompts: deque[_Prompt] = deque(maxlen=_REMEMBERED)

    def remember(self, handle: Handle) -> None:
        tip, length = handle.tip, handle.prompt_length - _UNSTABLE
        if tip is None or tip.removed or not _ANCHOR <= length <= tip.end:
            return
        if not images.has_any(path := tip.path_tokens()):  # a chat with one is never shifted
            tip.sealed = True
            self._prompts.appendleft(
                _Prompt(tip, length, path[length - _ANCHOR : length].tobytes())
            )

    def purge(self) -> None:
        """Let go of the tokens of prompts that have left the tree."""
        self._prompts = deque(filter(_held_tip, self._prompts), _REMEMBERED)

    def lineage(self, namespace: str, tokens: Tokens, limit: int, exact: int) -> Lineage:
        """How to reuse more than the `exact` tokens that match, and at most `limit`."""
        best = Lineage(exact)
        text = tokens.tobytes()
        for prompt in self._prompts:
            if prompt.tip.namespace != namespace or prompt.anchor not in text:
                continue
            if (tip := _held_tip(prompt)) is None:
                continue
            path = tip.path_tokens()
            keys = tuple(span.key for span in tip.ancestry() if span.key < 0)
            start = common_prefix(path, tokens)
            if start >= prompt.length:
                # No shift is needed. On a tie this beats one, which would add error.
                if keys and min(start, limit) + (best.cutout is not None) > best.length:
                    best = Lineage(min(start, limit), keys)
                if limit - start < LEAST_SHIFT:
                    break
                continue
            for end in itertools.islice(_anchor_ends(text, prompt), _MOST_PLACES):
                gap = prompt.length - end
                reach = start + common_prefix(path[start + gap :], tokens[start:])
                length = min(reach, limit)
                if (
                    reach >= end
                    and length > best.length
                    and length >= max(start, exact) + LEAST_SHIFT
                ):
                    best = Lineage(length, keys, Cutout(path[: length + gap], keys, start, gap))
        return best


def _held_tip(prompt: _Prompt) -> Span | None:
    """What is left of the prompt and its reply, if that is at least the prompt."""
    tip = next((span for span in prompt.tip.ancestry() if not span.removed), None)
    return tip if tip is not None and tip.end >= prompt.length else None


def _anchor_ends(text: bytes, prompt: _Prompt) -> Iterator[int]:
    """The positions before the prompt's own end at which its anchor ends in `text`, last first."""
    stop = 4 * (prompt.length - 1)
    while (offset := text.rfind(prompt.anchor, 0, stop)) >= 0:
        if offset % 4 == 0:
            yield offset // 4 + _ANCHOR
        stop = offset + len(prompt.anchor) - 1
