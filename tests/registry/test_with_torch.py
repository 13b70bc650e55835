"""`build`, and the registries behind it."""

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import backendmap as bm
from backendmap.registry import (
    ConfigBundle,
    EmbeddingRegistry,
    LinearBuilder,
    LinearConfig,
    LinearRegistry,
    ModuleBase,
    ModuleConfig,
)

HF = bm.BackendMapping("hf")


@pytest.mark.parametrize(
    ("kind", "args", "kwargs"),
    [
        ("linear", (3, 5, False, "cpu", torch.float64), {}),
        ("linear", (numpy.int64(3), torch.tensor(5)), {"bias": None, "dtype": float}),
        ("linear", (3, 0), {"bias": 1, "device": torch.device("cpu"), "dtype": torch.cfloat}),
        ("embedding", (5, 3, -1, 1.0, 1), {"scale_grad_by_freq": True, "sparse": True}),
        ("embedding", (2, 2), {"_weight": torch.eye(2), "_freeze": True}),
        ("embedding", (2, 2, 0), {"max_norm": numpy.float32(2)}),
        ("embedding", (2, 2), {"padding_idx": False, "norm_type": None}),
        ("layer_norm", ([2, 3], 0.5), {"bias": False}),
        ("layer_norm", (torch.Size([3]),), {"elementwise_affine": False, "eps": 0}),
        ("layer_norm", (numpy.int32(3),), {}),
        ("rms_norm", (), {"normalized_shape": 3, "eps": None, "dtype": torch.half}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_build_takes_all_that_torch_takes(kind, args, kwargs):
    layers = []
    for make in (HF[kind], lambda *a, **k: HF.build(kind, *a, **k)):
        torch.manual_seed(0)
        layers.append(make(*args, **kwargs))
    expected, found = layers
    assert type(found) is type(expected)
    for name in expected.__constants__:
        assert getattr(found, name) == getattr(expected, name)
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in found.parameters()] == [
        p.requires_grad for p in expected.parameters()
    ]


def test_build_calls_a_patched_class_with_its_own_arguments(monkeypatch):
    class Patched(nn.Linear):
        def __init__(self, *args, gain, **kwargs):
            super().__init__(*args, **kwargs)
            self.gain = gain

    monkeypatch.setattr(nn, "Linear", Patched)
    assert bm.BackendMapping("hf").build("linear", 2, 3, gain=5).gain == 5


def test_the_defaults_of_a_configs_subclass_count():
    class Lean(LinearConfig):
        bias: bool = False
        dtype: str = "bfloat16"

    bundle = ConfigBundle("auto", Lean(in_features=2, out_features=3))
    layer = LinearRegistry.instantiate_config(bundle)
    assert (layer.bias, layer.weight.dtype) == (None, torch.bfloat16)


def test_build_follows_the_device_context():
    with torch.device("meta"):
        assert HF.build("linear", 2, 3).weight.is_meta


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"biass": False}, TypeError, "'biass'"),
        ({"implementation": "conv"}, KeyError, "Did you mean 'hf.conv1d'"),
        ({"implementation": "conv1d", "bias": False}, ValueError, "always has a bias"),
        ({"implementation_config": {"stride": 2}}, ValueError, "Unknown key 'stride'"),
    ],
)
def test_a_bad_call_names_the_cause(kwargs, error, message):
    with pytest.raises(error, match=message):
        HF.build("linear", 2, 3, **kwargs)


def test_an_implementation_is_chosen_by_name():
    assert type(HF.build("linear", 2, 3, implementation="conv1d")) is Conv1D
    config = LinearConfig(in_features=2, out_features=3)
    for name, cls in [("hf.conv1d", Conv1D), ("hf", nn.Linear), ("auto", nn.Linear)]:
        assert type(LinearRegistry.instantiate_config(ConfigBundle(name, config))) is cls
    choice = LinearRegistry.explain(ConfigBundle("auto", config))
    assert choice.chosen == "hf.torch"
    assert "priority" in choice.passed_over["hf.conv1d"]
    assert "not asked for" in choice.passed_over["bmt.model_center"]


def test_build_goes_through_the_registry(monkeypatch):
    monkeypatch.setattr(LinearRegistry, "registry", {})

    class Zeroed(LinearBuilder):
        priority = 1
        name = staticmethod(lambda: "hf.zeroed")
        objection = staticmethod(
            lambda config: "is for squares" if config.in_features != 3 else None
        )

        @classmethod
        def from_plain(cls, plain, options):
            nn.init.zeros_(plain.weight)
            return plain

    LinearRegistry.register_module(Zeroed)
    assert not HF.build("linear", 3, 3).weight.any()
    assert HF.build("linear", 2, 3).weight.all()
    with pytest.raises(TypeError, match="subclasses of EmbeddingBuilder"):
        EmbeddingRegistry.register_module(Zeroed)


def test_an_implementation_may_be_a_torch_module():
    class Doubling(ModuleBase, nn.Module):
        name = staticmethod(lambda: "doubling")
        supports_config = staticmethod(lambda config: True)

        def __init__(self, config, implementation_config):
            super().__init__(config, implementation_config)
            self.gain = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return self.gain * x

    assert Doubling(ModuleConfig(), {})(torch.tensor(3.0)) == 6
