"""What drafts gain: in steps on recorded replies, and in time on a real model."""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import llamaprefix
from benchmarks import report
from benchmarks.contestant import LLAMA_SERVER, OUR_SERVER, Setup
from benchmarks.race import wait_for_quiet
from benchmarks.script import Script
from benchmarks.servers import Server
from benchmarks.shaped import shaped_model
from llamaprefix.core.ngrams import LONGEST_MATCH, Guess, Guesser, History
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.scheduler.drafts import LONGEST_DRAFT
from llamaprefix.testing.prose import EDITS

SPEC_TYPES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
_REPLY, _N_CTX = 128, 4096
_TIMED_RUNS, _TIMED_TURNS = 4, 3
_QUESTIONS = (
    "Why is the sky blue?",
    "Give me advice for a first job interview.",
    "Tell me a short story about a lighthouse keeper.",
    "How does a vaccine work?",
    "What should I see on a weekend in Lisbon?",
    "Explain inflation to a child.",
    "Describe how bread is made.",
    "What makes a good teacher?",
)


@dataclass(frozen=True)
class _Task:
    messages: list[Any]
    temperature: float = 0
    recorded: str | None = None  # the reply that a real agent gave


def _agent_turns(log: Path) -> Iterator[list[_Task]]:
    """Of each run. A call is written as JSON between tags, and its result as a user's message."""
    for line in filter(str.strip, log.read_text("utf-8-sig").split("\n")):
        chat: list[Any] = []
        turns = []
        for message in json.loads(line)["messages"]:
            role, text = message["role"], message["content"] or ""
            for call in message.get("tool_calls") or ():
                name, arguments = (call["function"][key] for key in ("name", "arguments"))
                text += f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
            if role == "assistant":
                turns.append(_Task(list(chat), recorded=text))
            chat.append({"role": "user" if role == "tool" else role, "content": text})
        yield turns


def replay(log: Path, llama_server: Path | None) -> Iterator[bool]:
    """Every recorded reply is guessed at, with no model: as if verifying were free."""
    script = Script(shaped_model("toy"))
    turns = [
        (script.render(task.messages), script.tokenize(task.recorded or ""))
        for task in itertools.chain.from_iterable(_agent_turns(log))
    ]
    tokens = sum(len(reply) for _, reply in turns)
    steps = {
        "llamaprefix": _our_steps(turns, 2**22),
        "from the chat's own text only": _our_steps(turns, 0),
    }
    for kind in SPEC_TYPES if llama_server else ():
        steps[f"{LLAMA_SERVER}, {kind}"] = _their_steps(turns, llama_server, kind)
    report.table(
        f"Replaying {len(turns):,} replies of {tokens:,} tokens",
        ["", "Tokens a step"],
        ([name, f"{tokens / count:.2f}"] for name, count in steps.items()),
    )
    ours = steps["llamaprefix"]
    yield report.target("Tokens a step", tokens / ours, 2.3, at_least=True, unit="")
    if peers := [count for name, count in steps.items() if name.startswith(LLAMA_SERVER)]:
        yield report.target("Against llama-server's best", min(peers) / ours, 1, at_least=True)


def _our_steps(turns: list[tuple[list[int], list[int]]], budget: int) -> int:
    history, guesser, steps, last = History(budget), Guesser(), 0, NO_TOKENS
    for prompt, reply in turns:
        whole = np.array(prompt + reply, np.int32)
        length, steps = len(prompt) + 1, steps + 1  # the prefill gives the first token
        while length < len(whole):
            guess = Guess()
            guesser.extend(guess, whole[:length], history.of(""), LONGEST_DRAFT, least_chance=0)
            gained = 1 + common_prefix(np.array(guess.tokens, np.int32), whole[length:])
            guesser.learn(guess, whole[length : length + gained].tolist())
            length, steps = length + gained, steps + 1
        history.add("", whole[max(0, common_prefix(last, whole) - LONGEST_MATCH) :])
        last = whole
    return steps


def _their_steps(turns: list[tuple[list[int], list[int]]], program: Path | None, kind: str) -> int:
    """A grammar of token ids makes a toy model give each recorded reply."""
    setup = Setup(model=shaped_model("toy"), n_ctx=16384, flash=True, options=("--spec-type", kind))
    steps = 0
    with contextlib.closing(Server(LLAMA_SERVER, program, setup, token_bytes=0)) as server:
        for prompt, reply in turns:
            grammar = "root ::= " + " ".join(f"<[{token}]>" for token in reply)
            body = {"prompt": prompt, "grammar": grammar, "n_predict": len(reply), "temperature": 0}
            answer = server.post("/completion", body | {"return_tokens": True})
            assert answer["tokens"] == reply
            steps += len(reply) - answer["timings"].get("draft_n_accepted", 0)
    return steps


