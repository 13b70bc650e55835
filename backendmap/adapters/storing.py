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
from backendmap.core import documents
from backendmap.distributed.agreement import agreement, fingerprint
from backendmap.distributed.attendance import roll_call
from backendmap.distributed.group import Group
from backendmap.files import durable, safetensors
from backendmap.files.safetensors import Entry, Header
from backendmap.files.source import Source
from backendmap.model import additions, transfer, tree
from backendmap.model.storage import Slot

_CURE = "Pass the same model and folder on every rank."
# In the metadata of the weights' file, which PEFT passes over.
_TRAINED = "backendmap.trained"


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
        copied = _whole_layers(model, list(slots.values()))
        own = [s for s in slots.values() if adding.is_bias(s.name) and _layer_of(s) not in copied]
        config = peft.config_of(
            dict(tree.modules(model)),
            loras,
            copied,
            biases=bool(own),
            new_biases=any(slot.name in additions.names_on(slot.layer) for slot in own),
        )
        intent.detail = list(slots)
        trained = [
            slot.path
            for slot in slots.values()
            if slot.piece().tensor.requires_grad and slot.name not in Lora.names
        ]
    wholes = {key: transfer.gather(slot.piece()).cpu() for key, slot in slots.items()}
    with agreement(ranks, "adapters.save()", _CURE):
        if all(group.rank == 0 for group in ranks):
            entries = [Entry(k, v.dtype, tuple(v.shape), v.detach) for k, v in wholes.items()]
            text = f"{json.dumps(config, indent=2)}\n".encode()
            durable.make_folder(folder)
            chunks = safetensors.chunks_of(entries, {_TRAINED: json.dumps(trained)})
            # An old config would load with the new weights, and scale them wrongly.
            old = folder / peft.CONFIG
            stale = [old] if old.is_file() and old.read_bytes() != text else []
            durable.replace(folder, {peft.WEIGHTS: chunks, peft.CONFIG: [text]}, stale)


def _layer_of(slot: Slot) -> str:
    return slot.path.rpartition(".")[0]


def _whole_layers(model: nn.Module, saved: list[Slot]) -> list[str]:
    """Return the layers that PEFT may keep as copies, which it then trains and saves again."""
    named, paths = dict(tree.modules(model, aliases=True)), {slot.path for slot in saved}
    every = tree.tensors(model, aliases=True)
    whole = {_layer_of(slot) for slot in saved if slot.is_parameter and slot.name == "weight"}
    whole -= {_layer_of(slot) for slot in every if slot.path not in paths}
    whole -= {_layer_of(slot) for tie in tree.ties(every) for slot in tie}
    whole = {n for n in whole if n and not named[n]._modules and not additions.names_on(named[n])}
    # PEFT takes each module whose name ends so.
    return sorted(name for name in whole if all(n in whole for n in named if n.endswith(name)))


def _saved_slots(model: nn.Module) -> dict[str, Slot]:
    found = {}
    for slot in tree.untied(tree.tensors(model)):
        path, record = _layer_of(slot), additions.record_of(slot.layer)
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
        config, tensors, trained = _read(durable.path_of(path))
        arrival = Arrival(model, config, tensors, trained)
        intent.detail = config.table, [(key, fingerprint(v)) for key, v in tensors.items()]
    arrival.apply()
    return model


def _ranks(model: nn.Module, path: object, function: str) -> list[Group]:
    """Collective if the model is sharded: return its groups, once all ranks have come."""
    if isinstance(path, nn.Module):
        raise TypeError(f"The model comes first: {function}(model, path).")
    if ranks := editing.ranks_of(model):
        roll_call(f"{function}()")
    return ranks


def _read(folder: Path) -> tuple[peft.Config, dict[str, torch.Tensor], set[str]]:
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
    header = Header(Source(folder / peft.WEIGHTS))
    try:
        trained = set(documents.parse_json(header.metadata.get(_TRAINED, "[]")))
    except (RecursionError, TypeError, ValueError):
        raise header.source.corrupt(f"its {_TRAINED} is no list of names") from None
    return config, {key: t.read() for key, t in header.items() if not config.is_spare(key)}, trained
