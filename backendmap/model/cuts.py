"""What ``parallelize`` leaves on a module: which stretches of its tensors each rank keeps.

A cut lies under the backend's own storage, which sees only this rank's stretches and may split
them further. It is kept on the layer, because backends and ``to_empty`` replace the tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.layout.boxes import ShardMetadata
from backendmap.model.piece import Boxes, Piece

_MARK = "_backendmap_parallel"


class LocalRange(NamedTuple):
    """Indices that a rank keeps from ``local`` on. Of several that do, one is ``first``."""

    local: int
    start: int
    length: int
    first: bool


@dataclass(frozen=True)
class DimPartition:
    """The ranges of one dimension at each position in a group. Two are the same or disjoint."""

    size: int
    held: tuple[tuple[range, ...], ...]

    @cached_property
    def stretches(self) -> list[list[LocalRange]]:
        keepers: dict[range, int] = {}
        return [
            [
                LocalRange(local, span.start, len(span), keepers.setdefault(span, at) == at)
                for local, span in zip(accumulate(map(len, spans), initial=0), spans, strict=False)
            ]
            for at, spans in enumerate(self.held)
        ]

    @cached_property
    def copied(self) -> list[tuple[int, int]]:
        """The start and length of each range that several ranks keep."""
        return sorted({(s.start, s.length) for own in self.stretches for s in own if not s.first})

    def length(self, position: int) -> int:
        return sum(map(len, self.held[position]))

    def select(self, whole: torch.Tensor, dim: int, position: int) -> torch.Tensor:
        """Return what one position keeps: a view, if that is one range."""
        parts = [whole.narrow(dim, span.start, len(span)) for span in self.held[position]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class Removable(Protocol):
    def remove(self) -> None: ...


@dataclass
class Mark:
    """One module's part in a parallelized model, and how to take that back."""

    grid: ParallelDims
    cuts: dict[str, tuple[int, DimPartition]] = field(default_factory=dict)
    hooks: list[Removable] = field(default_factory=list)
    # Each attribute that was set, with its earlier value if the instance had one.
    earlier: dict[str, tuple[Any, ...]] = field(default_factory=dict)


def mark_of(module: nn.Module) -> Mark | None:
    return vars(module).get(_MARK)


def mark(module: nn.Module, grid: ParallelDims) -> Mark:
    if _MARK not in vars(module):
        vars(module)[_MARK] = Mark(grid)
    return vars(module)[_MARK]


def override(module: nn.Module, grid: ParallelDims, name: str, value: object) -> None:
    """Set an attribute until ``release``."""
    state = vars(module)
    mark(module, grid).earlier.setdefault(name, (state[name],) if name in state else ())
    state[name] = value


def release(module: nn.Module) -> None:
    """Take back all but the cutting of the tensors, which the caller replaces."""
    found = vars(module).pop(_MARK, None)
    if found is None:
        return
    for hook in found.hooks:
        hook.remove()
    for name, values in found.earlier.items():
        vars(module).pop(name, None)
        vars(module).update(zip([name], values, strict=False))


def get_partition(layer: nn.Module, name: str) -> tuple[int, DimPartition] | None:
    """Return the dimension along which a tensor is cut, and the cut."""
    found = mark_of(layer)
    return None if found is None else found.cuts.get(name)


def is_tp_sharded(layer: nn.Module, name: str) -> bool:
    return get_partition(layer, name) is not None


def shape_on_rank(layer: nn.Module, name: str, shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return the shape that a tensor has on another rank, given the one that it has on this."""
    found = get_partition(layer, name)
    if found is None:
        return tuple(shape)
    dim, cut = found
    return _with(shape, dim, cut.length(rank % len(cut.held)))


def compose_shards(layer: nn.Module, name: str, stored: Piece) -> Piece:
    """Return the piece of the logical tensor, given that of this rank's stretches."""
    found: Mark = vars(layer)[_MARK]
    (dim, cut), grid = found.cuts[name], found.grid
    position = grid.tp.rank
    if len(stored.shape) <= dim or stored.shape[dim] != cut.length(position):
        raise ValueError(
            f"{type(layer).__name__}.{name} has the shape {stored.shape}, but parallelize() left "
            f"this rank {cut.length(position)} along dimension {dim}. Replace or resize weights "
            "before parallelize(), and set values with write()."
        )
    parts: dict[bool, list[tuple[ShardMetadata, torch.Tensor]]] = {True: [], False: []}
    for box, view in stored.parts:
        for moved, offset, first in _moved(box, dim, cut.stretches[position]):
            parts[first].append((moved, view.narrow(dim, offset, moved.shard_sizes[dim])))
    return replace(
        stored,
        shape=_with(stored.shape, dim, cut.size),
        parts=parts[True],
        axes=(*stored.axes, grid.tp),
        boxes=partial(_of_all, stored, dim, cut, grid.dp.size),
        _copies=parts[False],
    )


def _with(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def _moved(
    box: ShardMetadata, dim: int, stretches: list[LocalRange]
) -> Iterator[tuple[ShardMetadata, int, bool]]:
    """Yield each part of a local box as a logical one, with its offset in the box."""
    offsets, sizes = box.shard_offsets, box.shard_sizes
    for local, start, length, first in stretches:
        low, high = max(offsets[dim], local), min(offsets[dim] + sizes[dim], local + length)
        if low < high:
            place = _with(offsets, dim, start + low - local), _with(sizes, dim, high - low)
            yield ShardMetadata(*place), low - offsets[dim], first


def _of_all(stored: Piece, dim: int, cut: DimPartition, replicas: int) -> dict[int, Boxes]:
    count = len(cut.held)
    wholes = [
        [ShardMetadata([0] * len(stored.shape), _with(stored.shape, dim, cut.length(position)))]
        for position in range(count)
    ]
    local = stored.boxes() if stored.boxes else dict(enumerate(wholes * replicas))
    return {
        rank: [part[0] for box in boxes for part in _moved(box, dim, cut.stretches[rank % count])]
        for rank, boxes in local.items()
    }
