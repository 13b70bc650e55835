"""The mesh of ranks that one model runs on, and its process groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import gcd, prod
from typing import Any, NoReturn

import torch

from backendmap.core.messages import format_choices
from backendmap.distributed.device_mesh import (
    control_group,
    get_group,
    torch_mesh,
    world_control_group,
)
from backendmap.distributed.process_group import Group, SingleRankGroup, TorchGroup
from backendmap.layout.mesh import Mesh

# The axes of a mesh, from the outermost.
_AXES = ("pp", "dp", "cp", "tp")
_NAMES = [*_AXES, "ep"]
# Megatron's expert data parallelism: the ranks that hold the same experts. It is not public.
EXPERT_DP = "expert_dp"
# For experts, the ranks of dp, cp and tp form these two axes instead.
_EXPERT_AXES = (EXPERT_DP, "ep")


def check_degree(name: str, value: object) -> int:
    """Return the size of one kind of parallelism, or raise unless it is a positive integer."""
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"Expected {name} as an integer, 1 or more, found {value!r}.")
    return value


def _check_axes(axes: Iterable[str]) -> None:
    for axis in axes:
        if axis not in _NAMES and axis != EXPERT_DP:
            raise ValueError(f"Unknown axis {axis!r:.40}. {format_choices(axis, _NAMES)}")


class ParallelDims:
    """The size of each kind of parallelism for one model, and this rank's index along each.

    Get one from `parallel_dims`. The axes are "pp", "dp", "cp" and "tp", from the outermost, so
    the ranks of a tensor-parallel group are neighbours. An axis that the model does not use has
    size 1. Each method takes one axis, or several as one flattened axis, or none for all ranks.
    The groups of "ep" are neighbours too. It reuses the ranks of the other axes, so it cannot be
    flattened with them.

    Args:
        backend: the name of the backend whose groups these are.
        sizes: the number of ranks along each axis, by name.
        rank: this process's global rank.
        device: the device that this rank computes on.

    Attributes:
        backend: the name of the backend whose groups these are.
        device: the device that this rank computes on.

    Raises:
        ValueError: an axis has an unknown name, a size is not a positive integer, or "ep" does
            not divide the product of "dp", "cp" and "tp".
    """

    def __init__(
        self, backend: str, sizes: Mapping[str, int], rank: int, device: torch.device
    ) -> None:
        _check_axes(sizes)
        for axis, size in sizes.items():
            check_degree(axis, size)
        ranks, ep = prod(sizes.get(axis, 1) for axis in ("dp", "cp", "tp")), sizes.get("ep", 1)
        if ranks % ep:
            raise ValueError(f"Expected an ep that divides dp * cp * tp = {ranks}, found {ep}.")
        self.backend, self.device = backend, device
        # As in torchtitan, unused axes are not in the mesh. Every backend has dp and tp.
        self._axes = [axis for axis in _AXES if axis in ("dp", "tp") or sizes.get(axis, 1) > 1]
        self._sizes = {axis: sizes.get(axis, 1) for axis in _NAMES} | {EXPERT_DP: ranks // ep}
        self._rank = rank
        # How many full copies of the weights the dp and cp ranks hold. Each is on neighbours.
        self._dp_replicate = 1
        self._groups: dict[tuple[str, ...], Group] = {}
        self._backend_groups: dict[tuple[str, ...], Group] = {}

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
        """Collective over all ranks, the first time: return a group for ``torch.distributed``.

        Args:
            *axes: the names of the axes.

        Returns:
            The process group of ``ranks(*axes)``.

        Raises:
            ValueError: an axis has an unknown name.
            RuntimeError: ``torch.distributed`` is not initialised.
        """
        key = self._select_axes(axes)
        if not torch.distributed.is_initialized():
            raise RuntimeError(
                "torch.distributed is not initialised in this process, so it has no process "
                "groups. Use the collectives of group() instead."
            )
        if isinstance(group := self._backend_groups.get(key), TorchGroup):
            return group.handle
        # Not the handle of group(), which torch's functions may not know.
        ids = sorted(
            range(self.size()),
            key=lambda r: r - sum(self._coordinate(a, r) * self._stride(a) for a in key),
        )
        size = self.size(*axes)
        return torch_mesh(Mesh((len(ids) // size, size), ids)).get_group(1)

    def _control_group(self, *axes: str) -> Group:
        """Collective over the group, the first time: return a `control_group` along the axes."""
        if self.size(*axes) == self.size() > 1:
            return world_control_group()
        return control_group(self.group(*axes), self.ranks(*axes))

    def _stage_control_group(self) -> Group:
        """Collective the first time: return that of the ranks that run the same layers."""
        has_stages = self._sizes["pp"] > 1
        return self._control_group("dp", "cp", "tp") if has_stages else world_control_group()

    def _add_groups(self, groups: Mapping[tuple[str, ...], Group]) -> ParallelDims:
        self._backend_groups |= {self._select_axes(axes): group for axes, group in groups.items()}
        self._groups |= self._backend_groups
        return self

    def _select_axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        _check_axes(axes)
        dense = tuple(axis for axis in self._axes if axis in axes or not axes)
        expert = tuple(axis for axis in _EXPERT_AXES if axis in axes and self._sizes[axis] > 1)
        if expert and any(self._sizes[axis] > 1 for axis in dense):
            raise ValueError(
                f'The axes {axes} overlap, since "ep" reuses the ranks of the others. Ask about '
                '"ep" on its own.'
            )
        return expert or dense

    def _stride(self, axis: str) -> int:
        order = _EXPERT_AXES if axis in _EXPERT_AXES else _AXES
        return prod(self._sizes[inner] for inner in order[order.index(axis) + 1 :])

    def _count_expert_shards(self) -> int:
        """Return over how many of an expert's replicas one full copy of it is sharded."""
        replicas = self._sizes[EXPERT_DP]
        return replicas // gcd(replicas, self._dp_replicate)

    def _coordinate(self, axis: str, rank: int | None = None) -> int:
        return (self._rank if rank is None else rank) // self._stride(axis) % self._sizes[axis]

    def __repr__(self) -> str:
        axes = [*self._axes, *self._select_axes(("ep",))]
        sizes = ", ".join(f"{axis}={self._sizes[axis]}" for axis in axes)
        copies = f", dp_replicate={self._dp_replicate}" * (self._dp_replicate > 1)
        return f"ParallelDims({sizes}{copies})"

    def __deepcopy__(self, memo: Any) -> ParallelDims:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A parallelized model cannot be pickled: this rank holds only its shards. "
            'Use full_state_dict(model), or convert(model, to="hf") first.'
        )
