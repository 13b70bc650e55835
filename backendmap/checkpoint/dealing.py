"""Who writes which box. Every rank works that out alike, from what all say that they hold."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from backendmap.checkpoint.drafting import Layout
from backendmap.files.stored import Box, Shape
from backendmap.layout import ShardMetadata, validate_shards


class Offer(NamedTuple):
    """What one rank holds of one tensor.

    Attributes:
        elements: each key of the optimizer's state that has these boxes too, with its dtype.
        counters: the rest of that state as JSON, if the tensor is split.
    """

    boxes: tuple[Box, ...]
    elements: tuple[tuple[str, str], ...] = ()
    counters: str = ""


def packed(offers: Sequence[Offer], sample: int) -> bytes:
    """A model has few different ones, so each is sent once. ``sample`` is of the whole weights."""
    numbers: dict[Offer, int] = {}
    order = [numbers.setdefault(offer, len(numbers)) for offer in offers]
    return json.dumps([list(numbers), order, sample], separators=(",", ":")).encode()


@dataclass
class Supply:
    """What all ranks together hold of one tensor."""

    offers: list[Offer]

    def __post_init__(self) -> None:
        self.elements = dict(pair for offer in self.offers for pair in offer.elements)
        self.counters = next((offer.counters for offer in self.offers if offer.counters), "")
        self._holders: dict[tuple[str | None, Shape], dict[Box, list[int]]] = {}
        self._layouts: dict[tuple[str | None, Shape], Layout] = {}

    def holders(self, name: str, key: str | None, shape: Shape) -> dict[Box, list[int]]:
        """Return the ranks that hold each box of the weight, or of one key of its state."""
        if (key, shape) not in self._holders:
            found: dict[Box, list[int]] = {}
            for rank, offer in enumerate(self.offers):
                if key is None or (key, self.elements[key]) in offer.elements:
                    for box in offer.boxes:
                        found.setdefault(box, []).append(rank)
            try:
                validate_shards([ShardMetadata(*box) for box in found], shape)
            except ValueError as error:
                what = name if key is None else f"the optimizer's {key} of {name}"
                raise ValueError(
                    f"The ranks' parts of {what} do not make a whole. "
                    f"{str(error).partition('. ')[0]}. Take the same steps on every rank."
                ) from None
            self._holders[key, shape] = found
        return self._holders[key, shape]

    def by_first_holders(self, name: str, key: str | None, shape: Shape) -> Layout:
        if (key, shape) not in self._layouts:
            holders = self.holders(name, key, shape).items()
            self._layouts[key, shape] = tuple((ranks[0], box) for box, ranks in holders)
        return self._layouts[key, shape]


def supplies(messages: Sequence[bytes]) -> tuple[list[Supply], bool]:
    """Return one for each tensor, from each rank's ``packed`` offers, and whether samples agree.

    Alike tensors share one.
    """
    tables, orders, samples = zip(*map(json.loads, messages), strict=True)
    offers = [list(map(_offer, table)) for table in tables]
    known: dict[tuple[int, ...], Supply] = {}
    found = []
    for numbers in zip(*orders, strict=True):
        if numbers not in known:
            known[numbers] = Supply([own[n] for own, n in zip(offers, numbers, strict=True)])
        found.append(known[numbers])
    return found, len(set(samples)) == 1


def _offer(sent: Any) -> Offer:
    boxes, elements, counters = sent
    own = tuple(Box(tuple(offsets), tuple(sizes)) for offsets, sizes in boxes)
    return Offer(own, tuple(map(tuple, elements)), counters)


class Task(NamedTuple):
    """A tensor to deal out. Without ``spread``, the lowest rank that holds a box writes it."""

    supply: Supply
    name: str
    key: str | None
    shape: Shape
    itemsize: int
    spread: bool


def deal(tasks: Sequence[Task], ranks: int) -> list[Layout]:
    """Give each box that several ranks hold to the one that has least so far, largest first."""
    layouts = [task.supply.by_first_holders(task.name, task.key, task.shape) for task in tasks]
    loads = [0] * ranks
    sizes = [prod(task.shape) * task.itemsize for task in tasks]
    for at in sorted(range(len(tasks)), key=lambda at: -sizes[at]):
        task = tasks[at]
        holders = task.supply.holders(task.name, task.key, task.shape)
        if task.spread and len(holders) < sum(map(len, holders.values())):
            layout = []
            for box, able in holders.items():
                writer = min(able, key=loads.__getitem__)
                loads[writer] += prod(box.sizes) * task.itemsize
                layout.append((writer, box))
            layouts[at] = tuple(layout)
    return layouts
