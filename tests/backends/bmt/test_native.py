"""Models that were written for BMTrain, with its layers and ModelCenter's."""

import copy
import pickle

import bmtrain as bmt
import pytest
import torch
from model_center import layer as mc
from model_center import model as zoo
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from tests.support import contract, models
from tests.support.oracle import assert_descends_alike, assert_same_state, assert_trains_alike
from tests.support.processes import python_without
from tests.support.ranks import on_ranks

DOUBLE = {"dtype": torch.float64}


def randomised(model):
    torch.manual_seed(0)
    state = {k: 0.3 * torch.randn_like(v) for k, v in bm.full_state_dict(model).items()}
    bm.load_full_state_dict(model, state)
    return model


@on_ranks("bmt", 2, 3)
@pytest.mark.parametrize("in_block", [False, True])
def test_a_write_is_not_lost(in_block):
    layer = mc.Linear(2, 1, dtype=torch.float32)
    layer = bmt.Block(layer) if in_block else layer
    weight = torch.tensor([[0.6, 0.8]], device=bm.device())
    bm.write(layer, "weight", weight)
    assert layer(torch.ones(2, device=bm.device())).item() == pytest.approx(1.4)
    assert_close(bm.read(layer, "weight"), weight, **contract.EXACT)


@on_ranks("bmt", 2)
@pytest.mark.parametrize("cls", [mc.Linear, bmt.nn.Linear])
@pytest.mark.parametrize("bias", [False, True])
def test_one_rank_alone_describes_a_layer_in_a_block(cls, bias):
    layer = cls(3, 5, bias=bias)
    block = bmt.Block(layer)
    for facts in map(bm.describe, (layer, block) if bm.rank() == 0 else ()):
        assert (facts.in_features, facts.out_features, facts.bias) == (3, 5, bias)
        assert (facts.kind, facts.backend) == ("linear", "bmt")


def stack(wrap, frozen):
    """Three layers in a list. `wrap` makes them BMTrain's; without it they are torch's."""
    linear = nn.Linear if wrap is None else bmt.nn.Linear
    layers = [
        nn.Sequential(linear(7, 37, **DOUBLE), nn.Tanh(), linear(37, 7, **DOUBLE)) for _ in "abc"
    ]
    embedding = nn.Embedding(13, 7, **DOUBLE) if wrap is None else mc.Embedding(13, 7, **DOUBLE)
    for name, parameter in nn.Sequential(embedding, nn.Sequential(*layers)).named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    body = nn.Sequential(*layers) if wrap is None else wrap(layers)
    return randomised(nn.Sequential(embedding, body).to(bm.device()))


WRAPS = {
    "list": lambda layers: bmt.TransformerBlockList([bmt.Block(layer) for layer in layers]),
    "zero2": lambda layers: nn.Sequential(*(bmt.Block(layer, zero_level=2) for layer in layers)),
    "kept": lambda layers: nn.Sequential(*(bmt.Block(layer, False) for layer in layers)),
}


def square(model, ids):
    return (model(ids) - 1).square().mean()


@on_ranks("bmt", 2, 3)
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("frozen", [("1.1.0.weight",), ("0.",), ("0.", "1.0.")])
def test_blocks_train_and_leave_frozen_weights_bit_identical(wrap, frozen):
    model, plain = stack(WRAPS[wrap], frozen), stack(None, frozen)
    before = {k: v for k, v in bm.full_state_dict(model).items() if k.startswith(frozen)}
    assert_descends_alike(model, plain, square, clip=(0.1, 2))
    assert_trains_alike(model, plain, square)
    assert_close({k: bm.read(model, k).cpu() for k in before}, before, **contract.EXACT)
    back = bm.convert(model, to="hf")
    assert [p.requires_grad for p in back.parameters()] == [
        p.requires_grad for p in plain.parameters()
    ]
    assert_close(back(models.batch(0)), plain(models.batch(0)))


@on_ranks("bmt", 2)
def test_a_model_from_bmtrains_own_wrapper():
    def make():
        torch.manual_seed(0)
        layers = nn.ModuleList([models.Layer(), models.Layer()])
        return nn.ModuleDict({"embed": nn.Embedding(13, 7), "layers": layers}).double()

    def loss(model, ids):
        return model["layers"][1](model["layers"][0](model["embed"](ids))).square().mean()

    model, plain = bmt.BMTrainModelWrapper(make()), make().to(bm.device())
    assert [name for name, _ in bm.find(model, "layer_norm")] == ["layers.0.norm", "layers.1.norm"]
    assert_descends_alike(model, plain, loss)
    back = bm.convert(model, to="hf")
    assert list(map(type, back.modules())) == list(map(type, plain.modules()))
    assert_same_state(back, plain)


class Doubled(mc.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(mc.LayerNorm):
    @torch.enable_grad()
    def forward(self, x):
        return 1 + super(Shifted, self).forward(x)  # noqa: UP008


class Handwritten(bmt.DistributedModule):
    def __init__(self):
        super().__init__()
        self.embed = mc.Embedding(13, 7, length_scale=True, padding_idx=0, **DOUBLE)
        self.gain = bmt.DistributedParameter(torch.ones(7, **DOUBLE))
        self.body = nn.Sequential(
            mc.Linear(7, 5, length_scale=True, bias=True, **DOUBLE),
            Shifted(5, **DOUBLE),
            Doubled(5, 5, **DOUBLE),
            mc.Linear(5, 7, length_scale=True, length_scale_before=True, bias=True, **DOUBLE),
            mc.FeedForward(7, 11, activate_fn="gelu_new", **DOUBLE),
        )

    def forward(self, ids):
        return self.embed.projection(self.body(self.embed(ids) * self.gain))


def assert_is_plain(model):
    assert bm.detect(model) == "hf"
    foreign = (bmt.DistributedModule, bmt.Block, bmt.TransformerBlockList)
    assert not any(isinstance(module, foreign) for module in model.modules())
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    model.load_state_dict(model.state_dict())


@on_ranks("bmt", 2)
def test_a_handwritten_model_converts_with_equal_outputs_and_training():
    model, ids = randomised(Handwritten()), models.batch(0)
    assert bm.describe(model.body[0]).scale == 7**-0.5
    plain = bm.convert(randomised(Handwritten()), to="hf")
    for other in (plain, copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))):
        assert_is_plain(other)
        assert_close(other(ids), model(ids))
    assert_descends_alike(bm.convert(copy.deepcopy(plain), to="bmt"), copy.deepcopy(plain))
    assert_descends_alike(model, plain)


