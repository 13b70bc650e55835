"""A sharded model that is dropped gives its memory back."""

import copy
import gc
import weakref

import pytest
import torch

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import parallelize
from tests.support import mixtures, models
from tests.support.ranks import on_ranks

OTHERS = ["hf dp=2", "hf cp=2", "hf pp=2", "hf dp=2 ep=2", "hf tp=2 ep=2", "hf tp=2 dp=2"]


@mixtures.on_ep("hf tp=2", thorough=[*OTHERS, "bmt tp=2", "bmt dp=2", "bmt dp=2 ep=2"])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_model_that_is_dropped_with_its_gradients_is_freed(layout, has_adapter):
    model, ids = parallelize(mixtures.mixture().train(), **layout), models.batch(0)
    if has_adapter:
        adapters.add_lora(model, ["q_proj"], r=2)
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.1)
    bm.forward_backward(model, {"input_ids": ids, "labels": ids}, microbatches=2)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    parameters = {name: weakref.ref(each) for name, each in bm.find(model, "parameter")}
    del model, optimizer
    gc.collect()
    assert parameters
    assert [name for name, ref in parameters.items() if ref() is not None] == []


@mixtures.on_ep("hf tp=2")
def test_gradients_outlive_their_model_but_cannot_be_clipped_then(layout):
    model, ids = parallelize(mixtures.mixture().train(), **layout), models.batch(0)
    model(ids, labels=ids).loss.backward()
    grad = model.lm_head.weight.grad
    values = grad.tolist()
    del model
    gc.collect()
    assert copy.deepcopy(grad).tolist() == values
    with pytest.raises(RuntimeError, match="its model has been freed"):
        torch.nn.utils.get_total_norm([grad])


@on_ranks("hf", 2)
def test_a_model_whose_gradients_await_their_averaging_is_freed():
    model = models.net()
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.1)
    models.net_loss(model, models.mine(models.batch(0))).backward()
    parameters = [weakref.ref(each) for each in model.parameters()]
    grad = parameters[0]().grad
    del model, optimizer
    for _ in range(2):  # The optimizer goes first, and takes its hooks off the model.
        gc.collect()
    assert [ref() for ref in parameters] == [None] * len(parameters)
    with pytest.raises(RuntimeError, match="its model has been freed"):
        torch.nn.utils.get_total_norm([grad])
