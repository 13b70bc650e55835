"""Loads that meet another process's save, and files that a node sees late."""

import errno
import gc
import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save as to_safetensors

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError, checksums, loading, metadata
from backendmap.checkpoint.io import reader
from backendmap.parallel import parallelize
from tests.checkpoint.stored import is_data_read, model_of, number_in, number_of, run_on, save
from tests.support import s3, saved
from tests.support.ranks import on_cpu_ranks

PATIENT = {"BACKENDMAP_FILE_WAIT": "60"}


def load_sharded(path, device="cpu"):
    model = parallelize(model_of(-1).to(device), dp=bm.world_size())
    number = checkpoint.load(path, model)
    assert number_of(bm.full_state_dict(model)) == number
    return number


def keep_saving(path, stop):
    for number in count(1):
        save(path, number)
        if stop.wait(0.02 if os.path.isdir(path) else 0.5):
            return


def load_often(path, times):
    with patch.dict(os.environ, PATIENT):
        numbers = [load_sharded(path) for _ in range(times)]
    assert numbers == sorted(numbers)
    assert numbers[0] < numbers[-1]


@pytest.mark.parametrize(
    ("place", "times"),
    [
        ("disk", 20),
        pytest.param("disk", 170, marks=pytest.mark.thorough),
        pytest.param("store", 40, marks=pytest.mark.thorough),
    ],
)
def test_loads_during_saves_give_one_checkpoint(tmp_path, store, proxy, pool_of, place, times):
    path, stop = store.url if place == "store" else tmp_path, threading.Event()
    save(path, 0)
    (writer := threading.Thread(target=keep_saving, args=(path, stop))).start()
    try:
        run_on(pool_of("hf", 3), proxy, load_often, path, times)
    finally:
        stop.set()
        writer.join()


def move_checkpoint(source, target):
    """Commit a checkpoint over another, as a save does."""
    old = saved.data_files(target)
    for file in (*saved.data_files(source), source / "index.json"):
        file.replace(target / file.name)
    for file in old:
        file.unlink()


@on_cpu_ranks("hf", 3)
def test_all_ranks_follow_a_save_that_overtakes_one(tmp_path):
    save(tmp_path / "run", 1)
    save(tmp_path / "next", 2)
    read = metadata.read_metadata

    def read_and_be_overtaken(path):
        opened = read(path)
        if bm.rank() == 1 and opened.extra == 1:
            move_checkpoint(tmp_path / "next", tmp_path / "run")
        return opened

    # The first attempt's garbage must not keep the weights on the meta device.
    gc.disable()
    try:
        with patch.object(metadata, "read_metadata", read_and_be_overtaken):
            assert load_sharded(tmp_path / "run", "meta") == 2
    finally:
        gc.enable()


def test_a_load_from_a_store_follows_a_save_at_any_of_its_reads(store, proxy):
    save(store.url, 0)
    for number in (1, 2, 3):  # The header, the checksums, the data.
        seen = count(1)
        is_due = lambda request: is_data_read(request) and next(seen) == number  # noqa: B023, E731
        proxy.reset(s3.once(is_due, partial(save, store.url, number)))
        assert checkpoint.load(store.url, model := model_of(0).to("meta")) == number
        assert number_of(model.state_dict()) == number


@pytest.mark.parametrize("layers", [4, 3])
def test_a_load_that_loses_its_files_midway_starts_again_or_says_so(tmp_path, monkeypatch, layers):
    """No file is kept open, as with very many of them. NFS takes away open ones too."""

    def build(number, layers=4):
        model = model_of(number, layers=layers)
        model.register_buffer("table", torch.full([99], float(number)), persistent=False)
        return model

    checkpoint.save(tmp_path, build(1), extra=1)
    fill, calls = loading._fill, count()

    def fill_and_be_overtaken(*arguments):
        fill(*arguments)
        if not next(calls):
            checkpoint.save(tmp_path, build(2, layers), extra=2)

    monkeypatch.setattr(reader, "_MAX_OPEN_FILES", 0)
    monkeypatch.setattr(loading, "_fill", fill_and_be_overtaken)
    model = build(0).to("meta")
    if layers == 4:
        assert checkpoint.load(tmp_path, model) == 2
        assert number_of(model.state_dict() | {"table": model.table}) == 2
    else:
        with pytest.raises(KeyError, match=r"now lacks '3\.weight'.*partly loaded"):
            checkpoint.load(tmp_path, model, strict=False)


