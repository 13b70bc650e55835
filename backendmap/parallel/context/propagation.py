"""Following the tokens through one call of a torch function, operation by operation."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from backendmap._compat.autograd import in_backward
from backendmap._compat.dispatch import COMPOSITE_KEY, TorchDispatchMode, op_schema
from backendmap.parallel.context import op_rules, seq_dim
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.seq_layout import Segment
from backendmap.parallel.context.state import GATHER_HINT, TOKENWISE_HINT, ContextParallelError

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")

Found = dict[int, SeqDim]


class SeqPropagationMode(TorchDispatchMode):
    """Tags what each operation makes of split tokens, and raises before one mixes them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or the first operation would import torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # Only in inference mode does one come this far.
            with self:
                return func.decompose(*args, **kwargs)
        if _reads_no_values(func):
            result = func(*args, **kwargs)
            is_like = op_rules.op_name(func).startswith("new_") and result.shape == args[0].shape
            return (
                seq_dim.set_seq_dim(result, own)
                if is_like and (own := seq_dim.read_seq_dim(args[0]))
                else result
            )
        given = {**_defaults(func), **dict(zip(_names(func), args, strict=False)), **kwargs}
        try:
            axis = _result_axis(func, given)
        except ContextParallelError:
            # A forward pass that is repeated has passed. A backward pass may sum over its tokens.
            if not in_backward():
                raise
            axis = None
        if axis is None:
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            with axis.tokens.cp_state.fork.opened(op_rules.tensor_operands(given)[0].device):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if tensor is not None and tensor.dim() > axis.dim and not seq_dim.is_tagged(tensor):
                seq_dim.set_seq_dim(tensor, axis)
        return result


@cache
def _is_composite(func: Any) -> bool:
    return func.has_kernel_for_dispatch_key(COMPOSITE_KEY) and op_rules.get_rule(func) is None


@cache
def _reads_no_values(func: Any) -> bool:
    name = op_rules.op_name(func)
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return is_view or name.startswith(("new_", "_unsafe_view", "unsafe_split", "record_stream"))


@cache
def _names(func: Any) -> list[str]:
    return [argument.name for argument in op_schema(func).arguments]


@cache
def _defaults(func: Any) -> dict[str, Any]:
    return {a.name: a.default_value for a in op_schema(func).arguments if a.has_default_value()}


def _result_axis(func: Any, given: dict[str, Any]) -> SeqDim | None:
    found = {
        id(t): axis for t in op_rules.tensor_operands(given) if (axis := seq_dim.read_seq_dim(t))
    }
    if not found:
        return None
    name, rule = op_rules.op_name(func), op_rules.get_rule(func)
    if longer := _lengthened(name, given, found):
        return longer
    operands = list(rule(given)) if rule else []
    if not found.keys() <= {id(tensor) for tensor, _ in operands}:
        raise ContextParallelError(
            f"{func.overloadpacket} is not known to treat each position of a split sequence "
            f"alone. {GATHER_HINT} {TOKENWISE_HINT}"
        )
    placed = [(places[a.dim], a) for t, places in operands if (a := found.get(id(t)))]
    dim, axis = placed[0]
    if dim is None or any(other != dim for other, _ in placed):
        hint = "For attention, use scaled_dot_product_attention. " if name in _PRODUCTS else ""
        raise ContextParallelError(
            f"{func.overloadpacket} mixes the positions of a split sequence. {hint}{GATHER_HINT}"
        )
    if any(other[1:] != axis[1:] for _, other in placed):
        raise ContextParallelError(
            "its operands hold different tokens. Split the parts of a joined sequence in the same "
            "way in each."
        )
    written = given.get("out", given.get("self") if op_schema(func).is_mutable else None)
    for tensor, places in operands:
        if id(tensor) not in found and dim in places:
            _check_whole(tensor, places.index(dim), axis, name, is_written=tensor is written)
    return axis._replace(dim=dim)


def _check_whole(tensor: torch.Tensor, dim: int, axis: SeqDim, name: str, is_written: bool) -> None:
    """Raise unless an operand that is not split is the same for every token."""
    if is_written:
        is_blank = name == "copy" or not tensor.any()
        fills = tensor.untyped_storage().nbytes() % (tensor.stride(dim) * tensor.shape[dim] or 1)
        if is_blank and not fills and not seq_dim.is_tagged(tensor):
            return
    elif tensor.shape[dim] == 1 or not tensor.stride(dim):
        return
    raise ContextParallelError(
        f"it joins this rank's {axis.tokens.local} of {axis.tokens.total} tokens with a tensor of "
        f"shape {tuple(tensor.shape)} that is not split. If the model made that from the length "
        "that it saw, as it may positions, have the cp_plan split the sequence after that. "
        "Otherwise have it split that tensor too."
    )


def _lengthened(name: str, given: dict[str, Any], found: Found) -> SeqDim | None:
    """Return the result's axis if the operation joins or pads along the tokens."""
    axis = next(iter(found.values()))
    if name == "cat":
        tensors = [tensor for tensor in given["tensors"] if tensor.numel()]
        if any(other.dim != given["dim"] % tensors[0].dim() for other in found.values()):
            return None
        segments: list[Segment] = []
        for tensor in tensors:
            own = found.get(id(tensor))
            if own and not own.is_alone(tensor):
                # Merged with the batch, the same tokens come again and again.
                return axis if all(found.get(id(t)) == axis for t in tensors) else None
            segments += own.tokens.segments if own else [Segment(tensor.shape[axis.dim], False)]
        return SeqDim(axis.dim, axis.tokens.of(segments))
    if name == "constant_pad_nd" and axis.is_alone(given["self"]):
        at = 2 * (given["self"].dim() - 1 - axis.dim)
        pads = [Segment(size, False) for size in given["pad"][at : at + 2]]
        if pads and min(pad.length for pad in pads) >= 0:
            return SeqDim(axis.dim, axis.tokens.of([pads[0], *axis.tokens.segments, pads[1]]))
    return None
