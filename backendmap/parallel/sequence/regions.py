"""Entering and leaving a tensor-parallel region, with or without sequence parallelism.

Code whose values differ between the tensor-parallel ranks takes each activation through
``autograd.copy_to_tp_region``, `full_tensor` or `scatter_tokens`, and returns its result through
`reduce_tokens` or `gather_tokens`. A token is an index into all dimensions but the last.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import autograd, collectives, partition
from backendmap.distributed.autograd import LazyMap, LinearMap
from backendmap.distributed.process_group import Group
from backendmap.model import module_state
from backendmap.parallel.sequence import storage
from backendmap.parallel.sequence.state import SPState, get_sp_state
from backendmap.parallel.sequence.tensor import TokenShardedTensor, is_sharded, wrap
from backendmap.parallel.sequence.tensor import full_tensor as full_tensor
from backendmap.parallel.tensor.head_partition import even_partition


def entry_maps(state: SPState) -> tuple[LinearMap, LinearMap]:
    """Return the all-gather by which a shard enters a region, and its backward pass."""
    return LazyMap(_enter), partial(_reduce_scatter, state)


def reduce_tokens(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    """Collective: sum the ranks' partial results, at the exit of one of ``layer``'s regions."""
    state = get_sp_state(layer)
    if state is None:
        return autograd.reduce_from_tp_region(x, _get_group(layer))
    state.gathered = None
    if not state.shards(_count_tokens(x)):
        return autograd.reduce_from_tp_region(x, state.group)
    return autograd.linear_map(x, partial(_reduce_scatter, state), autograd.identity)


def scatter_tokens(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    """Collective in backward: return this rank's share of the tokens, as rows of a matrix."""
    state, group, tokens = get_sp_state(layer), _get_group(layer), prod(x.shape[:-1])
    if state is not None and state.shards(_count_tokens(x)):
        state.entries[is_sharded(x)] += 1
        return autograd.linear_map(x, LazyMap(_own_rows, group), partial(_wrap, state, x.shape))
    rows = x.reshape(tokens, x.shape[-1])
    return autograd.scatter_to_tp_region(rows, even_partition(tokens, group.size), 0, group)


def gather_tokens(rows: torch.Tensor, shape: Sequence[int], layer: nn.Module) -> torch.Tensor:
    """Collective: undo `scatter_tokens`, for a result that has the full shape ``shape``."""
    state, group, tokens = get_sp_state(layer), _get_group(layer), prod(shape[:-1])
    if state is not None and shape[-1] and state.shards(tokens):
        return autograd.linear_map(rows, partial(_wrap, state, shape), LazyMap(_own_rows, group))
    maps = (partition.all_gather, partition.split_owned)
    fwd, bwd = (partial(each, even_partition(tokens, group.size), 0, group) for each in maps)
    return autograd.linear_map(rows, fwd, bwd).view(*shape)


def copy_all_tokens(x: torch.Tensor) -> torch.Tensor:
    """Collective: return a detached copy of an activation, and leave that as sharded as it is."""
    if isinstance(x, TokenShardedTensor):
        return autograd.linear_map(x.detach(), torch.clone, torch.clone)
    return x.detach().clone()


def _get_group(layer: nn.Module) -> Group:
    dims = module_state.get_dims(layer)
    assert dims is not None
    return dims.group("tp")


def _count_tokens(x: torch.Tensor) -> int:
    # Under context parallelism, the shape would count the tokens of its other ranks too.
    with no_torch_function_subclass():
        return prod(x.shape[:-1]) if x.numel() else 0


def _enter(x: torch.Tensor) -> torch.Tensor:
    if not (isinstance(x, TokenShardedTensor) and x._rows.is_sharded):
        return x
    rows = x._rows.enter()
    if not rows.state.is_running:
        return x._gather()
    rows.all_gather()  # Now, while all ranks are here.
    return wrap(rows, x.shape, x)


def _reduce_scatter(state: SPState, x: torch.Tensor) -> torch.Tensor:
    state.gathered, tokens = None, _count_tokens(x)
    if tokens < state.group.size:
        return collectives.all_reduce(x, state.group)
    state.check_exchange()
    counts = storage.element_counts(tokens, x.shape[-1], state.group)
    local = collectives.reduce_scatter_flat(x, counts, state.group)
    return wrap(storage.from_rows(state, local, tokens), x.shape)


def _own_rows(group: Group, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(rows, TokenShardedTensor) and rows._rows.is_sharded:
        offset = int(rows.storage_offset())
        if rows._rows.count_token_dims(rows.shape, rows.stride(), offset) == 1:
            return rows._rows.local_view(rows, 1).clone()
    return full_tensor(rows)[storage.own_tokens(len(rows), group)].clone()


def _wrap(state: SPState, shape: Sequence[int], rows: torch.Tensor) -> torch.Tensor:
    # A copy, since a write to the result would not show in the version of ``rows``.
    local = rows.detach().clone(memory_format=torch.contiguous_format)
    return wrap(storage.from_rows(state, local, prod(shape[:-1])), shape)
