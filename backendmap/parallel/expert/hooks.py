"""Warning of a user's hooks inside experts, which see the rows that are served on their rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from backendmap._compat.nn import backward_hooks, forward_hooks
from backendmap.model import module_state, traversal
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.expert.lists import choose_method
from backendmap.parallel.infer.user_code import is_user_code

_KINDS = ("forward", "forward_pre", "full_backward", "full_backward_pre")


def check_hooks(model: nn.Module, layers: Sequence[ExpertLayer]) -> None:
    """Warn of the first module inside the experts that has a hook of the user's."""
    for path, module in _find_inner_modules(model, layers):
        if any(map(_is_users, (*forward_hooks(module), *backward_hooks(module)))):
            warnings.warn(_describe(path), stacklevel=5)
            return


def watch_hooks(model: nn.Module, layers: Sequence[ExpertLayer]) -> None:
    """Have each module inside the experts warn when the user gives it a hook."""
    for path, module in _find_inner_modules(model, layers):
        for method in (f"register_{kind}_hook" for kind in _KINDS):
            module_state.patch_attr(module, method, partial(_register, path, module, method))


def _find_inner_modules(
    model: nn.Module, layers: Sequence[ExpertLayer]
) -> Iterator[tuple[str, nn.Module]]:
    modules = dict(traversal.named_modules(model, aliases=True))
    for layer in layers:
        for path in [layer.path(name) for name in layer.members] or [layer.name]:
            for name, module in modules[path].named_modules():
                if name or (layer.members and choose_method(module) != "forward"):
                    yield traversal.join_name(path, name) if name else path, module


def _register(
    path: str, module: nn.Module, method: str, hook: Any, *args: Any, **kwargs: Any
) -> Any:
    if _is_users(hook):
        warnings.warn(_describe(path), stacklevel=2)
    return getattr(type(module), method)(module, hook, *args, **kwargs)


def _is_users(hook: object) -> bool:
    return is_user_code(getattr(hook, "func", hook))


def _describe(path: str) -> str:
    return (
        f"With ep > 1, {path} runs on its expert's rank, so its hook sees the rows that are served "
        "there, and not this replica's tokens. A statistic or a loss from them is not the model's. "
        "Hook the module that calls the experts, or leave out ep."
    )
