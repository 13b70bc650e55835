"""From a live model and optimizer to the contents of a checkpoint."""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from backendmap.checkpoint import dealing, holdings, index, values
from backendmap.checkpoint.contents import Contents, OptimizerState
from backendmap.checkpoint.dealing import Offer, Task
from backendmap.checkpoint.drafting import Dealt
from backendmap.checkpoint.formats import huggingface
from backendmap.checkpoint.holdings import Holding, Views
from backendmap.distributed import session
from backendmap.distributed.agreement import fingerprint
from backendmap.files.stored import Box
from backendmap.model import state, transfer, tree

Getters = dict[Box, Callable[[], torch.Tensor]]


class Offering:
    """What this rank could write. Making it checks all that can be checked alone."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._model, self._optimizer = model, optimizer
        if optimizer is not None:
            holdings.expose(model, optimizer)
        holdings.check_no_hidden_state(model)
        self._weights, buffers = holdings.holdings_of(model)
        for holding in self._weights:
            transfer.check_has_values(holding.slots[0], holding.piece)
            if not _can_be_written(holding):
                raise NotImplementedError(
                    f"{holding.name} is sparse, or of a tensor class that no backend describes. "
                    "Replace it with an ordinary tensor, or make it a non-persistent buffer."
                )
        buffers = [b for b in buffers if not b.piece.tensor.is_meta and _can_be_written(b)]
        # The others may be caches, which differ between ranks.
        self._split_buffers = [buffer for buffer in buffers if buffer.is_split]
        self._own_buffers = [buffer for buffer in buffers if not buffer.is_split]
        self._groups = [] if optimizer is None else holdings.groups_of(optimizer, self._weights)
        self._elements: dict[str, dict[str, Views]] = {}
        self._others: dict[str, dict[str, Any]] = {}
        self._offloaded: set[str] = set()
        offers = [self._offer(holding) for holding in self._dealt()]
        self.message = dealing.packed(
            offers, _sample_of(self._weights) if session.everyone() else 0
        )

    def _dealt(self) -> list[Holding]:
        return [*self._weights, *self._split_buffers]

    def summary(self) -> object:
        """Return what must be the same on every rank."""
        tensors = [(h.name, len(h.slots), h.piece.shape, h.piece.dtype) for h in self._dealt()]
        return tensors, [[holding.name for holding in group] for group in self._groups]

    def _offer(self, holding: Holding) -> Offer:
        piece = holding.piece
        boxes = tuple(_getters(holding))
        found = {} if self._optimizer is None else self._optimizer.state.get(piece.tensor, {})
        # A rank that holds none of a weight may never have stepped it.
        if not found or not (boxes or 0 in piece.shape):
            return Offer(boxes)
        if not all(isinstance(key, str) for key in found):
            raise TypeError(f"The optimizer's state of {holding.name} has keys that are not text.")
        elements = {key: v for key, v in found.items() if holding.is_elementwise(key, v)}
        others = {key: value for key, value in found.items() if key not in elements}
        self._elements[holding.name] = {
            key: holding.views_of(value, copies=False) for key, value in elements.items()
        }
        self._offloaded |= {k for k, v in elements.items() if v.is_cpu and not piece.tensor.is_cpu}
        dtypes = tuple((key, values.dtype_name(value.dtype)) for key, value in elements.items())
        if not holding.is_split:
            self._others[holding.name] = others
            return Offer(boxes, dtypes)
        for key, value in others.items():
            if not is_counter(value):
                raise NotImplementedError(
                    f"{holding.name} is split, and the optimizer's {key!r} of it is neither one "
                    "number nor one for each element, so it has no meaning on other ranks. "
                    "Use an optimizer such as AdamW, or leave it out."
                )
        return Offer(boxes, dtypes, json.dumps(values.encoded(others, holding.name)))

    def contents(
        self, path: Path, messages: Sequence[bytes], rank: int, extra: Any
    ) -> Contents[Dealt]:
        """Given each rank's ``message``, return the tensors with this rank's share of them.

        Only rank 0 gets the plain values.
        """
        contents: Contents[Dealt] = Contents(path, index.FORMAT, {})
        trained: OptimizerState[Dealt] = OptimizerState(type(self._optimizer).__name__, [])
        trained.offloaded = sorted(self._offloaded)
        supplies, are_alike = dealing.supplies(messages)
        if not are_alike and rank == 0:
            warnings.warn(
                "The ranks' copies of the weights differ, and rank 0's are saved. To train one "
                "model, make the optimizer with backendmap.optimizer().",
                stacklevel=3,
            )
        tasks: list[Task] = []
        homes: list[tuple[dict[str, Dealt], str, torch.dtype, Getters]] = []
        for holding, supply in zip(self._dealt(), supplies, strict=True):
            name, piece, first = holding.name, holding.piece, holding.slots[0]
            # Copies of a buffer drift apart, and as under DDP the first rank's count.
            spread = first.is_parameter and are_alike
            task = Task(supply, name, None, piece.shape, piece.dtype.itemsize, spread)
            home = contents.weights if first.is_persistent else contents.buffers
            tasks.append(task)
            homes.append((home, name, piece.dtype, _getters(holding)))
            for key, dtype_name in supply.elements.items():
                dtype, views = values.dtype_named(dtype_name), self._elements.get(name, {})
                getters: Getters = {box: v.detach for box, v in views.get(key, {}).items()}
                tasks.append(task._replace(key=key, itemsize=dtype.itemsize))
                homes.append((trained.elements.setdefault(name, {}), key, dtype, getters))
            if rank == 0 and (supply.counters or name in self._others):
                sent = values.decoded(json.loads(supply.counters or "{}"), {})
                trained.others[name] = self._others.get(name, sent)
        layouts = dealing.deal(tasks, len(messages))
        for task, layout, (home, key, dtype, getters) in zip(tasks, layouts, homes, strict=True):
            mine = {box: getters[box] for writer, box in layout if writer == rank}
            home[key] = Dealt(dtype, task.shape, layout, mine)
        contents.optimizer = None if self._optimizer is None else trained
        if rank == 0:
            self._add_plain_values(contents, extra)
        return contents

    def _add_plain_values(self, contents: Contents[Dealt], extra: Any) -> None:
        contents.extra = extra
        contents.ties = {slot.path: h.name for h in self._weights for slot in h.slots[1:]}
        contents.scales = holdings.scales_of(self._model)
        contents.buffers |= {
            buffer.name: Dealt.by_first(transfer.gather(buffer.piece))
            for buffer in self._own_buffers
        }
        for key, layer in state.with_extra_state(self._model).items():
            contents.modules[key] = layer.get_extra_state()
        contents.documents = huggingface.documents_of(tree.unwrap(self._model))
        if self._optimizer is not None and contents.optimizer is not None:
            for group, held in zip(self._optimizer.param_groups, self._groups, strict=True):
                options = {key: value for key, value in group.items() if key != "param_names"}
                contents.optimizer.groups.append(options | {"params": [h.name for h in held]})


def is_counter(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str) or getattr(value, "shape", 0) == ()


def _sample_of(weights: list[Holding]) -> int:
    """Return a checksum of a few elements of each parameter that this rank holds whole."""
    total = 0
    for holding in weights:
        if holding.slots[0].is_parameter and not holding.is_split and not holding.piece._codec:
            for view in holding.views(copies=False).values():
                some = view.detach()[tuple(slice(None, None, -(-n // 4)) for n in view.shape)]
                total = zlib.crc32(repr(fingerprint(some)).encode(), total)
    return total


def _can_be_written(holding: Holding) -> bool:
    return all(values.is_ordinary(view) for _, view in holding.piece.parts)


def _getters(holding: Holding) -> Getters:
    if holding.piece._codec is not None:
        return {Box.whole(holding.piece.shape): partial(transfer.gather, holding.piece)}
    return {box: view.detach for box, view in holding.views(copies=False).items()}
