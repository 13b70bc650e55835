"""What the step of an optimizer with owners sends, and the memory that it takes."""

from unittest.mock import patch

import torch
from torch import nn

import backendmap as bm
from backendmap.optim import owner_plan
from tests.accelerator.test_counts import counted, on_sim
from tests.support import simdevice
from tests.support.habits import sharded

LAYERS, WIDTH = 16, 64
MATRIX = WIDTH * WIDTH * 4


def after_backward(layout):
    """Return Muon with its state made, and with gradients for its next step."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model = sharded(model.to(bm.device()), **layout)
    optimizer = bm.optimizer(model, torch.optim.Muon, ns_steps=1)
    model(torch.ones(2, WIDTH, device=bm.device())).sum().backward()
    optimizer.step()
    return optimizer


@on_sim("dp")
def test_a_step_is_two_all_to_alls_and_does_not_wait_for_the_device(layout):
    counts = counted(after_backward(layout).step)
    assert counts["collectives"] == counts["all_to_all"] == 2
    # Half of each of the other rank's weights and gradients, and half of each own weight.
    assert counts["bytes_sent"] == 3 * (LAYERS // 2) * MATRIX // 2
    assert counts["host_syncs"] + counts["uploads"] == 0


@on_sim("dp")
def test_an_owner_holds_one_bucket_of_matrices_at_a_time(layout):
    with patch.object(owner_plan, "BUCKET_BYTES", MATRIX):
        optimizer = after_backward(layout)
        before = simdevice.counts()["bytes_held"]
        counts = counted(optimizer.step)
    assert counts["all_to_all"] == 2 * (LAYERS // 2)
    # A weight and its gradient, and beside them two messages, or Newton-Schulz's temporaries.
    assert counts["peak_bytes"] - before <= 6 * MATRIX
