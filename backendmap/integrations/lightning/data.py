"""Data loaders by replica. Under the Trainer, an epoch's data depends only on seeds."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch, has_iterable_dataset
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from backendmap.checkpoint.loader_state import get_sampler
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.rng import HostRNG

_END = object()


def follow_replicas(loader: Any, dims: ParallelDims) -> None:
    """Seed a loader's workers by replica, where Lightning would by rank, and check its sampler."""
    sampler = get_sampler(loader)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas not in (1, dims.size("dp")):
        raise ValueError(
            f"The loader's DistributedSampler has {sampler.num_replicas} replicas, and the "
            f"model has {dims.size('dp')}. Leave the sampler out, or use backendmap's."
        )
    init = getattr(loader, "worker_init_fn", False)
    is_wanted = init is None and int(os.environ.get("PL_SEED_WORKERS", 0))
    if is_wanted or getattr(init, "func", init) is pl_worker_init_function:
        loader.worker_init_fn = partial(pl_worker_init_function, rank=dims.rank("dp"))


class _SeededSampler(DistributedSamplerWrapper):
    """This replica's share of a sampler's order, which all replicas draw from one seed."""

    def __init__(self, sampler: Any, dims: ParallelDims, get_seed: Callable[[], int]) -> None:
        if getattr(sampler, "generator", None) is not None:
            sampler = copy.copy(sampler)
            sampler.generator = torch.default_generator
        super().__init__(sampler, dims.size("dp"), dims.rank("dp"), shuffle=False)
        self._get_seed = get_seed

    def __iter__(self) -> Iterator[Any]:
        with HostRNG(self._get_seed(), self.epoch, 0).in_use():
            return iter(list(super().__iter__()))


def with_seeded_order(loader: Any, dims: ParallelDims) -> Any:
    """Replace Fabric's wrapper of a sampler, in which each rank and run draws its own order."""
    wrapper = get_sampler(loader)
    if type(wrapper) is not DistributedSamplerWrapper or wrapper.shuffle:
        return loader
    seed = wrapper.seed if loader.generator is None else loader.generator.initial_seed()
    return _update_dataloader(loader, _SeededSampler(wrapper.dataset._sampler, dims, lambda: seed))


class _LastRowApart(BatchSampler):
    """Batches whose last one has a single row, which on some replicas is padding."""

    def __iter__(self) -> Iterator[list[int]]:
        *batches, last = super().__iter__()
        return filter(None, [*batches, last[:-1], last[-1:]])

    def __len__(self) -> int:
        return -(-(len(self.sampler) - 1) // self.batch_size) + 1  # type: ignore[arg-type]


class EpochState:
    """What the loaders of one Trainer share.

    Attributes:
        seeds: each replica's seed, which checkpoints keep.
        is_padding: whether the last batch that a loader gave only repeats another replica's row.
    """

    def __init__(self, seeds: list[int], get_epoch: Callable[[], int]) -> None:
        self.seeds, self.get_epoch, self.is_padding = seeds, get_epoch, False


class ReplicaLoader:
    """One replica's batches. Its random numbers come from the seeds and the epoch alone.

    So the ranks of a replica get the same batches, and a resumed run can read an epoch again.

    Args:
        seed: takes the place of the replicas' seeds.
        shard: whether to give the loader a distributed sampler.
        is_evaluation: whether the rows that pad the replicas' shares get a batch of their own.
    """

    def __init__(
        self,
        loader: Any,
        dims: ParallelDims,
        shared: EpochState,
        seed: int | None,
        *,
        shard: bool,
        is_evaluation: bool,
    ) -> None:
        self._shared, self._dims, self._seed, self._is_padded = shared, dims, seed, False
        self._batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", 1)
        if isinstance(loader, DataLoader):
            loader = self._with_sampler(loader) if shard else copy.copy(loader)
            loader.generator = None
            follow_replicas(loader, dims)
            if is_evaluation:
                self._set_padding_apart(loader)
        self._loader = loader

    def _get_seed(self, replica: int) -> int:
        return self._shared.seeds[replica] if self._seed is None else self._seed

    def _with_sampler(self, loader: Any) -> Any:
        sampler = get_sampler(loader)
        if has_iterable_dataset(loader) or isinstance(sampler, DistributedSampler):
            return copy.copy(loader)
        if self._dims.size("dp") == 1 and not (
            _has_plain_batches(loader) and hasattr(sampler, "__len__")
        ):
            return copy.copy(loader)
        sampler = loader.sampler if sampler is None else sampler
        return _update_dataloader(
            loader, _SeededSampler(sampler, self._dims, partial(self._get_seed, 0))
        )

    def _set_padding_apart(self, loader: Any) -> None:
        sampler, batches = get_sampler(loader), loader.batch_sampler
        if not (isinstance(sampler, DistributedSampler) and _has_plain_batches(loader)):
            return
        remainder = len(sampler.dataset) % sampler.num_replicas  # type: ignore[arg-type]
        if remainder and not (sampler.drop_last or getattr(batches, "drop_last", False)):
            self._is_padded = sampler.rank >= remainder
            if batches is not None:
                # DataLoader refuses the assignment.
                vars(loader)["batch_sampler"] = _LastRowApart(sampler, batches.batch_size, False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._shared.get_epoch()
        _set_sampler_epoch(self._loader, epoch)
        private = HostRNG(self._get_seed(self._dims.rank("dp")), epoch, 1)
        with private.in_use():
            batches, count = iter(self._loader), 0
        while True:
            with private.in_use():
                batch, count = next(batches, _END), count + 1
            if batch is _END:
                return
            self._shared.is_padding = self._is_padded and count == len(self)
            yield batch

    def state_dict(self) -> dict[str, int]:
        """Return what a number of batches means. The Trainer keeps that number."""
        return {"dp": self._dims.size("dp"), "batch_size": self._batch_size}

    def load_state_dict(self, saved: Mapping[str, int]) -> None:
        """Raise unless the same number of batches has the same samples as it had."""
        dp, size = self._dims.size("dp"), self._batch_size
        is_strided = isinstance(get_sampler(self._loader), DistributedSampler)
        if dp != saved["dp"] and not (is_strided and _has_plain_batches(self._loader)):
            raise NotImplementedError(
                f"The checkpoint is from the middle of an epoch with dp={saved['dp']}, and the "
                "position of an iterable dataset, or of a sampler that shards by itself, means "
                f"nothing with dp={dp}. Keep dp, or resume from the end of an epoch."
            )
        if dp * size != saved["dp"] * saved["batch_size"]:
            raise ValueError(
                f"The checkpoint is from the middle of an epoch with dp={saved['dp']} and "
                f"batch_size={saved['batch_size']}. With dp={dp} and batch_size={size}, samples "
                "would be repeated or skipped. Keep their product, or resume from an epoch's end."
            )


def _has_plain_batches(loader: Any) -> bool:
    batches = loader.batch_sampler
    return batches is None or type(batches).__module__.startswith(("torch.", "torchdata."))
