"""A data loader's state: its ``state_dict()``, and what torchdata leaves out of that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import (
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from backendmap.model.sampler import DistributedSampler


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


def _parts(loader: Any) -> dict[str, Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return {
        "dataset": getattr(loader, "dataset", None),
        "batch_sampler": batch_sampler,
        "sampler": getattr(loader if batch_sampler is None else batch_sampler, "sampler", None),
    }


def _describe(loader: Any) -> dict[str, Any]:
    sampler = _parts(loader)["sampler"]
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
        parts[key].set_epoch(epoch)
    loader.load_state_dict(saved["state"])
    # torchdata restores itself when it is next asked, and then draws a seed, which the unbroken
    # run did not draw at this step.
    loader.state_dict()
    if saved["generator"] is not None and getattr(loader, "generator", None) is not None:
        loader.generator.set_state(saved["generator"])
