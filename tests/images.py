"""Pictures for tests, and the oracle for a chat that has some: upstream's handler on stock."""

import base64
import contextlib
import functools
import io

import numpy as np
from llama_cpp import LogitsProcessorList, mtmd_cpp
from llama_cpp.llama_chat_format import MTMDChatHandler
from PIL import Image

from llamaprefix.testing import tiny_vision_model
from tests.support import EOS, QUIET, Meter, Recorder, Stock, tolerance_for, user

VISION_KINDS = ("dense", "qwen2vl", "swa", "qwen35")  # plain, M-RoPE, non-causal, M-RoPE hybrid


@functools.cache
def picture(seed, width=48, height=40, kind="PNG"):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(*parts):
    """A user's message of texts and pictures."""
    return user(
        [
            {"type": "image_url", "image_url": {"url": part}}
            if part.startswith(("data:", "http:"))
            else {"type": "text", "text": part}
            for part in parts
        ]
    )


@functools.cache
def _oracle(kind, seed, flash):
    model, projector = map(str, tiny_vision_model(kind, seed=seed))
    handler = MTMDChatHandler(projector, verbose=False)
    return Stock(model, chat_handler=handler, n_ctx=2048, flash_attn=flash, **QUIET)


def cold_rows(kind, chat, reply, seed=0, flash=False):
    """The oracle is made to give `reply`, since rounding may flip a near tie."""
    rows, tokens = [], iter(reply)

    def follow(_, logits):
        rows.append(logits.copy())
        logits[next(tokens)] = np.inf
        return logits

    _oracle(kind, seed, flash).create_chat_completion(
        chat, temperature=0, max_tokens=len(reply), logits_processor=LogitsProcessorList([follow])
    )
    return np.array(rows)


@contextlib.contextmanager
def image_calls():
    """Yields a list of the calls that encode or decode an image."""
    calls, real = [], dict(vars(mtmd_cpp))
    names = {"mtmd_encode_chunk": "encode", "mtmd_helper_decode_image_chunk": "decode"}
    names["mtmd_helper_eval_chunk_single"] = "encode and decode"
    try:
        for name, label in names.items():
            vars(mtmd_cpp)[name] = lambda *a, n=name, s=label: calls.append(s) or real[n](*a)
        yield calls
    finally:
        vars(mtmd_cpp).update(real)


class Seen:
    """One chat request, checked against cold. `text_decoded` counts its prompt's text alone."""

    def __init__(self, llm, kind, chat, seed=0):
        recorder, reports = Recorder(), []
        with Meter() as meter, image_calls() as self.image_calls:
            reply = llm.with_cache(on_report=reports.append).create_chat_completion(
                chat, temperature=0, max_tokens=4, **recorder.arguments
            )
        self.rows = np.array(list(recorder.rows.values()))
        sampled = np.where(np.arange(llm.n_vocab()) == EOS, -np.inf, self.rows).argmax(axis=1)
        expected = cold_rows(kind, chat, sampled, seed, llm.__getstate__()["flash_attn"])
        assert np.abs(self.rows - expected).max() <= tolerance_for(llm)
        self.message, self.usage = reply["choices"][0]["message"], reply["usage"]
        self.text_decoded = meter.decoded - 3
        self.report = reports[0] if reports else None
        if llm.prefix_cache is not None:
            llm.prefix_cache.check()
