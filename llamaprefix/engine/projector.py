"""A vision model's projector, through llama.cpp's mtmd library, which loads on first use."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib
import itertools
import operator
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as StockLlama
from numpy.typing import NDArray

from llamaprefix import forking
from llamaprefix.core import images
from llamaprefix.engine import log, openmp
from llamaprefix.engine.batch import pointer
from llamaprefix.engine.runs import LONGEST_RUN, LONGEST_SPACE, Runs
from llamaprefix.errors import ConfigError, EngineError, PromptError

Use = Callable[[Callable[[], Any]], Any]  # runs work while the model stays open
Images = Mapping[bytes, "Image"]  # by `images.key_at`


class ImagePrompt(list[int]):
    """The ids of a prompt that has images, and what it takes to decode those."""

    images: dict[bytes, Image]


def images_of(prompt: object) -> Images:
    return prompt.images if isinstance(prompt, ImagePrompt) else {}


class Projector:
    """Turns text and bitmaps into ids, and encodes an image when it turns out to be needed.

    `ctx` is an mtmd context, which the model's own `close` frees. Any thread may call it.
    """

    def __init__(self, ctx: Any, llm: StockLlama, path: str, use: Use = operator.call) -> None:
        self.mtmd: Any = importlib.import_module("llama_cpp.mtmd_cpp")
        self.ctx = ctx
        self.marker: str = self.mtmd.mtmd_default_marker().decode()
        self._use = use
        self._runs = Runs(llm.metadata)
        self._width = api.llama_model_n_embd_inp(llm.model)
        self._encoding = forking.fork_safe_lock()
        with Path(path).open("rb") as file:
            weights = hashlib.file_digest(file, xxhash.xxh3_128).digest()
        self._identity = weights + b"%d" % llm.context_params.flash_attn_type

    @classmethod
    def load(cls, llm: StockLlama, path: str | os.PathLike[str], use: Use) -> Projector:
        """With upstream's settings, and a marker that no user's text can have."""
        mtmd: Any = importlib.import_module("llama_cpp.mtmd_cpp")
        marker = f"<{secrets.token_hex(16)}>"
        params = mtmd.mtmd_context_params_default()
        params.media_marker, params.print_timings = marker.encode(), llm.verbose
        params.n_threads, params.use_gpu = llm.n_threads_batch, llm.model_params.n_gpu_layers != 0
        params.flash_attn_type = llm.context_params.flash_attn_type
        quiet_like_llama(mtmd)
        if (ctx := mtmd.mtmd_init_from_file(os.fsencode(path), llm.model, params)) is None:
            raise ConfigError(f"{os.fspath(path)} is not a projector for this model")
        llm._stack.callback(mtmd.mtmd_free, ctx)
        if not mtmd.mtmd_support_vision(ctx):
            raise ConfigError(f"{os.fspath(path)} is a projector for sound, not for images")
        projector = cls(ctx, llm, os.fspath(path), use)
        projector.marker = marker
        return projector

    def prompt_of(
        self,
        text: str,
        pixels: Iterator[NDArray[np.uint8]],
        first: list[int],
        of_text: Callable[[str], list[int]],
    ) -> list[int]:
        """`text` has a `marker` for each array of RGB rows, and `of_text` tokenizes the rest."""
        prompt = ImagePrompt(first)
        prompt.images = {}
        for part in re.split(f"((?:{re.escape(self.marker)})+)", text):
            count = part.count(self.marker)
            ids = self._of_images(part, itertools.islice(pixels, count)) if count else of_text(part)
            prompt += ids
            prompt.images |= images_of(ids)
        return prompt

    def _of_images(self, markers: str, pixels: Iterator[NDArray[np.uint8]]) -> list[int]:
        mtmd, octets = self.mtmd, markers.encode()
        with contextlib.ExitStack() as stack:
            bitmaps = [mtmd.mtmd_bitmap_init(*each.shape[1::-1], pointer(each)) for each in pixels]
            for bitmap in bitmaps:
                stack.callback(mtmd.mtmd_bitmap_free, bitmap)
            given = mtmd.mtmd_input_text(octets, len(octets), False, True)
            return self.tokenize(ctypes.byref(given), bitmaps)

    def tokenize(self, text: Any, bitmaps: Sequence[Any]) -> list[int]:
        """From the arguments of `mtmd_tokenize`."""
        prompt: list[int] = self._use(partial(self._tokenize, text, bitmaps))
        return prompt

    def encode(self, chunk: Any, n_cells: int) -> NDArray[np.float32]:
        def work() -> NDArray[np.float32]:
            with self._encoding:
                if code := self.mtmd.mtmd_encode_chunk(self.ctx, chunk):
                    raise EngineError(f"encoding an image failed with code {code}")
                output = self.mtmd.mtmd_get_output_embd(self.ctx)
                return np.ctypeslib.as_array(output, (n_cells, self._width)).copy()

        try:
            embedding: NDArray[np.float32] = self._use(work)
        finally:
            openmp.release_pool()
        return embedding

    def _tokenize(self, text: Any, bitmaps: Sequence[Any]) -> list[int]:
        mtmd, given = self.mtmd, text._obj
        address = ctypes.c_void_p.from_buffer(given, type(given).text.offset)
        if len(self._runs.cut(ctypes.string_at(address, given.text_len))) > 1:
            raise PromptError(
                f"beside an image, text may have at most {LONGEST_RUN:,} letters or signs in a "
                f"row, and {LONGEST_SPACE:,} spaces or digits"
            )
        for index, bitmap in enumerate(bitmaps):
            mtmd.mtmd_bitmap_set_id(bitmap, b"%d" % index)
        chunks = mtmd.mtmd_input_chunks_init()
        try:
            array = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
            if code := mtmd.mtmd_tokenize(self.ctx, chunks, text, array, len(bitmaps)):
                cause = "it has other places for images than images" if code == 1 else "a bad image"
                raise PromptError(f"the prompt can't be tokenized: {cause}")
            count = mtmd.mtmd_input_chunks_size(chunks)
            each = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]
            return self._as_prompt(each, list(map(self._digest, bitmaps)))
        finally:
            mtmd.mtmd_input_chunks_free(chunks)

    def _as_prompt(self, chunks: list[Any], digests: list[bytes]) -> list[int]:
        prompt = ImagePrompt()
        prompt.images = {}
        sources = self._sources(chunks, digests)
        for chunk in chunks:
            if self._is_text(chunk):
                count = ctypes.c_size_t()
                tokens = self.mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                prompt += tokens[: count.value] if count.value else ()
            else:
                image = Image(self, chunk, self._identity + next(sources))
                prompt.images[images.key_at(image.ids, 0)] = image
                prompt += image.ids.tolist()
        return prompt

    def _sources(self, chunks: list[Any], digests: list[bytes]) -> Iterator[bytes]:
        """What each image chunk is made of. A bitmap may be tiled, or joined with the next."""
        firsts = [int(self.mtmd.mtmd_input_chunk_get_id(c)) for c in chunks if not self._is_text(c)]
        for index, first in enumerate(firsts):
            stop = min((each for each in firsts if each > first), default=len(digests))
            yield b"".join(digests[first:stop]) + b"tile %d" % (index - firsts.index(first))

    def _digest(self, bitmap: Any) -> bytes:
        mtmd = self.mtmd
        if not (size := mtmd.mtmd_bitmap_get_n_bytes(bitmap)):  # a video, which is read later
            return secrets.token_bytes(32)
        shape = mtmd.mtmd_bitmap_get_nx(bitmap), mtmd.mtmd_bitmap_get_ny(bitmap)
        digest = hashlib.sha256(b"%dx%d:" % shape)
        digest.update(np.ctypeslib.as_array(mtmd.mtmd_bitmap_get_data(bitmap), (size,)).data)
        return digest.digest()

    def _is_text(self, chunk: Any) -> bool:
        return bool(
            self.mtmd.mtmd_input_chunk_get_type(chunk) == self.mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
        )


class Image:
    """An image, or one tile of it, resized but not encoded until a request misses it."""

    def __init__(self, projector: Projector, chunk: Any, source: bytes) -> None:
        mtmd = projector.mtmd
        self.n_cells: int = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        n_positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        digest = hashlib.sha256(b"%d %d:" % (self.n_cells, n_positions) + source).digest()[:16]
        self.ids = images.ids_of(digest, self.n_cells, n_positions)
        self.embedding: NDArray[np.float32] | None = None
        self._projector = projector
        self._chunk = mtmd.mtmd_input_chunk_copy(chunk)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._chunk).atexit = False

    def encode(self) -> None:
        """It takes long, so it is never called in a step."""
        if self.embedding is None:
            self.embedding = self._projector.encode(self._chunk, self.n_cells)

    def decode(self, ctx: api.llama_context_p, seq: int, position: int, n_batch: int) -> None:
        mtmd, own = self._projector.mtmd, self._projector.ctx
        assert self.embedding is not None
        if mtmd.mtmd_decode_use_non_causal(own, self._chunk):  # more than a micro-batch aborts
            n_batch = min(n_batch, api.llama_n_ubatch(ctx))
        given = (
            own,
            ctx,
            self._chunk,
            pointer(self.embedding, ctypes.c_float),
            position,
            seq,
            n_batch,
        )
        no_callback = mtmd.mtmd_helper_post_decode_callback()
        end = ctypes.byref(api.llama_pos())
        if code := mtmd.mtmd_helper_decode_image_chunk(*given, end, no_callback, None):
            raise EngineError(f"decoding an image returned {code}")


def quiet_like_llama(mtmd: Any) -> None:
    """Left alone, the library prints a line for every batch, whatever `verbose` says."""
    with log.lock:
        mtmd.mtmd_helper_log_set(*log.current_callback())
