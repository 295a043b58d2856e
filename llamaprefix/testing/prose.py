"""Seeded filler text that reads like notes, for the demo and the benchmark."""

from __future__ import annotations

import random
from collections.abc import Callable

_THINGS = ("boiler", "garden", "invoice", "ladder", "roof", "server", "ticket", "van", "window")
_DEEDS = ("checked", "cleaned", "delayed", "measured", "moved", "ordered", "painted", "repaired")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def prose(seed: object, tokens: int, count: Callable[[str], int]) -> str:
    """Whole sentences, of about `tokens` tokens in all as `count` measures them."""
    rng = random.Random(repr(seed))
    sentences: list[str] = []
    while tokens > 0:
        thing, deed, day = (rng.choice(words) for words in (_THINGS, _DEEDS, _DAYS))
        sentences.append(f"Note {rng.randrange(100, 1000)}: the {thing} was {deed} on {day}.")
        tokens -= count(" " + sentences[-1])
    return " ".join(sentences)
