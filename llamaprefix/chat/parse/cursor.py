"""Looking for markers in text that comes in pieces."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from llamaprefix.chat.parse.markers import Marker, Slot, is_tag

T = TypeVar("T")


class NeedsMore(Exception):
    """What comes next depends on text that has not come yet."""


class Markers(Generic[T]):
    """The markers that may come next, each with what it means. Of equal ones the first counts."""

    def __init__(self, meanings: Iterable[tuple[Marker, T]]) -> None:
        distinct: dict[object, tuple[Marker, T]] = {}
        for marker, meaning in meanings:
            if marker:
                distinct.setdefault(marker.atoms, (marker, meaning))
        self.meanings = list(distinct.values())
        firsts = {marker.atoms[0] for marker, _ in self.meanings}
        initials = (re.escape(atom[0]) for atom in firsts if isinstance(atom, str))
        self.initials = re.compile("|".join(initials) or "(?!)")
        self.longest_gap = max((len(marker.gaps[0]) for marker, _ in self.meanings), default=0)


class Found(NamedTuple, Generic[T]):
    marker: Marker
    meaning: T
    fills: dict[Slot, str]
    end: int


class Cursor:
    """Holds the text that is not yet read, which between two pieces is less than a marker.

    Its methods move on as far as they can, and then raise `NeedsMore`. However the text is cut,
    they find the same markers: the first, and of those the longest.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.text = ""
        self.at = 0
        self.is_whole = False
        self.is_cut_short = False  # it is whole only because the model was stopped
        self.gap = ""  # white space that the template would write next, and that is not text
        self.record: list[str] | None = None  # if set, it gets all that is read
        self._names = sorted(names, key=len, reverse=True)

    def add(self, text: str) -> None:
        self.text, self.at = self.text[self.at :] + text, 0

    def passes(self, text: str, markers: Markers[T]) -> bool:
        """Whether `read_until` would emit this piece whole and alone, so it need not be added."""
        is_clear = self.at == len(self.text) and not self.gap and self.record is None
        return is_clear and bool(text[-1:].strip()) and not markers.initials.search(text)

    def take(self, end: int) -> str:
        taken, self.at = self.text[self.at : end], end
        if self.record is not None:
            self.record.append(taken)
        return taken

    def peek(self, markers: Markers[T], at: int | None = None) -> Found[T] | None:
        """The marker that comes next, after any white space."""
        best: Found[T] | None = None
        at = self.at if at is None else at
        for marker, meaning in markers.meanings:
            match = marker.match(self.text, at, self._names, is_whole=self.is_whole)
            if match is None:
                continue
            if match.n_atoms < len(marker) and not self.is_whole:
                raise NeedsMore
            if match.n_atoms == len(marker) and (best is None or match.end > best.end):
                best = Found(marker, meaning, match.fills, match.end)
        return best

    def ends_in(self, marker: Marker, at: int) -> bool:
        """Whether the reply ends with the marker's first tags. Its last is often the end token."""
        match = marker.match(self.text, at, self._names, is_whole=True) if self.is_whole else None
        atoms = marker.atoms[: match.n_atoms] if match and match.end == len(self.text) else ()
        return any(map(is_tag, atoms))

    def read_until(
        self, markers: Markers[T], emit: Callable[[str], None], last: tuple[Marker, T] | None = None
    ) -> Found[T] | None:
        """Emit the text before the next marker, or return None if the text ends without one.

        `last` is a marker that counts even if the text ends part of the way through it.
        """
        self._skip_gap()
        text, at = self.text, self.at
        try:
            while initial := markers.initials.search(text, at):
                at = initial.start()
                found = self.peek(markers, at)
                if found is None and last is not None and self.ends_in(last[0], at):
                    found = Found(*last, {}, len(text))
                if found is not None:
                    before = text[self.at : at][::-1]
                    emit(self.take(at - _shared(before, found.marker.gaps[0][::-1])))
                    return found
                at += 1
            at = len(text)
            if not self.is_whole:
                raise NeedsMore
        except NeedsMore:
            unread = text[self.at : at]
            emit(self.take(at - min(markers.longest_gap, len(unread) - len(unread.rstrip()))))
            raise
        emit(self.take(at))
        return None

    def accept(self, found: Found[T]) -> T:
        self.take(found.end)
        self.gap = found.marker.gaps[-1]
        return found.meaning

    def skip_space(self) -> None:
        self.take(len(self.text) - len(self.text[self.at :].lstrip()))
        if self.at == len(self.text) and not self.is_whole:
            raise NeedsMore

    def _skip_gap(self) -> None:
        if self.gap:
            ahead = self.text[self.at : self.at + len(self.gap)]
            if len(ahead) < len(self.gap) and self.gap.startswith(ahead) and not self.is_whole:
                raise NeedsMore
            self.take(self.at + _shared(ahead, self.gap))
            self.gap = ""


def _shared(text: str, gap: str) -> int:
    """How many characters both start with."""
    return next(n for n in range(len(gap), -1, -1) if text.startswith(gap[:n]))
