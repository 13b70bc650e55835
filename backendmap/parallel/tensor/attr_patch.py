"""Scaling the attributes from which a block's code reads its numbers of heads and its widths."""

from __future__ import annotations

from typing import Any

from torch import nn

from backendmap.model import module_state, traversal
from backendmap.parallel.tensor.head_partition import HeadPartition


class ConfigProxy:
    """One module's view of a config that all modules share, with some values overridden."""

    def __init__(self, config: object, values: dict[str, Any]) -> None:
        vars(self).update(values, _backendmap_config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_backendmap_config" not in vars(self):
            raise AttributeError(name)
        return getattr(self._backendmap_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._backendmap_config, name, value)


def locate_attr(owner: nn.Module, path: str) -> tuple[nn.Module, list[str]]:
    """Return the innermost module on a dotted path, and the steps that remain."""
    module, steps = owner, path.split(".")
    while len(steps) > 1 and (child := module._modules.get(steps[0])) is not None:
        module, steps = traversal.unwrap(child), steps[1:]
    return module, steps


def get_attr(owner: nn.Module, path: str) -> Any:
    """Return an attribute of a module or of its config; None if there is none."""
    module, (name, *rest) = locate_attr(owner, path)
    if len(rest) > 1 or name in module._parameters:
        return None
    value = getattr(module, name, None) if rest else vars(module).get(name)
    try:
        return getattr(value, rest[0]) if rest else value
    except Exception:  # A config may refuse a value that differs between layers in any way.
        return None


def _is_sum(scaling: Any) -> bool:
    """Whether ``scaling`` describes one number as a sum of segments, not each number of a list."""
    return any(not isinstance(entry, str) for entry in scaling)


def is_scalable(value: Any, scaling: Any, head_partition: HeadPartition) -> bool:
    """Whether an attribute's value can follow the number of heads in the way ``scaling`` says."""
    if _is_sum(scaling):
        is_total = type(value) is int and value == sum(size for size, _ in scaling)
        return is_total and all(is_scalable(size, by, head_partition) for size, by in scaling)
    if not isinstance(scaling, str):
        if type(value) not in (list, tuple) or len(value) != len(scaling):
            return False
        return all(
            is_scalable(size, by, head_partition) for size, by in zip(value, scaling, strict=True)
        )
    if type(value) is not int or value <= 0:
        return False
    if scaling == "heads_per_kv_head":
        return value * head_partition.kv_heads == head_partition.heads
    return value % head_partition.count(scaling) == 0


def scale_attr(
    owner: nn.Module, path: str, scaling: Any, head_partition: HeadPartition, group_rank: int
) -> None:
    """Patch one attribute to its value for this rank's local heads."""
    value = get_attr(owner, path)
    if isinstance(scaling, str):
        value = head_partition.scale_size(value, scaling, group_rank)
    elif _is_sum(scaling):
        value = head_partition.partition_dim(tuple(scaling)).length(group_rank)
    else:
        pairs = zip(value, scaling, strict=True)
        value = type(value)(head_partition.scale_size(size, by, group_rank) for size, by in pairs)
    set_attr(owner, path, value)


def set_attr(owner: nn.Module, path: str, value: Any) -> None:
    """Patch an attribute of a module, or the module's view of one of its config."""
    module, (name, *rest) = locate_attr(owner, path)
    if rest:
        value = ConfigProxy(getattr(module, name), {rest[0]: value})
    module_state.patch_attr(module, name, value)
