"""Diffing a prompt against cached texts, to decode only what changed.

A *run* is a stretch of the prompt that a *source* has too, usually at another position. A *move*
is the part of a run whose state is restored instead of decoded. That state was computed with the
source's text before it, so it is approximate. Nothing here changes anything.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from llamaprefix.core.grams import GRAM, Hashes, hashes_of
from llamaprefix.core.memory import Memory
from llamaprefix.core.sources import Source
from llamaprefix.core.span import Blob
from llamaprefix.core.stored import Piece
from llamaprefix.core.tokens import Tokens, common_prefix

LEAST_GAIN = 48  # tokens; less may be chance, and isn't worth an approximate answer
REPAIRED = 16  # unchanged tokens that are decoded after an edit, and so see it
REFRESHED = 64  # tokens that earlier edits left approximate, and that each new edit decodes again
_LEAST_MOVE = 16  # a shorter one saves less than cutting the prefill in two costs
_DECODED_TAIL = 16  # of a prompt, so that its last tokens see every edit
_PASSAGE = 64  # a shorter run of another chat, or out of order, may be only a set phrase
_MOST_PLACES = 8  # of a gram in one source; it bounds the search in text that repeats itself
_EXACT_WORTH = 16  # an exact source wins over an approximate one with fewer tokens more


class Move(NamedTuple):
    """Positions [start, stop) of the prompt take the state that `source` has from `origin` on."""

    start: int
    stop: int
    source: Source
    origin: int
    loads_checkpoint: bool = False  # the source's, at its end

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def origin_stop(self) -> int:
        return self.origin + self.length

    @property
    def pieces(self) -> list[Piece]:
        """What it reads from disk. A block is the source's only up to where the next starts."""
        stored, stop = self.source.stored, self.origin_stop
        starts = [each.start for each in stored.blocks]
        blocks = stored.blocks[
            bisect.bisect(starts, self.origin) - 1 : bisect.bisect(starts, stop - 1)
        ]
        checkpoints = (each for each in stored.checkpoints if each.end == stop)
        return [*blocks, *(checkpoints if self.loads_checkpoint else ())]

    def part(self, start: int, stop: int) -> Move:
        return self._replace(start=start, stop=stop, origin=self.origin + start - self.start)


class MoveState(NamedTuple):
    """A move with its state in hand, so that its source may leave the cache meanwhile."""

    start: int
    stop: int
    by: int
    blocks: list[tuple[Blob, range]]  # each with the positions to take from it
    checkpoint: Blob | None


@dataclass(frozen=True)
class Splice:
    """What a request may take by moves."""

    sources: Sequence[Source]
    across_chats: bool = False
    cost: float = 0.0  # of moving a token, as a share of decoding it

    def moves(self, tokens: Tokens, start: int, limit: int, memory: Memory) -> list[Move]:
        """Those within [start, limit), in order and of one source. None unless they save enough."""
        if not memory.needs_checkpoints:
            limit = min(limit, len(tokens) - _DECODED_TAIL)
        hashes = hashes_of(tokens)
        chosen = (self.runs(source, tokens, hashes) for source in self.sources)
        runs = max(filter(None, chosen), key=lambda runs: _worth(runs, start), default=[])
        moves = []
        for n, run in enumerate(runs):
            if n:
                first = run.start + _repaired(runs[n - 1], run, memory)
            else:  # the exact prefix grows with each edit, so that their errors don't pile up
                is_stale = run.source.may_be_own and not run.source.is_exact
                first = max(run.source.first, start + REFRESHED * is_stale)
            first, stop = max(start, first), min(run.stop, limit)
            if stop - first >= _LEAST_MOVE:
                moves.append(run.part(first, stop))
        if memory.needs_checkpoints:
            moves = _up_to_a_checkpoint(moves, tokens, memory)
        saved = sum(move.length for move in moves) * (1 - self.cost)
        return moves if saved >= LEAST_GAIN else []

    def runs(self, source: Source, tokens: Tokens, hashes: Hashes) -> list[Move]:
        """The common prefix, and then those runs that may be moved."""
        prefix, *found = _diff(source, tokens, hashes)
        kept = _in_order(found)
        own_end = _end_as_own_chat(prefix, kept) if source.may_be_own else None
        if own_end is None and not self.across_chats:
            return []
        if own_end is None:
            kept = [run for run in kept if run.length >= _PASSAGE]
        else:  # its new messages may bring back a text that was pruned
            found = [run for run in found if run.start < own_end]
        return [prefix, *_not_reordered(kept, found)]


