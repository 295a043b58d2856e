"""Diffing a prompt against cached texts, to decode only what changed.

A *run* is a stretch of the prompt that a *source* has too, usually at another position. A *move*
is the part of a run whose state is restored instead of decoded. That state was computed with the
source's text before it, so it is approximate. Nothing here changes anything.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.grams import GRAM, Hashes, hashes_of
from llamaprefix.core.memory import Memory
from llamaprefix.core.sources import Source
from llamaprefix.core.span import Blob
from llamaprefix.core.stored import Piece
from llamaprefix.core.tokens import Tokens, common_prefix

LEAST_GAIN = 48  # tokens; less may be chance, and isn't worth an approximate answer
REPAIRED = 16  # unchanged tokens that are decoded after an edit, and so see it
_LEAST_MOVE = 16  # a shorter one saves less than cutting the prefill in two costs
_DECODED_TAIL = 16  # of a prompt, so that its last tokens see every edit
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
        """Those within [start, limit), in order. None, unless they save enough in all."""
        if not memory.needs_checkpoints:
            limit = min(limit, len(tokens) - _DECODED_TAIL)
        moves = []
        for run, first in self._repaired(_Diff(tokens), start, memory):
            if (stop := min(run.stop, limit)) - first >= _LEAST_MOVE:
                moves.append(run.part(first, stop))
        if memory.needs_checkpoints:
            moves = _up_to_a_checkpoint(moves, tokens, memory)
        saved = sum(move.length for move in moves) * (1 - self.cost)
        return moves if saved >= LEAST_GAIN else []

    def _repaired(self, diff: _Diff, start: int, memory: Memory) -> Iterator[tuple[Move, int]]:
        """Each run, and where its move may start. After a mere cut, there is nothing new to see."""
        previous = None
        for run in self._runs(diff, start):
            is_cut = (
                previous is not None
                and (previous.source, previous.stop) == (run.source, run.start)
                and run.origin - previous.origin_stop >= LEAST_GAIN
            )
            repaired = 0 if is_cut and not memory.needs_checkpoints else REPAIRED
            yield run, max(start, run.start + repaired)
            previous = run

    def _runs(self, diff: _Diff, start: int) -> list[Move]:
        chats = filter(None, (diff.as_own_chat(s) for s in self.sources if s.may_be_own))
        runs = max(chats, key=lambda chat: _worth(chat, start), default=[])
        if self.across_chats:
            edges = [(0, 0), *((run.start, run.stop) for run in runs), (len(diff.tokens), 0)]
            for (_, first), (stop, _) in itertools.pairwise(edges):
                others = diff.runs(self.sources, max(first, start), stop)
                runs += (run for run in others if run.length >= REPAIRED + LEAST_GAIN)
        return sorted(runs, key=lambda run: run.start)


def reach_as_own_chat(source: Source, tokens: Tokens) -> int:
    """Where the prompt's last run of that source ends, or 0 if it is another chat."""
    runs = _Diff(tokens).as_own_chat(source)
    return runs[-1].stop if runs else 0


class _Diff:
    """One prompt, against any source."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self._hashes = hashes_of(tokens)
        self._places: dict[Source, _Places] = {}

    def as_own_chat(self, source: Source) -> list[Move] | None:
        """The runs, from the common prefix on, if the prompt is that source's chat with edits.

        It must have the end of the source's last prompt, and up to there more old text than new.
        """
        parting = common_prefix(self.tokens, source.tokens)
        later = replace(source, first=max(source.first, parting))
        found = self.runs([later], parting, len(self.tokens))
        runs = [Move(0, parting, source, 0), *_in_order(r._replace(source=source) for r in found)]
        kept = 0
        for run in runs[1:] if parting < source.prompt_end else ():
            kept += run.length
            if run.origin < source.prompt_end <= run.origin_stop:
                return runs if 2 * kept > run.stop - parting else None
        return runs if parting >= source.prompt_end else None

    def runs(self, sources: Sequence[Source], start: int, stop: int) -> Iterator[Move]:
        """From left to right, each as long as any source allows."""
        hashes = self._hashes[start : max(start, stop - GRAM + 1)]
        if not (len(hashes) and sources):
            return
        places = [self._places.setdefault(each, _Places(each)) for each in sources]
        is_known = np.array([each.has(hashes) for each in places])
        known, origin = start + np.flatnonzero(is_known.any(axis=0)), 0
        while len(known):
            at = known.item(0)
            choices = (
                Move(
                    at,
                    at + common_prefix(self.tokens[at:stop], source.tokens[first:]),
                    source,
                    first,
                )
                for source, where in itertools.compress(
                    zip(sources, places, strict=True), is_known[:, at - start]
                )
                for first in where.of(self._hashes[at], near=origin)
            )
            run = max(choices, key=lambda choice: _worth([choice]))
            if run.length >= GRAM:  # else two hashes have collided
                origin = run.origin_stop
                yield run
            known = known[known.searchsorted(max(run.stop, at + 1)) :]


class _Places:
    """Where a source has each gram."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def has(self, hashes: Hashes) -> NDArray[np.bool_]:
        known, _ = self._sorted
        if not len(known):
            return np.zeros(len(hashes), np.bool_)
        found: NDArray[np.bool_] = known.take(known.searchsorted(hashes), mode="clip") == hashes
        return found

    def of(self, gram: np.uint64, near: int) -> list[int]:
        """A few of them: first those from `near` on."""
        known, positions = self._sorted
        places = positions[known.searchsorted(gram) : known.searchsorted(gram, "right")]
        chosen: list[int] = np.roll(places, -places.searchsorted(near))[:_MOST_PLACES].tolist()
        return chosen

    @cached_property
    def _sorted(self) -> tuple[Hashes, NDArray[np.intp]]:
        hashes = hashes_of(self._source.tokens[self._source.first :])
        order = hashes.argsort(kind="stable")
        return hashes[order], order + self._source.first


def _worth(runs: list[Move], start: int = 0) -> int:
    """Of one source's runs, from `start` on."""
    tokens = sum(max(0, run.stop - max(run.start, start)) for run in runs)
    return tokens + _EXACT_WORTH * runs[0].source.is_exact


def _in_order(runs: Iterator[Move]) -> list[Move]:
    """The longest first, without those that would cross one of them."""
    kept: list[Move] = []
    for run in sorted(runs, key=lambda run: -run.length):
        if all(
            run.origin < other.origin
            if run.start < other.start
            else run.origin_stop > other.origin_stop
            for other in kept
        ):
            kept.append(run)
    return sorted(kept, key=lambda run: run.start)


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
            shared = sum(move.length for move in (*earlier, last) if move.source is source)
            if memory.rewinds or 2 * (shared + common_prefix(tokens, source.tokens)) > last.stop:
                return [*earlier, last._replace(loads_checkpoint=True)]
    return []
