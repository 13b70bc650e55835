"""Checking the tensors on one rank against their ``DTensorType`` annotations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from backendmap.layout.chunking import get_dim_map, normalize_placement
from backendmap.layout.dtensor import DTensorType
from backendmap.layout.errors import LayoutError, error_context
from backendmap.layout.mesh import Mesh
from backendmap.layout.scope import as_mesh
from backendmap.layout.sharding_spec import ShardingSpec, check_layout
from backendmap.layout.symbolic import Constraint, ShapeEnv, evaluate, parse_size


@dataclass(frozen=True)
class TypedValue:
    """A tensor as one rank sees it, with the type that it should have.

    Attributes:
        where: the tensor's name in error messages.
        shape: the global shape if there is a ``sharding``; otherwise that of the local shard.
        sharding: the layout that the tensor carries, if it carries one.
    """

    where: str
    expected: DTensorType
    dtype: str
    shape: tuple[int, ...]
    sharding: ShardingSpec | None

    @cached_property
    def mesh(self) -> Mesh | None:
        """The mesh that the type names; or else the tensor's."""
        if self.expected.device_mesh is not None:
            return as_mesh(self.expected.device_mesh)
        return None if self.sharding is None else self.sharding.mesh


def check_types(values: list[TypedValue], shape_env: ShapeEnv, rank: int) -> None:
    """Raise unless each tensor has its type. A tensor with no layout counts as a local shard."""
    constraints = []
    for value in values:
        with error_context(value.where):
            constraints += _get_constraints(value, rank)
    shape_env.add_constraints(constraints)


def _get_constraints(value: TypedValue, rank: int) -> list[Constraint]:
    """Check a tensor's dtype, ndim and layout, and return the constraints on its sizes."""
    expected, shape, mesh = value.expected, value.shape, value.mesh
    if expected.dtype not in (None, value.dtype):
        raise LayoutError(
            f"expected dtype {expected.dtype}, found {value.dtype}. "
            "Cast it, or change the annotation."
        )
    if expected.ndim not in (-1, len(shape)):
        raise LayoutError(
            f"expected {expected.ndim} dimensions, found {len(shape)}, in the shape {shape}. "
            "Reshape it, or change the annotation."
        )
    paths = None
    if value.sharding is not None:
        assert mesh is not None
        check_layout(value.sharding, mesh, expected.placement or None)
    elif expected.placement and mesh is not None:
        paths = get_dim_map(expected.placement, mesh, len(shape)).chunk_paths(mesh, rank)
    elif any(isinstance(entry, int) for entry in expected.placement):
        raise LayoutError(
            f'the type says "{expected.placement}", but neither it nor the tensor has a mesh. '
            "Give the type a device_mesh, or the tensor a layout with annotate_sharding()."
        )
    return [
        Constraint(value.where, dim, parse_size(str(size)), shape[dim], paths[dim] if paths else ())
        for dim, size in enumerate(expected.shape or ())
    ]


def infer_spec(value: TypedValue, shape_env: ShapeEnv) -> ShardingSpec:
    """Return the spec of a tensor that passed ``check_types``: its own, or else its type's."""
    if value.sharding is not None:
        return value.sharding
    expected, mesh, shape = value.expected, value.mesh, list(value.shape)
    if mesh is None or (mesh.ndim and not expected.placement):
        raise LayoutError(
            f"{value.where}: expected a type with a device_mesh and a placement, "
            f"found {expected}. Add them."
        )
    for dim, axes in enumerate(get_dim_map(expected.placement, mesh, len(shape)).axes):
        if axes:
            sizes = expected.shape
            global_size = evaluate(parse_size(str(sizes[dim])), shape_env.values) if sizes else None
            if global_size is None:
                raise LayoutError(
                    f'{value.where}: "{expected.placement}" shards dimension {dim}, and a local '
                    "shard does not tell its global size. State the global shape in numbers, "
                    "as annotate_sharding(shard, mesh, placement, shape=...) does."
                )
            shape[dim] = global_size
    return ShardingSpec(
        tuple(shape), mesh, normalize_placement(expected.placement, mesh, len(shape))
    )
