"""Letting other code use the raw context, as it could stock's.

From the first `llm.ctx` on, the manager has a guard, and whenever a call returns to the user's
code, sequence 0 holds that call's tokens and the engine nothing else.
"""

from __future__ import annotations

import contextlib
import threading

from llamaprefix.cache.guard import share_context
from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.call import Call
from llamaprefix.errors import LlamaPrefixError


def hand_out(backend: Backend, call: Call) -> None:
    """The user's code is about to get the pointer. `call` is the one that the instance shows."""
    manager = backend.manager
    if manager.guard is None:
        if backend.model.lookahead is not None:  # it would decode between requests
            backend.model.lookahead.stop(wait=not manager.lock.is_held_here())
        share_context(manager)
    if manager.lock.interrupts_an_operation():  # a signal handler gets the engine as it is
        return
    if call.external is not None:
        backend.exclusive.resume(call.external)
    elif not backend.show(call, call.n_tokens) and not call.running:
        backend.take_engine(call)


def before_returning(backend: Backend, call: Call) -> None:
    """It also waits for the end of the step that gave the call its last output."""
    call.thread = threading.get_ident()
    backend.show(call, max(1, call.n_tokens))


def after_ending(backend: Backend, call: Call) -> None:
    """Do now what a background thread would: copy the call's state to RAM and for the disk.

    If the garbage collector has ended a stream on another thread, that waits for the next request.
    """
    if call.thread == threading.get_ident():
        with contextlib.suppress(LlamaPrefixError):  # closed, or in the middle of a step
            before_returning(backend, call)
