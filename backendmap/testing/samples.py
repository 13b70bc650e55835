"""The layers that the kit checks: each implementation's, in several shapes, and the suite's own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import backendmap as bm
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES
from backendmap.testing.comparing import require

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


@dataclass(frozen=True)
class Sample:
    """One layer to check.

    Attributes:
        plain: torch's layer for the same arguments and seed; None for one of the suite's own.
        seeded: whether it must start from the values of ``plain``.
    """

    label: str
    kind: str
    layer: nn.Module
    plain: nn.Module | None = None
    seeded: bool = False


def samples(suite: Conformance) -> Iterator[Sample]:
    """Collective: yield fresh layers, with the same random state on every rank."""
    yield from built(suite)
    torch.manual_seed(0)
    for number, layer in enumerate(suite.layers()):
        kind = bm.describe(layer).kind
        label = f"{type(layer).__name__} (number {number} of layers())"
        require(kind in ARGUMENTS, f"{label} is of the kind {kind!r}, which the kit cannot check.")
        torch.manual_seed(1 + number)  # Not the seed that it was initialised from.
        yield Sample(label, kind, layer)


def built(suite: Conformance) -> Iterator[Sample]:
    mapping = bm.BackendMapping(suite.backend)
    refused: dict[str, str] = {}
    made = set()
    for kind in (kind for kind in ARGUMENTS if kind in mapping):
        registry = REGISTRIES[kind]
        declared = registry.key in mapping._declared._implementations
        for name in registry.names(suite.backend):
            for arguments in ARGUMENTS[kind]:
                config = layer_configs.from_arguments(kind, (), arguments)
                choice = registry._choose(ConfigBundle(name, config), None)
                if choice.chosen is None:
                    refused[name] = choice.passed_over[name]
                    continue
                made.add(name)
                shown = ", ".join(f"{key}={value}" for key, value in arguments.items())
                torch.manual_seed(0)
                plain = layer_configs.plain_layer(config).to(bm.device())
                draws = torch.get_rng_state()
                torch.manual_seed(0)
                chosen = {"implementation": name} if declared else {}
                layer = mapping.build(kind, **arguments, **chosen)
                label = f"{name}, {kind}({shown})"
                require(
                    not declared or torch.equal(draws, torch.get_rng_state()),
                    f"{label}: building it draws other random numbers than torch's layer does.",
                )
                require(isinstance(layer, nn.Module), f"{label}: build gave {type(layer)}.")
                yield Sample(label, kind, layer.to(bm.device()), plain, declared)
    for name in refused.keys() - made:
        require(False, f"{name} supports none of the kit's configs: it {refused[name]}.")
