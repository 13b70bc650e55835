"""Adapters written with torch alone, as the reference for the library's."""

import zlib

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.support import models

R, SCALE = 2, 1.5


def add_lora(model, targets="linear", **options):
    return adapters.add_lora(model, targets, r=R, alpha=R * SCALE, seed=0, **options)


def stirred(model):
    """Give each trainable weight that is zero values that depend on its name."""
    for name, parameter in bm.find(model, "parameter"):
        if parameter.requires_grad and not (now := bm.read(model, name)).any():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            bm.write(model, name, torch.randn(now.shape, generator=generator) / 8)
    return model


class LoraParametrization(nn.Module):
    def __init__(self, a, b, transposed):
        super().__init__()
        self.a, self.b, self.transposed = nn.Parameter(a), nn.Parameter(b), transposed

    def forward(self, weight):
        return weight + SCALE * ((self.b @ self.a).T if self.transposed else self.b @ self.a)


def follow(model, reference):
    """Give ``reference`` the model's values and adapters. Return what should train, by name."""
    state = models.on_device(bm.full_state_dict(model))
    for name, layer in reference.named_modules():
        if f"{name}.bias" in state and layer.bias is None:
            layer.bias = nn.Parameter(state[f"{name}.bias"])
    reference.load_state_dict(state, strict=False)
    loras = [key.removesuffix(".lora_A") for key in state if key.endswith(".lora_A")]
    trained = {} if loras else {n: p for n, p in reference.named_parameters() if n.endswith("bias")}
    for name in loras:
        layer = reference.get_submodule(name)
        a, b = state[f"{name}.lora_A"], state[f"{name}.lora_B"]
        delta = LoraParametrization(a, b, transposed=not isinstance(layer, nn.Linear))
        parametrize.register_parametrization(layer, "weight", delta)
        trained |= {f"{name}.lora_A": delta.a, f"{name}.lora_B": delta.b}
    return trained


def assert_trains_alike(
    model, reference, loss=models.net_loss, share=models.mine, make=None, **close
):
    """Two steps of SGD move the adapter as in one process, and nothing else."""
    trained = follow(stirred(model), reference)
    before = bm.full_state_dict(model)
    ours = (make or bm.optimizer)(model, torch.optim.SGD, lr=0.1)
    theirs = torch.optim.SGD(trained.values(), lr=0.1)
    for step in range(2):
        found, expected = (
            loss(model, share(models.batch(step))),
            loss(reference, models.batch(step)),
        )
        assert_close(bm.average(found), expected.detach(), **close)
        for total, optimizer in ((found, ours), (expected, theirs)):
            total.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert any(not value.cpu().equal(before[name]) for name, value in trained.items())
    expected = before | {name: value.detach().cpu() for name, value in trained.items()}
    assert_close(bm.full_state_dict(model), expected, **close)


def by_torch(model, cls, **options):
    return cls(model.parameters(), **options)


def assert_merges_the_identity(layer):
    bm.write(layer, "weight", torch.eye(2))
    adapters.add_lora(layer, "linear", r=1, alpha=1)
    bm.write(layer, "lora_A", torch.tensor([[1.0, 2.0]]))
    bm.write(layer, "lora_B", torch.tensor([[1.0], [0.0]]))
    x = torch.tensor([[1.0, 10.0]], device=bm.device())
    assert layer(x).tolist() == [[22, 10]]
    assert bm.read(adapters.merge(layer), "weight").tolist() == [[2, 2], [0, 1]]
    assert layer(x).tolist() == [[22, 10]]
