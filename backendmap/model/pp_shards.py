"""A pipeline's weights. Every rank keeps each name, with an empty tensor if it is elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.layout.boxes import ShardMetadata
from backendmap.model import adapter_state, module_state
from backendmap.model.module_state import StagePlacement
from backendmap.model.piece import Boxes, Piece

if TYPE_CHECKING:
    from backendmap.model.storage import ParamRef

# Not local to a thread, because an accelerator's backward pass has its own.
_is_in_step = False


def place(refs: Sequence[ParamRef], ranks: Sequence[int], dims: ParallelDims) -> None:
    """Keep a tensor, given under all of its names, only if this is one of these pipeline ranks."""
    stored = refs[0].raw
    placement = StagePlacement(tuple(ranks), tuple(stored.shape), dims.rank("pp") in ranks)
    if not placement.is_held:
        empty = stored.detach().new_zeros((0, *stored.shape[1:]))
        stored = nn.Parameter(empty, stored.requires_grad) if refs[0].is_parameter else empty
    for ref in refs:
        ref.replace(stored)
        state = module_state.ensure_state(ref.layer)
        state.dims, state.stage_placements[ref.name] = dims, placement


def place_with_layer(refs: Sequence[ParamRef]) -> None:
    """Keep a new tensor only on the pipeline ranks that run its layers, if there is a pipeline."""
    dims = module_state.get_dims(refs[0].layer)
    if dims and (ranks := {rank for ref in refs for rank in _find_users(ref)}):
        place(refs, sorted(ranks), dims)


def _find_users(ref: ParamRef) -> tuple[int, ...]:
    # All stages run a container's code, so an adapter on one stays with the weight that it adapts.
    state = module_state.ensure_state(ref.layer)
    target = state.stage_placements.get(adapter_state.get_target(ref.layer, ref.name) or "")
    return state.stage_ranks or (target.ranks if target else ())


def get_absent_shape(ref: ParamRef) -> tuple[int, ...] | None:
    """Return the shape that a tensor would have here; None unless only other stages hold it."""
    placement = module_state.get_stage_placement(ref.layer, ref.name)
    return None if placement is None or placement.is_held else placement.shape


def is_staged(ref: ParamRef) -> bool:
    """Whether a pipeline has placed the tensor, on this rank or on others."""
    return module_state.get_stage_placement(ref.layer, ref.name) is not None


def is_absent(ref: ParamRef) -> bool:
    """Whether only other stages hold the tensor."""
    return get_absent_shape(ref) is not None


def get_holders(ref: ParamRef) -> list[int] | None:
    """Return the global ranks of the stages that hold a tensor; None without a pipeline."""
    placement = module_state.get_stage_placement(ref.layer, ref.name)
    if placement is None or (dims := module_state.get_dims(ref.layer)) is None:
        return None
    size = dims.size("dp", "cp", "tp")
    return [stage * size + rank for stage in placement.ranks for rank in range(size)]


@contextmanager
def running_step() -> Iterator[None]:
    """Enclose a pipeline's schedule, in which no collective can span the stages."""
    global _is_in_step
    _is_in_step = True
    try:
        yield
    finally:
        _is_in_step = False


def is_in_step() -> bool:
    """Whether `running_step` is open."""
    return _is_in_step


def check_between_steps(ref: ParamRef, action: str) -> None:
    """Raise if an action that needs all stages is taken while each runs its own code."""
    if _is_in_step and is_staged(ref):
        raise RuntimeError(
            f"{action} needs all stages of the pipeline for {ref.path}, and was called during a "
            "step, in which each runs its own code. Call it before or after the step."
        )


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
