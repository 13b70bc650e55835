"""Trying a subclass of torch's linear that has a forward pass of its own, on small weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap.adapters import trainable
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.model.description import describe


@torch.no_grad()
def _tried(layer: nn.Module) -> tuple[Any, torch.Tensor] | None:
    """Return what the class gives, or None if it raises, and what torch's does."""
    cls = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    if cls is nn.Linear or not issubclass(cls, nn.Linear):
        return None
    twin = object.__new__(cls)
    if dispatch.backend_of(twin) != NATIVE_BACKEND or describe(layer).scale != 1:
        return None
    generator = torch.Generator("cpu").manual_seed(0)
    rows, columns = trainable.weight_shape(layer)
    x, weight = (torch.randn(n, columns, generator=generator, device="cpu") for n in (2, 1))
    weight, bias = weight.expand(rows, -1), torch.zeros(rows, device="cpu")
    vars(twin).update(vars(layer), _parameters={"weight": weight, "bias": bias}, training=False)
    expected = functional.linear(x, weight)
    try:
        with torch.random.fork_rng(devices=[]):
            return cls.forward(twin, x), expected
    except Exception:
        return None, expected


def returns_multiple_outputs(layer: nn.Module) -> bool:
    """As the router of a mixture of experts may."""
    tried = _tried(layer)
    return tried is not None and isinstance(tried[0], tuple | list | dict)


def is_linear_in_its_weight(layer: nn.Module) -> bool:
    if (tried := _tried(layer)) is None:
        return True
    found, expected = tried
    return (
        isinstance(found, torch.Tensor)
        and found.shape == expected.shape
        and torch.allclose(found.float(), expected, rtol=1e-2, atol=1e-2)
    )
