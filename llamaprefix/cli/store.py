"""`llamaprefix store`: looking after a cache directory."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.progress import track
from rich.table import Table

from llamaprefix.cli.output import failing_as, notes, out, printable
from llamaprefix.config import parse_size
from llamaprefix.errors import StoreError
from llamaprefix.store import deletion, upkeep
from llamaprefix.store.directory import Directory

store = typer.Typer(help="Look after a cache directory.", no_args_is_help=True)

_Folder = Annotated[
    Path, typer.Argument(exists=True, file_okay=False, help="The cache's directory.")
]
_reading = partial(track, description="Reading", console=notes, transient=True)


def _existing(path: Path) -> Directory:
    directory = Directory(path, heals=False)
    if not directory.folder.is_dir():
        raise StoreError(f"{path} holds no store of this version")
    return directory


def _size(directory: Directory) -> int:
    return sum(path.stat().st_size for path in directory.folder.rglob("*") if path.is_file())


@store.command("list")
def list_(directory: _Folder) -> None:
    """Show what each model has stored. No prompt text is shown."""
    with failing_as("can't list"):
        shares = upkeep.shares(_existing(directory))
    table = Table(
        "Model", "Key", "Namespaces", "Tokens", "Checkpoints", "Size", "Last used", box=None
    )
    for share in shares:
        table.add_row(
            printable(share.name),
            share.model.hex()[:6],
            *(f"{count:,}" for count in (share.namespaces, share.tokens, share.checkpoints)),
            decimal(share.nbytes),
            f"{datetime.fromtimestamp(share.used / 1e9):%Y-%m-%d}",
        )
    out.print(table if shares else "The store is empty.")


@store.command()
def verify(directory: _Folder) -> None:
    """Check the index and every file's checksum. The exit status is 1 if any is damaged."""
    with failing_as("verification failed"):
        faults = upkeep.damaged(_existing(directory), _reading)
    for fault in faults.values():
        out.print(printable(fault), soft_wrap=True)
    out.print(
        f"{len(faults):,} damaged; `store prune` removes them." if faults else "All is sound."
    )
    raise typer.Exit(bool(faults))


@store.command()
def forget(
    directory: _Folder,
    namespace: Annotated[str | None, typer.Option(help="As with_cache was given it.")] = None,
    tenant: Annotated[str | None, typer.Option(help="A tenant of the server: every salt.")] = None,
) -> None:
    """Delete all that a namespace has stored, under any model and settings."""
    if (namespace is None) == (tenant is None):
        raise typer.BadParameter("give either --namespace or --tenant")
    with failing_as("can't forget"):
        opened, unknown = _existing(directory), 0
        if tenant is None:
            removed = deletion.clear_namespace(opened, namespace or "")
        else:
            removed, unknown = deletion.clear_tenant(opened, tenant)
    out.print(f"Deleted {removed:,} tokens.")
    if unknown:
        out.print(
            f"{unknown:,} stored namespaces don't say whose they are, and were left. Name one with "
            "--namespace TENANT/SALT, or empty the store with `store prune --disk 0`.",
            soft_wrap=True,
        )


@store.command()
def prune(
    directory: _Folder,
    disk: Annotated[str | None, typer.Option(help="Evict down to this size; 0 empties it.")] = None,
    ttl: Annotated[
        float | None,
        typer.Option(min=0, max=2**32, help="Delete what is unused for so many seconds."),
    ] = None,
) -> None:
    """Remove damaged and stray files, and with --disk the least recently used."""
    with failing_as("can't prune"):
        budget = None if disk is None else parse_size("--disk", disk)
        _existing(directory)
        opened = Directory(directory)
        before = _size(opened)
        upkeep.prune(opened, _reading, budget)
        if ttl is not None:
            deletion.expire(opened, ttl)
        after = _size(opened)
    out.print(f"Freed {decimal(max(0, before - after))}; the store has {decimal(after)}.")
