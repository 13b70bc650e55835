"""Native models that `convert` puts on BMTrain."""

import pickle
import weakref
from unittest.mock import patch

import bmtrain as bmt
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from tests.support import contract, models
from tests.support.oracle import assert_descends_alike, assert_same_state
from tests.support.processes import python_without
from tests.support.ranks import on_ranks


def both(make):
    """The same model on BMTrain and native."""
    return bm.convert(make(), to="bmt"), make()


@on_ranks("bmt", 1, 2, 3)
@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize("blocks", [True, False])
def test_a_converted_model(blocks, check):
    model = bm.convert(models.net(), to="bmt", blocks=blocks)
    assert bm.detect(model) == "bmt"
    assert isinstance(model.layers[0], bmt.Block) == blocks
    check(model, models.net())


@on_ranks("bmt", 3)
def test_an_error_on_one_rank_raises_on_all():
    contract.a_fault_on_one_rank_raises_on_all(*both(models.net))


@on_ranks("bmt", 3)
def test_the_ranks_together_hold_each_element_once():
    held, whole = (sum(p.numel() for p in model.parameters()) for model in both(models.net))
    assert held < whole
    assert round(bm.average(held).item() * 3) == whole


@on_ranks("bmt", 2)
@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_transformers_train_and_come_back(name):
    model, plain = both(lambda: models.transformer(name))
    assert any(isinstance(module, bmt.Block) for module in model.modules())
    assert_descends_alike(model, plain, models.transformer_loss, clip=(0.5, 2))
    back = bm.convert(model, to="hf")
    assert type(back) is type(plain)
    assert back.get_output_embeddings().weight is back.get_input_embeddings().weight
    assert_close(*(models.transformer_loss(m, models.batch(9)) for m in (back, plain)))


@on_ranks("bmt", 2)
def test_generation_masks_and_hidden_states_are_unchanged():
    pair, ids = both(lambda: models.transformer("llama")), models.batch(0)
    mask = torch.ones_like(ids).triu(-8)
    with torch.inference_mode():
        found = [m(ids, attention_mask=mask, output_hidden_states=True) for m in pair]
        assert_close(*(m.generate(ids, min_new_tokens=4, max_new_tokens=4) for m in pair))
    assert_close(*(output.hidden_states for output in found))
    assert_descends_alike(*pair, models.transformer_loss)


@on_ranks("bmt", 2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_inside_a_block(reentrant):
    model, plain = both(lambda: models.transformer("llama").train())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_descends_alike(model, plain, models.transformer_loss)
    assert len(calls) == 2 * 3


def twice(model, x):
    return model.layers[0](model.layers[1](model.layers[0](x)))


def parts_alone(model, x):
    return model.layers[1].down(model.layers[1].up(x))


def changed_in_place(model, x):
    return model.layers[1](model.layers[0](x).mul_(2))


def stored_not_returned(model, x):
    kept = []
    with model.layers[1].up.register_forward_hook(lambda *call: kept.append(call[2])):
        model.layers[1](x)
    return kept[0][..., :7]


def checkpointed(model, x):
    return checkpoint(twice, model, x, use_reentrant=False)


def checkpointed_reentrant(model, x):
    return model.layers[0](checkpoint(twice, model, model.layers[1](x), use_reentrant=True))


def without_input_gradient(model, x):
    return model.layers[1](x.detach())


def concatenated(model, x):
    return x * torch.cat([x.new_ones(3), model.temperature, x.new_ones(3)]) * x.new_tensor(range(7))


@on_ranks("bmt", 2)
@pytest.mark.parametrize(
    "body",
    [
        twice,
        parts_alone,
        changed_in_place,
        stored_not_returned,
        checkpointed,
        checkpointed_reentrant,
        without_input_gradient,
        concatenated,
    ],
)
def test_any_way_of_using_the_layers_gives_the_native_gradients(body):
    def loss(model, ids):
        return body(model, model.embed(ids)).sin().mean()

    assert_descends_alike(*both(models.net), loss, weight_decay=0.1)


@on_ranks("bmt", 2)
def test_gathered_weights_are_not_kept_for_the_backward_pass():
    model, gathered = bm.convert(models.net(), to="bmt"), []
    model.layers[0].up.register_forward_hook(
        lambda layer, *_: gathered.append(weakref.ref(layer.weight.untyped_storage()))
    )
    loss = models.net_loss(model, models.batch(0))
    assert loss.requires_grad
    assert gathered[0]() is None


@on_ranks("bmt", 2)
def test_autograd_still_notices_a_saved_tensor_that_was_changed():
    model = bm.convert(models.net(), to="bmt")
    x = model.embed(models.batch(0))
    loss = model.layers[0](x).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    model.zero_grad()
    assert_descends_alike(model, models.net())


@on_ranks("bmt", 3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_odd_parameters_survive_the_round_trip(dtype):
    def make():
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last))
        inner.scalar = nn.Parameter(torch.tensor(2.0))
        model = nn.ModuleList([inner, nn.Sequential(nn.BatchNorm1d(2))])
        model.scalar = nn.Parameter(torch.tensor(3.0))
        model[1].empty = nn.Parameter(torch.empty(0, 2))
        model[1].steps = nn.Parameter(torch.arange(5), requires_grad=False)
        return model.to(bm.device(), dtype)

    model, plain = both(make)
    assert_same_state(model, plain, **contract.EXACT)
    assert_close(bm.convert(model, to="hf").state_dict(), plain.state_dict(), **contract.EXACT)


