"""Propagation of the sequence dimension through the ATen operations of one torch function."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from backendmap._compat.autograd import in_backward
from backendmap._compat.dispatch import COMPOSITE_KEY, TorchDispatchMode, op_schema
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.context import graph, op_rules, seq_collectives
from backendmap.parallel.context.lengths import global_shape
from backendmap.parallel.context.seq_dim import SeqDim, get_tag, read_seq_dim, set_seq_dim
from backendmap.parallel.context.seq_layout import Segment
from backendmap.parallel.context.state import GATHER_HINT, TOKENWISE_HINT, ContextParallelError

_MATMULS = ("mm", "bmm", "addmm", "baddbmm")
_OTHER_SUMS = ("sum", "nansum", "mv")

# The sequence dimension of each sharded operand, by the operand's id.
SeqDims = dict[int, SeqDim]


class _MixesError(ContextParallelError):
    """An operation combines different positions."""


class _UnknownError(ContextParallelError):
    """An operation has no rule."""


class SeqPropagationMode(TorchDispatchMode):
    """Tags the results of operations on sharded tokens, and raises before one mixes positions.

    In a gradient's hook and in a hand-written backward pass, such an operation runs on the gathered
    sequence instead, unless it sums over the tokens for a weight's gradient.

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
        except (_MixesError, _UnknownError) as error:
            if not in_backward() or torch.is_grad_enabled():
                raise
            seq_dim = None
            if graph.is_in_hook():
                return _run_gathered(func, args, kwargs)
            # The backward operations of ATen have no rules, and their forward ones were checked.
            if isinstance(error, _MixesError):
                if not (graph.sums_locally() and _is_additive(func)):
                    return _run_gathered(func, args, kwargs)
                self.has_summed = True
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


def _is_additive(func: Any) -> bool:
    return op_rules.op_name(func) in (*_MATMULS, *_OTHER_SUMS)


def _run_gathered(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective: run an operation on full tensors, and shard what has the first one's shape."""
    shards: list[tuple[torch.Tensor, SeqDim]] = []

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if seq_dim := read_seq_dim(tensor):
            shards.append((tensor, seq_dim))
            return seq_collectives.gather_sequence(tensor, seq_dim)
        return tensor

    def split(tensor: torch.Tensor) -> torch.Tensor:
        is_alike = list(tensor.shape) == global_shape(*shards[0])
        return seq_collectives.split_sequence(tensor, shards[0][1]) if is_alike else tensor

    full_args, full_kwargs = tree_map_only(torch.Tensor, gather, (args, kwargs))
    result = func(*full_args, **full_kwargs)
    if not op_schema(func).is_mutable:
        return tree_map_only(torch.Tensor, split, result)
    return args[0].copy_(split(result)) if shards[0][0] is args[0] else result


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
        raise _UnknownError(
            f"{func.overloadpacket} is not known to treat each position of a sharded sequence "
            f"alone. {GATHER_HINT} {TOKENWISE_HINT}"
        )
    mapped = [(dim_map[a.dim], a) for t, dim_map in operands if (a := seq_dims.get(id(t)))]
    dim, seq_dim = mapped[0]
    if dim is None or any(other != dim for other, _ in mapped):
        hint = "For attention, use scaled_dot_product_attention. " if name in _MATMULS else ""
        raise _MixesError(
            f"{func.overloadpacket} mixes the positions of a sharded sequence. {hint}{GATHER_HINT}"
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
