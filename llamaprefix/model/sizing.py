"""Dividing free memory among the context, the pool and the mirror. All sizes are in cells."""

from __future__ import annotations

from typing import NamedTuple

AGENT_CONTEXT = 32_768  # holds a coding agent's first prompt, and about as much again of its work
_LEAST_CONTEXT = 8192
_MOST_ON_CPU, _MOST_ON_GPU = 65_536, 262_144  # of a pool that is larger than its context
_MOST_MIRRORED, _LEAST_STREAM = 4, 1024
_PADDING = 256


class Sizes(NamedTuple):
    n_ctx: int
    pool: int
    mirrored: int  # how many sequences the mirror has
    stream: int  # the cells of each


def default_context(spare: int, trained: int, *, has_mirror: bool) -> int:
    """As much of the trained length as `spare` cells of memory allow.

    An agent's context may take two thirds of them. A longer one stays within a half, and leaves
    the mirror as much as it takes beyond an agent's.
    """
    half = spare // 2
    longer = (half + AGENT_CONTEXT) // 2 if has_mirror and half > AGENT_CONTEXT else half
    allowed = max(min(spare * 2 // 3, AGENT_CONTEXT), longer, _LEAST_CONTEXT)
    return min(trained, _rounded(allowed))


def divide(
    spare: int, n_ctx: int, pool: int | None, most: int, *, has_mirror: bool, is_offloaded: bool
) -> Sizes:
    """Share half of `spare`. The pool has a context at least, and `most` cells at most."""
    half = spare // 2
    stream = min(n_ctx, AGENT_CONTEXT, _rounded(half - (pool or n_ctx))) if has_mirror else 0
    if stream < min(n_ctx, _LEAST_STREAM):
        stream = 0
    if pool is None:
        useful = min(most, _MOST_ON_GPU if is_offloaded else _MOST_ON_CPU)
        pool = max(n_ctx, _rounded(min(useful, max(half // 2, half - _MOST_MIRRORED * stream))))
    mirrored = min(min(half - pool, pool) // stream, _MOST_MIRRORED) if stream else 0
    return Sizes(n_ctx, pool, mirrored, stream)


def _rounded(cells: int) -> int:
    return cells - cells % _PADDING
