"""``load``: every rank finds and checks all that it needs, and only then changes anything."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from backendmap._compat.dispatch import make_subclass
from backendmap.checkpoint import local_state, meta_init, reading, serialization
from backendmap.checkpoint.checksums import DataFiles
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.load_planner import LoadPlan
from backendmap.checkpoint.local_state import StateEntry
from backendmap.checkpoint.optimizer import OptimizerLoadPlan
from backendmap.distributed import background, state
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check, compare_and_max
from backendmap.distributed.process_group import Group
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict

_ACTION = "checkpoint.load()"
_HINT = "Pass the same checkpoint, model and optimizer on every rank."
_BLOCKS_A_TURN = 16


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    strict: bool = True,
    checksums: bool = True,
) -> Any:
    """Collective: fill a model and its optimizer from a checkpoint or a Hugging Face folder.

    Weights on the meta device get memory. If anything is wrong, nothing is changed.
    Returns what ``save`` was given as ``extra``.

    Args:
        strict: whether a name that only one side has is an error, or is passed over.
        checksums: whether the data are checked first, which reads them once more.
    """
    background.wait()
    monitored_barrier(_ACTION)
    ranks = state.world_groups()
    with collective_check(ranks, _ACTION, _HINT) as check:
        if isinstance(path, nn.Module):
            raise TypeError("The path comes first: load(path, model, optimizer).")
        contents = reading.open_checkpoint(path)
        reading.check_files(contents, slice(state.rank(), None, state.world_size()))
        if optimizer is not None:
            local_state.expose_local_params(model, optimizer)
        weights, buffers = local_state.state_entries(model)
        matching = LoadPlan(model, weights, contents, strict=strict)
        pairs = [*matching.pairs, *meta_init.nonpersistent_buffer_values(model, buffers, contents)]
        resumption = optimizer and OptimizerLoadPlan(optimizer, weights, matching, strict=strict)
        plain = [contents.extra, contents.modules, resumption and resumption.plain_values()]
        wanted = [*pairs, *matching.twins, *(resumption.pairs() if resumption else ())]
        spans = [span for pair in _boxes(wanted, plain) for span in pair[0].spans(pair[1])]
        files = contents.files if checksums else None
        needed = files.needed(spans) if files else bytearray()
        shapes = [(holding.name, holding.piece.shape) for holding, _ in matching.pairs]
        check.must_match = (
            shapes,
            optimizer is None,
            not files,
            contents.files and contents.files.checksum,
        )

    if files and needed:
        needed = _share_of(needed, files, ranks)
        with collective_check(ranks, _ACTION, _HINT):
            files.check_flagged(needed)
    with collective_check(ranks if matching.has_values_to_check else (), _ACTION, _HINT):
        matching.check_values()
    # It fails only if memory runs out or a file goes away, but then no rank may train on.
    with collective_check(ranks, _ACTION, _HINT), torch.no_grad():
        extra, modules = (
            serialization.read_lazy_tensors(contents.extra),
            serialization.read_lazy_tensors(contents.modules),
        )
        meta_init.materialize([holding for holding, _ in pairs])
        for holding, stored in pairs:
            _fill(holding, stored)
        for key, layer in state_dict.modules_with_extra_state(model).items():
            if key in modules:
                layer.set_extra_state(modules[key])
        if resumption:
            resumption.apply()
    return extra


def _boxes(
    pairs: Iterable[tuple[StateEntry, LazyTensor]], plain: Any
) -> Iterator[tuple[LazyTensor, Box]]:
    for holding, stored in pairs:
        whole = [Box.full(stored.shape)] if holding.piece._codec else []
        yield from ((stored, box) for box in whole or holding.views(copies=True))
    yield from ((stored, Box.full(stored.shape)) for stored in serialization.lazy_tensors(plain))


def _share_of(needed: bytearray, files: DataFiles, ranks: tuple[Group, ...]) -> bytearray:
    """Collective: if all ranks see the very same files, let one check what several need."""
    for group in ranks:
        flags = torch.frombuffer(needed, dtype=torch.uint8)
        turns = torch.arange(len(flags), dtype=torch.int32, device="cpu") // _BLOCKS_A_TURN
        bids = flags * (1 + (turns + group.rank) % group.size)
        place = zlib.crc32(repr((socket.gethostname(), _identity(files))).encode()) >> 1
        same_files, best = compare_and_max(group, place, bids)
        if same_files:
            flags.mul_(bids == best)
    return needed


def _identity(files: DataFiles) -> object:
    try:
        facts = files.index.parent.stat()
    except OSError:
        return state.rank()
    return facts.st_dev, facts.st_ino, facts.st_ctime_ns


def _fill(holding: StateEntry, stored: LazyTensor) -> None:
    if holding.piece._codec is not None:
        full_tensor.write_local_shard(holding.refs[0], holding.piece, stored.read())
        return
    for box, view in holding.views(copies=True).items():
        stored.fill(box, view)
    whole = _Unread(stored)
    for ref in holding.refs[:1]:
        for storage in ref._storages():
            storage.written(ref.layer, ref.name, whole)


class _Unread(torch.Tensor):
    """A whole tensor for a backend that asks for one, which few do. It is read on first use."""

    _stored: LazyTensor
    _whole: torch.Tensor | None

    def __new__(cls, stored: LazyTensor) -> _Unread:
        made = make_subclass(cls, torch.empty(0, device="cpu"))
        made._stored, made._whole = stored, None
        return made

    def _read(self) -> torch.Tensor:
        if self._whole is None:
            self._whole = self._stored.read()
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = serialization.map_leaves((args, kwargs or {}), cls, cls._read)
        return func(*args, **kwargs)
