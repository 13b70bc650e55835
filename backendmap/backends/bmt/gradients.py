"""From the sums that BMTrain leaves in ``.grad`` to the gradient of the mean loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import bmtrain as bmt
import torch
from torch import nn

from backendmap.backends.bmt import accumulation, group
from backendmap.backends.bmt.accumulation import USED
from backendmap.backends.bmt.block import LayerBlock
from backendmap.layers import tree
from backendmap.runtime.group import Group

_SCALED = "_backendmap_scaled"


def _blocks(model: nn.Module) -> list[Any]:
    return [w for _, chain in tree.nodes(model) for w in chain if isinstance(w, bmt.Block)]


def prepare(model: nn.Module) -> dict[int, tuple[Group, ...]]:
    sliced_losses = _sliced_losses(model)
    for block in _blocks(model):
        accumulation.check_trainable(block)
        accumulation.track(block)
    copies: dict[int, tuple[Group, ...]] = {}
    for slot in tree.parameters(model):
        raw: Any = slot.raw
        if not isinstance(raw, bmt.DistributedParameter):
            continue
        losses = bmt.nccl.commCount(raw._zero_comm)
        copies[id(raw)] = ()
        if raw._tp_mode and raw._tp_split_dim < 0:
            # A row-parallel bias. BMTrain lets its copies drift apart.
            copies[id(raw)] = (group.named("tp_comm"),)
        elif raw._tp_mode:
            losses *= sliced_losses
        if raw.requires_grad and not hasattr(raw, _SCALED):
            # Scaling what arrives, not what has accumulated, is right however often that is read.
            setattr(raw, _SCALED, raw.register_hook(_scaler(raw, losses)))
            setattr(raw, USED, raw.grad is not None)
            if raw.grad is not None:
                group.wait_for_loader()
                raw.grad.div_(losses)
    return copies


def _scaler(parameter: Any, losses: int) -> Callable[[torch.Tensor | None], torch.Tensor | None]:
    marks = vars(parameter)  # Not the parameter itself, which would then own a cycle.

    def scale(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        marks[USED] = True
        return gradient if losses == 1 else gradient / losses

    return scale


def _sliced_losses(model: nn.Module) -> int:
    """Return how many losses of one tensor-parallel group add up in a sliced weight's gradient."""
    styles = {
        name: _style(layer)
        for name, layer in tree.modules(model)
        if any(getattr(p, "_tp_mode", False) for p in layer._parameters.values())
    }
    found = set(styles.values())
    if None in found or len(found) > 1:
        odd = [name or "the model" for name, style in styles.items() if style is None] or styles
        raise NotImplementedError(
            f"Cannot tell how {', '.join(list(odd)[:4])} divide the batch among the "
            "tensor-parallel ranks, so the scale of their gradients is unknown. Use "
            "ColumnParallelLinear and RowParallelLinear either all with their defaults, or all "
            "with gather_input=False and all_reduce_output=True."
        )
    return bmt.config["tp_size"] if found == {"own batch"} else 1


def _style(layer: Any) -> str | None:
    """Return whether each tensor-parallel rank has its "own batch", or all the "same batch"."""
    if isinstance(layer, bmt.nn.ColumnParallelLinear):
        if not layer.gather_input:
            return "same batch"
        return None if layer.gather_output else "own batch"
    if isinstance(layer, bmt.nn.RowParallelLinear) and not layer.split_input:
        return "same batch" if layer.all_reduce_output else "own batch"
    return None


def finish_backward(model: nn.Module) -> None:
    LayerBlock.abandon_backward()
    blocks = _blocks(model)
    for block in blocks:
        # In a TransformerBlockList whose first layers are frozen, nothing closes the next one.
        if block._ready:
            block.release(2 if block._zero_level == 2 else 0)
    group.wait_for_loader()

    # A Block gives zeros to a weight that no rank used, and weight decay would then move it.
    parameters = _in_blocks(model)
    if parameters:
        world = group.named("comm")
        flags = [p.requires_grad and getattr(p, USED, False) for p in parameters]
        used = torch.tensor(flags, dtype=torch.int32, device=world.device)
        world.all_reduce(used, "max")
        for parameter, anywhere in zip(parameters, used.tolist(), strict=True):
            if not anywhere:
                parameter.grad = None


def finish_step(model: nn.Module) -> None:
    for parameter in _in_blocks(model):
        # A rank that holds none of a weight has no `.grad` by which to see it being cleared.
        if not parameter.numel():
            setattr(parameter, USED, False)
    group.publish()


def _in_blocks(model: nn.Module) -> list[torch.Tensor]:
    raws = (slot.raw for slot in tree.untied(tree.parameters(model)))
    return [raw for raw in raws if getattr(raw, "_in_block", False)]
