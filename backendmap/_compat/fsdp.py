"""Private state of FSDP2 (``fully_shard``)."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from backendmap._compat.features import FSDP, require
from backendmap._compat.frames import skip_modes

_MANAGED = "_is_fsdp_managed_module"
# What ``fully_shard`` asks of a parameter before it changes anything of it.
FIRST_QUERY = "is_contiguous"


def is_sharding_param(frame: FrameType | None) -> bool:
    """Whether this is the frame in which ``fully_shard`` shards a parameter."""
    frame = skip_modes(frame)
    return frame is not None and frame.f_code.co_name == "_init_sharded_param"


def param_groups(state: Any) -> list[Any]:
    """Return the parameter groups of a module's state; none if that is not FSDP2's."""
    only = getattr(state, "__dict__", {}).get("_fsdp_param_group")  # Before torch 2.12.
    return getattr(state, "_fsdp_param_groups", [only] if only else [])


def is_managed(module: nn.Module) -> bool:
    """Whether the module, or one around it, was given to ``fully_shard``."""
    return vars(module).get(_MANAGED, False)


def iter_params() -> Iterator[tuple[nn.Module, str, Any, int]]:
    """Yield the module, name, parameter group and index of each sharded weight in the process."""
    require(FSDP)
    from torch.distributed._composable_state import _module_state_mapping

    for state in list(_module_state_mapping.values()):
        for group in param_groups(state()):
            for index, parameter in enumerate(group.fsdp_params):
                info = parameter._module_info
                modules = [info.module, *info.shared_modules]
                names = [info.param_name, *info.shared_param_names]
                for module, name in zip(modules, names, strict=True):
                    yield module, name, group, index


def sharded_param(group: Any, index: int) -> nn.Parameter:
    """Return the sharded parameter at an index of an FSDP2 parameter group."""
    return group.fsdp_params[index].sharded_param


def data_parallel_ndim(group: Any) -> int:
    """Return how many of the leading mesh dimensions of the group's weights are FSDP2's own."""
    return group.mesh_info.mesh.ndim


def true_mesh(group: Any, tensor: Any) -> Any:
    """Return the mesh that a DTensor was sharded over, given its parameter group or None.

    torch's caches may have given the tensor an equal mesh that was sliced from another root, with
    other process groups and other axes around it.
    """
    is_same = group is not None and group.mesh_info.mesh == tensor.device_mesh
    return group.mesh_info.mesh if is_same else tensor.device_mesh


def detach_param(group: Any, index: int) -> None:
    """Keep FSDP2 from putting a weight back on its module. It still gathers the weight."""
    info, holder = group.fsdp_params[index]._module_info, nn.Module()
    # FSDP2 reads it there before its first gather.
    holder.register_parameter(info.param_name, sharded_param(group, index))
    info.module = holder


def remove_state(module: nn.Module) -> None:
    """Give a module its class back, and drop FSDP2's state. Its hooks and weights stay."""
    require(FSDP)
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__mro__[module._orig_cls_mro_index]
    _module_state_mapping.pop(module, None)
    for name in (STATE_KEY, REGISTRY_KEY, _MANAGED, "_fsdp_use_orig_params"):
        vars(module).pop(name, None)
