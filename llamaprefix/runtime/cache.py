"""`llm.prefix_cache`: looking into the cache, filling it ahead of need, and emptying it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from llamaprefix.config import CacheConfig
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.errors import ClosedError, EmptyPromptError, PromptError
from llamaprefix.insight.picture import Picture
from llamaprefix.insight.places import Chat
from llamaprefix.report import Cell, Report, Stats
from llamaprefix.runtime.audit import audit_engine, audit_records, require
from llamaprefix.runtime.drawing import draw
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.flushing import flush
from llamaprefix.runtime.forgetting import forget, forget_all
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.options import Options
from llamaprefix.runtime.pins import Hold
from llamaprefix.runtime.scheduler import Scheduler

T = TypeVar("T")
Prompt = str | Sequence[int] | Tokens | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None


class Prompts(Protocol):
    """Turns text, ids or messages into checked tokens."""

    def request(self, prompt: Prompt, tools: Tools) -> tuple[Tokens, tuple[int, ...]]:
        """What a request would evaluate, and the messages that it would drop to fit."""

    def prefix(self, prompt: Prompt, tools: Tools) -> Tokens:
        """What every request that goes on from `prompt` starts with."""

    def forget(self) -> None:
        """Let go of any text that was kept to tokenize it sooner."""


class Pin:
    """Keeps a prefix cached until `release()`, or the end of its `with` block."""

    def __init__(self, guard: Guard, hold: Hold) -> None:
        self._guard = guard
        self._hold: Hold | None = hold

    def release(self) -> None:
        """Releasing twice, or after the model was closed, does nothing."""
        with self._guard.lock, contextlib.suppress(ClosedError):
            hold, self._hold = self._hold, None
            if hold is not None and hold.count:
                hold.count -= 1
                if not hold.count:
                    pins = self._guard.pins
                    self._guard.run(lambda ex: pins.release(ex, lambda h: h is hold), reclaim=False)

    def _saved_bytes(self) -> float:
        """What it keeps in RAM: 0 once it is released or forgotten, and inf if it didn't fit."""
        with self._guard.lock:
            return self._hold.saved_bytes() if self._hold else 0

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class PrefixCache:
    """The cache as one `Llama` sees it: in that one's namespace."""

    def __init__(
        self, scheduler: Scheduler, config: CacheConfig, options: Options, prompts: Prompts
    ) -> None:
        self.config = config
        self._scheduler = scheduler
        self._guard = scheduler.guard
        self._options = options
        self._namespace = options.namespace
        self._prompts = prompts

    def lookup(self, prompt: Prompt, *, tools: Tools = None) -> Report:
        """What a request would reuse, and why no more. Changes nothing."""
        tokens, dropped = self._prompts.request(prompt, tools)
        reuse = self._options.reuse
        limit = len(tokens) - 1 if reuse else 0
        job = Job(tokens=_not_empty(tokens), limit=limit, is_prompt=True, reuse=reuse)
        self._scheduler.preview(self._namespace, job)
        return job.final_report(_chat(prompt, tools, dropped))

    def warm(self, prompt: Prompt, *, tools: Tools = None) -> Report:
        """Decode ahead of need."""
        job = self._warm_up(prompt, tools)
        self._scheduler.warm(self._namespace, job)
        return job.final_report(_chat(prompt, tools))

    def pin(self, prompt: Prompt, *, tools: Tools = None) -> Pin:
        """Warm, and keep the prefix in some tier until every pin on it is released."""
        job = self._warm_up(prompt, tools)
        pins = self._guard.pins
        with self._guard.lock:
            hold = pins.hold(self._namespace, job.tokens)
            hold.count += 1
            pin = Pin(self._guard, hold)
        try:
            if not self._inspect(hold.is_kept):
                self._scheduler.warm(self._namespace, job, hold)
        except BaseException:
            pin.release()
            raise
        return pin

    def forget(self, prompt: Prompt, *, tools: Tools = None) -> int:
        """Remove all that starts with the prompt, pinned or not. Returns the tokens removed."""
        prefix = _not_empty(self._prompts.prefix(prompt, tools))
        self._note_forgetting(self._namespace)
        return forget(self._guard, self._namespace, prefix)

    def clear(self) -> None:
        """Remove this namespace's all. On the instance itself, remove every namespace."""
        self._scheduler.epoch += 1
        self._note_forgetting(None if self._options.is_root else self._namespace)
        if self._options.is_root:
            forget_all(self._guard)
        else:
            forget(self._guard, self._namespace, NO_TOKENS)

    def flush(self) -> bool:
        """Wait until all that is held is on disk. False means that some could not be written."""
        return flush(self._scheduler)

    def stats(self) -> Stats:
        """Totals and use for the whole cache, over every namespace."""

        def count(executor: Executor) -> Stats:
            held, totals = executor.held, self._scheduler.admitter.totals
            return Stats(
                hits=totals["hits"],
                misses=totals["misses"],
                evictions=executor.ram.evictions,
                entries=sum(not span.children for span in held.tree.spans()),
                cached_tokens=totals["cached_tokens"],
                decoded_tokens=totals["decoded_tokens"],
                engine_tokens=held.table.used,
                engine_capacity=held.table.capacity,
                memory_bytes=held.tree.saved_bytes,
                memory_capacity=executor.ram.budget,
                disk_bytes=executor.disk.size() if executor.disk else 0,
                disk_capacity=executor.disk.budget if executor.disk else 0,
            )

        return self._inspect(count)

    def cells(self) -> tuple[Cell, ...]:
        """A copy of the shadow table: all of it on the instance itself, else this namespace's."""

        def copy(executor: Executor) -> tuple[Cell, ...]:
            branches = executor.held.branches.values()
            ours = {b.seq for b in branches if b.tip.namespace == self._namespace}
            cells = executor.held.table.cells()
            return tuple(cell for cell in cells if self._options.is_root or cell.sequences & ours)

        return self._inspect(copy)

    def check(self) -> None:
        """Raise `ConsistencyError` if the table, the tree, RAM and the engine disagree."""

        def audit(executor: Executor) -> None:
            audit_records(executor.held, self._guard.pins.tips())
            require(executor.tree.saved_bytes <= executor.ram.budget, "RAM is within its budget")
            if self._guard.guest is None:
                audit_engine(executor.held, executor.engine)
            else:
                require(not executor.held.branches, "the cache holds nothing in a lent engine")

        self._inspect(audit)

    def picture(self, *, text: bool = False) -> Picture:
        """The tree of conversations in memory: all on the instance itself, else the namespace's."""
        is_root, own = self._options.is_root, self._namespace
        return self._picture(lambda name: name if is_root or name == own else None, text=text)

    def _picture(self, name_of: Callable[[str], str | None], *, text: bool) -> Picture:
        admitter, pins = self._scheduler.admitter, self._guard.pins
        since, read = admitter.seconds_since, admitter.reader.text if text else None
        return self._inspect(lambda executor: draw(executor, pins.tips(), name_of, since, read))

    def _note_forgetting(self, namespace: str | None) -> None:
        self._prompts.forget()
        self._scheduler.admitter.note_forgetting(namespace)

    def _inspect(self, work: Callable[[Executor], T]) -> T:
        return self._guard.run(work, reclaim=False)

    def _warm_up(self, prompt: Prompt, tools: Tools) -> Job:
        tokens = _not_empty(self._prompts.prefix(prompt, tools))
        if len(tokens) > self._scheduler.n_ctx:
            raise PromptError(
                f"{len(tokens)} tokens exceed context window of {self._scheduler.n_ctx}"
            )
        return Job(
            tokens=tokens,
            limit=len(tokens),
            is_prompt=True,
            is_request=False,
            on_progress=self._options.on_progress,
            cancel=self._options.cancel,
        )


def _chat(prompt: Any, tools: Tools, dropped: tuple[int, ...] = ()) -> Chat:
    is_chat = isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping)
    return Chat(tuple(prompt) if is_chat else (), tools, dropped)


def _not_empty(tokens: Tokens) -> Tokens:
    if not len(tokens):
        raise EmptyPromptError("the prompt is empty")
    return tokens
