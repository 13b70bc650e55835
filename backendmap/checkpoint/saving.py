"""``save``: the ranks agree, each writes its file, and the first commits the index."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from backendmap.checkpoint import checksums, drafting, folder
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.drafting import Draft
from backendmap.checkpoint.formats import huggingface
from backendmap.checkpoint.offering import Offering
from backendmap.distributed import background, exchange, meshes, session
from backendmap.distributed.agreement import agreement
from backendmap.distributed.attendance import roll_call
from backendmap.distributed.group import Group
from backendmap.files import durable
from backendmap.files.safetensors import Entry

_ACTION = "checkpoint.save()"
_CURE = "Pass the same model, optimizer and options on every rank."


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    asynchronous: bool = False,
) -> Future[None] | None:
    """Collective: write the logical model to a folder that all ranks share.

    A checkpoint that is there stays whole until the new one is on the disk.

    Args:
        extra: plain values that ``load`` gives back, such as the step. Rank 0's are kept.
        asynchronous: return once the state is copied, with a future of the writing.
    """
    # After a save that failed in the background, this one runs here, where it can raise.
    is_retry = background.has_failed()
    roll_call(_ACTION)
    ranks, rank = session.everyone(), session.rank()
    with ExitStack() as undo:
        claim = None
        with agreement(ranks, _ACTION, _CURE) as intent:
            if isinstance(path, nn.Module):
                raise TypeError("The path comes first: save(path, model, optimizer).")
            where, offering = durable.path_of(path), Offering(model, optimizer)
            intent.detail = offering.summary(), bool(asynchronous), is_retry
            if asynchronous and ranks:
                session.shared_store()  # Raises now if the writers could not form their group.
            if rank == 0:
                huggingface.warn_of_two(where)
                claim = folder.Claim(where)
                undo.push(lambda kind, *_, claim=claim: claim.close(failed=kind is not None))
        token = (claim.token if claim else "").ljust(16).encode()
        messages = _from_all(token + offering.message, ranks)
        file = where / folder.file_name(rank, messages[0][:16].decode())
        with agreement(ranks, _ACTION, _CURE):
            draft = Draft(offering.contents(where, [m[16:] for m in messages], rank, extra))
            entries = drafting.entries_of(draft.tensors)
            if asynchronous and not is_retry:
                entries = list(map(_copied, entries))
        if is_retry or not asynchronous:
            _write(file, entries, draft, claim, ranks)
            background.forget()
            done: Future[None] = Future()
            done.set_result(None)
            return done if asynchronous else None
        apart = (meshes.group_apart(),) if ranks else ()

        def write(undo: ExitStack) -> None:
            with undo:
                _write(file, entries, draft, claim, apart)

        return background.start("An asynchronous save", partial(write, undo.pop_all()))


def _copied(entry: Entry) -> Entry:
    copy = entry.values().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return entry._replace(values=copy.detach)


def _from_all(data: bytes, ranks: Iterable[Group]) -> list[bytes]:
    return next((exchange.gather_bytes(data, group) for group in ranks), [data])


def _write(
    file: Path,
    entries: list[Entry],
    draft: Draft,
    claim: folder.Claim | None,
    ranks: tuple[Group, ...],
) -> None:
    with agreement(ranks, _ACTION, _CURE):
        if not file.parent.is_dir():
            raise FileNotFoundError(
                f"Rank 0 has made its folder, but there is no {file.parent} here. Every rank must "
                "pass the same folder, on a file system that they share."
            )
        record = checksums.write(file, entries)
        entries.clear()
    records = [FileRecord(*json.loads(m)) for m in _from_all(json.dumps(record).encode(), ranks)]
    with agreement(ranks, _ACTION, _CURE):
        if claim is not None:
            claim.commit(draft.text(records), records)
