"""Under an interleaved schedule, a stage starts to receive before it is told the shapes."""

from datetime import timedelta
from itertools import count
from uuid import uuid4

import pytest
import torch
from torch.nn import functional

import backendmap as bm
from backendmap.distributed import collectives, state
from tests.parallel.pipeline.test_models import Stack, batch, build
from tests.support.pipelines import assert_step_alike, sharded
from tests.support.trainers import on_layouts


@on_layouts(["pp2"])
def test_a_rank_computes_while_it_waits_for_shapes_that_it_has_had_before(layout):
    plain = build(Stack)
    model = sharded(plain, layout, schedule="Interleaved1F1B")
    assert_step_alike(model, plain, batch(4), 4, tolerance={})
    name = collectives.all_gather_bytes(uuid4().hex.encode(), state.world())[0].decode()
    store, calls = state.shared_store(), count()

    def hook(*_):
        """The second stage sends nothing until the first has begun its next micro-batch."""
        if bm.rank() == 0:
            store.set(f"{name}/{next(calls)}", "")
        else:
            store.wait([f"{name}/1"], timedelta(seconds=30))

    for layer in [model.embed] if bm.rank() == 0 else model.blocks:
        layer.register_forward_pre_hook(hook)
    assert_step_alike(model, plain, batch(4), 4, tolerance={})


class PadsByValue(Stack):
    def forward(self, ids, labels=None):
        x = functional.pad(self.embed(ids), (0, 0, 0, int(ids[0, 0]) % 2))
        logits = self.head(self.run(x))[:, : ids.shape[1]]
        return logits if labels is None else functional.cross_entropy(logits.mT, labels)


@on_layouts(["pp2"], ["pp3"])
@pytest.mark.parametrize(
    "schedule", ["Interleaved1F1B", pytest.param("ZBVZeroBubble", marks=pytest.mark.thorough)]
)
def test_shapes_that_depend_on_the_inputs_values_arrive_all_the_same(layout, schedule):
    plain, inputs = build(PadsByValue), batch(6)
    model = sharded(plain, layout, schedule=schedule)
    for first_ids in ([4] * 6, [4, 5, 4, 5, 5, 4], [5, 4, 4, 5, 4, 5]):
        inputs["ids"][:, 0] = torch.tensor(first_ids)
        assert_step_alike(model, plain, inputs, 6, tolerance={})
