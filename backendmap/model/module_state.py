"""The state that backendmap attaches to a module at run time, with an undo log.

The state is kept on the module, because backends and ``to_empty`` replace its tensors. Adapters
are part of the model, and are pickled with it, so their state is in ``adapter_state.py``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, Protocol

from torch import nn

from backendmap._compat.compile import compiled_call
from backendmap._compat.nn import CALL_METHOD, COMPILED_CALL
from backendmap.core.imports import ABSENT
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition

# The owners of changes: tensor and context parallelism, a backend's units, and all else that the
# next conversion undoes.
PARALLELIZE, SHARDING, CONVERSION = "parallelize", "sharding", "conversion"
DDP_GUARD = "ddp_guard"
_STATE = "_backendmap_state"


class Removable(Protocol):
    """A handle whose ``remove()`` undoes a change, as torch's ``RemovableHandle`` does."""

    def remove(self) -> None: ...


@dataclass
class _AttrPatch:
    """A patched attribute. ``original`` holds the earlier value, or is empty if there was none."""

    module: nn.Module
    name: str
    original: tuple[Any, ...]

    def remove(self) -> None:
        vars(self.module).pop(self.name, None)
        if self.original:
            vars(self.module)[self.name] = self.original[0]


class _CompiledCallPatch(_AttrPatch):
    """The patch of what ``module.compile()`` runs in place of a wrapped call.

    Removing it also undoes a later ``compile()``, whose result would go on calling the wrapper.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": ()}  # As in torch, a copy is not compiled.


@dataclass(frozen=True)
class StagePlacement:
    """Where a pipeline keeps one tensor.

    Attributes:
        ranks: the pipeline ranks that hold it. A tied weight may have several.
        shape: the shape of this rank's tensor-parallel shard, whether it holds that or not.
        is_held: whether this is one of those ranks.
    """

    ranks: tuple[int, ...]
    shape: tuple[int, ...]
    is_held: bool


@dataclass
class ModuleState:
    """The run-time state of one module.

    Attributes:
        dims: the mesh that ``parallelize`` put the module on, if it did.
        partitions: for each tensor-parallel tensor, its sharded dimension and the partition.
        undo_log: for each owner, the handles to remove, in the order that they were added.
        originals: the values of the attributes that ``parallelize`` has patched. They are in the
            undo log too, but torch.compile cannot trace its handles.
        find_unused_parameters: the option that ``parallelize`` was given for this model.
        precision: the model's `MixedPrecision`, if ``parallelize`` was given one.
        region: the tensor-parallel block that computes with the module's shards, if no style does.
        sequence: the model's `SPState`, if it has sequence parallelism.
        handshake: on the root of a model with expert parallelism, the `Handshake` of its ranks.
        pipeline: on the root of a model with pipeline parallelism, its `Pipeline`.
        stage_ranks: the pipeline ranks that run the module; none if all run its code.
        stage_placements: where a pipeline keeps each of the module's weights.
    """

    dims: ParallelDims | None = None
    partitions: dict[str, tuple[int, DimPartition]] = field(default_factory=dict)
    undo_log: dict[str, list[Removable]] = field(default_factory=dict)
    originals: dict[str, Any] = field(default_factory=dict)
    find_unused_parameters: bool = False
    precision: Any = None
    region: Any = None
    sequence: Any = None
    handshake: Any = None
    pipeline: Any = None
    stage_ranks: tuple[int, ...] = ()
    stage_placements: dict[str, StagePlacement] = field(default_factory=dict)


def get_state(module: nn.Module) -> ModuleState | None:
    return vars(module).get(_STATE)


def ensure_state(module: nn.Module) -> ModuleState:
    """Return the module's state, creating it if there is none."""
    if _STATE not in vars(module):
        vars(module)[_STATE] = ModuleState()
    return vars(module)[_STATE]


def get_dims(module: nn.Module) -> ParallelDims | None:
    """Return the mesh that ``parallelize`` put this module on, or None."""
    state = vars(module).get(_STATE)
    return None if state is None else state.dims


def track(module: nn.Module, *handles: Removable, owner: str = PARALLELIZE) -> None:
    """Record the handles of hooks on a module, so that `undo` can remove them.

    Args:
        module: the module that keeps the undo log.
        *handles: objects with a ``remove()`` method, such as torch's ``RemovableHandle``.
        owner: the name to record them under. A backend passes its own name.
    """
    ensure_state(module).undo_log.setdefault(owner, []).extend(handles)


