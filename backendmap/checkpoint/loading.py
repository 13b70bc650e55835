"""``load``: every rank locates and checks all that it needs before it changes anything."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from backendmap._compat.dispatch import make_subclass
from backendmap.checkpoint import loader_state, local_state, meta_init, reading, serialization
from backendmap.checkpoint.checksums import BLOCK, DataFiles
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import ByteRange, prefetch
from backendmap.checkpoint.load_planner import LoadPlan
from backendmap.checkpoint.local_state import StateEntry
from backendmap.checkpoint.optimizer import OptimizerLoadPlan
from backendmap.checkpoint.progress import ignore, progress_bar
from backendmap.checkpoint.rank_state import RankLoadPlan, read_active_adapters
from backendmap.checkpoint.retrying import retry_if_replaced
from backendmap.core.errors import CheckpointError
from backendmap.core.messages import format_names
from backendmap.core.paths import AnyPath, RemotePath, as_path_or_url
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
_PLAIN_ERRORS = (CheckpointError, KeyError, OSError, TypeError, ValueError)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    strict: bool = True,
    checksums: bool = True,
    loader: Any = None,
    rng: bool = False,
    progress: bool = True,
) -> Any:
    """Collective: load a model and its optimizer from a checkpoint or a Hugging Face folder.

    The checkpoint may come from any backend, number of ranks and plan: each rank reads the shards
    that it needs, and casts them to the model's dtypes. Weights on the meta device are
    materialized. If a check fails on any rank, all ranks raise and nothing is changed. If another
    process saves there meanwhile, all ranks get the old checkpoint or all get the new one.

    Args:
        path: a folder or URL from `save` or from transformers' ``save_pretrained``.
        model: the model to fill in place, sharded or not. If it has the same named adapters as
            the saved one, the one that was active becomes active.
        optimizer: an optimizer of the saved class, over the model's parameters. It gets the saved
            state and options, and need not have taken a step. Or a list of them, as for `save`.
        strict: whether missing and unexpected names raise. If False, they are skipped.
        checksums: whether to verify the data first, which reads a local file once more.
        loader: the data loader, or dict of them, that continues where the saved one was. With
            another ``dp`` it needs a `DistributedSampler`.
        rng: whether to restore the random generators of torch, the device, numpy and Python.
        progress: whether rank 0 shows a bar on a terminal.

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
        OSError: the store refuses or is down.
        ImportError: fsspec's driver for the URL is not installed.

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
    with collective_check(groups, _ACTION, _HINT):
        if isinstance(path, nn.Module):
            raise TypeError("The path comes first: load(path, model, optimizer).")
        location = as_path_or_url(path)
        index = reading.index_path(location)

    # The names of the tensors that an attempt has begun to overwrite.
    changed: set[str] = set()

    def attempt() -> Any:
        with collective_check(groups, _ACTION, _HINT) as check:
            planned = _Load(location, model, optimizer, loader, changed, strict=strict, rng=rng)
            check.must_match = planned.summary(), bool(checksums and planned.checkpoint.files)
        # Only now have the ranks, between them, checked the sizes that the index gives.
        with ExitStack() as stack:
            planned.fetch_and_check(stack, groups, checksums=checksums, progress=progress)
            return planned.apply(groups)

    try:
        return retry_if_replaced(index, attempt, groups, _ACTION)
    except (KeyError, OSError, TypeError, ValueError) as error:
        if not changed:
            raise
        cls = next(cls for cls in type(error).__mro__ if cls in _PLAIN_ERRORS)
        cause = error.args[0] if isinstance(error, KeyError) and error.args else error
        raise cls(f"{cause} The model is partly loaded: build it again before use.") from error


