"""What ZeRO-3 does only on an accelerator, where it gathers on a stream of its own."""

from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap_deepspeed.runtime import ZeroRuntime
from tests.entry_points.deepspeed.native import engine
from tests.support import models, streams
from tests.support.ranks import on_ranks


@contextmanager
def two_streams(model):
    """Have DeepSpeed take its paths for a GPU on the CPU."""
    if bm.device().type != "cpu":
        yield
        return
    side = streams.SideStream(
        lambda: [p.ds_tensor for p in model.parameters() if hasattr(p, "ds_id")]
    )
    side.synchronize = nothing = lambda *_: None
    current = SimpleNamespace(synchronize=side.catch_up, wait_stream=nothing)
    members = {
        "is_synchronized_device": lambda _: False,
        "Stream": lambda _: side,
        "Event": lambda _: SimpleNamespace(record=nothing, query=lambda: True),
        "stream": side.use,
        "current_stream": lambda _: current,
        "synchronize": side.catch_up,
    }
    with (
        patch.multiple(type(deepspeed.get_accelerator()), **members),
        patch.object(torch.Tensor, "record_stream", nothing),
    ):
        yield
    assert side.uses


@on_ranks("deepspeed", 2)
def test_gathers_wait_for_steps_writes_loads_and_merges(tmp_path):
    model, plain = bm.convert(models.net(), to="deepspeed"), models.net()
    with two_streams(model):
        streams.assert_steps_are_seen(model, plain, bm.optimizer(model, torch.optim.SGD, lr=0.1))
        streams.assert_writes_are_seen(model, plain, tmp_path)
        streams.assert_a_merge_is_seen(model, plain)


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize("lr", [0.1, None], ids=["training", "inference"])
def test_an_engines_gathers_wait_for_writes_and_loads(tmp_path, lr):
    model, plain = models.net(torch.float32), models.net(torch.float32)
    with two_streams(model):
        running = engine(model, lr=lr, zero={"stage3_param_persistence_threshold": 0})
        streams.assert_writes_are_seen(running, plain, tmp_path)


@on_ranks("deepspeed", 2)
def test_a_transposed_weight_is_broadcast_as_nccl_needs_it():
    def broadcast(tensor, *args, original=dist.broadcast, **kwargs):
        sent.append(tensor.is_contiguous())
        return original(tensor, *args, **kwargs)

    layer, weight, sent = nn.Linear(2, 3), torch.arange(6.0).view(2, 3).T, []
    layer.weight = nn.Parameter(weight + bm.rank())
    with patch.object(dist, "broadcast", broadcast):
        bm.convert(layer, to="deepspeed")
    assert sent == [True, True]
    assert_close(bm.read(layer), weight, check_device=False)


@on_ranks("deepspeed", 2, devices=["cpu"])
@pytest.mark.parametrize(
    ("device", "cure"),
    [("xpu", "Set DS_ACCELERATOR=xpu"), ("mtia", "no accelerator for 'mtia': pass device=\"cpu\"")],
)
def test_another_device_than_deepspeeds_is_refused(device, cure):
    with pytest.raises(RuntimeError, match=cure):
        ZeroRuntime().start(torch.device(device), timedelta(seconds=1))
