"""Applies, inspects and removes FSDP2.

FSDP2 swaps a layer's parameter for a gathered copy, which may outlast the forward pass.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from backendmap import world_size
from backendmap._compat import fsdp as fsdp_state
from backendmap._compat.fsdp import is_managed
from backendmap.backends.hf.fsdp_arguments import write_back_arguments
from backendmap.model import expert_shards
from backendmap.plugin import (
    GradReducer,
    ParamRef,
    find_repeated_layers,
    named_wrapper_chains,
    parameter_refs,
    track,
    undo,
)

# For each layer and name, the FSDP parameter group and the index in it; None for a parameter that
# came after ``fully_shard``. Weak on both sides, because a parameter group refers to its layers.
_groups: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[weakref.ref[Any], int] | None]]
_groups = weakref.WeakKeyDictionary()
_OWNER, _ARGUMENTS = "hf", "hf arguments"


def shard_experts(model: nn.Module, mesh: Any, divisor: int) -> None:
    """Apply ``fully_shard`` to each module of fused experts, over the replicas of this rank's.

    The sum of their gradients is divided by ``divisor``.
    """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    for module in expert_shards.find_expert_layers(model):
        refs = [ref for ref in parameter_refs(module) if not ref.is_adapter]
        if module is model or not refs or not all(map(expert_shards.can_shard_further, refs)):
            continue
        # Another stage's experts are empty, which FSDP2 can shard only along dimension 0.
        placements = {
            id(ref.raw): Shard(_find_even_dim(ref, mesh.size(-1)) if len(ref.raw) else 0)
            for ref in refs
        }
        unit = fully_shard(
            module,
            mesh=mesh,
            shard_placement_fn=lambda param, found=placements: found[id(param)],  # type: ignore[misc]
            ignored_params={p for p in module.parameters() if id(p) not in placements},
        )
        unit.set_gradient_divide_factor(divisor)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum.


def get_held_placements(ref: ParamRef, tensor: Any) -> tuple[Any, ...]:
    """Return the placements that a DTensor has on the pipeline stages that hold its weight."""
    from torch.distributed.tensor import Shard

    if not ref._is_ep_sharded or tensor.shape[0]:
        return tensor.placements
    return *tensor.placements[:-1], Shard(_find_even_dim(ref, tensor.device_mesh.size(-1)))


def _find_even_dim(ref: ParamRef, ranks: int) -> int:
    """Return the first dimension that is sharded without padding on all ranks, or else 0."""
    shapes = {ref.shape_on_rank(ref.raw.shape, rank) for rank in range(world_size())}
    by_dim = enumerate(zip(*shapes, strict=True))
    return next((dim for dim, sizes in by_dim if not any(size % ranks for size in sizes)), 0)


def apply_fsdp(model: nn.Module, mesh: Any) -> None:
    """Apply ``fully_shard`` to each repeated layer, and then to the root module."""
    from torch.distributed.fsdp import fully_shard

    # FSDP2 refuses scalars. They stay replicated, as adapters do, which can then be removed.
    ignored: set[Any] = {ref.raw for ref in parameter_refs(model) if not ref.piece().shape}
    # So do quantised layers, whose code casts the bias in place.
    quantized = {ref.layer for ref in parameter_refs(model) if ref.piece()._codec is not None}
    ignored |= {parameter for layer in quantized for parameter in layer.parameters()}
    # The experts that `shard_experts` has left are whole on each of their replicas.
    ignored |= {ref.raw for ref in parameter_refs(model) if ref._is_ep_sharded}
    added: set[Any] = {ref.raw for ref in parameter_refs(model) if ref.is_adapter}
    for layer in [
        *(container._modules[key] for container, key in find_repeated_layers(model)),
        model,
    ]:
        fully_shard(layer, mesh=mesh, ignored_params=ignored | added)
        track(layer, *write_back_arguments(layer), owner=_ARGUMENTS)
    if added:
        after_params_change(model)


def find_param(layer: nn.Module, name: str) -> tuple[Any, nn.Parameter] | None:
    """Return the FSDP parameter group of a layer's weight, and the shard that it keeps."""
    if not is_managed(layer):
        return None
    if name not in _groups.get(layer, {}):
        _index_params()
    found = _groups.get(layer, {}).get(name)
    if found is None or (group := found[0]()) is None:
        return None
    return group, fsdp_state.sharded_param(group, found[1])


def _index_params() -> None:
    """Record the FSDP parameter group of every parameter that FSDP2 manages."""
    # A layer has no link to the module that was sharded; torch's table of those is the only way.
    for layer, name, group, index in fsdp_state.iter_params():
        _groups.setdefault(layer, {})[name] = weakref.ref(group), index


def reshard(layer: nn.Module, name: str) -> None:
    """Drop the gathered copy of a weight, if there is one. Does not communicate."""
    if (found := find_param(layer, name)) is None:
        return
    # A prefetch holds a copy too, and so does reshard_after_forward with a number of ranks.
    found[0].wait_for_unshard()
    if not found[0].is_sharded:
        found[0].reshard()


def after_params_change(model: nn.Module) -> None:
    """Make FSDP2 forget removed parameters, and average the gradients of added ones."""
    layers = [chain[-1] for _, chain in named_wrapper_chains(model) if is_managed(chain[-1])]
    if not layers:
        return
    _index_params()
    for layer in layers:
        undo(layer, _OWNER)
        known = _groups.setdefault(layer, {})
        for name in [name for name in known if layer._parameters.get(name) is None]:
            if (found := known.pop(name)) and (group := found[0]()) is not None:
                fsdp_state.detach_param(group, found[1])
    reducer, added = GradReducer(layers[0]), []
    for ref in parameter_refs(model):
        is_managed_adapter = ref.is_adapter and is_managed(ref.layer)
        if is_managed_adapter and _groups[ref.layer].setdefault(ref.name) is None:
            track(ref.layer, reducer, owner=_OWNER)
            added.append(ref.raw)
    reducer._watch_while_alive(added)


def remove_fsdp(module: nn.Module) -> None:
    """Remove FSDP2's class and state from a module."""
    if is_managed(module):
        fsdp_state.remove_state(module)
        _groups.pop(module, None)
        undo(module, _OWNER)
        undo(module, _ARGUMENTS)
