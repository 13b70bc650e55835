"""A BMTrain Block for layers that were not written with BMTrain in mind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

import torch
from bmtrain.zero_context import ZeroContext
from torch import nn
from torch.utils._pytree import tree_leaves

from backendmap.backends.bmt.accumulation import TrackedBlock, check_trainable

BLOCK = "_backendmap_block"

Saved = tuple[Callable[[Any], torch.Tensor], Any]


def refuse_copy(self: object, protocol: object) -> NoReturn:
    raise TypeError(
        "A model on BMTrain cannot be pickled or copied: this rank holds only a part of it. "
        'Use full_state_dict(model), or convert(model, to="hf") first.'
    )


@contextmanager
def _bookkeeping() -> Iterator[None]:
    # Under inference mode, the parameters would be left pointing at inference tensors.
    with torch.inference_mode(False), torch.no_grad():
        yield


class LayerBlock(TrackedBlock):
    """BMTrain's storage, gather and reduce-scatter around a layer that is called as it is.

    Arguments and results pass through untouched, and the layer runs once. The gathered weights
    are freed after the forward pass, and gathered again when the backward pass first needs them.
    """

    _in_backward: ClassVar[list[LayerBlock]] = []
    __reduce_ex__ = refuse_copy

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer, use_checkpoint=False)
        for module in layer.modules():
            vars(module)[BLOCK] = self
        for info in self._param_info:
            if info["parameter"].requires_grad:
                info["parameter"].register_hook(self._receiver(info["name"], info["shape"]))
        self.training = layer.training
        self._forwards_attributes = True

    # The model's code must take this for its layer: it checks types and sets flags on it.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_forwards_attributes" in vars(self) and name not in vars(self):
            setattr(self._module, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._module[key]

    def train(self, mode: bool = True) -> LayerBlock:
        self._module.train(mode)
        self.training = mode
        return self

    def eval(self) -> LayerBlock:
        return self.train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._module, args, kwargs)

    def run(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Collective: call the layer, or a part of it, with the weights gathered."""
        if torch._C._current_graph_task_id() == -1:
            self.abandon_backward()
        if torch.is_grad_enabled():
            check_trainable(self)
        first_node = torch._C._autograd._get_sequence_nr()
        with self._gathered() as context:
            if not torch.is_grad_enabled():
                return call(*args, **kwargs)
            with torch.autograd.graph.saved_tensors_hooks(self._packer(context), _unpack):
                result = call(*args, **kwargs)
        for leaf in tree_leaves(result):
            node = leaf.grad_fn if isinstance(leaf, torch.Tensor) else None
            if node is not None and node._sequence_nr() >= first_node:
                leaf.register_hook(lambda _: self._begin_backward())
        return result

    @contextmanager
    def _gathered(self) -> Iterator[ZeroContext]:
        if self in self._in_backward:  # Activation checkpointing is running the layer again.
            yield self._backward_block_ctx
            return
        context = ZeroContext(self)
        with _bookkeeping():
            context.enter()
        try:
            yield context
        finally:
            with _bookkeeping():
                context.exit()

    def _begin_backward(self) -> None:
        if self._ready:
            return
        # Autograd runs nodes in the reverse order of their making, so the Block before is done.
        self._end_backward()
        self._backward_block_ctx = ZeroContext(self)
        with _bookkeeping():
            self._backward_block_ctx.enter(requires_grad=True)
        self._in_backward.append(self)
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    @classmethod
    def _end_backward(cls) -> None:
        """Collective: reduce the gradients of the Block that is open, and free its weights."""
        while cls._in_backward:
            with _bookkeeping():
                cls._in_backward.pop().release(0)

    @classmethod
    def abandon_backward(cls) -> None:
        """Close the Block that a backward pass left open when it raised, dropping its share."""
        while cls._in_backward:
            block = cls._in_backward.pop()
            parameters = [info["parameter"] for info in block._param_info]
            cleared = [parameter for parameter in parameters if parameter.grad is None]
            for parameter in parameters:
                parameter.grad = None
            with _bookkeeping():
                block._backward_block_ctx.exit()
            for parameter in cleared:
                parameter.grad = None

    def _receiver(self, name: str, shape: torch.Size) -> Callable[[torch.Tensor], None]:
        def receive(gradient: torch.Tensor | None) -> None:
            if gradient is not None and gradient.shape != shape:
                raise RuntimeError(
                    f"{name} was used outside the forward pass of its Block, where a rank has "
                    'only a stretch of it. Use convert(model, to="bmt", blocks=False).'
                )
            # The loss may depend on a value that the layer stored rather than returned.
            self._begin_backward()

        return receive

    def _packer(self, context: ZeroContext) -> Callable[[torch.Tensor], Saved]:
        """Return a hook that saves a view of the gathered weights as its position alone."""
        buffers = {(t.data_ptr(), t.dtype): key for key, t in context._param_tensor.items()}
        outer = torch._C._autograd._top_saved_tensors_default_hooks(False)

        def pack(tensor: torch.Tensor) -> Saved:
            if torch._C._has_storage(tensor) and not hasattr(tensor, "__tensor_flatten__"):
                key = buffers.get((tensor.untyped_storage().data_ptr(), tensor.dtype))
                if key is not None:
                    view = tensor.size(), tensor.stride(), tensor.storage_offset()
                    return self._regathered, (key, view)
            if outer is not None:
                return outer[1], outer[0](tensor)
            return _unchanged, (tensor.detach(), tensor._version)

        return pack

    def _regathered(self, position: tuple[str, Any]) -> torch.Tensor:
        self._begin_backward()
        key, view = position
        return self._backward_block_ctx._param_tensor[key].as_strided(*view)


def _unpack(saved: Saved) -> torch.Tensor:
    restore, value = saved
    return restore(value)


def _unchanged(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    # Autograd leaves this check to whoever hooks its saved tensors.
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError(
            "A tensor needed for gradient computation has been modified by an inplace operation: "
            f"one of shape {tuple(tensor.shape)} is at version {tensor._version}, not {version}."
        )
    return tensor
