"""A layer that changes a list or dict for its caller does so under data parallelism too."""

import torch
from torch import nn

import backendmap as bm
from tests.support.habits import on_layouts, sharded
from tests.support.oracle import assert_descends_alike


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, skips, *, shared):
        x = self.linear(x + skips.pop(0) + shared.get("last", 0)).tanh()
        skips.append(2 * x)
        shared["last"] = x.sin()
        shared["penalties"].append(x.square().mean())
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(13, 3), nn.ModuleList(Layer() for _ in range(3))

    def forward(self, ids):
        x = self.embed(ids)
        skips, shared = [x.cos(), x.exp()], {"penalties": []}
        for layer in self.layers:
            x = layer(x, skips, shared=shared)
        return x.mean() + sum(skips).mean() + sum(shared["penalties"])


@on_layouts("dp")
def test_the_caller_sees_what_a_layer_adds_and_removes(layout):
    torch.manual_seed(0)
    plain = Model().to(bm.device(), torch.float64)
    assert_descends_alike(sharded(plain, **layout), plain, lambda m, ids: m(ids))
