"""Choosing the LoRAs that ``add_lora`` adds, and checking them. Nothing here communicates."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

from torch import nn

from backendmap.adapters import tokens, trainable
from backendmap.adapters.layers import AnyLora, Bias, Lora, get_adapters, get_loras
from backendmap.adapters.parameter_lora import ParameterLora, is_stored_transposed
from backendmap.adapters.replacements import TrainableTokens
from backendmap.adapters.targets import ModuleIndex, Targets, list_targets
from backendmap.core import dispatch, fqn
from backendmap.core.messages import format_names
from backendmap.distributed import state
from backendmap.model import traversal
from backendmap.model.adapter_state import Adapter
from backendmap.model.description import logical_shape
from backendmap.model.storage import ParamRef


def choose_loras(
    layers: ModuleIndex, targets: Targets, target_parameters: Targets | None, like: Lora
) -> dict[str, list[AnyLora]]:
    """Return the LoRAs to add, by the name of their module."""
    refs = []
    if target_parameters is not None and target_parameters not in ([], ()):
        refs = layers.match_parameters(target_parameters)
    targets = [] if refs and targets in ([], ()) else list_targets(targets)
    named = layers.match(targets, layers.unsupported_reason) if targets else {}
    named |= {fqn.parent_name(ref.path): ref.layer for ref in refs if layers.is_linear_weight(ref)}
    chosen: dict[str, list[AnyLora]] = {
        name: [replace(like, is_lookup=dispatch.kind_of(layer) == "embedding")]
        for name, layer in named.items()
    }
    # A linear among the targets has its weight adapted already.
    for ref in (ref for ref in refs if ref.layer not in named.values() or ref.name != "weight"):
        if like.dropout or like.use_dora:
            lacked, cure = ("dropout", "dropout=0") if like.dropout else ("DoRA", "use_dora=False")
            raise ValueError(
                f"A LoRA on {ref.path} is added to the weight, and so can have no {lacked}, as in "
                f"PEFT. Pass {cure}."
            )
        is_transposed = is_stored_transposed(ref.layer, ref.piece().shape)
        loras = chosen.setdefault(fqn.parent_name(ref.path), [])
        loras.append(
            ParameterLora(like.rank, like.alpha, is_transposed, ref.name, like.adapter_name)
        )
    if target_parameters is None:
        _warn_of_experts(layers, targets)
    return chosen


def tie_loras(layers: ModuleIndex, chosen: dict[str, list[AnyLora]], like: Lora) -> dict[str, str]:
    """Add the LoRAs that share factors to ``chosen``. Return the embedding of each, by its name."""
    tied: dict[str, str] = {}
    for name, layer in layers.unique.items():
        if (
            name in tied
            or dispatch.kind_of(layer) != "embedding"
            or layers.unsupported_reason(layer)
        ):
            continue
        own = layers.ties(trainable.weight_ref(layer))
        if len(own) < 2 or not any(fqn.parent_name(ref.path) in chosen for ref in own):
            continue
        heads = [fqn.parent_name(ref.path) for ref in layers.tied_heads(layer)]
        if len(heads) < len(own) - 1:
            raise ValueError(
                f"ensure_weight_tying ties the LoRAs of one embedding and its heads, and "
                f"{name} is tied to {format_names(ref.path for ref in own[1:])}. Turn it off."
            )
        chosen[name] = [replace(like, is_lookup=True)]
        for head in heads:
            chosen[head], tied[head] = [replace(like, is_tied=True)], name
    return tied


def check_tokens(
    layers: ModuleIndex,
    new: list[tokens.TokenRows],
    chosen: dict[str, list[AnyLora]],
    also_trained: list[ParamRef],
    adapter_name: str,
) -> None:
    """Raise for trained tokens on a weight that the adapter changes otherwise, as PEFT does."""
    added = {ref.layer for rows in new for ref in rows.refs}
    followers = {ref.layer for rows in new for ref in rows.refs[1:]}
    trained = {id(ref.raw) for ref in also_trained}
    for name, layer in layers.unique.items():
        own = [*get_adapters(layer, adapter_name), *chosen.get(name, ())]
        own = [each for each in own if each.target == "weight" and each != Bias()]
        if layer not in added and not any(isinstance(each, TrainableTokens) for each in own):
            continue
        if tokens.allows_lora(layers, layer) and (
            layer in followers or _shares_tokens(layers, layer, own)
        ):
            own = [each for each in own if not isinstance(each, Lora) or each.use_dora]
        if (layer in added) + len(own) > 1 or id(layer._parameters["weight"]) in trained:
            raise ValueError(
                f"With {tokens.OPTION}, {name or 'the model'} can have no LoRA, no other tokens "
                "and no also_train in the same adapter, as in PEFT. Choose one of them."
            )


def _shares_tokens(layers: ModuleIndex, layer: nn.Module, adapters: list[Adapter]) -> bool:
    names = (each.names[0] for each in adapters if isinstance(each, TrainableTokens))
    return any(layers.ties(ParamRef(name, layer, name))[1:] for name in names)


def _warn_of_experts(layers: ModuleIndex, targets: Targets) -> None:
    if (names := layers.experts_left_out(targets)) and state.rank() == 0:
        warnings.warn(
            f"The targets leave out the fused experts, which are no linears here, although PEFT "
            f"may count them. To adapt them too, pass target_parameters={names}; to leave them "
            "out without this warning, target_parameters=[].",
            stacklevel=4,
        )


def check_lora(r: Any, alpha: Any, dropout: Any) -> None:
    """Raise a ValueError for an invalid rank, alpha or dropout."""
    if type(r) is not int or r < 1:
        raise ValueError(f"Expected the rank r as an integer, 1 or more, found {r!r:.40}.")
    if not _is_number(alpha):
        raise ValueError(f"Expected alpha as a finite number, found {alpha!r:.40}.")
    if not _is_number(dropout) or not 0 <= dropout < 1:
        raise ValueError(f"Expected a dropout from 0 to below 1, found {dropout!r:.40}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def check_existing_loras(name: str, layer: nn.Module, new: list[AnyLora], like: Lora) -> None:
    existing = get_loras(layer, like.adapter_name)
    for lora in new:
        is_taken = any(own in layer._parameters or own in layer._modules for own in lora.names)
        # PEFT's format cannot have both kinds on one module.
        if is_taken or any(type(other) is not type(lora) for other in (*existing, *new)):
            raise ValueError(
                f"{lora.target_name(name) or 'The model'} has a LoRA already. Name other layers or "
                "another adapter_name, or merge() or remove() it first."
            )
        if lora.use_dora:
            ParamRef(traversal.join_name(name, "weight"), layer, "weight").check_not_meta()
    options = {"the dropout": "dropout", "use_dora =": "use_dora", "lora_bias =": "has_bias"}
    for option, field in options.items() if existing else ():
        if (found := getattr(existing[0], field)) != getattr(like, field):
            raise ValueError(
                f"The LoRA of {name} has {option} {found}, and PEFT's format has one for the whole "
                "adapter. Pass the same, or another adapter_name."
            )


def lora_shapes(layer: nn.Module, lora: AnyLora) -> list[tuple[int, ...]]:
    """Return the shapes of the factors A and B, and of any other parameter."""
    ref = trainable.weight_ref(layer, lora.target)
    return lora.factor_shapes(logical_shape(ref, ref.piece()))
