"""With this folder on PYTHONPATH, every Python process has the device of LLAMAPREFIX_BACKEND."""

import os
import runpy
from pathlib import Path

if library := os.environ.get("LLAMAPREFIX_BACKEND"):
    runpy.run_path(str(Path(__file__).parents[1] / "device.py"))["attach"](library)
