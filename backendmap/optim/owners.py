"""The step of an optimizer that needs full matrices: each is updated by one rank, its owner.

The owner keeps the matrix's state, under the optimizer's own parameter. The shards of the weight
and of its gradient go to it, the optimizer's class updates the full weight, and the shards return.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from functools import cache
from itertools import compress
from math import prod
from typing import Any

import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from backendmap.distributed import state
from backendmap.distributed.collectives import all_gather_bytes
from backendmap.distributed.consensus import all_reduce_max, collective_check
from backendmap.distributed.device_mesh import get_group, world_control_group
from backendmap.distributed.process_group import Group, SingleRankGroup
from backendmap.distributed.resharding import Parts, Resharding, reshard
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, pp_shards, shard_info, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.piece import Piece
from backendmap.model.sharded_param import ShardedTensor
from backendmap.model.storage import ParamRef
from backendmap.optim import owner_plan, per_parameter
from backendmap.optim.step_arguments import get_closure, list_params, replace_closure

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
        is_marked = (isinstance(param, ShardedTensor) for param in list_params(instance))
        is_needed = model is not None or any(is_marked)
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
        self._plan: tuple[object, list[_Round]] = None, []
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
        new = {id(p): p for p in list_params(instance) if id(p) not in self._seen}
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
            for param in list_params(instance):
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
        closure = get_closure(args, kwargs)
        with torch.enable_grad():
            loss = None if closure is None else closure()

        def step(target: optim.Optimizer) -> None:
            step_args, step_kwargs = replace_closure((target, *args[1:]), kwargs, None)
            # Without torch's wrapper, which runs the global hooks.
            vars(type(instance).step)["__wrapped__"](*step_args, **step_kwargs)

        with torch.no_grad():
            self._step(instance, step)
        idle = per_parameter.copy_with_params(instance, {})
        return replace_closure((idle, *args[1:]), kwargs, closure and (lambda: loss))

    def _step(self, instance: optim.Optimizer, step: Step) -> None:
        groups = _control_groups()
        with collective_check(groups, _ACTION, _HINT) as check:
            self.assign(instance)
            self.check_state(instance)
            params = {id(param): param for param in list_params(instance)}
            owned = [key for key in params if key in self._ranks]
            check.must_match = [(self._refs[key].path, self._ranks[key]) for key in owned]
            pieces = {key: self._refs[key].piece() for key in owned}
            # An empty shard does not tell whether its parameter was used.
            has_grad = [params[k].grad is not None and bool(_held_parts(pieces[k])) for k in owned]
        self.drop_foreign_state(instance)
        is_used = all_reduce_max(groups, [*map(int, has_grad), 0])
        pieces = dict(compress(pieces.items(), is_used))
        layout = [(key, piece.dtype, piece.axes) for key, piece in pieces.items()]
        if layout != self._plan[0]:
            sizes = {key: prod(each.shape) * each.dtype.itemsize for key, each in pieces.items()}
            rounds = owner_plan.plan_rounds(sizes, self._ranks)
            self._plan = layout, [_Round({k: self._ranks[k] for k in keys}) for keys in rounds]

        errors: list[Exception] = []

        def update(tensors: dict[int, torch.Tensor], *, is_last: bool = False) -> None:
            try:
                if not errors and (tensors or is_last):
                    per_parameter.step_params(instance, tensors, step, is_last=is_last)
            except Exception as error:  # The other ranks are waiting for their shards.
                errors.append(error)

        for each in self._plan[1]:
            each.run(pieces, update)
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


class _Round:
    """The matrices that their owners, given by each one's key, update at the same time."""

    def __init__(self, owners: dict[int, int]) -> None:
        self._owners = owners
        self._gather_plans: dict[object, Any] = {}
        self._scatter_plans: dict[object, Any] = {}

    def run(
        self, pieces: dict[int, Piece], update: Callable[[dict[int, torch.Tensor]], None]
    ) -> None:
        """Collective: gather this rank's matrices, update them, and return their shards."""
        full: dict[int, Any] = {
            key: per_parameter.new_full_param(pieces[key], pieces[key].tensor.device)
            for key, owner in self._owners.items()
            if owner == state.rank()
        }
        _exchange(self._describe_gathers(pieces, full), self._gather_plans)
        update(full)
        for param in full.values():
            param.grad = None
        scatters = [
            Resharding(piece.shape, piece.dtype, _as_full(full.get(key)), _held_parts(piece))
            for key, piece in ((key, pieces[key]) for key in self._owners)
        ]
        _exchange(scatters, self._scatter_plans)

    def _describe_gathers(self, pieces: dict[int, Piece], full: dict[int, Any]) -> list[Resharding]:
        gathers = []
        for key in self._owners:
            piece, param = pieces[key], full.get(key)
            grad = piece.tensor.grad
            grad = torch.zeros_like(piece.tensor) if grad is None else grad
            gradient = full_tensor.piece_like(piece, grad.to_dense() if grad.is_sparse else grad)
            if param is not None:
                param.grad = torch.empty_like(param)
            for source, target in ((piece, param), (gradient, getattr(param, "grad", None))):
                sources = full_tensor.as_parts(source.parts)
                gathers.append(Resharding(piece.shape, piece.dtype, sources, _as_full(target)))
        return gathers


def _held_parts(piece: Piece) -> Parts:
    return full_tensor.as_parts((*piece.parts, *piece._copies))


def _as_full(tensor: torch.Tensor | None) -> Parts:
    return [] if tensor is None else [(Box.full(tensor.shape), tensor.detach())]


def _exchange(tensors: list[Resharding], plans: dict[object, Any]) -> None:
    """Collective: copy the tensors in all-to-alls of all ranks."""
    ranks, device = tuple(range(state.world_size())), state.device()
    group = get_group(ranks, device) if len(ranks) > 1 else SingleRankGroup(device)
    reshard(tensors, group, 2 * owner_plan.BUCKET_BYTES, plans)
