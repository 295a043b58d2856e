"""The prefix cache that llama-cpp-python lacks. Names that are not listed here are private."""

import typing

import llama_cpp

from llamaprefix.config import CacheConfig
from llamaprefix.diagnosis import Cause, Diagnosis
from llamaprefix.dropin.asynchronous import AsyncLlama
from llamaprefix.dropin.chat_handler import ChatHandler
from llamaprefix.dropin.install import install
from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import (
    ClosedError,
    ConfigError,
    ConsistencyError,
    EngineError,
    LlamaPrefixError,
    PinError,
    PromptError,
    SamplingError,
    StateError,
    StoreError,
)
from llamaprefix.model.prefix_cache import Pin, PrefixCache
from llamaprefix.report import Cell, Reason, Report, Score, Stats

__all__ = [
    "AsyncLlama",
    "CacheConfig",
    "Cause",
    "Cell",
    "ChatHandler",
    "ClosedError",
    "ConfigError",
    "ConsistencyError",
    "Diagnosis",
    "EngineError",
    "Llama",
    "LlamaPrefixError",
    "Pin",
    "PinError",
    "PrefixCache",
    "PromptError",
    "Reason",
    "Report",
    "SamplingError",
    "Score",
    "StateError",
    "Stats",
    "StoreError",
    "install",
]


def __getattr__(name: str) -> typing.Any:
    """Upstream's other names, so that `from llama_cpp import Llama, LlamaGrammar` moves whole."""
    if name.startswith("_") or not hasattr(llama_cpp, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(llama_cpp, name)
