"""``save`` and ``load``: an adapter as a folder in PEFT's format."""

from __future__ import annotations

import copy
import json
import os
from contextlib import ExitStack
from dataclasses import replace

from torch import nn

from backendmap.adapters import peft_format, trainable
from backendmap.adapters.load_planner import AdapterLoadPlan
from backendmap.adapters.peft_config import PeftConfig
from backendmap.adapters.renaming import convert_layers, rename_tensors
from backendmap.adapters.save_planner import AdapterSavePlan
from backendmap.checkpoint.formats import torch_zip
from backendmap.checkpoint.io import atomic, safetensors, visibility
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import FileReader, prefetch
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.checkpoint.retrying import retry_if_replaced
from backendmap.core import config_files
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath, as_path_or_url
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import Group

_HINT = "Pass the same model and folder on every rank."
# A key in the safetensors metadata, which PEFT ignores.
_TRAINED = "backendmap.trained"


def save(model: nn.Module, path: str | os.PathLike[str], adapter_name: str | None = None) -> None:
    """Collective if the model is sharded: save an adapter, as full tensors, in PEFT's format.

    Any other trainable weight is saved with it. An adapter with new biases or without a LoRA
    gets the type "BITFIT", which `load` reads and PEFT rejects.

    Args:
        model: a model with at least one adapter.
        path: the folder or URL for ``adapter_config.json`` and ``adapter_model.safetensors``. It
            is created if needed.
        adapter_name: which of the model's adapters; by default, the active one.

    Raises:
        ValueError: the model has no such adapter, a tensor to save is on the meta device, or the
            ranks' adapters differ.
        TypeError: ``path`` is not a path.
        NotImplementedError: a layer has both a LoRA and a copy that unties its weight.
        OSError: the folder cannot be written, or the store refuses or is down.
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
    write_adapter(model, path, _wait_for_ranks(model, path, "adapters.save"), adapter_name)


def write_adapter(
    model: nn.Module,
    path: str | os.PathLike[str],
    groups: list[Group],
    adapter_name: str | None = None,
) -> None:
    """Collective over ``groups``: do the work of `save`. Their first rank writes."""
    with collective_check(groups, "adapters.save()", _HINT) as check:
        folder = as_path_or_url(path)
        adapter_name = trainable.active_name(model) if adapter_name is None else adapter_name
        trainable.require_name(model, adapter_name)
        plan = AdapterSavePlan(model, adapter_name)
        check.must_match = adapter_name, list(plan.tensors)
    full_tensors = {key: each.gather() for key, each in plan.tensors.items()}
    with collective_check(groups, "adapters.save()", _HINT):
        if all(group.rank == 0 for group in groups):
            entries = [
                TensorEntry(k, v.dtype, tuple(v.shape), v.detach) for k, v in full_tensors.items()
            ]
            text = f"{json.dumps(plan.config, indent=2)}\n".encode()
            atomic.make_folder(folder)
            chunks = safetensors.iter_file_bytes(entries, {_TRAINED: json.dumps(plan.trained)})
            # An old config would load with the new weights, and scale them wrongly.
            old = folder / peft_format.CONFIG
            stale = [old] if old.exists() and not _holds(FileReader(old), text) else []
            atomic.replace_files(
                folder, {peft_format.WEIGHTS: chunks, peft_format.CONFIG: [text]}, stale
            )


def _holds(reader: FileReader, data: bytes) -> bool:
    return reader.size == len(data) and reader.read(0, len(data)) == data


def load(
    model: nn.Module, path: str | os.PathLike[str], adapter_name: str = "default"
) -> nn.Module:
    """Collective if the model is sharded: load an adapter from `save` or from PEFT, in place.

    The adapter is added to the model. If the model has one of this name, with the same layers and
    LoRA ranks, its values are replaced instead. If a check fails, nothing is changed.

    Args:
        model: the base model that the adapter was made for, on any backend.
        path: a folder or URL with ``adapter_config.json``, and ``adapter_model.safetensors`` or
            ``adapter_model.bin``. Nothing but tensors is built from the latter.
        adapter_name: its name in the model. The model's first adapter is active until
            `set_adapter`.

    Returns:
        The same model.

    Raises:
        FileNotFoundError: the folder has no ``adapter_config.json``.
        CheckpointError: the weights' file is missing, truncated or corrupt.
        KeyError: the adapter names a layer or a tensor that the model lacks.
        ValueError: the config or the name is invalid, a shape or a layer does not fit, the model
            has a different adapter of this name, or the ranks' adapters differ.
        TypeError: ``path`` is not a path, or a stored dtype cannot be cast.
        NotImplementedError: the adapter uses an unsupported option of PEFT, such as PiSSA, or needs
            a copy of a weight that cannot have one; or the model is wrapped in DDP or in a
            DeepSpeed engine.
        OSError: the store refuses or is down.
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
    with collective_check(groups, "adapters.load()", _HINT):
        trainable.check_name(adapter_name)
        folder = as_path_or_url(path)

    def make_plan() -> AdapterLoadPlan:
        with collective_check(groups, "adapters.load()", _HINT) as check, ExitStack() as stack:
            config, stored, trained = _read(folder, stack)
            stored, old_names = rename_tensors(model, stored)
            conversion = convert_layers(model, stored)
            old_names |= {new: old for old, new in conversion.renamed.items()}
            tensors = {key: tensor.read() for key, tensor in stored.items()}
            config = replace(config, old_names=old_names)
            plan = AdapterLoadPlan(model, config, tensors, trained, conversion, adapter_name)
            checksums = [(key, tensor_checksum(value)) for key, value in tensors.items()]
            check.must_match = adapter_name, config.table, checksums
        return plan

    plan = retry_if_replaced(folder / peft_format.WEIGHTS, make_plan, groups, "adapters.load()")
    plan.weights.compare()
    with collective_check(groups, "adapters.load()", _HINT):
        plan.finish()
    plan.apply()
    return model


