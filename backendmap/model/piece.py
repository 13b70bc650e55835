"""``Piece``: one rank's local shard of a logical tensor, and the usual ways to shard one."""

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
    """How a quantised tensor is dequantised and quantised. See ``Piece.quantized``."""

    name: str
    dtype: torch.dtype | None
    decode: Callable[[], torch.Tensor]
    encode: Callable[[torch.Tensor], None]


@safe_under_old_path
@dataclass(frozen=True)
class Piece:
    """This rank's local shard of one logical tensor. The class methods build the usual ones.

    Attributes:
        tensor: the object that the backend stores. Tied weights have the same one.
        shape: the global shape, as the native layer would store the tensor.
        parts: each box that this rank holds, paired with a view of the memory that holds it.
        axes: the groups that the tensor is sharded over. Along them each element is held once.
        flat: whether an optimizer sees a flat shard, without the tensor's shape.
        locked: the reason why a write would be lost at the moment, or None.
        boxes: a function that returns every rank's boxes, without communication. None if the
            tensor is replicated.
    """

    tensor: torch.Tensor
    shape: tuple[int, ...]
    parts: Sequence[tuple[ShardMetadata, torch.Tensor]]
    axes: tuple[Group, ...] = ()
    flat: bool = False
    locked: str | None = None
    boxes: Callable[[], Mapping[int, Boxes]] | None = None
    # These two fields are internal, and not part of the interface for plugins.
    _codec: Codec | None = field(default=None, kw_only=True, repr=False)
    # Replicas of boxes that another rank along the axes owns. They are written, but never read.
    _copies: Sequence[tuple[ShardMetadata, torch.Tensor]] = field(
        default=(), kw_only=True, repr=False
    )

    def __post_init__(self) -> None:
        if any(view.requires_grad for _, view in self.parts):
            object.__setattr__(self, "parts", [(box, view.detach()) for box, view in self.parts])

    @property
    def dtype(self) -> torch.dtype:
        """The logical tensor's dtype; for a quantised weight, the dequantised one."""
        return self.tensor.dtype if self._codec is None else self._codec.dtype or torch.float32

    @property
    def _is_sharded(self) -> bool:
        return any(group.size > 1 for group in self.axes)

    @classmethod
    def whole(cls, tensor: torch.Tensor, view: torch.Tensor | None = None) -> Piece:
        """Describe a replicated tensor, which every rank holds in full.

        Args:
            tensor: the tensor that the backend stores.
            view: a view of it in the native layer's form, such as ``tensor.T``, if that differs.

        Returns:
            A piece with one box, which covers the tensor.
        """
        values = (tensor if view is None else view).detach()
        shape = tuple(values.shape)
        return cls(tensor, shape, [(ShardMetadata((0,) * len(shape), shape), values)])

    @classmethod
    def split(cls, tensor: torch.Tensor, dim: int, segments: Sequence[int], group: Any) -> Piece:
        """Describe a tensor that is sharded along one dimension over a process group.

        Args:
            tensor: the local shard: this rank's chunk of each segment, concatenated.
            dim: the sharded dimension.
            segments: the global lengths of the projections that are fused along ``dim``; most
                weights have one. Each is sharded as by ``torch.chunk``.
            group: a ``torch.distributed`` process group.

        Returns:
            A piece with one box for each non-empty chunk.

        Raises:
            ValueError: the local length along ``dim`` does not match ``segments``.
        """
        dim %= tensor.dim()
        shape = (*tensor.shape[:dim], sum(segments), *tensor.shape[dim + 1 :])
        boxes_at = partial(_chunk_boxes, dim, segments, group.size())
        boxes = boxes_at(shape, group.rank())
        lengths = [box.shard_sizes[dim] for box in boxes]
        if sum(lengths) != tensor.shape[dim]:
            raise ValueError(
                f"Segments {list(segments)} on {group.size()} ranks give this one {sum(lengths)} "
                f"along dimension {dim}, but it holds the shape {tuple(tensor.shape)}. Pass "
                "the lengths in the full weight, or describe another sharding with Piece() itself."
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
        """Describe a tensor that is flattened, padded at its end and sharded evenly, as in ZeRO.

        Args:
            tensor: the parameter that the backend stores.
            shape: the global shape.
            share: this rank's flat shard, with any padding. It is as long on every rank.
            group: a ``torch.distributed`` process group.
            locked: the reason why a write would be lost at the moment, if it would.

        Returns:
            A flat piece, whose boxes cover this rank's range of elements.
        """
        shape = tuple(shape)
        boxes_at = partial(_flat_shard_boxes, shape, share.numel(), group.size())
        parts = _pair_with_views(boxes_at(shape, group.rank()), share.detach().view(-1))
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
        """Describe a quantised tensor, which every rank holds in full.

        Args:
            tensor: the packed tensor that the backend stores.
            shape: the shape of the dequantised tensor.
            dtype: its dtype. If the framework does not record it, pass None; ``read`` then gives
                float32.
            name: the quantisation format, such as "nf4".
            decode: returns the dequantised values.
            encode: quantises and stores new values, given in ``dtype`` on the tensor's device.

        Returns:
            A piece that is read with ``decode`` and written with ``encode``.
        """
        return cls(tensor, tuple(shape), (), _codec=Codec(name, dtype, decode, encode))


def _pair_with_views(
    boxes: Boxes, elements: torch.Tensor
) -> list[tuple[ShardMetadata, torch.Tensor]]:
    """Pair the boxes of a flat range with views of its elements."""
    stops = accumulate(prod(box.shard_sizes) for box in boxes)
    return [
        (box, elements[stop - prod(box.shard_sizes) : stop].view(box.shard_sizes))
        for box, stop in zip(boxes, stops, strict=True)
    ]


def same_views(
    views: Iterable[torch.Tensor], weight: torch.Tensor, values: torch.Tensor
) -> list[torch.Tensor]:
    """Apply to ``values`` the slicing that gives ``views`` from ``weight``, of the same shape.

    The results are views of ``values`` if it has the strides of ``weight``, and else of a copy.
    """
    are_contiguous = values.is_contiguous() and weight.is_contiguous()
    if values.stride() != weight.stride() and not are_contiguous:
        values = values.new_empty_strided(weight.shape, weight.stride()).copy_(values)
    shift = values.storage_offset() - weight.storage_offset()
    return [values.as_strided(v.shape, v.stride(), v.storage_offset() + shift) for v in views]


def _chunk_boxes(
    dim: int, segments: Sequence[int], group_size: int, shape: tuple[int, ...], group_rank: int
) -> Boxes:
    if sum(segments) != shape[dim]:
        if len(segments) > 1:
            raise NotImplementedError(_UNKNOWN_BOXES)
        segments = [shape[dim]]
    boxes = []
    for segment_start, segment in zip(accumulate(segments, initial=0), segments, strict=False):
        start, length = chunk_range(segment, [(group_size, group_rank)])
        if length:
            offsets = [segment_start + start if d == dim else 0 for d in range(len(shape))]
            boxes.append(ShardMetadata(offsets, (*shape[:dim], length, *shape[dim + 1 :])))
    return boxes


def _flat_shard_boxes(
    local_shape: tuple[int, ...],
    length: int,
    group_size: int,
    shape: tuple[int, ...],
    group_rank: int,
) -> Boxes:
    if shape != local_shape:
        if length != -(-prod(local_shape) // group_size):
            raise NotImplementedError(_UNKNOWN_BOXES)
        length = -(-prod(shape) // group_size)
    return flat_range_boxes(shape, group_rank * length, min((group_rank + 1) * length, prod(shape)))


@dataclass(frozen=True)
class AxisBoxes:
    """Gives each rank's boxes, for a tensor that is sharded along one axis of a mesh of all ranks.

    Attributes:
        group: this rank's group along that axis.
        shape: the tensor's shape as this rank knows it.
        boxes_at: returns the boxes of a tensor of a given shape on a given group rank.
    """

    group: dist.ProcessGroup
    shape: tuple[int, ...]
    boxes_at: Callable[[tuple[int, ...], int], Boxes]

    def __call__(self, shape: tuple[int, ...] | None = None) -> dict[int, Boxes]:
        """Return the boxes by global rank. Pass ``shape`` for another tensor-parallel shard."""
        members, world_size = dist.get_process_group_ranks(self.group), dist.get_world_size()
        step = members[1] - members[0] if len(members) > 1 else 1
        group_ranks = [rank // abs(step) % len(members) for rank in range(world_size)]
        regular = members == list(range(members[0], members[-1] + 1, step))
        if not regular or group_ranks[members[0]] or world_size % (step * len(members)):
            raise NotImplementedError(
                f"The ranks {members} are not an axis of a mesh of all {world_size}, so the other "
                "ranks' shards are unknown. Make the group with torch.distributed.device_mesh."
            )
        boxes = [
            self.boxes_at(shape or self.shape, group_rank) for group_rank in range(len(members))
        ]
        return {rank: boxes[group_rank] for rank, group_rank in enumerate(group_ranks)}
