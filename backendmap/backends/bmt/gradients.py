"""Turns the gradient sums that BMTrain leaves in ``.grad`` into gradients of the mean loss."""

from __future__ import annotations

from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import bmtrain as bmt
import torch
from torch import nn

from backendmap import parallel_dims
from backendmap._compat.autograd import requiring_grad
from backendmap.backends.bmt import communicator, grad_accumulation, param_hooks
from backendmap.backends.bmt.block import BLOCK, LayerBlock
from backendmap.model import expert_shards
from backendmap.plugin import (
    Group,
    ParamRef,
    compare_and_max,
    named_wrapper_chains,
    parameter_refs,
    track,
    undo,
)

# For each model, the hooks in Blocks whose local shard is empty. Its next step resets their
# ``used`` flags, since they have no ``.grad`` that would show that the gradient was cleared.
_empty_shards: WeakKeyDictionary[nn.Module, list[param_hooks.GatherHook]] = WeakKeyDictionary()
_OWNER = "bmt"


def _find_blocks(model: nn.Module) -> list[Any]:
    return [
        w for _, chain in named_wrapper_chains(model) for w in chain if isinstance(w, bmt.Block)
    ]


def configure_grad_sync(model: nn.Module) -> dict[int, tuple[Group, ...]]:
    """Make BMTrain average gradients instead of summing them.

    Returns:
        By the id of each distributed parameter, the groups over which its gradient still needs an
        all-reduce.
    """
    refs = parameter_refs(model)
    # How many losses of one tensor-parallel group add up in a TP-sharded weight's gradient.
    tp_divisor = bmt.config["tp_size"] if _model_batch_style(refs) == "own batch" else 1
    tracked: set[int] = set()
    for block in _find_blocks(model):
        grad_accumulation.sync_requires_grad(block)
        grad_accumulation.track_block(block)
        tracked.update(id(info["parameter"]) for info in block._param_info)
    replica_groups: dict[int, tuple[Group, ...]] = {}
    for ref in refs:
        raw: Any = ref.raw
        if not isinstance(raw, bmt.DistributedParameter):
            remove_backward_guards(ref.layer)
            continue
        if raw._in_block and id(raw) not in tracked and BLOCK not in vars(ref.layer):
            raise ValueError(
                f"{ref.path} belongs to a Block around this module. Pass the entire model, and "
                "choose what to train with params=."
            )
        divisor = bmt.nccl.commCount(raw._zero_comm)
        replica_groups[id(raw)] = ()
        if raw._tp_mode and raw._tp_split_dim < 0:
            # Such as a row-parallel bias. BMTrain lets its replicas drift apart.
            replica_groups[id(raw)] = (communicator.get_communicator("tp_comm"),)
        elif raw._tp_mode:
            divisor *= tp_divisor
        elif ref._is_ep_sharded:
            divisor = round(divisor / expert_shards.gradient_scale(parallel_dims(ref.layer)))
        hook = param_hooks.get_gather_hook(raw)
        hook.name = ref.path
        if hook.grad_divisor is None:  # Also for a frozen one, which may be thawed.
            communicator.compute_wait_load_stream()
            hook.enable_averaging(divisor)
    return replica_groups


def tensor_parallel_size(model: nn.Module) -> int:
    """Return how many ranks get the same batch, by BMTrain's own tensor-parallel layers."""
    return bmt.config["tp_size"] if _model_batch_style(parameter_refs(model)) == "same batch" else 1


def _model_batch_style(refs: list[ParamRef]) -> str | None:
    """Return the batch style that all of BMTrain's own tensor-parallel layers use, or None."""
    styles = {
        ref.path.rpartition(".")[0]: _layer_batch_style(ref.layer)
        for ref in refs
        if getattr(ref.raw, "_tp_mode", False) and not ref.is_tp_sharded
    }
    found = set(styles.values())
    if None in found or len(found) > 1:
        unknown = [name or "the model" for name, style in styles.items() if style is None] or styles
        raise NotImplementedError(
            f"Cannot tell how {', '.join(list(unknown)[:4])} divide the batch among the "
            "tensor-parallel ranks, so the scale of their gradients is unknown. Use "
            "ColumnParallelLinear and RowParallelLinear either all with their defaults, or all "
            "with gather_input=False and all_reduce_output=True."
        )
    return next(iter(found), None)


def _layer_batch_style(layer: Any) -> str | None:
    """Return whether each tensor-parallel rank has its "own batch", or all the "same batch"."""
    if isinstance(layer, bmt.nn.ColumnParallelLinear):
        if not layer.gather_input:
            return "same batch"
        return None if layer.gather_output else "own batch"
    if isinstance(layer, bmt.nn.RowParallelLinear) and not layer.split_input:
        return "same batch" if layer.all_reduce_output else "own batch"
    return None


