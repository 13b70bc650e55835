"""Mixtures in the styles that people copy, against the plain model in one process."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support import models
from tests.support.habits import sharded
from tests.support.handwritten_experts import (
    EXPERTS,
    FEATURES,
    MLP,
    WIDTH,
    example,
    mixture,
    mixture_loss,
    route,
    stacked,
)
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.thorough


class Batched(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = stacked(WIDTH, FEATURES), stacked(FEATURES, WIDTH)
        self.up_bias, self.down_bias = stacked(1, FEATURES), stacked(1, WIDTH)

    def forward(self, x):
        h = F.gelu(torch.einsum("ecd,edf->ecf", x, self.up) + self.up_bias)
        return torch.bmm(h, self.down) + self.down_bias


class WithCapacity(nn.Module):
    """GShard's masks give each expert a fixed number of rows, and drop the other tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Batched()

    def forward(self, x):
        logits = self.router(rows := x.flatten(0, 1))
        indices, weights = route(logits)
        capacity = max(2, len(rows) // EXPERTS)
        chosen = F.one_hot(indices, EXPERTS).sum(1)
        places = chosen.cumsum(0) * chosen
        sent = F.one_hot(places * (places <= capacity), capacity + 1)[..., 1:].to(x.dtype)
        combined = sent * torch.zeros_like(logits).scatter(1, indices, weights)[..., None]
        y = self.experts(torch.einsum("tec,td->ecd", sent, rows))
        return torch.einsum("tec,ecd->td", combined, y).view_as(x), logits


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.bias = nn.Parameter(torch.zeros(EXPERTS), requires_grad=False)

    def forward(self, x):
        scores = F.linear(x, self.weight).sigmoid()
        indices = (scores + self.bias).topk(2)[1]
        weights = scores.gather(1, indices)
        return weights / weights.sum(-1, keepdim=True), indices


class WithShared(nn.Module):
    """As in DeepSeek-V3: a list, whose tokens are counted in Python, and a shared expert."""

    def __init__(self):
        super().__init__()
        self.gate, self.shared = Gate(), MLP()
        self.experts = nn.ModuleList(MLP() for _ in range(EXPERTS))

    def mix(self, x, weights, indices):
        y = torch.zeros_like(x)
        for e, count in enumerate(torch.bincount(indices.flatten(), minlength=EXPERTS).tolist()):
            if count:
                rows, places = torch.where(indices == e)
                y[rows] += self.experts[e](x[rows]) * weights[rows, places, None]
        return y

    def forward(self, x):
        rows = x.view(-1, WIDTH)
        return (self.mix(rows, *self.gate(rows)) + self.shared(rows)).view(x.shape)


class AddLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class WithTwoPaths(WithShared):
    """As in DeepSeek-V2: a loss that backward adds, and another path for inference."""

    def mix(self, x, weights, indices):
        if not self.training:
            with torch.no_grad():
                return super().mix(x, weights, indices)
        rows = x.repeat_interleave(2, 0)
        y = torch.empty_like(rows)
        for e, expert in enumerate(self.experts):
            y[indices.flatten() == e] = expert(rows[indices.flatten() == e])
        y = (y.view(*weights.shape, -1) * weights[..., None]).sum(1)
        return AddLoss.apply(y, weights.square().mean())


class Overflowing(nn.Module):
    """Tokens beyond a capacity pass unchanged, and a short example has none."""

    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(WIDTH, EXPERTS))
        self.up, self.down = stacked(WIDTH, FEATURES), stacked(FEATURES, WIDTH)

    def forward(self, x):
        indices, weights = route(x @ self.router)
        return self.mix(x.flatten(0, 1), indices.flatten(0, 1), weights.flatten(0, 1)).view_as(x)

    def mix(self, x, indices, weights):
        y = torch.zeros_like(x)
        for e in range(EXPERTS):
            rows, places = torch.where(indices == e)
            if len(rows) > 6:
                y[rows[6:]] += x[rows[6:]]
            rows, places = rows[:6], places[:6]
            y[rows] += F.gelu(x[rows] @ self.up[e]) @ self.down[e] * weights[rows, places, None]
        return y


class OverflowingExperts(Overflowing):
    def __init__(self):
        super().__init__()
        del self.router

    forward = Overflowing.mix


class Apart(nn.Module):
    """Its router is outside the module of the experts."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), OverflowingExperts()

    def forward(self, x):
        rows = x.flatten(0, 1)
        return self.experts(rows, *route(self.router(rows))).view_as(x)


class Bypassed(Batched):
    """Only a length that no example has lets the input pass."""

    def forward(self, x):
        return super().forward(x) + x if x.shape[1] > 2 else super().forward(x)


class WithBypass(WithCapacity):
    def __init__(self):
        super().__init__()
        self.experts = Bypassed()


class OneModule(WithCapacity):
    def __init__(self):
        nn.Module.__init__(self)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up, self.down = stacked(WIDTH, FEATURES), stacked(FEATURES, WIDTH)
        self.up_bias, self.down_bias = stacked(1, FEATURES), stacked(1, WIDTH)

    experts = Batched.forward


@on_ranks("hf", 2)
@pytest.mark.parametrize(
    "layer", [WithCapacity, OneModule, WithShared, WithTwoPaths, Overflowing, Apart, WithBypass]
)
def test_tp_shards_the_experts_with_the_results_of_one_process(layer):
    plain = mixture(layer, depth=1)
    model = sharded(plain, tp=2, example_inputs=example())
    for name, weight in plain.named_parameters():
        if FEATURES in weight.shape:
            assert model.get_parameter(name).numel() < weight.numel(), name
    found, expected = (mixture_loss(each, models.batch(0)) for each in (model, plain))
    assert_close(found, expected)
    (found + expected).backward()
    assert_same_gradients(model, plain)
    assert_close(*(each.eval()(models.batch(1)) for each in (model, plain)))
