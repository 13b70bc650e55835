"""One block while it runs: from the call of its first column layer to that of its row layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
from backendmap.parallel.tensor import attr_patch, rng_usage
from backendmap.parallel.tensor.bound_plan import TPBlock
from backendmap.parallel.tensor.head_partition import get_segments
from backendmap.parallel.tensor.reshape_mode import ReshapeMode


class TPRegion:
    """Making one readies the block's module for this rank's heads. Its tensors are not cut here."""

    def __init__(
        self,
        block: TPBlock,
        owner: nn.Module,
        dims: ParallelDims,
        fork: RNGTracker,
        learn: Callable[[list[int]], int] | None = None,
    ) -> None:
        self.is_open = self._called = self._shadowed = self._recorded = False
        self._name = fqn.display_name(block.owner)
        self._group, self._fork, self._forked = dims.group("tp"), fork, False
        self._entered: list[tuple[torch.Tensor, int, torch.Tensor]] = []
        self._modes = [owner, *(m for m in owner.modules() if isinstance(m, DropoutBase))]
        self._rates = rng_usage.dropout_attributes(owner)
        self._traced: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()
        spec, position = block.spec, self._group.rank
        self._deal = deal = block.deal(self._group.size)

        for path, scaling in spec.sizes.items():
            attr_patch.scale_attr(owner, path, scaling, deal, position)
        located = (attr_patch.locate_attr(owner, path) for path in (*spec.shared, *spec.tensors))
        self._summed = [(module, name) for module, (name,) in located if _has_copies(module, name)]
        self._arguments = spec.arguments
        self._reshapes = None
        if spec.reshapes or learn:
            ratios = [(len(deal.hands[position][by]), deal.count(by)) for by in _COUNTS]
            segmented = (s for s in spec.columns.values() if not isinstance(s, str))
            fused = [(deal.cut(tuple(s)), [size for size, _ in s]) for s in segmented]
            self._reshapes = ReshapeMode(spec.reshapes, ratios, fused, position, learn)

        self._needs_call = bool(self._summed or self._arguments or self._reshapes)
        if self._needs_call:
            module_state.track(
                owner, owner.register_forward_pre_hook(self._before, with_kwargs=True)
            )
        # A hook also keeps torch's encoder layer off its fused kernel, which reads the weights.
        module_state.track(owner, owner.register_forward_hook(self._after, always_call=True))
        module_state.track(owner, self)

    def can_be_traced(self) -> bool:
        """Whether the block is nothing but its edges, so that a compiler need not open it."""
        if self._needs_call or self.is_open:
            return False
        if not any(module.training for module in self._modes):
            return True
        return self._rates is not None and not any(getattr(m, name) for m, name in self._rates)

    def open(self, device: torch.device) -> None:
        if is_dynamo_compiling():
            return
        if self._needs_call and not self._called:
            self._open_uncalled()
        if not self.is_open:
            self.is_open, self._recorded = True, torch.is_grad_enabled()
            self._forked = any(module.training for module in self._modes)
        if self._forked:
            self._fork.open(self, device)
        if self._reshapes is not None:
            self._reshapes.start()

    def _open_uncalled(self) -> None:
        """The owner's hooks have not run: a checkpoint repeats a part, or a method was called."""
        repeating = in_backward()
        if not repeating and (self._arguments or (self._summed and torch.is_grad_enabled())):
            raise RuntimeError(
                f"The split layers of {self._name} ran outside a call of that module, which "
                "prepares what their heads share. Call the module itself, not a method of it."
            )
        self._shadow()
        if repeating:
            queue_callback(self.finish)

    def leave(self, features: torch.Tensor) -> None:
        """Close at the row layer. A reentrant checkpoint before it runs again in backward."""
        self._forget_traced()
        if self._shadowed and features.requires_grad:
            features.register_hook(self._shadow_for_backward)
        elif self._shadowed and self._recorded and not torch.is_grad_enabled():
            raise RuntimeError(
                f"The row layer of {self._name} runs with autograd off, and its columns with it "
                "on, so the gradient of what its heads share cannot be summed. If a checkpoint "
                "starts between them, pass it use_reentrant=False."
            )
        self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._entered.clear()
            if self._forked:
                self._fork.close(self)
            if self._needs_call and not self._called:
                self.finish()

    def finish(self) -> None:
        """End the owner's call, in which the row may have run more than once, or not at all."""
        self.close()
        self._called = False
        if self._reshapes is not None:
            self._reshapes.stop()
        self._unshadow()

    # A KeyboardInterrupt passes by the hook that finishes.
    remove = finish

    def enter(self, whole: torch.Tensor) -> torch.Tensor:
        """Let a value in. Columns with one input share the one reduction of its gradient."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        if is_dynamo_compiling():
            return self._enter_traced(whole)
        for known, seen_at, entered in self._entered:
            if known is whole and seen_at == version(whole):
                return entered
        entered = autograd.copy_to_tp_region(whole, self._group)
        self._entered.append((whole, version(whole), entered))
        return entered

    def _enter_traced(self, whole: torch.Tensor) -> torch.Tensor:
        for known, entered in self._traced:
            if known is whole:  # What has entered is a view, so it follows a change in place.
                return entered
        entered = autograd.copy_to_tp_region(whole, self._group)
        # Inside a checkpoint the compiler allows no change of an object, not even to its own value.
        if not is_in_subgraph():
            self._traced += ((whole, entered),)
        return entered

    def _forget_traced(self) -> None:
        if self._traced:
            self._traced = ()

    @dynamo_disable
    def _before(self, owner: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._called = True
        self._shadow()
        if not self._arguments:
            return None
        args = tuple(self._argument(*pair) for pair in signature.name_positional_args(owner, args))
        return args, {name: self._argument(name, value) for name, value in kwargs.items()}

    def _after(self, *_: object) -> None:
        self._forget_traced()
        if self._needs_call or self.is_open:
            self._finish_untraced()

    _finish_untraced = dynamo_disable(finish)

    def _shadow(self) -> None:
        """Until the forward pass ends, have each parameter's name give it with its gradient summed.

        A hook on the parameter would be lost where a backend swaps that for a gathered one.
        """
        self._unshadow()
        for module, name in self._all_summed() if torch.is_grad_enabled() else ():
            weight, cut = getattr(module, name), module_state.get_partition(module, name)
            if cut is None:
                vars(module)[name] = autograd.copy_to_tp_region(weight, self._group)
            else:
                vars(module)[name] = autograd.sync_replica_grads(
                    weight, cut[1], cut[0], self._group
                )
            self._shadowed |= weight.requires_grad

    def _shadow_for_backward(self, _: torch.Tensor) -> None:
        with torch.enable_grad():
            self._shadow()
        queue_callback(self._unshadow)

    def _unshadow(self) -> None:
        self._shadowed = False
        for module, name in self._all_summed():
            vars(module).pop(name, None)

    def _all_summed(self) -> Iterator[tuple[nn.Module, str]]:
        """An adapter on a layer that the heads share is shared too. It may have come later."""
        for module, name in self._summed:
            yield module, name
            if name == "weight" and not module_state.is_tp_sharded(module, name):
                yield from ((module, own) for own in adapter_state.adapter_parameter_names(module))

    def _argument(self, name: str, value: Any) -> Any:
        if name not in self._arguments:
            return value
        dim, by = self._arguments[name]
        return tree_map_only(torch.Tensor, lambda tensor: self._taken(tensor, dim, by), value)

    def _taken(self, tensor: torch.Tensor, dim: int, shares: Any) -> torch.Tensor:
        group, deal = self._group, self._deal
        if shares == "batch_and_heads":
            apart = tensor.unflatten(dim, (-1, deal.heads))
            return self._taken(apart, dim + 1, "heads").flatten(dim, dim + 1)
        if shares == "shared" or tensor.dim() <= dim:
            return autograd.copy_to_tp_region(tensor, group)
        cut = deal.cut(get_segments(shares, deal.count(shares) if isinstance(shares, str) else 0))
        if tensor.shape[dim] == cut.size:
            return autograd.scatter_to_tp_region(tensor, cut, dim, group)
        if tensor.shape[dim] == 1 < min(map(cut.length, range(group.size))):
            return autograd.copy_to_tp_region(tensor, group)
        # An earlier block has passed on its own heads of it.
        return tensor


def _has_copies(module: nn.Module, name: str) -> bool:
    """Whether it is a parameter of which several ranks hold some or all."""
    cut = module_state.get_partition(module, name)
    return name in module._parameters and (cut is None or bool(cut[1].replicated))


_COUNTS = ("heads", "kv_heads")
