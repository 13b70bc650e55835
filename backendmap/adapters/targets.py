"""Matching targets to layers and parameters, and deciding which can take an adapter."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property

import torch
from torch import nn

from backendmap._compat import bytecode, fsdp
from backendmap.adapters import base_weight, linearity
from backendmap.core import dispatch, fqn, kinds
from backendmap.core.imports import qualified_name
from backendmap.core.messages import suggest
from backendmap.model import traversal
from backendmap.model.description import is_transposed
from backendmap.model.integration import get_integration
from backendmap.model.storage import ParamRef

Target = str | re.Pattern[str]
Targets = Target | Iterable[Target]

ALL_LINEAR = "all-linear"

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ModuleIndex:
    """A model's modules by name.

    Attributes:
        named: each module under all its names.
        unique: each module once, under its first name.
    """

    def __init__(self, model: nn.Module) -> None:
        self.named = dict(traversal.named_modules(model, aliases=True))
        self.unique = dict(traversal.named_modules(model))
        self._weight_readers = self._find_users(bytecode.weights_read_directly)
        self._uncalled = self._find_users(bytecode.layers_never_called)
        self._unhooked = self._find_users(bytecode.layers_called_without_hooks)

    def _find_users(self, paths_of: Callable[[type], frozenset[str]]) -> dict[nn.Module, str]:
        return {
            self.named[path]: type(user).__name__
            for name, user in self.unique.items()
            for path in (traversal.join_name(name, own) for own in paths_of(type(user)))
            if path in self.named
        }

    def reader_of(self, layer: nn.Module) -> str | None:
        """Return the name of the class whose code reads the layer's weight directly, if any."""
        return self._weight_readers.get(layer)

    def unsupported_reason(self, layer: nn.Module) -> str | None:
        """Return why no delta can be added to the layer's output, or None if one can."""
        kind = dispatch.kind_of(layer)
        if kind not in ("linear", "embedding"):
            return f"its class, {qualified_name(type(layer))}, is no backend's linear or embedding"
        if not _has_matrix(layer):
            return "its weight is no matrix of real numbers, or is computed from others"
        if layer in self._uncalled:
            return f"{self._uncalled[layer]} uses its weight, and never calls it"
        if layer in self._unhooked:
            return f"{self._unhooked[layer]} calls its forward(), which bypasses an adapter"
        if linearity.returns_multiple_outputs(layer):
            return "it returns more than one tensor"
        if kind == "embedding" and not _is_simple_embedding(layer):
            return "it computes more than an embedding lookup"
        return _call_unsupported_reason(ParamRef("", layer, "weight"))

    def match(
        self, targets: Targets, unsupported_reason: Callable[[nn.Module], str | None]
    ) -> dict[str, nn.Module]:
        """Return the supported layers that the targets match.

        Raise if a target matches no supported layer, or names an unsupported one that has weights.
        """
        found: set[nn.Module] = set()
        for target in list_targets(targets):
            names, is_exact = self._match_names(target)
            reasons = {name: unsupported_reason(self.named[name]) for name in names}
            supported = [name for name, reason in reasons.items() if reason is None]
            for name, reason in reasons.items():
                has_weights = bool(traversal.own_parameters("", self.named[name]))
                if reason and (not supported or (is_exact and has_weights)):
                    raise ValueError(
                        f"The target {target!r:.100} matches {name or 'the model'}, but {reason}. "
                        f"{self._parameter_hint(f'{name}.*') or 'Name other layers.'}"
                    )
            if not supported:
                raise ValueError(self._no_match_message(target))
            found.update(self.named[name] for name in supported)
        return {name: layer for name, layer in self.unique.items() if layer in found}

    def _match_names(self, target: Target) -> tuple[list[str], bool]:
        """Return what a target matches, and whether it does so by name."""
        if (names := _filter_names(target, self.named)) or not _is_name(target):
            return names, _is_name(target)
        kind = "linear" if target == ALL_LINEAR else target
        if kind not in kinds.LAYERS:
            return [], False
        heads = self.heads() if target == ALL_LINEAR else set()
        named = self.unique.items()
        return [n for n, m in named if dispatch.kind_of(m) == kind and m not in heads], False

    def parameters(self) -> dict[str, ParamRef]:
        """Return the parameters of the base model, under all their names."""
        refs = (ref for pair in self.named.items() for ref in traversal.own_parameters(*pair))
        return {ref.path: ref for ref in refs if not ref.is_adapter}

    def match_parameters(self, targets: Targets) -> list[ParamRef]:
        """Return the parameters that the targets match, or raise as `match` does."""
        refs = self.parameters()
        found: set[tuple[nn.Module, str]] = set()
        for target in list_targets(targets, "target_parameters as names or patterns of parameters"):
            names = [n for n in _filter_names(target, refs) if _is_name(target) or not is_bias(n)]
            reasons = {name: self._bypassed_or_unsupported_reason(refs[name]) for name in names}
            supported = [name for name, reason in reasons.items() if reason is None]
            for name, reason in reasons.items():
                if reason and (not supported or _is_name(target)):
                    raise ValueError(
                        f"{target!r:.100} in target_parameters matches {name}, but {reason}. "
                        "Name other parameters."
                    )
            if not supported:
                known = _short_names(filter(_is_bare, refs.values()))
                raise ValueError(
                    f"{target!r:.100} in target_parameters matches no parameter."
                    f"{suggest(target, known)} The names of the matrices outside linears and "
                    f"embeddings end in: {', '.join(known[:20]) or 'there are none'}."
                )
            found.update((refs[name].layer, refs[name].name) for name in supported)
        own = (ref for pair in self.unique.items() for ref in traversal.own_parameters(*pair))
        return [ref for ref in own if (ref.layer, ref.name) in found]

    def _bypassed_or_unsupported_reason(self, ref: ParamRef) -> str | None:
        reader = not self.is_linear_weight(ref) and self.parameter_reader(ref)
        if reader:
            return f"{reader} reads it directly, which bypasses an adapter"
        return self.parameter_unsupported_reason(ref)

    def parameter_unsupported_reason(self, ref: ParamRef) -> str | None:
        """Return why a module cannot compute with an adapted parameter, or None if it can."""
        piece, layer = ref.piece(), ref.layer
        if self.is_linear_weight(ref):
            return None
        if len(piece.shape) not in (2, 3) or not all(piece.shape):
            return f"its shape, {piece.shape}, is not that of a matrix or a stack of matrices"
        if piece._codec is not None or piece.dtype not in _DTYPES:
            return "it is quantised, or holds no real numbers"
        if dispatch.kind_of(layer) == "embedding" or is_transposed(ref):
            return "its layer is an embedding or a transposed linear, which belongs in the targets"
        if layer in self._unhooked:
            return f"{self._unhooked[layer]} calls its forward(), which bypasses an adapter"
        return _call_unsupported_reason(ref)

    def copy_unsupported_reason(self, ref: ParamRef) -> str | None:
        """Return why a module cannot compute with other values in a tensor's place, or None."""
        layer = ref.layer
        if not ref.is_parameter or not ref.piece().dtype.is_floating_point:
            return "it is no parameter of real numbers"
        if not base_weight.has_plain_parameters(layer):
            return "its backend has quantised its layer, or stores that in a form of its own"
        if reader := self._uncalled.get(layer) or self._unhooked.get(layer):
            return f"{reader} uses it without a call of its layer"
        if reader := self.parameter_reader(ref):
            return f"{reader} reads it directly"
        return _call_unsupported_reason(ref)

    def ties(self, ref: ParamRef) -> list[ParamRef]:
        """Return the tensor under each layer that has it, this one included."""
        return self._refs_by_tensor[id(ref.raw)]

    @cached_property
    def _refs_by_tensor(self) -> dict[int, list[ParamRef]]:
        return traversal.refs_by_tensor(traversal.tensor_refs(self.unique[""]))

    def tied_heads(self, embedding: nn.Module) -> list[ParamRef]:
        """Return the weights of the linears that are tied to an embedding, and can take a LoRA."""
        return [
            ref
            for ref in self.ties(ParamRef("", embedding, "weight"))
            if ref.name == "weight" and dispatch.kind_of(ref.layer) == "linear"
            if not is_transposed(ref) and self.unsupported_reason(ref.layer) is None
        ]

    def is_linear_weight(self, ref: ParamRef) -> bool:
        """Whether a LoRA on the parameter is the same as one on its layer, which costs less."""
        return (
            ref.name == "weight"
            and dispatch.kind_of(ref.layer) == "linear"
            and not is_transposed(ref)
            and self.unsupported_reason(ref.layer) is None
            and linearity.is_linear_in_its_weight(ref.layer)
        )

    def parameter_reader(self, ref: ParamRef) -> str | None:
        """Return the name of a class above the parameter's module that reads it, if any."""
        for levels in range(2, ref.path.count(".") + 2):
            outer = fqn.parent_name(ref.path, levels)
            cls: type = type(self.named[outer])
            if bytecode.reads_directly(cls, fqn.relative_name(ref.path, outer)):
                return cls.__name__
        return None

    def fused_experts(self) -> list[ParamRef]:
        """Return the stacks of matrices that could take a LoRA. A convolution's kernel is none."""
        return [
            ref
            for ref in self.parameters().values()
            if len(shape := ref.piece().shape) == 3
            and 1 not in shape
            and not hasattr(ref.layer, "kernel_size")
            and self._bypassed_or_unsupported_reason(ref) is None
        ]

    def experts_left_out(self, targets: Targets) -> list[str]:
        """Return the short names of the fused experts that PEFT could mean by these targets."""
        listed = list_targets(targets)
        is_all = ALL_LINEAR in listed or "linear" in listed
        return _short_names(ref for ref in self.fused_experts() if is_all or ref.name in listed)

    def _parameter_hint(self, target: Target) -> str:
        refs = self.parameters()
        matches = (refs[name] for name in _filter_names(target, refs) if _is_bare(refs[name]))
        names = _short_names(r for r in matches if not self._bypassed_or_unsupported_reason(r))
        return f"For a LoRA on its matrices, pass target_parameters={names}." if names else ""

    def task_heads(self) -> list[str]:
        """Return the names of the task heads, such as a transformers model's classifier."""
        names = get_integration(self.unique[""]).task_heads
        return [name for name in names if name in self.named]

    def within(self, names: Iterable[str]) -> dict[str, nn.Module]:
        """Return the named modules and all their submodules."""
        prefixes = tuple(f"{name}." if name else "" for name in names)
        return {name: m for name, m in self.unique.items() if f"{name}.".startswith(prefixes)}

    def heads(self) -> set[nn.Module]:
        """Return the output embeddings, and the modules of the task heads."""
        get = getattr(self.unique[""], "get_output_embeddings", None)
        head = get() if callable(get) else None
        own = {head} if isinstance(head, nn.Module) else set()
        return own | set(self.within(self.task_heads()).values())

    def _no_match_message(self, target: Target) -> str:
        if hint := self._parameter_hint(target):
            return f"The target {target!r:.100} matches a parameter, and no layer. {hint}"
        suffixes = (
            n.rpartition(".")[2] for n, m in self.unique.items() if not self.unsupported_reason(m)
        )
        known = list(dict.fromkeys(suffixes))
        if not known:
            return (
                f"The target {target!r:.100} matches no layer, and the model has no linear or "
                "embedding that can take an adapter. Declare a class of your own in a plugin."
            )
        hint = " Pass a regular expression as re.compile(...)." * bool(
            isinstance(target, str) and re.search(r"\.\*\w|[\\|^$]", target)
        )
        return (
            f"The target {target!r:.100} matches no layer.{hint or suggest(target, known)} The "
            f"names of the linears and embeddings end in: {', '.join(known[:20])}."
        )


