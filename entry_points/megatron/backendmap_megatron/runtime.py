"""Megatron's process groups. The ranks of one tensor-parallel group get the same batch."""

import os
from datetime import timedelta
from typing import Any

import torch
from megatron.core import parallel_state
from torch import nn

from backendmap.plugin import Group, Runtime
from backendmap_megatron import building


class MegatronRuntime(Runtime):
    interchangeable = (building.WholeColumnLinear, building.WholeRowLinear, building.WholeEmbedding)

    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        size, ranks = options.pop("tp_size", None), int(os.environ.get("WORLD_SIZE", 1))
        if size is not None and (not isinstance(size, int) or size < 1 or ranks % size):
            raise ValueError(f"Expected a tp_size that divides {ranks} ranks, found {size!r}.")
        super().start(device, timeout, **options)
        if not parallel_state.is_initialized():
            minutes = timeout.total_seconds() / 60
            parallel_state.initialize_model_parallel(size or 1, distributed_timeout_minutes=minutes)
        elif size not in (None, running := parallel_state.get_tensor_model_parallel_world_size()):
            raise RuntimeError(f"Megatron already runs with a tp_size of {running}. Pass that.")

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        if not parallel_state.is_initialized():
            raise RuntimeError('Megatron is not started. Call backendmap.init("megatron") first.')
        super().check_adopt(model, **options)

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        for name, parameter in model.named_parameters():
            if hasattr(parameter, "main_grad") or getattr(parameter, "sequence_parallel", False):
                raise NotImplementedError(
                    f"{name} is under Megatron's DDP or sequence parallelism, so only Megatron can "
                    "finish its gradient. Train with Megatron's optimizer."
                )
        return super().prepare(model)

    def copies(self, layer: nn.Module, name: str) -> tuple[Group, ...]:
        if not parallel_state.is_initialized():
            return ()
        return (Group.of(parallel_state.get_data_parallel_group(with_context_parallel=True)),)
