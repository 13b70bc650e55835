"""Ranks arranged in a grid."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

from backendmap.core.imports import isinstance_by_name
from backendmap.core.messages import suggest
from backendmap.layout.boxes import as_sizes
from backendmap.layout.errors import LayoutError, short_repr

MAX_RANKS = 1 << 20
TORCH_MESH = "torch.distributed.device_mesh.DeviceMesh"


@dataclass(frozen=True, init=False)
class Mesh:
    """Ranks arranged in a grid.

    Attributes:
        shape: the number of ranks along each axis.
        device_ids: the ranks, in row-major order.
        names: one for each axis, or None.
    """

    shape: tuple[int, ...]
    device_ids: tuple[int, ...]
    names: tuple[str, ...] | None

    if TYPE_CHECKING:
        # Not fields: the mesh that this one was cut from with the axes kept, and torch's own.
        _origin: tuple[Mesh, tuple[int, ...]] | None = field(init=False)
        _source: weakref.ref[Any] | None = field(init=False)

    def __init__(
        self,
        shape: Sequence[int],
        device_ids: Iterable[int] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        shape = as_sizes(shape, "the mesh's shape")
        size = prod(shape)
        if not 0 < size <= MAX_RANKS:
            raise LayoutError(
                f"Expected a mesh of 1 to {MAX_RANKS} ranks, found the shape {short_repr(shape)}."
            )
        ids = _checked_ids(range(size) if device_ids is None else device_ids, shape)
        named = None if names is None else _checked_names(names, len(shape))
        vars(self).update(shape=shape, device_ids=ids, names=named, _origin=None, _source=None)

    @classmethod
    def from_torch(cls, mesh: Any) -> Mesh:
        """Return the shape, ranks and names of a ``torch.distributed.device_mesh.DeviceMesh``."""
        if not isinstance_by_name(mesh, TORCH_MESH):
            raise LayoutError(f"Expected torch's DeviceMesh, found {short_repr(mesh)}.")
        grid = mesh.mesh
        made = cls(grid.shape, grid.flatten().tolist(), mesh.mesh_dim_names)
        vars(made)["_source"] = weakref.ref(mesh)
        return made

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.device_ids)

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Return where a rank lies along each axis."""
        if rank not in self._coordinates:
            raise LayoutError(
                f"Rank {short_repr(rank)} is not in {self}, of the ranks {short_repr(self.device_ids)}. "
                "Use a mesh only on its own ranks."
            )
        return self._coordinates[rank]

    def submesh(self, axes: int | str | Sequence[int | str], rank: int) -> Mesh:
        """Return the mesh that runs through ``rank`` along ``axes``, by name or by number."""
        kept = tuple(self._axis(a) for a in (axes if isinstance(axes, list | tuple) else [axes]))
        if list(kept) != sorted(set(kept)):
            raise LayoutError(f"Expected axes of {self}, in its order and once each, found {axes}.")
        here = self.coordinate(rank)
        lines = [range(n) if axis in kept else [here[axis]] for axis, n in enumerate(self.shape)]
        part = Mesh(
            [self.shape[axis] for axis in kept],
            map(self._ranks.__getitem__, product(*lines)),
            self.names and [self.names[axis] for axis in kept],
        )
        root, outer = self._origin or (self, range(self.ndim))
        vars(part)["_origin"] = root, tuple(outer[axis] for axis in kept)
        return part

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.shape, self.device_ids, self.names), {"_origin": self._origin}

    def __contains__(self, rank: object) -> bool:
        return rank in self._coordinates

    def __str__(self) -> str:
        labels = [f"{name}=" for name in self.names] if self.names else [""] * self.ndim
        return f"mesh ({', '.join(map('{}{}'.format, labels, self.shape))})"

    def __repr__(self) -> str:
        ids = range(self.device_ids[0], self.device_ids[0] + self.size)
        shown = ids if tuple(ids) == self.device_ids else list(self.device_ids)
        return f"Mesh({self.shape}, {shown}{f', {self.names}' if self.names else ''})"

    def _axis(self, axis: object) -> int:
        names = self.names or ()
        if isinstance(axis, str) and axis in names:
            return names.index(axis)
        if isinstance(axis, int) and -self.ndim <= axis < self.ndim:
            return axis % self.ndim
        raise LayoutError(
            f"There is no axis {short_repr(axis)} in {self}. Give a name, or an int below {self.ndim}."
            + suggest(axis, list(names))
        )

    def _same_ranks(self, other: Mesh) -> bool:
        """Whether only the names can differ."""
        return (self.shape, self.device_ids) == (other.shape, other.device_ids)

    @property
    def _torch(self) -> Any:
        """The DeviceMesh that this was made from, if any. Weak, as caches keep a Mesh for long."""
        return self._source and self._source()

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.device_ids))

    @cached_property
    def _ranks(self) -> dict[tuple[int, ...], int]:
        return dict(zip(product(*map(range, self.shape)), self.device_ids, strict=True))

    @cached_property
    def _coordinates(self) -> dict[int, tuple[int, ...]]:
        return {rank: coordinate for coordinate, rank in self._ranks.items()}


def device_mesh(
    shape: Sequence[int],
    device_ids: Iterable[int] | None = None,
    names: Sequence[str] | None = None,
) -> Mesh:
    """Return a mesh of the ranks ``device_ids``, a list or a range; by default the first ones."""
    return Mesh(shape, device_ids, names)


def _checked_ids(given: Iterable[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    too_long = isinstance(given, range) and given[MAX_RANKS:]
    ids = () if too_long else as_sizes(given, "device_ids")
    if len(ids) != prod(shape):
        raise LayoutError(
            f"A mesh of shape {shape} needs {prod(shape)} device_ids, "
            f"found {short_repr(given) if too_long else len(ids)}."
        )
    if len(set(ids)) != len(ids):
        ((twice, _),) = Counter(ids).most_common(1)
        raise LayoutError(f"Expected each rank once in device_ids, found {twice} more than once.")
    return ids


def _checked_names(given: Sequence[str], ndim: int) -> tuple[str, ...] | None:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    texts = {name for name in names if isinstance(name, str) and name and name.isprintable()}
    if not len(texts) == len(names) == ndim:
        raise LayoutError(
            f"Expected a different name for each of the mesh's {ndim} axes, found {short_repr(given)}."
        )
    return tuple(map(str, names)) or None
