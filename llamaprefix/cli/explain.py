"""`llamaprefix explain`: the reuse that logged traffic gets, and why it gets no more."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from llamaprefix.cli import hub
from llamaprefix.cli.options import MODEL_HELP
from llamaprefix.cli.output import failing_as, notes, out, printable
from llamaprefix.cli.prompt_files import read_object, read_template
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.replay.files import Foreign
from llamaprefix.replay.findings import Findings, Replay
from llamaprefix.replay.log import read_log
from llamaprefix.serve.settings import Defaults

_MOST_NAMED = 10
_BELOW_MINIMUM = 3  # 1 is an error, and 2 a bad option


class _Skipped:
    """The entries that were passed over. A foreign one is no fault, but a damaged request is."""

    def __init__(self) -> None:
        self.count = 0
        self.has_faults = False

    def note(self, error: ValueError) -> None:
        is_first_fault = not (self.has_faults or isinstance(error, Foreign))
        self.count += 1
        self.has_faults |= is_first_fault
        if self.count <= _MOST_NAMED or is_first_fault:
            notes.print(f"Skipped: {printable(error)}", soft_wrap=True)


def explain(
    log: Annotated[
        Path,
        typer.Argument(
            exists=True,
            dir_okay=False,
            allow_dash=True,
            help="Requests, as JSONL or JSON; - is stdin.",
        ),
    ],
    model: Annotated[str, typer.Option(help=f"{MODEL_HELP} No weights are loaded.")],
    transcripts: Annotated[
        bool, typer.Option("--transcripts", help="Each entry is a whole chat: replay every turn.")
    ] = False,
    capacity_tokens: Annotated[
        int, typer.Option(min=1, max=2**40, help="How many tokens RAM holds.")
    ] = 2_000_000,
    n_ctx: Annotated[
        int | None, typer.Option(min=1, help="It spaces checkpoints. Default: the trained length.")
    ] = None,
    lookahead: Annotated[bool, typer.Option(help="As on the server.")] = True,
    chat_template_file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="As on the server.")
    ] = None,
    chat_template_kwargs: Annotated[str, typer.Option(help="As on the server.")] = "{}",
    chat_format: Annotated[str | None, typer.Option(help="Default: the model's template.")] = None,
    min_hit_rate: Annotated[
        float, typer.Option(min=0, max=1, help="Exit with 3 below this share, from 0 to 1.")
    ] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the reuse that logged requests get, and the causes of the rest by tokens lost."""
    skipped = _Skipped()
    with failing_as("can't explain"):
        defaults = Defaults(
            chat_format=chat_format,
            chat_template=read_template(chat_template_file) if chat_template_file else None,
            template_kwargs=read_object("--chat-template-kwargs", chat_template_kwargs),
        )
        vocabulary = Vocabulary.from_file(hub.find(model).model)
        replay = Replay(vocabulary, capacity_tokens, n_ctx, defaults, lookahead=lookahead)
        requests = read_log(log, transcripts=transcripts, on_error=skipped.note)
        for request in track(requests, "Replaying", console=notes, transient=True):
            try:
                replay.serve(request)
            except ValueError as error:
                skipped.note(error)
        if skipped.count > _MOST_NAMED:
            notes.print(f"{skipped.count:,} entries were skipped in all.")
        if not (findings := replay.findings).requests:
            raise ValueError("the log has no request that could be replayed")
    if not findings.has_replies:
        notes.print("The log has no replies, so they count as new text; real reuse is higher.")
    if findings.renders_tools is False:
        notes.print("The model's template ignores tools.")
    (_print_json if as_json else _print)(findings)
    if skipped.has_faults:
        raise typer.Exit(1)
    if findings.hit_rate < min_hit_rate:
        notes.print(f"The hit rate, {findings.hit_rate:.4f}, is below {min_hit_rate}.")
        raise typer.Exit(_BELOW_MINIMUM)


def _print(findings: Findings) -> None:
    lines = [
        f"Reused {findings.cached_tokens:,} of {findings.prompt_tokens:,} prompt tokens "
        f"in {_requests(findings.requests)}: {findings.hit_rate:.1%}."
    ]
    for number, finding in enumerate(findings.ranked(), 1):
        example = finding.example
        lines += [
            "",
            f"{number}. {finding.lost_tokens:,} tokens lost in {_requests(finding.requests)}: "
            f"{example.because}.",
            f"   Worst:  {printable(finding.place)}",
        ]
        if example.cached_text:
            lines += [f"   Prompt: {example.prompt_text!r}", f"   Cached: {example.cached_text!r}"]
        lines.append(f"   Cure:   {example.cure}")
        if savings := finding.total.savings:
            lines.append(f"           {savings}")
    if not findings.ranked():
        lines.append("The rest is new text.")
    out.print("\n".join(lines), soft_wrap=True)


def _requests(count: int) -> str:
    return f"{count:,} request{'s' * (count != 1)}"


def _print_json(findings: Findings) -> None:
    names = ("requests", "prompt_tokens", "cached_tokens", "hit_rate")
    causes = [
        dataclasses.asdict(each.total)
        | {"requests": each.requests, "place": each.place, "cure": each.example.cure}
        for each in findings.ranked()
    ]
    print(json.dumps({name: getattr(findings, name) for name in names} | {"findings": causes}))
