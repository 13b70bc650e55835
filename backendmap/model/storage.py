"""How a backend stores its layers and weights. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.model import adapter_state, module_state, pp_shards, tp_shards
from backendmap.model.piece import Piece


class Storage:
    """Describes how a backend stores its layers and weights. Override what differs from torch.

    Where a method returns its default, the storage of native PyTorch is asked next. No method may
    communicate.

    Attributes:
        backend: the backend's name.
    """

    backend: str
    # Whether an override of `written` may use the full tensor, which `transfer` must then gather.
    _reads_whole: bool = True

    def inner(self, module: nn.Module) -> nn.Module | None:
        """Unwrap one level: return the module inside a wrapper, as ``.module`` is inside DDP.

        Wrappers are left out of logical names.

        Args:
            module: a module of this backend.

        Returns:
            The wrapped module, or None if ``module`` is not a wrapper.
        """
        return None

    def transposed(self, layer: nn.Module) -> bool:
        """Whether a linear's weight is (in, out) even in the native model, as ``Conv1D``'s is.

        Args:
            layer: a layer of this backend.

        Returns:
            True if `read` and `write` must transpose the weight, while the state dict does not.
        """
        return False

    def scale(self, layer: nn.Module) -> float | None:
        """Return the factor by which a layer multiplies its weight when it computes.

        Args:
            layer: a layer of this backend.

        Returns:
            The factor, or None if there is none.
        """
        return None

    def is_logical(self, layer: nn.Module, name: str) -> bool:
        """Whether a buffer, or the extra state, belongs to the logical model.

        Args:
            layer: a layer of this backend.
            name: the buffer's name, or "_extra_state".

        Returns:
            False for what the native layer would not have, such as a quantised weight's scales.
        """
        return True

    def piece(self, layer: nn.Module, name: str, tensor: torch.Tensor) -> Piece | None:
        """Describe this rank's local shard of a parameter or buffer.

        Args:
            layer: the layer that holds the tensor.
            name: the tensor's name on the layer.
            tensor: the tensor as the backend stores it, not gathered.

        Returns:
            The `Piece`, or None for an unsharded tensor that is stored as torch stores it.

        Raises:
            NotImplementedError: the backend stores the tensor in a way that it cannot describe.
        """
        return None

    def written(self, layer: nn.Module, name: str, whole: torch.Tensor) -> None:
        """Called after a write to a tensor: drop or refresh any cache or master copy of it.

        Args:
            layer: the layer that holds the tensor.
            name: the tensor's name on the layer.
            whole: the full tensor that was written; the local shard is already updated. From a
                checkpoint, it is read only if it is used.
        """

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """Unwrap a tensor subclass to its local elements, as ``DTensor.to_local`` does.

        Args:
            tensor: a parameter of this backend, or its gradient.

        Returns:
            A ``torch.Tensor`` that shares its memory with this rank's elements.
        """
        return tensor


def get_storages(obj: object) -> list[Storage]:
    """Return the storages to ask about a module or tensor, the most specific first."""
    names = dict.fromkeys([dispatch.backend_of(obj) or NATIVE_BACKEND, NATIVE_BACKEND])
    return [storage for name in names if (storage := dispatch.get_component(name, "storage"))]


def is_logical(layer: nn.Module, name: str) -> bool:
    """Whether all of a layer's storages count a buffer, or the extra state, as logical."""
    return all(storage.is_logical(layer, name) for storage in get_storages(layer))