def list_targets(
    targets: Targets, expected: str = "targets as names, patterns or kinds of layers"
) -> list[Target]:
    """Return one target or several as a list, or raise a TypeError."""
    given = [targets] if isinstance(targets, str | re.Pattern) else targets
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed or not all(isinstance(target, str | re.Pattern) for target in listed):
        raise TypeError(f"Expected {expected}, found {targets!r:.100}.")
    return listed


def is_bias(name: str) -> bool:
    """Whether a parameter's name is that of a bias, and not of a LoRA's factor for one."""
    own = name.rpartition(".")[2]
    return (own == "bias" or own.endswith("_bias")) and not own.startswith(("lora_A_", "lora_B_"))


def has_suffix(name: str, suffix: str) -> bool:
    """Whether a name is ``suffix``, or ends in it after a dot, as PEFT matches its targets."""
    return f".{name}".endswith(f".{suffix}")


def _is_name(target: Target) -> bool:
    return isinstance(target, str) and not set(target) & set("*?[")


def _filter_names(target: Target, names: Iterable[str]) -> list[str]:
    if isinstance(target, re.Pattern):
        return list(filter(target.fullmatch, names))
    if _is_name(target):
        return [name for name in names if has_suffix(name, target)]
    return [n for n in names if fnmatchcase(n, target) or fnmatchcase(n, f"*.{target}")]


