"""How BMTrain and ModelCenter store layers."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import bmtrain as bmt
from torch import nn

from backendmap.backends.bmt import communicator, flat_shards, optimizers
from backendmap.plugin import Piece, Storage, isinstance_by_name


class BMTrainStorage(Storage):
    """Describes a ``DistributedParameter`` as a flat ZeRO shard, and unwraps Blocks."""

    _reads_whole = False

    def inner(self, module: nn.Module) -> nn.Module | None:
        return module._module if isinstance(module, bmt.Block) else None

    def scale(self, layer: nn.Module) -> float | None:
        attributes = vars(layer)
        for path, width in (("Linear", "dim_in"), ("Embedding", "dim_model")):
            if (
                isinstance_by_name(layer, f"model_center.layer.{path}")
                and attributes["length_scale"]
            ):
                return attributes[width] ** -0.5
        return None

    def piece(self, layer: nn.Module, name: str, tensor: Any) -> Piece | None:
        if not isinstance(tensor, bmt.DistributedParameter):
            return None
        if bmt.config["pipe_enabled"]:
            raise NotImplementedError(
                "BMTrain's pipeline parallelism is not supported. Start it without pipe_size."
            )
        # A rank holds a flat range of its tensor-parallel shard, which is often the full tensor.
        start = tensor._start_partition or 0
        stop = max(start, tensor._end_partition)
        elements = tensor.detach().view(-1)
        # While a Block runs, the parameter points at a gathered copy.
        gathered = tensor.dim() != 1 or elements.numel() != stop - start
        if gathered:
            elements = elements[start:stop]

        boxes = flat_shards.boxes_of_flat_shard(
            tensor, tensor._original_shape, bmt.config["rank"], start, stop
        )
        views = elements.split([prod(box.shard_sizes) for box in boxes]) if boxes else ()
        axes = [communicator.Communicator(tensor._zero_comm, communicator.device())]
        if flat_shards.is_tp_sharded(tensor):
            axes.append(communicator.get_communicator("tp_comm"))
        return Piece(
            tensor,
            tuple(tensor._tp_original_shape),
            [(box, view.view(box.shard_sizes)) for box, view in zip(boxes, views, strict=True)],
            tuple(axes),
            flat=True,
            locked="its Block is running on a gathered copy. Write between passes."
            if gathered
            else None,
            boxes=partial(flat_shards.boxes_by_rank, layer, name, tensor),
        )

    def written(self, layer: nn.Module, name: str, whole: Any) -> None:
        if bmt.config["initialized"]:
            communicator.load_stream_wait_compute()
            if (parameter := layer._parameters.get(name)) is not None:
                optimizers.note_write(parameter)
