"""The reference model of DPO and GRPO, which is the policy as it was when the trainer was made."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from trl.trainer import callbacks

from backendmap.adapters import disable_adapter, trainable
from backendmap.adapters.layers import get_lora
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.storage import ParamRef


class BaseModel(nn.Module):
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
        return BaseModel(policy)
    return copy.deepcopy(policy).eval()


def _equals_its_base(model: nn.Module) -> bool:
    """Collective: whether only an adapter trains, which can be disabled and adds nothing yet."""
    layers = trainable.adapted_layers(model).values()
    if not layers or any(adapter_state.ensure_adapter_state(layer).originals for layer in layers):
        return False
    refs = traversal.parameter_refs(model)
    if any(ref.raw.requires_grad and not ref.is_adapter for ref in refs):
        return False
    return not any(_read(ref).any() for ref in refs if ref.is_adapter and _starts_at_zero(ref))


def _starts_at_zero(ref: ParamRef) -> bool:
    lora = get_lora(ref.layer)
    return not ref.name.startswith("lora_B" if lora and lora.is_lookup else "lora_A")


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
