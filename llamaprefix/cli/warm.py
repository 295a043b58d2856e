"""`llamaprefix warm`: fill a directory ahead of deployment."""

from __future__ import annotations

import itertools
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.filesize import decimal
from rich.progress import Progress

from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.renderer import Renderer
from llamaprefix.cli import hub
from llamaprefix.cli.options import ApiKeys, KeyType, ModelName, Tenants
from llamaprefix.cli.output import failing_as, notes, out
from llamaprefix.cli.prompt_files import read_entries, read_object, read_template
from llamaprefix.config import CacheConfig
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.llama import Llama, model_of, renderer_of
from llamaprefix.errors import TEMPLATE_FAULTS, PromptError, StoreError
from llamaprefix.model.model import Model
from llamaprefix.model.options import Options
from llamaprefix.model.prefix_cache import PrefixCache
from llamaprefix.replay.log import Logged
from llamaprefix.report import Report
from llamaprefix.serve.settings import Defaults
from llamaprefix.serve.tenants import Tenant, tenants_by_digest

_AS_DEPLOYED = "Must be as in the application, or the state is not found"
_Flag = Annotated[bool, typer.Option(rich_help_panel=_AS_DEPLOYED)]
_Text = Annotated[str | None, typer.Option(rich_help_panel=_AS_DEPLOYED)]
_Type = Annotated[KeyType, typer.Option(case_sensitive=False, rich_help_panel=_AS_DEPLOYED)]


def warm(
    model: ModelName,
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
        int | None,
        typer.Option(
            min=1, help="On LongRoPE models, as in the application. Default: the server's."
        ),
    ] = None,
    n_gpu_layers: int = 0,
    api_key: ApiKeys = None,
    tenant: Tenants = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="For shared pins, and no namespace.")
    ] = False,
    namespace: _Text = None,
    chat_format: _Text = None,
    chat_template_file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, rich_help_panel=_AS_DEPLOYED)
    ] = None,
    chat_template_kwargs: Annotated[str, typer.Option(rich_help_panel=_AS_DEPLOYED)] = "{}",
    flash_attn: Annotated[bool, typer.Option(help="State is found with or without.")] = False,
    deterministic: _Flag = False,
    type_k: _Type = KeyType.F16,
    type_v: _Type = KeyType.F16,
    lora_path: _Text = None,
    lora_scale: Annotated[float, typer.Option(rich_help_panel=_AS_DEPLOYED)] = 1.0,
) -> None:
    """Decode prompts into a cache directory, so that their first request is a hit."""
    with failing_as("can't warm"):
        entries = [entry for path in files for entry in read_entries(path, as_system=system)]
        tenants = set(tenants_by_digest(api_key or (), tenant or ()).values())
        namespaces = [SHARED] if shared else _namespaces(tenants, namespace)
        defaults = Defaults(
            chat_format=chat_format,
            chat_template=read_template(chat_template_file) if chat_template_file else None,
            template_kwargs=read_object("--chat-template-kwargs", chat_template_kwargs),
        )
        llm = Llama(
            hub.find(model).model,
            prefix_cache=CacheConfig(
                ram="512MiB",
                directory=directory,
                disk=disk,
                deterministic=deterministic,
                tune=True,
                draft=False,
                lookahead=False,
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
            if (loaded := model_of(llm)) is None:
                raise PromptError("this model's kind of memory is not cached")
            stock = renderer_of(llm)
            is_for_the_server = defaults != Defaults(chat_format=chat_format)
            prefixes = [
                _Prefix(entry, loaded, defaults, None if is_for_the_server else stock)
                for entry in entries
            ]
            reports = _warm_all(loaded, stock, namespaces, prefixes)
            _check_stored(loaded, namespaces, prefixes)
            size = llm.prefix_cache.stats().disk_bytes
    out.print(
        f"Warmed {len(reports):,} prompts of {sum(r.prompt_tokens for r in reports):,} tokens, "
        f"{sum(r.decoded_tokens for r in reports):,} of them new. The store has {decimal(size)}.",
        soft_wrap=True,
    )


class _Prefix:
    """An entry as stock's handler renders it and as the server does, where the two differ."""

    def __init__(
        self, entry: Logged, model: Model, defaults: Defaults, stock: Renderer | None
    ) -> None:
        self.place = entry.place
        self.forms: list[Tokens] = []
        options = ChatOptions(template_kwargs=entry.options.template_kwargs)
        served = model.renderer(
            defaults.prompter(model.vocabulary, model.vocabulary.tokenize, options)
        )
        if stock is not None and entry.given:
            with suppress(*TEMPLATE_FAULTS):
                self._add(stock.prefix(entry.given, entry.tools))
        try:
            self._add(served.prefix(entry.prompt, entry.tools))
        except TEMPLATE_FAULTS as error:
            if not self.forms:
                raise PromptError(f"{entry.place}: {error}") from error

    def _add(self, tokens: Tokens) -> None:
        if not any(np.array_equal(tokens, form) for form in self.forms):
            self.forms.append(tokens)


def _namespaces(tenants: set[Tenant], namespace: str | None) -> list[str]:
    """Keys may come from the environment, so a namespace that is named stays as it is."""
    if namespace is not None or not tenants:
        return [namespace or ""]
    return sorted(each.namespace(None) for each in tenants)


def _warm_all(
    model: Model, renderer: Renderer, namespaces: list[str], prefixes: list[_Prefix]
) -> list[Report]:
    jobs = [(name, each, form) for name in namespaces for each in prefixes for form in each.forms]
    reports: list[Report] = []
    with Progress(console=notes, transient=True) as bar:
        task = bar.add_task("Warming", total=len(jobs))

        def show(done: int, total: int) -> None:
            bar.update(task, completed=len(reports) + done / total)

        for namespace, prefix, tokens in jobs:
            options = Options(namespace=namespace, on_progress=show)
            cache = PrefixCache(model, options, lambda: renderer)
            try:
                reports.append(cache.warm(tokens))
            except PromptError as error:
                raise PromptError(f"{prefix.place}: {error}") from error
            cache.flush()
    return reports


def _check_stored(model: Model, namespaces: list[str], prefixes: list[_Prefix]) -> None:
    """A later prompt may have evicted an earlier one."""
    writer = model.manager.writer
    assert writer is not None
    for namespace, prefix in itertools.product(namespaces, prefixes):
        if any(writer.disk.find(namespace, form).length < len(form) for form in prefix.forms):
            raise StoreError(f"{prefix.place} does not fit the disk, or --disk, beside the others")
