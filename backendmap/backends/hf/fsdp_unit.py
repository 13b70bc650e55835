"""One FSDP2 parameter group of a parallelized model, kept in step with the other replicas'."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from backendmap._compat import fsdp_group
from backendmap.backends.hf.fsdp_precision import RoundedAllGather
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.distributed.process_group import explain_lost_contact
from backendmap.model import param_dtypes, param_state, shard_info, sharded_param
from backendmap.plugin import ParamRef, named_wrapper_chains, parameter_refs


def make_units(model: nn.Module, *, has_tp_or_pp: bool) -> list[FSDPUnit]:
    """Return a unit for each module that ``apply_fsdp`` has sharded."""
    refs = {(id(ref.layer), ref.name): ref for ref in parameter_refs(model)}
    units = [
        (FSDPRootUnit if module is model else FSDPUnit)(name, module, refs)
        for name, chain in named_wrapper_chains(model)
        for module in chain
        if isinstance(module, FSDPModule)
    ]
    for unit in units:
        for ref, param in zip(unit.refs, unit.parameters(), strict=True):
            # A DTensor takes this rank's tp shard, stage or experts for the full tensor.
            is_partial = has_tp_or_pp or ref._is_ep_sharded
            form = shard_info.Form.FLAT_SHARD if is_partial else shard_info.Form.DTENSOR
            sharded_param.mark_stored(ref, param, form)
    return units


class FSDPUnit(ShardedUnit):
    """The parameters that ``fully_shard`` took from one module."""

    communicating = staticmethod(explain_lost_contact)

    def __init__(self, name: str, module: nn.Module, refs: dict[tuple[int, str], ParamRef]) -> None:
        self._group = fsdp_group.ObservedGroup.install(module, self)
        self._has_gathered = False
        names = (next(self._group.iter_names(index)) for index in range(self._group.count()))
        super().__init__(name, [refs[id(layer), leaf] for layer, leaf in names], module)
        self._dtypes = list(map(param_dtypes.gather_dtype, self.refs))
        if self._dtypes != [param.dtype for param in self.parameters()]:
            self._round_gathers(module)

    def _round_gathers(self, module: Any) -> None:
        """Gather in half precision. With float32 weights, autograd would keep autocast's copies."""
        self._group.gather_in(self._dtypes)

    def parameters(self) -> list[torch.Tensor]:
        return [*self._group.sharded_params()]

    def is_open(self) -> bool:
        return self._group.is_unsharded

    def run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._group.run(method, args, kwargs)

    def join_all_gather(self) -> None:
        with explain_lost_contact():
            self._group.join_all_gather()

    def join_reduce(self, used: list[bool]) -> None:
        with explain_lost_contact():
            self._group.join_reduce(used)

    def after_unshard(self) -> None:
        """Called after each gather. FSDP2 uses the same gathered parameters each time."""
        if not self._has_gathered:
            self._has_gathered = True
            stored, gathered = self.parameters(), self._group.unsharded_params()
            for ref, source, param in zip(self.refs, stored, gathered, strict=True):
                vars(param).update(param_state.user_attributes(source))
                param_state.tag_as_copy(param, ref)
                sharded_param.mark_gathered(ref, param)

    def before_reshard(self) -> None:
        """Called before the gathered parameters are freed."""
        self._check_edits()

    def _check_edits(self) -> None:
        if self.checks_edits and self.is_open():
            for index, rows in enumerate(self._iter_own_rows()):
                self.check_not_edited(index, *rows)

    def _iter_own_rows(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for (gathered, shard), dtype in zip(self._group.iter_own_rows(), self._dtypes, strict=True):
            yield gathered, shard.to(dtype).to(gathered.dtype)

    def abandon_backward(self) -> None:
        self._group.drop_grads()

    def framework_state(self) -> tuple[object, ...]:
        return (self._group.state,)


class FSDPRootUnit(FSDPUnit):
    """The parameters outside the repeated layers, which stay gathered after a forward pass.

    A loss may then use ``model.lm_head.weight``, while ``parameters()`` gives the shards.
    """

    _is_exposed = _awaits_backward = False

    def _round_gathers(self, module: Any) -> None:
        params = self.parameters()
        if params[0].device_mesh.size(-1) == 1:  # type: ignore[attr-defined]
            self._dtypes = [param.dtype for param in params]  # Nothing is sent.
            return
        stored = (param.dtype for param in params)
        shards = zip(self._group.shard_lengths(), stored, self._dtypes, strict=True)
        module.set_custom_all_gather(RoundedAllGather(list(shards)))

    def start_call(self) -> None:
        self._group.init_root()
        self.drop_copies()

    def finish_call(self, *, failed: bool) -> None:
        if failed:
            self._group.reset_root()
        elif self._group.is_unsharded:
            self._check_edits()
            self._is_exposed, self._awaits_backward = True, torch.is_grad_enabled()
            for layer, name, ref, stored, gathered in self._iter_params():
                layer._parameters[name], vars(layer)[name] = stored, gathered
                sharded_param.mark_gathered(ref, gathered, is_copy=True, regather=self._regather)

    def before_reshard(self) -> None:
        if self._is_exposed:
            self._is_exposed = False
            for layer, name, ref, _, gathered in self._iter_params():
                vars(layer).pop(name, None)
                shard_info.unmark(gathered)
                sharded_param.mark_gathered(ref, gathered)

    def is_fresh(self) -> bool:
        if not self._is_exposed or (self._awaits_backward and torch.is_grad_enabled()):
            return self._is_exposed
        # An EMA is updated between its calls, by no optimizer.
        return all(torch.equal(*rows) for rows in self._iter_own_rows())

    def drop_copies(self) -> None:
        if self._is_exposed:
            self._group.reshard()

    def abandon_backward(self) -> None:
        super().abandon_backward()
        self._group.reset_root()

    def _regather(self, _: object) -> None:
        """A backward pass may reach a use of the weight before any of the model's outputs."""
        self._group.start_backward()

    def _iter_params(self) -> Iterator[tuple[nn.Module, str, ParamRef, Any, Any]]:
        params = zip(self.refs, self.parameters(), self._group.unsharded_params(), strict=True)
        for index, found in enumerate(params):
            for layer, name in self._group.iter_names(index):
                yield layer, name, *found
