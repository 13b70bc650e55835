"""``load``: every rank locates and checks all that it needs before it changes anything."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from backendmap._compat.dispatch import make_subclass
from backendmap.checkpoint import loader_state, local_state, meta_init, reading, serialization
from backendmap.checkpoint.checksums import DataFiles
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.load_planner import LoadPlan
from backendmap.checkpoint.local_state import StateEntry
from backendmap.checkpoint.optimizer import OptimizerLoadPlan
from backendmap.checkpoint.rank_state import RankLoadPlan
from backendmap.distributed import background, state
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check, compare_and_max
from backendmap.distributed.process_group import Group
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict
from backendmap.optim.precision import find_scaler

_ACTION = "checkpoint.load()"
_HINT = "Pass the same checkpoint, model and optimizer on every rank."
_BLOCKS_PER_BATCH = 16


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    strict: bool = True,
    checksums: bool = True,
    loader: Any = None,
    rng: bool = False,
) -> Any:
    """Collective: load a model and its optimizer from a checkpoint or a Hugging Face folder.

    The checkpoint may come from any backend, number of ranks and plan: each rank reads the shards
    that it needs, and casts them to the model's dtypes. Weights on the meta device are
    materialized. If a check fails on any rank, all ranks raise and nothing is changed.

    Args:
        path: a folder from `save` or from transformers' ``save_pretrained``.
        model: the model to fill in place, sharded or not.
        optimizer: an optimizer of the saved class, over the model's parameters. It gets the saved
            state and options, and need not have taken a step. Or a list of them, as for `save`.
        strict: whether missing and unexpected names raise. If False, they are skipped.
        checksums: whether to verify the data first, which reads it once more.
        loader: the data loader, or dict of them, that continues where the saved one was. With
            another ``dp`` it needs a `DistributedSampler`.
        rng: whether to restore the random generators of torch, the device, numpy and Python.

    Returns:
        The ``extra`` that was passed to `save`, or None.

    Raises:
        FileNotFoundError: ``path`` does not exist.
        CheckpointError: ``path`` holds no checkpoint, a pickle or a newer format, or a file is
            missing, truncated or corrupt.
        KeyError: names are missing or unexpected. Without ``strict``, only if no weight matches
            or one would stay on the meta device.
        ValueError: a shape, a tie, a LoRA's scale, or the optimizer's class or groups do not
            match the checkpoint; it has no state of an optimizer, loader or generator that is
            asked for; or the ranks' arguments differ.
        TypeError: an argument has the wrong type, or a stored dtype cannot be cast.
        NotImplementedError: the optimizer's or a loader's state cannot be resharded.
        RuntimeError: not all ranks called `load`, or the backend has a weight locked.

    Examples:
        ```python
        import torch
        from backendmap import checkpoint

        source = torch.nn.Linear(2, 3)
        checkpoint.save("run", source, extra={"step": 7})

        model = torch.nn.Linear(2, 3, device="meta")
        assert checkpoint.load("run", model) == {"step": 7}
        assert torch.equal(model.weight, source.weight)
        ```
    """
    background.wait()
    monitored_barrier(_ACTION)
    groups = state.world_groups()
    with collective_check(groups, _ACTION, _HINT) as check:
        if isinstance(path, nn.Module):
            raise TypeError("The path comes first: load(path, model, optimizer).")
        checkpoint = reading.open_checkpoint(path)
        reading.check_files(checkpoint, slice(state.rank(), None, state.world_size()))
        if optimizer is not None:
            local_state.expose_local_params(model, optimizer)
        weights, buffers = local_state.state_entries(model)
        plan = LoadPlan(model, weights, checkpoint, strict=strict)
        pairs = [*plan.pairs, *meta_init.nonpersistent_buffer_values(model, buffers, checkpoint)]
        optimizer_plan = (
            None
            if optimizer is None
            else OptimizerLoadPlan(optimizer, weights, plan, strict=strict)
        )
        loaders = loader_state.named_loaders(loader)
        rank_plan = (
            RankLoadPlan(checkpoint, model, loaders, with_rng=rng) if rng or loaders else None
        )
        nested = [
            checkpoint.extra,
            checkpoint.modules,
            optimizer_plan and optimizer_plan.nested_values(),
        ]
        reads = [*pairs, *plan.tied_duplicates, *(optimizer_plan.pairs() if optimizer_plan else ())]
        ranges = [
            byte_range
            for pair in _boxes_to_read(reads, nested)
            for byte_range in pair[0].spans(pair[1])
        ]
        files = checkpoint.files if checksums else None
        shapes = [(entry.name, entry.piece.shape) for entry, _ in plan.pairs]
        check.must_match = (
            shapes,
            optimizer is None,
            not files,
            bool(rng),
            sorted(loaders),
            checkpoint.files and checkpoint.files.checksum,
        )

    # Only now have the ranks, between them, checked the sizes that the index gives.
    if files and (blocks := files.flag_blocks(ranges)):
        blocks = _assign_blocks(blocks, files, groups)
        with collective_check(groups, _ACTION, _HINT):
            files.check_flagged(blocks)
    with collective_check(groups if plan.has_values_to_check else (), _ACTION, _HINT):
        plan.check_values()
    # Before the weights, because a loader checks its state only as it takes it.
    if rank_plan:
        rank_plan.apply_loaders()
    # This fails only if memory runs out or a file disappears, but then no rank may keep training.
    with collective_check(groups, _ACTION, _HINT), torch.no_grad():
        extra, modules = (
            serialization.read_lazy_tensors(checkpoint.extra),
            serialization.read_lazy_tensors(checkpoint.modules),
        )
        meta_init.materialize([entry for entry, _ in pairs])
        for entry, stored in pairs:
            _fill(entry, stored)
        for key, layer in state_dict.modules_with_extra_state(model).items():
            if key in modules:
                layer.set_extra_state(modules[key])
        if optimizer_plan:
            optimizer_plan.apply()
        if checkpoint.loss_scale and (scaler := find_scaler(model)) is not None:
            scaler.load_state_dict(checkpoint.loss_scale)
    if rank_plan and rng:
        rank_plan.apply_rng()
    return extra


def _boxes_to_read(
    pairs: Iterable[tuple[StateEntry, LazyTensor]], nested: Any
) -> Iterator[tuple[LazyTensor, Box]]:
    for entry, stored in pairs:
        full = [Box.full(stored.shape)] if entry.piece._codec else []
        yield from ((stored, box) for box in full or entry.local_views(replicas=True))
    yield from ((stored, Box.full(stored.shape)) for stored in serialization.lazy_tensors(nested))


def _assign_blocks(blocks: bytearray, files: DataFiles, groups: tuple[Group, ...]) -> bytearray:
    """Collective: if all ranks see the same files, have one rank verify each block they share."""
    for group in groups:
        flags = torch.frombuffer(blocks, dtype=torch.uint8)
        batches = torch.arange(len(flags), dtype=torch.int32, device="cpu") // _BLOCKS_PER_BATCH
        priorities = flags * (1 + (batches + group.rank) % group.size)
        folder_hash = (
            zlib.crc32(repr((socket.gethostname(), _folder_identity(files))).encode()) >> 1
        )
        same_files, highest = compare_and_max(group, folder_hash, priorities)
        if same_files:
            flags.mul_(priorities == highest)
    return blocks


def _folder_identity(files: DataFiles) -> object:
    try:
        status = files.index.parent.stat()
    except OSError:
        return state.rank()
    return status.st_dev, status.st_ino, status.st_ctime_ns


def _fill(entry: StateEntry, stored: LazyTensor) -> None:
    if entry.piece._codec is not None:
        # Quantising its own values again may change them, and a resumed run would drift.
        values, held = stored.read(), full_tensor.gather_full_tensor(entry.piece)
        if not torch.equal(values.to(held), held):
            full_tensor.write_local_shard(entry.refs[0], entry.piece, values)
        return
    for box, view in entry.local_views(replicas=True).items():
        stored.fill(box, view)
    full = _DeferredTensor(stored)
    for ref in entry.refs[:1]:
        for storage in ref._storages():
            storage.written(ref.layer, ref.name, full)


class _DeferredTensor(torch.Tensor):
    """The full tensor for ``Storage.written``. Few backends use it, so it is read on first use."""

    _stored: LazyTensor
    _full: torch.Tensor | None

    def __new__(cls, stored: LazyTensor) -> _DeferredTensor:
        tensor = make_subclass(cls, torch.empty(0, device="cpu"))
        tensor._stored, tensor._full = stored, None
        return tensor

    def _read(self) -> torch.Tensor:
        if self._full is None:
            self._full = self._stored.read()
        return self._full

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = serialization.map_leaves((args, kwargs or {}), cls, cls._read)
        return func(*args, **kwargs)
