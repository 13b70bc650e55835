"""torchmetrics over replicas. On its own it gathers from every rank, and so counts rows twice."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torchmetrics.metric
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors


def gather_over(resolve_group: Callable[[Any], Any], modules: Iterable[object] = ()) -> None:
    """Have all metrics gather over another group. Those in ``modules`` do so for good."""

    # A function, which a deep copy of a metric shares.
    def gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
        return gather_all_tensors(tensor, resolve_group(group))

    # A metric need not be in any module that Lightning sees.
    torchmetrics.metric.gather_all_tensors = gather
    for metric in (each for each in modules if isinstance(each, Metric)):
        if (
            metric.dist_sync_fn is None
            or getattr(metric.dist_sync_fn, "__module__", "") == __name__
        ):
            metric.dist_sync_fn = gather


def gather_over_all_ranks() -> None:
    """Undo `gather_over` for the metrics that it was not given."""
    torchmetrics.metric.gather_all_tensors = gather_all_tensors


@contextmanager
def discard_updates(find_modules: Callable[[], Iterable[object]]) -> Iterator[None]:
    """Take back what the body of a ``with`` statement adds to metrics, also to new ones."""
    before = {
        id(each): copy.deepcopy(each.metric_state)
        for each in find_modules()
        if isinstance(each, Metric)
    }
    yield
    for metric in (each for each in find_modules() if isinstance(each, Metric)):
        for name, value in before.get(id(metric), metric._defaults).items():
            own = [*value] if isinstance(value, list) else value.to(metric.device, copy=True)
            setattr(metric, name, own)
