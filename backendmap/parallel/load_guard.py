"""``load_state_dict`` on a parallelized model: it takes full tensors, or this rank's own shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.dtensor import is_dtensor, local_tensor
from backendmap.core import fqn
from backendmap.distributed.consensus import (
    CollectiveCall,
    collective_check,
    compare_calls,
    hash_repr,
)
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, pp_shards, sharded_param, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel import digests

_KINDS = {"tp": "tensor-parallel", "ep": "expert-parallel"}
_CURE = "Load each rank's own state dict on that rank, or the result of full_state_dict() on all."
_ALL_RANKS = "Loading into a parallelized model is collective, so do it on all ranks."


def guard_load_state_dict(model: nn.Module, dims: ParallelDims) -> None:
    """Hook a `LoadGuard` into each module that has parameters."""
    guard = LoadGuard(dims)
    for name, module in traversal.named_modules(model):
        if next(module.parameters(), None) is not None:
            module_state.track(
                module,
                module.register_state_dict_post_hook(partial(guard.after_save)),
                module.register_load_state_dict_pre_hook(partial(guard.before_load, name)),
                module.register_load_state_dict_post_hook(partial(guard.after_load, name)),
            )


def iter_is_full(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> Iterator[bool]:
    """Yield, for each tensor in ``state`` that is not whole here, whether it is whole there."""
    for ref in traversal.tensor_refs(model, aliases=True):
        value = state.get(prefix + ref.path)
        if isinstance(value, torch.Tensor) and (ref.is_tp_sharded or pp_shards.is_staged(ref)):
            global_shape = ref.piece().shape
            if global_shape != _local_shape(ref):
                yield value.shape == global_shape


def _local_shape(ref: ParamRef) -> tuple[int, ...]:
    return tuple((ref.backend_and_piece(tp_local=True)[1] or ref.raw).shape)


class LoadGuard:
    """Shards the full tensors of a state dict, and refuses the shards of another rank."""

    def __init__(self, dims: ParallelDims) -> None:
        self._dims = dims
        self._loading: str | None = None

    def after_save(self, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        """The ``state_dict`` hook, which records whose shards these are."""
        metadata |= {f"{axis}_rank": self._dims.rank(axis) for axis in _KINDS}

    def before_load(
        self,
        name: str,
        module: nn.Module,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        *_: Any,
    ) -> None:
        """Collective: the pre-hook. The outermost module's call covers those inside it."""
        outer = self._loading
        if outer is not None and name != outer and fqn.is_within(name, outer):
            return
        self._loading, error = None, None
        found = (
            (ref, prefix + ref.path, state.get(prefix + ref.path))
            for ref in traversal.tensor_refs(module, aliases=True)
        )
        given = [(ref, key, value) for ref, key, value in found if isinstance(value, torch.Tensor)]
        shards = [each for each in given if is_dtensor(each[2]) or self._is_tp_shard(*each[::2])]
        try:
            for ref, key, value in (each for each in given if pp_shards.is_staged(each[0])):
                self._check_stage(ref, key, value)
            for ref, key, value in (each for each in shards if each[0].is_tp_sharded):
                self._check_tp_shard(ref, key, value, metadata)
        except ValueError as raised:
            error = raised
        # A constant shard, such as a norm's, is rightly the same on all ranks.
        checksums = {
            key: checksum
            for _, key, value in shards
            if (
                checksum := digests.shard_checksum(
                    local_tensor(value) if is_dtensor(value) else value
                )
            )
        }
        call, group = CollectiveCall("load_state_dict()"), world_control_group()
        detail = hash_repr(checksums)
        is_same = compare_calls([group], call, "", error, order_hint=_ALL_RANKS, detail=detail)
        has_stages = self._dims.size("pp") > 1
        with collective_check([group] if has_stages else (), call.action, ""):
            if has_stages:
                is_same = compare_calls(
                    [self._dims._stage_control_group()], call, "", detail=detail
                )
            if is_same and checksums:
                raise ValueError(
                    f"All ranks were given the same shard of {next(iter(checksums))}, but each "
                    f"holds another part of it. {_CURE}"
                )
        state |= {key: self._shard(ref, value) for ref, key, value in given}
        self._loading = name

    def after_load(self, name: str, module: nn.Module, _: object) -> None:
        """The post-hook. With ``assign=True``, the parameters are new."""
        if name == self._loading:
            self._loading = None
            sharded_param.mark_tp_shards(traversal.parameter_refs(module))

    def _is_tp_shard(self, ref: ParamRef, value: torch.Tensor) -> bool:
        return ref.is_tp_sharded and value.shape != ref.piece().shape

    def _check_stage(self, ref: ParamRef, key: str, value: torch.Tensor) -> None:
        full, local = ref.piece().shape, _local_shape(ref)
        if value.shape not in (full, local) and not (value.numel() and ref.is_tp_sharded):
            cause = "" if value.numel() else ", as on a pipeline stage that lacks it"
            raise ValueError(
                f"{key}: expected the shape {full}, found {tuple(value.shape)}{cause}. {_CURE}"
            )

    def _check_tp_shard(self, ref: ParamRef, key: str, value: Any, metadata: Any) -> None:
        axis = "ep" if ref._is_ep_sharded else "tp"
        if (saved_by := metadata.get(f"{axis}_rank")) not in (None, self._dims.rank(axis)):
            raise ValueError(
                f"The state dict has the shard of {key} from {_KINDS[axis]} rank {saved_by}, and "
                f"this is rank {self._dims.rank(axis)}. {_CURE}"
            )
        if value.shape != _local_shape(ref):
            raise ValueError(
                f"{key}: expected the full shape {ref.piece().shape} or this rank's "
                f"{_local_shape(ref)}, found {tuple(value.shape)}. {_CURE}"
            )

    def _shard(self, ref: ParamRef, value: torch.Tensor) -> torch.Tensor:
        """Return the value as the module's own ``state_dict`` would hold it."""
        if is_dtensor(value):
            return value
        sharding = module_state.get_partition(ref.layer, ref.name)
        if pp_shards.is_absent(ref):
            value = value.new_empty(_local_shape(ref))
        elif sharding is not None and value.shape == ref.piece().shape:
            dim, partition = sharding
            value = partition.select(value.detach(), dim, self._dims.rank(partition.axis))
            value = value.clone(memory_format=torch.contiguous_format)
        if is_dtensor(stored := ref.piece().tensor) and value.shape == stored.shape:
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = stored.device_mesh, stored.placements
            return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
        return value
