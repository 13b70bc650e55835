"""The simulated accelerator refuses and counts what a GPU would, so that tests on it can fail."""

import pytest
import torch
import torch.distributed as dist

import backendmap as bm
from tests.support import simdevice
from tests.support.ranks import on_ranks

on_sim = on_ranks("hf", 2, devices=["sim"])


@on_sim
def test_tensors_of_the_host_or_of_another_device_are_refused():
    x = torch.ones(2, 2, device=bm.device())
    dist.all_reduce(x)
    for other in ("cpu", "sim:7"):
        with pytest.raises(RuntimeError, match=r"(?i)expected all tensors"):
            x + x.to(other)
    for bad, cause in ((x.to("sim:7"), "this group runs on"), (x[:, 0], "must be contiguous")):
        with pytest.raises(RuntimeError, match=cause):
            dist.all_reduce(bad)


@on_sim
def test_a_result_is_not_there_until_it_is_awaited():
    x = torch.ones(3, device=bm.device())
    work = dist.all_reduce(x, async_op=True)
    assert x.isnan().all()
    work.wait()
    assert x.tolist() == [2] * 3


@on_sim
def test_waits_and_bytes_are_counted():
    simdevice.reset()
    x = torch.tensor([1.0, 2.0, 3.0], device=bm.device())
    dist.all_reduce(x)
    x.nonzero().sum().item()
    counts = simdevice.counts()
    assert [counts[name] for name in ("uploads", "host_syncs", "all_reduce_bytes")] == [1, 2, 12]
