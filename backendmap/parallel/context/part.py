"""The class of a tensor that holds only this rank's tokens."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import redispatch_function

from backendmap.parallel import calls
from backendmap.parallel.context import moving, reducing, tags
from backendmap.parallel.context.attention import takeover
from backendmap.parallel.context.tags import Axis
from backendmap.parallel.context.team import VOUCH, FragmentError, in_backward
from backendmap.parallel.context.tracking import Tracking
from backendmap.parallel.tensor import edges

unwatched = torch._C.DisableTorchFunctionSubclass


def _edge(value: torch.Tensor, *maps: Any) -> torch.Tensor:
    """Tensor parallelism sums, gathers and cuts along the features alone."""
    axis, result = tags.axis_of(value), edges.cross(value, *maps)
    return result if axis is None or tags.tagged(result) else tags.tag(result, axis)


# Each takes plain tensors, tags its result, and returns None to leave the call to torch.
_OWN: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.scaled_dot_product_attention: takeover.attend,
    functional.cross_entropy: reducing.cross_entropy,
    functional.mse_loss: reducing.mse_loss,
    torch.mean: reducing.mean,
    torch.Tensor.mean: reducing.mean,
    edges.cross: _edge,
}
# What these call must come back here.
_OPEN = {
    functional.multi_head_attention_forward,
    torch.Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
}
_QUESTIONS = frozenset(("__get__", "size", "dim", "stride", "numel", "is_contiguous"))
_LOOKS = frozenset(("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"))
_LEAKS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr"))
_BROADCASTS = """
    add addcdiv addcmul and div eq ge gt le lerp logical_and logical_or lt masked_fill maximum
    minimum mse_loss mul multiply ne or pow sub truediv where
"""


class Part(torch.Tensor):
    """It has this rank's shape. What would take it for the whole sequence raises.

    A tensor carries the watch with it, so that a checkpoint's second pass has it too, and
    nothing else in the process does.
    """

    @classmethod
    @calls.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _OPEN:
            return redispatch_function(func, types, args, kwargs)
        with unwatched():
            if name in _LOOKS:
                return func(plain(args[0]), *args[1:], **kwargs)
            try:
                result = func(*args, **kwargs) if name in _QUESTIONS else _run(func, args, kwargs)
                # The first argument may have been filled in place, and with it its base.
                filled = (args[0], args[0]._base) if args and type(args[0]) is torch.Tensor else ()
                for tensor in _tensors((*filled, result)):
                    watched(tensor)
            except FragmentError as error:
                raise FragmentError(_told(name, error, args)) from None
        return result


def watched(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor a ``Part``, in place, if it holds split tokens."""
    if type(tensor) is torch.Tensor and tags.tagged(tensor):
        try:
            if tags.axis_of(tensor):
                tensor.__class__ = Part
        except FragmentError:
            if not in_backward():
                raise
    return tensor


def plain(value: Any) -> Any:
    """Return a ``Part`` as an ordinary tensor, on the same memory and in the same graph."""
    if not isinstance(value, Part):
        return value
    with unwatched():
        return value.as_subclass(torch.Tensor)


def axis_of(tensor: torch.Tensor) -> Axis | None:
    with unwatched():
        return tags.axis_of(tensor)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Collective if the tensor is split: return it whole."""
    axis = axis_of(tensor)
    return tensor if axis is None else moving.gather(plain(tensor), axis)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            yield from _tensors(value)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in _LEAKS and _is_in_call(args[0]):
        raise FragmentError(f"it takes the values of a split sequence out of torch. {VOUCH}")
    if _broadcasts(name):
        args, kwargs = _fitted(name, args, kwargs)
    if name in ("view", "reshape") and _is_whole_shape(*args):
        args = args[0], args[0].shape
    if func in _OWN:
        result = _OWN[func](*map(plain, args), **{k: plain(v) for k, v in kwargs.items()})
        if result is not None:
            return result
    if name in _LEAKS:
        return func(plain(args[0]), *args[1:], **kwargs)
    with Tracking():
        return func(*args, **kwargs)


def _is_whole_shape(tensor: Any = None, *sizes: Any) -> bool:
    """Whether a view asks for the shape that the tensor had before it was split, as GPT-2 does."""
    sizes = tuple(sizes[0]) if sizes and isinstance(sizes[0], tuple | list) else sizes
    axis = tags.axis_of(tensor) if isinstance(tensor, Part) else None
    if axis is None or len(sizes) != tensor.dim() or sizes[axis.dim] != axis.whole_size(tensor):
        return False
    pairs = enumerate(zip(sizes, tensor.shape, strict=True))
    return all(asked in (own, -1) or dim == axis.dim for dim, (asked, own) in pairs)


def _is_in_call(tensor: torch.Tensor) -> bool:
    found = tags.tagged(tensor)
    return found is not None and found[1].team.call is not None


@cache
def _broadcasts(name: str) -> bool:
    bare = name.strip("_")
    return not {bare, bare.removeprefix("r"), bare.removeprefix("i")}.isdisjoint(
        _BROADCASTS.split()
    )


def _fitted(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Split each operand that covers the whole sequence, such as a table of rotary angles."""
    part = next((value for value in (*args, *kwargs.values()) if isinstance(value, Part)), None)
    axis = None if part is None else tags.axis_of(part)
    if part is None or axis is None:
        return args, kwargs

    def fitted(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, Part):
            return value
        dim = axis.dim + value.dim() - part.dim()
        if dim < 0 or value.shape[dim] != axis.whole_size(part):
            return value
        return moving.split(value, axis._replace(dim=dim))

    # A copy of what is written to would leave the caller's tensor as it was.
    written = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    args = tuple(value if written and not at else fitted(value) for at, value in enumerate(args))
    return args, {key: value if key == "out" else fitted(value) for key, value in kwargs.items()}


def _told(name: str, error: FragmentError, args: Any) -> str:
    if not any(map(_is_in_call, _tensors(args))):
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
