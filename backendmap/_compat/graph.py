"""Private names of autograd's graph nodes, and of the non-reentrant activation checkpoint."""

from __future__ import annotations

from typing import Any

import torch

from backendmap._compat.autograd import saved_tensors_hooks
from backendmap._compat.features import disable_missing

CustomNode = torch.autograd.function.BackwardCFunction


def current_node() -> Any:
    """Return the node that the backward pass is running, or None."""
    return torch._C._current_autograd_node()


def num_outputs(node: Any) -> int:
    """Return how many outputs the operation has that a node belongs to."""
    return len(node._input_metadata)


def output_shape(node: Any, index: int) -> list[int]:
    """Return the shape of one output of the operation that a node belongs to."""
    return list(node._input_metadata[index].shape)


def saved_total_weight(node: Any) -> torch.Tensor | None:
    """Return the number of targets of a node that is ``nll_loss``'s mean; None for any other."""
    is_mean = node.name().startswith("NllLoss") and getattr(node, "_saved_reduction", None) == 1
    return getattr(node, "_saved_total_weight", None) if is_mean else None


def saved_divisor(node: Any) -> torch.Tensor | None:
    """Return the divisor of a node that divides two scalars; None for any other."""
    is_division = node.name() == "DivBackward0" and not output_shape(node, 0)
    return getattr(node, "_saved_other", None) if is_division else None


def node_hooks(node: Any) -> list[Any]:
    """Return the Python hooks of ``register_prehook`` and ``register_hook`` on a node."""
    hooks = []
    for register in (node.register_prehook, node.register_hook):
        # Only a handle leads to the table that a node's hooks share.
        with register(lambda *_: None) as handle:
            table = handle.hooks_dict_ref()
        hooks += table.values()
    return hooks


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass writes to the ``.grad`` of this leaf's node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # ``torch.autograd.grad`` returns this leaf's gradient.
        return False


def checkpoint_frame() -> Any:
    """Return the state of the non-reentrant checkpoint whose first forward pass is running.

    Its ``recompute_fn`` gets the saved inputs, and ``weak_holders`` has an item for each tensor
    that it must recompute.
    """
    pack, _ = saved_tensors_hooks() or (None, None)
    if pack is None or not getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    return pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents


disable_missing(globals())
