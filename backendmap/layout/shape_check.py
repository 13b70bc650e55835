"""Holding what one rank has against a type."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from backendmap.layout.chunking import get_dim_map, local_shape, normalize_placement
from backendmap.layout.dtensor import DTensor
from backendmap.layout.errors import LayoutError, error_context, short_repr
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import REPLICATED, Placement
from backendmap.layout.scope import as_mesh
from backendmap.layout.symbolic import Constraint, ShapeEnv, evaluate, parse_size


@dataclass(frozen=True)
class ShardingSpec:
    """A layout with nothing left open: the whole shape, the mesh, and a placement that fits."""

    shape: tuple[int, ...]
    mesh: Mesh
    placement: Placement

    def to(self, placement: Placement) -> ShardingSpec:
        return ShardingSpec(
            self.shape, self.mesh, normalize_placement(placement, self.mesh, len(self.shape))
        )

    def amounts_to(self, placement: Placement) -> bool:
        """Whether the placements differ at most along axes of one rank."""
        ndim = len(self.shape)
        return get_dim_map(placement, self.mesh, ndim) == get_dim_map(
            self.placement, self.mesh, ndim
        )

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return local_shape(self.shape, self.mesh, self.placement, rank)

    def __str__(self) -> str:
        return f'"{self.placement}" on {self.mesh}'


def replicated_spec(shape: tuple[int, ...], mesh: Mesh) -> ShardingSpec:
    return ShardingSpec(shape, mesh, Placement([REPLICATED] * mesh.ndim))


@dataclass(frozen=True)
class TypedValue:
    """A tensor, as one rank sees it, beside the type that it should have.

    Attributes:
        where: what a message calls the tensor.
        shape: the whole shape if there is a ``sharding``; otherwise that of this rank's shard.
        sharding: the layout that the tensor carries, if it carries one.
    """

    where: str
    expected: DTensor
    dtype: str
    shape: tuple[int, ...]
    sharding: ShardingSpec | None

    @cached_property
    def mesh(self) -> Mesh | None:
        """The mesh that the type names; or else the tensor's."""
        if self.expected.device_mesh is not None:
            return as_mesh(self.expected.device_mesh)
        return None if self.sharding is None else self.sharding.mesh


def check_types(findings: list[TypedValue], symbols: ShapeEnv, rank: int) -> None:
    """Raise unless each tensor has its type. A tensor with no layout is taken as the shard."""
    claims = []
    for finding in findings:
        with error_context(finding.where):
            claims += _claims(finding, rank)
    symbols.settle(claims)


def _claims(finding: TypedValue, rank: int) -> list[Constraint]:
    expected, shape, mesh = finding.expected, finding.shape, finding.mesh
    if expected.dtype not in (None, finding.dtype):
        raise LayoutError(
            f"expected dtype {expected.dtype}, found {finding.dtype}. "
            "Cast it, or change the annotation."
        )
    if expected.ndim not in (-1, len(shape)):
        raise LayoutError(
            f"expected {expected.ndim} dimensions, found {len(shape)}, in the shape {shape}. "
            "Reshape it, or change the annotation."
        )
    cuts = None
    if finding.sharding is not None:
        assert mesh is not None
        check_layout(finding.sharding, mesh, expected.placement or None)
    elif expected.placement and mesh is not None:
        cuts = get_dim_map(expected.placement, mesh, len(shape)).cuts(mesh, rank)
    elif any(isinstance(entry, int) for entry in expected.placement):
        raise LayoutError(
            f'the type says "{expected.placement}", but neither it nor the tensor has a mesh. '
            "Give the type a device_mesh, or the tensor a layout with annotate_sharding()."
        )
    return [
        Constraint(finding.where, dim, parse_size(str(size)), shape[dim], cuts[dim] if cuts else ())
        for dim, size in enumerate(expected.shape or ())
    ]


def check_layout(found: ShardingSpec, mesh: Mesh, placement: Placement | None = None) -> None:
    """Raise unless a layout is on this mesh and, if one is given, amounts to this placement."""
    if mesh is not found.mesh and not mesh._same_ranks(found.mesh):
        wanted = f'"{placement}" on' if placement else "a tensor on"
        raise LayoutError(
            f"expected {wanted} {mesh} of the ranks {short_repr(mesh.device_ids)}, found {found} of "
            f"the ranks {short_repr(found.mesh.device_ids)}. A tensor cannot move between meshes; "
            "make it on this one."
        )
    if placement is not None and not found.amounts_to(placement):
        raise LayoutError(
            f'expected "{placement}" on {mesh}, found "{found.placement}". '
            "Redistribute it, or change the annotation."
        )


def infer_spec(finding: TypedValue, symbols: ShapeEnv) -> ShardingSpec:
    """Return the layout of a tensor that matched: its own, or the one that its type gives it."""
    if finding.sharding is not None:
        return finding.sharding
    expected, mesh, shape = finding.expected, finding.mesh, list(finding.shape)
    if mesh is None or (mesh.ndim and not expected.placement):
        raise LayoutError(
            f"{finding.where}: expected a type with a device_mesh and a placement, "
            f"found {expected}. Add them."
        )
    for dim, axes in enumerate(get_dim_map(expected.placement, mesh, len(shape)).axes):
        if axes:
            sizes = expected.shape
            whole = evaluate(parse_size(str(sizes[dim])), symbols.values) if sizes else None
            if whole is None:
                raise LayoutError(
                    f'{finding.where}: "{expected.placement}" shards dimension {dim}, and one '
                    "rank's part does not tell its whole size. State the whole shape in numbers, "
                    "as annotate_sharding(shard, mesh, placement, shape=...) does."
                )
            shape[dim] = whole
    return ShardingSpec(
        tuple(shape), mesh, normalize_placement(expected.placement, mesh, len(shape))
    )
