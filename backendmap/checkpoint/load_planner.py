"""Matching a model's weights to a checkpoint's tensors, and rejecting mismatches."""

from __future__ import annotations

import math

import torch
from torch import nn

from backendmap.checkpoint.formats import huggingface, quantization
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.local_state import StateEntry, lora_scales, token_indices
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.messages import format_names
from backendmap.distributed.process_group import as_bytes
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict, traversal
from backendmap.model.integration import get_integration


class LoadPlan:
    """Which stored tensor fills each weight. Never communicates.

    The constructor checks names, shapes and dtypes. No tensor is read before ``check_values``.

    Attributes:
        pairs: each weight to fill, with its stored tensor.
        tied_duplicates: each tied weight, with a further tensor stored under one of its names.
        stored_names: maps a weight's name in the model to its names in the checkpoint.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: list[StateEntry],
        checkpoint: Checkpoint[LazyTensor],
        *,
        strict: bool,
    ) -> None:
        self.checkpoint = checkpoint
        dtypes = {ref.path: entry.piece.dtype for entry in weights for ref in entry.refs}
        names, root = set(dtypes), traversal.unwrap(model)
        stored = quantization.for_model(checkpoint.weights_with_aliases(), dtypes)
        stored = get_integration(root).map_checkpoint_keys(root, names, stored)
        excluded = set(checkpoint.excluded)
        # An integration may compute what the files lack, but a frozen weight stays as it is.
        stored = {name: tensor for name, tensor in stored.items() if name not in excluded}
        quantization.check_readable(stored.values())
        first_names = {id(tensor): name for name, tensor in checkpoint.weights.items()}
        self.pairs: list[tuple[StateEntry, LazyTensor]] = []
        self.tied_duplicates: list[tuple[StateEntry, LazyTensor]] = []
        self.stored_names: dict[str, list[str]] = {}
        missing = []
        for entry in weights:
            sources = list(
                dict.fromkeys(stored[ref.path] for ref in entry.refs if ref.path in stored)
            )
            if not sources:
                missing.append(entry)
                continue
            for tensor in sources:
                self._check_compatible(entry, tensor)
            self.pairs.append((entry, sources[0]))
            self.tied_duplicates += [(entry, tensor) for tensor in sources[1:]]
            self.stored_names[entry.name] = [first_names.get(id(tensor), "") for tensor in sources]

        stateful_modules = state_dict.modules_with_extra_state(model)
        missing_names = [entry.name for entry in missing if entry.name not in excluded] + [
            key for key in stateful_modules if key not in checkpoint.modules
        ]
        unexpected = [name for name in stored if name not in names]
        unexpected += [key for key in checkpoint.modules if key not in stateful_modules]
        if strict or (weights and not self.pairs):
            hint = "Build the model that was saved" + (
                ", or pass strict=False." if self.pairs else "."
            )
            if unexpected and checkpoint.scales.keys() - lora_scales(model).keys():
                hint = "It has a LoRA. Call add_lora() as in the run that saved it, and then load."
            check_names(checkpoint, "model", missing_names, unexpected, hint)
        if on_meta := [entry.name for entry in missing if entry.piece.tensor.is_meta]:
            raise KeyError(
                f"{checkpoint.path} lacks {format_names(on_meta)}, which would stay on the meta "
                "device. Initialize those tensors first."
            )
        for name, scale in lora_scales(model).items():
            if not math.isclose(scale, saved := checkpoint.scales.get(name, scale)):
                raise ValueError(
                    f"The LoRA of {name or 'the model'} has alpha / r = {scale:g}, and had "
                    f"{saved:g} in {checkpoint.path}. Add it with the alpha that it was saved with."
                )
        for name, ids in token_indices(model).items():
            if (saved_ids := checkpoint.token_indices.get(name, ids)) != ids:
                raise ValueError(
                    f"The trainable tokens of {name} are {ids!s:.80}, and were {saved_ids!s:.80} "
                    f"in {checkpoint.path}. Add the adapter with those trainable_token_indices."
                )
        full_tensor.warn_if_lossy([(entry.refs[0], entry.piece) for entry, _ in self.pairs])

    def _check_compatible(self, entry: StateEntry, stored: LazyTensor) -> None:
        ref, piece, where = entry.refs[0], entry.piece, self.checkpoint.path
        full_tensor.check_writable(ref, piece)
        # The codes of a quantised weight would be mistaken for its values.
        is_quantised = stored.dtype.itemsize == 1 and piece.dtype.is_floating_point
        # What is still float8 in a Hugging Face folder has no scales.
        if self.checkpoint.format == huggingface.FORMAT and stored.dtype in quantization.FLOAT8:
            is_quantised = False
        if not torch.can_cast(stored.dtype, piece.dtype) or (
            is_quantised and stored.dtype != piece.dtype and ref.is_parameter
        ):
            raise TypeError(
                f"{entry.name} is {piece.dtype} in the model, which cannot take the "
                f"{stored.dtype} of {where}. Cast the model, or dequantise the checkpoint."
            )
        if stored.shape != piece.shape:
            raise ValueError(
                f"{entry.name} has the shape {piece.shape} in the model, and {stored.shape} in "
                f"{where}. Build the model with the sizes that it was saved with."
            )

    @property
    def has_values_to_check(self) -> bool:
        return bool(self.tied_duplicates) or any(entry.piece._codec for entry, _ in self.pairs)

    def check_values(self) -> None:
        """Raise if tied weights were saved with different values, or one cannot be quantised."""
        first = {entry.name: stored for entry, stored in self.pairs}
        for entry, duplicate in self.tied_duplicates:
            for box in (
                entry.local_views(replicas=False)
                or [Box.full(duplicate.shape)][: not entry.is_sharded]
            ):
                one, other = (
                    tensor.read(box).to(entry.piece.dtype)
                    for tensor in (first[entry.name], duplicate)
                )
                if not torch.equal(as_bytes(one), as_bytes(other)):
                    raise ValueError(
                        f"{format_names(ref.path for ref in entry.refs)} are tied in the model, "
                        f"but differ in {self.checkpoint.path}. Untie the model."
                    )
        for entry, stored in self.pairs:
            if entry.piece._codec is not None:
                full_tensor.check_assignable(
                    entry.refs[0], entry.piece, stored.read(), stored.shape
                )


def check_names(
    checkpoint: Checkpoint[LazyTensor],
    subject: str,
    missing: list[str],
    unexpected: list[str],
    hint: str,
) -> None:
    """Raise a KeyError that lists the missing and unexpected names, if there are any."""
    problems = [f"lacks the {subject}'s {format_names(missing)}"] if missing else []
    problems += [f"has {format_names(unexpected)}, which the {subject} lacks"] if unexpected else []
    if problems:
        raise KeyError(f"{checkpoint.path} {', and '.join(problems)}. {hint}")
