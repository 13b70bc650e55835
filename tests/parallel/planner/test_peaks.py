"""`estimate` beside the peak that the simulated device counts in real training steps."""

import pytest
import torch

import backendmap as bm
from backendmap.parallel import estimate
from tests.support import peaks
from tests.support.accelerator import ACCELERATOR
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(ACCELERATOR != "sim", reason="only that device counts each byte")


def check(pair):
    counted = peaks.train(pair)["peak_bytes"]
    found = estimate(peaks.build(pair.model), peaks.make_batch(pair.shape), **pair.options)
    fullest = torch.tensor(counted, device=bm.device())
    torch.distributed.all_reduce(fullest, torch.distributed.ReduceOp.MAX)
    assert 0.95 <= found.peak_bytes / fullest.item() <= 1.1


def pairs_on(ranks):
    own = [pair for pair in peaks.PAIRS if pair.ranks == ranks]
    cases = pytest.mark.parametrize("pair", own, ids=[str(pair).replace("`", "") for pair in own])
    return lambda test: cases(on_ranks("hf", ranks, devices=("gpu",))(test))


@pairs_on(1)
def test_the_estimate_is_near_the_peak_of_one_rank(pair):
    check(pair)


@pairs_on(2)
def test_the_estimate_is_near_the_peak_of_two_ranks(pair):
    check(pair)


@pairs_on(4)
def test_the_estimate_is_near_the_peak_of_four_ranks(pair):
    check(pair)
