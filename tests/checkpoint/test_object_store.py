"""Checkpoints in a real S3 server: what arrives, and how many bytes and requests that takes."""

import multiprocessing
import resource
import sys
import threading
import traceback
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save as to_safetensors
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError
from backendmap.checkpoint.io import download
from backendmap.core.paths import as_path
from backendmap.parallel import parallelize
from tests.checkpoint.stored import is_data_read, model_of, number_in, number_of, run_on, save
from tests.support import models, s3, saved
from tests.support.processes import ROOT, python


def by_fsdp(model):
    return parallelize(model, dp=bm.world_size())


def resume(url):
    saved.assert_resumes(url, models.net, by_fsdp)
    checkpoint.save(f"{url}/step-1", by_fsdp(model_of(1)), extra=1, asynchronous=True).result()
    assert number_in(f"{url}/step-1") == 1


def test_training_resumes_through_a_store_on_other_ranks(store, proxy, pool_of):
    run_on(pool_of("hf", 3), proxy, resume, store.url)
    assert len(store.sizes()) == 2 * (3 + 1)


def test_a_store_and_a_disk_hold_the_same_files(store, tmp_path):
    store.upload(Path(__file__).with_name("format1"))
    assert checkpoint.read(f"{store.url}/index.json").extra["step"] == 1
    checkpoint.save(f" S3{store.url[2:]}/", source := models.net(), extra=torch.arange(99))
    for name in store.sizes():
        (tmp_path / name).write_bytes(store.get(name))
    for weights in map(checkpoint.read, (tmp_path, store.url)):
        assert_close(dict(weights), dict(source.state_dict()), rtol=0, atol=0)
        assert weights.extra.tolist() == list(range(99))


def test_a_hugging_face_file_is_cast_from_any_offset(store):
    tensors = {
        "a": torch.arange(3).to(torch.int8),
        "weight": torch.rand(5, 7),
        "bias": torch.rand(5),
    }
    store.put("model.safetensors", to_safetensors(tensors))
    checkpoint.load(store.url, model := nn.Linear(7, 5).double(), strict=False)
    assert torch.equal(model.weight, tensors["weight"].double())


def load_shard(url, width):
    checkpoint.load(url, model := by_fsdp(model_of(0, width, 2)))
    assert number_of(bm.full_state_dict(model)) == 1


def test_each_rank_downloads_only_its_shard_and_only_once(store, proxy, pool_of):
    checkpoint.save(store.url, model_of(1, 1601, 2))
    proxy.reset()
    run_on(pool_of("hf", 3), proxy, load_shard, store.url, 1601)
    needed, reads = 2 * 4 * 1601**2, list(filter(is_data_read, proxy.requests))
    # Each of the six shards is widened to whole blocks of 256 KiB.
    assert needed <= sum(each.received for each in reads) <= needed + 6 * (256 << 10)
    assert len(reads) <= 3 * (2 + 2)


def test_a_lookup_downloads_one_tensor(store, proxy):
    save(store.url, 1, 1024)
    proxy.reset()
    assert checkpoint.read(store.url)["2.weight"].eq(1).all()
    assert sum(each.received for each in proxy.requests) < 1.05 * (4 << 20)


def test_many_small_tensors_take_few_requests(store, proxy):
    checkpoint.save(store.url, model_of(1, 8, 300))
    proxy.reset()
    checkpoint.load(store.url, model := model_of(0, 8, 300))
    assert number_of(model.state_dict()) == 1
    assert len(proxy.requests) <= 12


@pytest.mark.thorough
def test_a_save_and_a_load_take_bounded_memory(store, proxy, monkeypatch):
    source, model = model_of(1, 2048, 3), model_of(0, 2048, 3)
    checkpoint.save(store.url, model_of(0))
    monkeypatch.setattr(download, "_REQUEST_BYTES", 1 << 20)
    # Through the server itself, or the proxy's copies would count.
    with s3.configured(s3.environment(proxy.target)):
        checkpoint.read(store.url)
        tracemalloc.start()
        try:
            checkpoint.save(store.url, source)
            checkpoint.load(store.url, model)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 36 << 20, "The model has 48 MiB."
    assert number_of(model.state_dict()) == 1


def test_eight_requests_run_at_a_time(store, proxy, monkeypatch):
    save(store.url, 1, 256)
    monkeypatch.setattr(download, "_REQUEST_BYTES", 64 << 10)
    together = threading.Barrier(8, timeout=60)

    def hold_the_first_eight(request):
        start = int(request.headers.get("range", "bytes=0-")[6:].partition("-")[0])
        if is_data_read(request) and 0 < start < 8 * (64 << 10):
            together.wait()

    proxy.reset(hold_the_first_eight)
    assert number_in(store.url, 256) == 1
    assert not together.broken