def test_a_load_starts_again_if_nfs_takes_away_the_index_that_it_reads(tmp_path):
    save(tmp_path, 1)

    def be_overtaken(path):
        replaced.stop()
        save(tmp_path, 2)
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    (replaced := patch.object(metadata, "read_metadata", be_overtaken)).start()
    assert number_in(tmp_path) == 2


def test_a_load_gives_up_on_a_writer_that_always_overtakes_it(tmp_path):
    read = metadata.read_metadata
    save(tmp_path, 1)
    with (
        patch.object(metadata, "read_metadata", lambda path: (read(path), save(tmp_path, 1))[0]),
        pytest.raises(CheckpointError, match=r"saved over 20 times.*keep_last"),
    ):
        number_in(tmp_path)


def test_lookups_in_a_store_never_mix_two_saves(store):
    save(store.url, 1)
    used, unused = checkpoint.read(store.url), checkpoint.read(store.url)
    assert used["0.weight"].eq(1).all()
    save(store.url, 2)
    assert number_of(unused) == 2
    with pytest.raises(CheckpointError, match=r"has been saved over.*read\(\) again"):
        used["1.weight"]


def test_a_file_that_is_overwritten_in_a_store_is_not_mixed(store):
    store.put("model.safetensors", to_safetensors(model_of(1).state_dict()))
    weights = checkpoint.read(store.url)
    store.put("model.safetensors", to_safetensors(model_of(2).state_dict()))
    with pytest.raises(CheckpointError, match="was replaced while it was read"):
        weights["3.weight"]


@contextmanager
def appearing_late(path):
    hidden = path.rename(path.with_name("hidden"))
    (timer := threading.Timer(0.3, hidden.rename, [path])).start()
    with patch.dict(os.environ, PATIENT):
        yield
    timer.join()


def test_a_new_checkpoint_s_file_is_waited_for_and_an_old_one_s_is_not(tmp_path):
    save(tmp_path, 1)
    with appearing_late(*saved.data_files(tmp_path)):
        assert number_in(tmp_path) == 1
    os.utime(tmp_path / "index.json", (0, 0))
    saved.data_files(tmp_path)[0].unlink()
    start = time.monotonic()
    with patch.dict(os.environ, PATIENT), pytest.raises(CheckpointError, match="is missing"):
        number_in(tmp_path)
    assert time.monotonic() - start < 30


@on_cpu_ranks("hf", 3)
def test_a_rank_that_sees_the_folder_or_its_index_late_is_waited_for(tmp_path):
    """Rank 1 reaches the folder by a link, which at first is missing, and then leads to a copy."""
    shared, link = tmp_path / "run", tmp_path / "mount"
    path = link if bm.rank() == 1 else shared

    def mount_soon():
        if bm.rank() == 1:
            (tmp_path / "new").symlink_to(shared)
            threading.Timer(0.3, (tmp_path / "new").replace, [link]).start()

    with patch.dict(os.environ, PATIENT):
        mount_soon()
        save(path, 1)
        saved.on_first_rank(
            lambda: (link.unlink(), link.symlink_to(shutil.copytree(shared, tmp_path / "old")))
        )
        save(shared, 2)
        mount_soon()
        assert load_sharded(path) == 2


def test_a_commit_waits_for_a_rank_s_file(tmp_path):
    write, stack = checksums.write_data_file, ExitStack()

    def write_late(path, entries):
        record = write(path, entries)
        stack.enter_context(appearing_late(path))
        return record

    with stack, patch.object(checksums, "write_data_file", write_late):
        save(tmp_path, 1)
    assert number_in(tmp_path) == 1
