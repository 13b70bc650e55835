"""The log of one unsharded step: each allocation and release, with its label and its section.

A *section* runs from the call of one top-level layer to that of the next.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from backendmap._compat.autograd import in_backward, next_sequence_nr, sequence_nr
from backendmap._compat.dispatch import view_base
from backendmap._compat.graph import current_node
from backendmap.parallel.planner import labelling
from backendmap.parallel.planner.labelling import Operand
from backendmap.parallel.planner.shape_tensor import ShapeTensor, Spec, make_shape_tensor
from backendmap.parallel.planner.sharding import (
    AttentionBuffers,
    AttentionCall,
    Fractions,
    Gradient,
    Label,
    LossChunk,
    Role,
    Share,
    UlyssesOutput,
)


@dataclass(eq=False, slots=True)
class Allocation:
    """Some bytes of the log. A tensor's label may be corrected after it was made."""

    nbytes: int
    share: Any
    is_gradient: bool = False


class _Lease:
    """Logs the release of some allocations when the memory that holds it is freed."""

    def __init__(self, events: list[Any], allocation: Allocation) -> None:
        self.events, self.allocations = events, [allocation]

    def release(self) -> None:
        self.events.extend((-1, each) for each in self.allocations)
        self.events = []

    __del__ = release


@dataclass
class SectionLog:
    """What a section does besides allocating.

    Attributes:
        amounts: by kind, such as "flops" or the axis of some traffic, the amount of each share.
        attention: each call of attention, and whether it is the backward pass.
        operations: how many it launches.
        twin: the earlier section that it would repeat, if it was left out.
    """

    name: str
    amounts: dict[str, Counter[Share]] = field(default_factory=lambda: defaultdict(Counter))
    attention: list[tuple[AttentionCall, bool]] = field(default_factory=list)
    operations: int = 0
    twin: int | None = None


