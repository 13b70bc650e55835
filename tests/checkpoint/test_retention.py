"""`keep_last`, `latest` and the progress bars."""

import fcntl
import json
import os
import pty
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError, metadata
from tests.checkpoint.stored import number_in, save
from tests.support import saved
from tests.support.ranks import on_cpu_ranks


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_keep_last_deletes_only_the_earlier_checkpoints_of_its_series(tmp_path):
    for name in ("step-1", "step-2", "step-3", "step-5", "step-9", "step-99", "best", "ema-1"):
        save(tmp_path / name, 0)
    (tmp_path / "step-1/notes").write_text("mine")
    (tmp_path / "step-2/index.json").unlink()
    index = json.loads((tmp_path / "step-3/index.json").read_text())
    (tmp_path / "step-3/index.json").write_text(json.dumps(index | {"version": 99}))
    (tmp_path / "step-4").symlink_to(tmp_path / "best")
    (tmp_path / "step-6").mkdir()
    (tmp_path / "step-6/index.json").write_text('{"pages": 3}')
    (tmp_path / "step-7").write_text("a file")
    save(tmp_path / "step-10", 0, keep_last=2, asynchronous=True).result()
    steps = (1, 10, 3, 4, 6, 7, 9, 99)
    assert names_in(tmp_path) == ["best", "ema-1", *(f"step-{step}" for step in steps)]
    assert names_in(tmp_path / "step-1") == ["notes"]
    assert names_in(tmp_path / "step-6") == ["index.json"]
    assert len(names_in(tmp_path / "step-3")) == len(names_in(tmp_path / "best")) == 2


def test_keep_last_does_not_delete_what_was_just_saved_through_a_link(tmp_path):
    save(tmp_path / "1", 1)
    (tmp_path / "2").symlink_to(tmp_path / "1")
    save(tmp_path / "2", 2, keep_last=1)
    assert number_in(tmp_path / "2") == 2


def test_keep_last_leaves_what_a_link_leads_to(tmp_path):
    for step in range(1, 5):
        save(tmp_path / f"step-{step}", step)
    for name, target in [("best", "step-1"), ("last", "step-4"), ("loop", "loop")]:
        (tmp_path / name).symlink_to(target)
    save(tmp_path / "step-5", 5, keep_last=2)
    assert names_in(tmp_path) == ["best", "last", "loop", "step-1", "step-4", "step-5"]
    assert number_in(tmp_path / "best") == 1


