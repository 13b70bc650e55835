"""`suggest` ranks layouts that fit, and that `parallelize` accepts."""

import re
from functools import cache
from itertools import pairwise
from math import prod

import pytest
import torch

import backendmap as bm
from backendmap.parallel import estimate, parallelize, suggest
from tests.parallel.planner.test_estimate import WEIGHTS, WIDTH, Stack
from tests.support import peaks
from tests.support.ranks import on_cpu_ranks

BATCH = {"x": torch.ones(64, WIDTH)}


def count_ranks(options):
    return prod(options.get(axis, 1) for axis in ("tp", "cp", "dp", "pp"))


@cache
def tight():
    return suggest(Stack(), BATCH, 4, "80 kB")


def test_each_suggestion_fits_by_its_own_estimate_and_the_fastest_comes_first():
    found = tight()
    assert {count_ranks(each.options) for each in found} == {4}
    assert {"tp", "dp", "pp"} <= {name for each in found for name in each.options}
    rates = [each.estimate.step_seconds / each.options.get("dp", 1) for each in found]
    assert all(a <= b * 1.001 for a, b in pairwise(rates))
    assert all(each.estimate.peak_bytes <= 80_000 for each in found)
    for each in (found[0], found[-1]):
        extras = {
            name: getattr(each, name) for name in ("microbatches", "activation_checkpointing")
        }
        assert estimate(Stack(), BATCH, **each.options, **extras) == each.estimate


def test_less_memory_takes_micro_batches_or_checkpoints_and_no_full_copies():
    best = suggest(Stack(), BATCH, 4, "1GB", precision="32-true")[0]
    assert (best.options["dp"], best.microbatches, best.activation_checkpointing) == (4, 1, False)
    assert tight()[0].microbatches > 1 or tight()[0].activation_checkpointing
    assert 4 * WEIGHTS > 80_000
    assert all(each.options.get("dp_replicate") != 4 for each in tight())


def test_a_global_batch_is_shared_out_among_the_replicas():
    found = suggest(Stack(), BATCH, 4, "1GB", global_batch_size=6, precision="fp16-mixed")
    assert {(each.options.get("dp", 1), each.batch_size) for each in found} == {(1, 6), (2, 3)}
    assert {each.options["precision"] for each in found} == {"fp16-mixed"}


def test_if_nothing_fits_it_says_what_would_and_that_does():
    options = {"precision": "32-true", "optimizer": None}
    with pytest.raises(ValueError, match=r"No layout on 2 ranks fits in 30\.0 kB") as caught:
        suggest(Stack(), BATCH, 2, "30kB", **options)
    memory, ranks = re.search(r"(\S+) kB would do.* would (\d+) ranks", str(caught.value)).groups()
    assert suggest(Stack(), BATCH, 2, round(1000 * float(memory)), **options)
    assert suggest(Stack(), BATCH, int(ranks), "30kB", **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, "1GB"), "world_size as an integer"), ((2, "lots"), '"5GB"'), ((2, 80), '"80GB"')],
)
def test_a_malformed_size_is_refused_with_the_cure(arguments, message):
    with pytest.raises(ValueError, match=message):
        suggest(Stack(), BATCH, *arguments)


@pytest.mark.thorough
def test_tp_stays_within_the_heads_and_the_node_and_ep_divides_the_experts():
    found = suggest(peaks.build("mixtral"), peaks.make_batch((4, 32)), 24, "1GB", ranks_per_node=4)
    assert {each.options.get("tp", 1) for each in found} == {1, 2, 3, 4}
    assert {each.options.get("ep", 1) for each in found} == {1, 2, 4}
    assert max(each.options.get("pp", 1) for each in found) == 4


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["tied qwen3", "mixtral"])
@on_cpu_ranks("hf", 2)
def test_each_suggestion_trains_to_the_loss_of_one_process(name):
    batch = peaks.make_batch((4, 16))
    expected = peaks.build(name)(**batch).loss.detach()
    for each in suggest(peaks.build(name), batch, 2, "1GB", precision="32-true"):
        model = parallelize(peaks.build(name), **each.options | {"loss_parallel": True})
        torch.testing.assert_close(bm.forward_backward(model, batch, each.microbatches), expected)
