"""The run-time state of one block, from its first column-parallel layer to its row layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from backendmap._compat.autograd import in_backward, queue_callback, version
from backendmap._compat.compile import dynamo_disable, is_in_subgraph
from backendmap._compat.nn import DropoutBase
from backendmap._compat.pytree import tree_map_only
from backendmap.core import fqn
from backendmap.distributed import autograd
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.rng import RNGTracker
from backendmap.model import adapter_state, module_state, signature
from backendmap.model.shard_info import unmarked
from backendmap.parallel.sequence.tensor import is_sharded
from backendmap.parallel.tensor import attr_patch, rng_usage
from backendmap.parallel.tensor.bound_plan import TPBlock
from backendmap.parallel.tensor.reshape_mode import ReshapeMode


class TPRegion:
    """Patches and hooks a block's module for this rank's heads. It shards no parameters."""

    def __init__(
        self,
        block: TPBlock,
        owner: nn.Module,
        dims: ParallelDims,
        rng_tracker: RNGTracker,
        learn: Callable[[list[int]], int] | None = None,
    ) -> None:
        self.is_open = self._called = self._params_wrapped = self._grad_was_enabled = False
        self._name = fqn.display_name(block.owner)
        # Before the group, so that pickling raises the error that says what to do instead.
        self._dims, self._attached = dims, module_state.ensure_state(owner)
        self._group, self._rng_tracker, self._rng_forked = dims.group("tp"), rng_tracker, False
        self._entered: list[tuple[torch.Tensor, int, torch.Tensor]] = []
        self._train_mode_modules = [
            owner,
            *(m for m in owner.modules() if isinstance(m, DropoutBase)),
        ]
        self._dropout_rates = rng_usage.dropout_attributes(owner)
        self._traced: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()
        spec, group_rank = block.spec, self._group.rank
        self._head_partition = head_partition = block.partition_heads(self._group.size)

        for path, scaling in spec.sizes.items():
            attr_patch.scale_attr(owner, path, scaling, head_partition, group_rank)
        located = [attr_patch.locate_attr(owner, path) for path in (*spec.shared, *spec.tensors)]
        holders = [
            m
            for m, (name,) in located
            if name in m._parameters and module_state.is_tp_sharded(m, name)
        ]
        for module in holders:
            module_state.ensure_state(module).region = self
        self._replicated_params = [
            (module, name) for module, (name,) in located if _has_replicas(module, name)
        ]
        self._arguments = spec.arguments
        self._reshapes = None
        if spec.reshapes or learn:
            ratios = [
                (len(head_partition.local_heads[group_rank][by]), head_partition.count(by))
                for by in ("heads", "kv_heads")
            ]
            segmented = (s for s in spec.columns.values() if not isinstance(s, str))
            fused = [
                (head_partition.partition_dim(tuple(s)), [size for size, _ in s]) for s in segmented
            ]
            self._reshapes = ReshapeMode(spec.reshapes, ratios, fused, group_rank, learn)

        self._needs_call = any((holders, self._replicated_params, self._arguments, self._reshapes))
        if self._needs_call:
            module_state.track(
                owner, owner.register_forward_pre_hook(self._before, with_kwargs=True)
            )
        if spec.arguments or spec.tensors:
            # Even before the first column, a shard of the tokens may meet this rank's heads.
            module_state.track(owner, owner.register_forward_pre_hook(self._stop_token_shards))
        # A hook also keeps torch's encoder layer off its fused kernel, which reads the weights.
        module_state.track(owner, owner.register_forward_hook(self._after, always_call=True))
        module_state.track(owner, self)

    def is_running(self) -> bool:
        """Whether the block's own code may be running, for which its tensors are local."""
        return self._called or self.is_open or in_backward()

    def has_sequence_parallel(self) -> bool:
        return self._attached.sequence is not None

    def can_be_traced(self) -> bool:
        """Whether the block needs only its autograd collectives, so a compiler can skip `open`."""
        if self._needs_call or self.is_open:
            return False
        if not any(module.training for module in self._train_mode_modules):
            return True
        return self._dropout_rates is not None and not any(
            getattr(m, name) for m, name in self._dropout_rates
        )

    def can_stay_closed(self) -> bool:
        """Whether, without autograd, the layers need neither `open` nor `leave`."""
        for module in self._train_mode_modules:
            if module.training:
                return False
        is_prepared = self._called and self._reshapes is None
        is_idle = not self.is_open and self._attached.sequence is None
        return is_idle and (is_prepared or not self._needs_call)

    def open(self, device: torch.device) -> None:
        """Begin the region at a column layer: fork the RNG state, and start correcting reshapes."""
        if is_dynamo_compiling():
            return
        if self._needs_call and not self._called:
            self._open_uncalled()
        if not self.is_open:
            self.is_open, self._grad_was_enabled = True, torch.is_grad_enabled()
            self._rng_forked = any(module.training for module in self._train_mode_modules)
        if self._attached.sequence is not None:
            self._stop_token_shards()
        if self._rng_forked:
            self._rng_tracker.open(self, device)
        if self._reshapes is not None:
            self._reshapes.start()

    def _stop_token_shards(self, *_: object) -> None:
        """Have sequence parallelism gather for each operation, until the region closes."""
        if (sp_state := self._attached.sequence) is not None:
            sp_state.open_regions.add(self)

    def _open_uncalled(self) -> None:
        """Open without the owner's hooks: in recomputation, or if another method was called."""
        recomputing = in_backward()
        if not recomputing and (
            self._arguments or (self._replicated_params and torch.is_grad_enabled())
        ):
            raise RuntimeError(
                f"The sharded layers of {self._name} ran outside a call of that module, which "
                "prepares what their heads share. Call the module itself, not a method of it."
            )
        self._wrap_replicated_params()
        if recomputing:
            queue_callback(self.finish)

    def leave(self, features: torch.Tensor) -> None:
        """Close at the row layer. Reentrant checkpointing reruns what precedes it in backward."""
        if self._traced:
            self._traced = ()
        if self._params_wrapped and features.requires_grad:
            features.register_hook(self._wrap_for_backward)
        elif self._params_wrapped and self._grad_was_enabled and not torch.is_grad_enabled():
            raise RuntimeError(
                f"The row layer of {self._name} runs with autograd off, and its columns with it "
                "on, so the gradient of what its heads share cannot be summed. If an activation "
                "checkpoint starts between them, pass it use_reentrant=False."
            )
        self.close()

    def close(self) -> None:
        """End the region, and restore the RNG state that the ranks share."""
        if (sp_state := self._attached.sequence) is not None:
            sp_state.open_regions.discard(self)
        if self.is_open:
            self.is_open = False
            self._entered.clear()
            if self._rng_forked:
                self._rng_tracker.close(self)
            if self._needs_call and not self._called:
                self.finish()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run code that is the same on all ranks, so that it may stay on a sequence's shards."""
        sp_state = self._attached.sequence
        open_regions = set() if sp_state is None else sp_state.open_regions
        was_open = open_regions & {self}
        open_regions -= was_open
        try:
            yield
        finally:
            open_regions |= was_open

    def finish(self) -> None:
        """End the owner's call, in which the row may have run more than once, or not at all."""
        self.close()
        self._called = False
        if self._reshapes is not None:
            self._reshapes.stop()
        self._unwrap_replicated_params()

    # A KeyboardInterrupt skips the hook that calls finish().
    remove = finish

    def enter(self, full: torch.Tensor) -> torch.Tensor:
        """Collective in backward: copy a tensor to the tensor-parallel region.

        Column layers with the same input share one all-reduce of its gradient.
        """
        if (sp_state := self._attached.sequence) is not None:
            sp_state.entries[is_sharded(full)] += 1
        if not (full.requires_grad and torch.is_grad_enabled()):
            is_lazy = isinstance(full, autograd.LazyTensor)
            return autograd.copy_to_tp_region(full, self._group) if is_lazy else full
        if is_dynamo_compiling():
            return self._enter_traced(full)
        for known, seen_at, entered in self._entered:
            if known is full and seen_at == version(full):
                return entered
        entered = autograd.copy_to_tp_region(full, self._group)
        self._entered.append((full, version(full), entered))
        return entered

    def _enter_traced(self, full: torch.Tensor) -> torch.Tensor:
        for known, entered in self._traced:
            if known is full:  # The result is a view, so it follows a change in place.
                return entered
        entered = autograd.copy_to_tp_region(full, self._group)
        # Inside an activation checkpoint the compiler allows no assignment, even of the same value.
        if not is_in_subgraph():
            self._traced += ((full, entered),)
        return entered

    @dynamo_disable
    def _before(self, owner: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._called = True
        self._wrap_replicated_params()
        if not self._arguments:
            return None
        args = tuple(
            self._shard_argument(*pair) for pair in signature.name_positional_args(owner, args)
        )
        return args, {name: self._shard_argument(name, value) for name, value in kwargs.items()}

    def _after(self, *_: object) -> None:
        if self._traced:
            self._traced = ()
        if self._needs_call or self.is_open:
            self._finish_untraced()

    _finish_untraced = dynamo_disable(finish)

    def _wrap_replicated_params(self) -> None:
        """Until the forward pass ends, replace each replicated parameter with an autograd alias.

        The alias all-reduces its gradient. A hook on the parameter would be lost where a backend
        swaps that for a gathered one.
        """
        self._unwrap_replicated_params()
        for module, name in self._iter_replicated_params() if torch.is_grad_enabled() else ():
            weight, partition = getattr(module, name), module_state.get_partition(module, name)
            with unmarked([weight]):
                if partition is None:
                    vars(module)[name] = autograd.copy_to_tp_region(weight, self._group)
                else:
                    vars(module)[name] = autograd.sync_replica_grads(
                        weight, partition[1], partition[0], self._group
                    )
            self._params_wrapped |= weight.requires_grad

    def _wrap_for_backward(self, _: torch.Tensor) -> None:
        with torch.enable_grad():
            self._wrap_replicated_params()
        queue_callback(self._unwrap_replicated_params)

    def _unwrap_replicated_params(self) -> None:
        self._params_wrapped = False
        for module, name in self._iter_replicated_params():
            vars(module).pop(name, None)

    def _iter_replicated_params(self) -> Iterator[tuple[nn.Module, str]]:
        """Yield the replicated parameters, and their layers' adapters, which may be added later."""
        for module, name in self._replicated_params:
            yield module, name
            if not module_state.is_tp_sharded(module, name):
                added = adapter_state.adapter_parameter_names(module, of=name)
                yield from ((module, own) for own in added)

    def _shard_argument(self, name: str, value: Any) -> Any:
        if name not in self._arguments:
            return value
        dim, by = self._arguments[name]
        return tree_map_only(
            torch.Tensor, lambda tensor: self._shard_tensor(tensor, dim, by), value
        )

    def _shard_tensor(self, tensor: torch.Tensor, dim: int, shard_by: Any) -> torch.Tensor:
        group, head_partition = self._group, self._head_partition
        if shard_by == "batch_and_heads":
            unflattened = tensor.unflatten(dim, (-1, head_partition.heads))
            return self._shard_tensor(unflattened, dim + 1, "heads").flatten(dim, dim + 1)
        if shard_by == "shared" or tensor.dim() <= dim:
            return autograd.copy_to_tp_region(tensor, group)
        units = head_partition.count(shard_by) if isinstance(shard_by, str) else 0
        partition = head_partition.partition_by(shard_by, units)
        if tensor.shape[dim] == partition.size:
            return autograd.scatter_to_tp_region(tensor, partition, dim, group)
        if tensor.shape[dim] == 1 < min(map(partition.length, range(group.size))):
            return autograd.copy_to_tp_region(tensor, group)
        # An earlier block has already sharded it by heads.
        return tensor


def _has_replicas(module: nn.Module, name: str) -> bool:
    """Whether ``name`` is a parameter that is replicated, fully or in some of its ranges."""
    partition = module_state.get_partition(module, name)
    return name in module._parameters and (partition is None or bool(partition[1].replicated))
