"""Writing a GGUF file once, so that no process ever sees half of it."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import platformdirs

from llamaprefix.testing.layers import Tensors

_RECIPE = 1  # raise it when the weights change, so that cached files are made again


def cached_gguf(name: str, architecture: str, fill: Callable[[gguf.GGUFWriter], None]) -> Path:
    path = platformdirs.user_cache_path("llamaprefix", ensure_exists=True) / f"{name}.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            writer = gguf.GGUFWriter(draft, architecture)
            fill(writer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            draft.replace(path)
    return path


def tiny_name(what: str, *recipe: object) -> str:
    return f"tiny-{what}-{hashlib.sha256(repr((_RECIPE, recipe)).encode()).hexdigest()[:12]}"


def add_tensors(out: gguf.GGUFWriter, tensors: Tensors, prefix: str = "") -> None:
    for name, tensor in tensors.items():
        out.add_tensor(prefix + name, tensor.astype(np.float32))
