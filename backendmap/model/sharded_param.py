"""A sharded parameter outside its own layer, where it must not pass for the full tensor.

Reads outside autograd are local. What a computation gives is in ``shard_ops.py``, and what may be
written in ``shard_writes.py``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import dynamo_disable, is_in_compiled_graph
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.frames import skip_modes
from backendmap._compat.fsdp import FIRST_QUERY, is_sharding_param
from backendmap.distributed import exec_order
from backendmap.distributed.parallel_dims import EXPERT_DP
from backendmap.model import (
    module_state,
    param_state,
    pp_shards,
    shard_ops,
    shard_writes,
    sharded_grad,
)
from backendmap.model.shard_info import (
    Form,
    Marked,
    ShardInfo,
    get_info,
    lift_marks,
    mark,
    marked_class,
    restore_marks,
    unmarked,
)
from backendmap.model.shard_ops import iter_tensors, op_names
from backendmap.model.storage import ParamRef

_METADATA = op_names("""
    __hash__ __len__ _backward_hooks _base _post_accumulate_grad_hooks _version data_ptr device dim
    dtype element_size get_device grad grad_dtype grad_fn is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_inference is_leaf is_meta is_mtia is_nested is_quantized is_sparse is_xpu
    itemsize layout nbytes ndim ndimension nelement numel record_stream register_hook
    register_post_accumulate_grad_hook requires_grad requires_grad_ shape size storage
    storage_offset storage_type stride untyped_storage empty_like full_like ones_like rand_like
    randn_like zeros_like new_empty new_full new_ones new_tensor new_zeros
""")
# On a gathered copy, these are meant for the parameter.
_SETTINGS = op_names("""
    register_hook register_post_accumulate_grad_hook requires_grad requires_grad_
""")
# Their operand may have the full shape, and another stage's weight takes nothing of it.
_ASSIGNMENTS = op_names("__setitem__ copy_")
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
# These take a shard with detach() or .data in order to store or compare it.
_READERS = ("backendmap.", "bmtrain.", "torch.nn.modules.module")


class ShardedTensor(Marked):
    """Mixed into a sharded parameter, and into what is computed from one without gathering it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return _dispatch_untraced(func, args, kwargs or {}, None)
        return _dispatch(func, args, kwargs or {}, skip_modes(sys._getframe(1)))


def plain_parameter_classes() -> tuple[type, ...]:
    """Return the classes of a parameter that is an ordinary one, but for its mark."""
    return marked_class(ShardedTensor, nn.Parameter), nn.Parameter


def _refuse_fsdp(tensor: torch.Tensor) -> NoReturn:
    raise ValueError(
        f"fully_shard cannot wrap a parallelized model: its ranks hold different shards of "
        f"{get_info(tensor).ref.path}. For data parallelism, pass dp= to parallelize()."
    )


class local_shards:
    """A context in which a tensor-parallel layer's weights are plain local tensors.

    Attributes:
        depth: how many are open. A weight that is gathered inside one is not to be marked.
    """

    depth: ClassVar[int] = 0

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __enter__(self) -> None:
        local_shards.depth += 1
        # An attribute of the instance hides the parameter.
        attributes = vars(self._layer)
        self._lifted = lift_marks(attributes.get(n, p) for n, p in self._layer._parameters.items())

    def __exit__(self, *_: object) -> None:
        local_shards.depth -= 1
        restore_marks(self._lifted)


def mark_gathered(
    ref: ParamRef,
    tensor: torch.Tensor,
    *,
    is_copy: bool = False,
    regather: Callable[..., None] | None = None,
) -> None:
    """Mark the tensor that a layer computes with, if it is a tensor-parallel shard or a copy."""
    sharding = module_state.get_partition(ref.layer, ref.name)
    if sharding or is_copy:
        form, dim = (Form.TP_SHARD, sharding[0]) if sharding else (Form.FULL, 0)
        mark(tensor, ShardedTensor, ShardInfo(ref, form, dim, is_copy, regather=regather))


def mark_stored(ref: ParamRef, tensor: torch.Tensor, form: Form) -> None:
    """Mark a parameter as sharded data parallelism stores it between calls."""
    mark(tensor, ShardedTensor, ShardInfo(ref, form))


def mark_tp_shards(refs: Iterable[ParamRef]) -> None:
    """Mark the parameters of tp, ep or a pipeline that are plain ones, as after ``to_empty``."""
    for ref in refs:
        is_plain = type(ref.raw) is nn.Parameter and (ref.is_tp_sharded or pp_shards.is_staged(ref))
        if is_plain and ref.backend_and_piece(tp_local=True)[1] is None:
            if ref.is_tp_sharded:
                mark_gathered(ref, ref.raw)
            elif not pp_shards.is_in_step():
                mark_stored(ref, ref.raw, Form.FLAT_SHARD)


