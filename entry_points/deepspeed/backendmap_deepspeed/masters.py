"""Keeps an engine's float32 master weights in step with writes to the model.

Below stage 3, an engine's optimizer may keep float32 copies, and overwrite weights from them.
DeepSpeed's own map to them, ``_hp_mapping``, is absent at stage 0 and wrong with round-robin
gradients. So the copies are found through the memory that they mirror.
"""

import gc
import weakref
from itertools import chain
from typing import Any

import deepspeed
import torch
from deepspeed.utils import debug
from torch.utils.weak import WeakIdKeyDictionary

# A parameter has no link to its engine. This table has one for each that may have a master copy.
_ENGINES: Any = WeakIdKeyDictionary()
_REGISTERED: weakref.WeakSet[Any] = weakref.WeakSet()
# Each new engine empties DeepSpeed's table of module names. So while this is in it, none is new.
_SEARCHED = torch.nn.Module()


def register_engine(engine: Any) -> None:
    """Record an engine as the owner of its parameters, once it is complete."""
    if engine not in _REGISTERED and "engine_timers" in vars(engine):
        _REGISTERED.add(engine)
        for parameter in filter(_may_have_master, engine.module.parameters()):
            _ENGINES[parameter] = weakref.ref(engine)


def _may_have_master(parameter: torch.Tensor) -> bool:
    return "_hp_mapping" in vars(parameter) or parameter.dtype.itemsize < 4


def get_engine(parameter: torch.Tensor) -> Any:
    """Return the engine that may keep a master copy of a parameter, or None."""
    if not _may_have_master(parameter):
        return None
    if _SEARCHED not in debug.module_names:
        debug.module_names[_SEARCHED] = ""
        for candidate in gc.get_objects():
            if issubclass(type(candidate), deepspeed.DeepSpeedEngine):
                register_engine(candidate)
    return _ENGINES[parameter]() if parameter in _ENGINES else None


def update_master(parameter: torch.Tensor) -> None:
    """Copy a parameter's values to this rank's master weights, if it has any."""
    for weights, master in _find_masters(getattr(get_engine(parameter), "optimizer", None)):
        start = (parameter.data_ptr() - weights.data_ptr()) // weights.element_size()
        overlap = slice(max(start, 0), max(start + parameter.numel(), 0))
        master.data.view(-1)[overlap] = weights.data.view(-1)[overlap]


def _find_masters(optimizer: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each range of the model's memory that has a master copy here, with that copy."""
    state = vars(optimizer) if optimizer is not None else {}
    for partitions, masters in (
        ("parallel_partitioned_bit16_groups", "single_partition_of_fp32_groups"),
        ("bf16_partitioned_groups", "fp32_groups_flat_partition"),
    ):
        if masters in state:
            groups = zip(state[partitions], state["real_dp_process_group"], strict=True)
            local_shards = (shards[deepspeed.comm.get_rank(group)] for shards, group in groups)
            return list(zip(local_shards, state[masters], strict=True))
    if "fp32_groups_flat" in state:
        return list(zip(state["fp16_groups_flat"], state["fp32_groups_flat"], strict=True))
    if "fp32_groups" in state:
        return list(zip(chain(*state["fp16_groups"]), chain(*state["fp32_groups"]), strict=True))
    return []