@on_ranks("bmt", 2)
def test_every_rank_starts_from_the_first_ranks_values():
    model = models.net()
    for tensor in model.state_dict().values():
        tensor += bm.rank()
    assert_same_state(bm.convert(model, to="bmt"), models.net())


@on_ranks("bmt", 2)
@pytest.mark.parametrize("again", [False, True])
def test_a_native_layer_added_later_trains_too(again):
    model, plain = both(models.net)
    for net in (model, plain):
        torch.manual_seed(1)
        net.head = nn.Linear(7, 13).to(bm.device(), torch.float64)
    assert_descends_alike(bm.convert(model, to="bmt") if again else model, plain, clip=(0.01, 2))


@on_ranks("bmt", 2)
def test_a_weight_in_a_block_can_be_frozen_and_unfrozen_later():
    model, plain = both(models.net)
    for net in (model, plain):
        dict(bm.find(net, "parameter"))["layers.1.up.weight"].requires_grad_(False)
    assert_descends_alike(model, plain, weight_decay=0.1)
    for net in (model, plain):
        dict(bm.find(net, "parameter"))["layers.0.down.weight"].requires_grad_(True)
    assert_descends_alike(model, plain, weight_decay=0.1)


@on_ranks("bmt", 2)
def test_what_cannot_be_converted_is_refused_before_any_change():
    for odd, message in [
        (nn.Embedding(3, 2, sparse=True), "sparse gradients"),
        (nn.Linear(2, 2, device="meta"), "meta device"),
        (nn.Linear(2, 2 + bm.rank()), "same model on every rank"),
    ]:
        model = nn.Sequential(nn.Linear(2, 2), odd)
        with pytest.raises(ValueError, match=message):
            bm.convert(model, to="bmt")
        assert bm.detect(model) == "hf"


@on_ranks("bmt", 2)
def test_uses_that_would_be_wrong_in_silence_are_refused():
    model = bm.convert(models.net(), to="bmt")
    with pytest.raises(ValueError, match="LBFGS may depend on a weight's shape"):
        bm.optimizer(model, torch.optim.LBFGS)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    up = model.layers[0].up
    up.register_forward_hook(lambda *_: bm.write(up, "weight", torch.zeros(11, 7)))
    with pytest.raises(RuntimeError, match="Write between passes"):
        model(models.batch(0))
    assert_same_state(model, models.net())


@on_ranks("bmt", 2)
def test_bmtrains_own_save_and_load_work_on_it(tmp_path):
    model, plain = both(lambda: models.transformer("gpt2"))
    bmt.save(model, tmp_path / "model.pt")
    assert_close(dict(torch.load(tmp_path / "model.pt")), plain.state_dict(), check_device=False)
    bm.write(model, "transformer.h.0.ln_1.bias", torch.zeros(24))
    bmt.load(model, tmp_path / "model.pt")
    assert_same_state(model, plain)


@pytest.mark.thorough
@on_ranks("bmt", 2)
def test_back_on_hf_it_loads_where_bmtrain_is_absent(tmp_path):
    back, ids = bm.convert(bm.convert(models.transformer("llama"), "bmt"), "hf"), models.batch(0)
    if bm.rank() == 0:
        torch.save((back, ids, models.transformer("llama")(ids).logits), tmp_path / "model.pt")
        code = """
            import torch
            model, ids, logits = torch.load("model.pt", weights_only=False)
            torch.testing.assert_close(model(ids).logits, logits)
        """
        python_without(["bmtrain", "model_center", "backendmap"], tmp_path, code)


