"""Private names of torch's dispatcher: modes, tensor subclasses and operators."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from backendmap._compat.features import CONTEXT_PARALLEL, SHARDING, disable_missing, find

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", SHARDING)

no_torch_function = find("torch:_C.DisableTorchFunction", SHARDING)
no_torch_function_subclass = find("torch:_C.DisableTorchFunctionSubclass", SHARDING)
disabled_torch_function = find("torch:_C._disabled_torch_function_impl", CONTEXT_PARALLEL)
COMPOSITE_KEY = torch.DispatchKey.CompositeImplicitAutograd
_TAGGED_POINTWISE_LATER = {
    f"aten::{name}" for name in ("celu", "elu", "hardsigmoid", "hardtanh", "leaky_relu", "selu")
}
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def no_dispatch() -> AbstractContextManager[Any]:
    """Return a context in which no ``TorchDispatchMode`` is called."""
    return torch._C._DisableTorchDispatch()


def redispatch_function(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Call ``func`` past one ``__torch_function__``, which still sees the calls inside it."""
    if redispatch := getattr(torch.overrides, "redispatch_function", None):
        return redispatch(func, types, args, kwargs)
    # Before torch 2.13: run the code of this Python function as if no argument had an override.
    scope = func.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    unchecked = FunctionType(func.__code__, scope, None, func.__defaults__, func.__closure__)
    unchecked.__kwdefaults__ = func.__kwdefaults__
    return unchecked(*args, **kwargs)


def is_mode_active(mode: TorchFunctionMode) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take a mode off the stack if it is there, also from below the top."""
    stack = torch.overrides._get_current_function_mode_stack()
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for _ in range(1 + len(above)):
            torch._C._pop_torch_function_stack()
        for other in above:
            torch._C._push_on_torch_function_stack(other)


@contextmanager
def without_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Take a mode off the stack for a while, and put it back below those that were entered later.

    Each of those pops the top of the stack as it ends, whichever mode that is.
    """
    stack = torch.overrides._get_current_function_mode_stack()
    depth = stack.index(mode) if mode in stack else None
    remove_mode(mode)
    try:
        yield
    finally:
        if depth is not None:
            above = torch.overrides._get_current_function_mode_stack()[depth:]
            for _ in above:
                torch._C._pop_torch_function_stack()
            for other in (mode, *above):
                torch._C._push_on_torch_function_stack(other)


@contextmanager
def without_modes() -> Iterator[None]:
    """Take all function modes off the stack for a while. The body may enter others."""
    with ExitStack() as stack:
        for mode in reversed(torch.overrides._get_current_function_mode_stack()):
            stack.enter_context(without_mode(mode))
        yield


def fake_tensor_mode() -> Any:
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode()


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of, or None."""
    return tensor._base


def make_subclass(cls: Any, data: torch.Tensor) -> Any:
    return torch.Tensor._make_subclass(cls, data)


def make_wrapper_subclass(cls: Any, shape: tuple[int, ...], **options: Any) -> Any:
    """Return an instance of a tensor subclass that has a shape and no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, **options)


def share_storage(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Put a tensor on another's storage, however small that is, and keep its shape."""
    torch._functionalize_unsafe_set(tensor, source)


def op_schema(operator: Any) -> Any:
    return operator._schema


def is_pointwise(operator: Any) -> bool:
    """Whether an overload has torch's tag, or gets it in a later version."""
    name = operator.name().removesuffix("_")
    return torch.Tag.pointwise in operator.tags or name in _TAGGED_POINTWISE_LATER


def has_composite_kernel(operator: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE_KEY)


def call_composite_kernel(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator's composite kernel, which decomposes it as autograd would see it."""
    return operator._op_dk(COMPOSITE_KEY, *args, **kwargs)


def checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Return the file offset of a tensor that ``torch.load`` opened without reading it."""
    return tensor.untyped_storage()._checkpoint_offset


def shares_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether a write to one tensor can change the other."""
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def register_foreach_type(cls: type) -> None:
    """Let optimizers and clipping take their foreach paths for a subclass, as DTensor does."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        sys.modules[name]._foreach_supported_types.append(cls)


disable_missing(globals())
