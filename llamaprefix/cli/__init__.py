"""The command line: one module for each command."""

from importlib.metadata import version
from typing import Annotated

import typer

from llamaprefix.cli.demo import demo
from llamaprefix.cli.explain import explain
from llamaprefix.cli.inspect import inspect
from llamaprefix.cli.output import out
from llamaprefix.cli.serve import serve
from llamaprefix.cli.simulate import simulate
from llamaprefix.cli.store import store
from llamaprefix.cli.warm import warm

app = typer.Typer(
    help="The prefix cache for llama-cpp-python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_show_locals=False,
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        engine = f"llama-cpp-python {version('llama-cpp-python')}"
        out.print(f"llamaprefix {version('llamaprefix')} ({engine})")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print it, and exit.")
    ] = False,
) -> None:
    pass


app.command()(demo)
app.command()(explain)
app.command()(inspect)
app.command()(serve)
app.command()(simulate)
app.command()(warm)
app.add_typer(store, name="store")
