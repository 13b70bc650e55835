"""Each rank's flat ZeRO shard of a parameter, as boxes of the full tensor."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from math import prod
from typing import Any

import bmtrain as bmt
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from backendmap import parallel_dims
from backendmap.backends.bmt.block import BLOCK
from backendmap.layout import ShardMetadata
from backendmap.plugin import ParamRef, flat_range_boxes, parameter_refs

# In a Block's buffer, each parameter starts at a multiple of this many bytes.
_ALIGNMENT = 512

_blocks: Any = WeakIdKeyDictionary()


def is_tp_sharded(tensor: Any) -> bool:
    """Whether the ranks of a tensor-parallel group hold different shards of the parameter."""
    return tensor._tp_mode and tensor._tp_split_dim >= 0


def boxes_of_flat_shard(
    tensor: Any, tp_shape: Sequence[int], rank: int, start: int, stop: int
) -> list[ShardMetadata]:
    """Return the full tensor's boxes for a flat range of ``rank``'s tensor-parallel shard."""
    found = flat_range_boxes(tuple(tp_shape), start, stop)
    if not is_tp_sharded(tensor):
        return found
    dim = tensor._tp_split_dim
    shift = rank % bmt.config["tp_size"] * tp_shape[dim]
    return [
        ShardMetadata(
            [at + shift * (d == dim) for d, at in enumerate(box.shard_offsets)], box.shard_sizes
        )
        for box in found
    ]


def boxes_by_rank(layer: nn.Module, name: str, tensor: Any) -> dict[int, list[ShardMetadata]]:
    """Return the boxes of the full tensor that each rank holds. Does not communicate."""
    ref, found = ParamRef(name, layer, name), {}
    tp_size = bmt.config["tp_size"] if tensor._tp_mode else 1
    if ref._is_ep_sharded:  # Its groups are neighbours too.
        tp_size = parallel_dims(layer).size("ep")
    for tp_rank in range(tp_size):
        shape = ref.shape_on_rank(tensor._original_shape, tp_rank)
        elements = prod(shape)
        offset, total = (
            _locate_in_block(layer, tensor, tp_rank) if tensor._in_block else (0, elements)
        )
        shards = bmt.nccl.commCount(tensor._zero_comm)
        shard_size = -(-total // shards)
        for group_rank, rank in enumerate(range(tp_rank, bmt.config["world_size"], tp_size)):
            start = group_rank % shards * shard_size - offset
            found[rank] = boxes_of_flat_shard(
                tensor, shape, rank, max(start, 0), min(start + shard_size, elements)
            )
    return found


def _locate_in_block(layer: nn.Module, tensor: Any, rank: int) -> tuple[int, int]:
    """Return the parameter's offset in its Block's buffer on a rank, and the buffer's length."""
    block = _find_block(layer, tensor)
    refs = {id(ref.raw): ref for ref in parameter_refs(block)}
    own = next(info for info in block._param_info if info["parameter"] is tensor)
    offset = total = 0
    for info in block._param_info:
        if info["kw_name"] == own["kw_name"]:
            # An adapter that was removed keeps its place, and was never TP-sharded.
            ref, shape = refs.get(id(info["parameter"])), info["shape"]
            offset = total if info is own else offset
            total += prod(ref.shape_on_rank(shape, rank) if ref else shape)
            total += -total % (_ALIGNMENT // tensor.element_size())
    return offset, total


def _find_block(layer: nn.Module, tensor: Any) -> Any:
    if BLOCK in vars(layer):
        return vars(layer)[BLOCK]
    if tensor not in _blocks or _blocks[tensor]() is None:
        # A layer in one of BMTrain's own Blocks has no link to it, and BMTrain keeps no list.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), bmt.Block):
                for info in vars(candidate).get("_param_info", ()):
                    _blocks[info["parameter"]] = weakref.ref(candidate)
    if tensor not in _blocks or _blocks[tensor]() is None:
        raise RuntimeError(
            "The Block that held this parameter is gone, or gc.freeze() hides it. "
            "Keep the model, and ask for the layout before freezing."
        )
    return _blocks[tensor]()
