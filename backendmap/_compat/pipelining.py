"""Private names of ``torch.distributed.pipelining``: its schedules and stages."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any


def list_actions(name: str, owners: Sequence[int], count: int) -> list[list[tuple[int, str]]]:
    """Return each rank's passes on so many micro-batches, as a stage and a letter.

    "F" is a forward pass and "B" a backward pass; "I" and "W" are the halves of one, for the inputs
    and for the weights. Raises a ValueError if the schedule cannot run so many.

    Args:
        owners: the rank of each stage.
    """
    from torch.distributed.pipelining.schedules import get_schedule_class

    ranks = max(owners) + 1
    sizes = {"num_stages": len(owners), "group_size": ranks, "group_rank": 0, "submod": None}
    own = [SimpleNamespace(stage_index=i, **sizes) for i, rank in enumerate(owners) if not rank]
    schedule: Any = get_schedule_class(name)
    orders = schedule(own, count, loss_fn=sum, scale_grads=False).pipeline_order
    return [
        [
            (each.stage_index, each.computation_type.value)
            for action in filter(None, orders[rank])
            for each in action.sub_actions or [action]
        ]
        for rank in range(ranks)
    ]


def skip_sends_to_self(stage: Any) -> None:
    """Keep a ``PipelineStage`` from first sending to its own rank, as torch 2.11's does in a V.

    gloo cannot do that.
    """
    if (get_ops := getattr(stage, "_get_init_p2p_neighbors_ops", None)) is not None:
        stage._get_init_p2p_neighbors_ops = lambda: [
            op for op in get_ops() if op.group_peer != stage.group_rank
        ]
