"""Writes to a sharded parameter. Most are local; those that mean the full tensor are not."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from backendmap._compat.pytree import tree_map_only
from backendmap.model import full_tensor, pp_shards
from backendmap.model.shard_info import Form, ShardInfo, get_info
from backendmap.model.shard_ops import get_tp_sharding, indexes_sharded_dim, op_names

_RANDOM_FILLS = op_names("""
    bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_ normal_ random_ uniform_
""")
_CONSTANT_FILLS = op_names("constant_ fill_ zero_")
_CURE = "Initialize the model before it is sharded, or set weights with write() or a checkpoint."


def can_fill_as_full(name: str, shard: torch.Tensor, *, is_init: bool) -> bool:
    """Whether the operation draws random values whose scale does not come from a local shape."""
    info = get_info(shard)
    if name not in _RANDOM_FILLS or info.is_copy:
        return False
    if info.form is Form.DTENSOR:
        return shard.shape == info.ref.piece().shape
    # The replicas of an expert may have different seeds.
    if is_init or info.ref._is_ep_sharded:
        return False
    if pp_shards.is_staged(info.ref):
        stored = info.ref.piece().tensor
        is_alike = (shard.shape, shard.stride()) == (stored.shape, stored.stride())
        return is_alike and info.form is not Form.UNKNOWN
    return info.form is Form.TP_SHARD


def fill_as_full(func: Any, args: Any, kwargs: dict[str, Any], shard: torch.Tensor) -> Any:
    """Draw the full tensor, as one process would, and keep this rank's shard of it."""
    info = get_info(shard)
    is_selected = info.form is Form.TP_SHARD and not pp_shards.is_staged(info.ref)
    shape = list(shard.shape if is_selected else info.ref.piece().shape)
    if is_selected:
        partition, group = get_tp_sharding(info)
        shape[info.dim] = partition.size
    full = torch.empty(shape, dtype=shard.dtype, device=shard.device)
    args, kwargs = tree_map_only(torch.Tensor, lambda t: full if t is shard else t, (args, kwargs))
    func(*args, **kwargs)
    with torch.no_grad():
        if is_selected:
            return shard.copy_(partition.select(full, info.dim, group.rank))
        return shard.copy_(full_tensor.shard_like(info.ref.piece(), full))


def check_write(name: str, args: Any, info: ShardInfo, *, is_init: bool) -> None:
    """Raise if a write would be lost, or would take the shard for the full tensor."""
    path = info.ref.path
    if info.is_copy:
        raise RuntimeError(
            f"{path} gives a gathered copy here, so a write to it would be lost. {_CURE}"
        )
    if info.is_indexed or (name == "__setitem__" and indexes_sharded_dim(args[1], args[0], info)):
        raise RuntimeError(
            f"An index into {path} would count from the start of this rank's shard, and each rank "
            f"would write to another place. {_CURE}"
        )
    is_random = name in _RANDOM_FILLS or (is_init and name not in _CONSTANT_FILLS)
    if is_random and info.form not in (Form.FULL, Form.DTENSOR):
        _refuse_init(path)


def check_size_query(info: ShardInfo) -> None:
    """Raise if an initializer asks for a size, by which it would skip another stage's weight."""
    if pp_shards.is_staged(info.ref):
        _refuse_init(info.ref.path)


def _refuse_init(path: str) -> NoReturn:
    raise RuntimeError(
        f"An initializer would take this rank's shard of {path} for all of it. {_CURE}"
    )