class _Load:
    """What this rank takes from one checkpoint. The constructor runs all rank-local checks."""

    def __init__(
        self,
        path: AnyPath,
        model: nn.Module,
        optimizer: local_state.Optimizers | None,
        loader: Any,
        changed: set[str],
        *,
        strict: bool,
        rng: bool,
    ) -> None:
        self.checkpoint = checkpoint = reading.open_checkpoint(path)
        reading.check_files(checkpoint, slice(state.rank(), None, state.world_size()))
        if optimizer is not None:
            local_state.expose_local_params(model, optimizer)
        weights, buffers = local_state.state_entries(model)
        self._model, self._changed, self._rng = model, changed, bool(rng)
        self._plan = plan = LoadPlan(model, weights, checkpoint, strict=strict)
        self._pairs = [
            *plan.pairs,
            *meta_init.nonpersistent_buffer_values(model, buffers, checkpoint, changed),
        ]
        if left := changed - {entry.name for entry, _ in self._pairs}:
            raise KeyError(f"{path} was saved over, and now lacks {format_names(sorted(left))}.")
        self._optimizer_plan = optimizer_plan = (
            None
            if optimizer is None
            else OptimizerLoadPlan(optimizer, weights, plan, strict=strict)
        )
        self._active_adapters = read_active_adapters(checkpoint, model)
        self._loaders = loaders = loader_state.named_loaders(loader)
        self._rank_plan = (
            RankLoadPlan(checkpoint, model, loaders, with_rng=rng) if rng or loaders else None
        )
        nested = [
            checkpoint.extra,
            checkpoint.modules,
            optimizer_plan and optimizer_plan.nested_values(),
        ]
        reads = [*self._pairs, *plan.tied_duplicates]
        reads += optimizer_plan.pairs() if optimizer_plan else ()
        self._ranges = reading.locate_boxes(checkpoint, _boxes_to_read(reads, nested))

    def summary(self) -> object:
        """Return what must be the same on all ranks."""
        return (
            [(entry.name, entry.piece.shape) for entry, _ in self._plan.pairs],
            self._optimizer_plan is None,
            self._rng,
            sorted(self._loaders),
            self.checkpoint.files and self.checkpoint.files.checksum,
            isinstance(self.checkpoint.path, RemotePath),
        )

    def fetch_and_check(
        self, stack: ExitStack, groups: tuple[Group, ...], *, checksums: bool, progress: bool
    ) -> None:
        """Collective: download what is in a store, until ``stack`` closes, and verify the data."""
        files, ranges = self.checkpoint.files if checksums else None, self._ranges
        is_remote = isinstance(self.checkpoint.path, RemotePath)
        if is_remote:
            with collective_check(groups, _ACTION, _HINT):
                needed = files.whole_blocks(ranges) if files else ranges
                stack.enter_context(prefetch(needed, progress=progress))
        blocks = files.flag_blocks(ranges) if files else bytearray()
        if files and blocks and not is_remote:
            blocks = _assign_blocks(blocks, files, groups)
        stack.enter_context(_show_reads(ranges, blocks.count(1) * BLOCK, enabled=progress))
        if files and blocks:
            with collective_check(groups, _ACTION, _HINT):
                files.check_flagged(blocks)
        with collective_check(groups if self._plan.has_values_to_check else (), _ACTION, _HINT):
            self._plan.check_values()

    def apply(self, groups: tuple[Group, ...]) -> Any:
        """Collective: change the loaders, the model and the optimizer, and return ``extra``."""
        checkpoint, model = self.checkpoint, self._model
        # Before the weights, because a loader checks its state only as it takes it.
        if self._rank_plan:
            self._rank_plan.apply_loaders()
        self._changed.update(entry.name for entry, _ in self._pairs)
        # This fails only if memory runs out or a file disappears, as on NFS after a save.
        with collective_check(groups, _ACTION, _HINT), torch.no_grad():
            extra, modules = (
                serialization.read_lazy_tensors(checkpoint.extra),
                serialization.read_lazy_tensors(checkpoint.modules),
            )
            meta_init.materialize([entry for entry, _ in self._pairs])
            for entry, stored in self._pairs:
                _fill(entry, stored)
            for key, layer in state_dict.modules_with_extra_state(model).items():
                if key in modules:
                    layer.set_extra_state(modules[key])
            for layer_state, adapter_name in self._active_adapters:
                layer_state.active = adapter_name
            if self._optimizer_plan:
                self._optimizer_plan.apply()
            if checkpoint.loss_scale and (scaler := find_scaler(model)) is not None:
                scaler.load_state_dict(checkpoint.loss_scale)
        if self._rank_plan and self._rng:
            self._rank_plan.apply_rng()
        return extra


@contextmanager
def _show_reads(ranges: list[ByteRange], checked: int, *, enabled: bool) -> Iterator[None]:
    """Show a bar for reading the ranges, and ``checked`` further bytes."""
    readers = {reader for reader, _, _ in ranges}
    total = checked + sum(stop - start for _, start, stop in ranges)
    with progress_bar("Loading", total, enabled=enabled) as advance:
        for reader in readers:
            reader.advance = advance
        try:
            yield
        finally:
            for reader in readers:
                reader.advance = ignore


def _boxes_to_read(
    pairs: Iterable[tuple[StateEntry, LazyTensor]], nested: Any
) -> Iterator[tuple[LazyTensor, Box]]:
    for entry, stored in pairs:
        full = [Box.full(stored.shape)] if entry.piece._codec else []
        yield from ((stored, box) for box in full or entry.local_views(replicas=True))
    yield from reading.full_boxes(nested)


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
        status = os.stat(str(files.index.parent))
    except OSError:
        return state.rank()
    return status.st_dev, status.st_ino, status.st_ctime_ns


def _fill(entry: StateEntry, stored: LazyTensor) -> None:
    if entry.piece._codec is not None:
        full_tensor.write_if_changed(entry.refs[0], entry.piece, stored.read())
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
