"""``save``: the ranks agree on a plan, each writes its data file, and rank 0 commits the index."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from backendmap._compat.threads import call_before_executors_stop
from backendmap.checkpoint import checksums, commit, metadata, reading, remote_commit, retention
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.io import visibility
from backendmap.checkpoint.io.safetensors import TensorEntry
from backendmap.checkpoint.metadata import MetadataBuilder
from backendmap.checkpoint.progress import Advance, progress_bar
from backendmap.checkpoint.save_planner import LocalSavePlan
from backendmap.core.paths import AnyPath, as_path_or_url
from backendmap.distributed import background, collectives, device_mesh, state
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group
from backendmap.model.state_dict import share_extra_state

_ACTION = "checkpoint.save()"
_HINT = "Pass the same model, optimizer and options on every rank."


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    extra: Any = None,
    loader: Any = None,
    asynchronous: bool = False,
    exclude_frozen_parameters: bool = False,
    keep_last: int | None = None,
    progress: bool = True,
) -> Future[None] | None:
    """Collective: save the logical model and its optimizer to a folder that all ranks share.

    Each rank writes its own shards and RNG states, and a replicated tensor is written once. A
    checkpoint already in the folder stays intact until the new one is on the disk.

    Args:
        path: the folder, which is created if needed, or a URL such as ``s3://bucket/run``. Other
            files in it are left alone.
        model: the model, on any backend, sharded or not.
        optimizer: an optimizer over the model's parameters, whose state and options are saved too;
            or a list of optimizers over different parameters.
        extra: a value that `load` returns, such as the step: None, numbers, strings, bytes,
            tensors, and lists, tuples, sets and dicts of them. Rank 0's is saved.
        loader: a ``StatefulDataLoader`` of torchdata, or a dict of them by name. Each rank's
            state is saved, and must consist of the same types as ``extra``.
        asynchronous: whether to return once the state is copied to CPU memory, and write it in
            the background.
        exclude_frozen_parameters: whether to leave out the parameters that need no gradient and
            that the optimizer lacks, such as a LoRA's base. `load` leaves those as they are.
        keep_last: how many whole checkpoints to keep, this one included, of those beside it whose
            names differ only in a lower last number, as ``step-90`` does from ``step-100``. The
            others are deleted once this one is saved. None keeps all.
        progress: whether rank 0 shows a bar on a terminal. An asynchronous save shows none.

    Returns:
        With ``asynchronous``, a future that completes once the checkpoint is on the disk.
        Otherwise None.

    Raises:
        TypeError: an argument has the wrong type, or ``extra`` holds an unsupported value.
        ValueError: a weight is on the meta device, the optimizer has parameters that are not in
            the model, ``extra`` is too deep or too large, ``keep_last`` is given for a name with
            no number, or the ranks' arguments differ.
        ImportError: fsspec's driver for the URL is not installed.
        NotImplementedError: the model, the optimizer or a loader has state that a checkpoint
            cannot hold.
        RuntimeError: not all ranks called `save`, or another process is saving to the folder.
        OSError: the folder cannot be written, is not shared by all ranks, or has an
            ``index.json`` that is not a checkpoint's; or the store refuses or is down.

    Examples:
        ```python
        import torch
        from backendmap import checkpoint

        model = torch.nn.Linear(2, 3)
        optimizer = torch.optim.AdamW(model.parameters())
        checkpoint.save("run", model, optimizer, extra={"step": 7})
        assert checkpoint.load("run", model, optimizer) == {"step": 7}
        ```
    """
    # After an asynchronous save has failed, the next runs synchronously, so that it can raise.
    is_retry = background.has_failed()
    monitored_barrier(_ACTION)
    groups, rank = state.world_groups(), state.rank()
    with ExitStack() as cleanup:
        lock = None
        with collective_check(groups, _ACTION, _HINT) as check:
            if isinstance(path, nn.Module):
                raise TypeError("The path comes first: save(path, model, optimizer).")
            folder = as_path_or_url(path)
            retention.check_keep_last(folder, keep_last)
            plan = LocalSavePlan(model, optimizer, loader, exclude_frozen=exclude_frozen_parameters)
            check.must_match = plan.summary(), bool(asynchronous), is_retry, keep_last
            if asynchronous and groups:
                state.shared_store()  # Raises now if the writers could not form their group.
            if rank == 0:
                reading.warn_if_both_formats(folder)
                lock = cleanup.enter_context(remote_commit.begin_save(folder))
        share_extra_state(model)
        token = (lock.token if lock else "").ljust(16).encode()
        messages = _all_gather(token + plan.message, groups)
        file = folder / commit.file_name(rank, messages[0][:16].decode())
        with collective_check(groups, _ACTION, _HINT):
            builder = MetadataBuilder(
                plan.build_checkpoint(folder, [m[16:] for m in messages], rank, extra)
            )
            entries = metadata.file_entries(builder.tensors)
            if asynchronous and not is_retry:
                entries = list(map(_stage_on_cpu, entries))
        if is_retry or not asynchronous:
            _write(file, entries, builder, lock, groups, keep_last, progress)
            background.clear()
            done: Future[None] = Future()
            done.set_result(None)
            return done if asynchronous else None
        async_groups = (device_mesh.async_cpu_group(),) if groups else ()
        if not isinstance(folder, Path):  # A store's driver needs threads, if only to find a host.
            call_before_executors_stop(background.wait)

        def write(cleanup: ExitStack) -> None:
            with cleanup:
                _write(file, entries, builder, lock, async_groups, keep_last, progress=False)

        return background.submit("An asynchronous save", partial(write, cleanup.pop_all()))


def _stage_on_cpu(entry: TensorEntry) -> TensorEntry:
    copy = entry.values().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return entry._replace(values=copy.detach)


def _report_progress(entries: list[TensorEntry], advance: Advance) -> list[TensorEntry]:
    """Return entries of which each, when its turn comes, counts the one before it as written."""
    written = 0

    def get_values(entry: TensorEntry) -> torch.Tensor:
        nonlocal written
        advance(written)
        written = entry.nbytes
        return entry.values()

    return [entry._replace(values=partial(get_values, entry)) for entry in entries]


def _all_gather(data: bytes, groups: Iterable[Group]) -> list[bytes]:
    return next((collectives.all_gather_bytes(data, group) for group in groups), [data])


def _write(
    file: AnyPath,
    entries: list[TensorEntry],
    builder: MetadataBuilder,
    lock: commit.DirectoryLock | remote_commit.RemoteCommit | None,
    groups: tuple[Group, ...],
    keep_last: int | None,
    progress: bool,
) -> None:
    with collective_check(groups, _ACTION, _HINT):
        folder = file.parent
        deadline = visibility.new_deadline()
        if isinstance(folder, Path) and not visibility.wait_for(file, folder.is_dir, deadline):
            raise FileNotFoundError(
                f"Rank 0 has made its folder, but there is no {folder} here. Every rank must "
                f"pass the same folder, on a file system that they share. {visibility.HINT}"
            )
        total = sum(entry.nbytes for entry in entries)
        with progress_bar("Saving", total, enabled=progress) as advance:
            record = checksums.write_data_file(file, _report_progress(entries, advance))
        entries.clear()
    records = [FileRecord(*json.loads(m)) for m in _all_gather(json.dumps(record).encode(), groups)]
    with collective_check(groups, _ACTION, _HINT):
        if lock is not None:
            lock.commit(builder.text(records), records)
            if keep_last is not None:
                retention.delete_old(folder, keep_last)
