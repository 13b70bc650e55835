"""What a pipeline's step sends, waits for and holds, as docs/performance.md says."""

import gc

import pytest
import torch

import backendmap as bm
from tests.accelerator.test_counts import (
    DIGEST,
    FLOAT,
    LENGTH,
    ROWS,
    VOCABULARY,
    WIDTH,
    calls,
    even_llama,
    tokens,
    traffic,
    waits,
)
from tests.support import simdevice
from tests.support.pipelines import sharded
from tests.support.trainers import on_layouts

SIM = ("sim",)
HIDDEN_STATES = ROWS * LENGTH * WIDTH * FLOAT


def steady_step(model, microbatches):
    """Return a step on micro-batches of one size, which has run before."""
    ids = tokens(ROWS * microbatches)

    def step():
        bm.forward_backward(model, {"input_ids": ids, "labels": ids}, microbatches)

    step()
    step()
    return step


def growth(step):
    """The peak of a step, above what is held before it. No garbage is collected meanwhile."""
    gc.disable()
    try:
        simdevice.reset()
        before = simdevice.counts()["bytes_held"]
        step()
        return simdevice.counts()["peak_bytes"] - before
    finally:
        gc.enable()


@on_layouts(["pp2"], ["pp3"], SIM)
@pytest.mark.parametrize("is_tied", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_the_stages_send_the_hidden_states_and_their_gradients(layout, is_tied):
    plain = even_llama()
    if is_tied:
        plain.lm_head.weight = plain.model.embed_tokens.weight
    is_outer = bm.rank() in (0, layout["pp"] - 1)
    sends, has_copy = 4 * (2 - is_outer), is_tied and is_outer
    assert traffic(steady_step(sharded(plain, layout), 4)) == (
        calls("send", sends, sends * HIDDEN_STATES)
        + calls("all_gather", 1, DIGEST)
        # The loss, and the tied weight's gradient.
        + calls("all_reduce", 1 + has_copy, FLOAT * (1 + has_copy * VOCABULARY * WIDTH))
    )


@on_layouts([], ["pp2-cp2"], SIM)
def test_a_context_parallel_rank_sends_only_its_tokens(layout):
    found = traffic(steady_step(sharded(even_llama(), layout), 4))
    assert (found["send"], found["send_bytes"]) == (4, 4 * HIDDEN_STATES // 2)


@on_layouts(["pp2"], ["pp3"], SIM)
def test_more_microbatches_add_only_the_models_own_waits_and_under_1f1b_no_memory(layout):
    plain, ids = even_llama(), tokens()
    model = sharded(plain, layout)
    few, many = steady_step(model, 4), steady_step(model, 8)
    # transformers looks for packed sequences in each call.
    per_call = waits(lambda: plain(ids, labels=ids, use_cache=False).loss.backward())
    assert waits(many) - waits(few) == 4 * per_call
    # A few numbers for each micro-batch, such as its loss.
    assert growth(many) - growth(few) < HIDDEN_STATES / 4


@on_layouts([], ["pp2"], SIM)
def test_under_gpipe_memory_grows_with_the_microbatches(layout):
    model = sharded(even_llama(), layout, schedule="GPipe")
    assert growth(steady_step(model, 8)) > 1.5 * growth(steady_step(model, 4))


@on_layouts(["pp2"], [], SIM)
def test_a_step_leaves_no_function_mode_on(layout):
    steady_step(sharded(even_llama(), layout), 2)
    assert not torch.overrides.has_torch_function((torch.ones(1),))
