"""Planning a save: which shards each rank holds, and which rank writes each of them."""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap.checkpoint import loader_state, local_state, metadata, rank_state, serialization
from backendmap.checkpoint.io.lazy_tensor import Shape
from backendmap.checkpoint.local_state import StateEntry, Views
from backendmap.checkpoint.metadata import PlannedTensor, WriterMap
from backendmap.checkpoint.owned_state import OwnedState
from backendmap.checkpoint.state import Checkpoint, OptimizerState
from backendmap.core.paths import AnyPath
from backendmap.distributed import state
from backendmap.distributed.consensus import tensor_checksum
from backendmap.layout import ShardMetadata, validate_shards
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict, traversal
from backendmap.model.integration import get_integration
from backendmap.optim.precision import find_scaler

Getters = dict[Box, Callable[[], torch.Tensor]]


class LocalSavePlan:
    """The shards that this rank could write. The constructor runs all rank-local checks.

    Attributes:
        message: a description of those shards, to be all-gathered for ``build_checkpoint``.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: local_state.Optimizers | None,
        loader: Any,
        *,
        exclude_frozen: bool,
    ) -> None:
        if optimizer is not None:
            local_state.expose_local_params(model, optimizer)
        self._model = model
        self._optimizer = merged = (
            None if optimizer is None else local_state.MergedOptimizer(optimizer)
        )
        local_state.check_no_hidden_state(model)
        self._weights, buffers = local_state.state_entries(model)
        self._groups = (
            [] if merged is None else local_state.named_param_groups(merged, self._weights)
        )
        self._excluded = _frozen_names(self._weights, self._groups) if exclude_frozen else set()
        self._weights = [entry for entry in self._weights if entry.name not in self._excluded]
        for entry in self._weights:
            entry.refs[0].check_not_meta(entry.piece)
            if not _can_be_written(entry):
                raise NotImplementedError(
                    f"{entry.name} is sparse, or of a tensor class that no backend describes. "
                    "Replace it with an ordinary tensor, or make it a non-persistent buffer."
                )
        buffers = [b for b in buffers if not b.piece.tensor.is_meta and _can_be_written(b)]
        # Unsharded buffers may be caches, which differ between ranks.
        self._sharded_buffers = [buffer for buffer in buffers if buffer.is_sharded]
        self._unsharded_buffers = [buffer for buffer in buffers if not buffer.is_sharded]
        self._elements: dict[str, dict[str, Views]] = {}
        self._others: dict[str, dict[str, Any]] = {}
        self._offloaded: set[str] = set()
        self._owned = OwnedState(merged)
        shards = [self._plan_entry(entry) for entry in self._planned_entries()]
        self._loaders = loader_state.named_loaders(loader)
        self._sizes = rank_state.parallel_sizes(model)
        self._rank_state = rank_state.pack_rank_state(model, self._loaders)
        self.message = len(self._rank_state).to_bytes(8, "big") + pack_shards(
            shards, _sample_checksum(self._weights) if state.world_groups() else 0
        )

    def _planned_entries(self) -> list[StateEntry]:
        return [*self._weights, *self._sharded_buffers]

    def summary(self) -> object:
        """Return the names, shapes, dtypes, groups and loaders that all ranks must share."""
        tensors = [
            (e.name, len(e.refs), e.piece.shape, e.piece.dtype) for e in self._planned_entries()
        ]
        return (
            tensors,
            [[entry.name for entry in group] for group in self._groups],
            sorted(self._loaders),
        )

    def _plan_entry(self, entry: StateEntry) -> TensorShards:
        piece = entry.piece
        boxes = tuple(_box_getters(entry))
        if (owned := self._owned.describe(entry)) is not None:
            return TensorShards(boxes, owned=owned)
        param_state = {} if self._optimizer is None else self._optimizer.state.get(piece.tensor, {})
        # A rank whose shard of a weight is empty may never have stepped it.
        if not param_state or not (boxes or 0 in piece.shape):
            return TensorShards(boxes)
        if not all(isinstance(key, str) for key in param_state):
            raise TypeError(f"The optimizer's state of {entry.name} has keys that are not text.")
        elements = {key: v for key, v in param_state.items() if entry.is_elementwise(key, v)}
        others = {key: value for key, value in param_state.items() if key not in elements}
        self._elements[entry.name] = {
            key: entry.optimizer_state_views(value, replicas=False)
            for key, value in elements.items()
        }
        self._offloaded |= {k for k, v in elements.items() if v.is_cpu and not piece.tensor.is_cpu}
        dtypes = tuple(
            (key, serialization.dtype_name(value.dtype)) for key, value in elements.items()
        )
        if not entry.is_sharded:
            self._others[entry.name] = others
            return TensorShards(boxes, dtypes)
        for key, value in others.items():
            if not is_scalar(value):
                raise NotImplementedError(
                    f"{entry.name} is sharded, and the optimizer's {key!r} of it is neither one "
                    "number nor one for each element, so it has no meaning on other ranks. "
                    "Use an optimizer such as AdamW, or leave it out."
                )
        return TensorShards(boxes, dtypes, json.dumps(serialization.encode(others, entry.name)))

    def build_checkpoint(
        self, path: AnyPath, messages: Sequence[bytes], rank: int, extra: Any
    ) -> Checkpoint[PlannedTensor]:
        """Given each rank's ``message``, return the checkpoint with the boxes that ``rank`` writes.

        Only rank 0 gets ``extra``, the unsharded buffers and the other state that only it writes.
        """
        checkpoint: Checkpoint[PlannedTensor] = Checkpoint(path, metadata.FORMAT, {})
        optimizer_state: OptimizerState[PlannedTensor] = OptimizerState(
            self._optimizer.kind if self._optimizer else None, []
        )
        optimizer_state.offloaded = sorted(self._offloaded)
        all_shards, replicas_agree = merge_shards([message[8:] for message in messages])
        if not replicas_agree and rank == 0:
            warnings.warn(
                "The ranks' replicas of the weights differ, and rank 0's are saved. To train one "
                "model, make the optimizer with backendmap.optimizer().",
                stacklevel=3,
            )
        items: list[WriteItem] = []
        destinations: list[tuple[dict[str, PlannedTensor], str, torch.dtype, Getters]] = []
        for entry, shards in zip(self._planned_entries(), all_shards, strict=True):
            name, piece, first = entry.name, entry.piece, entry.refs[0]
            # Replicas of a buffer drift apart. As under DDP, the first rank's is saved.
            spread = first.is_parameter and replicas_agree
            item = WriteItem(shards, name, None, piece.shape, piece.dtype.itemsize, spread)
            destination = checkpoint.weights if first.is_persistent else checkpoint.buffers
            items.append(item)
            destinations.append((destination, name, piece.dtype, _box_getters(entry)))
            for key, dtype_name in shards.elements.items():
                dtype, views = serialization.parse_dtype(dtype_name), self._elements.get(name, {})
                getters: Getters = {box: v.detach for box, v in views.get(key, {}).items()}
                items.append(item._replace(key=key, itemsize=dtype.itemsize))
                destinations.append(
                    (optimizer_state.elements.setdefault(name, {}), key, dtype, getters)
                )
            self._owned.plan(entry, [each.owned for each in shards.by_rank], optimizer_state)
            if rank == 0 and (shards.scalars or name in self._others):
                received = serialization.decode(json.loads(shards.scalars or "{}"), {})
                optimizer_state.others[name] = self._others.get(name, received)
        layouts = dedup_save_plans(items, len(messages))
        for item, layout, (destination, key, dtype, getters) in zip(
            items, layouts, destinations, strict=True
        ):
            local_boxes = {box: getters[box] for writer, box in layout if writer == rank}
            destination[key] = PlannedTensor(dtype, item.shape, layout, local_boxes)
        checkpoint.optimizer = None if self._optimizer is None else optimizer_state
        checkpoint.parallel_sizes, checkpoint.loaders = self._sizes, list(self._loaders)
        for writer, message in enumerate(messages):
            box = Box.full((int.from_bytes(message[:8], "big"),))
            own: Getters = {box: self._rank_state.detach} if writer == rank else {}
            planned = PlannedTensor(torch.uint8, box.sizes, ((writer, box),), own)
            checkpoint.rank_states.append(planned)
        if rank == 0:
            self._add_first_rank_state(checkpoint, extra)
        return checkpoint

    def _add_first_rank_state(self, checkpoint: Checkpoint[PlannedTensor], extra: Any) -> None:
        checkpoint.extra, checkpoint.excluded = extra, sorted(self._excluded)
        checkpoint.ties = {ref.path: e.name for e in self._weights for ref in e.refs[1:]}
        checkpoint.scales = local_state.lora_scales(self._model)
        checkpoint.token_indices = local_state.token_indices(self._model)
        if (scaler := find_scaler(self._model)) is not None:
            checkpoint.loss_scale = scaler.state_dict()
        checkpoint.buffers |= {
            buffer.name: PlannedTensor.on_first_rank(full_tensor.gather_full_tensor(buffer.piece))
            for buffer in self._unsharded_buffers
        }
        for key, layer in state_dict.modules_with_extra_state(self._model).items():
            checkpoint.modules[key] = layer.get_extra_state()
        model = traversal.unwrap(self._model)
        checkpoint.documents = get_integration(model).model_configs(model)
        if self._optimizer is not None and checkpoint.optimizer is not None:
            for group, entries in zip(self._optimizer.param_groups, self._groups, strict=True):
                options = {key: value for key, value in group.items() if key != "param_names"}
                checkpoint.optimizer.groups.append(options | {"params": [e.name for e in entries]})


def _frozen_names(weights: list[StateEntry], groups: list[list[StateEntry]]) -> set[str]:
    """Return all names of the parameters that neither need a gradient nor are in a group."""
    optimized = {entry.name for group in groups for entry in group}
    return {
        ref.path
        for entry in weights
        if entry.refs[0].is_parameter
        and not (entry.refs[0].raw.requires_grad or entry.name in optimized)
        for ref in entry.refs
    }


def is_scalar(value: Any) -> bool:
    """Whether a value is None, a number, a string or a tensor with no dimensions."""
    return value is None or isinstance(value, int | float | str) or getattr(value, "shape", 0) == ()


def _sample_checksum(weights: list[StateEntry]) -> int:
    """Return a checksum of a few elements of each replicated parameter."""
    total = 0
    for entry in weights:
        if entry.refs[0].is_parameter and not entry.is_sharded and not entry.piece._codec:
            for view in entry.local_views(replicas=False).values():
                sample = view.detach()[tuple(slice(None, None, -(-n // 4)) for n in view.shape)]
                total = zlib.crc32(repr(tensor_checksum(sample)).encode(), total)
    return total


def _can_be_written(entry: StateEntry) -> bool:
    return all(serialization.is_dense_tensor(view) for _, view in entry.piece.parts)


def _box_getters(entry: StateEntry) -> Getters:
    if entry.piece._codec is not None:
        return {Box.full(entry.piece.shape): partial(full_tensor.gather_full_tensor, entry.piece)}
    return {box: view.detach for box, view in entry.local_views(replicas=False).items()}


class TensorShards(NamedTuple):
    """One rank's shards of one tensor.

    Attributes:
        elements: the key and dtype of each per-element optimizer state, which has the same boxes.
        scalars: the remaining optimizer state as JSON, if the tensor is sharded.
        owned: a description of the optimizer state, if this rank alone holds it.
    """

    boxes: tuple[Box, ...]
    elements: tuple[tuple[str, str], ...] = ()
    scalars: str = ""
    owned: str = ""


def pack_shards(shards: Sequence[TensorShards], sample: int) -> bytes:
    """Serialize a rank's shards, with ``sample``, the checksum of its replicated weights.

    A model has few distinct ``TensorShards``, so each is sent once.
    """
    numbers: dict[TensorShards, int] = {}
    order = [numbers.setdefault(tensor_shards, len(numbers)) for tensor_shards in shards]
    return json.dumps([list(numbers), order, sample], separators=(",", ":")).encode()


@dataclass
class GlobalShards:
    """All ranks' shards of one tensor."""

    by_rank: list[TensorShards]

    def __post_init__(self) -> None:
        self.elements = dict(pair for shards in self.by_rank for pair in shards.elements)
        self.scalars = next((shards.scalars for shards in self.by_rank if shards.scalars), "")
        self._holders: dict[tuple[str | None, Shape], dict[Box, list[int]]] = {}
        self._layouts: dict[tuple[str | None, Shape], WriterMap] = {}

    def holders(self, name: str, key: str | None, shape: Shape) -> dict[Box, list[int]]:
        """Return the ranks that hold each box of the weight, or of one key of its state."""
        if (key, shape) not in self._holders:
            ranks_by_box: dict[Box, list[int]] = {}
            for rank, shards in enumerate(self.by_rank):
                if key is None or (key, self.elements[key]) in shards.elements:
                    for box in shards.boxes:
                        ranks_by_box.setdefault(box, []).append(rank)
            try:
                validate_shards([ShardMetadata(*box) for box in ranks_by_box], shape)
            except ValueError as error:
                what = name if key is None else f"the optimizer's {key} of {name}"
                raise ValueError(
                    f"The ranks' shards of {what} do not tile the full tensor. "
                    f"{str(error).partition('. ')[0]}. Take the same steps on every rank."
                ) from None
            self._holders[key, shape] = ranks_by_box
        return self._holders[key, shape]

    def assign_lowest_ranks(self, name: str, key: str | None, shape: Shape) -> WriterMap:
        """Assign each box to the lowest rank that holds it."""
        if (key, shape) not in self._layouts:
            holders = self.holders(name, key, shape).items()
            self._layouts[key, shape] = tuple((ranks[0], box) for box, ranks in holders)
        return self._layouts[key, shape]


