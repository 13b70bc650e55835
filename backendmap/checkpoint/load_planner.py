"""Pairing a model's weights with a checkpoint's, and refusing what does not fit."""

from __future__ import annotations

import math

import torch
from torch import nn

from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.local_state import StateEntry, lora_scales
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.messages import format_names
from backendmap.distributed.process_group import as_bytes
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict, traversal
from backendmap.model.integration import get_integration


class LoadPlan:
    """Never communicates, and reads no tensor before ``check_values``.

    Attributes:
        pairs: each weight that will be filled, and from what.
        twins: a tied weight with a further tensor that is stored under one of its names.
        stored_as: for the model's name of a weight, the checkpoint's names.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: list[StateEntry],
        contents: Checkpoint[LazyTensor],
        *,
        strict: bool,
    ) -> None:
        self.contents = contents
        names = {ref.path for holding in weights for ref in holding.refs}
        stored = get_integration(traversal.unwrap(model)).map_checkpoint_keys(
            traversal.unwrap(model), names, contents.named()
        )
        first_names = {id(tensor): name for name, tensor in contents.weights.items()}
        self.pairs: list[tuple[StateEntry, LazyTensor]] = []
        self.twins: list[tuple[StateEntry, LazyTensor]] = []
        self.stored_as: dict[str, list[str]] = {}
        missing = []
        for holding in weights:
            found = list(dict.fromkeys(stored[s.path] for s in holding.refs if s.path in stored))
            if not found:
                missing.append(holding)
                continue
            for tensor in found:
                self._check_fits(holding, tensor)
            self.pairs.append((holding, found[0]))
            self.twins += [(holding, tensor) for tensor in found[1:]]
            self.stored_as[holding.name] = [first_names.get(id(tensor), "") for tensor in found]

        extras = state_dict.modules_with_extra_state(model)
        absent = [h.name for h in missing] + [key for key in extras if key not in contents.modules]
        unknown = [name for name in stored if name not in names]
        unknown += [key for key in contents.modules if key not in extras]
        if strict or (weights and not self.pairs):
            hint = "Build the model that was saved" + (
                ", or pass strict=False." if self.pairs else "."
            )
            if unknown and contents.scales.keys() - lora_scales(model).keys():
                hint = "It has a LoRA. Call add_lora() as in the run that saved it, and then load."
            check_names(contents, "model", absent, unknown, hint)
        if hollow := [holding.name for holding in missing if holding.piece.tensor.is_meta]:
            raise KeyError(
                f"{contents.path} lacks {format_names(hollow)}, which would stay on the meta device. "
                "Give that values first."
            )
        for name, scale in lora_scales(model).items():
            if not math.isclose(scale, saved := contents.scales.get(name, scale)):
                raise ValueError(
                    f"The LoRA of {name or 'the model'} has alpha / r = {scale:g}, and had "
                    f"{saved:g} in {contents.path}. Add it with the alpha that it was saved with."
                )
        full_tensor.warn_if_lossy([(holding.refs[0], holding.piece) for holding, _ in self.pairs])

    def _check_fits(self, holding: StateEntry, stored: LazyTensor) -> None:
        ref, piece, where = holding.refs[0], holding.piece, self.contents.path
        full_tensor.check_writable(ref, piece)
        if stored.shape != piece.shape:
            raise ValueError(
                f"{holding.name} has the shape {piece.shape} in the model, and {stored.shape} in "
                f"{where}. Build the model with the sizes that it was saved with."
            )
        # Codes of a quantised weight would pass for its values.
        coded = stored.dtype.itemsize == 1 and piece.dtype.is_floating_point
        if not torch.can_cast(stored.dtype, piece.dtype) or (
            coded and stored.dtype != piece.dtype and ref.is_parameter
        ):
            raise TypeError(
                f"{holding.name} is {piece.dtype} in the model, which cannot take the "
                f"{stored.dtype} of {where}. Cast the model, or dequantise the checkpoint."
            )

    @property
    def has_values_to_check(self) -> bool:
        return bool(self.twins) or any(holding.piece._codec for holding, _ in self.pairs)

    def check_values(self) -> None:
        first = {holding.name: stored for holding, stored in self.pairs}
        for holding, twin in self.twins:
            for box in (
                holding.views(copies=False) or [Box.full(twin.shape)][: not holding.is_split]
            ):
                one, other = (
                    s.read(box).to(holding.piece.dtype) for s in (first[holding.name], twin)
                )
                if not torch.equal(as_bytes(one), as_bytes(other)):
                    raise ValueError(
                        f"{format_names(ref.path for ref in holding.refs)} are tied in the model, but "
                        f"differ in {self.contents.path}. Untie the model."
                    )
        for holding, stored in self.pairs:
            if holding.piece._codec is not None:
                full_tensor.check_assignable(
                    holding.refs[0], holding.piece, stored.read(), stored.shape
                )


def check_names(
    contents: Checkpoint[LazyTensor], what: str, absent: list[str], unknown: list[str], hint: str
) -> None:
    faults = [f"lacks the {what}'s {format_names(absent)}"] if absent else []
    faults += [f"has {format_names(unknown)}, which the {what} lacks"] if unknown else []
    if faults:
        raise KeyError(f"{contents.path} {', and '.join(faults)}. {hint}")
