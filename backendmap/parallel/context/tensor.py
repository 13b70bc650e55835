"""The class of a tensor that holds only this rank's tokens."""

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
from backendmap.parallel.context import losses, operands, seq_collectives, seq_dim
from backendmap.parallel.context.attention import sdpa
from backendmap.parallel.context.propagation import SeqPropagationMode
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.state import TOKENWISE_HINT, ContextParallelError


def _edge(value: torch.Tensor, *maps: Any) -> torch.Tensor:
    """Tensor parallelism sums, gathers and cuts along the features alone."""
    axis, result = seq_dim.read_seq_dim(value), autograd.linear_map(value, *maps)
    return (
        result if axis is None or seq_dim.is_tagged(result) else seq_dim.set_seq_dim(result, axis)
    )


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor | None:
    """torch checks the classes with a maximum over all tokens."""
    axis = seq_dim.read_seq_dim(tensor)
    if axis is None or num_classes < 0:
        return None
    return seq_dim.set_seq_dim(functional.one_hot(tensor, num_classes), axis)


def _copied(tensor: torch.Tensor, memo: Any) -> torch.Tensor | None:
    axis = seq_dim.read_seq_dim(tensor)
    return axis and seq_dim.set_seq_dim(tensor.detach().clone(), axis)


# Each takes plain tensors, tags its result, and returns None to leave the call to torch.
_OWN: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.scaled_dot_product_attention: sdpa.context_parallel_sdpa,
    functional.cross_entropy: losses.cross_entropy,
    functional.mse_loss: losses.mse_loss,
    torch.mean: losses.mean,
    torch.Tensor.mean: losses.mean,
    functional.one_hot: _one_hot,
    torch.Tensor.__deepcopy__: _copied,
    autograd.linear_map: _edge,
}
# A checkpoint's second pass inside these must come back here.
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_QUESTIONS = frozenset(("__get__", "size", "dim", "stride", "numel", "is_contiguous"))
_LOOKS = frozenset(("__repr__", "__format__", "__reduce_ex__"))
_LEAKS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr"))


class SeqShardedTensor(torch.Tensor):
    """It has this rank's shape. What would take it for the whole sequence raises.

    A tensor carries the watch with it, so that a checkpoint's second pass has it too, and
    nothing else in the process does.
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
                is_asked = name in _QUESTIONS
                result = func(*args, **kwargs) if is_asked else _run(func, name, args, kwargs)
                # The first argument may have been filled in place, and with it its base.
                filled = (
                    (args[0], view_base(args[0])) if args and type(args[0]) is torch.Tensor else ()
                )
                for tensor in _tensors((*filled, result)):
                    wrap_sharded(tensor)
            except ContextParallelError as error:
                raise ContextParallelError(_told(name, error, args)) from None
        return result


def wrap_sharded(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor a ``Part``, in place, if it holds split tokens."""
    if type(tensor) is torch.Tensor and seq_dim.is_tagged(tensor):
        try:
            if seq_dim.read_seq_dim(tensor):
                tensor.__class__ = SeqShardedTensor
        except ContextParallelError:
            if not in_backward():
                raise
    return tensor


def to_local(value: Any) -> Any:
    """Return a ``Part`` as an ordinary tensor, on the same memory and in the same graph."""
    if not isinstance(value, SeqShardedTensor):
        return value
    with no_torch_function_subclass():
        return value.as_subclass(torch.Tensor)


def get_seq_dim(tensor: torch.Tensor) -> SeqDim | None:
    with no_torch_function_subclass():
        return seq_dim.read_seq_dim(tensor)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective if the tensor is split: return it whole."""
    axis = get_seq_dim(tensor)
    return tensor if axis is None else seq_collectives.gather_sequence(to_local(tensor), axis)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            yield from _tensors(value)


def _run(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _LEAKS and not in_backward():
        raise ContextParallelError(
            f"it takes the values of a split sequence out of torch. {TOKENWISE_HINT}"
        )
    if name in (*_LOOKS, *_LEAKS):
        return func(to_local(args[0]), *args[1:], **kwargs)
    args, kwargs = operands.shard_operands(name, args, kwargs)
    if func in _OWN:
        result = _OWN[func](*map(to_local, args), **{k: to_local(v) for k, v in kwargs.items()})
        if result is not None:
            return result
    with SeqPropagationMode():
        return func(*args, **kwargs)


def _is_in_call(*values: Any) -> bool:
    with no_torch_function_subclass():
        tagged = filter(None, map(seq_dim.is_tagged, _tensors(values)))
        return any(tokens.cp_state.call is not None for _, tokens in tagged)


def _told(name: str, error: ContextParallelError, args: Any) -> str:
    if not _is_in_call(*args):
        return (
            f"{name}() was given a tensor that holds only this rank's tokens, and would take it "
            "for all. A model gathers its logits if it gets no labels. To compute on this rank's "
            "part, use tensor.as_subclass(torch.Tensor)."
        )
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    where = f" in {type(frame.f_locals.get('self')).__name__}.forward" if frame else ""
    return f"Context parallelism cannot run {name}(){where}: {error}"
