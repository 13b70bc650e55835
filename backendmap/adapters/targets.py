"""Matching targets to layers, and deciding which layers can take an adapter."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from backendmap._compat import bytecode, fsdp
from backendmap.adapters import linearity
from backendmap.core import dispatch, kinds
from backendmap.core.imports import qualified_name
from backendmap.core.messages import suggest
from backendmap.model import traversal
from backendmap.model.integration import get_integration
from backendmap.model.storage import ParamRef

Target = str | re.Pattern[str]
Targets = Target | Iterable[Target]

ALL_LINEAR = "all-linear"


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
        tensor = ParamRef("", layer, "weight").piece().tensor
        if hasattr(tensor, "device_mesh") and not fsdp.is_managed(layer):
            return "it was sharded with DTensor, not with parallelize()"
        return None

    def match(
        self, targets: Targets, unsupported_reason: Callable[[nn.Module], str | None]
    ) -> dict[str, nn.Module]:
        """Return the supported layers that the targets match.

        Raise if a target matches no supported layer, or names an unsupported one that has weights.
        """
        given = [targets] if isinstance(targets, str | re.Pattern) else targets
        listed = list(given) if isinstance(given, Iterable) else []
        if not listed or not all(isinstance(target, str | re.Pattern) for target in listed):
            raise TypeError(
                f"Expected targets as names, patterns or kinds of layers, found {targets!r:.100}."
            )
        found: set[nn.Module] = set()
        for target in listed:
            names, is_exact = self._match_names(target)
            reasons = {name: unsupported_reason(self.named[name]) for name in names}
            supported = [name for name, reason in reasons.items() if reason is None]
            for name, reason in reasons.items():
                has_weights = bool(traversal.own_parameters("", self.named[name]))
                if reason and (not supported or (is_exact and has_weights)):
                    raise ValueError(
                        f"The target {target!r:.100} matches {name or 'the model'}, but {reason}. "
                        "Name other layers."
                    )
            if not supported:
                raise ValueError(self._no_match_message(target))
            found.update(self.named[name] for name in supported)
        return {name: layer for name, layer in self.unique.items() if layer in found}

    def _match_names(self, target: Target) -> tuple[list[str], bool]:
        """Return what a target matches, and whether it does so by name."""
        if isinstance(target, re.Pattern):
            return list(filter(target.fullmatch, self.named)), False
        if set(target) & set("*?["):
            suffixes = (target, f"*.{target}")
            return [n for n in self.named if any(fnmatchcase(n, end) for end in suffixes)], False
        if names := [n for n in self.named if n == target or n.endswith(f".{target}")]:
            return names, True
        kind = "linear" if target == ALL_LINEAR else target
        if kind not in kinds.LAYERS:
            return [], False
        heads = self.heads() if target == ALL_LINEAR else set()
        named = self.unique.items()
        return [n for n, m in named if dispatch.kind_of(m) == kind and m not in heads], False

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


def _has_matrix(layer: nn.Module) -> bool:
    if layer._parameters.get("weight") is None:
        return False
    piece = ParamRef("weight", layer, "weight").piece()
    return len(piece.shape) == 2 and all(piece.shape) and piece.dtype.is_floating_point


def _is_simple_embedding(layer: nn.Module) -> bool:
    has_known_forward = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
    return isinstance(layer, nn.Embedding) and has_known_forward and layer.max_norm is None