def reach_as_own_chat(source: Source, tokens: Tokens) -> int:
    """Where the prompt's last run of that source ends, or 0 if it is another chat."""
    runs = Splice([source]).runs(source, tokens, hashes_of(tokens))
    return runs[-1].stop if runs else 0


def _diff(source: Source, tokens: Tokens, hashes: Hashes) -> Iterator[Move]:
    """The common prefix, and then runs from left to right, each as long as the source allows."""
    origin = common_prefix(tokens, source.tokens)
    yield Move(0, origin, source, 0)
    first = max(source.first, origin)
    if not len(theirs := hashes_of(source.tokens[first:])):
        return
    order = theirs.argsort(kind="stable")
    theirs, ours = theirs[order], hashes[origin:]
    known = origin + np.flatnonzero(theirs.take(theirs.searchsorted(ours), mode="clip") == ours)
    while len(known):
        at = known.item(0)
        places = (
            first
            + order[theirs.searchsorted(hashes[at]) : theirs.searchsorted(hashes[at], "right")]
        )
        next_first = np.roll(places, -places.searchsorted(origin))[:_MOST_PLACES].tolist()
        lengths = {place: common_prefix(tokens[at:], source.tokens[place:]) for place in next_first}
        place, length = max(lengths.items(), key=itemgetter(1))
        if length >= GRAM:  # else two hashes have collided
            origin = place + length
            yield Move(at, at + length, source, place)
        known = known[known.searchsorted(at + max(length, 1)) :]


def _end_as_own_chat(prefix: Move, runs: list[Move]) -> int | None:
    """Where the source's last prompt ends in this one, if this is that chat with edits.

    It must have that end, and up to there more of the chat's text than new text.
    """
    end, kept = prefix.source.prompt_end, 0
    if prefix.stop >= end:
        return end
    for run in runs:
        kept += run.length
        if run.origin < end <= run.origin_stop and 2 * kept > run.stop - prefix.stop:
            return run.start + end - run.origin
    return None


def _crosses(one: Move, other: Move) -> bool:
    if one.start < other.start:
        return one.origin >= other.origin
    return one.origin_stop <= other.origin_stop


def _in_order(runs: list[Move]) -> list[Move]:
    """The longest first, without those that would cross one of them."""
    kept: list[Move] = []
    for run in sorted(runs, key=lambda run: -run.length):
        if not any(_crosses(run, other) for other in kept):
            kept.append(run)
    return sorted(kept, key=lambda run: run.start)


def _not_reordered(kept: list[Move], found: list[Move]) -> list[Move]:
    """Without the runs that a passage has changed places with. A mere repeat of text is none.

    Passages that are moved into a new order lose too many answers; docs/benchmarks.md counts them.
    """

    def is_repeat(run: Move) -> bool:
        middle = run.origin + run.length // 2
        return any(other.origin <= middle < other.origin_stop for other in kept)

    passages = [run for run in found if run.length >= _PASSAGE and not is_repeat(run)]
    return [run for run in kept if not any(_crosses(run, other) for other in passages)]


def _repaired(previous: Move, run: Move, memory: Memory) -> int:
    """After a mere cut, there is nothing new for the next tokens to see."""
    is_cut = previous.stop == run.start and run.origin - previous.origin_stop >= LEAST_GAIN
    return 0 if is_cut and not memory.needs_checkpoints else REPAIRED


def _worth(runs: list[Move], start: int) -> int:
    tokens = sum(max(0, run.stop - max(run.start, start)) for run in runs)
    return tokens + _EXACT_WORTH * runs[0].source.is_exact


def _up_to_a_checkpoint(moves: list[Move], tokens: Tokens, memory: Memory) -> list[Move]:
    """A window or a recurrent state can't be moved in pieces, so the last move brings its source's.

    A window must lie within that move. A recurrent state stands for all that came before, so most
    of that must be the source's text too.
    """
    window = memory.window_size
    for count in range(len(moves), 0, -1):
        *earlier, last = moves[:count]
        least, source = last.origin + max(window, _LEAST_MOVE), last.source
        if ends := [at for at in source.checkpoints if least <= at <= last.origin_stop]:
            last = last.part(last.start, last.start + max(ends) - last.origin)
            shared = sum(move.length for move in (*earlier, last))
            if memory.rewinds or 2 * (shared + common_prefix(tokens, source.tokens)) > last.stop:
                return [*earlier, last._replace(loads_checkpoint=True)]
    return []
