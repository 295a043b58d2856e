"""The KV cache manager: the one object that changes the cache."""

from __future__ import annotations

import functools
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from llamaprefix.cache import recovery
from llamaprefix.cache.audit import audit_records
from llamaprefix.cache.decoding import Decoding, NextTokens
from llamaprefix.cache.deletions import Deletions
from llamaprefix.cache.disk_writer import DiskWriter
from llamaprefix.cache.executor import Executor
from llamaprefix.cache.lock import CacheLock
from llamaprefix.cache.pins import PinnedPrefix, Pins
from llamaprefix.cache.reporting import Findings, Prompt, Reporter
from llamaprefix.cache.splicer import Splicer, collect
from llamaprefix.core.branch import Handle, next_moment
from llamaprefix.core.ngrams import LONGEST_MATCH, History
from llamaprefix.core.plan import Demand, Plan, Take
from llamaprefix.core.planner import LEAST_SHARED, Planner, checkpoint_gap, checkpoints_for
from llamaprefix.core.policy import Policy
from llamaprefix.core.span import SPAN_BYTES, Blob, Span
from llamaprefix.core.splicing import Move, MoveState
from llamaprefix.core.state import CacheState, Pool
from llamaprefix.core.stored import NOTHING_STORED, Blobs
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.protocol import Engine, Logits
from llamaprefix.errors import ClosedError, ConsistencyError, EngineError
from llamaprefix.faults import log_fault
from llamaprefix.insight.causes import Reader
from llamaprefix.store.disk import DiskTier
from llamaprefix.store.ram import RamTier
from llamaprefix.store.weights import WeightFiles

log = logging.getLogger("llamaprefix")
P = ParamSpec("P")
T = TypeVar("T")

_HISTORY_SHARE, _MOST_HISTORY = 32, 64 * 1024**2  # of the RAM budget, for the text to draft from


@dataclass(eq=False)
class ExternalState:
    """State that is not a list of tokens: an unknown handler's, or a loaded `LlamaState`.

    It never enters the tree. It is in sequence 0 of an otherwise empty engine, or in `saved`.
    """

    saved: Blob | None = None


DISOWNED = weakref.ref(ExternalState())  # in `external`: the engine holds what other code made


class Guard(Protocol):
    """Checks what other code has done to the context. guard.py installs one."""

    @property
    def suspects_weights(self) -> bool: ...
    def run(self, operation: Callable[[], T]) -> T: ...
    def check_weights(self, executor: Executor) -> None: ...


def _changes(
    method: Callable[Concatenate[KVCacheManager, P], T],
) -> Callable[Concatenate[KVCacheManager, P], T]:
    """Mark a method that changes the cache. If it is cut short, the next `call` recovers."""

    @functools.wraps(method)
    def marked(manager: KVCacheManager, /, *args: P.args, **kwargs: P.kwargs) -> T:
        manager._was_cut_short = True
        try:
            result = method(manager, *args, **kwargs)
        except EngineError:
            manager._engine_failed = True
            raise
        manager.executor.ram.enforce_budget()
        manager._was_cut_short = False
        return result

    return marked


