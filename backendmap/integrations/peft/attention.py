"""PEFT's LoRA on a sharded ``nn.MultiheadAttention``.

PEFT would merge the full deltas into the weights for each call, and take them out again.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from backendmap.adapters import trainable
from backendmap.adapters.parameter_lora import ParameterLora
from backendmap.core.imports import ABSENT
from backendmap.integrations.peft.full_params import summon_full_params
from backendmap.model import module_state


def patch_attention(name: str, wrapper: Any) -> None:
    """Make the wrapper compute on shards, and merge into full weights."""
    module_state.patch_attr(wrapper, "forward", partial(_attend, wrapper))
    for method in ("merge", "unmerge"):
        module_state.patch_attr(wrapper, method, partial(_merge, name, wrapper, method))


def _merge(name: str, wrapper: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
    groups, projection = trainable.model_groups(wrapper), wrapper.base_layer.out_proj
    with (
        summon_full_params(wrapper, groups, f"{method}() of {name}"),
        module_state.replaced_attrs(projection, {method: ABSENT}),
    ):
        getattr(type(wrapper), method)(wrapper, *args, **kwargs)
        wrapper._restore_weights()  # It has put plain tensors in place of the parameters.


def _attend(wrapper: Any, /, query: Any, *args: Any, **kwargs: Any) -> Any:
    """Collective: the wrapper's ``forward``, which adds this rank's part of each delta."""
    if wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs:
        return type(wrapper).forward(wrapper, query, *args, **kwargs)
    layer = wrapper.base_layer
    targets = (wrapper, "in_proj_weight"), (layer.out_proj, "weight")
    with ExitStack() as stack:
        for holder, name in targets:
            base = holder.get_base_layer()
            for key in (key for key in holder.active_adapters if key in holder.lora_A):
                lora = ParameterLora(rank := holder.r[key], holder.scaling[key] * rank, False, name)
                weight = lora.add_to(base, holder.lora_A[key].weight, holder.lora_B[key].weight)
                stack.enter_context(module_state.replaced_attrs(base, {name: weight}))
        return tuple(x if x is None else x.to(query.dtype) for x in layer(query, *args, **kwargs))
