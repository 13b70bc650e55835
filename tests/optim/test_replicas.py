"""`optimizer` and `clip_grad_norm_` on a model that every rank holds in full."""

import pickle

import pytest
import torch
from torch import nn

import backendmap as bm
from tests.backends.hf.test_distributed import ddp, mlp
from tests.support import models
from tests.support.oracle import assert_descends_alike, assert_same_state
from tests.support.ranks import on_ranks


@on_ranks("hf", 2)
def test_replicas_start_from_the_first_ranks_values():
    model = models.net()
    for tensor in model.state_dict().values():
        tensor += bm.rank()
    bm.optimizer(model, torch.optim.SGD)
    assert_same_state(model, models.net())


@on_ranks("hf", 2)
def test_ranks_with_different_models_are_refused():
    with pytest.raises(ValueError, match="same model on every rank"):
        bm.optimizer(nn.Linear(2, 2 + bm.rank()), torch.optim.SGD)


@on_ranks("hf", 2)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_weight_that_one_rank_used_moves_on_all(sparse):
    model = nn.Embedding.from_pretrained(torch.zeros(2, 4), freeze=False, sparse=sparse)
    optimizer = bm.optimizer(model.to(bm.device()), torch.optim.SGD, lr=1.0)
    if bm.rank() == 1:
        model(torch.tensor([1], device=bm.device())).mul(1).sum().backward()
    assert bm.clip_grad_norm_(model, 10).item() == 1
    optimizer.step()
    assert model.weight.tolist() == [[0.0] * 4, [-0.5] * 4]


@on_ranks("hf", 2)
def test_a_weight_unfrozen_after_ddp_is_averaged_too():
    model, reference = ddp(models.net()), models.net()
    for net in (model.module, reference):
        net.layers[0].down.weight.requires_grad_(True)
    assert_descends_alike(model, reference)


@on_ranks("hf", 2)
def test_a_line_search_sees_the_mean_loss():
    def search(model, optimizer, ids):
        def closure():
            optimizer.zero_grad()
            loss = models.net_loss(model, ids)
            loss.backward()
            return loss

        optimizer.step(closure=closure)

    model, reference, options = mlp(), mlp(), {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    search(model, bm.optimizer(model, torch.optim.LBFGS, **options), models.mine(models.batch(0)))
    search(reference, torch.optim.LBFGS(reference.parameters(), **options), models.batch(0))
    assert_same_state(model, reference)


@on_ranks("hf", 2)
def test_torchs_clipping_and_scaler_average_the_gradients_first():
    model, plain = models.net(), models.net()
    optimizers = bm.optimizer(model, torch.optim.SGD, lr=1), torch.optim.SGD(plain.parameters(), 1)
    for step in range(2):
        models.net_loss(model, models.mine(models.batch(step))).backward()
        models.net_loss(plain, models.batch(step)).backward()
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)]
        torch.testing.assert_close(*norms)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    scaler = torch.amp.GradScaler(bm.device().type)
    scaler.scale(models.net_loss(model, models.batch(0)) / bm.rank()).backward()
    scaler.step(optimizers[0])
    assert_same_state(model, plain)
    assert b"backendmap" not in pickle.dumps(model)
