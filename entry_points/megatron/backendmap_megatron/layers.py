"""Megatron's layers, made to take and return full tensors as torch's do.

Megatron's own gather_output and input_is_parallel=False need CUDA, and ignore fused weights.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp

from backendmap_megatron.input_check import check_replicated
from backendmap_megatron.outside_use import own_use


class FullColumnLinear(tp.ColumnParallelLinear):
    """A column-parallel linear that returns the full output."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # With a frozen weight, Megatron gives no gradient to a bias that it adds itself.
        with own_use(self):
            local, bias = super().forward(check_replicated(self, x).reshape(-1, x.shape[-1]))
        local = local if bias is None else local + bias.to(local.dtype)
        placed = local.new_zeros(len(local), self.output_size).index_copy(
            1, _local_feature_indices(self, x), local
        )
        full = tp.reduce_from_tensor_model_parallel_region(placed, group=self.tp_group)
        return _finalize_output(full.view(*x.shape[:-1], self.output_size))


class FullRowLinear(tp.RowParallelLinear):
    """A row-parallel linear that takes the full input."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = check_replicated(self, x).reshape(x.shape[:-1].numel(), self.input_size)
        shared = tp.copy_to_tensor_model_parallel_region(rows, group=self.tp_group)
        with own_use(self):
            full, _ = super().forward(shared.index_select(1, _local_feature_indices(self, x)))
        return _finalize_output(full.view(*x.shape[:-1], self.output_size))


class FullEmbedding(tp.VocabParallelEmbedding):
    """A vocabulary-parallel embedding with torch's bounds check and ``padding_idx``."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        # Megatron would give zeros for these.
        inside = ((check_replicated(self, ids) >= 0) & (ids < self.num_embeddings)).all()
        torch._assert_async(inside, f"An id is outside the {self.num_embeddings} embeddings.")
        with own_use(self):
            full = _finalize_output(super().forward(ids))
        if self.padding_idx is None:
            return full
        return full.where((ids != self.padding_idx)[..., None], full.detach())


def _local_feature_indices(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Return the global indices of the features that this rank holds."""
    segments = torch.arange(sum(layer.segments), device=x.device).split(layer.segments)
    return torch.cat(
        [segment.chunk(layer.tp_group.size())[layer.tp_group.rank()] for segment in segments]
    )


def _finalize_output(full: torch.Tensor) -> torch.Tensor:
    if full.requires_grad:
        full.register_hook(_refuse_create_graph)
    return full.clone()  # Autograd forbids an in-place operation on what Megatron returns.


def _refuse_create_graph(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "Megatron's layers give wrong gradients with create_graph=True. Leave that out, or "
            'convert the model to "hf" first.'
        )
