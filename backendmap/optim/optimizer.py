"""An ordinary torch optimizer whose step is the same on every backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn, optim

from backendmap.core import dispatch
from backendmap.core.messages import format_names
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import broadcast_
from backendmap.model import full_tensor, traversal
from backendmap.model.storage import ParamRef, to_local
from backendmap.optim import grad_sync

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

OptimizerT = TypeVar("OptimizerT", bound=optim.Optimizer)

_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


def optimizer(
    model: nn.Module,
    optimizer_class: Callable[..., OptimizerT],
    *,
    params: Iterable[Any] | None = None,
    elementwise: bool = False,
    **options: Any,
) -> OptimizerT:
    """Collective: return ``optimizer_class(params, **options)``, readied for the model's backend.

    Each ``step()`` is collective, and equals a step of one process on the mean of the
    data-parallel ranks' losses. Weights and buffers that every rank holds whole start from
    rank 0's values, as under DDP.

    Args:
        params: parameters or groups of this model, as torch takes them. The default is all.
        elementwise: vouch that an optimizer from outside torch treats each element alone, which
            it must where a backend hands it flat stretches of the weights, and after
            ``parallelize``.
    """
    runtimes = traversal.get_runtimes(model)
    hint = "Build the same model on every rank, and quantise the same values."
    with collective_check(state.world_groups(), "optimizer()", hint) as check:
        _check_is_class(optimizer_class)
        pieces = [
            (ref, ref.piece()) for ref in traversal.unique_refs(traversal.parameter_refs(model))
        ]
        for ref, piece in pieces:
            ref.check_not_meta(piece)
            if any(group.size > 1 for group in piece.axes):
                _check_has_runtime(ref)
        everything = [piece.tensor for _, piece in pieces]
        for runtime in runtimes:
            runtime.expose(model)
        made = optimizer_class(everything if params is None else params, **options)
        if not isinstance(made, optim.Optimizer):
            raise TypeError(f"Expected a torch.optim.Optimizer class, found {optimizer_class!r}.")
        held = _held(made, everything)
        trained = [(ref, piece) for ref, piece in pieces if id(piece.tensor) in held]
        flat = [ref.path for ref, piece in trained if piece.flat]
        cut = [ref.path for ref, _ in trained if ref.is_tp_sharded]
        if (flat or cut) and not elementwise:
            part = f"a flat stretch of {flat[0]}" if flat else f"a part of {cut[0]}"
            _check_elementwise(made, runtimes, part)
        if flat and not all(group["params"] for group in made.param_groups):
            raise ValueError(
                "A parameter group is empty. Each stored parameter is 1-D on this backend, so "
                "choose groups by name or by describe(layer).shapes, not by ndim or shape. "
                "Leave out a group that is meant to be empty."
            )
        weights = grad_sync.configure_grad_sync(model, runtimes)
        buffers = [(ref, ref.piece()) for ref in traversal.buffer_refs(model)]
        # The bytes of a quantised weight mean nothing without its scales, so it cannot be copied.
        quantized = {id(p.tensor): p for _, p in pieces if p._codec and state.world_groups()}
        check.must_match = (
            [(s.path, p.shape, p.dtype) for s, p in (*pieces, *buffers)],
            [
                tensor_checksum(full_tensor.gather_full_tensor(piece))
                for piece in quantized.values()
            ],
        )

    for weight in weights:
        for group in () if id(weight.parameter) in quantized else weight.copies:
            broadcast_(to_local(weight.parameter, weight.parameter), group)
    for _, piece in buffers:
        for group in () if piece.axes else state.world_groups():
            broadcast_(to_local(piece.tensor, piece.tensor), group)
    for runtime in runtimes:
        runtime.finish_step(model)
    _attach(made, model, runtimes, is_for_all=params is None)
    return made


def _check_is_class(given: object) -> None:
    is_made = isinstance(given, optim.Optimizer)
    if is_made or not callable(given):
        found, name = ("an instance", type(given).__name__) if is_made else (repr(given), "AdamW")
        raise TypeError(
            f"Expected an optimizer's class, found {found:.60}. Pass the class and its options, "
            f"as in optimizer(model, {name}, lr=1e-3)."
        )


def _held(made: optim.Optimizer, parameters: Iterable[torch.Tensor]) -> set[int]:
    held = {id(p) for group in made.param_groups for p in group["params"]}
    strangers = held - {id(p) for p in parameters}
    if strangers:
        raise ValueError(
            f"{len(strangers)} of the optimizer's parameters are not in the model. Make the "
            "optimizer after convert() or any other sharding, from the model's own parameters."
        )
    return held


def _check_has_runtime(ref: ParamRef) -> None:
    # Without one, the ranks' pieces would be taken for copies, and overwritten with rank 0's.
    backend, _ = ref.backend_and_piece()
    if dispatch.get_component(backend, "runtime") is None:
        raise NotImplementedError(
            f"Backend {backend!r} splits {ref.path}, but has no runtime to say how it trains. "
            'Its plugin must declare one, such as runtime="backendmap.plugin.Runtime".'
        )


def _check_elementwise(made: optim.Optimizer, runtimes: list[Runtime], part: str) -> None:
    own = (cls for runtime in runtimes for cls in runtime.elementwise_optimizers)
    if not isinstance(made, (*_ELEMENTWISE, *own)):
        raise ValueError(
            f"{type(made).__name__} may depend on a weight's shape or norm, but each rank holds "
            f"only {part}. Use an optimizer such as AdamW, or pass "
            "elementwise=True if this one treats each element alone."
        )


def _warn_of_latecomers(weights: list[grad_sync.SyncedParam], held: set[int]) -> None:
    late = [
        w.ref.path for w in weights if w.parameter.requires_grad and id(w.parameter) not in held
    ]
    if late:
        warnings.warn(
            f"This optimizer does not train {format_names(late)}, which the model has gained since. "
            "Make the optimizer after adding an adapter, or say what it trains with params=.",
            stacklevel=2,
        )


def _attach(
    made: optim.Optimizer, model: nn.Module, runtimes: list[Runtime], *, is_for_all: bool
) -> None:
    def finish_backward() -> None:
        weights = grad_sync.sync_gradients(model, runtimes)
        held = _held(made, (weight.parameter for weight in weights))
        if is_for_all and len(held) < len(weights):
            _warn_of_latecomers(weights, held)

    def before(_: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            finish_backward()
            return None

        def mean_closure() -> Any:
            loss = closure()
            finish_backward()
            # A line search must take the same turns on every rank.
            return None if loss is None else state.average(loss)

        if len(args) > 1:
            return (args[0], mean_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": mean_closure}

    def after(*_: Any) -> None:
        for runtime in runtimes:
            runtime.finish_step(model)

    made.register_step_pre_hook(before)
    made.register_step_post_hook(after)
