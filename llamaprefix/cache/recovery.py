"""Getting back to what is certain, after an exception or after other code used the context."""

from __future__ import annotations

from llamaprefix.cache.decoding import Decoding
from llamaprefix.cache.executor import Executor


def repair(executor: Executor, *, engine_failed: bool) -> None:
    """Settle the sequences that an interrupted operation was touching. Safe to repeat."""
    state, engine = executor.state, executor.engine
    engine.reset_scratch()
    executor.unsure |= engine.torn
    for seq in executor.unsure:  # first, since settling a decode may save any other sequence
        engine.remove(seq)
        if seq in state.branches:
            state.close(state.branches[seq])
    executor.unsure.clear()
    for part in executor.decoding:
        _settle_decode(executor, part, engine_failed)
    executor.decoding = []


def _settle_decode(executor: Executor, decoding: Decoding, engine_failed: bool) -> None:
    state, branch = executor.state, decoding.branch
    if engine_failed and not executor.memory.rewinds:
        # An aborted decode spoils every recurrent state. The attention cells are still good.
        for other in list(state.branches.values()):
            executor.abandon(other)
    elif state.branches.get(branch.seq) is branch:
        end, start = executor.engine.end(branch.seq), executor.position(branch, branch.length)
        if executor.is_in_step(branch.seq) and not engine_failed:
            return
        finished = branch.length == decoding.start and end == start + len(decoding.tokens)
        if finished and not (engine_failed or decoding.is_draft or decoding.image):
            state.decode(branch, decoding.handle, decoding.tokens)
        elif executor.memory.needs_checkpoints:
            executor.abandon(branch)
        elif end < start:  # its tail was being moved
            executor.drop(branch)
        else:
            executor.engine.truncate(branch.seq, start)


def was_tampered_with(executor: Executor) -> bool:
    """Whether positions show that other code has used the context. Also notes recycled windows."""
    state = executor.state
    if not all(map(executor.is_in_step, range(state.pool.branches))):
        return True
    for branch in state.branches.values():
        executor.note_window(branch)
    loses_no_cell = not executor.memory.needs_checkpoints
    return loses_no_cell and any(branch.lowest > 0 for branch in state.branches.values())
