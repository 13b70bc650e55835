"""Which rows or columns of a weight Megatron gives each rank."""

from dataclasses import replace
from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.module import Float16Module
from torch import nn

from backendmap.plugin import Piece, Storage

LINEARS = (layers.ColumnParallelLinear, layers.RowParallelLinear)


class MegatronStorage(Storage):
    """Describes the shards of Megatron's tensor-parallel layers, and unwraps its wrappers."""

    def inner(self, module: nn.Module) -> nn.Module | None:
        return module.module if isinstance(module, _BaseDataParallel | Float16Module) else None

    def is_logical(self, layer: nn.Module, name: str) -> bool:
        return not (name == "_extra_state" and isinstance(layer, LINEARS))  # Always None.

    def piece(self, layer: Any, name: str, tensor: Any) -> Piece | None:
        if isinstance(layer, layers.ColumnParallelLinear) and name in ("weight", "bias"):
            dim, size = 0, layer.output_size
        elif isinstance(layer, layers.RowParallelLinear) and name == "weight":
            dim, size = 1, layer.input_size
        elif isinstance(layer, layers.VocabParallelEmbedding) and name == "weight":
            dim, size = 0, layer.num_embeddings
        else:
            return None
        stages = (
            parallel_state.is_initialized()
            and parallel_state.get_pipeline_model_parallel_world_size()
        )
        if stages > 1 or (vars(layer).get("is_expert") and layer.expert_parallel):
            raise NotImplementedError(
                "Megatron's pipeline and expert parallelism are not supported. Build the model "
                "with tensor and data parallelism only."
            )
        if hasattr(tensor, "__tensor_flatten__"):
            raise NotImplementedError(
                "Megatron's layers under FSDP are not supported. Use the model without FSDP."
            )
        if layer.tp_group is None:
            return None
        piece = Piece.split(tensor, dim, get_segments(layer, size), layer.tp_group)
        stale = "Megatron's optimizer has its own copy. Write before making the optimizer."
        return replace(piece, locked=stale) if hasattr(tensor, "main_param") else piece


def get_segments(layer: Any, size: int) -> list[int]:
    """Return the lengths of the fused segments: ``layer.segments``, or ``stride`` equal ones."""
    if "segments" in vars(layer):
        return list(layer.segments)
    for tensor in layer._parameters.values():
        if getattr(tensor, "tensor_model_parallel", False):
            return [size // tensor.partition_stride] * tensor.partition_stride
    gated = getattr(vars(layer).get("config"), "gated_linear_unit", False)
    if gated and isinstance(layer, layers.ColumnParallelLinear) and layer.tp_group.size() > 1:
        raise ValueError(
            "With perform_initialization=False, Megatron forgets whether a linear is fused. Set "
            f"layer.segments = [{size}], or [{size // 2}] * 2 for a gated MLP's linear_fc1."
        )
    return [size]
