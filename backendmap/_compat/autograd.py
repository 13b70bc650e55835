"""Which pass of autograd the calling code runs in."""

from __future__ import annotations

import torch


def in_backward() -> bool:
    """Whether a checkpoint repeats a forward pass, or a hand-written backward pass runs."""
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Whether the forward pass of one runs, as that of a reentrant checkpoint does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
