"""The gradients of the experts that are whole on each of their replicas, on any backend."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import exec_order
from backendmap.distributed.parallel_dims import EXPERT_DP, ParallelDims
from backendmap.model import expert_shards, module_state, signature, traversal
from backendmap.model.module_state import CONVERSION
from backendmap.model.storage import ParamRef
from backendmap.optim.grad_buckets import GradBuckets, Replicas
from backendmap.optim.grad_hooks import HookedShards

# Before any model's, so that the gradients are complete when that runs the user's hooks.
_keys = count(-1, -1)
_REDUCER = "_backendmap_expert_reducer"


def install_reducer(model: nn.Module) -> None:
    """Hook an `ExpertGradReducer` into the model's layers of experts, if ``ep`` has placed any."""
    layers = expert_shards.find_expert_layers(model)
    dims = module_state.get_dims(layers[0]) if layers else None
    if dims is None:
        return
    reducer = ExpertGradReducer(dims)
    for layer in layers:
        hook = layer.register_forward_hook(reducer.after_call)
        module_state.track(layer, reducer, hook, owner=CONVERSION)
        module_state.patch_attr(layer, _REDUCER, reducer, CONVERSION)


def find_reducer(model: nn.Module) -> ExpertGradReducer | None:
    """Return what `install_reducer` has hooked into the model."""
    layers = expert_shards.find_expert_layers(model)
    return vars(layers[0]).get(_REDUCER) if layers else None


class ExpertGradReducer:
    """Turns each rank's sum over the tokens that it served into the gradient of the mean loss.

    As each backward pass ends, an expert that got a gradient on any rank has one on all, which is
    empty where the expert lives elsewhere. So the ranks clip, step and save the same parameters.
    """

    units: Sequence[exec_order.ShardedUnit] = ()
    find_unused_parameters = False

    def __init__(self, dims: ParallelDims) -> None:
        self.key, self.group, self._dims = next(_keys), dims._stage_control_group(), dims
        groups = (dims.group(EXPERT_DP),) if dims.size(EXPERT_DP) > 1 else ()
        self._replicas, self._buckets = Replicas(groups, (self.group,)), GradBuckets()
        # For each layer, all of its parameters, and those that are reduced here.
        self._layers: dict[nn.Module, tuple[list[nn.Parameter], list[ParamRef]]] = {}
        self._model: exec_order.Participant | None = None
        # For each layer, what runs the user's hooks, unless a model does.
        self._later_hooks: dict[nn.Module, HookedShards] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertGradReducer, (self._dims,)  # A copy finds its layers as they are called.

    def attach(self, model: exec_order.Participant, module: nn.Module) -> None:
        """Join each of a model's passes, with all layers: replicas may call different ones.

        The model then runs the user's hooks on the experts, in order with its others.
        """
        self._model = model
        self._remove_later_hooks()
        self._layers = {layer: ([], []) for layer in expert_shards.find_expert_layers(module)}

    def remove(self) -> None:
        self._layers = {}
        self._buckets.remove()
        self._remove_later_hooks()

    def _remove_later_hooks(self) -> None:
        while self._later_hooks:
            self._later_hooks.popitem()[1].watch(())

    @dynamo_disable
    def after_call(self, layer: nn.Module, args: Any, output: Any) -> None:
        """The forward hook. A rank whose experts get no token has to join the others too."""
        self._layers.setdefault(layer, ([], []))
        with no_torch_function_subclass():
            # A reentrant activation checkpoint runs without autograd at first.
            if self._model is None and (torch.is_grad_enabled() or in_custom_function()):
                if layer not in self._later_hooks:
                    self._later_hooks[layer] = HookedShards(self.group)
                trained = (ref for ref in self._find_params(layer) if ref.raw.requires_grad)
                self._later_hooks[layer].watch(trained)
            for tensor in signature.tensors_in(output) if torch.is_grad_enabled() else ():
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._join_backward)

    def _join_backward(self, _: object) -> None:
        exec_order.join_backward(self._model or self)

    def find_trained(self) -> list[tuple[ParamRef, torch.Tensor]]:
        """Return the parameters whose gradients are reduced here."""
        refs = (ref for layer in self._layers for ref in self._find_params(layer))
        return [(ref, ref.raw) for ref in refs if ref.raw.requires_grad]

    def start_backward(self) -> None:
        """Called before the first gradient of a backward pass reaches an expert."""
        with no_torch_function_subclass():
            trained = self.find_trained()
        self._buckets.reset()
        self._buckets.watch([param for _, param in trained], self._replicas)
        for hooks in self._later_hooks.values():
            hooks.join_backward()

    def take_turn(self, turn: int) -> None:
        """Collective: called before each collective of the model's units in a backward pass."""
        self._buckets.take_turn(turn)

    def finish_backward(self) -> None:
        """Collective: average the gradients over the replicas."""
        self._buckets.finish()

    def abandon_backward(self) -> None:
        """Forget a backward pass that has raised."""
        self._buckets.reset()

    def _find_params(self, layer: nn.Module) -> list[ParamRef]:
        """Return a layer's whole experts. Adapters may have been added, or parameters replaced."""
        params, (known, refs) = list(layer.parameters()), self._layers[layer]
        if list(map(id, params)) != list(map(id, known)):
            refs = list(filter(expert_shards.is_whole_on_replicas, traversal.parameter_refs(layer)))
            self._layers[layer] = params, refs
            for ref in refs:
                expert_shards.scale_gradients(ref.raw, self._dims)
        return refs
