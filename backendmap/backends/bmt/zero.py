"""BMTrain's gathers and reductions, for mixed precision and for several full copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import bmtrain as bmt
import torch
from bmtrain import nccl
from bmtrain.parameter import OpAllGather
from bmtrain.synchronize import wait_loader
from bmtrain.zero_context import ZeroContext

from backendmap.backends.bmt import cpu_emulation, topology


def all_gather(shard: torch.Tensor, comm: Any, dtype: torch.dtype) -> torch.Tensor:
    """Collective: return the ranks' storages of a flat shard, with their padding, in a dtype."""
    padded = shard.new_empty(0).set_(shard.untyped_storage()).to(dtype)
    full = padded.new_empty(len(padded) * nccl.commCount(comm))
    nccl.allGather(padded.storage(), full.storage(), comm)
    return full


def average_copies(gradient: torch.Tensor, comm: Any) -> None:
    """Collective: average a shard's gradient over the full copies, given its ZeRO communicator."""
    if (copies := topology.find_replicate_comm(comm)) is not None:
        nccl.allReduce(gradient.storage(), gradient.storage(), "avg", copies)


def gather_param(param: Any, dtype: torch.dtype) -> torch.Tensor:
    """Collective: as ``param.gather()``, but the shards travel in ``dtype``."""
    cuda, stream = cpu_emulation.cuda(), bmt.config["load_stream"]
    with cuda.stream(stream):
        full = ParamAllGather.apply(param, dtype)
    _use_on_current_stream([full])
    return full


class ParamAllGather(torch.autograd.Function):
    """Gathers a parameter outside any Block. The result and its gradient keep the stored dtype."""

    @staticmethod
    def forward(ctx: Any, param: Any, dtype: torch.dtype) -> torch.Tensor:
        ctx.comm, ctx.world_size = param._zero_comm, nccl.commCount(param._zero_comm)
        padded: Any = all_gather(param, ctx.comm, dtype).to(param.dtype)
        ctx.partition_size, ctx.tensor_size = len(padded) // ctx.world_size, len(param)
        ctx.gathers_weight = True  # The loss scale ends before this node.
        return padded.new_empty(0).set_(padded.untyped_storage(), 0, param._original_shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        shard = OpAllGather.backward(ctx, gradient)
        average_copies(shard, ctx.comm)
        return shard, None


class BlockContext(ZeroContext):
    """Gathers each of a Block's buffers in its own dtype. Gradients keep the stored one."""

    def __init__(self, block: Any, dtypes: Mapping[str, torch.dtype]) -> None:
        super().__init__(block)
        self._dtypes = dtypes

    def enter(self, flag: int = 0, requires_grad: bool = False) -> None:
        block, stored = self.block, self.block._storage_params
        if all(stored[key].dtype == dtype for key, dtype in self._dtypes.items()):
            return super().enter(flag, requires_grad)
        if block._ready:
            return None
        block._ready = self._need_release = True
        wait_loader()
        with cpu_emulation.cuda().stream(bmt.config["load_stream"]):
            for key, info in block._storage_info.items():
                full = all_gather(stored[key], info["zero_comm"], self._dtypes[key])
                self._param_tensor[key] = full
                if requires_grad and stored[key].requires_grad:
                    self._grad_tensor[key] = torch.zeros_like(full, dtype=stored[key].dtype)
                    self._grad_buffer[key] = self._grad_tensor[key].storage()
        _use_on_current_stream([*self._param_tensor.values(), *self._grad_tensor.values()])
        for info in block._param_info:
            param, key = info["parameter"], info["kw_name"]
            param.data = _view(self._param_tensor[key], info)
            if key in self._grad_tensor and param.requires_grad:
                param.grad = _view(self._grad_tensor[key], info)
        return None

    def exit(self, flag: int = 0, backward: bool = False) -> None:
        reduced = list(self._grad_tensor) if backward else []
        super().exit(flag, backward)
        # What earlier passes have accumulated is the same in all copies, so its mean is itself.
        with cpu_emulation.cuda().stream(bmt.config["load_stream"]):
            for key in reduced:
                comm = self.block._storage_info[key]["zero_comm"]
                average_copies(self.block._storage_params[key].grad, comm)


def _view(buffer: torch.Tensor, info: Mapping[str, Any]) -> torch.Tensor:
    return buffer.narrow(0, info["offset"], info["size"]).view(info["shape"])


def _use_on_current_stream(loaded: list[torch.Tensor]) -> None:
    current = cpu_emulation.cuda().current_stream()
    current.wait_stream(bmt.config["load_stream"])
    for tensor in () if cpu_emulation.is_enabled() else loaded:
        tensor.record_stream(current)
