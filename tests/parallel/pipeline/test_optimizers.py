"""Optimizers, torch's clipping and loss scaling on a pipeline, beside one process."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap.model import full_tensor, shard_info
from backendmap.parallel import parallelize
from tests.support.mixtures import mixture
from tests.support.oracle import assert_same_state
from tests.support.pipelines import (
    FLOAT32,
    assert_same_grads,
    assert_step_alike,
    llama,
    lm_batch,
    own_rows,
    sharded,
    train,
)
from tests.support.trainers import on_layouts

COMPOSED = ["pp2-tp2", "pp2-dp2", "pp2-cp2"]


@on_layouts(["pp2"], ["pp2-dp2", "pp3", "pp2-tp2", "pp2-cp2", "pp2-dp2-ep2", "pp2-tp2-dp2"])
def test_torchs_clipping_takes_the_norm_of_all_stages(layout):
    plain = mixture(num_hidden_layers=3) if "ep" in layout else llama()
    model, batch = sharded(plain, layout), lm_batch(replicas=layout.get("dp", 1))
    # At last all but the first stage have no gradient.
    for trained, order, foreach in ("", 2, True), ("", "inf", False), ("layers.0.self", 1, None):
        for each in (model, plain):
            each.zero_grad()
            for name, param in each.named_parameters():
                param.requires_grad_(trained in name)
        assert_step_alike(model, plain, batch)
        # A default device puts a mode between torch's code and the gradients.
        with bm.device() if foreach else nullcontext():
            found, expected = (
                nn.utils.clip_grad_norm_(each.parameters(), 0.01, order, foreach=foreach)
                for each in (model, plain)
            )
        assert expected > 0.01
        assert_close(found, expected, **FLOAT32)
        assert_same_grads(model, plain, **FLOAT32)


@on_layouts(thorough=["pp2", "pp2-tp2"])
def test_clipping_other_parameters_on_each_stage_raises(layout):
    model = sharded(llama(), layout)
    bm.forward_backward(model, lm_batch())
    with pytest.raises(ValueError, match="same parameters on every rank"):
        nn.utils.clip_grad_norm_([p for p in model.parameters() if p.numel()], 0.1)


@on_layouts(["pp2"], [*COMPOSED, "pp2-dp2-dp_replicate2"])
@pytest.mark.parametrize(
    "cls",
    [
        torch.optim.Adafactor,
        pytest.param(partial(torch.optim.AdamW, eps=1e-3), marks=pytest.mark.thorough),
    ],
)
def test_torchs_optimizers_train_alike_if_made_before_or_after(layout, cls):
    plain, early, late = llama(), llama(), sharded(llama(), layout)
    optimizers = {each: cls(each.parameters(), lr=0.01) for each in (plain, early, late)}
    for model, optimizer in optimizers.items():
        train(model, [optimizer], [0], clip=0.1)
        if model is early:
            parallelize(model, **layout)
        train(model, [optimizer], [1, 2], clip=0.1)
    for model in (early, late):
        assert_same_state(model, plain, **FLOAT32)


@on_layouts(thorough=["pp2", *COMPOSED])
def test_muon_keeps_each_matrix_on_a_stage_that_holds_it(layout):
    plain = llama()
    model = sharded(plain, layout)
    matrices = [[p for p in each.parameters() if p.ndim == 2] for each in (model, plain)]
    ours = bm.optimizer(model, torch.optim.Muon, params=matrices[0], lr=0.01)
    theirs = torch.optim.Muon(matrices[1], lr=0.01)
    for seed in range(2):
        bm.forward_backward(model, own_rows(model, lm_batch(seed, rows=4)), 2)
        # Muon's bfloat16 would magnify any other rounding of the gradients.
        for own, param in zip(*matrices, strict=True):
            param.grad = full_gradient(own)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, plain)
    assert ours.state
    assert all(param.numel() for param in ours.state)


def full_gradient(param):
    piece = shard_info.get_info(param).ref.piece()
    return full_tensor.gather_full_tensor(full_tensor.piece_like(piece, param.grad))


@on_layouts(thorough=["pp2", "pp2-dp2"])
def test_an_optimizer_that_needs_all_weights_at_once_raises(layout):
    model = sharded(llama(), layout)
    with pytest.raises(ValueError, match="LBFGS may depend"):
        bm.optimizer(model, torch.optim.LBFGS)
    with pytest.raises(ValueError, match="LBFGS may depend"):
        torch.optim.LBFGS(model.parameters()).step(lambda: 0)


@on_layouts(thorough=["pp2", "pp2-tp2"])
def test_an_overflow_on_one_stage_makes_all_skip_the_step_of_a_grad_scaler(layout):
    plain = llama().float()
    model, scaler = sharded(plain, layout), torch.amp.GradScaler(bm.device().type)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler.scale(torch.ones((), device=bm.device()))
    bm.forward_backward(model, lm_batch(), loss_fn=lambda out, _: scaler.scale(out.loss))
    model.model.norm.weight.grad.fill_(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**15
    assert_same_state(model, plain, rtol=0, atol=0)
