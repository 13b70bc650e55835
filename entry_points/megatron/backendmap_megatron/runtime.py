"""Megatron's process groups. The ranks of one tensor-parallel group get the same batch."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import nn

import backendmap as bm
from backendmap.plugin import Group, Runtime
from backendmap_megatron import input_check, layers, outside_use


class MegatronRuntime(Runtime):
    """Starts Megatron's ``parallel_state``, and averages over its data-parallel group."""

    interchangeable = (layers.FullColumnLinear, layers.FullRowLinear, layers.FullEmbedding)
    accepts_empty_weights = True

    def choose_device(self, requested: str | None) -> str:
        if (chosen := super().choose_device(requested)) not in ("cpu", "cuda"):
            raise RuntimeError(
                f'Megatron has no support for {chosen!r} devices. Use the backend "hf" with '
                'parallelize(tp=...), or pass device="cpu".'
            )
        return chosen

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

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        model = super().adopt(model, **options)
        for name, layer in model.named_modules():
            if isinstance(layer, self.interchangeable) and name and layer.tp_group.size() > 1:
                outside_use.watch(name, layer.weight)
        return model

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        for name, module in model.named_modules():
            if reason := _unsupported_reason(module):
                raise NotImplementedError(f"{name or 'The model'} {reason}")
            input_check.record_inputs(module)
        return super().prepare(model)

    def finish_backward(self, model: nn.Module) -> None:
        input_check.check_recorded_inputs(model, bm.device())

    def tensor_parallel_size(self, model: nn.Module) -> int:
        if not parallel_state.is_initialized():
            return super().tensor_parallel_size(model)
        size = parallel_state.get_tensor_model_parallel_world_size()
        replicas = dist.get_process_group_ranks(parallel_state.get_data_parallel_group())
        if replicas != list(range(dist.get_rank() % size, dist.get_world_size(), size)):
            raise NotImplementedError(
                "Megatron runs with pipeline or context parallelism, or with another order of "
                "ranks. Take the data-parallel rank from its parallel_state."
            )
        return size

    def copies(self, layer: nn.Module, name: str) -> tuple[Group, ...]:
        if not parallel_state.is_initialized():
            return ()
        return (Group.of(parallel_state.get_data_parallel_group(with_context_parallel=True)),)


def _unsupported_reason(module: Any) -> str | None:
    """Return why a mean over the ranks would not give this module's gradients."""
    hint = "so only Megatron can finish its gradients. Train with Megatron's optimizer."
    for parameter in module.parameters(recurse=False):
        if hasattr(parameter, "main_grad") or getattr(parameter, "sequence_parallel", False):
            return f"is under Megatron's DDP or sequence parallelism, {hint}"
    config = vars(module).get("config")
    if getattr(config, "tensor_model_parallel_size", 1) > 1:
        if vars(module).get("sequence_parallel"):
            return f"uses sequence parallelism, {hint}"
        norms = (module._modules.get(name) for name in ("q_layernorm", "k_layernorm"))
        if any(p.requires_grad for norm in norms if norm is not None for p in norm.parameters()):
            return f"has q and k norms that each see only some heads, {hint}"
    if isinstance(module, ColumnParallelLinear) and not module.skip_bias_add:
        trains = [getattr(p, "requires_grad", None) for p in (module.weight, module.bias)]
        # Megatron tags its own bias. One from an adapter is added outside it.
        if trains == [False, True] and hasattr(module.bias, "allreduce"):
            return "is frozen, so Megatron gives its bias no gradient. Use skip_bias_add=True."
    return None
