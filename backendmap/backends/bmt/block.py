"""A BMTrain Block for layers that were not written for BMTrain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from bmtrain import block_layer
from torch import nn

from backendmap._compat.autograd import (
    in_backward,
    next_sequence_nr,
    queue_callback,
    requiring_grad,
    saved_tensors_hooks,
    sequence_nr,
    version,
)
from backendmap._compat.dispatch import has_storage
from backendmap._compat.pytree import tree_flatten, tree_unflatten
from backendmap.backends.bmt import communicator
from backendmap.backends.bmt.grad_accumulation import TrackedBlock, sync_requires_grad
from backendmap.backends.bmt.guards import GuardedModuleMixin
from backendmap.backends.bmt.proxy import LayerProxy
from backendmap.backends.bmt.zero import BlockContext
from backendmap.model.param_dtypes import gather_dtype
from backendmap.plugin import parameter_refs

BLOCK = "_backendmap_block"

PackedTensor = tuple[Callable[[Any], torch.Tensor], Any]


def _outside_autograd() -> AbstractContextManager[None]:
    return _outside_inference() if torch.is_inference_mode_enabled() else torch.no_grad()


@contextmanager
def _outside_inference() -> Iterator[None]:
    # Under inference mode, the parameters would be left pointing at inference tensors.
    with torch.inference_mode(False), torch.no_grad():
        yield


class LayerBlock(LayerProxy, GuardedModuleMixin, TrackedBlock):
    """Wraps an unmodified layer in BMTrain's flat storage, all-gather and reduce-scatter.

    Arguments and results pass through untouched, and the layer runs once. The gathered weights
    are freed after the forward pass, and gathered again when the backward pass first needs them.
    """

    _in_backward: ClassVar[list[LayerBlock]] = []
    _param_info: list[dict[str, Any]]
    _storage_params: dict[str, nn.Parameter]
    _storage_info: dict[str, dict[str, Any]]
    init_param_storage: Callable[[], None]
    release: Callable[[int], None]
    # BMTrain's runs Python for every attribute, only to forward ``_parameters``.
    __getattribute__ = object.__getattribute__

    def __init__(self, layer: nn.Module) -> None:
        dtypes = {id(ref.raw): _assign_buffer(ref) for ref in parameter_refs(layer)}
        super().__init__(layer, use_checkpoint=False, initialized=True)
        # BMTrain would shard each new buffer over all ranks.
        experts = [ref.raw for ref in parameter_refs(layer) if ref._is_ep_sharded]
        self._storage_info.update(
            {block_layer._get_param_kw(p): _describe_buffer(p) for p in experts}
        )
        self.init_param_storage()
        self._dtypes = {info["kw_name"]: dtypes[id(info["parameter"])] for info in self._param_info}
        for module in layer.modules():
            vars(module)[BLOCK] = self
        for index, info in enumerate(self._param_info):
            with requiring_grad(info["parameter"]) as parameter:
                parameter.register_hook(self._make_grad_hook(index, info["name"], info["shape"]))
        self._context: Any = None
        self._unit: Any = None
        self._used: list[bool] = []
        self._start_proxying()

    @property
    def _parameters(self) -> Any:
        return self._module._parameters

    @_parameters.setter
    def _parameters(self, unused: Any) -> None:
        self.__dict__["_parameters"] = unused

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._module, args, kwargs)

    def run(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Collective: call the layer, or one of its submodules, with the weights gathered."""
        if not in_backward():
            self.abandon_backward()
        if self._unit is None:  # A unit does this once for the model's call.
            communicator.load_stream_wait_compute()
        if torch.is_grad_enabled():
            sync_requires_grad(self)
        first_node = next_sequence_nr()
        with self._gather_weights():
            if not torch.is_grad_enabled():
                return call(*args, **kwargs)
            with torch.autograd.graph.saved_tensors_hooks(self._make_pack_hook(), _unpack):
                result = call(*args, **kwargs)
        return self._hook_outputs(result, first_node)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        communicator.load_stream_wait_compute()
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, *rest = args
        for hook in self._module._load_state_dict_pre_hooks.values():
            hook(*args)
        # BMTrain reads a tensor's storage from its start, and its own state is views of one buffer.
        views = {
            key: value.clone()
            for key in (prefix + info["name"] for info in self._param_info)
            if isinstance(value := state.get(key), torch.Tensor) and value.storage_offset()
        }
        super()._load_from_state_dict({**state, **views}, prefix, *rest, **kwargs)

    @contextmanager
    def _gather_weights(self) -> Iterator[None]:
        """Collective: keep the full weights gathered for the duration of the context."""
        if self._ready and self._context is not None:  # Activation checkpointing reruns it.
            yield
            return
        self._context = BlockContext(self, self._dtypes)
        with _outside_autograd(), self._opening():
            self._context.enter()
        try:
            yield
        finally:
            with _outside_autograd(), self._closing():
                self._context.exit()

    def _opening(self) -> AbstractContextManager[None]:
        return self._unit.opening() if self._unit else nullcontext()

    def _closing(self, used: list[bool] | None = None) -> AbstractContextManager[None]:
        return self._unit.closing(used) if self._unit else nullcontext()

    def _hook_outputs(self, result: Any, first_node: int) -> Any:
        """Hook each output that this call computed, so that its gradient opens the Block."""

        def is_new(leaf: torch.Tensor) -> bool:
            return leaf.grad_fn is not None and sequence_nr(leaf.grad_fn) >= first_node

        leaves, spec = tree_flatten(result)
        tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        main = next((i for i in tensors if leaves[i].is_floating_point()), None)
        trainable = any(storage.requires_grad for storage in self._storage_params.values())
        if trainable and main is not None and not is_new(leaves[main]):
            # This rank used no trainable weight. Another may have, and will wait for this one.
            leaves[main] = leaves[main] + leaves[main].new_zeros(()).requires_grad_()
            result = tree_unflatten(leaves, spec)
        for index in tensors:
            if is_new(leaves[index]):
                leaves[index].register_hook(lambda _: self._begin_backward())
        return result

    def _begin_backward(self) -> None:
        """Collective: open the Block for the backward pass, by gathering its weights again."""
        if self._ready:
            return
        # Autograd runs nodes in reverse order of creation, so the previous Block is done.
        self._end_backward()
        self._context = self._backward_block_ctx = BlockContext(self, self._dtypes)
        self._used = [False] * len(self._param_info)
        with _outside_autograd(), self._opening():
            self._context.enter(requires_grad=True)
        self._in_backward.append(self)
        queue_callback(self._finish_backward)

    @classmethod
    def _finish_backward(cls) -> None:
        cls._end_backward()
        # The gradients are reduced on BMTrain's own stream, and the caller may read them next.
        communicator.compute_wait_load_stream()

    @classmethod
    def _end_backward(cls) -> None:
        """Collective: reduce the gradients of the Block that is open, and free its weights."""
        while cls._in_backward:
            block = cls._in_backward[-1]
            with _outside_autograd(), block._closing(block._used):
                cls._in_backward.pop().release(0)

    @classmethod
    def abandon_backward(cls) -> None:
        """Close the Block that a failed backward pass left open, without reducing its gradients."""
        while cls._in_backward:
            block = cls._in_backward.pop()
            parameters = [info["parameter"] for info in block._param_info]
            for parameter in parameters:
                parameter.grad = None
            with _outside_autograd(), block._closing():
                block._context.exit()
            # What earlier passes had accumulated was out of the reach of zero_grad().
            for parameter in parameters:
                parameter.grad = None

    def _make_grad_hook(self, index: int, name: str, shape: torch.Size) -> Callable[..., None]:
        def hook(gradient: torch.Tensor | None) -> None:
            if gradient is not None and gradient.shape != shape:
                raise RuntimeError(
                    f"{name} was used outside the forward pass of its Block, where a rank has "
                    "only a flat shard of it. Call the layer that holds it, or convert the model "
                    "with blocks=False."
                )
            # The loss may depend on a value that the layer stored rather than returned.
            self._begin_backward()
            self._used[index] |= gradient is not None

        return hook

    def _make_pack_hook(self) -> Callable[[torch.Tensor], PackedTensor]:
        """Return a pack hook that saves a view of the gathered weights as its location only."""
        # An empty buffer has the address 0, as has an activation that stores only some tokens.
        gathered = self._context._param_tensor.items()
        buffers = {(t.data_ptr(), t.dtype): key for key, t in gathered if t.numel()}
        outer = saved_tensors_hooks()

        def pack(tensor: torch.Tensor) -> PackedTensor:
            if has_storage(tensor) and not hasattr(tensor, "__tensor_flatten__"):
                key = buffers.get((tensor.untyped_storage().data_ptr(), tensor.dtype))
                if key is not None:
                    view = tensor.size(), tensor.stride(), tensor.storage_offset()
                    return self._regather_view, (key, view)
            if outer is not None:
                return outer[1], outer[0](tensor)
            return _unpack_unmodified, (tensor.detach(), version(tensor))

        return pack

    def _regather_view(self, location: tuple[str, Any]) -> torch.Tensor:
        self._begin_backward()
        key, view = location
        return self._context._param_tensor[key].as_strided(*view)


def _assign_buffer(ref: Any) -> torch.dtype:
    """Return the dtype that a parameter is gathered in, and keep it with others of that dtype."""
    param, dtype = ref.raw, gather_dtype(ref)
    if dtype != param.dtype:
        param._group, param.grad_dtype = f"{param.group}_{dtype}", param.dtype
    return dtype


def _describe_buffer(param: Any) -> dict[str, Any]:
    """Return BMTrain's record of an empty buffer, which is sharded over the parameter's ranks."""
    return {
        "total": 0,
        "storage_type": block_layer.storage_type_cuda(param.storage_type()),
        "requires_grad": param.requires_grad,
        "group": param.group,
        "zero_comm": param._zero_comm,
    }


def _unpack(saved: PackedTensor) -> torch.Tensor:
    restore, value = saved
    return restore(value)


def _unpack_unmodified(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    # Autograd leaves this check to whoever hooks its saved tensors.
    tensor, saved_at = saved
    if version(tensor) != saved_at:
        raise RuntimeError(
            "A tensor needed for gradient computation has been modified by an inplace operation: "
            f"one of shape {tuple(tensor.shape)} is at version {version(tensor)}, not {saved_at}."
        )
    return tensor
