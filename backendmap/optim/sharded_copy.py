"""``copy.deepcopy`` of a model whose weights a backend shards, as for an EMA or a reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.nn import uncompile
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.model import full_tensor, module_state, param_state, traversal
from backendmap.model.module_state import SHARDING
from backendmap.model.storage import ParamRef

_HINT = "Copying a sharded model is collective, so do it on all ranks."


class ModelCopier:
    """Copies a model by sharding an empty native clone alike, and filling it a weight at a time.

    Args:
        shard: puts a native model on the backend, as this one was put there.
    """

    def __init__(
        self, model: nn.Module, units: Sequence[ShardedUnit], shard: Callable[[nn.Module], Any]
    ) -> None:
        self._model, self._units, self._shard = model, units, shard
        # A backend may lay its shards out by which parameters are frozen at this time.
        self._was_trainable = [p.requires_grad for unit in units for p in unit.parameters()]
        for _, chain in traversal.named_wrapper_chains(model):
            for module in chain if next(chain[-1].parameters(), None) is not None else ():
                module_state.patch_attr(
                    module, "__deepcopy__", partial(self.copy, module), SHARDING
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelCopier:
        return self

    def copy(self, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """Collective: copy the entire model, and return the copy of one of its modules."""
        group = world_control_group()
        compare_calls([group], CollectiveCall("deepcopy()"), _HINT, order_hint=_HINT)
        for unit in self._units:
            unit.drop_copies()
            memo |= {id(each): each for each in (unit, *unit.framework_state())}
        params = (param for unit in self._units for param in unit.parameters())
        was_trainable = dict(zip(map(id, params), self._was_trainable, strict=True))
        recorded = param_state.record_params(self._model)
        refs = traversal.parameter_refs(self._model)
        for ref in traversal.unique_refs(refs):
            if id(ref.raw) in was_trainable:
                piece = ref.backend_and_piece(tp_local=True)[1]
                assert piece is not None
                # The host gives no memory to a tensor that is never written.
                empty = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
                memo[id(ref.raw)] = nn.Parameter(empty, was_trainable[id(ref.raw)])
        clone = self._clone_modules(memo)

        pairs = [(ref, ParamRef(ref.path, memo[id(ref.layer)], ref.name)) for ref in refs]
        # What was added after the sharding, such as an adapter, stays replicated.
        added = [(new, new.raw) for ref, new in pairs if id(ref.raw) not in was_trainable]
        for new, _ in added:
            new.replace(None)
        clone = self._shard(clone)
        for new, param in added:
            new.replace(param)
        for ref, new in pairs:
            memo[id(ref.raw)] = new.raw.requires_grad_(ref.raw.requires_grad)
            param_state.restore_attributes(new, recorded[ref.path])
        for runtime in traversal.get_runtimes(clone):
            runtime.finish_edit(clone)
        for ref, new in {id(ref.raw): (ref, new) for ref, new in pairs}.values():
            if id(ref.raw) in was_trainable:
                source, target = (each.backend_and_piece(tp_local=True)[1] for each in (ref, new))
                assert source is not None
                assert target is not None
                full_tensor.write_local_shard(new, target, full_tensor.gather_full_tensor(source))
        chains = (traversal.named_wrapper_chains(each) for each in (self._model, clone))
        for (_, chain), (_, cloned) in zip(*chains, strict=True):
            memo |= dict(zip(map(id, reversed(chain)), reversed(cloned), strict=False))
        return memo[id(module)]

    def _clone_modules(self, memo: dict[int, Any]) -> nn.Module:
        """Return a native clone, which keeps the tensor and context parallelism."""
        chains = [chain for _, chain in traversal.named_wrapper_chains(self._model)]
        clones = [object.__new__(type(chain[-1])) for chain in chains]
        for chain, clone in zip(chains, clones, strict=True):
            memo |= dict.fromkeys(map(id, chain), clone)
        for chain, clone in zip(chains, clones, strict=True):
            vars(clone).update(copy.deepcopy(vars(chain[-1]), memo))
        # Quantised layers stay as they are.
        runtimes = [each for each in traversal.get_runtimes(self._model) if each._has_units]
        for clone in clones:
            module_state.undo_conversion(clone)
            uncompile(clone)
            for runtime in reversed(runtimes):
                runtime.release(clone)
        return clones[0]
