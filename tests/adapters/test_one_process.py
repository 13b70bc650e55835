"""Adding, merging and removing adapters on an unsharded model."""

import copy
import pickle
import re
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import backendmap as bm
from backendmap import adapters
from tests.support import adapted, models, saved


def with_lora(model):
    return [name for name, layer in model.named_modules() if "lora_A" in layer._parameters]


@pytest.mark.parametrize("layer", [nn.Linear(2, 2, bias=False), Conv1D(2, 2)], ids=type)
def test_a_merge_adds_the_product_to_the_logical_weight(layer):
    adapted.assert_merges_the_identity(layer)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("up", "layers.0.up layers.1.up"),
        (["1.up", "head"], "layers.1.up head"),
        ("layers.1.*", "layers.1.up layers.1.down layers.1.spare"),
        ("d*n", "layers.0.down layers.1.down"),
        (re.compile(r".*\.0\.(up|down)"), "layers.0.up layers.0.down"),
        ("embedding", "embed"),
    ],
)
def test_targets_are_names_patterns_or_kinds(targets, expected):
    model = adapters.add_lora(models.net(), targets)
    assert with_lora(model) == expected.split()
    assert torch.equal(model(models.batch(0)), models.net()(models.batch(0)))
    assert all(p.requires_grad == ("lora_" in name) for name, p in model.named_parameters())


