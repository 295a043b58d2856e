"""Reuse after an edit: finding a prompt's sources, and moving their state into its branch."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from llamaprefix.cache.executor import Executor
from llamaprefix.core import images
from llamaprefix.core.branch import Handle
from llamaprefix.core.grams import GRAM, GramIndex, hashes_of
from llamaprefix.core.plan import Demand
from llamaprefix.core.sharing import graft_of
from llamaprefix.core.sources import UNSTABLE, Source, likely_prompt_end
from llamaprefix.core.span import Blob, Span
from llamaprefix.core.splicing import LEAST_GAIN, Move, MoveState, Splice, reach_as_own_chat
from llamaprefix.core.state import CacheState
from llamaprefix.core.stored import Blobs, Stored
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.rotation import Rotation

_MOST_OWN, _MOST_OTHERS = 4, 8  # sources of one prompt
_SAME_ENDING = 64  # chats whose prompts end alike, and are still told apart
_RECENT_TOKENS = 256  # by which that is done
_FADE = 0.9  # of the measured speed, with each batch of a prefill


@dataclass(frozen=True, eq=False)
class _Finished:
    """A request's prompt and reply. They may since have been evicted, in part or whole."""

    tip: Span
    prompt_end: int
    recent: frozenset[int]  # hashes of the grams before that end

    def is_unlike(self, hashes: set[int]) -> bool:
        return 2 * len(self.recent & hashes) < len(self.recent)


class Splicer:
    """Remembers finished requests by their grams, and carries out the moves that are planned.

    A chat is known by the last gram of its last prompt. With `across_chats`, all of its text is
    indexed too. `rotation` is a reason instead if this model's state can't be moved; sources are
    then still found, so that a report can say what was missed. Only the manager calls this.
    """

    def __init__(
        self, rotation: Rotation | str, ends_a_turn: Callable[[Tokens], bool], *, across_chats: bool
    ) -> None:
        self.across_chats = across_chats
        self.rotation = rotation
        self._ends_a_turn = ends_a_turn
        self._prefill_seconds = self._prefill_tokens = 0.0
        self.clear()

    def clear(self) -> None:
        self._endings = GramIndex[list[_Finished]]()
        self._texts = GramIndex[_Finished]()

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill_tokens = _FADE * self._prefill_tokens + tokens
        self._prefill_seconds = _FADE * self._prefill_seconds + seconds

    def remember(self, handle: Handle) -> None:
        tip, end = handle.tip, (handle.lookahead_length or handle.prompt_length) - UNSTABLE
        if tip is None or tip.removed or not GRAM <= end <= tip.end:
            return
        if images.has_any(tokens := tip.path_tokens()):
            return
        recent = hashes_of(tokens[max(0, end - _RECENT_TOKENS) : end])[::-GRAM]
        finished, ending = _Finished(tip, end, frozenset(recent.tolist())), tokens[end - GRAM : end]
        tip.sealed = True
        alike = itertools.chain(*self._endings.find(handle.namespace, ending))
        self._endings.add(handle.namespace, ending, [finished, *alike][:_SAME_ENDING])
        if self.across_chats:  # an approximate text must not hide an exact one
            self._texts.add((handle.namespace, tip.approximate), tokens, finished)

    def widen(self, state: CacheState, handle: Handle, demand: Demand) -> Demand:
        """Add the sources to `demand`, and the keys of its own chat's approximate branch.

        After a new edit, a dense model leaves that branch, and goes on from the exact prefix.
        """
        tokens = demand.tokens

        def matched(keys: tuple[int, ...]) -> int:
            match = state.tree.match(handle.namespace, tokens, keys, handle.graft or 0)
            return min(match.length, demand.limit)

        exact = max(matched(()), demand.stored.length)
        if demand.limit - exact < LEAST_GAIN or images.has_any(tokens):
            return demand
        sources = [*self._in_memory(state, handle.namespace, tokens, exact)]
        sources += map(self._on_disk, demand.stored.similar)
        splice, obstacle = Splice(sources, self.across_chats, self._cost()), self._obstacle(handle)
        may_refresh = not (obstacle or state.pool.memory.needs_checkpoints)
        keys, reach = demand.keys, exact
        for source in sources:
            path = source.tip.ancestry() if source.tip and source.may_be_own else ()
            own = tuple(span.key for span in path if span.key < 0)
            length = matched(own) if own else 0
            if length <= reach or (may_refresh and exact + GRAM <= length < source.prompt_end):
                continue
            if reach_as_own_chat(source, tokens) - exact >= LEAST_GAIN:
                keys, reach = own, length
        return replace(demand, keys=keys, splice=splice, cannot_shift=obstacle)

    def move(self, executor: Executor, handle: Handle, moved: MoveState, tokens: Tokens) -> None:
        """Add the moved cells to the handle's branch, which ends where they start.

        Without the source's checkpoint, the branch's own window or recurrent state is carried over
        the move. That serves for decoding the next edit; the last move replaces it.
        """
        engine, rotation, branch = executor.engine, self.rotation, handle.resident()
        assert branch is not None and branch.length == moved.start
        assert isinstance(rotation, Rotation)
        checkpoint, by = moved.checkpoint, moved.by
        if checkpoint is None and executor.memory.needs_checkpoints:
            checkpoint, by = engine.save_checkpoint(branch.seq, lambda size: True), len(tokens)
        executor.unsure.add(branch.seq)
        for block, positions in moved.blocks:
            blob = rotation.move_block(block, positions, moved.by)
            engine.restore_block(branch.seq, blob, positions.stop + moved.by)
        if checkpoint is not None:
            blob = rotation.move_checkpoint(checkpoint, by, executor.memory.window_size)
            engine.load_checkpoint(branch.seq, blob)
        executor.state.append_moved(branch, handle, tokens)
        executor.note_window(branch)
        executor.unsure.remove(branch.seq)
        handle.checkpoints = {
            at: spare for at, spare in handle.checkpoints.items() if at > moved.stop
        }
        if moved.checkpoint is not None:
            executor.checkpoint(branch)
            executor.ram.mark_spare(branch.tip)

    def _obstacle(self, handle: Handle) -> str:
        if isinstance(self.rotation, str):
            return self.rotation
        return "" if handle.store else "it may store nothing"

    def _cost(self) -> float:
        if isinstance(self.rotation, str) or not self._prefill_seconds:
            return 0.0
        return self.rotation.token_seconds * self._prefill_tokens / self._prefill_seconds

    def _in_memory(
        self, state: CacheState, namespace: str, tokens: Tokens, exact: int
    ) -> Iterator[Source]:
        """Its own chat's latest requests come first, and then those with the most of its text."""
        hashes, tokens = set(hashes_of(tokens).tolist()), tokens[max(0, exact - GRAM) :]
        own = [each for alike in self._endings.find(namespace, tokens)[::-1] for each in alike]
        votes: Counter[_Finished] = Counter()
        for is_approximate in (False, True) if self.across_chats else ():
            votes.update(self._texts.find((namespace, is_approximate), tokens))
        others = [each for each, _ in votes.most_common(_MOST_OTHERS)]
        own = [each for each in dict.fromkeys(own) if _held(each, namespace, each.prompt_end)]
        own = sorted(own, key=lambda each: each.is_unlike(hashes))[:_MOST_OWN]
        for each in dict.fromkeys([*own, *others]):
            if (tip := _held(each, namespace, GRAM)) is not None:
                tips = {state.branches[seq].tip for span in tip.ancestry() for seq in span.seqs}
                yield Source(
                    tip.path_tokens(),
                    each.prompt_end,
                    may_be_own=each in own,
                    first=graft_of(tip),
                    checkpoints=[s.end for s in tip.ancestry() if s.checkpoint or s in tips],
                    tip=tip,
                )

    def _on_disk(self, stored: Stored) -> Source:
        assert stored.scope is not None
        return Source(
            stored.tokens,
            likely_prompt_end(stored.tokens, self._ends_a_turn),
            first=stored.scope[1],
            checkpoints=[piece.end for piece in stored.checkpoints],
            stored=stored,
        )