class _Recorded(QuickProcessor):
    """Makes the model give a recorded reply. The drafts are told nothing of it."""

    def __init__(self, reply: list[int]) -> None:
        self._reply = iter(reply)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        logits[next(self._reply)] = np.inf
        return logits


def _workloads(log: Path) -> dict[str, tuple[list[_Task], float]]:
    """The tasks of each, and the least gain that is wanted."""
    runs = itertools.islice(_agent_turns(log), _TIMED_RUNS)
    return {
        "Copy or edit": ([_Task([{"role": "user", "content": each}]) for each in EDITS], 1.8),
        "Agent runs": ([task for turns in runs for task in turns[:_TIMED_TURNS]], 1.1),
        "Plain chat": ([_Task([{"role": "user", "content": q}], 0.7) for q in _QUESTIONS], 0.98),
    }


def _generating(chunks: Iterable[Any]) -> tuple[int, float]:
    """The tokens after the first, and the seconds that they took."""
    texts = (chunk["choices"] and chunk["choices"][0]["delta"].get("content") for chunk in chunks)
    times = [time.perf_counter() for text in texts if text]
    return len(times) - 1, times[-1] - times[0]


def _race(
    title: str, tasks: list[_Task], entrants: dict[str, Callable[[_Task, Any], Iterable[Any]]]
) -> dict[str, float]:
    """Tokens a second over all the tasks, which the entrants take in turn."""
    totals, rng = {name: np.zeros(2) for name in entrants}, random.Random(0)
    for task in tasks:
        arguments = {"max_tokens": _REPLY, "temperature": task.temperature, "seed": 1}
        for name in rng.sample(list(entrants), len(entrants)):
            chunks = entrants[name](task, arguments | {"messages": task.messages, "stream": True})
            totals[name] += _generating(chunks)
            wait_for_quiet()
    speeds = {name: float(tokens / seconds) for name, (tokens, seconds) in totals.items()}
    report.table(title, ["", "Tokens/s"], ([name, f"{s:.1f}"] for name, s in speeds.items()))
    return speeds


def against_no_drafts(setup: Setup, log: Path) -> Iterator[bool]:
    """In process. The agents' replies are the recorded ones; the others are the model's own."""

    def send(llm: llamaprefix.Llama, task: _Task, arguments: Any) -> Any:
        if task.recorded is not None:
            reply = llm.tokenize(task.recorded.encode(), add_bos=False)
            arguments |= {"max_tokens": len(reply), "logits_processor": [_Recorded(reply)]}
        return llm.create_chat_completion(**arguments)

    threads: Any = {"n_threads": setup.threads, "n_threads_batch": setup.threads}
    load = partial(llamaprefix.Llama, setup.model, n_ctx=_N_CTX, verbose=False, **threads)
    for title, (tasks, least) in _workloads(log).items():
        pair = {f"`draft={draft}`": load(prefix_cache={"draft": draft}) for draft in (False, True)}
        off, on = _race(title, tasks, {n: partial(send, llm) for n, llm in pair.items()}).values()
        yield report.target("With drafts, against without", on / off, least, at_least=True)


def against_llama_server(setup: Setup, log: Path, llama_server: Path | None) -> Iterator[bool]:
    """Over HTTP, where every reply is the model's own."""
    if llama_server is None:
        return
    setup = replace(setup, n_ctx=_N_CTX)
    for title, (tasks, least) in _workloads(log).items():
        with contextlib.ExitStack() as stack:
            servers = {OUR_SERVER: Server(OUR_SERVER, None, setup, 0)}
            stack.callback(servers[OUR_SERVER].close)
            for kind in ("none", *SPEC_TYPES):
                own = replace(setup, options=("--spec-type", kind))
                servers[f"{LLAMA_SERVER}, {kind}"] = server = Server(
                    LLAMA_SERVER, llama_server, own, 0
                )
                stack.callback(server.close)
            entrants: Any = {
                name: lambda _, body, s=each: s.stream(body) for name, each in servers.items()
            }
            ours, *theirs = _race(f"{title}, over HTTP", tasks[:6], entrants).values()
        yield report.target("Against llama-server's best", ours / max(theirs), 1, at_least=True)
        if least > 1:
            yield report.target("Time, against llama-server's defaults", theirs[0] / ours, 0.7)
