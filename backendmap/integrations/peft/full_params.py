"""Showing PEFT the full parameters of a sharded module, to initialize from, merge into or copy."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from backendmap._compat.nn import remove_hooks
from backendmap.core.imports import ABSENT
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.model import full_tensor, module_state, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.tensor.wrappers import unsharded_attrs

HINT = "Add, merge and load the same adapters on every rank."

# PEFT's merge may call its unmerge, and the other way round.
_is_summoned = ContextVar("is_summoned", default=False)


@contextmanager
def summon_full_params(module: nn.Module, groups: Sequence[Group], action: str) -> Iterator[None]:
    """Collective: give a module its full parameters for a while, and keep rank 0's changes."""
    if _is_summoned.get():
        yield
        return
    by_tensor = list(traversal.refs_by_tensor(traversal.parameter_refs(module)).values())
    stored = [(refs, refs[0].raw, refs[0].stored_piece()) for refs in by_tensor]
    # A quantised weight stays as PEFT knows it.
    stored = [(refs, raw, piece) for refs, raw, piece in stored if not piece or not piece._codec]
    with collective_check(groups, action, HINT) as check:
        check.must_match = [(refs[0].path, refs[0].piece().shape) for refs, _, _ in stored]
    before = [_full_copy(refs[0]) for refs, _, _ in stored]
    token = _is_summoned.set(True)
    try:
        for (refs, raw, piece), full in zip(stored, before, strict=True):
            parameter = nn.Parameter(full.clone(), raw.requires_grad) if piece else raw
            for ref in refs:
                ref.replace(parameter)
        with collective_check(groups, action, HINT), ExitStack() as stack:
            for _, layer in list(traversal.named_modules(module)):
                attributes = unsharded_attrs(layer) | _gathered_copies(layer)
                stack.enter_context(module_state.replaced_attrs(layer, attributes))
            yield
        after = [refs[0].raw for refs, _, _ in stored]
        for (_, raw, _), value in zip(stored, after, strict=True):
            raw.requires_grad_(value.requires_grad)
    finally:
        _is_summoned.reset(token)
        for refs, raw, piece in stored:
            for ref in refs if piece else ():
                ref.replace(raw)
    _write_back([refs[0] for refs, _, _ in stored], before, after, groups)


def _gathered_copies(layer: nn.Module) -> dict[str, Any]:
    """Return what hides the copies that a forward pass has left in front of the parameters."""
    return dict.fromkeys(layer._parameters.keys() & vars(layer).keys(), ABSENT)


def _full_copy(ref: ParamRef) -> torch.Tensor:
    """Collective if the tensor is sharded: return a full copy of it."""
    piece = ref.piece()
    if piece.tensor.is_meta:
        return torch.empty(piece.shape, dtype=piece.dtype, device="meta")
    return full_tensor.gather_full_tensor(piece)


@torch.no_grad()
def _write_back(
    refs: list[ParamRef],
    before: list[torch.Tensor],
    after: list[torch.Tensor],
    groups: Sequence[Group],
) -> None:
    pairs = zip(before, after, strict=True)
    flags = [not old.is_meta and not torch.equal(old, new.to(old)) for old, new in pairs]
    changed = torch.tensor(flags, dtype=torch.int32, device="cpu")
    for group in groups:
        broadcast_(changed, group)
    for ref, value, is_changed in zip(refs, after, changed.tolist(), strict=True):
        if is_changed:
            for group in groups:
                broadcast_(value, group)
            if piece := ref.stored_piece():
                full_tensor.write_local_shard(ref, piece, value)


def copy_unsharded(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Collective: return the deep copy that one process would make of a parallelized module."""
    tensors: dict[int, Any] = {}
    for ref in traversal.unique_refs(traversal.tensor_refs(module)):
        full = _full_copy(ref)
        full = nn.Parameter(full, ref.raw.requires_grad) if ref.is_parameter else full
        tensors[id(ref.raw)] = memo[id(full)] = full
    chains = [chain for _, chain in traversal.named_wrapper_chains(module)]
    shells: dict[int, Any] = {}
    for chain in chains:
        shells |= dict.fromkeys(map(id, chain), object.__new__(type(chain[-1])))
    runtimes = traversal.get_runtimes(module)
    for *_, source in chains:
        shell, attributes = shells[id(source)], module_state.original_attrs(source)
        for name in ("__deepcopy__", *source._parameters):
            attributes.pop(name, None)
        vars(shell).update(
            {k: v.copy() if isinstance(v, dict) else v for k, v in attributes.items()}
        )
        for table in (shell._parameters, shell._buffers, shell._modules):
            table.update({k: tensors.get(id(v), shells.get(id(v), v)) for k, v in table.items()})
        remove_hooks(shell, ("backendmap.",))
        for runtime in runtimes:
            runtime.release(shell)
    return copy.deepcopy(shells[id(module)], memo)