def test_a_damaged_checkpoint_is_not_one_of_those_kept_and_one_in_use_stays(tmp_path):
    for step in range(4):
        save(tmp_path / f"{step}", step)
    saved.data_files(tmp_path / "3")[0].unlink()
    fcntl.flock(writer := os.open(tmp_path / "0", os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.warns(UserWarning, match="3 is skipped"):
        save(tmp_path / "4", 4, keep_last=2)
    os.close(writer)
    assert names_in(tmp_path) == ["0", "2", "3", "4"]


@pytest.mark.parametrize(
    ("name", "keep_last", "error"),
    [("last", 1, ValueError), ("1", 0, ValueError), ("1", "2", TypeError), ("1", True, TypeError)],
)
def test_a_keep_last_that_cannot_apply_is_refused(tmp_path, name, keep_last, error):
    with pytest.raises(error, match="keep_last"):
        save(tmp_path / name, 1, keep_last=keep_last)
    assert not names_in(tmp_path)


def test_in_a_store_a_failed_save_deletes_nothing_and_a_failed_deletion_only_warns(store, proxy):
    def folders():
        return sorted({name.partition("/")[0] for name in store.sizes()})

    assert checkpoint.latest(store.url) is None
    save(f"{store.url}/9", 9)
    proxy.reset(lambda request: 403 if request.is_of("PUT", "/index.json") else None)
    with pytest.raises(PermissionError):
        save(f"{store.url}/10", 10, keep_last=1)
    assert checkpoint.latest(store.url) == f"{store.url}/9"
    proxy.reset(lambda request: 403 if request.method == "DELETE" else None)
    with pytest.warns(UserWarning, match="keep_last has left.*Cannot delete"):
        save(f"{store.url}/11", 11, keep_last=1)
    assert folders() == ["10", "11", "9"]
    # A checkpoint that cannot be read just now is not a damaged one.
    proxy.reset(lambda request: 403 if "/11/rank0" in request.path else None)
    with pytest.raises(PermissionError):
        checkpoint.latest(store.url)
    proxy.reset()
    save(f"{store.url}/12", 12, keep_last=2)
    assert folders() == ["11", "12"]
    assert number_in(checkpoint.latest(store.url)) == 12


def test_latest_skips_what_is_unfinished_or_damaged(tmp_path):
    assert checkpoint.latest(tmp_path / "none") is None
    for step in (13, 12, 11, 10, 9):
        save(tmp_path / f"step-{step}", step)
    with pytest.raises(CheckpointError, match=r"holds no checkpoint.*checkpoint\.latest\(\)"):
        number_in(tmp_path)
    (tmp_path / "step-13/index.json").unlink()
    (tmp_path / "step-12/index.json").write_text("{")
    saved.flip(*saved.data_files(tmp_path / "step-11"), 20)
    saved.flip(*saved.data_files(tmp_path / "step-10"), 9000)
    for checksums, step in [(False, 10), (True, 9)]:
        with pytest.warns(UserWarning, match="is skipped") as caught:
            assert checkpoint.latest(tmp_path, checksums=checksums) == f"{tmp_path}/step-{step}"
        assert len(caught) == 12 - step


def test_of_other_names_latest_is_the_one_saved_last_and_a_newer_format_is_not_skipped(tmp_path):
    for age, name in enumerate(["best", "step-2", "final", "."]):
        save(tmp_path / name, age)
        assert number_in(checkpoint.latest(tmp_path)) == age
    (tmp_path / "step-3").mkdir()
    (tmp_path / "step-3/index.json").write_text('{"format": "backendmap", "version": 99}')
    with pytest.raises(CheckpointError, match="Upgrade backendmap"):
        checkpoint.latest(tmp_path)


def test_a_copy_of_an_old_checkpoint_is_not_the_latest(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"step-{step}", step)
    shutil.copytree(tmp_path / "step-1", tmp_path / "keep")
    os.utime(tmp_path / "keep/index.json", (1 << 32, 1 << 32))
    assert number_in(checkpoint.latest(tmp_path)) == 2
    # Files that do not say when they were saved have only the time of their index.
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")
    for seconds, name in [(0, "step-2"), (1 << 32, "old")]:
        os.utime(tmp_path / "old/index.json", (seconds, seconds))
        assert checkpoint.latest(tmp_path) == str(tmp_path / name)


def test_a_store_s_saves_within_one_second_keep_their_order(store):
    for number, name in enumerate(["step-3", "final", "best"]):
        save(f"{store.url}/{name}", number)
    assert checkpoint.latest(store.url) == f"{store.url}/best"
    with pytest.raises(NotADirectoryError, match="is a file"):
        checkpoint.latest(f"{store.url}/best/index.json")


@pytest.mark.parametrize("has_begun", [False, True])
def test_latest_follows_a_save_that_deletes_what_it_was_to_find(tmp_path, has_begun):
    save(tmp_path / "1", 1)
    (tmp_path / "1/notes").write_text("These keep the folder in the listing.")
    if has_begun:
        (tmp_path / "2").mkdir()
    read = metadata.read_metadata

    def be_overtaken_and_read(index):
        if index.parent.name == "1":
            save(tmp_path / "2", 2, keep_last=1)
        return read(index)

    with patch.object(metadata, "read_metadata", be_overtaken_and_read):
        assert checkpoint.latest(tmp_path) == str(tmp_path / "2")


def test_latest_does_not_take_a_run_that_always_overtakes_it_for_none(tmp_path):
    save(tmp_path / "1", 1)
    read = metadata.read_metadata

    def be_overtaken_and_read(index):
        save(tmp_path / f"{int(index.parent.name) + 1}", 0, keep_last=1)
        return read(index)

    with (
        patch.object(metadata, "read_metadata", be_overtaken_and_read),
        pytest.raises(CheckpointError, match=r"20 searches.*keep_last"),
    ):
        checkpoint.latest(tmp_path)


@on_cpu_ranks("hf", 3)
def test_every_rank_gets_rank_0_s_answer(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"step-{step}", step, keep_last=2)
    assert names_in(tmp_path) == ["step-2", "step-3"]
    root = tmp_path / "not yet seen" if bm.rank() else tmp_path
    assert checkpoint.latest(root) == str(root / "step-3")


def shown_on_terminal(call):
    reading, writing = pty.openpty()
    with open(writing, "w") as terminal, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")
        call()
    shown = b""
    with open(reading, "rb", 0) as screen, suppress(OSError):
        while data := screen.read(4096):
            shown += data
    return shown.decode()


def test_bars_fill_up_on_a_terminal_only(store, capfd):
    assert "Saving" in (shown := shown_on_terminal(lambda: save(store.url, 1)))
    assert "100%" in shown
    shown = shown_on_terminal(lambda: number_in(store.url))
    assert re.search("Downloading.*100%.*Loading.*100%", shown, re.DOTALL)
    assert not shown_on_terminal(lambda: save(store.url, 1, progress=False))
    save(store.url, 1)
    number_in(store.url)
    assert capfd.readouterr() == ("", "")


@on_cpu_ranks("hf", 3)
def test_only_rank_0_shows_a_bar(tmp_path):
    assert bool(shown_on_terminal(lambda: save(tmp_path, 1))) == (bm.rank() == 0)
