"""Applying expert parallelism to the layers of experts that were found in a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from math import ceil, lcm
from typing import Any

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.core.messages import format_names
from backendmap.distributed.device_mesh import control_group
from backendmap.distributed.handshake import Handshake
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.sharded_param import local_shards
from backendmap.parallel.context.plan import TOKENWISE
from backendmap.parallel.expert import hooks, placement
from backendmap.parallel.expert.dispatch import Dispatcher, FusedDispatcher
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.expert.lists import ListDispatcher, choose_method
from backendmap.parallel.resolve import ResolvedPlan, find_experts


def select_layers(
    model: nn.Module, resolved: ResolvedPlan | None, example_inputs: object
) -> list[ExpertLayer]:
    """Return the layers that tokens can be sent to. Warn of the others, and raise if none exist."""
    found = resolved.bound_plan.experts if resolved else find_experts(model, example_inputs)
    if not found:
        raise ValueError(
            f"ep needs experts, and none were found in {type(model).__name__}. Leave out ep, or "
            "pass example_inputs that reach them."
        )
    if others := [fqn.display_name(layer.name) for layer in found if layer.call is None]:
        warnings.warn(
            f"ep cannot send tokens to the experts of {format_names(others)}, so only tp and dp "
            "shard them. Give the experts a module of their own, which takes the tokens, their "
            "experts' indices and their routing weights; or a module each, which takes its tokens. "
            "Keep capacities and statistics outside those modules.",
            stacklevel=4,
        )
    layers = [layer for layer in found if layer.call is not None]
    placement.check_placement(model, layers)
    hooks.check_hooks(model, layers)
    return layers


def list_parameters(model: nn.Module, layer: ExpertLayer) -> list[torch.Tensor]:
    """Return the parameters of a layer's experts, in a model that is not sharded."""
    names = [layer.path(name) for name in (*layer.tensors, *layer.members)]
    refs = traversal.parameter_refs(model)
    return [ref.raw for ref in refs if any(fqn.is_within(ref.path, name) for name in names)]


def placed_share(model: nn.Module, layers: Sequence[ExpertLayer]) -> float:
    """Return the fraction of an unsharded model's parameters that are in these experts."""
    placed = sum(each.numel() for layer in layers for each in list_parameters(model, layer))
    return placed and placed / sum(each.numel() for each in model.parameters())


def tokenwise_entries(
    layers: Sequence[ExpertLayer], entries: Sequence[tuple[str, Any]]
) -> list[tuple[str, Any]]:
    """Return the entries that a ``cp_plan`` lacks, for fused experts to get this rank's tokens."""
    return [
        (layer.name, TOKENWISE)
        for layer in (layers if entries else ())
        if not layer.members and _find_tokenwise(layer.name, entries) is None
    ]


def get_control_group(dims: ParallelDims) -> Group:
    """Collective: return the fewest hosts that make whole replicas and whole groups of "ep"."""
    size = lcm(dims.size("ep"), dims.size("cp", "tp"))
    first = dims.rank() - dims.rank() % size
    return control_group(dims.group("ep"), tuple(range(first, first + size)))


def apply_ep(
    model: nn.Module,
    layers: Sequence[ExpertLayer],
    dims: ParallelDims,
    control: Group,
    entries: Sequence[tuple[str, Any]] = (),
) -> None:
    """Keep only this rank's experts, and send the tokens to the others. Does not communicate.

    Args:
        control: the ranks of `get_control_group`.
        entries: those of the ``cp_plan``.
    """
    most = max(ceil(layer.count / dims.size("ep")) for layer in layers)
    length = max(ListDispatcher.MESSAGE_LENGTH, FusedDispatcher.MESSAGE_LENGTH + most)
    handshake = module_state.ensure_state(model).handshake = Handshake(control, length)
    modules = dict(traversal.named_modules(model, aliases=True))
    for name in dict.fromkeys(layer.name for layer in layers):
        module, own = modules[name], [layer for layer in layers if layer.name == name]
        for layer in own:
            placement.place_experts(module, layer, dims)
        dispatcher = (_dispatch_lists if own[0].members else _dispatch_fused)(
            module, own, handshake
        )
        if (outer := _find_tokenwise(name, entries)) is not None:
            hook = modules[outer].register_forward_pre_hook(
                dispatcher.note_inputs, with_kwargs=True
            )
            module_state.track(modules[outer], hook)
    hooks.watch_hooks(model, layers)


def _find_tokenwise(name: str, entries: Sequence[tuple[str, Any]]) -> str | None:
    found = (outer for outer, entry in entries if entry == TOKENWISE and fqn.is_within(name, outer))
    return min(found, key=len, default=None)


def _dispatch_fused(
    module: nn.Module, layers: list[ExpertLayer], handshake: Handshake
) -> Dispatcher:
    (layer,) = layers
    dispatcher = FusedDispatcher(module, layer, handshake)
    module_state.patch_attr(module, "forward", dispatcher.forward)
    return dispatcher


def _dispatch_lists(
    module: nn.Module, layers: list[ExpertLayer], handshake: Handshake
) -> Dispatcher:
    experts = [module.get_submodule(name) for layer in layers for name in layer.members]
    for inner in dict.fromkeys(inner for expert in experts for inner in expert.modules()):
        name = choose_method(inner)
        module_state.wrap_method(inner, name, partial(_call_with_local_weights, inner))
    dispatcher = ListDispatcher(module, layers, handshake)
    module_state.wrap_method(module, "forward", dispatcher.run_loop)
    for index, expert in enumerate(experts):
        run = partial(dispatcher.run_expert, index)
        module_state.patch_attr(expert, choose_method(expert), run)
    return dispatcher


def _call_with_local_weights(
    module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for holder in (each for each in module.modules() if each._parameters):
            stack.enter_context(local_shards(holder))
        return call(*args, **kwargs)
