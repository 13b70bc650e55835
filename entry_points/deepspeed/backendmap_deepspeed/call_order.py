"""Raises where ranks take different paths. ZeRO-3 would mix the shards of different weights."""

import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn

from backendmap.plugin import Group, compare_and_max

# For each world, a group of the same ranks on the CPU, whose collectives wait for no GPU.
_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_last_graph_task = -1


def form_cpu_group(timeout: timedelta) -> None:
    """Collective: form the group on which the ranks compare their calls."""
    if dist.get_backend() != "gloo":
        _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)


def check_same_call(action: str) -> None:
    """Collective: raise unless all ranks have come to the same action."""
    group = Group.of(_cpu_groups.get(dist.group.WORLD, dist.group.WORLD))
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    if not compare_and_max(group, zlib.crc32(action.encode()), nothing)[0]:
        raise RuntimeError(
            f"Rank {group.rank} has come to {action}, and another rank has not. On ZeRO-3, all "
            "ranks must run the same modules in the same order. If they cannot, use parallelize() "
            'with find_unused_parameters=True on "hf" or "bmt".'
        )


def check_in_backward(action: str) -> None:
    """Collective: `check_same_call`, now and once more when this backward pass ends."""
    global _last_graph_task
    check_same_call(action)
    if _last_graph_task != (task := torch._C._current_graph_task_id()):
        _last_graph_task = task
        at_end = partial(check_same_call, "the end of a backward pass")
        torch.autograd.Variable._execution_engine.queue_callback(at_end)


class _CheckedParameters(ZeROOrderedDict):
    """A module's parameters. Looking one up outside that module's call gathers it."""

    def __getitem__(self, key: str) -> Any:
        status = getattr(self.get(key), "ds_status", None)
        if self._in_forward and status is not None and status.name == "NOT_AVAILABLE":
            check_same_call(f"a use of {key} of {self.module_name}")
        return super().__getitem__(key)


def check_before_gathers(gatherer: Any, model: nn.Module) -> None:
    """Make ZeRO compare the ranks' calls wherever it may gather weights."""
    for name, module in model.named_modules():
        table: Any = module._parameters
        table.__class__, table.module_name = _CheckedParameters, name or "the model"
    for where, check in (("forward", check_same_call), ("backward", check_in_backward)):
        method = f"pre_sub_module_{where}_function"
        setattr(gatherer, method, partial(_fetch, getattr(gatherer, method), check, where))


def _fetch(fetch: Callable[..., None], check: Callable[..., None], where: str, module: Any) -> None:
    check(f"the {where} pass of {module._parameters.module_name}")
    fetch(module)
