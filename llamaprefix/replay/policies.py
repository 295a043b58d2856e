"""The tokens that each prompt of a trace reuses: under our policy, LRU, and the best possible."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator

from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.replay.null import TokenCache
from llamaprefix.replay.trace import Trace


def token_cache(trace: Trace, capacity: int) -> TokenCache:
    longest = max(len(prompt.blocks) for prompt in trace.prompts) * BLOCK_TOKENS
    return TokenCache(capacity * BLOCK_TOKENS // trace.block_tokens, longest)


def ours(trace: Trace, capacity: int) -> list[int]:
    cache = token_cache(trace, capacity)
    return [trace.tokens(prompt, cache.serve(trace.pages(prompt))) for prompt in trace.prompts]


def least_recently_used(trace: Trace, capacity: int) -> list[int]:
    used = ([number] * len(prompt.blocks) for number, prompt in enumerate(trace.prompts))
    return list(_by_priority(trace, capacity, used))


def best_possible(trace: Trace, capacity: int) -> list[int]:
    """Evict the block whose next use is furthest away, which takes knowledge of the future."""
    following: dict[int, int] = {}
    soonest = []
    for number, prompt in reversed(list(enumerate(trace.prompts))):
        soonest.append([-following.get(block, len(trace.prompts)) for block in prompt.blocks])
        following |= dict.fromkeys(prompt.blocks, number)
    return list(_by_priority(trace, capacity, reversed(soonest)))


def _by_priority(trace: Trace, capacity: int, priorities: Iterable[list[int]]) -> Iterator[int]:
    """Evicts the lowest priority, and of equals the deepest block."""
    held: dict[int, tuple[int, int, int, int]] = {}
    heap: list[tuple[int, int, int, int]] = []
    size, used = trace.block_tokens, 0
    for prompt, of_blocks in zip(trace.prompts, priorities, strict=True):
        missing = (depth for depth, block in enumerate(prompt.blocks) if block not in held)
        yield min(prompt.length, size * next(missing, len(prompt.blocks)))
        for depth, (block, priority) in enumerate(zip(prompt.blocks, of_blocks, strict=True)):
            tokens = min(size, prompt.length - depth * size)
            used += tokens - (held[block][-1] if block in held else 0)
            held[block] = priority, -depth, block, tokens
            heapq.heappush(heap, held[block])
        while used > capacity:
            _, _, block, tokens = entry = heapq.heappop(heap)
            if held.get(block) is entry:
                used -= held.pop(block)[-1]
