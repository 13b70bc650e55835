"""What takes the place of a split layer's ``forward``. Each computes on plain local tensors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import adapter_state, compiled, edges
from backendmap.model.cuts import DimPartition
from backendmap.parallel.signature import dynamo_disable
from backendmap.parallel.tensor.tp_region import TPRegion


@dataclass(eq=False)
class Forward:
    name: str
    layer: Any
    cut: DimPartition
    grid: ParallelDims
    transposed: bool = False
    region: TPRegion | None = None

    def __post_init__(self) -> None:
        self.position = self.grid.tp.rank
        compiled.announce(self.grid.tp, self.cut)

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # The one argument has another name in each class of layer.
        (x,) = (*args, *kwargs.values())
        if is_dynamo_compiling() and self._can_be_traced():
            return self.run(x)
        return self._run_untraced(x)

    def _can_be_traced(self) -> bool:
        is_simple = self.grid.cp is None and (self.region is None or self.region.can_be_traced())
        return is_simple and compiled.can_cross(self.grid.tp)

    @dynamo_disable
    def _run_untraced(self, x: torch.Tensor) -> torch.Tensor:
        return self.run(x)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _linear(self, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        """Return this rank's part of the product, and of what adapters add to it."""
        part = functional.linear(x, weight, bias)
        if not adapter_state.adapter_parameter_names(self.layer):
            return part
        group, cut = self.grid.tp, self.cut
        select = partial(cut.select, position=self.position)
        first = min(span.start for span in cut.held[self.position])
        share = adapter_state.FeatureShard(group, isinstance(self, Row), select, first, cut.size)
        return adapter_state.add_adapter_deltas(self.layer, x, part, share)


@dataclass(eq=False)
class Column(Forward):
    """Gives this rank's features; outside a block, gathers all of them.

    Attributes:
        inner: whether the input comes from the block's other columns, and so has entered already.
    """

    inner: bool = False

    def run(self, x: torch.Tensor) -> torch.Tensor:
        group, cut = self.grid.tp, self.cut
        weight, bias = self.layer.weight, adapter_state.base_bias(self.layer)
        if self.transposed:
            weight = weight.T
        if self.region is None:
            part = self._linear(edges.enter(x, group), weight, bias)
            return edges.gather(part, cut, group)
        self.region.open(x.device)
        if cut.copied:
            weight = edges.share_copies(weight, cut, 0, group)
            bias = None if bias is None else edges.share_copies(bias, cut, 0, group)
        return self._linear(x if self.inner else self.region.enter(x), weight, bias)


class Row(Forward):
    """Takes this rank's features, or all of them, and gives the whole output."""

    def run(self, x: torch.Tensor) -> torch.Tensor:
        if self.region is not None:
            self.region.leave(x)
        group = self.grid.tp
        weight, bias = self.layer.weight, adapter_state.base_bias(self.layer)
        if self.transposed:
            weight = weight.T
        if x.shape[-1] != weight.shape[1]:
            if x.shape[-1] != self.cut.size:
                raise ValueError(
                    f"{self.name}: expected this rank's {weight.shape[1]} features or all "
                    f"{self.cut.size}, found {x.shape[-1]}. The model took a path that the plan "
                    "was not made for; pass example_inputs that take it."
                )
            x = edges.take(x, self.cut, -1, group)
        total = edges.reduce(self._linear(x, weight), group)
        return total if bias is None else total + bias.to(total.dtype)


class Embedding(Forward):
    """Looks up the ids whose rows this rank holds, and sums over the ranks."""

    def run(self, x: torch.Tensor) -> torch.Tensor:
        (rows,) = self.cut.held[self.position]
        ids = x - rows.start
        # An id outside the vocabulary stays out of range, so that every rank raises.
        foreign = ((ids < 0) & (x >= 0)) | ((x >= rows.stop) & (x < self.cut.size))
        found = type(self.layer).forward(self.layer, ids.masked_fill_(foreign, 0))
        return edges.reduce(found.masked_fill(foreign.unsqueeze(-1), 0), self.grid.tp)


class Gathered(Forward):
    """Runs a module that needs all features, such as a norm, whole on every rank."""

    def run(self, x: torch.Tensor) -> torch.Tensor:
        group = self.grid.tp
        layer: nn.Module = self.layer
        whole = type(layer).forward(layer, edges.gather(x, self.cut, group))
        return edges.take(whole, self.cut, -1, group)
