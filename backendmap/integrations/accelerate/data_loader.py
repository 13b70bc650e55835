"""A data loader that gives each data-parallel replica its share of a global batch.

The ranks of a replica must get the same batch, and a resumed run the batches that it would have
had. So all that loads a batch draws its random numbers from a seed of that batch's position.
Accelerate's ``skip_first_batches`` rebuilds a loader from its dataset and its batch sampler, which
is why this is done in those two, and not in a subclass of the loader.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count, cycle, islice, pairwise
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import data_loader
from accelerate.state import GradientState
from accelerate.utils import DataLoaderConfiguration, broadcast_object_list
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.rng import HostRNG

# How many samples each replica has of a global batch, if they do not all have a full batch.
BatchSizes = list[int] | None

_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Epochs:
    """The passes over one loader's data, whose state is the same on all ranks.

    Attributes:
        global_batch_size: the samples in a step, or the batches if their size is not known.
        sizes: the `BatchSizes` of the batch in use, indexed by the loader's ``end_of_dataloader``.
            The loader is one batch ahead until then.
        is_over: whether a loader has read this epoch's last batch.
    """

    def __init__(self, loader: DataLoader[Any], seed: int | None, batches: int) -> None:
        self.global_batch_size = (loader.batch_size or 1) * batches
        self.sizes: list[BatchSizes] = [None, None]
        self._loader_generator = loader.generator
        self._generator = getattr(data_loader.get_sampler(loader), "generator", None)
        self.seed = torch.initial_seed() if seed is None else seed
        self.epoch, self.is_over = 0, False
        self._started: dict[str, Any] = {"epoch": None}
        self._repeats = 0
        self.load_state_dict(broadcast_object_list([self.state_dict()])[0])

    def is_being_read(self) -> bool:
        return get_epochs(GradientState().active_dataloader) is self

    def state_dict(self) -> dict[str, Any]:
        """Return the state at the start of the current epoch."""
        return self._started if self._started["epoch"] == self.epoch else self._state(0)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.epoch, self._repeats = state["seed"], state["epoch"], state["repeats"]
        self._started = {"epoch": None}
        if self._generator is not None:
            self._generator.set_state(state["generator"])

    def _state(self, repeats: int) -> dict[str, Any]:
        generator = None if self._generator is None else self._generator.get_state()
        return {"seed": self.seed, "epoch": self.epoch, "repeats": repeats, "generator": generator}

    def run(self, source: Iterable[Any]) -> Iterator[tuple[object, Any]]:
        """Yield each item of one pass over ``source``, after a key for its random numbers."""
        # A loop that breaks off does not advance the epoch, and must not see the same order again.
        repeats = self._started["repeats"] + 1 if self._started["epoch"] == self.epoch else 0
        self._started, self._repeats = self._state(repeats + self._repeats), 0
        key = self.seed, self.epoch, self._started["repeats"]
        if self._generator is not None and self._generator is self._loader_generator:
            # torch's own loader draws its workers' seed before it shuffles.
            torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        states = HostRNG(key)
        with states.in_use():
            items = iter(source)
        for index in count():
            with states.in_use():
                item = next(items, None)
            if item is None:
                return
            yield (key, index), item


class _Splitter(NamedTuple):
    """Divides the samples of a global batch among the replicas."""

    replicas: int
    batch_size: int | None
    even_batches: bool

    def split(self, samples: list[Any]) -> list[list[Any]]:
        size = self.batch_size or ceil(len(samples) / self.replicas)
        return [samples[index * size : (index + 1) * size] for index in range(self.replicas)]

    def fill(self, batches: list[Any]) -> tuple[list[Any], BatchSizes]:
        """Give each replica a batch, since all must call the model. Return the true sizes too."""
        sizes = [len(batch) if self.batch_size else 1 for batch in batches]
        sizes += [0] * (self.replicas - len(batches))
        if min(sizes) == (self.batch_size or 1):
            return batches, None
        if self.replicas == 1:
            return batches, sizes
        if not self.batch_size:
            return list(islice(cycle(batches), self.replicas)), sizes
        spare = cycle([sample for batch in batches for sample in batch])
        least = self.batch_size if self.even_batches else 1
        batches = [*batches, *[[]] * (self.replicas - len(batches))]
        return [[*batch, *islice(spare, max(least - len(batch), 0))] for batch in batches], sizes


class _Indices(NamedTuple):
    key: object
    indices: Any


class _BatchSampler(data_loader.BatchSamplerShard):
    """Yields this replica's indices of each global batch, with the key for their random numbers."""

    def __init__(
        self, batches: Any, epochs: Epochs, replicas: int, rank: int, config: Any, dataset: Any
    ) -> None:
        super().__init__(batches, replicas, rank, config.split_batches)
        self._epochs, self._pads = epochs, config.even_batches
        self._sources: tuple[Any, ...] = batches, getattr(batches, "sampler", None), dataset

    def set_epoch(self, epoch: int) -> None:
        self._epochs.epoch, self._epochs.is_over = epoch, False
        for source in self._sources:
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)

    def __iter__(self) -> Iterator[_Indices]:
        for key, (batches, sizes) in self._epochs.run(self._global_batches()):
            self._epochs.sizes[:] = None, sizes
            yield _Indices((key, self.process_index), batches[self.process_index])
        self._epochs.is_over = self._epochs.is_being_read()

    def _global_batches(self) -> Iterator[tuple[list[Any], BatchSizes]]:
        replicas, batches = self.num_processes, iter(self.batch_sampler)
        size = self.batch_size // replicas if self.split_batches else self.batch_size
        splitter = _Splitter(replicas, size, self._pads)
        groups: Iterator[list[Any]] = iter(lambda: list(islice(batches, replicas)), [])
        if self.split_batches:
            groups = map(splitter.split, batches)
        for group, following in pairwise(chain(groups, [None])):
            assert group is not None
            if following is None:
                if len(group) == replicas or not self.drop_last:
                    yield splitter.fill(group)
            elif self.split_batches and not all(group):
                raise ValueError(
                    f"A batch in the middle of the epoch is too short for {replicas} replicas. "
                    "Leave out split_batches."
                )
            else:
                # Some samplers have short batches anywhere. Only the last one's sizes are known.
                yield group, None


