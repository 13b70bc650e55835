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
from backendmap.model import module_state
from backendmap.model.adapter_state import DEFAULT, ParameterAdapter
from backendmap.model.sharded_param import local_shards


@dataclass
class ParameterLora(ParameterAdapter):
    """Adds ``alpha / rank * B @ A`` to a matrix, or a product of its own to each of a stack.

    Attributes:
        is_transposed: whether the matrices are stored as (in, out).
    """

    rank: int
    alpha: float
    is_transposed: bool
    target: str = "weight"
    adapter_name: str = DEFAULT
    dropout = 0.0
    use_dora = has_bias = is_tied = is_lookup = False

    @property
    def names(self) -> tuple[str, ...]:
        return f"lora_A_{self.target}{self.suffix}", f"lora_B_{self.target}{self.suffix}"

    @property
    def kind(self) -> str:
        return f"lora_{self.target}{self.suffix}"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factor_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the shapes of A and B, given the parameter's."""
        *experts, rows, columns = shape
        outputs, inputs = (columns, rows) if self.is_transposed else (rows, columns)
        return [(*experts, self.rank, inputs), (*experts, outputs, self.rank)]

    def adapt(self, layer: Any) -> torch.Tensor:
        return self.add_to(layer, *(getattr(layer, name) for name in self.names))

    def add_to(self, layer: nn.Module, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Collective in backward: return this rank's part of the parameter, plus its delta."""
        with local_shards(layer):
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
