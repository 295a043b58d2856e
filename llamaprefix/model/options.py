"""How one client's requests use the cache. `with_cache` sets most of it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from llamaprefix.config import require_flag
from llamaprefix.core.branch import Handle, next_moment
from llamaprefix.errors import ConfigError
from llamaprefix.report import Report


@dataclass(frozen=True, kw_only=True)
class Options:
    namespace: str = ""
    reuse: bool = True
    store: bool = True
    on_report: Callable[[Report], object] | None = None
    on_progress: Callable[[int, int], object] | None = None
    cancel: threading.Event | None = None  # once it is set, requests end at their next step
    runs_ahead: bool = False  # a stream is generated without waiting for its reader
    began: int | None = None  # the moment when its one request came, if that was before its call
    is_root: bool = True  # these are the instance's own, which sees every namespace

    def handle(self) -> Handle:
        """For a new request."""
        return Handle(self.namespace, self.store, self.began or next_moment())

    def __post_init__(self) -> None:
        if not isinstance(self.namespace, str):
            raise ConfigError(f"namespace must be a string, not {self.namespace!r}")
        require_flag("reuse", self.reuse)
        require_flag("store", self.store)
        for name in ("on_report", "on_progress"):
            if (callback := getattr(self, name)) is not None and not callable(callback):
                raise ConfigError(f"{name} must be callable or None, not {callback!r}")
