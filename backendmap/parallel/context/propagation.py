"""Propagation of the sequence dimension through the ATen operations of one torch function."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from backendmap._compat.autograd import in_backward
from backendmap._compat.dispatch import COMPOSITE_KEY, TorchDispatchMode, op_schema
from backendmap.parallel.context import graph, op_rules
from backendmap.parallel.context.seq_dim import SeqDim, get_tag, read_seq_dim, set_seq_dim
from backendmap.parallel.context.seq_layout import Segment
from backendmap.parallel.context.state import GATHER_HINT, TOKENWISE_HINT, ContextParallelError

_MATMULS = ("mm", "bmm", "addmm", "baddbmm")
_SUMS = (*_MATMULS, "mv", "dot", "sum", "nansum", "index_add", "index_put", "scatter_add")

# The sequence dimension of each sharded operand, by the operand's id.
SeqDims = dict[int, SeqDim]


class MixesError(ContextParallelError):
    """An operation combines different positions, or is not known not to."""


class SeqPropagationMode(TorchDispatchMode):
    """Tags the results of operations on sharded tokens, and raises before one mixes positions.

    A hand-written backward pass may sum over its tokens, for a weight's gradient.

    Attributes:
        has_summed: whether an operation has summed over this rank's tokens alone.
    """

    has_summed = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation would import torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # Composite operations get here only in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        if _reads_no_values(func):
            result = func(*args, **kwargs)
            is_like = op_rules.op_name(func).startswith("new_") and result.shape == args[0].shape
            return (
                set_seq_dim(result, own) if is_like and (own := read_seq_dim(args[0])) else result
            )
        arguments = {
            **_argument_defaults(func),
            **dict(zip(_argument_names(func), args, strict=False)),
            **kwargs,
        }
        try:
            seq_dim = _result_seq_dim(func, arguments)
        except MixesError:
            if not (in_backward() and not torch.is_grad_enabled()) or graph.is_in_hook():
                raise
            seq_dim, name = None, op_rules.op_name(func)
            if func.namespace != "aten" or "backward" in name:
                # These have no rules, and their forward operations were checked.
                graph.mark_opaque()
            elif _is_sum(name, arguments) and graph.sums_locally():
                self.has_summed = True
            else:
                raise
        if seq_dim is None:
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            with seq_dim.layout.cp_state.rng_tracker.opened(
                op_rules.tensor_operands(arguments)[0].device
            ):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if tensor is not None and tensor.dim() > seq_dim.dim and not get_tag(tensor):
                set_seq_dim(tensor, seq_dim)
        return result


def _is_sum(name: str, arguments: dict[str, Any]) -> bool:
    """Whether an operation that mixes the tokens adds them up, into a tensor that has none."""
    is_scatter = name.startswith(("index_", "scatter_"))
    if name not in _SUMS or (is_scatter and get_tag(arguments["self"])):
        return False
    return arguments.get("accumulate", True)


@cache
def _is_composite(func: Any) -> bool:
    return func.has_kernel_for_dispatch_key(COMPOSITE_KEY) and op_rules.get_rule(func) is None


@cache
def _reads_no_values(func: Any) -> bool:
    name = op_rules.op_name(func)
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return is_view or name.startswith(("new_", "_unsafe_view", "unsafe_split", "record_stream"))


@cache
def _argument_names(func: Any) -> list[str]:
    return [argument.name for argument in op_schema(func).arguments]


@cache
def _argument_defaults(func: Any) -> dict[str, Any]:
    return {a.name: a.default_value for a in op_schema(func).arguments if a.has_default_value()}


def _result_seq_dim(func: Any, arguments: dict[str, Any]) -> SeqDim | None:
    seq_dims = {
        id(t): seq_dim for t in op_rules.tensor_operands(arguments) if (seq_dim := read_seq_dim(t))
    }
    if not seq_dims:
        return None
    name, rule = op_rules.op_name(func), op_rules.get_rule(func)
    if extended := _seq_dim_after_cat_or_pad(name, arguments, seq_dims):
        return extended
    operands = list(rule(arguments)) if rule else []
    if not seq_dims.keys() <= {id(tensor) for tensor, _ in operands}:
        raise MixesError(
            f"{func.overloadpacket} is not known to treat each position of a sharded sequence "
            f"alone. {GATHER_HINT} {TOKENWISE_HINT}"
        )
    mapped = [(dim_map[a.dim], a) for t, dim_map in operands if (a := seq_dims.get(id(t)))]
    dim, seq_dim = mapped[0]
    if dim is None or any(other != dim for other, _ in mapped):
        raise MixesError(
            f"{func.overloadpacket} mixes the positions of a sharded sequence. {GATHER_HINT}"
        )
    if any(other[1:] != seq_dim[1:] for _, other in mapped):
        raise ContextParallelError(
            "its operands hold different tokens. Split the segments of a concatenated sequence in "
            "the same way in each."
        )
    written = arguments.get("out", arguments.get("self") if op_schema(func).is_mutable else None)
    for tensor, dim_map in operands:
        if id(tensor) not in seq_dims and dim in dim_map:
            _check_replicated(
                tensor, dim_map.index(dim), seq_dim, name, is_written=tensor is written
            )
    return seq_dim._replace(dim=dim)


def _check_replicated(
    tensor: torch.Tensor, dim: int, seq_dim: SeqDim, name: str, is_written: bool
) -> None:
    """Raise unless an operand that is not sharded is the same for every token."""
    if is_written:
        is_blank = name == "copy" or not tensor.any()
        remainder = tensor.untyped_storage().nbytes() % (
            tensor.stride(dim) * tensor.shape[dim] or 1
        )
        if is_blank and not remainder and not get_tag(tensor):
            return
    # What a backward pass has saved may come back from saved-tensor hooks without its tag.
    elif tensor.shape[dim] == 1 or not tensor.stride(dim) or in_backward():
        return
    raise ContextParallelError(
        f"it combines this rank's {seq_dim.layout.local_length} of {seq_dim.layout.global_length} "
        f"tokens with a tensor of shape {tuple(tensor.shape)} that is not sharded. Have the "
        f"cp_plan split that tensor too. {TOKENWISE_HINT}"
    )


def _seq_dim_after_cat_or_pad(
    name: str, arguments: dict[str, Any], seq_dims: SeqDims
) -> SeqDim | None:
    """Return the result's sequence dimension if the operation concatenates or pads along it."""
    seq_dim = next(iter(seq_dims.values()))
    if name == "cat":
        tensors = [tensor for tensor in arguments["tensors"] if tensor.numel()]
        if any(other.dim != arguments["dim"] % tensors[0].dim() for other in seq_dims.values()):
            return None
        segments: list[Segment] = []
        for tensor in tensors:
            own = seq_dims.get(id(tensor))
            if own and not own.is_unmerged(tensor):
                # Flattened with the batch, the same positions repeat along the dimension.
                return seq_dim if all(seq_dims.get(id(t)) == seq_dim for t in tensors) else None
            segments += own.layout.segments if own else [Segment(tensor.shape[seq_dim.dim], False)]
        return SeqDim(seq_dim.dim, seq_dim.layout.with_segments(segments))
    if name == "constant_pad_nd" and seq_dim.is_unmerged(arguments["self"]):
        at = 2 * (arguments["self"].dim() - 1 - seq_dim.dim)
        pads = [Segment(size, False) for size in arguments["pad"][at : at + 2]]
        if pads and min(pad.length for pad in pads) >= 0:
            return SeqDim(
                seq_dim.dim,
                seq_dim.layout.with_segments([pads[0], *seq_dim.layout.segments, pads[1]]),
            )
    return None
