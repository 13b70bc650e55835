"""``load``: every rank finds and checks all that it needs, and only then changes anything."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from backendmap.checkpoint import holdings, hollow, reading, values
from backendmap.checkpoint.checksums import Files
from backendmap.checkpoint.holdings import Holding
from backendmap.checkpoint.matching import Matching
from backendmap.checkpoint.resuming import Resumption
from backendmap.distributed import background, session
from backendmap.distributed.agreement import agreement
from backendmap.distributed.attendance import roll_call
from backendmap.distributed.group import Group
from backendmap.files.stored import Box, Stored
from backendmap.model import state, transfer

_ACTION = "checkpoint.load()"
_CURE = "Pass the same checkpoint, model and optimizer on every rank."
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
    roll_call(_ACTION)
    ranks = session.everyone()
    with agreement(ranks, _ACTION, _CURE) as intent:
        if isinstance(path, nn.Module):
            raise TypeError("The path comes first: load(path, model, optimizer).")
        contents = reading.opened(path)
        reading.check_files(contents, slice(session.rank(), None, session.world_size()))
        if optimizer is not None:
            holdings.expose(model, optimizer)
        weights, buffers = holdings.holdings_of(model)
        matching = Matching(model, weights, contents, strict=strict)
        pairs = [*matching.pairs, *hollow.sources(model, buffers, contents)]
        resumption = optimizer and Resumption(optimizer, weights, matching, strict=strict)
        plain = [contents.extra, contents.modules, resumption and resumption.plain_values()]
        wanted = [*pairs, *matching.twins, *(resumption.pairs() if resumption else ())]
        spans = [span for pair in _boxes(wanted, plain) for span in pair[0].spans(pair[1])]
        files = contents.files if checksums else None
        needed = files.needed(spans) if files else bytearray()
        shapes = [(holding.name, holding.piece.shape) for holding, _ in matching.pairs]
        intent.detail = (
            shapes,
            optimizer is None,
            not files,
            contents.files and contents.files.checksum,
        )

    if files and needed:
        needed = _share_of(needed, files, ranks)
        with agreement(ranks, _ACTION, _CURE):
            files.check_flagged(needed)
    with agreement(ranks if matching.has_values_to_check else (), _ACTION, _CURE):
        matching.check_values()
    # It fails only if memory runs out or a file goes away, but then no rank may train on.
    with agreement(ranks, _ACTION, _CURE), torch.no_grad():
        extra, modules = values.filled(contents.extra), values.filled(contents.modules)
        hollow.give_memory([holding for holding, _ in pairs])
        for holding, stored in pairs:
            _fill(holding, stored)
        for key, layer in state.with_extra_state(model).items():
            if key in modules:
                layer.set_extra_state(modules[key])
        if resumption:
            resumption.apply()
    return extra


def _boxes(pairs: Iterable[tuple[Holding, Stored]], plain: Any) -> Iterator[tuple[Stored, Box]]:
    for holding, stored in pairs:
        whole = [Box.whole(stored.shape)] if holding.piece._codec else []
        yield from ((stored, box) for box in whole or holding.views(copies=True))
    yield from ((stored, Box.whole(stored.shape)) for stored in values.stored_in(plain))


def _share_of(needed: bytearray, files: Files, ranks: tuple[Group, ...]) -> bytearray:
    """Collective: if all ranks see the very same files, let one check what several need."""
    for group in ranks:
        flags = torch.frombuffer(needed, dtype=torch.uint8)
        turns = torch.arange(len(flags), dtype=torch.int32, device="cpu") // _BLOCKS_A_TURN
        bids = flags * (1 + (turns + group.rank) % group.size)
        place = zlib.crc32(repr((socket.gethostname(), _identity(files))).encode()) >> 1
        best = torch.cat([bids, bids.new_tensor([place, -place])]).to(group.device)
        group.all_reduce(best, "max")
        if best[-2] == -best[-1]:
            flags.mul_(bids == best[:-2].cpu())
    return needed


def _identity(files: Files) -> object:
    try:
        facts = files.index.parent.stat()
    except OSError:
        return session.rank()
    return facts.st_dev, facts.st_ino, facts.st_ctime_ns


def _fill(holding: Holding, stored: Stored) -> None:
    if holding.piece._codec is not None:
        transfer.scatter(holding.slots[0], holding.piece, stored.read())
        return
    for box, view in holding.views(copies=True).items():
        stored.fill(box, view)
    whole = _Unread(stored)
    for slot in holding.slots[:1]:
        for storage in slot.storages():
            storage.written(slot.layer, slot.name, whole)


class _Unread(torch.Tensor):
    """A whole tensor for a backend that asks for one, which few do. It is read on first use."""

    _stored: Stored
    _whole: torch.Tensor | None

    def __new__(cls, stored: Stored) -> _Unread:
        made = torch.Tensor._make_subclass(cls, torch.empty(0, device="cpu"))
        made._stored, made._whole = stored, None
        return made

    def _read(self) -> torch.Tensor:
        if self._whole is None:
            self._whole = self._stored.read()
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = values.mapped((args, kwargs or {}), cls, cls._read)
        return func(*args, **kwargs)
