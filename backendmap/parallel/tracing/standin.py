"""A model's own code around made-up weights, on the CPU.

Its linears give fixed noise, whatever they are fed. So it costs little for a model of any size,
needs no real weight, and shows all that happens between one linear and the next.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from backendmap.layers import additions
from backendmap.layers.storage import Slot
from backendmap.parallel import copying, hub
from backendmap.parallel.tensor.inventory import Inventory
from backendmap.parallel.tracing import hollow

_SMALL = 1 << 16


class StandIn:
    def __init__(self, model: nn.Module) -> None:
        self.hollows = hollow.Hollows()
        self._outputs: dict[tuple[str, tuple[int, ...]], torch.Tensor] = {}
        self.template = copying.plain_copy(model, self._for_slot, _on_cpu)
        hub.make_portable(self.template)
        # An adapter follows its layer, however that is split.
        for module in self.template.modules():
            additions.strip(module)
        self.inventory = Inventory(self.template)

    def _for_slot(self, slot: Slot) -> torch.Tensor:
        if not slot.is_parameter:
            return _on_cpu(slot.raw)
        piece = slot.piece()
        shape = piece.shape
        if not piece.dtype.is_floating_point:
            values = torch.ones(shape, dtype=piece.dtype)
            return nn.Parameter(values, requires_grad=piece.dtype.is_complex)
        if len(shape) < 2:
            # Positive, for code that takes a root or a logarithm.
            return nn.Parameter(1 + hollow.noise(shape, slot.path) / 2)
        if torch.Size(shape).numel() > _SMALL:
            return nn.Parameter(self.hollows.make(shape, slot.path))
        return nn.Parameter(hollow.noise(shape, slot.path) * max(shape[-1], 1) ** -0.5)

    def fresh(self, *, training: bool) -> nn.Module:
        """Return a copy that no earlier run has changed."""

        def own(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, nn.Parameter):
                return tensor
            # A large one shares its memory, but not the history that a write to a cache leaves.
            return tensor.data if tensor.numel() > _SMALL else tensor.clone()

        model = copying.again(self.template, own)
        for module in model.modules():
            vars(module)["training"] = training
        return model

    def output_of(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """Return what a linear gives for an input of this shape. Do not change it."""
        shape = (*x.shape[:-1], self.inventory.layers[name].shape[0])
        if (name, shape) not in self._outputs:
            # Features differ in scale, so that a statistic of some is not that of all.
            values = hollow.noise(shape, name) * torch.linspace(0.3, 1, shape[-1])
            # Each passes a ReLU at least once.
            values.view(-1, shape[-1])[:1].abs_().add_(0.05)
            self._outputs[name, shape] = values
        return self._outputs[name, shape].to(x.dtype)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    floats = tensor.is_floating_point()
    if not tensor.is_meta:
        return tensor.detach().to("cpu", torch.float32 if floats else tensor.dtype, copy=True)
    if floats:
        return 1 + hollow.noise(tensor.shape, "") / 2
    return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)


def inputs_for_a_run(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return a copy on the CPU, in which the values that may carry a gradient do."""

    def copied(name: str, value: Any) -> Any:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            made = _on_cpu(tensor)
            carries = made.is_floating_point() and "mask" not in name
            return made.requires_grad_().clone() if carries else made

        # A run may change an object such as a cache.
        return tree_map_only(torch.Tensor, convert, copying.of_objects(value))

    return {name: copied(name, value) for name, value in inputs.items()}
