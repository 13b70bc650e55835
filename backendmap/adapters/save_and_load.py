"""``save`` and ``load``: an adapter as a folder in PEFT's format."""

from __future__ import annotations

import json
import os
from pathlib import Path

import torch
from torch import nn

from backendmap.adapters import peft_format, trainable
from backendmap.adapters.layers import Bias, Lora, get_loras
from backendmap.adapters.load_planner import AdapterLoadPlan
from backendmap.adapters.renaming import convert_layers
from backendmap.adapters.targets import ModuleIndex, is_bias
from backendmap.checkpoint.io import atomic, safetensors
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import FileReader
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.core import config_files
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import Group
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.storage import ParamRef

_HINT = "Pass the same model and folder on every rank."
# A key in the safetensors metadata, which PEFT ignores.
_TRAINED = "backendmap.trained"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Collective if the model is sharded: save its adapters, as full tensors, in PEFT's format.

    Any other trainable weight is saved with them. An adapter with new biases or without a LoRA
    gets the type "BITFIT", which `load` reads and PEFT rejects.

    Args:
        model: a model with at least one adapter.
        path: the folder for ``adapter_config.json`` and ``adapter_model.safetensors``. It is
            created if needed.

    Raises:
        ValueError: the model has no adapter, a tensor to save is on the meta device, ``path`` is
            a URL, or the ranks' adapters differ.
        TypeError: ``path`` is not a path.
        OSError: the folder cannot be written.
        RuntimeError: not all ranks called `save`.

    Examples:
        ```python
        import os
        import torch
        from backendmap import adapters

        model = adapters.add_lora(torch.nn.Sequential(torch.nn.Linear(4, 3)), r=2)
        adapters.save(model, "adapter")
        assert sorted(os.listdir("adapter")) == ["adapter_config.json", "adapter_model.safetensors"]
        ```
    """
    write_adapter(model, path, _wait_for_ranks(model, path, "adapters.save"))


def write_adapter(model: nn.Module, path: str | os.PathLike[str], groups: list[Group]) -> None:
    """Collective over ``groups``: do the work of `save`. Their first rank writes."""
    with collective_check(groups, "adapters.save()", _HINT) as check:
        folder = atomic.as_path(path)
        trainable.require_adapted(model)
        refs = _refs_to_save(model)
        for ref in refs.values():
            ref.check_not_meta()
        modules_to_save = _modules_to_save(model, list(refs.values()))
        biases = [
            ref
            for ref in refs.values()
            if is_bias(ref.name) and _layer_name(ref) not in modules_to_save
        ]
        config = peft_format.build_config(
            dict(traversal.named_modules(model)),
            modules_to_save,
            has_experts=bool(ModuleIndex(model).fused_experts()),
            biases=bool(biases),
            new_biases=any(
                ref.name in adapter_state.adapter_parameter_names(ref.layer) for ref in biases
            ),
        )
        check.must_match = list(refs)
        trained = [
            ref.path
            for ref in refs.values()
            if ref.piece().tensor.requires_grad and not _is_factor(ref)
        ]
    full_tensors = {key: _gather(key, ref) for key, ref in refs.items()}
    with collective_check(groups, "adapters.save()", _HINT):
        if all(group.rank == 0 for group in groups):
            entries = [
                TensorEntry(k, v.dtype, tuple(v.shape), v.detach) for k, v in full_tensors.items()
            ]
            text = f"{json.dumps(config, indent=2)}\n".encode()
            atomic.make_folder(folder)
            chunks = safetensors.iter_file_bytes(entries, {_TRAINED: json.dumps(trained)})
            # An old config would load with the new weights, and scale them wrongly.
            old = folder / peft_format.CONFIG
            stale = [old] if old.is_file() and old.read_bytes() != text else []
            atomic.replace_files(
                folder, {peft_format.WEIGHTS: chunks, peft_format.CONFIG: [text]}, stale
            )


def _is_factor(ref: ParamRef) -> bool:
    return any(ref.name in lora.names for lora in get_loras(ref.layer))


def _gather(key: str, ref: ParamRef) -> torch.Tensor:
    """Collective if the tensor is sharded: return it as the file has it."""
    full = full_tensor.gather_full_tensor(ref.piece()).cpu()
    name = peft_format.parse_key(key)[1]
    return peft_format.flatten_factor(name, full).contiguous() if _is_factor(ref) else full


def _layer_name(ref: ParamRef) -> str:
    return ref.path.rpartition(".")[0]


def _modules_to_save(model: nn.Module, saved: list[ParamRef]) -> list[str]:
    """Return the layers that PEFT may keep as copies, which it then trains and saves again."""
    named, paths = dict(traversal.named_modules(model, aliases=True)), {ref.path for ref in saved}
    all_refs = traversal.tensor_refs(model, aliases=True)
    complete = {_layer_name(ref) for ref in saved if ref.is_parameter and ref.name == "weight"}
    complete -= {_layer_name(ref) for ref in all_refs if ref.path not in paths}
    complete -= {_layer_name(ref) for tie in traversal.tied_refs(all_refs) for ref in tie}
    complete = {
        n
        for n in complete
        if n and not named[n]._modules and not adapter_state.adapter_parameter_names(named[n])
    }
    # PEFT matches these names as suffixes.
    return sorted(
        name for name in complete if all(n in complete for n in named if n.endswith(name))
    )


def _refs_to_save(model: nn.Module) -> dict[str, ParamRef]:
    """Return the tensors of the adapter, by their keys in PEFT's format."""
    refs, named = {}, dict(traversal.named_modules(model))
    for ref in traversal.unique_refs(traversal.tensor_refs(model)):
        path = peft_format.wrapper_path(_layer_name(ref), named)
        state, loras = adapter_state.get_adapter_state(ref.layer), get_loras(ref.layer)
        # Only the depth tells which parameter a LoRA is for: PEFT wraps the first innermost.
        for depth, lora in enumerate(reversed(loras)):
            if ref.name in lora.names:
                name = Lora.names[lora.names.index(ref.name)]
                is_embedding = isinstance(lora, Lora) and lora.is_lookup
                refs[peft_format.lora_key(peft_format.nest(path, depth), name, is_embedding)] = ref
        if not _is_factor(ref) and (
            (ref.is_parameter and ref.piece().tensor.requires_grad)
            or (state and ref.name in state.originals)
            or (ref.name == "bias" and state and Bias() in state.additions.values())
        ):
            inner = peft_format.nest(path, len(loras))
            refs[peft_format.PREFIX + traversal.join_name(inner, ref.name)] = ref
    return refs


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Collective if the model is sharded: load an adapter from `save` or from PEFT, in place.

    The adapter is added to the model. If the model has one with the same layers and LoRA ranks,
    its values are replaced instead. If a check fails, nothing is changed.

    Args:
        model: the base model that the adapter was made for, on any backend.
        path: a local folder with ``adapter_config.json`` and ``adapter_model.safetensors``.

    Returns:
        The same model.

    Raises:
        FileNotFoundError: the folder has no ``adapter_config.json``.
        CheckpointError: the weights' file is missing, truncated or corrupt.
        KeyError: the adapter names a layer or a tensor that the model lacks.
        ValueError: the config is invalid, the weights are in a pickle, a shape or a layer does
            not fit, the model has a different adapter, or the ranks' adapters differ.
        TypeError: ``path`` is not a path, or a stored dtype cannot be cast.
        NotImplementedError: the adapter uses an unsupported option of PEFT, such as DoRA, or
            unties weights that the model ties; or the model is wrapped in DDP or in a DeepSpeed
            engine.
        RuntimeError: not all ranks called `load`.

    Examples:
        ```python
        import torch
        from backendmap import adapters

        source = adapters.add_lora(torch.nn.Sequential(torch.nn.Linear(4, 3)), r=2)
        adapters.save(source, "adapter")

        model = adapters.load(torch.nn.Sequential(torch.nn.Linear(4, 3)), "adapter")
        assert torch.equal(model[0].lora_A, source[0].lora_A)
        ```
    """
    groups = _wait_for_ranks(model, path, "adapters.load")
    with collective_check(groups, "adapters.load()", _HINT) as check:
        config, stored, trained = _read(atomic.as_path(path))
        tensors = {key: tensor.read() for key, tensor in stored.items()}
        plan = AdapterLoadPlan(model, config, tensors, trained, convert_layers(model, stored))
        check.must_match = config.table, [(key, tensor_checksum(v)) for key, v in tensors.items()]
    plan.apply()
    return model


def _wait_for_ranks(model: nn.Module, path: object, function: str) -> list[Group]:
    """Collective if the model is sharded: return its groups, once all ranks have arrived."""
    if isinstance(path, nn.Module):
        raise TypeError(f"The model comes first: {function}(model, path).")
    if groups := trainable.model_groups(model):
        monitored_barrier(f"{function}()")
    return groups


def _read(folder: Path) -> tuple[peft_format.PeftConfig, dict[str, LazyTensor], set[str]]:
    if not (folder / peft_format.CONFIG).is_file():
        raise FileNotFoundError(
            f"There is no {folder / peft_format.CONFIG}. Name a folder from adapters.save() or "
            "from PEFT's save_pretrained(); download one from the hub first."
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
        raise header.reader.corrupt(f"its {_TRAINED} is no list of names") from None
    return (
        config,
        {key: t for key, t in header.items() if not config.is_redundant(key)},
        trained,
    )
