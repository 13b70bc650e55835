"""Tensors with a shape and no memory, on which a model of any size runs in a moment.

Unlike torch's fake tensors, they keep the values of indices and masks. So a model takes the
branches that it takes in training: it builds no dense mask where it needs none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from backendmap._compat import dispatch
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.infer.fake_weights import tensor_arguments

aten = torch.ops.aten
# The most elements whose values are computed.
_MAX_FLOATS, _MAX_INTEGERS = 1 << 16, 1 << 27
_ROUTING = {aten.topk, aten.sort, aten.max, aten.argmax}


@dataclass(eq=False, slots=True)
class Memory:
    """The storage that a shape tensor shares with its views.

    Attributes:
        is_known: whether its shape tensors have values.
        owner: an object that lives just as long.
    """

    nbytes: int
    is_known: bool = False
    owner: Any = None


class Spec(NamedTuple):
    """All that an operation's results depend on, of one operand."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> Spec:
        return cls(tuple(shape), tuple(prod(shape[at + 1 :]) for at in range(len(shape))), dtype)

    def is_computed(self) -> bool:
        is_float = self.dtype.is_floating_point or self.dtype.is_complex
        return prod(self.shape) <= (_MAX_FLOATS if is_float else _MAX_INTEGERS)


class ShapeTensor(torch.Tensor):
    """A tensor that passes for one on the CPU. Its operations need a `ShapeTensorMode`."""

    memory: Memory
    value: torch.Tensor | None
    __torch_function__ = dispatch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is aten.detach.default:
            return make_shape_tensor(Spec.of(args[0]), args[0].memory, args[0].value)
        # A constant may outlive the run, in a function's cache.
        if not all(map(is_known, tensor_arguments(args))):
            raise RuntimeError(
                "This tensor has no values: the model's code kept it from a run of estimate() or "
                "suggest(). Clear the cache that holds it, or plan in another process."
            )
        args, kwargs = tree_map_only(ShapeTensor, get_values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def tolist(self) -> Any:
        with dispatch.no_dispatch():
            return get_values(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with dispatch.no_dispatch():
            return get_values(self).numpy(force=force)

    def data_ptr(self) -> int:
        raise NotImplementedError("It calls a kernel that torch's dispatcher does not know")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"ShapeTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def make_shape_tensor(
    spec: Spec, memory: Memory | None = None, value: torch.Tensor | None = None
) -> ShapeTensor:
    """Return a shape tensor on this memory, or else on a new one."""
    tensor = dispatch.make_wrapper_subclass(
        ShapeTensor, spec.shape, strides=spec.stride, dtype=spec.dtype, device="cpu"
    )
    tensor.memory = memory or Memory(prod(spec.shape) * spec.dtype.itemsize, value is not None)
    tensor.value = value
    return tensor


def as_shape_tensor(tensor: torch.Tensor) -> ShapeTensor:
    """Return a shape tensor for a tensor, with a copy of its values if they are few."""
    spec = Spec.contiguous(tensor.shape, tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided or not spec.is_computed():
        return make_shape_tensor(spec)
    return make_shape_tensor(spec, None, tensor.detach().to("cpu", copy=True).contiguous())


def is_known(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShapeTensor):
        return tensor.value is not None and tensor.memory.is_known
    return not tensor.is_meta


def get_values(tensor: ShapeTensor) -> torch.Tensor:
    """Return a shape tensor's values, or stand-ins: zeros, and a mask that selects everything."""
    if is_known(tensor):
        assert tensor.value is not None
        return tensor.value
    selects = tensor.dtype == torch.bool and tensor.numel() > 1
    return torch.full((), selects, dtype=tensor.dtype).expand(tensor.shape)


class ShapeTensorMode(dispatch.TorchDispatchMode):
    """Makes each operation return shape tensors.

    Args:
        on_op: called with each operation but views, its operands, and its new results.
        rows: the batch's rows. A router sends the tokens of each to all experts evenly.
        decomposes: whether to run an operation's composite kernel, if it has one.
    """

    def __init__(
        self, on_op: Callable[..., None], rows: int = 1, *, decomposes: bool = False
    ) -> None:
        super().__init__()
        self._on_op, self._rows, self._decomposes = on_op, rows, decomposes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise NotImplementedError(f"its own code communicates, with {func}")
        if self._decomposes and dispatch.has_composite_kernel(func):
            with self:
                return dispatch.call_composite_kernel(func, args, kwargs)
        if func is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], ShapeTensor) else as_shape_tensor(args[0])
        operands = tensor_arguments((*args, *kwargs.values()))
        if not all(isinstance(each, ShapeTensor) for each in operands):
            args, kwargs = tree_map_only(torch.Tensor, _adopt, (args, kwargs))
        if func is aten.index.Tensor:
            args = args[0], _without_masks(args[1])
        operands = tensor_arguments((*args, *kwargs.values()))
        has_values = all(map(is_known, operands))
        if _reads_values(func):
            values = _compute(func, args, kwargs)
            specs = tree_map_only(torch.Tensor, Spec.of, values)
        else:
            specs = _infer(func, _freeze(args), _freeze(tuple(kwargs.items())))
            has_values = has_values and all(each.is_computed() for each in _iter_specs(specs))
            values = _compute(func, args, kwargs) if has_values else None
        if written := _written_operands(func, args, kwargs):
            for tensor in written:
                tensor.memory.is_known &= has_values
            if isinstance(specs, Spec):
                _set_spec(written[0], specs)
                self._on_op(func, operands, [])
                return written[0]
        if func.is_view or func.overloadpacket.__name__ == "_unsafe_view":
            return _build(specs, values, _adopt(operands[0]).memory)
        result = _build(specs, values, None)
        made = tensor_arguments(result if isinstance(result, tuple) else [result])
        if func.overloadpacket in _ROUTING and not has_values and operands[0].is_floating_point():
            self._route_evenly(func, args, kwargs, made[-1])
        self._on_op(func, operands, made)
        return result

    def _route_evenly(self, func: Any, args: Any, kwargs: Any, indices: Any) -> None:
        """Give values to the indices of the largest scores."""
        scores, at = args[0], 2 if func.overloadpacket is aten.topk else 1
        dim = args[at] if len(args) > at else kwargs.get("dim", -1)
        if indices.dtype != torch.long or not scores.dim() or not Spec.of(indices).is_computed():
            return
        each_row = max(indices.numel() // self._rows, 1)
        values = torch.arange(indices.numel()) % each_row % max(scores.shape[dim or 0], 1)
        indices.value, indices.memory.is_known = values.view(indices.shape), True


def _adopt(tensor: torch.Tensor) -> ShapeTensor:
    return tensor if isinstance(tensor, ShapeTensor) else as_shape_tensor(tensor)


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype == torch.bool
        found += map(_adopt, get_values(index).nonzero().unbind(1)) if is_mask else [index]
    return found


@cache
def _reads_values(func: Any) -> bool:
    tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
    return func is not aten.index.Tensor and any(tag in func.tags for tag in tags)


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    found = enumerate(dispatch.op_schema(func).arguments)
    return [(at, each.name) for at, each in found if each.alias_info and each.alias_info.is_write]


def _written_operands(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    found = _written_arguments(func)
    return tensor_arguments(args[at] if at < len(args) else kwargs.get(name) for at, name in found)


def _set_spec(tensor: ShapeTensor, spec: Spec) -> None:
    if Spec.of(tensor) != spec:
        with dispatch.no_dispatch():
            tensor.as_strided_(spec.shape, spec.stride)


def _compute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(ShapeTensor, get_values, (args, kwargs))
    return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def _freeze(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Spec.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_freeze, value))
    # 1, 1.0 and True are equal keys, and give results of different dtypes.
    return _Number(type(value), value) if isinstance(value, float | bool) else value


class _Number(NamedTuple):
    kind: type
    value: float


def _thaw(value: Any) -> Any:
    if isinstance(value, Spec):
        endless = torch.empty(1 << 56, dtype=value.dtype, device="meta")
        return endless.as_strided(value.shape, value.stride)
    if isinstance(value, _Number):
        return value.value
    return list(map(_thaw, value)) if isinstance(value, tuple) else value


@lru_cache(maxsize=1 << 14)
def _infer(func: Any, frozen_args: Any, frozen_kwargs: Any) -> Any:
    """Return an operation's results, with a `Spec` in place of each tensor."""
    args, kwargs = _thaw(frozen_args), dict(_thaw(frozen_kwargs))
    if not dispatch.op_schema(func).returns:
        return None
    # The meta kernels of these two take only some of the dtypes that a device's do.
    if func.__name__.startswith("_grouped_mm"):
        left, right, offsets = args[:3]
        groups = left.shape[:-2] or offsets.shape if left.dim() == right.dim() else ()
        return Spec.contiguous((*groups, left.shape[-2], right.shape[-1]), left.dtype)
    if func is aten.histc.default:
        return Spec.contiguous(args[1:2] or [100], args[0].dtype)
    if "device" in kwargs:
        kwargs |= {"device": "meta", "pin_memory": False}
    return tree_map_only(torch.Tensor, Spec.of, func(*args, **kwargs))


def _iter_specs(specs: Any) -> list[Spec]:
    if isinstance(specs, Spec):
        return [specs]
    is_nested = isinstance(specs, list | tuple)
    return [spec for each in specs for spec in _iter_specs(each)] if is_nested else []


def _build(specs: Any, values: Any, memory: Memory | None) -> Any:
    if isinstance(specs, Spec):
        # Later views must suit the values too, whose strides a device's kernel has chosen.
        return make_shape_tensor(specs if values is None else Spec.of(values), memory, values)
    if not isinstance(specs, list | tuple):
        return specs
    pairs = zip(specs, values or [None] * len(specs), strict=True)
    built = [_build(spec, value, memory) for spec, value in pairs]
    return tuple(built) if isinstance(specs, tuple) else built
