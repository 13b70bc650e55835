"""The mesh of ranks that one model runs on, and its process groups."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NoReturn

import torch

from backendmap.core.messages import format_choices
from backendmap.distributed.device_mesh import get_group
from backendmap.distributed.process_group import Group, SingleRankGroup, TorchGroup

# The axes of a mesh, from the outermost. Experts will share the ranks of the others.
_AXES = ("pp", "dp", "cp", "tp")
_NAMES = [*_AXES, "ep"]


class ParallelDims:
    """The size of each kind of parallelism for one model, and this rank's index along each.

    Get one from `parallel_dims`. The axes are "pp", "dp", "cp" and "tp", from the outermost, so
    the ranks of a tensor-parallel group are neighbours. "ep" is accepted too. An axis that the
    model does not use has size 1. Each method takes one axis, or several as one flattened axis,
    or none for all ranks.

    Args:
        backend: the name of the backend whose groups these are.
        sizes: the number of ranks along each axis, by name.
        rank: this process's global rank.
        device: the device that this rank computes on.

    Attributes:
        backend: the name of the backend whose groups these are.
        device: the device that this rank computes on.
    """

    def __init__(
        self, backend: str, sizes: Mapping[str, int], rank: int, device: torch.device
    ) -> None:
        self.backend, self.device = backend, device
        # As in torchtitan, unused axes are not in the mesh. Every backend has dp and tp.
        self._sizes = {
            axis: sizes.get(axis, 1)
            for axis in _AXES
            if axis in ("dp", "tp") or sizes.get(axis, 1) > 1
        }
        self._rank = rank
        self._groups: dict[tuple[str, ...], Group] = {}

    def size(self, *axes: str) -> int:
        """Return the number of ranks along the axes.

        Args:
            *axes: the names of the axes.

        Returns:
            The product of the axes' sizes.

        Raises:
            ValueError: an axis has an unknown name.
        """
        return prod(self._sizes[axis] for axis in self._select_axes(axes))

    def rank(self, *axes: str, of: int | None = None) -> int:
        """Return this rank's index along the axes. ``rank("dp")`` says which batch to load.

        Args:
            *axes: the names of the axes.
            of: a global rank whose index to return, in place of this rank's.

        Returns:
            An index from 0 to ``size(*axes) - 1``.

        Raises:
            ValueError: an axis has an unknown name.
        """
        index = 0
        for axis in self._select_axes(axes):
            index = index * self._sizes[axis] + self._coordinate(axis, of)
        return index

    def ranks(self, *axes: str) -> tuple[int, ...]:
        """Return the global ranks of this rank's group along the axes.

        Args:
            *axes: the names of the axes.

        Returns:
            The ranks in ascending order, this one included.

        Raises:
            ValueError: an axis has an unknown name.
        """
        ranks = [self._rank]
        for axis in self._select_axes(axes):
            steps = [index - self._coordinate(axis) for index in range(self._sizes[axis])]
            ranks = [rank + step * self._stride(axis) for rank in ranks for step in steps]
        return tuple(ranks)

    def group(self, *axes: str) -> Group:
        """Collective over the group, the first time: return this rank's group along the axes.

        Args:
            *axes: the names of the axes.

        Returns:
            The `Group` of ``ranks(*axes)``, which is cached.

        Raises:
            ValueError: an axis has an unknown name.
            RuntimeError: the group is new, and backendmap did not start the ranks.
        """
        key = self._select_axes(axes)
        if key not in self._groups:
            ranks = self.ranks(*axes)
            is_alone = len(ranks) == 1
            self._groups[key] = (
                SingleRankGroup(self.device) if is_alone else get_group(ranks, self.device)
            )
        return self._groups[key]

    def process_group(self, *axes: str) -> torch.distributed.ProcessGroup:
        """Collective like `group`: return the ``torch.distributed`` process group behind it.

        After `parallelize`, the groups along "tp" and ("dp", "cp") come from a ``DeviceMesh``.

        Args:
            *axes: the names of the axes.

        Returns:
            The process group of ``ranks(*axes)``.

        Raises:
            ValueError: an axis has an unknown name.
            RuntimeError: the group does not run on ``torch.distributed``.
        """
        group = self.group(*axes)
        if not isinstance(group, TorchGroup):
            raise RuntimeError(
                f"The group along {', '.join(axes) or 'all axes'} is not one of torch.distributed "
                f"on backend {self.backend!r}. Use the collectives of group() instead."
            )
        return group.handle

    def _add_groups(self, groups: Mapping[tuple[str, ...], Group]) -> ParallelDims:
        self._groups |= {self._select_axes(axes): group for axes, group in groups.items()}
        return self

    def _select_axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        for axis in axes:
            if axis not in _NAMES:
                raise ValueError(f"Unknown axis {axis!r:.40}. {format_choices(axis, _NAMES)}")
        return tuple(axis for axis in self._sizes if axis in axes or not axes)

    def _stride(self, axis: str) -> int:
        return prod(self._sizes.get(inner, 1) for inner in _AXES[_AXES.index(axis) + 1 :])

    def _coordinate(self, axis: str, rank: int | None = None) -> int:
        return (self._rank if rank is None else rank) // self._stride(axis) % self._sizes[axis]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={size}" for axis, size in self._sizes.items())
        return f"ParallelDims({sizes})"

    def __deepcopy__(self, memo: Any) -> ParallelDims:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A parallelized model cannot be pickled: this rank holds only its shards. "
            'Use full_state_dict(model), or convert(model, to="hf") first.'
        )
