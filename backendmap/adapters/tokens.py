"""Finding the layers that PEFT's ``trainable_token_indices`` means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.adapters.replacements import TrainableTokens
from backendmap.adapters.targets import ModuleIndex, has_suffix
from backendmap.core import dispatch
from backendmap.core.messages import suggest
from backendmap.model import traversal
from backendmap.model.description import is_transposed
from backendmap.model.storage import ParamRef

OPTION = "trainable_token_indices"
TokenIndices = Sequence[int] | Mapping[str, Sequence[int]]


@dataclass
class TokenRows:
    """The trained rows of some tokens, and the weights that share them."""

    indices: tuple[int, ...]
    refs: list[ParamRef]

    def additions(self, adapter_name: str, rows: torch.Tensor) -> list[trainable.Addition]:
        adapter = TrainableTokens(self.indices, adapter_name)
        dtype = trainable.default_dtype(self.refs[0].layer)
        return [trainable.Addition(ref.layer, adapter, [rows], dtype) for ref in self.refs]


def check_indices(given: Any) -> None:
    """Raise a ValueError unless these are distinct tokens, or such for each of some layers."""
    by_layer = given if isinstance(given, Mapping) else {"": given}
    for name, indices in by_layer.items():
        is_list = isinstance(name, str) and isinstance(indices, list | tuple | range)
        if not (is_list and indices and all(type(i) is int and i >= 0 for i in indices)):
            raise ValueError(
                f"Expected {OPTION} as a list of token ids, or a dict of such lists by the names "
                f"of layers, found {given!r:.80}."
            )
        if len(set(indices)) < len(indices):
            raise ValueError(f"{OPTION} has a token twice in {indices!r:.80}. List each once.")


def declares_tie(model: nn.Module) -> bool:
    """Whether the model's config ties its embeddings."""
    return getattr(getattr(model, "config", None), "tie_word_embeddings", False) is True


def peft_ties(model: nn.Module) -> bool:
    """Whether PEFT gives the input embeddings' trained rows to the layers tied to them.

    It overlooks the ties of a model's parts if the model lists none, as a BART classifier does.
    """
    root = traversal.unwrap(model)
    return declares_tie(root) and getattr(root, "_tied_weights_keys", None) is not None


def find_input_embeddings(layers: ModuleIndex) -> str | None:
    """Return the name of the layer that a plain list of tokens is for."""
    model: Any = layers.unique[""]
    with suppress(AttributeError, NotImplementedError):
        found = traversal.unwrap(model.get_input_embeddings())
        return next((name for name, layer in layers.unique.items() if layer is found), None)
    names = [name for name, m in layers.unique.items() if dispatch.kind_of(m) == "embedding"]
    names = [name for name in names if has_suffix(name, "embed_tokens")] or names
    return names[0] if len(names) == 1 else None


def allows_lora(layers: ModuleIndex, layer: nn.Module) -> bool:
    """Whether a layer may have both tokens and a LoRA: in PEFT, only a tied head."""
    name = find_input_embeddings(layers)
    if name is None or not declares_tie(layers.unique[""]):
        return False
    return any(ref.layer is layer for ref in layers.tied_heads(layers.named[name]))


def _find_layers(layers: ModuleIndex, given: TokenIndices) -> dict[nn.Module, tuple[int, ...]]:
    if not isinstance(given, Mapping):
        if (name := find_input_embeddings(layers)) is None:
            raise ValueError(
                f"The model does not say which are its input embeddings. Pass {OPTION} as a dict, "
                "by the names of the layers."
            )
        return {layers.named[name]: tuple(given)}
    found: dict[nn.Module, tuple[int, ...]] = {}
    for end, indices in given.items():
        matches = [m for name, m in layers.named.items() if has_suffix(name, end)]
        if not matches:
            known = [name.rpartition(".")[2] for name in layers.named]
            raise ValueError(f"{end!r:.100} in {OPTION} matches no layer.{suggest(end, known)}")
        found |= dict.fromkeys(matches, tuple(indices))
    return found


def _check_layer(layers: ModuleIndex, ref: ParamRef, indices: tuple[int, ...]) -> None:
    name = ref.path.rpartition(".")[0] or "the model"
    reason = layers.unsupported_reason(ref.layer) or layers.copy_unsupported_reason(ref)
    if not reason:
        is_table = any(dispatch.kind_of(each.layer) == "embedding" for each in layers.ties(ref))
        if is_transposed(ref) or not (is_table or ref.layer in layers.heads()):
            reason = "it is no embedding, and no head of a language model"
    if reason:
        raise ValueError(f"{OPTION} is for {name}, but {reason}. Name other layers.")
    ref.check_not_meta()
    if max(indices) >= (rows := ref.piece().shape[0]):
        raise ValueError(
            f"{OPTION} has the token {max(indices)}, and {name} has only {rows}. Resize the "
            "embeddings first."
        )


def choose_tokens(
    layers: ModuleIndex, given: TokenIndices, *, ensure_weight_tying: bool
) -> list[TokenRows]:
    """Return the rows to train. As in PEFT, layers tied to the input embeddings share theirs."""
    found = _find_layers(layers, given)
    chosen = {
        layer: TokenRows(
            found[layer], [ParamRef(traversal.join_name(name, "weight"), layer, "weight")]
        )
        for name, layer in layers.unique.items()
        if layer in found
    }
    for rows in chosen.values():
        _check_layer(layers, rows.refs[0], rows.indices)
    name = find_input_embeddings(layers)
    first = None if name is None else chosen.get(layers.named[name])
    if first is None or not (ensure_weight_tying or declares_tie(layers.unique[""])):
        return list(chosen.values())
    others = [ref for ref in layers.ties(first.refs[0]) if ref.layer is not first.refs[0].layer]
    if all(found.get(ref.layer, first.indices) == first.indices for ref in others):
        for ref in others:
            _check_layer(layers, ref, first.indices)
            chosen.pop(ref.layer, None)
            first.refs.append(ref)
    elif ensure_weight_tying:
        raise ValueError(
            f"ensure_weight_tying needs the same {OPTION} for {name} and the layers that are tied "
            "to it. Give them the same, or turn it off."
        )
    return list(chosen.values())
