"""Where the commands write. Paths and metadata are never read as markup."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from importlib.metadata import requires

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
    """Round the imports of an optional part. The cure holds however this package was installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        needs = (each.partition(";") for each in requires("llamaprefix") or ())
        wanted = [name.strip() for name, _, marker in needs if extra in marker]
        cure = shlex.join(["pip", "install", *wanted])
        notes.print(f"Error: {error.name} is not installed; run: {cure}", soft_wrap=True)
        raise typer.Exit(1) from error