def _short_names(refs: Iterable[ParamRef]) -> list[str]:
    """Return the distinct names, with no more before them than their module's."""
    return list(dict.fromkeys(".".join(ref.path.split(".")[-2:]) for ref in refs))


def _is_bare(ref: ParamRef) -> bool:
    """Whether a parameter is a matrix or a stack of them that only ``target_parameters`` reach."""
    kind = dispatch.kind_of(ref.layer)
    is_layer = kind in ("linear", "embedding") and not linearity.returns_multiple_outputs(ref.layer)
    return len(ref.piece().shape) in (2, 3) and not (is_layer or is_bias(ref.name))


def _call_unsupported_reason(ref: ParamRef) -> str | None:
    """Return why no hook on a parameter's module can adapt that parameter, or None."""
    if type(ref.layer).forward is nn.Module.forward:
        return "its module has no forward pass"
    if hasattr(ref.piece().tensor, "device_mesh") and not fsdp.is_managed(ref.layer):
        return "it was sharded with DTensor, not with parallelize()"
    return None


def _has_matrix(layer: nn.Module) -> bool:
    if layer._parameters.get("weight") is None:
        return False
    piece = ParamRef("weight", layer, "weight").piece()
    return len(piece.shape) == 2 and all(piece.shape) and piece.dtype.is_floating_point


def _is_simple_embedding(layer: nn.Module) -> bool:
    has_known_forward = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
    return isinstance(layer, nn.Embedding) and has_known_forward and layer.max_norm is None
