"""The peers' tables as one picture."""

from __future__ import annotations

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.contestant import FLOOR, OUR_SERVER, OURS
from benchmarks.race import Record

_COLUMNS = 2
_OUR_COLOUR, _PEER_COLOUR = "#1f6fb2", "#a9adb3"


def draw(workloads: dict[str, dict[str, Record]], path: Path) -> None:
    rows = -(-len(workloads) // _COLUMNS)
    bars = max(map(len, workloads.values()))
    figure = Figure((10, rows * (0.4 + 0.3 * bars)), layout="constrained")
    figure.suptitle("Reply tokens a second, prompts included. Longer is better.")
    for index, (title, records) in enumerate(workloads.items(), 1):
        speeds = {name: each.tokens_a_second for name, each in records.items() if name != FLOOR}
        colours = [_OUR_COLOUR if name in (OURS, OUR_SERVER) else _PEER_COLOUR for name in speeds]
        names = [name.replace(", ", ",\n") for name in speeds]
        axes = figure.add_subplot(rows, _COLUMNS, index, xticks=[])
        axes.set_title(title, size="medium", loc="left")
        axes.bar_label(axes.barh(names, list(speeds.values()), color=colours), fmt=" %.1f")
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
