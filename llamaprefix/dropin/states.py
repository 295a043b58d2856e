"""`save_state` and `load_state`, in stock's format: the state of one request, in sequence 0."""

from __future__ import annotations

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import LlamaState

from llamaprefix.dropin.attributes import RequestAttributes
from llamaprefix.dropin.frames import Phase
from llamaprefix.dropin.request import Bequest, Request
from llamaprefix.engine.layout import check_context_state
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import StateError


def save(llm: RequestAttributes) -> LlamaState:
    frames, backend = llm._prefix_frames, llm._prefix_frames.backend
    request = frames.current()
    with frames.enter(request, Phase.CALL) as frame:
        frame.hold_engine()
        backend.notice_foreign_tokens(request)
        if request.cursor.is_approximate():  # a state has no way to say so, so it is made exact
            request.scores.known[:] = False
        backend.fill_scores(request, 0, request.n_tokens)
        if request.guest is not None:
            backend.lender.resume(request.guest)
            return StockLlama.save_state(llm)
        cursor = backend.cursor_beside(request)
        try:
            backend.lender.isolate(cursor, request.tokens)
            return StockLlama.save_state(llm)
        finally:
            backend.guard.finish(cursor)


def load(llm: RequestAttributes, state: LlamaState) -> None:
    """Nothing says which weights or adapter made the state, so it never enters the cache."""
    frames, backend = llm._prefix_frames, llm._prefix_frames.backend
    check_context_state(
        state.llama_state, state.llama_state_size, llm.metadata["general.architecture"]
    )
    if not 0 <= state.n_tokens <= min(backend.n_ctx, len(state.input_ids)):
        raise StateError(f"a state of {state.n_tokens} tokens doesn't fit n_ctx={backend.n_ctx}")
    as_tokens(state.input_ids[: state.n_tokens], backend.n_vocab)

    # It is loaded aside, so that a failure leaves the instance as it was.
    loaded = backend.new_request(frames.latest.options, frames.latest, inherit=False)
    own_ids, seed = loaded.input_ids, llm._seed
    with frames.enter(loaded, Phase.CALL):
        llm._ctx.borrow()
        try:
            StockLlama.load_state(llm, state)
            backend.lender.check_loaded(state.n_tokens)
        except (RuntimeError, ValueError) as error:
            llm._seed, loaded.guest = seed, None
            raise StateError(
                f"the state is damaged, or from another model or other settings: {error}"
            ) from error
    own_ids[: state.n_tokens] = loaded.tokens
    loaded.input_ids, loaded.evaluated, loaded.bequest = own_ids, state.n_tokens, Bequest.LOADED
    loaded.epoch = backend.scheduler.epoch
    loaded.scores.align(loaded.tokens[: len(loaded.scores.known)], 0)
    loaded.scores.known[: state.n_tokens] = True
    _take_place(llm, loaded)


def _take_place(llm: RequestAttributes, loaded: Request) -> None:
    frames = llm._prefix_frames
    if (frame := frames.local.frame) is None:
        frames.show(loaded)
        return
    frames.backend.reset(frame.request)
    for name in ("input_ids", "n_tokens", "evaluated", "scores", "guest", "bequest", "epoch"):
        setattr(frame.request, name, getattr(loaded, name))
