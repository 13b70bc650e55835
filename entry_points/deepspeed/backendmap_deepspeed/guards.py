"""Refuses what ZeRO-3 would drop in silence: a partitioned parameter looks like an empty one."""

from typing import Any, NoReturn

from torch import nn

_VERSIONS = "ds_versions"


class _CopyGuard:
    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A copy or a pickle of a model on ZeRO-3 would have empty weights. Copy it before "
            "convert(), or use full_state_dict(model)."
        )


def guard(model: nn.Module) -> None:
    """Start to watch a model that has just been partitioned."""
    for module in model.modules():
        vars(module)["ds_copy_guard"] = _CopyGuard()
    for parameter in model.parameters():
        vars(parameter)[_VERSIONS] = _get_versions(parameter)


def _get_versions(parameter: Any) -> tuple[int, int]:
    return parameter._version, parameter.ds_tensor._version


def allow_writes(parameter: Any) -> None:
    """Stop watching a parameter that an optimizer is about to get."""
    vars(parameter).pop(_VERSIONS, None)


def check_not_overwritten(name: str, parameter: Any) -> None:
    """Raise if the parameter was written to, and its shard was not."""
    if _VERSIONS not in vars(parameter) or parameter.ds_status.name != "NOT_AVAILABLE":
        return
    old, new = vars(parameter)[_VERSIONS], _get_versions(parameter)
    vars(parameter)[_VERSIONS] = new
    if new[0] != old[0] and new[1] == old[1]:
        raise RuntimeError(
            f"{name} was changed in place, but on ZeRO-3 it is empty, so the change is lost. "
            "Initialize the model before convert(), or set weights with write()."
        )


def check_not_cast(name: str, parameter: Any) -> None:
    """Raise if the parameter was cast, which leaves its shard as it is."""
    if parameter.dtype != parameter.ds_tensor.dtype:
        raise RuntimeError(
            f"{name} was cast to {parameter.dtype}, but ZeRO-3 keeps its values in "
            f"{parameter.ds_tensor.dtype}. Cast the model before convert()."
        )
