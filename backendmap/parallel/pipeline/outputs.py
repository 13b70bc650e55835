"""Giving every stage what only the last one has computed: the model's output and its buffers."""

from __future__ import annotations

import json
from typing import Any

import torch

from backendmap.distributed import collectives
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import as_bytes
from backendmap.model import containers
from backendmap.parallel.pipeline import records, shards


def broadcast_output(output: Any, dims: ParallelDims, source: int) -> Any:
    """Collective over the pipeline: return the output that the rank ``source`` of it has."""
    encoder, text = records.Encoder({}), ""
    if dims.rank("pp") == source:
        output = containers.map_tensors(shards.full_tensor, output)
        text = json.dumps(encoder.encode(output, records.OUTPUT))
    gathered = collectives.all_gather_bytes(text.encode(), dims._control_group("pp"))

    def broadcast(path: str, shape: list[int], dtype: torch.dtype, device: torch.device) -> Any:
        own = encoder.tensors.get(path)
        tensor = torch.empty(shape, dtype=dtype, device=dims.device) if own is None else own
        return _broadcast(tensor, dims, source).to(device)

    return records.decode(json.loads(gathered[source]), records.OUTPUT, {}, broadcast, dims.device)


def broadcast_buffer(buffer: torch.Tensor, dims: ParallelDims, source: int) -> None:
    """Collective over the pipeline: overwrite a buffer with that of the rank ``source`` of it."""
    buffer.data.copy_(_broadcast(buffer.detach(), dims, source))


def _broadcast(tensor: torch.Tensor, dims: ParallelDims, source: int) -> torch.Tensor:
    tensor = tensor.to(dims.device).contiguous()
    if tensor.numel():
        dims.group("pp").broadcast(as_bytes(tensor), source)
    return tensor
