"""Warning of a user's hooks inside experts, which see the rows that are served on their rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from torch import nn

from backendmap._compat.nn import backward_hooks, forward_hooks
from backendmap.model import traversal
from backendmap.parallel.escapes import is_user_hook, warn_on_registration
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.expert.lists import choose_method

_KINDS = ("forward", "forward_pre", "full_backward", "full_backward_pre")


def check_hooks(model: nn.Module, layers: Sequence[ExpertLayer]) -> None:
    """Warn of the first module inside the experts that has a hook of the user's."""
    for path, module in _find_inner_modules(model, layers):
        if any(map(is_user_hook, (*forward_hooks(module), *backward_hooks(module)))):
            warnings.warn(_describe(path), stacklevel=5)
            return


def watch_hooks(model: nn.Module, layers: Sequence[ExpertLayer]) -> None:
    """Have each module inside the experts warn when the user gives it a hook."""
    for path, module in _find_inner_modules(model, layers):
        for method in (f"register_{kind}_hook" for kind in _KINDS):
            warn_on_registration(module, method, _describe(path))


def _find_inner_modules(
    model: nn.Module, layers: Sequence[ExpertLayer]
) -> Iterator[tuple[str, nn.Module]]:
    modules = dict(traversal.named_modules(model, aliases=True))
    for layer in layers:
        for path in [layer.path(name) for name in layer.members] or [layer.name]:
            for name, module in modules[path].named_modules():
                if name or (layer.members and choose_method(module) != "forward"):
                    yield traversal.join_name(path, name) if name else path, module


def _describe(path: str) -> str:
    return (
        f"With ep > 1, {path} runs on its expert's rank, so its hook sees the rows that are served "
        "there, and not this replica's tokens. A statistic or a loss from them is not the model's. "
        "Hook the module that calls the experts, or leave out ep."
    )
