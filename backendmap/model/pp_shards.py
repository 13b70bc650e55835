"""A pipeline's weights. Every rank keeps each name, with an empty tensor if it is elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.layout.boxes import ShardMetadata
from backendmap.model import module_state
from backendmap.model.module_state import StagePlacement
from backendmap.model.piece import Boxes, Piece

if TYPE_CHECKING:
    from backendmap.model.storage import ParamRef


def place(refs: Sequence[ParamRef], ranks: Sequence[int], dims: ParallelDims) -> None:
    """Keep a tensor, given under all of its names, only if this is one of these pipeline ranks."""
    stored = refs[0].raw
    placement = StagePlacement(tuple(ranks), tuple(stored.shape), dims.rank("pp") in ranks)
    if not placement.is_held:
        empty = stored.detach().new_zeros((0, *stored.shape[1:]) if stored.dim() else ())
        stored = nn.Parameter(empty, stored.requires_grad) if refs[0].is_parameter else empty
    for ref in refs:
        ref.replace(stored)
        state = module_state.ensure_state(ref.layer)
        state.dims, state.stage_placements[ref.name] = dims, placement


def place_with_layer(refs: Sequence[ParamRef]) -> None:
    """Keep a new tensor only on the pipeline ranks that run its layers, if there is a pipeline."""
    states = [module_state.ensure_state(ref.layer) for ref in refs]
    if ranks := {rank for state in states for rank in state.stage_ranks}:
        assert states[0].dims is not None
        place(refs, sorted(ranks), states[0].dims)


def get_absent_shape(ref: ParamRef) -> tuple[int, ...] | None:
    """Return the shape that a tensor would have here; None unless only other stages hold it."""
    placement = module_state.get_stage_placement(ref.layer, ref.name)
    return None if placement is None or placement.is_held else placement.shape


def compose_stages(layer: nn.Module, placement: StagePlacement, piece: Piece) -> Piece:
    """Return the piece in the pipeline, given that within a stage. The first holder owns it."""
    dims = module_state.get_dims(layer)
    assert dims is not None
    is_owner = placement.ranks[0] == dims.rank("pp")
    return replace(
        piece,
        parts=piece.parts if is_owner else [],
        axes=(*piece.axes, dims.group("pp")),
        boxes=partial(_boxes_by_rank, piece.boxes, piece.shape, placement, dims),
        _copies=piece._copies if is_owner else [*piece.parts, *piece._copies],
    )


def _boxes_by_rank(
    in_stage: Callable[[], Mapping[int, Boxes]] | None,
    shape: tuple[int, ...],
    placement: StagePlacement,
    dims: ParallelDims,
) -> dict[int, Boxes]:
    full = [ShardMetadata((0,) * len(shape), shape)]
    boxes = in_stage() if in_stage else dict.fromkeys(range(dims.size()), full)
    return {
        rank: boxes[rank] if dims.rank("pp", of=rank) in placement.ranks else []
        for rank in range(dims.size())
    }
