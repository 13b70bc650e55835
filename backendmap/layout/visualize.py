"""A layout as rows and columns of labelled cells, ready to draw."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from colorsys import hls_to_rgb
from dataclasses import dataclass
from html import escape
from io import StringIO
from itertools import pairwise, product
from typing import Any, NamedTuple

from backendmap.layout.boxes import ShardMetadata, contiguous_ranges, ends
from backendmap.layout.errors import LayoutError
from backendmap.layout.validation import validate_shards

MAX_ROWS = 16
MAX_COLUMNS = 8
_MAX_LABELS = 4
_MORE = "..."

Holder = int | str


class Cell(NamedTuple):
    label: str
    colour: int | None = None


@dataclass(frozen=True)
class LayoutTable:
    """The first row and the first column are headings."""

    title: str
    rows: list[list[Cell]]
    notes: list[str]


def build_table(
    shape: tuple[int, ...], shards: Sequence[ShardMetadata], pending_sum: bool
) -> LayoutTable:
    holders = [
        shard.placement or f"#{place}" if shard.rank is None else shard.rank
        for place, shard in enumerate(shards)
    ]
    colours = {holder: number for number, holder in enumerate(dict.fromkeys(holders))}
    solid = [(h, shard) for h, shard in zip(holders, shards, strict=True) if all(shard.shard_sizes)]
    edges = [{0, size} for size in shape]
    for _, shard in solid:
        for found, low, high in zip(edges, shard.shard_offsets, ends(shard), strict=True):
            found |= {low, high}
    # Draw two dimensions, those that are cut if possible, and the first index of any others.
    by_interest = sorted(range(len(shape)), key=lambda dim: len(edges[dim]) <= 2)
    dims, hidden = sorted(by_interest[:2]), by_interest[2:]
    limits = [MAX_ROWS, MAX_COLUMNS][: len(dims)]
    bands = [_bands(edges[dim], limit) for dim, limit in zip(dims, limits, strict=True)]
    starts = [[band[0] for band in along if band] for along in bands]

    held: dict[tuple[int, ...], list[Holder]] = {}
    for holder, shard in solid:
        if not any(shard.shard_offsets[dim] for dim in hidden):
            cuts = [shard.index[dim] for dim in dims]
            covered = (
                along[bisect_left(along, cut.start) : bisect_left(along, cut.stop)]
                for along, cut in zip(starts, cuts, strict=True)
            )
            for corner in product(*covered):
                held.setdefault(corner, []).append(holder)

    def cell(*where: tuple[int, int] | None) -> Cell:
        corner = tuple(band[0] for band in where if band)
        if len(corner) < len(where):
            return Cell(_MORE)
        found = held.get(corner)
        return Cell(_label(found), colours[found[0]]) if found else Cell("gap")

    if 0 in shape:
        rows = []
    elif len(dims) == 2:
        rows = [[Cell(f"dim {dims[0]} \\ {dims[1]}"), *map(_heading, bands[1])]]
        rows += [[_heading(row), *(cell(row, column) for column in bands[1])] for row in bands[0]]
    elif dims:
        rows = [[Cell("dim 0"), Cell("")], *([_heading(row), cell(row)] for row in bands[0])]
    else:
        rows = [[Cell(""), Cell("")], [Cell("scalar"), cell()]]

    notes = [f"at index 0 of dim {dim}" for dim in hidden if len(edges[dim]) > 2]
    if idle := colours.keys() - {holder for holder, _ in solid}:
        notes.append(f"empty on {_label([holder for holder in colours if holder in idle])}")
    try:
        validate_shards(shards, shape, replicas=True)
    except LayoutError as error:
        notes.append(str(error))
    if pending_sum:
        notes.append("a sum is pending among ranks that share a cell")
    return LayoutTable(f"shape {shape}, by rank", rows, notes)


def _bands(edges: set[int], limit: int) -> list[tuple[int, int] | None]:
    """Return the stretches between the edges. None stands for those that are left out."""
    bands: list[tuple[int, int] | None] = list(pairwise(sorted(edges)))
    return bands if len(bands) <= limit else [*bands[: limit - 3], None, *bands[-2:]]


def _heading(band: tuple[int, int] | None) -> Cell:
    return Cell(_MORE if band is None else "{}:{}".format(*band))


def _label(holders: list[Holder]) -> str:
    labels: list[str] = []
    for _, first, length in contiguous_ranges(sorted(h for h in holders if isinstance(h, int))):
        last = first + length - 1
        labels += [f"{first}-{last}"] if length > 2 else map(str, range(first, last + 1))
    labels += [holder for holder in holders if isinstance(holder, str)]
    if len(labels) > _MAX_LABELS:
        labels[_MAX_LABELS - 2 : -1] = [_MORE]
    return ", ".join(labels)


_NARROW = 79


def _background(colour: int) -> str:
    # Steps of the golden angle keep neighbours apart, however many ranks there are.
    shades = hls_to_rgb((0.58 + colour * 0.382) % 1, 0.78, 0.75)
    return "#" + "".join(f"{round(255 * shade):02x}" for shade in shades)


def as_rich(grid: LayoutTable, *, ascii_only: bool = False) -> Any:
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    def text(cell: Cell) -> Text:
        style = "" if cell.colour is None else f"black on {_background(cell.colour)}"
        return Text(f" {cell.label} ", style, justify="center")

    parts: list[Any] = [Text(grid.title)]
    if grid.rows:
        headings, *rows = grid.rows
        if sum(len(cell.label) + 3 for cell in headings) > _NARROW:
            # Or a terminal would fold them in the middle of a number.
            headings = [Cell(cell.label.replace(":", ":\n")) for cell in headings]
        columns = (Column(text(cell), justify="center", overflow="fold") for cell in headings)
        table = Table(
            *columns, box=box.ASCII if ascii_only else box.SQUARE, padding=0, show_lines=True
        )
        for row in rows:
            table.add_row(*map(text, row))
        parts.append(table)
    return Group(*parts, *map(Text, grid.notes))


def show(grid: LayoutTable) -> None:
    from rich.console import Console

    Console().print(as_rich(grid))


def as_text(grid: LayoutTable) -> str:
    from rich.console import Console

    page = StringIO()
    console = Console(file=page, width=10_000, color_system=None, force_jupyter=False)
    console.print(as_rich(grid, ascii_only=True))
    return page.getvalue().rstrip()


def as_html(grid: LayoutTable) -> str:
    def html(cell: Cell) -> str:
        style = "text-align:center;padding:0.5em 1em"
        if cell.colour is not None:
            style += f";color:black;background:{_background(cell.colour)}"
        return f'<td style="{style}">{escape(cell.label)}</td>'

    caption = escape("; ".join([grid.title, *grid.notes]))
    rows = "".join(f"<tr>{''.join(map(html, row))}</tr>" for row in grid.rows)
    return f"<table><caption>{caption}</caption>{rows}</table>"
