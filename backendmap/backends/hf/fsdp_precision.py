"""The half-precision all-gathers of FSDP2 for a model in mixed precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from backendmap.distributed.process_group import TorchGroup, as_bytes


class RoundedAllGather:
    """FSDP2's all-gather, which sends some parameters in a narrower dtype and casts them back.

    It serves the root, whose gathered weights a loss may use outside autocast.

    Args:
        shards: for each parameter, the length of its padded shard, its dtype, and that to send.
    """

    def __init__(self, shards: Sequence[tuple[int, torch.dtype, torch.dtype]]) -> None:
        self._dtypes = [(stored, sent) for _, stored, sent in shards]
        self._stored_bytes = [length * stored.itemsize for length, stored, _ in shards]
        self._sent_bytes = [length * sent.itemsize for length, _, sent in shards]

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, **_: Any
    ) -> None:
        shards = zip(as_bytes(input_tensor).split(self._stored_bytes), self._dtypes, strict=True)
        message = torch.cat([_cast(shard, *dtypes) for shard, dtypes in shards])
        received = message.new_empty(group.size(), len(message))
        TorchGroup(group, message.device).all_gather(received.view(-1), message)
        targets = as_bytes(output_tensor).view(group.size(), -1).split(self._stored_bytes, 1)
        sources = received.split(self._sent_bytes, 1)
        for target, source, (stored, sent) in zip(targets, sources, self._dtypes, strict=True):
            target.copy_(_cast(source, sent, stored).view(target.shape))


def _cast(data: torch.Tensor, source: torch.dtype, target: torch.dtype) -> torch.Tensor:
    """Return the bytes of some values in another dtype."""
    if source == target:
        return data
    # A copy, because the values need not start at a multiple of their size.
    values = data.clone(memory_format=torch.contiguous_format).view(-1).view(source)
    return values.to(target).view(torch.uint8)
