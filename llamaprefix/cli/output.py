"""Where the commands write. Paths and metadata are never read as markup."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import typer
from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """End the command with one line, not a traceback, when the user can mend the cause."""
    try:
        yield
    except (OSError, ValueError) as error:
        notes.print(f"Error: {what}: {printable(error)}", soft_wrap=True)
        raise typer.Exit(1) from error


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Round the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        cure = f"in a clone of llamaprefix, run: pip install '.[{extra}]'"
        notes.print(f"Error: {error.name} is not installed; {cure}", soft_wrap=True)
        raise typer.Exit(1) from error
