"""Replicas that misuse their experts get an error on all ranks, and can go on afterwards."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from tests.support import mixtures, models
from tests.support.habits import assert_steps_alike, sgd, sharded
from tests.support.mixtures import on_ep, toy, toy_inputs, toy_loss

on_replicas = on_ep("hf dp=2 ep=2", thorough=("hf dp=4 ep=2", "hf tp=2 dp=3 ep=3", "bmt dp=4 ep=2"))
in_each_form = pytest.mark.parametrize("form", ["stacked", "list"])
DIFFERENT_PATHS = "the same layers of experts|took different paths"


def is_odd_one(model):
    return bm.parallel_dims(model).rank("dp") == 1


@on_replicas
@in_each_form
@pytest.mark.parametrize("may_differ", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_replica_that_skips_the_experts_makes_all_raise(layout, form, may_differ):
    plain, ids = toy(form), models.batch(0)
    options = {"example_inputs": toy_inputs(), "find_unused_parameters": may_differ}
    model = sharded(plain, **layout, **options)
    optimizers = sgd(model, plain)

    def skip(layer, x):
        return x if is_odd_one(model) and layer is model.last else layer(x)

    def detach(layer, x):
        return layer(x).detach() if is_odd_one(model) and layer is model.last else layer(x)

    for _ in range(2):  # The second time, the ranks expect the order of the last pass.
        with pytest.raises(RuntimeError, match=DIFFERENT_PATHS):
            model(ids, skip)
        with pytest.raises(RuntimeError, match=DIFFERENT_PATHS):
            model(ids, detach).sum().backward()
        model.zero_grad()
        assert_steps_alike(model, plain, toy_loss, optimizers, steps=1)


@on_replicas
@in_each_form
def test_replicas_may_skip_other_modules_with_find_unused_parameters(layout, form):
    def loss(model, ids, replica):
        def run(layer, x):
            return layer(model.extra[0](x) if replica == 1 else x)

        return toy_loss(model, ids, replica, run=run)

    plain = toy(form)
    plain.extra = nn.ModuleList([mixtures.mlp()]).to(plain.head.weight)
    model = sharded(plain, **layout, example_inputs=toy_inputs(), find_unused_parameters=True)
    assert_steps_alike(model, plain, loss)


@on_ep("hf tp=2 dp=2 ep=2", thorough=("hf dp=4 ep=2", "bmt tp=2 dp=2 ep=2", "bmt dp=4 ep=2"))
@in_each_form
@pytest.mark.parametrize("paths", [([0], [1]), ([], [0, 1]), ([1, 0], [0, 1])], ids=str)
def test_ep_groups_may_run_different_layers_with_find_unused_parameters(layout, form, paths):
    def loss(model, ids, replica):
        layers = [model.layers[0], model.last]
        chosen = iter(paths[2 * replica // layout["dp"]])

        def run(_, x):
            return x if (index := next(chosen, None)) is None else layers[index](x)

        return toy_loss(model, ids, replica, run=run)

    plain = toy(form)
    model = sharded(plain, **layout, example_inputs=toy_inputs(), find_unused_parameters=True)
    assert_steps_alike(model, plain, loss)


@on_ep("hf dp=2 ep=2")
def test_replicas_that_take_the_backward_passes_of_different_calls_raise(layout):
    model = sharded(toy("stacked"), **layout, example_inputs=toy_inputs())
    losses = [toy_loss(model, models.batch(step)) for step in range(2)]
    with pytest.raises(RuntimeError, match="differ in the backward pass of the experts of last"):
        losses[bm.rank()].backward()


@on_ep("hf dp=2 ep=2")
@in_each_form
def test_replicas_that_differ_in_autograd_raise(layout, form):
    model = sharded(toy(form), **layout, example_inputs=toy_inputs())
    with pytest.raises(RuntimeError, match="autograd"), torch.set_grad_enabled(is_odd_one(model)):
        model(**toy_inputs())


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf dp=4 ep=2"))
def test_the_error_of_one_expert_in_a_list_is_raised_on_all_ranks(layout):
    model = sharded(toy("list"), **layout, example_inputs=toy_inputs())
    x = torch.ones(2, mixtures.WIDTH + 1).to(bm.device(), torch.float64)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.last.experts[4](x)


@on_ep("hf dp=2 ep=2", thorough=("bmt dp=4 ep=2",))
def test_an_error_in_one_replicas_loop_is_raised_on_all_ranks(layout):
    def fail(*_):
        if is_odd_one(model):
            raise ValueError("No way.")

    plain = toy("list")
    model = sharded(plain, **layout, example_inputs=toy_inputs())
    assert_steps_alike(model, plain, toy_loss, steps=1)
    hooks = [expert.register_forward_hook(fail) for expert in model.last.experts]
    with pytest.raises(ValueError, match="No way"):
        model(**toy_inputs())
    for hook in hooks:
        hook.remove()
    assert_steps_alike(model, plain, toy_loss, steps=1)


@on_ep("hf dp=2 ep=2")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_inside_the_loop_over_a_list_is_refused(layout, is_reentrant):
    model = sharded(toy("list"), **layout, example_inputs=toy_inputs())
    expert = model.last.experts[1]
    call = partial(checkpoint, expert, use_reentrant=is_reentrant)
    model.last.router.register_forward_pre_hook(lambda _, args: call(*args))
    with pytest.raises(NotImplementedError, match="Checkpoint the entire loop"):
        model(**toy_inputs())


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf dp=4 ep=2", "bmt dp=2 ep=2"))
def test_one_replicas_negative_index_is_raised_on_all_ranks(layout):
    def negate(_, args, kwargs):
        if bm.parallel_dims(model).rank("dp") == 0:
            kwargs["chosen"] = kwargs["chosen"].clone()
            kwargs["chosen"][0, 0] = -1
        return args, kwargs

    model = sharded(plain := toy("stacked"), **layout, example_inputs=toy_inputs())
    hook = model.layers[0].experts.register_forward_pre_hook(negate, with_kwargs=True)
    with hook, pytest.raises(ValueError, match="take no negative index"):
        model(**toy_inputs())
    assert_steps_alike(model, plain, toy_loss, steps=1)


@on_ep("hf dp=2 ep=2")
def test_a_model_without_experts_is_refused(layout):
    with pytest.raises(ValueError, match="ep needs experts, and none were found in Net"):
        sharded(models.net(), **layout, example_inputs={"ids": models.batch(0)})
