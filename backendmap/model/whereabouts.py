"""Which boxes of a weight each rank holds, on any backend."""

from __future__ import annotations

from torch import nn

from backendmap.distributed.session import world_size
from backendmap.layout import Layout, ShardMetadata
from backendmap.model import tree
from backendmap.model.description import is_transposed, logical_shape


def layout_of(layer: nn.Module, name: str = "weight") -> Layout:
    """Return every rank's boxes of a parameter or buffer, of the tensor that ``read`` gives.

    Never communicates, so one rank may call it alone. A rank that holds nothing has one empty box.
    """
    slot = tree.slot_at(layer, name)
    piece = slot.piece()
    if piece.boxes is None:
        whole = ShardMetadata([0] * len(piece.shape), piece.shape)
        held = {rank: [whole] for rank in range(world_size())}
    else:
        held = {rank: list(boxes) for rank, boxes in sorted(piece.boxes().items())}
    # A scalar has no empty box.
    nothing = [ShardMetadata(piece.shape, [0] * len(piece.shape))] if piece.shape else []
    order = -1 if is_transposed(slot) else 1
    return Layout(
        logical_shape(slot, piece),
        (
            ShardMetadata(box.shard_offsets[::order], box.shard_sizes[::order], f"rank:{rank}")
            for rank, boxes in held.items()
            for box in boxes or nothing
        ),
    )