class _MapDataset(Dataset[Any]):
    """Loads and collates a batch under its seed. Otherwise it stands for the user's dataset."""

    def __init__(self, loader: DataLoader[Any], sampler: _BatchSampler, epochs: Epochs) -> None:
        is_batched = loader.batch_sampler is not None
        vars(self).update(_dataset=loader.dataset, _collate=loader.collate_fn, epochs=epochs)
        vars(self).update(_is_batched=is_batched, set_epoch=sampler.set_epoch)

    def __getitems__(self, batch: _Indices) -> Any:
        with HostRNG(batch.key).in_use():
            if not self._is_batched:
                return self._collate(self._dataset[batch.indices])
            if getitems := getattr(self._dataset, "__getitems__", None):
                return self._collate(getitems(batch.indices))
            return self._collate([self._dataset[index] for index in batch.indices])

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # As a worker_init_fn does to get_worker_info().dataset.
        setattr(self._dataset, name, value)


def _collate_shares(
    splitter: _Splitter, collate: Callable[[Any], Any], only: int | None, samples: list[Any]
) -> tuple[list[Any], BatchSizes]:
    """Return each replica's batch of the samples, or None for those other than ``only``."""
    shares, sizes = splitter.fill(splitter.split(samples))
    return [collate(s) if only in (None, i) else None for i, s in enumerate(shares)], sizes


class _IterableDataset(IterableDataset[Any]):
    """Yields this replica's batches of a stream, which rank 0 alone reads if it dispatches."""

    def __init__(
        self, loader: DataLoader[Any], epochs: Epochs, dims: ParallelDims, config: Any
    ) -> None:
        self.dataset: Any = loader.dataset
        self.epochs, self._dims = epochs, dims
        self._dispatches = config.dispatch_batches is not False and dims.size() > 1
        replicas, size = dims.size("dp"), loader.batch_size
        if size and config.split_batches:
            if size % replicas:
                raise ValueError(f"split_batches needs a batch size that {replicas} divides.")
            size //= replicas
        self._splitter = _Splitter(replicas, size, config.even_batches)
        only = None if self._dispatches else dims.rank("dp")
        shares = partial(_collate_shares, self._splitter, loader.collate_fn, only)
        self._loader = DataLoader(
            loader.dataset,
            batch_size=size and size * replicas,
            drop_last=loader.drop_last,
            collate_fn=shares if size else loader.collate_fn,
            **{name: getattr(loader, name) for name in _WORKER_OPTIONS},
        )

    def set_epoch(self, epoch: int) -> None:
        self.epochs.epoch, self.epochs.is_over = epoch, False
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.dataset)

    def count_batches(self) -> int:
        return ceil(len(self._loader) / (1 if self._splitter.batch_size else self._dims.size("dp")))

    def __iter__(self) -> Iterator[Any]:
        items = (item for _, item in self.epochs.run(self._global_batches()))
        while item := self._next_share(items):
            batch, sizes = item
            self.epochs.sizes[:] = self.epochs.sizes[1], sizes
            yield batch
        self.epochs.is_over = self.epochs.is_being_read()

    def _global_batches(self) -> Iterator[tuple[list[Any], BatchSizes]]:
        batches = iter(self._loader)
        if self._splitter.batch_size:
            yield from batches
            return
        while group := list(islice(batches, self._splitter.replicas)):
            yield self._splitter.fill(group)

    def _next_share(self, items: Iterator[Any]) -> tuple[Any, BatchSizes] | None:
        """Collective, if rank 0 dispatches: return this replica's next batch; None at the end."""
        dims = self._dims
        item = next(items, None) if dims.rank() == 0 or not self._dispatches else None
        shares = [item and (item[0][dims.rank("dp", of=r)], item[1]) for r in range(dims.size())]
        if not self._dispatches:
            return shares[dims.rank()]
        received: list[Any] = [None]
        dist.scatter_object_list(received, shares, src=0)
        return received[0]


