"""The weights that several stages hold, such as an embedding that is tied to the head."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.core.messages import format_names
from backendmap.distributed.consensus import all_equal, all_reduce_max, sample_checksum
from backendmap.distributed.device_mesh import control_group, get_group
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef, to_local
from backendmap.optim.grad_buckets import mark_averaged


class TiedWeights:
    """Sums the gradients of one step over the pipeline ranks that hold the same parameter."""

    def __init__(self, refs: Sequence[ParamRef], dims: ParallelDims) -> None:
        self._dims = dims
        by_ranks: dict[tuple[int, ...], list[ParamRef]] = {}
        for ref in refs:
            placement = module_state.get_stage_placement(ref.layer, ref.name)
            if placement and len(placement.ranks) > 1 and placement.is_held and ref.is_parameter:
                by_ranks.setdefault(placement.ranks, []).append(ref)
        self._refs = {ranks: traversal.unique_refs(by_ranks[ranks]) for ranks in sorted(by_ranks)}

    def _get_groups(self, holders: tuple[int, ...]) -> tuple[Group, Group]:
        ranks = tuple(self._dims.ranks("pp")[holder] for holder in holders)
        group = get_group(ranks, self._dims.device)
        return group, control_group(group, ranks)

    def compare_copies(self) -> ValueError | None:
        """Collective: return an error if samples of the stages' copies differ."""
        error = None
        for holders, refs in self._refs.items():
            with no_torch_function_subclass():
                checksum = sample_checksum(to_local(p, p) for p in map(_stored, refs))
            if not all_equal([self._get_groups(holders)[1]], checksum):
                error = ValueError(
                    f"The pipeline stages' copies of {format_names(r.path for r in refs)} differ. "
                    "Set weights before parallelize(), or alike on all ranks, as with write()."
                )
        return error

    def start_step(self) -> None:
        """Leave the gradients of earlier steps on one rank, so that the sum counts them once."""
        for holders, refs in self._refs.items():
            for param in map(_stored, refs if holders[0] != self._dims.rank("pp") else ()):
                param.grad = None

    @torch.no_grad()
    def finish_step(self) -> None:
        """Collective: give each copy the sum of the gradients."""
        for holders, refs in self._refs.items():
            group, control = self._get_groups(holders)
            params = [param for param in map(_stored, refs) if param.requires_grad]
            with no_torch_function_subclass():
                flags = [int(param.grad is not None) for param in params]
                for param in compress(params, all_reduce_max([control], [*flags, 0])):
                    group.all_reduce(to_local(param, _dense_grad(param)))
                    mark_averaged(param)


def _stored(ref: ParamRef) -> nn.Parameter:
    # FSDP2 may have left its gathered copy on the layer.
    return ref.piece().tensor  # type: ignore[return-value]


def _dense_grad(param: torch.Tensor) -> torch.Tensor:
    if param.grad is None:
        param.grad = torch.zeros_like(param, memory_format=torch.contiguous_format)
    elif param.grad.is_sparse or not param.grad.is_contiguous():
        param.grad = param.grad.to_dense().contiguous()
    return param.grad
