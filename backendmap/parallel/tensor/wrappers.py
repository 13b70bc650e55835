"""Running code that was written for a full layer, such as an adapter's wrapper, on a sharded one.

Its parameters stay whole on every rank, and get their full gradients.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap._compat.compile import dynamo_disable
from backendmap.core import dispatch
from backendmap.core.imports import ABSENT
from backendmap.distributed import autograd, partition
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.sharded_param import local_shards
from backendmap.parallel.multihead.attention import ParallelAttention
from backendmap.parallel.sequence.tensor import full_tensor
from backendmap.parallel.tensor.styles import ParallelStyle, ReplicatedNorm
from backendmap.parallel.tensor.tp_region import TPRegion


@dataclass(frozen=True, eq=False)
class Role:
    """What tensor parallelism makes of a module's input and output.

    Attributes:
        inputs: the partition of its input features, if it may be given only this rank's.
        outputs: the partition of its output features, if it returns only this rank's.
        is_partial: whether its input is inside a block, so that each rank finds a part of the
            gradient of what it replicates.
        region: the block that it is a column or the row of.
    """

    path: str
    group: Group
    inputs: DimPartition | None = None
    outputs: DimPartition | None = None
    is_partial: bool = False
    region: TPRegion | None = None

    def is_local_input(self, x: torch.Tensor) -> bool:
        """Whether ``x`` holds only this rank's features."""
        return self.inputs is not None and x.shape[-1] != self.inputs.size

    def shared_rng(self, device: torch.device) -> AbstractContextManager[None]:
        """Return a context in which all ranks draw the random numbers that one process would."""
        if self.region is None:
            return nullcontext()
        return self.region._rng_tracker.shared(device, self.path)


class Roles:
    """Finds the `Role` of a parallelized model's modules. Never communicates."""

    def __init__(self, model: nn.Module) -> None:
        self._regions = {
            entry: module
            for _, module in traversal.named_modules(model)
            if (state := module_state.get_state(module))
            for entry in state.undo_log.get(module_state.PARALLELIZE, ())
            if isinstance(entry, TPRegion)
        }
        self._shared = {m: region for region in self._regions for m, _ in region._replicated_params}

    def get(self, path: str, module: nn.Module, *, is_copied: bool) -> Role | None:
        """Return a module's role, or None if it computes as in one process.

        Args:
            is_copied: whether a full copy is to run in its place, and not a wrapper around it.

        Raises:
            NotImplementedError: the module's inputs or outputs are sharded in an unknown way.
        """
        if role := _get_layer_role(path, module):
            return role
        modules = [each for _, each in traversal.named_modules(module)]
        regions = [region for region, owner in self._regions.items() if owner in modules]
        sharded = [each for each in modules if _is_changed(each)]
        inside = {m for r in regions for _, m in traversal.named_modules(self._regions[r])}
        is_whole = is_copied and not any(region._arguments for region in regions)
        for each in sharded:
            role = _get_layer_role(path, each)
            if role is not None and role.region is not None:
                is_whole &= role.region in regions
            elif role is None or role.inputs or role.outputs or role.is_partial:
                is_whole &= each in inside
        if sharded and not is_whole:
            raise NotImplementedError(f"{path} is a part of a tensor-parallel block")
        shared = (self._shared[each] for each in modules if each in self._shared)
        region = next((region for region in shared if region not in regions), None)
        return None if region is None else Role(path, region._group, is_partial=True)


def _is_changed(module: nn.Module) -> bool:
    """Whether the module has a tensor-parallel shard, or exchanges its input or output."""
    state, forward = module_state.get_state(module), vars(module).get("forward")
    is_exchanging = isinstance(forward, FullForward) and not forward.role.is_partial
    return bool(state and state.partitions) or isinstance(forward, ParallelStyle) or is_exchanging


def _get_layer_role(path: str, layer: nn.Module) -> Role | None:
    style = vars(layer).get("forward")
    if isinstance(style, FullForward):
        return style.role
    if isinstance(style, ParallelAttention):
        return Role(path, style.group)
    if isinstance(style, ParallelStyle):
        is_norm = isinstance(style, ReplicatedNorm)
        inputs = style._partition if is_norm or style._takes_sharded_input else None
        outputs = style._partition if is_norm or style._is_column else None
        return Role(path, style.group, inputs, outputs, style._is_chained, style._region)
    sharding, dims = module_state.get_partition(layer, "weight"), module_state.get_dims(layer)
    if dims and sharding and sharding[0] == 1 and dispatch.kind_of(layer) == "embedding":
        # Such as T5's bias of each head.
        return Role(path, dims.group("tp"), outputs=sharding[1], is_partial=True)
    return None


def unsharded_attrs(layer: nn.Module) -> dict[str, Any]:
    """Return the attributes with which a sharded layer computes on its full weight."""
    if not _is_changed(layer):
        return {}
    original = module_state.original_attrs(layer)
    return {name: original.get(name, ABSENT) for name in ("forward", "padding_idx")}


