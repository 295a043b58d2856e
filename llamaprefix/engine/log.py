"""Hearing what llama.cpp tells only its log: kernels, sizes, and the causes of failures."""

from __future__ import annotations

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llama_cpp import llama_cpp as api

from llamaprefix import forking

POOL_PAST_TRAINING = "possible training context overflow"
VALUES_PADDED = "FA is not enabled - padding V cache"

_ERROR = 4  # ggml's level
_KV_ROWS = "Flash Attention over K/V rows enabled"
_STATE_SIZE = re.compile(r"llama_(?:kv_cache|memory)\w*: size = +([\d.]+) MiB")
_SCRATCH_SIZE = re.compile(r"compute buffer size = +([\d.]+) MiB")
_FAILED_COMMANDS = re.compile(r"command buffer \d+ failed with status \d+")  # Metal's words

lock = forking.fork_safe_lock()  # the log is the whole process's


class LoadLog:
    """What llama.cpp says while it loads a model or makes a context."""

    def __init__(self) -> None:
        self.untrue: set[str] = set()  # warnings to drop, as they don't hold for how we run it
        self.has_kv_rows = False  # the kernel with which a sequence attends over its cells alone
        self.state_bytes = 0
        self.scratch_bytes = 0
        self.errors: list[str] = []

    @contextlib.contextmanager
    def listening(self, *, is_silent: bool = False) -> Iterator[None]:
        """Load inside. Loads take turns, and a `ValueError` is given llama.cpp's own reason."""
        thread = threading.get_ident()

        def hear(level: int, text: str) -> bool:
            if threading.get_ident() != thread:
                return True
            self._note(level, text)
            return not (is_silent or any(warning in text for warning in self.untrue))

        with lock:
            before = current_callback()
            callback = _in_front_of(*before, hear)
            try:
                api.llama_log_set(callback, before[1])
                yield
            except ValueError as error:
                if self.errors:
                    error.args = (f"{error} ({'; '.join(self.errors[:2])})",)
                raise
            finally:
                api.llama_log_set(*before)

    def _note(self, level: int, text: str) -> None:
        self.has_kv_rows |= _KV_ROWS in text
        if found := _STATE_SIZE.match(text):
            self.state_bytes += int(float(found[1]) * 2**20)
        elif found := _SCRATCH_SIZE.search(text):
            self.scratch_bytes += int(float(found[1]) * 2**20)
        elif level == _ERROR:
            self.errors.append(ascii(text.strip())[1:-1])  # it may quote the file


class DeviceFailures:
    """Metal returns 0 for a decode that failed, and says so only in the log, on that thread."""

    def __init__(self) -> None:
        self._heard = threading.local()
        self._callbacks: list[Any] = []  # kept, since other code may have chained to any of them

    def listen(self) -> None:
        """Call it before each decode, since any code may have set another log meanwhile."""
        self._heard.failure = None
        if not lock.acquire(blocking=False):  # a load passes all on to the log that it found
            return
        try:
            before = current_callback()
            if not self._callbacks or _address(before[0]) != _address(self._callbacks[-1]):
                self._callbacks.append(_in_front_of(*before, self._hear))
                api.llama_log_set(self._callbacks[-1], before[1])
        finally:
            lock.release()

    def heard(self) -> str | None:
        """On this thread, since `listen`."""
        return getattr(self._heard, "failure", None)

    def _hear(self, level: int, text: str) -> bool:
        if level == _ERROR and (found := _FAILED_COMMANDS.search(text)):
            self._heard.failure = found[0]
        return True


device_failures = DeviceFailures()


def current_callback() -> tuple[Any, ctypes.c_void_p]:
    """And the data that goes with it. Hold `lock`, or it may be a load's, which is soon freed."""
    callback, data = api.llama_log_callback(), ctypes.c_void_p()
    api.llama_log_get(ctypes.byref(callback), ctypes.byref(data))
    return callback, data


def _in_front_of(callback: Any, data: ctypes.c_void_p, hear: Callable[[int, str], bool]) -> Any:
    """A callback that passes a line on if `hear` says so."""

    def first(level: int, text: bytes, _: object) -> None:
        if hear(level, text.decode(errors="replace")):
            callback(level, text, data)

    return api.llama_log_callback(first)


def _address(callback: Any) -> int | None:
    return ctypes.cast(callback, ctypes.c_void_p).value
