"""The gradients that hooks and autograd.Functions see, and a step that fails and is repeated."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, ParamId
from tests.support import models
from tests.support.oracle import assert_descends_alike, assert_same_gradients, replica_share
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.sequences import (
    Call,
    assert_computes_alike,
    long_loss,
    sdpa,
    split,
    splitting,
    values,
)

X = values(2, 13, 6)
CHANGES = {
    "clamped": lambda gradient: gradient.clamp(-0.3, 0.3),
    "clipped by its norm": lambda gradient: gradient / gradient.norm().clamp(min=0.01),
    "centred": lambda gradient: gradient - gradient.mean() * gradient.abs().max().item(),
}


class Changed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def hooked(x, change):
    if x.requires_grad:
        x.register_hook(change)
    return x


def everywhere(mark):
    """A model that marks activations before the split, after it, beside it and after the gather."""

    def attend(x):
        mean = mark(x.mean(1, keepdim=True).sin())
        return checkpoint(lambda y: mark(sdpa(mark(y * mean))), x, use_reentrant=False)

    model = nn.Sequential(Call(mark, 6), Call(attend, 6), Call(mark, 6))
    return model, {"1": {ParamId("x"): CPInput(1)}, "2": [CPOutput(1)]}


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("way", [hooked, Changed.apply], ids=["hook", "Function"])
def test_a_change_to_an_activations_gradient_is_that_of_one_process(way, change):
    plain, plan = everywhere(lambda x: way(x, CHANGES[change]))
    plain.append(Call(lambda x: way(x.cumsum(1), CHANGES[change]), 6))
    assert_computes_alike(split(plain, plan), plain, X)


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.parametrize("change", CHANGES)
def test_so_is_a_change_by_a_modules_backward_hooks(change):
    plain = nn.Sequential(Call(torch.sin, 6), Call(sdpa, 6), Call(torch.cos, 6))
    model = split(plain, splitting(input=1))
    for each in (model, plain):
        each[1].register_full_backward_pre_hook(lambda _, out: (CHANGES[change](out[0]),))
        each[1].register_full_backward_hook(lambda _, given, out: (CHANGES[change](given[0]),))
    assert_computes_alike(model, plain, X)


@on_cpu_ranks("hf", 2, 3)
def test_a_gradient_that_is_retained_or_asked_for_has_its_true_scale():
    kept = []
    plain = Call(lambda x: kept.append(x) or sdpa(x).square().mean(), 6)
    positions = split(Call(lambda x: kept.append(x) or x), splitting(x=0))
    positions(torch.arange(13))
    own, found = kept.pop().as_subclass(torch.Tensor), []
    for each in (split(plain, splitting(x=1)), plain):
        loss = each(X)
        kept[-1].retain_grad()
        loss.backward(retain_graph=True)
        retained = kept[-1].grad.clone()
        found.append([retained, *torch.autograd.grad(loss, [kept[-1], each.weight])])
    (retained, asked, of_weight), (expected, _, expected_of_weight) = found
    for gradient in (retained, asked):
        assert_close(gradient.as_subclass(torch.Tensor), expected[:, own])
    assert_close(of_weight, expected_of_weight)


@on_cpu_ranks("hf", 2)
def test_a_function_with_a_weight_may_clamp_but_not_use_its_own_sum():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, changes):
            ctx.save_for_backward(x, weight)
            ctx.before, ctx.after = changes
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            (x, weight), gradient = ctx.saved_tensors, ctx.before(gradient)
            return gradient * weight, ctx.after((gradient * x).sum((0, 1))), None

    class Model(Call):
        def forward(self, x):
            return sdpa(Scaled.apply(x, self.weight, self.function))

    for change in ("clamped", "clipped by its norm"):
        plain = Model((CHANGES[change], lambda g: (g + 2 * g) / 3), 6)
        assert_computes_alike(split(plain, splitting(x=1)), plain, X)
    for changes in (
        (lambda g: g / g.sum(), torch.clone),
        (torch.clone, CHANGES["clamped"]),
        (torch.clone, lambda g: g + 1),
    ):
        with pytest.raises(NotImplementedError, match="Function of its own"):
            split(Model(changes, 6), splitting(x=1))(X).sum().backward()


def assert_clamped_llama_trains_alike(tp=1, dp=1):
    plain = models.transformer("llama")
    model = split(plain, tp=tp, dp=dp)
    # Each replica's loss is the mean over its own rows.
    for each, bound in ((model, 1e-4 * dp), (plain, 1e-4)):
        clamp = partial(torch.clamp, min=-bound, max=bound)
        for name in ("embed_tokens", "layers.0.mlp", "layers.1", "norm"):
            module = each.model.get_submodule(name)
            module.register_forward_hook(lambda *call, clamp=clamp: hooked(call[2], clamp))
    share = replica_share(bm.world_size() // dp)
    assert_descends_alike(model, plain, partial(long_loss, padded=False), share=share)


@on_ranks("hf", 4)
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2)])
def test_a_llama_with_clamped_gradients_trains_as_in_one_process(tp, dp):
    assert_clamped_llama_trains_alike(tp, dp)


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["forward", "recomputation", "backward"])
def test_a_step_that_fails_on_all_ranks_leaves_nothing_behind(when, error):
    plain = models.transformer("llama").train()
    model, calls = split(plain), []
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def fail(now, *_):
        if now == when:
            raise error

    def hook(module, args, output):
        calls.append(module)
        fail("recomputation" if calls.count(module) > 1 else "forward")
        output.register_hook(partial(fail, "backward"))

    loss = partial(long_loss, rows=models.batch(0), padded=True)
    with model.model.layers[0].mlp.up_proj.register_forward_hook(hook), pytest.raises(error):
        loss(model).backward()
    model.zero_grad()
    for each in (model, plain):
        loss(each).backward()
    assert_same_gradients(model, plain, rtol=1e-4, atol=1e-5)
    assert_close(loss(plain), loss(model))
