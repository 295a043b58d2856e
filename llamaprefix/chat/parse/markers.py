"""The fixed text that a chat template puts between the parts of a reply."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

_ATOM = r'<[^<>\s=]{1,48}>?|\[[^\[\]{}"\n]{1,32}\]|\w+|\S'
_GAP = re.compile(r"\s{0,64}")  # bounded, as slots are, so that no match looks far ahead
_WORD = re.compile(r"[\w-]")


class Slot(Enum):
    """A place in a marker that differs from call to call."""

    NAME = auto()
    ID = auto()
    KEY = auto()
    NUMBER = auto()
    LATE_NAME = auto()  # of the call whose arguments have just ended
    LATE_ID = auto()


_ID = re.compile(r"[\w.:-]{1,64}")
_FILLS = {
    Slot.ID: _ID,
    Slot.LATE_ID: _ID,
    Slot.KEY: re.compile(r"""[^\n<>"'=:,(){}\[\]]{1,128}"""),
    Slot.NUMBER: re.compile(r"[0-9]{1,9}"),
}
Atom = str | Slot


class Match(NamedTuple):
    end: int
    fills: dict[Slot, str]
    n_atoms: int  # fewer than the marker has, if the text ran out first


@dataclass(frozen=True)
class Marker:
    """A row of atoms: tags, words, punctuation and slots.

    A match allows any white space between them. `gaps` has the template's own, one before each
    atom and one after the last, for writing the marker and for trimming the text next to it.
    """

    atoms: tuple[Atom, ...] = ()
    gaps: tuple[str, ...] = ("",)

    @classmethod
    def of(cls, text: str, slots: Mapping[str, Slot] | None = None) -> Marker:
        """`slots` has the words in `text` that stand for one. With it, so does any number."""
        atoms: list[Atom] = []
        gaps = [""]
        for part in re.split(f"({'|'.join(slots)})", text) if slots else [text]:
            for token in re.findall(rf"\s+|{_ATOM}", part):
                if token.isspace():
                    gaps[-1] += token
                    continue
                is_number = slots and token.isdecimal()
                atoms.append(Slot.NUMBER if is_number else (slots or {}).get(token, token))
                gaps.append("")
        return cls(tuple(atoms), tuple(gaps))

    def __len__(self) -> int:
        return len(self.atoms)

    def __add__(self, other: Marker) -> Marker:
        gaps = (*self.gaps[:-1], self.gaps[-1] + other.gaps[0], *other.gaps[1:])
        return Marker(self.atoms + other.atoms, gaps)

    def __str__(self) -> str:
        """Without its slots."""
        return "".join(part for part in self.parts() if isinstance(part, str))

    @property
    def opens_with_tag(self) -> bool:
        return bool(self.atoms) and is_tag(self.atoms[0])

    def parts(self) -> list[Atom]:
        pairs = zip(self.gaps, (*self.atoms, ""), strict=True)
        return [part for pair in pairs for part in pair if part]

    def head(self, count: int) -> Marker:
        return Marker(self.atoms[:count], (*self.gaps[:-1][:count], ""))

    def tail(self, skipped: int) -> Marker:
        return Marker(self.atoms[skipped:], self.gaps[skipped:])

    def starts_with(self, other: Marker) -> bool:
        return self.atoms[: len(other)] == other.atoms

    def ends_with(self, other: Marker) -> bool:
        return len(other) <= len(self) and self.atoms[len(self) - len(other) :] == other.atoms

    def behind(self, gap: str) -> Marker:
        """What is left to write where `gap` already stands before it."""
        first = self.gaps[0][len(gap) :] if self.gaps[0].startswith(gap) else ""
        return Marker(self.atoms, (first, *self.gaps[1:]))

    def match(self, text: str, at: int, names: Sequence[str], *, is_whole: bool) -> Match | None:
        """None if `text` doesn't go on so at `at`. `names` are the tools', the longest first.

        Unless the text `is_whole`, an atom that it ends in counts as still to come.
        """
        fills: dict[Slot, str] = {}
        for count, atom in enumerate(self.atoms):
            at = _GAP.match(text, at).end()  # type: ignore[union-attr]
            if at == len(text):
                return Match(at, fills, count)
            if isinstance(atom, str):
                end = at + len(atom) if text.startswith(atom, at) else at
                may_grow = len(text) - at < len(atom) and atom.startswith(text[at:])
            else:
                end, may_grow = _fill(atom, text, at, names)
                fills[atom] = text[at:end].strip()
            if may_grow and not is_whole:
                return Match(len(text), fills, count)
            if end == at:
                return None
            at = end
        return Match(at, fills, len(self.atoms))


def is_tag(atom: Atom) -> bool:
    """Whether ordinary text is unlikely to have it."""
    return isinstance(atom, str) and len(atom) > 2 and atom[0] in "<["


def shared_atoms(*markers: Marker) -> int:
    """How many they all start with."""
    columns = list(zip(*(marker.atoms for marker in markers), strict=False))
    return next((n for n, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def _fill(slot: Slot, text: str, at: int, names: Sequence[str]) -> tuple[int, bool]:
    """Where the slot's text ends, and whether more text could change that."""
    if slot in _FILLS:
        end = found.end() if (found := _FILLS[slot].match(text, at)) else at
        return end, end == len(text)
    ends = (at + len(name) for name in names if text.startswith(name, at))
    end = next((end for end in ends if not _WORD.match(text, end)), at)
    return end, any(len(text) - at <= len(name) and name.startswith(text[at:]) for name in names)
