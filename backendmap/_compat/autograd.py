"""Private names of autograd: its engine, its graph and the hooks on tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from backendmap._compat.features import disable_missing


def graph_task_id() -> int:
    """Return a number for the backward pass that is running, or -1 outside one."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    """Whether this runs in a backward pass, as an activation checkpoint's recomputation does."""
    return torch._C._current_graph_task_id() != -1


def is_partial_backward() -> bool:
    """Whether the running pass is for some tensors only: ``autograd.grad``, or with ``inputs``."""
    return not torch.autograd._is_checkpoint_valid()


def in_custom_function() -> bool:
    """Whether this runs in an ``autograd.Function``, such as a reentrant activation checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def queue_callback(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_sequence_nr() -> int:
    """Return the number that the next node of the graph will get."""
    return torch._C._autograd._get_sequence_nr()


def sequence_nr(node: Any) -> int:
    """Return the number of a graph node, which gives the order in which nodes were created."""
    return node._sequence_nr()


def saved_tensors_hooks() -> Any:
    """Return the innermost pair of (pack, unpack) hooks for saved tensors, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def version(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, which each in-place operation increments."""
    return tensor._version


def preserving_version(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Return a context after which the tensor has the version that it had before."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def get_grad_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Return the tables of ``register_hook`` and ``register_post_accumulate_grad_hook``."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_grad_hooks(tensor: torch.Tensor, hooks: tuple[Any, Any]) -> None:
    """Give a tensor the tables from ``get_grad_hooks``. Setting them also tells autograd."""
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks


def clear_grad_hooks(tensor: torch.Tensor) -> None:
    """Give a tensor empty tables. Autograd would keep a table that is set to None."""
    set_grad_hooks(tensor, (OrderedDict(), OrderedDict()))


@contextmanager
def requiring_grad(parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    """Set ``requires_grad`` for a moment: torch registers no hook on a frozen parameter."""
    original = parameter.requires_grad
    try:
        yield parameter.requires_grad_()
    finally:
        parameter.requires_grad_(original)


disable_missing(globals())
