"""Finding a block's heads from gradient sparsity: which features each row input depends on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

import torch

from backendmap.core.fqn import PlanError
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.dataflow import BlockDataflow
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.head_partition import Segments

# A tensor's name, and one of its dimensions.
FeatureDim = tuple[str, int]
Reached = dict[FeatureDim, torch.Tensor]

_BY = ("heads", "kv_heads", "shared")


@dataclass
class Heads:
    """The row's input as ``heads`` equal slices, and the segments of each sharded dimension."""

    heads: int
    kv_heads: int
    columns: dict[str, Segments]
    norms: dict[str, Segments]
    parameters: dict[str, tuple[int, Segments]]


class HeadProbe:
    """Detects a block's heads by backward passes from subsets of its row layer's input features."""

    def __init__(self, trace: Trace, dataflow: BlockDataflow) -> None:
        self._trace = trace = trace.with_gradients(dataflow.row)
        self._dataflow = dataflow
        self._inputs = [
            layer_call.input
            for layer_call in trace.linears[dataflow.row]
            if layer_call.input.requires_grad
        ]
        self._width = trace.model_info.layers[dataflow.row].shape[1]
        self._grad_outputs = [1 + fake_weights.noise(x.shape, "") / 2 for x in self._inputs]
        self._targets = [(n, e.output, [-1]) for n in dataflow.columns for e in trace.linears[n]]
        self._targets += [(n, e.input, [-1]) for n in dataflow.norms for e in trace.norms[n]]
        for name in dataflow.parameters:
            parameter = trace.proxy.template.get_parameter(name)
            self._targets.append((name, parameter, list(range(parameter.dim()))))
        self._targets = [target for target in self._targets if target[1].requires_grad]
        self._reached = self._reach(torch.ones(self._width))

    def iter_candidates(self) -> Iterator[Heads]:
        """Yield the ways to divide the block into heads, the finest first; raise if none exists."""
        head, group = self._find_head_sizes()
        errors = []
        for size in dict.fromkeys([head, group]):
            try:
                yield self._build_heads(self._width // size, self._width // group)
            except PlanError as error:
                errors.append(error)
        if len(errors) == len({head, group}):
            raise errors[0]

    def _reach(self, features: torch.Tensor) -> Reached:
        """Return the indices of each dimension that these input features of the row depend on."""
        fakes = self._trace.proxy.fake_weights
        # A small model needs the mode only where an activation checkpoint repeats a dropout.
        needs_mode = fakes or self._trace.draws
        try:
            with fake_weights.FakeWeightMode(fakes) if needs_mode else nullcontext():
                gradients = torch.autograd.grad(
                    self._inputs,
                    [tensor for _, tensor, _ in self._targets],
                    [
                        (p * features).to(f.dtype)
                        for p, f in zip(self._grad_outputs, self._inputs, strict=True)
                    ],
                    retain_graph=True,
                    materialize_grads=True,
                )
        except RuntimeError as error:
            raise PlanError(self._dataflow.row, f"its backward pass raises: {error}") from error
        reached: Reached = {}
        for (name, _, dims), gradient in zip(self._targets, gradients, strict=True):
            for dim in dims:
                along = (gradient != 0).movedim(dim, 0).unsqueeze(-1).flatten(1).any(1)
                earlier = reached.get((name, dim), along)
                reached[name, dim] = along | earlier if along.shape == earlier.shape else earlier
        return reached

    def _find_head_sizes(self) -> tuple[int, int]:
        """Return the features of a head, and those of the heads that share a KV head.

        The dependencies that feature 0 shares with the features from some index on shrink at
        exactly these two indices.
        """
        index = torch.arange(self._width)
        first = self._reach(index == 0)
        drops, before = [], None
        for start in (d for d in range(1, self._width) if self._width % d == 0):
            rest = self._reach(index >= start)
            common = sum(int((first[n, -1] & rest[n, -1]).sum()) for n in self._dataflow.columns)
            drops += [start] * (before is not None and common < before)
            before = common
            if not common:
                break
        head, group = (drops[0], drops[-1]) if drops else (1, 1)
        return head, group if group % head == 0 else head

    def _find_owners(self, count: int) -> Reached:
        """Return for each index which of ``count`` slices needs it; -1 unless just one does."""
        slice_index = torch.arange(self._width) // (self._width // count)
        owners = {feature_dim: mask.long() - 1 for feature_dim, mask in self._reached.items()}
        for bit in range((count - 1).bit_length()):
            has_bit = slice_index >> bit & 1 == 1
            ones, zeros = self._reach(has_bit), self._reach(~has_bit)
            for feature_dim, owner in owners.items():
                is_unique = (owner >= 0) & (ones[feature_dim] != zeros[feature_dim])
                owners[feature_dim] = torch.where(
                    is_unique, owner + (ones[feature_dim].long() << bit), -1
                )
        return owners

    def _build_heads(self, heads: int, kv_heads: int) -> Heads:
        dataflow = self._dataflow
        head_owners = self._find_owners(heads)
        group_owners = self._find_owners(kv_heads) if kv_heads < heads else head_owners
        found = {
            feature_dim: _find_segments(owners, group_owners[feature_dim], heads, kv_heads)
            or _find_saturated_segment(owners, self._reached[feature_dim], heads)
            for feature_dim, owners in head_owners.items()
        }
        for (name, _), segments in found.items():
            if segments is None and name not in dataflow.parameters:
                raise PlanError(name, f"its features do not reach {dataflow.row} head by head")
        for name in dataflow.columns:
            self._check_is_used(name, found[name, -1] or ())
        sharded = {a: s for a, s in found.items() if s and any(by != "shared" for _, by in s)}
        if heads < 2 or not any((name, -1) in sharded for name in dataflow.columns):
            raise PlanError(dataflow.row, "each of its input features depends on all that feeds it")
        norms = {name: sharded[name, -1] for name in dataflow.norms if (name, -1) in sharded}
        parameters: dict[str, tuple[int, Segments]] = {}
        for (name, dim), segments in sharded.items():
            if name in dataflow.parameters:
                parameters.setdefault(name, (dim, segments))
        columns = {name: found[name, -1] or () for name in dataflow.columns}
        return Heads(heads, kv_heads, columns, norms, parameters)

    def _check_is_used(self, column: str, segments: Segments) -> None:
        """Raise if no head needs a segment, which would be mistaken for a replicated one."""
        masks = self._reached[column, -1].split([size for size, _ in segments])
        if not all(mask.any() for mask in masks):
            raise PlanError(
                column,
                f"some of its features have no effect on {self._dataflow.row} in the example, as "
                "is so for queries and keys unless it has several tokens",
            )


def _find_segments(
    head_owners: torch.Tensor, group_owners: torch.Tensor, heads: int, kv_heads: int
) -> Segments | None:
    """Return a dimension as segments that each cover all heads in order; None if it is not."""
    kinds = torch.where(head_owners >= 0, 0, torch.where(group_owners >= 0, 1, 2))
    owners = torch.where(head_owners >= 0, head_owners, group_owners)
    segments, start = [], 0
    for kind, same in groupby(kinds.tolist()):
        stop = start + len(list(same))
        count = (heads, kv_heads, 0)[kind]
        if not count:
            segments.append((stop - start, _BY[kind]))
        while count and start < stop:
            rest = owners[start:stop]
            width = int((rest != 0).long().argmax())
            expected = torch.arange(count).repeat_interleave(width)
            if not width or not torch.equal(rest[: len(expected)], expected):
                return None
            segments.append((len(expected), _BY[kind]))
            start += len(expected)
        start = stop
    return tuple(segments)


def _find_saturated_segment(
    owners: torch.Tensor, reached: torch.Tensor, heads: int
) -> Segments | None:
    """Return one segment, if all that a gradient reaches suits it. Saturation stops some."""
    size = len(owners)
    if size % heads:
        return None
    expected = torch.arange(size) // (size // heads)
    return ((size, "heads"),) if torch.equal(owners[reached], expected[reached]) else None
