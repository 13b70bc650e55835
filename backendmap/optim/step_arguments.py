"""What the hooks around an optimizer's ``step`` work with: its parameters and its closure."""

from __future__ import annotations

from typing import Any

import torch
from torch import optim


def list_params(instance: optim.Optimizer) -> list[torch.Tensor]:
    """Return the parameters of all of an optimizer's groups."""
    return [param for group in instance.param_groups for param in group["params"]]


def get_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the closure among a pre-hook's arguments, the first of which is the optimizer."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def replace_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], closure: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a pre-hook's arguments with another closure, if they have a place for one."""
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure} if "closure" in kwargs else kwargs
