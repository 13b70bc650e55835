"""BMTrain's column and row parallel layers, with tp=2 and ZeRO over the remaining ranks."""

import bmtrain as bmt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from tests.support import contract, models
from tests.support.oracle import assert_descends_alike, assert_same_state
from tests.support.ranks import on_ranks


def pair(column, row, in_block=False):
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 13))
    plain = nn.Sequential(nn.Embedding(13, 7), mlp).to(bm.device(), torch.float64)
    split = nn.Sequential(
        bmt.nn.ColumnParallelLinear(7, 10, dtype=torch.float64, **column),
        nn.Tanh(),
        bmt.nn.RowParallelLinear(10, 13, dtype=torch.float64, **row),
    )
    embedding = bm.BackendMapping("bmt").build("embedding", 13, 7, dtype=torch.float64)
    model = nn.Sequential(embedding, bmt.Block(split) if in_block else split)
    bm.load_full_state_dict(model, plain.state_dict())
    return model, plain


def loss(model, ids):
    # BMTrain splits a rank's rows in two, so there must be an even number of them.
    return models.net_loss(model, ids[:, :4])


@on_ranks("bmt", 2, 4, tp_size=2)
@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("same_batch", [False, True])
def test_they_train_and_convert_like_native_linears(same_batch, in_block):
    model, plain = pair(
        {"gather_input": not same_batch}, {"all_reduce_output": same_batch}, in_block
    )
    dims, tp = bm.parallel_dims(model), 2 if same_batch else 1
    assert (dims.size("tp"), dims.rank("dp")) == (tp, bm.rank() // tp)
    if bm.rank() == 0:
        facts = [bm.describe(layer) for _, layer in bm.find(model, "linear")]
        assert [(f.in_features, f.out_features) for f in facts] == [(7, 10), (10, 13)]
    assert_same_state(model, plain, **contract.EXACT)

    def share(rows):
        return rows.chunk(bm.world_size() // 2)[bm.rank() // 2] if same_batch else models.mine(rows)

    assert_descends_alike(model, plain, loss, share=share)
    assert_descends_alike(model, plain, loss, share=share, clip=(0.01, 2))
    back = bm.convert(model, to="hf")
    assert [type(layer) for layer in back[1]] == [nn.Linear, nn.Tanh, nn.Linear]
    assert_close(back(models.batch(0)), plain(models.batch(0)))


@on_ranks("bmt", 2, 4, tp_size=2)
@pytest.mark.parametrize("in_block", [False, True])
def test_their_layouts_are_flat_ranges_of_tp_shards(in_block):
    contract.each_rank_alone_knows_the_boxes_of_all(*pair({}, {}, in_block))


@on_ranks("bmt", 2, tp_size=2)
def test_a_mix_whose_gradients_have_no_known_scale_is_refused():
    model, _ = pair({"gather_input": True}, {"all_reduce_output": True})
    with pytest.raises(NotImplementedError, match=r"how 1\.0, 1\.2 divide the batch"):
        bm.optimizer(model, torch.optim.SGD)


@on_ranks("bmt", 4, tp_size=2)
def test_a_vocabulary_parallel_embedding_reads_writes_and_converts():
    layer = bmt.nn.VPEmbedding(14, 3, dtype=torch.float32)
    weight, ids = torch.arange(42.0, device=bm.device()).view(14, 3), models.batch(0)
    bm.write(layer, "weight", weight)
    assert bm.describe(layer).num_embeddings == 14
    assert_close(layer(ids), weight[ids])
    assert_close(bm.convert(layer, to="hf")(ids), weight[ids])
