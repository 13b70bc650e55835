"""The gradient of a sharded parameter. torch's clipping and loss scaling see all ranks' shards."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, cast

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor, local_tensor
from backendmap.distributed import state
from backendmap.distributed.process_group import Group
from backendmap.model import pp_shards
from backendmap.model.full_tensor import piece_like
from backendmap.model.piece import Piece
from backendmap.model.shard_info import Marked, ShardInfo, check_same_call, get_info, mark
from backendmap.model.storage import ParamRef, to_local

_CLIPPING_MODULE = torch.nn.utils.clip_grad.__name__
_NORMS = ("linalg_vector_norm", "_foreach_norm")
_HINT = "Clip and unscale the same parameters on every rank."


class ShardedGrad(Marked):
    """Mixed into a local gradient. All else that reads or changes it stays local."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_clipping = is_in_clipping(sys._getframe(1))
        is_unscaling = func.__name__ == "_amp_foreach_non_finite_check_and_unscale_"
        with no_torch_function_subclass():
            if not (is_clipping or is_unscaling):
                return func(*args, **(kwargs or {}))
            _sync(args[0] if isinstance(args[0], list | tuple) else args[:1])
            return (
                run_clipping_op(func, args, kwargs or {}) if is_clipping else _unscale(func, *args)
            )


class _WeakParamRef(ParamRef):
    """A `ParamRef` that does not keep its layer alive."""

    _layer: weakref.ref[nn.Module]

    def __init__(self, ref: ParamRef) -> None:
        vars(self).update(path=ref.path, name=ref.name, _layer=weakref.ref(ref.layer))

    @property
    def layer(self) -> nn.Module:
        if (layer := self._layer()) is None:
            raise RuntimeError(
                f"The gradient of {self.path} is a shard, and its model has been freed. Keep the "
                "model for as long as you clip or unscale its gradients."
            )
        return layer


def mark_grad(grad: torch.Tensor, info: ShardInfo) -> None:
    """Mark a gradient as a `ShardedGrad`."""
    # The garbage collector cannot see through ``.grad``, so a cycle would keep the model for ever.
    mark(grad, ShardedGrad, replace(info, ref=_WeakParamRef(info.ref), regather=None))


def is_in_clipping(frame: FrameType | None) -> bool:
    """Whether torch's clipping is the caller, also through a mode such as a default device."""
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == _CLIPPING_MODULE


def _sync(grads: Sequence[torch.Tensor]) -> None:
    """Collective: average the gradients that would otherwise be averaged only at the step."""
    for grad in grads:
        if isinstance(grad, Marked) and (sync := get_info(grad).sync) is not None:
            sync()


def run_clipping_op(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective for a norm: run an operation of ``torch.nn.utils.clip_grad`` on full tensors."""
    is_list = isinstance(args[0], list | tuple)
    tensors = args[0] if is_list else args[:1]
    if func.__name__ in _NORMS and any(isinstance(t, Marked) or is_dtensor(t) for t in tensors):
        norms = _full_norms(tensors, float(args[1]))
        return norms if is_list else norms[0]
    # DTensor refuses a list that also has plain tensors.
    return func(_local_tensors(args[0]) if is_list else args[0], *args[1:], **kwargs)


def _local_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [local_tensor(tensor) if is_dtensor(tensor) else tensor for tensor in tensors]


def _full_norms(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """Collective: return the norm of each full tensor. One that is not marked is full already."""
    infos = {i: get_info(tensor) for i, tensor in enumerate(tensors) if isinstance(tensor, Marked)}
    paths = [info.ref.path for info in infos.values()]
    for info in list(infos.values())[:1]:
        check_same_call(info, f"torch's clipping of {paths[0]}", _HINT, paths)
    norms = {i: torch.linalg.vector_norm(t, order) for i, t in enumerate(tensors) if i not in infos}
    # The norm of an unmarked DTensor is its shard's until it is asked for in full.
    norms |= {i: cast(Any, norm).full_tensor() for i, norm in norms.items() if is_dtensor(norm)}
    by_axes: dict[tuple[Group, ...], dict[int, torch.Tensor]] = {}
    for index, info in infos.items():
        piece = info.ref._piece_in_stage() if pp_shards.is_in_step() else info.ref.piece()
        norm = local_norm(owned_views(tensors[index], piece), order)
        by_axes.setdefault(piece.axes, {})[index] = norm
    for axes, local in by_axes.items():
        totals = all_reduce_norms(torch.stack(list(local.values())), axes, order)
        norms |= {i: total.to(tensors[i].dtype) for i, total in zip(local, totals, strict=True)}
    return [norms[index] for index in range(len(tensors))]


def _unscale(func: Any, grads: Sequence[torch.Tensor], found_inf: Any, inv_scale: Any) -> None:
    """Collective: ``GradScaler``'s check, after which all ranks take or skip the step alike."""
    infos = [get_info(grad) for grad in grads if isinstance(grad, Marked)]
    for info in infos[:1]:
        check_same_call(info, "GradScaler's unscale_()", _HINT)
    func(_local_tensors(grads), found_inf, inv_scale)
    for group in dict.fromkeys(axis for info in infos for axis in info.ref.piece().axes):
        group.all_reduce(found_inf, "max")


def owned_views(values: torch.Tensor, piece: Piece) -> list[torch.Tensor]:
    """Return a tensor that is sharded like the piece, without the boxes that another rank owns."""
    if not piece._copies:
        return [to_local(piece.tensor, values)]
    return [view for _, view in piece_like(piece, values).parts]


def local_norm(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Return the norm of the tensors together, in float64 on this rank's device."""
    device = state.device()
    norms = [torch.zeros(1, dtype=torch.float64, device=device)]
    for tensor in tensors:
        flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).reshape(-1)
        dtype = torch.promote_types(flat.dtype, torch.float32)
        # A long float32 sum drifts, by an amount that depends on how the tensor is sharded. Short
        # rows keep the result the same on every backend, without a float64 copy.
        body = flat.numel() // 1024 * 1024
        for rows in (flat[:body].view(-1, 1024), flat[body:][None]):
            if rows.numel():
                row_norms = torch.linalg.vector_norm(rows, order, dim=1, dtype=dtype)
                norms.append(row_norms.to(device, torch.float64))
    return torch.linalg.vector_norm(torch.cat(norms), order)


def all_reduce_norms(norms: torch.Tensor, axes: Sequence[Group], order: float) -> torch.Tensor:
    """Collective: combine each local norm over the axes. Replicas off the axes count once."""
    for group in axes:
        # An all-gather by summing, because a maximum over ranks may drop a NaN.
        by_rank = torch.zeros(group.size, *norms.shape, dtype=norms.dtype, device=group.device)
        by_rank[group.rank] = norms
        group.all_reduce(by_rank)
        norms = torch.linalg.vector_norm(by_rank, order, dim=0).to(norms.device)
    return norms
