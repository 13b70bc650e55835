"""Checkpoints on real ranks, against the unsharded model in one process."""

import copy
import json
import re
import resource
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError
from backendmap.layout import device_mesh
from backendmap.parallel import parallelize
from tests.support import models, saved
from tests.support.oracle import assert_same_state, replica_share
from tests.support.ranks import on_ranks


def llama():
    return models.transformer("llama").double()


def logits_loss(model, ids):
    # transformers' own loss is float32, whose rounding Adam would blow up.
    return model(ids).logits.log_softmax(-1)[..., 0].mean()


def by_fsdp(model):
    return parallelize(model, dp=bm.world_size())


def by_hybrid(model):
    return fully_shard(model, mesh=bm.torch_mesh(device_mesh((2, 2), names=("copies", "shards"))))


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("shard", [by_fsdp, copy.deepcopy])
def test_training_resumes_under_data_parallelism(tmp_path, shard):
    saved.assert_resumes(tmp_path, models.net, shard)


@on_ranks("hf", 4)
def test_training_resumes_under_hybrid_sharding(tmp_path):
    saved.assert_resumes(tmp_path, models.net, by_hybrid)


@on_ranks("hf", 3, 4)
def test_training_resumes_under_tensor_parallelism(tmp_path):
    """One KV head is replicated on all tensor-parallel ranks. Four ranks make two replicas."""
    tp = 3 if bm.world_size() == 3 else 2
    shard = partial(parallelize, tp=tp, dp=bm.world_size() // tp)
    close = {"rtol": 1e-4, "atol": 1e-5}
    saved.assert_resumes(tmp_path, llama, shard, logits_loss, replica_share(tp), **close)


@on_ranks("hf", 2)
@pytest.mark.parametrize("cls", ["Adagrad", "ASGD", "NAdam", "RMSprop", "Rprop"])
def test_other_optimizers_resume(tmp_path, cls):
    saved.assert_resumes(tmp_path, models.net, copy.deepcopy, cls=getattr(torch.optim, cls))


def relay_leg(folder, steps):
    model, optimizer = saved.with_adam(by_fsdp(models.net()))
    if steps[0]:
        checkpoint.load(folder, model, optimizer)
    saved.take_steps(model, optimizer, steps, share=models.mine)
    checkpoint.save(folder, model, optimizer)


def test_adam_saved_on_two_ranks_resumes_on_three_and_then_on_one(tmp_path, pool_of):
    pool_of("hf", 2).run(relay_leg, {"folder": tmp_path, "steps": (0, 1)})
    pool_of("hf", 3).run(relay_leg, {"folder": tmp_path, "steps": (2,)})
    relay_leg(tmp_path, (3,))
    assert_close(dict(checkpoint.read(tmp_path)), saved.trained(models.net, 4)[0].state_dict())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(4, 10, bias=False), nn.Linear(5, 4)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(gate.sigmoid() * up)


@on_ranks("hf", 2)
def test_a_fused_weight_comes_back_with_all_gate_rows_first(tmp_path):
    model, rows = Gated(), torch.arange(10.0)[:, None].expand(10, 4)
    model.gate_up.weight.data.copy_(rows)
    model = parallelize(model, tp=2, example_inputs={"x": torch.randn(2, 3, 4)})
    assert model.gate_up.weight[:, 0].tolist() == [[0, 1, 2, 5, 6, 7], [3, 4, 8, 9]][bm.rank()]
    checkpoint.save(tmp_path, model)
    checkpoint.load(tmp_path, reference := Gated())
    assert torch.equal(reference.gate_up.weight, rows)


@on_ranks("hf", 3)
def test_replicas_are_written_once_and_balanced_over_the_ranks(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6)), nn.BatchNorm1d(8))
    model[6].running_mean += bm.rank()
    checkpoint.save(tmp_path, model)
    files = [load_file(path) for path in saved.data_files(tmp_path)]
    assert [sum(value.shape == (8, 8) for value in file.values()) for file in files] == [2, 2, 2]
    keys = sorted(key for file in files for key in file if key.startswith("model/"))
    assert keys == sorted(f"model/{name}" for name in model.state_dict())
    assert not checkpoint.read(tmp_path)["6.running_mean"].any()


