"""The command line: one module for each command."""

import typer

from llamaprefix.cli.demo import demo
from llamaprefix.cli.inspect import inspect

app = typer.Typer(
    help="The prefix cache for llama-cpp-python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_show_locals=False,
)
app.command()(demo)
app.command()(inspect)
