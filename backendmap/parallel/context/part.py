"""The class of a tensor that holds only this rank's tokens."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import redispatch_function

from backendmap.model import edges
from backendmap.parallel import calls
from backendmap.parallel.context import fitting, moving, reducing, tags
from backendmap.parallel.context.attention import takeover
from backendmap.parallel.context.tags import Axis
from backendmap.parallel.context.team import VOUCH, FragmentError
from backendmap.parallel.context.tracking import Tracking
from backendmap.parallel.passes import in_backward

unwatched = torch._C.DisableTorchFunctionSubclass


def _edge(value: torch.Tensor, *maps: Any) -> torch.Tensor:
    """Tensor parallelism sums, gathers and cuts along the features alone."""
    axis, result = tags.axis_of(value), edges.cross(value, *maps)
    return result if axis is None or tags.tagged(result) else tags.tag(result, axis)


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor | None:
    """torch checks the classes with a maximum over all tokens."""
    axis = tags.axis_of(tensor)
    if axis is None or num_classes < 0:
        return None
    return tags.tag(functional.one_hot(tensor, num_classes), axis)


def _copied(tensor: torch.Tensor, memo: Any) -> torch.Tensor | None:
    axis = tags.axis_of(tensor)
    return axis and tags.tag(tensor.detach().clone(), axis)


# Each takes plain tensors, tags its result, and returns None to leave the call to torch.
_OWN: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.scaled_dot_product_attention: takeover.attend,
    functional.cross_entropy: reducing.cross_entropy,
    functional.mse_loss: reducing.mse_loss,
    torch.mean: reducing.mean,
    torch.Tensor.mean: reducing.mean,
    functional.one_hot: _one_hot,
    torch.Tensor.__deepcopy__: _copied,
    edges.cross: _edge,
}
# A checkpoint's second pass inside these must come back here.
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_QUESTIONS = frozenset(("__get__", "size", "dim", "stride", "numel", "is_contiguous"))
_LOOKS = frozenset(("__repr__", "__format__", "__reduce_ex__"))
_LEAKS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr"))


class Part(torch.Tensor):
    """It has this rank's shape. What would take it for the whole sequence raises.

    A tensor carries the watch with it, so that a checkpoint's second pass has it too, and
    nothing else in the process does.
    """

    @classmethod
    @calls.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is functional.multi_head_attention_forward:
            return redispatch_function(func, types, args, kwargs)
        if func in _BACKWARDS and (in_backward() or not _is_in_call(*args)):
            return redispatch_function(func, types, args, kwargs)
        with unwatched():
            try:
                if func in _BACKWARDS:
                    raise FragmentError(
                        "a gradient inside the model's call is this rank's alone. Take it after "
                        "the call has returned."
                    )
                is_asked = name in _QUESTIONS
                result = func(*args, **kwargs) if is_asked else _run(func, name, args, kwargs)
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


def _run(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _LEAKS and not in_backward():
        raise FragmentError(f"it takes the values of a split sequence out of torch. {VOUCH}")
    if name in (*_LOOKS, *_LEAKS):
        return func(plain(args[0]), *args[1:], **kwargs)
    args, kwargs = fitting.fitted(name, args, kwargs)
    if func in _OWN:
        result = _OWN[func](*map(plain, args), **{k: plain(v) for k, v in kwargs.items()})
        if result is not None:
            return result
    with Tracking():
        return func(*args, **kwargs)


def _is_in_call(*values: Any) -> bool:
    with unwatched():
        tagged = filter(None, map(tags.tagged, _tensors(values)))
        return any(tokens.team.call is not None for _, tokens in tagged)


def _told(name: str, error: FragmentError, args: Any) -> str:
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