class KVCacheManager:
    """Knows which token is in every KV cell, and puts a request's longest cached prefix in place.

    It owns the radix tree, the cell table, the RAM tier, the pins, the text to draft from and the
    queue to the disk. A request holds a `Handle`, and goes through `plan` and `acquire`, then
    `decode` and `commit` any number of times, and `release`. Between two steps a handle's branch
    may be swapped out; planning again restores it.

    Its methods are not thread-safe, and must run inside `call`, which takes the lock and first
    recovers from any change that was cut short. The exceptions say so.
    """

    def __init__(
        self,
        engine: Engine,
        pool: Pool,
        reader: Reader,
        *,
        n_ctx: int,
        ram_bytes: int,
        disk: DiskTier | None = None,
        weights: WeightFiles | None = None,
        splicer: Splicer | None = None,
        draft: bool = False,
    ) -> None:
        self.engine = engine
        self.memory = pool.memory
        self.n_ctx = n_ctx
        self.lock = CacheLock()
        self.ram_bytes = ram_bytes
        history_bytes = min(ram_bytes // _HISTORY_SHARE, _MOST_HISTORY) if draft else 0
        self.history = History(history_bytes) if draft else None
        self.executor = Executor(engine, RamTier(pool, ram_bytes - history_bytes, Policy()))
        self.pins = Pins()
        self.deletions = Deletions()
        self.forgettings = 0
        self.reporter = Reporter(self, reader, has_disk=disk is not None)
        self.writer = DiskWriter(disk, weights) if disk and weights else None
        self.splicer = splicer
        self.external: weakref.ref[ExternalState] | None = None  # set while that has the engine
        self.disowned_from: Handle | None = None  # whose tokens sequence 0 then had
        self.guard: Guard | None = None  # set once other code has been given the context
        self.is_closed = False
        self.weights = weights
        self._has_told_of_other_code = False
        self._released: deque[Handle | PinnedPrefix] = deque()
        self._was_cut_short = False
        self._engine_failed = False
        self._weights_changed_at = 0

    @property
    def state(self) -> CacheState:
        return self.executor.state

    @property
    def ram(self) -> RamTier:
        return self.executor.ram

    def call(self, operation: Callable[[], T], *, in_background: bool = False) -> T:
        """Run `operation` on a sound cache, alone. Any thread may call this.

        Work `in_background` is for no request, so other code may be using the context meanwhile.
        If there is a `guard`, such an operation must leave the engine alone, and so does this.
        """

        def caught_up() -> T:
            if self._was_cut_short or self.executor.decoding or self.engine.torn:
                self._recover()
            while self._released:
                self._retire(self._released.popleft())
            return operation()

        def once_sound() -> T:
            if self.is_closed:
                raise ClosedError
            if self.guard is None:
                return caught_up()
            if not in_background:
                return self.guard.run(caught_up)
            if self._was_cut_short or self.executor.decoding:
                self.disown_engine()
            return operation()

        return self.lock.run(once_sound)

    def read(self, look: Callable[[], T]) -> T:
        """As `call`, for what changes nothing, and so may be done by a signal handler too."""
        if self.lock.interrupts_an_operation():
            return look()
        return self.call(look, in_background=True)

    def change(
        self,
        work: Callable[[Executor], T],
        *,
        trusts_engine: bool = True,
        in_background: bool = False,
    ) -> T:
        """As `call`, for a change that is not a step of a request.

        Without `trusts_engine`, the work itself deals with what other code did to the context.
        """

        def operation() -> T:
            return self._change(work, trusts_engine and not (in_background and self.guard))

        return self.call(operation, in_background=in_background)

    def change_in_step(self, work: Callable[[Executor], T]) -> T:
        """As `change`, for a caller that is already inside `call`."""
        return self._change(work, True)

    def plan(self, handle: Handle, demand: Demand, *, may_shift: bool = False) -> Plan:
        """Decide how to reuse the most of `demand.tokens`. Nothing is moved yet."""
        self._notice_tampering()
        self._heed_deletions(handle)
        if self.writer is not None and not self.writer.is_usable:
            demand = replace(demand, stored=NOTHING_STORED)
        if may_shift and self.splicer is not None:
            demand = self.splicer.widen(self.state, handle, demand)
        ram = self.executor.ram
        return Planner(self.state, ram.policy, ram.budget).plan(handle, demand)

    @_changes
    def acquire(
        self, handle: Handle, plan: Plan, blobs: Blobs, prompt: Prompt | None, n_computed: int
    ) -> Findings | None:
        """Carry out `plan`: swap others out, `seq_cp` a shared prefix, and restore the rest.

        `blobs` holds what the plan reads from disk. Pass `prompt` once, when a request begins:
        it then counts for the eviction policy and the statistics, and gets its report. Later,
        `n_computed` says how far the request had got.
        """
        self.reclaim_engine()
        findings = self.reporter.note_arrival(handle, plan, prompt) if prompt else None
        started = time.perf_counter()
        was_swapped_out = handle.resident() is None
        handle.keys = plan.demand.keys
        branch = self.executor.apply(plan, handle, blobs)
        if not handle.store and not branch.tip.private:
            self._discard_private(handle)
        handle.tip = branch.tip
        if was_swapped_out:
            handle.lost_work |= branch.length < min(n_computed, plan.demand.limit)
            if branch.length == n_computed > handle.prompt_length:
                self.executor.reopen(branch)
        if findings is None or prompt is None:
            return None
        return self.reporter.note_restored(findings, prompt, time.perf_counter() - started)

    @_changes
    def plan_checkpoints(
        self, handle: Handle, length: int, parting: int, expected: tuple[int, ...]
    ) -> None:
        """Choose where `decode` will save the window or recurrent state of a long prefill."""
        branch = handle.resident()
        assert branch is not None
        if handle.is_lookahead:
            if 2 * self.engine.sizes(branch.seq)[1] < self.executor.ram.free_bytes:
                handle.checkpoints = {length: False}
        elif handle.store and (self.executor.ram.budget or self.writer):
            across_chats = self.splicer is not None and self.splicer.across_chats
            gap = checkpoint_gap(self.n_ctx, across_chats=across_chats)
            handle.checkpoints = checkpoints_for(branch.length, length, parting, expected, gap)
            if branch.length == parting >= LEAST_SHARED:
                self.executor.checkpoint(branch)

    def is_harmless(self, handle: Handle, plan: Plan) -> bool:
        """Whether `plan` moves no running request, and all that it moves fits in free RAM."""
        leaving = {step.branch: 0 for step in plan.swap_outs}
        taken = plan.start
        if isinstance(taken, Take) and taken.length < taken.branch.length:
            is_left_behind = taken.branch.tip.used == handle.access.previous  # by its own chat
            leaving |= {} if is_left_behind else {taken.branch: taken.length}
        needed = 0.0
        for branch, kept in leaving.items():
            unsaved = (s for s in branch.tip.ancestry() if s.end > kept and not s.block)
            needed += sum(len(s.tokens) * self.state.token_bytes + 2 * SPAN_BYTES for s in unsaved)
            needed += 0 if branch.tip.checkpoint else self.engine.sizes(branch.seq)[1]
        return needed <= self.executor.ram.free_bytes and not any(
            map(self.state.is_active, leaving)
        )

    def can_continue(self, handle: Handle, length: int, cells: int) -> bool:
        """Whether the handle's branch is in place at `length`, with room for `cells` more."""
        branch = handle.resident()
        return (
            branch is not None
            and length == branch.tip.end
            and self.executor.is_in_step(branch.seq)
            and self.state.has_room(branch, cells)
        )

    @_changes
    def decode(self, parts: list[Decoding]) -> list[Logits]:
        """Decode one batch. Call `commit` next. The logits last until the next decode."""
        self._before_decoding(parts)
        return self.executor.decode(parts)

    @_changes
    def generate(self, parts: list[Decoding], sample: NextTokens) -> None:
        """As `decode`, for several steps. Set each part's `tokens` to all of them, and `commit`."""
        self._before_decoding(parts)
        self.executor.generate(parts, sample)

    @_changes
    def commit(self, counts: list[int]) -> None:
        """Keep so many tokens of each part of the batch. The rest were rejected drafts."""
        parts = self.executor.decoding
        self.executor.commit(counts)
        for part in parts:
            if part.handle.checkpoints and part.handle.resident():
                self._keep_checkpoint(part)

    @_changes
    def collect(self, moves: Sequence[Move], blobs: Blobs) -> list[MoveState]:
        """Take the state of a plan's moves in hand. `acquire` comes next, and may evict them."""
        return [collect(self.executor, move, blobs) for move in moves]

    @_changes
    def move(self, handle: Handle, moves: list[MoveState], tokens: Tokens) -> int:
        """Restore the moves that start where the handle's branch ends. Returns its new length."""
        branch = handle.resident()
        assert branch is not None and self.splicer is not None
        for move in moves if handle.began > self.epoch(handle.namespace) else ():
            if move.start == branch.length:
                self.splicer.move(self.executor, handle, move, tokens[move.start : move.stop])
        return branch.length

    @_changes
    def rewind(self, handle: Handle, length: int) -> None:
        """`seq_rm` the tokens past `length`, which are not worth saving, if the model can."""
        branch = handle.resident()
        if branch and length < branch.length and self.executor.is_in_step(branch.seq):
            self.executor.rewind(branch, length)
            handle.tip = branch.tip

    @_changes
    def swap_out(self, handle: Handle) -> None:
        """Move the handle's branch from the engine to RAM."""
        self._notice_tampering()
        if (branch := handle.resident()) is not None:
            self.executor.swap_out(branch)

    def release(self, handle: Handle) -> None:
        """End a request. It takes no lock and does the work later, so a finalizer may call it."""
        if not handle.finished:
            handle.finished = True
            if self.splicer or self.writer or self.history or not handle.store:
                self._released.append(handle)
            if self.writer is not None:
                self.writer.wake()

    def unpin(self, prefix: PinnedPrefix) -> None:
        """Take one pin off `prefix`. Like `release`, it may be called from anywhere."""
        self._released.append(prefix)

    def has_lost_pins(self) -> bool:
        """It takes no lock, which is enough to say no."""
        return bool(self.pins.lost(self.executor))

    def epoch(self, namespace: str) -> int:
        """It changes when logits or state that were kept outside the cache must not be used again.

        It takes no lock.
        """
        return max(self.deletions.last(namespace), self._weights_changed_at)

    def estimate_reuse(self, handle: Handle, tokens: Tokens, limit: int) -> int:
        """About how much memory could serve. It takes no lock, so the answer is only a hint."""
        state = self.state
        match = state.tree.match(handle.namespace, tokens, (), handle.graft or 0)
        length = min(match.length, limit)
        if not self.memory.needs_checkpoints:
            return length
        tips = {branch.tip for branch in list(state.branches.values())}
        resumable = (s.end for s in reversed(match.spans) if s.checkpoint or s in tips)
        return next((end for end in resumable if end <= length), 0)

    def start_writer(self) -> None:
        """Start the disk writer's thread, if it is needed and not running. Any thread may."""
        if (writer := self.writer) is not None:
            writer.start(self._collect_for_disk)

    def reclaim_engine(self) -> None:
        """Set aside any external state that has the engine. Only within a change."""
        if self.external is not None:
            external = self.external()
            if external is not None and external.saved is None and self.engine.end(0):
                external.saved = self.engine.save_sequence(0)
            if self.external is DISOWNED and not self._has_told_of_other_code:
                self._has_told_of_other_code = True
                log.warning("other code has used the context; after that, state comes from RAM")
            self.engine.clear()
            self.external = self.disowned_from = None

    def disown_engine(self) -> None:
        """Forget what the engine holds, without touching it. The next request clears it."""
        if self.external is not None:
            return
        self.external, executor = DISOWNED, self.executor
        executor.unlock()
        executor.decoding = []
        executor.unsure.clear()
        self.engine.torn.clear()
        if self._was_cut_short:
            self._audit_or_empty()
        branches = self.state.branches
        self.disowned_from = (
            branches[0].owner if 0 in branches and not self._was_cut_short else None
        )
        was_cut_short, self._was_cut_short = self._was_cut_short, True
        for branch in list(branches.values()):
            self.state.close(branch)
        self._was_cut_short = was_cut_short

    def note_new_weights(self) -> None:
        """Nothing that memory holds is right any more. Only within a change."""
        self._weights_changed_at = next_moment()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Empty the engine and RAM. Only within a change."""
        old = self.executor
        for branch in old.state.branches.values():
            branch.owner = None
        if self.external is None:
            self.engine.clear()
        ram = RamTier(old.state.pool, old.ram.budget, old.ram.policy)
        ram.evictions = old.ram.evictions
        self.pins.lapse()
        if self.history is not None:
            self.history.clear()
        if self.writer is not None:
            self.writer.waiting.clear()
        if self.splicer is not None:
            self.splicer.clear()
        self.executor = Executor(self.engine, ram)
        old.tree.free()

    def is_current(self, span: Span | None) -> bool:
        """Whether `span` is of this tree, and not of one from before `start_afresh`."""
        if span is None or span.parent is None:
            return False
        root = span.root()
        return root is self.state.tree.roots.get(root.namespace)

    def close(self) -> None:
        """Refuse every later `call`. Any thread may call this; it waits for the running one."""

        def free() -> None:
            self.is_closed = True
            self.state.tree.free()
            if self.weights is not None:
                self.weights.close()

        self.lock.run(free)

    @_changes
    def _change(self, work: Callable[[Executor], T], trusts_engine: bool) -> T:
        if trusts_engine:
            self._notice_tampering()
        return work(self.executor)

    def _before_decoding(self, parts: list[Decoding]) -> None:
        for part in parts:
            self._heed_deletions(part.handle)
        if len(parts) > 1 and self.state.pool.defragments:
            self.executor.defragment([part.branch for part in parts])

    def _heed_deletions(self, handle: Handle) -> None:
        """A request that began before a deletion may hold the deleted text: it stores no more."""
        if self.deletions.overtook(handle):
            handle.store = False

    def _notice_tampering(self) -> None:
        """Call it before trusting or cutting a branch: a cut could hide a position that is off."""
        if self.external is None and recovery.was_tampered_with(self.executor):
            self.disown_engine()

    def _collect_for_disk(self) -> None:
        """Entering is enough to copy what has just finished. What found the queue full waits."""
        writer = self.writer
        assert writer is not None

        def collect(executor: Executor) -> None:
            if self.guard is None:  # else it waits for the next request, or a flush
                writer.collect(executor)

        if self.call(lambda: len(writer.waiting), in_background=True):
            self.change(collect, in_background=True)

    def _keep_checkpoint(self, part: Decoding) -> None:
        branch, handle = part.branch, part.handle
        if (is_spare := handle.checkpoints.pop(branch.length, None)) is None:
            return
        if not self.executor.checkpoint(branch) and self.writer is not None:
            self.writer.copy_tip(self.executor, handle)
        if is_spare:
            self.executor.ram.mark_spare(branch.tip)

    @_changes
    def _retire(self, released: Handle | PinnedPrefix) -> None:
        if isinstance(released, PinnedPrefix):
            self.pins.count_down(self.executor, released)
        elif released.finished:  # else low-level calls have gone on with it
            self._notice_tampering()
            self._heed_deletions(released)
            if not released.store:
                self._discard_private(released)
            elif self.is_current(released.tip):
                try:
                    self._remember(released)
                except Exception:
                    log_fault("remembering a chat")
                if self.writer is not None:
                    self.writer.add(self.executor, released)

    def _remember(self, handle: Handle) -> None:
        """Note a finished request as a source of moves, and as text to draft from."""
        if self.splicer is not None:
            self.splicer.remember(handle)
        if self.history is not None and handle.new_from is not None and handle.tip is not None:
            tokens = handle.tip.path_tokens()
            if len(tokens) > handle.new_from and not any(s.removed for s in handle.tip.ancestry()):
                self.history.add(
                    handle.namespace, tokens[max(0, handle.new_from - LONGEST_MATCH) :]
                )
                handle.new_from = len(tokens)

    def _discard_private(self, handle: Handle) -> None:
        """Remove what a request with `store=False` has decoded."""
        path = handle.tip.path() if handle.tip else []
        top = next((span for span in path if span.private and not span.removed), None)
        if top is not None and self.is_current(top):
            self.executor.discard(top)

    def _audit_or_empty(self) -> None:
        try:
            audit_records(self.state, self.pins.tips())
        except ConsistencyError as error:  # an interrupt arrived in the middle of bookkeeping
            log.warning("emptying the cache: %s", error)
            self.start_afresh()

    def _recover(self) -> None:
        self._was_cut_short = True
        self.executor.unlock()
        self._audit_or_empty()
        recovery.repair(self.executor, engine_failed=self._engine_failed)
        self.executor.ram.enforce_budget()
        self._was_cut_short = self._engine_failed = False
