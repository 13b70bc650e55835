"""Below stage 3, an engine's optimizer may keep float32 copies, and overwrite weights from them.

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

# A parameter has no link to its engine. This has one for each engine that was met.
ENGINES: Any = WeakIdKeyDictionary()


def note(engine: Any) -> None:
    # Every read and write through an engine comes here, so go through its parameters only once.
    if vars(engine).get("optimizer") is None:
        return
    if engine_of(next(engine.module.parameters())) is not engine and _mirrors(engine.optimizer):
        ENGINES.update(dict.fromkeys(engine.module.parameters(), weakref.ref(engine)))


def engine_of(parameter: torch.Tensor) -> Any:
    return ENGINES[parameter]() if parameter in ENGINES else None


def renew(parameter: torch.Tensor) -> None:
    if engine_of(parameter) is None and "_hp_mapping" in vars(parameter):
        for candidate in gc.get_objects():
            if issubclass(type(candidate), deepspeed.DeepSpeedEngine):
                note(candidate)
    for weights, master in _mirrors(getattr(engine_of(parameter), "optimizer", None)):
        start = (parameter.data_ptr() - weights.data_ptr()) // weights.element_size()
        part = slice(max(start, 0), max(start + parameter.numel(), 0))
        master.data.view(-1)[part] = weights.data.view(-1)[part]


def _mirrors(optimizer: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each stretch of the model's memory that has a master copy here, with that copy."""
    held = vars(optimizer) if optimizer is not None else {}
    for partitions, masters in (
        ("parallel_partitioned_bit16_groups", "single_partition_of_fp32_groups"),
        ("bf16_partitioned_groups", "fp32_groups_flat_partition"),
    ):
        if masters in held:
            groups = zip(held[partitions], held["real_dp_process_group"], strict=True)
            mine = (shares[deepspeed.comm.get_rank(group)] for shares, group in groups)
            return list(zip(mine, held[masters], strict=True))
    if "fp32_groups_flat" in held:
        return list(zip(held["fp16_groups_flat"], held["fp32_groups_flat"], strict=True))
    if "fp32_groups" in held:
        return list(zip(chain(*held["fp16_groups"]), chain(*held["fp32_groups"]), strict=True))
    return []
