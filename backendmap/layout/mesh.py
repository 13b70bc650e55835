"""Mesh: an n-dimensional array of ranks, without process groups."""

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
    """An n-dimensional array of ranks, like torch's ``DeviceMesh`` but without process groups.

    Args:
        shape: the number of ranks along each axis.
        device_ids: the global ranks in row-major order, as a list or a range; by default from 0.
        names: a different name for each axis.

    Attributes:
        shape: the number of ranks along each axis.
        device_ids: the global ranks, in row-major order.
        names: the name of each axis, or None.

    Raises:
        LayoutError: the shape has no rank or over 2**20, or the ranks or the names repeat or do
            not fit the shape.
    """

    shape: tuple[int, ...]
    device_ids: tuple[int, ...]
    names: tuple[str, ...] | None

    if TYPE_CHECKING:
        # Not fields: a submesh's root mesh with the axes kept, and the source DeviceMesh.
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
        ids = _normalize_device_ids(range(size) if device_ids is None else device_ids, shape)
        named = None if names is None else _normalize_names(names, len(shape))
        vars(self).update(shape=shape, device_ids=ids, names=named, _origin=None, _source=None)

    @classmethod
    def from_torch(cls, mesh: Any) -> Mesh:
        """Convert from torch's ``DeviceMesh``.

        Args:
            mesh: a ``torch.distributed.device_mesh.DeviceMesh``.

        Returns:
            A mesh with the same shape, ranks and names.

        Raises:
            LayoutError: ``mesh`` is not a ``DeviceMesh``.
        """
        if not isinstance_by_name(mesh, TORCH_MESH):
            raise LayoutError(f"Expected torch's DeviceMesh, found {short_repr(mesh)}.")
        ranks = mesh.mesh
        result = cls(ranks.shape, ranks.flatten().tolist(), mesh.mesh_dim_names)
        vars(result)["_source"] = weakref.ref(mesh)
        return result

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.device_ids)

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Return a rank's coordinate in the mesh.

        Args:
            rank: a global rank.

        Returns:
            The rank's index along each axis.

        Raises:
            LayoutError: the rank is not in the mesh.
        """
        if rank not in self._coordinates:
            raise LayoutError(
                f"Rank {short_repr(rank)} is not in {self}, of the ranks "
                f"{short_repr(self.device_ids)}. Use a mesh only on its own ranks."
            )
        return self._coordinates[rank]

    def submesh(self, axes: int | str | Sequence[int | str], rank: int) -> Mesh:
        """Return the submesh along some axes that contains ``rank``.

        Args:
            axes: the axis or axes to keep, by name or by index, in the mesh's order.
            rank: a global rank, which fixes the coordinates along the other axes.

        Returns:
            A mesh of the ranks that differ from ``rank`` only along ``axes``.

        Raises:
            LayoutError: an axis is unknown, repeated or out of order, or the mesh lacks the rank.
        """
        kept = tuple(
            self._axis_index(a) for a in (axes if isinstance(axes, list | tuple) else [axes])
        )
        if list(kept) != sorted(set(kept)):
            raise LayoutError(f"Expected axes of {self}, in its order and once each, found {axes}.")
        coordinate = self.coordinate(rank)
        indices = [
            range(n) if axis in kept else [coordinate[axis]] for axis, n in enumerate(self.shape)
        ]
        submesh = Mesh(
            [self.shape[axis] for axis in kept],
            map(self._ranks.__getitem__, product(*indices)),
            self.names and [self.names[axis] for axis in kept],
        )
        root, outer = self._origin or (self, range(self.ndim))
        vars(submesh)["_origin"] = root, tuple(outer[axis] for axis in kept)
        return submesh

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

    def _axis_index(self, axis: object) -> int:
        names = self.names or ()
        if isinstance(axis, str) and axis in names:
            return names.index(axis)
        if isinstance(axis, int) and -self.ndim <= axis < self.ndim:
            return axis % self.ndim
        raise LayoutError(
            f"There is no axis {short_repr(axis)} in {self}. "
            f"Give a name, or an int below {self.ndim}." + suggest(axis, list(names))
        )

    def _same_ranks(self, other: Mesh) -> bool:
        """Whether two meshes are equal apart from their names."""
        return (self.shape, self.device_ids) == (other.shape, other.device_ids)

    @property
    def _torch(self) -> Any:
        """The source DeviceMesh, if any. Held weakly, as caches keep a Mesh alive for long."""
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
    """Return a mesh of ranks. Creates no process group, and never communicates.

    Args:
        shape: the number of ranks along each axis.
        device_ids: the global ranks in row-major order, as a list or a range; by default from 0.
        names: a different name for each axis.

    Returns:
        The ``Mesh``.

    Raises:
        LayoutError: the shape has no rank or over 2**20, or the ranks or the names repeat or do
            not fit the shape.
    """
    return Mesh(shape, device_ids, names)


def _normalize_device_ids(given: Iterable[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    too_long = isinstance(given, range) and given[MAX_RANKS:]
    ids = () if too_long else as_sizes(given, "device_ids")
    if len(ids) != prod(shape):
        raise LayoutError(
            f"A mesh of shape {shape} needs {prod(shape)} device_ids, "
            f"found {short_repr(given) if too_long else len(ids)}."
        )
    if len(set(ids)) != len(ids):
        ((duplicate, _),) = Counter(ids).most_common(1)
        raise LayoutError(
            f"Expected each rank once in device_ids, found {duplicate} more than once."
        )
    return ids


def _normalize_names(given: Sequence[str], ndim: int) -> tuple[str, ...] | None:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    texts = {name for name in names if isinstance(name, str) and name and name.isprintable()}
    if not len(texts) == len(names) == ndim:
        raise LayoutError(
            f"Expected a different name for each of the mesh's {ndim} axes, "
            f"found {short_repr(given)}."
        )
    return tuple(map(str, names)) or None
