"""`backendmap inspect --layout`: one weight of a model, drawn on a mesh."""

from __future__ import annotations

import re
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from backendmap.cli import output
from backendmap.core.fqn import wildcard_indices
from backendmap.core.messages import suggest
from backendmap.layout import DTensorType, Mesh, Placement
from backendmap.layout.chunking import check_placement
from backendmap.layout.errors import short_repr

if TYPE_CHECKING:
    from torch import nn

MAX_RANKS = 1 << 16

# No size starts with 0, so "1,024" is not read as two.
_SIZE = r"[1-9]\d{0,8}"
_SHAPE = re.compile(rf"[(\[]? ?{_SIZE}( ?[xX*,\u00d7 ] ?{_SIZE}){{0,31}},? ?[)\]]?")


class LayoutOptions(NamedTuple):
    """The parsed values of --layout, --mesh and --placement."""

    weight: str
    mesh: Mesh
    placement: Placement


def parse_options(
    weight: str | None, shape: str | None, placement: str | None
) -> LayoutOptions | None:
    """Parse --layout, --mesh and --placement before the model is built; None if all are absent."""
    if weight is None and shape is None and placement is None:
        return None
    if weight is None or shape is None:
        raise ValueError("A drawing needs both a weight and a mesh: --layout NAME --mesh 2x4.")
    weight, shape = (" ".join(text.lstrip("\ufeff").split()) for text in (weight, shape))
    if not _SHAPE.fullmatch(shape):
        raise ValueError(f"Expected --mesh as sizes such as 4 or 2x4, found {short_repr(shape)}.")
    sizes = [int(size) for size in re.findall(r"\d+", shape)]
    if prod(sizes) > MAX_RANKS:
        raise ValueError(f"Expected a mesh of at most {MAX_RANKS} ranks, found {prod(sizes)}.")
    mesh = Mesh(sizes)
    chosen = Placement([0] * mesh.ndim) if placement is None else Placement.from_text(placement)
    check_placement(chosen, mesh, None)
    return LayoutOptions(weight, mesh, chosen)


def show(model: nn.Module, options: LayoutOptions, *, as_json: bool) -> None:
    """Draw how one weight of a model would be sharded, or print its shards as JSON."""
    from backendmap.model import traversal
    from backendmap.model.state_dict import layout_of

    # A name may be as the table shows it: a layer, with * for its index.
    paths = [ref.path for ref in traversal.tensor_refs(model, aliases=True)]
    wanted = {options.weight, f"{options.weight}.weight"}
    name = next((path for path in paths if {path, wildcard_indices(path)} & wanted), None)
    if name is None:
        hint = suggest(options.weight, list(dict.fromkeys(map(wildcard_indices, paths))))
        output.fail(f"The model has no weight {short_repr(options.weight)}.{hint}")
    try:
        layout = DTensorType(
            layout_of(model, name).shape, None, options.mesh, options.placement
        ).layout()
    except ValueError as error:
        output.fail(error)
    if as_json:
        shards = [
            {"rank": shard.rank, "offsets": shard.shard_offsets, "sizes": shard.shard_sizes}
            for shard in layout
        ]
        summary = {
            "shape": layout.shape,
            "mesh": options.mesh.shape,
            "placement": str(options.placement),
        }
        output.print_json({"weight": name, **summary, "shards": shards})
    else:
        output.print_line(f'{name}: "{options.placement}" on {options.mesh}', "bold")
        layout.show()
