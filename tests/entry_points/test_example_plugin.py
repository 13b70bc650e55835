import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from tests.support.processes import distribution, python, run


def test_the_installed_plugin_is_listed_and_loaded_lazily():
    python("""
        import sys, backendmap as bm
        assert "example" in bm.backends() and "backendmap_example" not in sys.modules
        mapping = bm.BackendMapping("example")
        assert "linear" in mapping and "torch" not in sys.modules
        assert mapping.load("linear").__name__ == "Dense"
    """)


def test_its_layers_are_recognised_without_naming_the_backend():
    code = """
        import backendmap as bm
        from backendmap_example.layers import Dense
        print(bm.kind_of(Dense(2, 3)), bm.detect(Dense(2, 3)))
    """
    assert python(code) == "linear example"


def test_it_has_no_claim_on_the_native_classes_that_it_reuses():
    assert bm.BackendMapping("example").check_type(nn.LayerNorm(2), "layer_norm")
    assert bm.detect(nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2))) == "hf"


def test_names_alone_give_the_logical_model():
    layer = bm.BackendMapping("example").build("linear", in_features=2, out_features=1, bias=False)
    facts = bm.describe(layer)
    assert (facts.backend, facts.in_features, facts.out_features) == ("example", 2, 1)
    assert bm.find(nn.Sequential(nn.ReLU(), layer), "linear") == [("1", layer)]
    bm.write(layer, "weight", torch.tensor([[0.6, 0.8]]))
    assert_close(layer(torch.ones(2)), torch.tensor([1.4]))
    optimizer = bm.optimizer(layer, torch.optim.SGD, lr=0.5)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    assert_close(bm.read(layer, "weight"), torch.tensor([[0.1, 0.3]]))


def test_converting_needs_more_than_names():
    layer = bm.BackendMapping("example").build("linear", 2, 1)
    for model, target in [(layer, "hf"), (nn.Linear(2, 1), "example")]:
        with pytest.raises(NotImplementedError, match="'example' only names its classes"):
            bm.convert(model, to=target)


def test_a_plugin_that_tells_native_layers_apart_has_no_claim_on_them(tmp_path):
    declaration = """
        from backendmap import Backend
        norm = "torch.nn.LayerNorm"
        BACKEND = Backend({"layer_norm": norm}, decide={norm: lambda layer: "layer_norm"})
    """
    distribution(tmp_path, "acme", {"acme": "acme:BACKEND"}, {"acme": declaration})
    code = """
        import torch, backendmap as bm
        print(bm.BackendMapping("acme").kind_of(norm := torch.nn.LayerNorm(2)), bm.detect(norm))
    """
    assert python(code, [tmp_path]) == "layer_norm hf"


def test_doctor_says_where_it_comes_from():
    (report,) = json.loads(run("-m", "backendmap", "doctor", "example", "--json").stdout)[
        "backends"
    ]
    assert report["source"] == "backendmap-example 0.1.0 (backendmap_example:CLASSES)"
    assert report["status"] == "ok"
