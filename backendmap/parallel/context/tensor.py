"""The tensor subclass that holds only this rank's tokens of a sequence."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.autograd import in_backward
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass, redispatch_function, view_base
from backendmap.distributed import autograd
from backendmap.parallel.context import losses, operands, seq_collectives
from backendmap.parallel.context.attention import sdpa
from backendmap.parallel.context.propagation import SeqPropagationMode
from backendmap.parallel.context.seq_dim import SeqDim, get_tag, read_seq_dim, set_seq_dim
from backendmap.parallel.context.state import TOKENWISE_HINT, ContextParallelError


def _tp_collective(value: torch.Tensor, *maps: Any) -> torch.Tensor:
    """Keep the tag across a tensor-parallel collective, which acts only along the features."""
    seq_dim, result = read_seq_dim(value), autograd.linear_map(value, *maps)
    return result if seq_dim is None or get_tag(result) else set_seq_dim(result, seq_dim)


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor | None:
    """Bypass torch's check of the classes, which takes a maximum over all tokens."""
    seq_dim = read_seq_dim(tensor)
    if seq_dim is None or num_classes < 0:
        return None
    return set_seq_dim(functional.one_hot(tensor, num_classes), seq_dim)


def _deepcopy(tensor: torch.Tensor, memo: Any) -> torch.Tensor | None:
    seq_dim = read_seq_dim(tensor)
    return seq_dim and set_seq_dim(tensor.detach().clone(), seq_dim)


# Each takes local tensors, tags its result, and returns None to leave the call to torch.
_OVERRIDES: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.scaled_dot_product_attention: sdpa.context_parallel_sdpa,
    functional.cross_entropy: losses.cross_entropy,
    functional.mse_loss: losses.mse_loss,
    torch.mean: losses.mean,
    torch.Tensor.mean: losses.mean,
    functional.one_hot: _one_hot,
    torch.Tensor.__deepcopy__: _deepcopy,
    autograd.linear_map: _tp_collective,
}
# An activation checkpoint's recomputation inside these must reach __torch_function__ again.
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_METADATA_QUERIES = frozenset(("__get__", "size", "dim", "stride", "numel", "is_contiguous"))
_RUN_ON_LOCAL = frozenset(("__repr__", "__format__", "__reduce_ex__"))
_EXPORTS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr"))


class SeqShardedTensor(torch.Tensor):
    """A local shard of a sequence. Operations that would treat it as the full sequence raise.

    The checks travel with the tensor, so they apply in an activation checkpoint's recomputation
    too, and to nothing else in the process.
    """

    @classmethod
    @dynamo_disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is functional.multi_head_attention_forward:
            return redispatch_function(func, types, args, kwargs)
        if func in _BACKWARDS and (in_backward() or not _is_in_call(*args)):
            return redispatch_function(func, types, args, kwargs)
        with no_torch_function_subclass():
            try:
                if func in _BACKWARDS:
                    raise ContextParallelError(
                        "a gradient inside the model's call is this rank's alone. Take it after "
                        "the call has returned."
                    )
                is_query = name in _METADATA_QUERIES
                result = (
                    func(*args, **kwargs) if is_query else _run_sharded(func, name, args, kwargs)
                )
                # The first argument may have been written in place, and with it its base.
                mutated = (
                    (args[0], view_base(args[0])) if args and type(args[0]) is torch.Tensor else ()
                )
                for tensor in _iter_tensors((*mutated, result)):
                    wrap_sharded(tensor)
            except ContextParallelError as error:
                raise ContextParallelError(_error_message(name, error, args)) from None
        return result


def wrap_sharded(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor a ``SeqShardedTensor``, in place, if it holds a sharded sequence."""
    if type(tensor) is torch.Tensor and get_tag(tensor):
        try:
            if read_seq_dim(tensor):
                tensor.__class__ = SeqShardedTensor
        except ContextParallelError:
            if not in_backward():
                raise
    return tensor


def to_local(value: Any) -> Any:
    """Return a ``SeqShardedTensor`` as a ``torch.Tensor``, with the same storage and graph."""
    if not isinstance(value, SeqShardedTensor):
        return value
    with no_torch_function_subclass():
        return value.as_subclass(torch.Tensor)


def get_seq_dim(tensor: torch.Tensor) -> SeqDim | None:
    """Call ``read_seq_dim`` on a tensor that may be a ``SeqShardedTensor``."""
    with no_torch_function_subclass():
        return read_seq_dim(tensor)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective if the tensor is sharded: return it with the full sequence."""
    seq_dim = get_seq_dim(tensor)
    return tensor if seq_dim is None else seq_collectives.gather_sequence(to_local(tensor), seq_dim)


def _iter_tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            yield from _iter_tensors(value)


def _run_sharded(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _EXPORTS and not in_backward():
        raise ContextParallelError(
            f"it takes the values of a sharded sequence out of torch. {TOKENWISE_HINT}"
        )
    if name in (*_RUN_ON_LOCAL, *_EXPORTS):
        return func(to_local(args[0]), *args[1:], **kwargs)
    args, kwargs = operands.shard_operands(name, args, kwargs)
    if func in _OVERRIDES:
        result = _OVERRIDES[func](
            *map(to_local, args), **{k: to_local(v) for k, v in kwargs.items()}
        )
        if result is not None:
            return result
    with SeqPropagationMode():
        return func(*args, **kwargs)


def _is_in_call(*values: Any) -> bool:
    with no_torch_function_subclass():
        tagged = filter(None, map(get_tag, _iter_tensors(values)))
        return any(layout.cp_state.call is not None for _, layout in tagged)


def _error_message(name: str, error: ContextParallelError, args: Any) -> str:
    if not _is_in_call(*args):
        return (
            f"{name}() was given a tensor that holds only this rank's tokens, and would treat it "
            "as the full sequence. A model gathers its logits if it gets no labels. To compute on "
            "the local shard, use tensor.as_subclass(torch.Tensor)."
        )
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    where = f" in {type(frame.f_locals.get('self')).__name__}.forward" if frame else ""
    return f"Context parallelism cannot run {name}(){where}: {error}"
