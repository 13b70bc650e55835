"""Adapters on converted models, and on those that were written for BMTrain."""

import copy

import bmtrain as bmt
import pytest
import torch
from model_center import layer as mc
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.backends.bmt import test_native as native
from tests.backends.bmt import test_tensor_parallel as split
from tests.support import adapted, handwritten, models
from tests.support.oracle import assert_descends_alike, assert_layouts_are_true, replica_share
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

KINDS = pytest.mark.parametrize("add", [adapted.add_lora, adapters.add_bitfit])
ORDERS = pytest.mark.parametrize("order", ["before", "after"])


@on_ranks("bmt", 2)
@pytest.mark.parametrize("in_block", [False, True])
def test_a_merge_adds_the_product_to_the_logical_weight(in_block):
    layer = mc.Linear(2, 2, dtype=torch.float32)
    adapted.assert_merges_the_identity(bmt.Block(layer) if in_block else layer)


@on_ranks("bmt", 2)
def test_a_layer_that_scales_its_weight_merges_to_the_same_output():
    layer = native.randomised(mc.Linear(4, 3, length_scale=True, dtype=torch.float64))
    x = torch.ones(4, dtype=torch.float64, device=bm.device())
    base, expected = layer(x), adapted.stirred(adapted.add_lora(layer))(x)
    assert not torch.allclose(base, expected)
    assert_close(adapters.merge(layer)(x), expected)


@on_ranks("bmt", 3)
@ORDERS
@KINDS
def test_they_train_in_blocks_and_the_base_trains_again_after_them(add, order):
    model = (
        bm.convert(add(models.net()), "bmt")
        if order == "before"
        else add(bm.convert(models.net(), "bmt"))
    )
    adapted.assert_trains_alike(model, models.net())
    if add is adapted.add_lora:  # No gradients are kept for what is frozen.
        storages = model.layers[0]._storage_params.values()
        assert sum(storage.grad is not None for storage in storages) == (order == "before")
    assert_descends_alike(adapters.remove(model), plain := models.net())
    assert_layouts_are_true(model, plain)


@on_ranks("bmt", 2)
@pytest.mark.parametrize("wrap", native.WRAPS)
def test_they_train_in_bmtrains_own_blocks(wrap):
    model, plain = native.stack(native.WRAPS[wrap], ()), native.stack(None, ())
    adapted.assert_trains_alike(
        adapted.add_lora(model), plain, lambda m, ids: m(ids).square().mean()
    )


@on_ranks("bmt", 2)
def test_a_late_adapter_on_bmtrains_own_layer_refuses_to_train_without_our_optimizer():
    model = adapted.add_lora(bmt.nn.Linear(2, 2))
    x = torch.ones(2, device=bm.device())
    with pytest.raises(RuntimeError, match=r"backendmap\.optimizer\(\)"):
        model(x).sum().backward()
    bm.convert(model, "hf")(x).sum().backward()
    assert model.lora_B.grad.any()


@on_ranks("bmt", 4, tp_size=2)
@ORDERS
def test_they_train_on_a_parallelized_model(order):
    plain, options = handwritten.model("grouped"), {"example_inputs": {"ids": models.batch(0)}}
    model = adapted.add_lora(copy.deepcopy(plain)) if order == "before" else copy.deepcopy(plain)
    model = parallelize(model, tp=2, dp=2, **options)
    model = adapted.add_lora(model) if order == "after" else model
    adapted.assert_trains_alike(model, plain, share=replica_share(2))


@on_ranks("bmt", 4, tp_size=2)
def test_bmtrains_parallel_layers_take_them_if_the_ranks_share_a_batch():
    model, plain = split.pair({"gather_input": False}, {"all_reduce_output": True}, in_block=True)
    adapted.assert_trains_alike(adapted.add_lora(model), plain, split.loss, replica_share(2))
    with pytest.raises(NotImplementedError, match="with the same tokens"):
        split.loss(adapted.add_lora(split.pair({}, {})[0]), models.batch(0))