def kilobytes_read():
    return int(re.findall(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[0]) / 1024


@on_ranks("hf", 2)
def test_a_rank_writes_and_reads_only_its_shard(tmp_path):
    model = fully_shard(nn.Linear(1024, 1024, bias=False, device=bm.device()))
    checkpoint.save(tmp_path, model)
    assert [round(path.stat().st_size / 2**20) for path in saved.data_files(tmp_path)] == [2, 2]
    start = kilobytes_read()
    checkpoint.load(tmp_path, model)
    assert kilobytes_read() - start < 2100
    # Without the check, the other rank's file may hold anything.
    mine = model.weight.to_local().clone()
    saved.on_first_rank(lambda: saved.flip(saved.data_files(tmp_path)[1], 5000))
    checkpoint.load(tmp_path, model, checksums=False)
    assert torch.equal(model.weight.to_local(), mine) == (bm.rank() == 0)


@on_ranks("hf", 2, 4)
@pytest.mark.parametrize("source", ["checkpoint", "transformers"])
def test_a_sharded_model_on_the_meta_device_is_filled(tmp_path, source):
    reference = models.transformer("llama")
    if source == "checkpoint":
        checkpoint.save(tmp_path, reference)
    else:
        saved.on_first_rank(lambda: reference.save_pretrained(tmp_path, max_shard_size="10KB"))
    with torch.device("meta"):
        model = type(reference)(reference.config).eval()
    model = parallelize(model, tp=2, dp=bm.world_size() // 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpoint.load(tmp_path, model)
    for each in ((model, optimizer), (reference, torch.optim.SGD(reference.parameters(), lr=0.1))):
        saved.take_steps(*each, range(2), models.transformer_loss)
    assert_same_state(model, reference)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def with_version(folder, version):
    table = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps({**table, "version": version, "new": 1}))


DAMAGE = {
    r"rank1-\w+\.safetensors is missing": lambda folder: saved.data_files(folder)[1].unlink(),
    r"rank1-\w+\.safetensors is truncated": lambda folder: cut_short(saved.data_files(folder)[1]),
    r"rank1-.* is corrupt: the block": lambda folder: saved.flip(saved.data_files(folder)[1], -20),
    r"rank0-.* is corrupt: its header": lambda folder: saved.flip(saved.data_files(folder)[0], 30),
    r"index\.json is missing": lambda folder: (folder / "index.json").unlink(),
    "newer format version 99.*Upgrade": lambda folder: with_version(folder, 99),
}


@on_ranks("hf", 2)
@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_on_every_rank_before_anything_changes(tmp_path, message):
    model, optimizer = saved.with_adam(by_fsdp(models.net()))
    for step in range(2):
        checkpoint.save(tmp_path, model, optimizer)
        saved.take_steps(model, optimizer, [step], share=models.mine)
    before = saved.snapshot(model, optimizer)
    saved.on_first_rank(lambda: DAMAGE[message](tmp_path))
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(tmp_path, model, optimizer)
    saved.assert_unchanged(before, model, optimizer)


@on_ranks("hf", 2)
def test_a_block_that_both_ranks_need_is_checked_by_one(tmp_path):
    model = nn.Linear(2048, 1024, bias=False)
    checkpoint.save(tmp_path, model)
    for at in (5_000, 5_000_000):
        saved.on_first_rank(partial(saved.flip, saved.data_files(tmp_path)[0], at))
        with pytest.raises(CheckpointError, match="is corrupt: the block"):
            checkpoint.load(tmp_path, model)
        saved.on_first_rank(partial(saved.flip, saved.data_files(tmp_path)[0], at))


@on_ranks("hf", 2)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_full_disk_on_one_rank_leaves_the_earlier_checkpoint(tmp_path, asynchronous):
    model = by_fsdp(models.net())
    checkpoint.save(tmp_path, model, extra=1)
    files, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)

    def save():
        future = checkpoint.save(tmp_path, model, extra=2, asynchronous=asynchronous)
        return future.result()

    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if bm.rank() else limits[0], limits[1]))
        with pytest.raises(OSError, match=r"File too large.*rank1-"):
            save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint.load(tmp_path, model) == 1
    assert sorted(tmp_path.iterdir()) == files


