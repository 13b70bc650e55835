"""What a plan does to each of a model's weights and modules, at each size of ``tp``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, prod

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.model import param_dtypes, traversal
from backendmap.model.traversal import join_name
from backendmap.parallel import cost_model
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.planner.sharding import Fractions, Label, Role
from backendmap.parallel.resolve import ResolvedPlan


@dataclass(frozen=True)
class Weight:
    """A parameter. Those of like layers are equal.

    Attributes:
        tp_dim: the dimension that ``label.tp`` is of.
        is_matrix: whether mixed precision gathers it in half precision.
        is_shardable: whether FSDP2 takes it. Adapters, scalars and lists of experts stay whole.
        is_stacked: whether it holds all experts of its layer, along dimension 0.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_trained: bool
    label: Label
    tp_dim: int
    is_matrix: bool
    is_shardable: bool
    is_stacked: bool

    def stored_dtype(self, *, is_mixed: bool) -> torch.dtype:
        """Return the dtype of the weight, or of its master copy."""
        is_widened = is_mixed and (self.is_trained or not self.is_matrix)
        is_half = self.dtype in param_dtypes.HALF_DTYPES
        return torch.float32 if is_widened and is_half else self.dtype

    def count_elements(self, tp_index: int, ep: int, shards: int = 1) -> float:
        """Return how many elements the fullest rank has, with FSDP2's padding."""
        shape, experts = list(self.shape), self.label.experts
        if self.label.tp is not None:
            shape[self.tp_dim] = round(shape[self.tp_dim] * self.label.tp[tp_index])
        share = ceil(experts / ep) / experts if experts else 1
        if self.is_stacked:
            shape[0], share = round(shape[0] * share), 1
        if not shape or (self.is_stacked and any(size % shards == 0 for size in shape)):
            return prod(shape) / shards
        return share * ceil(shape[0] / shards) * prod(shape[1:])


@dataclass
class ShardedModel:
    """A plan's effects, under the names of the model with its wrappers.

    Attributes:
        weights: each parameter, under each of its names.
        by_heads: for the fractions of a block's KV heads, those of its heads.
        traffic: the elements that a module sends for a token, forward and backward.
        whole: the modules in a block that run on all features.
        expert_blocks: the modules whose experts ``tp`` shards.
        experts: the layers whose experts ``ep`` places, by name.
    """

    weights: dict[str, Weight] = field(default_factory=dict)
    by_heads: dict[Fractions, Fractions] = field(default_factory=dict)
    traffic: dict[str, tuple[int, int]] = field(default_factory=dict)
    whole: list[str] = field(default_factory=list)
    expert_blocks: list[str] = field(default_factory=list)
    experts: list[tuple[str, ExpertLayer]] = field(default_factory=list)


def describe_sharding(
    model: nn.Module,
    names: Mapping[str, str],
    resolved: ResolvedPlan | None,
    sizes: Sequence[int],
    experts: Sequence[ExpertLayer],
    heads: Sequence[str],
) -> ShardedModel:
    """Return what a plan and these placed experts do to a model.

    Args:
        names: for each module's name in the plan, that in the model, which may have wrappers.
        sizes: those of ``tp``.
        heads: the layers that return logits.
    """

    def rename(path: str) -> str:
        parent, _, leaf = path.rpartition(".")
        return join_name(names[parent], leaf)

    found = ShardedModel(experts=[(names[layer.name], layer) for layer in experts])
    shards: dict[str, tuple[int, Fractions]] = {}
    roles: dict[str, Role] = {}
    if resolved is not None:
        shards = {rename(path): each for path, each in _get_fractions(resolved, sizes).items()}
        roles = {rename(path): role for path, role in _get_roles(resolved).items()}
        _describe_blocks(found, names, resolved, sizes)
    roles |= {join_name(names[name], "weight"): Role.HEAD for name in heads}
    stacked = {rename(layer.path(name)): layer.count for layer in experts for name in layer.tensors}
    members = {names[layer.path(name)]: layer.count for layer in experts for name in layer.members}
    planned = set(names.values())
    for refs in traversal.refs_by_tensor(traversal.parameter_refs(model)).values():
        ref, paths = refs[0], [each.path for each in refs]
        dim, fractions = shards.get(ref.path, (0, None))
        own = [roles[path] for path in paths if path in roles]
        role = Role.HEAD if Role.HEAD in own else next(iter(own), fractions and Role.COLUMN)
        if ref.is_adapter or fqn.parent_name(ref.path) not in planned:
            role = role or Role.ADAPTER
        member = fqn.find_parent(ref.path, members)
        count = members[member] if member else stacked.get(ref.path, 0)
        shape = tuple(ref.piece().shape)
        weight = Weight(
            shape,
            ref.piece().dtype,
            ref.raw.requires_grad,
            Label(tp=fractions, experts=count, role=role or None),
            dim,
            param_dtypes.is_matrix(ref),
            bool(shape) and not (ref.is_adapter or member),
            ref.path in stacked,
        )
        found.weights |= dict.fromkeys(paths, weight)
    return found


def _get_fractions(
    resolved: ResolvedPlan, sizes: Sequence[int]
) -> dict[str, tuple[int, Fractions]]:
    by_size = [cost_model.get_partitions(resolved, size) for size in sizes]
    fullest = {
        id(partition): max(map(partition.length, range(size))) / partition.size
        for size, partitions in zip(sizes, by_size, strict=True)
        for partition in {id(each): each for _, each in partitions.values()}.values()
    }
    return {
        path: (dim, tuple(fullest[id(partitions[path][1])] for partitions in by_size))
        for path, (dim, _) in by_size[0].items()
    }


def _get_roles(resolved: ResolvedPlan) -> dict[str, Role]:
    """Return the role of each weight whose product is not sharded as the weight is."""
    bound_plan = resolved.bound_plan
    roles = {join_name(block.row, "weight"): Role.ROW for block in bound_plan.blocks}
    roles |= {join_name(name, "out_proj.weight"): Role.ROW for name in bound_plan.attention}
    for name, style in bound_plan.standalone.items():
        is_summed = (style.kind == "linear") == (style.shard_dim == 1)
        roles[join_name(name, "weight")] = Role.ROW if is_summed else Role.GATHERED
    for experts in bound_plan.expert_blocks:
        tensors = experts.layout.tensors if experts.layout else ()
        roles |= dict.fromkeys(map(experts.path, tensors), Role.EXPERTS)
    return roles


def _describe_blocks(
    found: ShardedModel, names: Mapping[str, str], resolved: ResolvedPlan, sizes: Sequence[int]
) -> None:
    for traffic in cost_model.iter_traffic(resolved):
        found.traffic[names[traffic.module]] = traffic.forward, traffic.backward
    found.expert_blocks = [names[experts.owner] for experts in resolved.bound_plan.expert_blocks]
    for block in resolved.bound_plan.blocks:
        found.whole += [names[block.path(name)] for name in block.spec.gathered]
    for block in {id(each.spec): each for each in resolved.bound_plan.blocks}.values():
        partitions = [block.partition_heads(size) for size in sizes]
        kv_heads, heads = (
            tuple(max(len(own[by]) for own in p.local_heads) / p.count(by) for p in partitions)
            for by in ("kv_heads", "heads")
        )
        found.by_heads[kv_heads] = heads
