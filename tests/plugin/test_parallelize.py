"""`parallelize` on a plugin's backend, with the template."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, ParallelPlan, ParamId, parallelize
from backendmap_template.framework import ShardedLinear
from backendmap_template.plugin import Sharded
from tests.support import handwritten
from tests.support.oracle import (
    assert_descends_alike,
    assert_layouts_are_true,
    assert_same_state,
    replica_share,
)
from tests.support.ranks import on_ranks


@on_ranks("template", 4)
@pytest.mark.parametrize("block", ["flat", "one_kv_head", "three_kv_heads", "latent", "normed"])
def test_the_plugin_shards_the_tensor_parallel_shards_further(block):
    model = handwritten.model(block)
    reference = copy.deepcopy(model)
    model = parallelize(model, tp=2, dp=2)
    assert bm.detect(model) == bm.parallel_dims(model).backend == "template"
    linears = [layer for _, layer in bm.find(model.layers, "linear")]
    assert {type(layer) for layer in linears} == {ShardedLinear}
    # The last one is a row layer: tp shards its columns, and the plugin its rows.
    rows, columns = bm.describe(linears[-1]).shapes["weight"]
    assert linears[-1].weight.shape[0] < rows
    assert linears[-1].weight.shape[1] < columns
    assert_layouts_are_true(model, reference)
    assert_descends_alike(model, reference, share=replica_share(2), clip=(0.1, 2.0))
    model = bm.convert(model, to="hf")
    assert_same_state(model, reference)
    assert not any("forward" in vars(layer) for layer in model.modules())


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 8)).to(bm.device())


@on_ranks("template", 4)
def test_a_builder_sees_the_sizes_of_the_shard_and_the_model_can_be_copied():
    seen, build = [], Sharded.from_plain

    def spy(plain, options):
        seen.append((plain.out_features, plain.in_features))
        return build(plain, options)

    with mock.patch.object(Sharded, "from_plain", spy):
        model = parallelize(mlp(), tp=2, dp=2)
    width = (8, 7)[bm.rank() % 2]
    assert seen == [(width, 8), (8, width)]
    x = torch.ones(3, 8, device=bm.device())
    torch.testing.assert_close(copy.deepcopy(model)(x), mlp()(x))
    with pytest.raises(TypeError, match="parallelized model cannot be pickled"):
        pickle.dumps(model)
    assert bm.convert(model, to="hf")[0].out_features == 15


@on_ranks("template", 4)
def test_what_the_plugin_cannot_adopt_is_refused_before_anything_changes():
    model = mlp().to("meta")
    with pytest.raises(ValueError, match="meta device"):
        parallelize(model, tp=2, dp=2)
    assert model[0].weight.shape == (15, 8)
    assert "forward" not in vars(model[0])


@on_ranks("template", 4)
def test_mixed_precision_several_copies_and_ep_are_refused_before_anything_changes():
    model = mlp().bfloat16()
    for name, value in (("precision", "bf16-mixed"), ("dp_replicate", 2), ("ep", 2)):
        with pytest.raises(NotImplementedError, match=f"'template' cannot.*Leave out {name}"):
            parallelize(model, tp=2, dp=2, **{name: value})
    assert (model[0].weight.shape, model[0].weight.dtype) == ((15, 8), torch.bfloat16)


@on_ranks("template", 4)
def test_context_parallelism_runs_on_it_too():
    torch.manual_seed(0)
    layers = nn.Embedding(13, 5), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 13)
    model = nn.Sequential(*layers).to(bm.device(), torch.float64)
    reference = copy.deepcopy(model)
    plan = ParallelPlan(cp_plan={"1": {ParamId(index=0): CPInput(1)}, "3": CPOutput(1)})
    model = parallelize(model, cp=2, dp=2, plan=plan)
    assert type(model[1]) is ShardedLinear
    assert_descends_alike(model, reference, share=replica_share(2))


@on_ranks("template", 4)
def test_a_converted_model_is_data_parallel_over_all_ranks():
    dims = bm.parallel_dims(bm.convert(nn.Linear(3, 5), to="template"))
    assert (dims.rank("dp"), dims.size("dp"), dims.size("tp")) == (bm.rank(), 4, 1)


@on_ranks("template", 4)
def test_torchs_clipping_sees_all_shards_and_different_paths_are_refused():
    with pytest.raises(NotImplementedError, match="Leave out find_unused_parameters"):
        parallelize(mlp(), tp=2, dp=2, find_unused_parameters=True)
    model, plain = parallelize(mlp(), tp=2, dp=2), mlp()
    optimizer, x = bm.optimizer(model, torch.optim.SGD), torch.randn(4, 8).to(bm.device())
    model(replica_share(2)(x)).square().mean().backward()
    plain(x).square().mean().backward()
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)]
    torch.testing.assert_close(*norms)
    optimizer.step()