@on_ranks("bmt", 2)
def test_what_is_added_to_a_block_outlives_it():
    model, plain = both(lambda: models.transformer("llama"))
    model(models.batch(0), output_hidden_states=True)  # Installs transformers' hooks.
    model.model.layers[0].add_module("extra", nn.Linear(1, 1))
    assert "model.layers.0.extra" in dict(bm.find(model, "linear"))
    pair = bm.convert(model, to="hf"), plain
    assert_close(*(m(models.batch(0), output_hidden_states=True).hidden_states for m in pair))


@on_ranks("bmt", 2)
def test_a_penalty_on_the_stored_parameters_has_the_native_value_and_gradient():
    model, plain = bm.convert(models.net(), to="bmt", blocks=False), models.net()

    def loss(net, ids):
        trained = (p for p in net.layers[0].parameters() if p.requires_grad)
        return models.net_loss(net, ids) + sum(p.square().sum() for p in trained)

    assert_descends_alike(model, plain, loss)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(7, 7)

    def forward(self, x, routed):
        return x + self.expert(x) if routed else x


@on_ranks("bmt", 2)
@pytest.mark.parametrize("frozen", [False, True])
def test_one_rank_may_pass_a_block_by_inside_it(frozen):
    def make():
        model = models.net().requires_grad_(not frozen)
        model.routed = nn.ModuleList([Routed()]).to(bm.device(), torch.float64)
        return model

    def loss(model, ids):
        halves = [(bm.rank(), ids)] if len(ids) < models.BATCH else enumerate(ids.chunk(2))
        rows = [model.routed[0](model.embed(half), routed) for routed, half in halves]
        return torch.cat(rows).sin().mean()

    assert_descends_alike(*both(make), loss)


@on_ranks("bmt", 2)
def test_ranks_that_gathered_different_weights_of_bmtrains_own_layers_do_not_step():
    heads = nn.ModuleList(bmt.nn.Linear(2, 2, dtype=torch.float32) for _ in range(2))
    bmt.init_parameters(heads)
    optimizer, before = bm.optimizer(heads, torch.optim.SGD), bm.full_state_dict(heads)
    heads[bm.rank()](torch.ones(2, device=bm.device())).sum().backward()
    with pytest.raises(RuntimeError, match="gathered different weights"):
        optimizer.step()
    assert_close(bm.full_state_dict(heads), before, **contract.EXACT)


@on_ranks("bmt", 2)
def test_a_step_sends_nothing_unless_bmtrains_own_layers_ran_beside_the_model():
    heads = nn.ModuleList(bmt.nn.Linear(2, 2, dtype=torch.float32) for _ in range(2))
    bmt.init_parameters(heads)
    bm.optimizer(heads, torch.optim.SGD).step()
    model = bm.convert(nn.Linear(2, 2), to="bmt")
    optimizer, x = bm.optimizer(model, torch.optim.SGD), torch.ones(2, device=bm.device())
    model(x).sum().backward()
    with patch.object(bmt.nccl, "allReduce", wraps=bmt.nccl.allReduce) as all_reduce:
        optimizer.step()
    assert not all_reduce.called
    model(heads[bm.rank()](x).detach()).sum().backward()
    with pytest.raises(RuntimeError, match="gathered different weights"):
        optimizer.step()


@on_ranks("bmt", 2)
def test_a_layer_may_take_gradients_in_its_forward_pass():
    def differentiate(layer, inputs, output):
        return torch.autograd.grad(output.square().sum(), inputs[0], create_graph=True)[0]

    pair = both(models.net)
    for model in pair:
        model.layers[1].register_forward_hook(differentiate)
    assert_descends_alike(*pair)


@on_ranks("bmt", 2)
def test_torchs_idioms_that_do_not_carry_over_are_refused():
    model, plain = both(models.net)
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == x]} for x in (0, 1)]
    with pytest.raises(ValueError, match="not by ndim"):
        bm.optimizer(model, torch.optim.AdamW, params=groups)
    for part in (model, model.layers[0]):
        with pytest.raises(RuntimeError, match="cannot change its dtype"):
            part.float()
    with pytest.raises(NotImplementedError, match="Use load_full_state_dict"):
        model.load_state_dict(plain.state_dict(), strict=False)
    assert_descends_alike(model.to(bm.device(), torch.float64), plain)
