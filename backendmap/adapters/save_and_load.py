"""``save`` and ``load``: an adapter as a folder in PEFT's format."""

from __future__ import annotations

import json
import os
from pathlib import Path

import torch
from torch import nn

from backendmap.adapters import inject, peft_format, trainable
from backendmap.adapters.layers import Bias, Lora, get_lora
from backendmap.adapters.load_planner import AdapterLoadPlan
from backendmap.checkpoint.io import atomic, safetensors
from backendmap.checkpoint.io.reader import FileReader
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.core import config_files
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import Group
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.storage import ParamRef

_HINT = "Pass the same model and folder on every rank."
# In the metadata of the weights' file, which PEFT passes over.
_TRAINED = "backendmap.trained"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Collective if the model is sharded: write its adapters, whole, to a folder.

    Any other weight that is trainable is written with them.
    """
    ranks = _ranks(model, path, "adapters.save")
    with collective_check(ranks, "adapters.save()", _HINT) as check:
        folder, layers = atomic.as_path(path), trainable.require_adapted(model)
        loras = {name: lora for name, layer in layers.items() if (lora := get_lora(layer))}
        refs = _saved_slots(model)
        for ref in refs.values():
            ref.check_not_meta()
        copied = _whole_layers(model, list(refs.values()))
        own = [s for s in refs.values() if inject.is_bias(s.name) and _layer_of(s) not in copied]
        config = peft_format.build_config(
            dict(traversal.named_modules(model)),
            loras,
            copied,
            biases=bool(own),
            new_biases=any(
                ref.name in adapter_state.adapter_parameter_names(ref.layer) for ref in own
            ),
        )
        check.must_match = list(refs)
        trained = [
            ref.path
            for ref in refs.values()
            if ref.piece().tensor.requires_grad and ref.name not in Lora.names
        ]
    wholes = {key: full_tensor.gather_full_tensor(ref.piece()).cpu() for key, ref in refs.items()}
    with collective_check(ranks, "adapters.save()", _HINT):
        if all(group.rank == 0 for group in ranks):
            entries = [TensorEntry(k, v.dtype, tuple(v.shape), v.detach) for k, v in wholes.items()]
            text = f"{json.dumps(config, indent=2)}\n".encode()
            atomic.make_folder(folder)
            chunks = safetensors.iter_file_bytes(entries, {_TRAINED: json.dumps(trained)})
            # An old config would load with the new weights, and scale them wrongly.
            old = folder / peft_format.CONFIG
            stale = [old] if old.is_file() and old.read_bytes() != text else []
            atomic.replace_files(
                folder, {peft_format.WEIGHTS: chunks, peft_format.CONFIG: [text]}, stale
            )


def _layer_of(ref: ParamRef) -> str:
    return ref.path.rpartition(".")[0]


def _whole_layers(model: nn.Module, saved: list[ParamRef]) -> list[str]:
    """Return the layers that PEFT may keep as copies, which it then trains and saves again."""
    named, paths = dict(traversal.named_modules(model, aliases=True)), {ref.path for ref in saved}
    every = traversal.tensor_refs(model, aliases=True)
    whole = {_layer_of(ref) for ref in saved if ref.is_parameter and ref.name == "weight"}
    whole -= {_layer_of(ref) for ref in every if ref.path not in paths}
    whole -= {_layer_of(ref) for tie in traversal.tied_refs(every) for ref in tie}
    whole = {
        n
        for n in whole
        if n and not named[n]._modules and not adapter_state.adapter_parameter_names(named[n])
    }
    # PEFT takes each module whose name ends so.
    return sorted(name for name in whole if all(n in whole for n in named if n.endswith(name)))


def _saved_slots(model: nn.Module) -> dict[str, ParamRef]:
    found = {}
    for ref in traversal.unique_refs(traversal.tensor_refs(model)):
        path, record = _layer_of(ref), adapter_state.get_adapter_state(ref.layer)
        lora = get_lora(ref.layer)
        if lora and ref.name in Lora.names:
            found[peft_format.lora_key(path, ref.name, lora.is_lookup)] = ref
        elif (
            (ref.is_parameter and ref.piece().tensor.requires_grad)
            or (record and ref.name in record.originals)
            or (ref.name == "bias" and record and Bias() in record.additions.values())
        ):
            found[peft_format.base_key(path, ref.name, lora is not None)] = ref
    return found


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Collective if the model is sharded: load an adapter of ours or PEFT's; return the model.

    The adapter is added, unless the model has one of the same form. If anything is wrong,
    nothing is changed.
    """
    ranks = _ranks(model, path, "adapters.load")
    with collective_check(ranks, "adapters.load()", _HINT) as check:
        config, tensors, trained = _read(atomic.as_path(path))
        arrival = AdapterLoadPlan(model, config, tensors, trained)
        check.must_match = config.table, [(key, tensor_checksum(v)) for key, v in tensors.items()]
    arrival.apply()
    return model


def _ranks(model: nn.Module, path: object, function: str) -> list[Group]:
    """Collective if the model is sharded: return its groups, once all ranks have come."""
    if isinstance(path, nn.Module):
        raise TypeError(f"The model comes first: {function}(model, path).")
    if ranks := trainable.model_groups(model):
        monitored_barrier(f"{function}()")
    return ranks


def _read(folder: Path) -> tuple[peft_format.PeftConfig, dict[str, torch.Tensor], set[str]]:
    if not (folder / peft_format.CONFIG).is_file():
        raise FileNotFoundError(
            f"There is no {folder / peft_format.CONFIG}. Name a folder from adapters.save() or from "
            "PEFT's save_pretrained(); download one from the hub first."
        )
    config = peft_format.PeftConfig.read(folder / peft_format.CONFIG)
    if not (folder / peft_format.WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise ValueError(
            f"{folder} has its weights in a pickle, and loading opens none. Have PEFT save it "
            "again, with safe_serialization=True."
        )
    header = Header(FileReader(folder / peft_format.WEIGHTS))
    try:
        trained = set(config_files.parse_json(header.metadata.get(_TRAINED, "[]")))
    except (RecursionError, TypeError, ValueError):
        raise header.source.corrupt(f"its {_TRAINED} is no list of names") from None
    return config, {key: t.read() for key, t in header.items() if not config.is_spare(key)}, trained
