"""``DistributedSampler``: torch's sampler, over a model's data-parallel replicas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils import data

from backendmap.model.topology import parallel_dims


class DistributedSampler(data.DistributedSampler[int]):
    """torch's ``DistributedSampler``, which gives the ranks of one replica the same samples.

    At the same global batch size, each step takes the same samples on any layout. In torchdata's
    ``StatefulDataLoader`` its position counts the samples of all replicas, so `checkpoint.load`
    restores it with any ``dp``. Call ``set_epoch`` before each epoch. Never communicates.

    Args:
        dataset: a dataset with a length.
        model: the model, after `parallelize` or `convert`.
        shuffle: whether to shuffle, by the seed and the epoch.
        seed: the seed of the order, the same on all ranks.
        drop_last: whether to drop the last samples if the replicas cannot share them evenly.
            Otherwise the first are repeated.

    Raises:
        TypeError: ``model`` is not a module, or the dataset has no length.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model, rows = torch.nn.Linear(2, 3), torch.rand(8, 2)
        sampler = bm.DistributedSampler(rows, model)
        assert len(torch.utils.data.DataLoader(rows, batch_size=2, sampler=sampler)) == 4
        ```
    """

    def __init__(
        self,
        dataset: Any,
        model: nn.Module,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Expected the model after the dataset, found {type(model).__name__}. The number "
                "of replicas and the rank come from it: DistributedSampler(dataset, model)."
            )
        dims = parallel_dims(model)
        super().__init__(dataset, dims.size("dp"), dims.rank("dp"), shuffle, seed, drop_last)

    def __iter__(self) -> Iterator[int]:
        return _SamplerIterator(self)


class _SamplerIterator(Iterator[int]):
    """One epoch. torchdata saves its state as of the last batch that the loader gave."""

    def __init__(self, sampler: DistributedSampler) -> None:
        self._sampler, self._position, self._is_restored = sampler, 0, False
        self._set_epoch(sampler.epoch)

    def _set_epoch(self, epoch: int) -> None:
        sampler = self._sampler
        one_replica: data.DistributedSampler[int] = data.DistributedSampler(
            sampler.dataset, 1, 0, sampler.shuffle, sampler.seed
        )
        one_replica.set_epoch(epoch)
        self._epoch, self._order = epoch, list(one_replica)

    def __next__(self) -> int:
        sampler, size = self._sampler, len(self._order)
        if self._position + (sampler.num_replicas if sampler.drop_last else 1) > size:
            raise StopIteration
        if self._is_restored and self._epoch != sampler.epoch:
            raise ValueError(
                f"The loader was restored in the middle of epoch {self._epoch}, but its sampler is "
                f"at epoch {sampler.epoch}. Start the loop over epochs at {self._epoch}, which is "
                "sampler.epoch after checkpoint.load()."
            )
        index = self._order[(self._position + sampler.rank) % size]
        self._position += sampler.num_replicas
        return index

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "position": self._position, "size": len(self._order)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state["size"] != len(self._order):
            raise ValueError(
                f"The dataset has {len(self._order)} samples, and had {state['size']} when the "
                "loader was saved. Use the same one, or leave out loader= to start its data again."
            )
        self._set_epoch(state["epoch"])
        self._position, self._is_restored = state["position"], True
