"""`save_state` and `load_state`, in stock's format: the state of one call, in sequence 0."""

from __future__ import annotations

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import LlamaState

from llamaprefix.dropin.attributes import CallAttributes
from llamaprefix.dropin.call import Call, Origin
from llamaprefix.dropin.frames import Phase
from llamaprefix.engine.layout import check_context_state
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import StateError


def save(llm: CallAttributes) -> LlamaState:
    frames, backend = llm._prefix_frames, llm._prefix_frames.backend
    call = frames.current()

    def alone_in_the_engine() -> LlamaState:
        frames.hold_engine()
        backend.notice_foreign_tokens(call)
        if call.handle.is_approximate():  # a state has no way to say so, so it is made exact
            call.scores.known[:] = False
        backend.fill_scores(call, 0, call.n_tokens)
        if call.external is not None or call.images:
            backend.take_engine(call)
            return StockLlama.save_state(llm)
        handle = backend.handle_beside(call)
        try:
            backend.isolate(handle, call.tokens)
            return StockLlama.save_state(llm)
        finally:
            backend.loop.release(handle)

    return frames.run(call, Phase.CALL, alone_in_the_engine)


def load(llm: CallAttributes, state: LlamaState) -> None:
    """Nothing says which weights or adapter made the state, so it never enters the cache."""
    frames, backend = llm._prefix_frames, llm._prefix_frames.backend
    check_context_state(
        state.llama_state, state.llama_state_size, llm.metadata["general.architecture"]
    )
    if not 0 <= state.n_tokens <= min(backend.n_ctx, len(state.input_ids)):
        raise StateError(f"a state of {state.n_tokens} tokens doesn't fit n_ctx={backend.n_ctx}")
    as_tokens(state.input_ids[: state.n_tokens], backend.n_vocab)

    # It is loaded aside, so that a failure leaves the instance as it was.
    loaded = backend.new_call(frames.latest.options, frames.latest, inherit=False)
    own_ids, seed = loaded.input_ids, llm._seed

    def alone_in_the_engine() -> None:
        llm._ctx.take_engine()
        try:
            StockLlama.load_state(llm, state)
            backend.exclusive.check_loaded(state.n_tokens)
        except (RuntimeError, ValueError) as error:
            llm._seed, loaded.external = seed, None
            raise StateError(
                f"the state is damaged, or from another model or other settings: {error}"
            ) from error

    frames.run(loaded, Phase.CALL, alone_in_the_engine)
    own_ids[: state.n_tokens] = loaded.tokens
    loaded.input_ids, loaded.evaluated, loaded.origin = own_ids, state.n_tokens, Origin.LOADED
    loaded.epoch = backend.manager.epoch(loaded.options.namespace)
    loaded.scores.align(loaded.tokens[: len(loaded.scores.known)], 0)
    loaded.scores.known[: state.n_tokens] = True
    _take_place(llm, loaded)


def _take_place(llm: CallAttributes, loaded: Call) -> None:
    frames = llm._prefix_frames
    if (frame := frames.local.frame) is None:
        frames.show(loaded)
        return
    frames.backend.reset(frame.call)
    for name in ("input_ids", "n_tokens", "evaluated", "scores", "external", "origin", "epoch"):
        setattr(frame.call, name, getattr(loaded, name))