def _wait_for_ranks(model: nn.Module, path: object, function: str) -> list[Group]:
    """Collective if the model is sharded: return its groups, once all ranks have arrived."""
    if isinstance(path, nn.Module):
        raise TypeError(f"The model comes first: {function}(model, path).")
    if groups := trainable.model_groups(model):
        monitored_barrier(f"{function}()")
    return groups


def _read(folder: AnyPath, stack: ExitStack) -> tuple[PeftConfig, dict[str, LazyTensor], set[str]]:
    """Open the config and the weights of one save. These can be read until ``stack`` closes."""
    file, pickled = folder / peft_format.WEIGHTS, folder / peft_format.PICKLED_WEIGHTS
    config_file, version = folder / peft_format.CONFIG, visibility.get_version(file)
    # A save that changes the config has none for a moment.
    deadline = visibility.new_deadline() if version else 0
    if not visibility.wait_for(config_file, config_file.exists, deadline):
        raise FileNotFoundError(
            f"There is no {config_file}. Name a folder from adapters.save() or "
            "from PEFT's save_pretrained(); download one from the hub first."
        )
    config = PeftConfig.read(config_file)
    is_pickled = version is None and pickled.exists()
    reader = FileReader(pickled if is_pickled else file)
    if visibility.get_version(file) != version:
        raise CheckpointError(f"{file} was replaced after its config was read. Load it again.")
    stack.enter_context(prefetch([(reader, 0, reader.size)]))
    stored, trained = (
        (_read_pickled(reader), set[str]()) if is_pickled else _read_safetensors(reader)
    )
    return config, {key: t for key, t in stored.items() if not config.is_redundant(key)}, trained


def _read_pickled(reader: FileReader) -> dict[str, LazyTensor]:
    stored = torch_zip.load(reader, 0, reader.size)
    if not isinstance(stored, dict) or not all(
        isinstance(key, str) and isinstance(value, LazyTensor) for key, value in stored.items()
    ):
        raise reader.corrupt("it is no dict of tensors by their names")
    # Tensors are told apart by their identity, and tied ones have the same.
    return {key: copy.copy(value) for key, value in stored.items()}


def _read_safetensors(reader: FileReader) -> tuple[dict[str, LazyTensor], set[str]]:
    header = Header(reader)
    try:
        trained = set(config_files.parse_json(header.metadata.get(_TRAINED, "[]")))
    except (RecursionError, TypeError, ValueError):
        raise reader.corrupt(f"its {_TRAINED} is no list of names") from None
    return dict(header.items()), trained
