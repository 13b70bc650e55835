"""Guarding against code that no trace has seen, and that would get only a rank's own features.

That is a hook that is registered after ``parallelize``, or a method that runs half of a block.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from backendmap._compat import bytecode
from backendmap._compat.autograd import in_backward
from backendmap.core import fqn
from backendmap.model import module_state, traversal
from backendmap.parallel.infer.user_code import find_column_methods, is_user_code
from backendmap.parallel.resolve import ResolvedPlan


def guard_escapes(model: nn.Module, resolved: ResolvedPlan) -> None:
    """Warn of a hook that is put inside a block, and refuse a call that stops before its row."""
    modules = dict(traversal.named_modules(model))
    for path, name in {*_hooks_that_see_shards(resolved), *_hooks_inside_experts(resolved)}:
        warn_on_registration(modules[path], name, _describe_hook(modules[path]))
    halves = {
        (method.module, method.name)
        for block in resolved.bound_plan.blocks
        for method in find_column_methods(resolved.model_info.modules, block)
        if not method.runs_row
    }
    for path, name in halves:
        above = (type(m) for n, m in modules.items() if fqn.is_within(path, n))
        forwards = frozenset(line for cls in above for line in _forward_lines(cls))
        method = getattr(modules[path], name)
        guarded = partial(_call_within, forwards, traversal.join_name(path, name), method)
        module_state.patch_attr(modules[path], name, guarded)


def _forward_lines(cls: type) -> Iterator[tuple[str, int | None]]:
    """Yield the file and the number of each line of ``forward``, which compiling keeps."""
    for _, code in bytecode.forward_code_objects(cls, parents=True):
        if code.co_name == "forward":
            yield from ((code.co_filename, line) for *_, line in code.co_lines())


def _call_within(
    forwards: frozenset[object],
    name: str,
    method: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call the method, if one of these forward passes is running or being recomputed."""
    if not (is_dynamo_compiling() or in_backward()):
        frame = inspect.currentframe()
        while frame is not None and (frame.f_code.co_filename, frame.f_lineno) not in forwards:
            frame = frame.f_back
        if frame is None:
            raise RuntimeError(
                f"{name}() runs the column layers of a block without its row layer, so it would "
                "give this rank's features alone. Call the module itself, or leave that block out "
                "of the plan."
            )
    return method(*args, **kwargs)


def _hooks_that_see_shards(resolved: ResolvedPlan) -> Iterator[tuple[str, str]]:
    """Yield each module and its method whose hook would run between a column and its row."""
    # Of a layer that runs several times, the first call.
    first = dict(reversed(resolved.spans))
    for block in resolved.bound_plan.blocks:
        if not all(name in first for name in block.layers):
            continue
        inside = range(min(first[c].start for c in block.columns) + 1, first[block.row].start + 1)
        for name, span in resolved.spans:
            if span.stop in inside:
                yield name, "register_forward_hook"
                yield name, "register_full_backward_hook"
                yield name, "register_full_backward_pre_hook"
            if span.start in inside and not any(fqn.is_within(c, name) for c in block.columns):
                yield name, "register_forward_pre_hook"
                yield name, "register_full_backward_hook"


def _hooks_inside_experts(resolved: ResolvedPlan) -> Iterator[tuple[str, str]]:
    """Yield each module and its method whose hook would run before the experts' all-reduce."""
    for block in resolved.bound_plan.expert_blocks:
        for name, _ in resolved.model_info.modules[block.owner].named_modules():
            is_part = name and not fqn.find_parent(name, block.boundary.replicated)
            if is_part and block.path(name) in resolved.model_info.modules:
                yield block.path(name), "register_forward_hook"
                yield block.path(name), "register_full_backward_hook"
                if block.layout is not None:
                    yield block.path(name), "register_forward_pre_hook"


def is_user_hook(hook: object) -> bool:
    return is_user_code(getattr(hook, "func", hook))


def warn_on_registration(module: nn.Module, method: str, message: str) -> None:
    """Have one of a module's ``register_*_hook`` methods warn if it gets a hook of the user's."""
    module_state.patch_attr(module, method, partial(_register, module, method, message))


def _register(
    module: nn.Module, method: str, message: str, hook: Any, *args: Any, **kwargs: Any
) -> Any:
    if is_user_hook(hook):
        warnings.warn(message, stacklevel=2)
    return getattr(type(module), method)(module, hook, *args, **kwargs)


def _describe_hook(module: nn.Module) -> str:
    return (
        f"This {type(module).__name__} is inside a tensor-parallel block, so its hook will see "
        "only this rank's features, and a mean or a norm of those is not the model's. Register "
        "the hook before parallelize(), which then shards the block only if that is sound."
    )
