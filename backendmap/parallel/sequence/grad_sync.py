"""Summing, over the tensor-parallel ranks, the gradients of the weights that run on shards.

Each rank leaves in ``.grad`` the gradient from its own tokens, times the number of ranks, and the
ranks take the mean of all such gradients in one collective as the backward pass ends. A
mean leaves alone what earlier passes and other uses of the weight have added, and commutes with the
reductions of data parallelism. A gradient that a hook could see before then is summed at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from backendmap._compat import frames
from backendmap._compat.autograd import get_grad_hooks
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.graph import (
    CustomNode,
    current_node,
    node_hooks,
    output_shape,
    will_accumulate,
)
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import collectives, exec_order
from backendmap.distributed.consensus import (
    CollectiveCall,
    all_reduce_max,
    compare_calls,
    hash_repr,
)
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, param_state, traversal
from backendmap.model.storage import ParamRef, to_local
from backendmap.optim.grad_hooks import is_ours
from backendmap.parallel.context.gradients import weight_node

# The nodes in which a sum over the tokens is, but for a factor, the gradient of an operand.
_SUMMING = frozenset(
    ["Add", "Addcmul", "Addmm", "Div", "FusedRmsNorm", "Mm", "Mul", "NativeLayerNorm", "Sub"]
)
_CALL = CollectiveCall("the backward pass of a sequence-parallel model")
_HINT = "Make the same backward passes on all ranks."


class SPGradReducer:
    """Completes the sums over the tokens. It is a ``Participant`` of each backward pass."""

    # The lowest key finishes first, before the user's hooks on sharded parameters run.
    key, find_unused_parameters = 0, False
    units: Sequence[exec_order.ShardedUnit] = ()

    def __init__(
        self, model: nn.Module, dims: ParallelDims, control: Group, *, defers: bool = True
    ) -> None:
        self.model, self.dims, self.group, self._defers = model, dims, control, defers
        # They stay, since FSDP2 may keep a gradient back until a later pass.
        self._pending: set[str] = set()
        self._refs: dict[str, ParamRef] | None = None
        self._paths: dict[int, str] = {}

    def join(self, *_: object) -> None:
        """Take part in the running backward pass."""
        if self._defers:
            exec_order.join_backward(self)

    def complete(self, partial: torch.Tensor, caller: FrameType) -> torch.Tensor:
        """Collective: return a sum over all tokens, or what stands for it until the pass ends."""
        group = self.dims.group("tp")
        paths = self._find_weights(partial) if frames.is_called_by_autograd(caller) else None
        if not paths:
            return collectives.all_reduce(partial, group)
        self._pending.update(paths)
        return partial.mul_(group.size)

    def _find_weights(self, partial: torch.Tensor) -> list[str] | None:
        """Return the weights that the running node may give this gradient; None if others too."""
        node = current_node()
        name = type(node).__name__.partition("Backward")[0]
        if name not in _SUMMING or torch.is_grad_enabled() or not self._defers:
            return None
        if not all(map(is_ours, node_hooks(node))):
            return None
        self.join()
        refs, paths = self._get_refs(), []
        for edge in node.next_functions:
            if edge[0] is None or torch.Size(output_shape(*edge)).numel() != partial.numel():
                continue
            if (leaf := _find_direct_weight(edge[0])) is None or not will_accumulate(leaf):
                return None
            weight = leaf.variable
            paths.append(param_state.get_copied_path(weight) or self._paths.get(id(weight), ""))
        return paths if refs.keys() >= set(paths) else None

    def _get_refs(self) -> dict[str, ParamRef]:
        """Collective once in a pass: return the parameters whose gradients can wait for its end."""
        if self._refs is None:
            refs = traversal.unique_refs(traversal.parameter_refs(self.model))
            refs = [ref for ref in refs if ref.raw.requires_grad and not ref.is_tp_sharded]
            # A hook on one rank alone, such as one that logs, needs the sum from all of them.
            flags = agree([self._is_seen_early(ref) for ref in refs], self.group)
            self._refs = {r.path: r for r, flag in zip(refs, flags, strict=True) if not flag}
            self._paths = {id(ref.raw): ref.path for ref in refs}
        return self._refs

    def _is_seen_early(self, ref: ParamRef) -> bool:
        hooks = [hook for table in get_grad_hooks(ref.raw) for hook in (table or {}).values()]
        if ref.stored_piece() is None:
            with torch.inference_mode(False):  # This runs below autograd, and turns that on again.
                hooks += node_hooks(get_gradient_edge(ref.raw).node)
        if not all(map(is_ours, hooks)):
            return True
        # A plugin may reduce at any time, over any ranks.
        return self._is_sharded_by_backend(ref) and not module_state.is_in_sharded_model(ref.layer)

    def _is_sharded_by_backend(self, ref: ParamRef) -> bool:
        """Whether a backend such as BMTrain has it, whose own mean is over all ranks."""
        return self.dims.backend != NATIVE_BACKEND and ref.stored_piece() is not None

    def start_backward(self) -> None:
        self._refs = None

    abandon_backward = start_backward

    def take_turn(self, turn: int) -> None:
        return None

    @torch.no_grad()
    def finish_backward(self) -> None:
        """Collective: take the mean of the gradients that are still this rank's own."""
        has_summed, self._refs = self._refs is not None, None
        with no_torch_function_subclass():
            refs = traversal.unique_refs(traversal.parameter_refs(self.model))
            flags: Any = [has_summed, *(ref.path in self._pending for ref in refs)]
            if self.dims.size("dp", "cp") > 1:
                # Another replica's part is in these gradients too, and it may have more tokens.
                flags = agree(flags, self.dims._stage_control_group())
            pending = (ref for ref, flag in zip(refs, flags[1:], strict=True) if flag)
            params = [ref.raw for ref in pending if not self._is_sharded_by_backend(ref)]
            gradients = [to_local(p, p.grad) for p in params if flags[0] and p.grad is not None]
            for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
                _average([g for g in gradients if g.dtype == dtype], self.dims.group("tp"))


def _find_direct_weight(node: Any) -> Any:
    """Return a weight's node, unless the gradient reaches it through one of torch's operations.

    The result of one, such as a view or a cast, may have a hook, and autograd does not show that.
    """
    leaf = weight_node(node)
    while leaf is not None and isinstance(node, CustomNode):
        node = next(edge[0] for edge in node.next_functions if edge[0] is not None)
    return leaf if hasattr(node, "variable") else None


def _average(tensors: list[torch.Tensor], group: Group) -> None:
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(group.device)
    means = collectives.all_reduce(flat.div_(group.size), group)
    for tensor, mean in zip(tensors, means.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(mean.view_as(tensor))


def agree(flags: list[bool], group: Group) -> list[bool]:
    """Collective: return whether each flag is set on any rank."""
    call = CollectiveCall(_CALL.action, len(flags))
    if compare_calls([group], call, _HINT, order_hint=_HINT, detail=hash_repr(flags)):
        return flags
    return list(map(bool, all_reduce_max([group], list(map(int, flags)))))
