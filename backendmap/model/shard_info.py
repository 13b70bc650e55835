"""Marking a tensor as one rank's shard of a parameter, by changing its class in place.

The tensor keeps its identity, storage and graph, so a mark can be lifted for a layer's own call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass, register_foreach_type
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.distributed.device_mesh import control_group, world_control_group
from backendmap.model import module_state, pp_shards
from backendmap.model.storage import ParamRef

_INFO = "_backendmap_shard"


class Form(Enum):
    """How a marked tensor relates to the full one."""

    TP_SHARD = auto()  # Sharded along ``dim`` by the parameter's partition, over tp or ep.
    FLAT_SHARD = auto()  # Element for element like what the backend, or a pipeline, stores here.
    UNKNOWN = auto()  # Not the full tensor, and there is no way to it.
    FULL = auto()
    DTENSOR = auto()  # A DTensor of the full tensor, which needs help only beside plain tensors.


@dataclass(frozen=True)
class ShardInfo:
    """What a marked tensor is.

    Attributes:
        ref: the parameter that it is, or is computed from.
        is_copy: whether it is, or is a view of, a gathered copy, in which a write would be lost.
        is_detached: whether it comes from ``.data``, and so is being read.
        is_indexed: whether it is a view at a position that the user may have meant as a global one.
        sync: for a gradient that is not averaged over the replicas yet, the function that does it.
        regather: for a copy that a backward pass frees, what gathers it for the next one.
    """

    ref: ParamRef
    form: Form
    dim: int = 0
    is_copy: bool = False
    is_detached: bool = False
    is_indexed: bool = False
    sync: Callable[[], object] | None = None
    regather: Callable[..., None] | None = None


class Marked:
    """Mixed into the class of a marked tensor. Copies and pickles are of the class without it."""

    __slots__ = ()

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _copy_unmarked(self, lambda: self.__reduce_ex__(protocol))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        info, mixin = get_info(self), type(self).__bases__[0]
        result = _copy_unmarked(self, lambda: self.__deepcopy__(memo))
        if isinstance(self, nn.Parameter) and (layer := memo.get(id(info.ref.layer))) is not None:
            ref = ParamRef(info.ref.path, layer, info.ref.name)
            mark(result, mixin, ShardInfo(ref, info.form, info.dim))
        return result

    def __repr__(self: Any) -> str:
        return _copy_unmarked(self, lambda: repr(self))


def _copy_unmarked(tensor: torch.Tensor, copy: Any) -> Any:
    lifted, attributes = lift_marks([tensor]), vars(tensor)
    tensor.__dict__ = {name: value for name, value in attributes.items() if name != _INFO}
    try:
        with no_torch_function_subclass():
            return copy()
    finally:
        tensor.__dict__ = attributes
        restore_marks(lifted)


@cache
def marked_class(mixin: type, base: type) -> type:
    """Return the class that `mark` gives to a tensor of the class ``base``."""
    name = base.__name__ if base is torch.Tensor else base.__name__.removeprefix("Distributed")
    cls = type(base)(f"Sharded{name}", (mixin, base), {"__slots__": ()})
    register_foreach_type(cls)
    return cls


def mark(tensor: torch.Tensor, mixin: type, info: ShardInfo) -> None:
    """Mix a subclass of `Marked` into the tensor's class, and record what the tensor is."""
    tensor.__class__ = marked_class(mixin, unmarked_class(tensor))
    vars(tensor)[_INFO] = info


def unmarked_class(tensor: torch.Tensor) -> type:
    """Return the tensor's own class."""
    return type(tensor).__bases__[1] if isinstance(tensor, Marked) else type(tensor)


def get_info(tensor: Any) -> ShardInfo:
    """Return what a marked tensor is."""
    return vars(tensor)[_INFO]


def lift_marks(tensors: Iterable[Any]) -> list[tuple[Any, type]]:
    """Give the marked ones their own classes back. Returns what `restore_marks` takes."""
    lifted = []
    for tensor in tensors:
        if isinstance(tensor, Marked):
            lifted.append((tensor, cls := type(tensor)))
            tensor.__class__ = cls.__bases__[1]
    return lifted


def restore_marks(lifted: list[tuple[Any, type]]) -> None:
    for tensor, cls in lifted:
        tensor.__class__ = cls


class unmarked:
    """A context in which the tensors are of their own classes."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._tensors = tensors

    def __enter__(self) -> None:
        self._lifted = lift_marks(self._tensors)

    def __exit__(self, *_: object) -> None:
        restore_marks(self._lifted)


def unmark(tensor: torch.Tensor) -> None:
    """Remove a tensor's mark for good."""
    lift_marks([tensor])
    vars(tensor).pop(_INFO, None)


def keep_marks(layer: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method that may replace the layer's parameters, and mark the new ones alike."""
    marked = {name: p for name, p in layer._parameters.items() if isinstance(p, Marked)}
    marks = {name: (type(p).__bases__[0], get_info(p)) for name, p in marked.items()}
    lift_marks(marked.values())
    try:
        return method(*args, **kwargs)
    finally:
        for name, (mixin, info) in marks.items():
            mark(layer._parameters[name], mixin, info)  # type: ignore[arg-type]


def check_same_call(info: ShardInfo, action: str, hint: str, must_match: object = None) -> None:
    """Collective: raise unless all ranks that share the tensor have come to the same operation."""
    dims = module_state.get_dims(info.ref.layer)
    if dims is None or (dims.size("pp") > 1 and not pp_shards.is_in_step()):
        group = world_control_group()
    elif info.form is Form.TP_SHARD and not info.ref._is_ep_sharded:
        group = control_group(dims.group("cp", "tp"), dims.ranks("cp", "tp"))
    else:
        group = dims._stage_control_group()
    try:
        compare_calls([group], CollectiveCall(action, must_match), hint, order_hint=hint)
    except RuntimeError as error:  # The others may be waiting in a collective of another group.
        raise type(error)(f"This rank was waiting for {action}. {hint} {error}") from None
