"""The graph nodes of ``autograd.Function``, whose backward passes are Python code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from backendmap._compat.features import TENSOR_PARALLEL, disable_missing, find

_HOOK_FUNCTION = find("torch.nn.modules._functions:BackwardHookFunction", TENSOR_PARALLEL)


def has_custom_backward(node: object) -> bool:
    """Whether a node's backward pass may be other than the derivative of its forward pass."""
    return isinstance(node, BackwardCFunction) and function_of(node) is not CheckpointFunction


def function_of(node: Any) -> type:
    return node._forward_cls


def runs_module_hooks(node: Any) -> bool:
    """Whether the node is where torch calls a module's backward hooks."""
    return function_of(node) is _HOOK_FUNCTION


def grad_outputs_factory(node: Any) -> Callable[[], list[torch.Tensor]]:
    """Return what makes ones in the shape of each output of the node's forward pass."""
    # Now, because in torch 2.11 a node forgets them when its outputs are freed.
    outputs = [(each.shape, each.dtype) for each in node._input_metadata]
    return lambda: [torch.ones(shape, dtype=dtype) for shape, dtype in outputs]


disable_missing(globals())
