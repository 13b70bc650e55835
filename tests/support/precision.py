"""Comparing a model in mixed precision with float32, and with one process under autocast."""

import copy

import pytest
import torch

import backendmap as bm
from backendmap.optim.precision import find_scaler
from tests.support import models
from tests.support.habits import batches, on_layouts

DTYPES = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}
PAIRS = {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2}, {"cp": 2, "dp": 2}


def on_layouts_quick_on(quick, *layouts, **options):
    """As `on_layouts`. The cases whose names are not in `quick` are `thorough`."""

    def decorate(test):
        test = on_layouts(*layouts, **options)(test)
        mark = next(mark for mark in test.pytestmark if mark.args[:1] == (("ranks", "layout"),))
        for index, case in enumerate(cases := mark.args[1]):
            if not case.marks and case.id.removesuffix("-cpu") not in quick:
                cases[index] = pytest.param(*case.values, id=case.id, marks=pytest.mark.thorough)
        return test

    return decorate


def llama():
    return models.transformer("llama").train()


def distance(found, expected):
    return torch.cat(
        [(found[key].cpu() - expected[key].cpu()).flatten() for key in expected]
    ).norm()


def train(model, shares, loss, dtype=None, steps=2):
    """Train on the mean loss of some batches a step. With a dtype, as one process does it."""
    optimizer, device = torch.optim.SGD(model.parameters(), lr=0.1), bm.device().type
    scaler = torch.amp.GradScaler(device, 2.0**10, enabled=dtype == torch.float16)
    for step in range(steps):
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            total = torch.stack([loss(model, ids) for ids in shares(step)]).mean()
        scaler.scale(total).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return {key: value.float() for key, value in bm.full_state_dict(model).items()}


def float_loss(model, ids):
    logits = model(ids, use_cache=False).logits.float()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def assert_as_close_as_autocast(model, plain, precision, loss=float_loss):
    """The trained weights are at most 1.5 times as far from float32's as autocast's are."""
    if scaler := find_scaler(model):  # So that no step overflows.
        scaler.load_state_dict({"scale": 2.0**10, "growth_tracker": 0})
    index = batches(model, 0)[1]
    exact, autocast = (
        train(copy.deepcopy(plain), lambda step: batches(model, step)[0], loss, dtype)
        for dtype in (None, DTYPES[precision])
    )
    found = train(model, lambda step: [batches(model, step)[0][index]], loss)
    ratio = distance(found, exact) / distance(autocast, exact)
    # Near 0, it would not have computed in half precision.
    assert 0.25 < ratio <= 1.5, ratio
