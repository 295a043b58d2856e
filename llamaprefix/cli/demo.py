"""`llamaprefix demo`: several users chat in turn, on stock `Llama` and on ours."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median
from typing import Annotated, Any

import llama_cpp
import typer
from llama_cpp.llama import Llama as StockLlama
from rich.progress import track
from rich.table import Table

from llamaprefix.cli import hub
from llamaprefix.cli.options import MODEL_HELP
from llamaprefix.cli.output import failing_as, notes, out, printable
from llamaprefix.dropin.attributes import raw_context
from llamaprefix.dropin.llama import Llama
from llamaprefix.testing import tiny_model
from llamaprefix.testing.prose import EDITS, prose

_USERS, _TURNS, _NOTES_TOKENS, _REPLY_TOKENS, _EDIT_TOKENS = 4, 3, 700, 16, 96
_QUESTIONS = ("What do my notes cover?", "What happened on Monday?", "What should I do next?")


@dataclass(frozen=True)
class _Turn:
    decoded: int  # prompt tokens, by llama.cpp's own counters
    seconds: float  # to the first token


def demo(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: SmolLM2.")] = None,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Use a tiny random model, which needs no network.")
    ] = False,
) -> None:
    """Let four users chat in turn, on stock Llama and on llamaprefix."""
    if model is not None and tiny:
        raise typer.BadParameter("give a MODEL or --tiny, not both")
    path = tiny_model() if tiny else hub.find(model).model if model else hub.demo_model()

    with ExitStack() as stack, failing_as(f"can't chat with {printable(path)}"):
        settings: dict[str, Any] = {"n_ctx": 2048, "verbose": False}
        stock = stack.enter_context(closing(StockLlama(str(path), **settings)))
        ours = stack.enter_context(
            closing(Llama(path, prefix_cache={"draft": True, "shift": True}, **settings))
        )
        pairs = zip(
            _chat(stock), _chat(ours), strict=True
        )  # in turn, so that drift favours neither
        turns = list(track(pairs, "Chatting", _USERS * _TURNS, console=notes))
        edits = [
            (_edit(stock, each), _edit(ours, each))
            for each in track(EDITS[:3], "Editing", console=notes)
        ]
        clocks = [_with_a_clock(llm) for llm in (stock, ours)]
    _show(printable(path.name), *zip(*turns, strict=True))
    theirs, drafted = (median(speeds) for speeds in zip(*edits, strict=True))
    out.print(
        f"Editing a text, with draft=True: {drafted:,.0f} tokens a second, from {theirs:,.0f}.",
        soft_wrap=True,
    )
    cold, moved = clocks
    out.print(
        f"After the clock in a system prompt has changed, with shift=True: {moved.decoded:,} "
        f"tokens decoded, from {cold.decoded:,}, and the first token in "
        f"{moved.seconds * 1000:,.0f} ms, from {cold.seconds * 1000:,.0f}.",
        soft_wrap=True,
    )


def _notes(llm: StockLlama, seed: int) -> str:
    return prose(seed, _NOTES_TOKENS, lambda text: len(llm.tokenize(text.encode(), add_bos=False)))


def _with_a_clock(llm: StockLlama) -> _Turn:
    """The second turn of a chat whose system prompt tells the time."""
    chat: list[Any] = []
    for now, question in zip(("9:58", "10:03"), _QUESTIONS, strict=False):
        chat.append({"role": "user", "content": question})
        rules = {"role": "system", "content": f"It is {now}. {_notes(llm, _USERS)}"}
        turn, reply = _ask(llm, [rules, *chat])
        chat.append({"role": "assistant", "content": reply})
    return turn


def _chat(llm: StockLlama) -> Iterator[_Turn]:
    chats: list[list[Any]] = [[] for _ in range(_USERS)]
    for question in _QUESTIONS[:_TURNS]:
        for user, messages in enumerate(chats):
            opening = "" if messages else _notes(llm, user) + "\n"
            messages.append({"role": "user", "content": opening + question})
            turn, reply = _ask(llm, messages)
            messages.append({"role": "assistant", "content": reply})
            yield turn


def _edit(llm: StockLlama, task: str) -> float:
    """Tokens a second, from the first on."""
    messages: Any = [{"role": "user", "content": task}]
    chunks = iter(
        llm.create_chat_completion(messages, max_tokens=_EDIT_TOKENS, temperature=0, stream=True)
    )
    next(chunks)
    started = time.perf_counter()
    count = sum(1 for _ in chunks)
    return max(1, count - 2) / (time.perf_counter() - started)


def _ask(llm: StockLlama, messages: list[Any]) -> tuple[_Turn, str]:
    ctx = raw_context(llm)
    llama_cpp.llama_perf_context_reset(ctx)
    started = time.perf_counter()
    chunks: Any = llm.create_chat_completion(
        messages, max_tokens=_REPLY_TOKENS, temperature=0, stream=True
    )
    next(chunks)  # the role, which comes with the first token
    seconds = time.perf_counter() - started
    counters = llama_cpp.llama_perf_context(ctx)
    reply = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    return _Turn(counters.n_p_eval + counters.n_eval, seconds), reply


def _show(name: str, stock: Sequence[_Turn], ours: Sequence[_Turn]) -> None:
    table = Table("Turn", "User", title=f"{_USERS} users take turns on {name}")
    for measure in ("Tokens decoded", "First token"):
        for who in ("stock", "llamaprefix"):
            table.add_column(f"{measure}\n{who}", justify="right")
    for index, pair in enumerate(zip(stock, ours, strict=True)):
        turn, user = divmod(index, _USERS)
        table.add_row(
            str(turn + 1),
            str(user + 1),
            *(f"{each.decoded:,}" for each in pair),
            *(f"{each.seconds * 1000:,.0f} ms" for each in pair),
            end_section=user == _USERS - 1,
        )
    out.print(table)
    waits = [median(turn.seconds for turn in turns[_USERS:]) for turns in (stock, ours)]
    decoded = [sum(turn.decoded for turn in turns[_USERS:]) for turns in (stock, ours)]
    out.print(
        f"Returning users: {decoded[1]:,} tokens decoded instead of {decoded[0]:,}, "
        f"and the first token {waits[0] / waits[1]:.1f}x as fast.",
        soft_wrap=True,
    )
