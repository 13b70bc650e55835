"""The logical tensors that a model gives, with or without its adapters merged."""

from __future__ import annotations

from functools import partial

from torch import nn

from backendmap.adapters import merging
from backendmap.adapters.layers import BIAS
from backendmap.model import adapter_state, pp_shards, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.state_dict import persistent_refs
from backendmap.model.storage import ParamRef
from backendmap.model.transfer import Source


def get_sources(model: nn.Module, merge_adapters: bool) -> dict[str, Source]:
    """Return the tensors of the state dict, or of the one after a merge. Never communicates."""
    if not isinstance(merge_adapters, bool):
        raise TypeError(f"Expected merge_adapters as True or False, found {merge_adapters!r:.40}.")
    found = (each.merged_weights(model) for each in get_integrations() if merge_adapters)
    sources = next(filter(None, found), None) or {
        ref.path: Source(ref, ref.piece()) for ref in persistent_refs(model)
    }
    if not merge_adapters:
        return sources
    merged = merging.merged_refs(model)
    merging.check_mergeable(model, merged)
    changed = {(ref.layer, ref.name) for ref in merged}
    for name, source in sources.items():
        ref = source.ref
        if (ref.layer, ref.name) in changed:
            if source.is_merged:
                raise NotImplementedError(
                    f"{name} has adapters of both backendmap and PEFT. Merge one of them first."
                )
            prepare = partial(merging.prepare_merge, ref)
            sources[name] = Source(ref, source.piece, prepare, None, merging.merge_key(ref))
        if sources[name].is_merged and holds_codes(ref):
            raise NotImplementedError(
                f"{name} holds the {ref.raw.dtype} codes of a quantised weight, into which no "
                "adapter can be merged. Load the model dequantised, or keep the adapter unmerged."
            )
    return {name: source for name, source in sources.items() if _remains(source.ref)}


def holds_codes(ref: ParamRef) -> bool:
    """Whether a weight is quantised by no plugin, with scales that are tensors of their own."""
    return (
        ref.raw.dtype.itemsize == 1
        and any("scale" in each.name for each in traversal.own_tensors("", ref.layer))
        and ref.piece()._codec is None
    )


def _remains(ref: ParamRef) -> bool:
    """Whether a merge leaves the tensor. Of the adapters' own, only BitFit's new biases stay."""
    if not ref.is_adapter:
        return True
    return ref.name == "bias" and adapter_state.ensure_adapter_state(ref.layer).is_active(BIAS)


def check_readable(sources: dict[str, Source], action: str) -> None:
    for source in sources.values():
        pp_shards.check_between_steps(source.ref, action)
        source.ref.check_not_meta(source.piece)


def get_base_model(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers that a merge removes."""
    model = traversal.unwrap(model)
    for integration in get_integrations():
        model = integration.base_model(model)
    return model
