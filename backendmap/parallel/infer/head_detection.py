"""Finding a block's heads, by which features a gradient reaches from which of the row's inputs."""

from __future__ import annotations

from collections.abc import Iterator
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
    """The row's input as ``heads`` equal runs, and what each needs of every axis that is cut."""

    heads: int
    kv_heads: int
    columns: dict[str, Segments]
    norms: dict[str, Segments]
    parameters: dict[str, tuple[int, Segments]]


class HeadProbe:
    def __init__(self, trace: Trace, flow: BlockDataflow) -> None:
        self._trace = trace = trace.with_gradients(flow.row)
        self._flow = flow
        self._fed = [event.fed for event in trace.linears[flow.row] if event.fed.requires_grad]
        self._width = trace.inventory.layers[flow.row].shape[1]
        self._pushes = [1 + fake_weights.noise(fed.shape, "") / 2 for fed in self._fed]
        self._targets = [(n, e.gave, [-1]) for n in flow.columns for e in trace.linears[n]]
        self._targets += [(n, e.fed, [-1]) for n in flow.norms for e in trace.norms[n]]
        for name in flow.parameters:
            parameter = trace.standin.template.get_parameter(name)
            self._targets.append((name, parameter, list(range(parameter.dim()))))
        self._targets = [target for target in self._targets if target[1].requires_grad]
        self._reached = self._reach(torch.ones(self._width))

    def readings(self) -> Iterator[Heads]:
        """Yield the ways to see the block as heads, the finest first; raise if there is none."""
        head, group = self._sizes()
        faults = []
        for size in dict.fromkeys([head, group]):
            try:
                yield self._read(self._width // size, self._width // group)
            except PlanError as fault:
                faults.append(fault)
        if len(faults) == len({head, group}):
            raise faults[0]

    def _reach(self, features: torch.Tensor) -> Reached:
        """Return which indices of each axis these of the row's input features depend on."""
        try:
            with fake_weights.FakeWeightMode(self._trace.standin.hollows):
                gradients = torch.autograd.grad(
                    self._fed,
                    [tensor for _, tensor, _ in self._targets],
                    [
                        (p * features).to(f.dtype)
                        for p, f in zip(self._pushes, self._fed, strict=True)
                    ],
                    retain_graph=True,
                    materialize_grads=True,
                )
        except RuntimeError as error:
            raise PlanError(self._flow.row, f"its backward pass raises: {error}") from error
        reached: Reached = {}
        for (name, _, dims), gradient in zip(self._targets, gradients, strict=True):
            for dim in dims:
                along = (gradient != 0).movedim(dim, 0).unsqueeze(-1).flatten(1).any(1)
                earlier = reached.get((name, dim), along)
                reached[name, dim] = along | earlier if along.shape == earlier.shape else earlier
        return reached

    def _sizes(self) -> tuple[int, int]:
        """Return the features of a head, and those of the heads that share a KV head.

        What the first feature has in common with those from some index on drops at just these.
        """
        index = torch.arange(self._width)
        first = self._reach(index == 0)
        drops, before = [], None
        for start in (d for d in range(1, self._width) if self._width % d == 0):
            rest = self._reach(index >= start)
            common = sum(int((first[n, -1] & rest[n, -1]).sum()) for n in self._flow.columns)
            drops += [start] * (before is not None and common < before)
            before = common
            if not common:
                break
        head, group = (drops[0], drops[-1]) if drops else (1, 1)
        return head, group if group % head == 0 else head

    def _owners(self, count: int) -> Reached:
        """Return for each index which of ``count`` runs needs it; -1 unless just one does."""
        run = torch.arange(self._width) // (self._width // count)
        owners = {axis: some.long() - 1 for axis, some in self._reached.items()}
        for bit in range((count - 1).bit_length()):
            ones, zeros = self._reach(run >> bit & 1 == 1), self._reach(run >> bit & 1 == 0)
            for axis, owner in owners.items():
                alone = (owner >= 0) & (ones[axis] != zeros[axis])
                owners[axis] = torch.where(alone, owner + (ones[axis].long() << bit), -1)
        return owners

    def _read(self, heads: int, kv_heads: int) -> Heads:
        flow = self._flow
        of_heads = self._owners(heads)
        of_groups = self._owners(kv_heads) if kv_heads < heads else of_heads
        found = {
            axis: _segments(owners, of_groups[axis], heads, kv_heads)
            or _despite_gaps(owners, self._reached[axis], heads)
            for axis, owners in of_heads.items()
        }
        for (name, _), segments in found.items():
            if segments is None and name not in flow.parameters:
                raise PlanError(name, f"its features do not reach {flow.row} head by head")
        for name in flow.columns:
            self._check_is_used(name, found[name, -1] or ())
        cut = {a: s for a, s in found.items() if s and any(by != "shared" for _, by in s)}
        if heads < 2 or not any((name, -1) in cut for name in flow.columns):
            raise PlanError(flow.row, "each of its input features depends on all that feeds it")
        norms = {name: cut[name, -1] for name in flow.norms if (name, -1) in cut}
        parameters: dict[str, tuple[int, Segments]] = {}
        for (name, dim), segments in cut.items():
            if name in flow.parameters:
                parameters.setdefault(name, (dim, segments))
        columns = {name: found[name, -1] or () for name in flow.columns}
        return Heads(heads, kv_heads, columns, norms, parameters)

    def _check_is_used(self, column: str, segments: Segments) -> None:
        """Features that no head needs would pass for ones that all share."""
        runs = self._reached[column, -1].split([size for size, _ in segments])
        if not all(run.any() for run in runs):
            raise PlanError(
                column,
                f"some of its features have no effect on {self._flow.row} in the example, as is "
                "so for queries and keys unless it has several tokens",
            )


def _segments(
    of_heads: torch.Tensor, of_groups: torch.Tensor, heads: int, kv_heads: int
) -> Segments | None:
    """Return an axis as segments that each run through all heads in order; None if it is not."""
    kinds = torch.where(of_heads >= 0, 0, torch.where(of_groups >= 0, 1, 2))
    owners = torch.where(of_heads >= 0, of_heads, of_groups)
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


def _despite_gaps(owners: torch.Tensor, reached: torch.Tensor, heads: int) -> Segments | None:
    """Return one segment, if all that a gradient reaches suits it. Saturation stops some."""
    size = len(owners)
    if size % heads:
        return None
    expected = torch.arange(size) // (size // heads)
    return ((size, "heads"),) if torch.equal(owners[reached], expected[reached]) else None
