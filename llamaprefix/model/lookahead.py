"""Using idle time to decode what a chat's next turn will start with, and to replace moved state."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from llamaprefix import forking
from llamaprefix.core.branch import Handle
from llamaprefix.core.tokens import Tokens
from llamaprefix.errors import TEMPLATE_FAULTS, Cancelled, LlamaPrefixError
from llamaprefix.faults import log_fault
from llamaprefix.model.options import Options
from llamaprefix.scheduler.loop import QUIET_SECONDS, EngineLoop
from llamaprefix.scheduler.request import NotWorthIt
from llamaprefix.scheduler.upkeep import warm_up

log = logging.getLogger("llamaprefix")

THREAD_NAME = "llamaprefix-lookahead"
_SHARE_OF_TTL, _LEAST_WAIT = 32, 0.5  # for which a chat waits; seconds
_MOST_CHATS = 16  # that wait for an idle moment; the oldest is dropped

NextTurns = Callable[[], tuple[Tokens | None, Tokens | None]]  # the chat whole, and trimmed


@dataclass(eq=False)
class _Chat:
    finished: Handle
    next_turns: NextTurns | None
    offered: float = field(default_factory=time.monotonic)
    left: list[tuple[Tokens, bool]] | None = None  # to decode, and whether each is trimmed


class Lookahead:
    """Owns the chats that have just finished, and a thread that works on them while all is idle.

    That thread is a caller like any other: it renders the template, and hands the loop a request,
    which the loop cancels as soon as another comes. Any thread may `offer`.
    """

    def __init__(self, loop: EngineLoop, ttl: float | None) -> None:
        self._loop = loop
        self._longest_wait = math.inf if ttl is None else max(ttl / _SHARE_OF_TTL, _LEAST_WAIT)
        self._chats: deque[_Chat] = deque(maxlen=_MOST_CHATS)
        self._working = threading.Lock()
        self._stopped = threading.Event()
        forking.reset_after_fork(self)

    @property
    def is_done(self) -> bool:
        return not (self._chats or self._working.locked())

    def offer(
        self, finished: Handle, options: Options, next_turns: NextTurns | None = None
    ) -> None:
        """`next_turns` is called later, on the thread, and must keep no `Llama` alive till then.

        Without it, the request's own tokens are decoded again if their state is approximate.
        """
        has_work = next_turns is not None or finished.is_approximate()
        if has_work and options.store and options.reuse and not self._stopped.is_set():
            self._chats.append(_Chat(finished, next_turns))
            if not self._working.locked():
                with contextlib.suppress(RuntimeError):  # no thread can be had; the next may
                    threading.Thread(target=self._work, name=THREAD_NAME, daemon=True).start()

    def forget(self, is_deleted: Callable[[str], bool]) -> None:
        for chat in list(self._chats):
            if is_deleted(chat.finished.namespace):
                with contextlib.suppress(ValueError):  # the thread has just taken it
                    self._chats.remove(chat)

    def stop(self, *, wait: bool) -> None:
        self._stopped.set()
        self._chats.clear()
        with self._working if wait else contextlib.nullcontext():
            pass

    def after_fork(self) -> None:
        self._chats.clear()
        self._working, self._stopped = threading.Lock(), threading.Event()

    def _is_wanted(self, chat: _Chat) -> bool:
        """Decoding it must neither undo a deletion, nor renew text that is about to expire."""
        is_fresh = time.monotonic() - chat.offered < self._longest_wait
        return is_fresh and not self._loop.manager.deletions.overtook(chat.finished)

    def _work(self) -> None:
        while self._chats and self._working.acquire(blocking=False):
            try:
                while self._chats and not self._stopped.wait(QUIET_SECONDS):
                    if self._loop.is_idle():
                        self._take_one()
            finally:
                if self._stopped.is_set():
                    self._chats.clear()
                self._working.release()

    def _take_one(self) -> None:
        """The chat that finished last goes first, since it is likeliest to be in the engine."""
        try:
            chat = self._chats.pop()
        except IndexError:  # it has just been forgotten
            return
        try:
            if chat.left is None:
                chat.left = []
                chat.left = self._prompts(chat)
            while chat.left and self._is_wanted(chat):
                self._decode(chat, *chat.left[0])
                del chat.left[0]
        except Cancelled:
            self._chats.append(chat)
        except LlamaPrefixError as error:  # only a head start is lost
            log.debug("no lookahead: %s", type(error).__name__)
        except Exception:
            log_fault("lookahead")

    def _prompts(self, chat: _Chat) -> list[tuple[Tokens, bool]]:
        whole = trimmed = None
        with contextlib.suppress(*TEMPLATE_FAULTS):  # it may refuse the next turn
            whole, trimmed = chat.next_turns() if chat.next_turns else (None, None)
        if whole is None and trimmed is None and chat.finished.is_approximate():
            whole = self._loop.manager.read(chat.finished.held_tokens)
        prompts = (whole, False), (trimmed, True)
        return [(ids, is_trimmed) for ids, is_trimmed in prompts if ids is not None and len(ids)]

    def _decode(self, chat: _Chat, tokens: Tokens, is_trimmed: bool) -> None:
        handle = chat.finished.for_lookahead(len(tokens), is_outgrown=not is_trimmed)
        request = warm_up(handle, tokens, cancel=self._stopped)
        try:
            with contextlib.suppress(NotWorthIt):
                self._loop.evaluate(request)
        finally:
            self._loop.release(handle)
