"""What only Python's stack tells about a call that reached ``__torch_function__`` or a hook."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from backendmap._compat.autograd import saved_tensors_hooks
from backendmap._compat.dispatch import no_torch_function_subclass

# Where ``vmap`` reads its inputs' sizes, which is all that it lets an override see.
VMAP_MODULE = "torch._functorch.vmap"
# What lies between a call and the ``__torch_function__`` that takes it, besides the modes.
_DISPATCH = ("torch._tensor", "torch.overrides", "torch._compile", "torch._dynamo.eval_frame")
_ROOT_ARGUMENTS = {"backward": "tensors", "grad": "outputs"}


def outer_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, without those that only dispatch a torch function."""
    while frame is not None:
        if frame.f_globals.get("__name__") not in _DISPATCH and not _is_in_mode(frame):
            yield frame
        frame = frame.f_back


def skip_modes(frame: FrameType | None) -> FrameType | None:
    """Return the frame that an override would have been called from if no mode were active."""
    while frame is not None and _is_in_mode(frame):
        frame = frame.f_back
    return frame


def _is_in_mode(frame: FrameType) -> bool:
    """Whether a function mode, such as that of a default device, passes a call on in the frame."""
    code = frame.f_code
    return code.co_name == "__torch_function__" and isinstance(
        frame.f_locals.get(code.co_varnames[0]), TorchFunctionMode
    )


def backward_roots() -> list[Any]:
    """Return the nodes at which the running backward passes have started."""
    roots: list[Any] = []
    # On an accelerator, a hook runs in another thread than the one that waits for the pass.
    for top in sys._current_frames().values():
        for frame in outer_frames(top):
            name = _ROOT_ARGUMENTS.get(frame.f_code.co_name)
            if name and frame.f_globals.get("__name__") == "torch.autograd":
                given = frame.f_locals[name]
                roots += given if isinstance(given, tuple | list) else [given]
    with no_torch_function_subclass():
        return [root.grad_fn if hasattr(root, "grad_fn") else root.node for root in roots]


def is_called_by_autograd(frame: FrameType | None) -> bool:
    """Whether an operation in a backward pass is autograd's own, and not from a hook's code."""
    # An accelerator's thread has no frame at all.
    caller = next(outer_frames(frame), None)
    return caller is None or caller.f_code.co_name == "_engine_run_backward"


@cache
def _call_sites() -> tuple[CodeType, int, CodeType]:
    """Return where a module with hooks calls ``forward``, and the code that calls one without."""

    class Probe(nn.Module):
        def forward(self) -> tuple[CodeType, int]:
            caller = sys._getframe(1)
            return caller.f_code, caller.f_lineno

    probe = Probe()
    probe.register_forward_pre_hook(lambda *_: None)
    code, line = probe()
    return code, line, nn.Module._call_impl.__code__


def is_in_module_hook(frame: FrameType | None) -> bool:
    """Whether the innermost module call around a frame is running a hook, and not ``forward``."""
    hooked, line, unhooked = _call_sites()
    while frame is not None and frame.f_code is not unhooked:
        if frame.f_code is hooked:
            return frame.f_lineno != line
        frame = frame.f_back
    return False


def is_in_pack_hook(frame: FrameType | None) -> bool:
    """Whether a frame runs within the saved-tensor hook that packs a tensor."""
    pack, _ = saved_tensors_hooks() or (None, None)
    function = getattr(pack, "func", pack)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and any(outer.f_code is code for outer in outer_frames(frame))


def has_context_decorator(function: object) -> bool:
    """Whether a function is the wrapper that a decorator such as ``@torch.no_grad()`` makes."""
    return getattr(function, "__globals__", {}).get("__name__") == "torch.utils._contextlib"


def l1_loss_weight() -> Any:
    """Return the ``weight`` of the running ``l1_loss``, which torch does not pass to overrides."""
    code = nn.functional.l1_loss.__code__
    return next(f for f in outer_frames(sys._getframe()) if f.f_code is code).f_locals["weight"]
