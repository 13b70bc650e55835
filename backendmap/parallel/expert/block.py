"""The description of a layer of experts that tensor parallelism shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from torch import nn

from backendmap.distributed.partition import DimPartition
from backendmap.model.traversal import join_name
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.tensor import attr_patch

# Grouped kernels need shards of a multiple of this many features.
_ALIGNMENT = 8


@dataclass(frozen=True)
class FeatureLayout:
    """Where fused experts keep the features that are sharded.

    Attributes:
        tensors: for each tensor, its sharded dimension and how many segments that has. Each segment
            holds all features in order: 2 for a gate and an up projection that are concatenated.
        sizes: the attributes that are proportional to the number of features.
    """

    features: int
    tensors: Mapping[str, tuple[int, int]]
    sizes: tuple[str, ...] = ()

    def split(self, ranks: int) -> list[range]:
        """Return each rank's features. Wide experts give up some balance for aligned shards."""
        is_wide = self.features % _ALIGNMENT == 0 and self.features >= 8 * _ALIGNMENT * ranks
        unit = _ALIGNMENT if is_wide else 1
        lengths = (len(part) * unit for part in balanced_split(range(self.features // unit), ranks))
        return [range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0))]

    def partition(
        self, name: str, shape: Sequence[int], parts: Sequence[range]
    ) -> tuple[int, DimPartition]:
        """Return a tensor's sharded dimension, and its partition into these features."""
        dim, segments = self.tensors[name]
        length = shape[dim] // segments
        width = length // self.features
        starts = range(0, shape[dim], length)
        ranges = (
            tuple(range(at + part.start * width, at + part.stop * width) for at in starts)
            for part in parts
        )
        return dim, DimPartition(shape[dim], tuple(ranges))

    def scale_sizes(self, module: nn.Module, features: int) -> None:
        """Patch the attributes of the whole module to their values for so many features."""
        for path in self.sizes:
            value = attr_patch.get_attr(module, path) // self.features * features
            attr_patch.set_attr(module, path, value)


@dataclass(frozen=True)
class Boundary:
    """The ways by which gradients leave the call of a block's module, other than its arguments.

    Attributes:
        replicated: the submodules that run as they would outside the block, such as a router.
        readers: for each other parameter, the module in whose own ``forward`` it is used.
        is_closed: whether nothing that all ranks compute alike is returned, kept or given to a
            submodule, so that all gradients come from the block's output.
        writes_arguments: whether the code changes an argument in place.
    """

    replicated: tuple[str, ...] = ()
    readers: Mapping[str, str] = field(default_factory=dict)
    is_closed: bool = True
    writes_arguments: bool = False


@dataclass(frozen=True, eq=False)
class ExpertBlock:
    """A module that runs a shard of its experts, and then communicates once.

    Names are relative to the module.

    Attributes:
        combine: how the ranks' outputs make the full one.

            - "sum": they add up, once each replicated parameter is divided by the number of ranks.
            - "mean": once the ``rows`` are multiplied by that number, it is their mean. So the
              module may also add what every rank has, such as a shared expert or a residual.
            - "gather": each is a shard of the last dimension.
            - "experts": each rank has whole experts of ``layer``, whose outputs add up.
        outputs: for each tensor that the module returns, whether it differs between the ranks.
        width: the features of a token in those.
        layout: the fused tensors' sharding; None for a list, whose members are ``TPBlock``s.
        rows: the fused weights that sum over the features, or the members' row layers.
        forks_rng: whether the random numbers that the module draws are for a rank's own features.
    """

    owner: str
    combine: Literal["sum", "mean", "gather", "experts"]
    boundary: Boundary
    outputs: tuple[bool, ...]
    width: int
    layout: FeatureLayout | None = None
    rows: tuple[str, ...] = ()
    layer: ExpertLayer | None = None
    forks_rng: bool = False

    def path(self, relative: str) -> str:
        """Return the full name for one that is relative to the block's module."""
        return join_name(self.owner, relative) if relative else self.owner
