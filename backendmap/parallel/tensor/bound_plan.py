"""A plan bound to one model: its tensor-parallel blocks, and its standalone sharded layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel.expert.block import ExpertBlock
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.tensor.head_partition import HeadPartition, get_segments
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.schema import ATTENTION, EXPERTS, BlockSpec
from backendmap.parallel.tensor.styles import ParallelStyle

_TOO_FEW = "which is too few for"


def too_few_reason(count: int, unit: str, ranks: int, subject: str = "it") -> str:
    """Return the reason to replicate what has fewer heads, features or experts than ranks."""
    return f"{subject} has {count} {unit}, {_TOO_FEW} {ranks} ranks"


def too_few_heads_reason(heads: int, ranks: int) -> str:
    return too_few_reason(heads, "heads", ranks, "its block")


def is_too_few(reason: str) -> bool:
    """Whether a reason is, or quotes, one of `too_few_reason`. A plan's file has only its text."""
    return _TOO_FEW in reason


@dataclass(frozen=True, eq=False)
class TPBlock:
    """Column-parallel layers, the row-parallel layer that they feed, and all that lies between.

    Attributes:
        row: the row-parallel layer's name.
        width: the row-parallel layer's input features.
    """

    row: str
    width: int
    spec: BlockSpec

    @property
    def owner(self) -> str:
        """The name of the module in whose forward pass the block runs."""
        return fqn.parent_name(self.row, self.spec.up)

    @property
    def heads(self) -> int:
        return self.spec.heads or self.width

    @property
    def columns(self) -> list[str]:
        return [self.path(name) for name in self.spec.columns]

    @property
    def layers(self) -> list[str]:
        return [*self.columns, self.row]

    @property
    def is_plain(self) -> bool:
        """Whether it has only its linears, each feature of which is on one rank."""
        spec = self.spec
        extras = spec.inner, spec.tensors, spec.shared, spec.gathered, spec.arguments, spec.kv_heads
        segments = (s for by in spec.columns.values() for s in get_segments(by, 0))
        return not any(extras) and all(by == "heads" for _, by in segments)

    def path(self, relative: str) -> str:
        """Return the full name for one that is relative to the block's owner."""
        return join_name(self.owner, relative)

    def partition_heads(self, ranks: int) -> HeadPartition:
        return HeadPartition(self.heads, self.spec.kv_heads or self.heads, ranks)


@dataclass
class BoundTPPlan:
    """Which layers of one model are sharded, and why the others are not.

    Attributes:
        standalone: the style of each sharded layer that is in no block.
        replicated: the reason for each layer that stays replicated.
        expert_blocks: the layers of experts that tensor parallelism shards.
        experts: with ``ep`` above 1, the layers of experts, which tensor parallelism leaves whole.
        attention: the ``nn.MultiheadAttention`` layers that are sharded.
    """

    blocks: list[TPBlock] = field(default_factory=list)
    standalone: dict[str, type[ParallelStyle]] = field(default_factory=dict)
    replicated: dict[str, str] = field(default_factory=dict)
    expert_blocks: list[ExpertBlock] = field(default_factory=list)
    experts: list[ExpertLayer] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)

    def styles(self) -> Iterator[tuple[str, str | BlockSpec]]:
        """Yield each sharded layer's name, with the name of its style or the spec of its block."""
        yield from ((name, style._name) for name, style in self.standalone.items())
        yield from ((experts.owner, EXPERTS) for experts in self.expert_blocks)
        yield from ((name, ATTENTION) for name in self.attention)
        for block in self.blocks:
            for name, shard_by in block.spec.columns.items():
                yield block.path(name), "column" if isinstance(shard_by, str) else "fused_column"
            yield block.row, block.spec

    def replicate_too_small(self, model_info: ModelInfo, ranks: int) -> list[str]:
        """Replicate the layers with fewer heads or features than ranks, and return their names."""
        reasons = {
            name: too_few_heads_reason(block.heads, ranks)
            for block in self.blocks
            if block.heads < ranks
            for name in block.layers
        }
        for name, style in self.standalone.items():
            if (size := model_info.layers[name].shape[style.shard_dim]) < ranks:
                reasons[name] = too_few_reason(size, "features", ranks)
        self.blocks = [block for block in self.blocks if block.row not in reasons]
        self.standalone = {
            name: style for name, style in self.standalone.items() if name not in reasons
        }
        self.replicated |= reasons
        return list(reasons)
