"""The kit's test model, native and on the backend, with its data and its loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import backendmap as bm
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.model import traversal
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES
from backendmap.registry.table import AUTO
from backendmap.testing.asserts import require
from backendmap.testing.capabilities import undeclared_reason
from backendmap.testing.reference import copy_weights

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

FROZEN = ("down.weight", "gate.bias")
_SIZE_HINT = "If it needs round sizes, set size_multiple."


class Net(nn.Module):
    """A model with tied and frozen weights, a bare parameter, a buffer, and an unused layer."""

    def __init__(self, make: Callable[..., nn.Module], multiple: int) -> None:
        super().__init__()
        vocab_size, width, odd = 24 * multiple, 12 * multiple, 7 * multiple
        self.embed = make("embedding", vocab_size, width)
        self.norm = make("layer_norm", width)
        self.up = make("linear", width, odd)
        self.gate = make("linear", odd, odd)
        self.down = make("linear", odd, width, bias=False)
        self.spare = make("linear", width, width)
        self.final = make("rms_norm", width)
        self.head = make("linear", width, vocab_size, bias=False)
        self.temperature = nn.Parameter(torch.tensor([0.3 / multiple]))
        self.register_buffer("shift", torch.randn(width))
        for name in FROZEN:
            traversal.get_ref(self, name).raw.requires_grad_(False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids) + self.shift
        x = x + self.down(self.gate(self.up(self.norm(x)).tanh()).relu_())
        return self.head(self.final(x)) * self.temperature


def native_net(suite: Conformance, *, tied: bool = True) -> Any:
    """Return the seeded test model, made of torch's layers."""
    torch.manual_seed(0)
    net: Any = Net(bm.BackendMapping(NATIVE_BACKEND).build, suite.size_multiple)
    if tied:
        net.head.weight = net.embed.weight
    return net.to(bm.device())


def built_net(suite: Conformance) -> Any:
    """Return the test model, made of the backend's layers where it implements them."""
    mapping, native = bm.BackendMapping(suite.backend), dispatch.get_mapping(NATIVE_BACKEND)
    backend_kinds = []

    def make(kind: str, *args: Any, **kwargs: Any) -> nn.Module:
        layer = native.build(kind, *args, **kwargs)
        if kind not in mapping:
            return layer
        bundle: ConfigBundle[Any] = ConfigBundle(AUTO, layer_configs.from_layer(kind, layer))
        if REGISTRIES[kind]._choose(bundle, suite.backend).chosen is None:
            return layer
        backend_kinds.append(kind)
        return mapping.build(kind, *args, **kwargs)

    torch.manual_seed(0)
    net = Net(make, suite.size_multiple)
    require(
        "linear" in backend_kinds,
        f"No implementation takes a linear of the kit's model. {_SIZE_HINT}",
    )
    return net.to(bm.device())


def convert_model(suite: Conformance, model: nn.Module | None = None) -> Any:
    """Collective: convert ``model``, by default `native_net`, to the backend."""
    model = bm.convert(model or native_net(suite), suite.backend)
    message = (
        f"convert() took no layer of the kit's model. The backend needs a builder. {_SIZE_HINT}"
    )
    require(bm.detect(model) == suite.backend, message)
    return model


def can_convert(suite: Conformance) -> bool:
    return "convert" not in suite.lacks and not undeclared_reason(suite.backend, "convert")


def iter_models(suite: Conformance) -> Iterator[tuple[str, Any, Any]]:
    """Collective: yield a label, a model and its reference, for the built and the converted model.

    The reference is a native model with the weights that ``read`` gives.
    """
    for way in ("built", "converted") if can_convert(suite) else ("built",):
        model = built_net(suite) if way == "built" else convert_model(suite)
        native = copy_weights(model, native_net(suite, tied=way == "converted"))
        yield f"A {way} model", model, native


def batch(number: int) -> torch.Tensor:
    """Return the global batch of token ids for the seed ``number``."""
    generator = torch.Generator().manual_seed(number)
    return torch.randint(24, (2 * bm.world_size(), 5), generator=generator).to(bm.device())


def loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """Return the model's cross entropy on ``ids``."""
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())


def step(suite: Conformance, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Collective: take one optimizer step on this rank's rows of the first batch."""
    loss(model, suite.share(batch(0))).backward()
    optimizer.step()
    optimizer.zero_grad()
