"""A trace in Mooncake's format: for each request its length, and an id for each block of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.core.tokens import Tokens
from llamaprefix.replay.files import json_values

MOST_BLOCKS = 2**15  # in one request


@dataclass(frozen=True, slots=True)
class Prompt:
    blocks: tuple[int, ...]  # each number stands for one whole prefix
    length: int
    seconds: float = 0.0


@dataclass(frozen=True)
class Trace:
    prompts: list[Prompt]
    block_tokens: int = 512

    def pages(self, prompt: Prompt) -> Tokens:
        """The prompt with each block as one page, which is the most that one span holds."""
        length = -(-prompt.length * BLOCK_TOKENS // self.block_tokens)
        return np.repeat(np.array(prompt.blocks, np.int32), BLOCK_TOKENS)[:length]

    def tokens(self, prompt: Prompt, of_pages: int) -> int:
        """The prompt's own tokens that so many tokens of its pages stand for."""
        return min(prompt.length, of_pages * self.block_tokens // BLOCK_TOKENS)

    def hit_rate(self, reused: list[int], start: int = 0, stop: int | None = None) -> float:
        """`reused` has the tokens that each prompt reused."""
        return sum(reused[start:stop]) / max(1, sum(p.length for p in self.prompts[start:stop]))


def read_trace(path: Path, block_tokens: int = 512) -> Trace:
    """Raises `ValueError` with the line and the cause."""
    numbers: dict[tuple[int, int], int] = {}
    prompts = []
    for place, record in json_values(path):
        length, ids, seconds = _fields(place, record, block_tokens)
        blocks, last = [], -1
        for each in ids:  # the same id after another prefix is another block
            blocks.append(last := numbers.setdefault((last, each), len(numbers)))
        prompts.append(Prompt(tuple(blocks), length, seconds))
    return Trace(prompts, block_tokens)


def _fields(place: str, record: Any, block_tokens: int) -> tuple[int, list[int], float]:
    if not isinstance(record, dict):
        raise ValueError(f"{place} must be an object with input_length and hash_ids")
    if "hash_ids" not in record and ("messages" in record or "prompt" in record):
        raise ValueError(f"{place} is a request, not a line of a trace; see `llamaprefix explain`")
    length, ids = record.get("input_length"), record.get("hash_ids")
    if type(length) is not int or length < 1:
        raise ValueError(f"{place}: input_length must be a whole number of at least 1")
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise ValueError(f"{place}: hash_ids must be a list of whole numbers")
    if len(ids) != (count := -(-length // block_tokens)):
        raise ValueError(
            f"{place} has {len(ids)} hash_ids, but {length} tokens make {count} blocks of "
            f"{block_tokens}; see --block-tokens"
        )
    if count > MOST_BLOCKS:
        raise ValueError(f"{place} has more than {MOST_BLOCKS:,} blocks")
    stamp = record.get("timestamp", 0)
    if type(stamp) not in (int, float) or not 0 <= stamp < 2**63:
        raise ValueError(f"{place}: timestamp must be a number of milliseconds")
    return length, ids, stamp / 1000
