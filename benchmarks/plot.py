"""A benchmark's ratios beside their targets, as a picture."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from report import Row, is_missed


def draw(rows: list[Row], path: Path) -> None:
    rows = [row for row in rows if row[4] is not None]
    figure = Figure(figsize=(9, 0.9 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for met, colour, marker in ((True, "#0072b2", "o"), (False, "#d55e00", "X")):
        points = [(row[1] / row[2], y) for y, row in enumerate(rows) if is_missed(row) != met]
        if points:
            # A log scale has no 0.
            x, y = [max(x, 1e-3) for x, _ in points], [y for _, y in points]
            axes.scatter(x, y, c=colour, marker=marker, label="met" if met else "missed", zorder=3)
    axes.scatter([row[4] for row in rows], range(len(rows)), 120, "black", "|", label="target")
    axes.set_yticks(range(len(rows)), [row[0].replace("`", "") for row in rows], fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), xlabel="ours / peer: less is better")
    low, high = axes.get_xlim()
    if high < 4 * low:
        axes.set_xscale("linear")
    else:
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(color="0.92")
    _save(figure, path)


def draw_against(rows: list[Row], path: Path) -> None:
    """Draw each estimate against the counted peak, in the band from 0.95 to 1.1 of that."""
    figure = Figure(figsize=(6, 5.5), layout="constrained")
    axes = figure.subplots()
    pairs = [row for row in rows if row[0].endswith("/ counted")]
    ends = [0.8 * min(row[2] for row in pairs), 1.25 * max(row[2] for row in pairs)]
    band = ([factor * end for end in ends] for factor in (0.95, 1.1))
    axes.fill_between(ends, *band, color="0.85", label="-5% to +10%")
    for is_new, label, marker in ((False, "developed with", "o"), (True, "held out", "^")):
        own = [row for row in pairs if row[0].startswith("held out") == is_new]
        axes.scatter(
            [row[2] for row in own], [row[1] for row in own], 16, None, marker, label=label
        )
    axes.set(xscale="log", yscale="log", xlabel="counted peak, MB", ylabel="estimate, MB")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": path.stem}):
        figure.savefig(path, metadata={"Date": None})
