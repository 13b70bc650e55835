"""Private names of ``torch.compile`` and ``torch.library``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from backendmap._compat.features import COMPILE, require

# The public one imports the compiler at once, which takes seconds.
if TYPE_CHECKING or hasattr(torch, "_disable_dynamo"):
    dynamo_disable = torch._disable_dynamo
else:
    dynamo_disable = torch.compiler.disable

_get_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)


def dynamo_skip(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler out of the function itself, but not out of what it calls."""
    return dynamo_disable(function, recursive=False)


def running_eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled functions run uncompiled. It imports no compiler."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def is_in_compiled_call() -> bool:
    """Whether a compiled function is running, even if this frame is one that it left uncompiled."""
    return is_dynamo_compiling() or _get_callback is None or _get_callback() is not None


def is_in_subgraph() -> bool:
    """Whether dynamo is tracing an activation checkpoint, where an ordered operator fails."""
    require(COMPILE)
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


# As ``torch.compiler.assume_constant_result`` does, without importing the compiler.
is_in_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def mark_ordered(operator: Any) -> None:
    """Make the compiler keep the calls of a custom operator in program order."""
    # A model that is never compiled must work. Each traced collective calls ``is_in_subgraph``.
    with suppress(ImportError, AttributeError):
        from torch._library.effects import EffectType

        operator.register_effect(EffectType.ORDERED)


def compiled_call(module: torch.nn.Module) -> Any:
    """Return what ``module.compile()`` has made of the module's call, or None."""
    return module._compiled_call_impl


def is_compiler(python_module: str) -> bool:
    """Whether the Python module of this name is one that defines the wrappers of compiled code."""
    return python_module.startswith("torch._dynamo")


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_in_compiled_graph(frame: FrameType | None) -> bool:
    """Whether a call from this frame is a step of a compiled graph, with no user's code between."""
    is_in_graph = False
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch._inductor", "torch._functorch._aot_autograd")):
            return True
        if is_in_graph and module.startswith("torch._dynamo"):
            return True
        if frame.f_code.co_filename.startswith("<eval_with_key>"):
            is_in_graph = True
        elif not module.startswith("torch."):
            break
        frame = frame.f_back
    return False