def collect(executor: Executor, move: Move, blobs: Blobs) -> MoveState:
    """A chat's earlier approximate branch is superseded, and so the first to be evicted."""
    source, stop = move.source, move.origin_stop
    checkpoint = None
    if source.tip is None:
        pieces = move.pieces
        checkpoint = blobs[pieces.pop()] if move.loads_checkpoint else None
        edges = itertools.pairwise([move.origin, *(piece.start for piece in pieces[1:]), stop])
        blocks = [(blobs[p], range(*edge)) for p, edge in zip(pieces, edges, strict=True)]
    else:
        spans = [s for s in source.tip.path() if s.start < stop and s.end > move.origin]
        wanted = (range(max(s.start, move.origin), min(s.end, stop)) for s in spans)
        blocks = [(_block(executor, s, r), r) for s, r in zip(spans, wanted, strict=True)]
        checkpoint = executor.checkpoint_at(spans[-1]) if move.loads_checkpoint else None
        if source.may_be_own and not source.is_exact:
            executor.ram.mark_dead(next(span for span in source.tip.path() if span.approximate))
    return MoveState(move.start, move.stop, move.start - move.origin, blocks, checkpoint)


def _held(finished: _Finished, namespace: str, least: int) -> Span | None:
    """The end of what is left of it in that namespace, if that is at least so long."""
    tip = finished.tip.last_held()
    return tip if tip and tip.namespace == namespace and tip.end >= least else None


def _block(executor: Executor, span: Span, positions: range) -> Blob:
    if span.block is not None:
        return span.block.blob
    branch = executor.state.branches[min(span.seqs)]
    blob = executor.copy_block(branch, positions.start, positions.stop, lambda size: True)
    assert blob is not None
    return blob