@contextmanager
def stage_calls(refs: list[ParamRef]) -> Iterator[None]:
    """Enclose a pipeline's schedule, in which the weights that are whole here are plain ones."""
    mark_tp_shards(refs)
    held = (ref.raw for ref in refs if not (ref.is_tp_sharded or pp_shards.is_absent(ref)))
    with unmarked(param for param in held if not is_dtensor(param)), pp_shards.running_step():
        yield


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType | None) -> Any:
    caller = "" if frame is None else frame.f_globals.get("__name__", "")
    name = getattr(func, "__name__", "")
    if name == "__get__" or (name == "__set__" and func.__self__.__name__ != "data"):
        name = func.__self__.__name__
    if func in _BACKWARDS:
        return _run_backward(func, args, kwargs)
    # fully_shard calls no method of the model that could refuse.
    if name == FIRST_QUERY and is_sharding_param(frame):
        _refuse_fsdp(args[0])
    if name in ("numel", "shape") and caller == nn.init.__name__:
        shard_writes.check_size_query(get_info(args[0]))
    if name in _METADATA or (name in ("data", "detach") and caller.startswith(_READERS)):
        return _query(func, name, args, kwargs)
    if name == "detach" and caller == nn.parameter.__name__:
        return _detach_as_parameter(args[0])
    if sharded_grad.is_in_clipping(frame):
        with no_torch_function_subclass():
            return sharded_grad.run_clipping_op(func, args, kwargs)

    tensors = list(iter_tensors((*args, *kwargs.values())))
    shards = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    # Only a layer's own use of its shard gets into a graph: any other has left the compiler above.
    if not shards or is_in_compiled_graph(frame):
        with no_torch_function_subclass():
            return func(*args, **kwargs)
    call = shard_ops.Operation(func, name, args, kwargs, tensors, shards, ShardedTensor)
    is_write, is_init = call.is_in_place and tensors[0] is shards[0], caller == nn.init.__name__
    with unmarked(tensors):
        if is_write or is_init:
            if shard_writes.can_fill_as_full(name, shards[0], is_init=is_init):
                return shard_writes.fill_as_full(func, args, kwargs, shards[0])
            shard_writes.check_write(name, args, get_info(shards[0]), is_init=is_init)
        if is_write and name in _ASSIGNMENTS and pp_shards.is_absent(call.info.ref):
            return shards[0]
        if is_write and not torch.is_grad_enabled() and not in_custom_function():
            return func(*args, **kwargs)
        return call.run()


_dispatch_untraced = dynamo_disable(_dispatch)


def _query(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    is_setting = name in _SETTINGS and func.__name__ != "__get__"
    if is_setting and (info := get_info(args[0])).is_copy and not exec_order.in_pass():
        return func(info.ref.raw, *args[1:], **kwargs)
    if name == "grad":
        exec_order.wait_for_failed_backward()
    with no_torch_function_subclass():
        result = func(*args, **kwargs)
    is_unmarked_grad = name == "grad" and result is not None and not isinstance(result, Marked)
    if is_unmarked_grad and (info := get_info(args[0])).form is not Form.DTENSOR:
        sharded_grad.mark_grad(result, info)
    return result


def _detach_as_parameter(shard: torch.Tensor) -> torch.Tensor:
    """``nn.Parameter(shard)`` needs ``detach`` to keep the class."""
    with unmarked([shard]):
        result = nn.Parameter(shard) if type(shard) is nn.Parameter else shard.detach()
    mark(result, ShardedTensor, get_info(shard))
    return result


def _run_backward(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run autograd's engine. The gradients that ``autograd.grad`` returns are shards too."""
    inputs = args[1] if func is torch.autograd.grad else ()
    infos = [get_info(each) if isinstance(each, ShardedTensor) else None for each in inputs]
    for info in filter(None, infos):
        is_stored = info.form not in (Form.TP_SHARD, Form.FULL)
        if param_state.get_moved_hooks(info.ref) or (is_stored and kwargs.get("create_graph")):
            raise NotImplementedError(
                f"{info.ref.path} is sharded, and autograd.grad() can neither run its hooks nor "
                "differentiate its reduction over the replicas. Use backward() and .grad."
            )
        dims = module_state.get_dims(info.ref.layer)
        if dims and info.ref._is_ep_sharded and dims.size(EXPERT_DP) > 1:
            raise NotImplementedError(
                f"The replicas of {info.ref.path} each serve a part of its tokens, and "
                "autograd.grad() cannot add up their gradients. Use backward() and .grad."
            )
    with unmarked(list(iter_tensors((*args, *kwargs.values())))):
        grads = func(*args, **kwargs)
    for grad, like in zip(grads or (), infos, strict=False):
        if grad is not None and like is not None and like.form is Form.TP_SHARD:
            mark(grad, ShardedTensor, replace(like, is_copy=False, is_detached=True, regather=None))
    return grads
