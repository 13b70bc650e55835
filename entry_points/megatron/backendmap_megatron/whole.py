"""Megatron's layers, made to take and return whole tensors as torch's do.

Megatron's own gather_output and input_is_parallel=False need CUDA, and ignore fused weights.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp

from backendmap.plugin import Group


class WholeColumnLinear(tp.ColumnParallelLinear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # With a frozen weight, Megatron gives no gradient to a bias that it adds itself.
        mine, bias = super().forward(_same_on_all(self, x).reshape(-1, x.shape[-1]))
        mine = mine if bias is None else mine + bias.to(mine.dtype)
        placed = mine.new_zeros(len(mine), self.output_size).index_copy(1, _held(self, x), mine)
        whole = tp.reduce_from_tensor_model_parallel_region(placed, group=self.tp_group)
        return _result(whole.view(*x.shape[:-1], self.output_size))


class WholeRowLinear(tp.RowParallelLinear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = _same_on_all(self, x).reshape(x.shape[:-1].numel(), self.input_size)
        shared = tp.copy_to_tensor_model_parallel_region(rows, group=self.tp_group)
        whole, _ = super().forward(shared.index_select(1, _held(self, x)))
        return _result(whole.view(*x.shape[:-1], self.output_size))


class WholeEmbedding(tp.VocabParallelEmbedding):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        # Megatron would give zeros for these.
        inside = ((_same_on_all(self, ids) >= 0) & (ids < self.num_embeddings)).all()
        torch._assert_async(inside, f"An id is outside the {self.num_embeddings} embeddings.")
        whole = _result(super().forward(ids))
        if self.padding_idx is None:
            return whole
        return whole.where((ids != self.padding_idx)[..., None], whole.detach())


def _held(layer: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return the numbers of the features that this rank holds."""
    runs = torch.arange(sum(layer.segments), device=whole.device).split(layer.segments)
    return torch.cat([run.chunk(layer.tp_group.size())[layer.tp_group.rank()] for run in runs])


def _same_on_all(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Collective: return ``x``, unless the group's ranks differ in it by more than rounding."""
    if layer.tp_group.size() > 1:
        flat = x.detach().flatten().float()
        mark = (flat * torch.arange(len(flat), device=flat.device).cos()).sum()
        count = mark.new_tensor(len(flat))
        ends = torch.stack([mark, -mark, count, -count, flat.norm()])
        Group.of(layer.tp_group).all_reduce(ends, "max")
        torch._assert_async(
            ~(ends[0] + ends[1] > 1e-3 * ends[4]) & (ends[2] == -ends[3]),
            "The ranks of a tensor-parallel group have different inputs. Give them the same "
            "batch, and for dropout the same seed.",
        )
    return x


def _result(whole: torch.Tensor) -> torch.Tensor:
    if whole.requires_grad:
        whole.register_hook(_first_order_only)
    return whole.clone()  # Autograd forbids an operation in place on what Megatron returns.


def _first_order_only(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "Megatron's layers give wrong gradients with create_graph=True. Leave that out, or "
            'convert the model to "hf" first.'
        )
