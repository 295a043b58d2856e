"""All that we use of llama-cpp-python beyond its public API, and what differs by release or build.

To support a new release: run the tests and `scripts/architectures` on it, and add it to `TESTED`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator

import llama_cpp
from llama_cpp import llama_cpp as api
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp._internals import LlamaContext, LlamaModel, LlamaSampler
from llama_cpp._utils import suppress_stdout_stderr
from llama_cpp.llama import Llama as StockLlama

from llamaprefix import forking

__all__ = ["LlamaContext", "LlamaModel", "LlamaSampler", "suppress_stdout_stderr"]

log = logging.getLogger("llamaprefix")

TESTED = ("0.3.36", "0.3.38")

# The private attributes of stock's `Llama` that our subclass reads, writes or overrides.
PRIVATE_NAMES = frozenset(
    {"_model", "_ctx", "_stack", "_n_vocab", "_n_ctx", "_chat_handlers", "_logits_all", "_seed"}
    | {"_sampler", "_requires_eval", "_scores", "_input_ids", "_init_sampler", "_create_completion"}
)
# Their memory aborts on a ranged `seq_cp`, even where its saved state looks like any hybrid's.
WHOLE_SEQUENCES_ONLY = ("glm5-next", "kimi-k31", "qwen4exp")
# The stopping criterion that upstream gives every Jinja chat.
JINJAS_CRITERION = "Jinja2ChatFormatter.__call__.<locals>.stop_on_last_token"

library = api._lib  # for the C functions that have no binding
_KV_ROWS = b"Flash Attention over K/V rows enabled"
POOL_PAST_TRAINING = b"possible training context overflow"
VALUES_PADDED = b"FA is not enabled - padding V cache"
log_lock = forking.fork_safe_lock()


@functools.cache
def ggml_library(name: str) -> ctypes.CDLL:
    loaded: ctypes.CDLL = load_shared_library(name, api._base_path)
    return loaded


@functools.cache
def missing_names() -> list[str]:
    """Those of `PRIVATE_NAMES` that this release lacks. It also warns, once, of an untested one."""
    if llama_cpp.__version__ not in TESTED:
        message = "llama-cpp-python %s has not been tested with llamaprefix; %s have"
        log.warning(message, llama_cpp.__version__, " and ".join(TESTED))
    return sorted(PRIVATE_NAMES - {*vars(StockLlama), *StockLlama.__init__.__code__.co_names})


class Capabilities:
    """What llama.cpp decides as it makes a context, and tells only its log."""

    def __init__(self) -> None:
        self.idle_cells_are_free = False  # a sequence attends over its own cells alone
        self.untrue: set[bytes] = set()  # warnings that don't hold for the model as we run it

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Make the context inside. The log is the whole process's, so loads take turns."""
        before, data = api.llama_log_callback(), ctypes.c_void_p()

        def hear(level: int, text: bytes, _: object) -> None:
            self.idle_cells_are_free |= _KV_ROWS in text
            if not any(warning in text for warning in self.untrue):
                before(level, text, data)

        callback = api.llama_log_callback(hear)
        with log_lock:
            api.llama_log_get(ctypes.byref(before), ctypes.byref(data))
            try:
                api.llama_log_set(callback, data)
                yield
            finally:
                api.llama_log_set(before, data)
