"""A sharded parameter outside its own layer, where it must not pass for the full tensor.

Reads outside autograd are local. A use that computes with the parameter gives the full model's
result where that is known, mostly by gathering it, and otherwise raises.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import dynamo_disable, is_in_compiled_graph
from backendmap._compat.dispatch import no_torch_function_subclass, shares_storage
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.fsdp import FIRST_TAG
from backendmap._compat.pytree import tree_map_only
from backendmap.distributed import autograd, exec_order, partition
from backendmap.model import module_state, sharded_grad
from backendmap.model.shard_info import (
    Form,
    Marked,
    ShardInfo,
    check_same_call,
    get_info,
    lift_marks,
    mark,
    restore_marks,
    unmarked,
)
from backendmap.model.storage import ParamRef, to_local


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The names of operations, by what they do with a shard.
_METADATA = _names("""
    __hash__ __len__ _backward_hooks _base _post_accumulate_grad_hooks _version data_ptr device dim
    dtype element_size get_device grad grad_dtype grad_fn is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_inference is_leaf is_meta is_nested is_quantized is_sparse itemsize layout
    nbytes ndim ndimension nelement numel record_stream register_hook
    register_post_accumulate_grad_hook requires_grad requires_grad_ shape size storage
    storage_offset storage_type stride untyped_storage empty_like full_like ones_like rand_like
    randn_like zeros_like new_empty new_full new_ones new_tensor new_zeros
""")
# On a gathered copy, these are meant for the parameter.
_SETTINGS = _names("register_hook register_post_accumulate_grad_hook requires_grad requires_grad_")
_CASTS = _names("bfloat16 double float half to type type_as")
_COPIES = _names("clone contiguous cpu cuda data detach dropout")
_TRANSPOSES = _names("T mT t")
_LAYERS = _names("linear embedding")
_MATMULS = _names("matmul __matmul__ mm addmm")
# None of these takes a size, which the caller may have read from the local shape.
_PRODUCTS = _LAYERS | _MATMULS | _names("__rmatmul__ einsum mv __getitem__ index_select")
_REDUCTIONS = _names("""
    amax amin linalg_norm linalg_vector_norm max mean min norm normalize std sum var
""")
_RANDOM_FILLS = _names("""
    bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_ normal_ random_ uniform_
""")
_CONSTANT_FILLS = _names("constant_ fill_ zero_")
_IN_PLACE_OPERATORS = _names("""
    __set__ __setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__
""")
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
# These take a shard with detach() or .data in order to store or compare it.
_READERS = ("backendmap.", "bmtrain.", "torch.nn.modules.module")
_ALL_RANKS_HINT = (
    "Outside its layer, computing with a sharded parameter is collective, so do it on all ranks. "
    "To look at this rank's shard alone, detach() it first."
)


class ShardedTensor(Marked):
    """Mixed into a sharded parameter, and into what is computed from one without gathering it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return _dispatch_untraced(func, args, kwargs or {}, None)
        return _dispatch(func, args, kwargs or {}, sys._getframe(1))


def _refuse_fsdp(tensor: torch.Tensor, _: object) -> NoReturn:
    raise ValueError(
        f"fully_shard cannot wrap a parallelized model: its ranks hold different shards of "
        f"{get_info(tensor).ref.path}. For data parallelism, pass dp= to parallelize()."
    )


# fully_shard calls no method of the model that could refuse, but tags a weight before sharding it.
setattr(ShardedTensor, FIRST_TAG, property(fset=_refuse_fsdp))


_own_calls: list[nn.Module] = []


