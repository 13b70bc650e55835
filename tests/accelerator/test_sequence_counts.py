"""What sequence parallelism keeps and sends, as docs/reference/sequence-parallel.md says."""

import gc

import pytest
import torch

from tests.accelerator.test_counts import (
    FLOAT,
    LAYERS,
    LENGTH,
    ROWS,
    WIDTH,
    calls,
    even_llama,
    on_sim,
    tokens,
    traffic,
    waits,
)
from tests.support import simdevice
from tests.support.habits import sharded


def saved_by_layers(model):
    """The bytes that are held as the last norm begins."""
    held, norm = [], model.model.norm.forward
    model.model.norm.forward = lambda x: held.append(simdevice.counts()["bytes_held"]) or norm(x)
    ids = tokens()
    gc.disable()
    try:
        before = simdevice.counts()["bytes_held"]
        model(ids, use_cache=False)
    finally:
        gc.enable()
    return held[0] - before


@on_sim("tp")
@pytest.mark.parametrize(
    "precision", [None, pytest.param("bf16-mixed", marks=pytest.mark.thorough)]
)
def test_the_layers_save_a_ranks_share(layout, precision):
    plain = even_llama()
    model = sharded(
        plain, **layout, sequence_parallel=True, precision=precision, check_inputs=False
    )
    with torch.autocast("sim", torch.bfloat16, enabled=precision is not None):
        whole = saved_by_layers(plain)
    # The positions' angles and the ids are whole.
    assert saved_by_layers(model) < 0.52 * whole


@on_sim("tp")
def test_a_pass_gathers_three_times_for_a_block_and_sums_all_norms_at_once(layout):
    plain, ids = even_llama().eval(), tokens()
    model = sharded(plain, **layout, sequence_parallel=True, check_inputs=False)

    def step(each):
        each.model(ids, use_cache=False).last_hidden_state.sum().backward()

    step(model)
    blocks, full = 2 * LAYERS, FLOAT * ROWS * LENGTH * WIDTH
    # Besides the blocks: the embedding's exit in both passes, and the output.
    gathers, scatters = 3 * blocks + 2, 2 * blocks + 1
    found = traffic(step, model)
    assert found == (
        calls("all_gather", gathers, gathers * full // 2)
        + calls("reduce_scatter", scatters, scatters * full)
        + calls("all_reduce", 1, FLOAT * WIDTH * (blocks + 1))
    ), found
    assert waits(step, model) == waits(step, plain)
