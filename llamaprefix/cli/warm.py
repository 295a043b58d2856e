"""`llamaprefix warm`: fill a directory ahead of deployment."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.progress import Progress

from llamaprefix.cli.options import KeyType, ModelPath
from llamaprefix.cli.output import failing_as, notes, out
from llamaprefix.cli.prompt_files import Entry, read_entries
from llamaprefix.config import CacheConfig
from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import TEMPLATE_FAULTS, PromptError, StoreError
from llamaprefix.report import Report

_AS_DEPLOYED = "Must be as in the application, or the state is not found"
_Flag = Annotated[bool, typer.Option(rich_help_panel=_AS_DEPLOYED)]
_Text = Annotated[str | None, typer.Option(rich_help_panel=_AS_DEPLOYED)]
_Type = Annotated[KeyType, typer.Option(case_sensitive=False, rich_help_panel=_AS_DEPLOYED)]


def warm(
    model: ModelPath,
    files: Annotated[
        list[Path],
        typer.Argument(exists=True, dir_okay=False, help="Text, or chats in .json or .jsonl."),
    ],
    directory: Annotated[Path, typer.Option(help="The cache's directory.")],
    disk: Annotated[str, typer.Option(help="The directory's budget.")] = "20GiB",
    system: Annotated[
        bool, typer.Option("--system", help="Text files are system prompts.")
    ] = False,
    n_ctx: Annotated[
        int,
        typer.Option(min=1, help="The longest prompt. On LongRoPE models, as in the application."),
    ] = 8192,
    n_gpu_layers: int = 0,
    namespace: _Text = None,
    chat_format: _Text = None,
    flash_attn: _Flag = False,
    deterministic: _Flag = False,
    type_k: _Type = KeyType.F16,
    type_v: _Type = KeyType.F16,
    lora_path: _Text = None,
    lora_scale: Annotated[float, typer.Option(rich_help_panel=_AS_DEPLOYED)] = 1.0,
) -> None:
    """Decode prompts into a cache directory, so that their first request is a hit."""
    with failing_as("can't warm"):
        entries = [entry for path in files for entry in read_entries(path, as_system=system)]
        llm = Llama(
            model,
            prefix_cache=CacheConfig(
                ram="512MiB", directory=directory, disk=disk, deterministic=deterministic
            ),
            n_ctx=n_ctx,
            n_gpu_layers=n_gpu_layers,
            chat_format=chat_format,
            flash_attn=flash_attn or deterministic,
            type_k=type_k.number,
            type_v=type_v.number,
            lora_path=lora_path,
            lora_scale=lora_scale,
            verbose=False,
        )
        with closing(llm):
            if llm.prefix_cache is None:
                raise PromptError("this model's kind of memory is not cached")
            reports = _warm_all(llm.with_cache(namespace=namespace or ""), entries)
            _check_stored(llm, namespace or "", entries)
            size = llm.prefix_cache.stats().disk_bytes
    out.print(
        f"Warmed {len(reports):,} prompts of {sum(r.prompt_tokens for r in reports):,} tokens, "
        f"{sum(r.decoded_tokens for r in reports):,} of them new. The store has {decimal(size)}.",
        soft_wrap=True,
    )


def _warm_all(llm: Llama, entries: list[Entry]) -> list[Report]:
    reports: list[Report] = []
    with Progress(console=notes, transient=True) as bar:
        task = bar.add_task("Warming", total=len(entries))
        cache = llm.with_cache(
            on_progress=lambda done, total: bar.update(task, completed=len(reports) + done / total)
        ).prefix_cache
        for entry in entries:
            try:
                reports.append(cache.warm(entry.prompt, tools=entry.tools))
            except TEMPLATE_FAULTS as error:
                raise PromptError(f"{entry.place}: {error}") from error
            cache.flush()
    return reports


def _check_stored(llm: Llama, namespace: str, entries: list[Entry]) -> None:
    """A later prompt may have evicted an earlier one."""
    writer, renderer = llm._prefix_frames.backend.manager.writer, llm._renderer()
    assert writer is not None
    for entry in entries:
        tokens = renderer.prefix(entry.prompt, entry.tools)
        if writer.disk.find(namespace, tokens).length < len(tokens):
            raise StoreError(f"{entry.place} does not fit the disk, or --disk, beside the others")
