"""The one place that tells which kind of memory a model has."""

from __future__ import annotations

import ctypes

from llama_cpp import llama_cpp as api

from llamaprefix.core.memory import Dense, Hybrid, Memory, Recurrent, SlidingWindow
from llamaprefix.engine import layout
from llamaprefix.engine.upstream import WHOLE_SEQUENCES_ONLY


def classify(model: api.llama_model_p, *, has_weights: bool = True) -> Memory:
    """By what the model says. Without the weights, llama.cpp doesn't read the window's size."""
    stated = hyperparameter(model, "attention.sliding_window")
    window = api.llama_model_n_swa(model) if has_weights else int(stated) if stated.isdigit() else 0
    if api.llama_model_is_recurrent(model):
        return Recurrent()
    if api.llama_model_is_hybrid(model):
        return Hybrid(window)
    return SlidingWindow(window) if window else Dense()


def recognise(model: api.llama_model_p, empty: bytes, empty_partial: bytes) -> Memory | None:
    """That kind, if an empty sequence saves as it should. Only then may ranges of cells be used."""
    memory = classify(model)
    if type(memory) is SlidingWindow and len(empty_partial) == layout.HEADER_BYTES:
        memory = Dense()  # it states a window that no layer uses
    is_known = layout.is_layout_of(memory, empty, empty_partial)
    return memory if is_known and _architecture(model) not in WHOLE_SEQUENCES_ONLY else None


def lack_of_prefixes(ctx: api.llama_context_p) -> str | None:
    """Why no prefix has a state of its own in this context, if none has."""
    if api.llama_get_memory(ctx) is None:
        return "it keeps no state"
    if api.llama_model_has_encoder(api.llama_get_model(ctx)):
        return "its state depends on its encoder's input"
    if not api.llama_get_causal_attn(ctx):
        return "its attention is not causal, so a prefix's state depends on what follows it"
    return None


def hyperparameter(model: api.llama_model_p, name: str) -> str:
    """The metadata value `<architecture>.<name>`, or "" if there is none."""
    return _metadata(model, f"{_architecture(model)}.{name}")


def _architecture(model: api.llama_model_p) -> str:
    return _metadata(model, "general.architecture")


def _metadata(model: api.llama_model_p, key: str) -> str:
    value = ctypes.create_string_buffer(128)
    api.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode()
