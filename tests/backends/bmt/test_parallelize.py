"""`parallelize` on BMTrain's groups."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from tests.parallel.infer.test_soundness import assert_alike_once_it_is_active
from tests.support import handwritten, models
from tests.support.models import batch
from tests.support.oracle import (
    assert_descends_alike,
    assert_layouts_are_true,
    assert_same_state,
    replica_share,
)
from tests.support.pairs import assert_replicas_generate_alike
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks
from tests.support.sequences import assert_llama_trains_alike


def split(model):
    return parallelize(model, tp=2, dp=bm.world_size() // 2)


@on_ranks("bmt", 4, tp_size=2)
@pytest.mark.parametrize("block", ["one_kv_head", "three_kv_heads", "terse", "latent", "normed"])
def test_a_converted_model_trains_as_in_one_process(block):
    import bmtrain

    plain = handwritten.model(block)
    model = split(bm.convert(copy.deepcopy(plain), to="bmt"))
    assert bm.detect(model) == "bmt"
    assert not torch.distributed.is_initialized()
    assert model.head._parameters["weight"]._zero_comm is bmtrain.config["tp_zero_comm"]
    held = sum(parameter.numel() for parameter in model.parameters())
    assert held < 0.4 * sum(parameter.numel() for parameter in plain.parameters())
    assert_descends_alike(model, plain, share=replica_share(2), clip=(0.1, 2.0))
    assert_layouts_are_true(model, plain)
    assert_same_state(bm.convert(model, to="hf"), plain)
    assert_close(model(batch(0)), plain(batch(0)))


@on_ranks("bmt", 4, tp_size=2)
@pytest.mark.parametrize("blocks", [True, False])
def test_a_model_is_sharded_on_the_meta_device_and_converted_once_it_is_materialised(blocks):
    plain = handwritten.model("one_kv_head")
    model = split(copy.deepcopy(plain).to("meta")).to_empty(device=bm.device())
    model.head.weight = model.embed.weight
    bm.load_full_state_dict(model, plain.state_dict())
    model = bm.convert(model, to="bmt", blocks=blocks)
    assert_descends_alike(model, plain, share=replica_share(2))


@on_ranks("bmt", 4, tp_size=2)
def test_another_group_size_is_refused_and_the_model_still_works():
    plain = handwritten.model("flat")
    model = bm.convert(copy.deepcopy(plain), to="bmt")
    parameters = list(map(id, model.parameters()))
    with pytest.raises(ValueError, match="tp_size=4"):
        parallelize(model, tp=4)
    with pytest.raises(ValueError, match="matches no module"):
        parallelize(model, tp=2, dp=2, plan={"gone": "row"})
    assert list(map(id, model.parameters())) == parameters
    assert_close(model(batch(0)), plain(batch(0)))


@on_ranks("bmt", 2, seed=5)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_groups_are_formed_if_bmtrain_was_started_without(name):
    plain = models.transformer(name)
    model = split(copy.deepcopy(plain))
    assert bm.detect(model) == "bmt"
    assert_descends_alike(model, plain, models.transformer_loss, share=replica_share(2))
    tokens = (each.generate(batch(0), max_new_tokens=3, pad_token_id=0) for each in (model, plain))
    assert torch.equal(*tokens)


@on_ranks("bmt", 4, tp_size=2)
@pytest.mark.parametrize("span", [(0, 2), (1, 2)], ids=str)
def test_a_reentrant_activation_checkpoint_inside_a_block(span):
    plain = handwritten.model(handwritten.Checkpointed)
    model = split(copy.deepcopy(plain))
    for _, module in bm.find(model, "module"):
        if isinstance(module, handwritten.Checkpointed):
            module.span = span
    assert_descends_alike(model, plain, share=replica_share(2))


@on_ranks("bmt", 4, tp_size=2)
def test_replicas_generate_sequences_of_different_lengths():
    assert_replicas_generate_alike(models.transformer("llama").eval(), 2)


@on_ranks("bmt", 4, tp_size=2)
@pytest.mark.parametrize("put", [split, partial(bm.convert, to="bmt")], ids=["split", "converted"])
def test_a_ranks_own_state_loads_into_another_model(put):
    plain, other = handwritten.model("grouped"), handwritten.model("grouped")
    for parameter in other.parameters():
        parameter.data += 1
    other = put(other)
    other.load_state_dict(put(copy.deepcopy(plain)).state_dict())
    assert_same_state(other, plain)


@on_ranks("bmt", 2)
def test_a_sequence_is_sharded_over_the_ranks_of_zero():
    assert_llama_trains_alike()


@on_ranks("bmt", 4, tp_size=2)
def test_tensor_and_context_parallelism_compose():
    assert_llama_trains_alike(tp=2)


@on_ranks("bmt", 2, devices=("cpu",), tp_size=2)
@pytest.mark.parametrize("name", ["norm clip", "zero coefficient", "loss in an attribute"])
def test_a_block_that_mixes_its_features_only_later_trains_as_in_one_process(name):
    assert_alike_once_it_is_active(name)
