"""Measuring the memory that a model will take, without reading its weights or allocating it."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.config import CacheConfig
from llamaprefix.engine import devices, settings
from llamaprefix.engine.kinds import classify
from llamaprefix.engine.log import LoadLog
from llamaprefix.engine.upstream import LlamaContext, LlamaModel, ggml
from llamaprefix.model.sizing import Footprint, Line, default_parallel
from llamaprefix.store.weights import parts_of

EXPERTS = r"ffn_(up|down|gate_up|gate)_(ch|)exps"  # the tensors of a layer's sparse experts

_LAYER = re.compile(r"blk\.(\d+)\.")
_SMALL, _LARGE = 32_768, 65_536  # cells; sliding windows have stopped growing by then


def measure(path: str, arguments: Mapping[str, Any], config: CacheConfig) -> Footprint:
    """llama.cpp loads the model with `no_alloc`, and logs the sizes of two contexts on it.

    So the figures are of this build and these settings, and include a back end's own scratch.
    """
    stock = _stock_parameters({**arguments, "n_ctx": _SMALL, "numa": False})
    stock.model_params.no_alloc = True
    stock.model_params.load_mode = api.LLAMA_LOAD_MODE_NONE
    with LoadLog().listening(is_silent=True):
        model = LlamaModel(path_model=path, params=stock.model_params)
    with closing(model):
        params, gpu_layers = stock.context_params, stock.model_params.n_gpu_layers
        memory, n_layers = classify(model.model), api.llama_model_n_layer(model.model)
        backends = devices.gpu_backends()
        parallel = config.parallel or default_parallel(memory, backends, gpu_layers, n_layers)
        config = replace(config, pool_tokens=None, parallel=parallel)
        small, large = LoadLog(), LoadLog()
        for cells, log in ((_SMALL, small), (_LARGE, large)):
            settings.share_one_pool(
                params,
                model.model,
                n_ctx=cells,
                config=config,
                drafts=config.draft,
                gpu_layers=gpu_layers,
            )
            with log.listening(is_silent=True):
                LlamaContext(model=model, params=params).close()  # type: ignore[no-untyped-call]
        embeddings, layers, experts = _weights(path, n_layers)
        return Footprint(
            memory=memory,
            trained=api.llama_model_n_ctx_train(model.model),
            original_context=settings.original_context(model.model),
            embeddings=embeddings,
            layers=layers,
            experts=experts,
            state=_line(small.state_bytes, large.state_bytes),
            scratch=_line(small.scratch_bytes, large.scratch_bytes),
            idle_cells_are_free=settings.idle_cells_are_free(
                params, backends if gpu_layers else (), has_kv_rows=large.has_kv_rows
            ),
        )


def _stock_parameters(arguments: Mapping[str, Any]) -> StockLlama:
    """Stock's constructor fills in its parameters, and only then finds that it has no file."""
    stock = object.__new__(StockLlama)
    try:
        StockLlama.__init__(stock, "", **arguments)
    except ValueError:
        if not hasattr(stock, "context_params"):
            raise
    return stock


def _line(small: int, large: int) -> Line:
    slope = max(0, large - small) / (_LARGE - _SMALL)
    return Line(max(0, small - slope * _SMALL), slope)


def _weights(path: str, n_layers: int) -> tuple[int, list[int], list[int]]:
    """The bytes of the input embeddings, and of each layer and its experts. The output is last."""
    tensors = dict(each for part in parts_of(path) for each in _tensors(part))
    numbers = {name: int(found[1]) for name in tensors if (found := _LAYER.match(name))}
    count = max([n_layers, *(number + 1 for number in numbers.values())])
    embeddings, layers, experts = 0, [0] * (count + 1), [0] * (count + 1)
    for name, size in tensors.items():
        if name not in numbers and "token_embd" in name:
            embeddings += size
        elif name not in numbers:
            layers[-1] += size
        elif numbers[name] < n_layers:  # the others predict further tokens, and aren't loaded
            (experts if re.search(EXPERTS, name) else layers)[numbers[name]] += size
    if "output.weight" not in tensors:
        layers[-1] += tensors.get("token_embd.weight", 0)
    return embeddings, layers, experts


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


def _tensors(path: Path) -> Iterator[tuple[str, int]]:
    """By ggml's reader, since the `gguf` package takes seconds over a vocabulary."""
    read = ggml("gguf_init_from_file", c_void_p, c_char_p, _GgufParams)
    if not (header := read(os.fsencode(path), _GgufParams(no_alloc=True))):
        raise ValueError(f"Failed to load model from file: {path}")
    try:
        for index in range(ggml("gguf_get_n_tensors", c_int64, c_void_p)(header)):
            name = ggml("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)(header, index)
            size = ggml("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)(header, index)
            yield name.decode(errors="replace"), size
    finally:
        ggml("gguf_free", None, c_void_p)(header)
