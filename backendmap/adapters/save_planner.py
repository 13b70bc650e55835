"""Which tensors one of a model's adapters saves, and under which of PEFT's keys."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap.adapters import peft_config, peft_format, tokens, trainable, trained_weights
from backendmap.adapters.layers import FACTORS, Bias, Lora, get_adapters, get_loras
from backendmap.adapters.replacements import TrainableTokens, WeightCopy
from backendmap.adapters.targets import ModuleIndex, is_bias
from backendmap.core.fqn import parent_name
from backendmap.core.messages import format_names
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.adapter_state import DEFAULT
from backendmap.model.storage import ParamRef


@dataclass
class SavedTensor:
    """One tensor of the file.

    Attributes:
        source: where its values are.
        base: the base model's tensor that it is, or is a copy of.
        factor: which of a LoRA's parameters it is.
    """

    source: ParamRef
    base: ParamRef | None = None
    factor: str | None = None
    is_transposed: bool = False

    def gather(self) -> torch.Tensor:
        """Collective if the tensor is sharded: return it as the file has it."""
        full = full_tensor.gather_full_tensor(self.source.piece()).cpu()
        if self.factor is None:
            return full
        return peft_format.flatten_factor(
            self.factor, full.T if self.is_transposed else full
        ).contiguous()


class AdapterSavePlan:
    """The contents of an adapter's two files. The constructor never communicates.

    Attributes:
        tensors: what to save under each key.
        config: the contents of adapter_config.json.
        trained: the names of the base model's tensors that the adapter trains.
    """

    def __init__(self, model: nn.Module, adapter_name: str) -> None:
        self._layers, self._name = ModuleIndex(model), adapter_name
        self.tensors: dict[str, SavedTensor] = {}
        self._seen: set[int] = set()
        self._tokens: dict[str, tuple[TrainableTokens, ParamRef]] = {}
        named = self._layers.unique
        apart = {name for name, layer in named.items() if self._is_apart(name, layer)}
        for name, layer in named.items():
            if layer._parameters or layer._buffers:
                path = peft_format.wrapper_path(name, named, adapter_name)
                self._add_weights(name, path, is_complete=name in apart)
                self._add_adapters(name, path)
        for each in self.tensors.values():
            each.source.check_not_meta()
        weights = {each.base: each.source for each in self.tensors.values() if each.base}
        self.trained = [
            ref.path for ref, own in weights.items() if own.piece().tensor.requires_grad
        ]
        modules_to_save = self._modules_to_save(list(weights), apart)
        self._check_ties(list(weights), modules_to_save)
        biases = [
            r for r in weights if is_bias(r.name) and parent_name(r.path) not in modules_to_save
        ]
        self.config: dict[str, Any] = peft_config.build_config(
            named,
            adapter_name,
            modules_to_save,
            has_experts=bool(self._layers.fused_experts()),
            biases=bool(biases),
            new_biases=any(ref.is_adapter for ref in biases),
            token_indices=self._token_indices(),
            ties_tokens=bool(traversal.tied_refs([ref for _, ref in self._tokens.values()])),
        )

    def _source(self, ref: ParamRef) -> ParamRef:
        return trained_weights.get_copy(ref, self._name) or ref

    def _untied_from(self, ref: ParamRef) -> list[ParamRef]:
        """Return the tensor's other names, under which the adapter has other values for it."""
        own = self._source(ref).raw
        return [each for each in self._layers.ties(ref) if self._source(each).raw is not own]

    def _has_only_copies(self, layer: nn.Module) -> bool:
        return all(isinstance(each, WeightCopy) for each in get_adapters(layer, self._name))

    def _is_apart(self, name: str, layer: nn.Module) -> bool:
        """Whether only ``modules_to_save`` can express the layer's copy of a tied weight."""
        refs = traversal.own_parameters(name, layer)
        has_untied_copy = any(self._source(r) is not r and self._untied_from(r) for r in refs)
        return has_untied_copy and self._has_only_copies(layer)

    def _add_weights(self, name: str, path: str, *, is_complete: bool) -> None:
        layer = self._layers.unique[name]
        state = adapter_state.get_adapter_state(layer) or adapter_state.AdapterState()
        added = {own for each in get_adapters(layer) for own in each.names}
        inner = peft_format.PREFIX + peft_format.inner_path(path, layer, self._name)
        for ref in traversal.own_tensors(name, layer):
            source = self._source(ref)
            if ref.name in added:
                is_saved = ref.name == "bias" and Bias() in get_adapters(layer, self._name)
            else:
                is_trained = ref.is_parameter and ref.piece().tensor.requires_grad
                is_saved = source is not ref or is_trained or (is_complete and ref.is_persistent)
                is_saved |= self._name == DEFAULT and ref.name in state.originals
            if is_saved and (is_complete or id(source.raw) not in self._seen):
                self._seen.add(id(source.raw))
                key = traversal.join_name(inner.removesuffix("."), ref.name)
                self.tensors[key] = SavedTensor(source, ref)

    def _add_adapters(self, name: str, path: str) -> None:
        layer = self._layers.unique[name]

        def get_ref(own: str) -> ParamRef:
            return ParamRef(traversal.join_name(name, own), layer, own)

        # Only the depth tells which parameter a LoRA is for: PEFT wraps the first innermost.
        for depth, lora in enumerate(reversed(get_loras(layer, self._name))):
            sources = [*lora.names[:2][:: -1 if lora.is_tied else 1], *lora.names[2:]]
            vectors = [own.removesuffix(lora.suffix) for own in lora.names[2:]]
            for factor, own in zip([*FACTORS, *vectors], sources, strict=True):
                key = peft_format.lora_key(peft_format.nest(path, depth), factor, lora.is_lookup)
                is_transposed = isinstance(lora, Lora) and lora.is_tied and factor in FACTORS
                self.tensors[key] = SavedTensor(get_ref(own), None, factor, is_transposed)
        for adapter in get_adapters(layer, self._name):
            if isinstance(adapter, TrainableTokens):
                ref = get_ref(adapter.names[0])
                if not self._follows_embeddings(ref):
                    self.tensors[peft_format.tokens_key(path)] = SavedTensor(ref)
                    self._tokens[name] = adapter, ref

    def _follows_embeddings(self, ref: ParamRef) -> bool:
        """Whether PEFT takes a layer's trained tokens from the input embeddings."""
        name = tokens.find_input_embeddings(self._layers)
        if name is None or not tokens.peft_ties(self._layers.unique[""]):
            return False
        first = self._layers.named[name]
        return first is not ref.layer and first._parameters.get(ref.name) is ref.raw

    def _token_indices(self) -> dict[str, list[int]]:
        """Return the tokens by the layers' last names, where those find just these layers.

        PEFT skips an encoder's and a decoder's tied embeddings if each has a key of its own.
        """
        full = {name: list(each.indices) for name, (each, _) in self._tokens.items()}
        table = {}
        for name, indices in full.items():
            end = name.rpartition(".")[2]
            alike = [full.get(own) for own in self._layers.named if own.endswith(end)]
            table[end if len(alike) > 1 and all(e == indices for e in alike) else name] = indices
        first = tokens.find_input_embeddings(self._layers)
        if full and first and first not in full and tokens.peft_ties(self._layers.unique[""]):
            tied = self._layers.ties(trainable.weight_ref(self._layers.named[first]))
            keys = [k for k in table if any(parent_name(ref.path).endswith(k) for ref in tied)]
            if len(keys) > 1 and all(table[key] == table[keys[0]] for key in keys):
                warnings.warn(
                    f"PEFT will skip the tokens of {format_names(keys)} as it loads this adapter, "
                    f"since {first}, to which they are tied, has none. adapters.load() reads them.",
                    stacklevel=5,
                )
        return table

    def _modules_to_save(self, saved: list[ParamRef], apart: set[str]) -> list[str]:
        """Return the layers that PEFT may keep as copies, which it then trains and saves again."""
        named, paths = self._layers.named, {ref.path for ref in saved}
        refs = traversal.tensor_refs(named[""], aliases=True)
        refs = [ref for ref in refs if ref.name == "bias" or not ref.is_adapter]
        complete = {parent_name(r.path) for r in saved if r.is_parameter and r.name == "weight"}
        complete -= {parent_name(r.path) for r in refs if r.path not in paths or r.is_adapter}
        complete -= {parent_name(ref.path) for tie in traversal.tied_refs(refs) for ref in tie}
        complete = {
            name
            for name in complete | apart
            if name and not named[name]._modules and self._has_only_copies(named[name])
        }
        # PEFT matches these names as suffixes.
        return sorted(
            name for name in complete if all(n in complete for n in named if n.endswith(name))
        )

    def _check_ties(self, saved: list[ParamRef], modules_to_save: list[str]) -> None:
        """Raise for a copy that PEFT would write to the tied weight, and so to other layers."""
        for ref in (ref for ref in saved if parent_name(ref.path) not in modules_to_save):
            for other in self._untied_from(ref):
                if parent_name(other.path) not in modules_to_save:
                    raise NotImplementedError(
                        f"The adapter has {ref.path} apart from {other.path}, which PEFT's "
                        "modules_to_save can express only for a layer without a LoRA or "
                        "submodules. Save the model with checkpoint.save()."
                    )
