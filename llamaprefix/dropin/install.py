"""Getting the cache into frameworks that construct `llama_cpp.Llama` themselves."""

from __future__ import annotations

import sys
import warnings

import llama_cpp
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.config import ConfigLike, as_config
from llamaprefix.dropin.llama import Llama


class InstalledLlama(Llama):
    """What `llama_cpp.Llama` is after `install()`."""


def install(config: ConfigLike = None) -> None:
    """Make `llama_cpp.Llama` ours, with `config` as its default `prefix_cache`.

    Call it before importing the framework. It warns of modules that already took the name.
    """
    InstalledLlama._prefix_default_config = as_config(config)
    llama_cpp.Llama = InstalledLlama  # type: ignore[misc]
    too_late = sorted(
        name
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get("Llama") is StockLlama and name != "llama_cpp.llama"
    )
    if too_late:
        warnings.warn(
            f"llamaprefix.install() came too late for {', '.join(too_late)}, which already "
            "imported stock Llama and will get no cache; call it before importing them",
            stacklevel=2,
        )
