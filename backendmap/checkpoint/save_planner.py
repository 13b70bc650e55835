"""From a live model and optimizer to the contents of a checkpoint."""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap.checkpoint import local_state, metadata, serialization
from backendmap.checkpoint.io.lazy_tensor import Shape
from backendmap.checkpoint.local_state import StateEntry, Views
from backendmap.checkpoint.metadata import PlannedTensor, WriterMap
from backendmap.checkpoint.state import Checkpoint, OptimizerState
from backendmap.distributed import state
from backendmap.distributed.consensus import tensor_checksum
from backendmap.layout import ShardMetadata, validate_shards
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict, traversal
from backendmap.model.integration import get_integration

Getters = dict[Box, Callable[[], torch.Tensor]]


class LocalSavePlan:
    """What this rank could write. Making it checks all that can be checked alone."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._model, self._optimizer = model, optimizer
        if optimizer is not None:
            local_state.expose_local_params(model, optimizer)
        local_state.check_no_hidden_state(model)
        self._weights, buffers = local_state.state_entries(model)
        for holding in self._weights:
            holding.refs[0].check_not_meta(holding.piece)
            if not _can_be_written(holding):
                raise NotImplementedError(
                    f"{holding.name} is sparse, or of a tensor class that no backend describes. "
                    "Replace it with an ordinary tensor, or make it a non-persistent buffer."
                )
        buffers = [b for b in buffers if not b.piece.tensor.is_meta and _can_be_written(b)]
        # The others may be caches, which differ between ranks.
        self._split_buffers = [buffer for buffer in buffers if buffer.is_split]
        self._own_buffers = [buffer for buffer in buffers if not buffer.is_split]
        self._groups = (
            [] if optimizer is None else local_state.named_param_groups(optimizer, self._weights)
        )
        self._elements: dict[str, dict[str, Views]] = {}
        self._others: dict[str, dict[str, Any]] = {}
        self._offloaded: set[str] = set()
        offers = [self._offer(holding) for holding in self._dealt()]
        self.message = pack_shards(offers, _sample_of(self._weights) if state.world_groups() else 0)

    def _dealt(self) -> list[StateEntry]:
        return [*self._weights, *self._split_buffers]

    def summary(self) -> object:
        """Return what must be the same on every rank."""
        tensors = [(h.name, len(h.refs), h.piece.shape, h.piece.dtype) for h in self._dealt()]
        return tensors, [[holding.name for holding in group] for group in self._groups]

    def _offer(self, holding: StateEntry) -> TensorShards:
        piece = holding.piece
        boxes = tuple(_getters(holding))
        found = {} if self._optimizer is None else self._optimizer.state.get(piece.tensor, {})
        # A rank that holds none of a weight may never have stepped it.
        if not found or not (boxes or 0 in piece.shape):
            return TensorShards(boxes)
        if not all(isinstance(key, str) for key in found):
            raise TypeError(f"The optimizer's state of {holding.name} has keys that are not text.")
        elements = {key: v for key, v in found.items() if holding.is_elementwise(key, v)}
        others = {key: value for key, value in found.items() if key not in elements}
        self._elements[holding.name] = {
            key: holding.views_of(value, copies=False) for key, value in elements.items()
        }
        self._offloaded |= {k for k, v in elements.items() if v.is_cpu and not piece.tensor.is_cpu}
        dtypes = tuple(
            (key, serialization.dtype_name(value.dtype)) for key, value in elements.items()
        )
        if not holding.is_split:
            self._others[holding.name] = others
            return TensorShards(boxes, dtypes)
        for key, value in others.items():
            if not is_counter(value):
                raise NotImplementedError(
                    f"{holding.name} is split, and the optimizer's {key!r} of it is neither one "
                    "number nor one for each element, so it has no meaning on other ranks. "
                    "Use an optimizer such as AdamW, or leave it out."
                )
        return TensorShards(boxes, dtypes, json.dumps(serialization.encode(others, holding.name)))

    def contents(
        self, path: Path, messages: Sequence[bytes], rank: int, extra: Any
    ) -> Checkpoint[PlannedTensor]:
        """Given each rank's ``message``, return the tensors with this rank's share of them.

        Only rank 0 gets the plain values.
        """
        contents: Checkpoint[PlannedTensor] = Checkpoint(path, metadata.FORMAT, {})
        trained: OptimizerState[PlannedTensor] = OptimizerState(type(self._optimizer).__name__, [])
        trained.offloaded = sorted(self._offloaded)
        supplies, are_alike = merge_shards(messages)
        if not are_alike and rank == 0:
            warnings.warn(
                "The ranks' copies of the weights differ, and rank 0's are saved. To train one "
                "model, make the optimizer with backendmap.optimizer().",
                stacklevel=3,
            )
        tasks: list[WriteItem] = []
        homes: list[tuple[dict[str, PlannedTensor], str, torch.dtype, Getters]] = []
        for holding, supply in zip(self._dealt(), supplies, strict=True):
            name, piece, first = holding.name, holding.piece, holding.refs[0]
            # Copies of a buffer drift apart, and as under DDP the first rank's count.
            spread = first.is_parameter and are_alike
            task = WriteItem(supply, name, None, piece.shape, piece.dtype.itemsize, spread)
            home = contents.weights if first.is_persistent else contents.buffers
            tasks.append(task)
            homes.append((home, name, piece.dtype, _getters(holding)))
            for key, dtype_name in supply.elements.items():
                dtype, views = serialization.parse_dtype(dtype_name), self._elements.get(name, {})
                getters: Getters = {box: v.detach for box, v in views.get(key, {}).items()}
                tasks.append(task._replace(key=key, itemsize=dtype.itemsize))
                homes.append((trained.elements.setdefault(name, {}), key, dtype, getters))
            if rank == 0 and (supply.counters or name in self._others):
                sent = serialization.decode(json.loads(supply.counters or "{}"), {})
                trained.others[name] = self._others.get(name, sent)
        layouts = dedup_save_plans(tasks, len(messages))
        for task, layout, (home, key, dtype, getters) in zip(tasks, layouts, homes, strict=True):
            mine = {box: getters[box] for writer, box in layout if writer == rank}
            home[key] = PlannedTensor(dtype, task.shape, layout, mine)
        contents.optimizer = None if self._optimizer is None else trained
        if rank == 0:
            self._add_plain_values(contents, extra)
        return contents

    def _add_plain_values(self, contents: Checkpoint[PlannedTensor], extra: Any) -> None:
        contents.extra = extra
        contents.ties = {ref.path: h.name for h in self._weights for ref in h.refs[1:]}
        contents.scales = local_state.lora_scales(self._model)
        contents.buffers |= {
            buffer.name: PlannedTensor.by_first(full_tensor.gather_full_tensor(buffer.piece))
            for buffer in self._own_buffers
        }
        for key, layer in state_dict.modules_with_extra_state(self._model).items():
            contents.modules[key] = layer.get_extra_state()
        model = traversal.unwrap(self._model)
        contents.documents = get_integration(model).model_configs(model)
        if self._optimizer is not None and contents.optimizer is not None:
            for group, held in zip(self._optimizer.param_groups, self._groups, strict=True):
                options = {key: value for key, value in group.items() if key != "param_names"}
                contents.optimizer.groups.append(options | {"params": [h.name for h in held]})


def is_counter(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str) or getattr(value, "shape", 0) == ()


def _sample_of(weights: list[StateEntry]) -> int:
    """Return a checksum of a few elements of each parameter that this rank holds whole."""
    total = 0
    for holding in weights:
        if holding.refs[0].is_parameter and not holding.is_split and not holding.piece._codec:
            for view in holding.views(copies=False).values():
                some = view.detach()[tuple(slice(None, None, -(-n // 4)) for n in view.shape)]
                total = zlib.crc32(repr(tensor_checksum(some)).encode(), total)
    return total


def _can_be_written(holding: StateEntry) -> bool:
    return all(serialization.is_dense_tensor(view) for _, view in holding.piece.parts)


def _getters(holding: StateEntry) -> Getters:
    if holding.piece._codec is not None:
        return {
            Box.full(holding.piece.shape): partial(full_tensor.gather_full_tensor, holding.piece)
        }
    return {box: view.detach for box, view in holding.views(copies=False).items()}


class TensorShards(NamedTuple):
    """What one rank holds of one tensor.

    Attributes:
        elements: each key of the optimizer's state that has these boxes too, with its dtype.
        counters: the rest of that state as JSON, if the tensor is split.
    """

    boxes: tuple[Box, ...]
    elements: tuple[tuple[str, str], ...] = ()
    counters: str = ""


def pack_shards(offers: Sequence[TensorShards], sample: int) -> bytes:
    """A model has few different ones, so each is sent once. ``sample`` is of the whole weights."""
    numbers: dict[TensorShards, int] = {}
    order = [numbers.setdefault(offer, len(numbers)) for offer in offers]
    return json.dumps([list(numbers), order, sample], separators=(",", ":")).encode()


@dataclass
class GlobalShards:
    """What all ranks together hold of one tensor."""

    offers: list[TensorShards]

    def __post_init__(self) -> None:
        self.elements = dict(pair for offer in self.offers for pair in offer.elements)
        self.counters = next((offer.counters for offer in self.offers if offer.counters), "")
        self._holders: dict[tuple[str | None, Shape], dict[Box, list[int]]] = {}
        self._layouts: dict[tuple[str | None, Shape], WriterMap] = {}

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

    def by_first_holders(self, name: str, key: str | None, shape: Shape) -> WriterMap:
        if (key, shape) not in self._layouts:
            holders = self.holders(name, key, shape).items()
            self._layouts[key, shape] = tuple((ranks[0], box) for box, ranks in holders)
        return self._layouts[key, shape]


def merge_shards(messages: Sequence[bytes]) -> tuple[list[GlobalShards], bool]:
    """Return one for each tensor, from each rank's ``packed`` offers, and whether samples agree.

    Alike tensors share one.
    """
    tables, orders, samples = zip(*map(json.loads, messages), strict=True)
    offers = [list(map(_offer, table)) for table in tables]
    known: dict[tuple[int, ...], GlobalShards] = {}
    found = []
    for numbers in zip(*orders, strict=True):
        if numbers not in known:
            known[numbers] = GlobalShards([own[n] for own, n in zip(offers, numbers, strict=True)])
        found.append(known[numbers])
    return found, len(set(samples)) == 1


def _offer(sent: Any) -> TensorShards:
    boxes, elements, counters = sent
    own = tuple(Box(tuple(offsets), tuple(sizes)) for offsets, sizes in boxes)
    return TensorShards(own, tuple(map(tuple, elements)), counters)


class WriteItem(NamedTuple):
    """A tensor to deal out. Without ``spread``, the lowest rank that holds a box writes it."""

    supply: GlobalShards
    name: str
    key: str | None
    shape: Shape
    itemsize: int
    spread: bool


def dedup_save_plans(tasks: Sequence[WriteItem], ranks: int) -> list[WriterMap]:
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