def test_without_room_for_a_download_the_load_warns_and_reads_in_pieces(store):
    save(store.url, 3, 256)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
    try:
        with pytest.warns(UserWarning, match="no room.*Set TMPDIR"):
            assert number_in(store.url, 256) == 3
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("message", ["is corrupt", "is truncated", "is missing"])
def test_damage_is_named_before_anything_changes(store, message):
    save(store.url, 1)
    (name,) = store.sizes().keys() - {"index.json"}
    data = store.get(name)
    if message == "is missing":
        store.delete(name)
    else:
        store.put(name, data[:9000] + b"\7" * (message == "is corrupt") + data[9001:])
    with pytest.raises(CheckpointError, match=f"{store.url}/{name} {message}"):
        checkpoint.load(store.url, model := model_of(0))
    assert number_of(model.state_dict()) == 0


def test_other_files_in_a_store_stay(store):
    store.put("index.json", b'{"pages": 3}')
    with pytest.raises(FileExistsError, match="is not a checkpoint's index"):
        save(store.url, 1)
    with pytest.raises(NotADirectoryError, match="is a file"):
        save(f"{store.url}/index.json", 1)
    store.put("run/notes", b"mine")
    for number in (1, 2):
        save(f"{store.url}/run", number)
    assert len(store.sizes()) == 4
    assert store.get("run/notes") == b"mine"
    store.put("run/index.json", b"")
    with pytest.raises(CheckpointError, match="it is empty"):
        checkpoint.read(f"{store.url}/run")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_reads_what_its_parent_has_opened(store):
    save(store.url, 5)
    weights = checkpoint.read(store.url)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(weights["1.weight"][0, 0]))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 5


def test_another_file_system_of_fsspec_works_too(tmp_path):
    import fsspec

    root = f"memory://{tmp_path.name}"
    for step in (1, 2, 2, 3):
        save(f"{root}/{step}", step, keep_last=2)
    assert number_in(checkpoint.latest(root)) == 3
    assert len(fsspec.filesystem("memory").find(root)) == 4
    save(f"file://{tmp_path}/run", 4)
    assert number_in(tmp_path / "run") == 4


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        (Path("s3://bucket/run"), ValueError, "has lost a slash"),
        ("s3://", ValueError, "Expected one URL"),
        ("simplecache::memory://run", ValueError, "chains"),
        ("s4://bucket/run", ValueError, "no driver for s4://"),
        ("~nobody-such/x", FileNotFoundError, "~nobody-such/x .* no such user"),
        ("link", FileNotFoundError, "link.* is a dangling link to .*gone"),
    ],
)
def test_a_path_that_leads_nowhere_is_named(tmp_path, monkeypatch, path, error, message):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to(tmp_path / "gone")
    for function in (checkpoint.save, checkpoint.load):
        with pytest.raises(error, match=message):
            function(path, model_of(0))
    assert [each.name for each in tmp_path.iterdir()] == ["link"]


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hidden@bucket/run",
        "s3://key:/hid/den/hidden@bucket/run",
        Path("s3://key:hidden@bucket/run"),
        "simplecache::s3://key:hidden@bucket/run",
        "s3://bucket/run?X-Amz-Signature=hidden",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_shown(store, proxy, url):
    for call in (partial(save, number=1), number_in, checkpoint.read, checkpoint.latest, as_path):
        with pytest.raises(ValueError, match=r"password or a query.*configuration") as caught:
            call(url)
        assert "hidden" not in "".join(traceback.format_exception(caught.value))
    assert not proxy.requests


def test_a_url_reads_as_a_path_on_a_disk_does(store):
    name = "a [1]*?/lr=1:2@é%20"
    save(f"{store.url}//{name}//step-1", 1)
    save(f"{store.url}/./other/../{name}/step-2/", 2, keep_last=1)
    assert {each.rpartition("/")[0] for each in store.sizes()} == {f"{name}/step-2"}
    assert checkpoint.latest(f"{store.url}/{name}/") == f"{store.url}/{name}/step-2"


def test_a_missing_driver_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        save("gs://bucket/run", 1)


def test_a_program_may_end_while_it_saves_in_the_background(store, proxy):
    checkpoint.save(store.url, nn.Identity())
    for rank in (1, 2):
        store.put(f"rank{rank}-{'0' * 16}.safetensors", b"of a killed save")
    code = f"""
        from tests.checkpoint.stored import save
        save({store.url!r}, 2, asynchronous=True)
    """
    python(code, path=[ROOT], fork=True)
    assert number_in(store.url) == 2
    assert len(store.sizes()) == 2
