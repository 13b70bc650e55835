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
from torch.utils.weak import WeakIdKeyDictionary

# A parameter has no link to its engine. This table has one for each engine seen so far.
ENGINES: Any = WeakIdKeyDictionary()


def register_engine(engine: Any) -> None:
    """Record the engine as the owner of its parameters, if it keeps master weights."""
    # Every read and write through an engine comes here, so go through its parameters only once.
    if vars(engine).get("optimizer") is None:
        return
    if get_engine(next(engine.module.parameters())) is not engine and _find_masters(
        engine.optimizer
    ):
        ENGINES.update(dict.fromkeys(engine.module.parameters(), weakref.ref(engine)))


def get_engine(parameter: torch.Tensor) -> Any:
    return ENGINES[parameter]() if parameter in ENGINES else None


def update_master(parameter: torch.Tensor) -> None:
    """Copy a parameter's values to this rank's master weights, if it has any."""
    if get_engine(parameter) is None and "_hp_mapping" in vars(parameter):
        for candidate in gc.get_objects():
            if issubclass(type(candidate), deepspeed.DeepSpeedEngine):
                register_engine(candidate)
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
