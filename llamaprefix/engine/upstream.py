"""All that we use of llama-cpp-python beyond its public API, and what differs by release or build.

To support a new release: run the tests and `scripts/architectures` on it, and add it to `TESTED`.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import sys
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as api
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp._internals import LlamaContext, LlamaModel, LlamaSampler
from llama_cpp._utils import suppress_stdout_stderr
from llama_cpp.llama import Llama as StockLlama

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


@functools.cache
def ggml(name: str, result: Any = None, *parameters: Any, part: str = "ggml-base") -> Any:
    """A function of the ggml that libllama uses. `part` is the library that has it.

    A wheel has each library under several names, as copies, and each copy would have a registry
    of devices of its own. So the name is looked up through libllama, which Windows alone can't do.
    """
    owner = load_shared_library(part, api._base_path) if sys.platform == "win32" else library
    return ctypes.CFUNCTYPE(result, *parameters)((name, owner))


@functools.cache
def missing_names() -> list[str]:
    """Those of `PRIVATE_NAMES` that this release lacks. It also warns, once, of an untested one."""
    if llama_cpp.__version__ not in TESTED:
        message = "llama-cpp-python %s has not been tested with llamaprefix; %s have"
        log.warning(message, llama_cpp.__version__, " and ".join(TESTED))
    return sorted(PRIVATE_NAMES - {*vars(StockLlama), *StockLlama.__init__.__code__.co_names})
