"""Which box of a tensor each rank of a mesh holds. Sizes split as ``torch.chunk`` splits them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from backendmap.layout.boxes import ShardMetadata, as_sizes
from backendmap.layout.errors import LayoutError
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import PARTIAL, Placement, as_placement
from backendmap.layout.scope import as_mesh

ChunkPath = tuple[tuple[int, int], ...]
"""How one dimension is narrowed, outermost first: into so many chunks, of which this one."""


@dataclass(frozen=True)
class DimMap:
    """A placement seen from the tensor's side. Axes of one rank do nothing, and are left out.

    Attributes:
        axes: for each dimension, the mesh axes that shard it, outermost first.
        pending: the mesh axes over which a sum is pending.
    """

    axes: tuple[tuple[int, ...], ...]
    pending: frozenset[int]

    @property
    def sharded(self) -> frozenset[int]:
        return frozenset(axis for axes in self.axes for axis in axes)

    def cuts(self, mesh: Mesh, rank: int) -> list[ChunkPath]:
        here = mesh.coordinate(rank)
        return [tuple((mesh.shape[axis], here[axis]) for axis in axes) for axes in self.axes]

    def box(self, shape: Sequence[int], mesh: Mesh, rank: int) -> ShardMetadata:
        spans = list(map(chunk_range, shape, self.cuts(mesh, rank)))
        return ShardMetadata([s[0] for s in spans], [s[1] for s in spans], f"rank:{rank}")


def chunk_range(whole: int, cuts: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the offset and size of what the cuts leave of a dimension."""
    offset, size = 0, whole
    for count, position in cuts:
        chunk = -(-size // count)
        start = min(size, chunk * position)
        offset, size = offset + start, min(chunk, size - start)
    # torch puts every empty shard at the far end.
    return offset if size else whole, size


def check_placement(placement: Placement, mesh: Mesh | None, ndim: int | None) -> None:
    """Raise unless the placement suits the mesh and the tensor, as far as they are known."""
    if mesh is not None and len(placement) != mesh.ndim:
        raise LayoutError(
            f'The placement "{placement}" has {len(placement)} entries, but {mesh} has '
            f"{mesh.ndim} axes. Give one entry for each axis."
        )
    for entry in placement:
        if ndim is not None and isinstance(entry, int) and not -ndim <= entry < ndim:
            hint = f"Shard a dimension from 0 to {ndim - 1}." if ndim else "Use R or P."
            raise LayoutError(
                f'The placement "{placement}" shards dimension {entry}, but the tensor has '
                f"{ndim} dimensions. {hint}"
            )


@lru_cache(maxsize=1024)
def normalize_placement(placement: Placement, mesh: Mesh, ndim: int) -> Placement:
    """Return the placement with its dimensions counted from the front, or raise."""
    check_placement(placement, mesh, ndim)
    return Placement(entry % ndim if isinstance(entry, int) else entry for entry in placement)


@lru_cache(maxsize=1024)
def get_dim_map(placement: Placement, mesh: Mesh, ndim: int) -> DimMap:
    entries = normalize_placement(placement, mesh, ndim).entries
    active = [axis for axis, size in enumerate(mesh.shape) if size > 1]
    return DimMap(
        tuple(tuple(axis for axis in active if entries[axis] == dim) for dim in range(ndim)),
        frozenset(axis for axis in active if entries[axis] == PARTIAL),
    )


@lru_cache(maxsize=4096)
def local_shape(
    shape: tuple[int, ...], mesh: Mesh, placement: Placement, rank: int
) -> tuple[int, ...]:
    return get_dim_map(placement, mesh, len(shape)).box(shape, mesh, rank).shard_sizes


def shards_of(shape: Sequence[int], mesh: Any, placement: Any) -> list[ShardMetadata]:
    """Return the box of each rank of the mesh, in rank order, as torch's DTensor has them.

    Along an axis that is R or P, the ranks have the same box.
    """
    shape, mesh = as_sizes(shape, "the shape"), as_mesh(mesh)
    split = get_dim_map(as_placement(placement), mesh, len(shape))
    return [split.box(shape, mesh, rank) for rank in sorted(mesh.device_ids)]
