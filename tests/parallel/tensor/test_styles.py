"""Styles that are registered from outside the package."""

import copy

import pytest
import torch
from torch import nn

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.parallel import ParallelPlan, ParallelStyle, parallelize, register_style, verify
from tests.support import adapted, models, styles
from tests.support.oracle import (
    assert_descends_alike,
    assert_layouts_are_true,
    assert_same_state,
    replica_share,
)
from tests.support.ranks import on_ranks

PLAN = {"0": "embedding_by_width", "1": "sliced_row", "3": "head"}


def net():
    torch.manual_seed(0)
    layers = nn.Embedding(13, 7), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 13)
    return nn.Sequential(*layers).to(bm.device(), torch.float64)


def pair(tp):
    model = parallelize(net(), tp=tp, dp=bm.world_size() // tp, plan=PLAN)
    return model, net()


@on_ranks("hf", 3, 4)
def test_a_model_trains_with_them_as_in_one_process():
    tp = 3 if bm.world_size() == 3 else 2
    model, plain = pair(tp)
    widths = {3: [3, 2, 2], 2: [4, 3]}[tp]
    assert model[0].weight.shape == (13, widths[bm.rank() % tp])
    assert model[1].weight.shape == (5, widths[bm.rank() % tp])
    assert_layouts_are_true(model, plain)
    assert_descends_alike(model, plain, share=replica_share(tp), clip=(0.1, 2.0))
    assert_same_state(bm.convert(model, to="hf"), plain)


@on_ranks("hf", 3)
@pytest.mark.parametrize("add", [adapted.add_lora, adapters.add_bitfit])
def test_an_adapter_trains_on_them_though_they_know_of_none(add):
    model, plain = pair(3)
    for each in (model, plain):
        torch.manual_seed(1)
        add(each, ["0", "1"] if add is adapted.add_lora else ["1"])
    before = copy.deepcopy(plain.state_dict())
    assert_descends_alike(model, plain, share=replica_share(3))
    assert any(not torch.equal(value, before[key]) for key, value in plain.state_dict().items())


@on_ranks("hf", 3)
def test_their_checkpoint_holds_the_full_weights(tmp_path):
    model, plain = pair(3)
    checkpoint.save(tmp_path, model)
    torch.testing.assert_close(
        dict(checkpoint.read(tmp_path)), dict(plain.state_dict()), check_device=False
    )


def test_a_plan_names_them_in_any_spelling_and_keeps_them_in_its_file(tmp_path):
    ParallelPlan(tp_plan={**PLAN, "1": " Sliced-Row"}).save(tmp_path / "plan.json")
    report = verify(net(), {"input": models.batch(0)}, tp=3, plan=tmp_path / "plan.json")
    assert report.ok
    assert report.sharded_share == pytest.approx((13 * 7 + 7 * 5 + 5 * 13 + 13) / (91 + 40 + 78))


def test_verify_finds_a_style_that_computes_wrongly():
    report = verify(net(), {"input": models.batch(0)}, tp=2, plan={"1": "forgetful_row"})
    assert (report.ok, report.module) == (False, "1")


def test_weights_that_are_still_zero_do_not_hide_an_error_from_verify():
    model = nn.Sequential(nn.Linear(7, 5))
    nn.init.zeros_(model[0].weight)
    assert not verify(model, tp=2, plan={"0": "forgetful_row"}).ok
    assert not model[0].weight.any()


def test_a_style_is_refused_on_another_kind_of_layer_and_on_a_tie_that_it_would_break():
    model = nn.Sequential(nn.Embedding(13, 7), nn.Linear(7, 13))
    inputs = {"input": models.batch(0)}
    assert "does not suit this embedding" in verify(model, inputs, plan={"0": "sliced_row"}).cause
    model[1].weight = model[0].weight
    assert "tied to 1" in verify(model, inputs, plan={"0": "embedding_by_width"}).cause


class NeedsAnArgument(styles.SlicedRow):
    def __init__(self, chunks):
        self.chunks = chunks


@pytest.mark.parametrize(
    ("name", "cls", "error", "cause"),
    [
        ("row", styles.SlicedRow, ValueError, "built in"),
        ("replicated", styles.SlicedRow, ValueError, "built in"),
        ("colwise", styles.SlicedRow, ValueError, "built in"),
        ("mine", NeedsAnArgument, TypeError, "must need no arguments"),
        ("My Style", styles.SlicedRow, ValueError, "lower-case"),
        (styles.SlicedRow, None, ValueError, r'Write @register_style\("my_style"\)'),
        ("mine", nn.Linear, TypeError, "Expected a ParallelStyle"),
        ("mine", ParallelStyle, TypeError, "defines forward"),
        ("mine", type("Deep", (styles.SlicedRow,), {"shard_dim": 2}), ValueError, "shard_dim 0 or"),
    ],
)
def test_a_malformed_style_is_refused_and_not_registered(name, cls, error, cause):
    with pytest.raises(error, match=cause):
        register_style(name)(cls)
    with pytest.raises(ValueError, match="is no style"):
        ParallelPlan(tp_plan={"0": "mine"})
