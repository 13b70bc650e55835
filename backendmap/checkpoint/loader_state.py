"""A data loader's state: its ``state_dict()``, and what torchdata leaves out of that."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from backendmap.checkpoint import serialization
from backendmap.distributed import rng
from backendmap.model.sampler import DistributedSampler

# In torchdata's state: whether the loop over the batches has ended.
FINISHED = "_iterator_finished"


def named_loaders(loader: Any) -> dict[str, Any]:
    """Return the argument ``loader`` as a dict by name. Raise unless each loader has state."""
    if loader is None:
        return {}
    loaders = dict(loader) if isinstance(loader, Mapping) else {"loader": loader}
    for name, each in loaders.items():
        if not (isinstance(name, str) and _is_stateful(each)):
            raise TypeError(
                "Expected loader as a StatefulDataLoader of torchdata, or a dict of them by name, "
                f"found a {type(each).__name__} under {name!r}. A DataLoader has no position."
            )
    return loaders


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def get_sampler(loader: Any) -> Any:
    """Return the sampler that a loader draws from; None if its batch sampler hides that."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)


def _parts(loader: Any) -> dict[str, Any]:
    return {
        "dataset": getattr(loader, "dataset", None),
        "batch_sampler": getattr(loader, "batch_sampler", None),
        "sampler": get_sampler(loader),
    }


def _describe(loader: Any) -> dict[str, Any]:
    sampler = get_sampler(loader)
    return {
        "num_workers": getattr(loader, "num_workers", None),
        "sampler": type(sampler).__name__,
        "sampler's seed": getattr(sampler, "seed", None),
    }


def get_state(name: str, loader: Any) -> dict[str, Any]:
    """Return a loader's state. Raise if that would not bring back the same samples."""
    parts = _parts(loader)
    sampler = parts["sampler"]
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    if is_random and not _is_stateful(sampler):
        raise NotImplementedError(
            f"The {type(sampler).__name__} of {name!r} keeps no state, so it would resume in "
            "another order. Use backendmap.DistributedSampler, or give it a state_dict()."
        )
    if not getattr(loader, "in_order", True):
        raise NotImplementedError(
            f"{name!r} has in_order=False, so its position does not say which samples it has "
            "given. Leave that option out."
        )
    state, generator = loader.state_dict(), getattr(loader, "generator", None)
    return {
        "state": state,
        "settings": _describe(loader),
        "generator": None if generator is None else generator.get_state(),
        "epochs": {
            key: int(part.epoch)
            for key, part in parts.items()
            if hasattr(part, "set_epoch") and hasattr(part, "epoch")
        },
    }


def check_state(name: str, loader: Any, saved: Mapping[str, Any]) -> None:
    """Raise unless a loader is built like the one whose state was saved."""
    for key, value in _describe(loader).items():
        if saved["settings"][key] != value:
            raise ValueError(
                f"The {key} of {name!r} is {value}, and was {saved['settings'][key]} when it was "
                "saved. Build the loader as it was, or leave out loader= to start its data again."
            )


def check_resharding(name: str, loader: Any, saved_dp: int, dp: int) -> None:
    """Raise unless a loader's position means the same with another number of replicas."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset) or _is_stateful(dataset):
        cause = "its dataset is iterable or has state, which belongs to one replica"
    elif not isinstance(getattr(loader, "sampler", None), DistributedSampler):
        cause = "only a backendmap.DistributedSampler, as sampler=, counts over all replicas"
    elif getattr(loader, "snapshot_every_n_steps", 1) != 1:
        cause = "with its snapshot_every_n_steps, it counts one replica's batches"
    else:
        return
    raise NotImplementedError(
        f"{name!r} was saved with dp={saved_dp} and cannot resume with dp={dp}: {cause}. "
        f"Resume with dp={saved_dp}, or leave out loader= to start its data again."
    )


def set_state(loader: Any, saved: Mapping[str, Any]) -> None:
    """Restore a loader. This may draw from torch's generator, and iterating afterwards does not."""
    parts = _parts(loader)
    for key, epoch in saved["epochs"].items():
        getattr(parts[key], "__dict__", {}).pop("set_epoch", None)  # That of an earlier load.
        parts[key].set_epoch(epoch)
    loader.load_state_dict(saved["state"])
    # torchdata restores itself when it is next asked, and then draws a seed, which the unbroken
    # run did not draw at this step.
    is_iterable = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    is_read_again = is_iterable and not (
        _is_stateful(parts["dataset"]) or saved["settings"]["num_workers"]
    )
    with _warning_of_draws(loader) if is_read_again else nullcontext():
        loader.state_dict()
    if saved["generator"] is not None and getattr(loader, "generator", None) is not None:
        loader.generator.set_state(saved["generator"])
    if "sampler" in saved["epochs"] and FINISHED in saved["state"]:
        _watch_next_epoch(loader, parts["sampler"], saved["state"])


@contextmanager
def _warning_of_draws(loader: Any) -> Iterator[None]:
    """Warn if the dataset draws from a global generator, whose state at the start is not saved."""

    def get_states() -> object:
        return serialization.encode(rng.get_rng_states(torch.device("cpu")), "")

    before, generator = get_states(), loader.generator
    loader.generator = generator or torch.Generator()  # For the loader's own seed.
    try:
        yield
    finally:
        loader.generator = generator
    if get_states() != before:
        warnings.warn(
            f"{type(loader.dataset).__name__} has no state_dict(), and drew other random numbers "
            "as it was read again up to its position. If they decide its order, samples are "
            "repeated and skipped. Seed it by the epoch, or give it a state_dict().",
            stacklevel=1,
        )


def _watch_next_epoch(loader: Any, sampler: Any, saved: Mapping[str, Any]) -> None:
    """At an epoch's end, torchdata would give the next one no batches, or the same one again."""
    epoch, snapshot = sampler.epoch, saved.get("_snapshot")  # Only a loader with workers has one.
    batches = (
        snapshot["_snapshot_step"] + saved["_steps_since_snapshot"]
        if snapshot
        else saved["_num_yielded"]
    )

    def set_epoch(number: int) -> None:
        if number == epoch and saved[FINISHED]:
            raise ValueError(
                f"The loader was saved after epoch {epoch} had ended, and would give all of it "
                f"again. Start the loop over epochs at {epoch + 1}."
            )
        if number != epoch and not loader.state_dict()[FINISHED] and batches >= len(loader):
            next(iter(loader), None)
        del sampler.set_epoch
        sampler.set_epoch(number)

    sampler.set_epoch = set_epoch