def undo(module: nn.Module, owner: str = PARALLELIZE) -> None:
    """Remove what one owner has attached to a module, the latest first.

    Args:
        module: the module whose log is read. Its children and its tensors are left as they are.
        owner: the name that was given to `track`.
    """
    state = get_state(module)
    if state is None:
        return
    for handle in reversed(state.undo_log.pop(owner, [])):
        handle.remove()
    if owner == PARALLELIZE:
        state.dims, state.partitions, state.originals = None, {}, {}
        state.find_unused_parameters, state.precision, state.region = False, None, None
        state.sequence = state.handshake = state.pipeline = None
        state.stage_ranks, state.stage_placements = (), {}
    if state.dims is None and not state.undo_log:
        del vars(module)[_STATE]


def undo_conversion(module: nn.Module) -> None:
    """Remove what the last step of ``convert`` or ``parallelize`` has attached to a module."""
    undo(module, CONVERSION)
    undo(module, SHARDING)


def patch_attr(module: nn.Module, name: str, value: object, owner: str = PARALLELIZE) -> None:
    """Set an attribute of the instance until the owner's changes are undone."""
    attributes = vars(module)
    original = (attributes[name],) if name in attributes else ()
    track(module, _AttrPatch(module, name, original), owner=owner)
    if owner == PARALLELIZE:
        ensure_state(module).originals.setdefault(name, attributes.get(name))
    attributes[name] = value


def wrap_method(
    module: nn.Module, name: str, wrapper: Callable[..., Any], owner: str = PARALLELIZE
) -> None:
    """Patch a method so that it calls ``wrapper(method, *args, **kwargs)``."""
    method = getattr(module, name)
    patch_attr(module, name, wrapped := update_wrapper(partial(wrapper, method), method), owner)
    if name == CALL_METHOD:
        # torch.compile takes anything of that name for a function.
        vars(wrapped)["__name__"] = "call"
        compiled = compiled_call(module)
        original = () if compiled is None else (compiled,)
        track(module, _CompiledCallPatch(module, COMPILED_CALL, original), owner=owner)
        if compiled is not None:
            vars(module)[COMPILED_CALL] = update_wrapper(partial(wrapper, compiled), compiled)


def get_original_attr(module: nn.Module, name: str) -> Any:
    """Return the value that an instance attribute had before ``patch_attr``; None if none."""
    state = get_state(module)
    if state is not None and name in state.originals:
        return state.originals[name]
    return vars(module).get(name)


def original_attrs(module: nn.Module) -> dict[str, Any]:
    """Return a copy of ``vars(module)``, without this state and as before any ``patch_attr``."""
    attributes = dict(vars(module))
    state = attributes.pop(_STATE, ModuleState())
    for entry in reversed([entry for log in state.undo_log.values() for entry in log]):
        if isinstance(entry, _AttrPatch):
            attributes.pop(entry.name, None)
            attributes.update((entry.name, value) for value in entry.original)
    return attributes


@contextmanager
def replaced_attrs(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes of the instance for a while. The value ``ABSENT`` hides one."""

    def assign(new: Mapping[str, Any]) -> None:
        for name, value in new.items():
            vars(module)[name] = value
            if value is ABSENT:
                del vars(module)[name]

    earlier = {name: vars(module).get(name, ABSENT) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(earlier)


def get_partition(layer: nn.Module, name: str) -> tuple[int, DimPartition] | None:
    """Return a tensor's tensor-parallel dimension and its partition; None if it has none."""
    state = vars(layer).get(_STATE)
    return None if state is None else state.partitions.get(name)


def get_stage_placement(layer: nn.Module, name: str) -> StagePlacement | None:
    """Return where a pipeline keeps a tensor; None if all stages have it, or there are none."""
    state = vars(layer).get(_STATE)
    return None if state is None else state.stage_placements.get(name)


def is_tp_sharded(layer: nn.Module, name: str) -> bool:
    return get_partition(layer, name) is not None


def is_in_sharded_model(module: nn.Module) -> bool:
    """Whether the module is in a model that averages all of its gradients in each backward pass."""
    state = vars(module).get(_STATE)
    return state is not None and SHARDING in state.undo_log
