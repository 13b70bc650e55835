"""Finding a model's layers of experts in its traces, and adding them to a bound plan."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from operator import ge
from typing import NamedTuple

import torch

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.model import signature
from backendmap.parallel.expert.block import ExpertBlock
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import expert_calls, expert_lists, expert_shapes, fake_weights
from backendmap.parallel.infer.expert_boundary import find_boundary
from backendmap.parallel.infer.expert_shapes import Stack
from backendmap.parallel.infer.expert_shard import Example, FusedExperts
from backendmap.parallel.infer.fused_experts import FusedSearch
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, too_few_reason

_NOT_RUN = "the example inputs do not run it on tensors and numbers alone"


class Candidate(NamedTuple):
    """Stacked weights, the module whose call uses them, and its search if there is an example."""

    stack: Stack
    owner: str
    search: FusedSearch | None


class ExpertFinder:
    """Searches once for all layers of experts that look alike. There may be no trace."""

    def __init__(self, proxy: ProxyModel, traces: list[Trace]) -> None:
        self._model_info, self._traces = proxy.model_info, traces
        self._searches: dict[object, FusedSearch] = {}

    @cached_property
    def lists(self) -> list[ExpertLayer]:
        """The lists of experts, still without their ``call``."""
        return expert_lists.find_expert_lists(self._traces[0]) if self._traces else []

    @cached_property
    def _candidates(self) -> list[Candidate]:
        stacks = expert_shapes.find_stacks(self._model_info)
        return [self._candidate(stack) for stack in stacks if self._may_be_experts(stack)]

    def _may_be_experts(self, stack: Stack) -> bool:
        is_leaf = next(self._model_info.modules[stack.module].children(), None) is None
        if len(stack.weights) == 1:
            return is_leaf and stack.count > 1
        return is_leaf or stack.count > 1

    def _candidate(self, stack: Stack) -> Candidate:
        owner = stack.module
        for trace in self._traces[:1]:
            storages = {trace.storages.get(name, 0) for name in stack.weights}
            reads = [at for each in storages for at in trace.log.readers.get(each, ())]
            # A module's parent may pick one expert's weights, and hand them back to it.
            views = (view for call in trace.calls_of.get(owner, ()) for view in call.inputs)
            is_given = any(view.storage in storages for view in views)
            found = expert_lists.find_owner(trace, fqn.parent_name(owner, is_given), reads)
            owner = owner if found is None or len(stack.weights) == 1 else found
        module = self._model_info.modules[owner]
        calls = {
            t.training: t.calls_of[owner][0] for t in self._traces[::-1] if owner in t.calls_of
        }
        examples = [Example(c.values, mode) for mode, c in sorted(calls.items()) if c.values]
        examples = examples if calls else self._guess_examples(stack)
        parameters = dict(module.named_parameters())
        weights = [fqn.relative_name(name, owner) for name in stack.weights]
        if not examples or not all(parameters[name].is_floating_point() for name in weights):
            return Candidate(stack, owner, None)
        given = [
            [(name, getattr(value, "ndim", type(value))) for name, value in each.values.items()]
            for each in examples
        ]
        key = expert_lists.describe_structure(module), stack.count, repr((weights, given))
        if key not in self._searches:
            self._searches[key] = FusedSearch(FusedExperts(module, stack.count, weights, examples))
        return Candidate(stack, owner, self._searches[key])

    def _guess_examples(self, stack: Stack) -> list[Example]:
        """Return tokens, indices and weights for a module that no trace runs, if it takes those."""
        module = self._model_info.modules[stack.module]
        names = signature.positional_names(module)
        shapes = (set(self._model_info.shapes[name][1:]) for name in stack.weights)
        for width in sorted(set.intersection(*shapes), reverse=True) if len(names) == 3 else ():
            indices = torch.arange(10).view(5, 2) % stack.count
            values = fake_weights.noise([5, width], "x"), indices, fake_weights.noise([5, 2], "w")
            examples = [Example(dict(zip(names, values, strict=True)), t) for t in (False, True)]
            if self._runs(stack.module, examples[0]):
                return examples
        return []

    def _runs(self, name: str, example: Example) -> bool:
        try:
            Trace(ProxyModel(self._model_info.modules[name]), example.values, saves=False)
        except Exception:
            return False
        return True

    def layers(self) -> list[ExpertLayer]:
        """Return the layers of experts, for expert parallelism."""
        found, taken = [], set[str]()
        described = [(c, c.search.layer) for c in self._candidates if c.search and c.search.layer]
        for candidate, layer in sorted(described, key=lambda pair: pair[1].call is None):
            paths = replace(layer, name=candidate.owner)
            is_tied = any(len(self._model_info.ties[paths.path(n)]) > 1 for n in layer.tensors)
            if taken.isdisjoint(candidate.stack.weights):
                taken.update(candidate.stack.weights)
                found.append(replace(paths, call=None) if is_tied else paths)
        calls = {}
        for layer in self.lists:
            members = list(map(layer.path, layer.members))
            key = expert_lists.describe_structure(self._model_info.modules[layer.name])
            if key not in calls:
                calls[key] = expert_calls.describe_members(self._traces[0], members)
            found.append(replace(layer, call=calls[key]))
        order = {name: index for index, name in enumerate(self._model_info.modules)}
        return sorted(found, key=lambda layer: order[layer.name])

    def add_blocks(
        self, bound_plan: BoundTPPlan, ranks: int, owners: Collection[str] | None = None
    ) -> dict[str, str]:
        """Add all valid blocks of experts, or those of ``owners``. Return the others' reasons."""
        taken = {b.path(n) for b in bound_plan.blocks for n in (*b.spec.tensors, *b.spec.shared)}
        taken |= {e.path(n) for e in bound_plan.experts if e.call for n in e.tensors}
        failed = []
        for candidate in self._candidates:
            stack, owner = candidate.stack, candidate.owner
            if (owners is None or owner in owners) and taken.isdisjoint(stack.weights):
                try:
                    bound_plan.expert_blocks.append(self._fused_block(candidate, bound_plan, ranks))
                    taken.update(stack.weights)
                except PlanError as error:
                    failed.append((candidate, error.cause))
        reasons = {
            each.stack.module if owners is None else each.owner: cause
            for each, cause in failed
            if not taken.issuperset(each.stack.weights) and self._is_reported(each)
        }
        for owner in self._list_owners(owners):
            try:
                bound_plan.expert_blocks += self._list_block(owner, bound_plan)
            except PlanError as error:
                # Its members are sharded all the same, each with an all-reduce of its own.
                reasons |= {} if owners is None else {owner: error.cause}
        return reasons

    def _is_reported(self, candidate: Candidate) -> bool:
        search = candidate.search
        return self._looks_fused(candidate.stack) or bool(search and search.layer)

    def _looks_fused(self, stack: Stack) -> bool:
        # Learned positions and tokens have three dimensions too, of which the first is 1.
        is_stacked = len(self._model_info.shapes[stack.weights[0]]) == 3
        return is_stacked and len(stack.weights) > 1 and stack.count > 1

    def stacked_modules(self) -> list[str]:
        """Return the modules that look like fused experts, without running any."""
        stacks = expert_shapes.find_stacks(self._model_info)
        return [stack.module for stack in stacks if self._looks_fused(stack)]

    def _fused_block(
        self, candidate: Candidate, bound_plan: BoundTPPlan, ranks: int
    ) -> ExpertBlock:
        owner = candidate.owner
        if candidate.search is None:
            raise PlanError(owner, _NOT_RUN)
        if any(other.owner == owner for other in bound_plan.expert_blocks):
            raise PlanError(owner, "its module runs other experts too")
        block = replace(candidate.search.block(), owner=owner)
        assert block.layout is not None
        tensors = list(map(block.path, block.layout.tensors))
        if block.layout.features < ranks:
            unit = "experts" if block.layer else "features"
            raise PlanError(owner, too_few_reason(block.layout.features, unit, ranks))
        if tied := [name for name in tensors if len(self._model_info.ties[name]) > 1]:
            raise PlanError(owner, f"{fqn.relative_name(tied[0], owner)} is tied to another tensor")
        if block.layer or not any(owner in trace.calls_of for trace in self._traces):
            return block
        boundary = find_boundary(self._traces, owner, tensors, bound_plan.blocks)
        is_closed = boundary.is_closed and block.boundary.is_closed
        if block.combine == "gather" and not is_closed:
            raise PlanError(owner, "it keeps values beside its output")
        return replace(block, boundary=replace(boundary, is_closed=is_closed))

    def _list_owners(self, owners: Collection[str] | None) -> list[str]:
        """Return the modules that run lists, the innermost first."""
        names = {layer.name: 0 for layer in self.lists if owners is None or layer.name in owners}
        return sorted(names, key=len, reverse=True)

    def _list_block(self, owner: str, bound_plan: BoundTPPlan) -> Iterator[ExpertBlock]:
        members = {e.path(name) for e in self.lists if e.name == owner for name in e.members}
        joined = {e.path(row) for e in bound_plan.expert_blocks for row in e.rows}
        blocks = [
            block
            for block in bound_plan.blocks
            if block.is_plain and block.row not in joined and fqn.find_parent(block.owner, members)
        ]
        if blocks and all(other.owner != owner for other in bound_plan.expert_blocks):
            yield expert_lists.join_members(self._traces, owner, blocks, bound_plan.blocks)

    def check_again(self, bound_plan: BoundTPPlan, ranks: int) -> None:
        """Raise a ``PlanError`` unless the plan's blocks of experts are valid for these traces."""
        planned = {
            block.owner: block
            for block in bound_plan.expert_blocks
            if any(block.owner in trace.calls_of for trace in self._traces)
        }
        again = BoundTPPlan(bound_plan.blocks)
        reasons = self.add_blocks(again, ranks, planned)
        found = {block.owner: block for block in again.expert_blocks}
        for owner, block in planned.items():
            if owner not in found or not _covers(block, found[owner]):
                raise PlanError(owner, reasons.get(owner, "its experts now need another sharding"))


def _covers(planned: ExpertBlock, found: ExpertBlock) -> bool:
    """Whether a block does all that was found to be needed."""
    has, needs = planned.boundary, found.boundary
    return (
        planned.layout == found.layout
        and (
            planned.combine == found.combine or (planned.combine, found.combine) == ("mean", "sum")
        )
        and (
            len(planned.outputs) != len(found.outputs)
            or all(map(ge, planned.outputs, found.outputs))
        )
        and (needs.is_closed or not has.is_closed)
        and all(has.readers.get(name) in (reader, "") for name, reader in needs.readers.items())
        and (planned.forks_rng or not found.forks_rng)
    )