class FullForward:
    """Replaces a module's ``forward``, so that it runs on full inputs and weights on every rank.

    This suits any code, but each call gathers the weights, and all ranks do all the arithmetic.

    Args:
        module: a wrapper, or a full copy of a sharded module.
        layer: the sharded layer that a wrapper calls.
    """

    def __init__(self, module: nn.Module, role: Role, layer: nn.Module | None = None) -> None:
        self.module, self.role, self.layer = module, role, layer

    @dynamo_disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        role, region = self.role, self.role.region
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        if region is not None and role.inputs is not None:
            region.leave(x)
        elif region is not None:
            region.open(x.device)
        if role.inputs is not None and role.is_local_input(x):
            x = autograd.gather_from_tp_region(x, role.inputs, role.group)
            args, kwargs = ((x, *args[1:]), kwargs) if args else ((x,), {})
        with role.shared_rng(role.group.device), self._full_parameters():
            output = type(self.module).forward(self.module, *args, **kwargs)
        if role.outputs is None:
            return output
        if role.is_partial:
            output = role.outputs.select(output, -1, role.group.rank)
        else:
            output = autograd.scatter_to_tp_region(output, role.outputs, -1, role.group)
        return output.clone(memory_format=torch.contiguous_format)

    @contextmanager
    def _full_parameters(self) -> Iterator[None]:
        """Collective: show the layer's full weights, and make partial gradients add up."""
        role, layer = self.role, self.layer
        wrapped = [] if layer is None else list(layer.modules())
        own = [each for each in self.module.modules() if each not in wrapped]
        with ExitStack() as stack:
            if layer is not None and _is_changed(layer):
                attributes = unsharded_attrs(layer) | self._gather(layer, layer._parameters)
                stack.enter_context(module_state.replaced_attrs(layer, attributes))
            for module in own if role.is_partial else ():
                aliases = self._gather(module, module._parameters)
                stack.enter_context(module_state.replaced_attrs(module, aliases))
            yield

    def _gather(self, module: nn.Module, names: Iterable[str]) -> dict[str, torch.Tensor]:
        found, group = {}, self.role.group
        for name in (name for name in names if module._parameters[name] is not None):
            # The block's own alias would sum a gradient that is complete already.
            with module_state.replaced_attrs(module, {name: ABSENT}), local_shards(module):
                value = getattr(module, name)
                if sharding := module_state.get_partition(module, name):
                    maps = (partition.all_gather, partition.split)
                    fwd, bwd = (partial(each, sharding[1], sharding[0], group) for each in maps)
                    value = autograd.linear_map(value, fwd, bwd)
            found[name] = (
                autograd.copy_to_tp_region(value, group) if self.role.is_partial else value
            )
        return found


def shard_lora(role: Role, dropout: nn.Module, lora_a: nn.Module, lora_b: nn.Module) -> None:
    """Make ``lora_b(lora_a(dropout(x)))`` fit a sharded linear, by slicing the whole factors."""
    if role.inputs is not None or role.is_partial:
        module_state.patch_attr(lora_a, "forward", partial(_lora_a, role, lora_a))
    if role.outputs is not None:
        module_state.patch_attr(lora_b, "forward", partial(_lora_b, role, lora_b))
    if not isinstance(dropout, nn.Identity):
        module_state.patch_attr(dropout, "forward", partial(_lora_dropout, role, dropout))
    region = role.region if role.inputs is None and not role.is_partial else None
    if region is not None and region.has_sequence_parallel():
        for module in (dropout, lora_a):
            module_state.wrap_method(module, "forward", partial(_call_before_block, region))


@dynamo_disable
def _call_before_block(region: TPRegion, forward: Any, x: torch.Tensor) -> torch.Tensor:
    """Run what a column's adapter does to the block's input, on this rank's tokens."""
    with region.paused():
        return forward(x)


def _lora_a(role: Role, factor: Any, x: torch.Tensor) -> torch.Tensor:
    weight = factor.weight
    if role.is_partial:
        return functional.linear(x, autograd.copy_to_tp_region(weight, role.group))
    if role.inputs is None or not role.is_local_input(x):
        return functional.linear(x, weight)
    weight = autograd.scatter_to_tp_region(weight, role.inputs, 1, role.group)
    return autograd.reduce_from_tp_region(functional.linear(x, weight), role.group)


def _lora_b(role: Role, factor: Any, x: torch.Tensor) -> torch.Tensor:
    assert role.outputs is not None
    weight, bias = (
        None if full is None else autograd.scatter_to_tp_region(full, role.outputs, 0, role.group)
        for full in (factor.weight, factor.bias)
    )
    # It is narrow, and so not worth a second all-gather in the backward pass.
    x = x if role.is_partial else autograd.copy_to_tp_region(full_tensor(x), role.group)
    return functional.linear(x, weight, bias)  # type: ignore[arg-type]


def _lora_dropout(role: Role, dropout: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return _draw_full_mask(role, dropout, x) if dropout.training else x


@dynamo_disable
def _draw_full_mask(role: Role, dropout: nn.Module, x: torch.Tensor) -> torch.Tensor:
    forward = partial(type(dropout).forward, dropout)
    with role.shared_rng(x.device):
        if role.inputs is None or not role.is_local_input(x):
            return forward(x)
        (own,) = role.inputs.ranges[role.group.rank]
        padded = functional.pad(x, (own.start, role.inputs.size - own.stop))
        return forward(padded).narrow(-1, own.start, len(own))
