"""The command line: one module for each command."""

import typer

from llamaprefix.cli.demo import demo
from llamaprefix.cli.explain import explain
from llamaprefix.cli.inspect import inspect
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
app.command()(demo)
app.command()(explain)
app.command()(inspect)
app.command()(serve)
app.command()(simulate)
app.command()(warm)
app.add_typer(store, name="store")
