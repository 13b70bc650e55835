"""What context parallelism keeps of a model's meaning, on BMTrain's groups."""

import pytest
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from tests.parallel.context import test_eager_attention as eager
from tests.parallel.context import test_flash_attention as flash
from tests.support import models, sequences
from tests.support.oracle import assert_descends_alike
from tests.support.ranks import on_cpu_ranks, on_ranks


@on_ranks("bmt", 2)
def test_packed_documents_get_their_own_logits():
    plain, ids = models.transformer("llama"), sequences.ids_of(1)
    model, expected = flash.with_flash(plain), flash.each_alone(plain, ids, flash.LENGTHS)
    for inputs in ({"position_ids": flash.positions(flash.LENGTHS)}, flash.bounds(flash.LENGTHS)):
        assert_close(model(ids, **inputs).logits, expected)


@on_ranks("bmt", 2)
def test_a_llama_with_clamped_gradients_trains_as_in_one_process():
    sequences.assert_clamped_llama_trains_alike()


@on_ranks("bmt", 2)
@pytest.mark.parametrize(
    "name", ["gpt_oss", *map(eager.thorough, ("gemma2", "bloom", "lfm2", "minimax"))]
)
def test_sinks_caps_alibi_convolutions_and_recurrences_train_as_in_one_process(name):
    eager.assert_trains(name)


@on_ranks("bmt", 4, tp_size=2)
@pytest.mark.thorough
def test_sinks_are_sharded_by_head_too():
    eager.assert_trains("gpt_oss", tp=2)


@on_cpu_ranks("bmt", 2)
def test_a_model_may_divide_by_its_length_and_take_whole_targets():
    x, targets = (sequences.values(2, 13, 6, seed=seed) for seed in range(2))
    plain = nn.Sequential(
        sequences.Call(lambda h: h / h.shape[1], 6),
        sequences.Call(lambda h: functional.l1_loss(h, targets), 6),
    )
    model = sequences.split(plain, sequences.splitting(input=1))
    assert_descends_alike(model, plain, lambda each, _: each(x))


@on_ranks("bmt", 2)
@pytest.mark.parametrize("when", ["forward", "recomputation", "backward"])
def test_a_step_that_fails_on_all_ranks_leaves_nothing_behind(when):
    sequences.assert_llama_recovers(when)
