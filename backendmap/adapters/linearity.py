"""Probing a subclass of ``nn.Linear`` that overrides ``forward``, on small random weights."""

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
def _probe(layer: nn.Module) -> tuple[Any, torch.Tensor] | None:
    """Return the class's output (None if it raises) and torch's, or None if it is not probed."""
    cls = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    if cls is nn.Linear or not issubclass(cls, nn.Linear):
        return None
    clone = object.__new__(cls)
    if dispatch.backend_of(clone) != NATIVE_BACKEND or describe(layer).scale != 1:
        return None
    generator = torch.Generator("cpu").manual_seed(0)
    rows, columns = trainable.weight_shape(layer)
    x, weight = (torch.randn(n, columns, generator=generator, device="cpu") for n in (2, 1))
    weight, bias = weight.expand(rows, -1), torch.zeros(rows, device="cpu")
    vars(clone).update(vars(layer), _parameters={"weight": weight, "bias": bias}, training=False)
    expected = functional.linear(x, weight)
    try:
        with torch.random.fork_rng(devices=[]):
            return cls.forward(clone, x), expected
    except Exception:
        return None, expected


def returns_multiple_outputs(layer: nn.Module) -> bool:
    """Whether a linear returns several values, as the router of a mixture of experts may."""
    probed = _probe(layer)
    return probed is not None and isinstance(probed[0], tuple | list | dict)


def is_linear_in_its_weight(layer: nn.Module) -> bool:
    """Whether a layer computes what ``functional.linear`` does. True if it is not probed."""
    if (probed := _probe(layer)) is None:
        return True
    actual, expected = probed
    return (
        isinstance(actual, torch.Tensor)
        and actual.shape == expected.shape
        and torch.allclose(actual.float(), expected, rtol=1e-2, atol=1e-2)
    )
