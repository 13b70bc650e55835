"""Branches that Python's numbers and flags choose, which no operation of the example shows."""

import copy
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize, revalidation
from tests.parallel.infer.test_soundness import MLP, Flagged, Stack, example
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_cpu_ranks

STRENGTH = 0.0


def centered(h):
    return h - h.mean(-1, keepdim=True)


def scheduled(step):
    torch.manual_seed(0)
    model = Stack(step)
    vars(model.layers[1]).update(
        alpha=0.0, steps=0, warmup=3, mode="plain", config=SimpleNamespace(limit=None)
    )
    return model


def split(model):
    return parallelize(copy.deepcopy(model), tp=2, example_inputs=example())


SWITCHES = {
    "alpha": (lambda s, h: centered(h) if s.alpha else h, lambda s: setattr(s, "alpha", 0.1)),
    "steps": (
        lambda s, h: centered(h) if s.steps > s.warmup else h,
        lambda s: setattr(s, "steps", 4),
    ),
    "mode": (
        lambda s, h: centered(h) if s.mode == "center" else h,
        lambda s: setattr(s, "mode", "center"),
    ),
    "limit": (
        lambda s, h: h if s.config.limit is None else h / h.norm().clamp(min=s.config.limit),
        lambda s: setattr(s.config, "limit", 1e3),
    ),
    "STRENGTH": (
        lambda s, h: centered(h) if STRENGTH > 0 else h,
        lambda s: globals().update(STRENGTH=1.0),
    ),
}


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("name", SWITCHES)
def test_a_value_that_starts_to_mix_the_features_is_refused_at_each_call(name):
    step, switch = SWITCHES[name]
    plain = scheduled(step)
    model = split(plain)
    assert_close(model(**example()), plain(**example()))
    with patch.dict(globals()):
        switch(model.layers[1])
        for _ in range(2):
            with pytest.raises(ValueError, match=rf"layers.1.down: .*'{name}'.*parallelize\(\)"):
                model(**example())


@on_cpu_ranks("hf", 2)
def test_an_argument_that_mixes_the_features_is_refused_unless_the_example_had_it():
    torch.manual_seed(0)
    plain, x = Flagged(), torch.randn(3, 11, 6)
    model = split(plain)
    with pytest.raises(ValueError, match=r"down: .*'center'.*example_inputs"):
        model(x, True)
    assert_close(model(x), plain(x))
    model = parallelize(copy.deepcopy(plain), tp=2, example_inputs={"x": x, "center": True})
    assert_close(model(x, True), plain(x, True))


@on_cpu_ranks("hf", 2)
def test_a_sound_branch_is_traced_once_and_gives_the_gradients_of_one_process():
    plain = scheduled(lambda s, h: h * s.steps if s.steps > s.warmup else h)
    model, x = split(plain), torch.randn(3, 11, 6)
    with patch.object(revalidation, "run_trace", wraps=revalidation.run_trace) as traced:
        for steps in range(4, 9):
            for each in (model, plain):
                each.layers[1].steps = steps
                each(x).mean().backward()
    assert traced.call_count == 1
    assert_same_gradients(model, plain)


@on_cpu_ranks("hf", 2)
def test_a_copy_is_checked_by_its_own_attributes():
    step, switch = SWITCHES["alpha"]
    plain = scheduled(step)
    model = split(plain)
    copied = copy.deepcopy(model)
    switch(copied.layers[1])
    assert_close(model(**example()), plain(**example()))
    with pytest.raises(ValueError, match="'alpha'"):
        copied(**example())


class Checking(MLP):
    def forward(self, x, expected=None):
        output = super().forward(x)
        assert expected is None or torch.allclose(output, expected, atol=1e-5), "other weights"
        return output


@on_cpu_ranks("hf", 2)
def test_a_call_that_cannot_be_traced_is_warned_of_once():
    model = split(Checking())
    expected = model(**example())
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(2):
            model(**example(), expected=expected)
    assert ["cannot be traced" in str(each.message) for each in said] == [True] * (bm.rank() == 0)
