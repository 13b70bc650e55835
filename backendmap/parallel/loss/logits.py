"""The tensor that stands for a head's full logits, and has no memory until its values are read."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import make_wrapper_subclass, no_torch_function_subclass
from backendmap._compat.pytree import tree_map_only
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.distributed.device_mesh import control_group
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import containers, signature
from backendmap.model.shard_ops import op_names
from backendmap.parallel.loss.operands import LogitOperands
from backendmap.parallel.vocab_statistics import Statistics

# What can be done without the full logits. Each returns None for arguments that need them.
RULES: dict[Any, Callable[..., Any]] = {}

_METADATA = op_names("""
    __hash__ __len__ _base _is_view _version device dim dtype element_size get_device grad_fn
    is_complex is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mkldnn is_mps
    is_mtia is_nested is_quantized is_sparse is_xpu itemsize layout ndim ndimension nelement numel
    output_nr requires_grad shape size
""")
_ALL_RANKS_HINT = (
    "With loss_parallel=True the logits are computed where they are used, by all ranks of a "
    "replica together. Use them on every rank, or call logits = logits.data on every rank first, "
    "which gathers them."
)


@dataclass(eq=False)
class ModelCalls:
    """The hooks on one model. Within its call, the logits compute with the head's own weight.

    Attributes:
        is_requested: whether `parallelize` was given the option.
        is_in_trainer: whether a trainer, which uses only the loss, has turned it on for one step.
        made: the logits of the running call; None between the calls.
    """

    dims: ParallelDims
    vocab_size: int
    is_requested: bool
    is_in_trainer: bool = False
    made: list[weakref.ref[LazyLogits]] | None = None

    @property
    def is_lazy(self) -> bool:
        return self.is_requested or self.is_in_trainer

    def before(self, *_: object) -> None:
        if self.is_lazy:
            self.made = []

    def after(self, module: object, args: object, output: Any) -> Any:
        return None if self.made is None else self._finish_call(output)

    @dynamo_disable
    def _finish_call(self, output: Any) -> Any:
        alive, self.made = [reference() for reference in self.made or ()], None
        if self.is_requested and not alive:
            self._warn_if_built(output)
        for logits in alive:
            if logits is not None:
                logits.copy_operands()

        return containers.map_tensors(LazyLogits.as_output, output, LazyLogits)

    def _warn_if_built(self, output: Any) -> None:
        tensors = signature.tensors_in(output)
        if any(t.requires_grad and t.shape[-1:] == (self.vocab_size,) for t in tensors):
            warnings.warn(
                "The model computes its logits without calling its head, so they are built in "
                "full. Its numbers are right, but loss_parallel=True saves no memory.",
                stacklevel=1,
            )

    def check_same_use(self, name: str, shape: tuple[int, ...] = ()) -> None:
        """Collective, between the hosts: raise unless all ranks have come to this use."""
        group = control_group(self.dims.group("cp", "tp"), self.dims.ranks("cp", "tp"))
        call = CollectiveCall(f"{name}() on the logits", shape)
        try:
            if group.size > 1:
                compare_calls([group], call, _ALL_RANKS_HINT, order_hint=_ALL_RANKS_HINT)
        except RuntimeError as error:  # The others may have ended, or wait in another group.
            message = f"This rank was waiting for {call.action}. {_ALL_RANKS_HINT} {error}"
            raise type(error)(message) from None


class LazyLogits(Tensor):
    """Has the shape of the logits in one process, and gives their values on every rank.

    `RULES` has what can be done with the operands alone. Any other operation gathers the logits,
    once, and from then on this tensor stands for the gathered one.

    Attributes:
        tokens: the number of the token at each position. It lacks the vocabulary's dimension.
        vocab_dim: that dimension.
        viewed: for a view, the logits that it is a view of, and the function that takes it.
    """

    calls: ModelCalls
    tokens: Tensor
    vocab_dim: int
    viewed: tuple[LazyLogits, Callable[[Tensor], Tensor]] | None = None
    _operands: LogitOperands | None = None
    _full: Tensor | None = None
    _is_bypassed: bool = False

    @staticmethod
    def of(
        operands: LogitOperands, calls: ModelCalls, tokens: Tensor, dim: int, dtype: torch.dtype
    ) -> LazyLogits:
        """Return new logits, which are no view of any others."""
        shape = *tokens.shape[:dim], operands.vocab.size, *tokens.shape[dim:]
        logits, *tensors = _Join.apply(shape, dtype, *operands.tensors)
        logits.calls, logits.tokens, logits.vocab_dim = calls, tokens.contiguous(), dim
        logits.operands = operands.with_tensors(tensors)
        if calls.made is not None:
            calls.made.append(weakref.ref(logits))
        return logits

    def derive(self, operands: LogitOperands, dtype: torch.dtype | None = None) -> LazyLogits:
        """Return new logits of the same shape."""
        return self.of(operands, self.calls, self.tokens, self.vocab_dim, dtype or self.dtype)

    def make_view(self, tokens: Tensor, dim: int, take: Callable[[Tensor], Tensor]) -> LazyLogits:
        """Return a view. ``take`` makes it of the gathered logits, so that writes are shared."""
        view = self.of(self.operands, self.calls, tokens, dim, self.dtype)
        view.tokens, view.viewed, view._operands = tokens, (self, take), None
        return view

    def as_output(self) -> Tensor:
        """Return what a model's call gives out, on whose node a backend may put a hook."""
        if self.is_gathered and (self.viewed or not self._is_bypassed):
            return self.full_tensor("forward")
        if not self.viewed:
            return self
        # No gradient passes the node of a view.
        output = self.derive(self.operands)
        output._is_bypassed = self._is_bypassed
        return output

    @property
    def operands(self) -> LogitOperands:
        operands = self.viewed[0].operands if self.viewed else self._operands
        assert operands is not None
        is_detached = self.viewed and not self.requires_grad
        return operands.map_tensors(Tensor.detach) if is_detached else operands

    @operands.setter
    def operands(self, operands: LogitOperands) -> None:
        self._operands = operands

    @property
    def is_gathered(self) -> bool:
        return self.viewed[0].is_gathered if self.viewed else self._full is not None

    def copy_operands(self) -> None:
        """Keep the logits' values, whatever happens to the model's weights from now on."""
        if self._operands is not None:
            with torch.set_grad_enabled(self.requires_grad):
                self._operands = self._operands.copy()

    def statistics(
        self, name: str, targets: Tensor | None = None, *, with_sum: bool = False
    ) -> Statistics:
        """Collective: reduce over the vocabulary, for the function of this name."""
        self.calls.check_same_use(name, tuple(self.shape))
        # Or a rank that starts its backward pass would not hear of another's use of the logits.
        in_backward = partial(self.calls.check_same_use, "backward")
        return self.operands.statistics(self.tokens, targets, with_sum, in_backward)

    def full_tensor(self, name: str) -> Tensor:
        """Collective, the first time: return the full logits, for the function of this name."""
        if self._full is None:
            # A metric may come first, and then the loss.
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                viewed = self.viewed
                self._full = (
                    viewed[1](viewed[0].full_tensor(name)) if viewed else self._compute(name)
                )
            self._operands = None
        return self._full

    def _compute(self, name: str) -> Tensor:
        self.calls.check_same_use(name, tuple(self.shape))
        if self.calls.is_requested and self.calls.made is not None and self.requires_grad:
            warnings.warn(
                f"The model calls {name}() on its logits, which needs them in full. Its numbers "
                "are right, but loss_parallel=True saves no memory.",
                stacklevel=1,
            )
        rows = self.operands.gather(self.dtype)
        rows = rows if self.is_whole else rows[self.tokens.flatten()]
        full = rows.view(*self.tokens.shape, rows.shape[1]).movedim(-1, self.vocab_dim)
        return full.contiguous()

    @property
    def is_whole(self) -> bool:
        """Whether these are the logits of all tokens, arranged as the head gave them."""
        return self.tokens is self.operands.tokens

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        # Not collective, since a log or a debugger prints on one rank.
        if self.is_gathered:
            return repr(self.full_tensor("repr"))
        return f"LazyLogits(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def as_subclass(self, cls: Any) -> Any:
        # torch does not pass this one to __torch_function__.
        return self.full_tensor("as_subclass").as_subclass(cls)

    def __format__(self, _: str) -> str:
        return repr(self)

    @classmethod
    @dynamo_disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_query = name in _METADATA or (name == "__get__" and func.__self__.__name__ in _METADATA)
        if is_query or (name == "register_hook" and _is_called_by_fsdp()):
            with no_torch_function_subclass():
                return func(*args, **kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, LazyLogits)]
        # A Function's result would keep operands that its backward pass never reaches.
        needs_values = in_custom_function() or any(each.is_gathered for each in given)
        rule = None if needs_values else RULES.get(func)
        if rule is not None and (result := rule(func, *args, **kwargs)) is not None:
            results = result if isinstance(result, tuple) else (result,)
            for each in given:
                each._is_bypassed |= any(_has_own_gradient(r, each) for r in results)
            return result
        wanted = signature.tensors_in(_gradients_wanted(func, args, kwargs))
        if any(isinstance(each, LazyLogits) and each._is_bypassed for each in wanted):
            raise NotImplementedError(
                f"With loss_parallel=True no gradient of the logits is built, so {name}() would "
                "miss that of their earlier uses. Call logits.retain_grad() before you use them, "
                "or leave out loss_parallel."
            )
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        args, kwargs = tree_map_only(
            LazyLogits, lambda each: each.full_tensor(name), (args, kwargs)
        )
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        _refuse(str(func))


