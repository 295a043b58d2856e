"""Several `Llama` objects on one model: making them, closing them and pickling them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from llamaprefix.config import CacheConfig
from llamaprefix.core.sharing import SHARED
from llamaprefix.dropin.attributes import CallAttributes
from llamaprefix.dropin.frames import Frames
from llamaprefix.errors import ConfigError
from llamaprefix.model.options import Options
from llamaprefix.report import Report

_INHERIT: Any = object()


class Views(CallAttributes):
    _prefix_config: CacheConfig | None
    _prefix_owner: Views | None = None  # the instance that this one is a `with_cache` of

    def with_cache(
        self,
        *,
        namespace: str = _INHERIT,
        reuse: bool = _INHERIT,
        store: bool = _INHERIT,
        on_report: Callable[[Report], object] | None = _INHERIT,
        on_progress: Callable[[int, int], object] | None = _INHERIT,
    ) -> Self:
        """A cheap `Llama` on the same model and cache. What is left out is inherited."""
        given: dict[str, Any] = {
            "namespace": namespace,
            "reuse": reuse,
            "store": store,
            "on_report": on_report,
            "on_progress": on_progress,
        }
        if isinstance(namespace, str) and namespace == SHARED:
            raise ConfigError(f"the namespace {namespace!r} is reserved")
        changes = {name: value for name, value in given.items() if value is not _INHERIT}
        return self._derive(is_root=False, **changes)

    def _derive(self, **changes: Any) -> Self:
        latest, backend = self._prefix_frames.latest, self._prefix_loaded.backend
        options = replace(latest.options, **changes)
        if backend is None and (options.namespace or not (options.reuse and options.store)):
            raise ConfigError(
                "this Llama runs as stock, so it can't keep namespace, reuse or store"
            )
        other = object.__new__(type(self))
        # A method that was patched on the instance is bound to it, and so to its namespace.
        plain = {k: v for k, v in vars(self).items() if not callable(getattr(type(self), k, None))}
        vars(other).update(plain, _prefix_owner=self._prefix_owner or self)
        self._prefix_loaded.lifetime.use(lambda: None)  # raises once the model is closed
        if backend is not None:
            call = backend.new_call(options, latest, inherit=False)
            other._prefix_frames = Frames(self._prefix_loaded.lifetime, call)
            other._prefix_frames.backend = backend
        return other

    def close(self) -> None:
        """Free the model, once running calls have stopped. On a `with_cache`, free nothing."""
        if not hasattr(self, "_stack"):  # the constructor refused its arguments
            return
        backend = self._prefix_loaded.backend
        if self._prefix_owner is None:
            if backend is None:
                self._prefix_loaded.lifetime.close(self._stack.close)
            else:
                backend.model.close()
        elif backend is not None and not self._prefix_frames.latest.running:
            self._prefix_frames.end(self._prefix_frames.latest)

    def __getstate__(self) -> dict[str, Any]:
        options = self._prefix_frames.latest.options
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        if self._prefix_is_fitted:  # to be fitted again, wherever it is loaded
            del state["n_gpu_layers"]
        return {
            **state,
            "prefix_cache": self._prefix_config or False,
            "with_cache": {
                name: getattr(options, name) for name in ("namespace", "reuse", "store")
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = Options(**state.pop("with_cache"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (backend := self._prefix_loaded.backend) is not None:
            self._prefix_frames.latest = backend.new_call(
                options, self._prefix_frames.latest, inherit=True
            )
