"""``merge`` and ``remove``."""

from __future__ import annotations

import warnings

import torch
from torch import nn

from backendmap.adapters import hooks, linearity, trainable
from backendmap.adapters.layers import Bias, Lora, get_lora
from backendmap.adapters.targets import ModuleIndex
from backendmap.core import dispatch
from backendmap.distributed.consensus import collective_check
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.description import describe, is_transposed
from backendmap.model.integration import is_library_model
from backendmap.model.storage import ParamRef

_HINT = "Pass the same model on every rank."


def merge(model: nn.Module) -> nn.Module:
    """Collective if the model is sharded: make the adapters part of the weights; return the model.

    What they froze is trainable again. A quantised weight is quantised again, with a warning.
    """
    ranks = trainable.model_groups(model)
    with collective_check(ranks, "merge()", _HINT) as check:
        check.must_match = list(layers := _adapted(model))
        loras = {name: lora for name, layer in layers.items() if (lora := get_lora(layer))}
        weights = {
            name: ParamRef(traversal.join_name(name, "weight"), layers[name], "weight")
            for name in loras
        }
        _check_mergeable(model, list(weights.values()))
    factors = {
        name: [
            full_tensor.gather_full_tensor(ParamRef(own, layers[name], own).piece())
            for own in Lora.names
        ]
        for name in loras
    }
    with collective_check(ranks, "merge()", _HINT):
        for name, pair in factors.items():
            if not all(factor.isfinite().all() for factor in pair):
                raise ValueError(
                    f"The LoRA of {name or 'the model'} is not finite, and would spoil the weight. "
                    "Load an earlier one, or remove() it."
                )
        full_tensor.warn_if_lossy([(ref, ref.piece()) for ref in weights.values()])
        _warn_of_new_biases(model, layers)
    for name, ref in weights.items():
        _fold(ref, loras[name], *factors[name])
        # If memory runs out at a later layer, this one must not count twice.
        spent = ParamRef("lora_B", ref.layer, "lora_B")
        full_tensor.write_local_shard(spent, spent.piece(), torch.zeros_like(factors[name][1]))
    _end(model, keep_biases=True)
    return model


def remove(model: nn.Module) -> nn.Module:
    """Collective if the model is sharded: take all adapters off, and return the model as it was."""
    with collective_check(trainable.model_groups(model), "remove()", _HINT) as check:
        check.must_match = list(layers := _adapted(model))
        earlier = [
            (ParamRef(traversal.join_name(name, own), layer, own), value)
            for name, layer in layers.items()
            for own, value in adapter_state.ensure_adapter_state(layer).originals.items()
            if not value.is_meta
        ]
        for ref, value in earlier:
            piece = ref.piece()
            if value.shape != piece.shape:
                raise ValueError(
                    f"{ref.path} was resized from {tuple(value.shape)} to {piece.shape} under the "
                    "adapter, so its earlier values do not fit. Call merge(), or load the base "
                    "model again."
                )
            full_tensor.check_assignable(ref, piece, value, piece.shape)
    for ref, value in earlier:
        full_tensor.write_local_shard(ref, ref.piece(), value)
    _end(model, keep_biases=False)
    return model


def _adapted(model: nn.Module) -> dict[str, nn.Module]:
    trainable.before_params_change(model)
    return trainable.require_adapted(model)


def _check_mergeable(model: nn.Module, weights: list[ParamRef]) -> None:
    holders, layers = traversal.refs_by_tensor(traversal.parameter_refs(model)), ModuleIndex(model)
    for ref in weights:
        piece = ref.piece()
        ref.check_not_meta(piece)
        full_tensor.check_writable(ref, piece)
        others = [other.path for other in holders[id(ref.raw)] if other.layer is not ref.layer]
        reader = dispatch.kind_of(ref.layer) == "embedding" and layers.reader_of(ref.layer)
        if others or reader:
            cause = f"is tied to {others[0]}" if others else f"is also used by {reader} itself"
            raise ValueError(
                f"{ref.path} {cause}, which a merge would change too. Keep the adapter unmerged, "
                "or untie the weights first."
            )
        if not linearity.is_linear_in_its_weight(ref.layer):
            raise ValueError(
                f"The class of {ref.path} computes more than a linear map, so a merge would "
                "change its output. Keep the adapter unmerged."
            )


def _warn_of_new_biases(model: nn.Module, layers: dict[str, nn.Module]) -> None:
    new = [
        name
        for name, layer in layers.items()
        if "bias" in adapter_state.adapter_parameter_names(layer)
    ]
    if new and is_library_model(traversal.unwrap(model)):
        warnings.warn(
            f"{len(new)} layers, such as {new[0]}, keep a bias that their architecture lacks, and "
            "from_pretrained() would drop it. To store them, use adapters.save() before a merge.",
            stacklevel=3,
        )


def _fold(ref: ParamRef, lora: Lora, a: torch.Tensor, b: torch.Tensor) -> None:
    """Collective if the weight is sharded: add the product of the factors to it."""
    piece = ref.piece()
    dtype = torch.float64 if piece.dtype == torch.float64 else torch.float32
    whole = full_tensor.gather_full_tensor(piece).to(dtype)
    target = whole.T if lora.is_lookup != is_transposed(ref) else whole
    with torch.autocast(whole.device.type, enabled=False):
        target.addmm_(b.to(whole), a.to(whole), alpha=lora.scale / describe(ref.layer).scale)
    full_tensor.write_local_shard(ref, piece, whole.to(piece.dtype))


def _end(model: nn.Module, *, keep_biases: bool) -> None:
    """Collective if the model is sharded: take the adapters off, and thaw what they froze."""
    for _, layer in traversal.named_modules(model):
        if (record := adapter_state.get_adapter_state(layer)) is None:
            continue
        for name, flag in record.flags.items():
            if layer._parameters.get(name) is not None:
                trainable.set_trainable(ParamRef(name, layer, name), flag)
        record.flags.clear()
        record.originals.clear()
        for kind, addition in list(record.additions.items()):
            if isinstance(addition, Bias) and (keep_biases or addition.is_merged):
                addition.is_merged = True
                continue
            for name in addition.names:
                trainable.set_trainable(ParamRef(name, layer, name), False)
                adapter_state.remove_parameter(layer, name)
            del record.additions[kind]
        # A kept bias still needs the hooks, unless the layer's class adds it.
        if not record.additions or hooks.adds_its_bias(layer):
            adapter_state.drop_adapter_state(layer)
    trainable.after_params_change(model)
