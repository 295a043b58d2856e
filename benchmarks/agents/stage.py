"""A scripted model behind a server on its defaults, which notes what each request reused."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from benchmarks.agents.clients import Call
from llamaprefix.chat.events import Finish
from llamaprefix.model.model import Model
from llamaprefix.serve.http.app import make_app
from llamaprefix.serve.http.gate import Rules
from llamaprefix.serve.query import Query, Said, Update
from llamaprefix.serve.service import LocalService
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant
from llamaprefix.testing import scripted_model


class Turn(NamedTuple):
    question: str
    remark: str  # before the call. Once it is in the history, it is the cue for the answer.
    answer: str


TURNS = (
    Turn("What is in the first note?", "Opening that one.", "It speaks of apples."),
    Turn("And in the second note?", "Checking the other.", "Pears, this time."),
    Turn("What does the picture show?", "Viewing it now.", "A red square."),
)
_THOUGHTS = ("Need file A.", "Got A.", "Then comes B.", "B was short.", "An image next.", "Seen.")
_TEMPLATES = {"dense": "Qwen-Qwen3-0.6B", "hybrid": "Qwen3.5-4B"}  # both strip earlier thoughts


def model_for(kind: str, calls: list[Call]) -> Path:
    script, thoughts = {}, iter(_THOUGHTS)
    for turn, (name, arguments) in zip(TURNS, calls, strict=True):
        if kind == "dense":
            opening, call = "<think>\n", json.dumps({"name": name, "arguments": arguments})
        else:
            values = (
                f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in arguments.items()
            )
            opening, call = "", f"<function={name}>\n{''.join(values)}</function>"
        gap = "\n" if kind == "dense" else "\n\n"
        said = f"{turn.remark}{gap}<tool_call>\n{call}\n</tool_call>"
        for cue, text in ((turn.question, said), (turn.remark, turn.answer)):
            script[cue] = f"{opening}{next(thoughts)}\n</think>\n\n{text}"
    return _scripted(kind, script)


def answering_model(kind: str) -> Path:
    return _scripted(kind, {"": "<think>\n" * (kind == "dense") + "Easy.\n</think>\n\nDone."})


def _scripted(kind: str, script: dict[str, str]) -> Path:
    template = Path(sys.prefix, "templates", f"{_TEMPLATES[kind]}.jinja").read_text("utf-8")
    return scripted_model(script, chat_template=template, hybrid=kind == "hybrid")


@dataclass
class Served:
    query: Query
    usage: dict[str, Any] | None = None  # None if it was refused, or its client left

    @property
    def decoded(self) -> int:
        assert self.usage is not None
        return int(
            self.usage["prompt_tokens"] - self.usage["prompt_tokens_details"]["cached_tokens"]
        )


class NotingService(LocalService):
    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.served: list[Served] = []
        self.loaded = model
        self._settings = settings

    async def generate(self, tenant: Tenant, request: Query) -> AsyncGenerator[Update, None]:
        self.served.append(served := Served(request))
        async with contextlib.aclosing(super().generate(tenant, request)) as updates:
            async for update in updates:
                if isinstance(update, Said) and isinstance(last := update.events[-1], Finish):
                    served.usage = last.usage
                yield update

    def wait_until_idle(self) -> None:
        while self.loaded.lookahead and not self.loaded.lookahead.is_done:
            time.sleep(0.05)

    def prompt_of(self, query: Query) -> bytes:
        vocabulary = self.loaded.vocabulary
        prompter = self._settings.defaults.prompter(vocabulary, vocabulary.tokenize, query.options)
        tokens = self.loaded.renderer(prompter).whole(query.prompt_of(0), query.tools)
        return vocabulary.detokenize(tokens, special=True)

    def new_tokens(self, query: Query) -> int:
        """Of the messages that follow the model's last reply, with their markup."""
        _, _, after_reply = (
            self.prompt_of(query)
            .rpartition(b"<|im_start|>assistant")[0]
            .rpartition(b"<|im_start|>assistant")
        )
        return len(self.loaded.vocabulary.tokenize(after_reply.partition(b"<|im_end|>")[2], False))


@contextlib.contextmanager
def serving(model: Path, cache: dict[str, Any]) -> Iterator[tuple[str, NotingService]]:
    settings = Settings(str(model), cache=cache)
    with (
        contextlib.closing(settings.load()) as loaded,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        service = NotingService(loaded, settings)
        app = make_app(service, Rules(is_local=True))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", service
        finally:
            server.should_exit = True
            thread.join()
