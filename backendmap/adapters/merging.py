"""The values that the base model's tensors would have with the active adapters merged.

Nothing here changes the model, and no rank needs more of a weight than it holds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from backendmap.adapters import linearity
from backendmap.adapters.layers import AnyLora, Lora, get_loras
from backendmap.adapters.targets import ModuleIndex
from backendmap.layout.boxes import Box, slices
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.description import describe, is_transposed
from backendmap.model.storage import ParamRef


def _active_loras(ref: ParamRef) -> list[AnyLora]:
    state = adapter_state.get_adapter_state(ref.layer)
    if state is None or state.is_disabled:
        return []
    return [lora for lora in get_loras(ref.layer) if lora.target == ref.name]


def merged_refs(model: nn.Module) -> list[ParamRef]:
    """Return the tensors that the active adapters change. Never communicates.

    A tied weight appears only under the names of the layers whose adapters change it.
    """
    return [ref for ref in traversal.tensor_refs(model) if _active_loras(ref)]


def check_mergeable(model: nn.Module, refs: list[ParamRef]) -> None:
    """Raise if a merge would change an output, apart from that of a tied layer."""
    layers = ModuleIndex(model)
    for ref in refs:
        for lora in _active_loras(ref):
            if isinstance(lora, Lora):
                reader = layers.reader_of(ref.layer) if lora.is_lookup else None
            else:
                reader = layers.parameter_reader(ref)
            if reader:
                raise ValueError(
                    f"{ref.path} is also used by {reader} itself, which a merge would change too. "
                    "Keep the adapter unmerged, or untie the weights first."
                )
            if isinstance(lora, Lora) and not linearity.is_linear_in_its_weight(ref.layer):
                raise ValueError(
                    f"The class of {ref.path} computes more than a linear map, so a merge would "
                    "change its output. Keep the adapter unmerged."
                )


def merge_key(ref: ParamRef) -> object:
    """Return a value that is equal for two names of a tied weight if their merged values are."""
    return tuple(id(ref.layer._parameters[n]) for lora in _active_loras(ref) for n in lora.names)


@dataclass(frozen=True)
class _Product:
    """``scale * left @ right``, in the coordinates of the stored weight."""

    left: torch.Tensor
    right: torch.Tensor
    scale: float

    def __call__(self, box: Box, values: torch.Tensor) -> torch.Tensor:
        *experts, rows, columns = slices(*box)
        left = self.left[(*experts, rows)].to(values)
        right = self.right[(*experts, slice(None), columns)].to(values)
        add = torch.baddbmm if experts else torch.addmm
        return add(values, left, right, alpha=self.scale)


def prepare_merge(ref: ParamRef) -> Callable[[Box, torch.Tensor], torch.Tensor]:
    """Collective if the model is sharded: gather the small parameters that change a tensor.

    Returns:
        A function that never communicates. Given a box of the stored tensor and the base's values
        there, it returns the merged values as a new tensor, in float32 or float64.
    """
    steps = []
    for lora in _active_loras(ref):
        a, b = (
            full_tensor.gather_full_tensor(ParamRef(name, ref.layer, name).piece())
            for name in lora.names
        )
        if isinstance(lora, Lora):
            is_flipped = lora.is_lookup != is_transposed(ref)
            scale = lora.scale / describe(ref.layer).scale
        else:
            is_flipped, scale = lora.is_transposed, lora.scale
        steps.append(_Product(a.mT, b.mT, scale) if is_flipped else _Product(b, a, scale))

    def merged(box: Box, values: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        values = values.detach().to(dtype, copy=not steps)
        with torch.autocast(values.device.type, enabled=False):
            for step in steps:
                values = step(box, values)
        return values

    return merged
