"""TRL's fused head on a sharded model, against TRL's own on the plain one."""

import pytest
import torch
from torch.testing import assert_close
from trl.trainer import utils

from backendmap.integrations.trl.fused_head import add_fused_lm_head
from backendmap.parallel import parallelize
from tests.support import models
from tests.support.oracle import assert_same_gradients
from tests.support.trainers import on_layouts

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def make_pair(layout):
    plain, model = models.transformer("llama"), parallelize(models.transformer("llama"), **layout)
    utils.add_fused_lm_head(plain, 0.7, outputs=OUTPUTS)
    add_fused_lm_head(model, 0.7, outputs=OUTPUTS)
    return model, plain


def assert_same_pass(model, plain, step=0, labels="labels"):
    ids = models.batch(step)
    inputs = {"input_ids": ids, labels: ids.masked_fill(ids < 4, -100), "fused_lm_head": True}
    found, expected = model(**inputs), plain(**inputs)
    assert_close(dict(found), dict(expected))
    for output in (found, expected):
        (output.loss + output.entropy.mean()).backward()


@on_layouts([], ["tp2-cp2"])
def test_all_outputs_match_also_for_shifted_labels(layout):
    model, plain = make_pair(layout)
    for labels in ("labels", "shift_labels"):
        assert_same_pass(model, plain, labels=labels)
    assert_same_gradients(model, plain)
    ids = models.batch(0)
    with pytest.raises(NotImplementedError, match="score_ids"):
        model(ids, labels=ids, score_ids=ids[..., None], fused_lm_head=True)


@on_layouts([], ["tp2"])
def test_the_model_below_the_head_is_compiled_once(layout):
    graphs = []
    model, plain = make_pair(layout)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for step in range(4):
        assert_same_pass(compiled, plain, step)
        counts.append(len(graphs))
    assert_same_gradients(model, plain)
    assert any("linear" in graph.code for graph in graphs)
    assert counts[1] == counts[-1]
