"""`python -m llamaprefix` is the `llamaprefix` command; with no arguments it runs the demo."""

import sys

from llamaprefix.cli import app

app(sys.argv[1:] or ["demo"], prog_name="llamaprefix")
