"""PEFT's files hold full tensors, also of the base model: biases and embeddings, if it says so."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check
from backendmap.integrations.peft.full_params import copy_unsharded
from backendmap.integrations.staging import stage_files
from backendmap.model import full_tensor, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.pipeline.pipeline import get_pipeline

_MODEL_CARD = "README.md"
_PIPELINE_ACTION = "save_pretrained() of a pipelined model"


def _persistent_refs(model: nn.Module) -> dict[str, ParamRef]:
    return {r.path: r for r in traversal.tensor_refs(model, aliases=True) if r.is_persistent}


def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Collective if it saves a sharded tensor: run PEFT's method on the full tensors."""
    names = ("safe_serialization", "selected_adapters", "save_embedding_layers", "is_main_process")
    options = dict(zip(names, args, strict=False)) | kwargs
    with _summon_prompt_encoder(model):
        kwargs["state_dict"] = _gather_saved_tensors(model, options)
        save = partial(type(model).save_pretrained, model)
        if not options.get("is_main_process", True) or os.path.isfile(save_directory):
            save(save_directory, *args, **kwargs)
            return
        # Several ranks may write to one folder, while another reads what it has written.
        with stage_files(folder := Path(save_directory)) as staged:
            if (folder / _MODEL_CARD).exists():
                shutil.copy(folder / _MODEL_CARD, staged)
            save(str(staged), *args, **kwargs)


@contextmanager
def _summon_prompt_encoder(model: Any) -> Iterator[None]:
    """Collective in a pipeline: give each rank the prompt's encoder, which PEFT calls to save."""
    encoder = model._modules.get("prompt_encoder")
    if encoder is None or get_pipeline(model) is None:
        yield
        return
    monitored_barrier(_PIPELINE_ACTION)
    model._modules["prompt_encoder"] = copy_unsharded(encoder, {})
    try:
        yield
    finally:
        model._modules["prompt_encoder"] = encoder


def _gather_saved_tensors(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict in which each tensor that PEFT will save is the full one."""
    refs = _persistent_refs(model)
    sharded = {name: ref for name, ref in refs.items() if ref.stored_piece()}
    given = options.get("state_dict")
    own = {name: ref.raw.detach() for name, ref in refs.items() if name not in sharded}
    state = dict(own if given is None else given)
    # Which ones it takes shows when it is given a placeholder for each that is not at hand.
    lacking = [
        name
        for name, ref in sharded.items()
        if given is None or (name in given and not _is_full(given[name], ref))
    ]
    state |= {name: torch.empty(refs[name].piece().shape, device="meta") for name in lacking}
    select = resolve_name("peft.utils.save_and_load:get_peft_model_state_dict")
    embeddings = options.get("save_embedding_layers", "auto")
    taken: set[int] = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for adapter in options.get("selected_adapters") or model.peft_config:
            if lacking and adapter in model.peft_config:
                found = select(model, dict(state), adapter, save_embedding_layers=embeddings)
                taken.update(map(id, found.values()))
    # VB-LoRA may save what it computes from its parameters, and not those.
    needed = [name for name in lacking if id(state[name]) in taken or ".vblora_" in name]
    if needed and given is not None:
        raise ValueError(
            f"The state_dict has one rank's shard of {needed[0]}, which the adapter's file needs "
            "in full. Leave state_dict out, or pass full_state_dict(model)."
        )
    hint = "The file needs a tensor that is sharded or on another stage, so save on every rank."
    groups = trainable.model_groups(model) if needed else []
    if needed and get_pipeline(model) is not None:
        monitored_barrier(_PIPELINE_ACTION)
    with collective_check(groups, "save_pretrained()", hint) as check:
        for name in needed:
            refs[name].check_not_meta()
        check.must_match = needed
    return state | {n: full_tensor.gather_full_tensor(refs[n].piece()).cpu() for n in needed}


def _is_full(value: Any, ref: ParamRef) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not hasattr(value, "device_mesh")
    return is_plain and tuple(value.shape) == tuple(ref.piece().shape)


def load_state_dict(
    model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    """Collective: load full tensors, as PEFT's files have them, on any backend."""
    if not traversal.backends_in(model):
        return type(model).load_state_dict(model, state_dict, strict=strict, assign=assign)
    # BMTrain's own loading passes over what was added to a Block.
    refs = _persistent_refs(model)
    full = {n: value for n, value in state_dict.items() if n in refs and _is_full(value, refs[n])}
    rest = {name: value for name, value in state_dict.items() if name not in full}
    for name in sorted(rest.keys() & refs.keys()):
        raise ValueError(
            f"{name}: expected the full shape {refs[name].piece().shape}, found "
            f"{tuple(rest[name].shape)}. Save with full_state_dict(model)."
        )
    result = nn.Module.load_state_dict(model, rest, strict=False, assign=assign)
    for name, value in full.items():
        ref = refs[name]
        if assign and ref.raw.is_meta and not ref.stored_piece():
            ref.replace(nn.Parameter(value, ref.raw.requires_grad) if ref.is_parameter else value)
        else:
            full_tensor.write_local_shard(ref, ref.piece(), value.detach())
    result.missing_keys[:] = [name for name in refs if name not in state_dict]
    if strict and (result.missing_keys or result.unexpected_keys):
        raise RuntimeError(f"Error(s) in loading state_dict for {type(model).__name__}: {result}")
    return result
