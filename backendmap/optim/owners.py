"""The step of an optimizer that needs full matrices: each is updated by one rank, its owner.

The owner keeps the matrix's state, under the optimizer's own parameter. The shards of the weight
and of its gradient go to it, the optimizer's class updates the full weight, and the shards return.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from backendmap.distributed import state
from backendmap.distributed.collectives import all_gather_bytes
from backendmap.distributed.consensus import all_reduce_max, collective_check
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.process_group import Group
from backendmap.model import full_tensor, pp_shards, shard_info, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.piece import Piece
from backendmap.model.sharded_param import ShardedTensor
from backendmap.model.storage import ParamRef
from backendmap.optim import owner_plan, per_parameter
from backendmap.optim.owner_plan import Round, Transfer

Step = Callable[[optim.Optimizer], object]

_ACTION = "an optimizer's step()"
_HINT = "Give it the same parameters, in the same order, on every rank."
_owners: weakref.WeakKeyDictionary[optim.Optimizer, Owners] = weakref.WeakKeyDictionary()


def assign_owners(instance: optim.Optimizer, model: nn.Module | None = None) -> Owners | None:
    """Give an owner to each parameter that needs one and has none yet. Does not communicate.

    Those are the parameters of ``model``, now and in later steps, and any that is marked as a
    shard. Returns None if the optimizer has no use for owners.
    """
    if instance not in _owners:
        is_needed = model is not None or any(
            isinstance(p, ShardedTensor) for p in _params(instance)
        )
        if not (is_needed and per_parameter.is_per_parameter(instance)):
            return None
        _owners[instance] = Owners(instance)
        keep_hooks_last()
    _owners[instance].assign(instance, model)
    return _owners[instance]


def has_owners(instance: optim.Optimizer) -> bool:
    return instance in _owners


@cache
def keep_hooks_last() -> None:
    """Have each `Owners` run after the optimizer's other hooks, which may change the gradients."""

    def register_again(instance: optim.Optimizer, *_: object) -> None:
        if instance in _owners:
            _owners[instance].register_hook(instance)

    register_optimizer_step_pre_hook(register_again)


def _params(instance: optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in instance.param_groups for param in group["params"]]


def _control_groups() -> list[Group]:
    return [world_control_group()] if state.world_groups() else []