class _Join(torch.autograd.Function):
    """Makes the logits and their operands outputs of one node.

    So a hook on the logits, by which a backend starts its backward pass, runs before a gradient
    leaves any of the operands.
    """

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, *tensors: Any) -> Any:
        options = {"strides": [0] * len(shape), "dtype": dtype, "device": tensors[0].device}
        logits = make_wrapper_subclass(LazyLogits, shape, **options)
        aliases = [t if t is None else t.detach() for t in tensors]
        pairs = zip(aliases, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(t for t, needs in pairs if t is not None and not needs))
        ctx.set_materialize_grads(False)
        return logits, *aliases

    @staticmethod
    def backward(ctx: Any, for_logits: Tensor | None, *gradients: Any) -> Any:
        if for_logits is not None:
            _refuse("an autograd.Function")
        return None, None, *gradients


def _has_own_gradient(result: Any, operand: LazyLogits) -> bool:
    return result is not operand and getattr(result, "requires_grad", False)


def _gradients_wanted(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the tensors whose gradients a call asks for."""
    if func is torch.autograd.grad:
        return args[1]
    if func is torch.autograd.backward:
        return kwargs.get("inputs")
    return args[0] if func in (Tensor.register_hook, Tensor.retain_grad) else None


def _is_called_by_fsdp() -> bool:
    frame: Any = sys._getframe(2)
    # A mode, such as that of forward_backward, may lie between FSDP2 and the logits.
    while (module := frame.f_globals.get("__name__", "")).startswith("torch.") or (
        frame.f_code.co_name == "__torch_function__"
    ):
        if module.startswith("torch.distributed."):
            return True
        frame = frame.f_back
    return False


def _refuse(use: str) -> NoReturn:
    raise NotImplementedError(
        f"With loss_parallel=True the logits are computed where they are used, and {use} hides "
        "that use. Pass it logits.as_subclass(torch.Tensor), which gathers them, or leave out "
        "loss_parallel."
    )


def gather_logits(tensor: Tensor) -> Tensor:
    """Collective for lazy logits: return them in full. Any other tensor is returned as it is."""
    return tensor.full_tensor("gather") if isinstance(tensor, LazyLogits) else tensor
