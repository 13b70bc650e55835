"""Drawing a layout as a table of ranks, for a terminal, a notebook or a string."""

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
    """A table cell: its text, and the index of its background colour, if any."""

    label: str
    colour: int | None = None


@dataclass(frozen=True)
class LayoutTable:
    """A layout as rows of cells, ready to draw. The first row and column are headings."""

    title: str
    rows: list[list[Cell]]
    notes: list[str]


def build_table(
    shape: tuple[int, ...], shards: Sequence[ShardMetadata], is_partial: bool
) -> LayoutTable:
    """Return the table that shows which ranks hold each region of a tensor."""
    holders = [
        shard.placement or f"#{index}" if shard.rank is None else shard.rank
        for index, shard in enumerate(shards)
    ]
    colours = {holder: number for number, holder in enumerate(dict.fromkeys(holders))}
    nonempty = [
        (h, shard) for h, shard in zip(holders, shards, strict=True) if all(shard.shard_sizes)
    ]
    boundaries = [{0, size} for size in shape]
    for _, shard in nonempty:
        for found, low, high in zip(boundaries, shard.shard_offsets, ends(shard), strict=True):
            found |= {low, high}
    # Draw two dimensions, sharded ones if possible, and the first index of any others.
    by_interest = sorted(range(len(shape)), key=lambda dim: len(boundaries[dim]) <= 2)
    dims, hidden = sorted(by_interest[:2]), by_interest[2:]
    limits = [MAX_ROWS, MAX_COLUMNS][: len(dims)]
    ranges = [_get_ranges(boundaries[dim], limit) for dim, limit in zip(dims, limits, strict=True)]
    starts = [[bounds[0] for bounds in along if bounds] for along in ranges]

    held: dict[tuple[int, ...], list[Holder]] = {}
    for holder, shard in nonempty:
        if not any(shard.shard_offsets[dim] for dim in hidden):
            slices = [shard.index[dim] for dim in dims]
            covered = (
                along[bisect_left(along, s.start) : bisect_left(along, s.stop)]
                for along, s in zip(starts, slices, strict=True)
            )
            for corner in product(*covered):
                held.setdefault(corner, []).append(holder)

    def cell(*where: tuple[int, int] | None) -> Cell:
        corner = tuple(bounds[0] for bounds in where if bounds)
        if len(corner) < len(where):
            return Cell(_MORE)
        found = held.get(corner)
        return Cell(_format_holders(found), colours[found[0]]) if found else Cell("gap")

    if 0 in shape:
        rows = []
    elif len(dims) == 2:
        rows = [[Cell(f"dim {dims[0]} \\ {dims[1]}"), *map(_make_heading, ranges[1])]]
        rows += [
            [_make_heading(row), *(cell(row, column) for column in ranges[1])] for row in ranges[0]
        ]
    elif dims:
        rows = [[Cell("dim 0"), Cell("")], *([_make_heading(row), cell(row)] for row in ranges[0])]
    else:
        rows = [[Cell(""), Cell("")], [Cell("scalar"), cell()]]

    notes = [f"at index 0 of dim {dim}" for dim in hidden if len(boundaries[dim]) > 2]
    if empty := colours.keys() - {holder for holder, _ in nonempty}:
        notes.append(
            f"empty on {_format_holders([holder for holder in colours if holder in empty])}"
        )
    try:
        validate_shards(shards, shape, replicas=True)
    except LayoutError as error:
        notes.append(str(error))
    if is_partial:
        notes.append("ranks that share a cell hold partial sums")
    return LayoutTable(f"shape {shape}, by rank", rows, notes)


def _get_ranges(boundaries: set[int], limit: int) -> list[tuple[int, int] | None]:
    """Return the ranges between the boundaries. None stands for those that are left out."""
    ranges: list[tuple[int, int] | None] = list(pairwise(sorted(boundaries)))
    return ranges if len(ranges) <= limit else [*ranges[: limit - 3], None, *ranges[-2:]]


def _make_heading(bounds: tuple[int, int] | None) -> Cell:
    return Cell(_MORE if bounds is None else "{}:{}".format(*bounds))


def _format_holders(holders: list[Holder]) -> str:
    labels: list[str] = []
    for _, first, length in contiguous_ranges(sorted(h for h in holders if isinstance(h, int))):
        last = first + length - 1
        labels += [f"{first}-{last}"] if length > 2 else map(str, range(first, last + 1))
    labels += [holder for holder in holders if isinstance(holder, str)]
    if len(labels) > _MAX_LABELS:
        labels[_MAX_LABELS - 2 : -1] = [_MORE]
    return ", ".join(labels)


_NARROW = 79


def _background_colour(colour: int) -> str:
    # Steps of the golden angle keep neighbours apart, however many ranks there are.
    shades = hls_to_rgb((0.58 + colour * 0.382) % 1, 0.78, 0.75)
    return "#" + "".join(f"{round(255 * shade):02x}" for shade in shades)


def as_rich(layout: LayoutTable, *, ascii_only: bool = False) -> Any:
    """Return a table as a renderable of ``rich``."""
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    def text(cell: Cell) -> Text:
        style = "" if cell.colour is None else f"black on {_background_colour(cell.colour)}"
        return Text(f" {cell.label} ", style, justify="center")

    parts: list[Any] = [Text(layout.title)]
    if layout.rows:
        headings, *rows = layout.rows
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
    return Group(*parts, *map(Text, layout.notes))


def show(layout: LayoutTable) -> None:
    """Print a table, in colour where the output supports it."""
    from rich.console import Console

    Console().print(as_rich(layout))


def as_text(layout: LayoutTable) -> str:
    """Return a table as uncoloured text, with ASCII borders."""
    from rich.console import Console

    page = StringIO()
    console = Console(file=page, width=10_000, color_system=None, force_jupyter=False)
    console.print(as_rich(layout, ascii_only=True))
    return page.getvalue().rstrip()


def as_html(layout: LayoutTable) -> str:
    def html(cell: Cell) -> str:
        style = "text-align:center;padding:0.5em 1em"
        if cell.colour is not None:
            style += f";color:black;background:{_background_colour(cell.colour)}"
        return f'<td style="{style}">{escape(cell.label)}</td>'

    caption = escape("; ".join([layout.title, *layout.notes]))
    rows = "".join(f"<tr>{''.join(map(html, row))}</tr>" for row in layout.rows)
    return f"<table><caption>{caption}</caption>{rows}</table>"
