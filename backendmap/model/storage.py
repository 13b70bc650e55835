"""What a backend says about its layers and weights. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.model import adapter_state, module_state, tp_shards
from backendmap.model.piece import Piece


class Storage:
    """A backend's storage. Where it has no answer, that of plain PyTorch is asked next.

    Attributes:
        backend: the backend's name.
    """

    backend: str

    def inner(self, module: nn.Module) -> nn.Module | None:
        """Return the module that ``module`` merely wraps, if it is a wrapper."""
        return None

    def transposed(self, layer: nn.Module) -> bool:
        """Whether this linear's weight is (in, out) even in the plain model."""
        return False

    def scale(self, layer: nn.Module) -> float | None:
        """Return the factor that the layer applies to its weight, if it has one."""
        return None

    def is_logical(self, layer: nn.Module, name: str) -> bool:
        """Whether the plain layer has this buffer, or "_extra_state", too. A scale it has not."""
        return True

    def piece(self, layer: nn.Module, name: str, tensor: torch.Tensor) -> Piece | None:
        """Describe ``tensor``, the raw parameter or buffer that ``layer`` keeps as ``name``.

        Return None for one that is whole and plain.
        """
        return None

    def written(self, layer: nn.Module, name: str, whole: torch.Tensor) -> None:
        """Drop or renew any copy that is outdated, now that the piece holds ``whole``."""

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's elements of a parameter or gradient as an ordinary tensor."""
        return tensor


def get_storages(obj: object) -> list[Storage]:
    """Return the storages to ask about a module or tensor, the most specific first."""
    names = dict.fromkeys([dispatch.backend_of(obj) or NATIVE_BACKEND, NATIVE_BACKEND])
    return [storage for name in names if (storage := dispatch.get_component(name, "storage"))]


def is_logical(layer: nn.Module, name: str) -> bool:
    return all(storage.is_logical(layer, name) for storage in get_storages(layer))


def to_local(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's elements of ``tensor``, which is ``parameter`` or its gradient."""
    for storage in get_storages(parameter):
        tensor = storage.local(tensor)
    return tensor.detach()


@dataclass(frozen=True)
class ParamRef:
    """A parameter or buffer of one layer, under its logical name in the model."""

    path: str
    layer: nn.Module
    name: str

    @property
    def raw(self) -> torch.Tensor:
        # Attribute access would gather on some backends.
        parameter = self.layer._parameters.get(self.name)
        tensor = self.layer._buffers[self.name] if parameter is None else parameter
        assert tensor is not None
        return tensor

    @property
    def is_parameter(self) -> bool:
        return self.name in self.layer._parameters

    @property
    def is_persistent(self) -> bool:
        return self.name not in self.layer._non_persistent_buffers_set

    def replace(self, tensor: Any) -> None:
        table = self.layer._parameters if self.is_parameter else self.layer._buffers
        table[self.name] = tensor

    def _storages(self) -> list[Storage]:
        """Return the storages to ask: a plain layer may hold a backend's parameter, or reverse."""
        if self.is_adapter:
            return get_storages(self.raw)
        both = [*get_storages(self.raw)[:-1], *get_storages(self.layer)]
        return list(dict.fromkeys(both))

    def piece(self) -> Piece:
        return self.stored_piece() or Piece.whole(self.raw)

    def stored_piece(self) -> Piece | None:
        """Return the piece if a backend keeps the tensor its own way; None if it is plain."""
        return self.backend_and_piece()[1]

    def backend_and_piece(self, *, tp_local: bool = False) -> tuple[str, Piece | None]:
        """Return the name of the backend that stores the tensor, and its `stored_piece`.

        Args:
            tp_local: describe this rank's tensor-parallel shard as if it were the full tensor,
                which is how the backend sees it.

        Raises:
            ValueError: the tensor is a lazy parameter without a shape.
        """
        raw = self.raw
        if nn.parameter.is_lazy(raw):
            raise ValueError(f"{self.path} has no shape yet. Run the lazy module once first.")
        backend, piece = NATIVE_BACKEND, None
        for storage in self._storages():
            if piece := storage.piece(self.layer, self.name, raw):
                backend = storage.backend
                break
        if not tp_local and self.is_tp_sharded:
            piece = tp_shards.compose_shards(self.layer, self.name, piece or Piece.whole(raw))
        return backend, piece

    @property
    def is_tp_sharded(self) -> bool:
        """Whether `parallelize` has sharded the tensor over the tensor-parallel ranks."""
        return module_state.is_tp_sharded(self.layer, self.name)

    @property
    def is_adapter(self) -> bool:
        """Whether an adapter added the parameter to its layer, as LoRA adds ``lora_A``."""
        return self.name in adapter_state.adapter_parameter_names(self.layer)

    def shape_on_rank(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        """Return the shape of the tensor-parallel shard on a global rank, given that on this one."""
        return tp_shards.shape_on_rank(self.layer, self.name, shape, rank)

    def check_not_meta(self, piece: Piece | None = None) -> None:
        """Raise a ValueError if the tensor, or its given ``piece``, is on the meta device."""
        if (piece or self.piece()).tensor.is_meta:
            raise ValueError(
                f"{self.path} is on the meta device and has no values. "
                "Give it memory first, for example with model.to_empty(device=...)."
            )
