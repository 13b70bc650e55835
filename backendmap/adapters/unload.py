"""Taking adapters off a model: ``merge`` and ``remove``, and for a while ``disable_adapter``."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from backendmap.adapters import hooks, merging, parameter_lora, trainable
from backendmap.adapters.layers import Bias, get_loras
from backendmap.core import fqn
from backendmap.distributed.consensus import collective_check
from backendmap.layout.boxes import Box
from backendmap.model import adapter_state, full_tensor, module_state, traversal
from backendmap.model.integration import is_library_model
from backendmap.model.storage import ParamRef

_HINT = "Pass the same model on every rank."


def merge(model: nn.Module) -> nn.Module:
    """Collective if the model is sharded: merge the adapters into the weights, in place.

    The LoRA parameters are removed, BitFit's biases stay, and the weights that the adapters froze
    are trainable again. A quantised weight is quantised again, with a `LossyWriteWarning`.

    Args:
        model: a model with at least one adapter.

    Returns:
        The same model.

    Raises:
        ValueError: the model has no adapter; a weight with a LoRA is tied, is on the meta device,
            or belongs to a class that computes more than a linear map; a LoRA is not finite; or
            the ranks' adapters differ.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine.
        RuntimeError: the backend has a weight locked.
    """
    groups = trainable.model_groups(model)
    with collective_check(groups, "merge()", _HINT) as check:
        check.must_match = list(layers := _check_adapted(model))
        loras = {
            ParamRef(traversal.join_name(name, lora.target), layer, lora.target): lora
            for name, layer in layers.items()
            for lora in get_loras(layer)
        }
        _check_mergeable(model, list(loras))
    factors = {
        ref: [
            full_tensor.gather_full_tensor(ParamRef(own, ref.layer, own).piece())
            for own in lora.names
        ]
        for ref, lora in loras.items()
    }
    with collective_check(groups, "merge()", _HINT):
        for ref, pair in factors.items():
            if not all(factor.isfinite().all() for factor in pair):
                name = loras[ref].adapted_name(fqn.parent_name(ref.path))
                raise ValueError(
                    f"The LoRA of {name or 'the model'} is not finite, and would spoil the weight. "
                    "Load an earlier one, or remove() it."
                )
        full_tensor.warn_if_lossy([(ref, ref.piece()) for ref in loras])
        _warn_of_new_biases(model, layers)
    for ref, lora in loras.items():
        _merge_weight(ref)
        # If memory runs out at a later layer, this layer's delta must not be added twice.
        lora_b = ParamRef(lora.names[1], ref.layer, lora.names[1])
        full_tensor.write_local_shard(lora_b, lora_b.piece(), torch.zeros_like(factors[ref][1]))
    _unload(model, keep_biases=True)
    return model


def remove(model: nn.Module) -> nn.Module:
    """Collective if the model is sharded: remove all adapters in place, and restore the model.

    The biases, the weights of ``also_train``, whatever `load` overwrote and all ``requires_grad``
    flags get back the values that they had before the adapters.

    Args:
        model: a model with at least one adapter.

    Returns:
        The same model.

    Raises:
        ValueError: the model has no adapter, a weight to restore has been resized, or the ranks'
            adapters differ.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine.
        RuntimeError: the backend has a weight locked.
    """
    with collective_check(trainable.model_groups(model), "remove()", _HINT) as check:
        check.must_match = list(layers := _check_adapted(model))
        originals = [
            (ParamRef(traversal.join_name(name, own), layer, own), value)
            for name, layer in layers.items()
            for own, value in adapter_state.ensure_adapter_state(layer).originals.items()
            if not value.is_meta
        ]
        for ref, value in originals:
            piece = ref.piece()
            if value.shape != piece.shape:
                raise ValueError(
                    f"{ref.path} was resized from {tuple(value.shape)} to {piece.shape} under the "
                    "adapter, so its earlier values do not fit. Call merge(), or load the base "
                    "model again."
                )
            full_tensor.check_assignable(ref, piece, value, piece.shape)
    for ref, value in originals:
        full_tensor.write_local_shard(ref, ref.piece(), value)
    _unload(model, keep_biases=False)
    return model


@contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Compute with the base model alone, for the body of a ``with`` statement. Never communicates.

    No weight changes, so it may come between a forward pass and its backward pass. On a sharded
    model, enter it on every rank. A call inside it whose activations are checkpointed needs its
    backward pass inside it too.

    Args:
        model: a model with a LoRA, or with biases that BitFit has added.

    Yields:
        Nothing.

    Raises:
        ValueError: the model has no adapter.
        NotImplementedError: the adapter includes weights of the base model: those of
            ``also_train``, or biases that were there before BitFit.

    Examples:
        ```python
        import torch
        from backendmap import adapters

        layer, x = torch.nn.Linear(4, 3), torch.ones(4)
        base = layer(x)
        torch.nn.init.ones_(adapters.add_lora(layer, "linear").lora_B)
        with adapters.disable_adapter(layer):
            assert layer(x).equal(base)
        ```
    """
    layers = trainable.require_adapted(model)
    states = [adapter_state.ensure_adapter_state(layer) for layer in layers.values()]
    for name, state in zip(layers, states, strict=True):
        for own in state.originals:
            raise NotImplementedError(
                f"The adapter cannot be disabled, since it trains {traversal.join_name(name, own)} "
                "of the base model in place. Keep a copy of the model from before the adapter."
            )
    earlier = [state.is_disabled for state in states]
    try:
        for state in states:
            state.is_disabled = True
        yield
    finally:
        for state, was_disabled in zip(states, earlier, strict=True):
            state.is_disabled = was_disabled