class Recorder:
    """Labels and logs the operations of a `ShapeTensorMode`.

    Args:
        marker: a prime that divides the size of just the tensors that grow with the batch, if any.
        by_heads: see `ShardedModel`.
        length: see `label_result`.
        is_cuda: see `StepKind`.

    Attributes:
        events: (1, allocation) and (-1, allocation); (0, index) where a section's forward pass
            begins, and (0, ~index) where its backward pass does.
        has_recomputed: whether the backward pass has repeated a part of the forward pass.
        routed: the most choices of experts that the tokens have made in a layer.
    """

    def __init__(
        self,
        marker: int | None = None,
        by_heads: Mapping[Fractions, Fractions] | None = None,
        length: int | None = None,
        *,
        is_cuda: bool = True,
    ) -> None:
        self.events: list[tuple[int, Any]] = []
        self.sections: list[SectionLog] = []
        self.has_recomputed, self.routed = False, 0
        self._marker, self._by_heads, self._length = marker, by_heads or {}, length
        self._is_cuda = is_cuda
        self._first_nodes: list[int] = []
        self._current = 0
        self._scopes: list[Callable[[Label], Label]] = []
        self._forward: dict[int, list[tuple[Allocation, int]]] = {}
        # Within a block, sequence parallelism holds its gathered input, and then its gradient.
        self._gathered: list[tuple[Share, int]] = []
        self.begin_section("")

    @property
    def section(self) -> SectionLog:
        return self.sections[self._current]

    def begin_section(self, name: str) -> None:
        self._current = len(self.sections)
        self.sections.append(SectionLog(name))
        self._first_nodes.append(next_sequence_nr())
        self.events.append((0, self._current))

    def begin_backward(self) -> None:
        self.events.append((0, ~self._current))

    def rewind(self, index: int) -> None:
        """Go on to the backward pass of this section, through those of the later ones."""
        while self._current > index:
            self._current -= 1
            self.events.append((0, ~self._current))

    @contextmanager
    def scope(self, relabel: Callable[[Label], Label]) -> Iterator[None]:
        """Change the label of each activation that is made meanwhile."""
        self._scopes.append(relabel)
        try:
            yield
        finally:
            self._scopes.pop()

    @contextmanager
    def holding(self, share: Share, nbytes: int = 1) -> Iterator[None]:
        """Log a buffer that only a sharded step has."""
        self.events.append((1, allocation := Allocation(nbytes, share)))
        try:
            yield
        finally:
            self.events.append((-1, allocation))

    def allocate(self, tensor: Any, label: Label) -> Allocation:
        allocation = Allocation(tensor.memory.nbytes, label)
        tensor.memory.owner = _Lease(self.events, allocation)
        self.events.append((1, allocation))
        return allocation

    def finish_gradient(self, parameter: torch.Tensor) -> None:
        """The hook of each parameter. Its gradient is from now on the layout's to keep or free."""
        assert parameter.grad is not None
        nbytes, parameter.grad = parameter.numel() * parameter.grad.element_size(), None
        self.events.append((1, Allocation(nbytes, Gradient(get_label(parameter)))))

    def on_op(self, func: Any, tensors: list[Any], made: list[Any]) -> None:
        """Label and log an operation's results, the buffers that it needs, and its work."""
        operands = list(map(_as_operand, tensors))
        node = current_node() if in_backward() else None
        if node is not None:
            self.rewind(bisect_right(self._first_nodes, sequence_nr(node)) - 1)
        if node is None or torch.is_grad_enabled():
            self.has_recomputed |= node is not None
            self._log_forward(func, tensors, operands, made)
        else:
            self._log_backward(func, tensors, operands, made, sequence_nr(node))
        if made and get_label(made[0]).has_rows and get_label(made[0]).tp:
            self.log_moment(self._gathered * (1 if torch.is_grad_enabled() else 2))
        section = self.section
        section.operations += 1
        if flops := labelling.count_flops(func, tensors, made):
            kind = "flops" if tensors[-1 if len(tensors) < 3 else 1].itemsize < 4 else "wide_flops"
            label = labelling.merge(operands)
            section.amounts[kind][label] += flops
            if node is None and get_label(made[0]).role is Role.LOGITS:
                section.amounts[kind][label._replace(role=Role.RECOMPUTED_LOGITS)] += flops
        elif func is not torch.ops.aten.embedding.default:
            for each in (*tensors, *made):
                nbytes = min(each.memory.nbytes, each.numel() * each.itemsize)
                section.amounts["moved"][get_label(each)] += nbytes

    def _log_forward(
        self, func: Any, tensors: list[Any], operands: list[Operand], made: list[Any]
    ) -> None:
        for result in made:
            has_rows = self._marker is not None and result.numel() % self._marker == 0
            label = labelling.label_result(
                func, operands, result, self._by_heads, has_rows=has_rows, length=self._length
            )
            for relabel in self._scopes if label.has_rows else ():
                label = relabel(label)
            self.allocate(result, label)
            if label.has_rows and any(
                t.requires_grad and not get_label(t).has_rows for t in tensors
            ):
                self.section.amounts["products"][label] += result.nbytes * (not in_backward())
        # Autograd makes an operation's node just before the operation runs.
        sizes = [(get_allocation(each), each.numel()) for each in (*tensors, *made)]
        self._forward.setdefault(next_sequence_nr() - 1, sizes)
        if labelling.is_product(func):
            self._log_buffers(sizes, is_backward=False)

    def _log_backward(
        self, func: Any, tensors: list[Any], operands: list[Operand], made: list[Any], node: int
    ) -> None:
        is_sum = func is torch.ops.aten.add.Tensor and get_allocation(tensors[0]).is_gradient
        if is_sum and view_base(tensors[0]) is None:
            # Autograd sums a tied weight's gradients in place, but not under a dispatch mode.
            tensors[0].memory.owner.release()
        sizes = self._forward.get(node, [])
        forward = [Operand(allocation.share, numel) for allocation, numel in sizes]
        for result in made:
            label = labelling.label_gradient(func, operands, result.numel(), forward)
            if self._marker is not None and result.numel() % self._marker:
                # A sum over the tokens, such as the gradient of a slice of a weight.
                is_weight = label.has_rows and labelling.is_product(func)
                label = Label(tp=label.tp, experts=label.experts) if is_weight else label
            self.allocate(result, label).is_gradient = not label.has_rows
        if labelling.is_product(func) and sizes:
            self._log_buffers(sizes, is_backward=True)

    def _log_buffers(self, sizes: Sequence[tuple[Allocation, int]], *, is_backward: bool) -> None:
        """Log what the collectives around a product with a weight hold at once."""
        *operands, (y, outputs) = sizes
        weight, weights = max(operands, key=lambda pair: pair[1] * (not pair[0].share.has_rows))
        x, inputs = max(operands, key=lambda pair: pair[1] * pair[0].share.has_rows)
        role, itemsize = weight.share.role, y.nbytes // max(outputs, 1)
        if (
            role in (None, Role.ADAPTER, Role.EXPERTS)
            or weight.share.has_rows
            or not (x.share.has_rows and inputs * outputs)
        ):
            return
        tokens = Label(has_rows=True, is_cp=x.share.is_cp)
        buffers: list[tuple[Share, int]] = []
        if role is Role.ROW:  # The partial sum; in the backward pass, the gathered gradient.
            kind = Role.SP_BUFFER if is_backward else Role.TP_BUFFER
            buffers += [(tokens._replace(role=kind), y.nbytes)]
        elif is_backward:  # The input, gathered again, and its gradient before and after its sum.
            buffers += [(tokens._replace(role=Role.TP_BUFFER), x.nbytes)]
            buffers += [(tokens._replace(role=Role.SP_BUFFER), x.nbytes)]
        elif role is not Role.COLUMN:
            buffers += [(tokens._replace(role=Role.SP_BUFFER), x.nbytes)]
        if role is Role.COLUMN:
            self._gathered = [(tokens._replace(role=Role.SP_BUFFER), x.nbytes)]
        if role in (Role.HEAD, Role.GATHERED):
            shard = tokens._replace(tp=weight.share.tp, role=Role.LOGITS_BUFFER)
            buffers += [(shard, y.nbytes), (shard._replace(tp=None), y.nbytes * (not is_backward))]
        if role is Role.HEAD:
            count = round((inputs * outputs / weights) ** 0.5)
            shape = outputs // count, inputs // count
            buffers += [(LossChunk(weight.share, tokens, count, shape, itemsize, is_backward), 1)]
        self.log_moment(buffers)

    def log_moment(self, buffers: Sequence[tuple[Share, int]]) -> None:
        """Log buffers, with their bytes, that a sharded step holds beside all that exists now."""
        allocations = [Allocation(nbytes, share) for share, nbytes in buffers]
        self.events += [(sign, each) for sign in (1, -1) for each in allocations]

    def attend(self, q: Any, k: Any, v: Any, mask: Any, is_simple: bool, is_causal: bool) -> Any:
        """Return the result of fused attention, which saves its operands and no scores."""
        call = AttentionCall(
            *(get_label(q), get_label(k), q.nbytes, k.nbytes + v.nbytes),
            *(q.shape[1], k.shape[1], k.shape[2], q.itemsize, is_causal),
            fuses_tiles=is_simple and self._is_cuda,
            is_plain=is_simple and mask is None,
        )
        return _FusedAttention.apply(self, call, q, k, v, mask)

    def log_attention(self, call: AttentionCall, *, is_backward: bool) -> None:
        # Two products, and five in the backward pass, which computes the scores again.
        flops = (10 if is_backward else 4) * call.query_bytes // call.itemsize * call.length
        kind = "flops" if call.itemsize < 4 else "wide_flops"
        self.section.amounts[kind][call.query] += flops // (2 if call.is_causal else 1)
        self.section.attention.append((call, is_backward))
        self.log_moment([(AttentionBuffers(call, is_backward), 1)])


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, call: AttentionCall, *operands: Any) -> Any:
        q, _, v, _ = operands
        (batch, heads, length, _), width = q.shape, v.shape[3]
        # The kernels put the heads of a token side by side.
        strides = length * heads * width, width, heads * width, 1
        out = make_shape_tensor(Spec((batch, heads, length, width), strides, q.dtype))
        lse = make_shape_tensor(Spec.contiguous(q.shape[:3], torch.float32))
        recorder.allocate(lse, call.query)
        copy = Allocation(recorder.allocate(out, call.query).nbytes, UlyssesOutput(call))
        out.memory.owner.allocations.append(copy)
        recorder.events.append((1, copy))
        recorder.log_attention(call, is_backward=False)
        ctx.recorder, ctx.call = recorder, call
        ctx.save_for_backward(*operands, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradients = []
        for each, is_needed in zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=False):
            gradients.append(torch.empty_like(each) if is_needed else None)
        ctx.recorder.log_attention(ctx.call, is_backward=True)
        return None, None, *gradients


def get_allocation(tensor: Any) -> Allocation:
    """Return a shape tensor's allocation. One from before the step gets one, outside the log."""
    if tensor.memory.owner is None:
        set_label(tensor, Label())
    return tensor.memory.owner.allocations[0]


def get_label(tensor: Any) -> Label:
    return get_allocation(tensor).share


def set_label(tensor: ShapeTensor, label: Label) -> None:
    """Label a shape tensor and its views."""
    if tensor.memory.owner is None:
        tensor.memory.owner = _Lease([], Allocation(tensor.memory.nbytes, label))
    tensor.memory.owner.allocations[0].share = label


def _as_operand(tensor: Any) -> Operand:
    numel = tensor.numel()
    return Operand(get_label(tensor), numel, numel * tensor.itemsize > tensor.memory.nbytes)
