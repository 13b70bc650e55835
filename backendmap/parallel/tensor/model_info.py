"""A model's linears and embeddings, and which of them tensor parallelism can shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from backendmap.core import dispatch
from backendmap.core.kinds import NORMS
from backendmap.model import signature, traversal
from backendmap.model.description import describe, is_transposed
from backendmap.model.storage import ParamRef


@dataclass(frozen=True)
class LayerInfo:
    """A shardable layer. ``shape`` is that of the logical weight: (out, in), or (rows, width)."""

    kind: str
    shape: tuple[int, int]
    transposed: bool


def tensor_attributes(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors that a module keeps as ordinary attributes, as many do a KV cache."""
    return [(name, v) for name, v in vars(module).items() if isinstance(v, torch.Tensor)]


class ModelInfo:
    """The layers and tensors of a proxy model. Building it may run layers on the proxy's weights.

    Attributes:
        layers: the linears and embeddings that can be sharded.
        unsupported: for each other linear and embedding, the reason why it cannot.
        norms: the modules that may need all of a block's features.
        shapes: the stored shape of each parameter, buffer and tensor attribute.
        ties: for each name in ``shapes``, all names of that tensor.
        aliases: for each name of a module, its first name.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(traversal.named_modules(model))
        first = {id(module): name for name, module in self.modules.items()}
        self.aliases = {n: first[id(m)] for n, m in traversal.named_modules(model, aliases=True)}
        refs = traversal.tensor_refs(model)
        users = traversal.refs_by_tensor(refs)
        self.shapes = {ref.path: tuple(ref.raw.shape) for ref in refs}
        self.ties = {ref.path: [own.path for own in users[id(ref.raw)]] for ref in refs}
        for name, module in self.modules.items():
            for own, tensor in tensor_attributes(module):
                path = traversal.join_name(name, own)
                self.shapes[path], self.ties[path] = tuple(tensor.shape), [path]

        self.layers: dict[str, LayerInfo] = {}
        self.unsupported: dict[str, str] = {}
        self.norms: set[str] = set()
        cached_reasons: dict[object, str | None] = {}
        for name, module in self.modules.items():
            kind = dispatch.kind_of(module)
            if kind in ("linear", "embedding"):
                self._add_layer(name, kind, module, cached_reasons)
            elif kind in NORMS or "norm" in type(module).__name__.lower():
                self.norms.update(() if module._modules or "forward" in vars(module) else [name])

    def _add_layer(
        self, name: str, kind: str, module: nn.Module, cached_reasons: dict[object, str | None]
    ) -> None:
        shapes = describe(module).shapes
        reason = _unsupported_reason(kind, module, shapes)
        if reason is None:
            rows, columns = shapes["weight"]
            layer = LayerInfo(
                kind, (rows, columns), is_transposed(ParamRef(name, module, "weight"))
            )
            scalars = [v for v in vars(module).values() if isinstance(v, int | float | str | None)]
            key = type(module), layer, *scalars, *shapes
            if key not in cached_reasons:
                cached_reasons[key] = (
                    None if _matches_native_forward(module, layer) else _CUSTOM_FORWARD[kind]
                )
            reason = cached_reasons[key]
            if reason is None:
                self.layers[name] = layer
        if reason is not None:
            self.unsupported[name] = reason

    def is_a(self, name: str, kind: str) -> bool:
        """Whether ``name`` is a shardable layer of this kind."""
        return name in self.layers and self.layers[name].kind == kind

    def tied_layers(self, name: str) -> list[str]:
        """Return the other linears and embeddings that hold a parameter of this one."""
        own = (traversal.join_name(name, parameter) for parameter in ("weight", "bias"))
        users = (p.rpartition(".")[0] for path in own for p in self.ties.get(path, ()))
        found = (h for h in users if h != name and (h in self.layers or h in self.unsupported))
        return list(dict.fromkeys(found))


_CUSTOM_FORWARD = {
    "linear": "its forward pass computes more than a linear map",
    "embedding": "its forward pass computes more than an embedding",
}


def _unsupported_reason(
    kind: str, module: nn.Module, shapes: Mapping[str, Sequence[int]]
) -> str | None:
    allowed = {"weight", "bias"} if kind == "linear" else {"weight"}
    if module._modules or "weight" not in shapes or not shapes.keys() <= allowed:
        return "it has parameters or modules beside its weight and bias"
    if len(shapes["weight"]) != 2 or not all(shapes["weight"]):
        return "its weight is not a matrix"
    if not module._parameters["weight"].is_floating_point():  # type: ignore[union-attr]
        return "its weight is not of a real floating-point type"
    if "forward" in vars(module):
        return "its forward pass was replaced, as accelerate's hooks do"
    options = ("max_norm", "sparse", "scale_grad_by_freq")
    return next((f"it has {option} set" for option in options if vars(module).get(option)), None)


@torch.no_grad()
def _matches_native_forward(module: nn.Module, layer: LayerInfo) -> bool:
    """Whether the layer computes what torch's does. A custom ``forward`` is run to find out."""
    forward = type(module).forward
    if forward in (nn.Linear.forward, nn.Embedding.forward):
        return True
    if len(signature.forward_parameters(module)) != 1:
        return False
    weight: torch.Tensor = module.weight  # type: ignore[assignment]
    generator = torch.Generator().manual_seed(0)
    if layer.kind == "linear":
        x = torch.randn(2, 3, layer.shape[1], generator=generator)
        bias = module._parameters.get("bias")
        expected = functional.linear(x, weight.T if layer.transposed else weight, bias)
    else:
        x = torch.randint(layer.shape[0], (2, 7), generator=generator)
        x[0, :2] = torch.tensor([0, layer.shape[0] - 1])
        expected = weight[x]
    training = module.training
    try:
        for module.training in (True, False):
            found = forward(module, x)
            # An embedding keeps its own forward pass, so it may scale what it finds.
            scale = found.norm() / expected.norm() if layer.kind == "embedding" else 1
            torch.testing.assert_close(found, expected * scale, rtol=1e-4, atol=1e-4)
    except Exception:
        return False
    finally:
        module.training = training
    return True
