"""What an operation on a shard gives: the full model's result where that is known, or an error."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import nn

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.dispatch import is_pointwise, no_torch_function_subclass, shares_storage
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_map_only
from backendmap.distributed import autograd, partition, state
from backendmap.distributed.process_group import Group
from backendmap.model import expert_shards, module_state, pp_shards, sharded_grad
from backendmap.model.shard_info import Form, ShardInfo, check_same_call, get_info, mark
from backendmap.model.storage import ParamRef, to_local


def op_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CASTS = op_names("bfloat16 double float half to type type_as")
_COPIES = op_names("clone contiguous cpu cuda data detach dropout mtia xpu")
_CONCATENATIONS = op_names("cat concat stack")
_TRANSPOSES = op_names("T mT t")
_MATMULS = op_names("linear matmul __matmul__ mm addmm")
_LOOKUPS = op_names("embedding __getitem__ index_select")
# None of these takes a size, which the caller may have read from the local shape.
_PRODUCTS = _MATMULS | _LOOKUPS | op_names("__rmatmul__ einsum mv")
_REDUCTIONS = op_names("""
    amax amin linalg_norm linalg_vector_norm max mean min norm normalize std sum var
""")
_IN_PLACE_OPERATORS = op_names("""
    __set__ __setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__
""")
_ALL_RANKS_HINT = (
    "Outside its layer, computing with a sharded parameter is collective, so do it on all ranks. "
    "To look at this rank's shard alone, detach() it first."
)


class Operation:
    """One call on marked tensors.

    Args:
        tensors: all of its tensors, of which ``marked`` have the class ``mixin``.
    """

    def __init__(
        self,
        func: Any,
        name: str,
        args: Any,
        kwargs: Any,
        tensors: list[Any],
        marked: list[Any],
        mixin: type,
    ) -> None:
        self.func, self.name, self.args, self.kwargs = func, name, args, kwargs
        self.marked, self.mixin = marked, mixin
        self.shards = [tensor for tensor in marked if get_info(tensor).form is not Form.FULL]
        self.others = [t for t in tensors if not any(t is shard for shard in self.shards)]
        self.first = (self.shards or marked)[0]
        self.info = get_info(self.first)
        self.is_in_place = name in _IN_PLACE_OPERATORS or name.rstrip("_") == name[:-1]
        with no_torch_function_subclass():
            needs_grad = any(tensor.requires_grad for tensor in tensors)
        self.is_differentiable = torch.is_grad_enabled() and needs_grad
        # With autograd on, a frozen weight may be on its way into the loss like any other.
        self.is_tracked = self.is_differentiable or (
            torch.is_grad_enabled() and not self.info.is_detached
        )

    def run(self) -> Any:
        """Collective if it gathers: return the result. The marks must have been lifted."""
        by_form = {info.form: info for info in map(get_info, self.shards)}
        if by_form.keys() >= {Form.DTENSOR, Form.UNKNOWN} and not self.first.dim():
            # A local read, such as the sum of frozen experts, meets a sum over all ranks.
            _refuse(by_form[Form.UNKNOWN], f"{self.name}()")
        result = (
            self._run_on_dtensors() if self.info.form is Form.DTENSOR else self._run_on_shards()
        )
        for regather in filter(None, (get_info(tensor).regather for tensor in self.marked)):
            for node in filter(None, (output.grad_fn for output in iter_tensors([result]))):
                node.register_prehook(regather)
        return result

    def _run_on_dtensors(self) -> Any:
        """Collective where it gives a number under autograd, or a number meets a plain tensor."""
        args, kwargs, name = self.args, self.kwargs, self.name
        plain = (tensor for tensor in self.others if not is_dtensor(tensor))
        if name not in _CASTS and any(tensor.dim() or tensor.requires_grad for tensor in plain):
            if any(tensor.dim() for tensor in self.shards):
                _refuse(self.info, f"{name}()")
            args, kwargs = tree_map_only(torch.Tensor, _to_full_number, (args, kwargs))
        is_arithmetic = name in _REDUCTIONS or (_is_pointwise(name) and not self.is_in_place)
        if is_arithmetic and self.is_differentiable:
            args, kwargs = tree_map_only(nn.Parameter, _keep_grad_placements, (args, kwargs))
        result = self.func(*args, **kwargs)
        if (
            name in _REDUCTIONS
            and self.is_differentiable
            and is_dtensor(result)
            and not result.dim()
        ):
            result = self._replicate(result)
        if name == "data" or (self.is_tracked and name != "detach"):
            for output in filter(is_dtensor, iter_tensors([result])):
                mark(output, self.mixin, replace(self.info, is_detached=name == "data"))
        return result

    def _replicate(self, number: Any) -> torch.Tensor:
        """Collective: reduce a partial number now, before a replica scales it in its own way."""
        from torch.distributed.tensor import DTensor, Replicate

        self._check_same_call()
        full = autograd.linear_map(number.full_tensor(), torch.clone, self._average_over_replicas)
        return DTensor.from_local(full, number.device_mesh, [Replicate()], run_check=False)

    def _average_over_replicas(self, gradient: torch.Tensor) -> torch.Tensor:
        """Collective: each replica may weigh a penalty in its own way; a shard gets the mean."""
        dims = module_state.get_dims(self.info.ref.layer)
        mean = gradient.clone()
        for group in (dims.group("dp", "cp"),) if dims else state.world_groups():
            group.all_reduce(mean.div_(group.size))
        return mean

    def _share_among_replicas(self, ref: ParamRef, gradient: torch.Tensor) -> torch.Tensor:
        """Collective for experts: return the part of a full gradient that each replica adds."""
        dims = module_state.get_dims(ref.layer)
        if dims is None or not ref._is_ep_sharded:
            return gradient.clone()
        if expert_shards.is_whole_on_replicas(ref):  # This pass may reach none of their layers.
            expert_shards.scale_gradients(ref.raw, dims)
        return self._average_over_replicas(gradient).div_(expert_shards.gradient_scale(dims))

    def _run_on_shards(self) -> Any:
        layer_state = module_state.get_state(self.info.ref.layer)
        if layer_state and layer_state.region is not None and layer_state.region.is_running():
            return self.func(*self.args, **self.kwargs)
        self._check_stages()
        if self.shards and in_custom_function():
            _refuse(self.info, "an autograd.Function")
        if self.shards and self._is_full_sum():
            return self._sum_over_ranks()
        if self.shards and self._needs_full_tensors():
            if any(get_info(shard).form is not Form.TP_SHARD for shard in self.shards):
                _refuse(self.info, f"{self.name}()")
            self._check_same_call()
            args, kwargs = tree_map_only(torch.Tensor, self._gather, (self.args, self.kwargs))
            return self.func(*args, **kwargs)
        derived = self._derive_info()
        is_lost = derived is not None and derived.form is Form.UNKNOWN and self.is_differentiable
        # A concatenation may still be detached. If it is not, the backward pass raises.
        if (
            is_lost
            and self.name not in _CONCATENATIONS
            and any(t.requires_grad for t in self.others)
        ):
            _refuse(self.info, f"{self.name}()")
        is_indexed = self.name == "__getitem__" and self.args[0] is self.first
        if is_indexed and pp_shards.is_absent(self.info.ref):
            result = self.first[:0]  # No index is in range, and each part of it is as empty.
        else:
            result = self.func(*self.args, **self.kwargs)
        if derived is not None:
            for output in iter_tensors([result]):
                self._mark_output(output, derived)
        return result

    def _check_stages(self) -> None:
        """Raise if the result needs a full weight that only some stages of a pipeline have."""
        for info in (info for info in map(get_info, self.marked) if pp_shards.is_staged(info.ref)):
            is_own = info.form is not Form.FLAT_SHARD and not pp_shards.is_absent(info.ref)
            if is_own and pp_shards.is_in_step():
                continue
            is_reduced = self.is_differentiable and self.name in _REDUCTIONS
            # A gathered copy passes for the full tensor, even where it is empty.
            is_applied = info.is_copy and self.name in _MATMULS | {"embedding"}
            if is_reduced or is_applied or (self.shards and self._needs_full_tensors()):
                raise NotImplementedError(
                    f"{info.ref.path} is only on some stages of the pipeline, so {self.name}() "
                    "cannot use it here. Run the whole model, as forward_backward() does. For its "
                    "values, call read() on all ranks; for this rank's part, detach() it. For a "
                    "penalty, use the optimizer's weight_decay."
                )

    def _check_same_call(self) -> None:
        check_same_call(self.info, f"{self.name}() on {self.info.ref.path}", _ALL_RANKS_HINT)

    def _is_full_sum(self) -> bool:
        is_known = self.info.form in (Form.TP_SHARD, Form.FLAT_SHARD)
        is_full = self.name == "sum" and len(self.args) + len(self.kwargs) == 1
        return is_known and is_full and self.is_differentiable

    def _sum_over_ranks(self) -> torch.Tensor:
        """Collective: the sum of all elements. Each rank's shard gets its own gradient."""
        info, local = self.info, self.first.detach()
        self._check_same_call()
        axes: tuple[Group, ...]
        if info.form is Form.TP_SHARD:
            dim_partition, group = get_tp_sharding(info)
            ranges = (r for r in dim_partition.local_ranges[group.rank] if r.is_owner)
            owned, axes = [local.narrow(info.dim, r.local, r.length) for r in ranges], (group,)
        else:
            piece = info.ref.piece()
            owned, axes = sharded_grad.owned_views(local, piece), piece.axes
        total = sum((view.sum() for view in owned), to_local(local, local).new_zeros(()))
        for group in axes:
            group.all_reduce(total)
        own = self.first.to_local() if is_dtensor(self.first) else self.first
        share = partial(self._share_among_replicas, info.ref)
        backward = share if info.form is Form.TP_SHARD else self._average_over_replicas
        # The graph must not keep its own output, or it is never freed.
        pending = [total]

        def forward(_: torch.Tensor) -> torch.Tensor:
            return pending.pop() if pending else _refuse(info, "a second derivative of sum()")

        return autograd.linear_map(own.sum(), forward, backward)

    def _needs_full_tensors(self) -> bool:
        are_tp_shards = all(get_info(shard).form is Form.TP_SHARD for shard in self.shards)
        if self.name in _PRODUCTS and self.others:
            return (self.is_tracked and are_tp_shards) or self._passes_an_input()
        if not (self.is_differentiable and are_tp_shards):
            return False
        if _is_pointwise(self.name) and self.name not in _REDUCTIONS:
            return not self._are_operands_local()
        return self.name in _REDUCTIONS or (self.name in _PRODUCTS and len(self.shards) > 1)

    def _passes_an_input(self) -> bool:
        """Whether an input goes through the weight, which outside autograd too is no read of it."""
        is_weight_first = self.first is next(iter(self.args), None)
        if self.name in _LOOKUPS:
            is_mask = any(other.dtype == torch.bool for other in self.others)
            return self.name == "embedding" or not (is_mask or self.info.is_detached)
        if self.name not in _MATMULS or is_weight_first:
            if self.info.is_detached:
                return False
            if self.name not in _MATMULS:
                return True
        if self.info.form is not Form.TP_SHARD:
            return True
        # An input that has only this rank's features is meant for this rank's shard.
        contracted = 1 if is_weight_first or self.name == "linear" else 0
        other = self.others[-1 if self.name == "addmm" else 0]
        features = other.shape[-2 if is_weight_first and other.dim() > 1 else -1]
        return self.info.dim != contracted or features == get_tp_sharding(self.info)[0].size

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective for a shard: return the full tensor. All ranks get the same gradient of it."""
        if not any(tensor is shard for shard in self.shards):
            return tensor
        info = get_info(tensor)
        dim_partition, group = get_tp_sharding(info)
        maps = (partition.all_gather, partition.split)
        full = autograd.linear_map(
            tensor, *(partial(f, dim_partition, info.dim, group) for f in maps)
        )
        if info.ref._is_ep_sharded:
            return autograd.linear_map(
                full, torch.clone, partial(self._share_among_replicas, info.ref)
            )
        return full

    def _are_operands_local(self) -> bool:
        """Whether a pointwise operation pairs each element of the shard with the right others."""
        shape, info = self.first.shape, self.info
        layouts: set[object] = {(t.shape, get_info(t).form, get_info(t).dim) for t in self.shards}
        if len(layouts) == 1 and info.form is Form.TP_SHARD:
            layouts = {get_tp_sharding(get_info(shard))[0] for shard in self.shards}
        return len(layouts) == 1 and all(
            not other.requires_grad and (other.shape == shape or other.numel() == 1 >= other.dim())
            for other in self.others
        )

    def _derive_info(self) -> ShardInfo | None:
        """Return what the result of the local operation is, or None if it counts as a read."""
        info, name = self.info, self.name
        unknown = replace(info, form=Form.UNKNOWN)
        if name in ("data", "detach"):
            return replace(info, is_detached=True)
        if not self.shards:
            return info
        if name in _CASTS:
            return info if self.args[0] is self.first else None  # It only lends its dtype.
        if name in _TRANSPOSES or (name == "transpose" and self._swaps_dimensions()):
            return replace(info, dim=self.first.dim() - 1 - info.dim)
        if name == "__getitem__" and indexes_sharded_dim(self.args[1], self.first, info):
            return replace(unknown, is_indexed=True)
        if name in _COPIES and (self.is_tracked or (name == "contiguous" and not info.is_detached)):
            return info
        # Outside autograd, a result may still be on its way to an input, unless it is detached.
        if not self.is_tracked and (info.is_detached or self.is_in_place):
            return None
        if name == "normalize":
            dim = self.kwargs.get("dim", 1) % self.first.dim()
            return info if info.form is Form.TP_SHARD and dim != info.dim else unknown
        if _is_pointwise(name) and (len(self.args) > 1 or name not in _REDUCTIONS):
            return info if self._are_operands_local() else unknown
        return unknown if self.is_tracked else None

    def _swaps_dimensions(self) -> bool:
        dims = [*self.args[1:], *self.kwargs.values()]
        return self.first.dim() == 2 and {dim % 2 for dim in dims} == {0, 1}

    def _mark_output(self, output: torch.Tensor, info: ShardInfo) -> None:
        is_plain = type(output) is torch.Tensor
        if not (is_plain or (self.is_tracked and is_dtensor(output))):
            return
        is_view = is_plain and shares_storage(output, self.first)
        if info.form is Form.UNKNOWN and output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _, use=f"{self.name}()": _refuse(info, use))
        is_moved = not self.is_tracked and output.device != self.first.device
        is_wanted = output.is_floating_point() and not is_moved and info.form is not Form.FULL
        if is_wanted or (is_view and info.is_copy):
            views = {"is_copy": info.is_copy and is_view, "is_indexed": info.is_indexed and is_view}
            mark(output, self.mixin, replace(info, **views))  # type: ignore[arg-type]


def iter_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors among the values, and in their lists and tuples."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from iter_tensors(value)


def get_tp_sharding(info: ShardInfo) -> tuple[partition.DimPartition, Group]:
    """Return the partition of a tensor-parallel shard or of experts, and its group."""
    layer_state = module_state.ensure_state(info.ref.layer)
    assert layer_state.dims is not None
    dim_partition = layer_state.partitions[info.ref.name][1]
    return dim_partition, layer_state.dims.group(dim_partition.axis)


def indexes_sharded_dim(index: Any, shard: torch.Tensor, info: ShardInfo) -> bool:
    """Whether an index picks by position along a tensor-parallel shard's sharded dimension."""
    entries = [e for e in (index if isinstance(index, tuple) else (index,)) if e is not None]
    if (dots := next((i for i, e in enumerate(entries) if e is Ellipsis), None)) is not None:
        entries[dots : dots + 1] = [slice(None)] * (shard.dim() - len(entries) + 1)
    if info.form is not Form.TP_SHARD or len(entries) <= info.dim:
        return False
    entry = entries[info.dim]
    if not isinstance(entry, int | slice):
        return torch.as_tensor(entry).dtype != torch.bool
    # The style has made an embedding's padding_idx local.
    return entry not in (slice(None), vars(info.ref.layer).get("padding_idx"))


@cache
def _is_pointwise(name: str) -> bool:
    name = name.strip("_")
    name = {"rsub": "sub", "rdiv": "div", "rpow": "pow"}.get(name, name)
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(is_pointwise(getattr(packet, each)) for each in overloads)


def _to_full_number(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) and not tensor.dim() else tensor


def _keep_grad_placements(param: torch.Tensor) -> torch.Tensor:
    # FSDP2 adds its shard to the gradient's local tensor, whatever the placements are.
    return param.redistribute(placements=param.placements) if is_dtensor(param) else param


def _refuse(info: ShardInfo, use: str) -> NoReturn:
    raise NotImplementedError(
        f"{info.ref.path} is sharded, and {use} outside its layer would take this rank's shard for "
        "the full tensor. Call the layer instead, or leave it out of the plan. For a penalty, use "
        "the optimizer's weight_decay, and leave out frozen weights. To look at the values, use "
        "read() or detach()."
    )
