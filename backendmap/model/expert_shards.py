"""The tensors of experts, whose partition is over the axis "ep"."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from backendmap._compat.autograd import get_grad_hooks, requiring_grad
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import collectives
from backendmap.distributed.consensus import sample_checksum
from backendmap.distributed.parallel_dims import EXPERT_DP, ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef, to_local

_RUNS_EXPERTS, _IS_MEMBER = "_backendmap_runs_experts", "_backendmap_is_expert"


def keep_local(ref: ParamRef, like: DimPartition, dims: ParallelDims) -> None:
    """Replace a full tensor with this rank's rows of it, by a partition that is scaled to fit."""
    full, size = ref.raw, ref.raw.shape[0]
    ranges = tuple(
        tuple(range(each.start * size // like.size, each.stop * size // like.size) for each in own)
        for own in like.ranges
    )
    partition = DimPartition(size, ranges, "ep")
    local = partition.select(full.detach(), 0, dims.rank("ep"))
    local = local.clone(memory_format=torch.contiguous_format)
    ref.replace(nn.Parameter(local, full.requires_grad) if ref.is_parameter else local)
    state = module_state.ensure_state(ref.layer)
    state.dims, state.partitions[ref.name] = dims, (0, partition)


def place_like(ref: ParamRef, like: ParamRef) -> None:
    """Keep only this rank's experts of a new, full tensor, if ``ep`` has placed ``like``."""
    if like._is_ep_sharded:
        state = module_state.ensure_state(like.layer)
        assert state.dims is not None
        keep_local(ref, state.partitions[like.name][1], state.dims)


def mark_expert_layer(module: nn.Module) -> None:
    """Record that all ranks call the module, and that their experts compute within that call."""
    module_state.patch_attr(module, _RUNS_EXPERTS, True)


def mark_member(module: nn.Module) -> None:
    """Record that the module is one expert of a list, so only its own call runs on its rank."""
    module_state.patch_attr(module, _IS_MEMBER, True)


def is_member(module: nn.Module) -> bool:
    """Whether `mark_member` was given the module."""
    return _IS_MEMBER in vars(module)


def find_expert_layers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that `mark_expert_layer` was given."""
    return [module for _, module in traversal.named_modules(model) if _RUNS_EXPERTS in vars(module)]


def can_shard_further(ref: ParamRef) -> bool:
    """Whether a backend may shard this rank's experts of a parameter over their replicas.

    All ranks gather the same units, so each must hold a part of it. The answer is the same on all.
    """
    dims = module_state.get_dims(ref.layer)
    if dims is None or not (ref._is_ep_sharded and ref.is_parameter) or ref.is_adapter:
        return False
    _, partition = module_state.ensure_state(ref.layer).partitions[ref.name]
    return dims._count_expert_shards() > 1 and all(partition.ranges)


def get_replica_group(dims: ParallelDims) -> Group:
    """Return the ranks that hold the same experts as this one."""
    return dims.group(EXPERT_DP)


def gradient_scale(dims: ParallelDims) -> float:
    """Return the factor that makes the mean of an expert's gradients over its replicas true.

    Each replica sums over the tokens that it serves. Together they serve those of all dp and cp
    ranks, over which any other weight's gradient is averaged.
    """
    return dims.size(EXPERT_DP) / dims.size("dp", "cp")


def is_whole_on_replicas(ref: ParamRef) -> bool:
    """Whether the tensor belongs to experts, and no backend has sharded this rank's further."""
    return ref._is_ep_sharded and ref.backend_and_piece(tp_local=True)[1] is None


def compare_copies(model: nn.Module) -> ValueError | None:
    """Collective: return an error, on all ranks, if samples of two copies of an expert differ."""
    refs = [ref for ref in traversal.parameter_refs(model) if ref._is_ep_sharded]
    dims = module_state.get_dims(refs[0].layer) if refs else None
    if dims is None or dims.size(EXPERT_DP) == 1:
        return None
    whole: list[torch.Tensor] = []
    sharded: list[torch.Tensor] = []
    with no_torch_function_subclass():
        for ref in refs:
            stored = ref.piece().tensor
            (whole if is_whole_on_replicas(ref) else sharded).append(to_local(stored, stored))
        sent = torch.tensor([sample_checksum(whole), sample_checksum(sharded)], device="cpu")
    group, ep = dims._stage_control_group(), dims.size("ep")
    rows = collectives.all_gather_flat(sent, [2] * group.size, group).view(-1, 2).tolist()
    for rank, row in enumerate(rows):
        for column, step in enumerate([ep, ep * dims._count_expert_shards()]):
            if row[column] != rows[rank % step][column]:
                return ValueError(
                    f"Ranks {rank % step} and {rank} hold copies of the same experts, but their "
                    "weights differ. Set weights before parallelize(), or alike on all ranks, as "
                    "with load_full_state_dict()."
                )
    return None


def scale_gradients(param: torch.Tensor, dims: ParallelDims) -> None:
    """Have autograd multiply each new gradient of whole experts by `gradient_scale`. Idempotent."""
    hooks = (get_grad_hooks(param)[0] or {}).values()
    is_scaled = any(getattr(hook, "func", None) is _multiply for hook in hooks)
    if not is_scaled and (scale := gradient_scale(dims)) != 1:
        with requiring_grad(param):
            param.register_hook(partial(_multiply, scale))


def _multiply(scale: float, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient * scale
