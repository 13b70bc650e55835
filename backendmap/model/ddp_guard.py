"""Refusing DistributedDataParallel over ranks that hold different shards of a weight.

DDP's constructor would broadcast rank 0's shards over the others'. It calls no method of the
model that could refuse, and the model may lie anywhere inside the module that DDP is given. So
this uses torch's hook on the registration of submodules, which DDP passes before it communicates.
DeepSpeed's engine would do the same, but first calls a method of each module that has it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from backendmap._compat.c10d import ddp_delayed_parameters
from backendmap._compat.dtensor import is_dtensor
from backendmap.model import module_state, traversal
from backendmap.model.registration import RegistrationHook
from backendmap.model.storage import ParamRef

_DEEPSPEED_METHOD = "set_deepspeed_parallelism"
TRAINERS_HINT = (
    "Import Trainer from backendmap.integrations.transformers, TRL's trainers from "
    "backendmap.integrations.trl, Accelerator from backendmap.integrations.accelerate, or "
    "BackendMapStrategy from backendmap.integrations.lightning."
)
_guards: weakref.WeakSet[DDPGuard] = weakref.WeakSet()


class DDPGuard:
    """Protects one layer's shards, until it is removed or the layer is freed."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._hook = RegistrationHook(_check_ddp)
        _guards.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # So that a deep copy of the layer is protected too.
        return DDPGuard, (self._layer,)

    def remove(self) -> None:
        _guards.discard(self)
        self._hook.remove()

    def shards_that_differ(self, ranks: list[int]) -> Iterator[torch.Tensor]:
        """Yield the layer's shards, unless all of ``ranks`` hold the same ones."""
        dims = module_state.get_dims(self._layer)
        for ref in traversal.own_tensors("", self._layer):
            sharding = module_state.get_partition(ref.layer, ref.name)
            if dims and sharding and len({dims.rank(sharding[1].axis, of=r) for r in ranks}) > 1:
                yield ref.raw
            elif _is_backends_shard(ref) and (get_boxes := ref.piece().boxes):
                boxes = get_boxes()
                if any(boxes.get(rank) != boxes.get(ranks[0]) for rank in ranks):
                    yield ref.raw


def _is_backends_shard(ref: ParamRef) -> bool:
    """Whether a backend has sharded the tensor, and torch cannot see that as in a DTensor."""
    piece = None if is_dtensor(ref.raw) else ref.stored_piece()
    return piece is not None and piece._is_sharded


def guard_against_ddp(model: nn.Module) -> None:
    """Give each layer of the model that holds a shard a `DDPGuard`."""
    for name, layer in traversal.named_modules(model):
        module_state.undo(layer, module_state.DDP_GUARD)
        refs = traversal.own_tensors(name, layer)
        if any(ref.is_tp_sharded or _is_backends_shard(ref) for ref in refs):
            module_state.track(layer, DDPGuard(layer), owner=module_state.DDP_GUARD)
            # A backend's own model may be meant for an engine, as DeepSpeed's and Megatron's are.
            if module_state.get_dims(layer) is not None:
                refuse = partial(_refuse_deepspeed, name or "the model")
                module_state.patch_attr(layer, _DEEPSPEED_METHOD, refuse, module_state.DDP_GUARD)


def _refuse_deepspeed(name: str, *_: object) -> NoReturn:
    raise ValueError(
        "deepspeed.initialize() cannot take a model that parallelize() has sharded: its ranks hold "
        f"different shards of {name}, which it would overwrite with one rank's. For data "
        "parallelism, pass dp= to parallelize(), and use the model without DeepSpeed."
    )


def _check_ddp(ddp: nn.Module, name: str, model: nn.Module) -> None:
    if not isinstance(ddp, DistributedDataParallel) or name != "module":
        return
    ranks = dist.get_process_group_ranks(ddp.process_group)
    shards = {id(shard) for guard in _guards for shard in guard.shards_that_differ(ranks)}
    # DDP lists these as ignored, and broadcasts them all the same.
    delayed = set(map(id, ddp_delayed_parameters(ddp)))
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) in shards and (key not in ddp.parameters_to_ignore or id(tensor) in delayed):
            raise ValueError(
                f"DistributedDataParallel cannot wrap a sharded model: its ranks hold different "
                f"shards of {key}, which it would overwrite with those of rank {ranks[0]}. Use the "
                "model without DDP. For data parallelism, pass dp= to parallelize(), or after "
                f"convert() train with backendmap.optimizer(). In a trainer: {TRAINERS_HINT}"
            )
