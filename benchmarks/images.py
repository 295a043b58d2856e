"""Two users take turns asking about their images, on SmolVLM."""

from __future__ import annotations

import base64
import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from llama_cpp import Llama as StockLlama
from llama_cpp.llama_chat_format import MTMDChatHandler
from PIL import Image, ImageDraw

import llamaprefix
from benchmarks import report
from benchmarks.contestant import LLAMA_SERVER, OUR_SERVER, OURS, STOCK, Setup
from benchmarks.race import wait_for_quiet
from benchmarks.servers import Server
from benchmarks.smolvlm import SIDE, smolvlm

_RESTARTED = "llamaprefix, after a restart"
_QUESTIONS = ("What is this?", "What colour is it?", "Is it big?", "Is it round?", "Is it alone?")
Stream = Callable[[Any], Iterator[Any]]


def _opening(colour: str) -> dict[str, Any]:
    image, file = Image.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
    ImageDraw.Draw(image).circle((SIDE / 2, SIDE / 2), SIDE / 3, colour)
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    return {"role": "user", "content": [*parts, {"type": "text", "text": _QUESTIONS[0]}]}


def _turn(stream: Stream, chat: list[Any]) -> float:
    """Adds the reply to `chat`, and returns the seconds to its first token."""
    started, times, text = time.perf_counter(), [], ""
    for chunk in stream({"messages": chat, "max_tokens": 16, "temperature": 0, "stream": True}):
        if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
            times.append(time.perf_counter() - started)
            text += piece
    chat.append({"role": "assistant", "content": [{"type": "text", "text": text.strip()}]})
    return times[0]


def follow_ups(setup: Setup, llama_server: Path | None) -> Iterator[bool]:
    model, projector = smolvlm()
    served = replace(setup, model=model, flash=True, slots=2, options=("--mmproj", str(projector)))
    settings: Any = {"n_threads": setup.threads, "n_threads_batch": setup.threads, "verbose": False}

    def load(kind: Any, **more: Any) -> Any:
        handler = MTMDChatHandler(str(projector), verbose=False)
        llm = kind(
            str(model), n_ctx=2048, flash_attn=True, chat_handler=handler, **settings, **more
        )
        handler._init_mtmd_context(llm)  # loading is not timed
        return llm

    def in_process(llm: Any) -> Stream:
        return lambda body: llm.create_chat_completion(**body)

    with contextlib.ExitStack() as stack:
        cache = {"directory": stack.enter_context(tempfile.TemporaryDirectory())}
        streams = {STOCK: in_process(load(StockLlama)), OURS: in_process(load(llamaprefix.Llama))}
        for name in (OUR_SERVER, *([LLAMA_SERVER] if llama_server else [])):
            server = Server(name, llama_server, served, token_bytes=0)
            stack.callback(server.close)
            streams[name] = server.stream
        seconds: dict[str, list[float]] = {name: [] for name in (*streams, _RESTARTED)}
        chats = {
            (name, colour): [_opening(colour)] for colour in ("red", "blue") for name in seconds
        }
        for question in (*_QUESTIONS[1:], ""):
            for (name, _), chat in chats.items():
                if name == _RESTARTED:
                    with contextlib.closing(load(llamaprefix.Llama, prefix_cache=cache)) as llm:
                        seconds[name].append(_turn(in_process(llm), chat))
                else:
                    seconds[name].append(_turn(streams[name], chat))
                chat.append({"role": "user", "content": [{"type": "text", "text": question}]})
                wait_for_quiet()

    report.notes.print(f"We said: {chats[OURS, 'red'][3]['content'][0]['text']}", markup=False)
    report.table(
        "The first token of a question about an image",
        ["", "The first question, ms", "A follow-up, ms"],
        ([n, round(1000 * median(s[:2])), report.milliseconds(s[2:])] for n, s in seconds.items()),
    )

    def ratios(one: str, other: str) -> list[float]:
        return [a / b for a, b in zip(seconds[one][2:], seconds[other][2:], strict=True)]

    for name in (OURS, _RESTARTED):
        yield report.target(
            f"{name}, sooner than stock", median(ratios(STOCK, name)), 10, at_least=True
        )
    if llama_server:
        against = ratios(OUR_SERVER, LLAMA_SERVER)
        yield report.target(f"{OUR_SERVER}, against {LLAMA_SERVER}", median(against), 1, against)
