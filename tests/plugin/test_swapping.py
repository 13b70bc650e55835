"""The conversion that a plugin gets from `Runtime`, on the template."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import backendmap as bm
from backendmap.registry import (
    ConfigBundle,
    EmbeddingConfig,
    EmbeddingRegistry,
    LinearConfig,
    LinearRegistry,
)
from backendmap_template.framework import ShardedLinear
from tests.support import contract, models
from tests.support.ranks import on_ranks


@on_ranks("template", 3)
@pytest.mark.parametrize("check", contract.CHECKS)
def test_a_converted_model(check):
    check(bm.convert(models.net(), to="template"), models.net())


@on_ranks("template", 3)
def test_layers_stay_the_same_objects_and_start_from_rank_zero():
    torch.manual_seed(0)
    first = nn.Linear(3, 5).to(bm.device())
    torch.manual_seed(bm.rank())
    layer = nn.Linear(3, 5).eval()
    layer.note = "mine"
    assert bm.convert(layer, to="template") is layer
    assert (type(layer), layer.note, layer.training) == (ShardedLinear, "mine", False)
    assert_close(bm.full_state_dict(layer), first.state_dict(), check_device=False)
    assert bm.convert(layer, to="hf") is layer
    assert (type(layer), layer.note, hasattr(layer, "mine")) == (nn.Linear, "mine", False)


@on_ranks("template", 3)
def test_a_tie_is_sharded_if_both_ends_are_alike_and_else_stays_replicated():
    model = nn.ModuleList([nn.Linear(3, 5), nn.Linear(3, 5), nn.Linear(3, 5), nn.Embedding(5, 3)])
    model[1].weight, model[2].weight = model[0].weight, model[3].weight
    bm.convert(model, to="template")
    assert [type(layer) for layer in model] == [ShardedLinear] * 2 + [nn.Linear, nn.Embedding]
    assert model[0].weight is model[1].weight
    assert model[2].weight is model[3].weight


@on_ranks("template", 3)
def test_what_may_compute_otherwise_stays_native():
    class Scaled(nn.Linear): ...

    patched = nn.Linear(2, 2)
    patched.forward = lambda x: x
    pruned = prune.random_unstructured(nn.Linear(2, 2), "weight", 0.5)
    model = nn.Sequential(
        Scaled(2, 2), patched, pruned, parametrizations.weight_norm(nn.Linear(2, 2))
    )
    with pytest.warns(UserWarning, match="took no layer"):
        assert bm.detect(bm.convert(model, to="template")) == "hf"


@on_ranks("template", 3)
def test_a_layer_whose_weight_the_model_uses_itself_stays_native():
    class Base(nn.Module):
        def forward(self, x):
            return self.project(self.called(x.to(self.called.weight.device)))

        def project(self, x):
            return x @ self.inner.used.weight

    class Model(Base):
        def forward(self, x):
            return super().forward(x)

    model = Model()
    model.called, model.inner = nn.Linear(2, 2), nn.ModuleDict({"used": nn.Linear(2, 2)})
    bm.convert(model, to="template")
    assert (type(model.called), type(model.inner.used)) == (ShardedLinear, nn.Linear)


@on_ranks("template", 3)
def test_skip_names_modules_and_a_bad_option_changes_nothing():
    model = models.net()
    for options, error, message in [
        ({"skip": ["layer.0"]}, KeyError, "no module is called 'layer.0'"),
        ({"implementation": "shard"}, KeyError, "Did you mean 'template.sharded'"),
        ({"implementation": "sharded", "implementation_config": {"a": 1}}, ValueError, "key 'a'"),
        ({"blocks": False}, TypeError, "blocks"),
    ]:
        with pytest.raises(error, match=message):
            bm.convert(model, to="template", **options)
    assert bm.detect(model) == "hf"
    bm.convert(model, to="template", skip=["layers.0", "*.up"])
    taken = [name for name, layer in model.named_modules() if type(layer) is ShardedLinear]
    assert taken == ["layers.1.down", "layers.1.spare"]
    with pytest.raises(ValueError, match=r"layers\.1\.down is on 'template' already"):
        bm.convert(model, to="template", implementation="sharded")


@on_ranks("template", 3)
def test_auto_follows_the_backend_that_was_started():
    bundle = ConfigBundle("auto", LinearConfig(in_features=2, out_features=3))
    assert type(LinearRegistry.instantiate_config(bundle)) is ShardedLinear
    assert type(LinearRegistry.instantiate_config(bundle, backend="hf")) is nn.Linear
    assert type(LinearRegistry.instantiate_config(bundle, backend="example")).__name__ == "Dense"
    embedding = ConfigBundle("auto", EmbeddingConfig(num_embeddings=2, embedding_dim=3))
    assert type(EmbeddingRegistry.instantiate_config(embedding)) is nn.Embedding


def test_an_installed_plugin_does_not_change_what_auto_builds():
    bundle = ConfigBundle("auto", LinearConfig(in_features=2, out_features=3))
    assert type(LinearRegistry.instantiate_config(bundle)) is nn.Linear