def finish_backward(model: nn.Module, *, has_units: bool) -> None:
    """Collective: close the Blocks, and check that the ranks gathered the same weights."""
    LayerBlock.abandon_backward()
    order = param_hooks.pop_gather_checksum()
    # Units compare their own gathers. Without tensor parallelism, any other needs all ranks.
    if has_units and order is None and bmt.config["tp_size"] == 1:
        communicator.compute_wait_load_stream()
        return
    for block in _find_blocks(model):
        # In a TransformerBlockList whose first layers are frozen, nothing closes the next one.
        if block._ready:
            block.release(2 if block._zero_level == 2 else 0)
    communicator.compute_wait_load_stream()

    hooks = {param: param_hooks.get_gather_hook(param) for param in _block_parameters(model)}
    _empty_shards[model] = [hook for param, hook in hooks.items() if not param.numel()]
    flags = [param.requires_grad and hook.used for param, hook in hooks.items()]
    local_flags = torch.tensor(flags, dtype=torch.int64, device="cpu")
    world = communicator.get_communicator("comm")
    is_same_order, used = compare_and_max(world, order or 0, local_flags)
    if not is_same_order:
        raise RuntimeError(
            "The ranks gathered different weights since the last step, so their outputs and "
            "gradients are mixed up. On BMTrain all ranks must run the same layers in the same "
            "order, except inside one Block."
        )
    # A Block gives zeros to a weight that no rank used, and weight decay would then move it.
    for parameter, is_used in zip(hooks, used.tolist(), strict=True):
        if not is_used:
            parameter.grad = None


def finish_step(model: nn.Module) -> None:
    """Reset the ``used`` flags of empty local shards, and order the next gather after the step."""
    for hook in _empty_shards.pop(model, ()):
        hook.used = False
    communicator.load_stream_wait_compute()


def after_params_change(model: nn.Module) -> None:
    """Update the Blocks and the backward guards after parameters are added, removed or frozen."""
    for block in _find_blocks(model):
        grad_accumulation.sync_requires_grad(block)
        grad_accumulation.track_block(block)
    forbid_unsynced_backward(model)


def _block_parameters(model: nn.Module) -> list[torch.Tensor]:
    """Return the parameters in Blocks, except those whose gradients a unit keeps right."""
    refs = (ref for ref in parameter_refs(model) if not _is_in_block_unit(ref.layer))
    raws = {id(raw := ref.raw): raw for ref in refs}.values()
    return [raw for raw in raws if getattr(raw, "_in_block", False)]


def _is_in_block_unit(layer: nn.Module) -> bool:
    return getattr(vars(layer).get(BLOCK), "_unit", None) is not None


def forbid_unsynced_backward(model: nn.Module) -> None:
    """Make a backward pass into unsharded adapter parameters raise, until ``optimizer()`` runs."""
    for _, (*_, layer) in named_wrapper_chains(model):
        remove_backward_guards(layer)
        if bmt.world_size() > 1 and _is_distributed_without_unit(layer):
            for parameter in (own for own in layer._parameters.values() if own is not None):
                if parameter.is_floating_point() and not _is_distributed(parameter):
                    with requiring_grad(parameter):
                        track(layer, parameter.register_hook(_raise_unsynced), owner=_OWNER)


def remove_backward_guards(layer: nn.Module) -> None:
    """Remove the layer's hooks from ``forbid_unsynced_backward``."""
    undo(layer, _OWNER)


def _is_distributed(parameter: object) -> bool:
    return isinstance(parameter, bmt.DistributedParameter)


def _is_distributed_without_unit(layer: nn.Module) -> bool:
    """A model that has units averages its replicated gradients as each backward pass ends."""
    has_adapter = any(ParamRef(name, layer, name).is_adapter for name in layer._parameters)
    names = layer._parameters if has_adapter else ["weight"]
    weight = next(filter(_is_distributed, map(layer._parameters.get, names)), None)
    if weight is None or _is_in_block_unit(layer):
        return False
    return param_hooks.get_gather_hook(weight).unit is None


def _raise_unsynced(_: object) -> NoReturn:
    raise RuntimeError(
        "An adapter was added after BMTrain sharded the model, so BMTrain does not reduce its "
        "gradients, and the ranks would drift apart. Make the optimizer with "
        "backendmap.optimizer(), after the adapter and before the first backward pass."
    )