def _check_adapted(model: nn.Module) -> dict[str, nn.Module]:
    trainable.before_params_change(model)
    return trainable.require_adapted(model)


def _check_mergeable(model: nn.Module, refs: list[ParamRef]) -> None:
    refs_by_tensor = traversal.refs_by_tensor(traversal.parameter_refs(model))
    for ref in refs:
        piece = ref.piece()
        ref.check_not_meta(piece)
        full_tensor.check_writable(ref, piece)
        for other in refs_by_tensor[id(ref.raw)]:
            if merging.merge_key(other) != merging.merge_key(ref):
                raise ValueError(
                    f"{ref.path} is tied to {other.path}, which a merge would change too. Keep the "
                    "adapter unmerged, or untie the weights first."
                )
    merging.check_mergeable(model, refs)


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


def _merge_weight(ref: ParamRef) -> None:
    """Collective if the weight is sharded: replace it with its merged values."""
    piece, merged = ref.piece(), merging.prepare_merge(ref)
    full = merged(Box.full(piece.shape), full_tensor.gather_full_tensor(piece))
    full_tensor.write_local_shard(ref, piece, full.to(piece.dtype))


def _unload(model: nn.Module, *, keep_biases: bool) -> None:
    """Collective if the model is sharded: detach the adapters, and unfreeze what they froze."""
    for _, layer in traversal.named_modules(model):
        if (state := adapter_state.get_adapter_state(layer)) is None:
            continue
        parameter_lora.restore_parameters(layer)
        for name, flag in state.flags.items():
            if layer._parameters.get(name) is not None:
                trainable.set_trainable(ParamRef(name, layer, name), flag)
        state.flags.clear()
        state.originals.clear()
        for kind, adapter in list(state.additions.items()):
            if isinstance(adapter, Bias) and (keep_biases or adapter.is_merged):
                adapter.is_merged = True
                continue
            for name in adapter.names:
                trainable.set_trainable(ParamRef(name, layer, name), False)
                adapter_state.remove_parameter(layer, name)
                if (placed := module_state.get_state(layer)) is not None:
                    placed.partitions.pop(name, None)
                    placed.stage_placements.pop(name, None)
            del state.additions[kind]
        # A kept bias still needs the hooks, unless the layer's class adds it.
        if not state.additions or hooks.adds_its_bias(layer):
            adapter_state.drop_adapter_state(layer)
    trainable.after_params_change(model)