def to_local(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's elements of ``tensor``, which is ``parameter`` or its gradient."""
    for storage in get_storages(parameter):
        tensor = storage.local(tensor)
    return tensor.detach()


@dataclass(frozen=True)
class ParamRef:
    """A reference to a parameter or buffer of one layer, with its logical name in the model.

    Attributes:
        path: the dotted logical name, such as "layers.0.up.weight".
        layer: the module that holds the tensor, without wrappers.
        name: the tensor's name on that layer, such as "weight".
    """

    path: str
    layer: nn.Module
    name: str

    @property
    def raw(self) -> torch.Tensor:
        """The tensor as the backend stores it, not gathered."""
        # Attribute access would gather on some backends.
        parameter = self.layer._parameters.get(self.name)
        tensor = self.layer._buffers[self.name] if parameter is None else parameter
        assert tensor is not None
        return tensor

    @property
    def is_parameter(self) -> bool:
        """Whether the tensor is a parameter, and not a buffer."""
        return self.name in self.layer._parameters

    @property
    def is_persistent(self) -> bool:
        """Whether the tensor belongs in the state dict."""
        return self.name not in self.layer._non_persistent_buffers_set

    def replace(self, tensor: Any) -> None:
        """Put another tensor in this one's place, bypassing the layer's ``__setattr__``.

        Args:
            tensor: the new parameter or buffer. Other layers that are tied keep the old one.
        """
        table = self.layer._parameters if self.is_parameter else self.layer._buffers
        table[self.name] = tensor

    def _storages(self) -> list[Storage]:
        """Return the storages to ask. The layer and its tensor may be of different backends."""
        if self.is_adapter:
            return get_storages(self.raw)
        both = [*get_storages(self.raw)[:-1], *get_storages(self.layer)]
        return list(dict.fromkeys(both))

    def piece(self) -> Piece:
        """Describe this rank's local shard of the tensor.

        Returns:
            The `stored_piece`, or else a piece that covers the full tensor.

        Raises:
            ValueError: as for `backend_and_piece`.
        """
        return self.stored_piece() or Piece.whole(self.raw)

    def stored_piece(self) -> Piece | None:
        """Describe this rank's local shard, if the tensor is sharded or in a backend's own form.

        Returns:
            The `Piece`, or None for an unsharded tensor that is stored as torch stores it.

        Raises:
            ValueError: as for `backend_and_piece`.
        """
        return self.backend_and_piece()[1]

    def backend_and_piece(self, *, tp_local: bool = False) -> tuple[str, Piece | None]:
        """Return the name of the backend that stores the tensor, and its `stored_piece`.

        Args:
            tp_local: describe this rank's tensor-parallel shard as if it were the full tensor,
                which is how the backend sees it.

        Returns:
            The backend's name, which is "hf" if no other claims the tensor, and the piece or None.

        Raises:
            ValueError: the tensor is lazy and has no shape, or was resized after `parallelize`.
        """
        raw = self.raw
        if nn.parameter.is_lazy(raw):
            raise ValueError(f"{self.path} has no shape yet. Run the lazy module once first.")
        backend, piece = NATIVE_BACKEND, None
        for storage in self._storages():
            if piece := storage.piece(self.layer, self.name, raw):
                backend = storage.backend
                break
        if tp_local:
            return backend, piece
        placement = module_state.get_stage_placement(self.layer, self.name)
        if placement is not None or self.is_tp_sharded:
            piece = self._compose_in_stage(piece or Piece.whole(raw))
            if placement is not None:
                piece = pp_shards.compose_stages(self.layer, placement, piece)
        return backend, piece

    def _piece_in_stage(self) -> Piece:
        """Return the `piece` among the ranks of this pipeline stage, as if there were no other."""
        stored = self.backend_and_piece(tp_local=True)[1]
        return self._compose_in_stage(stored or Piece.whole(self.raw))

    def _compose_in_stage(self, piece: Piece) -> Piece:
        if (shape := pp_shards.get_absent_shape(self)) is not None:
            piece = replace(piece, shape=shape, parts=[])
        if self.is_tp_sharded:
            piece = tp_shards.compose_shards(self.layer, self.name, piece)
        return piece

    @property
    def is_tp_sharded(self) -> bool:
        """Whether `parallelize` has sharded the tensor over the ranks of "tp", or of "ep"."""
        return module_state.is_tp_sharded(self.layer, self.name)

    @property
    def _is_ep_sharded(self) -> bool:
        """Whether the tensor belongs to experts, of which this rank keeps only its own."""
        sharding = module_state.get_partition(self.layer, self.name)
        return sharding is not None and sharding[1].axis == "ep"

    @property
    def is_adapter(self) -> bool:
        """Whether an adapter added the parameter to its layer, as LoRA adds ``lora_A``."""
        return self.name in adapter_state.adapter_parameter_names(self.layer)

    def shape_on_rank(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        """Return the shape of the tensor's tensor-parallel shard on another rank.

        Args:
            shape: the shape of the shard on this rank.
            rank: the other, global rank.

        Returns:
            The shape there, which is ``shape`` if `parallelize` has not sharded the tensor.
        """
        shape = pp_shards.get_absent_shape(self) or shape
        return tp_shards.shape_on_rank(self.layer, self.name, shape, rank)

    def check_not_meta(self, piece: Piece | None = None) -> None:
        """Raise if the tensor is on the meta device.

        Args:
            piece: the tensor's piece, if the caller already has it.

        Raises:
            ValueError: the tensor is on the meta device.
        """
        if (piece or self.piece()).tensor.is_meta:
            raise ValueError(
                f"{self.path} is on the meta device and has no values. "
                "Materialise it first, for example with model.to_empty(device=...)."
            )