class Owners:
    """Which rank updates each parameter of one optimizer. Each rank updates any other itself."""

    def __init__(self, instance: optim.Optimizer) -> None:
        self._model: nn.Module | None = None
        # By the id of a parameter, which `_seen` keeps alive.
        self._seen: dict[int, torch.Tensor] = {}
        self._refs: dict[int, ParamRef] = {}
        self._ranks: dict[int, int] = {}
        # Frozen parameters are balanced apart, since they may or may not be thawed.
        self._loads = {is_trained: [0] * state.world_size() for is_trained in (True, False)}
        self._plan: tuple[object, list[Round]] = None, []
        self._hook: RemovableHandle = instance.register_step_pre_hook(self._before_step)

    def rank_of(self, param: torch.Tensor) -> int | None:
        """Return the rank that owns a parameter, or None if each rank updates it."""
        return self._ranks.get(id(param))

    def register_hook(self, instance: optim.Optimizer) -> None:
        self._hook.remove()
        self._hook = instance.register_step_pre_hook(self._before_step)

    def assign(self, instance: optim.Optimizer, model: nn.Module | None = None) -> None:
        if model is not None:
            self._model, self._seen = model, {key: self._seen[key] for key in self._ranks}
        new = {id(param): param for param in _params(instance) if id(param) not in self._seen}
        self._seen |= new
        marked = (param for param in new.values() if isinstance(param, ShardedTensor))
        refs = [shard_info.get_info(param).ref for param in marked]
        refs += traversal.parameter_refs(self._model) if new and self._model is not None else []
        found = {
            id(piece.tensor): (ref, piece) for ref in refs if not (piece := ref.piece())._codec
        }
        known = [key for key in new if key in found]
        self._refs |= {key: found[key][0] for key in known}
        for is_trained, loads in self._loads.items():
            alike = (key for key in known if new[key].requires_grad == is_trained)
            costs = {key: per_parameter.step_cost(instance, found[key][1].shape) for key in alike}
            self._ranks |= owner_plan.balance(
                costs, loads, lambda key: pp_shards.get_holders(self._refs[key])
            )

    def drop_foreign_state(self, instance: optim.Optimizer) -> None:
        """Free the state of the parameters that other ranks own."""
        for param in self._with_foreign_state(instance):
            del instance.state[param]

    def _with_foreign_state(self, instance: optim.Optimizer) -> list[torch.Tensor]:
        return [
            param
            for param, values in instance.state.items()
            if self.rank_of(param) not in (None, state.rank())
            and any(getattr(value, "ndim", 0) for value in values.values())
        ]

    def check_state(self, instance: optim.Optimizer) -> None:
        """Raise if this rank was given another rank's ``state_dict()``, and not a complete one."""
        for foreign in self._with_foreign_state(instance)[:1]:
            for param in _params(instance):
                is_own = self.rank_of(param) == state.rank() and param.grad is not None
                if is_own and not instance.state.get(param):
                    raise ValueError(
                        f"This {type(instance).__name__} lacks the state of "
                        f"{self._refs[id(param)].path}, and has that of "
                        f"{self._refs[id(foreign)].path}, which another rank updates. A rank's "
                        "state_dict() has only its own matrices. Use checkpoint.save() and load()."
                    )

    def _before_step(self, instance: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Collective: take the step, and leave to ``step`` itself a copy with no parameters."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = None if closure is None else closure()

        def with_closure(target: optim.Optimizer, closure: Any) -> tuple[Any, dict[str, Any]]:
            if len(args) > 1:
                return (target, closure, *args[2:]), kwargs
            return (target,), kwargs | {"closure": closure} if "closure" in kwargs else kwargs

        def step(target: optim.Optimizer) -> None:
            step_args, step_kwargs = with_closure(target, None)
            # Without torch's wrapper, which runs the global hooks.
            vars(type(instance).step)["__wrapped__"](*step_args, **step_kwargs)

        with torch.no_grad():
            self._step(instance, step)
        idle = per_parameter.copy_with_params(instance, {})
        return with_closure(idle, closure and (lambda: loss))

    def _step(self, instance: optim.Optimizer, step: Step) -> None:
        groups = _control_groups()
        with collective_check(groups, _ACTION, _HINT) as check:
            self.assign(instance)
            self.check_state(instance)
            params = {id(param): param for param in _params(instance)}
            owned = [key for key in params if key in self._ranks]
            check.must_match = [(self._refs[key].path, self._ranks[key]) for key in owned]
            # An empty shard does not tell whether its parameter was used.
            has_grad = [
                params[key].grad is not None
                and bool(owner_plan.local_views(self._refs[key].piece()))
                for key in owned
            ]
        self.drop_foreign_state(instance)
        is_used = all_reduce_max(groups, [*map(int, has_grad), 0])
        pieces = {k: self._refs[k].piece() for k, used in zip(owned, is_used, strict=False) if used}
        layout = [(key, piece.dtype, piece.axes) for key, piece in pieces.items()]
        if layout != self._plan[0]:
            with collective_check(groups, _ACTION, _HINT):
                rounds = owner_plan.plan_rounds(pieces, self._ranks)
            self._plan = layout, rounds

        errors: list[Exception] = []

        def update(tensors: dict[int, torch.Tensor], *, is_last: bool = False) -> None:
            try:
                if not errors and (tensors or is_last):
                    per_parameter.step_params(instance, tensors, step, is_last=is_last)
            except Exception as error:  # The other ranks are waiting for their shards.
                errors.append(error)

        for each in self._plan[1]:
            _run_round(each, pieces, update)
        update({key: p for key, p in params.items() if key not in self._ranks}, is_last=True)
        with collective_check(groups, _ACTION, _HINT):
            for error in errors:
                raise error
        self._share_scalars(instance, groups)

    def _share_scalars(self, instance: optim.Optimizer, groups: list[Group]) -> None:
        """Collective: give every rank the numbers that a library's scheduler reads in the state."""
        read = (p for each in get_integrations() for p in each.params_read_by_scheduler(instance))
        params = [param for param in read if id(param) in self._ranks]
        for group in groups if params else ():
            own = [
                {
                    key: value.item() if isinstance(value, torch.Tensor) else value
                    for key, value in instance.state.get(param, {}).items()
                    if self.rank_of(param) == group.rank and not getattr(value, "ndim", 0)
                }
                for param in params
            ]
            by_rank = all_gather_bytes(json.dumps(own).encode(), group)
            for index, param in enumerate(params):
                if (owner := self._ranks[id(param)]) != group.rank:
                    instance.state[param] = json.loads(by_rank[owner])[index]


def _run_round(
    plan: Round, pieces: dict[int, Piece], update: Callable[[dict[int, torch.Tensor]], None]
) -> None:
    """Collective: gather this rank's matrices of a round, update them, and return their shards."""
    full: dict[int, Any] = {}
    for key in plan.owned:
        full[key] = per_parameter.new_full_param(pieces[key], pieces[key].tensor.device)
        full[key].grad = torch.empty_like(full[key])

    def in_full(transfer: Transfer) -> torch.Tensor:
        param = full[transfer.matrix]
        return transfer.box.select(param.grad if transfer.is_grad else param)

    @cache
    def views(key: int, is_grad: bool) -> dict[Any, torch.Tensor]:
        piece = pieces[key]
        if is_grad:
            grad = piece.tensor.grad
            values = torch.zeros_like(piece.tensor) if grad is None else grad
            piece = full_tensor.piece_like(piece, values.to_dense() if values.is_sparse else values)
        return owner_plan.local_views(piece)

    def in_shard(transfer: Transfer) -> torch.Tensor:
        return views(transfer.matrix, transfer.is_grad)[transfer.box]

    plan.gather.run(in_shard, in_full)
    update(full)
    for param in full.values():
        param.grad = None
    plan.scatter.run(in_full, in_shard)