def merge_shards(messages: Sequence[bytes]) -> tuple[list[GlobalShards], bool]:
    """Return each tensor's ``GlobalShards``, and whether the ranks' samples agree.

    ``messages`` has each rank's result of ``pack_shards``. Tensors sharded alike share one object.
    """
    tables, orders, samples = zip(*map(json.loads, messages), strict=True)
    by_rank = [list(map(_parse_shards, table)) for table in tables]
    by_numbers: dict[tuple[int, ...], GlobalShards] = {}
    merged = []
    for numbers in zip(*orders, strict=True):
        if numbers not in by_numbers:
            by_numbers[numbers] = GlobalShards(
                [table[n] for table, n in zip(by_rank, numbers, strict=True)]
            )
        merged.append(by_numbers[numbers])
    return merged, len(set(samples)) == 1


def _parse_shards(message: Any) -> TensorShards:
    boxes, elements, *texts = message
    parsed = tuple(Box(tuple(offsets), tuple(sizes)) for offsets, sizes in boxes)
    return TensorShards(parsed, tuple(map(tuple, elements)), *texts)


class WriteItem(NamedTuple):
    """A tensor to write. Without ``spread``, the lowest rank that holds a box writes it."""

    shards: GlobalShards
    name: str
    key: str | None
    shape: Shape
    itemsize: int
    spread: bool


def dedup_save_plans(items: Sequence[WriteItem], world_size: int) -> list[WriterMap]:
    """Assign each replicated box to its least loaded holder, largest tensors first."""
    layouts = [item.shards.assign_lowest_ranks(item.name, item.key, item.shape) for item in items]
    loads = [0] * world_size
    sizes = [prod(item.shape) * item.itemsize for item in items]
    for index in sorted(range(len(items)), key=lambda index: -sizes[index]):
        item = items[index]
        holders = item.shards.holders(item.name, item.key, item.shape)
        if item.spread and len(holders) < sum(map(len, holders.values())):
            layout = []
            for box, candidates in holders.items():
                writer = min(candidates, key=loads.__getitem__)
                loads[writer] += prod(box.sizes) * item.itemsize
                layout.append((writer, box))
            layouts[index] = tuple(layout)
    return layouts
