"""Changing which parameters a model has and trains, whoever keeps them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from backendmap.adapters import hooks, resizing
from backendmap.adapters.terms import Bias
from backendmap.core.paths import is_a
from backendmap.distributed import session
from backendmap.distributed.group import Group
from backendmap.model import additions, cuts, transfer, tree
from backendmap.model.additions import Addition
from backendmap.model.description import logical_shape
from backendmap.model.storage import Slot
from backendmap.optim import gradients


def ranks_of(model: nn.Module) -> list[Group]:
    """Return the groups over which the model is split. A plain model has none."""
    marks = (cuts.mark_of(layer) for _, layer in tree.modules(model))
    groups = [group for mark in marks if mark for group in (mark.grid.tp, mark.grid.dp)]
    groups += [group for slot in tree.parameters(model) for group in slot.piece().axes]
    return [group for group in dict.fromkeys(groups) if group.size > 1]


def check(model: nn.Module) -> None:
    if any(is_a(m, "peft.tuners.tuners_utils.BaseTunerLayer") for _, m in tree.modules(model)):
        raise ValueError("The model has PEFT's layers. Call its merge_and_unload() or unload().")
    for runtime in gradients.runtimes_of(model):
        runtime.check_edit(model)


def finish(model: nn.Module) -> None:
    """Collective: let all that depends on the adapters see that they have changed."""
    resizing.renew(model)
    for runtime in gradients.runtimes_of(model):
        runtime.finish_edit(model)


def adapted(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that have a part of an adapter."""
    return {
        name: layer
        for name, layer in tree.modules(model)
        if (record := additions.record_of(layer))
        and (record.originals or any(a != Bias(is_merged=True) for a in record.additions.values()))
    }


def require_adapted(model: nn.Module) -> dict[str, nn.Module]:
    if layers := adapted(model):
        return layers
    raise ValueError("The model has no adapter. Add one with add_lora(), add_bitfit() or load().")


def weight_of(layer: nn.Module) -> Slot:
    return Slot("weight", layer, "weight")


def shape_of(layer: nn.Module) -> tuple[int, int]:
    slot = weight_of(layer)
    rows, columns = logical_shape(slot, slot.piece())
    return rows, columns


def attach(layer: nn.Module, kind: str, addition: Addition, values: Iterable[torch.Tensor]) -> None:
    piece = weight_of(layer).piece()
    # A sharded weight may rest elsewhere than it is computed with.
    is_here = not piece.axes and not piece.tensor.is_meta
    device = piece.tensor.device if is_here else session.device()
    record = additions.record(layer)
    record.additions[kind], record.shape = addition, shape_of(layer)
    with torch.inference_mode(False):
        for name, value in zip(addition.names, values, strict=True):
            additions.put_on(layer, name, nn.Parameter(value.to(device, copy=True)))
    hooks.install(layer)


def can_train(slot: Slot) -> bool:
    piece = slot.piece()
    return piece._codec is None and (piece.dtype.is_floating_point or piece.dtype.is_complex)


def set_trainable(slot: Slot, flag: bool) -> None:
    if can_train(slot):
        for tensor in (slot.raw, slot.piece().tensor):
            tensor.requires_grad_(flag)
            # An optimizer would step a frozen weight that has a gradient left.
            tensor.grad = tensor.grad if flag else None


def set_for_now(slots: list[Slot], flag: bool) -> None:
    """Set ``requires_grad`` until the adapters end."""
    for slot in slots:
        additions.record(slot.layer).flags.setdefault(slot.name, slot.piece().tensor.requires_grad)
    for slot in slots:
        set_trainable(slot, flag)


def freeze_base(model: nn.Module) -> None:
    """Only before the first adapter, so that what the user has thawed since then stays so."""
    if not adapted(model):
        set_for_now(tree.parameters(model), False)


def remember(slot: Slot) -> None:
    """Collective: keep a tensor's values, to put them back when the adapter is removed."""
    originals = additions.record(slot.layer).originals
    if slot.name not in originals:
        piece = slot.piece()
        is_hollow = piece.tensor.is_meta
        originals[slot.name] = (
            torch.empty(0, device="meta") if is_hollow else transfer.gather(piece).cpu()
        )
