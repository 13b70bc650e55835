"""PEFT's LoRA on the parameters of a parallelized module, such as fused experts.

PEFT would add the full delta, by changing the module's class during each call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from backendmap.adapters.parameter_lora import ParameterLora
from backendmap.adapters.peft_format import unflatten_factor
from backendmap.core import dispatch
from backendmap.model import expert_shards, module_state
from backendmap.model.storage import ParamRef

_METHOD = "_activate_lora"
_CURE = "Use backendmap.adapters.add_lora(target_parameters=...)."


def check_target(name: str, layer: nn.Module, parameter: str) -> None:
    """Raise unless a delta can be added to this rank's part of a parameter."""
    ref = ParamRef(name, layer, parameter)
    if not ref.is_tp_sharded:
        return
    if dispatch.kind_of(layer) in ("linear", "embedding"):
        raise NotImplementedError(
            f"{name} is sharded, and PEFT's target_parameters would adapt one rank's shard. Name "
            "the layer in target_modules instead."
        )
    # Whole factors need a gradient from every rank, and so a module that every rank calls.
    if ref._is_ep_sharded and layer not in expert_shards.find_expert_layers(layer):
        raise NotImplementedError(
            f"{name} runs only on its expert's rank, where PEFT's target_parameters cannot follow "
            f"it. {_CURE}"
        )


def patch_wrapper(wrapper: Any, layer: nn.Module) -> None:
    """Make a ``ParamWrapper`` add only this rank's part of the delta. Its factors stay whole."""
    if not hasattr(type(wrapper), _METHOD):
        raise NotImplementedError(
            f"This PEFT's target_parameters cannot follow a sharded model. {_CURE}"
        )
    module_state.patch_attr(wrapper, _METHOD, partial(_activate, wrapper, layer))


@contextmanager
def _activate(wrapper: Any, layer: nn.Module, adapters: list[str]) -> Iterator[None]:
    # Inside the layer's hooks, since a backend may gather the parameter in one of them.
    forward = partial(_forward, wrapper, layer, adapters, layer.forward)
    with module_state.replaced_attrs(layer, {"forward": forward}):
        yield


def _forward(
    wrapper: Any,
    layer: nn.Module,
    adapters: list[str],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name = wrapper.parameter_name
    shape = ParamRef(name, layer, name).piece().shape
    is_transposed = len(shape) == 3 and not vars(wrapper).get("_did_swap_in_out_features")
    with ExitStack() as stack:
        for key in (key for key in adapters if key in wrapper.lora_A):
            rank = wrapper.r[key]
            lora = ParameterLora(rank, wrapper.scaling[key] * rank, is_transposed, name)
            a = unflatten_factor("lora_A", wrapper.lora_A[key].weight, shape)
            b = unflatten_factor("lora_B", wrapper.lora_B[key].weight, shape)
            stack.enter_context(
                module_state.replaced_attrs(layer, {name: lora.add_to(layer, a, b)})
            )
        return forward(*args, **kwargs)
