"""The Blocks and the other parameters of a converted model, kept in step with other ranks'."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import bmtrain as bmt
import torch
from bmtrain import nccl
from torch import nn

from backendmap.backends.bmt import communicator, param_hooks, zero
from backendmap.backends.bmt.block import LayerBlock
from backendmap.backends.bmt.grad_accumulation import sync_grad_buffers, sync_requires_grad
from backendmap.distributed.exec_order import ShardedUnit, in_pass
from backendmap.model import param_dtypes, param_state, shard_info, sharded_param
from backendmap.model.shard_info import Form, ShardInfo
from backendmap.plugin import ParamRef, named_wrapper_chains, parameter_refs


def make_units(model: nn.Module) -> list[ShardedUnit]:
    """Return a unit for each Block and each other parameter that ``from_native`` has made."""
    refs: dict[int, ParamRef] = {}
    for ref in parameter_refs(model):
        refs.setdefault(id(ref.raw), ref)
    units: list[ShardedUnit] = []
    for name, chain in named_wrapper_chains(model):
        if any(isinstance(w, bmt.Block) and not _is_layer_block(w) for w in chain):
            return []  # BMTrain's own Blocks gather without a word.
        units += [BlockUnit(name, w, refs) for w in chain if _is_layer_block(w)]
        for raw in chain[-1]._parameters.values():
            if isinstance(raw, bmt.DistributedParameter) and not raw._in_block and id(raw) in refs:
                units.append(ParamUnit(refs.pop(id(raw))))
    return units


def _is_layer_block(module: nn.Module) -> bool:
    return issubclass(type(module), LayerBlock)


class ParamUnit(ShardedUnit):
    """A parameter outside any Block, which BMTrain gathers on each attribute access."""

    def __init__(self, ref: ParamRef) -> None:
        super().__init__(ref.path, [ref])
        self._param: Any = ref.raw
        self._dtype, self._is_in_call = param_dtypes.gather_dtype(ref), False

    def register(self, model: Any, index: int) -> None:
        super().register(model, index)
        param_hooks.get_gather_hook(self._param).unit = self
        sharded_param.mark_stored(self.refs[0], self._param, Form.FLAT_SHARD)

    def remove(self) -> None:
        super().remove()
        param_hooks.get_gather_hook(self._param).unit = None
        shard_info.unmark(self._param)

    def parameters(self) -> list[torch.Tensor]:
        return [self._param]

    def gather(self) -> torch.Tensor:
        """Collective: return the tensor that the layer computes with."""
        self.request_all_gather()
        if not self._is_in_call:
            communicator.load_stream_wait_compute()
        full = self._all_gather()
        if full.grad_fn is not None:
            full.grad_fn.register_prehook(self._before_reduce)
        return full

    def _all_gather(self) -> torch.Tensor:
        with shard_info.unmarked([self._param]):
            # Between the passes, as for state_dict(), the master weight is not rounded.
            return zero.gather_param(self._param, self._dtype if in_pass() else self._param.dtype)

    def mark_copy(self, full: torch.Tensor) -> None:
        """Mark the result of ``gather``, so that a write to it is not lost in silence."""
        if not sharded_param.local_shards.depth:
            vars(full).update(param_state.user_attributes(self._param))
            sharded_param.mark_gathered(self.refs[0], full, is_copy=True)

    # A bucket of other gradients may start here, on the stream that loads.
    @communicator.between_streams()
    def _before_reduce(self, _: object) -> None:
        self.request_reduce([True])

    def start_call(self) -> None:
        # Any optimizer may have stepped. Within the call, a gather overlaps with the layer before.
        communicator.load_stream_wait_compute()
        self._is_in_call = True

    def finish_call(self, *, failed: bool) -> None:
        self._is_in_call = False

    def join_all_gather(self) -> None:
        communicator.load_stream_wait_compute()
        with torch.no_grad():
            self._all_gather()

    @torch.no_grad()
    @communicator.between_streams()
    def join_reduce(self, used: list[bool]) -> None:
        param = self._param
        ranks = nccl.commCount(param._zero_comm)
        size = -(-param._original_shape.numel() // ranks)
        sizes = {"world_size": ranks, "partition_size": size, "tensor_size": param.numel()}
        context = SimpleNamespace(comm=param._zero_comm, **sizes)
        shard, _ = zero.ParamAllGather.backward(context, param.new_zeros(size * ranks))
        param.grad = shard if param.grad is None else param.grad.add_(shard)


class BlockUnit(ShardedUnit):
    """The parameters of one `LayerBlock`."""

    reduces_unused = True

    def __init__(self, name: str, block: Any, refs: dict[int, ParamRef]) -> None:
        self._block = block
        self._params = [info["parameter"] for info in block._param_info]
        # The Block keeps the place of an adapter that has been removed.
        removed = ParamRef(name, block._module, "")
        super().__init__(name, [refs.get(id(param), removed) for param in self._params])
        self._has_grad = [False] * len(self._params)
        self._infos = [ShardInfo(ref, Form.UNKNOWN) for ref in self.refs]
        self._tp_shards = [index for index, ref in enumerate(self.refs) if ref.is_tp_sharded]

    def register(self, model: Any, index: int) -> None:
        super().register(model, index)
        vars(self._block)["_unit"] = self
        self._mark()

    def remove(self) -> None:
        super().remove()
        vars(self._block)["_unit"] = None
        for param in self._params:
            shard_info.unmark(param)

    def parameters(self) -> list[torch.Tensor]:
        return self._params

    def start_call(self) -> None:
        communicator.load_stream_wait_compute()

    def abandon_backward(self) -> None:
        LayerBlock.abandon_backward()

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Collective: enclose the Block's gather."""
        self.request_all_gather()
        shard_info.lift_marks(self._params)
        self._has_grad = [param.grad is not None for param in self._params]
        yield
        self._mark()

    @contextmanager
    def closing(self, used: list[bool] | None = None) -> Iterator[None]:
        """Enclose the Block's release. Collective with ``used``, where it reduces the gradients."""
        if used is not None:
            self._note_grads(self.request_reduce(used))
        shard_info.lift_marks(self._params)
        if self.checks_edits:
            self._check_edits()
        yield
        self._fix_grads()
        self._mark()

    def has_grads(self) -> list[bool]:
        return self._has_grad if self._block._ready else super().has_grads()

    def keep_grads(self, kept: list[bool]) -> None:
        if self._block._ready:
            self._has_grad = kept
        else:
            super().keep_grads(kept)

    def _check_edits(self) -> None:
        for index, info in enumerate(self._block._param_info):
            if "begin" in info:
                param, stored = info["parameter"], self._block._storage_params[info["kw_name"]]
                own = param.detach().flatten()[param._start_partition : param._end_partition]
                shard = stored.narrow(0, info["begin"], *info["end"])
                self.check_not_edited(index, own, shard.to(own.dtype))

    def _note_grads(self, used: list[bool]) -> None:
        self._has_grad = [had or got for had, got in zip(self._has_grad, used, strict=True)]

    def _fix_grads(self) -> None:
        """BMTrain gives zeros to a weight that no rank used, and None to any empty shard."""
        for param, has_grad in zip(self._params, self._has_grad, strict=True):
            if not has_grad:
                param.grad = None
            elif not param.numel():
                param.grad = torch.empty_like(param)

    def _mark(self) -> None:
        if self._block._ready:
            for index in self._tp_shards:
                sharded_param.mark_gathered(self.refs[index], self._params[index])
        else:
            for param, info in zip(self._params, self._infos, strict=True):
                shard_info.mark(param, sharded_param.ShardedTensor, info)

    @torch.no_grad()
    @communicator.between_streams()
    def join_all_gather(self) -> None:
        for key, info in self._block._storage_info.items():
            local = self._block._storage_params[key]
            zero.all_gather(local, info["zero_comm"], self._block._dtypes[key])

    @torch.no_grad()
    @communicator.between_streams()
    def join_reduce(self, used: list[bool]) -> None:
        block = self._block
        if not block._ready:
            sync_requires_grad(block)
            sync_grad_buffers(block)
            self._has_grad = [param.grad is not None for param in self._params]
        self._note_grads(used)
        for key, info in block._storage_info.items():
            if (local := block._storage_params[key]).requires_grad:
                full = local.new_zeros(info["partition_size"] * info["world_size"])
                if local.grad is None:
                    local.grad = torch.zeros_like(local)
                full[info["begin"] : info["end"]] = local.grad
                nccl.reduceScatter(full.storage(), local.grad.storage(), "sum", info["zero_comm"])
                zero.average_copies(local.grad, info["zero_comm"])
        if not block._ready:
            for info in (info for info in block._param_info if "begin" in info):
                if (buffer := block._storage_params[info["kw_name"]].grad) is not None:
                    info["parameter"].grad = buffer.narrow(0, info["begin"], *info["end"])
            self._fix_grads()
