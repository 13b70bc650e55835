"""The layers that the kit checks: each implementation's, in several shapes, and the suite's own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import backendmap as bm
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.model import traversal
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES
from backendmap.testing.asserts import Violation, require

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

# Sizes that no number of ranks divides, and sizes that 2, 3 and 4 do. Only a square weight can be
# transposed unnoticed, and a single row leaves ranks empty.
ARGUMENTS: dict[str, list[dict[str, Any]]] = {
    "linear": [
        {"in_features": 7, "out_features": 11},
        {"in_features": 12, "out_features": 12},
        {"in_features": 24, "out_features": 36, "bias": False},
        {"in_features": 12, "out_features": 1},
        {"in_features": 64, "out_features": 96, "dtype": torch.bfloat16},
    ],
    "embedding": [
        {"num_embeddings": 13, "embedding_dim": 7},
        {"num_embeddings": 12, "embedding_dim": 12, "padding_idx": 1},
    ],
    "layer_norm": [{"normalized_shape": 7, "eps": 0.1}, {"normalized_shape": 12}],
    "rms_norm": [{"normalized_shape": 7, "eps": 0.1}, {"normalized_shape": 12}],
}
# A builder must honour these or report them as unsupported. A class without one need not.
_RARE_ARGUMENTS: dict[str, list[dict[str, Any]]] = {
    "linear": [],
    "embedding": [{"num_embeddings": 12, "embedding_dim": 7, "scale_grad_by_freq": True}],
    "layer_norm": [
        {"normalized_shape": (3, 4)},
        {"normalized_shape": 12, "bias": False},
        {"normalized_shape": 12, "elementwise_affine": False},
    ],
    "rms_norm": [{"normalized_shape": (3, 4)}],
}


@dataclass(frozen=True)
class Sample:
    """One layer to check.

    Attributes:
        native: torch's layer for the same arguments and seed; None for one of the suite's own.
        builder: the registry's name of the builder that made it from the values of ``native``.
    """

    label: str
    kind: str
    layer: nn.Module
    native: nn.Module | None = None
    builder: str | None = None


def iter_samples(suite: Conformance) -> Iterator[Sample]:
    """Collective: yield fresh layers, with the same RNG state on every rank."""
    yield from iter_built(suite)
    torch.manual_seed(0)
    for number, layer in enumerate(suite.layers()):
        kind = bm.describe(layer).kind
        label = f"{type(layer).__name__} (number {number} of layers())"
        require(kind in ARGUMENTS, f"{label} is of the kind {kind!r}, which the kit cannot check.")
        torch.manual_seed(1 + number)  # Not the seed that it was initialised from.
        yield Sample(label, kind, layer)


def iter_built(suite: Conformance, *, frozen: bool = False) -> Iterator[Sample]:
    """Collective: yield what each implementation builds; with ``frozen``, from a frozen weight."""
    mapping = bm.BackendMapping(suite.backend)
    refused: dict[str, str] = {}
    made = set()
    for kind in (kind for kind in ARGUMENTS if kind in mapping):
        registry = REGISTRIES[kind]
        declared = registry.key in mapping._declared._implementations
        for name in registry.names(suite.backend):
            for arguments in (*ARGUMENTS[kind], *(_RARE_ARGUMENTS[kind] if declared else ())):
                arguments = _scale_sizes(arguments, suite.size_multiple)
                native = _build_native(kind, arguments, frozen)
                rng_state = torch.get_rng_state()
                config = layer_configs.from_layer(kind, _build_native(kind, arguments, frozen))
                bundle: ConfigBundle[Any] = ConfigBundle(name, config)
                if reason := registry._choose(bundle, None).passed_over.get(name):
                    refused[name] = reason
                    continue
                made.add(name)
                formatted = ", ".join(f"{key}={value}" for key, value in arguments.items())
                label = f"{name}, {kind}({formatted})"
                if declared:
                    layer = registry.instantiate_config(bundle)
                    same = torch.equal(rng_state, torch.get_rng_state())
                    require(same, f"{label}: it draws other random numbers than torch's layer.")
                else:
                    layer = _build_from_class(mapping, kind, arguments, label, frozen)
                require(isinstance(layer, nn.Module), f"{label}: build gave {type(layer)}.")
                layers = layer.to(bm.device()), native.to(bm.device())
                yield Sample(label, kind, *layers, name if declared else None)
    for name in refused.keys() - made:
        raise Violation(
            f"{name} supports none of the kit's configs: it {refused[name]}. "
            "If it needs round sizes, set size_multiple."
        )


def _scale_sizes(arguments: dict[str, Any], multiple: int) -> dict[str, Any]:
    sizes = ("features", "embeddings", "dim", "shape")
    return {
        name: value * multiple if name.endswith(sizes) and isinstance(value, int) else value
        for name, value in arguments.items()
    }


def _build_native(kind: str, arguments: dict[str, Any], frozen: bool) -> Any:
    torch.manual_seed(0)
    layer = bm.BackendMapping(NATIVE_BACKEND).load(kind)(**arguments)
    if frozen and layer.weight is not None:
        layer.weight.requires_grad_(False)
    return layer


def _build_from_class(
    mapping: bm.BackendMapping, kind: str, arguments: dict[str, Any], label: str, frozen: bool
) -> Any:
    try:
        layer = mapping.build(kind, **arguments)
    except TypeError as error:
        raise Violation(
            f"{label}: its class does not take torch's arguments: {error}. Give it a builder."
        ) from None
    if frozen:
        traversal.get_ref(layer, "weight").raw.requires_grad_(False)
    return layer
