"""Taking adapters off a model: ``merge`` and ``remove``."""

from __future__ import annotations

import warnings
from collections import Counter

from torch import nn

from backendmap.adapters import (
    hooks,
    merging,
    shadows,
    switching,
    trainable,
    trained_weights,
    untying,
)
from backendmap.adapters.layers import AnyLora, Bias, get_adapters
from backendmap.distributed.consensus import collective_check
from backendmap.layout.boxes import Box
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.adapter_state import DEFAULT
from backendmap.model.integration import is_library_model
from backendmap.model.storage import ParamRef

_HINT = "Pass the same model on every rank."


def merge(model: nn.Module) -> nn.Module:
    """Collective if the model is sharded: merge the active adapter into the weights, in place.

    The LoRA parameters are removed, BitFit's biases stay, and the weights that the adapters froze
    are trainable again. As in PEFT, the model's other adapters are removed, and a tied weight is
    untied if one of its layers has a copy or trained tokens that another lacks. A quantised weight
    is quantised again, with a `LossyWriteWarning`.

    Args:
        model: a model with at least one adapter.

    Returns:
        The same model.

    Raises:
        ValueError: the model has no adapter; a weight with a LoRA is tied, is on the meta device,
            or belongs to a class that computes more than a linear map; a LoRA is not finite; or
            the ranks' adapters differ.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine, or a weight to
            untie is sharded by data or pipeline parallelism.
        RuntimeError: the backend has a weight locked.
    """
    with switching.disabled(model, False):
        _merge(model)
    return model


def _merge(model: nn.Module) -> None:
    with collective_check(trainable.model_groups(model), "merge()", _HINT) as check:
        layers, active = _check_adapted(model), trainable.active_name(model)
        check.must_match = list(layers), active
        refs = merging.merged_refs(model)
        ties = _group_by_values(model, refs)
        merging.check_mergeable(model, refs)
        _check_finite(layers, active)
        full_tensor.warn_if_lossy([(ref, ref.piece()) for ref in refs])
        _warn_of_new_biases(model, layers if active == DEFAULT else {})
    pending = Counter(
        (ref.layer, each.kind) for ref in refs for each in merging.active_adapters(ref)
    )
    for first, *others in ties:
        for group in others:
            untying.untie(model, group)
        for group in (first, *others):
            _merge_weight(group[0])
            # If memory runs out at a later weight, this one's delta must not be added twice.
            for ref in group:
                for adapter in merging.active_adapters(ref):
                    pending[ref.layer, adapter.kind] -= 1
                    if not pending[ref.layer, adapter.kind]:
                        trainable.detach_adapter(ref.layer, adapter)
    _unload(model, keep_biases=active == DEFAULT)


def remove(model: nn.Module, adapter_name: str | None = None) -> nn.Module:
    """Collective if the model is sharded: remove adapters in place, and restore the model.

    The biases, the weights of ``also_train``, whatever `load` overwrote and all ``requires_grad``
    flags get back the values that they had before the adapters.

    Args:
        model: a model with at least one adapter.
        adapter_name: the one to remove; by default, all. If it was active and others remain, the
            default one takes over, or else the first by name.

    Returns:
        The same model.

    Raises:
        ValueError: the model has no adapter, or none of this name; a weight to restore has been
            resized; or the ranks' adapters differ.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine.
        RuntimeError: the backend has a weight locked.
    """
    with collective_check(trainable.model_groups(model), "remove()", _HINT) as check:
        check.must_match = list(layers := _check_adapted(model)), adapter_name
        if adapter_name is not None:
            trainable.require_name(model, adapter_name)
        originals = [(r, v) for r, v in trained_weights.get_originals(model) if not v.is_meta]
        for ref, value in originals:
            trained_weights.check_restorable(ref, value)
    others = [name for name in trainable.adapter_names(model) if name != adapter_name]
    if adapter_name is None or not others:
        for ref, value in originals:
            full_tensor.write_local_shard(ref, ref.piece(), value)
        _unload(model, keep_biases=False)
        return model
    if trainable.active_name(model) == adapter_name:
        trainable.activate(model, others[0])
    for layer in layers.values():
        for adapter in get_adapters(layer, adapter_name):
            trainable.detach_adapter(layer, adapter)
    trainable.after_params_change(model)
    return model


def _check_adapted(model: nn.Module) -> dict[str, nn.Module]:
    trainable.before_params_change(model)
    return trainable.require_adapted(model)


def _group_by_values(model: nn.Module, refs: list[ParamRef]) -> list[list[list[ParamRef]]]:
    """Return the names of each tensor to merge, grouped by the values that they are to have."""
    refs_by_tensor, ties = traversal.refs_by_tensor(traversal.parameter_refs(model)), []
    for ref in traversal.unique_refs(refs):
        piece = ref.piece()
        ref.check_not_meta(piece)
        full_tensor.check_writable(ref, piece)
        tied, key = refs_by_tensor[id(ref.raw)], merging.merge_key(ref)
        groups: dict[object, list[ParamRef]] = {}
        for each in tied:
            groups.setdefault(merging.merge_key(each), []).append(each)
        if other := next((group[0] for own, group in groups.items() if own != key), None):
            if all(isinstance(a, AnyLora) for each in tied for a in merging.active_adapters(each)):
                raise ValueError(
                    f"{ref.path} is tied to {other.path}, which a merge would change too. Keep the "
                    "adapter unmerged, or untie the weights first."
                )
            untying.check_can_untie(ref, other)
        ties.append(list(groups.values()))
    return ties


def _check_finite(layers: dict[str, nn.Module], adapter_name: str) -> None:
    for name, layer in layers.items():
        for adapter in get_adapters(layer, adapter_name):
            pieces = (ParamRef(own, layer, own).piece() for own in adapter.names)
            if not all(view.isfinite().all() for piece in pieces for _, view in piece.parts):
                raise ValueError(
                    f"The adapter of {adapter.target_name(name) or 'the model'} is not finite, and "
                    "would spoil the weight. Load an earlier one, or remove() it."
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
            stacklevel=4,
        )


def _merge_weight(ref: ParamRef) -> None:
    """Collective if the weight is sharded: replace it with its merged values."""
    if not merging.active_adapters(ref):
        return
    piece, merged = ref.piece(), merging.prepare_merge(ref)
    full = merged(Box.full(piece.shape), full_tensor.gather_full_tensor(piece))
    full_tensor.write_local_shard(ref, piece, full.to(piece.dtype))


def _unload(model: nn.Module, *, keep_biases: bool) -> None:
    """Collective if the model is sharded: detach the adapters, and unfreeze what they froze."""
    for _, layer in traversal.named_modules(model):
        if (state := adapter_state.get_adapter_state(layer)) is None:
            continue
        shadows.restore_parameters(layer)
        for name, flag in state.flags.items():
            if layer._parameters.get(name) is not None:
                trainable.set_trainable(ParamRef(name, layer, name), flag)
        state.flags.clear()
        state.originals.clear()
        state.active = DEFAULT
        for adapter in get_adapters(layer):
            if isinstance(adapter, Bias) and keep_biases:
                adapter.is_merged = True
            else:
                trainable.detach_adapter(layer, adapter)
        # A kept bias still needs the hooks, unless the layer's class adds it.
        if not state.additions or hooks.adds_its_bias(layer):
            adapter_state.drop_adapter_state(layer)
    trainable.after_params_change(model)
