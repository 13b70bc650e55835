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

from backendmap.checkpoint import checksums, commit, metadata
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.formats import huggingface
from backendmap.checkpoint.io import atomic
from backendmap.checkpoint.io.safetensors import TensorEntry
from backendmap.checkpoint.metadata import MetadataBuilder
from backendmap.checkpoint.save_planner import LocalSavePlan
from backendmap.distributed import background, collectives, device_mesh, state
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group

_ACTION = "checkpoint.save()"
_HINT = "Pass the same model, optimizer and options on every rank."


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
    monitored_barrier(_ACTION)
    ranks, rank = state.world_groups(), state.rank()
    with ExitStack() as undo:
        claim = None
        with collective_check(ranks, _ACTION, _HINT) as check:
            if isinstance(path, nn.Module):
                raise TypeError("The path comes first: save(path, model, optimizer).")
            where, offering = atomic.as_path(path), LocalSavePlan(model, optimizer)
            check.must_match = offering.summary(), bool(asynchronous), is_retry
            if asynchronous and ranks:
                state.shared_store()  # Raises now if the writers could not form their group.
            if rank == 0:
                huggingface.warn_if_both_formats(where)
                claim = commit.DirectoryLock(where)
                undo.push(lambda kind, *_, claim=claim: claim.close(failed=kind is not None))
        token = (claim.token if claim else "").ljust(16).encode()
        messages = _from_all(token + offering.message, ranks)
        file = where / commit.file_name(rank, messages[0][:16].decode())
        with collective_check(ranks, _ACTION, _HINT):
            draft = MetadataBuilder(
                offering.contents(where, [m[16:] for m in messages], rank, extra)
            )
            entries = metadata.file_entries(draft.tensors)
            if asynchronous and not is_retry:
                entries = list(map(_copied, entries))
        if is_retry or not asynchronous:
            _write(file, entries, draft, claim, ranks)
            background.clear()
            done: Future[None] = Future()
            done.set_result(None)
            return done if asynchronous else None
        apart = (device_mesh.async_cpu_group(),) if ranks else ()

        def write(undo: ExitStack) -> None:
            with undo:
                _write(file, entries, draft, claim, apart)

        return background.submit("An asynchronous save", partial(write, undo.pop_all()))


def _copied(entry: TensorEntry) -> TensorEntry:
    copy = entry.values().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return entry._replace(values=copy.detach)


def _from_all(data: bytes, ranks: Iterable[Group]) -> list[bytes]:
    return next((collectives.all_gather_bytes(data, group) for group in ranks), [data])


def _write(
    file: Path,
    entries: list[TensorEntry],
    draft: MetadataBuilder,
    claim: commit.DirectoryLock | None,
    ranks: tuple[Group, ...],
) -> None:
    with collective_check(ranks, _ACTION, _HINT):
        if not file.parent.is_dir():
            raise FileNotFoundError(
                f"Rank 0 has made its folder, but there is no {file.parent} here. Every rank must "
                "pass the same folder, on a file system that they share."
            )
        record = checksums.write_data_file(file, entries)
        entries.clear()
    records = [FileRecord(*json.loads(m)) for m in _from_all(json.dumps(record).encode(), ranks)]
    with collective_check(ranks, _ACTION, _HINT):
        if claim is not None:
            claim.commit(draft.text(records), records)