@on_ranks("hf", 2)
def test_an_asynchronous_save_holds_the_state_of_its_call(tmp_path):
    model, optimizer = saved.with_adam(by_fsdp(models.net()))
    extra, futures = {"seen": torch.zeros(100)}, []
    for step in range(3):
        saved.take_steps(model, optimizer, [step], share=models.mine)
        options = {"extra": extra, "asynchronous": True}
        futures.append(checkpoint.save(tmp_path / str(step), model, optimizer, **options))
        extra["seen"] += 1
    saved.take_steps(model, optimizer, [3], share=models.mine)
    assert [future.result() for future in futures] == [None] * 3
    for step in range(3):
        found = checkpoint.read(tmp_path / str(step))
        expected = saved.trained(models.net, step + 1)[0].state_dict()
        assert_close(dict(found), expected, check_device=False)
        assert found.extra["seen"].tolist() == [step] * 100


@on_ranks("hf", 2)
def test_a_save_by_rank_0_alone_says_that_all_must_call(tmp_path):
    from datetime import timedelta

    from backendmap.distributed import state

    model, store = by_fsdp(models.net()), state.shared_store()
    if bm.rank() == 0:
        timeout = store.timeout
        store.set_timeout(timedelta(seconds=0.5))
        with pytest.raises(RuntimeError, match=r"Only 1 of 2 ranks.*All ranks must call it"):
            checkpoint.save(tmp_path / "alone", model)
        store.set_timeout(timeout)
    # Meanwhile the other rank waits here, and both go on unharmed.
    assert bm.average(bm.rank()) == 0.5
    assert not list(tmp_path.iterdir())
    bm.average(0)
    checkpoint.save(tmp_path / "both", model)


@on_ranks("hf", 2)
def test_ranks_that_differ_are_told(tmp_path):
    with pytest.raises(FileNotFoundError, match="must pass the same folder"):
        checkpoint.save(tmp_path / str(bm.rank()), models.net())
    with pytest.raises(ValueError, match="Ranks 0 and 1 differ"):
        checkpoint.save(tmp_path / "a", nn.Linear(2, 2 + bm.rank()))
    bm.average(0)
    assert not list(tmp_path.iterdir())
    bm.average(0)
    for name in "ab":
        checkpoint.save(tmp_path / name, models.net())
    with pytest.raises(ValueError, match="Ranks 0 and 1 differ"):
        checkpoint.load(tmp_path / "ab"[bm.rank()], models.net())


@on_ranks("hf", 2)
def test_state_that_cannot_be_resharded_is_refused(tmp_path):
    checkpoint.save(tmp_path, *saved.trained(models.net, 1, cls=torch.optim.Adafactor))
    model = by_fsdp(models.net())
    optimizer = bm.optimizer(model, torch.optim.Adafactor, elementwise=True)
    with pytest.raises(NotImplementedError, match=r"row_var.*belongs to the full weight"):
        checkpoint.load(tmp_path, model, optimizer)
    optimizer.state[model.embed.weight]["norms"] = torch.ones(3)
    with pytest.raises(NotImplementedError, match="'norms' of it is neither one number"):
        checkpoint.save(tmp_path, model, optimizer)
