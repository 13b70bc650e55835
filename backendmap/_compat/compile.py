"""Private names of ``torch.compile`` and ``torch.library``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# ``torch.compiler.disable`` would import the compiler at once, which takes seconds.
dynamo_disable = torch._disable_dynamo


def dynamo_skip(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler out of the function itself, but not out of what it calls."""
    return torch._disable_dynamo(function, recursive=False)


def is_in_subgraph() -> bool:
    """Whether dynamo is tracing an activation checkpoint, where an ordered operator fails."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


# As ``torch.compiler.assume_constant_result`` does, without importing the compiler.
is_in_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def mark_ordered(operator: Any) -> None:
    """Make the compiler keep the calls of a custom operator in program order."""
    from torch._library.effects import EffectType

    operator.register_effect(EffectType.ORDERED)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()
