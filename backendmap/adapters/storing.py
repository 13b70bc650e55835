"""``save`` and ``load``: an adapter as a folder in PEFT's format."""

from __future__ import annotations

import json
import os
from pathlib import Path

import torch
from torch import nn

from backendmap.adapters import adding, editing, peft
from backendmap.adapters.arrival import Arrival
from backendmap.adapters.terms import Bias, Lora, lora_of
from backendmap.files import durable, safetensors
from backendmap.files.safetensors import Entry, Header
from backendmap.files.source import Source
from backendmap.layers import additions, transfer, tree
from backendmap.layers.storage import Slot
from backendmap.runtime.agreement import agreement, fingerprint
from backendmap.runtime.attendance import roll_call
from backendmap.runtime.group import Group

_CURE = "Pass the same model and folder on every rank."


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Collective if the model is sharded: write its adapters, whole, to a folder.

    Any other weight that is trainable is written with them.
    """
    ranks = _ranks(model, path, "adapters.save")
    with agreement(ranks, "adapters.save()", _CURE) as intent:
        folder, layers = durable.path_of(path), editing.require_adapted(model)
        loras = {name: lora for name, layer in layers.items() if (lora := lora_of(layer))}
        slots = _saved_slots(model)
        for slot in slots.values():
            transfer.check_has_values(slot, slot.piece())
        own = [slot for slot in slots.values() if adding.is_bias(slot.name)]
        config = peft.config_of(
            dict(tree.modules(model)),
            loras,
            biases=bool(own),
            new_biases=any(slot.name in additions.names_on(slot.layer) for slot in own),
        )
        intent.detail = list(slots)
    wholes = {key: transfer.gather(slot.piece()).cpu() for key, slot in slots.items()}
    with agreement(ranks, "adapters.save()", _CURE):
        if all(group.rank == 0 for group in ranks):
            entries = [Entry(k, v.dtype, tuple(v.shape), v.detach) for k, v in wholes.items()]
            text = f"{json.dumps(config, indent=2)}\n".encode()
            durable.make_folder(folder)
            durable.replace(
                folder, {peft.WEIGHTS: safetensors.chunks_of(entries), peft.CONFIG: [text]}
            )


def _saved_slots(model: nn.Module) -> dict[str, Slot]:
    found = {}
    for slot in tree.untied(tree.tensors(model)):
        path, record = slot.path.rpartition(".")[0], additions.record_of(slot.layer)
        lora = lora_of(slot.layer)
        if lora and slot.name in Lora.names:
            found[peft.factor_key(path, slot.name, lora.is_lookup)] = slot
        elif (
            (slot.is_parameter and slot.piece().tensor.requires_grad)
            or (record and slot.name in record.originals)
            or (slot.name == "bias" and record and Bias() in record.additions.values())
        ):
            found[peft.base_key(path, slot.name, lora is not None)] = slot
    return found


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Collective if the model is sharded: load an adapter of ours or PEFT's; return the model.

    The adapter is added, unless the model has one of the same form. If anything is wrong,
    nothing is changed.
    """
    ranks = _ranks(model, path, "adapters.load")
    with agreement(ranks, "adapters.load()", _CURE) as intent:
        config, tensors = _read(durable.path_of(path))
        arrival = Arrival(model, config, tensors)
        intent.detail = config.table, [(key, fingerprint(v)) for key, v in tensors.items()]
    arrival.apply()
    return model


def _ranks(model: nn.Module, path: object, function: str) -> list[Group]:
    if isinstance(path, nn.Module):
        raise TypeError(f"The model comes first: {function}(model, path).")
    if ranks := editing.ranks_of(model):
        roll_call(f"{function}()")
    return ranks


def _read(folder: Path) -> tuple[peft.Config, dict[str, torch.Tensor]]:
    if not (folder / peft.CONFIG).is_file():
        raise FileNotFoundError(
            f"There is no {folder / peft.CONFIG}. Name a folder from adapters.save() or from "
            "PEFT's save_pretrained(); download one from the hub first."
        )
    config = peft.Config.read(folder / peft.CONFIG)
    if not (folder / peft.WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise ValueError(
            f"{folder} has its weights in a pickle, and loading opens none. Have PEFT save it "
            "again, with safe_serialization=True."
        )
    return config, {key: t.read() for key, t in Header(Source(folder / peft.WEIGHTS)).items()}
