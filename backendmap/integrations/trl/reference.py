"""The reference model of DPO and GRPO, which is the policy as it was when the trainer was made."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from trl.trainer import callbacks

from backendmap.adapters import disable_adapter, merging, trainable
from backendmap.adapters.layers import AnyLora, Bias, get_adapters
from backendmap.layout.boxes import Box
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.storage import ParamRef


class AdapterDisabled(nn.Module):
    """Calls a model with its adapter disabled."""

    policy: nn.Module

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        # No submodule: what TRL does to its reference model must not reach the policy.
        vars(self)["policy"] = policy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with disable_adapter(self.policy):
            return self.policy(*args, **kwargs)


def make_reference(policy: nn.Module, *, is_updated: bool) -> nn.Module:
    """Collective: return the policy's base model if that will do, or else a copy, sharded alike."""
    if not is_updated and _equals_its_base(policy):
        return AdapterDisabled(policy)
    return copy.deepcopy(policy).eval()


def _equals_its_base(model: nn.Module) -> bool:
    """Collective: whether only an adapter trains, which can be disabled and adds nothing yet."""
    layers = trainable.adapted_layers(model).values()
    if not layers or any(adapter_state.ensure_adapter_state(layer).originals for layer in layers):
        return False
    refs = traversal.parameter_refs(model)
    if any(ref.raw.requires_grad and not ref.is_adapter for ref in refs):
        return False
    return all(_adds_nothing(layer) for layer in layers) and all(
        map(_merges_to_itself, merging.merged_refs(model))
    )


def _adds_nothing(layer: nn.Module) -> bool:
    """Collective: whether the factors and biases that start at zero are still so."""
    names: list[str] = []
    for adapter in get_adapters(layer, adapter_state.ensure_adapter_state(layer).active):
        if isinstance(adapter, Bias):
            names += adapter.names
        elif isinstance(adapter, AnyLora):
            names.append(adapter.names[0 if adapter.is_lookup or adapter.is_tied else 1])
            names += adapter.names[2:] * adapter.has_bias
    return not any(_read(ParamRef(name, layer, name)).any() for name in names)


def _merges_to_itself(ref: ParamRef) -> bool:
    """Collective: whether a tensor's copy, tokens and magnitudes still have its own values."""
    if all(isinstance(a, AnyLora) and not a.use_dora for a in merging.active_adapters(ref)):
        return True
    base = _read(ref)
    merged = merging.prepare_merge(ref)(Box.full(tuple(base.shape)), base)
    # DoRA's norms may have been summed in another order.
    return merged.allclose(base.to(merged.dtype), rtol=1e-6, atol=0)


def _read(ref: ParamRef) -> torch.Tensor:
    return full_tensor.gather_full_tensor(ref.piece())


class SyncRefModelCallback(callbacks.SyncRefModelCallback):
    """TRL's callback, for a reference model that may be sharded otherwise than the policy."""

    @staticmethod
    def sync_target_model(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
        """Collective: move each weight of the reference model towards the policy's."""
        refs = (traversal.unique_refs(traversal.parameter_refs(m)) for m in (model, target_model))
        for source, target in zip(*refs, strict=True):
            if trainable.can_train(target):
                mixed = _read(target).mul_(1 - alpha).add_(_read(source), alpha=alpha)
                full_tensor.write_local_shard(target, target.piece(), mixed)
