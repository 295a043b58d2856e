"""When each namespace was last deleted from, so that older requests bring nothing back."""

from __future__ import annotations

from llamaprefix.core.branch import Handle, next_moment
from llamaprefix.store.deletion import owner_of

_REMEMBERED = 4096


class Deletions:
    """The moments of `forget` and `clear`. Only the manager notes one; any thread may ask."""

    def __init__(self) -> None:
        self._latest = 0
        self._of_all = 0
        self._moments: dict[tuple[str, str], int] = {}  # by namespace or tenant, the oldest first

    def note_namespace(self, namespace: str) -> None:
        self._note(("namespace", namespace))

    def note_tenant(self, tenant: str) -> None:
        self._note(("tenant", tenant))

    def note_all(self) -> None:
        self._latest = self._of_all = next_moment()

    def last(self, namespace: str) -> int:
        keys = ("namespace", namespace), ("tenant", owner_of(namespace))
        return max(*(self._moments.get(key, 0) for key in keys), self._of_all)

    def overtook(self, handle: Handle) -> bool:
        """Whether its namespace has been deleted from since its request began."""
        return handle.began < self._latest and handle.began < self.last(handle.namespace)

    def _note(self, key: tuple[str, str]) -> None:
        self._moments.pop(key, None)
        self._latest = self._moments[key] = next_moment()
        if len(self._moments) > _REMEMBERED:  # so old a deletion may as well count for everybody
            oldest = next(iter(self._moments))
            self._of_all = max(self._of_all, self._moments[oldest])
            del self._moments[oldest]
