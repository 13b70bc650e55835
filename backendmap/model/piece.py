"""One rank's part of a logical tensor, and the usual ways in which frameworks cut one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from backendmap._compat.pickles import safe_under_old_path
from backendmap.distributed.process_group import Group
from backendmap.layout.boxes import ShardMetadata, flat_range_boxes
from backendmap.layout.chunking import chunk_range

Boxes = Sequence[ShardMetadata]

_UNKNOWN_BOXES = (
    "The tensor-parallel shards of this weight differ in size, so its segments or its padding on "
    "other ranks are unknown. Have the Storage return a Piece with its own boxes=."
)


@dataclass(frozen=True)
class Codec:
    name: str
    dtype: torch.dtype | None
    decode: Callable[[], torch.Tensor]
    encode: Callable[[torch.Tensor], None]


@safe_under_old_path
@dataclass(frozen=True)
class Piece:
    """This rank's part of one logical tensor. The class methods make the usual ones.

    Attributes:
        tensor: the object that the backend keeps. Tied weights have the same one.
        shape: that of the whole tensor, as the plain layer would store it.
        parts: each box that this rank holds, with a view of the memory that holds it.
        axes: the groups that the tensor is split over. Along them each element is held once.
        flat: whether an optimizer sees a bare stretch of elements, without the tensor's shape.
        locked: why a write would be lost just now, if it would.
        boxes: computes the boxes of every rank, without communication. None if each holds all.
    """

    tensor: torch.Tensor
    shape: tuple[int, ...]
    parts: Sequence[tuple[ShardMetadata, torch.Tensor]]
    axes: tuple[Group, ...] = ()
    flat: bool = False
    locked: str | None = None
    boxes: Callable[[], Mapping[int, Boxes]] | None = None
    # These two are backendmap's own, and no part of the interface for plugins.
    _codec: Codec | None = field(default=None, kw_only=True, repr=False)
    # Boxes that another rank along the axes holds too, and answers for. They are only written.
    _copies: Sequence[tuple[ShardMetadata, torch.Tensor]] = field(
        default=(), kw_only=True, repr=False
    )

    def __post_init__(self) -> None:
        if any(view.requires_grad for _, view in self.parts):
            object.__setattr__(self, "parts", [(box, view.detach()) for box, view in self.parts])

    @property
    def dtype(self) -> torch.dtype:
        """That of the logical tensor."""
        return self.tensor.dtype if self._codec is None else self._codec.dtype or torch.float32

    @classmethod
    def whole(cls, tensor: torch.Tensor, view: torch.Tensor | None = None) -> Piece:
        """Every rank holds all. ``view`` shows it in the plain form, such as ``tensor.T``."""
        values = (tensor if view is None else view).detach()
        shape = tuple(values.shape)
        return cls(tensor, shape, [(ShardMetadata((0,) * len(shape), shape), values)])

    @classmethod
    def split(cls, tensor: torch.Tensor, dim: int, segments: Sequence[int], group: Any) -> Piece:
        """The ranks of a torch process ``group`` share out one dimension.

        ``segments`` are the whole lengths of what is fused along it; most weights have one. Each
        is cut as ``torch.chunk`` cuts, and ``tensor`` holds this rank's chunks one after another.
        """
        dim %= tensor.dim()
        shape = (*tensor.shape[:dim], sum(segments), *tensor.shape[dim + 1 :])
        boxes_at = partial(_chunks, dim, segments, group.size())
        boxes = boxes_at(shape, group.rank())
        lengths = [box.shard_sizes[dim] for box in boxes]
        if sum(lengths) != tensor.shape[dim]:
            raise ValueError(
                f"Segments {list(segments)} on {group.size()} ranks give this one {sum(lengths)} "
                f"along dimension {dim}, but it holds the shape {tuple(tensor.shape)}. Pass "
                "the lengths in the whole weight, or describe another cut with Piece() itself."
            )
        views = tensor.detach().split(lengths, dim) if boxes else ()
        parts = list(zip(boxes, views, strict=True))
        return cls(
            tensor, shape, parts, (Group.of(group),), boxes=AxisBoxes(group, shape, boxes_at)
        )

    @classmethod
    def flat_share(
        cls,
        tensor: torch.Tensor,
        shape: Sequence[int],
        share: torch.Tensor,
        group: Any,
        *,
        locked: str | None = None,
    ) -> Piece:
        """The tensor is flattened, padded at its end and cut into equal shares, as ZeRO does."""
        shape = tuple(shape)
        boxes_at = partial(_flat_shard, shape, share.numel(), group.size())
        parts = flat_parts(boxes_at(shape, group.rank()), share.detach().view(-1))
        by_rank = AxisBoxes(group, shape, boxes_at)
        return cls(tensor, shape, parts, (Group.of(group),), True, locked, by_rank)

    @classmethod
    def quantized(
        cls,
        tensor: torch.Tensor,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        name: str,
        decode: Callable[[], torch.Tensor],
        encode: Callable[[torch.Tensor], None],
    ) -> Piece:
        """Every rank holds all, in the lossy form called ``name``.

        ``decode`` returns the values. ``encode`` stores new ones, given in ``dtype`` and on the
        tensor's device. If the framework forgets the dtype, pass None, and ``read`` gives float32.
        """
        return cls(tensor, tuple(shape), (), _codec=Codec(name, dtype, decode, encode))


def flat_parts(boxes: Boxes, elements: torch.Tensor) -> list[tuple[ShardMetadata, torch.Tensor]]:
    """Pair the boxes of a flat range with views of its elements."""
    stops = accumulate(prod(box.shard_sizes) for box in boxes)
    return [
        (box, elements[stop - prod(box.shard_sizes) : stop].view(box.shard_sizes))
        for box, stop in zip(boxes, stops, strict=True)
    ]


def same_views(
    views: Iterable[torch.Tensor], weight: torch.Tensor, values: torch.Tensor
) -> list[torch.Tensor]:
    """Return the elements of ``values`` that ``views`` show of ``weight``, which has its shape.

    They are views too, unless ``values`` lies otherwise in memory.
    """
    are_in_order = values.is_contiguous() and weight.is_contiguous()
    if values.stride() != weight.stride() and not are_in_order:
        values = values.new_empty_strided(weight.shape, weight.stride()).copy_(values)
    shift = values.storage_offset() - weight.storage_offset()
    return [values.as_strided(v.shape, v.stride(), v.storage_offset() + shift) for v in views]


def _chunks(
    dim: int, segments: Sequence[int], count: int, shape: tuple[int, ...], position: int
) -> Boxes:
    if sum(segments) != shape[dim]:
        if len(segments) > 1:
            raise NotImplementedError(_UNKNOWN_BOXES)
        segments = [shape[dim]]
    boxes = []
    for first, segment in zip(accumulate(segments, initial=0), segments, strict=False):
        start, length = chunk_range(segment, [(count, position)])
        if length:
            offsets = [first + start if d == dim else 0 for d in range(len(shape))]
            boxes.append(ShardMetadata(offsets, (*shape[:dim], length, *shape[dim + 1 :])))
    return boxes


def _flat_shard(
    own_shape: tuple[int, ...], length: int, count: int, shape: tuple[int, ...], position: int
) -> Boxes:
    if shape != own_shape:
        if length != -(-prod(own_shape) // count):
            raise NotImplementedError(_UNKNOWN_BOXES)
        length = -(-prod(shape) // count)
    return flat_range_boxes(shape, position * length, min((position + 1) * length, prod(shape)))


@dataclass(frozen=True)
class AxisBoxes:
    """Gives each rank's boxes, for a tensor that is sharded along one axis of a mesh of all ranks.

    Attributes:
        group: this rank's group along that axis.
        shape: the tensor's shape as this rank knows it.
        boxes_at: the boxes of a tensor of some shape, at one rank of the group.
    """

    group: dist.ProcessGroup
    shape: tuple[int, ...]
    boxes_at: Callable[[tuple[int, ...], int], Boxes]

    def __call__(self, shape: tuple[int, ...] | None = None) -> dict[int, Boxes]:
        """``shape`` is that of another tensor-parallel rank's shard."""
        members, world_size = dist.get_process_group_ranks(self.group), dist.get_world_size()
        step = members[1] - members[0] if len(members) > 1 else 1
        positions = [rank // abs(step) % len(members) for rank in range(world_size)]
        regular = members == list(range(members[0], members[-1] + 1, step))
        if not regular or positions[members[0]] or world_size % (step * len(members)):
            raise NotImplementedError(
                f"The ranks {members} are no axis of a mesh of all {world_size}, so what the others "
                "hold is unknown. Make the group with torch.distributed.device_mesh."
            )
        held = [self.boxes_at(shape or self.shape, position) for position in range(len(members))]
        return {rank: held[position] for rank, position in enumerate(positions)}
