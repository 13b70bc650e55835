"""What `transfer` and the gathers send and allocate, counted on the simulated device."""

import gc

import pytest
import torch
from torch import nn

import backendmap as bm
from tests.support import adapted, simdevice
from tests.support.oracle import assert_same_state
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

on_sim = on_ranks("hf", 4, devices=["sim"])
LAYERS, WIDTH, HIDDEN, BUCKET = 4, 128, 512, 32 << 10


def mlp(seed):
    torch.manual_seed(seed)
    blocks = (
        nn.Sequential(nn.Linear(WIDTH, HIDDEN, False), nn.GELU(), nn.Linear(HIDDEN, WIDTH, False))
        for _ in range(LAYERS)
    )
    return nn.Sequential(*blocks).to(bm.device())


def counted(run, *args, **kwargs):
    gc.collect()
    simdevice.reset()
    held = simdevice.counts()["bytes_held"]
    run(*args, **kwargs)
    counts = simdevice.counts()
    return counts, counts["peak_bytes"] - held


@on_sim
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dp_to_tp_sends_what_must_move_with_two_buckets(dtype):
    source, target = parallelize(mlp(0), dp=4), parallelize(mlp(1).to(dtype), tp=4)
    # Both shard the first linear by rows. Of a rank's rows of the second, it keeps a quarter.
    must_move = LAYERS * (WIDTH // 4) * (HIDDEN * 3 // 4) * dtype.itemsize
    for waits in (99, 2):  # The first call plans.
        counts, extra = counted(bm.transfer, source, target, bucket_size=BUCKET)
        assert must_move <= counts["bytes_sent"] <= 1.05 * must_move
        assert BUCKET < extra <= 2 * BUCKET < must_move
        assert counts["host_syncs"] <= waits
    assert_same_state(target, mlp(0).to(dtype), rtol=0, atol=0)


@on_sim
def test_a_merge_needs_no_more_than_the_factors_besides():
    source = adapted.add_lora(parallelize(mlp(0), dp=4))
    factors = LAYERS * 2 * adapted.R * (WIDTH + HIDDEN) * 4
    target = parallelize(mlp(1), tp=4)
    _, extra = counted(bm.transfer, source, target, merge_adapters=True, bucket_size=BUCKET)
    assert extra <= 2 * BUCKET + factors


@on_sim
def test_a_gather_sends_each_shard_once_and_streams_a_bucket_at_a_time():
    model, weight = parallelize(mlp(0), dp=4), WIDTH * HIDDEN * 4
    counts, _ = counted(bm.read, model, "0.0.weight")
    assert weight / 4 <= counts["bytes_sent"] <= 1.05 * weight / 4

    def stream(model):
        for item in bm.iter_state_dict(model, bucket_size=BUCKET):
            del item

    for each in (model, parallelize(mlp(0), tp=4)):
        assert weight <= counted(stream, each)[1] <= weight + 2 * BUCKET
