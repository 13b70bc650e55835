"""Taking a module off BMTrain: giving it a class that has nothing to do with BMTrain's."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from backendmap.backends.bmt import plain
from backendmap.backends.bmt.adoption import PLAIN_CLASS
from backendmap.backends.bmt.block import BLOCK
from backendmap.backends.bmt.twins import twin_of
from backendmap.backends.bmt.type_tests import tested_class
from backendmap.core.paths import peek

_GELU = "model_center.layer.feedforward.gelu_new"


def _plain_form(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """Return the class that makes the module plain, and the attributes which that one needs."""
    cls = _unwrapped(type(module))
    native, replacement, attributes = _counterpart(cls, module)
    return twin_of(cls, native, replacement), attributes


def check(name: str, module: nn.Module) -> None:
    _plain_form(module)
    tested = tested_class(_unwrapped(type(module)))
    if tested is not None:
        raise NotImplementedError(
            f"{name or 'The model'} asks isinstance(..., {tested.__name__}) in its forward pass, "
            "which would turn False on plain classes. Test an attribute or kind_of() instead."
        )


def release(module: nn.Module) -> None:
    cls, attributes = _plain_form(module)
    state = vars(module)
    state.pop(BLOCK, None)
    state.update(attributes)
    for name, value in state.items():
        if value is peek(_GELU):  # TorchScript, which does not pickle.
            state[name] = partial(nn.functional.gelu, approximate="tanh")
    if issubclass(cls, nn.Linear) and state.get("bias", ...) is None:
        module._parameters["bias"] = state.pop("bias")
    module.__class__ = cls


def _unwrapped(cls: type) -> type:
    """Return the class of which ``adopt`` or BMTrainModelWrapper made ``cls``."""
    if cls.__name__.startswith("bmtrain.Distributed"):
        return cls.__bases__[0]
    return vars(cls).get(PLAIN_CLASS, cls)


def _counterpart(cls: type, module: Any) -> tuple[type | None, type | None, dict[str, Any]]:
    """Return the native layer class in ``cls``, its plain stand-in, and what that one needs."""

    def among(*paths: str) -> Any:
        return next((base for path in paths if (base := peek(path)) in cls.__mro__), None)

    if native := among("bmtrain.TransformerBlockList"):
        return native, plain.LayerStack, {}
    if native := among("model_center.layer.Linear"):
        scaled = module.length_scale or cls is not native
        return native, plain.ScaledLinear if scaled else nn.Linear, {}
    if native := among(
        "bmtrain.nn.Linear", "bmtrain.nn.ColumnParallelLinear", "bmtrain.nn.RowParallelLinear"
    ):
        return native, nn.Linear, {}
    if native := among("model_center.layer.LayerNorm"):
        centred = module._parameters.get("bias") is not None
        attributes = {"normalized_shape": (module.dim_norm,), "elementwise_affine": True}
        return native, nn.LayerNorm if centred else nn.RMSNorm, attributes
    if native := among("model_center.layer.Embedding", "bmtrain.nn.VPEmbedding"):
        weight = module._parameters["weight"]
        rows, width = getattr(weight, "_tp_original_shape", weight.shape)
        lookup = nn.Embedding(rows, width, vars(module).get("padding_idx"), device="meta")
        attributes = {name: getattr(lookup, name) for name in nn.Embedding.__constants__}
        attributes["length_scale"] = vars(module).get("length_scale", False)
        return native, plain.ProjectingEmbedding, attributes
    return None, None, {}
