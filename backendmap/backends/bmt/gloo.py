"""BMTrain's NCCL binding, implemented on gloo for CPU ranks."""

from __future__ import annotations

import atexit
import ctypes
from datetime import timedelta
from itertools import count
from typing import NoReturn
from uuid import uuid4

import torch
import torch.distributed as dist
from bmtrain.nccl import enums

from backendmap.distributed.process_group import Reduction, TorchGroup
from backendmap.distributed.store import new_gloo_group

_DTYPES = {
    enums.ncclInt8: torch.int8,
    enums.ncclUint8: torch.uint8,
    enums.ncclInt32: torch.int32,
    enums.ncclInt64: torch.int64,
    enums.ncclFloat16: torch.float16,
    enums.ncclFloat32: torch.float32,
    enums.ncclFloat64: torch.float64,
    enums.ncclBFloat16: torch.bfloat16,
}
_REDUCTIONS: dict[int, Reduction] = {
    enums.ncclSum: "sum",
    enums.ncclAvg: "sum",
    enums.ncclProd: "prod",
    enums.ncclMax: "max",
    enums.ncclMin: "min",
}


def _tensor_at(pointer: int, length: int, code: int) -> torch.Tensor:
    """Return a tensor that views ``length`` elements of the NCCL dtype ``code`` at ``pointer``."""
    dtype = _DTYPES[code]
    if not length:
        return torch.empty(0, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(pointer)
    return torch.frombuffer(memory, dtype=dtype)


class GlooBinding:
    """Replaces ``bmtrain.C``. As there, buffers are raw pointers and ``_`` is a stream.

    The groups are not registered with torch.distributed, which BMTrain needs uninitialised.
    """

    def __init__(self, store: dist.Store, timeout: timedelta) -> None:
        self._store, self._timeout = store, timeout
        self._groups: dict[int, TorchGroup] = {}
        self._serial = count()
        # Joins gloo's threads. One that frees a tensor while Python shuts down aborts the process.
        atexit.register(self._groups.clear)

    def ncclGetUniqueId(self) -> bytes:
        return uuid4().bytes

    def ncclCommInitRank(self, unique_id: bytes, size: int, rank: int) -> int:
        store = dist.PrefixStore(unique_id.hex(), self._store)
        handle = new_gloo_group(store, rank, size, self._timeout)
        comm = next(self._serial)
        self._groups[comm] = TorchGroup(handle, torch.device("cpu"))
        return comm

    def ncclCommDestroy(self, comm: int) -> None:
        del self._groups[comm]

    def ncclCommCount(self, comm: int) -> int:
        return self._groups[comm].size

    def ncclCommUserRank(self, comm: int) -> int:
        return self._groups[comm].rank

    def ncclGroupStart(self) -> None:
        """Do nothing: each call completes before it returns, so there is nothing to batch."""

    ncclGroupEnd = ncclGroupStart

    def ncclAllGather(self, src: int, dst: int, n: int, code: int, comm: int, _: int) -> None:
        group = self._groups[comm]
        group.all_gather(_tensor_at(dst, n * group.size, code), _tensor_at(src, n, code))

    def ncclBroadcast(
        self, src: int, dst: int, n: int, code: int, root: int, comm: int, _: int
    ) -> None:
        group, target = self._groups[comm], _tensor_at(dst, n, code)
        if group.rank == root and src != dst:
            target.copy_(_tensor_at(src, n, code))
        group.broadcast(target, root)

    def ncclAllReduce(
        self, src: int, dst: int, n: int, code: int, op: int, comm: int, _: int
    ) -> None:
        target = _tensor_at(dst, n, code)
        if src != dst:
            target.copy_(_tensor_at(src, n, code))
        self._all_reduce(target, op, comm)

    def ncclReduce(
        self, src: int, dst: int, n: int, code: int, op: int, root: int, comm: int, _: int
    ) -> None:
        total = self._all_reduce(_tensor_at(src, n, code).clone(), op, comm)
        if self._groups[comm].rank == root:
            _tensor_at(dst, n, code).copy_(total)

    def ncclReduceScatter(
        self, src: int, dst: int, n: int, code: int, op: int, comm: int, _: int
    ) -> None:
        group = self._groups[comm]
        total = self._all_reduce(_tensor_at(src, n * group.size, code).clone(), op, comm)
        _tensor_at(dst, n, code).copy_(total.narrow(0, n * group.rank, n))

    def ncclSend(self, src: int, n: int, code: int, peer: int, comm: int, _: int) -> None:
        self._groups[comm].send(_tensor_at(src, n, code), peer)

    def ncclRecv(self, dst: int, n: int, code: int, peer: int, comm: int, _: int) -> None:
        self._groups[comm].receive(_tensor_at(dst, n, code), peer)

    def _all_reduce(self, tensor: torch.Tensor, op: int, comm: int) -> torch.Tensor:
        group = self._groups[comm]
        group.all_reduce(tensor, _REDUCTIONS[op])
        return tensor.copy_(tensor / group.size) if op == enums.ncclAvg else tensor

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        # Launched on CPU memory, a kernel would do nothing and report nothing.
        raise NotImplementedError(
            f'BMTrain\'s native kernel {name} does not run with device="cpu". '
            "Use torch's own loss and optimizer, or a GPU."
        )
