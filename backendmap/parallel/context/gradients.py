"""The gradients of replicated tensors, where those meet a sharded sequence.

Every activation has the gradient that it has in one process: a sharded one for this rank's tokens,
and a replicated one in full. A replicated segment of a sharded sequence has it on the first rank,
and zero on the others. A weight's gradient is such that its mean over the ranks is the true one.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import get_grad_hooks
from backendmap._compat.graph import CustomNode, current_node, output_shape, will_accumulate
from backendmap.distributed import autograd, collectives
from backendmap.distributed.process_group import Group
from backendmap.parallel.context.seq_collectives import positions
from backendmap.parallel.context.seq_dim import SeqDim

# The nodes of what a layer may do to a weight before it uses it: views and casts,
_VIEW_NAMES = """
    Alias Clone Permute ReshapeAlias Select Slice Split SplitWithSizes Squeeze T ToCopy Transpose
    Unbind UnsafeView Unsqueeze View
"""
_VIEWS = frozenset(_VIEW_NAMES.split())
# and, if the shape stays, arithmetic with a constant and tensor parallelism's own mappings.
_ELEMENTWISE = frozenset(("Add", "Div", "Mul", "_LinearMap"))


def needs_grad(tensor: torch.Tensor) -> bool:
    """Whether autograd records what is done with a tensor now."""
    return tensor.requires_grad and torch.is_grad_enabled()


def weight_node(node: Any) -> Any:
    """Return the node of the parameter that ``node`` is only another form of; None if it is not."""
    while not hasattr(node, "variable"):
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if len(edges) != 1:
            return None
        name = type(node).__name__.partition("Backward")[0]
        keeps_shape = name in _ELEMENTWISE and output_shape(node, 0) == output_shape(*edges[0])
        if not (name in _VIEWS or keeps_shape or _gathers_flat_shard(node, edges[0][0])):
            return None
        node = edges[0][0]
    return node if isinstance(node.variable, nn.Parameter) else None


def _gathers_flat_shard(node: Any, source: Any) -> bool:
    """Whether a node is a backend's gather of the flat parameter class that it stores."""
    shard = getattr(source, "variable", None)
    is_flat_shard = isinstance(shard, nn.Parameter) and type(shard) is not nn.Parameter
    return isinstance(node, CustomNode) and is_flat_shard and len(output_shape(source, 0)) == 1


def is_averaged_later(node: Any) -> bool:
    """Whether the running backward pass takes a node's gradient to a parameter's ``.grad``."""
    found = weight_node(node)
    return found is not None and will_accumulate(found)


def sum_over_ranks(gradient: torch.Tensor, node: Any, group: Group) -> torch.Tensor:
    """Return the gradient for a replicated tensor's ``node``, given that from this rank's tokens.

    Collective, unless the ranks average that gradient later anyway.
    """
    if is_averaged_later(node):
        return gradient * group.size
    return collectives.all_reduce(gradient, group)


def sum_if_partial(gradient: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: return a gradient that all ranks agree on as it is, and else their sum."""
    bounds = torch.stack([gradient, -gradient])
    group.all_reduce(bounds, "max")
    return gradient.where((bounds[0] == -bounds[1]).all(), collectives.all_reduce(gradient, group))


def _replicated_indices(gradient: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Return where the replicated segments lie along the sequence dimension of a local tensor."""
    layout, inner = seq_dim.layout, seq_dim.inner
    starts = accumulate(layout.local_lengths, initial=0)
    replicated = tuple(
        range(start * inner, (start + segment.length) * inner)
        for start, segment in zip(starts, layout.segments, strict=False)
        if not segment.is_sharded
    )
    size, period = gradient.shape[seq_dim.dim], layout.local_length * inner
    repeats = torch.arange(0, size, period, device=gradient.device)
    return (repeats[:, None] + positions(replicated, gradient.device)).flatten()


def move_to_owner(gradient: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Collective: return a gradient in which the first rank has all of each replicated segment."""
    if seq_dim.layout.owned == seq_dim.layout.held:
        return gradient
    index, group = _replicated_indices(gradient, seq_dim), seq_dim.layout.cp_state.group
    total = autograd.all_reduce(gradient.index_select(seq_dim.dim, index), group)
    return keep_owned(gradient.index_copy(seq_dim.dim, index, total), seq_dim)


def keep_owned(gradient: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Return a gradient that is zero in the replicated segments, except on the first rank."""
    layout = seq_dim.layout
    if layout.owned == layout.held or not layout.cp_state.group.rank:
        return gradient
    return gradient.index_fill(seq_dim.dim, _replicated_indices(gradient, seq_dim), 0)


def copy_to_cp_region(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Return a replicated tensor for use with this rank's tokens: Megatron's f, for a sequence."""
    if not needs_grad(tensor):
        return tensor
    if not tensor.is_leaf and (tensor.retains_grad or get_grad_hooks(tensor)[0]):
        return autograd.copy_to_tp_region(tensor, group)
    return autograd.linear_map(tensor, _identity, partial(_sum_for_input, group=group))


def _sum_for_input(gradient: torch.Tensor, group: Group) -> torch.Tensor:
    return sum_over_ranks(gradient, current_node().next_functions[0][0], group)


def count_once(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Return a collective's replicated result, whose adjoint adds up the ranks' gradients."""
    return autograd.linear_map(tensor, torch.clone, lambda gradient: gradient / group.size)


def count_on_first_rank(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Return a replicated segment that was cut out of a sharded sequence."""
    return autograd.linear_map(tensor, _identity, torch.zeros_like if group.rank else _identity)


def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
