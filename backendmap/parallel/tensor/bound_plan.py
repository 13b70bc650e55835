"""A plan as it falls on one model: its blocks, and the layers that are split alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel.tensor.head_partition import HeadPartition
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.schema import BlockSpec
from backendmap.parallel.tensor.styles import ParallelStyle


def too_few_heads_reason(heads: int, ranks: int) -> str:
    return f"its block has {heads} heads, which is too few for {ranks} ranks"


@dataclass(frozen=True, eq=False)
class TPBlock:
    """Column layers, the row layer that they feed, and all that lies between.

    Attributes:
        row: the row layer's name.
        width: its input features.
    """

    row: str
    width: int
    spec: BlockSpec

    @property
    def owner(self) -> str:
        """The module in whose forward pass all of it runs."""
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

    def path(self, relative: str) -> str:
        return join_name(self.owner, relative)

    def deal(self, ranks: int) -> HeadPartition:
        return HeadPartition(self.heads, self.spec.kv_heads or self.heads, ranks)


@dataclass
class BoundTPPlan:
    """What is split, and what is not.

    Attributes:
        alone: the style of each sharded layer that is in no block.
        whole: the reason for each layer that is left whole.
    """

    blocks: list[TPBlock] = field(default_factory=list)
    alone: dict[str, type[ParallelStyle]] = field(default_factory=dict)
    whole: dict[str, str] = field(default_factory=dict)

    def styles(self) -> Iterator[tuple[str, str | BlockSpec]]:
        yield from ((name, style._name) for name, style in self.alone.items())
        for block in self.blocks:
            for name, shares in block.spec.columns.items():
                yield block.path(name), "column" if isinstance(shares, str) else "fused_column"
            yield block.row, block.spec

    def leave_too_small(self, inventory: ModelInfo, ranks: int) -> list[str]:
        """Leave whole what has fewer parts than there are ranks, and return those layers."""
        reasons = {
            name: too_few_heads_reason(block.heads, ranks)
            for block in self.blocks
            if block.heads < ranks
            for name in block.layers
        }
        for name, style in self.alone.items():
            if (size := inventory.layers[name].shape[style.shard_dim]) < ranks:
                reasons[name] = f"it has {size} features, which is too few for {ranks} ranks"
        self.blocks = [block for block in self.blocks if block.row not in reasons]
        self.alone = {name: style for name, style in self.alone.items() if name not in reasons}
        self.whole |= reasons
        return list(reasons)