@on_ranks("bmt", 2)
@pytest.mark.parametrize("name", ["Llama", "GPT2", "Bert", "T5"])
def test_modelcenters_models_convert_with_equal_outputs(name):
    sizes = {"vocab_size": 13, "dim_model": 12, "num_heads": 3, "dim_head": 4, "dim_ff": 17}
    depths = ["num_encoder_layers", "num_decoder_layers"] if name == "T5" else ["num_layers"]
    config = getattr(zoo, f"{name}Config")(**sizes, **dict.fromkeys(depths, 2), half=False)
    model, ids = randomised(getattr(zoo, name)(config)).eval(), models.batch(0)
    inputs = {"input_ids": ids, "length": ids.new_full((len(ids),), 4)}
    # Bert's head is fixed to half precision.
    inputs["output_logits"] = name != "Bert"
    if name == "T5":
        inputs |= {"decoder_input_ids": ids, "decoder_length": inputs["length"]}
    expected, state = dict(model(**inputs)), bm.full_state_dict(model)
    plain = bm.convert(model, to="hf")
    assert_is_plain(plain)
    assert_close(dict(plain.state_dict()), state, check_device=False)
    assert_close(dict(copy.deepcopy(plain)(**inputs)), expected)


@on_ranks("bmt", 2)
def test_modelcenters_layers_load_where_bmtrain_is_absent(tmp_path):
    single = {"dtype": torch.float32}
    layers = [
        mc.Linear(7, 7, **single),
        mc.LayerNorm(7, **single),
        mc.LayerNorm(7, bias=False, eps=0.1, **single),
        mc.Linear(7, 3, length_scale=True, **single),
    ]
    model = nn.Sequential(mc.Embedding(13, 7, **single), bmt.TransformerBlockList(layers))
    expected = randomised(model)(models.batch(0))
    plain = bm.convert(model, to="hf")
    assert list(map(type, plain[1][:3])) == [nn.Linear, nn.LayerNorm, nn.RMSNorm]
    if bm.rank() == 0:
        torch.save((plain, models.batch(0), expected), tmp_path / "model.pt")
        code = """
            import torch
            model, ids, expected = torch.load("model.pt", weights_only=False)
            torch.testing.assert_close(model(ids), expected)
        """
        python_without(["bmtrain", "model_center"], tmp_path, code)


class Pair(nn.Module):
    def forward(self, a, b, step):
        return b + step, a * 2


@on_ranks("bmt", 1)
@pytest.mark.parametrize("history", [False, True])
def test_a_block_list_passes_its_hidden_states_on_as_before(history):
    model = bmt.TransformerBlockList([Pair(), Pair(), Pair()], num_hidden=2)
    inputs = torch.arange(3.0, device=bm.device()).unbind()
    expected = model(*inputs, return_hidden_states=history)
    assert_close(bm.convert(model, to="hf")(*inputs, return_hidden_states=history), expected)


@on_ranks("bmt", 2)
def test_modelcenter_weights_that_are_concatenated_get_their_own_gradients():
    def loss(model, ids):
        fused = torch.cat([model[1].weight, model[2].weight])
        return (model[0](ids) @ fused.T).sin().mean()

    def make():
        linears = (mc.Linear(7, 6, **DOUBLE) for _ in "qk")
        return randomised(nn.Sequential(mc.Embedding(13, 7, **DOUBLE), *linears))

    assert_descends_alike(make(), bm.convert(make(), to="hf"), loss)


@on_ranks("bmt", 2)
def test_an_optimizer_may_be_made_between_the_two_passes():
    layer = mc.Linear(2, 1, **DOUBLE)
    bm.write(layer, "weight", torch.zeros(1, 2))
    loss = layer(torch.ones(2, device=bm.device(), **DOUBLE)).sum()
    optimizer = bm.optimizer(layer, torch.optim.SGD, lr=1.0)
    loss.backward()
    optimizer.step()
    assert bm.read(layer, "weight").tolist() == [[-1, -1]]


@on_ranks("bmt", 2)
def test_an_optimizer_on_a_submodule_of_a_block_is_refused():
    block = bmt.Block(nn.Sequential(inner := mc.Linear(2, 2)))
    with pytest.raises(ValueError, match="belongs to a Block around"):
        bm.optimizer(inner, torch.optim.SGD)
    assert bm.optimizer(block, torch.optim.SGD, params=inner.parameters())


class Choosy(nn.Sequential):
    def forward(self, x):
        return sum(self.gain(layer) * layer(x) for layer in self)

    def gain(self, layer):
        return 2 if isinstance(layer, mc.Linear) else 1


@on_ranks("bmt", 2)
def test_a_forward_pass_that_depends_on_bmtrains_classes_is_not_converted():
    model = Choosy(mc.Linear(2, 2))
    with pytest.raises(NotImplementedError, match=r"isinstance\(..., Linear\)"):
        bm.convert(model, to="hf")
    assert type(model[0]) is mc.Linear