class own_call:
    """A context in which a tensor-parallel layer's weights are plain local tensors."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __enter__(self) -> None:
        layer = self._layer
        _own_calls.append(layer)
        # An attribute of the instance hides the parameter. BMTrain's is marked as it is gathered.
        self._lifted = lift_marks(vars(layer).get(n, p) for n, p in layer._parameters.items())

    def __exit__(self, *_: object) -> None:
        _own_calls.pop()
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


def in_own_call() -> bool:
    """Whether a tensor-parallel style is running, which takes its weights as they are."""
    return bool(_own_calls)


def mark_stored(ref: ParamRef, tensor: torch.Tensor, form: Form) -> None:
    """Mark a parameter as sharded data parallelism stores it between calls."""
    mark(tensor, ShardedTensor, ShardInfo(ref, form))


def mark_tp_shards(refs: Iterable[ParamRef]) -> None:
    """Mark the tensor-parallel parameters that are plain ones, as they are after ``to_empty``."""
    for ref in refs:
        is_plain = ref.is_tp_sharded and type(ref.raw) is nn.Parameter
        if is_plain and ref.backend_and_piece(tp_local=True)[1] is None:
            mark_gathered(ref, ref.raw)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType | None) -> Any:
    caller = "" if frame is None else frame.f_globals.get("__name__", "")
    name = getattr(func, "__name__", "")
    if name == "__get__" or (name == "__set__" and func.__self__.__name__ != "data"):
        name = func.__self__.__name__
    if func in _BACKWARDS:
        with unmarked(list(_iter_tensors((*args, *kwargs.values())))):
            return func(*args, **kwargs)
    if name in _METADATA or (name in ("data", "detach") and caller.startswith(_READERS)):
        return _query(func, name, args, kwargs)
    if caller == sharded_grad.CLIPPING_MODULE:
        with no_torch_function_subclass():
            return sharded_grad.run_clipping_op(func, args, kwargs)

    tensors = list(_iter_tensors((*args, *kwargs.values())))
    shards = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    # Only a layer's own use of its shard gets into a graph: any other has left the compiler above.
    if not shards or is_in_compiled_graph(frame):
        with no_torch_function_subclass():
            return func(*args, **kwargs)
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    writes_shard = is_in_place and tensors[0] is shards[0]
    is_init = caller == nn.init.__name__
    with unmarked(tensors):
        if all(get_info(shard).form is Form.DTENSOR for shard in shards):
            return _run_on_dtensors(func, name, args, kwargs, tensors, get_info(shards[0]))
        if writes_shard or is_init:
            info = get_info(shards[0])
            if name in _RANDOM_FILLS and info.form is Form.TP_SHARD and not is_init:
                _check_write("", info, is_init=False)
                return _fill_as_full(func, args, kwargs, shards[0])
            _check_write(name, info, is_init=is_init)
        if writes_shard and not torch.is_grad_enabled() and not in_custom_function():
            return func(*args, **kwargs)
        result = _Operation(func, name, args, kwargs, tensors, shards).run()
    regather = next(filter(None, (get_info(shard).regather for shard in shards)), None)
    for output in _iter_tensors([result]) if regather else ():
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(regather)  # type: ignore[arg-type]
    return result


def _run_on_dtensors(
    func: Any, name: str, args: Any, kwargs: Any, tensors: list[Any], info: ShardInfo
) -> Any:
    """Collective where a number meets a plain tensor, as a penalty meets the loss."""
    if any(not is_dtensor(t) and (t.dim() or t.requires_grad) for t in tensors):
        if name in _CASTS:
            return func(*args, **kwargs)
        if any(is_dtensor(tensor) and tensor.dim() for tensor in tensors):
            _refuse(info, f"{name}()")
        check_same_call(info, f"{name}() on {info.ref.path}", _ALL_RANKS_HINT)
        args, kwargs = tree_map_only(torch.Tensor, _to_full_number, (args, kwargs))
    is_arithmetic = name in _REDUCTIONS or (_is_pointwise(name) and not name.endswith("_"))
    if is_arithmetic and torch.is_grad_enabled():
        args, kwargs = tree_map_only(nn.Parameter, _keep_grad_placements, (args, kwargs))
    result = func(*args, **kwargs)
    for output in _iter_tensors([result]) if torch.is_grad_enabled() else ():
        if is_dtensor(output) and name not in ("data", "detach"):
            mark(output, ShardedTensor, info)
    return result


def _keep_grad_placements(param: torch.Tensor) -> torch.Tensor:
    # FSDP2 adds its shard to the gradient's local tensor, whatever the placements are.
    return param.redistribute(placements=param.placements) if is_dtensor(param) else param


def _to_full_number(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) and not tensor.dim() else tensor


def _query(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    is_setting = name in _SETTINGS and func.__name__ != "__get__"
    if is_setting and (info := get_info(args[0])).is_copy and not exec_order.in_pass():
        return func(info.ref.raw, *args[1:], **kwargs)
    with no_torch_function_subclass():
        result = func(*args, **kwargs)
    is_unmarked_grad = name == "grad" and result is not None and not isinstance(result, Marked)
    if is_unmarked_grad and (info := get_info(args[0])).form is not Form.DTENSOR:
        mark(result, sharded_grad.ShardedGrad, info)
    return result


def _fill_as_full(func: Any, args: Any, kwargs: dict[str, Any], shard: torch.Tensor) -> Any:
    """Draw the full tensor, as one process would, and keep this rank's shard of it."""
    info = get_info(shard)
    dim_partition, group = _get_tp_sharding(info)
    shape = list(shard.shape)
    shape[info.dim] = dim_partition.size
    full = shard.new_empty(shape)
    args, kwargs = tree_map_only(torch.Tensor, lambda t: full if t is shard else t, (args, kwargs))
    func(*args, **kwargs)
    with torch.no_grad():
        return shard.copy_(dim_partition.select(full, info.dim, group.rank))


