"""Choosing a device, and its groups and random numbers, on an out-of-tree accelerator."""

import os
import threading
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.distributed.device_mesh import get_group
from backendmap.parallel import parallelize
from backendmap.plugin import Group
from tests.support import simdevice
from tests.support.accelerator import VARIABLE
from tests.support.pairs import of_all
from tests.support.processes import python
from tests.support.ranks import on_ranks

on_sim = on_ranks("hf", 2, devices=["sim"])


def python_on_sim(code):
    simdevice.build()
    with patch.dict(os.environ, {VARIABLE: "sim"}):
        return python(code, fork=True)


def test_a_device_that_torch_does_not_know_is_refused_with_the_cure():
    with pytest.raises(ValueError, match="first import the package that adds it"):
        bm.launch(bm.rank, 1, device="npu")


def test_the_accelerator_is_the_default_and_too_few_devices_are_refused():
    code = """
        import backendmap as bm
        try:
            bm.launch(bm.rank, 9)
        except RuntimeError as error:
            print(error)
        print(*bm.launch(bm.device, 2), *bm.launch(bm.device, 1, device="cpu"))
    """
    refusal, devices = python_on_sim(code).splitlines()
    assert "needs one 'sim' device for each of 9 ranks on this machine, but torch sees 8" in refusal
    assert devices == "sim:0 sim:1 cpu"


def test_a_group_that_the_user_started_without_naming_a_backend_is_the_accelerators():
    code = """
        import torch, torch.distributed as dist, backendmap as bm
        torch.accelerator.set_device_index(3)
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        print(bm.device(), bm.convert(torch.nn.Linear(1, 1), to="hf").weight.device)
        dist.destroy_process_group()
    """
    assert python_on_sim(code) == "sim:3 sim:3"


@on_sim
def test_a_group_has_the_device_that_it_serves():
    assert bm.device() == torch.device("sim", bm.rank())
    for backend, expected in (("gloo", "cpu"), ("simccl", "sim"), ("cpu:gloo,sim:simccl", "sim")):
        group = dist.new_group(backend=backend)
        assert Group.of(group).device.type == expected
        dist.destroy_process_group(group)


@on_ranks("hf", 4, devices=["sim", "gpu"])
def test_some_ranks_form_a_group_without_the_others():
    if bm.rank() != 1:
        total = torch.full((3,), bm.rank(), device=bm.device())
        get_group((0, 2, 3), bm.device()).all_reduce(total)
        assert total.tolist() == [5] * 3


@on_sim
def test_another_thread_sees_this_ranks_device():
    found = []
    thread = threading.Thread(target=lambda: found.append(bm.device()))
    thread.start()
    thread.join()
    assert found == [bm.device()]


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 64), nn.Linear(64, 32)
        self.inner, self.outer = nn.Dropout(), nn.Dropout()

    def forward(self, x):
        return self.outer(self.down(self.inner(self.up(x))))


@on_ranks("hf", 2, devices=["sim", "gpu"])
def test_dropout_differs_between_shards_and_is_the_same_on_full_tensors():
    model = parallelize(Dropping(), tp=2, plan={"up": "column", "down": "row"})
    torch.get_device_module(bm.device()).manual_seed(bm.rank())
    x, masks = torch.ones(3, 4, device=bm.device()), []
    model(x)
    for dropout in (model.inner, model.outer):
        dropout.register_forward_hook(lambda _, args, out: masks.append((out == 0).float()))
    checkpoint(model, x, use_reentrant=False, early_stop=False).sum().backward()
    model(x)
    inner, outer, *repeated, next_inner, _ = masks
    assert not torch.equal(*of_all(inner))
    assert torch.equal(*of_all(outer))
    assert_close(repeated, [inner, outer])
    assert not torch.equal(inner, next_inner)
