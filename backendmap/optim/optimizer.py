"""An ordinary torch optimizer whose step is the same on every backend."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn, optim

from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.foreach import allow_mixed_lists
from backendmap.core import dispatch
from backendmap.core.messages import format_names
from backendmap.distributed import exec_order, state
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.model import adapter_state, full_tensor, module_state, pp_shards, traversal
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, to_local
from backendmap.optim import grad_sync, owners
from backendmap.optim.per_parameter import (
    build_with_full_shapes,
    declared,
    is_per_parameter,
    is_per_parameter_class,
)
from backendmap.optim.step_arguments import get_closure, list_params, replace_closure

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
_runtimes: weakref.WeakKeyDictionary[optim.Optimizer, list[Runtime]] = weakref.WeakKeyDictionary()


def optimizer(
    model: nn.Module,
    optimizer_class: Callable[..., OptimizerT],
    *,
    params: Iterable[Any] | None = None,
    elementwise: bool = False,
    per_parameter: bool = False,
    **options: Any,
) -> OptimizerT:
    """Collective: return ``optimizer_class(params, **options)``, set up for the model's backend.

    Each ``step()`` is collective, and equals a step of one process on the mean of the
    data-parallel ranks' losses. Replicated weights and buffers start from rank 0's values, as
    under DDP.

    Args:
        model: the model, after any conversion, sharding and adapters.
        optimizer_class: a ``torch.optim.Optimizer`` class, or a function that builds an optimizer.
        params: parameters or groups of this model, as torch takes them. The default is all.
        elementwise: assume that an optimizer from outside torch updates each element
            independently, and give it shards.
        per_parameter: assume that it updates each parameter independently, without communication,
            and give each parameter in full to one rank. That is the default for Muon, Adafactor and
            bitsandbytes' optimizers. On a backend with flat shards, and under tensor parallelism,
            an optimizer must be of one of these two kinds.
        **options: passed to ``optimizer_class``, such as ``lr``.

    Returns:
        The optimizer, with hooks on its ``step``.

    Raises:
        TypeError: ``optimizer_class`` is an instance, or does not build an optimizer.
        ValueError: a parameter is on the meta device or not in the model; the optimizer is of
            neither kind but would get shards; a parameter group is empty on a backend with flat
            shards; or the ranks passed different models.
        NotImplementedError: a backend shards a weight, and does not say how it trains; or an
            optimizer that needs full tensors makes its state in its constructor.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model = torch.nn.Linear(1, 1, bias=False)
        bm.write(model, "weight", torch.ones(1, 1))
        optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.25)
        model(torch.tensor([2.0])).backward()
        optimizer.step()
        assert model.weight.item() == 0.5
        ```
    """

    def build(pieces: list[Piece]) -> OptimizerT:
        _check_is_class(optimizer_class)
        given = [piece.tensor for piece in pieces] if params is None else params
        if elementwise and per_parameter:
            raise ValueError("Pass elementwise=True or per_parameter=True, not both.")
        if per_parameter or (is_per_parameter_class(optimizer_class) and not elementwise):
            instance = build_with_full_shapes(partial(optimizer_class, **options), given, pieces)
        else:
            instance = optimizer_class(given, **options)
        if not isinstance(instance, optim.Optimizer):
            raise TypeError(f"Expected a torch.optim.Optimizer class, found {optimizer_class!r}.")
        if per_parameter and isinstance(instance, optim.LBFGS):
            raise ValueError("LBFGS updates all parameters together. Leave out per_parameter=True.")
        if elementwise or per_parameter:
            declared[instance] = per_parameter
        return instance

    return _set_up(model, build, covers_all_params=params is None)


def adopt_optimizer(model: nn.Module, instance: OptimizerT) -> OptimizerT:
    """Collective: do for an optimizer that is already built what `optimizer` does, and return it.

    One that is set up already is returned as it is, without communication.
    """

    def check(_: list[Piece]) -> OptimizerT:
        if not isinstance(instance, optim.Optimizer):
            raise TypeError(f"Expected a torch.optim.Optimizer, found {type(instance).__name__}.")
        if is_per_parameter(instance):
            declared[instance] = True  # A trainer saves it with a checkpoint.
        return instance

    return instance if instance in _runtimes else _set_up(model, check, covers_all_params=False)


def find_model(instance: optim.Optimizer, models: Iterable[nn.Module]) -> nn.Module:
    """Return the model that an optimizer trains, or a ``ModuleList`` if it trains several."""
    trained = set(map(id, list_params(instance)))
    found = [
        model
        for model in models
        if any(id(ref.raw) in trained for ref in traversal.parameter_refs(model))
    ]
    if not found:
        raise ValueError(
            f"The parameters of this {type(instance).__name__} are in none of the models. Pass "
            "its model with it, or before it."
        )
    return found[0] if len(found) == 1 else nn.ModuleList(found)


def _set_up(
    model: nn.Module, build: Callable[[list[Piece]], OptimizerT], *, covers_all_params: bool
) -> OptimizerT:
    """Collective: build an optimizer, given the model's pieces, and ready both for its steps."""
    runtimes = traversal.get_runtimes(model)
    hint = "Build the same model on every rank, and quantise the same values."
    with collective_check(state.world_groups(), "optimizer()", hint) as check:
        pieces = [
            (ref, ref.piece()) for ref in traversal.unique_refs(traversal.parameter_refs(model))
        ]
        for ref, piece in pieces:
            ref.check_not_meta(piece)
            if piece._is_sharded:
                _check_has_runtime(ref)
        all_params = [piece.tensor for _, piece in pieces]
        for runtime in runtimes:
            runtime.expose(model)
        instance = build([piece for _, piece in pieces])
        optimized_ids = _get_optimized_ids(instance, all_params)
        trained = [(ref, piece) for ref, piece in pieces if id(piece.tensor) in optimized_ids]
        flat = [ref.path for ref, piece in trained if piece.flat]
        tp_sharded = [
            ref.path for ref, _ in trained if ref.is_tp_sharded or pp_shards.is_staged(ref)
        ]
        takes_shards = is_elementwise(instance, runtimes) or is_per_parameter(instance)
        if (flat or tp_sharded) and not takes_shards:
            shard = f"a flat shard of {flat[0]}" if flat else f"a shard of {tp_sharded[0]}"
            raise ValueError(describe_shard_error(instance, shard))
        if flat and not all(group["params"] for group in instance.param_groups):
            raise ValueError(
                "A parameter group is empty. Each stored parameter is 1-D on this backend, so "
                "choose groups by name or by describe(layer).shapes, not by ndim or shape. "
                "Leave out a group that is meant to be empty."
            )
        synced = grad_sync.configure_grad_sync(model, runtimes)
        buffers = [(ref, ref.piece()) for ref in traversal.buffer_refs(model)]
        # The bytes of a quantised weight mean nothing without its scales, so it cannot be copied.
        quantized = {id(p.tensor): p for _, p in pieces if p._codec and state.world_groups()}
        check.must_match = (
            [(r.path, p.shape, p.dtype) for r, p in (*pieces, *buffers)],
            [
                tensor_checksum(full_tensor.gather_full_tensor(piece))
                for piece in quantized.values()
            ],
        )

    for param in synced:
        for group in () if id(param.parameter) in quantized else param.replica_groups:
            broadcast_(to_local(param.parameter, param.parameter), group)
    for ref, piece in buffers:
        for group in _get_buffer_replicas(ref, piece):
            broadcast_(to_local(piece.tensor, piece.tensor), group)
    for runtime in runtimes:
        runtime.finish_step(model)
    allow_mixed_lists(all_params)
    _register_step_hooks(instance, model, runtimes, covers_all_params=covers_all_params)
    dims = module_state.get_dims(traversal.unwrap(model))
    # If every rank holds all that it trains, a program may save rank 0's ``state_dict()`` alone.
    shards = [piece.tensor for _, piece in trained if piece._is_sharded]
    if isinstance(instance, optim.Muon) and dims is None and not declared.get(instance):
        # It runs on the user's own DTensors, whose state ``torch.distributed.checkpoint`` saves.
        shards = [shard for shard in shards if not is_dtensor(shard)]
    if flat or shards or (declared.get(instance) and dims is not None and dims.size() > 1):
        owners.assign_owners(instance, model)
    if dims is None or not state.get_runtime(dims.backend)._has_units:
        for handle in grad_sync.mark_local_grads(model, runtimes):
            weakref.finalize(instance, handle.remove)
    return instance


def _get_buffer_replicas(ref: ParamRef, piece: Piece) -> tuple[Group, ...]:
    dims = module_state.get_dims(ref.layer)
    if dims is not None and pp_shards.is_staged(ref) and not ref.is_tp_sharded:
        return dims.group("tp"), dims.group("dp", "cp")
    return () if piece.axes else state.world_groups()


def _check_is_class(given: object) -> None:
    is_instance = isinstance(given, optim.Optimizer)
    if is_instance or not callable(given):
        found, name = (
            ("an instance", type(given).__name__) if is_instance else (repr(given), "AdamW")
        )
        raise TypeError(
            f"Expected an optimizer's class, found {found:.60}. Pass the class and its options, "
            f"as in optimizer(model, {name}, lr=1e-3)."
        )


def _get_optimized_ids(instance: optim.Optimizer, parameters: Iterable[torch.Tensor]) -> set[int]:
    """Return the ids of the optimizer's parameters, or raise if one is not in ``parameters``."""
    optimized_ids = set(map(id, list_params(instance)))
    foreign_ids = optimized_ids - {id(p) for p in parameters}
    if foreign_ids:
        raise ValueError(
            f"{len(foreign_ids)} of the optimizer's parameters are not in the model. Make the "
            "optimizer after convert() or any other sharding, from the model's own parameters."
        )
    return optimized_ids


def _check_has_runtime(ref: ParamRef) -> None:
    # Without one, the ranks' shards would be taken for replicas, and overwritten with rank 0's.
    backend, _ = ref.backend_and_piece()
    if dispatch.get_component(backend, "runtime") is None:
        raise NotImplementedError(
            f"Backend {backend!r} shards {ref.path}, but has no runtime to say how it trains. "
            'Its plugin must declare one, such as runtime="backendmap.plugin.Runtime".'
        )


def is_elementwise(instance: optim.Optimizer, runtimes: list[Runtime]) -> bool:
    """Whether the optimizer is known to update each element independently."""
    classes = (cls for runtime in runtimes for cls in runtime.elementwise_optimizers)
    return isinstance(instance, (*_ELEMENTWISE, *classes)) or declared.get(instance) is False


def get_state_device(key: str, param: torch.Tensor, group: dict[str, Any]) -> torch.device:
    """Return the device on which torch's optimizers expect an entry of a parameter's state."""
    is_counter = key in ("step", "mu_product") and not (
        group.get("fused") or group.get("capturable")
    )
    return torch.device("cpu") if is_counter else param.device


def describe_shard_error(instance: optim.Optimizer, shard: str) -> str:
    """Return the message for an optimizer that may need full tensors, and has shards."""
    return (
        f"{type(instance).__name__} may depend on a weight's shape or norm, but each rank holds "
        f"only {shard}. Use an optimizer such as AdamW, or pass elementwise=True to optimizer() if "
        "this one updates each element independently, or per_parameter=True if each parameter."
    )


def update_runtimes(instance: optim.Optimizer, model: nn.Module) -> None:
    """Tell an optimizer from `optimizer` that its model is now on another backend."""
    if instance in _runtimes:
        _runtimes[instance][:] = dict.fromkeys(_runtimes[instance] + traversal.get_runtimes(model))


def _warn_untracked_params(synced: list[grad_sync.SyncedParam], optimized_ids: set[int]) -> None:
    untracked = [
        param.ref.path
        for param in synced
        if param.parameter.requires_grad and id(param.parameter) not in optimized_ids
    ]
    if untracked:
        warnings.warn(
            f"This optimizer does not train {format_names(untracked)}, which the model has "
            "gained since. Make the optimizer after adding an adapter, or say what it trains "
            "with params=.",
            stacklevel=2,
        )


def _warn_bypassed_adapters(synced: list[grad_sync.SyncedParam]) -> None:
    # Code that computes with a layer's weight looks like any other read of it, until this shows.
    idle = [
        param.ref.path
        for param in synced
        if param.ref.name in adapter_state.active_parameter_names(param.ref.layer)
        and param.parameter.requires_grad
        and param.parameter.numel()
        and param.parameter.grad is None
    ]
    if idle and any(param.parameter.grad is not None for param in synced):
        warnings.warn(
            f"The first step has no gradient for {format_names(idle)}. An adapter acts only when "
            "its layer is called. If a fused kernel or loss reads that layer's weight instead, "
            "turn it off, or leave the layer out of the targets.",
            stacklevel=2,
        )


def _register_step_hooks(
    instance: optim.Optimizer, model: nn.Module, runtimes: list[Runtime], *, covers_all_params: bool
) -> None:
    is_first_step = True

    def finish_backward() -> None:
        nonlocal is_first_step
        synced = grad_sync.sync_gradients(model, runtimes)
        if is_first_step:
            is_first_step = False
            _warn_bypassed_adapters(synced)
        optimized_ids = _get_optimized_ids(instance, (param.parameter for param in synced))
        if covers_all_params and len(optimized_ids) < len(synced):
            _warn_untracked_params(synced, optimized_ids)

    def before(_: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (closure := get_closure(args, kwargs)) is None:
            finish_backward()
            return None

        def mean_closure() -> Any:
            loss = closure()
            exec_order.drop_copies()
            finish_backward()
            # A line search must take the same branches on every rank.
            return None if loss is None else state.average(loss)

        return replace_closure(args, kwargs, mean_closure)

    def after(*_: Any) -> None:
        for runtime in runtimes:
            runtime.finish_step(model)

    _runtimes[instance] = runtimes
    instance.register_step_pre_hook(before)
    instance.register_step_post_hook(after)