_dispatch_untraced = dynamo_disable(_dispatch)


def _iter_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iter_tensors(value)


def _check_write(name: str, info: ShardInfo, *, is_init: bool) -> None:
    cure = "Initialize the model before it is sharded, or set weights with write() or a checkpoint."
    if info.is_copy:
        raise RuntimeError(
            f"{info.ref.path} gives a gathered copy here, so a write to it would be lost. {cure}"
        )
    is_random = name in _RANDOM_FILLS or (is_init and name not in _CONSTANT_FILLS)
    if is_random and info.form is not Form.FULL:
        raise RuntimeError(
            f"An initializer would take this rank's shard of {info.ref.path} for all of it. {cure}"
        )


@cache
def _is_pointwise(name: str) -> bool:
    name = name.strip("_")
    name = {"rsub": "sub", "rdiv": "div", "rpow": "pow"}.get(name, name)
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


class _Operation:
    """One call on shards, whose marks are lifted while it runs."""

    def __init__(
        self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Any], marked: list[Any]
    ) -> None:
        self.func, self.name, self.args, self.kwargs = func, name, args, kwargs
        self.shards = [tensor for tensor in marked if get_info(tensor).form is not Form.FULL]
        self.others = [t for t in tensors if not any(t is shard for shard in self.shards)]
        self.first = (self.shards or marked)[0]
        self.info = get_info(self.first)
        self.is_differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        # With autograd on, a frozen weight may be on its way into the loss like any other.
        self.is_tracked = self.is_differentiable or (
            torch.is_grad_enabled() and not self.info.is_detached
        )

    def run(self) -> Any:
        """Collective if it gathers: return the result."""
        ref = self.info.ref
        state = module_state.get_state(ref.layer)
        if state is not None and state.region is not None and state.region.is_running():
            return self.func(*self.args, **self.kwargs)
        if self.shards and in_custom_function():
            _refuse(self.info, "an autograd.Function")
        if self.shards and self._is_full_sum():
            return self._sum_over_ranks()
        if self.shards and self._needs_full_tensors():
            check_same_call(self.info, f"{self.name}() on {ref.path}", _ALL_RANKS_HINT)
            args, kwargs = tree_map_only(torch.Tensor, self._gather, (self.args, self.kwargs))
            return self.func(*args, **kwargs)
        derived = self._derive_info()
        is_lost = self.is_differentiable and derived is not None and derived.form is Form.UNKNOWN
        if is_lost and any(other.requires_grad for other in self.others):
            _refuse(self.info, f"{self.name}()")
        result = self.func(*self.args, **self.kwargs)
        if derived is not None:
            for output in _iter_tensors([result]):
                self._mark_output(output, derived)
        return result

    def _is_full_sum(self) -> bool:
        is_known = self.info.form in (Form.TP_SHARD, Form.FLAT_SHARD)
        is_full = self.name == "sum" and len(self.args) + len(self.kwargs) == 1
        return is_known and is_full and self.is_differentiable

    def _sum_over_ranks(self) -> torch.Tensor:
        """Collective: the sum of all elements. Each rank's shard gets its own gradient."""
        info, local = self.info, self.first.detach()
        check_same_call(info, f"sum() on {info.ref.path}", _ALL_RANKS_HINT)
        axes: tuple[Any, ...]
        if info.form is Form.TP_SHARD:
            dim_partition, group = _get_tp_sharding(info)
            ranges = (r for r in dim_partition.local_ranges[group.rank] if r.is_owner)
            owned, axes = [local.narrow(info.dim, r.local, r.length) for r in ranges], (group,)
        else:
            piece = info.ref.piece()
            owned, axes = sharded_grad.owned_views(local, piece), piece.axes
        total = sum((view.sum() for view in owned), to_local(local, local).new_zeros(()))
        for group in axes:
            group.all_reduce(total)
        own = self.first.to_local() if is_dtensor(self.first) else self.first
        return autograd.linear_map(own.sum(), lambda _: total, lambda gradient: gradient)

    def _needs_full_tensors(self) -> bool:
        if any(get_info(shard).form is not Form.TP_SHARD for shard in self.shards):
            return False
        if self.is_differentiable and self.name in _REDUCTIONS:
            return True
        if self.is_differentiable and _is_pointwise(self.name):
            return not self._are_operands_local()
        if self.is_tracked and self.name in _PRODUCTS:
            return bool(self.others) or (self.is_differentiable and len(self.shards) > 1)
        # Outside autograd too, an input that goes through the weight is no read of it.
        is_product = self.name in _MATMULS or self.name == "linear"
        is_weight = bool(self.others) and self.first is not next(iter(self.args), None)
        takes_local_input = is_product and self.info.dim == (self.name == "linear")
        return self.name in _LAYERS | _MATMULS and is_weight and not takes_local_input

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective for a shard: return the full tensor. All ranks get the same gradient of it."""
        if not any(tensor is shard for shard in self.shards):
            return tensor
        info = get_info(tensor)
        dim_partition, group = _get_tp_sharding(info)
        maps = (partition.all_gather, partition.split)
        return autograd.linear_map(
            tensor, *(partial(f, dim_partition, info.dim, group) for f in maps)
        )

    def _are_operands_local(self) -> bool:
        """Whether a pointwise operation pairs each element of the shard with the right others."""
        shape, info = self.first.shape, self.info
        layouts: set[object] = {(t.shape, get_info(t).form, get_info(t).dim) for t in self.shards}
        if info.form is Form.TP_SHARD:
            layouts |= {_get_tp_sharding(get_info(shard))[0] for shard in self.shards}
        are_alike = len(layouts) == 1 + (info.form is Form.TP_SHARD)
        return are_alike and all(
            not other.requires_grad and (other.shape == shape or other.numel() == 1 >= other.dim())
            for other in self.others
        )

    def _derive_info(self) -> ShardInfo | None:
        """Return what the result of the local operation is, or None if it counts as a read."""
        info, name = self.info, self.name
        if name in ("data", "detach"):
            return replace(info, is_detached=True)
        if not self.shards:
            return info
        if name in _CASTS and self.args[0] is not self.first:
            return None  # It only lends its dtype.
        if name in _TRANSPOSES or (name == "transpose" and self._swaps_dimensions()):
            return replace(info, dim=self.first.dim() - 1 - info.dim)
        if name in _CASTS:
            return info
        if not self.is_tracked:
            return None
        keeps_layout = name in _COPIES or (_is_pointwise(name) and self._are_operands_local())
        return info if keeps_layout else replace(info, form=Form.UNKNOWN)

    def _swaps_dimensions(self) -> bool:
        dims = [*self.args[1:], *self.kwargs.values()]
        return self.first.dim() == 2 and {dim % 2 for dim in dims} == {0, 1}

    def _mark_output(self, output: torch.Tensor, info: ShardInfo) -> None:
        is_plain = type(output) is torch.Tensor
        if not (is_plain or (self.is_tracked and is_dtensor(output))):
            return
        is_view = is_plain and shares_storage(output, self.first)
        if info.form is Form.UNKNOWN and output.requires_grad and output.grad_fn is not None:
            if not output.dim():
                _refuse(info, f"{self.name}()")
            output.grad_fn.register_prehook(lambda _, use=f"{self.name}()": _refuse(info, use))
        is_moved = not self.is_tracked and output.device != self.first.device
        is_wanted = output.is_floating_point() and not is_moved and info.form is not Form.FULL
        if is_wanted or (is_view and info.is_copy):
            mark(output, ShardedTensor, replace(info, is_copy=info.is_copy and is_view))


def _get_tp_sharding(info: ShardInfo) -> tuple[partition.DimPartition, Any]:
    state = module_state.ensure_state(info.ref.layer)
    assert state.dims is not None
    return state.partitions[info.ref.name][1], state.dims.group("tp")


def _refuse(info: ShardInfo, use: str) -> NoReturn:
    raise NotImplementedError(
        f"{info.ref.path} is sharded, and {use} outside its layer would take this rank's shard for "
        "the full tensor. Call the layer instead, or leave it out of the plan. For a penalty, use "
        "the optimizer's weight_decay. To look at the values, use read() or detach()."
    )
