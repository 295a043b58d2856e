"""Seeing that other code has used a context.

llama.cpp's performance counters show any decode. They don't show a loaded state, a moved cell or
an adapter that was set and taken off again, so the bindings' calls for those are counted too,
through ctypes' `errcheck`. That hook is set only once a context has been handed out.
"""

from __future__ import annotations

import ctypes
import weakref
from functools import partial
from typing import Any, NamedTuple

from llama_cpp import llama_cpp as api

from llamaprefix.engine.upstream import library

# The first argument of each is a context, or its memory.
_CHANGE_WEIGHTS = ("set_adapters_lora", "set_adapter_cvec", "set_causal_attn", "opt_epoch")
_CHANGE_CELLS = (
    *("decode", "memory_clear"),
    *(f"memory_seq_{verb}" for verb in ("add", "cp", "div", "keep", "rm")),
    *(f"state_{verb}" for verb in ("set_data", "load_file")),
    *(f"state_seq_{verb}" for verb in ("set_data", "set_data_ext", "load_file")),
)
_JUST_RESET = (1, 1, 0.0, 0.0)  # llama.cpp never reports a count of 0

_watches: weakref.WeakValueDictionary[int | None, ContextWatch] = weakref.WeakValueDictionary()


class Usage(NamedTuple):
    """What has been done to a context so far, by us or by anyone."""

    calls: int
    counters: tuple[int, int, float, float]

    def shows_use_since(self, earlier: Usage) -> bool:
        return self.calls != earlier.calls or self.counters not in (earlier.counters, _JUST_RESET)


class ContextWatch:
    """Counts the calls that change one context, for as long as this object lives."""

    def __init__(self, ctx: api.llama_context_p) -> None:
        self.calls = 0
        self.weight_changes = 0  # those of the calls after which a token has other state
        self._ctx = ctx
        for pointer in (ctx, api.llama_get_memory(ctx)):
            _watches[_address(pointer)] = self
        for name in (*_CHANGE_WEIGHTS, *_CHANGE_CELLS):
            if (function := vars(library).get(f"llama_{name}")) is not None:  # it has a binding
                function.errcheck = partial(_count, name in _CHANGE_WEIGHTS)

    def usage(self) -> Usage:
        api.llama_synchronize(self._ctx)  # only then does a decode reach the counters
        data = api.llama_perf_context(self._ctx)
        return Usage(self.calls, (data.n_p_eval, data.n_eval, data.t_p_eval_ms, data.t_eval_ms))


def _count(changes_weights: bool, result: Any, function: object, arguments: tuple[Any, ...]) -> Any:
    if (watch := _watches.get(_address(arguments[0]))) is not None:
        watch.calls += 1
        watch.weight_changes += changes_weights
    return result


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value
