"""Hooks on a model's outermost call, whose inputs, outputs and gradients are replicated."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.core import fqn
from backendmap.distributed import autograd, collectives
from backendmap.model import containers, signature
from backendmap.parallel.context import graph
from backendmap.parallel.context.grad_sync import CPGradReducer
from backendmap.parallel.context.state import (
    TOKENWISE_HINT,
    ContextParallelError,
    CPState,
    ForwardState,
)
from backendmap.parallel.context.tensor import SeqShardedTensor, full_tensor, to_local


class RootHook:
    """Starts and ends a ``ForwardState``, gathers outputs and averages the inputs' gradients."""

    def __init__(self, model: nn.Module, cp_state: CPState) -> None:
        self._cp_state = cp_state
        self.grad_reducer = CPGradReducer(model, cp_state.dims)

    @dynamo_disable
    def before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._cp_state.call
        if call is not None and name != call.name and fqn.is_within(name, call.name):
            return None
        if torch.is_grad_enabled():
            self.grad_reducer.refresh_hooks()
        self._cp_state.memo.clear()
        self._cp_state.grad_reducer = weakref.ref(self.grad_reducer)
        self._cp_state.call = ForwardState(name, torch.is_grad_enabled())
        return containers.map_tensors(self._average_grad_in_backward, (args, kwargs))

    @dynamo_disable
    def after(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._cp_state.call
        if call is None or call.name != name:
            return None
        try:
            sharded_ids = set(map(id, call.sharded_outputs))
            output = containers.map_tensors(
                lambda t: t if id(t) in sharded_ids else full_tensor(t), output
            )
        finally:
            self._cp_state.call = None
        is_lost = any(layout.is_sharded for layout in call.layouts) and not call.has_combined
        results = signature.output_values(output) if is_lost else []
        if results and not any(isinstance(tensor, SeqShardedTensor) for tensor in results):
            raise ContextParallelError(
                "The cp_plan splits a sequence, but no output comes from it, as far as torch "
                "shows. It may have passed through TorchScript, vmap or torch.tensor(). "
                f"{TOKENWISE_HINT}"
            )
        if call.has_vmapped or (call.grad_enabled and _has_escaped(call, output)):
            raise ContextParallelError(
                f"{type(module).__name__} takes a value for replicated that comes from this rank's "
                f"tokens alone, through TorchScript, vmap or torch.as_tensor(). {TOKENWISE_HINT}"
            )
        with no_torch_function_subclass():
            for tensor in signature.tensors_in(output) if call.grad_enabled else ():
                self.grad_reducer.hook_output(tensor, is_attention=False)
        return output

    def _average_grad_in_backward(self, tensor: torch.Tensor) -> torch.Tensor:
        return (
            autograd.linear_map(tensor, torch.clone, self._all_reduce_mean)
            if tensor.requires_grad and not isinstance(tensor, SeqShardedTensor)
            else tensor
        )

    def _all_reduce_mean(self, gradient: torch.Tensor) -> torch.Tensor:
        group = self._cp_state.group
        return collectives.all_reduce(to_local(gradient) / group.size, group)


def _has_escaped(call: ForwardState, output: Any) -> bool:
    with no_torch_function_subclass():
        outputs = (t for t in signature.tensors_in(output) if not isinstance(t, SeqShardedTensor))
        nodes = [*call.replicated_nodes, *(tensor.grad_fn for tensor in outputs)]
        return graph.has_escaped(nodes, call.first_node)
