"""Entering and leaving a tensor-parallel region, with or without sequence parallelism.

Code whose values differ between the tensor-parallel ranks takes each activation through
``autograd.copy_to_tp_region``, `full_tensor` or `scatter_tokens`, and returns its result through
`reduce_tokens` or `gather_tokens`. A token is an index into all dimensions but the last.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import nn

from backendmap.distributed import autograd
from backendmap.distributed.process_group import Group
from backendmap.model import module_state
from backendmap.parallel.tensor.head_partition import even_partition


def full_tensor(x: torch.Tensor) -> torch.Tensor:
    """Collective: return all tokens of an activation, such as the indices that a router chose."""
    return x


def reduce_tokens(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    """Collective: sum the ranks' partial results, at the exit of one of ``layer``'s regions."""
    return autograd.reduce_from_tp_region(x, _get_group(layer))


def scatter_tokens(x: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    """Collective in backward: return this rank's share of the tokens, as rows of a matrix."""
    rows, group = x.flatten(0, -2), _get_group(layer)
    return autograd.scatter_to_tp_region(rows, even_partition(len(rows), group.size), 0, group)


def gather_tokens(rows: torch.Tensor, shape: Sequence[int], layer: nn.Module) -> torch.Tensor:
    """Collective: undo `scatter_tokens`, for a result that has the full shape ``shape``."""
    group = _get_group(layer)
    partition = even_partition(prod(shape[:-1]), group.size)
    return autograd.gather_from_tp_region(rows.T, partition, group).T.contiguous().view(*shape)


def _get_group(layer: nn.Module) -> Group:
    dims = module_state.get_dims(layer)
    assert dims is not None
    return dims.group("tp")
