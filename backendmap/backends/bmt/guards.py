"""Guards on the ``nn.Module`` methods that would corrupt a model on BMTrain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import bmtrain as bmt
import torch
from torch import nn

from backendmap.backends.bmt import communicator
from backendmap.plugin import tensor_refs


class GuardedModuleMixin(nn.Module):
    """Refuses pickling, casts, device moves, and a ``load_state_dict`` that BMTrain cannot do."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "A model on BMTrain cannot be pickled: this rank holds only a shard of it. "
            'Use full_state_dict(model), or convert(model, to="hf") first.'
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        sharded = (p for p in self.parameters() if isinstance(p, bmt.DistributedParameter))
        for dtype, device in {(p.dtype, p.device) for p in sharded}:
            probe = torch.empty(0, dtype=dtype, device=device)
            if fn(probe) is not probe:
                raise RuntimeError(
                    "A model on BMTrain cannot change its dtype or device. Do that before "
                    'convert(model, to="bmt"). If a trainer is moving it, import Trainer from '
                    "backendmap.integrations.transformers, or SFTTrainer from "
                    "backendmap.integrations.trl."
                )
        return super()._apply(fn, *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        for ref in tensor_refs(self):
            if ref.is_persistent and not isinstance(ref.raw, bmt.DistributedParameter):
                raise NotImplementedError(
                    f"BMTrain's load_state_dict cannot load {ref.path}, which is not a "
                    "distributed parameter. Use load_full_state_dict(model, state)."
                )
        result = super().load_state_dict(*args, **kwargs)
        communicator.load_stream_wait_compute()
        return result