class _Loader(data_loader.DataLoaderShard):
    iteration: int

    def count_epochs(self) -> int:
        """Return the epoch, counting one that a copy from ``skip_first_batches`` has finished."""
        epochs = self.dataset.epochs
        if epochs.is_over and not epochs.is_being_read():
            self.iteration, epochs.is_over = epochs.epoch + 1, False
        return self.iteration

    def __iter__(self) -> Any:
        self.count_epochs()
        return super().__iter__()


class _IterableLoader(_Loader):
    """Its dataset yields batches, but counts samples as the user's does."""

    def __len__(self) -> int:
        return self.dataset.count_batches()

    @property
    def total_batch_size(self) -> int:
        return self.dataset.epochs.global_batch_size


def _identity(batch: Any) -> Any:
    return batch


def prepare_data_loader(
    loader: DataLoader[Any],
    dims: ParallelDims,
    device: torch.device | None,
    config: DataLoaderConfiguration,
) -> data_loader.DataLoaderShard:
    """Collective: return a loader of this replica's batches, on ``device`` if one is given."""
    if loader.num_workers and not loader.in_order:
        raise ValueError(
            "With in_order=False, the ranks would get the workers' batches in different orders. "
            "Leave it out."
        )
    epochs = Epochs(loader, config.data_seed, 1 if config.split_batches else dims.size("dp"))
    options = {
        "device": device,
        "collate_fn": _identity,
        "pin_memory": loader.pin_memory,
        # Or else each pass would draw from the generator that dropout uses.
        "generator": torch.Generator(),
        "use_stateful_dataloader": config.use_stateful_dataloader or hasattr(loader, "state_dict"),
        "_drop_last": loader.drop_last,
        "_non_blocking": config.non_blocking,
    }
    if isinstance(loader.dataset, IterableDataset):
        stream = _IterableDataset(loader, epochs, dims, config)
        return _IterableLoader(stream, batch_size=None, **options)

    batches: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if config.use_seedable_sampler and loader.batch_sampler is not None:
        batches = data_loader.prepare_data_loader(
            loader, None, 1, 0, use_seedable_sampler=True, data_seed=epochs.seed
        ).batch_sampler
    is_sharded = isinstance(getattr(batches, "sampler", batches), DistributedSampler)
    replicas, rank = (1, 0) if is_sharded else (dims.size("dp"), dims.rank("dp"))
    sampler = _BatchSampler(batches, epochs, replicas, rank, config, loader.dataset)
    options |= {name: getattr(loader, name) for name in _WORKER_OPTIONS}
    dataset = _MapDataset(loader, sampler, epochs)
    return _Loader(dataset, batch_sampler=sampler, **options)


def get_epochs(loader: Any) -> Epochs | None:
    """Return the `Epochs` of a loader, if it is from `prepare_data_loader`."""
    dataset = getattr(loader, "dataset", None)
    return dataset.epochs if isinstance(dataset, _MapDataset | _IterableDataset) else None


def get_batch_sizes(loader: Any, replicas: int, *, forget: bool = False) -> BatchSizes:
    """Return the sizes of the global batch that a loader has yielded last."""
    if (epochs := get_epochs(loader)) is None:
        return None
    sizes = epochs.sizes[loader.end_of_dataloader]
    if forget:
        epochs.sizes[loader.end_of_dataloader] = None
    # A sampler that deals the samples out by itself knows only of this replica's.
    return sizes if sizes and len(sizes) == replicas else None
