"""LoRA on a parameter that is no linear's weight, such as fused experts or a router's matrix.

No output is known to add a delta to, so as in PEFT the module computes with ``weight + delta``.
Pickled models name ``ParameterLora``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap.distributed import autograd
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import Adapter
from backendmap.model.sharded_param import own_call


@dataclass
class ParameterLora(Adapter):
    """Adds ``alpha / rank * B @ A`` to a matrix, or a product of its own to each of a stack.

    Attributes:
        is_transposed: whether the matrices are stored as (in, out).
    """

    rank: int
    alpha: float
    is_transposed: bool
    target: str = "weight"
    dropout = 0.0

    def __post_init__(self) -> None:
        self.names = (f"lora_A_{self.target}", f"lora_B_{self.target}")

    @property
    def kind(self) -> str:
        """Its key among the layer's adapters."""
        return f"lora_{self.target}"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factor_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the shapes of A and B, given the parameter's."""
        *experts, rows, columns = shape
        outputs, inputs = (columns, rows) if self.is_transposed else (rows, columns)
        return [(*experts, self.rank, inputs), (*experts, outputs, self.rank)]

    def add_to(self, layer: nn.Module, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Collective in backward: return this rank's part of the parameter, plus its delta."""
        with own_call(layer):
            weight = getattr(layer, self.target)
            left, right = self._local_factors(layer, a, b)
            add = torch.baddbmm if weight.dim() == 3 else torch.addmm
            # The module's code expects the parameter's own dtype.
            with torch.autocast(weight.device.type, enabled=False):
                return add(weight, left.to(weight.dtype), right.to(weight.dtype), alpha=self.scale)

    def _local_factors(
        self, layer: nn.Module, a: torch.Tensor, b: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        left, right = (a.mT, b.mT) if self.is_transposed else (b, a)
        sharding = module_state.get_partition(layer, self.target)
        # Our own factors are placed with their experts, and PEFT's are whole.
        if sharding is None or module_state.is_tp_sharded(layer, self.names[0]):
            return left, right
        (dim, partition), dims = sharding, module_state.get_dims(layer)
        assert dims is not None
        if (tp := dims.group("tp")).size > 1:
            left, right = (autograd.copy_to_tp_region(each, tp) for each in (left, right))
        if dim != left.dim() - 1:
            left = partition.select(left, dim, dims.rank(partition.axis))
        if dim != right.dim() - 2:
            right = partition.select(right, dim, dims.rank(partition.axis))
        return left, right


def is_stored_transposed(layer: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether PEFT takes a parameter's matrices for (in, out), as gpt-oss's experts declare."""
    return len(shape) == 3 and bool(vars(layer).get("is_transposed"))


def get_parameter_loras(layer: nn.Module) -> list[ParameterLora]:
    """Return the LoRAs on a module's parameters, in the order of those."""
    state = adapter_state.get_adapter_state(layer)
    adapters = state.additions.values() if state else ()
    found = {each.target: each for each in adapters if isinstance(each, ParameterLora)}
    return [found[name] for name in layer._parameters if name in found]


def apply_deltas(layer: Any) -> None:
    """Hide each adapted parameter behind an attribute that has the delta added."""
    state = adapter_state.ensure_adapter_state(layer)
    # A KeyboardInterrupt skips the hook that ends a call.
    restore_parameters(layer)
    for lora in () if state.is_disabled else get_parameter_loras(layer):
        # Each stage of a pipeline calls the modules around the layers, also without their weights.
        placement = module_state.get_stage_placement(layer, lora.target)
        if placement is not None and not placement.is_held:
            continue
        adapted = lora.add_to(layer, *(getattr(layer, name) for name in lora.names))
        state.shadows += ((lora.target, vars(layer).get(lora.target), adapted),)
        vars(layer)[lora.target] = adapted


def restore_parameters(layer: nn.Module) -> list[str]:
    """Undo `apply_deltas`. Returns the names that other code has replaced since."""
    state, replaced = adapter_state.ensure_adapter_state(layer), []
    for name, earlier, adapted in state.shadows:
        if vars(layer).get(name) is not adapted:
            replaced.append(name)
        elif earlier is None:
            del vars(layer)[name]
        else:
            vars(layer)[name] = earlier
    if state.shadows:
        state.shadows = ()
    return replaced
