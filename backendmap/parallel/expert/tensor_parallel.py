"""Running a shard of a layer's experts under tensor parallelism, with one all-reduce.

The module's own code runs on the local shards. Inside a closed block, the gradient of a value that
all ranks have is the sum of theirs, as in any tensor-parallel region. Inside an open one it is
their mean. So a value that leaves by another way than the output, as a router's logits do for a
balancing loss, brings back the same gradient on each rank, and that counts once.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from backendmap._compat.autograd import in_backward
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.pytree import tree_flatten, tree_map_only, tree_unflatten
from backendmap.core import fqn
from backendmap.distributed import autograd, custom_ops
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.rng import RNGTracker
from backendmap.model import module_state, signature, traversal
from backendmap.model.integration import get_integrations
from backendmap.parallel.expert import local
from backendmap.parallel.expert.block import ExpertBlock
from backendmap.parallel.sequence import regions
from backendmap.parallel.tensor import styles


class ExpertRegion:
    """Replaces the ``forward`` of a block's module, whose tensors are sharded already."""

    def __init__(
        self, block: ExpertBlock, owner: nn.Module, dims: ParallelDims, rng_tracker: RNGTracker
    ) -> None:
        # Before the group, so that pickling raises the error that says what to do instead.
        self._dims = dims
        self._group, self._rng_tracker = dims.group("tp"), rng_tracker
        self._block, self._owner, self._is_called = block, owner, False
        self._ranks = self._group.size
        # How many times the true gradient the ranks' gradients add up to.
        self._gain = 1 if block.boundary.is_closed else self._ranks
        self._sharded = tuple(block.layout.tensors) if block.layout else ()
        self._read_by: dict[str, list[str]] = {"": []}
        for name, reader in block.boundary.readers.items():
            self._read_by.setdefault(reader, []).append(name)
        self._is_simple = (
            block.combine == "sum"
            and block.boundary.is_closed
            and not (block.forks_rng or block.boundary.writes_arguments or dims.size("cp") > 1)
            and block.boundary.readers.keys() <= set(self._sharded)
        )
        if block.layout is not None:
            parts = block.layout.split(self._ranks)
            self._features = parts[self._group.rank]
            self._partition = DimPartition(block.layout.features, tuple((p,) for p in parts))
            custom_ops.register_group(self._group, self._partition)
            block.layout.scale_sizes(owner, len(self._features))
            for integration in get_integrations() if block.combine != "experts" else ():
                integration.fit_expert_kernels(owner, len(self._features))
        for reader in filter(None, self._read_by):
            module = traversal.unwrap(owner.get_submodule(reader))
            module_state.wrap_method(module, "forward", partial(self._run_reader, reader))
        module_state.patch_attr(owner, "forward", self)

    def is_running(self) -> bool:
        """Whether the module's code is running, or an activation checkpoint repeats a part."""
        return self._is_called or in_backward()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and self._is_simple and custom_ops.can_trace(self._group):
            with no_torch_function_subclass():
                return self._run(args, kwargs)
        return self._run_untraced(args, kwargs)

    @dynamo_disable
    def _run_untraced(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_called", self._is_called)
            self._is_called = True
            stack.enter_context(self._local_weights(""))
            # For each call, since a wrapper such as PEFT's may have taken a module's place.
            for name in self._block.boundary.replicated:
                module = self._owner.get_submodule(name)
                stack.enter_context(module.register_forward_hook(self._enter_output))
            if self._block.forks_rng and self._owner.training:
                stack.enter_context(self._rng_tracker.opened(self._dims.device))
            return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        block, owner = self._block, self._owner
        args = tuple(map(self._enter_all, args))
        kwargs = {name: self._enter_all(value) for name, value in kwargs.items()}
        if block.layer is not None and block.layer.call is not None:
            named = signature.bind_arguments(owner, args, kwargs)
            routing = (named[name] for name in block.layer.call.arguments)
            return self._leave(local.run_routed(owner, block.layer, self._features, *routing))
        output = type(owner).forward(owner, *args, **kwargs)
        return self._leave(output) if isinstance(output, torch.Tensor) else self._leave_all(output)

    def _enter_all(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._enter(value)
        return tree_map_only(torch.Tensor, self._enter, value)

    def _enter(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return regions.full_tensor(x)
        x = scale(autograd.copy_to_tp_region(x, self._group), 1, 1 / self._gain)
        return x.clone() if self._block.boundary.writes_arguments else x

    def _enter_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Give a replicated submodule the same gradient on each rank."""
        # A copy, since autograd forbids changing the result of a collective in place.
        return tree_map_only(torch.Tensor, lambda x: self._enter(x).clone(), output)

    def _leave(self, x: torch.Tensor) -> torch.Tensor:
        if self._block.combine == "gather":
            return autograd.gather_from_tp_region(x, self._partition, self._group)
        factor = 1 / self._ranks if self._block.combine == "mean" else 1
        return regions.reduce_tokens(scale(x, factor, factor * self._gain), self._owner)

    def _leave_all(self, output: Any) -> Any:
        leaves, structure = tree_flatten(output)
        tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        differs = self._block.outputs
        if len(tensors) != len(differs):
            if self._block.combine != "mean":
                raise RuntimeError(
                    f"{fqn.display_name(self._block.owner)} returns {len(tensors)} tensors, and "
                    f"returned {len(differs)} when its experts were sharded. Pass example_inputs "
                    "on which it does as now, or leave it out of the plan."
                )
            differs = tuple(leaves[index].is_floating_point() for index in tensors)
        for index, is_partial in zip(tensors, differs, strict=True):
            leaves[index] = self._leave(leaves[index]) if is_partial else leaves[index]
        return tree_unflatten(leaves, structure)

    @dynamo_disable
    def _run_reader(
        self, reader: str, forward: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        if not self.is_running():
            return forward(*args, **kw)
        with self._local_weights(reader):
            return forward(*args, **kw)

    def _local_weights(self, reader: str) -> AbstractContextManager[object]:
        return local.local_weights(self._owner, self._read_by[reader], self._enter_weight)

    def _enter_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        factor: float = self._ranks if name in self._block.rows else 1
        if name not in self._sharded:
            weight = autograd.copy_to_tp_region(weight, self._group)
            factor = 1 / self._ranks if self._block.combine == "sum" else 1
        return scale(weight, factor, factor / self._gain)


def scale(x: torch.Tensor, forward: float, backward: float) -> torch.Tensor:
    """Multiply a tensor by one number, and its gradient by another."""
    if forward == backward == 1:
        return x
    return autograd.linear_map(x, partial(_times, forward), partial(_times, backward))


def _times(factor: float, x: torch.Tensor) -> torch.Tensor:
    return x if factor == 1 else x * factor


class MemberColwiseParallel(styles.ColwiseParallel):
    """A column layer of an expert in a list. The list's region sums its input's gradient."""

    experts: ExpertRegion

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.experts.is_running():
            return super().forward(x)
        assert self._region is not None
        self._region.open(x.device)
        return self._linear(scale(x, 1, self.group.size), self.weight, self.bias)

    def _can_be_traced(self) -> bool:
        return False


class MemberRowwiseParallel(styles.RowwiseParallel):
    """The row layer of an expert in a list. The list's region averages its outputs."""

    experts: ExpertRegion

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.experts.is_running():
            return super().forward(x)
        assert self._region is not None
        self._region.leave(x)
        output, bias = scale(self._linear(x, self.weight), self.group.size, 1), self.bias
        return output if bias is None else output + bias.to(output.dtype)

    def _can_be_traced(self) -> bool:
        return False
