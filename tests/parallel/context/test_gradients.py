"""The gradients that hooks and autograd.Functions see, and a step that fails and is repeated."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from backendmap.parallel import CPInput, CPOutput, ParamId
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.sequences import (
    Call,
    assert_clamped_llama_trains_alike,
    assert_computes_alike,
    assert_llama_recovers,
    hooked,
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
    "cut at a quantile": lambda gradient: gradient.clamp(max=gradient.quantile(0.7)),
    "made anew": lambda gradient: torch.empty(gradient.shape).double().copy_(gradient.flip(1)),
}
OF_GAIN = {
    "a constant, as for an auxiliary loss": lambda g: torch.full([6], 0.7),
    "a maximum": lambda g: g.amax((0, 1)),
    "equal sums, cast": lambda g: torch.ones_like(g).sum((0, 1)).float(),
    "equal sums, in a buffer": lambda g: [t := torch.zeros(6), t.add_((0 * g + 1).sum((0, 1)))][0],
    "scattered": lambda g: g.new_zeros(6).index_add_(0, g.argmax(2).flatten(), g.sum(2).flatten()),
    "unchecked": lambda g: g.as_subclass(torch.Tensor).sum((0, 1)),
}


class Changed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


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
@pytest.mark.parametrize("change", [name for name in CHANGES if name != "made anew"])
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


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.parametrize("way", [hooked, Changed.apply], ids=["hook", "Function"])
def test_a_change_counts_once_for_a_segment_that_all_ranks_hold(way):
    def attend(x):
        return sdpa(way(torch.cat([x.mean(1, True), x], 1), lambda g: g.clamp(-0.3, 0.3) + 0.1))

    plain = Call(attend, 6)
    assert_computes_alike(split(plain, splitting(x=1)), plain, X)


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("name", OF_GAIN)
def test_only_a_partial_gradient_for_a_replicated_input_is_summed(name):
    class Attached(torch.autograd.Function):
        @staticmethod
        def forward(ctx, unused, x, gain):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient, OF_GAIN[name](gradient)

    plain = Call(lambda x: Attached.apply(None, x, x.square().mean((0, 1))), 6)
    assert_computes_alike(split(plain, splitting(x=1)), plain, X[:, :12])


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


@on_ranks("hf", 4)
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2)])
def test_a_llama_with_clamped_gradients_trains_as_in_one_process(tp, dp):
    assert_clamped_llama_trains_alike(tp, dp)


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["forward", "recomputation", "backward"])
def test_a_step_that_fails_on_all_ranks_leaves_nothing_behind(when, error):
    assert_llama_recovers(when, error)


@on_ranks("hf", 4)
@pytest.mark.parametrize("when", ["forward", "recomputation", "backward"])
def test_nor_does_one_with_two_replicas(when):
    assert_llama_recovers(when, dp=2)
