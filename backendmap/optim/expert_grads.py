"""The gradients of the experts that are whole on each of their replicas, on any backend."""

from __future__ import annotations

from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import requiring_grad
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import exec_order
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.parallel_dims import EXPERT_DP, ParallelDims
from backendmap.model import expert_shards, module_state, signature, traversal
from backendmap.model.module_state import CONVERSION
from backendmap.model.storage import ParamRef
from backendmap.optim.grad_buckets import GradBuckets, Replicas
from backendmap.optim.grad_hooks import HookedShard

# Before any model's, so that the gradients are complete when that runs the user's hooks.
_keys = count(-1, -1)


def install_reducer(model: nn.Module) -> ExpertGradReducer | None:
    """Hook an `ExpertGradReducer` into the model's layers of experts, if ``ep`` has placed any."""
    layers = expert_shards.find_expert_layers(model)
    dims = module_state.get_dims(layers[0]) if layers else None
    if dims is None:
        return None
    reducer = ExpertGradReducer(traversal.unwrap(model), dims)
    module_state.track(traversal.unwrap(model), reducer, owner=CONVERSION)
    for layer in layers:
        hook = layer.register_forward_hook(reducer.after_call)
        module_state.track(layer, hook, owner=CONVERSION)
    return reducer


class ExpertGradReducer:
    """Turns each rank's sum over the tokens that it served into the gradient of the mean loss.

    As each backward pass ends, an expert that got a gradient on any rank has one on all, which is
    empty where the expert lives elsewhere. So the ranks clip, step and save the same parameters.
    """

    units = ()
    find_unused_parameters = False

    def __init__(self, model: nn.Module, dims: ParallelDims) -> None:
        self.key, self.group = next(_keys), world_control_group()
        self._model, self._dims = model, dims
        groups = (dims.group(EXPERT_DP),) if dims.size(EXPERT_DP) > 1 else ()
        self._replicas, self._buckets = Replicas(groups, (self.group,)), GradBuckets()
        self._known: list[torch.Tensor] = []
        self._refs: list[ParamRef] = []
        self._scaling: list[module_state.Removable] = []
        self._hooked: list[HookedShard] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a weight has no hooks, and the copy of the model is not filled yet.
        return ExpertGradReducer, (self._model, self._dims)

    def remove(self) -> None:
        self._known, self._refs = [], []
        self._buckets.remove()
        while self._scaling:
            self._scaling.pop().remove()

    @dynamo_disable
    def after_call(self, layer: nn.Module, args: Any, output: Any) -> None:
        """The forward hook. A rank whose experts get no token has to join the others too."""
        with no_torch_function_subclass():
            for tensor in signature.tensors_in(output) if torch.is_grad_enabled() else ():
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._join_backward)

    def _join_backward(self, _: object) -> None:
        exec_order.join_backward(self)

    def start_backward(self) -> None:
        """Called before the first gradient of a backward pass reaches an expert."""
        with no_torch_function_subclass():
            self._find_params()
            trained = [ref for ref in self._refs if ref.raw.requires_grad]
            self._hooked = list(filter(None, (HookedShard.find(r, r.raw) for r in trained)))
        self._buckets.reset()
        self._buckets.watch([ref.raw for ref in trained], self._replicas)
        for hooked in self._hooked:
            hooked.start_backward()

    def take_turn(self, turn: int) -> None:
        """Collective: called before each collective of the model's units in a backward pass."""
        self._buckets.take_turn(turn)

    def finish_backward(self) -> None:
        """Collective: average the gradients over the replicas, and run the user's hooks."""
        self._buckets.finish()
        for hooked in reversed(self._hooked):
            hooked.finish_backward()

    def abandon_backward(self) -> None:
        """Forget a backward pass that has raised."""
        self._buckets.reset()
        for hooked in self._hooked:
            hooked.abandon_backward()

    def _find_params(self) -> None:
        """Follow the parameters that were added, as adapters are, or replaced."""
        refs = [ref for ref in traversal.parameter_refs(self._model) if ref._is_ep_sharded]
        whole = [ref for ref in refs if ref.backend_and_piece(tp_local=True)[1] is None]
        if [id(ref.raw) for ref in whole] == list(map(id, self._known)):
            return
        self.remove()
        self._refs, self._known = whole, [ref.raw for ref in whole]
        scale = expert_shards.gradient_scale(self._dims)
        for param in self._known if scale != 1 else ():
            # On arrival, because what earlier passes have accumulated is scaled already.
            with requiring_grad(param):
                self._scaling.append(param.register_hook(partial(_scale_gradient, scale)))


def _scale_gradient(scale: float, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient * scale
