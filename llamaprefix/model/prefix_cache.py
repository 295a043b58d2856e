"""`llm.prefix_cache`: looking into the cache, filling it ahead of need, and emptying it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llamaprefix.cache import forgetting
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.cache.pins import PinnedPrefix
from llamaprefix.cache.reporting import Prompt
from llamaprefix.cache.verification import verify_records, verify_weights
from llamaprefix.chat.renderer import PromptLike, Renderer, Tools
from llamaprefix.config import require_flag
from llamaprefix.core.branch import Handle
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.tokens import Tokens
from llamaprefix.errors import ConfigError, ContextOverflow, EmptyPromptError, PromptError
from llamaprefix.insight.picture import Picture
from llamaprefix.insight.places import Chat
from llamaprefix.model.model import Model
from llamaprefix.model.options import Options
from llamaprefix.report import Cell, Report, Score, Stats
from llamaprefix.scheduler import upkeep
from llamaprefix.scheduler.request import Request


class Pin:
    """Keeps a prefix cached until `release()`, or the end of its `with` block."""

    def __init__(self, manager: KVCacheManager, prefix: PinnedPrefix) -> None:
        self._manager = manager
        self._held = [prefix]  # until it is released

    def release(self) -> None:
        """Releasing twice, or after the model was closed, does nothing."""
        with contextlib.suppress(IndexError):
            self._manager.unpin(self._held.pop())

    def saved_bytes(self) -> float:
        """What it keeps in RAM: 0 once it is released or forgotten, and inf if it didn't fit."""
        return self._manager.read(lambda: sum(prefix.saved_bytes() for prefix in self._held))

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class PrefixCache:
    """The cache as one client sees it: in that one's namespace. Any thread may call it."""

    def __init__(self, model: Model, options: Options, renderer: Callable[[], Renderer]) -> None:
        self.config = model.config
        self._model = model
        self._manager = model.manager
        self._options = options
        self._namespace = options.namespace
        self._renderer = renderer

    def lookup(self, prompt: PromptLike, *, tools: Tools = None) -> Report:
        """What a request would reuse, and why no more. Changes nothing."""
        tokens, dropped = self._renderer().request(prompt, tools)
        reuse = self._options.reuse
        limit = len(tokens) - 1 if reuse else 0
        found = upkeep.preview(
            self._manager, self._namespace, _not_empty(tokens), limit, Prompt(reuse=reuse)
        )
        return found.for_user(_chat(prompt, tools, dropped))

    def warm(self, prompt: PromptLike, *, tools: Tools = None) -> Report:
        """Decode ahead of need."""
        request = self._warm_up(prompt, tools, self._namespace)
        upkeep.warm(self._model.loop, request)
        return request.report(_chat(prompt, tools))

    def pin(self, prompt: PromptLike, *, tools: Tools = None, shared: bool = False) -> Pin:
        """Warm, and keep the prefix in some tier until every pin on it is released.

        A `shared` pin serves every namespace. Only the instance itself can make one.
        """
        require_flag("shared", shared)
        if shared and not self._options.is_root:
            raise ConfigError("only the instance itself can share a pin, not a with_cache of it")
        namespace = SHARED if shared else self._namespace
        request, manager = self._warm_up(prompt, tools, namespace), self._manager
        prefix = manager.call(
            lambda: manager.pins.add(namespace, request.tokens, request.params.images)
        )
        pin = Pin(manager, prefix)
        try:
            if not manager.change(prefix.is_kept):
                upkeep.warm(self._model.loop, request, prefix)
        except BaseException:
            pin.release()
            raise
        return pin

    def score(
        self,
        prompt: PromptLike,
        continuations: Sequence[str | Sequence[int]],
        *,
        tools: Tools = None,
    ) -> list[Score]:
        """How likely each continuation is after the prompt, which is decoded only once."""
        if isinstance(continuations, str):
            raise PromptError("continuations must be a list of texts, or of lists of token ids")
        renderer = self._renderer()
        tokens, dropped = renderer.request(prompt, tools)
        endings = [renderer.continuation(prompt, tokens, each) for each in continuations]
        return self._model.scorer.continuations(
            self._options,
            _not_empty(tokens),
            renderer.images,
            endings,
            _chat(prompt, tools, dropped),
        )

    def forget(self, prompt: PromptLike, *, tools: Tools = None) -> int:
        """Remove all that starts with the prompt, pinned or not. Returns the tokens removed.

        Messages are found by their own text, under whatever date or options they were rendered.
        """
        target = self._renderer().target(prompt, tools)
        self._model.forget_text(self._namespace.__eq__)
        namespaces = [self._namespace, SHARED] if self._options.is_root else [self._namespace]
        return sum(forgetting.forget(self._manager, each, target) for each in namespaces)

    def clear(self) -> None:
        """Remove this namespace's all. On the instance itself, remove every namespace."""
        if self._options.is_root:
            self._model.forget_text()
            forgetting.clear_all(self._manager)
        else:
            self._model.clear_namespace(self._namespace)

    def flush(self) -> bool:
        """Wait until all that is held is on disk. False means that some could not be written."""
        return upkeep.flush(self._model.loop)

    def stats(self) -> Stats:
        """Totals and use for the whole cache, over every namespace."""
        return self._model.stats()

    def cells(self) -> tuple[Cell, ...]:
        """A copy of the shadow table: all of it on the instance itself, else this namespace's."""

        def copy() -> tuple[Cell, ...]:
            state = self._manager.state
            ours = {b.seq for b in state.branches.values() if b.tip.namespace == self._namespace}
            cells = state.table.cells()
            return tuple(cell for cell in cells if self._options.is_root or cell.sequences & ours)

        return self._manager.read(copy)

    def check(self) -> None:
        """Raise `ConsistencyError` if the table, the tree, RAM and the engine disagree."""
        verify_records(self._manager)

    def picture(self, *, text: bool = False) -> Picture:
        """The tree of conversations in memory: all on the instance itself, else the namespace's."""
        is_root, own = self._options.is_root, self._namespace
        return self._model.picture(
            lambda name: name if is_root or name == own else None, text=text, whole=is_root
        )

    def _warm_up(self, prompt: PromptLike, tools: Tools, namespace: str) -> Request:
        renderer, handle = self._renderer(), Handle(namespace)
        tokens = _not_empty(renderer.prefix(prompt, tools))
        if len(tokens) > self._manager.n_ctx:
            raise ContextOverflow(len(tokens), self._manager.n_ctx)
        verify_weights(self._manager)
        return upkeep.warm_up(
            handle,
            tokens,
            renderer.images,
            prompt=Prompt(is_warm_up=True, may_shift=False),
            cancel=self._options.cancel,
            on_progress=self._options.on_progress,
        )


def _chat(prompt: Any, tools: Tools, dropped: tuple[int, ...] = ()) -> Chat:
    is_chat = (
        isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    )
    return Chat(tuple(prompt) if is_chat else (), tools, dropped)


def _not_empty(tokens: Tokens) -> Tokens:
    if not len(tokens):
        raise EmptyPromptError("the prompt is empty")
    return tokens
