"""Carrying out plans and decodes."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ParamSpec

from llamaprefix.cache.decoding import Decoding, NextTokens
from llamaprefix.core import images
from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.plan import Fetch, Fork, Load, Open, Plan, Repack, Restore, Step, Take
from llamaprefix.core.span import (
    SAVED_BYTES,
    SPAN_BYTES,
    Blob,
    Block,
    Checkpoint,
    Span,
    block_bytes,
)
from llamaprefix.core.stored import Blobs, DamagedPiece
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import NO_ROWS
from llamaprefix.engine.protocol import Engine, Logits
from llamaprefix.engine.saved import first_cells
from llamaprefix.errors import StateError
from llamaprefix.store.ram import RamTier

log = logging.getLogger("llamaprefix")
P = ParamSpec("P")

_SHORT_TAIL = 64
_MOST_JOINED = 256 * 2**20  # bytes of blocks that are copied together on their way to a GPU
DEFRAG_CELLS = 16  # that a sequence gains between two defragmentations
_MOST_DEFRAG_CELLS = 96  # they may include a short turn; this bounds the memory of a move


class Executor:
    """Applies each operation to the engine, and then records it in the `CacheState`.

    It repairs nothing after an exception. While the two may disagree about a sequence, it names
    that sequence in `unsure` or `decoding`. Those and the engine's `torn` are all that recovery.py
    needs. It belongs to the manager, which lends it to other code only for the length of a
    `change`.
    """

    def __init__(self, engine: Engine, ram: RamTier) -> None:
        self.engine = engine
        self.ram = ram
        self.state = ram.state
        self.tree = ram.state.tree
        self.memory = ram.state.pool.memory
        self.unsure: set[int] = set()
        self.decoding: list[Decoding] = []
        self.locked: Span | None = None  # the end of the path that the running plan restores

    def apply(self, plan: Plan, handle: Handle, blobs: Blobs) -> Branch:
        """Returns the handle's branch, which then holds the first `plan.reused` tokens."""
        if plan.match.spans:
            parting = self.tree.boundary(plan.match.spans[-1], plan.match.length)
            outgrown = min(plan.reused, handle.prompt_length - _SHORT_TAIL)
            self.ram.note_access(parting, outgrown, handle.access)
            if plan.held:
                self.locked = self.tree.boundary(parting, plan.held)
                self.tree.add_refs(self.locked, 1)
        for swap_out in plan.swap_outs:
            self.swap_out(swap_out.branch)
        branch = self._start(plan.start, handle)
        alone = ([step] for step in plan.steps)
        for steps in _transfers(plan.steps, blobs) if self.engine.is_offloaded else alone:
            self._steps(steps, branch, handle, plan.demand.tokens, blobs)
        self.unlock()
        if self.memory.needs_checkpoints:
            self.note_window(branch)
        branch.owner, branch.stepped, handle.branch = handle, self.state.steps, branch
        self.unsure.clear()
        return branch

    def unlock(self) -> None:
        if self.locked is not None:
            locked, self.locked = self.locked, None
            self.tree.add_refs(locked, -1)

    def is_in_step(self, seq: int) -> bool:
        """Whether the sequence ends in the engine where it does in the table."""
        return self.state.table.ends_at(seq, self.engine.end(seq))

    def position(self, branch: Branch, index: int) -> int:
        return self.state.table.position(branch.seq, index)

    def note_window(self, branch: Branch) -> None:
        """After an image the index is too high, which can only cost a hit."""
        lowest, length = self.engine.lowest(branch.seq), branch.length
        branch.lowest = lowest + (length - self.position(branch, length) if lowest > 0 else 0)

    def copy_block(
        self, branch: Branch, start: int, stop: int, room: Callable[[int], bool]
    ) -> Blob | None:
        """The range must not cross the edge of an image."""
        positions = self.position(branch, start), self.position(branch, stop)
        return self.engine.save_block(branch.seq, *positions, room)

    def decode(self, parts: list[Decoding]) -> list[Logits]:
        """Parts of one length, in one batch. Their cells are provisional until `commit`."""
        self.decoding = parts
        at = self.state.table.position
        runs = [
            Run(p.branch.seq, at(p.branch.seq, p.start), p.tokens, p.rows, p.stays_in_pool, p.start)
            for p in parts
        ]
        if parts[0].image is None:
            return self.engine.decode(runs)
        self.engine.decode_image(runs[0].seq, runs[0].position, parts[0].image)
        return [NO_ROWS]

    def generate(self, parts: list[Decoding], sample: NextTokens) -> None:
        """Decode a token of each part, and then those that `sample` gives, until it gives none."""
        logits = self.decode(parts)
        positions = [self.position(p.branch, p.start) for p in parts]
        for step in itertools.count(1):
            if not (tokens := sample(logits)):
                return
            runs = []
            for p, at, token in zip(parts, positions, tokens, strict=True):
                runs.append(Run(p.branch.seq, at + step, token, 1, p.stays_in_pool, p.start + step))
            logits = self.engine.decode(runs)

    def commit(self, counts: list[int]) -> None:
        """Enter so many tokens of each part in the tree, and `seq_rm` the rest."""
        for part, count in zip(self.decoding, counts, strict=True):
            branch = part.branch
            if count == len(part.tokens):
                self.state.decode(branch, part.handle, part.tokens)
            elif self.engine.seq_rm(branch.seq, self.position(branch, part.start + count)):
                self.state.decode(branch, part.handle, part.tokens[:count])
            else:
                self.abandon(branch)
        self.decoding = []
        if not self.state.token_bytes:
            self.state.token_bytes = max(1.0, self.engine.sizes(branch.seq)[0] / branch.length)

    def defragment(self, branches: list[Branch]) -> None:
        """Move the cells that shared steps have interleaved into one stretch for each branch.

        A step gives its sequences one cell each, in turn. Attention then reads a sequence's cells
        at a stride, which defeats a CPU's prefetching. No value or position changes.
        """
        table, tails = self.state.table, {}
        for branch in branches:
            seq, start = branch.seq, branch.defragmented
            is_text = self.position(branch, branch.length) == branch.length
            is_fit = 0 < branch.length - start <= _MOST_DEFRAG_CELLS and is_text
            if is_fit and not self.engine.is_mirrored(seq):
                tails[branch] = start
            else:  # it is new, or has been cut back or read a long prompt since
                branch.defragmented = branch.length
        if not any(branch.length - start >= DEFRAG_CELLS for branch, start in tails.items()):
            return
        blocks = {}
        for branch, start in tails.items():
            branch.defragmented = branch.length
            if not table.is_shared(branch.seq, start):
                blocks[branch] = self.copy_block(branch, start, branch.length, lambda size: True)
        self.unsure |= {branch.seq for branch in blocks}
        for branch in blocks:
            self.engine.seq_rm(branch.seq, tails[branch])
        for branch, block in blocks.items():
            assert block is not None
            self.engine.restore_block(branch.seq, block, branch.length)
        table.repack({branch.seq: tails[branch] for branch in blocks})
        self.unsure.clear()

    def abandon(self, branch: Branch) -> None:
        """Keep the way to the branch's checkpoints, but not its window or recurrent state."""
        self.save_blocks(branch, 0, branch.length)
        self.drop(branch)

    def swap_out(self, branch: Branch) -> None:
        self.save(branch, 0)
        self.drop(branch)

    def drop(self, branch: Branch) -> None:
        self.unsure.add(branch.seq)
        self.engine.remove(branch.seq)
        self.state.close(branch)
        self.unsure.remove(branch.seq)

    def isolate(self, branch: Branch | None) -> Branch | None:
        """Leave only `branch` in the engine, as sequence 0, which is where stock code looks."""
        self.engine.hand_over()
        for other in list(self.state.branches.values()):
            if other is not branch:
                self.swap_out(other)
        if branch is None or branch.seq == 0:
            return branch
        self.unsure.add(0)
        self.engine.fork(branch.seq, 0, -1)
        moved = self.state.fork(branch, 0, branch.length)
        self.unsure.remove(0)
        moved.stepped, moved.lowest = branch.stepped, branch.lowest
        if (owner := branch.owner) is not None:
            moved.owner, owner.branch = owner, moved
        self.drop(branch)
        return moved

    def rewind(self, branch: Branch, length: int) -> bool:
        """Forget the branch's tail, if it can go on from what is left."""
        self.note_window(branch)
        if not (length and self.memory.resumes(branch, length)):
            return False
        self.unsure.add(branch.seq)
        self.engine.truncate(branch.seq, self.position(branch, length))
        self.state.truncate(branch, length)
        self.unsure.remove(branch.seq)
        return True

    def discard(self, top: Span) -> None:
        """Remove `top` and all below it from every tier."""
        for seq in top.seqs:
            branch = self.state.branches[seq]
            if not self.rewind(branch, top.start):
                self.save_blocks(branch, 0, top.start)
                self.drop(branch)
        if not top.removed:
            self.tree.remove(top)

    def trim_blocks(self, spans: Iterable[Span]) -> None:
        """A split span's halves share a block. Cut out the state of halves that have gone."""
        for span in spans:
            block = span.block
            if block is None or block.end == span.end:
                continue
            if any(child.block is block for child in span.children.values()):
                continue
            try:
                blob = first_cells(block.blob, span.end - block.start, block.end - block.start)
            except StateError:
                self.tree.drop_block(span)
                continue
            shorter = Block(block.start, span.end, blob)
            for above in span.ancestry():
                if above.block is block:
                    self.tree.set_block(above, shorter)

    def save(self, branch: Branch, keep: int) -> None:
        """Save what would be lost if `branch` were cut back to `keep`."""
        if self.save_blocks(branch, keep, branch.length):
            self.checkpoint(branch)

    def save_blocks(self, branch: Branch, start: int, stop: int, *, shared: bool = False) -> bool:
        """Save the spans of [start, stop) that no other branch holds, or with `shared` all."""
        if not self.ram.budget:
            return False
        for edge in (start, stop, *images.edges(branch.tip.path_tokens())):
            self.tree.boundary(branch.tip, edge)
        return all(
            self._save_span(branch, span)
            for span in branch.tip.path()
            if start <= span.start < stop and not span.block and (shared or len(span.seqs) == 1)
        )

    def checkpoint(self, branch: Branch) -> bool:
        """Make the branch's tip a point to resume from. Returns whether it is one."""
        tip = branch.tip
        if not self.memory.needs_checkpoints:
            return True
        if tip.checkpoint is not None:
            tip.checkpoint.spare = False
        elif tip.end and self.ram.budget:
            blob = self._try_to_save(
                self.engine.save_checkpoint,
                branch.seq,
                lambda size: self.ram.make_room(size + SAVED_BYTES, tip),
            )
            self.tree.set_checkpoint(tip, None if blob is None else Checkpoint(blob))
        return tip.checkpoint is not None

    def checkpoint_at(self, span: Span) -> Blob | None:
        """The checkpoint at the end of `span`, from RAM or from a branch that ends there."""
        if span.checkpoint is not None:
            return span.checkpoint.blob
        for seq in span.seqs if self.memory.needs_checkpoints else ():
            if self.state.branches[seq].tip is span:
                return self.engine.save_checkpoint(seq, lambda size: True)
        return None

    def reopen(self, branch: Branch) -> None:
        """Let a stream that was just swapped back grow its last span, not add one per token."""
        tip = branch.tip
        if not (tip.children or tip.refs):
            self.tree.set_checkpoint(tip, None)
            if len(tip.tokens) < _SHORT_TAIL:
                self.tree.drop_block(tip)

    def _save_span(self, branch: Branch, span: Span) -> bool:
        def room(size: int) -> bool:
            return self.ram.make_room(block_bytes(size, len(span.tokens)) + SPAN_BYTES, span)

        blob = self._try_to_save(self.copy_block, branch, span.start, span.end, room)
        if blob is not None:
            self.tree.set_block(span, Block(span.start, span.end, blob))
        return blob is not None

    def _try_to_save(
        self, save: Callable[P, Blob | None], *args: P.args, **kwargs: P.kwargs
    ) -> Blob | None:
        """State that can't be saved is a later miss, not this request's failure."""
        try:
            return save(*args, **kwargs)
        except StateError as error:
            log.warning("%s; it will be decoded again", error)
            self.engine.reset_scratch()
            return None

    def _start(self, start: Take | Fork | Open, handle: Handle) -> Branch:
        match start:
            case Open(seq):
                self.unsure.add(seq)
                return self.state.open(seq, handle)
            case Fork(source, seq, length):
                self.unsure.add(seq)
                self.engine.fork(source.seq, seq, self.position(source, length))
                if self.memory.window_cells([length]):
                    self.engine.own_window(seq)
                return self.state.fork(source, seq, length)
            case Take(branch, length):
                self.save(branch, length)
                self.unsure.add(branch.seq)
                if length < branch.length:
                    self.engine.truncate(branch.seq, self.position(branch, length))
                    self.state.truncate(branch, length)
                return branch

    def _steps(
        self, steps: Sequence[Step], branch: Branch, handle: Handle, tokens: Tokens, blobs: Blobs
    ) -> None:
        if len(steps) > 1:
            try:
                self._restore_together(steps, branch, handle, tokens, blobs)
                return
            except StateError:  # one by one, the block that is at fault shows
                self.engine.reset_scratch()
        for step in steps:
            self._step(step, branch, handle, tokens, blobs)

    def _restore_together(
        self, steps: Sequence[Step], branch: Branch, handle: Handle, tokens: Tokens, blobs: Blobs
    ) -> None:
        held = max((step.stop for step in steps if isinstance(step, Restore)), default=0)
        path = self._locked_path() if held else None
        blocks, stop = [], branch.length
        for step in steps:
            assert isinstance(step, Restore | Fetch)
            stop = step.stop if isinstance(step, Restore) else stop + len(step.tokens)
            blocks.append((_block_of(step, blobs), images.position(tokens, stop)))
        self.engine.restore_blocks(branch.seq, blocks)
        if path is not None:
            self.state.restore(branch, path, held)
        for step in steps:
            if isinstance(step, Fetch):
                self.state.append(branch, handle, step.tokens)

    def _step(
        self, step: Step, branch: Branch, handle: Handle, tokens: Tokens, blobs: Blobs
    ) -> None:
        match step:
            case Repack():
                self.engine.load_sequence(branch.seq, self.engine.save_sequence(branch.seq))
                self.state.table.repack({branch.seq: 0})
            case Restore(block, stop):
                self._restore(branch, block, stop, images.position(tokens, stop))
            case Load(span):
                checkpoint = span.checkpoint
                assert checkpoint is not None
                self.tree.set_checkpoint(span, None)  # one that fails is not tried again
                self.engine.load_checkpoint(branch.seq, checkpoint.blob)
                self.tree.set_checkpoint(span, checkpoint)
            case Fetch(piece):
                end = images.position(tokens, branch.length + len(step.tokens))
                self._fetch(step, branch, handle, blobs[piece], end)

    def _fetch(self, fetch: Fetch, branch: Branch, handle: Handle, blob: Blob, end: int) -> None:
        try:
            if len(fetch.tokens):
                self.engine.restore_block(branch.seq, blob, end)
            else:
                self.engine.load_checkpoint(branch.seq, blob)
        except StateError as error:
            raise DamagedPiece(str(error), fetch.piece) from error
        if len(fetch.tokens):
            self.state.append(branch, handle, fetch.tokens)
        else:
            self.checkpoint(branch)

    def _restore(self, branch: Branch, block: Block, stop: int, end: int) -> None:
        """`end` is the position of index `stop`."""
        path = self._locked_path()
        try:
            self.engine.restore_block(branch.seq, block.blob, end)
        except StateError:
            for span in path.path():
                if span.block is block:
                    self.tree.drop_block(span)
            raise
        self.state.restore(branch, path, stop)

    def _locked_path(self) -> Span:
        if self.locked is None or self.locked.removed:
            raise StateError("part of the prefix found no room in RAM on its way out")
        return self.locked


def _transfers(steps: Sequence[Step], blobs: Blobs) -> Iterator[list[Step]]:
    """The steps in groups: blocks that follow each other go together, and all else alone."""
    group: list[Step] = []
    size = 0.0
    for step in steps:
        is_block = isinstance(step, Restore) or (isinstance(step, Fetch) and len(step.tokens))
        more = _block_of(step, blobs).nbytes if is_block else math.inf  # type: ignore[arg-type]
        if group and size + more > _MOST_JOINED:
            yield group
            group, size = [], 0
        group.append(step)
        size += more
    yield group


def _block_of(step: Restore | Fetch, blobs: Blobs) -> Blob:
    return step.block.blob if isinstance(step, Restore) else blobs[step.piece]
