"""The tensor subclass that stands for a full activation, and stores only this rank's tokens.

It has the full shape, and works below autograd. So the model's code, autograd's formulas and
context parallelism take it for the tensor of one process. An operation that treats each token alone
runs on the shard (``op_rules.py``). Any other gathers the storage first, in place.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from backendmap._compat import dispatch
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.pytree import tree_map_only
from backendmap.distributed import autograd
from backendmap.parallel.context.op_rules import op_name
from backendmap.parallel.sequence import op_rules
from backendmap.parallel.sequence.storage import TokenStorage

aten = torch.ops.aten
# Views that read the storage's bytes in another way, or that set a flag.
_REINTERPRETS = ("view_as_real", "view_as_complex", "_conj", "_neg_view")


def _on_full_tensor(name: str) -> Callable[..., Any]:
    def method(self: TokenShardedTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(full_tensor(self), name)(*args, **kwargs)

    return method


class TokenShardedTensor(autograd.LazyTensor):
    """An activation whose tokens are sharded over the tensor-parallel ranks."""

    _rows: TokenStorage
    __torch_function__ = dispatch.disabled_torch_function

    @classmethod
    @dynamo_disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with dispatch.no_torch_function():
            if _is_composite(func):  # Composite operations get here only in inference mode.
                return func.decompose(*args, **kwargs)
            return _run(func, args, kwargs, sys._getframe(1))

    # These reach the memory without an operation.
    tolist = _on_full_tensor("tolist")
    numpy = _on_full_tensor("numpy")
    data_ptr = _on_full_tensor("data_ptr")
    __dlpack__ = _on_full_tensor("__dlpack__")
    __reduce_ex__ = _on_full_tensor("__reduce_ex__")

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # torch replaces the storage without an operation, so neither tensor may keep a shard.
        for tensor in (self, value):
            materialize(tensor, "an assignment to .data")
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() else format(self.item(), spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self._rows.local is None:
            return repr(full_tensor(self))
        return f"TokenShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return full_tensor(self).detach().clone().requires_grad_(self.requires_grad)

    def _gather(self) -> torch.Tensor:
        if self._rows.local is None:
            return self
        if not self._rows.state.is_running:
            return full_tensor(self).detach()
        return _view_like(self._rows.all_gather(), self)

    def _entry_maps(self) -> Any:
        from backendmap.parallel.sequence import regions  # It builds on this class.

        return regions.entry_maps(self._rows.state) if self._rows.is_sharded else None


class DataAssignmentMode(TorchFunctionMode):
    """Gathers ``x`` for ``tensor.data = x``, which no method of ``x`` gets to see."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_setter = func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
        if is_setter and not isinstance(args[0], TokenShardedTensor):
            materialize(args[1], "an assignment to .data")
            args = args[0], full_tensor(args[1])
        return func(*args, **(kwargs or {}))


def wrap(rows: TokenStorage, shape: Sequence[int], like: Any = None) -> TokenShardedTensor:
    """Return a view of a storage: contiguous, or with the strides and the offset of ``like``."""
    memory, options = rows.memory, {}
    if like is not None:
        options = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    tensor = dispatch.make_wrapper_subclass(
        TokenShardedTensor, tuple(shape), dtype=memory.dtype, device=memory.device, **options
    )
    dispatch.share_storage(tensor, memory)
    tensor._rows = rows
    return tensor


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether operations on a tensor may run on this rank's tokens alone."""
    return isinstance(tensor, TokenShardedTensor) and tensor._rows.is_sharded


def materialize(tensor: torch.Tensor, cause: str) -> None:
    """Collective if the tensor is sharded: give it, and its views, the values of all tokens."""
    if isinstance(tensor, TokenShardedTensor):
        with dispatch.no_torch_function(), torch.no_grad():
            tensor._rows.materialize(cause)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective if the tensor is sharded: return an ordinary view of it, with all tokens."""
    if not isinstance(tensor, TokenShardedTensor):
        return tensor
    materialize(tensor, "a use of all its values")
    return tensor[...]


def gather_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Collective: a tensor's hook, after which its gradient has all tokens."""
    return None if gradient is None else full_tensor(gradient)


def with_whole_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """Collective in backward: return a copy, through which no sharded gradient passes."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return autograd.linear_map(tensor, torch.clone, torch.clone)


def _view_like(full: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    return full.as_strided(view.shape, view.stride(), full.storage_offset() + view.storage_offset())


@cache
def _is_composite(func: Any) -> bool:
    is_composite = func.namespace == "aten" and dispatch.has_composite_kernel(func)
    # Some, such as an accelerator's fused norm, have kernels of their own too.
    return is_composite and (func.is_view or op_rules.get_rule(func) is None)


@cache
def _is_view(func: Any) -> bool:
    """Whether an operation gives its first argument other sizes, strides or offset, and no more."""
    is_view = func.is_view or op_name(func) == "_unsafe_view"
    return is_view and func is not aten.view.dtype and op_name(func) not in _REINTERPRETS


def _run(func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
    first = args[0] if args else None
    name = op_name(func) if func.namespace == "aten" else ""
    if isinstance(first, TokenShardedTensor) and (rows := first._rows).local is not None:
        if name.startswith("new_") or name == "record_stream":
            return func(rows.memory if name != "record_stream" else rows.local, *args[1:], **kwargs)
        if _is_view(func) and not op_rules.is_accumulating(first):
            return _run_view(func, first, args[1:], kwargs)
        is_cast = name == "_to_copy" and kwargs.keys() == {"dtype"}
        if is_cast and rows.casts is not None and first.is_contiguous():
            # Autocast's copy, which a linear would otherwise save in full.
            return wrap(rows.enter(kwargs["dtype"]), first.shape, first)
    if func is aten.is_same_size.default:
        return args[0].shape == args[1].shape
    result = op_rules.run_on_shards(func, args, kwargs, caller) if name else None
    return _run_gathered(func, args, kwargs) if result is None else result


def _run_view(func: Any, base: TokenShardedTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    rows, views = base._rows, base
    if func not in (aten.detach.default, aten.alias.default):
        meta = _view_like(torch.empty(rows.tokens * rows.width, device="meta"), base)
        view = func if func.is_view else aten.view.default
        views = view(meta, *args, **kwargs)
    # A view is an inference tensor if its base is one, whatever the mode.
    with torch.inference_mode(base.is_inference()):
        if isinstance(views, torch.Tensor):
            return wrap(rows, views.shape, views)
        return [wrap(rows, each.shape, each) for each in views]


def _run_gathered(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective: run an operation on all tokens."""
    may_alias = func.namespace != "aten" or any(
        each.alias_info for each in dispatch.op_schema(func).arguments
    )
    written = args[0] if args and dispatch.op_schema(func).is_mutable else None
    # Of an operation in place, the other operands are only read.
    is_read_only = func.namespace == "aten" and func.overloadpacket.__name__.endswith("_")

    def gather(tensor: TokenShardedTensor) -> torch.Tensor:
        rows = tensor._rows
        is_read = not may_alias or (is_read_only and tensor is not written)
        if rows.local is not None and rows.casts is not None and is_read and rows.state.is_running:
            return _view_like(rows.all_gather(), tensor)
        rows.materialize(str(func.overloadpacket))
        return tensor

    args, kwargs = tree_map_only(TokenShardedTensor, gather, (args, kwargs))
    with dispatch.no_dispatch():
        return func(*args, **kwargs)
