"""The shard of a tensor on each rank of a mesh. Sizes follow ``torch.chunk``."""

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
"""The nested chunking of one dimension, outermost first, as (number of chunks, chunk index)."""


@dataclass(frozen=True)
class DimMap:
    """A placement indexed by tensor dimension. Mesh axes of size 1 do nothing, and are left out.

    Attributes:
        axes: for each dimension, the mesh axes that shard it, outermost first.
        partial: the mesh axes over which the tensor is a partial sum.
    """

    axes: tuple[tuple[int, ...], ...]
    partial: frozenset[int]

    @property
    def sharded(self) -> frozenset[int]:
        """The mesh axes that shard any dimension."""
        return frozenset(axis for axes in self.axes for axis in axes)

    def chunk_paths(self, mesh: Mesh, rank: int) -> list[ChunkPath]:
        """Return how each dimension is chunked on ``rank``."""
        coordinate = mesh.coordinate(rank)
        return [tuple((mesh.shape[axis], coordinate[axis]) for axis in axes) for axes in self.axes]

    def box(self, shape: Sequence[int], mesh: Mesh, rank: int) -> ShardMetadata:
        """Return the local shard of ``rank``, for a tensor of this global shape."""
        ranges = list(map(chunk_range, shape, self.chunk_paths(mesh, rank)))
        return ShardMetadata([r[0] for r in ranges], [r[1] for r in ranges], f"rank:{rank}")


def chunk_range(global_size: int, path: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the offset and size of the chunk that ``path`` selects from a dimension."""
    offset, size = 0, global_size
    for count, index in path:
        chunk = -(-size // count)
        start = min(size, chunk * index)
        offset, size = offset + start, min(chunk, size - start)
    # torch puts every empty shard at the far end.
    return offset if size else global_size, size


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
    """Return the placement with non-negative dimensions, or raise if it does not fit."""
    check_placement(placement, mesh, ndim)
    return Placement(entry % ndim if isinstance(entry, int) else entry for entry in placement)


@lru_cache(maxsize=1024)
def get_dim_map(placement: Placement, mesh: Mesh, ndim: int) -> DimMap:
    """Return the ``DimMap`` of a placement, or raise if it does not fit the mesh and ``ndim``."""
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
    """Return the shape of the local shard on ``rank``, given the global shape."""
    return get_dim_map(placement, mesh, len(shape)).box(shape, mesh, rank).shard_sizes


def shards_of(shape: Sequence[int], mesh: Any, placement: Any) -> list[ShardMetadata]:
    """Return the shard of each rank of a mesh, as torch's DTensor shards the tensor.

    Args:
        shape: the global shape.
        mesh: a ``Mesh``, torch's ``DeviceMesh``, or a reference to a mesh in a ``mesh_scope``.
        placement: a ``Placement``, text such as "S[0], R", or a list of torch's placements.

    Returns:
        One shard for each rank, by ascending rank. Along an R or P axis, ranks have the same box.

    Raises:
        LayoutError: an argument is malformed, or the placement does not fit the mesh or the shape.
    """
    shape, mesh = as_sizes(shape, "the shape"), as_mesh(mesh)
    dim_map = get_dim_map(as_placement(placement), mesh, len(shape))
    return [dim_map.box(shape, mesh, rank) for rank in sorted(mesh.device_ids)]
