"""ShardingSpec: the global shape, mesh and placement of one tensor."""

from __future__ import annotations

from dataclasses import dataclass

from backendmap.layout.chunking import get_dim_map, local_shape, normalize_placement
from backendmap.layout.errors import LayoutError, short_repr
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import REPLICATED, Placement


@dataclass(frozen=True)
class ShardingSpec:
    """A concrete layout: the global shape, the mesh, and a placement that fits both."""

    shape: tuple[int, ...]
    mesh: Mesh
    placement: Placement

    def to(self, placement: Placement) -> ShardingSpec:
        """Return the spec of the same tensor with another placement."""
        return ShardingSpec(
            self.shape, self.mesh, normalize_placement(placement, self.mesh, len(self.shape))
        )

    def is_equivalent(self, placement: Placement) -> bool:
        """Whether ``placement`` differs from the spec's at most along mesh axes of size 1."""
        ndim = len(self.shape)
        return get_dim_map(placement, self.mesh, ndim) == get_dim_map(
            self.placement, self.mesh, ndim
        )

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return local_shape(self.shape, self.mesh, self.placement, rank)

    def __str__(self) -> str:
        return f'"{self.placement}" on {self.mesh}'


def replicated_spec(shape: tuple[int, ...], mesh: Mesh) -> ShardingSpec:
    """Return the spec of a tensor that is replicated on every rank of a mesh."""
    return ShardingSpec(shape, mesh, Placement([REPLICATED] * mesh.ndim))


def check_layout(found: ShardingSpec, mesh: Mesh, placement: Placement | None = None) -> None:
    """Raise unless a layout is on this mesh and, if one is given, has an equivalent placement."""
    if mesh is not found.mesh and not mesh._same_ranks(found.mesh):
        wanted = f'"{placement}" on' if placement else "a tensor on"
        raise LayoutError(
            f"expected {wanted} {mesh} of the ranks {short_repr(mesh.device_ids)}, "
            f"found {found} of the ranks {short_repr(found.mesh.device_ids)}. "
            "A tensor cannot move between meshes; make it on this one."
        )
    if placement is not None and not found.is_equivalent(placement):
        raise LayoutError(
            f'expected "{placement}" on {mesh}, found "{found.placement}". '
            "Redistribute it, or change the annotation."
        )