def test_the_default_leaves_out_the_head_and_layers_that_are_never_called():
    names = with_lora(adapters.add_lora(models.transformer("t5")))
    assert {name.rpartition(".")[2] for name in names} == {"q", "k", "v", "o", "wi", "wo"}
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with pytest.raises(ValueError, match="MultiheadAttention uses its weight, and never calls it"):
        adapters.add_lora(encoder, "out_proj")
    assert with_lora(adapters.add_lora(encoder)) == ["linear1", "linear2"]
    x = torch.randn(2, 3, 4)
    with torch.no_grad():  # Its fused kernel would bypass the adapters.
        assert not torch.allclose(encoder(x), adapted.stirred(encoder)(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": ["up", "dwon"]}, ValueError, "'dwon' matches no layer. Did you mean 'down'"),
        ({"targets": "p"}, ValueError, "matches no layer"),
        ({"targets": ".*up"}, ValueError, r"re\.compile"),
        ({"targets": "norm"}, ValueError, r"nn\..*LayerNorm, is no backend's linear"),
        ({"targets": []}, TypeError, "Expected targets"),
        ({"r": 0}, ValueError, "the rank r"),
        ({"alpha": float("nan")}, ValueError, "finite"),
        ({"dropout": 1}, ValueError, "below 1"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    before = pickle.dumps(model := models.net())
    with pytest.raises(error, match=message):
        adapters.add_lora(model, **options)
    assert pickle.dumps(model) == before


def test_a_layer_takes_one_lora():
    model = adapters.add_lora(adapters.add_lora(models.net(), "up"), "down")
    with pytest.raises(ValueError, match=r"layers\.0\.up has a LoRA already"):
        adapters.add_lora(model)
    assert model.layers[0].up.lora_A.requires_grad


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 2)

    def forward(self, ids):
        return self.embed(ids) @ self.embed.weight.T


def test_a_merge_that_would_change_the_output_is_refused():
    spoilt = adapters.add_lora(models.net(), "up")
    spoilt.layers[1].up.lora_B.data[0] = float("inf")
    for model, message in [
        (adapters.add_lora(models.net(), ["up", "head"]), r"head\.weight is tied to embed\.weight"),
        (adapters.add_lora(OwnHead(), "embed"), "also used by OwnHead itself"),
        (adapters.add_lora(Squashed(2, 2)), "more than a linear map"),
        (spoilt, "is not finite"),
        (models.net(), "has no adapter"),
    ]:
        before = saved.snapshot(adapted.stirred(model))
        with pytest.raises(ValueError, match=message):
            adapters.merge(model)
        saved.assert_unchanged(before, model)


def test_an_embedding_merges():
    layer = adapted.stirred(adapters.add_lora(nn.Embedding(5, 3), "embedding"))
    expected = layer(torch.arange(5))
    assert_close(adapters.merge(layer).weight, expected)


def test_bitfit_gives_a_bias_of_zeros_in_the_layers_dtype():
    layer, x = nn.Linear(3, 2, bias=False).bfloat16(), torch.randn(4, 3).bfloat16()
    expected = layer(x)
    adapters.add_bitfit(layer)
    assert_close(layer.bias.data, torch.zeros(2, dtype=torch.bfloat16))
    assert torch.equal(layer(x), expected)
    assert (layer.bias.requires_grad, layer.weight.requires_grad) == (True, False)


def test_a_new_bias_is_added_whatever_the_class_does_with_it():
    layer = adapters.add_bitfit(Squashed(1, 1, bias=False))
    layer.bias.data.fill_(5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(torch.zeros(2))
    assert layer.bias.item() == layer(x=torch.zeros(1)).item() == 5
    assert adapters.merge(layer)(torch.zeros(1)).item() == 5


def test_on_half_precision_a_lora_is_float32_and_the_output_is_not():
    layer = adapters.add_lora(nn.Linear(3, 2).bfloat16())
    assert (layer.lora_A.dtype, layer(torch.ones(3).bfloat16()).dtype) == (
        torch.float32,
        torch.bfloat16,
    )
    assert adapters.add_lora(nn.Linear(3, 2), dtype=torch.half).lora_B.dtype == torch.half


def test_removal_gives_back_the_very_model():
    model, plain = adapters.add_bitfit(adapters.add_lora(models.net())), models.net()
    saved.take_steps(*saved.with_adam(model), range(2))
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(models.batch(0)), model(models.batch(0)))
        adapters.remove(clone)
    assert b"backendmap" not in pickle.dumps(adapters.remove(model))
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    flags = ([p.requires_grad for p in each.parameters()] for each in (model, plain))
    assert next(flags) == next(flags)


def test_freezing_drops_the_gradients_that_are_left():
    models.net_loss(model := models.net(), models.batch(0)).backward()
    assert all(p.grad is None for p in adapters.add_lora(model).parameters())
    assert bm.describe(model.head).shapes["lora_A"] == (8, 7)


def test_it_compiles_to_one_graph():
    model = adapted.stirred(adapters.add_bitfit(adapted.add_lora(models.net())))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(models.batch(0)), model(models.batch(0)))


class Router(nn.Linear):
    def forward(self, x):
        return (scores := super().forward(x)), scores.argmax(-1)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.direct, self.plain = Router(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.plain(self.direct.forward(self.router(x)[0]))


def test_a_layer_that_an_adapter_could_not_follow_gets_none():
    assert with_lora(adapters.add_lora(Routed())) == ["plain"]
    for target, cause in (("router", "more than one tensor"), ("direct", r"calls its forward\(\)")):
        with pytest.raises(ValueError, match=cause):
            adapters.add_lora(Routed(), target)


def test_bitfit_keeps_to_the_architecture_or_says_so():
    assert adapters.merge(adapters.add_bitfit(models.transformer("gpt2"))).lm_head.bias is None
    with pytest.warns(UserWarning, match=r"from_pretrained\(\) would drop it"):
        adapters.merge(adapters.add_bitfit(models.transformer("llama")))


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_embeddings_are_not_resized_under_a_lora(target):
    model = adapters.add_lora(models.transformer("llama"), [target])
    rows = model.config.vocab_size
    model.resize_token_embeddings(rows)
    for each in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match=f"{target} has a LoRA.*before add_lora"):
            each.resize_token_embeddings(rows + 3)
    assert model.lm_head.weight.shape[0] == rows
    assert "resize_token_embeddings" not in vars(adapters.remove(model))
    assert model.resize_token_embeddings(rows + 3, mean_resizing=False).num_embeddings == rows + 3


def test_a_model_without_linears_is_told_how_to_declare_its_own():
    with pytest.raises(ValueError, match=r"has no linear or embedding.*in a plugin"):
        adapters.add_lora(nn.Sequential(nn.ReLU()))


def test_an_optimizer_that_was_made_before_the_adapter_warns():
    model = nn.Sequential(nn.Linear(2, 2))
    early = bm.optimizer(model, torch.optim.SGD)
    chosen = bm.optimizer(model, torch.optim.SGD, params=model.parameters())
    adapters.add_lora(model)
    with pytest.warns(UserWarning, match="does not train.*0.lora_A.*after adding an adapter"):
        early.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        chosen.step()
        early.add_param_group({"params": [model[0].lora_A, model[0].lora_B]})
        early.step()


def test_a_checkpoint_with_a_lora_asks_for_one_in_the_model(tmp_path):
    bm.checkpoint.save(tmp_path, adapters.add_lora(models.net()))
    with pytest.raises(KeyError, match=r"lora_A.*add_lora\(\)") as caught:
        bm.checkpoint.load(tmp_path, models.net())
    assert "strict" not in str(caught.value)


def test_an_embedding_that_was_resized_in_training_cannot_be_put_back():
    model = adapters.add_lora(models.transformer("llama"), also_train=["embed_tokens"])
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    with pytest.raises(ValueError, match=r"was resized.*merge\(\)"):
        adapters.remove(model)
    adapters.merge(model)


def test_the_first_step_warns_of_an_adapter_that_a_fused_loss_bypasses():
    model = adapters.add_lora(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)), "linear")
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.1)
    (model[0](torch.ones(3)) @ model[1].weight.T).sum().backward()
    with pytest.warns(UserWarning, match=r"no gradient for '1\.lora_A', '1\.lora_B'\. An adapter"):
        optimizer.step()
