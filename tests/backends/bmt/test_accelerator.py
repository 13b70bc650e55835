"""What BMTrain does only on a GPU, where it gathers on a stream of its own."""

from contextlib import contextmanager
from unittest.mock import patch

import bmtrain as bmt
import pytest
import torch
from torch.optim.optimizer import _foreach_supported_types
from torch.testing import assert_close
from torch.torch_version import TorchVersion

import backendmap as bm
from backendmap.backends.bmt import cpu_emulation
from backendmap.backends.bmt.runtime import BMTrainRuntime
from backendmap.parallel import parallelize
from tests.support import models, optimizer_defaults, streams
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_ranks


@contextmanager
def two_streams(model):
    if bm.device().type != "cpu":
        yield
        return

    def get_shards():
        blocks = [layer for layer in model.layers if isinstance(layer, bmt.Block)]
        with torch._C.DisableTorchFunctionSubclass():
            alone = [p.data for p in model.parameters() if not getattr(p, "_in_block", True)]
        return alone + [shard for block in blocks for shard in block._storage_params.values()]

    side = streams.SideStream(get_shards)
    with (
        patch.dict(bmt.config, load_stream=side),
        patch.object(cpu_emulation.cuda(), "stream", side.use),
    ):
        yield
    assert side.uses


def reads_an_attribute(model, plain):
    assert_close(model.embed.weight.tolist(), plain.embed.weight.tolist())


def takes_a_blocks_state(model, plain):
    assert_close(model.layers[0].state_dict(), plain.layers[0].state_dict(), check_device=False)


@on_ranks("bmt", 2)
@pytest.mark.parametrize(
    "check", [streams.assert_same_logits, reads_an_attribute, takes_a_blocks_state]
)
def test_gathers_wait_for_any_optimizers_step_and_for_writes(tmp_path, check):
    model, plain = parallelize(models.net(), dp=2), models.net()
    with two_streams(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        streams.assert_steps_are_seen(model, plain, optimizer, check)
        streams.assert_writes_are_seen(model, plain, tmp_path, check)
        streams.assert_a_merge_is_seen(model, plain)


@on_ranks("bmt", 2)
def test_torchs_optimizers_may_take_their_default_path_on_a_gpu():
    assert bmt.DistributedParameter in _foreach_supported_types


def train_with(cls):
    """Return a model and a plain one, and what steps both."""
    model, plain = bm.convert(models.net(torch.float32), to="bmt"), models.net(torch.float32)
    options = {"lr": 0.01, "eps": 1e-3}
    pair = bm.optimizer(model, cls, **options), torch.optim.Adam(plain.parameters(), **options)

    def step():
        models.net_loss(model, models.mine(models.batch(0))).backward()
        models.net_loss(plain, models.batch(0)).backward()
        for optimizer in pair:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_state(model, plain)

    return model, plain, step


@on_ranks("bmt", 2)
@pytest.mark.parametrize("cls", [bmt.optim.AdamOptimizer, bmt.optim.AdamOffloadOptimizer])
def test_bmtrains_adam_runs_on_a_prerelease_and_keeps_a_write(cls):
    model, plain, step = train_with(cls)
    with patch.object(torch, "__version__", TorchVersion("2.13.0a0+abc.nv26.07")):
        step()
    for each in (model, plain):
        for name, shape in (("layers.0.up.weight", (11, 7)), ("norm.weight", (7,))):
            bm.write(each, name, torch.full(shape, 0.5))
    step()


@on_ranks("bmt", 2, devices=["cpu"])
def test_bmtrains_adam_stays_off_the_path_that_refuses_its_step_count():
    def group(lists, with_indices=False):
        # On a GPU, this raises for a step that is an integer on the CPU.
        assert all(step.is_floating_point() for step in lists[-1])
        return original(lists, with_indices)

    original = torch.optim.Optimizer._group_tensors_by_device_and_dtype
    optimizer_defaults.set_default("foreach")
    try:
        with patch.object(torch.optim.Optimizer, original.__name__, staticmethod(group)):
            train_with(bmt.optim.AdamOptimizer)[2]()
    finally:
        optimizer_defaults.set_default(None)


@on_ranks("bmt", 2, devices=["gpu"])
def test_a_write_outlasts_the_master_copy_of_bmtrains_half_precision_adam():
    model = bm.convert(models.net(torch.bfloat16), to="bmt")
    optimizer = bm.optimizer(model, bmt.optim.AdamOptimizer, lr=0.0)
    for value in (1.0, 2.0):
        bm.write(model, "norm.weight", torch.full((7,), value))
        models.net_loss(model, models.batch(0)).backward()
        optimizer.step()
        assert bm.read(model, "norm.weight").tolist() == [value] * 7


def test_another_accelerator_than_nvidias_is_refused(monkeypatch):
    with pytest.raises(RuntimeError, match=r"NVIDIA's GPUs, not for 'xpu' devices.*\"hf\""):
        bm.init("bmt", device="xpu")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="not for AMD's"):
        bm.init("bmt")
    assert BMTrainRuntime().choose_device("cpu") == "cpu"
